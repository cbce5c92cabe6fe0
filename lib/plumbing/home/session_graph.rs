//! The parent/subagent relationships between the sessions in a home and in its trash.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, OnceLock},
};

use super::{
    Home, Session,
    index::SessionIndex,
    session::SessionContext,
    session_tree::{SessionEntry, SessionTree},
    trash::{self, TrashItem},
};
use crate::{
    error::{Error, Result, fail},
    events::Header,
    model::{catalog::Catalog, id_prefix::resolve_id_prefix},
};

/// One deleted copy of each session that is absent from the home: by default, the latest.
#[derive(Default)]
pub struct TrashIndex {
    pub tree: SessionTree,
    pub items: HashMap<String, TrashItem>,
    /// Every item of every id, newest first, including saved logs and ids that the home has.
    pub all_items_by_id: HashMap<String, Vec<TrashItem>>,
    /// The sessions of which only saved logs or generations remain.
    pub saved_log_tree: SessionTree,
}

impl TrashIndex {
    /// Yields the deleted directories of session `id`, newest first, even if the home has that id.
    pub fn iter_deleted_copies(&self, id: &str) -> impl Iterator<Item = &TrashItem> {
        let items = self.all_items_by_id.get(id).into_iter().flatten();
        items.filter(|item| item.category.stores_directories())
    }
}

/// Maps the id of each descendant of one session, from headers and rows, to its parent's id.
type ParentMap = BTreeMap<String, String>;

pub struct SessionGraph {
    pub index: Arc<SessionIndex>,
    pub home_tree: SessionTree,

    trash_index: OnceLock<Result<TrashIndex>>,
    pub(super) temp_paths: OnceLock<super::inventory::temp_files::TempPaths>,
    catalogs: Mutex<HashMap<String, Arc<Catalog>>>,
    parent_maps: Mutex<HashMap<String, Arc<ParentMap>>>,
}

impl SessionGraph {
    /// Fails if any directory cannot be listed, because it could contain a child.
    pub fn from_index(index: Arc<SessionIndex>) -> Result<Self> {
        let (graph, errors) = Self::read_headers(index);
        errors.into_iter().next().map_or(Ok(graph), Err)
    }

    /// For read-only commands: returns the graph and an error for each unlistable directory.
    pub fn scan_lenient(home: &Home) -> Result<(Self, Vec<Error>)> {
        Ok(Self::read_headers(Arc::new(SessionIndex::scan_home(home)?)))
    }

    fn read_headers(index: Arc<SessionIndex>) -> (Self, Vec<Error>) {
        let (mut home_tree, mut errors) = (SessionTree::default(), Vec::new());
        for entry in index.map_sessions(SessionEntry::from_session) {
            match entry {
                Ok(entry) => home_tree.add_entry(entry.session.get_id(), entry),
                Err(error) => errors.push(error),
            }
        }
        let (trash_index, temp_paths, catalogs, parent_maps) = Default::default();
        (Self { index, home_tree, trash_index, temp_paths, catalogs, parent_maps }, errors)
    }

    pub fn read_trash_index(&self) -> Result<&TrashIndex> {
        let scan_trash =
            || Ok(self.build_trash_index(trash::list_trash_items(self.get_home())?, |_| 0));
        self.trash_index.get_or_init(scan_trash).as_ref().map_err(Error::clone)
    }

    /// Initializes the trash index from `items`, so that each id resolves to its deleted copy with
    /// the highest rank. Must precede the first `read_trash_index`.
    pub fn select_trash_items(&self, items: Vec<TrashItem>, rank_item: impl Fn(&TrashItem) -> u8) {
        let result = self.trash_index.set(Ok(self.build_trash_index(items, rank_item)));
        assert!(result.is_ok(), "the trash index was read before its items were selected");
    }

    /// `items` is sorted from newest to oldest, which decides between equal ranks.
    fn build_trash_index(
        &self,
        items: Vec<TrashItem>,
        rank_item: impl Fn(&TrashItem) -> u8,
    ) -> TrashIndex {
        let mut trash_index = TrashIndex::default();
        let mut absent_items: Vec<_> =
            items.iter().filter(|item| !self.home_tree.entries.contains_key(&item.id)).collect();
        absent_items.sort_by_cached_key(|item| Reverse(rank_item(item)));
        for item in absent_items {
            let (id, entry) = (item.id.clone(), SessionEntry::from_session(item.session.clone()));
            if item.category.stores_directories() {
                trash_index.tree.add_entry(id.clone(), entry);
                trash_index.items.entry(id).or_insert_with(|| item.clone());
            } else {
                trash_index.saved_log_tree.add_entry(id, entry);
            }
        }
        for item in items {
            trash_index.all_items_by_id.entry(item.id.clone()).or_default().push(item);
        }
        trash_index
    }

    pub fn get_home(&self) -> &Home {
        &self.index.home
    }

    /// Returns the session `id` in the home, and fails if the id is duplicated. For edits that find
    /// related sessions by id.
    pub fn get_unique_session(&self, id: &str) -> Result<Option<&SessionEntry>> {
        self.index.find_session(id)?;
        Ok(self.home_tree.entries.get(id))
    }

    /// Looks up `id` in the home, and then in the trash.
    pub fn find_in_home_or_trash(&self, id: &str) -> Result<Option<&SessionEntry>> {
        match self.home_tree.entries.get(id) {
            None => Ok(self.read_trash_index()?.tree.entries.get(id)),
            home_entry => Ok(home_entry),
        }
    }

    /// Returns the catalog of session `id`, cached from the first call. Returns `None` if the
    /// session is missing, its header is unreadable, or its format has no catalog.
    pub fn read_catalog(&self, id: &str) -> Result<Option<Arc<Catalog>>> {
        let has_catalog =
            |entry: &&SessionEntry| entry.header.as_ref().is_some_and(Header::has_catalog);
        let Some(entry) = self.find_in_home_or_trash(id)?.filter(has_catalog) else {
            return Ok(None);
        };
        let mut catalogs = self.catalogs.lock().unwrap();
        if !catalogs.contains_key(id) {
            catalogs.insert(id.into(), Arc::new(entry.session.read_catalog()?));
        }
        Ok(Some(catalogs[id].clone()))
    }

    /// Returns the parent id from the header of `id`. Without a readable header, returns the
    /// session that has a catalog row for `id`. That search covers the descendants of
    /// `ancestor_id`, or all sessions if it is `None`.
    pub fn find_parent_id(&self, id: &str, ancestor_id: Option<&str>) -> Result<Option<String>> {
        if let Some(header) =
            self.find_in_home_or_trash(id)?.and_then(|entry| entry.header.as_ref())
        {
            return Ok(header.get_parent_id().map(Into::into));
        } else if let Some(ancestor_id) = ancestor_id {
            return Ok(self.build_parent_map(ancestor_id)?.get(id).cloned());
        }
        let has_row = |parent: &&String| {
            let catalog = self.read_catalog(parent).ok().flatten();
            catalog.is_some_and(|catalog| catalog.rows.iter().any(|row| row.child_id == id))
        };
        let mut session_ids =
            self.home_tree.entries.keys().chain(self.read_trash_index()?.items.keys());
        Ok(session_ids.find(has_row).cloned())
    }

    /// Returns the id and parent id of the descendant of `ancestor_id` that matches `id_prefix`.
    pub fn resolve_descendant(
        &self,
        ancestor_id: &str,
        id_prefix: &str,
    ) -> Result<(String, String)> {
        if let Some(parent) =
            self.find_in_home_or_trash(id_prefix)?.and_then(SessionEntry::get_parent_id)
            && id_prefix != ancestor_id
            && (parent == ancestor_id
                || self
                    .home_tree
                    .list_ancestor_ids(parent)
                    .any(|candidate_id| candidate_id == ancestor_id))
        {
            return Ok((id_prefix.into(), parent.into()));
        }
        let parent_map = self.build_parent_map(ancestor_id)?;
        let catalog = self.read_catalog(ancestor_id)?;
        if let Some(parent) = parent_map.get(id_prefix) {
            return Ok((id_prefix.into(), parent.clone()));
        } else if self.home_tree.entries.contains_key(id_prefix)
            || catalog
                .as_ref()
                .is_some_and(|catalog| catalog.inherited_child_ids.contains(id_prefix))
        {
            fail!(NotYours, "{id_prefix} is not a direct or indirect subagent of {ancestor_id}");
        }
        match resolve_id_prefix(id_prefix, parent_map.keys().map(String::as_str))? {
            Some(child) => Ok((child.into(), parent_map[child].clone())),
            // Without a catalog, nothing records former children, so accept the id as given.
            None if catalog.is_none() => Ok((id_prefix.into(), ancestor_id.into())),
            None => fail!(
                NotFound,
                "{ancestor_id} has no subagent {id_prefix}; see dsh-find-catalog -r"
            ),
        }
    }

    fn build_parent_map(&self, ancestor_id: &str) -> Result<Arc<ParentMap>> {
        if let Some(cached_map) = self.parent_maps.lock().unwrap().get(ancestor_id) {
            return Ok(cached_map.clone());
        }
        let mut parent_map = ParentMap::new();
        let mut pending_ids = vec![ancestor_id.to_owned()];
        while let Some(parent) = pending_ids.pop() {
            let mut children = self.home_tree.get_child_ids(&parent).to_vec();
            children.extend_from_slice(self.read_trash_index()?.tree.get_child_ids(&parent));
            for row in self.read_catalog(&parent)?.iter().flat_map(|catalog| &catalog.rows) {
                // A readable header takes precedence over a row, even if it names no parent.
                if self
                    .find_in_home_or_trash(&row.child_id)?
                    .is_none_or(|entry| entry.header.is_none())
                {
                    children.push(row.child_id.clone());
                }
            }
            for child in children.into_iter().filter(|child| child != ancestor_id) {
                if !parent_map.contains_key(&child) {
                    parent_map.insert(child.clone(), parent.clone());
                    pending_ids.push(child);
                }
            }
        }
        let parent_map = Arc::new(parent_map);
        self.parent_maps.lock().unwrap().insert(ancestor_id.into(), parent_map.clone());
        Ok(parent_map)
    }

    /// Returns the id of `session` for an edit that also changes related sessions. Those are found
    /// by id, so this fails if `session` is a copy or its id is duplicated.
    pub fn require_unique_session(&self, session: &Session) -> Result<String> {
        let header = session.read_header()?;
        session
            .require_newest_generation()
            .and_then(|()| header.require_readable())
            .with_session_context(session)?;
        if session.get_id() != header.id {
            fail!(
                Refused,
                "{}: the directory contains a copy of session {}",
                session.get_id(),
                header.id
            );
        }
        self.get_unique_session(&header.id).map(|_| header.id)
    }

    /// Returns whether session `id` or a descendant has activity at or after `since_ms`. A session
    /// whose activity time is unreadable counts as active.
    pub fn is_active_since(&self, id: &str, since_ms: i64) -> bool {
        let session_ids = self.home_tree.list_subtree_ids([id.into()]);
        let mut entries = session_ids.iter().filter_map(|id| self.home_tree.entries.get(id));
        entries.any(|entry| {
            entry.read_last_activity_time().is_none_or(|activity_ms| activity_ms >= since_ms)
        })
    }
}

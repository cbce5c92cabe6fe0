//! The sessions and trash items of one home that the user has named.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
};

use super::Session;
use crate::{
    error::{Result, fail},
    home::{
        session_graph::SessionGraph,
        session_tree::{SessionEntry, SessionTree},
        trash::TrashItem,
    },
    model::id_prefix::resolve_id_prefix,
};

#[derive(Default)]
pub struct SessionSelection {
    pub sessions: Vec<Session>,
    pub trash: TrashSelection,
}

#[derive(Default)]
pub struct TrashSelection {
    /// Session ids, or unique prefixes of them.
    pub id_prefixes: Vec<String>,
    pub records: Vec<TrashRecord>,
}

/// The `log` and `session` of a record that `dsh-ls-sessions --trash` printed.
pub type TrashRecord = (PathBuf, String);

/// Resolves `id_prefix` among the ids of all trash items, with or without `session-`.
pub(super) fn find_trashed_id(graph: &SessionGraph, id_prefix: &str) -> Result<Option<String>> {
    let ids = graph.read_trash_index()?.all_items_by_id.keys();
    Ok(resolve_id_prefix(id_prefix, ids.map(String::as_str))?.map(Into::into))
}

/// Returns the item of session `id` whose log is `log_path`, unless it has left the trash.
pub(super) fn find_recorded_item<'a>(
    graph: &'a SessionGraph,
    (log_path, id): &TrashRecord,
) -> Result<Option<&'a TrashItem>> {
    let items = graph.read_trash_index()?.all_items_by_id.get(id);
    Ok(items.into_iter().flatten().find(|item| item.session.log_path == *log_path))
}

impl TrashSelection {
    pub fn is_empty(&self) -> bool {
        self.id_prefixes.is_empty() && self.records.is_empty()
    }

    /// Returns the ids of the selected deleted sessions, and the other selected items. A prefix that
    /// matches nothing is an error unless `allows_missing` is set. A record selects the id of a
    /// deleted session only if every copy of that id is selected.
    pub(super) fn resolve_against<'a>(
        &self,
        graph: &'a SessionGraph,
        allows_missing: bool,
    ) -> Result<(Vec<String>, Vec<&'a TrashItem>)> {
        let (mut ids, mut items) = (Vec::new(), Vec::new());
        for id_prefix in &self.id_prefixes {
            match find_trashed_id(graph, id_prefix)?
                .filter(|id| !graph.home_tree.entries.contains_key(id))
            {
                Some(id) => ids.push(id),
                None if allows_missing => {}
                None => {
                    fail!(NotFound, "no session id starts with {id_prefix}; see dsh-ls-sessions")
                }
            }
        }
        let log_paths: HashSet<_> = self.records.iter().map(|(log_path, _)| log_path).collect();
        for record in &self.records {
            let Some(item) = find_recorded_item(graph, record)? else { continue };
            let mut copies = graph.read_trash_index()?.iter_deleted_copies(&item.id);
            if !item.category.stores_directories() {
                items.push(item);
            } else if graph.home_tree.entries.contains_key(&item.id)
                || copies.any(|copy| !log_paths.contains(&copy.session.log_path))
            {
                items.extend(list_batch_subtree(graph, item)?);
            } else {
                ids.push(item.id.clone());
            }
        }
        let (mut seen_ids, mut seen_paths) = (HashSet::new(), HashSet::new());
        items.retain(|item| seen_paths.insert(item.path.clone()));
        ids.retain(|id| seen_ids.insert(id.clone()));
        Ok((ids, items))
    }
}

/// Returns the deleted session `root` and the subagents that were deleted with it.
fn list_batch_subtree<'a>(graph: &'a SessionGraph, root: &TrashItem) -> Result<Vec<&'a TrashItem>> {
    let batch_items: HashMap<_, _> = (graph.read_trash_index()?.all_items_by_id.values().flatten())
        .filter(|item| item.batch_directory == root.batch_directory)
        .filter(|item| item.category.stores_directories())
        .map(|item| (&item.id, item))
        .collect();
    let mut tree = SessionTree::default();
    for (&id, item) in &batch_items {
        tree.add_entry(id.clone(), SessionEntry::from_session(item.session.clone()));
    }
    Ok(tree.list_subtree_ids([root.id.clone()]).iter().map(|id| batch_items[id]).collect())
}

/// Returns `id` and its descendants for a permanent deletion. Omits a descendant that is in the
/// home, unless `home_ids` has it.
pub(super) fn list_ids_to_purge(
    graph: &SessionGraph,
    id: &str,
    home_ids: &HashSet<&String>,
) -> Result<Vec<String>> {
    let mut ids = graph.list_session_files(id).list_subtree_ids()?;
    ids.retain(|id| home_ids.contains(id) || !graph.home_tree.entries.contains_key(id));
    Ok(ids)
}

//! Sessions with their headers, by id and by parent.

use std::{
    collections::{HashMap, HashSet},
    iter,
};

use super::{Session, activity};
use crate::events::Header;

pub struct SessionEntry {
    pub session: Session,
    /// `None` if the header cannot be read.
    pub header: Option<Header>,
}

impl SessionEntry {
    pub fn from_session(session: Session) -> Self {
        Self { header: session.read_header().ok(), session }
    }

    pub fn read_last_activity_time(&self) -> Option<i64> {
        activity::read_last_activity_time(&self.session, self.header.as_ref()?).ok()
    }

    pub fn get_parent_id(&self) -> Option<&str> {
        self.header.as_ref()?.get_parent_id()
    }
}

/// Sessions by id, and by id of their parent.
#[derive(Default)]
pub struct SessionTree {
    pub entries: HashMap<String, SessionEntry>,
    /// Additional sessions whose id is already in `entries`.
    pub duplicates: Vec<SessionEntry>,
    child_ids_by_parent: HashMap<String, Vec<String>>,
}

impl SessionTree {
    pub fn add_entry(&mut self, id: String, entry: SessionEntry) {
        if self.entries.contains_key(&id) {
            return self.duplicates.push(entry);
        } else if let Some(parent_id) = entry.get_parent_id() {
            self.child_ids_by_parent.entry(parent_id.into()).or_default().push(id.clone());
        }
        self.entries.insert(id, entry);
    }

    pub fn get_parent_id(&self, id: &str) -> Option<&str> {
        self.entries.get(id)?.get_parent_id()
    }

    pub fn get_child_ids(&self, id: &str) -> &[String] {
        self.child_ids_by_parent.get(id).map_or_default(Vec::as_slice)
    }

    /// Yields the ancestors of `id`, nearest first. Stops at a missing parent or after a cycle.
    pub fn list_ancestor_ids(&self, id: &str) -> impl Iterator<Item = &str> {
        iter::successors(self.get_parent_id(id), |id| self.get_parent_id(id))
            .take(self.entries.len())
    }

    /// Returns `root_ids` and all their descendants, each once and after its parent.
    pub fn list_subtree_ids(&self, root_ids: impl IntoIterator<Item = String>) -> Vec<String> {
        let mut seen_ids = HashSet::new();
        let mut subtree_ids: Vec<_> =
            root_ids.into_iter().filter(|id| seen_ids.insert(id.clone())).collect();
        let mut next_index = 0;
        while let Some(id) = subtree_ids.get(next_index) {
            let child_ids = self.get_child_ids(id).iter().filter(|&id| seen_ids.insert(id.clone()));
            subtree_ids.extend(child_ids.cloned());
            next_index += 1;
        }
        subtree_ids
    }
}

impl FromIterator<Session> for SessionTree {
    fn from_iter<I: IntoIterator<Item = Session>>(sessions: I) -> Self {
        let mut tree = Self::default();
        sessions.into_iter().for_each(|session| {
            tree.add_entry(session.get_id(), SessionEntry::from_session(session))
        });
        tree
    }
}

//! The single definition of which files belong to a session.

pub mod message_copies;
pub mod temp_files;

use std::{
    cell::OnceCell,
    collections::{BTreeSet, HashSet},
    path::{Path, PathBuf},
};

use temp_files::FileUsage;

use super::{Session, path_encoding, session_graph::SessionGraph, trash::TrashItem};
use crate::{
    error::{PathContext, Result},
    fs::{atomic, paths},
};

/// A view of one session's files. Each method reads only what its answer needs.
pub struct SessionFiles<'a> {
    graph: &'a SessionGraph,
    id: &'a str,
    file_usages: OnceCell<Vec<FileUsage>>,
}

impl SessionGraph {
    /// `id` need not exist: the cache and the trash can outlive a session's directory.
    pub fn list_session_files<'a>(&'a self, id: &'a str) -> SessionFiles<'a> {
        SessionFiles { graph: self, id, file_usages: OnceCell::new() }
    }

    /// Returns the size of session `id` and its descendants in the home.
    pub fn compute_subtree_bytes(&self, id: &str) -> Result<u64> {
        let ids = self.home_tree.list_subtree_ids([id.into()]);
        ids.iter().map(|id| self.list_session_files(id).compute_size_bytes()).sum()
    }
}

impl<'a> SessionFiles<'a> {
    pub fn get_session(&self) -> Option<&'a Session> {
        self.graph.home_tree.entries.get(self.id).map(|entry| &entry.session)
    }

    /// Returns its cache record and DSH's backup copies of that record.
    pub fn list_cache_records(&self) -> Result<&'a [PathBuf]> {
        self.graph.index.list_cache_records(self.id)
    }

    /// Returns its deleted directories, saved logs and superseded generations, newest first.
    pub fn list_trash_items(&self) -> Result<&'a [TrashItem]> {
        let items_by_id = &self.graph.read_trash_index()?.all_items_by_id;
        Ok(items_by_id.get(self.id).map_or_default(Vec::as_slice))
    }

    /// Returns the files in its directory in the home: every generation, temporary files, and
    /// copies that other tools left there.
    pub fn list_directory_entries(&self) -> Result<Vec<PathBuf>> {
        let Some(directory) = self.get_session().map(Session::get_directory) else {
            return Ok(Vec::new());
        };
        paths::list_directory(directory).with_path_context(directory)
    }

    /// Returns its log in the home, and its logs in the trash.
    fn list_logs(&self) -> Result<Vec<&'a Session>> {
        let trashed_logs = self.list_trash_items()?.iter().map(|item| &item.session);
        Ok(self.get_session().into_iter().chain(trashed_logs).collect())
    }

    /// Returns its files and directories in the sessions tree, the cache and the trash. A path may
    /// not exist.
    pub fn list_stored_paths(&self) -> Result<Vec<PathBuf>> {
        let duplicates = self.graph.home_tree.duplicates.iter().map(|entry| &entry.session);
        let logs = duplicates.filter(|log| log.get_id() == self.id).chain(self.list_logs()?);
        let mut paths: Vec<_> = logs.map(|log| log.get_directory().to_owned()).collect();
        paths.extend(self.list_trash_items()?.iter().flat_map(TrashItem::get_cache_record_paths));
        paths.extend_from_slice(self.list_cache_records()?);
        paths.extend(self.list_partly_removed_directories());
        Ok(paths)
    }

    /// Returns the directories that an interrupted removal left where DSH does not scan.
    pub fn list_partly_removed_directories(&self) -> Vec<PathBuf> {
        let name = path_encoding::encode_session_directory(self.id);
        let projects = self.graph.index.project_directories.iter();
        let directories =
            projects.map(|project| project.join(atomic::REMOVAL_DIRECTORY).join(&name));
        directories.filter(|directory| directory.exists()).collect()
    }

    pub fn compute_size_bytes(&self) -> Result<u64> {
        let entries = self.list_directory_entries()?;
        let files = entries.iter().chain(self.list_cache_records()?);
        files.map(|path| paths::compute_size_bytes(path).with_path_context(path)).sum()
    }

    /// Returns its id and then those of its subagents at any depth, in the home or the trash.
    pub fn list_subtree_ids(&self) -> Result<Vec<String>> {
        let trash_index = self.graph.read_trash_index()?;
        let trees = [&self.graph.home_tree, &trash_index.tree, &trash_index.saved_log_tree];
        let (mut ids, mut seen_ids) = (vec![self.id.to_owned()], HashSet::from([self.id]));
        let mut next_index = 0;
        while let Some(id) = ids.get(next_index) {
            let child_ids = trees.map(|tree| tree.get_child_ids(id)).into_iter().flatten();
            ids.extend(child_ids.filter(|child_id| seen_ids.insert(child_id)).cloned());
            next_index += 1;
        }
        Ok(ids)
    }
}

/// Returns the session files that remain if `directory` is removed, because it or a file in it is
/// a symlink. A linked directory may also contain unrelated files, which are omitted.
pub fn list_link_targets(directory: &Path) -> Result<BTreeSet<PathBuf>> {
    let is_session_file = |path: &PathBuf| {
        ["session", "dsh-plumbing."]
            .iter()
            .any(|prefix| paths::get_file_name(path).starts_with(prefix))
            && path.is_file()
    };
    let mut targets = BTreeSet::new();
    let entries = paths::list_directory(directory).with_path_context(directory)?;
    for path in entries.into_iter().filter(is_session_file) {
        if directory.is_symlink() {
            targets.insert(paths::resolve_symlinks(directory).join(paths::get_file_name(&path)));
        }
        targets.extend(path.is_symlink().then(|| paths::resolve_symlinks(&path)));
    }
    Ok(targets)
}

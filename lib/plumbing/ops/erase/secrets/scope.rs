//! Lists the files in which to search for secrets.

use std::{
    collections::{BTreeSet, HashSet},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use walkdir::WalkDir;

use crate::{
    error::{Error, Result, ignore_not_found},
    fs::paths,
    home::{Home, cache, external_files, index::SessionIndex, session_graph::SessionGraph, trash},
    ops::erase::schedules::get_schedule_path,
    transaction::HostMemory,
};

/// The named sessions, their subagents, and the sessions that have copies of their messages.
pub(super) fn expand_session_ids(
    index: Arc<SessionIndex>,
    named_ids: &[String],
) -> Result<BTreeSet<String>> {
    let graph = SessionGraph::from_index(index)?;
    let mut ids = BTreeSet::new();
    for id in named_ids {
        let copy_ids = graph.list_session_files(id).list_copy_ids()?;
        for id in copy_ids.iter().chain([id]) {
            ids.extend(graph.list_session_files(id).list_subtree_ids()?);
        }
    }
    Ok(ids)
}

#[derive(Default)]
pub(super) struct FileList {
    pub files: Vec<PathBuf>,
    /// The directories and links that cannot be read.
    pub errors: Vec<(PathBuf, Error)>,
    has_symlinks: bool,
}

impl FileList {
    /// Lists the files of `home`. Follows symlinks only in the directories that DSH or dsh-plumbing
    /// manages, because another one, such as a skill, can lead to any directory.
    pub fn from_home(home: &Home) -> Self {
        let mut list = Self::default();
        let mut roots = vec![home.sessions_root.clone(), trash::get_trash_directory(home)];
        let names = ["dsh-plumbing", "storages", "attachments", "cache"];
        roots.extend(names.map(|name| home.directory.join(name)));
        roots.extend(
            [home.get_storage_directory(), home.get_attachments_directory()]
                .into_iter()
                .filter(|root| root.starts_with(&home.directory)),
        );
        roots.extend(home.list_relocated_roots());
        let mut seen_roots = HashSet::new();
        roots.retain(|root| seen_roots.insert(root.clone()));
        roots.iter().for_each(|root| list.add_tree(root, true, &roots));
        list.add_tree(&home.directory, false, &roots);
        // The link of a trashed session can be relative to its original directory.
        for item in trash::list_trash_items(home).unwrap_or_default() {
            if item.path.is_symlink() {
                list.has_symlinks = true;
                list.add_tree(item.session.get_directory(), true, &[]);
            }
        }
        list.files.extend(external_files::list_spill_files(home));
        list.files
            .extend(external_files::list_owned_files(external_files::list_diff_directories()));
        list.remove_duplicates()
    }

    /// Lists the inventory of each of the sessions `ids`, and the files that all sessions share.
    pub fn from_sessions(
        index: Arc<SessionIndex>,
        ids: &BTreeSet<String>,
        host_memory: &HostMemory,
    ) -> Result<Self> {
        let (graph, mut list) = (SessionGraph::from_index(index)?, Self::default());
        let home = graph.get_home();
        let mut diff_directories = Vec::from_iter(host_memory.diff_directories.values().cloned());
        for files in ids.iter().map(|id| graph.list_session_files(id)) {
            files.list_stored_paths()?.iter().for_each(|path| list.add_tree(path, true, &[]));
            list.files.extend(files.list_attachments()?);
            list.files.extend(files.list_spill_files()?);
            diff_directories.extend(files.list_diff_directories()?);
        }
        list.files.extend(external_files::list_owned_files(diff_directories));
        list.files.extend(host_memory.jobs.iter().flat_map(|job| job.spill_paths.clone()));
        list.files.extend(home.list_search_index_files()?);
        list.files.extend(trash::list_saved_schedule_files(home)?);
        list.files.extend([cache::get_legacy_cache_path(home), get_schedule_path(home)]);
        list.files.retain(|path| path.is_file());
        Ok(list.remove_duplicates())
    }

    /// Adds the regular files at or below `root`, except those below `other_roots`.
    fn add_tree(&mut self, root: &Path, follows_symlinks: bool, other_roots: &[PathBuf]) {
        if root.is_symlink() && !root.exists() {
            return self.add_error(root, io::Error::other("the target of the link does not exist"));
        }
        let entries = WalkDir::new(root).follow_links(follows_symlinks).sort_by_file_name();
        let entries = entries.into_iter().filter_entry(|entry| {
            let path = entry.path().as_os_str();
            entry.depth() == 0
                || entry.file_name() != "node_modules"
                    && !other_roots.iter().any(|root| root.as_os_str() == path)
        });
        for entry in entries {
            match entry {
                Ok(entry) => {
                    let is_symlink = entry.path_is_symlink();
                    self.has_symlinks |= is_symlink;
                    if entry.file_type().is_file() || is_symlink && entry.path().is_file() {
                        self.files.push(entry.into_path());
                    }
                }
                Err(error) if error.loop_ancestor().is_some() => {}
                Err(error) => {
                    let path = error.path().unwrap_or(root).to_owned();
                    if let Err(error) = ignore_not_found::<()>(Err(error.into())) {
                        self.add_error(&path, error);
                    }
                }
            }
        }
    }

    fn add_error(&mut self, path: &Path, error: io::Error) {
        self.errors.push((path.into(), Error::from(error).with_context(path.display())));
    }

    /// Keeps the first path of each file, which for a log is the one that DSH opens.
    fn remove_duplicates(mut self) -> Self {
        let mut seen_paths = HashSet::new();
        self.files.retain(|path| {
            let path = if self.has_symlinks { paths::resolve_symlinks(path) } else { path.clone() };
            seen_paths.insert(path.into_os_string())
        });
        self
    }
}

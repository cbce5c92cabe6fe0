//! The trash stores data that cannot be recovered from the log alone. Its layout is a stored
//! format: see dsh-log(5).
//!
//! It has no manifest, and does not depend on the operation log.

use std::{
    cmp::Reverse,
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Home, Session, index::SessionIndex, path_encoding, session};
use crate::{
    error::{PathContext, Result},
    fs::{atomic, get_current_time_ms, paths},
    home::session::LogLocation,
};

/// A deleted session's cache record. It is inside the session directory, so one rename moves both.
pub const CACHE_BACKUP_FILE: &str = "dsh-plumbing.cache.json";
/// A deleted session's schedules and sidebar entries, also stored inside its directory.
pub const REGISTRY_BACKUP_FILE: &str = "dsh-plumbing.registry.json";

/// Follows the transaction's id in the name of a batch that has one file of a repaired layout.
const COPY_BATCH_INFIX: &str = "-copy";
const REGISTRY_DIRECTORY: &str = "storages";

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TrashCategory {
    /// The whole directory of a deleted subagent.
    Subagent,
    /// The whole directory of a deleted session, or of a subagent deleted with it.
    Session,
    /// A log as it was before a repair or a forced write.
    SavedLog,
    /// A log that a migration had superseded.
    Generation,
}

impl TrashCategory {
    const ALL: [Self; 4] = [Self::Subagent, Self::Session, Self::SavedLog, Self::Generation];

    fn get_directory_name(self) -> &'static str {
        match self {
            Self::Subagent => "subagents",
            Self::Session => "deleted",
            Self::SavedLog => "logs",
            Self::Generation => "generations",
        }
    }

    pub fn stores_directories(self) -> bool {
        matches!(self, Self::Subagent | Self::Session)
    }
}

pub fn get_trash_directory(home: &Home) -> PathBuf {
    home.get_state_directory().join("trash")
}

/// Generates a unique id that starts with the time. That of a transaction names its trash batch.
pub fn generate_timestamped_id() -> String {
    format!("{}-{:.8}", get_current_time_ms(), Uuid::new_v4().to_string())
}

/// Returns the trash path for `session_directory`, or for the files that are saved from it.
pub fn get_trash_path(
    home: &Home,
    batch_name: &str,
    category: TrashCategory,
    session_directory: &Path,
) -> PathBuf {
    let category_directory =
        get_trash_directory(home).join(batch_name).join(category.get_directory_name());
    category_directory
        .join(paths::get_file_name(paths::get_parent(session_directory)))
        .join(paths::get_file_name(session_directory))
}

/// Several copies of one log can have the same file name, so each gets a batch of its own.
pub fn format_copy_batch_name(batch_name: &str, copy_index: usize) -> String {
    format!("{batch_name}{COPY_BATCH_INFIX}{copy_index}")
}

/// Returns the trash path for the workspace or schedule file `file_name`.
pub fn get_saved_registry_path(home: &Home, batch_name: &str, file_name: &str) -> PathBuf {
    get_trash_directory(home).join(batch_name).join(REGISTRY_DIRECTORY).join(file_name)
}

/// Returns the workspace and schedule files that were saved at or before `cutoff_ms`.
pub fn list_saved_registry_files(home: &Home, cutoff_ms: i64) -> Result<Vec<PathBuf>> {
    let list_directory = |path: &Path| paths::list_directory(path).with_path_context(path);
    let mut files = Vec::new();
    for batch_directory in list_directory(&get_trash_directory(home))? {
        if parse_batch_time(&batch_directory).is_some_and(|time| time <= cutoff_ms) {
            files.extend(list_directory(&batch_directory.join(REGISTRY_DIRECTORY))?);
        }
    }
    Ok(files)
}

/// Returns the schedule files that repairs have saved.
pub fn list_saved_schedule_files(home: &Home) -> Result<Vec<PathBuf>> {
    let mut files = list_saved_registry_files(home, i64::MAX)?;
    files.retain(|path| path.ends_with("schedule.json"));
    Ok(files)
}

/// Parses the creation time, in Unix ms, from the name of `batch_directory`.
pub fn parse_batch_time(batch_directory: &Path) -> Option<i64> {
    paths::get_file_name(batch_directory).split('-').next()?.parse().ok()
}

#[derive(Clone)]
pub struct TrashItem {
    pub category: TrashCategory,
    pub id: String,
    /// Has no home while it is in the trash.
    pub session: Session,
    /// The directory or file to restore.
    pub path: PathBuf,
    /// The session's directory in the home.
    pub original_directory: PathBuf,
    pub batch_directory: PathBuf,
}

impl TrashItem {
    pub fn get_trashed_time(&self) -> Option<i64> {
        parse_batch_time(&self.batch_directory)
    }

    /// Whether a repair of the layout saved it. Its name or encoding may make DSH fail.
    pub fn is_layout_copy(&self) -> bool {
        paths::get_file_name(&self.batch_directory).contains(COPY_BATCH_INFIX)
    }

    /// Orders items from newest to oldest.
    pub fn get_sort_key(&self) -> (Reverse<Option<i64>>, String) {
        (Reverse(self.get_trashed_time()), self.id.clone())
    }

    pub fn compute_size_bytes(&self) -> Result<u64> {
        let record_bytes =
            paths::compute_size_bytes(&self.path.join(CACHE_BACKUP_FILE)).unwrap_or(0);
        Ok(paths::compute_size_bytes(&self.path)
            .with_path_context(&self.path)?
            .saturating_sub(record_bytes))
    }

    /// Returns the possible paths of the cache record. Version 0.1.0 stored it in the batch's
    /// `cache` directory.
    pub fn get_cache_record_paths(&self) -> [PathBuf; 2] {
        let legacy_path = self
            .batch_directory
            .join("cache")
            .join(format!("{}.json", paths::get_file_name(&self.original_directory)));
        [self.session.get_directory().join(CACHE_BACKUP_FILE), legacy_path]
    }
}

/// Returns the directories, in the projects and the trash, that an interrupted removal left behind.
pub fn list_partly_removed_directories(index: &SessionIndex) -> Vec<PathBuf> {
    let trash_entries = paths::walk_tree(&get_trash_directory(&index.home))
        .flatten()
        .map(|entry| entry.into_path());
    let project_entries =
        index.project_directories.iter().map(|project| project.join(atomic::REMOVAL_DIRECTORY));
    trash_entries
        .chain(project_entries)
        .filter(|path| path.ends_with(atomic::REMOVAL_DIRECTORY) && path.exists())
        .collect()
}

/// Returns every item in the trash, newest first.
pub fn list_trash_items(home: &Home) -> Result<Vec<TrashItem>> {
    let list_directory = |path: &Path| paths::list_directory(path).with_path_context(path);
    let mut items = Vec::new();
    for batch_directory in list_directory(&get_trash_directory(home))? {
        for category in TrashCategory::ALL {
            for project in list_directory(&batch_directory.join(category.get_directory_name()))? {
                for path in list_directory(&project)? {
                    let original_directory = home
                        .sessions_root
                        .join(paths::get_file_name(&project))
                        .join(paths::get_file_name(&path));
                    items.extend(list_items_in_directory(
                        &path,
                        original_directory,
                        category,
                        &batch_directory,
                    )?);
                }
            }
        }
    }
    items.sort_by_cached_key(TrashItem::get_sort_key);
    Ok(items)
}

fn list_items_in_directory(
    path: &Path,
    original_directory: PathBuf,
    category: TrashCategory,
    batch_directory: &Path,
) -> Result<Vec<TrashItem>> {
    // A relative symlink must be resolved against its original parent directory.
    let target = fs::read_link(path)
        .map(|link_target| paths::get_parent(&original_directory).join(link_target));
    let mut log_paths =
        session::list_generations(target.as_deref().unwrap_or(path)).with_path_context(path)?;
    if category.stores_directories() {
        log_paths = Vec::from_iter(log_paths.pop());
    }
    let build_item = |log: PathBuf| TrashItem {
        category,
        id: path_encoding::decode_session_id(&paths::get_file_name(path)),
        path: if category.stores_directories() { path.into() } else { log.clone() },
        session: Session { log_path: log, location: LogLocation::Inactive },
        original_directory: original_directory.clone(),
        batch_directory: batch_directory.into(),
    };
    Ok(log_paths.into_iter().map(build_item).collect())
}

//! The steps of a plan. A journal stores them, so they contain paths and ids but no content.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::RegistryUpdate;
use crate::{
    error::{Cause, Error, PathContext, Result, ignore_not_found},
    fs::{paths, to_epoch_ms},
    home::{Session, path_encoding::Generation, queue::Queue, session::find_newest_generation},
};

/// The state of a log that a step expects.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LogStamp {
    pub path: PathBuf,
    pub bytes: u64,
    pub modified_ms: i64,
    /// `None` for a log that DSH never opens, such as one in the trash.
    pub lock_path: Option<PathBuf>,
}

impl LogStamp {
    pub fn read(path: &Path, lock_path: Option<PathBuf>) -> Result<Self> {
        let metadata = ignore_not_found(fs::metadata(path)).with_path_context(path)?;
        let bytes = metadata.as_ref().map_or_default(fs::Metadata::len);
        let modified_ms =
            metadata.and_then(|metadata| metadata.modified().ok()).map_or_default(to_epoch_ms);
        Ok(Self { path: path.into(), bytes, modified_ms, lock_path })
    }

    pub fn from_session(session: &Session) -> Result<Self> {
        Self::read(&session.log_path, Some(session.get_lock_path()))
    }

    /// Returns `Cause::Busy` if the log has changed, or a migration has superseded it.
    pub fn require_unchanged(&self) -> Result<()> {
        let directory = paths::get_parent(&self.path);
        let is_in_session_directory = self
            .lock_path
            .as_deref()
            .is_some_and(|path| path != self.path && paths::get_parent(path) == directory);
        let is_superseded = is_in_session_directory
            && find_newest_generation(directory)?
                .is_some_and(|newest| get_version(&newest) > get_version(&self.path));
        if is_superseded || Self::read(&self.path, self.lock_path.clone())? != *self {
            return Err(Error::new(Cause::Busy, "busy: the log changed after it was read"))
                .with_path_context(&self.path);
        }
        Ok(())
    }
}

fn get_version(log_path: &Path) -> Option<u64> {
    Generation::from_file_name(&paths::get_file_name(log_path)).map(|generation| generation.version)
}

/// A synced temporary file, and the file that it replaces. Both paths have symlinks resolved.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewFile {
    pub temp_path: PathBuf,
    pub path: PathBuf,
}

/// Steps are applied in the order of their variants, so that DSH can load the home after any of
/// them. Applying a step twice has no further effect.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Step {
    /// Saves a log before it is replaced, or imports an attachment before its log.
    CopyFile {
        path: PathBuf,
        destination: PathBuf,
    },
    /// Moves an attachment out of the trash, before any log that references it is added.
    RestoreFile {
        path: PathBuf,
        destination: PathBuf,
    },
    /// Precedes the removal of the children, so that no row is missed.
    EnqueueRows {
        parent_id: String,
        child_ids: BTreeSet<String>,
    },
    /// The cache steps precede the logs, so that the cache never has data that a log lacks.
    RemoveCacheRecords {
        ids: BTreeSet<String>,
        paths: Vec<PathBuf>,
    },
    WriteFile {
        file: NewFile,
    },
    TrimCacheRecord {
        id: String,
        cwd: Option<String>,
    },
    /// Precedes the logs, through which a repeated command finds the file.
    RemoveDerivedFile {
        path: PathBuf,
    },
    /// Sessions are added before their catalog rows, so that no row lacks its child.
    CreateSession {
        file: NewFile,
    },
    RestoreSession {
        id: String,
        path: PathBuf,
        destination: PathBuf,
        file: Option<NewFile>,
        cache_backup: Option<PathBuf>,
        cwd: Option<String>,
    },
    /// The temporary file contains one frame, which DSH reads completely or not at all.
    AppendLog {
        expected: LogStamp,
        file: NewFile,
    },
    ReplaceLog {
        expected: LogStamp,
        file: NewFile,
    },
    MoveSession {
        expected: LogStamp,
        path: PathBuf,
        destination: PathBuf,
        file: Option<NewFile>,
    },
    /// Sessions are removed after their catalog rows. DSH tolerates a child without a row.
    TrashSession {
        expected: LogStamp,
        id: String,
        path: PathBuf,
        destination: PathBuf,
    },
    RemoveSession {
        expected: LogStamp,
        path: PathBuf,
    },
    TrashFile {
        path: PathBuf,
        destination: PathBuf,
    },
    /// Follows the logs, because a turn fails while an image that it shows is missing.
    RemovePath {
        path: PathBuf,
    },
    DequeueRows {
        rows: Queue,
    },
    /// Last, because DSH attaches a session to a workspace only if its header matches.
    UpdateRegistry {
        updates: Vec<RegistryUpdate>,
    },
}

impl Step {
    pub fn get_rank(&self) -> u8 {
        match self {
            Self::CopyFile { .. } | Self::RestoreFile { .. } => 0,
            Self::EnqueueRows { .. } => 1,
            Self::RemoveCacheRecords { .. } => 2,
            Self::WriteFile { .. } => 3,
            Self::TrimCacheRecord { .. } => 4,
            Self::RemoveDerivedFile { .. } => 5,
            Self::CreateSession { .. } => 6,
            Self::RestoreSession { .. } => 7,
            Self::AppendLog { .. } => 8,
            Self::ReplaceLog { .. } => 9,
            Self::MoveSession { .. } => 10,
            Self::TrashSession { .. } => 11,
            Self::RemoveSession { .. } => 12,
            Self::TrashFile { .. } => 13,
            Self::RemovePath { .. } => 14,
            Self::DequeueRows { .. } => 15,
            Self::UpdateRegistry { .. } => 16,
        }
    }

    /// Whether it only prepares for later steps, and changes no session.
    pub fn is_preparation(&self) -> bool {
        matches!(
            self,
            Self::CopyFile { .. }
                | Self::RestoreFile { .. }
                | Self::EnqueueRows { .. }
                | Self::RemoveCacheRecords { .. }
                | Self::WriteFile { .. }
                | Self::TrimCacheRecord { .. }
                | Self::RemoveDerivedFile { .. }
        )
    }

    pub fn adds_session(&self) -> bool {
        matches!(self, Self::CreateSession { .. } | Self::RestoreSession { .. })
    }

    pub fn frees_space(&self) -> bool {
        matches!(self, Self::RemoveSession { .. } | Self::RemovePath { .. })
    }

    pub fn get_expected_stamp(&self) -> Option<&LogStamp> {
        match self {
            Self::AppendLog { expected, .. }
            | Self::ReplaceLog { expected, .. }
            | Self::MoveSession { expected, .. }
            | Self::TrashSession { expected, .. }
            | Self::RemoveSession { expected, .. } => Some(expected),
            _ => None,
        }
    }

    /// Returns the step as a dry run prints it, without the fields that only its execution needs.
    pub fn build_description(&self) -> Result<Value> {
        let mut description = serde_json::to_value(self)?;
        let fields = description.as_object_mut().expect("a step is serialized as an object");
        if let Some(Value::Object(mut file)) = fields.shift_remove("file") {
            fields.entry("path").or_insert(file["path"].take());
        }
        fields.retain(|key, value| {
            !value.is_null() && !["expected", "cacheBackup"].contains(&key.as_str())
        });
        Ok(description)
    }
}

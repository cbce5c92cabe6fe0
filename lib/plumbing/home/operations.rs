//! The operation log: one line for each transaction that changed the home, with the data to undo
//! it. It contains no conversation text. This is a stored format: see dsh-log(5).

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs,
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use super::{Home, trash::TrashCategory, workspaces::WorkspaceChange};
use crate::{
    error::{PathContext, Result, ignore_not_found},
    limits::{MAX_OPERATION_COUNT, MAX_OPERATION_LOG_BYTES},
};

/// One part of the inverse of an operation. DSH appends to logs between an edit and its undo, so
/// an action names ids and seqs, never byte offsets.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum UndoAction {
    /// Undoes the tombstone at `seq`, which covered `removed_seqs`.
    Unhide {
        session: String,
        seq: u64,
        removed_seqs: Vec<u64>,
    },
    Hide {
        session: String,
        seqs: Vec<u64>,
    },
    RestoreRows {
        session: String,
        child_ids: BTreeSet<String>,
    },
    RetireRows {
        session: String,
        child_ids: BTreeSet<String>,
    },
    /// Restores directories from the trash. Each id follows that of its parent.
    RestoreSessions {
        ids: Vec<String>,
    },
    TrashSessions {
        ids: Vec<String>,
        category: TrashCategory,
    },
    /// Sets the header's `cwd`, and moves the directory to match.
    Move {
        session: String,
        cwd: Option<String>,
    },
    /// Moves the directory into the directory named `project`, without changing the header.
    MoveDirectory {
        session: String,
        project: String,
    },
    SetWorkspace {
        session: String,
        workspace: Option<String>,
    },
    ChangeWorkspace {
        change: WorkspaceChange,
    },
    /// Removes the events that an import appended at `start_seq..end_seq`.
    TruncateLog {
        session: String,
        start_seq: u64,
        end_seq: u64,
    },
    /// Restores the saved log of transaction `batch`, or else a later copy with the same size and
    /// modification time.
    RestoreLog {
        session: String,
        batch: String,
        bytes: u64,
        modified_ms: i64,
    },
    /// Restores attachments from the trash. `hashes` is sorted.
    RestoreAttachments {
        hashes: Vec<String>,
    },
    /// Reverts a change to the file at `path`, which is relative to the sessions root.
    RestoreLogFile {
        session: String,
        path: PathBuf,
        /// Relative to the trash. `None` if the file did not exist.
        saved_path: Option<PathBuf>,
        /// The time of the last conversation event that was written. `None` if the file was removed.
        activity_ms: Option<i64>,
    },
    /// Restores the workspace or schedule file `name` that transaction `batch` has saved.
    RestoreRegistryFile {
        name: String,
        batch: String,
        /// Identifies the content that replaced it, apart from the sessions `ignored_ids`.
        digest: String,
        ignored_ids: BTreeSet<String>,
    },
    /// Written by a later release.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OperationClass {
    /// Changes nothing that the user or the model sees, so `dsh-restore --last` skips it.
    #[default]
    Maintenance,
    /// Reverts the operations in `reverted_ids`.
    Undo,
    Reversible,
    #[serde(other)]
    Irreversible,
}

/// What one transaction changed. The transactions of one command have the same `id`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Operation {
    pub id: String,
    /// The id of the transaction, which is also the name of its directory in the trash.
    pub batch: String,
    pub time: i64,
    pub command: String,
    pub class: OperationClass,
    pub sessions: BTreeSet<String>,
    pub summaries: Vec<String>,
    pub undo_actions: Vec<UndoAction>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reverted_ids: Vec<String>,
    /// Whether a later operation has reverted this one.
    #[serde(skip)]
    pub is_reverted: bool,
    /// The `batch` of each of its transactions.
    #[serde(skip)]
    pub batches: HashSet<String>,
}

impl Operation {
    /// Describes a change that has no `UndoAction`.
    pub fn add_change(&mut self, class: OperationClass, summary: impl Into<String>) {
        self.class = self.class.max(class);
        self.summaries.push(summary.into());
    }

    /// Describes a change that `undo_actions` revert.
    pub fn add_reversible_change(
        &mut self,
        summary: impl Into<String>,
        undo_actions: impl IntoIterator<Item = UndoAction>,
    ) {
        self.add_change(OperationClass::Reversible, summary);
        self.undo_actions.extend(undo_actions);
    }

    /// Whether it is a change of the user's that is still in effect.
    pub fn is_in_effect(&self) -> bool {
        self.class >= OperationClass::Reversible && !self.is_reverted
    }

    pub fn format_summary(&self) -> String {
        const MAX_LISTED_CHANGES: usize = 3;
        let listed_count = self.summaries.len().min(MAX_LISTED_CHANGES);
        match (self.summaries[..listed_count].join("; "), self.summaries.len() - listed_count) {
            (summary, 0) => summary,
            (summary, omitted_count) => format!("{summary}; and {omitted_count} more"),
        }
    }
}

/// Contains the log, the journals of running transactions and the pending registry updates.
pub fn get_operations_directory(home: &Home) -> PathBuf {
    home.get_state_directory().join("operations")
}

pub fn get_log_path(home: &Home) -> PathBuf {
    get_operations_directory(home).join("log.ndjson")
}

fn read_log_bytes(home: &Home) -> Result<Vec<u8>> {
    let path = get_log_path(home);
    Ok(ignore_not_found(fs::read(&path)).with_path_context(&path)?.unwrap_or_default())
}

/// Yields each line with its record, newest first. Skips a line that a crash truncated.
fn parse_lines(log_bytes: &[u8]) -> impl Iterator<Item = (&[u8], Operation)> {
    let lines = log_bytes.rsplit(|&byte| byte == b'\n');
    lines.filter_map(|line| Some((line, serde_json::from_slice(line).ok()?)))
}

/// Returns the operations, newest first, with the transactions of each merged.
pub fn read_operations(home: &Home) -> Result<Vec<Operation>> {
    let (mut operations, mut index_by_id) = (Vec::<Operation>::new(), HashMap::new());
    let mut reverted_ids = HashSet::new();
    for (_, mut record) in parse_lines(&read_log_bytes(home)?) {
        reverted_ids.extend(record.reverted_ids.clone());
        record.batches.insert(record.batch.clone());
        let index = *index_by_id.entry(record.id.clone()).or_insert(operations.len());
        match operations.get_mut(index) {
            Some(operation) => {
                operation.class = operation.class.max(record.class);
                operation.sessions.extend(record.sessions);
                operation.batches.extend(record.batches);
                operation.summaries.append(&mut record.summaries);
                operation.undo_actions.append(&mut record.undo_actions);
            }
            None => operations
                .push(Operation { is_reverted: reverted_ids.contains(&record.id), ..record }),
        }
    }
    Ok(operations)
}

pub fn has_transaction(home: &Home, batch: &str) -> Result<bool> {
    Ok(parse_lines(&read_log_bytes(home)?).any(|(_, record)| record.batch == batch))
}

/// Returns the log without its oldest operations, or `None` if it is within the limits.
pub fn build_trimmed_log(home: &Home) -> Result<Option<Vec<u8>>> {
    let log_bytes = read_log_bytes(home)?;
    let (mut kept_ids, mut total_bytes, mut is_full) = (HashSet::new(), 0, false);
    let mut kept_lines = Vec::new();
    for (line, record) in parse_lines(&log_bytes) {
        if !kept_ids.contains(&record.id) {
            is_full |=
                kept_ids.len() == MAX_OPERATION_COUNT || total_bytes > MAX_OPERATION_LOG_BYTES;
            if is_full {
                continue;
            }
            kept_ids.insert(record.id);
        }
        total_bytes += line.len();
        kept_lines.extend([b"\n", line]);
    }
    kept_lines.reverse();
    Ok(is_full.then(|| kept_lines.concat()))
}

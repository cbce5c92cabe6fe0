//! Permanently erases text from disk. This is the only operation that makes no backup.

mod configured_roots;
mod raw_scan;
mod schedules;
mod secrets;
mod turns;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

pub use secrets::erase_secrets;
use serde::Serialize;
pub use turns::erase_turns;

use super::{EditOutcome, Home, RecordSource, Session};
pub use crate::model::secret_matcher::SecretMatcher;
use crate::{
    edits::erase::RedactionResult,
    error::{Error, Result, fail},
    fs::paths,
    home::cache,
    model::History,
    transaction::{BackupPolicy, Transaction, ValidatedLog},
};

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    #[default]
    Rewritten,
    Deleted,
    #[serde(rename = "left")]
    Skipped,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EraseReceipt {
    pub path: String,
    pub action: Action,
    #[serde(rename = "places")]
    pub match_count: usize,
    /// For a log, whether DSH had uploaded the erased text to the provider with the log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uploaded: Option<bool>,
    /// For a log, the turns that contained the text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turns: Option<BTreeSet<u64>>,
    /// For a log, the title by which text output names its session.
    #[serde(skip)]
    pub title: Option<String>,
    /// The ids of the schedules that are deleted from the file.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deleted_schedules: Vec<String>,
    /// The ids of the jobs that are redacted in the memory of a running DSH.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<String>,
}

impl EraseReceipt {
    fn from_file(path: &Path, action: Action, match_count: usize) -> Self {
        Self { path: paths::format_path(path), action, match_count, ..Self::default() }
    }

    fn from_log(log: &Session, erasure: &RedactionResult, history: &History) -> Self {
        let turns = erasure.changed_seqs.iter().filter_map(|&seq| find_turn_number(history, seq));
        Self {
            uploaded: Some(erasure.was_uploaded()),
            turns: Some(turns.collect()),
            title: history.title.clone(),
            ..Self::from_file(&log.log_path, Action::Rewritten, erasure.match_count)
        }
    }

    fn from_jobs(home: &Home, jobs: Vec<String>) -> Self {
        let receipt = Self::from_file(&get_memory_path(home), Action::Rewritten, jobs.len());
        Self { jobs, ..receipt }
    }
}

/// Returns the path that represents the memory of the running hosts in a receipt.
fn get_memory_path(home: &Home) -> PathBuf {
    home.get_state_directory().join("hosts")
}

/// Returns the turn that contains the event at `seq`, unless that is between turns.
fn find_turn_number(history: &History, seq: u64) -> Option<u64> {
    let turn =
        history.turns[..history.turns.partition_point(|turn| turn.start_seq <= seq)].last()?;
    turn.end.as_ref().is_none_or(|(end_seq, _)| seq <= *end_seq).then_some(turn.number)
}

fn build_outcome(home: &Home, receipt: EraseReceipt) -> EditOutcome<EraseReceipt> {
    EditOutcome::from_receipts(&RecordSource::from_home(home), [receipt])
}

/// Reports that `path` may still contain the text. `error` gives the reason.
fn build_skipped_outcome(home: &Home, path: &Path, error: Error) -> EditOutcome<EraseReceipt> {
    let receipt = EraseReceipt::from_file(path, Action::Skipped, 1);
    EditOutcome { errors: vec![error], ..build_outcome(home, receipt) }
}

/// Stages a log without a backup, and reduces its cache record to the new title for the sidebar.
fn stage_erased_log(
    transaction: &mut Transaction,
    log: &Session,
    validated_log: ValidatedLog,
) -> Result<()> {
    if let Some(home) = log.get_home().filter(|_| validated_log.is_changed()) {
        let (id, history) = (log.get_id(), validated_log.get_history());
        // A host writes the record of an open session itself.
        let record = cache::get_record_path(home, &id)
            .filter(|path| path.exists() && !transaction.is_open_in_host(log));
        transaction.stage_remove_cache_records(&id)?;
        if let Some(record) = record {
            transaction.stage_write_file(&record, &cache::build_title_record(history))?;
        }
    }
    transaction.stage_store_log(log, validated_log, BackupPolicy::Never).map(drop)
}

/// Stages the deletion of `files` before the logs change, so that a retry can still find them.
fn stage_delete_files(
    transaction: &mut Transaction,
    home: &Home,
    files: impl IntoIterator<Item = PathBuf>,
) -> EditOutcome<EraseReceipt> {
    let stage_deletion = |path: PathBuf| {
        let receipt = EraseReceipt::from_file(&path, Action::Deleted, 1);
        transaction.stage_remove_derived_file(path);
        receipt
    };
    EditOutcome::from_receipts(
        &RecordSource::from_home(home),
        files.into_iter().map(stage_deletion),
    )
}

/// Returns `Cause::Busy` if DSH is running, since it keeps `file` in memory and would rewrite it.
fn require_dsh_stopped(transaction: &mut Transaction, file: &Path) -> Result<()> {
    if transaction.is_dsh_running()? {
        fail!(
            Busy,
            "{}: busy: DSH has this file open; quit DSH, and run this again",
            file.display()
        );
    }
    Ok(())
}

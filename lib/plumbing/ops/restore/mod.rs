//! Restores hidden turns, catalog rows, deleted sessions and saved logs, and reverts operations.
//!
//! `requests` and `undo` translate what the user named into one `ChangeSet` per home.

mod change_set;
mod deleted_copies;
mod inherited;
mod log_changes;
mod repaired_files;
mod requests;
mod saved_logs;
mod undo;

use std::fs::File;

pub use log_changes::LogChanges;
pub use requests::{RestoreRequest, restore_in_home};
use serde::Serialize;
pub use undo::{OperationRecord, OperationSelector, list_operations, undo_operation};

use super::{
    EditOutcome, Home, Placeholder, TransactionRunner, TrashCategory, edit_log::edit_piped_log,
};
use crate::{
    edits::{restore::RestoreTombstoneReceipt, tombstones::SurfaceEffects},
    error::{Result, fail},
    home::session_graph::SessionGraph,
    model::{catalog::CatalogRow, surface::context::ContextChange},
    transaction::Transaction,
};

/// Asks the user a question, and returns whether the answer is yes.
pub type ConfirmationPrompt = fn(&str) -> Result<bool>;

#[derive(Default)]
pub struct RestoreOptions {
    /// Restores a saved log even over newer events.
    pub force: bool,
    /// Whether the same messages are restored in the user's forks.
    pub includes_forks: bool,
    /// If set, a restore that crosses the compaction threshold needs the user's confirmation.
    pub confirmation_prompt: Option<ConfirmationPrompt>,
    pub placeholder: Placeholder,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum RestoreReceipt {
    Turns(RestoreTombstoneReceipt),
    Session(RestoreSessionReceipt),
    Log(RestoreLogReceipt),
    Operation(UndoReceipt),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RestoreSessionReceipt {
    /// `None` for a session that has no parent in the home.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub child_id: Option<String>,
    status: &'static str,
    /// The seq of its row, if that was retired.
    seq: Option<u64>,
    name: Option<String>,
    label: Option<String>,
    /// The sessions that were restored from the trash.
    pub sessions: Vec<String>,
}

impl RestoreReceipt {
    pub fn get_effects(&self) -> Option<&SurfaceEffects> {
        if let Self::Turns(receipt) = self { Some(&receipt.effects) } else { None }
    }

    fn from_session(
        child_id: Option<String>,
        row: Option<&CatalogRow>,
        sessions: Vec<String>,
    ) -> Self {
        let (seq, name, label) =
            row.map_or_default(|row| (Some(row.seq), row.name.clone(), row.label.clone()));
        Self::Session(RestoreSessionReceipt {
            child_id,
            status: "restored",
            seq,
            name,
            label,
            sessions,
        })
    }
}

#[derive(Serialize)]
pub struct RestoreLogReceipt {
    status: &'static str,
    #[serde(rename = "what")]
    pub category: TrashCategory,
    /// Path of the backup of the replaced log.
    #[serde(rename = "saved")]
    pub backup_path: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UndoReceipt {
    status: &'static str,
    undone_id: String,
    pub undone_command: String,
    pub summary: String,
    /// That of the first session whose turns changed.
    #[serde(flatten)]
    context: Option<ContextChange>,
}

/// Returns a warning for each session in `outcome` that the restore takes over the threshold.
fn list_threshold_warnings(outcome: &EditOutcome<RestoreReceipt>) -> Vec<String> {
    let warnings = outcome.receipts.iter().filter_map(|(source, receipt)| {
        let context =
            receipt.get_effects()?.context.filter(ContextChange::crosses_threshold)?.after;
        Some(format!(
            "{}: this restore takes the context to {}% and over DSH's compaction threshold of {} \
             tokens, so the next prompt prunes or summarizes earlier turns, which cannot be undone",
            source.get_display_name(),
            context.percent?,
            context.threshold?
        ))
    });
    let mut warnings: Vec<_> = warnings.collect();
    warnings.dedup();
    warnings
}

/// Runs `plan` as a transaction. If it crosses the compaction threshold, asks first or adds a note.
fn run_restore(
    runner: &TransactionRunner,
    home: Option<&Home>,
    options: &RestoreOptions,
    plan: impl Fn(&mut Transaction) -> Result<EditOutcome<RestoreReceipt>>,
) -> Result<EditOutcome<RestoreReceipt>> {
    let prompt = options.confirmation_prompt.filter(|_| !options.force && !runner.dry_run);
    let mut unconfirmed_warnings = Vec::new();
    let result = runner.run_transaction(home, |transaction| {
        let mut outcome = plan(transaction)?;
        let warnings = list_threshold_warnings(&outcome);
        if prompt.is_some() && !warnings.is_empty() {
            // The question is asked after the transaction has released its locks.
            unconfirmed_warnings = warnings;
            fail!(Refused, "the restore was not confirmed; nothing changed");
        }
        outcome.notes.extend(warnings);
        Ok(outcome)
    });
    match prompt.filter(|_| !unconfirmed_warnings.is_empty()) {
        Some(prompt) if prompt(&format!("{}. Restore?", unconfirmed_warnings.join(". ")))? => {
            runner.run_transaction(home, plan)
        }
        _ => result,
    }
}

/// `graph` is that of the home that has the log's children, if it is known.
pub fn restore_in_piped_log(
    file: &File,
    changes: &LogChanges,
    graph: Option<&SessionGraph>,
    options: &RestoreOptions,
) -> Result<EditOutcome<RestoreReceipt>> {
    edit_piped_log(file, |draft, source| {
        changes.apply_to_standalone_log(draft, source, graph, &options.placeholder)
    })
}

//! Stores a log from a pipeline as a new session.

use std::{
    fs::File,
    io::{BufWriter, Seek, Write},
};

use serde::Serialize;

use super::{EditOutcome, Home, RecordSource, Session, TransactionRunner, squash};
use crate::{
    codec::chunks::Source,
    edits::repair::derived_session::{self, DerivedSessionWriter},
    error::{Result, fail},
    events::{ParseDepth, reader},
    fs::get_current_time_ms,
    home::{cache, operations::UndoAction, session, trash::TrashCategory},
    transaction::{Draft, RegistryUpdate, Transaction, ValidatedLog},
    validation::Finding,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CreateSessionReceipt {
    status: &'static str,
    pub turn_count: usize,
    /// The number of events.
    appended: u64,
}

/// Stores `stream` in `home` under a new id. `stream` must consist of complete, non-blank lines.
pub fn create_session(
    runner: &TransactionRunner,
    home: &Home,
    mut stream: &File,
) -> Result<EditOutcome<CreateSessionReceipt>> {
    stream.rewind()?;
    let (header, id) = (session::read_header(stream)?, squash::generate_session_id());
    let log_file = tempfile::tempfile()?;
    let new_header = header.apply_patch(|json, patch| {
        patch.set_member(json, "createdAt", get_current_time_ms().to_string())
    })?;
    (&log_file).write_all(&derived_session::build_header_line(&new_header, &id)?)?;
    let create_fold =
        |_| Ok(DerivedSessionWriter { output: BufWriter::new(&log_file), should_keep: &|_| true });
    let mut result =
        reader::read_log(Source::from_stored_file(stream)?, ParseDepth::Full, create_fold)?;
    if let Some(error) = result.invalid_line_error {
        fail!(Refused, "stdin: {error}");
    }
    result.fold.output.flush()?;
    runner.run_transaction(Some(home), |transaction| {
        let log = Draft::from_text_file(log_file.try_clone()?)?.validate_lenient()?;
        let history = log.get_history();
        let is_damage = |finding: &Finding| finding.is_damage() || finding.blocks_edits();
        if let Some(finding) = log.list_findings().into_iter().find(is_damage) {
            fail!(Refused, "DSH would not load the log on stdin: {}", finding.message);
        } else if (history.catalog.squash_marker.iter())
            .any(|marker| history.next_seq < marker.event_count)
            || history.pending_price_row.is_some()
        {
            fail!(Refused, "the log on stdin is truncated after {} events", history.next_seq);
        }
        let receipt = CreateSessionReceipt {
            status: "created",
            turn_count: history.turns.len(),
            appended: history.next_seq,
        };

        let session = stage_new_session(transaction, log, header.cwd.clone())?;
        Ok(EditOutcome::from_receipts(&RecordSource::new(&id, Some(&session)), [receipt]))
    })
}

/// Stages `log` as a new session that DSH lists with its title, under the directory `workspace`.
pub(super) fn stage_new_session(
    transaction: &mut Transaction,
    log: ValidatedLog,
    workspace: Option<String>,
) -> Result<Session> {
    let (history, snapshot) = (log.get_history(), transaction.read_snapshot()?);
    let id = history.header.id.clone();
    if let Some(record_path) =
        cache::get_record_path(&snapshot.home, &id).filter(|_| history.title.is_some())
    {
        transaction.stage_write_file(&record_path, &cache::build_title_record(history))?;
    }
    // DSH refuses every session if compressed and plain logs are in the same tree.
    let index = snapshot.read_index()?;
    let generation =
        index.list_session_ids().find_map(|id| index.find_session(&id).ok()??.get_generation());
    let is_compressed = generation.is_none_or(|generation| generation.is_compressed);
    let session = transaction.stage_create_session(log, is_compressed)?;
    if workspace.is_some() {
        transaction
            .stage_registry_update(RegistryUpdate::SetWorkspace { id: id.clone(), workspace });
    }
    let summary = format!("created {id}");
    let undo_action = UndoAction::TrashSessions { ids: vec![id], category: TrashCategory::Session };
    transaction.operation.add_reversible_change(summary, [undo_action]);
    Ok(session)
}

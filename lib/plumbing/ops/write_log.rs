//! Stores a log from a pipeline, unless that would lose events or revert an edit.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Seek, SeekFrom},
};

use serde::Serialize;

use super::{EditOutcome, RecordSource, Session, TransactionRunner, edit_log::update_price_rows};
use crate::{
    codec::{Span, json::Document, splices::Splices},
    edits::{
        event_diff::{self, EventChange},
        event_replacement::PredictedChange,
    },
    error::{Result, fail},
    events::{Event, ParsedLine, reader::Fold},
    fs::{get_current_time_ms, paths, to_epoch_ms},
    home::{
        operations::{OperationClass, UndoAction},
        session::{self, SessionContext},
    },
    model::{History, replacement::ReplacementKind},
    transaction::{BackupPolicy, Draft, ValidatedLog},
};

#[derive(Clone, Copy, Default)]
pub struct WriteOptions {
    /// Allows changing any stored event.
    pub force: bool,
    /// Allows restoring retired rows.
    pub unretire: bool,
}

#[derive(Default, Serialize)]
pub struct WriteLogReceipt {
    pub appended: u64,
    pub retired: Vec<u64>,
    pub restored: Vec<u64>,
    pub rewritten: Vec<u64>,
    /// Path of the backup of the previous log, if one was made.
    #[serde(rename = "saved")]
    pub backup_path: Option<String>,
}

/// Stores `stream` as the log of `session`. `stream` must consist of complete, non-blank lines.
pub fn write_log(
    editor: &TransactionRunner,
    session: &Session,
    stream: &File,
    options: WriteOptions,
) -> Result<EditOutcome<WriteLogReceipt>> {
    editor.run_transaction(session.get_home(), |transaction| {
        let draft = transaction.open_log(session)?;
        let id = draft.get_header().id.clone();
        let modified_ms = fs::metadata(&session.log_path)
            .and_then(|metadata| metadata.modified())
            .map(to_epoch_ms)
            .with_session_context(session)?;
        let (validated_log, receipt, undo_actions) =
            apply_stream(draft, stream, options, modified_ms).with_session_context(session)?;
        let is_changed = validated_log.is_changed();
        let is_forced = !receipt.rewritten.is_empty();
        if is_forced && session.get_home().is_some() && !transaction.is_open_in_host(session) {
            transaction.stage_remove_cache_records(&id)?;
        }
        let summary = format!("wrote the log of {id}");
        match if is_forced {
            Some(vec![transaction.build_restore_log_action(session)])
        } else {
            undo_actions
        } {
            Some(undo_actions) => {
                transaction.operation.add_reversible_change(summary, undo_actions)
            }
            None => transaction.operation.add_change(OperationClass::Irreversible, summary),
        }
        let backup = if is_forced { BackupPolicy::Always } else { BackupPolicy::IfTailTruncated };
        let backup_path = transaction
            .stage_store_log(session, validated_log, backup)?
            .as_deref()
            .map(paths::format_path);
        Ok(EditOutcome::from_receipts(
            &RecordSource::new(&id, Some(session)),
            is_changed.then_some(WriteLogReceipt { backup_path, ..receipt }),
        ))
    })
}

/// Changes `draft` only where `stream` differs, so all other lines keep their stored bytes.
fn apply_stream(
    mut draft: Draft,
    mut stream: &File,
    options: WriteOptions,
    modified_ms: i64,
) -> Result<(ValidatedLog, WriteLogReceipt, Option<Vec<UndoAction>>)> {
    stream.rewind()?;
    let header = session::read_header(stream).map_err(|error| error.with_context("the stream"))?;
    let documents =
        Document::parse(&*draft.get_header().line).ok().zip(Document::parse(&*header.line).ok());
    if !documents
        .is_some_and(|(stored, incoming)| stored.get_root().is_deep_equal(incoming.get_root()))
    {
        fail!(
            Refused,
            "the stream's header (session {}) differs from the stored header",
            header.id
        );
    }
    let offset = stream.seek(SeekFrom::Start(header.get_span().end))?;
    let create_fold = |_| StreamComparator {
        lines: BufReader::with_capacity(256 << 10, stream),
        line: Vec::new(),
        offset,
        options,
        modified_ms,
        differences: Differences::default(),
    };
    let (StreamComparator { offset, mut differences, .. }, revision) =
        draft.read_strict(create_fold, &|_, _| PredictedChange::Unchanged)?;
    if differences.last_required_seq.is_none() {
        differences.receipt.rewritten.append(&mut differences.recounted_seqs);
        differences.receipt.rewritten.sort_unstable();
    }
    if let Some(seq) = differences.receipt.rewritten.first().filter(|_| !options.force) {
        fail!(
            Refused,
            "the stream changes the stored event at seq {seq}; pass --force to store it and back \
             up the old log"
        );
    }
    revision.apply_splices(differences.splices)?;
    let mut receipt = differences.receipt;
    receipt.restored.append(&mut differences.recounted_seqs);
    receipt.restored.sort_unstable();
    if !receipt.rewritten.is_empty() {
        update_price_rows(&mut draft, &receipt.rewritten)?;
    }
    stream.seek(SeekFrom::Start(offset))?;
    let validated_log = draft.append_and_validate(stream)?;
    let history = validated_log.get_history();
    if validated_log.is_changed() && history.pending_price_row.is_some() {
        fail!(Refused, "the stream is truncated: it ends in a price row without its tombstone");
    } else if differences
        .last_required_seq
        .is_some_and(|last_required_seq| last_required_seq >= history.next_seq)
    {
        fail!(
            Refused,
            "the stream is truncated before the tombstones that keep the rest of a range hidden"
        );
    }
    receipt.appended = history.next_seq - differences.next_seq;
    let undo_actions = list_undo_actions(
        history,
        &receipt,
        &differences.uncovered_seqs,
        differences.next_seq.max(differences.last_required_seq.map_or_default(|seq| seq + 1)),
    );
    Ok((validated_log, receipt, undo_actions))
}

/// Returns the inverse of an unforced write, or `None` if it appended events other than tombstones.
/// `first_new_seq` follows the stored events and the tombstones of a partial restore.
fn list_undo_actions(
    history: &History,
    receipt: &WriteLogReceipt,
    uncovered_seqs: &[u64],
    first_new_seq: u64,
) -> Option<Vec<UndoAction>> {
    let (surface, session) = (&history.surface, || history.header.id.clone());
    let new_tombstones = surface.iter_nodes().filter(|(_, node)| {
        node.seq >= first_new_seq && node.get_replacement_kind() == Some(ReplacementKind::Deletion)
    });
    let mut undo_actions: Vec<_> = new_tombstones
        .map(|(_, node)| UndoAction::Unhide {
            session: session(),
            seq: node.seq,
            removed_seqs: surface.get_seqs(node.get_covered_nodes()),
        })
        .collect();
    let has_only_tombstones = first_new_seq + 2 * undo_actions.len() as u64 == history.next_seq;
    let list_child_ids = |seqs: &[u64]| {
        let rows = history.catalog.rows.iter().filter(|row| seqs.binary_search(&row.seq).is_ok());
        rows.map(|row| row.child_id.clone()).collect()
    };
    undo_actions.extend([
        UndoAction::Hide { session: session(), seqs: uncovered_seqs.into() },
        UndoAction::RestoreRows { session: session(), child_ids: list_child_ids(&receipt.retired) },
        UndoAction::RetireRows { session: session(), child_ids: list_child_ids(&receipt.restored) },
    ]);
    has_only_tombstones.then_some(undo_actions)
}

#[derive(Default)]
struct Differences {
    splices: Splices,
    receipt: WriteLogReceipt,
    recounted_seqs: Vec<u64>,
    /// The messages that the restored or narrowed tombstones covered.
    uncovered_seqs: Vec<u64>,
    /// The last seq that the stream must contain for a partial restore to be complete.
    last_required_seq: Option<u64>,
    next_seq: u64,
}

/// Compares the stream with the stored log, line by line.
struct StreamComparator<'a> {
    lines: BufReader<&'a File>,
    line: Vec<u8>,
    /// Byte offset in the stream of the next line to compare.
    offset: u64,
    options: WriteOptions,
    /// Modification time of the stored log.
    modified_ms: i64,
    differences: Differences,
}

impl Fold for StreamComparator<'_> {
    fn visit_line(&mut self, row: ParsedLine) -> Result<()> {
        let ParsedLine::Event(stored) = row else { return Ok(()) };
        self.line.clear();
        self.offset += self.lines.read_until(b'\n', &mut self.line)? as u64;
        let seq = stored.seq;
        let incoming = self.line.trim_ascii_end();
        let differences = &mut self.differences;
        differences.next_seq = stored.next_seq;
        if incoming == stored.line.bytes {
            return Ok(());
        }
        let change = Event::parse_and_visit(incoming, Span::default(), stored.version, |event| {
            event_diff::classify_change(stored, event)
        });
        match change.unwrap_or(EventChange::DataLoss) {
            EventChange::None => return Ok(()),
            EventChange::Retire(Some(time))
                if time < self.modified_ms
                    && self.modified_ms <= get_current_time_ms()
                    && !self.options.force =>
            {
                fail!(
                    Refused,
                    "the stream retires the row at seq {seq}, but predates the log's last \
                     modification; read the log again"
                )
            }
            EventChange::Retire(_) => differences.receipt.retired.push(seq),
            EventChange::Unretire if self.options.unretire => {
                differences.receipt.restored.push(seq)
            }
            EventChange::Unretire => fail!(
                Refused,
                "the stream contains the row at seq {seq}, which is retired in the log; unless the \
                 stream is stale, pass --unretire to restore the row"
            ),
            EventChange::Restore(last_required_seq) => {
                differences.uncovered_seqs.extend(stored.iter_source_ranges().flatten().flatten());
                differences.last_required_seq =
                    differences.last_required_seq.max(last_required_seq);
                differences.receipt.restored.push(seq);
            }
            EventChange::TokenAdjustment => differences.recounted_seqs.push(seq),
            EventChange::Rewrite => differences.receipt.rewritten.push(seq),
            EventChange::Stale => fail!(
                Refused,
                "the stream is stale: it contains the tombstone at seq {seq}, which was since restored"
            ),
            EventChange::DataLoss => fail!(
                Refused,
                "the stream lacks the stored event at seq {seq}: it was truncated or filtered, or \
                 events were appended after it was read"
            ),
        }
        Ok(differences.splices.replace_span(stored.line.span, &self.line)?)
    }
}

//! Builds a new session from the longest part of a log that can be made valid.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{BufWriter, Write},
};

use super::{RepairResult, derive_draft, repair_and_hide};
use crate::{
    codec::{Span, chunks::Source, recovery},
    edits::repair::{RepairOptions, hidden_messages::HiddenMessages},
    error::{Result, fail},
    events::{Event, Kind, ParseDepth},
    home::{
        Session,
        operations::{self, UndoAction},
    },
    model::History,
    transaction::Draft,
    validation::{Checker, Code, Finding},
};

/// Bounds the expansion of a range of seqs beyond the number of recovered events.
const MAX_MISSING_SEQS: u64 = 100_000;

/// The events of a log up to its first damaged frame, and facts about the rest.
struct RecoveredLog {
    draft: Draft,
    /// The text offset in `draft` of each `turn/start`.
    turn_offsets: Vec<u64>,
    /// The seqs in `draft` that any tombstone of the log hides.
    hidden_seqs: BTreeSet<u64>,
    /// The number of lines that `draft` omits because they are not events or exceed a limit.
    omitted_line_count: usize,
}

/// Returns the number of turns that contain a message.
pub fn count_turns(history: &History) -> usize {
    let nodes = history.surface.iter_nodes().filter(|(_, node)| node.is_conversation());
    nodes.map(|(_, node)| node.turn_index).collect::<BTreeSet<_>>().len()
}

/// Returns the longest prefix of the log that can be continued after a repair, as a new session.
pub fn salvage_log(session: &Session, options: &RepairOptions) -> Result<RepairResult> {
    let RecoveredLog { mut draft, turn_offsets, hidden_seqs, omitted_line_count } =
        recover_log(session)?;
    let (checker, revision) = draft.read_lenient(ParseDepth::Full, Checker::new)?;
    let blocking_findings =
        checker.list_findings(revision.get_layout()).into_iter().filter(Finding::prevents_resume);
    let mut end_offsets: BTreeSet<_> =
        blocking_findings.filter_map(|finding| finding.span).map(|span| span.start).collect();
    end_offsets.insert(revision.get_layout().complete_lines_end);
    // If a prefix cannot end inside a turn, it ends before that turn.
    let find_turn_start = |end: &u64| turn_offsets.iter().rfind(|&start| start < end).copied();
    end_offsets.extend(end_offsets.iter().filter_map(find_turn_start).collect::<Vec<_>>());
    let mut reason = None;
    for end_offset in end_offsets.into_iter().rev() {
        let (header, id_seed) = (&checker.history.header, (end_offset, &hidden_seqs));
        let prefix = derive_draft(&revision, header, id_seed, &|span| span.end <= end_offset)?;
        match repair_and_hide(prefix, options, hidden_seqs.clone()).and_then(require_usable) {
            Ok(mut result) => {
                let message = format!(
                    "omitted lines that are invalid or exceed a limit: {omitted_line_count}"
                );
                let note = Finding { repairable: true, ..Finding::new(Code::BadLine, message) };
                result.repair_notes.extend((omitted_line_count > 0).then_some(note));
                return Ok(result);
            }
            Err(error) => _ = reason.get_or_insert(error.message),
        }
    }
    fail!(Refused, "cannot salvage any turn: {}", reason.unwrap_or_default())
}

fn require_usable(result: RepairResult) -> Result<RepairResult> {
    let history = result.log.get_history();
    if count_turns(history) == 0 {
        fail!(Refused, "the valid prefix of the log contains no turn");
    } else if let Some(finding) =
        result.list_findings().iter().find(|finding| finding.prevents_next_turn())
    {
        fail!(Refused, "{}", finding.message);
    } else if history.pending_calls.values().any(|call| !history.surface[call.message].is_visible())
    {
        fail!(Refused, "DSH would add a result for a hidden tool call");
    }
    Ok(result)
}

fn recover_log(session: &Session) -> Result<RecoveredLog> {
    let header = session.read_header()?;
    header.require_readable()?;
    let (file, copy) = (File::open(&session.log_path)?, tempfile::tempfile()?);
    let is_compressed = Source::from_stored_file(&file)?.is_compressed;
    let mut writer = BufWriter::new(&copy);
    writer.write_all(&header.get_line_with_newline())?;
    let mut lost_tombstones = list_recorded_tombstones(session)?;
    let (mut hidden_messages, mut turn_offsets) = (HiddenMessages::default(), Vec::new());
    let (mut offset, mut event_count, mut omitted_line_count) = (header.get_span().end, 0, 0);
    recovery::read_recoverable_lines(&file, is_compressed, |line| {
        let bytes = line.bytes.unwrap_or_default();
        let record_event = |event: &Event| {
            hidden_messages.record_event(event);
            lost_tombstones.remove(&event.seq);
            (event.kind, event.next_seq - event.seq)
        };
        match Event::parse_and_visit(bytes, Span::default(), header.version, record_event) {
            _ if line.follows_damage || bytes == header.line => {}
            Ok((kind, seq_count)) => {
                turn_offsets.extend((kind == Kind::TurnStart).then_some(offset));
                writer.write_all(bytes).and_then(|()| writer.write_all(b"\n"))?;
                (offset, event_count) = (offset + bytes.len() as u64 + 1, event_count + seq_count);
            }
            Err(_) => omitted_line_count += 1,
        }
        Ok(())
    })?;
    writer.flush()?;
    drop(writer);
    hidden_messages
        .hidden_ranges
        .extend(lost_tombstones.into_values().flatten().map(|seq| seq..=seq));
    let hidden_seqs = hidden_messages.collect_seqs(event_count + MAX_MISSING_SEQS);
    Ok(RecoveredLog {
        draft: Draft::from_text_file(copy)?,
        turn_offsets,
        hidden_seqs,
        omitted_line_count,
    })
}

/// Maps the seq of each tombstone in the operation log to the seqs that it hides. That record
/// survives if the frame with the tombstone is damaged.
fn list_recorded_tombstones(session: &Session) -> Result<BTreeMap<u64, Vec<u64>>> {
    let (operations, id) =
        (operations::read_operations(session.require_home()?)?, session.get_id());
    let actions = (operations.into_iter().filter(|operation| !operation.is_reverted))
        .flat_map(|operation| operation.undo_actions);
    let tombstones = actions.filter_map(|action| match action {
        UndoAction::Unhide { session, seq, removed_seqs } if session == id => {
            Some((seq, removed_seqs))
        }
        _ => None,
    });
    Ok(tombstones.collect())
}

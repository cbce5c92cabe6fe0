//! Stages the creation or the extension of one log, and the undo of an extension.

use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, File},
    io::{BufWriter, Seek, Write},
    ops::Range,
};

use crate::{
    codec::splices::Splices,
    edits::{
        hide::{self, HideRequest},
        import_log::ImportTransform,
        selection::Selection,
    },
    error::{PathContext, Result, fail},
    events::{ParseDepth, ParsedLine, Role, reader::Fold},
    fs::get_current_time_ms,
    home::{
        Session, cache, external_files::find_attachment_hashes, operations::UndoAction,
        session::SessionContext,
    },
    model::{
        History,
        replacement::ReplacementKind,
        turns::{Visibility, compute_visibilities},
    },
    ops::move_sessions::validate_moved_draft,
    transaction::{BackupPolicy, Draft, Transaction, ValidatedLog},
};

/// The hashes of the attachments that a log references.
#[derive(Default)]
pub(super) struct AttachmentHashes(pub BTreeSet<String>);

impl Fold for AttachmentHashes {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        self.0.extend(find_attachment_hashes(parsed_line.get_line().bytes));
        Ok(())
    }
}

/// Stages a new session from `source`, in which everything is hidden that `local_copies` hide.
pub(super) fn stage_new_log(
    transaction: &mut Transaction,
    source: &Session,
    transform: &ImportTransform,
    local_copies: &[Session],
    is_compressed: bool,
) -> Result<(Session, AttachmentHashes)> {
    let mut draft = Draft::open_preview(source)?;
    let hashes = draft.transform_events(
        transform.build_header()?,
        &|event| transform.transform_event(event),
        AttachmentHashes::default,
    )?;
    let log = hide_like_copies(draft, local_copies)?;
    let header = &log.get_history().header;
    // The sidebar reads a title only from the cache record.
    let source_record_path = (source.get_home())
        .filter(|home| cache::read_cached_title(home, transform.source_header).is_some())
        .and_then(|home| cache::get_record_path(home, &transform.source_header.id));
    let home = &transaction.read_snapshot()?.home;
    match source_record_path.zip(cache::get_record_path(home, &header.id)) {
        Some((source_path, path)) => {
            let record = fs::read(&source_path).with_path_context(&source_path)?;
            transaction.stage_write_file(&path, &record)?;
        }
        None => stage_title_record(transaction, log.get_history())?,
    }
    transaction.stage_trim_cache_record(&header.id, header.cwd.clone());
    Ok((transaction.stage_create_session(log, is_compressed)?, hashes))
}

fn stage_title_record(transaction: &mut Transaction, history: &History) -> Result<()> {
    let path = cache::get_record_path(&transaction.read_snapshot()?.home, &history.header.id);
    match path.filter(|_| history.title.is_some()) {
        Some(path) => transaction.stage_write_file(&path, &cache::build_title_record(history)),
        None => Ok(()),
    }
}

fn hide_like_copies(mut draft: Draft, local_copies: &[Session]) -> Result<ValidatedLog> {
    let mut seqs = BTreeSet::new();
    for session in local_copies {
        let local = session.read_history(ParseDepth::Full)?;
        seqs.extend(list_unhidden_seqs(draft.read_history_lenient()?, &local));
    }
    if seqs.is_empty() {
        return validate_moved_draft(draft, true);
    }
    let hide_messages = || {
        let selection = Selection { seqs: seqs.clone(), ..Selection::default() };
        let request = HideRequest { selection, with_summary: true, ..HideRequest::default() };
        let plan = hide::plan_hide(draft.read_history()?, &request, get_current_time_ms())?;
        let lines = plan.tombstones.appended_lines;
        let log = draft.append_and_validate(&lines[..])?;
        let surface = &log.get_history().surface;
        let visibilities = compute_visibilities(surface);
        let is_unhidden = |id| visibilities[id as usize] != Visibility::Hidden;
        if seqs.iter().filter_map(|&seq| surface.find_by_seq(seq)).any(is_unhidden) {
            fail!(Refused, "some of them would stay visible");
        }
        Ok(log)
    };
    hide_messages().map_err(|error| {
        error.with_context("cannot hide the messages that are hidden in the home's copy")
    })
}

/// Returns the seqs of the messages that are hidden in `local`, but not in `history`.
fn list_unhidden_seqs(history: &History, local: &History) -> Vec<u64> {
    // A migration renumbers the events, but keeps the message ids.
    let is_same_format = history.header.version == local.header.version;
    let list_keys = |history: &History, is_hidden: bool| -> Vec<_> {
        let nodes = history.surface.iter_nodes().zip(compute_visibilities(&history.surface));
        let nodes = nodes.filter(|&((_, node), visibility)| {
            (visibility == Visibility::Hidden) == is_hidden
                && node.role != Role::System
                && matches!(node.get_replacement_kind(), None | Some(ReplacementKind::Summary))
        });
        nodes
            .map(|((_, node), _)| (node.seq, (is_same_format.then_some(node.seq), node.id_digest)))
            .collect()
    };
    let hidden_keys: HashSet<_> = list_keys(local, true).into_iter().map(|(_, key)| key).collect();
    let unhidden_keys = list_keys(history, false).into_iter();
    unhidden_keys.filter(|(_, key)| hidden_keys.contains(key)).map(|(seq, _)| seq).collect()
}

/// Writes the events from `start_seq` on to `output`.
struct TailWriter<'a> {
    start_seq: u64,
    transform: &'a ImportTransform<'a>,
    output: BufWriter<&'a File>,
    hashes: AttachmentHashes,
}

impl Fold for TailWriter<'_> {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        let Some(event) = parsed_line.get_event() else {
            fail!(Refused, "line {} is not an event", parsed_line.get_line().line_number)
        };
        if event.seq < self.start_seq {
            return Ok(());
        }
        match self.transform.transform_event(event) {
            Some(line) => self.output.write_all(&line)?,
            None => self.output.write_all(&[event.line.bytes, b"\n"].concat())?,
        }
        self.hashes.visit_line(parsed_line)
    }
}

/// Stages the append of the events of `source` from `start_seq` on, so that the home's in-place
/// edits of `local` stay.
pub(super) fn stage_log_extension(
    transaction: &mut Transaction,
    source: &Session,
    transform: &ImportTransform,
    local: &Session,
    start_seq: u64,
) -> Result<(UndoAction, AttachmentHashes)> {
    let mut draft = transaction.open_log_for_move(local)?;
    if draft.read_history_lenient()?.next_seq != start_seq {
        fail!(Refused, "DSH would not read the home's log up to seq {start_seq}; see dsh-fsck");
    }
    let old_title = draft.read_history_lenient()?.title.clone();
    let tail_file = tempfile::tempfile()?;
    let mut writer = source.fold_log(ParseDepth::Full, |_| {
        let (output, hashes) = (BufWriter::new(&tail_file), AttachmentHashes::default());
        TailWriter { start_seq, transform, output, hashes }
    })?;
    writer.output.flush().and_then(|()| (&tail_file).rewind())?;
    let log = draft.append_and_validate(&tail_file)?;
    if log.get_history().title != old_title {
        stage_title_record(transaction, log.get_history())?;
    }
    let end_seq = log.get_history().next_seq;
    transaction.stage_store_log(local, log, BackupPolicy::IfTailTruncated)?;
    Ok((UndoAction::TruncateLog { session: local.get_id(), start_seq, end_seq }, writer.hashes))
}

struct TruncationPlanner {
    start_seq: u64,
    end_seq: u64,
    splices: Splices,
    has_later_conversation: bool,
}

impl Fold for TruncationPlanner {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        if let Some(event) = parsed_line.get_event().filter(|event| event.seq >= self.start_seq) {
            self.has_later_conversation |=
                event.seq >= self.end_seq && event.is_conversation_event();
            self.splices.replace_span(event.line.span, b"")?;
        }
        Ok(())
    }
}

/// Stages the removal of the events that an import appended at `start_seq..end_seq`, and saves the
/// log in the trash. Unless `force` is set, fails if the session was used or, by `is_edited`,
/// edited since.
pub fn stage_log_truncation(
    transaction: &mut Transaction,
    session: &Session,
    Range { start: start_seq, end: end_seq }: Range<u64>,
    is_edited: bool,
    force: bool,
) -> Result<()> {
    let mut draft = transaction.open_log_for_move(session)?;
    let (planner, revision) = draft.read_lenient(ParseDepth::Envelopes, |_| {
        let (splices, has_later_conversation) = Default::default();
        TruncationPlanner { start_seq, end_seq, splices, has_later_conversation }
    })?;
    let id = session.get_id();
    if !force && (is_edited || planner.has_later_conversation) {
        fail!(Refused, "{id} has changed since; pass --force to remove its later events too");
    }
    revision.apply_splices(planner.splices)?;
    let log = validate_moved_draft(draft, false).with_session_context(session)?;
    transaction.stage_remove_cache_records(&id)?;
    stage_title_record(transaction, log.get_history())?;
    transaction.stage_store_log(session, log, BackupPolicy::Always).map(drop)
}

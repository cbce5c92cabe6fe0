//! Applies to one copy of a log what other copies have hidden or erased.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs::File,
    io::{BufWriter, Write},
    path::Path,
};

use super::log_outline::{EventKey, LogOutline};
use crate::{
    codec::{Span, chunks::Source, lines, splices::Splices},
    edits::{
        hide::{self, HideRequest},
        meter,
        placeholder::Placeholder,
        repair::derived_session::{self, DerivedSessionWriter},
        selection::Selection,
    },
    error::{Result, fail},
    events::{Kind, ParseDepth, ParsedLine, reader::Fold},
    fs::get_current_time_ms,
    model::{
        History,
        replacement::ReplacementKind,
        turns::{Visibility, compute_visibilities},
    },
    transaction::{Draft, ValidatedLog},
};

#[derive(Clone, Copy)]
pub(super) struct LogCopy<'a> {
    pub path: &'a Path,
    pub outline: &'a LogOutline,
}

/// The edits that one copy lacks.
#[derive(Default)]
pub(super) struct MissingEdits<'a> {
    /// The seqs of the messages that another copy hides.
    pub hidden_seqs: BTreeSet<u64>,
    /// For each other copy, the events that replace those of this copy.
    erased_events: Vec<(&'a Path, Vec<(&'a EventKey, &'a EventKey)>)>,
}

impl<'a> MissingEdits<'a> {
    pub fn find_edits(
        target: &'a LogOutline,
        others: impl Iterator<Item = LogCopy<'a>>,
    ) -> Result<Self> {
        let (mut edits, mut line_digests) = (Self::default(), HashMap::new());
        for other in others {
            edits.hidden_seqs.extend(list_hidden_seqs(target, other.outline));
            let mut event_pairs = Vec::new();
            for (own, erased) in list_erased_events(target, other.outline)? {
                match line_digests.insert(own.seq, erased.line_digest) {
                    None => event_pairs.push((own, erased)),
                    Some(digest) if digest == erased.line_digest => {}
                    Some(_) => {
                        fail!(Refused, "the copies have erased different text at seq {}", own.seq)
                    }
                }
            }
            edits
                .erased_events
                .extend((!event_pairs.is_empty()).then_some((other.path, event_pairs)));
        }
        Ok(edits)
    }

    pub fn is_empty(&self) -> bool {
        self.hidden_seqs.is_empty() && self.erased_events.is_empty()
    }

    pub fn count_erased_events(&self) -> usize {
        self.erased_events.iter().map(|(_, event_pairs)| event_pairs.len()).sum()
    }

    /// Returns the uncompressed log of `target` with the edits, as session `new_id` if that is set.
    pub fn build_log(
        &self,
        target: LogCopy,
        new_id: Option<&str>,
        child_ids: &BTreeSet<String>,
        placeholder: &Placeholder,
    ) -> Result<ValidatedLog> {
        let mut draft = decompress_log(target.path)?;
        if !self.erased_events.is_empty() {
            self.apply_erasures(&mut draft)?;
        }
        if let Some(id) = new_id {
            let (file, header) = (tempfile::tempfile()?, draft.get_header().clone());
            (&file).write_all(&derived_session::build_header_line(&header, id)?)?;
            let create_writer = |_| BranchWriter {
                writer: DerivedSessionWriter {
                    output: BufWriter::new(&file),
                    should_keep: &|_| true,
                },
                child_ids,
            };
            draft.read_lenient(ParseDepth::Full, create_writer)?.0.writer.output.flush()?;
            draft = Draft::from_text_file(file)?;
        }
        let mut tombstones = Vec::new();
        if !self.hidden_seqs.is_empty() {
            let request = HideRequest {
                selection: Selection { seqs: self.hidden_seqs.clone(), ..Selection::default() },
                with_summary: true,
                placeholder: placeholder.clone(),
                ..HideRequest::default()
            };
            let plan = hide::plan_hide(draft.read_history()?, &request, get_current_time_ms())?;
            tombstones = plan.tombstones.appended_lines;
        }
        draft.append_and_validate_except(&tombstones[..], |_| true)
    }

    fn apply_erasures(&self, draft: &mut Draft) -> Result<()> {
        let (mut splices, mut changed_seqs) = (Splices::default(), Vec::new());
        for (path, event_pairs) in &self.erased_events {
            let spans: Vec<Span> = event_pairs.iter().map(|(_, erased)| erased.span).collect();
            let mut source = decompress_log(path)?;
            let (_, revision) = source.read_lenient(ParseDepth::Envelopes, History::new)?;
            revision.read_events_at(&spans, |index, event| {
                let line = [event.line.bytes, b"\n"].concat();
                Ok(splices.replace_span(event_pairs[index].0.span, &line)?)
            })?;
            changed_seqs.extend(event_pairs.iter().map(|(own, _)| own.seq));
        }
        changed_seqs.sort_unstable();
        draft.read_lenient(ParseDepth::Envelopes, History::new)?.1.apply_splices(splices)?;
        let (history, revision) = draft.read_lenient(ParseDepth::Full, History::new)?;
        require_no_stale_summary(&history, &changed_seqs)?;
        revision.apply_replacements(meter::plan_price_row_updates(&history, &changed_seqs))
    }
}

/// Returns a draft of the complete lines of the log at `path`.
pub(super) fn decompress_log(path: &Path) -> Result<Draft> {
    let file = tempfile::tempfile()?;
    lines::read_line_batches(Source::from_stored_file(&File::open(path)?)?, |text| {
        Ok((&file).write_all(text)?)
    })?;
    Draft::from_text_file(file)
}

/// Fails if a summary or a rewrite, which may quote the erased text, was not erased with it.
fn require_no_stale_summary(history: &History, erased_seqs: &[u64]) -> Result<()> {
    let (surface, is_changed) = (&history.surface, |seq| erased_seqs.binary_search(&seq).is_ok());
    for (_, node) in surface.iter_nodes() {
        let kind = node.get_replacement_kind();
        let mut covered_nodes = node.get_covered_nodes().iter().map(|&id| &surface[id]);
        if kind != Some(ReplacementKind::Deletion)
            && !node.is_erased
            && !is_changed(node.seq)
            && covered_nodes.any(|covered| is_changed(covered.seq) && covered.is_erased)
        {
            fail!(Refused, "seq {} summarizes messages that another copy has erased", node.seq);
        }
    }
    Ok(())
}

fn list_hidden_seqs(target: &LogOutline, other: &LogOutline) -> Vec<u64> {
    let [own_surface, other_surface] = [target, other].map(|log| &log.history.surface);
    let [own_visibilities, other_visibilities] =
        [own_surface, other_surface].map(compute_visibilities);
    let pairs =
        target.messages.iter().zip(&other.messages).take(target.count_shared_messages(other));
    let find_hidden_seq = |(own_seq, other_seq)| {
        let (own_id, other_id) =
            (own_surface.find_by_seq(own_seq)?, other_surface.find_by_seq(other_seq)?);
        // An older copy still has the tombstones that the user has restored since.
        let tombstone_seq = other_surface[other_id].covered_by.map(|id| other_surface[id].seq);
        let restored_seqs =
            tombstone_seq.and_then(|seq| target.history.restored_tombstones.get(&seq));
        (other_visibilities[other_id as usize] == Visibility::Hidden
            && own_visibilities[own_id as usize] != Visibility::Hidden
            && (other_surface[other_id].is_erased
                || !restored_seqs.is_some_and(|seqs| seqs.contains(&own_seq))))
        .then_some(own_seq)
    };
    pairs.map(|(own, other)| (own.seq, other.seq)).filter_map(find_hidden_seq).collect()
}

/// Returns each event of `target` that `other` has erased or retired, with its counterpart there.
/// Both edits rewrite lines in place, so the counterpart can replace it.
fn list_erased_events<'a>(
    target: &'a LogOutline,
    other: &'a LogOutline,
) -> Result<Vec<(&'a EventKey, &'a EventKey)>> {
    let shared_count = target.count_shared_messages(other);
    let message_pairs = || target.messages.iter().zip(&other.messages).take(shared_count);
    let last_shared_seq = message_pairs().next_back().map(|(own, _)| own.seq);
    let first_own_seq = target.messages.get(shared_count).map_or(u64::MAX, |message| message.seq);
    let is_shared = |(own, counterpart): &(&EventKey, &EventKey)| {
        Some(own.seq) <= last_shared_seq
            || own.envelope_digest == counterpart.envelope_digest && own.seq < first_own_seq
    };
    let is_retired = |own: &EventKey, counterpart: &EventKey| {
        own.seq == counterpart.seq
            && matches!(
                (own.kind, counterpart.kind),
                (Kind::Catalog, Kind::Retired) | (Kind::TeamMember, Kind::RetiredMember)
            )
    };
    let is_rewritten = |(own, counterpart): &(&EventKey, &EventKey)| {
        own.envelope_digest == counterpart.envelope_digest
            && own.line_digest != counterpart.line_digest
            || is_retired(own, counterpart)
    };
    let event_pairs = target.events.iter().zip(&other.events).take_while(is_shared);
    let mut event_pairs: Vec<_> = event_pairs.filter(is_rewritten).collect();
    event_pairs.retain(|_| target.has_same_version(other));

    let has_own_erasure = message_pairs().any(|(own, other)| own.is_erased && !other.is_erased);
    let has_other_erasure = message_pairs().any(|(own, other)| other.is_erased && !own.is_erased);
    let mut erased_events = Vec::new();
    for (own, counterpart) in event_pairs {
        let is_erased_in_other = match (own.has_redaction_marker, counterpart.has_redaction_marker)
        {
            (false, _) if is_retired(own, counterpart) => true,
            (true, true) if has_own_erasure == has_other_erasure => {
                fail!(Refused, "the copies have erased different text at seq {}", own.seq)
            }
            (true, true) => has_other_erasure,
            (false, false) => {
                has_other_erasure
                    && !has_own_erasure
                    && !own.is_replacement
                    && Some(own.seq) <= last_shared_seq
            }
            (_, has_marker) => has_marker,
        };
        erased_events.extend(is_erased_in_other.then_some((own, counterpart)));
    }
    let erased_seqs: HashSet<_> = erased_events.iter().map(|(own, _)| own.seq).collect();
    for (own, other) in message_pairs() {
        let is_unerased = other.has_redaction_marker && !own.has_redaction_marker
            || other.is_erased && !own.is_erased;
        if is_unerased && !erased_seqs.contains(&own.seq) {
            fail!(Refused, "another copy has erased the message at seq {}", own.seq);
        }
    }
    Ok(erased_events)
}

/// Writes a diverged copy as a new session, which keeps the catalog rows of `child_ids`.
struct BranchWriter<'a, W> {
    writer: DerivedSessionWriter<'a, W>,
    child_ids: &'a BTreeSet<String>,
}

impl<W: Write + Send> Fold for BranchWriter<'_, W> {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        if let Some(event) = parsed_line.get_event().filter(|event| event.kind == Kind::Catalog)
            && event.data.get("childId").get_text().is_some_and(|id| self.child_ids.contains(&*id))
        {
            return Ok(self.writer.output.write_all(&[event.line.bytes, b"\n"].concat())?);
        }
        self.writer.visit_line(parsed_line)
    }
}

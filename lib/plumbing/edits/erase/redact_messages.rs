//! Redacts messages and every copy of them in the log. Ids and call/result pairs are preserved.

use std::collections::BTreeSet;

pub use super::copies::CopyIndex;
use super::{RedactionResult, copies::CopyTracker};
use crate::{
    codec::Span,
    edits::selection::Selection,
    error::{Cause, Error, Result, fail},
    events::{Event, ParsedLine, Role, reader::Fold},
    model::{
        History,
        deletions::collect_covered_turns,
        replacement::ReplacementKind,
        surface::{NodeId, Origin},
        turn_list,
        turns::{Visibility, compute_visibilities},
    },
};

/// Returns the messages in `selection`, or all hidden messages if `selection` is `None`.
pub fn select_messages_to_redact(
    history: &History,
    selection: Option<&Selection>,
    with_summary: bool,
) -> Result<BTreeSet<NodeId>> {
    let surface = &history.surface;
    let visibilities = compute_visibilities(&history.surface);
    let resolved_selection =
        selection.map(|selection| selection.resolve_against(history)).transpose()?;
    let target_nodes = surface.iter_nodes().filter(|&(id, node)| match &resolved_selection {
        _ if node.role == Role::System
            || node.get_replacement_kind() == Some(ReplacementKind::Deletion) =>
        {
            false
        }
        None => visibilities[id as usize] == Visibility::Hidden,
        Some(resolved_selection) => {
            resolved_selection.selects_by_step(history, id)
                || resolved_selection.selects_by_turn(history, id) && node.is_conversation()
        }
    });
    let mut target_ids: BTreeSet<_> = target_nodes.map(|(id, _)| id).collect();
    if let Some((selection, marker)) =
        resolved_selection.as_ref().zip(history.catalog.squash_marker.as_ref())
    {
        let copied_summaries = surface.iter_nodes().filter(|(_, node)| {
            node.origin == Origin::Checkpoint && node.replacement.is_none() && !node.is_erased
        });
        for (id, node) in copied_summaries {
            let turns =
                history.turns.get_turn_number(node.turn_index)..=marker.last_summarized_turn;
            if !selection.tool_calls_only && selection.turns.iter().any(|turn| turns.contains(turn))
            {
                if !with_summary {
                    return fail_for_summary(node.seq, &turns.collect());
                }
                target_ids.insert(id);
            }
        }
    }
    // A replacement follows the nodes that it covers, so one pass finds transitive copies.
    for (id, node) in surface.iter_nodes() {
        let covers_target = !target_ids.contains(&id)
            && node.get_covered_nodes().iter().any(|covered_id| target_ids.contains(covered_id));
        match node.get_replacement_kind().filter(|_| covers_target) {
            Some(ReplacementKind::Summary) if !with_summary && !node.is_erased => {
                return fail_for_summary(node.seq, &collect_covered_turns(history, &[id]));
            }
            Some(ReplacementKind::Summary | ReplacementKind::Rewrite) => target_ids.extend([id]),
            Some(ReplacementKind::Edit) if resolved_selection.is_some() => target_ids.extend([id]),
            _ => {}
        }
    }
    Ok(target_ids)
}

fn fail_for_summary<T>(seq: u64, turns: &BTreeSet<u64>) -> Result<T> {
    fail!(
        Refused,
        "the summary at seq {seq} covers the selected messages and spans {}; pass --with-summary to erase that summary too",
        turn_list::format_turn_label(turns)
    )
}

pub struct MessageRedactor<'a> {
    pub(super) tracker: CopyTracker<'a>,
    /// Called with the original of each changed event.
    on_change: &'a (dyn Fn(&Event) + Sync),
    pub redaction: RedactionResult,
}

/// Parses `line`, which this module built or has parsed before, and calls `visit` with its event.
pub(super) fn visit_line_as_event<T>(
    line: &[u8],
    span: Span,
    version: u64,
    visit: impl FnOnce(&Event) -> T,
) -> Result<T> {
    Event::parse_and_visit(line.trim_suffix(b"\n"), span, version, visit)
        .map_err(|reason| Error::new(Cause::Failed, format!("a redacted line {reason}")))
}

impl<'a> MessageRedactor<'a> {
    pub fn new(copy_index: &'a CopyIndex, on_change: &'a (dyn Fn(&Event) + Sync)) -> Self {
        Self {
            tracker: CopyTracker::new(copy_index),
            on_change,
            redaction: RedactionResult::default(),
        }
    }

    fn record_change(&mut self, original: &Event) {
        (self.on_change)(original);
        let RedactionResult { match_count, changed_seqs, .. } = &mut self.redaction;
        *match_count += 1;
        changed_seqs.insert(changed_seqs.partition_point(|&seq| seq < original.seq), original.seq);
    }

    /// Returns the redacted line of `event` if it changes. The caller must add its splice.
    pub(super) fn redact_event(&mut self, event: &Event) -> Result<Option<Vec<u8>>> {
        self.redaction.record_delivery(event);
        let patch = self.tracker.plan_redaction(event);
        for command in self.tracker.take_opening_command_events() {
            let (root, span) = (command.document.get_root(), command.span);
            if !command.patch.is_empty() {
                let record_change = |original: &Event| self.record_change(original);
                visit_line_as_event(root.get_raw_bytes(), span, event.version, record_change)?;
                self.redaction.splices.replace_span(span, &command.patch.apply_to_line(root))?;
            }
        }
        if patch.is_empty() {
            return Ok(None);
        }
        self.record_change(event);
        Ok(Some(patch.apply_to_line(event.json)))
    }
}

impl Fold for MessageRedactor<'_> {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        if let ParsedLine::Event(event) = parsed_line
            && let Some(line) = self.redact_event(event)?
        {
            self.redaction.splices.replace_span(event.line.span, &line)?;
        }
        Ok(())
    }
}

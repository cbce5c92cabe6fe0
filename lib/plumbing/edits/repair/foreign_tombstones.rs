//! Converts other tools' markers that DSH rejects into valid tombstones over the same messages.

use std::collections::HashSet;

use super::{Code, OwnedEvent, RepairChanges, RepairRule, ValidatedEvent};
use crate::{
    edits::{event_builders, placeholder::Placeholder, tombstones},
    error::Result,
    events::{Event, Kind, Role, SurfaceOp, message},
    model::{History, deletions::TurnExtent, surface::NodeId},
};

pub struct ForeignTombstoneRepair<'a> {
    placeholder: &'a Placeholder,
    /// The previous event, if it was a price row.
    price_row: Option<OwnedEvent>,
}

impl<'a> ForeignTombstoneRepair<'a> {
    pub fn new(placeholder: &'a Placeholder) -> Self {
        Self { placeholder, price_row: None }
    }
}

impl RepairRule for ForeignTombstoneRepair<'_> {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[
            Code::BadTombstone,
            Code::BadLifecycle,
            Code::BadSurface,
            Code::BadMigration,
            Code::BadMessage,
        ]
    }

    fn visit_validated_event(
        &mut self,
        validated_event: ValidatedEvent,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let ValidatedEvent { event, violation, prior_history } = validated_event;
        let price_row = std::mem::replace(
            &mut self.price_row,
            (event.kind == Kind::Prune).then(|| OwnedEvent::from_event(event)),
        );
        let references_messages = || {
            event
                .iter_source_ranges()
                .flatten()
                .any(|range| prior_history.surface.find_by_seq(*range.start()).is_some())
        };
        let is_empty_append = matches!(event.kind, Kind::Message(Role::Assistant | Role::System))
            && event.surface_op == Some(SurfaceOp::Append)
            && message::get_body(event.get_message()).get("content").is_empty_array();
        if violation.is_some()
            && is_empty_append
            && (references_messages() || prior_history.turns.get_open_turn().is_none())
        {
            return changes.replace_event(
                Code::BadTombstone,
                event,
                &event_builders::build_noop_replacement(event),
                "removed a marker that hid no messages",
            );
        } else if violation != Some(Code::BadTombstone) {
            return Ok(());
        }
        let run = find_target_run(event, prior_history);
        let removed_seqs = prior_history.surface.get_seqs(&run);
        let op = removed_seqs
            .first()
            .zip(removed_seqs.last())
            .map(|(&start, &end)| SurfaceOp::Replace { start, end });
        if let Some(stale_row) = price_row.filter(|_| {
            prior_history
                .pending_price_row
                .is_some_and(|price_row| price_row.op != op || price_row.tokens.is_none())
        }) {
            changes.splices.replace_span(
                stale_row.span,
                &stale_row.with_event(event_builders::build_noop_replacement),
            )?;
        }
        if run.is_empty() {
            return changes.replace_event(
                Code::BadTombstone,
                event,
                &event_builders::build_noop_replacement(event),
                "removed a marker that hid no messages",
            );
        }
        let extent = TurnExtent::from_nodes(prior_history, &run, &HashSet::new());
        let tombstone = event_builders::Tombstone {
            text: &self.placeholder.format_text(&extent, prior_history.has_chinese_prompt),
            action: if event.get_message().get_path(&["source", "action"]).equals_str("truncate") {
                "truncate"
            } else {
                "delete"
            },
            removed_seqs: &removed_seqs,
            turns: &extent.turns,
            narrowing: None,
            format_version: event.version,
        };
        changes.pending_tombstones.repaired_seqs.insert(event.seq);
        // Source seqs outside `run` are hidden by a tombstone appended after the last pass.
        let source_seqs =
            event.iter_source_ranges().flatten().flatten().take(prior_history.next_seq as usize);
        changes
            .pending_tombstones
            .seqs_to_hide
            .extend(source_seqs.filter(|_| event.surface_op != op));
        let line = tombstone.build_line(event.seq, event.time.unwrap_or(0));
        changes.replace_event(
            Code::BadTombstone,
            event,
            &line,
            "converted another tool's marker to a valid tombstone",
        )
    }
}

/// Returns the range of `marker` if it is on the surface, or else the first contiguous run of its
/// source seqs. Excludes the system prompt.
fn find_target_run(marker: &Event, history_before: &History) -> Vec<NodeId> {
    let surface = &history_before.surface;
    let range_ids = match marker.surface_op {
        Some(SurfaceOp::Replace { start, end }) => {
            surface.get_visible_range(start, end).map(Vec::from_iter)
        }
        _ => None,
    };
    let source_ranges: Vec<_> = marker.iter_source_ranges().flatten().collect();
    let is_source =
        |id: &NodeId| source_ranges.iter().any(|range| range.contains(&surface[*id].seq));
    let node_ids = range_ids
        .unwrap_or_else(|| surface.iter_visible().map(|(id, _)| id).filter(is_source).collect());
    let node_ids =
        node_ids.into_iter().filter(|&id| Some(id) != surface.get_protected_head()).collect();
    tombstones::split_into_runs(history_before, &node_ids).into_iter().next().unwrap_or_default()
}

//! Repairs a compaction whose events disagree, so that its summary is kept. Each of its ids and its
//! range is stored in at least three places, and the majority is taken as correct.

use std::collections::BTreeSet;

use serde_json::json;

use super::{Code, OwnedEvent, RepairChanges, RepairRule, ValidatedEvent, ValidationReport};
use crate::{
    codec::json::{Json, Patch},
    error::Result,
    events::{Event, Kind, ParsedLine, Role, SurfaceOp, message},
    model::History,
};

/// Returns the most frequent of `values`, or the first of the most frequent.
fn find_majority<T: PartialEq>(values: &[T]) -> Option<&T> {
    values.iter().rev().max_by_key(|value| values.iter().filter(|other| other == value).count())
}

fn is_checkpoint(event: &Event) -> bool {
    event.kind == Kind::Message(Role::User) && message::is_checkpoint(event.get_message())
}

/// Buffers the start, summary, checkpoint and end of the open compaction.
#[derive(Default)]
pub struct CompactionIdRepair(Vec<OwnedEvent>);

impl RepairRule for CompactionIdRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadCompaction]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, changes: &mut RepairChanges) -> Result<()> {
        const MAX_EVENT_COUNT: usize = 4;
        let Some(event) = parsed_line.get_event().filter(|event| event.version >= 3) else {
            return Ok(());
        };
        if event.kind == Kind::CompactionStart {
            self.unify_ids(changes)?;
            self.0.push(OwnedEvent::from_event(event));
        } else if (1..MAX_EVENT_COUNT).contains(&self.0.len())
            && (matches!(event.kind, Kind::CompactionSummary | Kind::CompactionEnd)
                || is_checkpoint(event))
        {
            self.0.push(OwnedEvent::from_event(event));
        }
        if event.kind == Kind::CompactionEnd { self.unify_ids(changes) } else { Ok(()) }
    }

    fn finish_pass(&mut self, _: &ValidationReport, changes: &mut RepairChanges) -> Result<()> {
        self.unify_ids(changes)
    }
}

impl CompactionIdRepair {
    fn unify_ids(&mut self, changes: &mut RepairChanges) -> Result<()> {
        fn get_id_owner<'a>(event: &Event<'a>) -> Json<'a> {
            if is_checkpoint(event) { event.data.get("source") } else { event.data }
        }
        let events = std::mem::take(&mut self.0);
        let ids = ["compactionId", "sourceCommandId"].map(|key| {
            let read_id = |event: &Event| {
                let id = get_id_owner(event).get(key);
                (id.is_non_empty_string() || key != "compactionId")
                    .then(|| id.get_raw_bytes().to_vec())
            };
            let ids: Vec<_> = events.iter().filter_map(|event| event.with_event(read_id)).collect();
            (key, find_majority(&ids).cloned().unwrap_or_default())
        });
        events.iter().try_for_each(|event| {
            event.with_event(|event| {
                let (owner, mut patch) = (get_id_owner(event), Patch::default());
                for (key, id) in &ids {
                    match id.is_empty() {
                        true => patch.remove_value(owner.get(key)),
                        false => patch.set_member(owner, key, id),
                    }
                }
                let description = "set the same id on the events of a compaction";
                changes.patch_event(Code::BadCompaction, event, &patch, description)
            })
        })
    }
}

/// Buffers the previous event if it is a summary, and whether it is invalid.
#[derive(Default)]
pub struct CompactionRangeRepair(Option<(OwnedEvent, bool)>);

impl RepairRule for CompactionRangeRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadCompaction, Code::BadSurface, Code::BadProjection]
    }

    fn visit_validated_event(
        &mut self,
        ValidatedEvent { event, violation, prior_history }: ValidatedEvent,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let is_summary = event.kind == Kind::CompactionSummary && event.version >= 3;
        let new_state = is_summary.then(|| (OwnedEvent::from_event(event), violation.is_some()));
        match std::mem::replace(&mut self.0, new_state) {
            // A later range may be invalid only because of the one that this pass repairs.
            Some((summary, is_invalid))
                if (is_invalid || violation.is_some())
                    && is_checkpoint(event)
                    && changes.repair_notes.is_empty() =>
            {
                summary.with_event(|summary| unify_range(summary, event, prior_history, changes))
            }
            _ => Ok(()),
        }
    }
}

fn unify_range(
    summary: &Event,
    checkpoint: &Event,
    history: &History,
    changes: &mut RepairChanges,
) -> Result<()> {
    let (surface, data) = (&history.surface, summary.data);
    let (range, operation) = (data.get("shadowedRange"), checkpoint.json.get("surfaceOp"));
    let iter_listed_seqs = || data.get("shadowedSeqs").iter_items().filter_map(Json::as_u64);
    let bounds = [
        operation.get("startSeq").as_u64().zip(operation.get("endSeq").as_u64()),
        range.get("start").as_u64().zip(range.get("end").as_u64()),
        iter_listed_seqs().next().zip(iter_listed_seqs().last()),
    ];
    let candidates: Vec<Vec<_>> = (bounds.into_iter().flatten())
        .filter_map(|(start, end)| Some(surface.get_visible_range(start, end)?.collect()))
        .collect();
    let Some(ids) = find_majority(&candidates) else { return Ok(()) };
    let seqs = surface.get_seqs(ids);
    let (start, end) = (seqs[0], seqs[seqs.len() - 1]);
    let description = "set the same range on a summary and its checkpoint";

    let mut patch = Patch::default();
    patch.set_member(data, "shadowedRange", json!({"start": start, "end": end}).to_string());
    patch.set_member(data, "shadowedSeqs", json!(seqs).to_string());
    if data.get("shadowedTokenCount").coerce_to_integer().is_none() {
        let tokens = surface.sum_metered_tokens(ids).max(0);
        patch.set_member(data, "shadowedTokenCount", tokens.to_string());
    }
    changes.patch_event(Code::BadCompaction, summary, &patch, description)?;

    let mut patch = Patch::default();
    if checkpoint.surface_op != Some(SurfaceOp::Replace { start, end }) {
        let new_operation = json!({"op": "replace", "startSeq": start, "endSeq": end});
        patch.set_member(checkpoint.json, "surfaceOp", new_operation.to_string());
    }
    let source_ranges = checkpoint.iter_source_ranges().flatten();
    let mut source_seqs: BTreeSet<_> =
        source_ranges.flatten().take(checkpoint.seq as usize).collect();
    if !seqs.iter().all(|seq| source_seqs.contains(seq)) {
        source_seqs.extend(seqs);
        patch.set_member(checkpoint.json, "sourceEventSeqs", json!(source_seqs).to_string());
    }
    changes.patch_event(Code::BadCompaction, checkpoint, &patch, description)
}

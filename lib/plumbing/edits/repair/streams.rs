//! Removes streams that do not match their reply. A stream only duplicates the reply's content.

use super::{Code, RepairChanges, RepairRule, ValidatedEvent};
use crate::{
    codec::json::Patch,
    edits::event_builders,
    error::Result,
    events::{Event, Kind, Role, SurfaceOp},
};

#[derive(Default)]
pub struct StreamRepair {
    in_step: bool,
}

impl RepairRule for StreamRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadStream, Code::BadMigration, Code::BadSurface, Code::BadProjection]
    }

    fn visit_validated_event(
        &mut self,
        validated_event: ValidatedEvent,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let ValidatedEvent { event, violation, .. } = validated_event;
        self.in_step = event.kind == Kind::StepStart || self.in_step && event.kind != Kind::StepEnd;
        let mut patch = Patch::default();
        match event.kind {
            Kind::Chunk if violation.is_some() || !self.in_step || has_invalid_usage(event) => {
                return changes.replace_event(
                    Code::BadMigration,
                    event,
                    &event_builders::build_noop_replacement(event),
                    "removed chunks that are invalid or outside a step",
                );
            }
            _ if violation.is_none_or(|code| !self.get_handled_codes().contains(&code)) => {}
            Kind::Message(_) if event.surface_op != Some(SurfaceOp::Append) => {}
            // DSH treats chunks that no reply references as a failed attempt.
            Kind::Message(Role::Assistant) if event.version < 2 => {
                patch.set_member(event.json, "sourceEventSeqs", "[]")
            }
            Kind::Message(Role::Assistant) | Kind::Attempt => {
                patch.set_member(event.data, "stream", "[]");
                patch.remove_value(event.json.get("sourceEventSeqs"));
            }
            _ => {}
        }
        changes.patch_event(
            Code::BadStream,
            event,
            &patch,
            "detached a mismatched stream from its reply",
        )
    }
}

/// Unreferenced chunks become a failed attempt, whose usage DSH sums, so that usage must be valid.
fn has_invalid_usage(chunk_event: &Event) -> bool {
    let chunk = chunk_event.data.get("chunk");
    let is_valid_count = |key| chunk.get_path(&["usage", key]).is_u64();
    chunk.get("type").equals_str("usage")
        && !["inputTokens", "outputTokens"].into_iter().all(is_valid_count)
}

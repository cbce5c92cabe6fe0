//! Renumbers turns and steps, and corrects events whose `turn` or `step` is not the enclosing one.

use super::{Code, RepairChanges, RepairRule};
use crate::{
    codec::json::Patch,
    error::Result,
    events::{Kind, ParsedLine, Role, SurfaceOp},
};

#[derive(Default)]
pub struct TurnNumberingRepair {
    turn_number: u64,
    step_number: u64,
    in_turn: bool,
}

impl RepairRule for TurnNumberingRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadLifecycle, Code::BadMigration, Code::BadRetry, Code::BadCompaction]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, changes: &mut RepairChanges) -> Result<()> {
        use Kind::*;
        let ParsedLine::Event(event) = parsed_line else { return Ok(()) };
        let has_step_field = match event.kind {
            TurnStart => {
                *self = Self { turn_number: self.turn_number + 1, step_number: 0, in_turn: true };
                false
            }
            StepStart => {
                self.step_number += 1;
                true
            }
            TurnEnd | CompactionStart | CompactionEnd => false,
            // A pruned result keeps the step number of the original result.
            Message(Role::User) => return Ok(()),
            Message(Role::Tool) if event.surface_op != Some(SurfaceOp::Append) => return Ok(()),
            StepEnd | Message(_) | Attempt | ToolCall | Chunk | Retry | RetryStarted => true,
            _ => return Ok(()),
        };
        let mut patch = Patch::default();
        if !event.data.is_object() && !matches!(event.kind, Message(_) | Chunk) {
            // The next pass sets the numbers.
            patch.replace_value(event.data, "{}");
        } else if self.in_turn {
            patch.set_member(event.data, "turn", self.turn_number.to_string());
        } else if matches!(event.kind, CompactionStart | CompactionEnd) {
            patch.set_member(event.data, "turn", "null");
        }
        if self.in_turn && has_step_field {
            patch.set_member(event.data, "step", self.step_number.to_string());
        }
        self.in_turn &= event.kind != TurnEnd;
        changes.patch_event(
            Code::BadLifecycle,
            event,
            &patch,
            "set an event's turn and step numbers to those of the enclosing turn and step",
        )
    }
}

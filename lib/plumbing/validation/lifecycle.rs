//! Validates that turns and steps open and close in order, and contain the right events.

use std::mem;

use super::{Code, Finding, RuleResult, build_event_finding, require};
use crate::{
    events::{Event, Kind, Role, SurfaceOp},
    model::History,
};

#[derive(Default)]
pub struct LifecycleValidator {
    /// The open step of the current turn, or else its last closed step.
    pub step_number: u64,
    pub is_in_step: bool,
    /// Whether the previous event queued input for the next turn.
    pub follows_queued_input: bool,
    /// The warning for the first `turn/end` without a reason.
    pub missing_reason: Option<Finding>,
}

/// Whether `event` is a `turn/end` that the chat page cannot show. Before v3, the schema of the
/// migration requires a reason.
pub fn lacks_reason(event: &Event) -> bool {
    event.kind == Kind::TurnEnd
        && event.version >= 3
        && !event.data.get_path(&["reason", "kind"]).is_non_empty_string()
}

impl LifecycleValidator {
    /// Whether a step is open and `event` has its turn and step numbers.
    pub fn is_in_open_step(&self, event: &Event, history: &History) -> bool {
        let field_equals = |key, number| event.data.get(key).as_u64() == Some(number);
        self.is_in_step
            && history.turns.get_open_turn().is_some_and(|turn| field_equals("turn", turn.number))
            && field_equals("step", self.step_number)
    }

    pub fn check_event(&mut self, event: &Event, history: &History) -> RuleResult {
        use Kind::*;
        let data = event.data;
        let open_turn_number = history.turns.get_open_turn().map(|turn| turn.number);
        let matches_turn =
            || open_turn_number.is_some() && data.get("turn").as_u64() == open_turn_number;
        let matches_step = |step| matches_turn() && data.get("step").as_u64() == Some(step);
        let queues_input = event.kind == Inbox
            && data.get("target").equals_str("next-turn")
            && !data.get("inserted").is_empty_array();
        let follows_queued_input = mem::replace(&mut self.follows_queued_input, queues_input);
        match event.kind {
            TurnStart => {
                let was_in_step = mem::take(&mut self.is_in_step);
                let expected_turn = history.turns.get_last_turn_number() + 1;
                self.step_number = 0;
                // The migration adds the `turn/end` that older DSH omitted before a queued turn.
                let has_implied_end =
                    history.header.version < 4 && follows_queued_input && !was_in_step;
                require!(
                    open_turn_number.is_none() || has_implied_end,
                    "the previous turn is still open"
                );
                require!(
                    data.get("turn").as_u64() == Some(expected_turn),
                    "expected turn {expected_turn}"
                );
            }
            TurnEnd => {
                if self.missing_reason.is_none() && lacks_reason(event) {
                    let message = format!(
                        "turn {} has no reason, so the chat page cannot show it",
                        data.get("turn")
                    );
                    self.missing_reason =
                        Some(build_event_finding(event, Code::MissingReason, &message));
                }
                require!(!mem::take(&mut self.is_in_step), "a step is still open");
                require!(matches_turn(), "turn does not match the open turn");
            }
            StepStart => {
                self.step_number += 1;
                require!(
                    !mem::replace(&mut self.is_in_step, true),
                    "the previous step is still open"
                );
                require!(
                    matches_step(self.step_number),
                    "expected step {} of the open turn",
                    self.step_number
                );
            }
            StepEnd => {
                let was_in_step = mem::take(&mut self.is_in_step);
                require!(
                    was_in_step && matches_step(self.step_number),
                    "turn and step do not match an open step"
                );
                require!(history.pending_calls.is_empty(), "a tool call has no result");
            }
            Message(Role::User) => {}
            Message(Role::Tool) if event.surface_op != Some(SurfaceOp::Append) => {
                require!(open_turn_number.is_some(), "the event is outside a turn");
            }
            RequestHeader | RequestContext | DispatchStart | Dispatch => {
                require!(open_turn_number.is_some(), "the event is outside a turn");
                require!(data.is_object(), "data must be an object");
            }
            Message(_) | Attempt | ToolCall => {
                require!(
                    self.is_in_open_step(event, history),
                    "turn and step do not match an open step"
                );
            }
            EndSeed => {
                require!(data.is_object(), "data must be an object");
            }
            _ => {}
        }
        Ok(())
    }
}

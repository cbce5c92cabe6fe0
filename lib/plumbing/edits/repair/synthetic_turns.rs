//! Removes turns and steps that another tool inserted for its marker, and whose numbers DSH reused.

use super::{Code, OwnedEvent, RepairChanges, RepairRule, ValidatedEvent};
use crate::{
    edits::event_builders,
    error::Result,
    events::{Kind, SurfaceOp, message},
};

/// A turn or step that has no conversation events so far.
struct EmptyTurn {
    number: Option<u64>,
    boundary_events: Vec<OwnedEvent>,
    /// Whether its start event violated a rule.
    has_invalid_start: bool,
}

#[derive(Default)]
pub struct SyntheticTurnRepair {
    empty_turn: Option<EmptyTurn>,
    empty_step: Option<EmptyTurn>,
}

impl RepairRule for SyntheticTurnRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadLifecycle]
    }

    fn visit_validated_event(
        &mut self,
        validated_event: ValidatedEvent,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let ValidatedEvent { event, violation, prior_history } = validated_event;
        let start_candidate = |key| EmptyTurn {
            number: event.data.get(key).as_u64(),
            boundary_events: vec![OwnedEvent::from_event(event)],
            has_invalid_start: violation.is_some(),
        };
        let is_number_reused = |candidate: &EmptyTurn, key| {
            candidate.boundary_events.len() > 1
                && candidate.number == event.data.get(key).as_u64()
                && violation.is_some()
        };
        let mut synthetic_turn = None;
        match event.kind {
            Kind::TurnStart => {
                synthetic_turn = self
                    .empty_turn
                    .replace(start_candidate("turn"))
                    .filter(|candidate| is_number_reused(candidate, "turn"));
                self.empty_step = None;
            }
            Kind::StepStart => {
                synthetic_turn = self
                    .empty_step
                    .replace(start_candidate("step"))
                    .filter(|candidate| is_number_reused(candidate, "step"))
            }
            Kind::StepEnd => {
                self.empty_step
                    .iter_mut()
                    .for_each(|step| step.boundary_events.push(OwnedEvent::from_event(event)));
                synthetic_turn = self.empty_step.take_if(|candidate| {
                    candidate.has_invalid_start && prior_history.turns.get_open_turn().is_none()
                });
            }
            Kind::Message(_)
                if event.surface_op != Some(SurfaceOp::Append)
                    || message::iter_blocks(event.get_message()).next().is_none() => {}
            Kind::Message(_) | Kind::Attempt | Kind::Chunk | Kind::RequestHeader => {
                *self = Self::default()
            }
            _ => {}
        }
        match (synthetic_turn, &mut self.empty_turn) {
            (Some(synthetic_turn), turn) => {
                // Discard the enclosing turn, so that these boundary events are not replaced twice.
                turn.take_if(|_| event.kind != Kind::TurnStart);
                let description =
                    "removed the start and end events of a turn or step that another tool inserted";
                synthetic_turn.boundary_events.iter().try_for_each(|owned_event| {
                    owned_event.with_event(|boundary_event| {
                        changes.replace_event(
                            Code::BadLifecycle,
                            boundary_event,
                            &event_builders::build_noop_replacement(boundary_event),
                            description,
                        )
                    })
                })
            }
            (None, Some(turn))
                if matches!(event.kind, Kind::StepStart | Kind::StepEnd | Kind::TurnEnd) =>
            {
                turn.boundary_events.push(OwnedEvent::from_event(event));
                Ok(())
            }
            (None, _) => Ok(()),
        }
    }
}

//! Moves the start of the first step before the first message. The system prompt must be in that
//! step, and must precede every other message.

use super::{Code, RepairChanges, RepairRule, ValidatedEvent};
use crate::{edits::renumber::Insertion, error::Result, events::Kind};

#[derive(Default)]
pub struct EarlyPromptRepair {
    first_message_seq: Option<u64>,
    /// The moves of the boundary events that follow the first message.
    moves: Vec<Insertion>,
    is_finished: bool,
}

impl RepairRule for EarlyPromptRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadMigration, Code::NoSystemHead, Code::BadSurface]
    }

    fn visit_validated_event(
        &mut self,
        ValidatedEvent { event, .. }: ValidatedEvent,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        match (event.kind, self.first_message_seq) {
            _ if self.is_finished => {}
            (Kind::Message(_), None) => self.first_message_seq = Some(event.seq),
            (Kind::TurnStart | Kind::StepStart, Some(before_seq)) => {
                let line = event.line.bytes.into();
                self.moves.push(Insertion { before_seq, line, replaced_seq: Some(event.seq) });
                if event.kind == Kind::StepStart {
                    self.is_finished = true;
                    changes.insertions.append(&mut self.moves);
                    changes.record_repair(
                        if event.version < 3 { Code::BadMigration } else { Code::NoSystemHead },
                        Some(before_seq),
                        "moved the start of the first step before the first message",
                    );
                }
            }
            (Kind::StepStart, None) | (Kind::TurnEnd | Kind::Chunk, Some(_)) => {
                self.is_finished = true
            }
            _ => {}
        }
        Ok(())
    }
}

//! Validates that each slash command runs once, and finishes only after it has run.

use std::collections::HashSet;

use super::{RuleResult, require};
use crate::events::{Event, Kind};

#[derive(Default)]
pub struct CommandValidator {
    ids: HashSet<Vec<u8>>,
    seqs: HashSet<u64>,
}

impl CommandValidator {
    pub fn check_event(&mut self, event: &Event) -> RuleResult {
        if !matches!(event.kind, Kind::CommandRun | Kind::CommandDone) {
            return Ok(());
        }
        self.seqs.insert(event.seq);
        let id = event.data.get("commandId");
        let source_seq = event.data.get("sourceEventSeq");
        if event.kind == Kind::CommandRun {
            require!(
                id.is_non_empty_string() && self.ids.insert(id.get_string_bytes().into()),
                "commandId {id} is empty or already in use"
            );
        } else {
            require!(
                self.ids.contains(&*id.get_string_bytes()),
                "no command/run has commandId {id}"
            );
            let is_earlier_event =
                source_seq.as_u64().is_some_and(|seq| seq < event.seq && !self.seqs.contains(&seq));
            let is_valid = !source_seq.exists()
                || is_earlier_event && event.data.get("kind").equals_str("success");
            require!(is_valid, "invalid sourceEventSeq {source_seq}");
        }
        Ok(())
    }
}

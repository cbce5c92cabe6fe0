//! Validates that inbox splices are within bounds and queue no message twice.

use std::collections::HashSet;

use super::{Code, Finding, RuleResult, require, unknown_schema::INBOX_TARGETS};
use crate::{
    events::{Event, Kind},
    model::inbox::Inbox,
};

struct QueuedMessage {
    id_digest: u64,
    /// For a prompt, the seq of the event that queued it.
    prompt_seq: Option<u64>,
}

#[derive(Default)]
pub struct InboxValidator {
    inbox: Inbox<QueuedMessage>,
    id_digests: HashSet<u64>,
}

impl InboxValidator {
    pub fn check_event(&mut self, event: &Event) -> RuleResult {
        if event.kind != Kind::Inbox {
            return Ok(());
        }
        let (data, target) = (event.data, event.data.get("target"));
        require!(
            target.equals_any_str(INBOX_TARGETS),
            "invalid target {target}: expected next-turn or next-step"
        );
        let removed_messages = self
            .inbox
            .apply_splice(data, |message| QueuedMessage {
                id_digest: message.get("id").compute_digest(&[]),
                prompt_seq: (message.get_path(&["source", "kind"]).equals_str("user"))
                    .then_some(event.seq),
            })
            .map_err(|length| {
                format!("the splice is out of bounds for {length} queued messages")
            })?;
        for message in removed_messages {
            self.id_digests.remove(&message.id_digest);
        }
        for id in data.get("inserted").iter_items().map(|message| message.get("id")) {
            require!(
                self.id_digests.insert(id.compute_digest(&[])),
                "the message {id} is queued twice"
            );
        }
        Ok(())
    }

    /// Returns a warning if prompts are still queued at the end of the log.
    pub fn get_finding(&self) -> Option<Finding> {
        let iter_seqs = || self.inbox.iter_entries().filter_map(|message| message.prompt_seq);
        let seq = iter_seqs().min()?;
        let subject = match iter_seqs().count() {
            1 => "1 prompt is".into(),
            prompt_count => format!("{prompt_count} prompts are"),
        };
        let message = format!("{subject} queued since seq {seq}, and would run with the next one");
        Some(Finding { seq: Some(seq), ..Finding::new(Code::QueuedInput, message) })
    }
}

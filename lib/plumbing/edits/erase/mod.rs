//! Permanently removes text from a log: every occurrence of a secret, or the content of messages.

pub mod copies;
pub mod log_eraser;
pub mod prompt_search;
pub mod redact_messages;
pub mod redact_secrets;
mod redact_strings;
mod replay_state;

use sha2::{Digest, Sha256};

use crate::{
    codec::{json::Json, splices::Splices},
    events::{Event, Kind},
};

/// The changes that redaction makes to one log.
#[derive(Default)]
pub struct RedactionResult {
    pub splices: Splices,
    /// The seqs of the changed events, in ascending order.
    pub changed_seqs: Vec<u64>,
    pub match_count: usize,
    /// The number of secret matches in structural values, which must not be modified.
    pub structural_match_count: usize,
    /// The last seq of the log that DSH has uploaded to the provider.
    last_delivered_seq: Option<u64>,
}

impl RedactionResult {
    pub fn was_uploaded(&self) -> bool {
        self.changed_seqs
            .iter()
            .min()
            .is_some_and(|&first_seq| Some(first_seq) <= self.last_delivered_seq)
    }

    fn record_delivery(&mut self, event: &Event) {
        if event.kind == Kind::Delivery {
            self.last_delivered_seq =
                self.last_delivered_seq.max(event.data.get("throughSeq").as_u64());
        }
    }
}

/// Returns the JSON string that replaces the name of the subagent `agent_id`. DSH requires a unique
/// name of at most 32 lowercase letters, digits and hyphens, equal in all events of the subagent.
fn format_erased_name(agent_id: Json) -> String {
    let digest = Sha256::digest(agent_id.get_string_bytes());
    let digits: String = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
    format!(r#""erased-{digits}""#)
}

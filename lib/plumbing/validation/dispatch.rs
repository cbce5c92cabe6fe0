//! Validates tool calls that are dispatched from inside another tool call.

use std::collections::HashMap;

use super::{RuleResult, require};
use crate::events::{Event, Kind};

struct SubCall {
    root_id: u64,
    /// The parent, name and arguments that the completion event must repeat. `None` once completed.
    pending_digests: Option<[u64; 3]>,
}

/// Sub-calls, keyed by the digest of their id.
#[derive(Default)]
pub struct DispatchValidator(HashMap<u64, SubCall>);

impl DispatchValidator {
    pub fn check_event(&mut self, event: &Event) -> RuleResult {
        if !matches!(event.kind, Kind::DispatchStart | Kind::Dispatch) {
            return Ok(());
        }
        let id_keys = ["subCallId", "rootCallId", "parentCallId"];
        require!(
            id_keys.iter().all(|key| event.data.get(key).is_non_empty_string()),
            "subCallId, rootCallId or parentCallId is missing"
        );
        let digest_field = |key| event.data.get(key).compute_digest(&[]);
        let [id, root_id, parent_id] = id_keys.map(digest_field);
        let is_under_root = parent_id == root_id
            || self.0.get(&parent_id).is_some_and(|call| call.root_id == root_id);
        require!(is_under_root, "parentCallId does not belong to rootCallId");
        let pending_digests = Some([parent_id, digest_field("name"), digest_field("arguments")]);
        if event.kind == Kind::DispatchStart {
            require!(
                self.0.insert(id, SubCall { root_id, pending_digests }).is_none(),
                "subCallId was already started"
            );
        } else {
            let started_call = self.0.get_mut(&id).filter(|call| call.root_id == root_id);
            require!(
                started_call.and_then(|call| call.pending_digests.take()) == pending_digests,
                "no pending dispatch start matches"
            );
        }
        Ok(())
    }
}

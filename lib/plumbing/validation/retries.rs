//! Validates that the retries of a model request are numbered consecutively within their chain.

use std::collections::{HashMap, HashSet};

use super::{RuleResult, lifecycle::LifecycleValidator, requests::RequestValidator, require};
use crate::{
    events::{Event, Kind},
    model::History,
};

/// All values except retry numbers are stored as digests.
#[derive(Default)]
pub struct RetryValidator {
    /// Maps turn, step, provider and policy to the chain's id and its last retry number.
    chains: HashMap<[u64; 4], (u64, u64)>,
    ids: HashSet<u64>,
    /// Maps the id and number of a retry that has not started to its turn and step.
    scheduled: HashMap<(u64, u64), [u64; 2]>,
}

impl RetryValidator {
    pub fn check_event(
        &mut self,
        event: &Event,
        history: &History,
        lifecycle: &LifecycleValidator,
        requests: &RequestValidator,
    ) -> RuleResult {
        if !matches!(event.kind, Kind::Retry | Kind::RetryStarted) {
            return Ok(());
        }
        let data = event.data;
        if event.version == 0 && !data.get("retryId").exists() {
            return Ok(());
        }
        let Some(retry_number) =
            data.get("retry").as_u64().filter(|_| data.get("retryId").is_non_empty_string())
        else {
            return Err("retryId or retry is missing or invalid".into());
        };
        let [id, turn, step, provider, policy] =
            ["retryId", "turn", "step", "provider", "policyKey"]
                .map(|key| data.get(key).compute_digest(&[]));
        if event.kind == Kind::RetryStarted {
            let scheduled = self.scheduled.remove(&(id, retry_number));
            require!(scheduled == Some([turn, step]), "no scheduled retry matches");
            return Ok(());
        }
        self.scheduled.insert((id, retry_number), [turn, step]);
        let matches_turn = history
            .turns
            .get_open_turn()
            .is_some_and(|open_turn| data.get("turn").as_u64() == Some(open_turn.number));
        let matches_step = data.get("step").as_u64() == Some(lifecycle.step_number);
        require!(matches_turn && matches_step, "turn and step do not match the current step");
        require!(
            requests.provider_digest == Some(provider),
            "provider differs from the request header's"
        );
        let continues_chain =
            match self.chains.insert([turn, step, provider, policy], (id, retry_number)) {
                Some((chain_id, last_number)) => chain_id == id && retry_number == last_number + 1,
                None => self.ids.insert(id) && retry_number == 1,
            };
        require!(continues_chain, "retry {retry_number} does not continue its retry chain");
        Ok(())
    }
}

//! The size of the context, as DSH's meter shows it and as its compaction measures it.

use std::ops::AddAssign;

use serde::Serialize;

use super::Node;
use crate::{
    codec::json::Json,
    events::{Event, Kind, token_estimate},
    model::History,
};

/// The token counts that a provider reported.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    input_tokens: u64,
    output_tokens: u64,
    cache_read_tokens: u64,
    cache_write_tokens: u64,
}

impl Usage {
    fn from_json(usage: Json) -> Self {
        // The limit keeps sums over a corrupt log from overflowing.
        let get_count = |key| usage.get(key).as_u64().unwrap_or(0).min(u32::MAX.into());
        Self {
            input_tokens: get_count("inputTokens"),
            output_tokens: get_count("outputTokens"),
            cache_read_tokens: get_count("cacheReadTokens"),
            cache_write_tokens: get_count("cacheWriteTokens"),
        }
    }

    /// Returns the usage that the meter reads from a reply or an attempt. Edits adjust it.
    pub(in crate::model) fn find_metered(event: &Event) -> Option<Self> {
        let usage = Some(event.data.get("usage")).filter(|usage| usage.is_object());
        usage.map(Self::from_json).or_else(|| Self::find_reported(event))
    }

    /// Returns the usage as the provider reported it, which the stream preserves.
    pub fn find_reported(event: &Event) -> Option<Self> {
        token_estimate::iter_usages(event).last().map(Self::from_json)
    }

    fn sum_request_tokens(self) -> i64 {
        (self.input_tokens + self.cache_read_tokens + self.cache_write_tokens) as i64
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens += other.input_tokens;
        self.output_tokens += other.output_tokens;
        self.cache_read_tokens += other.cache_read_tokens;
        self.cache_write_tokens += other.cache_write_tokens;
    }
}

/// What the log records about the latest request.
#[derive(Default)]
pub(in crate::model) struct RequestState {
    pub usage: Usage,
    window: Option<u64>,
    max_output_tokens: u64,
    tool_schema_tokens: i64,
}

impl RequestState {
    /// Applies a `request/context` or `request/header` event.
    pub fn apply_event(&mut self, event: &Event) {
        if event.kind == Kind::RequestContext {
            self.window = event.data.get("contextWindow").as_u64().filter(|&window| window > 0);
            return;
        }
        let header = event.data.get("header");
        self.max_output_tokens = header.get_path(&["config", "maxTokens"]).as_u64().unwrap_or(0);
        let tools = header.get("tools");
        self.tool_schema_tokens = match tools.iter_items().next() {
            Some(_) => tools.get_raw_bytes().len().div_ceil(4) as i64 + 4,
            None => 0,
        };
    }

    /// Returns the size at which DSH compacts by default. If the default headroom does not fit into
    /// the window, the profile must have set another, and only the ratio is known.
    fn compute_threshold(&self) -> Option<u64> {
        const HEADROOM_TOKENS: u64 = 65_536;
        let ratio_limit = self.window? * 4 / 5;
        let budget = self.window?.saturating_sub(self.max_output_tokens + HEADROOM_TOKENS);
        Some(if budget > 0 { ratio_limit.min(budget) } else { ratio_limit })
    }
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ContextSize {
    pub tokens: u64,
    /// The model's context window. `None` before the first request.
    pub window: Option<u64>,
    pub percent: Option<u64>,
    pub threshold: Option<u64>,
    /// Whether DSH would prune or summarize before the next request.
    pub over_threshold: bool,
}

/// The context before and after an edit.
#[derive(Clone, Copy, Serialize)]
pub struct ContextChange {
    #[serde(rename = "contextBefore")]
    pub before: ContextSize,
    #[serde(rename = "context")]
    pub after: ContextSize,
}

impl ContextChange {
    pub fn crosses_threshold(&self) -> bool {
        self.after.over_threshold && !self.before.over_threshold
    }
}

impl History {
    /// Yields the nodes of the last request for which the provider reported usage.
    pub fn iter_last_request_nodes(&self) -> impl Iterator<Item = &Node> {
        let reply_seq = self.last_usage.map_or_default(|(seq, _)| seq);
        self.surface.iter_nodes().map(|(_, node)| node).filter(move |node| {
            node.seq < reply_seq
                && node.covered_by.is_none_or(|id| self.surface[id].seq > reply_seq)
        })
    }

    /// The meter shows the last reported input plus the change of the surface since that request.
    pub fn compute_context_size(&self) -> ContextSize {
        let RequestState { usage, window, tool_schema_tokens, .. } = self.request_state;
        let get_estimate = |node: &Node| i64::from(node.token_estimate);
        let (mut sent_metered_tokens, mut sent_tokens) = (0_i64, 0);
        for node in self.iter_last_request_nodes() {
            sent_metered_tokens = sent_metered_tokens.saturating_add(node.get_metered_tokens());
            sent_tokens += get_estimate(node);
        }
        let offset = match self.last_usage {
            Some(_) => usage.sum_request_tokens().saturating_sub(sent_metered_tokens),
            None => tool_schema_tokens,
        };
        let tokens = self.surface.compute_meter_total().saturating_add(offset).max(0) as u64;

        // Compaction uses the reported total only if it exceeds DSH's own estimate.
        let reply_id = self.last_usage.and_then(|(seq, _)| self.surface.find_by_seq(seq));
        let unestimated_tokens = usage.sum_request_tokens() + usage.output_tokens as i64
            - reply_id.map_or_default(|id| get_estimate(&self.surface[id]))
            - sent_tokens;
        let trigger_tokens = unestimated_tokens.max(tool_schema_tokens)
            + self.surface.iter_visible().map(|(_, node)| get_estimate(node)).sum::<i64>();
        let threshold = self.request_state.compute_threshold();
        ContextSize {
            tokens,
            window,
            percent: window
                .map(|window| tokens.saturating_mul(200).saturating_add(window) / (2 * window)),
            threshold,
            over_threshold: threshold.is_some_and(|threshold| trigger_tokens >= threshold as i64),
        }
    }
}

//! Keeps DSH's context meter consistent when messages are edited in place.

use foldhash::HashMap;

use super::event_replacement::EventReplacement;
use crate::{
    codec::{Span, json::Patch},
    events::{Event, token_estimate},
    model::{
        History,
        surface::{Node, NodeId},
    },
};

/// Returns the span and the new token count of each price row whose range covers a node for which
/// `is_changed` is true. The new count is the meter's current total for that range. To recompute
/// a specific price row, `is_changed` must match its replacement node.
pub fn recompute_price_rows(
    history: &History,
    is_changed: impl Fn(&Node) -> bool,
) -> Vec<(Span, i64)> {
    // For each node, how much the updated price rows at or below it change its metered tokens.
    let mut deltas_by_node = HashMap::<NodeId, i64>::default();
    let mut price_updates = Vec::new();
    for (id, node) in history.surface.iter_nodes() {
        let covered_deltas: Vec<_> =
            node.get_covered_nodes().iter().filter_map(|id| deltas_by_node.get(id)).collect();
        if covered_deltas.is_empty() && !is_changed(node) {
            continue;
        }
        let mut delta = covered_deltas.into_iter().sum::<i64>();
        if let Some(price_row) =
            node.replacement.as_ref().and_then(|replacement| replacement.price_row)
        {
            let expected_tokens =
                (history.surface.sum_metered_tokens(node.get_covered_nodes()) + delta).max(0);
            delta += price_row.tokens.unwrap_or(0) - expected_tokens;
            price_updates.extend(
                (price_row.tokens != Some(expected_tokens))
                    .then_some((price_row.span, expected_tokens)),
            );
        }
        deltas_by_node.insert(id, delta);
    }
    price_updates
}

/// Applies [`recompute_price_rows`] to the nodes in `changed_seqs`, which must be sorted.
pub fn plan_price_row_updates(
    history: &History,
    changed_seqs: &[u64],
) -> Vec<(Span, EventReplacement)> {
    let price_updates =
        recompute_price_rows(history, |node| changed_seqs.binary_search(&node.seq).is_ok());
    price_updates
        .into_iter()
        .map(|(span, tokens)| (span, EventReplacement::SetPriceTokens(tokens)))
        .collect()
}

/// Returns the estimated tokens of the last request for which the provider reported usage.
pub fn compute_last_request_tokens(history: &History) -> i64 {
    history.iter_last_request_nodes().map(|node| i64::from(node.token_estimate)).sum()
}

/// Lowers the last reported usage by the tokens that redaction removed from that request, whose
/// estimate was `previous_request_tokens`. The meter shows that usage plus later surface changes,
/// and an in-place redaction is not a surface change.
pub fn plan_usage_reduction(
    history: &History,
    previous_request_tokens: i64,
) -> Option<(Span, EventReplacement)> {
    let saved_tokens = previous_request_tokens - compute_last_request_tokens(history);
    let (_, reply_span) = history.last_usage.filter(|_| saved_tokens > 0)?;
    Some((reply_span, EventReplacement::AddInputTokens(-saved_tokens)))
}

pub fn patch_price_row_tokens(price_row: &Event, tokens: i64) -> Vec<u8> {
    let mut patch = Patch::default();
    patch.set_member(price_row.data, "shadowedTokenCount", tokens.to_string());
    patch.apply_to_line(price_row.json)
}

/// Returns the line of `reply` with `token_delta` added to `inputTokens` and `totalTokens`.
///
/// The meter shows the last reported usage plus all later surface changes, so an in-place edit of
/// that request must adjust the usage. The stream keeps the provider's counts, unless it has the only
/// copy or DSH's migration would compare the two.
pub fn patch_input_tokens(reply: &Event, token_delta: i64) -> Vec<u8> {
    let preserves_stream = reply.version >= 4 && reply.data.get("usage").is_object();
    let iter_usages =
        || token_estimate::iter_usages(reply).take(if preserves_stream { 1 } else { usize::MAX });
    let min_input_tokens =
        iter_usages().filter_map(|usage| usage.get("inputTokens").as_i64()).min();
    let token_delta = token_delta.max(-min_input_tokens.unwrap_or(0).max(0));
    let mut patch = Patch::default();
    for token_field in
        iter_usages().flat_map(|usage| [usage.get("inputTokens"), usage.get("totalTokens")])
    {
        if let Some(old_tokens) = token_field.as_i64() {
            patch.replace_value(token_field, (old_tokens + token_delta).to_string());
        }
    }
    patch.apply_to_line(reply.json)
}

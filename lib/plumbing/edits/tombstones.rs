//! Builds a price row and a tombstone for each contiguous run of messages.

use std::collections::HashSet;

use serde::Serialize;

pub(super) use super::event_builders::Narrowing;
use super::{
    event_builders,
    hide::inherited::{self, MessageKey},
    placeholder::Placeholder,
};
use crate::{
    events::token_estimate,
    model::{
        History,
        deletions::{TurnExtent, collect_conversation_turn_indexes},
        surface::{
            NodeId, Origin,
            context::{ContextChange, ContextSize},
        },
    },
};

/// What one command's hides or restores in a session have changed as a whole.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SurfaceEffects {
    #[serde(flatten)]
    pub context: Option<ContextChange>,
    /// The ids of the subagents in which the same messages changed.
    pub subagents: Vec<String>,
    /// The ids of the running subagents, in which they change before the next step.
    pub pending_subagents: Vec<String>,
}

impl SurfaceEffects {
    pub fn new(before: ContextSize, edited_history: &History) -> Self {
        let after = edited_history.compute_context_size();
        Self { context: Some(ContextChange { before, after }), ..Self::default() }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TombstoneReceipt {
    /// The seq of the tombstone.
    pub seq: u64,
    pub action: &'static str,
    #[serde(flatten)]
    pub extent: TurnExtent,
    pub removed: Vec<u64>,
    pub tokens_freed: i64,
    /// The seqs of input that DSH will not inject again, such as a subagent's report.
    pub one_off: Vec<u64>,
    /// The ids of the user's forks in which the model still sees any of the removed messages.
    pub forks: Vec<String>,
    #[serde(flatten)]
    pub effects: SurfaceEffects,
    #[serde(skip)]
    pub(crate) message_keys: Vec<MessageKey>,
}

/// The shared state for one edit's tombstones, and the tombstones appended so far.
pub struct TombstoneBuilder<'a> {
    history: &'a History,
    placeholder: &'a Placeholder,
    now: i64,
    /// The turns that keep at least one visible message after the edit.
    visible_turns: HashSet<u32>,
    /// The meter's total before the next tombstone.
    pub(super) meter_tokens: i64,
    /// Whether the next tombstone repeats a hide in the session's origin.
    pub(super) is_inherited: bool,
    /// Complete, newline-terminated lines.
    pub appended_lines: Vec<u8>,
    pub receipts: Vec<TombstoneReceipt>,
}

impl<'a> TombstoneBuilder<'a> {
    /// `remaining_ids` are the nodes that are visible to the model after the edit.
    pub(super) fn new(
        history: &'a History,
        placeholder: &'a Placeholder,
        now: i64,
        remaining_ids: impl Iterator<Item = NodeId>,
    ) -> Self {
        let visible_turns = collect_conversation_turn_indexes(&history.surface, remaining_ids);
        let meter_tokens = history.surface.compute_meter_total();
        Self {
            history,
            placeholder,
            now,
            visible_turns,
            meter_tokens,
            is_inherited: false,
            appended_lines: Vec::new(),
            receipts: Vec::new(),
        }
    }

    /// Appends one tombstone for each contiguous run of the visible nodes in `target_ids`.
    pub fn from_nodes(
        history: &'a History,
        placeholder: &'a Placeholder,
        now: i64,
        target_ids: &HashSet<NodeId>,
        action: &'static str,
    ) -> Self {
        let mut tombstones = Self::new_excluding(history, placeholder, now, target_ids);
        split_into_runs(history, target_ids)
            .iter()
            .for_each(|run| tombstones.append_tombstone(run, action));
        tombstones
    }

    pub(super) fn new_excluding(
        history: &'a History,
        placeholder: &'a Placeholder,
        now: i64,
        target_ids: &HashSet<NodeId>,
    ) -> Self {
        let visible_ids = history.surface.iter_visible().map(|(id, _)| id);
        Self::new(history, placeholder, now, visible_ids.filter(|id| !target_ids.contains(id)))
    }

    pub(super) fn get_next_seq(&self) -> u64 {
        self.history.next_seq + 2 * self.receipts.len() as u64
    }

    pub(super) fn compute_extent(&self, run: &[NodeId]) -> TurnExtent {
        TurnExtent::from_nodes(self.history, run, &self.visible_turns)
    }

    /// Returns the placeholder text for `extent` and its estimated tokens.
    pub(super) fn format_placeholder(&self, extent: &TurnExtent) -> (String, i64) {
        let text = self.placeholder.format_text(extent, self.history.has_chinese_prompt);
        let placeholder_tokens = token_estimate::estimate_text_tokens(&text) as i64;
        (text, placeholder_tokens)
    }

    pub(super) fn append_tombstone(&mut self, run: &[NodeId], action: &'static str) {
        let (lines, receipt) =
            self.build_tombstone(run, action, self.get_next_seq() + 1, self.now, None);
        self.appended_lines.extend(lines.concat());
        self.receipts.push(receipt);
    }

    /// Builds the price row at `seq - 1` and the tombstone at `seq`.
    pub(super) fn build_tombstone(
        &mut self,
        run: &[NodeId],
        action: &'static str,
        seq: u64,
        time: i64,
        narrowing: Option<Narrowing>,
    ) -> ([Vec<u8>; 2], TombstoneReceipt) {
        let surface = &self.history.surface;
        let extent = self.compute_extent(run);
        let (text, placeholder_tokens) = self.format_placeholder(&extent);
        let removed_seqs = surface.get_seqs(run);
        // DSH's meter fails permanently if a price row subtracts more than the meter's total.
        let shadowed_tokens = surface
            .sum_metered_tokens(run)
            .clamp(0, self.meter_tokens.max(0).saturating_add(placeholder_tokens));
        self.meter_tokens -= shadowed_tokens - placeholder_tokens;
        let turns = &extent.turns;
        let tombstone = event_builders::Tombstone {
            text: &text,
            action,
            removed_seqs: &removed_seqs,
            turns,
            narrowing,
            format_version: self.history.header.version,
        };
        let lines = [
            event_builders::build_price_row(seq - 1, time, &removed_seqs, shadowed_tokens),
            tombstone.build_marked_line(seq, time, self.is_inherited),
        ];
        let one_off_nodes =
            run.iter().map(|&id| &surface[id]).filter(|node| node.origin == Origin::OneTimeInput);
        let one_off_seqs = one_off_nodes.map(|node| node.seq).collect();
        (
            lines,
            TombstoneReceipt {
                seq,
                action,
                extent,
                removed: removed_seqs,
                tokens_freed: shadowed_tokens - placeholder_tokens,
                one_off: one_off_seqs,
                forks: Vec::new(),
                effects: SurfaceEffects::default(),
                message_keys: inherited::list_message_keys(surface, run),
            },
        )
    }
}

/// Splits the visible nodes in `target_ids` into contiguous runs.
pub fn split_into_runs(history: &History, target_ids: &HashSet<NodeId>) -> Vec<Vec<NodeId>> {
    let visible_ids: Vec<_> = history.surface.iter_visible().map(|(id, _)| id).collect();
    visible_ids
        .split(|id| !target_ids.contains(id))
        .filter(|run| !run.is_empty())
        .map(Vec::from)
        .collect()
}

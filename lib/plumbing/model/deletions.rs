//! Computes what each deletion hides from the history, never from the deletion's own metadata.

use std::collections::{BTreeSet, HashSet};

use serde::Serialize;

use super::{
    History,
    replacement::ReplacementKind,
    surface::{Node, NodeId, Surface},
};
use crate::events::Role;

/// Yields, in seq order, every edit and every deletion that no other deletion directly covers.
pub fn iter_outermost_deletions(surface: &Surface) -> impl Iterator<Item = NodeId> {
    let is_deletion =
        |id: NodeId| surface[id].get_replacement_kind() == Some(ReplacementKind::Deletion);
    let outermost_nodes =
        surface.iter_nodes().filter(move |(_, node)| match node.get_replacement_kind() {
            Some(ReplacementKind::Deletion) => !node.covered_by.is_some_and(is_deletion),
            kind => kind == Some(ReplacementKind::Edit),
        });
    outermost_nodes.map(|(id, _)| id)
}

/// A replacement, split into its nested deletions and the nodes that they cover.
pub struct ReplacementLayers {
    /// The replacement itself, and the deletions directly nested in it.
    pub tombstones: Vec<NodeId>,
    /// The nodes that removing `tombstones` would return to the surface, in surface order.
    pub covered_nodes: Vec<NodeId>,
}

pub fn split_layers(surface: &Surface, outer_id: NodeId) -> ReplacementLayers {
    let mut layers = ReplacementLayers { tombstones: Vec::new(), covered_nodes: Vec::new() };
    let expands_nested =
        surface[outer_id].get_replacement_kind() == Some(ReplacementKind::Deletion);
    let mut stack = vec![outer_id];
    while let Some(id) = stack.pop() {
        if id == outer_id
            || expands_nested
                && surface[id].get_replacement_kind() == Some(ReplacementKind::Deletion)
        {
            layers.tombstones.push(id);
            stack.extend(surface[id].get_covered_nodes().iter().rev());
        } else {
            layers.covered_nodes.push(id);
        }
    }
    layers
}

/// Returns the nodes that undoing every visible deletion would return, except erased ones.
pub fn list_restorable_nodes(surface: &Surface) -> Vec<NodeId> {
    let deletions = surface
        .iter_visible()
        .filter(|(_, node)| node.get_replacement_kind() == Some(ReplacementKind::Deletion));
    let covered_ids = deletions.flat_map(|(id, _)| split_layers(surface, id).covered_nodes);
    covered_ids.filter(|&id| !surface[id].is_erased).collect()
}

/// Returns, in order, the originally logged messages that `nodes` are or replace.
///
/// Summaries are expanded only if `expand_summaries`. Deletions and edits are never expanded,
/// because they are listed separately.
pub fn list_original_messages(
    surface: &Surface,
    nodes: &[NodeId],
    expand_summaries: bool,
) -> Vec<NodeId> {
    let mut stack: Vec<_> = nodes.iter().rev().copied().collect();
    let mut message_ids = Vec::new();
    while let Some(id) = stack.pop() {
        let kind = surface[id].get_replacement_kind();
        if !matches!(kind, Some(ReplacementKind::Rewrite | ReplacementKind::Deletion)) {
            message_ids.push(id);
        }
        if kind == Some(ReplacementKind::Rewrite)
            || expand_summaries && kind == Some(ReplacementKind::Summary)
        {
            stack.extend(surface[id].get_covered_nodes().iter().rev());
        }
    }
    message_ids
}

/// Returns the messages that the replacement `outer_id` removed from the surface.
pub fn list_removed_messages(surface: &Surface, outer_id: NodeId) -> Vec<NodeId> {
    let expand_summaries =
        surface[outer_id].get_replacement_kind() != Some(ReplacementKind::Summary);
    list_original_messages(
        surface,
        &split_layers(surface, outer_id).covered_nodes,
        expand_summaries,
    )
}

/// Returns the numbers of the turns that `nodes` belong to or cover.
pub fn collect_covered_turns(history: &History, nodes: &[NodeId]) -> BTreeSet<u64> {
    collect_direct_turns(history, &list_original_messages(&history.surface, nodes, true))
}

/// Returns the numbers of the turns that `nodes` belong to, without expanding replacements.
pub fn collect_direct_turns(history: &History, nodes: &[NodeId]) -> BTreeSet<u64> {
    let numbers =
        nodes.iter().map(|&id| history.turns.get_turn_number(history.surface[id].turn_index));
    numbers.filter(|&number| number > 0).collect()
}

/// The turns and message counts of a range of messages, for a placeholder, receipt or trace.
#[derive(Clone, Serialize)]
pub struct TurnExtent {
    pub turns: BTreeSet<u64>,
    /// Whether no other message of `turns` remains visible.
    #[serde(rename = "whole")]
    pub covers_whole_turns: bool,
    #[serde(rename = "calls")]
    pub call_count: usize,
    /// The number of messages that are neither a tool call nor a result.
    #[serde(skip)]
    pub other_message_count: usize,
}

impl TurnExtent {
    /// `visible_turn_indexes` lists the turns that keep at least one visible message.
    pub fn from_nodes(
        history: &History,
        node_ids: &[NodeId],
        visible_turn_indexes: &HashSet<u32>,
    ) -> Self {
        let surface = &history.surface;
        let expanded_ids =
            node_ids.iter().flat_map(|&id| match surface[id].get_replacement_kind() {
                Some(ReplacementKind::Deletion) => split_layers(surface, id).covered_nodes,
                _ => vec![id],
            });
        let messages = list_original_messages(surface, &expanded_ids.collect::<Vec<_>>(), true);
        let nodes = || messages.iter().map(|&id| &surface[id]);
        Self {
            turns: collect_direct_turns(history, &messages),
            covers_whole_turns: nodes()
                .all(|node| !visible_turn_indexes.contains(&node.turn_index)),
            call_count: nodes().map(|node| node.call_count as usize).sum(),
            other_message_count: nodes()
                .filter(|node| node.call_count == 0 && node.role != Role::Tool)
                .count(),
        }
    }
}

/// Returns the indexes of the turns that have a conversation message or tool result in `nodes`.
pub fn collect_conversation_turn_indexes(
    surface: &Surface,
    nodes: impl Iterator<Item = NodeId>,
) -> HashSet<u32> {
    let is_conversation_node = |node: &&Node| node.is_conversation() || node.role == Role::Tool;
    nodes.map(|id| &surface[id]).filter(is_conversation_node).map(|node| node.turn_index).collect()
}

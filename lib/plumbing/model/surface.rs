//! The surface: the messages that the model sees, and every node that was ever on it.

pub mod context;

use std::{iter, ops::Index};

use super::replacement::{Replacement, ReplacementKind};
use crate::{codec::Span, events::Role};

/// An index into the list of all nodes, which is sorted by seq.
pub type NodeId = u32;

/// The source of a user-role message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// The user, or the parent session of a subagent.
    Prompt,
    /// Input that DSH will not inject again, such as a subagent's report.
    OneTimeInput,
    /// The empty message with which DSH continues a failed turn.
    Retry,
    /// The summary of a compaction. In a squashed log, it is an appended message.
    Checkpoint,
    Other,
}

pub struct Node {
    pub seq: u64,
    pub span: Span,
    /// A digest of the message id, which identifies the copy in a fork.
    pub id_digest: u32,
    pub role: Role,
    pub origin: Origin,
    /// For a replacement, the turn index of the first node that it replaced.
    pub turn_index: u32,
    /// Whether it was logged between turns. `turn_index` is then that of the preceding turn.
    pub is_outside_turn: bool,
    pub is_empty: bool,
    /// Whether it is a system message in sections: one part of the system prompt.
    pub has_sections: bool,
    /// Whether `dsh-erase` has redacted it.
    pub is_erased: bool,
    pub has_lone_surrogate: bool,
    pub token_estimate: u32,
    /// The number of tool calls in the message.
    pub call_count: u32,
    /// For a tool result, the message that contains the call.
    pub call_message: Option<NodeId>,
    pub replacement: Option<Box<Replacement>>,
    pub covered_by: Option<NodeId>,
    pub(super) link: Link,
}

/// Null link. A gigabyte of log has 200,000 nodes, and an `Option<NodeId>` is twice the size.
const NO_NODE: NodeId = NodeId::MAX;

#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    previous: NodeId,
    next: NodeId,
    /// Increases along the surface, so that two nodes can be ordered without a traversal.
    rank: u32,
}

impl Node {
    pub fn is_visible(&self) -> bool {
        self.covered_by.is_none()
    }

    pub fn get_replacement_kind(&self) -> Option<ReplacementKind> {
        self.replacement.as_ref().map(|replacement| replacement.kind)
    }

    /// Whether it is an original or edited message inside a turn, other than a system message.
    pub fn is_conversation(&self) -> bool {
        matches!(self.get_replacement_kind(), None | Some(ReplacementKind::Edit))
            && self.role != Role::System
            && !self.is_outside_turn
    }

    /// Its tokens in DSH's running meter, which exceed `token_estimate` after an unpriced replace.
    pub fn get_metered_tokens(&self) -> i64 {
        self.replacement
            .as_ref()
            .map_or(self.token_estimate.into(), |replacement| replacement.metered_tokens)
    }

    /// Returns the nodes that it replaced.
    pub fn get_covered_nodes(&self) -> &[NodeId] {
        self.replacement.as_ref().map_or(&[], |replacement| &replacement.covered)
    }

    /// Returns the index of the last turn that it belongs to or covers.
    pub fn get_last_turn_index(&self) -> u32 {
        self.replacement.as_ref().map_or(self.turn_index, |replacement| replacement.last_turn_index)
    }
}

/// A linked list, so that a replace is linear in the covered nodes, not in the surface length.
#[derive(Default)]
pub struct Surface {
    nodes: Vec<Node>,
    first: Option<NodeId>,
    last: Option<NodeId>,
}

impl Index<NodeId> for Surface {
    type Output = Node;
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }
}

impl Surface {
    /// Yields every node, visible or covered, in seq order.
    pub fn iter_nodes(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> {
        self.nodes.iter().enumerate().map(|(id, node)| (id as NodeId, node))
    }

    /// Yields the nodes that the model sees, in surface order.
    pub fn iter_visible(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        iter::successors(self.first, |&id| self.get_next_node(id)).map(|id| (id, &self[id]))
    }

    fn get_next_node(&self, id: NodeId) -> Option<NodeId> {
        Some(self[id].link.next).filter(|&next| next != NO_NODE)
    }

    /// Returns the most recently added node if the event at `seq` created it.
    pub fn get_last_node_if_seq(&self, seq: u64) -> Option<(NodeId, &Node)> {
        self.iter_nodes().next_back().filter(|(_, node)| node.seq == seq)
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn find_by_seq(&self, seq: u64) -> Option<NodeId> {
        self.nodes.binary_search_by_key(&seq, |node| node.seq).ok().map(|id| id as NodeId)
    }

    /// Returns the first node if the surface began with a system prompt. It must not be hidden.
    pub fn get_protected_head(&self) -> Option<NodeId> {
        self.first.filter(|_| self.nodes[0].role == Role::System)
    }

    /// Returns the effective system prompt, which the meter counts separately. A prompt in
    /// sections has no single node; see [`Node::has_sections`].
    pub fn find_system_prompt(&self) -> Option<NodeId> {
        let prompts = self
            .iter_visible()
            .filter(|(_, node)| node.role == Role::System && !node.is_empty && !node.has_sections);
        prompts.last().map(|(id, _)| id)
    }

    /// Returns the token total of DSH's running meter. A negative value is an underflow.
    pub fn compute_meter_total(&self) -> i64 {
        self.iter_visible().fold(0, |sum, (_, node)| sum.saturating_add(node.get_metered_tokens()))
    }

    /// Returns the tokens that the meter counts for the nodes `ids`.
    pub fn sum_metered_tokens(&self, ids: &[NodeId]) -> i64 {
        ids.iter().fold(0, |sum, &id| sum.saturating_add(self[id].get_metered_tokens()))
    }

    /// Yields the nodes from `start_seq` to `end_seq`, if both are visible and in that order.
    pub fn get_visible_range(
        &self,
        start_seq: u64,
        end_seq: u64,
    ) -> Option<impl Iterator<Item = NodeId>> {
        let find_visible = |seq| self.find_by_seq(seq).filter(|&id| self[id].is_visible());
        let (first, last) = (find_visible(start_seq)?, find_visible(end_seq)?);
        let get_successor = move |&id: &NodeId| self.get_next_node(id).filter(|_| id != last);
        (self[first].link.rank <= self[last].link.rank)
            .then(|| iter::successors(Some(first), get_successor))
    }

    pub fn get_seqs(&self, ids: &[NodeId]) -> Vec<u64> {
        ids.iter().map(|&id| self[id].seq).collect()
    }

    pub(super) fn get_next_id(&self) -> NodeId {
        self.nodes.len() as NodeId
    }

    /// Links `node` in instead of the nodes that it covers, or appends it if it covers none.
    pub(super) fn add_node(&mut self, mut node: Node) {
        let id = self.get_next_id();
        node.link = match node.get_covered_nodes().first().zip(node.get_covered_nodes().last()) {
            Some((&first, &last)) => Link { next: self[last].link.next, ..self[first].link },
            None => Link { previous: self.last.unwrap_or(NO_NODE), next: NO_NODE, rank: id },
        };
        for &covered_id in node.get_covered_nodes() {
            self.nodes[covered_id as usize].covered_by = Some(id);
        }
        match node.link.previous {
            NO_NODE => self.first = Some(id),
            previous => self.nodes[previous as usize].link.next = id,
        }
        match node.link.next {
            NO_NODE => self.last = Some(id),
            next => self.nodes[next as usize].link.previous = id,
        }
        self.nodes.push(node);
    }

    /// Returns the visible nodes that would lose their tool call or result if only the nodes that
    /// satisfy `is_kept` remained.
    pub fn find_unpaired_nodes(&self, is_kept: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
        let kept_nodes = || self.iter_visible().filter(|&(id, _)| is_kept(id));
        let mut result_counts = vec![0; self.len()];
        kept_nodes()
            .filter_map(|(_, node)| node.call_message)
            .for_each(|call| result_counts[call as usize] += 1);
        let is_unpaired = |&(id, node): &(NodeId, &Node)| {
            result_counts[id as usize] < node.call_count
                || node.call_message.is_some_and(|call| !self[call].is_visible() || !is_kept(call))
        };
        kept_nodes().filter(is_unpaired).map(|(id, _)| id).collect()
    }
}

//! Selects the messages that a fork or a seeded subagent shares with its origin.

use std::collections::{BTreeSet, HashSet};

use serde::Serialize;

use crate::{
    error::{Result, fail},
    events::Role,
    model::{
        History,
        deletions::list_original_messages,
        replacement::ReplacementKind,
        surface::{NodeId, Surface},
        turns::{Visibility, compute_visibilities},
    },
};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Hide,
    Restore,
}

/// The seq and id digest of a message, which identify its copy. Valid within one process.
pub type MessageKey = (u64, u32);

/// Returns the keys of the messages that `ids` are, or that they summarize.
pub fn list_message_keys(surface: &Surface, ids: &[NodeId]) -> Vec<MessageKey> {
    let nodes = list_original_messages(surface, ids, true).into_iter().map(|id| &surface[id]);
    nodes.filter(|node| node.role != Role::System).map(|node| (node.seq, node.id_digest)).collect()
}

/// Returns the seqs of the messages of `history` that match one of `keys`.
pub fn find_shared_seqs(history: &History, keys: &[MessageKey]) -> BTreeSet<u64> {
    let surface = &history.surface;
    let is_shared = |&&(seq, id_digest): &&MessageKey| {
        surface.find_by_seq(seq).is_some_and(|id| surface[id].id_digest == id_digest)
    };
    keys.iter().filter(is_shared).map(|&(seq, _)| seq).collect()
}

/// Partitions the messages at `seqs` that the model still receives: into those that can be hidden,
/// and those inside a summary that is not among `seqs`.
pub fn partition_unhidden(history: &History, seqs: &BTreeSet<u64>) -> [Vec<NodeId>; 2] {
    let (surface, visibilities) = (&history.surface, compute_visibilities(&history.surface));
    let (mut visible_ids, mut summarized_ids) = (Vec::new(), Vec::new());
    for id in seqs.iter().filter_map(|&seq| surface.find_by_seq(seq)) {
        let mut covering_ids = std::iter::successors(Some(id), |&id| surface[id].covered_by);
        match visibilities[id as usize] {
            Visibility::Visible => visible_ids.push(id),
            Visibility::Compacted
                if !covering_ids
                    .any(|id| surface[id].is_visible() && seqs.contains(&surface[id].seq)) =>
            {
                summarized_ids.push(id)
            }
            _ => {}
        }
    }
    [visible_ids, summarized_ids]
}

/// Returns those of `seqs` that can be restored, and that only the origin's tombstones hide.
pub fn select_restorable(history: &History, seqs: &BTreeSet<u64>) -> BTreeSet<u64> {
    let surface = &history.surface;
    let is_restorable = |id: NodeId| {
        let covering_ids =
            std::iter::successors(surface[id].covered_by, |&id| surface[id].covered_by);
        let mut layers = covering_ids
            .filter(|&id| surface[id].get_replacement_kind() != Some(ReplacementKind::Rewrite))
            .peekable();
        !surface[id].is_erased
            && layers.peek().is_some()
            && layers.all(|id| history.is_inherited_tombstone(id))
    };
    seqs.iter()
        .copied()
        .filter(|&seq| surface.find_by_seq(seq).is_some_and(is_restorable))
        .collect()
}

/// Returns the seqs of the messages of `fork` that are hidden in `origin`, or that are among its
/// `pending_seqs`.
pub fn select_hidden_in_origin(
    fork: &History,
    origin: &History,
    pending_seqs: &BTreeSet<u64>,
) -> Result<BTreeSet<u64>> {
    if !fork.header.is_seeded {
        fail!(
            Refused,
            "the session is not a fork, so it shares no messages with {}",
            origin.header.id
        );
    }
    let hidden_nodes = origin.surface.iter_nodes().zip(compute_visibilities(&origin.surface));
    let hidden_nodes = hidden_nodes.filter(|&((_, node), visibility)| {
        (visibility == Visibility::Hidden || pending_seqs.contains(&node.seq))
            && node.role != Role::System
            && node.get_replacement_kind() != Some(ReplacementKind::Deletion)
    });
    let keys: Vec<_> = hidden_nodes.map(|((_, node), _)| (node.seq, node.id_digest)).collect();
    let (surface, seqs) = (&fork.surface, find_shared_seqs(fork, &keys));
    // Hiding a summary also hides the messages that it covers, so they need not be selected.
    let shared_ids = seqs.iter().filter_map(|&seq| surface.find_by_seq(seq));
    let covered_seqs: HashSet<_> =
        shared_ids.flat_map(|id| surface.get_seqs(surface[id].get_covered_nodes())).collect();
    Ok(seqs.into_iter().filter(|seq| !covered_seqs.contains(seq)).collect())
}

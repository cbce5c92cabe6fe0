//! Repairs that append tombstones: for empty or unpriced tombstones, and for unpaired tool calls.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{Code, RepairChanges};
use crate::{
    edits::{placeholder::Placeholder, renumber::SeqMap, tombstones::TombstoneBuilder},
    events::Role,
    model::{History, replacement::ReplacementKind, steps, surface::Node},
};

/// The tombstones that earlier passes defer until after the last pass.
#[derive(Default)]
pub struct PendingTombstones {
    /// The seqs of repaired tombstones, which the meter may not account for.
    pub repaired_seqs: BTreeSet<u64>,
    /// The seqs of messages that an invalid or dropped tombstone was meant to hide.
    pub seqs_to_hide: BTreeSet<u64>,
    /// The seqs of the empty messages that a provider rejected, and the code of each.
    pub rejected_seqs: BTreeMap<u64, Code>,
}

impl PendingTombstones {
    pub fn apply_seq_map(&mut self, seq_map: &SeqMap) {
        for seqs in [&mut self.repaired_seqs, &mut self.seqs_to_hide] {
            *seqs = seqs.iter().map(|&seq| seq_map.map_seq(seq)).collect();
        }
    }
}

/// Returns the complete lines to append.
pub fn plan_appended_tombstones(
    history: &History,
    placeholder: &Placeholder,
    now: i64,
    changes: &mut RepairChanges,
) -> Vec<u8> {
    let surface = &history.surface;
    let pending_tombstones = std::mem::take(&mut changes.pending_tombstones);
    let is_tombstone = |node: &Node| {
        node.get_replacement_kind() == Some(ReplacementKind::Deletion) && node.role == Role::User
    };
    let mut target_ids = HashSet::new();
    for (id, node) in surface.iter_visible().filter(|(_, node)| node.role != Role::System) {
        if is_tombstone(node) && node.is_empty {
            changes.record_repair(
                Code::EmptyMessage,
                Some(node.seq),
                "added a placeholder for an empty tombstone",
            );
        } else if pending_tombstones.seqs_to_hide.contains(&node.seq) {
            changes.record_repair(
                Code::BadTombstone,
                Some(node.seq),
                "hid a message that an invalid or dropped tombstone had targeted",
            );
        } else if let Some(&code) = pending_tombstones.rejected_seqs.get(&node.seq) {
            changes.record_repair(code, Some(node.seq), "hid a message that has no text");
        } else if !pending_tombstones.repaired_seqs.contains(&node.seq)
            || node.get_metered_tokens() == i64::from(node.token_estimate)
        {
            continue;
        }
        target_ids.insert(id);
    }
    let mut unpaired_ids = surface.find_unpaired_nodes(|id| !target_ids.contains(&id));
    unpaired_ids.retain(|&id| !history.has_pending_call(id));
    unpaired_ids.iter().for_each(|&id| {
        changes.record_repair(
            Code::SplitCall,
            Some(surface[id].seq),
            "hid the remainder of a step that a tombstone had split",
        )
    });
    let step_heads: HashSet<_> =
        unpaired_ids.into_iter().map(|id| steps::find_step_head(surface, id)).collect();
    // The new tombstone also covers the tombstone that split the step.
    let covering_ids = surface
        .iter_nodes()
        .filter(|&(id, _)| step_heads.contains(&steps::find_step_head(surface, id)))
        .filter_map(|(_, node)| node.covered_by);
    let covering_ids: HashSet<_> = covering_ids.collect();
    let visible_nodes = surface.iter_visible().filter(|&(id, node)| {
        step_heads.contains(&steps::find_step_head(surface, id))
            || is_tombstone(node) && covering_ids.contains(&id)
    });
    target_ids.extend(visible_nodes.map(|(id, _)| id));
    TombstoneBuilder::from_nodes(history, placeholder, now, &target_ids, "delete").appended_lines
}

//! Collects what identifies the target messages, before the pass that redacts them.

use std::{collections::BTreeSet, iter};

use foldhash::HashSet;

use super::{
    IdSet, StartedObjects, fingerprints::TextFingerprints, get_turn_and_step, has_scalar, insert_id,
};
use crate::{
    codec::json::Json,
    events::{Event, Kind, Role, message, text_fields::structure::ScalarClass},
    model::{History, replacement::ReplacementKind, surface::NodeId},
};

/// The keys that identify copies of the target messages, from the history and the message events.
#[derive(Default)]
pub struct CopyIndex {
    pub(super) seqs: HashSet<u64>,
    /// The tombstones that cover a target, and may quote it.
    pub(super) tombstone_seqs: HashSet<u64>,
    /// The ids of the messages, and of the compactions that produced them.
    pub(super) ids: IdSet,
    /// The goals whose first round is a target.
    pub(super) started_goal_ids: IdSet,
    texts: TextFingerprints,
    pub(super) steps: HashSet<[Option<u64>; 2]>,
    /// The turns in which every conversation message is redacted.
    pub fully_redacted_turns: HashSet<u64>,
    /// DSH rejects a log that lacks an image which it has offloaded.
    pub(super) offloaded_seqs: HashSet<u64>,
    /// Whether the log is that of a subagent whose label an erased turn chose.
    pub includes_descriptor: bool,
    /// The titles erased from other logs. A derived session keeps a title without its source seqs.
    pub erased_titles: Vec<Vec<u8>>,
    /// Set for a squashed log, which lacks the events that started its jobs and subagents: what the
    /// erased events of its origin started.
    pub origin_objects: Option<StartedObjects>,
}

impl CopyIndex {
    pub fn from_history(history: &History, target_ids: &BTreeSet<NodeId>) -> Self {
        let surface = &history.surface;
        let get_turn_number = |turn| history.turns.get_turn_number(turn);
        let mut fully_redacted_turns: HashSet<_> =
            target_ids.iter().map(|&id| get_turn_number(surface[id].turn_index)).collect();
        for (_, node) in surface.iter_nodes().filter(|(id, node)| {
            node.is_conversation() && !node.is_erased && !target_ids.contains(id)
        }) {
            fully_redacted_turns.remove(&get_turn_number(node.turn_index));
        }
        let mut tombstone_seqs = HashSet::default();
        for &id in target_ids {
            for id in iter::successors(surface[id].covered_by, |&id| surface[id].covered_by) {
                let is_tombstone =
                    surface[id].get_replacement_kind() == Some(ReplacementKind::Deletion);
                if is_tombstone && !tombstone_seqs.insert(surface[id].seq) {
                    break;
                }
            }
        }
        Self {
            seqs: target_ids.iter().map(|&id| surface[id].seq).collect(),
            tombstone_seqs,
            fully_redacted_turns,
            origin_objects: history
                .catalog
                .squash_marker
                .as_ref()
                .map(|_| StartedObjects::default()),
            offloaded_seqs: history.offloaded_seqs.iter().copied().collect(),
            ..Self::default()
        }
    }

    pub fn record_message(&mut self, target_event: &Event) {
        let message = target_event.get_message();
        let source = message.get("source");
        insert_id(&mut self.ids, message.get("id"));
        insert_id(&mut self.ids, source.get("compactionId"));
        if source.get("round").as_u64() == Some(1) {
            insert_id(&mut self.started_goal_ids, source.get("goalId"));
        }
        if target_event.kind == Kind::Message(Role::Assistant) {
            self.steps.insert(get_turn_and_step(target_event));
        }
        for text in message::iter_blocks(message).map(|block| block.get("text").get_string_bytes())
        {
            // Injected context and tool output recur in other turns.
            match &*source.get("kind").get_string_bytes() {
                b"user" | b"model" => self.texts.add_text_with_excerpts(&text),
                b"tool" => self.texts.add_whole_text(&text),
                _ => {}
            }
        }
    }

    pub fn quotes_target(&self, root: Json, kind: Kind) -> bool {
        has_scalar(root, kind, |scalar| {
            matches!(scalar.class, ScalarClass::Text)
                && self.texts.matches_text(&scalar.value.get_string_bytes())
        })
    }
}

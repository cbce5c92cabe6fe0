//! Validates surface appends, replacements and image offloads.

use std::collections::HashSet;

use foldhash::HashMap;

use super::{RuleResult, images::ImageReference, require};
use crate::{
    codec::json::Json,
    events::{Event, Kind, Role, SurfaceOp, message},
    model::History,
};

#[derive(Default)]
pub struct SurfaceValidator {
    /// Maps a tool result's seq to a digest of the fields that a pruned copy must preserve.
    result_digests: HashMap<u64, u64>,
    /// Maps a message's seq to its images.
    pub images: HashMap<u64, Vec<ImageReference>>,
}

impl SurfaceValidator {
    pub fn check_event(&mut self, event: &Event, history: &History) -> RuleResult {
        match event.kind {
            Kind::Message(role) => {
                self.record_message(event, role, history.header.version);
                self.check_message(event, role, history)
            }
            kind if kind.is_known_to_dsh() => {
                let has_key = |key| event.json.get(key).exists();
                let is_valid = !event.has_extra_members
                    || !has_key("surfaceOp") && !has_key("sourceEventSeqs");
                require!(is_valid, "only a message may have surfaceOp or sourceEventSeqs");
                if kind == Kind::ImageOffload {
                    self.check_image_offload(event.data, history)
                } else {
                    Ok(())
                }
            }
            _ => Ok(()),
        }
    }

    fn record_message(&mut self, event: &Event, role: Role, version: u64) {
        if role == Role::Tool {
            let content_path: &[_] = match version {
                0 if !event.data.get("message").exists() => &["content"],
                ..4 => &["message", "content", "content"],
                _ => &["message", "content"],
            };
            self.result_digests.insert(event.seq, event.data.compute_digest(content_path));
        }
        if matches!(role, Role::User | Role::Tool) {
            let images = message::iter_blocks(event.get_message())
                .filter(|block| block.get("type").equals_str("image"));
            let images: Vec<_> = images.map(ImageReference::from_block).collect();
            if !images.is_empty() {
                self.images.insert(event.seq, images);
            }
        }
    }

    fn check_message(&self, event: &Event, role: Role, history: &History) -> RuleResult {
        let surface = &history.surface;
        let sources = event.json.get("sourceEventSeqs");
        // Before v2, a reply references its chunks, and the migration removes those seqs.
        let references_chunks = role == Role::Assistant
            && event.version < 2
            && event.surface_op == Some(SurfaceOp::Append);
        require!(
            references_chunks || !sources.is_empty_array(),
            "sourceEventSeqs may not be empty"
        );
        require!(
            references_chunks || role != Role::Assistant || !sources.exists(),
            "an assistant message may not have sourceEventSeqs"
        );
        let lacks_system_head = !surface.is_empty() && surface.get_protected_head().is_none();
        require!(
            role != Role::System || !lacks_system_head,
            "the surface did not begin with a system prompt"
        );
        let (start, end) = match event.surface_op {
            None => return Err("surfaceOp is neither append nor replace".into()),
            Some(SurfaceOp::Append) => return Ok(()),
            Some(SurfaceOp::Replace { start, end }) => (start, end),
        };
        let [start_key, end_key] = SurfaceOp::get_range_keys(event.version);
        // The migration from v1 rebuilds the object, so extra keys are allowed before v2.
        let op = event.json.get("surfaceOp");
        let has_expected_keys = op.has_only_keys(&["op", start_key, end_key])
            || event.version < 2 && op.get(start_key).exists() && op.get(end_key).exists();
        require!(
            has_expected_keys,
            "a replace must have exactly the keys op, {start_key} and {end_key}"
        );
        let Some(covered_ids) = surface.get_visible_range(start, end) else {
            return Err(format!("seqs {start} to {end} are not a range of the surface"));
        };
        let mut source_ranges: Vec<_> = event.iter_source_ranges().flatten().collect();
        source_ranges.sort_unstable_by_key(|range| *range.start());
        for id in covered_ids {
            let seq = surface[id].seq;
            let range =
                source_ranges.get(source_ranges.partition_point(|range| *range.end() < seq));
            require!(
                range.is_some_and(|range| range.contains(&seq)),
                "sourceEventSeqs lacks seq {seq}"
            );
            let preserves_head =
                surface.get_protected_head() != Some(id) || role == Role::System && start == end;
            require!(preserves_head, "the range covers the system prompt");
        }
        let changes_only_content =
            start == end && self.result_digests.get(&start) == self.result_digests.get(&event.seq);
        require!(
            role != Role::Tool || changes_only_content,
            "a tool replacement may only change the content of one tool result"
        );
        Ok(())
    }

    fn check_image_offload(&mut self, data: Json, history: &History) -> RuleResult {
        let is_non_empty = |list: Json| list.iter_items().next().is_some();
        let targets = data.get("targets");
        require!(
            data.has_only_keys(&["targets"]) && is_non_empty(targets),
            "data must contain only a non-empty targets array"
        );
        let mut seen_seqs = HashSet::new();
        for target in targets.iter_items() {
            let seq = target.get("seq").as_u64().filter(|&seq| seen_seqs.insert(seq));
            let visible_seq =
                seq.filter(|&seq| history.surface.get_visible_range(seq, seq).is_some());
            let indexes = target.get("imageIndexes");
            let mut previous_index = None;
            let is_valid = target.has_only_keys(&["seq", "imageIndexes"]) && is_non_empty(indexes);
            let Some(images) =
                visible_seq.and_then(|seq| self.images.get_mut(&seq)).filter(|_| is_valid)
            else {
                return Err(format!("target {target} references no image on the surface"));
            };
            for index in indexes.iter_items().map(Json::as_u64) {
                let image = index
                    .filter(|_| index > previous_index)
                    .and_then(|index| images.get_mut(index as usize))
                    .map(|image| &mut image.is_offloaded);
                let Some(offloaded @ false) = image else {
                    return Err(format!(
                        "target {target} references an image that cannot be offloaded"
                    ));
                };
                (*offloaded, previous_index) = (true, index);
            }
        }
        Ok(())
    }
}

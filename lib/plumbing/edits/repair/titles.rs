//! Makes a title reference earlier prompts, and keeps its text.

use std::collections::BTreeSet;

use super::{Code, RepairChanges, RepairRule, ValidatedEvent};
use crate::{codec::json::Patch, error::Result, events::Kind, model::surface::Origin};

pub struct TitleRepair;

impl RepairRule for TitleRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadTitle, Code::BadMigration]
    }

    fn visit_validated_event(
        &mut self,
        ValidatedEvent { event, violation, prior_history }: ValidatedEvent,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let data = event.data;
        if event.kind != Kind::Title || violation.is_none() || !data.get("title").is_string() {
            return Ok(());
        }
        let nodes = prior_history.surface.iter_nodes().map(|(_, node)| node);
        let prompt_seqs: Vec<_> =
            nodes.filter(|node| node.origin == Origin::Prompt).map(|node| node.seq).collect();
        // Any other event stands for the prompt before it, from which its text derives.
        let find_prompt = |seq: u64| {
            let index = prompt_seqs.partition_point(|&prompt_seq| prompt_seq <= seq);
            prompt_seqs.get(index.saturating_sub(1)).copied()
        };
        let (source, mut patch) = (data.get("source"), Patch::default());
        let mut seqs = BTreeSet::new();
        if !source.get("kind").equals_str("user") {
            let old_seqs = data.get("messageSeqs").iter_items().filter_map(|seq| seq.as_u64());
            seqs.extend(old_seqs.filter_map(find_prompt));
            seqs.extend(prompt_seqs.first().filter(|_| seqs.is_empty()));
            if seqs.is_empty() {
                patch.set_member(data, "source", r#"{"kind":"user"}"#);
            } else if !source.is_object() {
                patch.set_member(data, "source", r#"{"kind":"fallback"}"#);
            }
        }
        patch.set_member(data, "messageSeqs", serde_json::json!(seqs).to_string());
        changes.patch_event(Code::BadTitle, event, &patch, "corrected the references of a title")
    }
}

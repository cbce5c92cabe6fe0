//! Validates that titles and title requests reference the prompts that they derive from.

use std::collections::HashSet;

use super::{RuleResult, require};
use crate::{
    codec::json::Json,
    events::{Event, Kind, message},
    model::{History, surface::Origin},
};

pub fn check_event(event: &Event, history: &History) -> RuleResult {
    if !matches!(event.kind, Kind::Title | Kind::TitleRequest) {
        return Ok(());
    }
    let data = event.data;
    let surface = &history.surface;
    let mut seen_ids = HashSet::new();
    let message_seqs = data.get("messageSeqs");
    require!(message_seqs.is_array(), "messageSeqs must be an array");
    for seq in message_seqs.iter_items() {
        let node =
            seq.as_u64().and_then(|seq| surface.find_by_seq(seq)).filter(|&id| seen_ids.insert(id));
        let is_prompt = node.is_some_and(|id| surface[id].origin == Origin::Prompt);
        require!(is_prompt, "messageSeqs entry {seq} is a duplicate or not an earlier prompt");
    }
    if event.kind == Kind::Title {
        let source = data.get("source");
        let is_set_by_user = source.get("kind").equals_str("user");
        require!(source.is_object(), "source must be an object");
        require!(
            seen_ids.is_empty() == is_set_by_user,
            "messageSeqs must be empty if and only if source.kind is user"
        );
    } else {
        let message = get_single_item(data.get("messages"));
        let kind = message::get_source_kind(message);
        let is_from_title_plugin = kind == "dsh-session-title-llm"
            || event.version < 4 && kind == "plugin:dsh-session-title-llm";
        let is_valid = message.get("role").equals_str("user")
            && is_from_title_plugin
            && get_single_item(message.get("content")).get("type").equals_str("text");
        require!(
            is_valid && !seen_ids.is_empty(),
            "expected one user message with one text block, and non-empty messageSeqs"
        );
    }
    Ok(())
}

fn get_single_item(list: Json) -> Json {
    let mut items = list.iter_items();
    items.next().filter(|_| items.next().is_none()).unwrap_or(Json::MISSING)
}

//! DSH's estimate of a message's token count.

use super::{Event, Role};
use crate::codec::json::Json;

/// Tokens added for each message and each block, in addition to its text.
const OVERHEAD_TOKENS: u64 = 4;

fn estimate_tokens(utf16_length: u64) -> u64 {
    utf16_length.div_ceil(4)
}

/// Estimates the tokens of a message with `role` whose blocks are `content`.
pub fn estimate_content_tokens(role: Role, content: Json) -> u64 {
    let mut blocks = content.iter_items().peekable();
    match role {
        Role::System | Role::Developer | Role::Assistant if blocks.peek().is_none() => 0,
        Role::System => {
            estimate_tokens(blocks.map(compute_system_block_length).sum()) + OVERHEAD_TOKENS
        }
        _ => {
            blocks.map(|block| estimate_block_tokens(block) + OVERHEAD_TOKENS).sum::<u64>()
                + OVERHEAD_TOKENS
        }
    }
}

/// Estimates the tokens of a system message in sections, whose trimmed texts DSH joins.
pub fn estimate_section_tokens(content: Json) -> u64 {
    const SEPARATOR_LENGTH: u64 = 2;
    let is_js_whitespace = |character: char| {
        character == '\u{feff}' || character.is_whitespace() && character != '\u{85}'
    };
    let compute_length = |block: Json| {
        let text = block.get("text").get_text().unwrap_or_default();
        text.trim_matches(is_js_whitespace).encode_utf16().count() as u64
    };
    let lengths = content.iter_items().map(compute_length).filter(|&length| length > 0);
    let total_length = lengths.reduce(|total, length| total + SEPARATOR_LENGTH + length);
    total_length.map_or(0, |length| estimate_tokens(length) + OVERHEAD_TOKENS)
}

/// Estimates the tokens of a user message whose only block is `text`.
pub fn estimate_text_tokens(text: &str) -> u64 {
    estimate_tokens(text.encode_utf16().count() as u64) + 2 * OVERHEAD_TOKENS
}

fn compute_system_block_length(block: Json) -> u64 {
    if block.get("type").equals_str("text") {
        block.get("text").get_utf16_length()
    } else {
        block.compute_stringified_length(None)
    }
}

fn estimate_block_tokens(block: Json) -> u64 {
    let estimate_member_tokens = |key| estimate_tokens(block.get(key).get_utf16_length());
    match &*block.get("type").get_string_bytes() {
        b"text" | b"reasoning" => estimate_member_tokens("text"),
        b"tool-call" => estimate_member_tokens("name") + estimate_member_tokens("arguments"),
        b"image" => estimate_tokens(block.compute_stringified_length(Some("offloaded"))),
        _ => estimate_tokens(block.compute_stringified_length(None)),
    }
}

/// Iterates over the provider's usage objects in a reply or failed attempt, including its stream.
pub fn iter_usages<'a>(event: &Event<'a>) -> impl Iterator<Item = Json<'a>> {
    let stream_usages =
        event.data.get("stream").iter_items().map(|record| record.get_path(&["chunk", "usage"]));
    [event.data.get("usage")].into_iter().chain(stream_usages).filter(|usage| usage.is_object())
}

//! Accessors for a message's content and source, in all format versions.

use std::borrow::Cow;

use crate::codec::json::Json;

/// Returns the block that wraps a tool result's content and call id in formats before v4.
fn find_result_wrapper(message: Json) -> Option<Json> {
    message
        .get("content")
        .iter_items()
        .next()
        .filter(|block| block.get("type").equals_str("tool-result"))
}

/// Returns the object that has `content`, and for a tool result `toolCallId` and `isError`.
pub fn get_body(message: Json) -> Json {
    find_result_wrapper(message).unwrap_or(message)
}

pub fn iter_blocks<'a>(message: Json<'a>) -> impl Iterator<Item = Json<'a>> {
    get_body(message).get("content").iter_items()
}

/// Returns the id of the call that a tool result belongs to.
pub fn get_call_id(message: Json) -> Json {
    get_body(message).get("toolCallId").or(message.get("callId"))
}

pub fn iter_tool_calls<'a>(message: Json<'a>) -> impl Iterator<Item = Json<'a>> {
    iter_blocks(message).filter(|block| block.get("type").equals_str("tool-call"))
}

/// Returns the `kind` of the message's source. The legacy form `{kind: "plugin", plugin}` is
/// returned as `plugin:NAME`.
pub fn get_source_kind(message: Json<'_>) -> Cow<'_, str> {
    let source = message.get("source");
    let kind = source.get("kind").get_text().unwrap_or_default();
    match source.get("plugin").get_text() {
        Some(plugin) if kind == "plugin" => format!("plugin:{plugin}").into(),
        _ => kind,
    }
}

/// Returns a single-line preview of the first non-blank text block of `message`.
pub fn format_preview(message: Json) -> Option<String> {
    let mut text_blocks = iter_blocks(message).filter(|block| block.get("type").equals_str("text"));
    let text = text_blocks
        .find_map(|block| block.get("text").get_text().filter(|text| !text.trim().is_empty()))?;
    Some(format_text_preview(&text))
}

/// Collapses the whitespace in `text` and truncates it to `MAX_PREVIEW_CHARS` plus an ellipsis.
pub fn format_text_preview(text: &str) -> String {
    const MAX_PREVIEW_CHARS: usize = 100;
    let mut characters = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars()));
    let mut preview: String = characters.by_ref().skip(1).take(MAX_PREVIEW_CHARS).collect();
    preview.extend(characters.next().map(|_| '…'));
    preview
}

/// Whether `message` is the summary with which a compaction replaced earlier messages.
pub fn is_checkpoint(message: Json) -> bool {
    matches!(&*get_source_kind(message), "compact-checkpoint" | "plugin:compact")
}

//! Redacts every string of an event that is not structure, and keeps the event valid.

use serde_json::json;

use super::format_erased_name;
use crate::{
    codec::json::{Json, Patch, quote_string},
    events::{
        Event, Kind, message,
        text_fields::structure::{self, Scalar, ScalarClass},
        token_estimate,
    },
    model::secret_matcher::REDACTION_MARKER,
};

pub(super) fn redact_scalar(scalar: &Scalar, patch: &mut Patch) {
    match (scalar.tool_data, scalar.class) {
        (Some((key, value)), _) if key.equals_str("arguments") => {
            patch.replace_value(value, if value.is_string() { r#""{}""# } else { "{}" })
        }
        (Some((_, meta)), _) => patch.remove_value(meta),
        // A key that is not an identifier, such as a path, is itself text.
        (_, ScalarClass::Key) if !is_identifier(&scalar.value.get_string_bytes()) => {
            patch.remove_value(scalar.member.1)
        }
        (_, ScalarClass::Key) if scalar.value.equals_str("replayState") => {
            patch.remove_value(scalar.member.1)
        }
        (_, ScalarClass::AgentName(agent_id)) => {
            patch.replace_value(scalar.value, format_erased_name(agent_id))
        }
        (_, ScalarClass::Text | ScalarClass::Fragment) if scalar.value.is_non_empty_string() => {
            patch.replace_value(scalar.value, quote_string(REDACTION_MARKER))
        }
        _ => {}
    }
}

fn is_identifier(key: &[u8]) -> bool {
    key.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-$".contains(byte))
}

/// Redacts the strings below `root`, which is part of an event of `kind`.
pub(super) fn redact_strings(root: Json, kind: Kind, patch: &mut Patch) {
    structure::visit_scalars(root, kind, &mut |scalar| redact_scalar(scalar, patch));
}

/// Redacts `event`, and removes the blocks and fragments that DSH does not require.
pub(super) fn redact_event(event: &Event, keeps_images: bool, patch: &mut Patch) {
    let data = event.data;
    // DSH compares the result of a call that never started with its fixed notice.
    if data.get_path(&["error", "code"]).equals_str("TOOL_NOT_STARTED") {
        return;
    }
    redact_strings(data, event.kind, patch);
    if event.kind.is_known_to_dsh() {
        let content = message::get_body(event.get_message()).get("content");
        let blocks = collapse_blocks(content, keeps_images, patch);
        if data.get("stream").is_array() {
            patch.replace_value(data.get("stream"), build_redacted_stream(event, &blocks));
        }
    }
    match event.kind {
        Kind::Dispatch => drop(collapse_blocks(data.get("content"), false, patch)),
        Kind::CompactionSummary => {
            collapse_blocks(data.get("summary"), false, patch);
            collapse_blocks(data.get("rawOutput"), false, patch);
        }
        // DSH rejects a todo list with duplicate tasks, so keep only the first.
        Kind::Todos => {
            data.get("todos").iter_items().skip(1).for_each(|todo| patch.remove_value(todo))
        }
        _ => {}
    }
}

/// Reduces `content`, whose strings `patch` already redacts, to the blocks that must remain, or to
/// a single marker block if there are none. Returns the new blocks.
pub(super) fn collapse_blocks(content: Json, keeps_images: bool, patch: &mut Patch) -> Vec<String> {
    if !content.is_array() {
        return Vec::new();
    }
    let is_required = |block: &Json| {
        block.get("type").equals_any_str(&["tool-call", "tool-addition", "tool-removal"])
            || keeps_images && block.get("type").equals_str("image")
    };
    let format_block = |block| String::from_utf8_lossy(&patch.apply_to_value(block)).into_owned();
    let mut blocks: Vec<_> = content.iter_items().filter(is_required).map(format_block).collect();
    if blocks.is_empty() {
        blocks.push(json!({"type": "text", "text": REDACTION_MARKER}).to_string());
    }
    patch.replace_value(content, format!("[{}]", blocks.join(",")));
    blocks
}

/// Builds a stream of `blocks`. DSH prices the last reply by its stream, and sums the usage in it.
fn build_redacted_stream(event: &Event, blocks: &[String]) -> String {
    let block_end_chunks = blocks
        .iter()
        .enumerate()
        .map(|(index, block)| format!(r#""block-end","index":{index},"block":{block}"#));
    let usage_chunk = token_estimate::iter_usages(event).last().map(|usage| {
        format!(r#""usage","usage":{}"#, String::from_utf8_lossy(usage.get_raw_bytes()))
    });
    let time = event.time.unwrap_or(0);
    let format_record =
        |chunk| format!(r#"{{"type":"chunk","time":{time},"chunk":{{"type":{chunk}}}}}"#);
    format!(
        "[{}]",
        block_end_chunks.chain(usage_chunk).map(format_record).collect::<Vec<_>>().join(",")
    )
}

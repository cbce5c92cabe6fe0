//! Describes the tool calls of a step.

use crate::{
    codec::json::Json,
    events::{Event, Kind, Role, message, text_fields},
};

/// Finds the largest call of the latest reply, by the bytes of its arguments and its result.
#[derive(Default)]
pub struct CallSizes(Vec<(Vec<u8>, usize)>);

impl CallSizes {
    pub fn apply_event(&mut self, event: &Event) {
        let message = event.get_message();
        if event.kind == Kind::Message(Role::Assistant) {
            let measure_call = |call: Json| {
                let id = call.get("id").get_string_bytes().into_owned();
                (id, call.get("arguments").get_raw_bytes().len())
            };
            self.0 = message::iter_tool_calls(message).map(measure_call).collect();
        } else if event.kind == Kind::Message(Role::Tool) {
            let call_id = message::get_call_id(message).get_string_bytes();
            if let Some((_, bytes)) = self.0.iter_mut().find(|(id, _)| *id == *call_id) {
                *bytes += message::get_body(message).get("content").get_raw_bytes().len();
            }
        }
    }

    /// Returns the index of the largest call, or of the first among equal ones.
    pub fn find_largest_index(&self) -> usize {
        let sizes = self.0.iter().enumerate().rev();
        sizes.max_by_key(|(_, (_, bytes))| bytes).map_or_default(|(index, _)| index)
    }
}

/// Returns the tool's name and a preview of the arguments, each without a line feed.
pub fn describe_call(call: Json) -> [String; 2] {
    [
        message::format_text_preview(&call.get("name").get_text().unwrap_or_default()),
        message::format_text_preview(&text_fields::format_arguments(call.get("arguments"))),
    ]
}

/// Prefixes `preview` with the names in `tools`, as in `bash, read: ls`.
pub fn format_labeled_preview(tools: &[&str], preview: &str) -> String {
    let mut tools = tools.to_vec();
    tools.dedup();
    if tools.is_empty() { preview.into() } else { format!("{}: {preview}", tools.join(", ")) }
}

/// Whether the tool failed, or ran a command that failed. DSH's shell tools report the latter only
/// in the last line of their text.
pub fn is_failed_result(result: Json) -> bool {
    const FAILURE_MARKERS: [&[u8]; 3] =
        [b"[exit code: ", b"[killed by signal: ", b"[timed out after "];
    let has_failure_marker = |block: Json| {
        let Some(text) = block.get("text").get_raw_bytes().strip_suffix(b"]\"") else {
            return false;
        };
        let (body, marker) = text.split_at(memchr::memrchr(b'[', text).unwrap_or(0));
        (body == b"\"" || body.ends_with(br"\n"))
            && marker != b"[exit code: 0"
            && FAILURE_MARKERS.iter().any(|prefix| marker.starts_with(prefix))
    };
    message::get_body(result).get("isError").is_true()
        || message::iter_blocks(result).any(has_failure_marker)
}

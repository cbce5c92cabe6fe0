//! The text of events, in all format versions.
//!
//! Search and transcripts read the [`TextSegment`]s. Erasing visits every string, classified by
//! [`structure`].

pub mod structure;

use std::{borrow::Cow, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Event, Kind, Role, message};
use crate::codec::json::{Document, Json};

/// The origin of a text segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TextRole {
    System,
    User,
    /// Content that DSH or a plugin sent to the model with the user role.
    Context,
    Assistant,
    Reasoning,
    Call,
    Tool,
    Summary,
    Title,
    /// A prompt that is still in the queue.
    Queued,
}

impl FromStr for TextRole {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let valid_roles =
            "user, assistant, reasoning, call, tool, summary, title, queued and context";
        let role = serde_json::from_value(name.into()).ok().filter(|&role| role != Self::System);
        role.ok_or_else(|| format!("invalid role {name:?}; the roles are {valid_roles}"))
    }
}

/// Unescaped, human-readable text. Duplicates of it in other fields get no segment.
pub struct TextSegment<'a> {
    pub role: TextRole,
    /// For a call, the tool's name.
    pub tool_name: Cow<'a, str>,
    pub text: Cow<'a, str>,
}

/// Whether events of `kind` can have text segments.
pub fn has_text_segments(kind: Kind) -> bool {
    matches!(kind, Kind::Message(_) | Kind::Title)
}

pub fn get_text_role(event: &Event) -> TextRole {
    match event.kind {
        Kind::Message(Role::User) if message::is_checkpoint(event.get_message()) => {
            TextRole::Summary
        }
        Kind::Message(Role::User)
            if event.get_message().get_path(&["source", "kind"]).equals_str("user") =>
        {
            TextRole::User
        }
        Kind::Message(Role::User | Role::Developer) => TextRole::Context,
        Kind::Message(Role::Assistant) => TextRole::Assistant,
        Kind::Message(Role::Tool) => TextRole::Tool,
        Kind::Title => TextRole::Title,
        _ => TextRole::System,
    }
}

pub fn list_text_segments<'a>(event: &Event<'a>) -> Vec<TextSegment<'a>> {
    if !has_text_segments(event.kind) {
        return Vec::new();
    }
    let event_role = get_text_role(event);
    let get_text = |json: Json<'a>| json.get_text().unwrap_or_default();
    let build_segment = |role, text| TextSegment { role, tool_name: Cow::default(), text };
    let convert_block = |block: Json<'a>| match &*block.get("type").get_string_bytes() {
        b"text" => build_segment(event_role, get_text(block.get("text"))),
        b"reasoning" => build_segment(TextRole::Reasoning, get_text(block.get("text"))),
        b"tool-call" => TextSegment {
            role: TextRole::Call,
            tool_name: get_text(block.get("name")),
            text: format_arguments(block.get("arguments")).into(),
        },
        _ => {
            let name = block.get("attachment").get("name").or(block.get("toolName"));
            build_segment(
                event_role,
                format!("({}) {}", get_text(block.get("type")), get_text(name)).into(),
            )
        }
    };
    match event.kind {
        Kind::Title => vec![build_segment(event_role, get_text(event.data.get("title")))],
        _ => message::iter_blocks(event.get_message()).map(convert_block).collect(),
    }
}

/// Formats a call's `arguments` as one `key: value` line each, with strings unescaped.
pub fn format_arguments(arguments: Json) -> String {
    fn append_lines(key: &str, value: Json, lines: &mut Vec<String>) {
        if value.is_object() || value.is_array() {
            value.iter_members().for_each(|(key, child)| {
                append_lines(&key.get_text().unwrap_or_default(), child, lines)
            });
            return value.iter_items().for_each(|item| append_lines(key, item, lines));
        }
        let text =
            value.get_text().unwrap_or_else(|| String::from_utf8_lossy(value.get_raw_bytes()));
        lines.push(if key.is_empty() { text.into() } else { format!("{key}: {text}") });
    }
    let document = Document::parse(arguments.get_string_bytes());
    let mut lines = Vec::new();
    append_lines("", document.as_ref().map_or(arguments, Document::get_root), &mut lines);
    lines.join("\n")
}

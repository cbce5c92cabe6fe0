//! Formats events as a human-readable transcript.

use std::{
    borrow::Cow,
    io::{self, Write},
};

use super::format::{escape_control_chars, escape_single_line};
use crate::{
    codec::json::Json,
    events::{
        Event, Kind, Role, SurfaceOp, message,
        text_fields::{self, TextRole},
    },
};

/// Writes a message or a turn boundary, with `label` appended to its heading. Writes other events
/// only if `include_all_events` is set.
pub fn write_event(
    out: &mut dyn Write,
    event: &Event,
    label: &str,
    include_all_events: bool,
) -> io::Result<()> {
    let data = event.data;
    let line = match event.kind {
        Kind::Message(role) => return write_message(out, event, role, label),
        Kind::TurnStart => format!("=== turn {}{label} ===", data.get("turn")),
        Kind::TurnEnd
            if include_all_events || !data.get("reason").get("kind").equals_str("completed") =>
        {
            format!("--- turn {} ended: {}", data.get("turn"), format_raw_json(data.get("reason")))
        }
        _ if include_all_events => {
            format!("[{}] {} {}", event.seq, event.get_type_name(), format_raw_json(data))
        }
        _ => return Ok(()),
    };
    writeln!(out, "{}\n", escape_single_line(&line))
}

fn format_raw_json(json: Json) -> String {
    String::from_utf8_lossy(json.get_raw_bytes()).into_owned()
}

fn write_message(out: &mut dyn Write, event: &Event, role: Role, label: &str) -> io::Result<()> {
    let mut heading = format!("[{}] {}", event.seq, role.get_name());
    let message = event.get_message();
    let kind = message::get_source_kind(message);
    if role == Role::User && kind != "user" {
        heading += &format!(" ({kind})");
    }
    if message::get_body(message).get("isError").is_true() {
        heading += " (error)";
    }
    if let Some(SurfaceOp::Replace { start, end }) = event.surface_op {
        heading += &format!(", replaces {start} to {end}");
    }
    writeln!(out, "{}{label}", escape_single_line(&heading))?;
    for segment in text_fields::list_text_segments(event) {
        let body = match segment.role {
            TextRole::Reasoning => format!("(thinking) {}", segment.text).into(),
            TextRole::Call => format!("(calls {}) {}", segment.tool_name, segment.text).into(),
            _ => segment.text,
        };
        // Indent the body, so that message text cannot be mistaken for a heading.
        let mut body = Cow::from(body.trim_suffix('\n'));
        if memchr::memchr(b'\r', body.as_bytes()).is_some() {
            body = Vec::from_iter(body.split('\n').map(|line| line.trim_end_matches('\r')))
                .join("\n")
                .into();
        }
        let body = escape_control_chars(&body);
        let (mut indented_body, mut start) = (Vec::with_capacity(body.len() * 9 / 8), 0);
        for end in memchr::memchr_iter(b'\n', body.as_bytes()).chain([body.len()]) {
            if start < end {
                indented_body.extend_from_slice(b"  ");
            }
            indented_body.extend_from_slice(&body.as_bytes()[start..end]);
            indented_body.push(b'\n');
            start = end + 1;
        }
        out.write_all(&indented_body)?;
    }
    writeln!(out)
}

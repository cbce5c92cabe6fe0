//! Formatting for text output. Control characters in log text are escaped.

use std::{
    borrow::Cow,
    fmt::Write,
    time::{Duration, UNIX_EPOCH},
};

use humantime::format_rfc3339;
use serde::Serialize;

use crate::fs::get_current_time_ms;

fn escape_chars(text: &str, keeps_whitespace: bool) -> Cow<'_, str> {
    const BLOCK_BYTES: usize = 32;
    // 0xc2 and 0xe2 lead the multibyte controls. Without branches, a block's fold vectorizes.
    let may_start_control_char = |byte: u8| {
        let is_kept = keeps_whitespace & ((byte == b'\n') | (byte == b'\t'));
        (byte < b' ') & !is_kept | (byte == 0x7f) | (byte == 0xc2) | (byte == 0xe2)
    };
    let (blocks, _) = text.as_bytes().as_chunks::<BLOCK_BYTES>();
    let is_plain_block = |block: &[u8; BLOCK_BYTES]| {
        !block.iter().fold(false, |found, &byte| found | may_start_control_char(byte))
    };
    let offsets = (0..=blocks.len())
        .filter(|&index| !blocks.get(index).is_some_and(is_plain_block))
        .flat_map(|index| index * BLOCK_BYTES..text.len().min((index + 1) * BLOCK_BYTES))
        .filter(|&offset| may_start_control_char(text.as_bytes()[offset]));
    let is_control_char = |character: &char| {
        character.is_control()
            || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let (mut escaped, mut copied_bytes) = (String::new(), 0);
    for offset in offsets {
        let Some(control_char) = text[offset..].chars().next().filter(is_control_char) else {
            continue;
        };
        write!(escaped, "{}\\u{:04x}", &text[copied_bytes..offset], u32::from(control_char))
            .expect("writing to a String cannot fail");
        copied_bytes = offset + control_char.len_utf8();
    }
    if copied_bytes == 0 { text.into() } else { (escaped + &text[copied_bytes..]).into() }
}

/// Replaces the control characters of `text` with JSON escapes, except LF and tab.
pub fn escape_control_chars(text: &str) -> Cow<'_, str> {
    escape_chars(text, true)
}

pub fn escape_single_line(text: &str) -> Cow<'_, str> {
    escape_chars(text, false)
}

/// Formats `value` as JSON, but a string without quotes and null as `-`.
pub fn format_value(value: impl Serialize) -> String {
    match serde_json::to_value(value).unwrap_or_default() {
        serde_json::Value::Null => "-".into(),
        serde_json::Value::String(string) => string,
        other => other.to_string(),
    }
}

pub fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn format_size(bytes: u64) -> String {
    match bytes as f64 {
        ..1e3 => format!("{bytes} B"),
        bytes @ ..1e6 => format!("{:.0} kB", bytes / 1e3),
        bytes @ ..1e9 => format!("{:.1} MB", bytes / 1e6),
        bytes => format!("{:.2} GB", bytes / 1e9),
    }
}

/// Formats the time elapsed since `timestamp_ms`, which is independent of the time zone.
pub fn format_age(timestamp_ms: Option<i64>) -> String {
    match timestamp_ms
        .map(|timestamp_ms| get_current_time_ms().saturating_sub(timestamp_ms) / 60_000)
    {
        None => "-".into(),
        Some(..1) => "just now".into(),
        Some(minutes @ ..120) => format!("{minutes} min ago"),
        Some(minutes @ ..2880) => format!("{} h ago", minutes / 60),
        Some(minutes) => format!("{} d ago", minutes / 1440),
    }
}

/// Formats `timestamp_ms` as a UTC date (YYYY-MM-DD).
pub fn format_date(timestamp_ms: Option<i64>) -> String {
    const YEAR_10000_MS: u64 = 253_402_300_800_000;
    let timestamp_ms = timestamp_ms
        .and_then(|epoch_ms| u64::try_from(epoch_ms).ok())
        .filter(|&epoch_ms| epoch_ms < YEAR_10000_MS);
    let format_day = |epoch_ms| {
        format!("{:.10}", format_rfc3339(UNIX_EPOCH + Duration::from_millis(epoch_ms)).to_string())
    };
    timestamp_ms.map_or("-".into(), format_day)
}

/// Returns the last component of `cwd`, with either `/` or `\` as the separator.
pub fn format_project_name(cwd: Option<&str>) -> String {
    cwd.map_or("-", |cwd| {
        cwd.rsplit(['/', '\\']).find(|component| !component.is_empty()).unwrap_or(cwd)
    })
    .into()
}

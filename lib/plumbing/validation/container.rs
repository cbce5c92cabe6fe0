//! Validates the header, the header frame and the end of the file.

use std::path::Path;

use super::{Code, Finding, RuleResult, require};
use crate::{
    codec::{
        Layout, TailState,
        json::{Document, Json},
    },
    events::Header,
};

/// The advice for a `cwd` that is invalid or missing on this machine.
pub const MOVE_ADVICE: &str = "Run dsh-mv-session in the project's current directory";

pub fn list_findings(header: &Header, layout: &Layout, tolerates_unknown: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    let document = Document::parse(&*header.line);
    let json = document.as_ref().map_or(Json::MISSING, Document::get_root);
    let is_unknown = |key, value| tolerates_unknown && is_unknown_header_field(key, value);
    if let Some((key, value)) = json.iter_members().find(|&(key, value)| is_unknown(key, value)) {
        let message = format!("the header has the unknown member {key}: {value}");
        findings.push(Finding { line: Some(1), ..Finding::new(Code::UnknownSchema, message) });
    }
    if let Err(message) = check_header(json, is_unknown) {
        let has_invalid_cwd = !json.get("cwd").is_missing_or(is_absolute_path);
        let suggestion = has_invalid_cwd.then(|| MOVE_ADVICE.into());
        findings.push(Finding {
            line: Some(1),
            suggestion,
            ..Finding::new(Code::BadHeader, message)
        });
    }
    let first_frame_end = layout.frame_offsets.get(1).unwrap_or(&layout.end).text_offset;
    // A lenient read strips a trailing CR from the line, so the terminator is 1 or 2 bytes.
    if layout.is_compressed
        && !(1..=2).contains(&first_frame_end.wrapping_sub(header.line.len() as u64))
    {
        let finding = Finding::new(Code::HeaderFrame, "the header is not alone in the first frame");
        findings.push(Finding { offset: Some(0), ..finding });
    }
    let code = match layout.tail_state {
        TailState::Clean => return findings,
        TailState::Torn if layout.frame_offsets.len() == 1 => Code::BadFrame,
        TailState::Torn => Code::TornTail,
        TailState::Unterminated => Code::NoFinalNewline,
        TailState::TrailingZeros => Code::ZeroTail,
        TailState::Damaged(_) => Code::BadFrame,
    };
    findings.push(Finding {
        offset: Some(layout.find_torn_write_start().unwrap_or(layout.end).file_offset),
        ..Finding::new(code, layout.describe_tail_error().unwrap_or_default())
    });
    findings
}

fn check_header<'a>(
    header: Json<'a>,
    is_unknown: impl Fn(Json<'a>, Json<'a>) -> bool,
) -> RuleResult {
    for (key, value) in header.iter_members() {
        require!(
            is_allowed_header_field(header, key, value) || is_unknown(key, value),
            "the header may not have {key}: {value}"
        );
    }
    match list_missing_header_keys(header).next() {
        Some(key) => Err(format!("the header lacks {key}")),
        None => Ok(()),
    }
}

fn has_seed_length(header: Json) -> bool {
    header.get("version").as_u64() < Some(2)
}

pub fn is_allowed_header_field(header: Json, key: Json, value: Json) -> bool {
    match &*key.get_string_bytes() {
        b"type" | b"version" | b"id" => true,
        b"createdAt" | b"delegationDepth" => value.is_u64(),
        b"isSeeded" => value.is_bool() && !has_seed_length(header),
        b"seedLength" => value.is_u64() && has_seed_length(header),
        b"cwd" => is_absolute_path(value),
        b"parentSession" | b"agentPreset" => value.is_string(),
        b"origin" => value.equals_str("subagent"),
        _ => false,
    }
}

/// Whether a later DSH may define this header member.
pub fn is_unknown_header_field(key: Json, value: Json) -> bool {
    match &*key.get_string_bytes() {
        b"type" | b"version" | b"id" | b"createdAt" | b"delegationDepth" | b"cwd" => false,
        b"isSeeded" | b"seedLength" | b"parentSession" | b"agentPreset" => false,
        b"origin" => value.is_non_empty_string() && !value.equals_str("subagent"),
        _ => true,
    }
}

pub fn list_missing_header_keys(header: Json) -> impl Iterator<Item = &'static str> {
    let required_keys = &["createdAt", "delegationDepth", "isSeeded"]
        [..if has_seed_length(header) { 2 } else { 3 }];
    required_keys.iter().copied().filter(move |key| !header.get(key).exists())
}

/// Matches Node's `path.isAbsolute`, which on Windows accepts a root without a drive letter.
fn is_absolute_path(value: Json) -> bool {
    value.get_text().is_some_and(|path| Path::new(&*path).has_root())
}

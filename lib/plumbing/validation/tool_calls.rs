//! Validates that each tool call is declared by the model, started once and has one result.

use std::collections::HashSet;

use sha2::{Digest, Sha256};

use super::{RuleResult, require};
use crate::{
    codec::json::{Document, Json},
    events::{Event, Kind, Role, SurfaceOp, message},
    model::History,
};

/// The SHA-256 of the result text that DSH writes for a call that a crash prevented from starting.
const NOT_STARTED_NOTICE_SHA256: &str =
    "613f8e88c4324029a758e388a77c9082e93d36d39ad23d5f76c5529fe7b0b42f";

pub fn check_event(event: &Event, history: &History) -> RuleResult {
    let data = event.data;
    let get_pending_call = |id: Json| {
        history
            .pending_calls
            .get(&*id.get_string_bytes())
            .ok_or_else(|| format!("no pending tool call has the id {id}"))
    };
    match event.kind {
        Kind::Message(Role::Assistant) => {
            let blocks = event.get_message().get("content").iter_items();
            let mut declared_ids = HashSet::new();
            for id in blocks
                .filter(|block| block.get("type").equals_str("tool-call"))
                .map(|block| block.get("id"))
            {
                let is_unused = !history.pending_calls.contains_key(&*id.get_string_bytes())
                    && declared_ids.insert(id.get_string_bytes());
                require!(
                    id.is_non_empty_string() && is_unused,
                    "the call id {id} is empty or in use"
                );
            }
        }
        Kind::ToolCall => {
            let call = get_pending_call(data.get("callId"))?;
            require!(!call.started, "the call was already started");
            let field_equals = |key, expected_json: &[u8]| {
                data.get(key).get_raw_bytes() == expected_json
                    || Document::parse(expected_json)
                        .is_ok_and(|document| document.get_root().is_deep_equal(data.get(key)))
            };
            let is_same_call =
                field_equals("name", &call.name) && field_equals("arguments", &call.arguments);
            require!(is_same_call, "name or arguments differ from the assistant's tool-call block");
        }
        Kind::Message(Role::Tool) => {
            let call_id = message::get_call_id(event.get_message());
            let is_from_fork = data.get("error").get("code").equals_str("TOOL_NOT_STARTED")
                && event
                    .get_message()
                    .get("id")
                    .get_string_bytes()
                    .starts_with(b"forked-tool-result-");
            if is_from_fork {
                require!(is_fork_result(event, call_id), "malformed forked-tool-result message");
            }
            if event.surface_op == Some(SurfaceOp::Append) && !get_pending_call(call_id)?.started {
                require!(is_not_started_result(event), "the call was never started");
            }
        }
        _ => {}
    }
    Ok(())
}

/// Whether `result` is the synthetic result that DSH writes for a call that never started.
pub fn is_not_started_result(result: &Event) -> bool {
    let call_id = message::get_call_id(result.get_message());
    is_fork_result(result, call_id) || is_crash_result(result, call_id)
}

/// Parses a `TOOL_NOT_STARTED` result into the numeric suffix of its id and its only text.
fn parse_not_started_result<'a>(
    event: &Event<'a>,
    cause: &str,
    call_id: Json,
) -> Option<(u64, Json<'a>)> {
    let error = event.data.get("error");
    let id = event.get_message().get("id").get_text()?;
    let digits = id.strip_prefix(&format!("{cause}-tool-result-{}-", call_id.get_text()?))?;
    let number = digits.parse().ok().filter(|number: &u64| number.to_string() == digits)?;
    let [block] = message::iter_blocks(event.get_message()).collect::<Vec<_>>()[..] else {
        return None;
    };
    let is_valid = error.get("name").equals_str("ToolNotStartedError")
        && error.get("code").equals_str("TOOL_NOT_STARTED")
        && block.get("type").equals_str("text");
    is_valid.then(|| (number, block.get("text")))
}

fn is_fork_result(event: &Event, call_id: Json) -> bool {
    parse_not_started_result(event, "forked", call_id).is_some_and(|(number, _)| {
        match event.surface_op {
            Some(SurfaceOp::Append) => {
                number == event.seq && event.iter_source_ranges().next().is_none()
            }
            _ => event.iter_source_ranges().eq([Some(number..=number)]),
        }
    })
}

fn is_crash_result(event: &Event, call_id: Json) -> bool {
    let is_notice = |text: Json| {
        let hex =
            Sha256::digest(text.get_string_bytes()).into_iter().map(|byte| format!("{byte:02x}"));
        hex.collect::<String>() == NOT_STARTED_NOTICE_SHA256
    };
    event.iter_source_ranges().next().is_none()
        && parse_not_started_result(event, "interrupted", call_id)
            .is_some_and(|(_, text)| is_notice(text))
}

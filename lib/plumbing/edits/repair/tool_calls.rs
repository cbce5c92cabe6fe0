//! Repairs empty or duplicate tool call ids, calls with no result, and results with no call.

use std::collections::HashSet;

use super::{Code, OwnedEvent, RepairChanges, RepairRule, ValidationReport, messages};
use crate::{
    codec::json::{Json, Patch, quote_string},
    edits::event_builders,
    error::Result,
    events::{Event, Kind, ParsedLine, Role, SurfaceOp, message, text_fields},
    validation::tool_calls::is_not_started_result,
};

/// A tool call from a reply, with the indexes of its start and result among the step's events.
struct ToolCall {
    /// The raw JSON of the id, the name and the arguments.
    raw_fields: [Vec<u8>; 3],
    start: Option<(usize, u64)>,
    result_index: Option<usize>,
    is_valid: bool,
}

/// Buffers the replies, call starts and results of the open step.
#[derive(Default)]
pub struct ToolCallRepair(Vec<OwnedEvent>);

impl RepairRule for ToolCallRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadToolCall, Code::BadLifecycle, Code::BadMessage, Code::BadMigration]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, changes: &mut RepairChanges) -> Result<()> {
        let ParsedLine::Event(event) = parsed_line else { return Ok(()) };
        match event.kind {
            Kind::StepEnd | Kind::StepStart | Kind::TurnEnd | Kind::TurnStart => {
                self.repair_step(true, changes)?
            }
            Kind::ToolCall => self.0.push(OwnedEvent::from_event(event)),
            Kind::Message(Role::Assistant | Role::Tool)
                if event.surface_op == Some(SurfaceOp::Append) =>
            {
                self.0.push(OwnedEvent::from_event(event))
            }
            _ => {}
        }
        Ok(())
    }

    /// DSH itself appends results for the calls of a step that is still open.
    fn finish_pass(&mut self, _: &ValidationReport, changes: &mut RepairChanges) -> Result<()> {
        self.repair_step(false, changes)
    }
}

impl ToolCallRepair {
    fn repair_step(&mut self, is_step_closed: bool, changes: &mut RepairChanges) -> Result<()> {
        let events = std::mem::take(&mut self.0);
        let mut calls = Vec::new();
        events.iter().enumerate().for_each(|(event_index, owned_event)| {
            owned_event.with_event(|event| match_event_to_call(event_index, event, &mut calls))
        });
        let mut seen_ids = HashSet::new();
        for (call_index, call) in calls.iter_mut().enumerate() {
            let needs_start = call
                .result_index
                .is_some_and(|event_index| !events[event_index].with_event(is_not_started_result));
            call.is_valid = (call.result_index.is_some() || !is_step_closed)
                && (call.start.is_some() || !needs_start);
            let is_nonempty_string = |raw_field: &[u8]| raw_field.len() > 2 && raw_field[0] == b'"';
            if !is_nonempty_string(&call.raw_fields[0])
                || !seen_ids.insert(call.raw_fields[0].clone())
            {
                call.raw_fields[0] = quote_string(&format!(
                    "call_mended_{}_{call_index}",
                    events[0].with_event(|event| event.seq)
                ))
                .into();
            }
            if !is_nonempty_string(&call.raw_fields[1]) {
                call.raw_fields[1] = quote_string("unknown").into();
            }
        }
        let mut declared_calls = calls.iter();
        events.iter().enumerate().try_for_each(|(event_index, owned_event)| {
            let matching_call = calls.iter().find(|call| {
                call.is_valid
                    && (call.start.is_some_and(|start| start.0 == event_index)
                        || call.result_index == Some(event_index))
            });
            owned_event.with_event(|event| {
                rewrite_event(event, matching_call, &mut declared_calls, changes)
            })
        })
    }
}

/// Appends a reply's calls to `calls`, or links a start or result event to the best-matching call.
fn match_event_to_call(event_index: usize, event: &Event, calls: &mut Vec<ToolCall>) {
    let find_best_match =
        |calls: &mut Vec<ToolCall>, compute_score: &dyn Fn(&ToolCall) -> Option<[bool; 2]>| {
            let scored_calls = calls
                .iter()
                .enumerate()
                .rev()
                .filter_map(|(call_index, call)| Some((compute_score(call)?, call_index)));
            scored_calls.max_by_key(|&(score, _)| score).map(|(_, call_index)| call_index)
        };
    let data = event.data;
    match event.kind {
        Kind::Message(Role::Assistant) => {
            calls.extend(message::iter_tool_calls(event.get_message()).map(|block| ToolCall {
                raw_fields:
                    ["id", "name", "arguments"].map(|key| block.get(key).get_raw_bytes().into()),
                start: None,
                result_index: None,
                is_valid: false,
            }))
        }
        Kind::ToolCall => {
            let compute_score = |call: &ToolCall| {
                Some([
                    call.raw_fields[0] == data.get("callId").get_raw_bytes(),
                    call.raw_fields[2] == data.get("arguments").get_raw_bytes(),
                ])
                .filter(|score| call.start.is_none() && score.contains(&true))
            };
            if let Some(call) =
                find_best_match(calls, &compute_score).map(|call_index| &mut calls[call_index])
            {
                call.start = Some((event_index, event.seq));
                if call.raw_fields[1].len() <= 2 {
                    call.raw_fields[1] = data.get("name").get_raw_bytes().into();
                }
            }
        }
        _ => {
            let call_id = message::get_call_id(event.get_message());
            let source_range = event.iter_source_ranges().flatten().next();
            let compute_score = |call: &ToolCall| {
                let score = [
                    call.start
                        .zip(source_range.clone())
                        .is_some_and(|(start, range)| range.contains(&start.1)),
                    call.raw_fields[0] == call_id.get_raw_bytes(),
                ];
                (call.result_index.is_none()
                    && (score.contains(&true) || !call_id.is_non_empty_string()))
                .then_some(score)
            };
            if let Some(call_index) = find_best_match(calls, &compute_score) {
                calls[call_index].result_index = Some(event_index);
            }
        }
    }
}

fn rewrite_event<'a>(
    event: &Event,
    matching_call: Option<&ToolCall>,
    declared_calls: &mut impl Iterator<Item = &'a ToolCall>,
    changes: &mut RepairChanges,
) -> Result<()> {
    let message = event.get_message();
    let mut patch = Patch::default();
    let mut description = "set the same id, name and arguments on a tool call and its result";
    let set_call_fields = |patch: &mut Patch, object: Json, keys: &[&str], call: &ToolCall| {
        keys.iter()
            .zip(&call.raw_fields)
            .for_each(|(key, raw_field)| patch.set_member(object, key, raw_field));
    };
    match (event.kind, matching_call) {
        (Kind::Message(Role::Assistant), _) => {
            for (block, call) in message::iter_tool_calls(message).zip(declared_calls) {
                if call.is_valid {
                    set_call_fields(&mut patch, block, &["id", "name"], call);
                    continue;
                }
                let [name, arguments] = [
                    block.get("name").get_text().unwrap_or_default(),
                    text_fields::format_arguments(block.get("arguments")).into(),
                ];
                let text =
                    quote_string(&format!("[a call of {name} that has no result]\n{arguments}"));
                patch.replace_value(block, format!(r#"{{"type":"text","text":{text}}}"#));
                description = "converted a tool call with no result to text";
            }
        }
        (Kind::ToolCall, Some(call)) => {
            set_call_fields(&mut patch, event.data, &["callId", "name", "arguments"], call)
        }
        (Kind::ToolCall, None) => {
            return changes.replace_event(
                Code::BadToolCall,
                event,
                &event_builders::build_noop_replacement(event),
                "removed the start event of an incomplete tool call",
            );
        }
        (_, Some(call)) if !event.data.get("message").exists() => {
            set_call_fields(&mut patch, message, &["callId"], call)
        }
        (_, Some(call)) => {
            set_call_fields(&mut patch, message::get_body(message), &["toolCallId"], call);
            set_call_fields(&mut patch, message.get("source"), &["callId"], call);
        }
        (_, None) => {
            return changes.replace_event(
                Code::BadToolCall,
                event,
                &convert_result_to_notice(event),
                "converted a tool result with no call to a notice",
            );
        }
    }
    changes.patch_event(Code::BadToolCall, event, &patch, description)
}

/// Builds a `user/message` event with the content of `result`.
fn convert_result_to_notice(result: &Event) -> Vec<u8> {
    let source = if result.version < 4 {
        r#"{"kind":"plugin","plugin":"dsh-fsck"}"#
    } else {
        r#"{"kind":"plugin:dsh-fsck"}"#
    };
    let id = quote_string(&messages::generate_id(result, result.json));
    let prefix = format!(r#""data":{{"id":{id},"role":"user","source":{source},"content":"#);
    let content = message::get_body(result.get_message()).get("content");
    let content =
        messages::convert_to_blocks(if content.is_empty_array() { Json::MISSING } else { content });
    event_builders::build_replacement_event(
        result.json,
        "user/message",
        &[prefix.as_bytes(), &content, br#"},"surfaceOp":"append""#],
    )
}

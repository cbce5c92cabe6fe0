//! The additional rules that DSH's migrations apply to logs in formats v0 to v2.

pub mod schema_check;
mod schemas;

use std::ops::RangeInclusive;

use super::{RuleResult, lifecycle::LifecycleValidator, require};
use crate::{
    codec::json::Json,
    events::{Event, Header, Kind, Role, message},
    model::History,
};

/// Before v2, chunks that no reply references yet. They migrate to a reply's stream or an attempt.
struct PendingChunks {
    /// Digests of their turn and step.
    step_key: [u64; 2],
    seq_ranges: Vec<RangeInclusive<u64>>,
    is_finished: bool,
    is_in_open_step: bool,
}

#[derive(Default)]
pub struct MigrationValidator {
    pending_chunks: Option<PendingChunks>,
    has_seen_step: bool,
    system_prompt_digest: Option<u64>,
}

pub fn is_known_type(event: &Event) -> bool {
    schema_check::SchemaTable::for_version(event.version).has_type(&event.get_type_name())
}

/// Returns the first schema violation in the data of `event` as an error.
pub fn check_schema(event: &Event) -> RuleResult {
    let mut first_violation = None;
    schema_check::for_each_violation(event, &mut |violation| {
        _ = first_violation.get_or_insert_with(|| violation.to_string())
    });
    first_violation.map_or(Ok(()), |violation| Err(format!("DSH's migration rejects {violation}")))
}

pub fn is_packed(event: &Event) -> bool {
    event.kind == Kind::Chunk && event.event_type.ends_with(b"-chunks")
}

pub fn check_packed(event: &Event) -> RuleResult {
    require!(
        event.json.has_only_keys(&["type", "seq0", "time0", "data"]) && event.time.is_some(),
        "is not a valid packed row: expected exactly type, seq0, an integer time0 and data"
    );
    check_schema(event).map_err(|reason| format!("is not a valid packed row: {reason}"))?;
    let delay_count = event.data.get("dt").iter_items().count() as u64;
    require!(
        event.seq + delay_count + 1 == event.next_seq,
        "is a packed row whose dt length does not match its chunk count"
    );
    Ok(())
}

impl MigrationValidator {
    pub fn check_event(
        &mut self,
        event: &Event,
        history: &History,
        lifecycle: &LifecycleValidator,
    ) -> RuleResult {
        if !is_known_type(event) {
            return Ok(());
        }
        let chunk_result = self.check_chunks(event, history, lifecycle);
        let order_result = self.check_message_order(event, lifecycle);
        if !is_packed(event) {
            check_envelope(event)?;
            check_schema(event)?;
            check_cross_field_constraints(event)?;
        }
        chunk_result.and(order_result)
    }

    /// The system prompt migrates to a message in the first step, which must start the surface.
    fn check_message_order(&mut self, event: &Event, lifecycle: &LifecycleValidator) -> RuleResult {
        self.has_seen_step |= event.kind == Kind::StepStart;
        let is_message = matches!(event.kind, Kind::Message(_));
        require!(self.has_seen_step || !is_message, "a message precedes the first step");
        if event.kind == Kind::RequestHeader {
            let prompt = Some(event.data.get_path(&["header", "system"]))
                .filter(|prompt| prompt.is_non_empty_string());
            let prompt = prompt.map(|prompt| prompt.compute_digest(&[]));
            let is_same = std::mem::replace(&mut self.system_prompt_digest, prompt) == prompt;
            require!(is_same || lifecycle.is_in_step, "the system prompt changes outside a step");
        }
        Ok(())
    }

    fn check_chunks(
        &mut self,
        event: &Event,
        history: &History,
        lifecycle: &LifecycleValidator,
    ) -> RuleResult {
        let get_step_key = || ["turn", "step"].map(|key| event.data.get(key).compute_digest(&[]));
        match event.kind {
            _ if event.version == 2 => Ok(()),
            Kind::Chunk => {
                let step_key = get_step_key();
                let ended_chunks = self
                    .pending_chunks
                    .take_if(|pending| pending.is_finished || pending.step_key != step_key);
                let chunks = self.pending_chunks.get_or_insert(PendingChunks {
                    step_key,
                    seq_ranges: Vec::new(),
                    is_finished: false,
                    is_in_open_step: false,
                });
                append_range(
                    &mut chunks.seq_ranges,
                    event.seq..=event.next_seq.max(event.seq + 1) - 1,
                );
                chunks.is_finished = event.data.get_path(&["chunk", "type"]).equals_str("finish");
                chunks.is_in_open_step = lifecycle.is_in_open_step(event, history);
                require_same_side_of_fork(
                    &history.header,
                    *chunks.seq_ranges[0].start(),
                    event.next_seq - 1,
                )?;
                check_attempt_chunks(ended_chunks)
            }
            Kind::Message(Role::Assistant) => {
                let chunks = self.pending_chunks.take();
                let sources = event.json.get("sourceEventSeqs");
                if sources.is_empty_array()
                    || chunks.as_ref().is_some_and(|pending| pending.step_key != get_step_key())
                {
                    return check_attempt_chunks(chunks);
                }
                let mut source_ranges = Vec::new();
                event
                    .iter_source_ranges()
                    .flatten()
                    .for_each(|range| append_range(&mut source_ranges, range));
                let chunk_ranges = chunks.map(|pending| pending.seq_ranges).unwrap_or_default();
                require!(
                    source_ranges == chunk_ranges,
                    "sourceEventSeqs does not match the chunks of the stream"
                );
                chunk_ranges.first().map_or(Ok(()), |range| {
                    require_same_side_of_fork(&history.header, *range.start(), event.seq)
                })
            }
            Kind::TurnEnd | Kind::StepEnd | Kind::Retry | Kind::RetryStarted => {
                check_attempt_chunks(self.pending_chunks.take())
            }
            _ => Ok(()),
        }
    }

    /// Checks the conditions that apply at the end of the log.
    pub fn check_end(&self, history: &History) -> RuleResult {
        require!(
            history.header.seed_length <= history.next_seq,
            "seedLength is past the log's end"
        );
        require!(
            self.pending_chunks.as_ref().is_none_or(|pending| pending.is_in_open_step),
            "{CHUNKS_OUTSIDE_STEP_MESSAGE}"
        );
        Ok(())
    }
}

const CHUNKS_OUTSIDE_STEP_MESSAGE: &str = "the preceding chunks are outside their step";

fn check_attempt_chunks(chunks: Option<PendingChunks>) -> RuleResult {
    require!(chunks.is_none_or(|pending| pending.is_in_open_step), "{CHUNKS_OUTSIDE_STEP_MESSAGE}");
    Ok(())
}

fn require_same_side_of_fork(header: &Header, first_seq: u64, last_seq: u64) -> RuleResult {
    require!(
        (first_seq < header.seed_length) == (last_seq < header.seed_length),
        "the fork boundary splits a stream"
    );
    Ok(())
}

fn append_range(ranges: &mut Vec<RangeInclusive<u64>>, range: RangeInclusive<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end() + 1 == *range.start() => *last = *last.start()..=*range.end(),
        _ => ranges.push(range),
    }
}

fn check_envelope(event: &Event) -> RuleResult {
    require!(event.time.is_some(), "time must be an integer");
    let keys = ["type", "seq", "time", "data", "ignorable", "surfaceOp", "sourceEventSeqs"];
    let has_valid_keys = || {
        event.json.has_only_keys(&keys) && event.json.get("ignorable").is_missing_or(Json::is_true)
    };
    require!(
        !event.has_extra_members || has_valid_keys(),
        "DSH's migration rejects an envelope key or its value"
    );
    Ok(())
}

/// Checks the constraints between fields, which the schemas cannot express.
fn check_cross_field_constraints(event: &Event) -> RuleResult {
    let (data, message) = (event.data, event.get_message());
    let has_key = |key| data.get(key).exists();
    match event.kind {
        Kind::Message(Role::Tool) => {
            let mut blocks = message.get("content").iter_items();
            let body = message::get_body(message);
            let is_wrapped =
                blocks.next().is_some_and(|block| block.get("type").equals_str("tool-result"))
                    && blocks.next().is_none();
            let call_id = message.get_path(&["source", "callId"]);
            require!(
                !has_key("message") || is_wrapped && body.get("toolCallId").is_deep_equal(call_id),
                "content must be one tool-result block whose toolCallId equals source.callId"
            );
            require!(
                !has_key("error") || body.get("isError").is_true(),
                "error is set, but isError is not true"
            );
            super::messages::check_block_types(body.get("content"), false)?;
        }
        Kind::Message(_) => super::messages::check_block_types(message.get("content"), false)?,
        Kind::Retry => {
            let is_within_limit = data
                .get("maxRetries")
                .as_u64()
                .is_none_or(|max_retries| data.get("retry").as_u64() <= Some(max_retries));
            require!(is_within_limit, "retry exceeds maxRetries");
        }
        Kind::CompactionSummary => {
            require!(
                !has_key("llmStreamCall") || has_key("rawOutput"),
                "llmStreamCall needs rawOutput"
            );
        }
        Kind::Descriptor => {
            require!(
                has_key("agentProvider") == has_key("agentModel"),
                "agentProvider and agentModel must both be set or both be absent"
            );
        }
        Kind::Delivery => {
            require!(
                data.get("sessionFormatVersion").as_u64() != Some(3),
                "sessionFormatVersion 3 is newer than the log's format"
            );
        }
        _ => {}
    }
    Ok(())
}

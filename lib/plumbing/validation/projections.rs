//! Validates DSH's projections, such as the meter, title and todos, against their schemas.
//!
//! DSH checks only the final values, so a later event can correct an earlier invalid one.

use std::collections::BTreeMap;

use super::{
    Code, Finding, RuleResult, build_event_finding, require, unknown_schema::TODO_STATUSES,
};
use crate::{
    codec::json::Json,
    events::{Event, Kind, Role, SurfaceOp},
    model::History,
};

#[derive(Default)]
pub struct ProjectionValidator {
    /// Maps a projection key to the finding for the event that made its value invalid.
    invalid_projections: BTreeMap<&'static str, Finding>,
    /// Input, output, cache-read and cache-write tokens so far.
    usage_totals: [f64; 4],
}

impl ProjectionValidator {
    pub fn check_event(
        &mut self,
        event: &Event,
        history: &History,
        is_unknown: bool,
    ) -> RuleResult {
        let data = event.data;
        let require_data = || if data.is_null() { Err("data is null".to_owned()) } else { Ok(()) };
        match event.kind {
            Kind::Title => {
                let title = data.get("title");
                self.set_validity(event, "title", title.is_non_empty_string() || title.is_null());
            }
            Kind::TurnStart => self.set_validity(event, "todos", true),
            Kind::Todos => {
                let todos = data.get("todos");
                let is_valid =
                    todos.is_null() || todos.is_array() && todos.iter_items().all(is_todo);
                self.set_validity(event, "todos", is_valid || is_unknown);
                require_data()?;
            }
            Kind::RequestContext => {
                let is_valid = data.get("contextWindow").is_missing_or(Json::is_positive_integer);
                self.set_validity(event, "contextWindow", is_valid);
            }
            Kind::WorkingDirectory => {
                self.set_validity(
                    event,
                    "cwd",
                    data.get("cwd").is_string() || data.get("cwd").is_null(),
                );
                require_data()?;
            }
            Kind::PlanMode => {
                self.set_validity(event, "active", data.get("active").is_bool());
                require_data()?;
            }
            Kind::TurnEnd if history.catalog.descriptor.is_some() => {
                require!(
                    data.get("reason").is_non_null(),
                    "reason is required in a subagent session"
                );
            }
            Kind::Setting => require_data()?,
            Kind::RequestHeader => {
                require!(!data.get("header").get("tools").is_null(), "header.tools is null");
            }
            Kind::Message(Role::Assistant) if data.get("usage").exists() => {
                self.add_usage(event, data.get("usage"));
            }
            Kind::Message(Role::Assistant) | Kind::Attempt => {
                self.add_usage(event, find_last_stream_usage(data.get("stream"))?);
            }
            _ => {}
        }
        if let (Kind::Message(role), Some(SurfaceOp::Replace { .. }), Some(price_row)) =
            (event.kind, event.surface_op, history.pending_price_row)
        {
            require!(
                price_row.op == event.surface_op,
                "the preceding price row has a different range"
            );
            require!(
                price_row.tokens.is_some(),
                "the preceding price row has no shadowedTokenCount"
            );
            require!(role != Role::System, "a system message may not follow a price row");
        }
        Ok(())
    }

    fn set_validity(&mut self, event: &Event, key: &'static str, is_valid: bool) {
        if is_valid {
            self.invalid_projections.remove(key);
        } else {
            self.invalid_projections.insert(
                key,
                build_event_finding(event, Code::BadProjection, &format!("{key} is malformed")),
            );
        }
    }

    fn add_usage(&mut self, event: &Event, usage: Json) {
        if !usage.exists() {
            return;
        }
        let keys = ["inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens"];
        let mut is_string_total = false;
        for (total, key) in self.usage_totals.iter_mut().zip(keys) {
            let tokens = usage.get(key);
            // JavaScript's `+` makes the total a string, until the next sum makes it a number.
            is_string_total |= tokens.is_string() || tokens.is_array();
            *total += match tokens.as_f64() {
                None if key.starts_with("cache") && !tokens.exists() => 0.0,
                None => tokens.coerce_to_integer().map_or(f64::NAN, |tokens| tokens as f64),
                Some(tokens) => tokens,
            };
        }
        let are_counts =
            self.usage_totals.iter().all(|&total| total >= 0.0 && total.fract() == 0.0);
        self.set_validity(event, "usage", are_counts && !is_string_total);
    }

    pub fn list_findings(&self, history: &History) -> impl Iterator<Item = Finding> {
        let message = "price rows subtract more tokens than the context meter has counted";
        let underflow = (history.surface.compute_meter_total() < 0)
            .then(|| Finding::new(Code::OverdrawnMeter, message));
        self.invalid_projections.values().cloned().chain(underflow)
    }
}

/// Returns the last usage in `stream`. DSH searches backwards, so earlier bad entries are ignored.
fn find_last_stream_usage(stream: Json) -> Result<Json, String> {
    let mut last_usage = Some(Json::MISSING);
    for entry in stream.iter_items() {
        let chunk = entry.get("type").equals_str("chunk").then(|| entry.get("chunk"));
        last_usage = match chunk {
            Some(chunk) if chunk.get("type").equals_str("usage") => Some(chunk.get("usage")),
            _ => last_usage.filter(|_| chunk.unwrap_or(entry).is_non_null()),
        };
    }
    last_usage.ok_or_else(|| "stream has a null entry, or a chunk with no content".into())
}

fn is_todo(todo: Json) -> bool {
    todo.get("content").is_string() && todo.get("status").equals_any_str(TODO_STATUSES)
}

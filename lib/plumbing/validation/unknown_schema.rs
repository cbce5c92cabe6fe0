//! Detects keys, values and payload versions that no known DSH accepts, but a later one may write.
//!
//! Only closed sets are checked here. A missing member or a value of the wrong JSON type is damage.

use std::collections::BTreeMap;

use super::{Code, Finding, build_event_finding};
use crate::{
    codec::json::Json,
    events::{Event, Kind, Role, SurfaceOp, releases},
};

pub const ENVELOPE_KEYS: &[&str] =
    &["type", "seq", "time", "data", "surfaceOp", "ignorable", "sourceEventSeqs"];
pub const INBOX_TARGETS: &[&str] = &["next-turn", "next-step"];
pub const REQUEST_REASONS: &[&str] = &["initial", "resume", "change", "series"];
pub const ADAPTER_DEFAULT_KEYS: &[&str] = &["reasoningEffort", "maxTokens"];
pub const TODO_STATUSES: &[&str] = &["pending", "in_progress", "completed"];

#[derive(Default)]
pub struct UnknownSchemaTracker {
    /// The first finding in place of each rule's code.
    findings: BTreeMap<Code, Finding>,
    surface_finding: Option<Finding>,
    /// The seq of every event with a finding, except catalog rows.
    pub seqs: Vec<u64>,
}

impl UnknownSchemaTracker {
    /// Returns the code of the rule that cannot judge `event`, if its payload is unknown.
    pub fn record_event(&mut self, event: &Event) -> Option<Code> {
        match event.kind {
            // DSH validates only the final todos, and ignores inherited catalog rows.
            Kind::TurnStart | Kind::Todos => _ = self.findings.remove(&Code::BadProjection),
            Kind::EndSeed if event.is_fork_boundary() => {
                self.findings.remove(&Code::BadCatalog);
            }
            _ => {}
        }
        if event.has_extra_members {
            if let Some(description) = describe_unknown_key(event.json, ENVELOPE_KEYS) {
                self.add_finding(event, Code::BadEnvelope, &description);
            }
            if let Some(description) = describe_unknown_operation(event) {
                self.seqs.push(event.seq);
                self.surface_finding.get_or_insert_with(|| Finding {
                    obscures_surface: true,
                    ..build_event_finding(event, Code::UnknownSchema, &description)
                });
                return Some(Code::BadSurface);
            }
        }
        let (code, description) = describe_unknown_payload(event)?;
        self.add_finding(event, code, &description);
        Some(code)
    }

    fn add_finding(&mut self, event: &Event, code: Code, description: &str) {
        self.seqs.extend((code != Code::BadCatalog).then_some(event.seq));
        self.findings
            .entry(code)
            .or_insert_with(|| build_event_finding(event, Code::UnknownSchema, description));
    }

    pub fn list_findings(&self) -> impl Iterator<Item = Finding> {
        self.surface_finding.iter().chain(self.findings.values()).cloned()
    }
}

fn describe_unknown_key(object: Json, known_keys: &[&str]) -> Option<String> {
    let (key, _) = object.iter_members().find(|(key, _)| !key.equals_any_str(known_keys))?;
    Some(format!("unknown key {key}"))
}

fn describe_unknown_value(object: Json, key: &str, known_values: &[&str]) -> Option<String> {
    let value = object.get(key);
    (value.is_non_empty_string() && !value.equals_any_str(known_values))
        .then(|| format!("unknown {key} {value}"))
}

pub fn describe_unknown_operation(event: &Event) -> Option<String> {
    if !matches!(event.kind, Kind::Message(_)) || event.surface_op.is_some() {
        return None;
    }
    let operations = ["append", "replace"];
    describe_unknown_value(event.json, "surfaceOp", &operations)
        .or_else(|| describe_unknown_value(event.json.get("surfaceOp"), "op", &operations))
}

fn describe_unknown_payload(event: &Event) -> Option<(Code, String)> {
    let data = event.data;
    let describe_range = || {
        let [start_key, end_key] = SurfaceOp::get_range_keys(event.version);
        let operation = event.json.get("surfaceOp");
        (operation.get(start_key).exists() && operation.get(end_key).exists())
            .then(|| describe_unknown_key(operation, &["op", start_key, end_key]))?
    };
    let (code, description) = match event.kind {
        Kind::Message(_)
            if matches!(event.surface_op, Some(SurfaceOp::Replace { .. }))
                && let Some(description) = describe_range() =>
        {
            (Code::BadSurface, Some(description))
        }
        Kind::Message(Role::System) => {
            let mut sections = event.get_message().get_path(&["source", "sections"]).iter_items();
            let describe_state =
                |section| describe_unknown_value(section, "state", &["active", "retired"]);
            (Code::BadMessage, sections.find_map(describe_state))
        }
        Kind::Catalog => (Code::BadCatalog, describe_unknown_row(event)),
        Kind::Inbox => (Code::BadInbox, describe_unknown_value(data, "target", INBOX_TARGETS)),
        Kind::RequestHeader => {
            let defaults = data.get_path(&["header", "adapterDefaults"]);
            let description = describe_unknown_value(data, "reason", REQUEST_REASONS)
                .or_else(|| describe_unknown_key(defaults, ADAPTER_DEFAULT_KEYS));
            (Code::BadRequest, description)
        }
        Kind::ImageOffload => {
            let describe_target = |target| describe_unknown_key(target, &["seq", "imageIndexes"]);
            let description = describe_unknown_key(data, &["targets"])
                .or_else(|| data.get("targets").iter_items().find_map(describe_target));
            (Code::BadSurface, description)
        }
        Kind::Todos => {
            let describe_status = |todo| describe_unknown_value(todo, "status", TODO_STATUSES);
            (Code::BadProjection, data.get("todos").iter_items().find_map(describe_status))
        }
        _ => return None,
    };
    Some((code, description?))
}

fn describe_unknown_row(event: &Event) -> Option<String> {
    let Some(schema) = releases::find_catalog_schema(event) else {
        return Some(format!("unknown version {}", event.data.get("version").as_u64()?));
    };
    let mut keys = event.data.iter_members().map(|(key, _)| key);
    keys.find(|key| !schema.has_key(&key.get_text().unwrap_or_default()))
        .map(|key| format!("unknown key {key}"))
        .or_else(|| describe_unknown_value(event.data, "mode", schema.modes))
}

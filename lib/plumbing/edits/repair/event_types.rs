//! Restores the `type` of an event from the keys of its `data`, in formats v3 and v4.

use super::{Code, RepairChanges, RepairRule};
use crate::{
    codec::json::{Json, Patch, quote_string},
    error::Result,
    events::{INERT_EVENT_TYPE, Kind, ParsedLine, Role},
    validation::has_unknown_type,
};

/// The keys that identify each type. The first match wins.
const IDENTIFYING_KEYS: &[(&str, &[&str])] = &[
    ("agent/inbox/spliced", &["target", "inserted"]),
    ("agent-preset/selected", &["agentPreset"]),
    ("assistant/attempt", &["turn", "step", "stream"]),
    ("compaction/summary", &["compactionId", "shadowedRange"]),
    ("compaction/prune", &["shadowedRange", "shadowedSeqs"]),
    ("job/settled", &["jobId", "finishedAt"]),
    ("job/registered", &["jobId", "startedAt"]),
    ("llm/retry", &["retryId", "policyKey"]),
    ("llm/retry-started", &["retryId", "retry"]),
    ("request/context", &["provider", "model", "contextWindow"]),
    ("request/header", &["header", "reason"]),
    ("session-log-deepseek/delivery-accepted", &["sessionId", "throughSeq"]),
    ("session/end-seed", &["inherited"]),
    ("session/title", &["title", "messageSeqs"]),
    ("session/title-llm-request", &["messages", "messageSeqs"]),
    ("subagent/catalog", &["childId", "childCreatedAt"]),
    ("subagent/descriptor", &["version", "mode", "provider"]),
    ("todo/write", &["todos"]),
    ("tool/call", &["turn", "step", "callId", "name", "arguments"]),
];

/// Types whose keys also occur in other types, so that `data` must have no further key.
const EXACT_KEYS: &[(&str, &[&str])] = &[
    ("approval/policy", &["policy"]),
    ("permission/preset", &["preset"]),
    ("sandbox/mode", &["mode"]),
    ("step/start", &["turn", "step"]),
    ("turn/end", &["turn", "reason"]),
    ("turn/start", &["turn"]),
];

pub struct EventTypeRepair {
    version: u64,
    /// Whether to treat an unknown type as damage if it looks like a corrupted known type.
    is_forced: bool,
    is_in_step: bool,
    is_in_compaction: bool,
}

impl EventTypeRepair {
    pub fn new(version: u64, is_forced: bool) -> Self {
        Self { version, is_forced, is_in_step: false, is_in_compaction: false }
    }

    fn infer_type(&self, event: Json) -> Option<&'static str> {
        let data = event.get("data");
        if event.get("surfaceOp").exists() {
            let message = data.get("message").or(data);
            let is_result = message.get_path(&["source", "kind"]).equals_str("tool");
            let roles = [Role::System, Role::Developer, Role::User, Role::Assistant];
            let role =
                roles.into_iter().find(|role| message.get("role").equals_str(role.get_name()));
            return Some(if is_result { Role::Tool } else { role? }.get_event_type());
        }
        let has_keys = |keys: &[&str]| keys.iter().all(|key| data.get(key).exists());
        let row = (IDENTIFYING_KEYS.iter().find(|(_, keys)| has_keys(keys))).or_else(|| {
            EXACT_KEYS.iter().find(|(_, keys)| has_keys(keys) && data.has_only_keys(keys))
        });
        match row {
            Some(("step/start", _)) if self.is_in_step => Some("step/end"),
            Some(&(event_type, _)) => Some(event_type),
            None if !has_keys(&["compactionId", "turn"]) => None,
            None if self.is_in_compaction => Some("compaction/end"),
            None => Some("compaction/start"),
        }
    }

    fn track_kind(&mut self, kind: Kind) {
        match kind {
            Kind::StepStart | Kind::StepEnd => self.is_in_step = kind == Kind::StepStart,
            Kind::CompactionStart => self.is_in_compaction = true,
            Kind::CompactionEnd | Kind::EndSeed => self.is_in_compaction = false,
            _ => {}
        }
    }
}

impl RepairRule for EventTypeRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadLine, Code::DroppedRows, Code::UnknownType]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, changes: &mut RepairChanges) -> Result<()> {
        if let Some(event) = parsed_line.get_event().filter(|event| !has_unknown_type(event)) {
            self.track_kind(event.kind);
            return Ok(());
        }
        let line = parsed_line.get_line();
        let json = line.json.unwrap_or(Json::MISSING);
        let Some(seq) = json.get("seq").as_u64().filter(|_| self.version >= 3) else {
            return Ok(());
        };
        let old_type = json.get("type").get_text().unwrap_or_default();
        // Every type that DSH has defined contains a slash.
        let is_corruption_of = |new_type: &&str| {
            old_type.is_empty()
                || self.is_forced
                    && (!old_type.contains('/') || strsim::levenshtein(&old_type, new_type) == 1)
        };
        let code = if json.get("type").is_string() { Code::UnknownType } else { Code::BadLine };
        let mut patch = Patch::default();
        if let Some(new_type) = self.infer_type(json).filter(is_corruption_of) {
            self.track_kind(Kind::from_event_type(new_type.as_bytes(), self.version));
            patch.set_member(json, "type", quote_string(new_type));
            changes.record_repair(code, Some(seq), &format!("restored the type {new_type}"));
        } else if old_type.is_empty() && !json.get("surfaceOp").exists() {
            patch.set_member(json, "type", quote_string(INERT_EVENT_TYPE));
            patch.set_member(json, "ignorable", "true");
            changes.record_repair(code, Some(seq), "made an event with no type a no-op event");
        } else {
            return Ok(());
        }
        Ok(changes.splices.replace_span(line.span, &patch.apply_to_line(json))?)
    }
}

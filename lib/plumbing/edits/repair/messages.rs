//! Repairs messages that lack an id, a source or a stream, or whose content is malformed.

use super::{Code, RepairChanges, RepairRule, ValidatedEvent};
use crate::{
    codec::json::{Json, Patch, quote_string},
    error::Result,
    events::{Event, Kind, Role, message},
    validation::messages::check_block,
};

pub struct MessageRepair;

impl RepairRule for MessageRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadMessage, Code::BadMigration]
    }

    fn visit_validated_event(
        &mut self,
        validated_event: ValidatedEvent,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let ValidatedEvent { event, violation, .. } = validated_event;
        if !matches!(violation, Some(Code::BadMessage | Code::BadMigration)) {
            return Ok(());
        }
        let data = event.data;
        let mut patcher =
            MessagePatcher { event, patch: Patch::default(), descriptions: Vec::new() };
        match event.kind {
            Kind::Message(Role::Tool) if event.version < 3 => {
                patcher.repair_tool_result(event.get_message())
            }
            _ if event.version < 3 => {}
            Kind::Message(role) if !event.get_message().is_object() => patcher.wrap_content(role),
            Kind::Message(role) => patcher.repair_message(event.get_message(), role),
            _ => data
                .get("inserted")
                .or(data.get("messages"))
                .iter_items()
                .for_each(|message| patcher.repair_message(message, Role::User)),
        }
        if matches!(event.kind, Kind::Message(Role::Assistant) | Kind::Attempt)
            && event.version >= 3
            && patcher.patch.is_empty()
        {
            patcher.set_field(data, "stream", "[]", "an empty stream");
        }
        patcher.descriptions.dedup();
        changes.patch_event(
            Code::BadMessage,
            event,
            &patcher.patch,
            &format!("repaired a message by setting {}", patcher.descriptions.join(" and ")),
        )
    }
}

struct MessagePatcher<'a> {
    event: &'a Event<'a>,
    patch: Patch,
    descriptions: Vec<&'static str>,
}

impl MessagePatcher<'_> {
    fn set_field(
        &mut self,
        object: Json,
        key: &str,
        json: impl AsRef<[u8]>,
        description: &'static str,
    ) {
        if object.get(key).get_raw_bytes() != json.as_ref() {
            self.patch.set_member(object, key, json);
            self.descriptions.push(description);
        }
    }

    /// Builds a message around the value that is in its place. Later passes complete it.
    fn wrap_content(&mut self, role: Role) {
        let Event { json, data, .. } = *self.event;
        let value =
            if data.is_object() { data.get("message").or(data.get("content")) } else { data };
        let message = [br#"{"content":"#, &convert_to_blocks(value)[..], b"}"].concat();
        let description = "a message object";
        match role {
            Role::User => self.set_field(json, "data", message, description),
            _ if data.is_object() => self.set_field(data, "message", message, description),
            _ => {
                let new_data = [br#"{"message":"#, &message[..], b"}"].concat();
                self.set_field(json, "data", new_data, description)
            }
        }
    }

    fn repair_message(&mut self, message: Json, role: Role) {
        let is_wrapped = self.event.version < 4 && role == Role::Tool;
        if !message.get("id").is_non_empty_string() {
            self.set_field(message, "id", quote_string(&generate_id(self.event, message)), "an id");
        }
        self.set_field(
            message,
            "role",
            quote_string(if is_wrapped { Role::User } else { role }.get_name()),
            "its role",
        );
        self.repair_source(message, role);
        let body = if is_wrapped { message::get_body(message) } else { message };
        let content = body.get("content");
        if !content.is_array() {
            self.set_field(body, "content", convert_to_blocks(content), "a content array");
        }
        let is_disallowed_block = |block: &Json| {
            block.get("type").equals_str("tool-result")
                || role != Role::Developer
                    && block.get("type").equals_any_str(&["tool-addition", "tool-removal"])
        };
        for block in content
            .iter_items()
            .filter(|block| check_block(*block, role).is_err() || is_disallowed_block(block))
        {
            self.patch.replace_value(block, convert_to_text_block(block));
            self.descriptions.push("a text block for a malformed block");
        }
        if role == Role::Tool {
            self.repair_tool_result(message);
        }
    }

    fn repair_source(&mut self, message: Json, role: Role) {
        let (source, description) = (message.get("source"), "a valid source");
        let get_name_or_unknown = |key| {
            quote_string(
                &source
                    .get(key)
                    .get_string()
                    .filter(|name| !name.is_empty())
                    .unwrap_or("unknown".into()),
            )
        };
        let (kind, members) = match (role, message::get_source_kind(message)) {
            (Role::Assistant, _) => (
                "model".into(),
                vec![
                    ("provider", get_name_or_unknown("provider")),
                    ("model", get_name_or_unknown("model")),
                ],
            ),
            (Role::Tool, _) => ("tool".into(), Vec::new()),
            (_, kind) if self.event.version < 4 && !kind.is_empty() => return,
            (Role::System, _) => ("system-prompt".into(), Vec::new()),
            (_, kind) if kind.is_empty() || kind == "plugin" => {
                ("plugin:unknown".into(), Vec::new())
            }
            (_, kind) => (kind, Vec::new()),
        };
        if !source.is_object() {
            return self.set_field(
                message,
                "source",
                format!(r#"{{"kind":{}}}"#, quote_string(&kind)),
                description,
            );
        }
        members
            .into_iter()
            .chain([("kind", quote_string(&kind))])
            .for_each(|(key, json)| self.set_field(source, key, json, description));
    }

    /// If both `toolCallId` and `source.callId` are missing, the tool call rule assigns the id.
    fn repair_tool_result(&mut self, message: Json) {
        let body = message::get_body(message);
        let source = message.get("source");
        let description = "its tool call id";
        match (body.get("toolCallId"), source.get("callId")) {
            _ if !source.is_object() => {}
            (body_call_id, _) if body_call_id.is_non_empty_string() => {
                self.set_field(source, "callId", body_call_id.get_raw_bytes(), description)
            }
            (_, source_call_id)
                if source_call_id.is_non_empty_string()
                    && self.event.version < 4
                    && body.get_raw_bytes() == message.get_raw_bytes() =>
            {
                let prefix = [
                    br#"[{"type":"tool-result","toolCallId":"#,
                    source_call_id.get_raw_bytes(),
                    br#","content":"#,
                ]
                .concat();
                self.set_field(
                    message,
                    "content",
                    [prefix, convert_to_blocks(message.get("content")), b"}]".into()].concat(),
                    "a tool-result wrapper",
                );
            }
            (_, source_call_id) if source_call_id.is_non_empty_string() => {
                self.set_field(body, "toolCallId", source_call_id.get_raw_bytes(), description)
            }
            _ => {}
        }
        let has_error = self.event.data.get("error").exists();
        if has_error || !body.get("isError").is_missing_or(Json::is_bool) {
            self.set_field(body, "isError", has_error.to_string(), "a valid isError");
        }
    }
}

/// Returns an id that is deterministic across passes and unique for each `object` in the log.
pub fn generate_id(event: &Event, object: Json) -> String {
    format!("mended-{}-{}", event.seq, object.get_range().start)
}

/// Builds a text block from the text of `value`, or from its raw JSON if it has no text.
pub fn convert_to_text_block(value: Json) -> Vec<u8> {
    let text = [value, value.get("text")]
        .into_iter()
        .find(|candidate| candidate.is_string())
        .map(|candidate| candidate.get_raw_bytes().to_vec());
    let text = text
        .unwrap_or_else(|| quote_string(&String::from_utf8_lossy(value.get_raw_bytes())).into());
    [br#"{"type":"text","text":"#, &text[..], b"}"].concat()
}

pub fn convert_to_blocks(content: Json) -> Vec<u8> {
    match content.is_array() {
        true => content.get_raw_bytes().into(),
        false if content.is_non_null() => {
            [b"[", &convert_to_text_block(content)[..], b"]"].concat()
        }
        false => br#"[{"type":"text","text":"[content missing]"}]"#.into(),
    }
}

//! Collects what the redacted events created, which later events, logs or files may copy.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::{IdSet, contains_id, insert_id};
use crate::{
    codec::json::{Document, Json},
    events::{Event, Kind, Role, message},
};

#[derive(Clone, Default)]
pub struct StartedObjects {
    pub job_ids: BTreeSet<String>,
    /// The schedules that a redacted call created, or whose text it set.
    pub schedule_ids: BTreeSet<String>,
    pub child_ids: BTreeSet<String>,
    /// The time and text of each message that a redacted call sent to another agent.
    pub sent_messages: Vec<(i64, Vec<u8>)>,
    pub titles: Vec<Vec<u8>>,
    pub has_tool_calls: bool,
    /// For the hash of each text in a snapshot event, whether a redacted event introduced it.
    pub(super) snapshot_texts: HashMap<u64, bool>,
    schedule_call_ids: IdSet,
}

impl StartedObjects {
    pub(super) fn record_event(&mut self, event: &Event) {
        let data = event.data;
        match (event.kind, &*event.event_type) {
            (Kind::Catalog | Kind::Retired, _) | (_, b"tool-workflow/agent-start") => {
                self.child_ids.extend(data.get("childId").get_string())
            }
            (_, b"job/registered") => self.job_ids.extend(data.get("jobId").get_string()),
            (Kind::Title, _) => self.titles.push(data.get("title").get_string_bytes().into()),
            (Kind::ToolCall | Kind::Dispatch, _) => self.record_call(event),
            (Kind::Message(Role::Tool), _)
                if contains_id(
                    &self.schedule_call_ids,
                    message::get_call_id(event.get_message()),
                ) =>
            {
                self.record_schedule_id(message::get_body(event.get_message()).get("content"))
            }
            _ => {}
        }
    }

    /// Returns the objects that a squashed copy of the log may still refer to.
    pub fn select_inherited(&self) -> Self {
        let Self { job_ids, schedule_ids, child_ids, snapshot_texts, .. } = self.clone();
        Self { job_ids, schedule_ids, child_ids, snapshot_texts, ..Self::default() }
    }

    fn record_call(&mut self, event: &Event) {
        self.has_tool_calls = true;
        let (name, arguments) = (event.data.get("name"), event.data.get("arguments"));
        if name.equals_str("schedule_create") {
            insert_id(&mut self.schedule_call_ids, event.data.get("callId"));
            return self.record_schedule_id(event.data.get("content"));
        } else if !name.equals_any_str(&["schedule_update", "send_message"]) {
            return;
        }
        let document = Document::parse(arguments.get_string_bytes()).ok();
        let arguments = document.as_ref().map_or(arguments, Document::get_root);
        if arguments.get("message").is_non_empty_string() {
            let text = arguments.get("message").get_string_bytes().into_owned();
            // A nested call is logged when it ends, after its message was delivered.
            let time = event.time.filter(|_| event.kind == Kind::ToolCall);
            self.sent_messages.push((time.unwrap_or(0), text));
        } else if arguments.get("prompt").or(arguments.get("title")).is_string() {
            self.schedule_ids.extend(arguments.get("id").get_string());
        }
    }

    /// Records the first schedule id in `content`, the result of the call that created it.
    fn record_schedule_id(&mut self, content: Json) {
        let text = String::from_utf8_lossy(content.get_raw_bytes());
        let mut tokens =
            text.split(|character: char| !character.is_ascii_alphanumeric() && character != '-');
        self.schedule_ids
            .extend(tokens.find(|token| token.starts_with("schedule-")).map(Into::into));
    }
}

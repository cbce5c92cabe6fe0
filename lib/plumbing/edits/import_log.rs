//! Adapts an imported log to its home: its `cwd`, the session ids that it names, and its catalog.

use std::collections::HashMap;

use super::{change_cwd, event_builders};
use crate::{
    codec::json::{Document, Json, Patch, quote_string},
    error::Result,
    events::{Event, Header, Kind},
};

pub struct ImportTransform<'a> {
    pub source_header: &'a Header,
    pub cwd: Option<&'a str>,
    /// Maps an id in the source to its id in the home. It is empty if no id changes.
    pub new_ids: &'a HashMap<String, String>,
    /// Maps the source id of each child whose row the home has retired to whether it was deleted.
    pub retired_children: &'a HashMap<String, bool>,
}

impl ImportTransform<'_> {
    pub fn build_header(&self) -> Result<Header> {
        change_cwd::patch_header_cwd(self.source_header, self.cwd)?.apply_patch(|json, patch| {
            for key in ["id", "parentSession"] {
                self.replace_id(json.get(key), patch);
            }
        })
    }

    /// Returns the line that replaces `event`, or `None` if it stays as it is.
    pub fn transform_event(&self, event: &Event) -> Option<Vec<u8>> {
        let find_retirement = |id: Json| self.retired_children.get(&*id.get_text()?).copied();
        let retired_line = match event.kind {
            Kind::WorkingDirectory => {
                return change_cwd::patch_event_cwd(event, self.source_header, self.cwd?);
            }
            // Nothing was delivered under a new id.
            Kind::Delivery => {
                let id = event.data.get("sessionId").get_text()?;
                let has_new_id = self.new_ids.contains_key(&*id);
                return has_new_id.then(|| event_builders::build_noop_replacement(event));
            }
            Kind::Catalog => find_retirement(event.data.get("childId")).map(|is_deleted| {
                event_builders::build_retired_row(event.json, event.time.unwrap_or(0), is_deleted)
            }),
            Kind::TeamMember => find_retirement(event.data.get("member").get("id"))
                .filter(|&is_deleted| is_deleted)
                .map(|_| event_builders::build_membership_event(event.json, true)),
            _ => None,
        };
        let Some(line) = retired_line else { return self.replace_event_ids(event.json) };
        let document = Document::parse(line.trim_suffix(b"\n")).expect("a built event is valid");
        self.replace_event_ids(document.get_root()).or(Some(line))
    }

    fn replace_event_ids(&self, event: Json) -> Option<Vec<u8>> {
        if self.new_ids.is_empty() {
            return None;
        }
        let (mut patch, mut stack) = (Patch::default(), vec![event.get("data")]);
        while let Some(json) = stack.pop() {
            stack.extend(json.iter_items().filter(|item| item.is_object()));
            for (key, value) in json.iter_members() {
                match &*key.get_string_bytes() {
                    b"member" => self.replace_id(value.get("id"), &mut patch),
                    b"callId" | b"toolCallId" | b"messageId" => {}
                    key if key.ends_with(b"Id") => self.replace_id(value, &mut patch),
                    _ => {}
                }
                stack.extend(Some(value).filter(|value| value.is_object() || value.is_array()));
            }
        }
        (!patch.is_empty()).then(|| patch.apply_to_line(event))
    }

    fn replace_id(&self, value: Json, patch: &mut Patch) {
        if let Some(new_id) = value.get_text().and_then(|id| self.new_ids.get(&*id)) {
            patch.replace_value(value, quote_string(new_id));
        }
    }
}

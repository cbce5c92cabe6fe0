//! The subagent catalog that a session's log records.

use std::collections::HashSet;

use super::squash_marker::SquashMarker;
use crate::{
    codec::{Span, json::Json},
    error::Result,
    events::{Event, Header, Kind, ParsedLine, reader::Fold},
};

pub const MAX_NAME_LENGTH: usize = 32;

/// Whether DSH accepts `name` as the name of a subagent.
pub fn is_valid_name(name: &[u8]) -> bool {
    name.len() <= MAX_NAME_LENGTH
        && name != b"lead"
        && name.first().is_some_and(u8::is_ascii_lowercase)
        && name.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

#[derive(Clone)]
pub struct CatalogRow {
    pub seq: u64,
    pub span: Span,
    pub child_id: String,
    /// The name by which the model addresses the child. Rows have one from version 3.
    pub name: Option<String>,
    pub label: Option<String>,
    pub mode: Option<String>,
    pub retired: bool,
    /// Whether it was retired because its child was deleted.
    pub deleted: bool,
}

impl CatalogRow {
    /// An external child has no session in this home, so its absence is not an error.
    pub fn is_external(&self) -> bool {
        self.mode.as_deref() == Some("external")
    }
}

/// One `team/member` event. A member has one for each of its phases.
pub struct Membership {
    pub span: Span,
    pub child_id: String,
    pub name: Option<String>,
    pub retired: bool,
}

/// The `subagent/descriptor` event of a subagent's own log.
#[derive(Clone)]
pub struct Descriptor {
    pub mode: Option<String>,
    pub label: Option<String>,
}

/// Excludes inherited events, which in a fork refer to another session's children.
pub struct Catalog {
    pub header: Header,
    /// All rows, including retired ones, in seq order.
    pub rows: Vec<CatalogRow>,
    /// The number of inherited events. `inherited_child_ids` has the children that they list.
    pub inherited_event_count: u64,
    pub squash_marker: Option<SquashMarker>,
    pub inherited_child_ids: HashSet<String>,
    pub memberships: Vec<Membership>,
    pub descriptor: Option<Descriptor>,
}

impl Fold for Catalog {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        if let ParsedLine::Event(event) = parsed_line {
            self.apply_event(event);
        }
        Ok(())
    }
}

impl Catalog {
    pub fn new(header: Header) -> Self {
        let (inherited_child_ids, memberships) = Default::default();
        Self {
            inherited_event_count: header.seed_length,
            header,
            rows: Vec::new(),
            inherited_child_ids,
            memberships,
            squash_marker: None,
            descriptor: None,
        }
    }

    /// Yields the rows that are not retired, which DSH displays.
    pub fn iter_active_rows(&self) -> impl Iterator<Item = &CatalogRow> {
        self.rows.iter().filter(|row| !row.retired)
    }

    pub(super) fn apply_event(&mut self, event: &Event) {
        let data = event.data;
        match event.kind {
            _ if event.seq < self.header.seed_length => {}
            Kind::Catalog => self.add_row(event, data),
            Kind::Retired => self.add_row(event, data.get("row")),
            Kind::SquashMarker => self.squash_marker = Some(SquashMarker::from_event(event)),
            Kind::TeamMember | Kind::RetiredMember => {
                let member = data.get("member");
                self.memberships.extend(member.get("id").get_string().map(|child_id| Membership {
                    span: event.line.span,
                    child_id,
                    name: member.get("name").get_string(),
                    retired: event.kind == Kind::RetiredMember,
                }));
            }
            Kind::Descriptor if self.descriptor.is_none() => {
                let mode = match data.get("version").as_u64() {
                    Some(1) => Some("continuable".into()),
                    _ => data.get("mode").get_string(),
                };
                self.descriptor = Some(Descriptor { mode, label: data.get("label").get_string() });
            }
            Kind::EndSeed if event.is_fork_boundary() => {
                self.inherited_child_ids.extend(self.rows.drain(..).map(|row| row.child_id));
                self.inherited_event_count = event.seq;
                self.memberships.clear();
                self.descriptor = None;
            }
            _ => {}
        }
    }

    fn add_row(&mut self, event: &Event, row_data: Json) {
        self.rows.extend(event.data.get("childId").get_string().map(|child_id| CatalogRow {
            seq: event.seq,
            span: event.line.span,
            child_id,
            name: row_data.get("name").get_string(),
            label: row_data.get("label").get_string(),
            mode: row_data.get("mode").get_string(),
            retired: event.kind == Kind::Retired,
            deleted: event.data.get("deleted").is_true(),
        }));
    }
}

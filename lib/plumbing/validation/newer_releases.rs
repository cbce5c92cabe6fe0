//! Finds the earliest DSH release that supports everything in a log.

use std::collections::BTreeMap;

use super::{Code, Finding, build_event_finding};
use crate::events::{
    Event, Header, Kind,
    releases::{self, ADDITIONS, BASE_RELEASE, Feature},
};

/// Maps an index in [`ADDITIONS`] to the finding for the first event that uses that addition.
#[derive(Default)]
pub struct ReleaseTracker(BTreeMap<usize, Finding>);

impl ReleaseTracker {
    pub fn record_event(&mut self, event: &Event, header: &Header) {
        if event.kind == Kind::EndSeed && event.is_fork_boundary() {
            // DSH ignores inherited catalog rows.
            self.0.retain(|&index, _| {
                !matches!(ADDITIONS[index].feature, Feature::CatalogVersion(_))
            });
        }
        for (index, addition) in releases::iter_additions(&event.event_type) {
            let (data, release) = (event.data, addition.release);
            if release == BASE_RELEASE || self.0.contains_key(&index) {
                continue;
            }
            let description = match &addition.feature {
                Feature::EventType(_) if !event.json.get("ignorable").is_true() => {
                    "this event type".into()
                }
                Feature::Key(path) if data.get_path(path).exists() => path.join("."),
                Feature::CatalogVersion(schema)
                    if data.get("version").as_u64() == Some(schema.version) =>
                {
                    format!("version {}", schema.version)
                }
                Feature::ParentlessInheritance
                    if header.is_seeded
                        && header.parent_id.is_none()
                        && !data.get("sessionId").equals_str(&header.id) =>
                {
                    "inheriting it without parentSession".into()
                }
                _ => continue,
            };
            let message = format!("{description} requires DSH {release} or later");
            let finding = build_event_finding(event, Code::RequiresNewerDsh, &message);
            self.0.insert(index, Finding { min_version: Some(release), ..finding });
        }
    }

    /// Returns the finding for the latest release that the log requires.
    pub fn get_finding(&self) -> Option<Finding> {
        self.0.values().next_back().cloned()
    }
}

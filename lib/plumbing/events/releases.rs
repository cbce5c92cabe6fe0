//! The release table: which DSH release added each event type, payload version and key to format v4.
//!
//! To support a new release, add rows. An addition that earlier releases already read correctly,
//! such as the source kind of a user message, needs no row.

use super::{Event, Kind};

/// The earliest release that writes format v4. Its event types are listed in [`Kind`].
pub const BASE_RELEASE: &str = "0.2.1";
const CATALOG_TYPE: &str = "subagent/catalog";

pub struct Addition {
    pub release: &'static str,
    pub event_type: &'static str,
    pub feature: Feature,
}

pub enum Feature {
    /// The event type itself, and the kind as which it is handled.
    EventType(Kind),
    /// The key at this path in `data`.
    Key(&'static [&'static str]),
    CatalogVersion(CatalogSchema),
    /// An inherited event may name another session, although the header has no `parentSession`.
    ParentlessInheritance,
}

/// One `data.version` of a catalog row.
pub struct CatalogSchema {
    pub version: u64,
    pub modes: &'static [&'static str],
    /// Required keys, in addition to those that every version has.
    pub added_keys: &'static [&'static str],
}

/// Sorted by release, oldest first.
#[rustfmt::skip]
pub const ADDITIONS: &[Addition] = {
    use Feature::*;
    const fn define_row(release: &'static str, event_type: &'static str, feature: Feature) -> Addition {
        Addition { release, event_type, feature }
    }
    const fn define_catalog(version: u64, modes: &'static [&str], added_keys: &'static [&str]) -> Feature {
        CatalogVersion(CatalogSchema { version, modes, added_keys })
    }
    &[
        define_row(BASE_RELEASE, CATALOG_TYPE, define_catalog(0, &["continuable", "one-shot"], &[])),
        define_row(BASE_RELEASE, CATALOG_TYPE, define_catalog(1, &["continuable", "one-shot", "unknown"], &[])),
        define_row(BASE_RELEASE, CATALOG_TYPE, define_catalog(2, &["external"], &[])),
        define_row("0.2.2-rc.1", "session-log-deepseek/delivery-accepted", ParentlessInheritance),
        define_row("0.2.2-rc.2", CATALOG_TYPE, define_catalog(3, &["continuable", "external"], &["name"])),
        define_row("0.2.2-rc.2", "team/mode", EventType(Kind::Other)),
        define_row("0.2.2-rc.2", "team/task", Key(&["task", "ownerName"])),
        define_row("0.2.3-alpha.1", "action-cards/decision", EventType(Kind::Other)),
        define_row("0.2.3-alpha.1", "system/message", Key(&["message", "source", "sections"])),
        define_row("0.2.3-alpha.1", "workspace-root/change", EventType(Kind::WorkingDirectory)),
    ]
};

/// Yields the rows for `event_type`, with their indexes in [`ADDITIONS`].
pub fn iter_additions(event_type: &[u8]) -> impl Iterator<Item = (usize, &'static Addition)> {
    ADDITIONS.iter().enumerate().filter(move |(_, row)| row.event_type.as_bytes() == event_type)
}

pub fn find_added_kind(event_type: &[u8]) -> Option<Kind> {
    iter_additions(event_type).find_map(|(_, row)| match row.feature {
        Feature::EventType(kind) => Some(kind),
        _ => None,
    })
}

/// Returns the schema for the `data.version` of the catalog row `event`.
pub fn find_catalog_schema(event: &Event) -> Option<&'static CatalogSchema> {
    let version = event.data.get("version").as_u64()?;
    ADDITIONS.iter().find_map(|row| match &row.feature {
        Feature::CatalogVersion(schema) if schema.version == version => Some(schema),
        _ => None,
    })
}

impl CatalogSchema {
    pub fn has_key(&self, key: &str) -> bool {
        ["version", "childId", "childCreatedAt", "mode", "label"].contains(&key)
            || self.added_keys.contains(&key)
    }
}

//! Writes a new session from a subset of another session's lines.

use std::{collections::BTreeSet, io::Write};

use sha2::{Digest, Sha256};

use crate::{
    codec::{Span, json::quote_string},
    edits::event_builders,
    error::Result,
    events::{Header, Kind, ParsedLine, reader::Fold},
};

pub struct DerivedSessionPlan {
    /// The spans of the lines that the new session omits.
    pub excluded_spans: BTreeSet<Span>,
    /// The seqs of the messages that tombstones among those lines hide.
    pub seqs_to_hide: BTreeSet<u64>,
}

/// Derives the id from `source_header` and `lines`, so that a repeated repair creates no duplicate.
pub fn derive_session_id(source_header: &Header, lines: impl std::fmt::Debug) -> String {
    let digest =
        Sha256::digest(format!("{} {} {lines:?}", source_header.id, source_header.created_at));
    let bytes = *digest.first_chunk().expect("a SHA-256 digest has 32 bytes");
    format!("session-{}", uuid::Builder::from_random_bytes(bytes).into_uuid())
}

pub fn build_header_line(source_header: &Header, id: &str) -> Result<Vec<u8>> {
    let header = source_header.apply_patch(|json, patch| {
        patch.set_member(json, "id", quote_string(id));
        // dsh-erase tells a copy from its origin by the later time.
        patch.set_member(json, "createdAt", (source_header.created_at + 1).to_string());
        // No catalog row lists the copy of a subagent, so the copy must be a top-level session.
        patch.remove_value(json.get("origin"));
        patch.set_member(json, "delegationDepth", "0");
    });
    Ok(header?.get_line_with_newline())
}

/// Writes the events whose span satisfies `should_keep` to `output`.
pub struct DerivedSessionWriter<'a, W> {
    pub output: W,
    pub should_keep: &'a (dyn Fn(Span) -> bool + Sync),
}

impl<W: Write + Send> Fold for DerivedSessionWriter<'_, W> {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        Ok(match parsed_line.get_event().filter(|event| (self.should_keep)(event.line.span)) {
            None => Ok(()),
            // Delivery events and catalog rows belong to the source session.
            Some(event) if matches!(event.kind, Kind::Delivery | Kind::Catalog) => {
                self.output.write_all(&event_builders::build_noop_replacement(event))
            }
            Some(event) => {
                self.output.write_all(event.line.bytes).and_then(|()| self.output.write_all(b"\n"))
            }
        }?)
    }
}

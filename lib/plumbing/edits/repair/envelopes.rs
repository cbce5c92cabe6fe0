//! Repairs an event's envelope (the keys other than `data`), and an isolated wrong seq.

use super::{Code, RepairChanges, RepairRule, ValidationReport};
use crate::{
    codec::{
        Span,
        json::{Json, Patch},
    },
    error::Result,
    events::{Event, Kind, ParsedLine},
    validation::{
        migration::is_packed,
        unknown_schema::{ENVELOPE_KEYS, describe_unknown_operation},
    },
};

#[derive(Default)]
pub struct EnvelopeRepair {
    preserves_unknown: bool,
    last_time: i64,
    expected_seq: u64,
    /// If the previous line had an unexpected seq: its span, its corrected bytes and its next seq.
    renumbered_line: Option<(Span, Vec<u8>, u64)>,
    /// Whether the previous line has no valid seq.
    is_seq_missing: bool,
}

impl EnvelopeRepair {
    pub fn new(preserves_unknown: bool) -> Self {
        Self { preserves_unknown, ..Self::default() }
    }
}

impl RepairRule for EnvelopeRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[
            Code::BadEnvelope,
            Code::BadLine,
            Code::SeqGap,
            Code::DroppedRows,
            Code::BadMigration,
            Code::BadSurface,
            Code::BadTombstone,
        ]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, changes: &mut RepairChanges) -> Result<()> {
        let json = parsed_line.get_line().json.unwrap_or(Json::MISSING);
        let event = parsed_line.get_event();
        // The previous and next lines have consistent seqs, so this is not a second writer.
        if let Some((span, line, next_seq)) = self.renumbered_line.take()
            && event.is_some_and(|event| event.seq == next_seq)
        {
            changes.record_repair(
                Code::SeqGap,
                Some(next_seq - 1),
                "set an event's seq to the value between the adjacent seqs",
            );
            changes.splices.replace_span(span, &line)?;
            self.expected_seq = next_seq;
        }
        self.is_seq_missing = event.is_none();
        let expected_seq = self.expected_seq;
        let mut patch = Patch::default();
        self.expected_seq = event.map_or(expected_seq, |event| event.next_seq);
        let Some(event) = event.filter(|event| event.seq == expected_seq) else {
            let fragments = json.get("data").get("texts").or(json.get("data").get("args"));
            patch.set_member(
                json,
                if fragments.exists() { "seq0" } else { "seq" },
                expected_seq.to_string(),
            );
            let next_seq = expected_seq + fragments.iter_items().count().max(1) as u64;
            self.renumbered_line = json
                .get("type")
                .is_string()
                .then(|| (parsed_line.get_line().span, patch.apply_to_line(json), next_seq));
            return Ok(());
        };
        self.last_time = event.time.unwrap_or(self.last_time);
        repair_envelope(event, self.last_time, self.preserves_unknown, &mut patch);
        changes.patch_event(
            Code::BadEnvelope,
            event,
            &patch,
            "corrected the envelope keys of an event",
        )
    }

    fn finish_pass(&mut self, _: &ValidationReport, changes: &mut RepairChanges) -> Result<()> {
        if let Some((span, line, next_seq)) = self.renumbered_line.take()
            && self.is_seq_missing
        {
            changes.record_repair(Code::BadLine, Some(next_seq - 1), "set the last event's seq");
            changes.splices.replace_span(span, &line)?;
        }
        Ok(())
    }
}

fn repair_envelope(event: &Event, fallback_time: i64, preserves_unknown: bool, patch: &mut Patch) {
    let json = event.json;
    let is_message = matches!(event.kind, Kind::Message(_));
    let [seq_key, time_key] = if is_packed(event) { ["seq0", "time0"] } else { ["seq", "time"] };
    if event.time.is_none() {
        patch.set_member(json, time_key, fallback_time.to_string());
    }
    // The content of a message may be under an unknown key, which must not be removed.
    let may_hold_content = is_message && (event.version < 3 || !json.has_only_keys(ENVELOPE_KEYS));
    if !event.data.exists() && !may_hold_content {
        patch.set_member(json, "data", "{}");
    }
    let is_operation_preserved = preserves_unknown && describe_unknown_operation(event).is_some();
    if is_message
        && event.surface_op.is_none()
        && !is_operation_preserved
        && (!json.get("surfaceOp").is_object()
            || json.get("surfaceOp").has_only_keys(&[]) && !json.get("sourceEventSeqs").exists())
    {
        patch.set_member(json, "surfaceOp", r#""append""#);
    }
    let allows_surface_keys =
        is_message || event.kind == Kind::Chunk || !event.kind.is_known_to_dsh();
    for (key, value) in json
        .iter_members()
        .filter(|(key, _)| !key.equals_any_str(&["type", "data", seq_key, time_key]))
    {
        let is_valid = match &*key.get_string_bytes() {
            _ if is_packed(event) => false,
            b"ignorable" => value.is_true(),
            b"surfaceOp" => allows_surface_keys,
            b"sourceEventSeqs" => {
                let are_sources_earlier = event
                    .iter_source_ranges()
                    .all(|range| range.is_some_and(|range| *range.end() < event.seq));
                allows_surface_keys
                    && value.is_array()
                    && are_sources_earlier
                    && (event.version < 2 || !value.is_empty_array())
            }
            _ => preserves_unknown,
        };
        if !is_valid {
            patch.remove_value(value);
        }
    }
}

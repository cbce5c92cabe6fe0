//! Validates that each line is an event with a valid envelope, and that seqs count up from 0.

use super::{Code, Finding, RuleResult, migration, require};
use crate::{
    codec::{Layout, json::Json},
    events::{Event, Kind, ParsedLine},
};

#[derive(Default)]
pub struct SequenceValidator {
    next_seq: u64,
    /// The finding for the line at which DSH stops reading.
    stop_finding: Option<Finding>,
    /// Whether DSH rejects the log even where it could otherwise drop only the remaining lines.
    is_rejected: bool,
}

impl SequenceValidator {
    pub fn is_unbroken(&self) -> bool {
        self.stop_finding.is_none()
    }

    /// Returns the event of `parsed_line`, or `None` if DSH stops reading at or before it.
    pub(super) fn accept_line<'a>(
        &mut self,
        parsed_line: ParsedLine<'a>,
        version: u64,
        allows_unknown_keys: bool,
    ) -> Option<&'a Event<'a>> {
        let event = match parsed_line {
            ParsedLine::Event(event) => event,
            ParsedLine::Invalid(line, reason) => {
                let is_blank = line.bytes.trim_ascii().is_empty();
                let json = line.json.unwrap_or(Json::MISSING);
                // The v0 and v1 decoders check only the seq, and leave the type to the migration.
                let has_expected_seq =
                    self.is_unbroken() && json.get("seq").as_u64() == Some(self.next_seq);
                self.is_rejected |= version < 2 && has_expected_seq;
                self.record_stop(
                    &parsed_line,
                    Code::BadLine,
                    if is_blank { "is blank" } else { reason },
                );
                let is_decoded = version != 3 || json.get("seq").exists();
                self.is_rejected |= is_decoded && json.get("type").equals_str("turn/end");
                return None;
            }
        };
        let (seq, expected_seq) = (event.seq, self.next_seq);
        if let Err(reason) = check_envelope(event, allows_unknown_keys) {
            self.record_stop(&parsed_line, Code::BadEnvelope, &reason);
            // Before v4, DSH never reads the type of a line that it cannot decode.
            if event.version < 4 {
                return None;
            }
        } else if seq != expected_seq {
            let cause = if seq < expected_seq { ": two writers appended at once" } else { "" };
            self.record_stop(
                &parsed_line,
                Code::SeqGap,
                &format!("has seq {seq}, expected {expected_seq}{cause}"),
            );
        }
        self.next_seq = event.next_seq;
        self.is_rejected |= self.stop_finding.is_some() && event.kind == Kind::TurnEnd;
        self.is_unbroken().then_some(event)
    }

    fn record_stop(&mut self, parsed_line: &ParsedLine, code: Code, reason: &str) {
        let line = parsed_line.get_line();
        let seq = if let ParsedLine::Event(event) = parsed_line { Some(event.seq) } else { None };
        self.stop_finding.get_or_insert_with(|| {
            let finding = Finding::new(code, format!("line {} {reason}", line.line_number));
            Finding { seq, line: Some(line.line_number), span: Some(line.span), ..finding }
        });
    }

    pub(super) fn get_finding(&self, version: u64, layout: &Layout) -> Option<Finding> {
        let finding = self.stop_finding.clone()?;
        let is_in_torn_frame = layout
            .find_torn_write_start()
            .zip(finding.span)
            .is_some_and(|(torn_offset, span)| span.start >= torn_offset.text_offset);
        let is_lenient = version < 4 || !layout.is_compressed || is_in_torn_frame;
        if !is_lenient || self.is_rejected {
            return Some(finding);
        }
        let message = format!("{}; DSH drops this line and all later lines", finding.message);
        let Finding { code, severity, message, .. } = Finding::new(Code::DroppedRows, message);
        Some(Finding { code, severity, message, ..finding })
    }
}

fn check_envelope(event: &Event, allows_unknown_keys: bool) -> RuleResult {
    if migration::is_packed(event) {
        return migration::check_packed(event);
    } else if event.version < 2 {
        // The migration checks the other fields, and rejects the log instead of dropping lines.
        let sources = event.json.get("sourceEventSeqs");
        return if event.has_extra_members && sources.exists() {
            check_sources(event, sources)
        } else {
            Ok(())
        };
    }
    require!(event.time.is_some(), "has no integer time");
    require!(event.data.exists(), "has no data");
    if !event.has_extra_members {
        return Ok(());
    }
    for (key, value) in event.json.iter_members() {
        match &*key.get_string_bytes() {
            b"type" | b"seq" | b"time" | b"data" | b"surfaceOp" => {}
            b"ignorable" => {
                require!(value.is_true(), "has ignorable: {value}, expected true");
            }
            b"sourceEventSeqs" => check_sources(event, value)?,
            _ if allows_unknown_keys => {}
            _ => return Err(format!("has the unknown key {key}")),
        }
    }
    Ok(())
}

fn check_sources(event: &Event, list: Json) -> RuleResult {
    let ranges: Option<Vec<_>> = event.iter_source_ranges().collect();
    let Some(mut ranges) = ranges.filter(|_| list.is_array()) else {
        return Err(format!("has sourceEventSeqs that is not an array of seqs and ranges: {list}"));
    };
    let are_earlier = ranges.iter().all(|range| *range.end() < event.seq);
    require!(are_earlier, "has sourceEventSeqs that are not below its own seq: {list}");
    if !list.iter_items().any(Json::is_array) {
        ranges.sort_unstable_by_key(|range| *range.start());
    }
    let are_disjoint = ranges.is_sorted_by(|previous, next| previous.end() < next.start());
    require!(are_disjoint, "has sourceEventSeqs that repeat or are out of order: {list}");
    Ok(())
}

//! DSH's load-time validation, as one streaming checker.
//!
//! Each validator receives an event together with the [`History`] that precedes it.

mod commands;
mod compaction;
pub mod container;
mod dispatch;
mod finding;
mod fork_boundary;
pub mod images;
mod inbox;
pub mod lifecycle;
pub mod messages;
pub mod migration;
mod newer_releases;
pub mod next_request;
mod projections;
mod requests;
mod retries;
mod sequence;
pub mod special_tokens;
mod streams;
mod surface;
mod system_sections;
mod titles;
pub mod tool_calls;
pub mod unknown_schema;

use std::collections::{BTreeMap, BTreeSet};

pub use finding::{Code, Finding};
use finding::{RuleResult, require};

use crate::{
    codec::{Layout, json::Document},
    error::Result,
    events::{Event, Header, Kind, NEWEST_VERSION, ParsedLine, SurfaceOp, reader::Fold},
    model::{
        History,
        replacement::{ReplacementKind, classify_replacement},
    },
};

pub const PRESET_EVENT_TYPE: &str = "agent-preset/selected";
/// A preset that DSH no longer ships under this name.
pub const RENAMED_PRESET: &str = "code";

pub struct Checker {
    pub history: History,
    /// The first finding of each code. Later ones are usually its consequences.
    findings: Vec<Finding>,
    /// A finding for the first event of each type that DSH neither knows nor may ignore.
    unknown_types: BTreeMap<String, Finding>,
    /// The code and seq of every violation, including those that `findings` omits.
    violations: Vec<(Code, u64)>,
    /// Whether unknown keys, values and versions are reported as `unknown-schema`, not as damage.
    tolerates_unknown: bool,
    /// The preset of the last `agent-preset/selected` event.
    selected_preset: Option<String>,
    next_request: next_request::NextRequestValidator,
    unknown_schema: unknown_schema::UnknownSchemaTracker,
    releases: newer_releases::ReleaseTracker,
    sequence: sequence::SequenceValidator,
    migration: migration::MigrationValidator,
    stream: streams::StreamValidator,
    commands: commands::CommandValidator,
    compaction: compaction::CompactionValidator,
    dispatch: dispatch::DispatchValidator,
    inbox: inbox::InboxValidator,
    lifecycle: lifecycle::LifecycleValidator,
    fork_boundary: fork_boundary::ForkBoundaryValidator,
    projections: projections::ProjectionValidator,
    requests: requests::RequestValidator,
    retries: retries::RetryValidator,
    surface: surface::SurfaceValidator,
}

/// An event, the first rule that it violates, and the history that precedes it.
#[derive(Clone, Copy)]
pub struct ValidatedEvent<'a> {
    pub event: &'a Event<'a>,
    pub violation: Option<Code>,
    pub prior_history: &'a History,
}

impl Fold for Checker {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        self.validate_line(parsed_line, |_| Ok(()))
    }
}

impl Checker {
    pub fn new(header: Header) -> Self {
        Self::with_strictness(header, false)
    }

    /// If `is_strict`, an unknown key, value or version violates the rule that would reject it.
    pub fn with_strictness(header: Header, is_strict: bool) -> Self {
        Self {
            tolerates_unknown: !is_strict && header.version == NEWEST_VERSION,
            violations: Vec::new(),
            selected_preset: None,
            next_request: Default::default(),
            unknown_schema: Default::default(),
            releases: Default::default(),
            history: History::new(header),
            findings: Vec::new(),
            migration: Default::default(),
            stream: Default::default(),
            unknown_types: BTreeMap::new(),
            sequence: Default::default(),
            commands: Default::default(),
            compaction: Default::default(),
            dispatch: Default::default(),
            inbox: Default::default(),
            lifecycle: Default::default(),
            fork_boundary: Default::default(),
            projections: Default::default(),
            requests: Default::default(),
            retries: Default::default(),
            surface: Default::default(),
        }
    }

    /// Enables the search for special tokens, which is useful only after a rejected request.
    pub fn with_special_token_scan(mut self) -> Self {
        self.next_request.scans_special_tokens = true;
        self
    }

    /// Whether every line so far is an event with the expected seq.
    pub fn is_sequence_unbroken(&self) -> bool {
        self.sequence.is_unbroken()
    }

    /// Whether the last request failed with an error that a message may have caused.
    pub fn is_request_rejected(&self) -> bool {
        self.next_request.rejection_seq.is_some()
    }

    /// Returns the defect and the seq of each message that may have caused that error.
    pub fn list_rejected_messages(&self) -> Vec<(Code, u64)> {
        self.next_request.list_rejected_messages(&self.history)
    }

    pub fn list_sent_images(&self) -> Vec<images::SentImage> {
        let is_visible = |seq| self.history.surface.get_visible_range(seq, seq).is_some();
        let messages = self.surface.images.iter().filter(|&(&seq, _)| is_visible(seq));
        let images = messages.flat_map(|(&seq, references)| {
            (references.iter().cloned().enumerate())
                .map(move |(index, reference)| images::SentImage { seq, index, reference })
        });
        images.filter(|image| !image.reference.is_offloaded).collect()
    }

    /// Returns the agent preset with which DSH would resume the session.
    pub fn get_preset(&self) -> Option<String> {
        let header = &self.history.header;
        let preset = self.selected_preset.clone().or_else(|| {
            Document::parse(&*header.line).ok()?.get_root().get("agentPreset").get_string()
        })?;
        // The migration to v3 renames this preset.
        Some(if header.version < 3 && preset == RENAMED_PRESET { "ptc".into() } else { preset })
    }

    /// Validates `parsed_line` and passes it to `visit_event`, unless DSH stops at or before it.
    pub fn validate_line(
        &mut self,
        parsed_line: ParsedLine,
        visit_event: impl FnOnce(ValidatedEvent) -> Result<()>,
    ) -> Result<()> {
        let Some(event) = self.sequence.accept_line(
            parsed_line,
            self.history.header.version,
            self.tolerates_unknown,
        ) else {
            return Ok(());
        };
        let mut violation = self.find_first_violation(event);
        if let Some((code, _)) = &mut violation
            && is_tombstone(event, &self.history)
        {
            *code = Code::BadTombstone;
        }
        if has_unknown_type(event) {
            let message = match event.version {
                ..3 => "no DSH version can load this event type in this format version",
                _ => "no known DSH release has this type, and it is not marked ignorable",
            };
            let finding =
                self.unknown_types.entry(event.get_type_name().into()).or_insert_with(|| Finding {
                    is_unknown: event.version >= 3,
                    argument: Some(event.get_type_name().into()),
                    ..build_event_finding(event, Code::UnknownType, message)
                });
            finding.obscures_surface |= event.json.get("surfaceOp").exists();
        }
        visit_event(ValidatedEvent {
            event,
            violation: violation.as_ref().map(|&(code, _)| code),
            prior_history: &self.history,
        })?;
        self.history.apply_event(event);
        self.next_request.record_event(event);
        if event.kind == Kind::Other && *event.event_type == *PRESET_EVENT_TYPE.as_bytes() {
            self.selected_preset = event.data.get("agentPreset").get_string();
        }
        self.violations.extend(violation.as_ref().map(|&(code, _)| (code, event.seq)));
        if let Some((code, message)) = violation
            .filter(|candidate| self.findings.iter().all(|finding| finding.code != candidate.0))
        {
            self.findings.push(build_event_finding(event, code, &message));
        }
        Ok(())
    }

    /// Runs every validator, even after a violation, so that each one updates its state.
    fn find_first_violation(&mut self, event: &Event) -> Option<(Code, String)> {
        let history = &self.history;
        let mut first_violation = None;
        let suspended_rule =
            self.tolerates_unknown.then(|| self.unknown_schema.record_event(event)).flatten();
        if event.version == NEWEST_VERSION {
            self.releases.record_event(event, &history.header);
        }
        let mut record_result = |code, result: RuleResult| {
            if let (Err(message), None) = (result, &first_violation)
                && suspended_rule != Some(code)
            {
                first_violation = Some((code, message));
            }
        };
        if event.version < 3 {
            record_result(
                Code::BadMigration,
                self.migration.check_event(event, history, &self.lifecycle),
            );
        } else {
            record_result(Code::BadMessage, messages::check_event(event, event.version));
        }
        if event.kind == Kind::Chunk {
            // Chunks are most of an old log, and no other validator reads them.
            let _ = self.stream.check_event(event);
            self.lifecycle.follows_queued_input = false;
            return first_violation;
        }
        record_result(Code::BadSurface, self.surface.check_event(event, history));
        record_result(
            Code::BadRetry,
            self.retries.check_event(event, history, &self.lifecycle, &self.requests),
        );
        record_result(Code::BadLifecycle, self.lifecycle.check_event(event, history));
        record_result(Code::BadToolCall, tool_calls::check_event(event, history));
        record_result(Code::BadRequest, self.requests.check_event(event));
        record_result(Code::BadDispatch, self.dispatch.check_event(event));
        record_result(Code::BadCommand, self.commands.check_event(event));
        record_result(Code::BadCompaction, self.compaction.check_event(event, history));
        record_result(Code::BadTitle, titles::check_event(event, history));
        record_result(Code::BadInbox, self.inbox.check_event(event));
        record_result(
            Code::BadDelivery,
            self.fork_boundary.check_event(event, &history.header, suspended_rule.is_some()),
        );
        record_result(
            Code::BadProjection,
            self.projections.check_event(event, history, suspended_rule.is_some()),
        );
        if event.version < 4 {
            record_result(Code::BadStream, self.stream.check_event(event));
        }
        first_violation
    }

    /// Returns all findings, errors first, assuming that the log ends after the last line read.
    pub fn list_findings(&self, layout: &Layout) -> Vec<Finding> {
        let history = &self.history;
        let mut findings =
            container::list_findings(&history.header, layout, self.tolerates_unknown);
        findings.extend(self.sequence.get_finding(history.header.version, layout));
        findings.extend(self.findings.iter().cloned());
        findings.extend(self.unknown_types.values().cloned());
        findings.extend(self.unknown_schema.list_findings());
        if self.sequence.is_unbroken() {
            findings.extend(
                self.migration
                    .check_end(history)
                    .err()
                    .map(|message| Finding::new(Code::BadMigration, message)),
            );
            findings.extend(self.compaction.get_finding());
            findings.extend(self.fork_boundary.list_findings(&history.header));
            findings.extend(self.projections.list_findings(history));
            findings.extend(self.next_request.list_warnings(history));
            findings.extend(self.lifecycle.missing_reason.clone());
            findings.extend(self.inbox.get_finding());
        }
        findings.extend(self.releases.get_finding());
        findings.sort_by_key(|finding| (!finding.is_error(), finding.is_unknown));
        findings
    }

    /// Returns the code and seq of every error, so that two versions of a log can be compared.
    ///
    /// Omits unknown event types, which plugins define, and unknown catalog rows, which a restore returns.
    pub fn collect_errors(&self, layout: &Layout) -> BTreeSet<(Code, Option<u64>)> {
        let findings = self.list_findings(layout).into_iter().filter(Finding::is_damage);
        let invalid_rows =
            self.fork_boundary.invalid_row_seqs.iter().map(|&seq| (Code::BadCatalog, seq));
        let unknown_events = self.unknown_schema.seqs.iter().map(|&seq| (Code::UnknownSchema, seq));
        let violations =
            self.violations.iter().copied().filter(|&(code, _)| code != Code::BadStream);
        (violations.chain(invalid_rows).chain(unknown_events))
            .map(|(code, seq)| (code, Some(seq)))
            .chain(findings.map(|finding| (finding.code, finding.seq)))
            .collect()
    }
}

pub fn has_unknown_type(event: &Event) -> bool {
    match event.version {
        ..3 => !migration::is_known_type(event),
        _ => !event.kind.is_known_to_dsh() && !event.json.get("ignorable").is_true(),
    }
}

/// Whether `event` is intended to hide messages, even if DSH would reject it.
fn is_tombstone(event: &Event, history: &History) -> bool {
    let Some(SurfaceOp::Replace { start, end }) = event.surface_op else { return false };
    let surface = &history.surface;
    let boundary_nodes: Vec<_> =
        [start, end].into_iter().filter_map(|seq| surface.find_by_seq(seq)).collect();
    matches!(event.kind, Kind::Message(_))
        && classify_replacement(event, &boundary_nodes, surface) == ReplacementKind::Deletion
}

fn build_event_finding(event: &Event, code: Code, message: &str) -> Finding {
    let (seq, line) = (event.seq, event.line.line_number);
    let message = format!("{:.80} at seq {seq}: {message}", event.get_type_name());
    Finding {
        seq: Some(seq),
        line: Some(line),
        span: Some(event.line.span),
        ..Finding::new(code, message)
    }
}

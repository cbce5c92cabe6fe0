//! Repairs a log that DSH rejects, without losing conversation content.
//!
//! Each kind of corruption has one [`RepairRule`] in its own file. A [`RepairPass`] feeds the log
//! to every rule, and returns the changes of the first rule in [`build_repair_rules`] that has any,
//! because the errors that later rules see may be secondary. Passes repeat until nothing changes.

pub mod appended_tombstones;
pub mod attachments;
mod boundaries;
mod compactions;
mod container;
pub mod derived_session;
mod duplicate_names;
mod early_prompt;
mod envelopes;
mod event_types;
mod foreign_tombstones;
mod header;
pub mod hidden_messages;
mod invalid_events;
mod legacy_schema;
mod line_order;
mod messages;
mod meter_underflow;
pub mod presets;
mod rejected_text;
mod seq_conflicts;
mod streams;
mod synthetic_turns;
mod system_head;
mod titles;
mod tool_calls;
mod turn_numbering;
mod turn_reasons;
mod unknown_types;

use std::{collections::BTreeSet, path::PathBuf};

use super::{placeholder::Placeholder, renumber::Insertion};
use crate::{
    codec::{Layout, Span, json::Patch, splices::Splices},
    error::Result,
    events::{Event, Header, NEWEST_VERSION, ParsedLine, reader::Fold},
    model::History,
    validation::{Checker, Code, Finding, ValidatedEvent, images::SentImage},
};

#[derive(Clone, Default)]
pub struct RepairOptions {
    /// Unknown event types that the user has declared safe to ignore.
    pub ignored_types: BTreeSet<String>,
    /// Whether to repair `unknown-schema` findings as if they were damage.
    pub force: bool,
    pub placeholder: Placeholder,
    /// The agent preset to select.
    pub preset: Option<String>,
    /// The directories with the image files, in search order. If empty, images are not repaired.
    pub attachment_directories: Vec<PathBuf>,
}

impl RepairOptions {
    fn preserves_unknown(&self, header: &Header) -> bool {
        !self.force && header.version == NEWEST_VERSION
    }
}

fn build_repair_rules<'a>(
    options: &'a RepairOptions,
    header: &Header,
) -> Vec<Box<dyn RepairRule + 'a>> {
    let preserves_unknown = options.preserves_unknown(header);
    vec![
        Box::new(container::ContainerRepair::default()),
        Box::new(header::HeaderRepair::new(preserves_unknown)),
        Box::new(event_types::EventTypeRepair::new(header.version, options.force)),
        Box::new(line_order::LineOrderRepair::default()),
        Box::new(envelopes::EnvelopeRepair::new(preserves_unknown)),
        Box::new(seq_conflicts::SeqConflictRepair::default()),
        Box::new(unknown_types::UnknownTypeRepair(&options.ignored_types)),
        Box::new(synthetic_turns::SyntheticTurnRepair::default()),
        Box::new(foreign_tombstones::ForeignTombstoneRepair::new(&options.placeholder)),
        Box::new(legacy_schema::LegacySchemaRepair),
        Box::new(messages::MessageRepair),
        Box::new(boundaries::BoundaryRepair::default()),
        Box::new(early_prompt::EarlyPromptRepair::default()),
        Box::new(turn_numbering::TurnNumberingRepair::default()),
        Box::new(system_head::SystemHeadRepair::default()),
        Box::new(turn_reasons::TurnReasonRepair),
        Box::new(tool_calls::ToolCallRepair::default()),
        Box::new(streams::StreamRepair::default()),
        Box::new(duplicate_names::DuplicateNameRepair::default()),
        Box::new(compactions::CompactionIdRepair::default()),
        Box::new(compactions::CompactionRangeRepair::default()),
        Box::new(titles::TitleRepair),
        Box::new(invalid_events::InvalidEventRepair::default()),
        Box::new(meter_underflow::MeterUnderflowRepair::default()),
        Box::new(rejected_text::RejectedTextRepair::default()),
    ]
}

trait RepairRule: Send {
    /// Returns the finding codes that activate this rule.
    fn get_handled_codes(&self) -> &'static [Code];

    /// Called for every line.
    fn visit_line(&mut self, _: ParsedLine, _: &mut RepairChanges) -> Result<()> {
        Ok(())
    }

    /// Called for each event that DSH reads, with its validation result.
    fn visit_validated_event(&mut self, _: ValidatedEvent, _: &mut RepairChanges) -> Result<()> {
        Ok(())
    }

    fn finish_pass(&mut self, _: &ValidationReport, _: &mut RepairChanges) -> Result<()> {
        Ok(())
    }
}

pub struct ValidationReport {
    pub history: History,
    pub findings: Vec<Finding>,
    /// The defect and the seq of each message that may have made a provider reject a request.
    pub rejected_messages: Vec<(Code, u64)>,
    pub images: Vec<SentImage>,
    pub preset: Option<String>,
    layout: Layout,
}

/// The changes that one repair rule proposes.
#[derive(Default)]
pub struct RepairChanges {
    pub splices: Splices,
    /// Events to insert or move. A rule proposes either these or `splices`.
    pub insertions: Vec<Insertion>,
    /// A description of each kind of change, with its occurrence count.
    pub repair_notes: Vec<(Finding, usize)>,
    pub derived_sessions: Vec<derived_session::DerivedSessionPlan>,
    pub pending_tombstones: appended_tombstones::PendingTombstones,
}

impl RepairChanges {
    fn record_repair(&mut self, code: Code, seq: Option<u64>, description: &str) {
        const MAX_REPAIR_NOTES: usize = 20;
        // Once there are `MAX_REPAIR_NOTES` notes, the last one counts all new descriptions.
        let existing_index =
            self.repair_notes.iter().position(|(finding, _)| finding.message == description);
        match existing_index
            .or((self.repair_notes.len() >= MAX_REPAIR_NOTES).then_some(MAX_REPAIR_NOTES - 1))
        {
            Some(index) => self.repair_notes[index].1 += 1,
            None => self.repair_notes.push((Finding { seq, ..Finding::new(code, description) }, 1)),
        }
    }

    fn replace_event(
        &mut self,
        code: Code,
        event: &Event,
        line: &[u8],
        description: &str,
    ) -> Result<()> {
        self.record_repair(code, Some(event.seq), description);
        Ok(self.splices.replace_span(event.line.span, line)?)
    }

    fn patch_event(
        &mut self,
        code: Code,
        event: &Event,
        patch: &Patch,
        description: &str,
    ) -> Result<()> {
        if patch.is_empty() {
            Ok(())
        } else {
            self.replace_event(code, event, &patch.apply_to_line(event.json), description)
        }
    }
}

/// An owned copy of an event's line, which a rule buffers until it can decide on a change.
struct OwnedEvent {
    bytes: Vec<u8>,
    span: Span,
    version: u64,
}

impl OwnedEvent {
    fn from_event(event: &Event) -> Self {
        Self { bytes: event.line.bytes.into(), span: event.line.span, version: event.version }
    }

    fn with_event<T>(&self, callback: impl FnOnce(&Event) -> T) -> T {
        Event::parse_and_visit(&self.bytes, self.span, self.version, callback)
            .expect("the line was already parsed as an event")
    }
}

pub struct RepairPass<'a> {
    checker: Checker,
    rules: Vec<(Box<dyn RepairRule + 'a>, RepairChanges)>,
}

impl Fold for RepairPass<'_> {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        let rules = &mut self.rules;
        rules.iter_mut().try_for_each(|(rule, changes)| rule.visit_line(parsed_line, changes))?;
        self.checker.validate_line(parsed_line, |validated_event| {
            rules.iter_mut().try_for_each(|(rule, changes)| {
                rule.visit_validated_event(validated_event, changes)
            })
        })
    }
}

impl<'a> RepairPass<'a> {
    pub fn new(header: Header, options: &'a RepairOptions) -> Self {
        let rules = build_repair_rules(options, &header)
            .into_iter()
            .map(|rule| (rule, RepairChanges::default()));
        let checker = Checker::with_strictness(header, options.force).with_special_token_scan();
        Self { checker, rules: rules.collect() }
    }

    /// Returns the validation report, and the changes to apply next, if any.
    pub fn finish_pass(self, layout: &Layout) -> Result<(ValidationReport, Option<RepairChanges>)> {
        let findings = self.checker.list_findings(layout);
        let rejected_messages = self.checker.list_rejected_messages();
        let is_sequence_unbroken = self.checker.is_sequence_unbroken();
        let (images, preset) = (self.checker.list_sent_images(), self.checker.get_preset());
        let history = self.checker.history;
        let report = ValidationReport {
            history,
            findings,
            rejected_messages,
            images,
            preset,
            layout: layout.clone(),
        };
        for (mut rule, mut changes) in self.rules {
            if report
                .findings
                .iter()
                .any(|finding| rule.get_handled_codes().contains(&finding.code))
            {
                rule.finish_pass(&report, &mut changes)?;
                if !changes.repair_notes.is_empty()
                    && (is_sequence_unbroken || changes.insertions.is_empty())
                {
                    return Ok((report, Some(changes)));
                }
            }
        }
        Ok((report, None))
    }
}

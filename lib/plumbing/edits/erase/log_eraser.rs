//! Redacts messages, keeps the meter exact and searches for the erased prompts, in one pass.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    RedactionResult,
    copies::{CopyIndex, StartedObjects},
    prompt_search::{PromptOccurrences, PromptSearch},
    redact_messages::{MessageRedactor, visit_line_as_event},
};
use crate::{
    codec::Span,
    edits::{
        event_replacement::{EventReplacement, PredictedChange},
        meter,
    },
    error::Result,
    events::{Event, Header, Kind, ParsedLine, SurfaceOp, reader::Fold},
    model::{History, surface::NodeId},
};

/// What a [`LogEraser`] must know about a log before it reads it.
pub struct RedactionPlan {
    pub copies: CopyIndex,
    /// The seq of the reply whose usage the meter starts from.
    last_usage_seq: Option<u64>,
    last_request_tokens: i64,
}

impl RedactionPlan {
    pub fn new(history: &History, target_ids: &BTreeSet<NodeId>) -> Self {
        Self {
            copies: CopyIndex::from_history(history, target_ids),
            last_usage_seq: history.last_usage.map(|(seq, _)| seq),
            last_request_tokens: meter::compute_last_request_tokens(history),
        }
    }
}

pub struct LogEraser<'a> {
    plan: &'a RedactionPlan,
    redactor: MessageRedactor<'a>,
    prompt_search: &'a PromptSearch,
    /// The history of the redacted events, with the spans of the original ones.
    history: History,
    /// The redacted line of the latest event, if that changed.
    latest_line: Option<Vec<u8>>,
    /// The lines whose token counts may change later, and whether they were redacted.
    metered_lines: BTreeMap<Span, (Vec<u8>, bool)>,
    prompt_occurrences: PromptOccurrences,
}

pub struct MessageRedaction {
    pub result: RedactionResult,
    pub started_objects: StartedObjects,
    pub prompt_occurrences: PromptOccurrences,
}

impl<'a> LogEraser<'a> {
    pub fn new(
        header: Header,
        plan: &'a RedactionPlan,
        prompt_search: &'a PromptSearch,
        on_change: &'a (dyn Fn(&Event) + Sync),
    ) -> Self {
        Self {
            plan,
            redactor: MessageRedactor::new(&plan.copies, on_change),
            prompt_search,
            history: History::new(header),
            latest_line: None,
            metered_lines: BTreeMap::new(),
            prompt_occurrences: PromptOccurrences::default(),
        }
    }

    fn is_changed(&self, seq: u64) -> bool {
        self.redactor.redaction.changed_seqs.binary_search(&seq).is_ok()
    }

    /// Predicts the final line of `event`, which this fold has just visited.
    pub fn predict_change(&self, event: &Event) -> PredictedChange {
        let surface = &self.history.surface;
        let covers_changed_node = || match self.history.pending_price_row.and_then(|row| row.op) {
            Some(SurfaceOp::Replace { start, end }) => {
                let mut ids = surface.get_visible_range(start, end).into_iter().flatten();
                ids.any(|id| self.is_changed(surface[id].seq))
            }
            _ => false,
        };
        if self.plan.last_usage_seq == Some(event.seq) || covers_changed_node() {
            return PredictedChange::Unknown;
        }
        self.latest_line.clone().into()
    }

    fn apply_redacted_event(&mut self, event: &Event) {
        self.history.apply_event(event);
        // A command is redacted only when a later event shows that it opened a target turn.
        if !matches!(event.kind, Kind::CommandRun | Kind::CommandDone) {
            let precedes_redaction = self.redactor.redaction.changed_seqs.is_empty();
            self.prompt_search.search_event(
                event,
                precedes_redaction,
                &mut self.prompt_occurrences,
            );
        }
    }

    /// Adds the splices that keep the meter exact.
    pub fn finish_redaction(self) -> Result<MessageRedaction> {
        let (history, mut result) = (&self.history, self.redactor.redaction);
        let mut replacements: BTreeMap<Span, EventReplacement> =
            meter::plan_price_row_updates(history, &result.changed_seqs).into_iter().collect();
        replacements.extend(meter::plan_usage_reduction(history, self.plan.last_request_tokens));
        for (span, (line, is_redacted)) in self.metered_lines {
            if let Some(replacement) = replacements.get(&span) {
                let build_line = |event: &Event| replacement.build_line(event);
                let line = visit_line_as_event(&line, span, history.header.version, build_line)?;
                result.splices.replace_span(span, &line)?;
            } else if is_redacted {
                result.splices.replace_span(span, &line)?;
            }
        }
        let started_objects = self.redactor.tracker.started_objects;
        Ok(MessageRedaction {
            result,
            started_objects,
            prompt_occurrences: self.prompt_occurrences,
        })
    }
}

impl Fold for LogEraser<'_> {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        let ParsedLine::Event(event) = parsed_line else { return Ok(()) };
        let (span, version) = (event.line.span, event.version);
        let redacted_line = self.redactor.redact_event(event)?;
        match &redacted_line {
            Some(line) => {
                visit_line_as_event(line, span, version, |event| self.apply_redacted_event(event))?
            }
            None => self.apply_redacted_event(event),
        }
        if self.history.pending_price_row.is_some() || self.plan.last_usage_seq == Some(event.seq) {
            let line = redacted_line.clone().unwrap_or_else(|| event.line.bytes.into());
            self.metered_lines.insert(span, (line, redacted_line.is_some()));
        } else if let Some(line) = &redacted_line {
            self.redactor.redaction.splices.replace_span(span, line)?;
        }
        self.latest_line = redacted_line;
        Ok(())
    }
}

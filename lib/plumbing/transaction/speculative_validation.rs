//! Validates the result of an edit in the same pass that plans it.
//!
//! An operation predicts which lines it will change, and the checker receives the predicted lines.
//! The result is used only if the plan makes exactly those changes, so a misprediction costs one
//! extra pass. At a line without a prediction the checker stops, and later resumes from that
//! offset in the edited log.

use std::fs::File;

use crate::{
    codec::{
        Layout, Span,
        chunks::Source,
        splices::{Fingerprint, Splices},
    },
    edits::event_replacement::PredictedChange,
    error::Result,
    events::{
        Event, Header, ParseDepth, ParsedLine,
        reader::{self, Fold},
    },
    validation::Checker,
};

/// Predicts the change to an event from the planner's state up to and including that event.
pub type ChangePredictor<'a, F> = &'a (dyn Fn(&F, &Event) -> PredictedChange + Sync);

/// The checker state for a log with the predicted lines substituted.
pub struct SpeculativeResult {
    checker: Checker,
    predicted_splices: Fingerprint,
    /// The offset in the old text at which the checker stopped, or `None` if it reached the end.
    stop_offset: Option<u64>,
}

/// Passes the original lines to `planner`, and the lines from `predict_change` to a checker.
pub struct SpeculativeValidator<'a, F> {
    pub planner: F,
    pub speculative_result: SpeculativeResult,
    predict_change: ChangePredictor<'a, F>,
}

impl<'a, F> SpeculativeValidator<'a, F> {
    /// `header` is the replacement for `stored_header`.
    pub fn new(
        stored_header: &Header,
        header: Header,
        planner: F,
        predict_change: ChangePredictor<'a, F>,
    ) -> Self {
        let mut predicted_splices = Fingerprint::default();
        if header.line != stored_header.line {
            predicted_splices.add_splice(stored_header.get_span(), &header.get_line_with_newline());
        }
        let speculative_result = SpeculativeResult {
            checker: Checker::new(header),
            predicted_splices,
            stop_offset: None,
        };
        Self { planner, speculative_result, predict_change }
    }
}

impl<F: Fold> Fold for SpeculativeValidator<'_, F> {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        self.planner.visit_line(parsed_line)?;
        let SpeculativeResult { checker, predicted_splices, stop_offset: stop_offset @ None } =
            &mut self.speculative_result
        else {
            return Ok(());
        };
        let ParsedLine::Event(event) = parsed_line else { return checker.visit_line(parsed_line) };
        let span = event.line.span;
        match (self.predict_change)(&self.planner, event) {
            PredictedChange::Unchanged => checker.visit_line(parsed_line)?,
            PredictedChange::Unknown => *stop_offset = Some(span.start),
            PredictedChange::Line(line) => {
                let check_event =
                    |replacement: &Event| checker.visit_line(ParsedLine::Event(replacement));
                let bytes = line.strip_suffix(b"\n").unwrap_or_default();
                match Event::parse_and_visit(bytes, span, event.version, check_event) {
                    Ok(check_result) => {
                        check_result.map(|()| predicted_splices.add_splice(span, &line))?
                    }
                    Err(_) => *stop_offset = Some(span.start),
                }
            }
        }
        Ok(())
    }
}

/// A speculative result whose predictions match the actual splices up to where it stopped.
pub struct ConfirmedResult {
    checker: Checker,
    /// The offset in the new text at which validation must resume.
    resume_offset: Option<u64>,
}

impl SpeculativeResult {
    /// Returns `None` if the predicted changes differ from `splices`.
    pub fn confirm_prediction(self, splices: &Splices) -> Option<ConfirmedResult> {
        let Self { checker, predicted_splices: swaps, stop_offset } = self;
        let is_match = splices.compute_fingerprint_before(stop_offset.unwrap_or(u64::MAX)) == swaps;
        is_match.then(|| ConfirmedResult {
            checker,
            resume_offset: stop_offset.map(|offset| splices.map_offset(offset)),
        })
    }
}

impl ConfirmedResult {
    /// Validates the remainder of `file`, and returns the checker for the entire new log.
    pub fn complete_validation(self, file: &File, layout: &Layout) -> Result<Checker> {
        let Self { checker, resume_offset: Some(start) } = self else { return Ok(self.checker) };
        let remaining_range =
            layout.get_enclosing_range(Span { start, end: layout.end.text_offset });
        let source = Source::from_file_range(file, layout.is_compressed, remaining_range)?;
        let header = checker.history.header.clone();
        Ok(reader::resume_log(
            source,
            ParseDepth::Full,
            header,
            ResumedValidator { checker, start_offset: start },
        )?
        .fold
        .checker)
    }
}

/// Skips the lines before `start_offset`, which share a frame with the first unvalidated line.
struct ResumedValidator {
    checker: Checker,
    start_offset: u64,
}

impl Fold for ResumedValidator {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        if parsed_line.get_line().span.start < self.start_offset {
            Ok(())
        } else {
            self.checker.visit_line(parsed_line)
        }
    }
}

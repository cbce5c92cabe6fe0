//! A log with uncommitted changes. The types enforce this order of calls:
//!
//! 1. Any number of times: read the [`Draft`], and apply splices through that read's [`Revision`].
//! 2. Validate it, with lines to append. That returns a [`ValidatedLog`] unless the edit
//!    introduces an error.
//! 3. Pass that to a transaction, or print it.

use std::{
    fs::File,
    io::{self, Read, Seek},
    path::Path,
};

use tempfile::SpooledTempFile;

use super::{
    ValidatedLog,
    speculative_validation::{ChangePredictor, SpeculativeResult, SpeculativeValidator},
    working_copy::WorkingCopy,
};
use crate::{
    codec::{Layout, Span, TailState, chunks::Source, splices::Splices},
    edits::event_replacement::EventReplacement,
    error::{Result, fail},
    events::{
        Event, Header, ParseDepth, ParsedLine,
        reader::{self, Fold, FoldResult},
    },
    home::{
        Session,
        session::{self, SessionContext},
    },
    limits::MIB,
    model::History,
    validation::{Checker, Finding},
};

pub struct Draft {
    header: Header,
    working_copy: WorkingCopy,
    /// The cached checker state and layout of the current working copy.
    validation_result: Option<(Checker, Layout)>,
}

/// A handle that applies splices to the lines of one read, while their spans are valid.
pub struct Revision<'a> {
    draft: &'a mut Draft,
    layout: Layout,
    speculative_result: Option<SpeculativeResult>,
}

impl Draft {
    pub(super) fn new(mut file: File, target_path: Option<&Path>) -> Result<Self> {
        file.rewind()?;
        let header = session::read_header(&file)?;
        Ok(Self {
            header,
            working_copy: WorkingCopy::new(file, target_path.map(Into::into)),
            validation_result: None,
        })
    }

    /// Creates a draft that can be printed but not stored.
    pub fn from_text_file(file: File) -> Result<Self> {
        Self::new(file, None)
    }

    /// Like `from_text_file`, for the stored log of `session`. Does not acquire its lock.
    pub fn open_preview(session: &Session) -> Result<Self> {
        Self::from_text_file(File::open(&session.log_path).with_session_context(session)?)
            .with_session_context(session)
    }

    pub fn get_header(&self) -> &Header {
        &self.header
    }

    fn run_fold<F: Fold>(
        &mut self,
        depth: ParseDepth,
        create_fold: impl Fn(Header) -> F + Sync,
    ) -> Result<FoldResult<F>> {
        let fold_result = reader::read_log(
            Source::from_stored_file(&self.working_copy.file)?,
            depth,
            |header| Ok(create_fold(header)),
        )?;
        self.header = fold_result.header.clone();
        Ok(fold_result)
    }

    /// Reads the readable prefix of the log, regardless of its format version and validity.
    pub fn read_lenient<F: Fold>(
        &mut self,
        depth: ParseDepth,
        create_fold: impl Fn(Header) -> F + Sync,
    ) -> Result<(F, Revision<'_>)> {
        let FoldResult { fold, layout, .. } = self.run_fold(depth, create_fold)?;
        Ok((fold, Revision { draft: self, layout, speculative_result: None }))
    }

    /// Reads the log to plan an edit. Fails on corruption, an invalid line or a seq gap.
    pub fn read_strict<F: Fold>(
        &mut self,
        create_planner: impl Fn(Header) -> F + Sync,
        predict_change: ChangePredictor<F>,
    ) -> Result<(F, Revision<'_>)> {
        self.header.require_editable()?;
        let create_validator = |header: Header| {
            SpeculativeValidator::new(
                &header,
                header.clone(),
                create_planner(header.clone()),
                predict_change,
            )
        };
        let FoldResult { fold, layout, invalid_line_error, seq_gap_error, .. } =
            self.run_fold(ParseDepth::Full, create_validator)?;
        let tail_error =
            layout.describe_tail_error().filter(|_| layout.tail_state != TailState::Torn);
        if let Some(reason) = tail_error.or(invalid_line_error).or(seq_gap_error) {
            fail!(Refused, "cannot read the log to its end: {reason}; see dsh-fsck");
        }
        Ok((
            fold.planner,
            Revision { draft: self, layout, speculative_result: Some(fold.speculative_result) },
        ))
    }

    /// Sets `header`, and replaces each event for which `transform_event` returns a line,
    /// regardless of format version and validity. The observer fold receives the original lines.
    pub fn transform_events<F: Fold>(
        &mut self,
        header: Header,
        transform_event: &(dyn Fn(&Event) -> Option<Vec<u8>> + Sync),
        create_observer: impl Fn() -> F + Sync,
    ) -> Result<F> {
        let predict_change = |_: &TransformFold<F>, event: &Event| transform_event(event).into();
        let create_validator = |stored_header| {
            let transform_fold = TransformFold {
                transform_event,
                splices: Splices::default(),
                observer: create_observer(),
            };
            SpeculativeValidator::new(
                &stored_header,
                header.clone(),
                transform_fold,
                &predict_change,
            )
        };
        let FoldResult { fold, layout, .. } = self.run_fold(ParseDepth::Full, create_validator)?;
        let TransformFold { mut splices, observer, .. } = fold.planner;
        if header.line != self.header.line {
            splices.replace_span(self.header.get_span(), &header.get_line_with_newline())?;
        }
        self.header = header;
        Revision { draft: self, layout, speculative_result: Some(fold.speculative_result) }
            .apply_splices(splices)?;
        Ok(observer)
    }

    fn take_validation_result(&mut self) -> Result<(Checker, Layout)> {
        match self.validation_result.take() {
            Some(validation_result) => Ok(validation_result),
            None => self
                .run_fold(ParseDepth::Full, Checker::new)
                .map(|fold_result| (fold_result.fold, fold_result.layout)),
        }
    }

    /// Returns the history of the prefix that DSH would read.
    pub fn read_history_lenient(&mut self) -> Result<&History> {
        let validation_result = self.take_validation_result()?;
        Ok(&self.validation_result.insert(validation_result).0.history)
    }

    /// Returns the complete history, to plan an append. Fails if the surface cannot be computed.
    pub fn read_history(&mut self) -> Result<&History> {
        self.header.require_editable()?;
        let validation_result = self.take_validation_result()?;
        let (checker, layout) = self.validation_result.insert(validation_result);
        require_computable_surface(
            checker.list_findings(layout),
            self.working_copy.original.is_some(),
        )?;
        Ok(&checker.history)
    }

    /// Appends the complete lines of `appended`. Fails if the edit introduces an error.
    pub fn append_and_validate(self, appended: impl Read) -> Result<ValidatedLog> {
        let mut validated_log = self.append_and_validate_except(appended, |_| true)?;
        if validated_log.is_changed() {
            require_computable_surface(validated_log.list_findings(), true)?;
            validated_log.require_no_new_error()?;
            validated_log.require_no_new_meter_underflow()?;
        }
        Ok(validated_log)
    }

    /// Validates without appending. No finding causes an error: the caller must evaluate them.
    pub fn validate_lenient(self) -> Result<ValidatedLog> {
        self.append_and_validate_except(io::empty(), |_| true)
    }

    /// Like `append_and_validate`, for a log that may be invalid. Allows `is_tolerated` findings.
    pub fn append_and_validate_except(
        mut self,
        mut lines: impl Read,
        is_tolerated: impl Fn(&Finding) -> bool,
    ) -> Result<ValidatedLog> {
        let (mut checker, layout) = self.take_validation_result()?;
        let mut appended = SpooledTempFile::new(4 * MIB);
        let has_appended = io::copy(&mut lines, &mut appended)? > 0;
        if has_appended {
            appended.rewind()?;
            let source = Source::from_verbatim_text(&mut appended);
            let fold_result =
                reader::resume_log(source, ParseDepth::Full, self.header.clone(), checker)?;
            if fold_result.layout.tail_state != TailState::Clean {
                fail!(Refused, "the last line to append has no line feed");
            }
            checker = fold_result.fold;
        }
        let validated_log = ValidatedLog {
            working_copy: self.working_copy,
            layout,
            checker,
            appended: has_appended.then_some(appended),
        };
        require_computable_surface(
            validated_log
                .list_findings()
                .into_iter()
                .filter(|finding| !is_tolerated(finding))
                .collect(),
            true,
        )?;
        Ok(validated_log)
    }
}

struct TransformFold<'a, F> {
    transform_event: &'a (dyn Fn(&Event) -> Option<Vec<u8>> + Sync),
    splices: Splices,
    observer: F,
}

impl<F: Fold> Fold for TransformFold<'_, F> {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        if let Some(line) = parsed_line.get_event().and_then(self.transform_event) {
            self.splices.replace_span(parsed_line.get_line().span, &line)?;
        }
        self.observer.visit_line(parsed_line)
    }
}

fn require_computable_surface(findings: Vec<Finding>, is_changed: bool) -> Result<()> {
    let Some(Finding { message, obscures_surface, .. }) =
        findings.into_iter().find(Finding::blocks_edits)
    else {
        return Ok(());
    };
    if obscures_surface {
        fail!(
            Refused,
            "cannot compute which messages the model sees: {message}; upgrade dsh-plumbing"
        );
    }
    let log_description = if is_changed { "the result" } else { "the log" };
    fail!(
        Refused,
        "DSH would not load {log_description} completely: {message}; try dsh-fsck --repair"
    )
}

impl Revision<'_> {
    pub fn get_layout(&self) -> &Layout {
        &self.layout
    }

    /// Runs another fold over the same lines.
    pub fn reread_log<F: Fold>(
        &self,
        depth: ParseDepth,
        create_fold: impl Fn(Header) -> F + Sync,
    ) -> Result<F> {
        reader::read_log(
            Source::from_stored_file(&self.draft.working_copy.file)?,
            depth,
            |header| Ok(create_fold(header)),
        )
        .map(|fold_result| fold_result.fold)
    }

    /// Calls `visit` with the index and the event of each of `spans`.
    pub fn read_events_at(
        &self,
        spans: &[Span],
        visit: impl FnMut(usize, &Event) -> Result<()> + Send,
    ) -> Result<()> {
        let Draft { working_copy, header, .. } = &*self.draft;
        reader::read_events_at(&working_copy.file, &self.layout, header.version, spans, visit)
    }

    /// Replaces the event at each of `spans` with the line that `transform_event` returns.
    pub fn replace_events(
        self,
        spans: &[Span],
        mut transform_event: impl FnMut(usize, &Event) -> Result<Vec<u8>> + Send,
    ) -> Result<()> {
        let mut splices = Splices::default();
        self.read_events_at(spans, |index, event| {
            Ok(splices.replace_span(spans[index], &transform_event(index, event)?)?)
        })?;
        self.apply_splices(splices)
    }

    /// Like `replace_events`, for the `replacements` of a plan, in any order.
    pub fn apply_replacements(self, mut replacements: Vec<(Span, EventReplacement)>) -> Result<()> {
        replacements.sort_by_key(|&(span, _)| span);
        let spans: Vec<_> = replacements.iter().map(|&(span, _)| span).collect();
        self.replace_events(&spans, |index, event| Ok(replacements[index].1.build_line(event)))
    }

    /// Leaves the working copy unchanged if `splices` is empty.
    pub fn apply_splices(self, splices: Splices) -> Result<()> {
        let needs_copy = !splices.is_empty();
        self.finish_revision(splices, needs_copy)
    }

    /// Copies the log even if `splices` is empty, which removes a torn or zero-filled tail.
    pub fn rewrite_log(self, splices: Splices) -> Result<()> {
        self.finish_revision(splices, true)
    }

    fn finish_revision(self, splices: Splices, needs_copy: bool) -> Result<()> {
        let Self { draft, mut layout, speculative_result } = self;
        let confirmed_result = speculative_result
            .and_then(|confirmed_result| confirmed_result.confirm_prediction(&splices));
        if needs_copy {
            layout = draft.working_copy.apply_splices(&layout, splices)?;
        }
        let checker = confirmed_result
            .map(|confirmed_result| {
                confirmed_result.complete_validation(&draft.working_copy.file, &layout)
            })
            .transpose()?;
        draft.validation_result = checker.map(|checker| (checker, layout));
        Ok(())
    }
}

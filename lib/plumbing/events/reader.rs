//! Passes the lines of one log, or of several concatenated logs, to a [`Fold`].

use std::fs::File;

use super::{Event, Header, ParseDepth, ParsedLine};
use crate::{
    codec::{
        Layout, Span,
        chunks::Source,
        json::Json,
        lines::{self, Line},
        span_reader,
    },
    error::{Cause, Error, Result, fail},
    limits,
};

/// An accumulator that visits the lines of one log in order.
pub trait Fold: Send {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()>;
}

impl Fold for () {
    fn visit_line(&mut self, _: ParsedLine) -> Result<()> {
        Ok(())
    }
}

/// The result of reading a log to its end.
pub struct FoldResult<F> {
    pub header: Header,
    pub fold: F,
    pub layout: Layout,
    /// The log's span in the text, which may also contain other logs.
    pub span: Span,
    /// Describes the first line that is not an event.
    pub invalid_line_error: Option<String>,
    /// Describes the first event with an unexpected seq.
    pub seq_gap_error: Option<String>,
}

/// Reads exactly one log.
pub fn read_log<F: Fold>(
    source: Source,
    depth: ParseDepth,
    mut create_fold: impl FnMut(Header) -> Result<F> + Send,
) -> Result<FoldResult<F>> {
    let is_lenient = source.is_lenient;
    let mut log = None;
    let mut visit = |line: Line| match &mut log {
        None => {
            log = Some(FoldState::from_header_line(line, &mut create_fold)?);
            Ok(())
        }
        Some(_) if is_lenient && is_header_line(line) => {
            fail!(Refused, "line {} starts a second log; pass one log at a time", line.line_number)
        }
        Some(log) => log.process_line(line),
    };
    let layout = lines::read_lines(source, &|line| depth.needs_parsing(line), &mut visit)?;
    log.ok_or_else(|| build_missing_header_error(&layout)).map(|log| log.finish_fold(layout))
}

/// Reads concatenated logs. An unreadable log is passed to `finish_log` and does not stop the rest.
pub fn read_logs<F: Fold>(
    source: Source,
    depth: ParseDepth,
    mut create_fold: impl FnMut(Header) -> Result<F> + Send,
    mut finish_log: impl FnMut(Result<FoldResult<F>>) -> Result<()> + Send,
) -> Result<()> {
    let mut log: Option<Result<FoldState<F>>> = None;
    let mut visit = |line: Line| {
        if log.is_none() || is_header_line(line) {
            if let Some(finished_log) = log.take() {
                finish_log(finished_log.map(|log| log.finish_fold(Layout::default())))?;
            }
            log = Some(FoldState::from_header_line(line, &mut create_fold));
        } else if let Some(Ok(log)) = &mut log {
            log.process_line(line)?;
        }
        Ok(())
    };
    let layout = lines::read_lines(source, &|line| depth.needs_parsing(line), &mut visit)?;
    match log {
        None => finish_log(Err(build_missing_header_error(&layout))),
        Some(log) => finish_log(log.map(|log| log.finish_fold(layout))),
    }
}

/// Continues `fold` from a `source` that starts in the middle of a log.
pub fn resume_log<F: Fold>(
    source: Source,
    depth: ParseDepth,
    header: Header,
    fold: F,
) -> Result<FoldResult<F>> {
    let mut log = FoldState::new(header, fold);
    let layout = lines::read_lines(source, &|line| depth.needs_parsing(line), &mut |line| {
        log.process_line(line)
    })?;
    Ok(FoldResult { seq_gap_error: None, ..log.finish_fold(layout) })
}

/// Reads the events at `spans` of a log with a known `layout`, in the order of `spans`.
pub fn read_events_at(
    file: &File,
    layout: &Layout,
    version: u64,
    spans: &[Span],
    mut visit: impl FnMut(usize, &Event) -> Result<()> + Send,
) -> Result<()> {
    span_reader::read_spans(file, layout, spans, &mut |index, line| {
        Event::parse_and_visit(line, spans[index], version, |event| visit(index, event))
            .unwrap_or_else(|error| fail!(Refused, "a line {error}; see dsh-fsck"))
    })
}

fn is_header_line(line: Line) -> bool {
    Header::is_header(line.json.unwrap_or(Json::MISSING))
}

fn build_missing_header_error(layout: &Layout) -> Error {
    let reason = match layout.describe_tail_error() {
        Some(_) if !layout.is_compressed => "the first line has no line feed".into(),
        tail_error => tail_error.unwrap_or_else(|| "the input is empty".into()),
    };
    Error::new(Cause::Refused, format!("the log has no header: {reason}"))
}

struct FoldState<F> {
    log: FoldResult<F>,
    next_seq: u64,
    invalid_line_count: u64,
}

impl<F: Fold> FoldState<F> {
    fn new(header: Header, fold: F) -> Self {
        let log = FoldResult {
            header,
            fold,
            layout: Layout::default(),
            span: Span::default(),
            invalid_line_error: None,
            seq_gap_error: None,
        };
        Self { log, next_seq: 0, invalid_line_count: 0 }
    }

    fn from_header_line(
        line: Line,
        create_fold: &mut impl FnMut(Header) -> Result<F>,
    ) -> Result<Self> {
        let header = Header::parse(line.bytes)?;
        header.require_readable()?;
        let mut state = Self::new(header.clone(), create_fold(header)?);
        state.log.span = line.span;
        Ok(state)
    }

    fn process_line(&mut self, line: Line) -> Result<()> {
        let line_number = line.line_number;
        self.log.span.end = line.span.end;
        if self.invalid_line_count > limits::MAX_INVALID_LINES {
            let limit = limits::MAX_INVALID_LINES;
            fail!(Limit, "line {line_number} exceeds the limit of {limit} bad or repeated lines");
        }
        match &Event::parse(line, self.log.header.version) {
            Ok(event) => {
                let (seq, expected_seq) = (event.seq, self.next_seq);
                if seq != expected_seq {
                    self.invalid_line_count += u64::from(seq < expected_seq);
                    let describe_gap =
                        || format!("line {line_number} has seq {seq}, expected {expected_seq}");
                    self.log.seq_gap_error.get_or_insert_with(describe_gap);
                }
                self.next_seq = event.next_seq;
                self.log.fold.visit_line(ParsedLine::Event(event))
            }
            Err(reason) => {
                self.invalid_line_count += 1;
                self.log
                    .invalid_line_error
                    .get_or_insert_with(|| format!("line {line_number} {reason}"));
                self.log.fold.visit_line(ParsedLine::Invalid(&line, reason))
            }
        }
    }

    fn finish_fold(self, layout: Layout) -> FoldResult<F> {
        FoldResult { layout, ..self.log }
    }
}

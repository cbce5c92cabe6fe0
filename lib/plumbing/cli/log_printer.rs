//! Prints events as stored lines, as a transcript, or as Markdown.

pub mod search_results;

use std::collections::HashMap;

use super::{CommandContext, format, markdown, output::serialize_record, progress, transcript};
use crate::{
    codec::{Span, json::make_well_formed, lines::Line},
    error::{Result, fail},
    events::{Event, Header, ParseDepth, reader::FoldResult},
    home::Session,
    model::{
        History, turn_list,
        turns::{TurnState, Visibility, compute_turn_summaries, compute_visibilities},
    },
    ops::{
        LogView,
        cat::{LineFilter, LineSelector, hidden_text::HiddenTextFilter},
        follow::follow_log,
        log_input::{Input, add_input_context},
        squash,
        trace::{self, DeletionRecord},
    },
};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum OutputFormat {
    #[default]
    Lines,
    /// Only the messages that the model sees, in surface order.
    Surface,
    Markdown {
        full: bool,
        redact_secrets: bool,
    },
    /// Like `Lines`, and then each line as it is appended.
    Follow,
}

pub fn print_logs(
    context: &CommandContext,
    filter: &LineFilter,
    format: OutputFormat,
) -> Result<()> {
    let inputs = context.resolve_inputs()?;
    let as_text = context.out.is_text;
    let mut max_turn = None;
    let build_input_filter =
        |input: &Input| match input.turns.is_empty() || !filter.turns.is_empty() {
            true => filter.clone(),
            false => filter.with_turns(input.turns.clone()),
        };
    let create_printer = |filter| LogPrinter {
        context,
        filter,
        as_text,
        hidden_labels: HashMap::new(),
        hidden_text: HiddenTextFilter::default(),
    };
    // A complete log must remain valid input for the other commands, so it is never filtered.
    let omits_hidden_text = |input: &Input| {
        context.omits_hidden_text()
            && (as_text || format == OutputFormat::Surface || !build_input_filter(input).is_empty())
    };
    if format == OutputFormat::Follow {
        let [input] = &inputs[..] else { fail!(Usage, "--follow takes one SESSION") };
        let mut printer = create_printer(filter.clone());
        if let Some(session) = input.session.as_ref().filter(|_| input.is_stored) {
            if omits_hidden_text(input) {
                context.read_logs(
                    inputs.clone(),
                    trace::build_read_plan(),
                    &mut |log_view, _| {
                        printer.hidden_text = HiddenTextFilter::from_log(&log_view?)?;
                        Ok(())
                    },
                )?;
            }
            return printer.follow_log(session);
        } else if !omits_hidden_text(input) {
            return printer.print_lines(input).map(drop);
        }
    }
    if format == OutputFormat::Lines && !as_text && !inputs.iter().any(omits_hidden_text) {
        for input in &inputs {
            let print_result = create_printer(build_input_filter(input))
                .print_lines(input)
                .map(|last_turn| max_turn = max_turn.max(last_turn));
            context.diagnostics.report_and_continue(
                print_result.map_err(|error| add_input_context(input.session.as_ref(), error)),
            )?;
        }
    } else {
        context.read_logs(inputs, trace::build_read_plan(), &mut |log_view, input| {
            let log_view = log_view?;
            let mut printer = create_printer(build_input_filter(input));
            if omits_hidden_text(input)
                || matches!(format, OutputFormat::Markdown { .. }) && !context.flags.include_hidden
            {
                printer.hidden_text = HiddenTextFilter::from_log(&log_view)?;
            }
            match format {
                OutputFormat::Markdown { full, redact_secrets } => {
                    let LogPrinter { filter, hidden_text, .. } = &printer;
                    let export = markdown::Export { filter, hidden_text, full, redact_secrets };
                    export.print_conversation(context, &log_view)?
                }
                OutputFormat::Surface => printer.print_surface(&log_view)?,
                _ => printer.print_transcript(&log_view)?,
            }
            max_turn = max_turn.max(Some(log_view.get_last_turn()));
            // In a piped log, a seq gap may come from an upstream filter, not from corruption.
            let gap = log_view
                .result
                .seq_gap_error
                .filter(|_| input.is_stored || format == OutputFormat::Surface);
            context.diagnostics.report_read_errors(
                input.session.as_ref(),
                &FoldResult { seq_gap_error: gap, ..log_view.result },
            );
            Ok(())
        })?;
    }
    context.require_turns(&filter.turns, max_turn)
}

pub fn print_squashed_log(context: &CommandContext) -> Result<()> {
    let inputs = context.resolve_inputs()?;
    if inputs.len() > 1 {
        fail!(Usage, "--squash takes one SESSION, got {}", inputs.len());
    }
    context.for_each_log(inputs, squash::build_read_plan(), &mut |log_view, _| {
        let mut text = squash::squash_log(log_view)?;
        context.out.with_writer(|out| std::io::copy(&mut text, out).map(drop))
    })
}

struct LogPrinter<'a> {
    context: &'a CommandContext,
    filter: LineFilter,
    as_text: bool,
    /// The labels of hidden turns and messages, keyed by the seq of a turn start or of a message.
    hidden_labels: HashMap<u64, &'static str>,
    hidden_text: HiddenTextFilter,
}

impl LogPrinter<'_> {
    /// Returns the number of the last turn, or `None` if turns were not counted.
    fn print_lines(&self, input: &Input) -> Result<Option<u64>> {
        let session = input.session.as_ref();
        let mut last_turn = None;
        let mut finish_log = |mut fold_result: FoldResult<LineSelector>| {
            last_turn = last_turn.max(Some(fold_result.fold.finish_selection()?));
            self.context.diagnostics.report_read_errors(
                session,
                &FoldResult {
                    seq_gap_error: fold_result.seq_gap_error.filter(|_| input.is_stored),
                    ..fold_result
                },
            );
            Ok(())
        };
        if self.filter.is_empty()
            && let Some(layout) =
                input.copy_stored_text(|text| self.context.out.write_bytes(text))?
        {
            self.context.diagnostics.report_tail_error(session, &layout);
            return Ok(None);
        }
        input.fold_logs(
            self.get_parse_depth(),
            |header| self.start_log(header),
            |result| {
                self.context.diagnostics.report_and_continue(
                    result
                        .and_then(&mut finish_log)
                        .map_err(|error| add_input_context(session, error)),
                )
            },
        )?;
        Ok(last_turn)
    }

    fn follow_log(&self, session: &Session) -> Result<()> {
        progress::stop_reporting();
        let corrupt_layout = follow_log(
            session,
            self.get_parse_depth(),
            |header| self.start_log(header),
            || self.context.out.flush(),
        )?;
        corrupt_layout
            .inspect(|layout| self.context.diagnostics.report_tail_error(Some(session), layout));
        Ok(())
    }

    fn print_transcript(&mut self, log_view: &LogView<History>) -> Result<()> {
        let history = &log_view.result.fold;
        let hidden_nodes = history
            .surface
            .iter_nodes()
            .zip(compute_visibilities(&history.surface))
            .filter(|entry| entry.1 == Visibility::Hidden);
        self.hidden_labels.extend(hidden_nodes.map(|((_, node), _)| (node.seq, " (hidden)")));
        for (turn, summary) in history.turns.iter().zip(compute_turn_summaries(history)) {
            let label = match summary.get_state() {
                TurnState::Hidden => " (hidden)",
                TurnState::PartlyHidden => " (partly hidden)",
                _ => continue,
            };
            self.hidden_labels.insert(turn.start_seq, label);
        }
        log_view
            .reread_log(self.get_parse_depth(), |header| self.start_log(header))?
            .finish_selection()
            .map(drop)
    }

    fn print_surface(&self, log_view: &LogView<History>) -> Result<()> {
        let (history, filter) = (&log_view.result.fold, &self.filter);
        let selected_nodes = history.surface.iter_visible().map(|(_, node)| node).filter(|node| {
            filter.matches_turn(
                history.turns.get_turn_number(node.turn_index),
                log_view.get_last_turn(),
            ) && filter.matches_type(node.role.get_event_type())
        });
        let spans: Vec<_> = selected_nodes.map(|node| node.span).collect();
        self.print_header(&history.header)?;
        log_view.read_lines_at(&spans, |line| self.print_event(line, None, history.header.version))
    }

    fn get_parse_depth(&self) -> ParseDepth<'static> {
        if self.as_text && self.filter.is_empty() {
            ParseDepth::Full
        } else {
            self.filter.get_parse_depth()
        }
    }

    fn start_log(&self, header: Header) -> Result<LineSelector<'_>> {
        self.print_header(&header)?;
        Ok(LineSelector::new(
            &self.filter,
            Box::new(move |bytes, line| self.print_event(bytes, line, header.version)),
        ))
    }

    fn print_header(&self, header: &Header) -> Result<()> {
        if !self.as_text {
            return self.context.out.write_line(&header.line);
        }
        let title = format!(
            "session {} (format v{})",
            format::escape_single_line(&header.id),
            header.version
        );
        self.context.out.write_line(format!("{title}\n").as_bytes())
    }

    fn print_event(&self, bytes: &[u8], line: Option<&Line>, version: u64) -> Result<()> {
        if !self.as_text && self.hidden_text.is_empty() {
            return self.context.out.write_line(bytes);
        }
        let write_text = |event: &Event| {
            let label = self.hidden_labels.get(&event.seq).copied().unwrap_or_default();
            self.context.out.with_writer(|out| {
                transcript::write_event(out, event, label, self.filter.has_types())
            })
        };
        let write_event = |event: &Event| match self.hidden_text.filter_line(event.seq, bytes) {
            None => Ok(()),
            Some(line) if !self.as_text => self.context.out.write_line(line),
            Some(line) if std::ptr::eq(line, bytes) => write_text(event),
            Some(line) => {
                Event::parse_and_visit(line, Span::default(), version, write_text).unwrap_or(Ok(()))
            }
        };
        match line.filter(|line| line.json.is_ok_and(|json| json.exists())) {
            Some(&line) => Event::parse(line, version).map_or(Ok(()), |event| write_event(&event)),
            None => Event::parse_and_visit(bytes, Span::default(), version, write_event)
                .unwrap_or(Ok(())),
        }
    }
}

/// Prints `deletions` with their events. Streams them, because one deletion can span a whole log.
pub fn print_deletions_with_events(
    context: &CommandContext,
    log_view: &LogView<History>,
    deletions: &[DeletionRecord],
) -> Result<()> {
    let out = &context.out;
    let source = log_view.get_source();
    let mut printed_count = 0;
    log_view.for_each_event(deletions, usize::MAX, |index, event| {
        let deletion = &deletions[index];
        let is_first = printed_count == 0;
        let is_last = printed_count + 1 == deletion.spans.len();
        printed_count = if is_last { 0 } else { printed_count + 1 };
        if out.is_text {
            if is_first {
                let session = source.get_display_name();
                let turns = turn_list::format_turn_label(&deletion.turns);
                let heading = format!(
                    "=== {session}, {turns}: {} at seq {} ===",
                    deletion.action, deletion.seq
                );
                out.write_line(format!("{}\n", format::escape_single_line(&heading)).as_bytes())?;
            }
            return out.with_writer(|out| transcript::write_event(out, event, "", false));
        }
        if is_first {
            let record = serialize_record("deletion", &source, deletion)?;
            out.write_bytes(&[&record[..record.len() - 1], br#","events":["#].concat())?;
        }
        out.write_bytes(make_well_formed(event.line.bytes.trim_ascii()).as_bytes())?;
        out.write_bytes(if is_last { b"]}\n" } else { b"," })
    })
}

//! Resolves the inputs of dsh-grep, and prints its matches and secrets.

use std::{
    collections::HashMap,
    ffi::OsString,
    io::{IsTerminal, stdin},
    path::PathBuf,
};

use serde::Serialize;

use crate::{
    cli::{CommandContext, TextRecord, format, table::ShortIds},
    error::{Result, fail},
    ops::{
        Home, LogView, RecordSource, Visibility,
        grep::{
            MatchCollector, MatchRecord, Query, ReportedEvents, SessionFilter, list_trash_logs,
            secrets,
        },
        log_input::Input,
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TrashMode {
    Exclude,
    /// Also searches the trash items of the selected sessions.
    Include,
    /// Searches the trash instead of the sessions, unless `--all` is given.
    Select,
}

pub struct SearchInputs {
    inputs: Vec<Input>,
    /// The home of each log that is in a trash.
    trash_homes: HashMap<PathBuf, Home>,
    is_whole_home: bool,
}

/// A record with the field `trash` if its log is in the trash.
#[derive(Serialize)]
struct LocatedRecord<R> {
    #[serde(flatten)]
    record: R,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    trash: bool,
}

impl SearchInputs {
    pub fn resolve_inputs(
        context: &CommandContext,
        operands: &[OsString],
        filter: &SessionFilter,
        trash_mode: TrashMode,
    ) -> Result<Self> {
        let flags = &context.flags;
        let has_selection = !operands.is_empty() || flags.stdin;
        if trash_mode == TrashMode::Select && has_selection {
            fail!(Usage, "--trash takes no SESSION and no --stdin");
        }
        let is_whole_home = flags.all_sessions
            || !has_selection && (trash_mode == TrashMode::Select || stdin().is_terminal());
        let mut inputs = match trash_mode == TrashMode::Select && !flags.all_sessions {
            true => Vec::new(),
            false => context.resolve_inputs_from(operands, is_whole_home)?,
        };
        // For each home, the ids whose trash items are searched, or `None` for all items.
        let mut selections = HashMap::<Home, Option<Vec<String>>>::new();
        if trash_mode != TrashMode::Exclude && is_whole_home {
            selections.insert(context.resolver.find_home()?, None);
        } else if trash_mode == TrashMode::Include {
            for session in inputs.iter().filter_map(|input| input.session.as_ref()) {
                if let Some(home) = session.get_home() {
                    selections
                        .entry(home.clone())
                        .or_default()
                        .get_or_insert_default()
                        .push(session.get_id());
                }
            }
        }
        let mut trash_homes = HashMap::new();
        for (home, ids) in selections {
            for (id, log) in list_trash_logs(
                &home,
                trash_mode != TrashMode::Include && context.omits_hidden_text(),
            )? {
                if ids.as_ref().is_none_or(|ids| ids.contains(&id)) {
                    trash_homes.insert(log.log_path.clone(), home.clone());
                    inputs.push(Input::new(Some(log), true));
                }
            }
        }
        inputs.retain(|input| {
            input.session.as_ref().is_none_or(|session| filter.should_read(session))
        });
        crate::cli::progress::track_inputs(&inputs);
        Ok(Self { inputs, trash_homes, is_whole_home })
    }

    /// Returns the source of `log_view`, and whether it is in the trash.
    fn locate_log<F>(&self, log_view: &LogView<F>) -> (RecordSource, bool) {
        match log_view.session.as_ref().and_then(|session| self.trash_homes.get(&session.log_path))
        {
            Some(home) => (log_view.get_trash_source(home), true),
            None => (log_view.get_source(), false),
        }
    }
}

/// Prints the likely secrets of `inputs`, masked. Returns whether there are any.
pub fn print_secrets(context: &CommandContext, inputs: &SearchInputs) -> Result<bool> {
    let mut has_secret = false;
    context.for_each_log(
        inputs.inputs.clone(),
        secrets::build_read_plan(),
        &mut |log_view, _| {
            let records = log_view.take_secret_records();
            has_secret |= !records.is_empty();
            let (source, trash) = inputs.locate_log(log_view);
            records.iter().try_for_each(|record| {
                context.out.print_record(
                    "secret",
                    &source,
                    &LocatedRecord { record, trash },
                    || {
                        TextRecord::Row(vec![
                            ("SESSION", source.get_display_name().into()),
                            ("WHERE", if trash { "trash" } else { "log" }.into()),
                            ("TURN", format::format_value(record.turn)),
                            ("MATCHES", record.match_count.to_string()),
                            ("RULE", record.rule.into()),
                            ("SECRET", record.masked.clone()),
                        ])
                    },
                )
            })
        },
    )?;
    Ok(has_secret)
}

/// Prints the matches of `query`, or with `list_sessions` their sessions. Returns whether any exist.
pub fn print_matches(
    context: &CommandContext,
    inputs: &SearchInputs,
    query: &Query,
    list_sessions: bool,
) -> Result<bool> {
    let short_ids = context.build_short_ids();
    let mut printer =
        MatchPrinter { context, query, inputs, list_sessions, short_ids, has_match: false };
    let (mut reported_events, mut forks) = (ReportedEvents::default(), Vec::new());
    let mut print_new_matches = |log_view: &mut LogView<MatchCollector>| {
        if inputs.is_whole_home {
            log_view.drop_repeated_matches(&mut reported_events);
        }
        printer.print_log(log_view)
    };
    // A fork with inherited matches is read again after every older session, its origin included.
    context.read_logs(inputs.inputs.clone(), query.build_read_plan(), &mut |log_view, input| {
        let mut log_view = log_view?;
        if inputs.is_whole_home && log_view.has_inherited_match() {
            forks.push((log_view.result.header.created_at, input.clone()));
        } else {
            print_new_matches(&mut log_view)?;
            context.diagnostics.report_read_errors(log_view.session.as_ref(), &log_view.result);
        }
        Ok(())
    })?;
    forks.sort_by_key(|(created_at, _)| *created_at);
    let forks = forks.into_iter().map(|(_, input)| input).collect();
    context.for_each_log(forks, query.build_read_plan(), &mut |log_view, _| {
        print_new_matches(log_view)
    })?;
    Ok(printer.has_match)
}

struct MatchPrinter<'a> {
    context: &'a CommandContext,
    query: &'a Query,
    inputs: &'a SearchInputs,
    list_sessions: bool,
    short_ids: ShortIds,
    has_match: bool,
}

impl MatchPrinter<'_> {
    fn print_log(&mut self, log_view: &mut LogView<MatchCollector>) -> Result<()> {
        let Some(summary) = log_view.build_summary() else { return Ok(()) };
        let (out, (source, trash)) = (&self.context.out, self.inputs.locate_log(log_view));
        let project = format::format_project_name(summary.cwd);
        let date = format::format_date(summary.time);
        let title = format::format_value(summary.title) + if trash { " (trash)" } else { "" };
        let is_first_log = !std::mem::replace(&mut self.has_match, true);
        if self.list_sessions {
            let cells = vec![
                ("SESSION", source.get_display_name().into()),
                ("DATE", date),
                ("IN", project),
                ("LINES", summary.matches.to_string()),
                ("TITLE", title),
            ];
            let record = LocatedRecord { record: summary, trash };
            return out.print_record("session", &source, &record, || TextRecord::Row(cells));
        } else if out.is_text {
            (!is_first_log).then(|| out.write_line(b"")).transpose()?;
            let id =
                format::escape_single_line(self.short_ids.shorten_id(source.get_display_name()));
            let details = format!("  {date}  {project}  {title}");
            out.print_colored_line(&[("35", &id), ("", &format::escape_single_line(&details))])?;
        }
        let mut is_first_match = true;
        log_view.for_each_match(&mut |record| match out.is_text {
            true => self.print_match(record, std::mem::take(&mut is_first_match)),
            false => out.print_record("match", &source, &LocatedRecord { record, trash }, || {
                TextRecord::Lines(Vec::new())
            }),
        })?;
        out.flush()
    }

    /// Prints `record` with ripgrep's separators, and its colors for the turn and the matches.
    fn print_match(&self, record: &MatchRecord, is_first: bool) -> Result<()> {
        let (out, text) = (&self.context.out, record.text);
        let label = if record.state == Visibility::Hidden { " (hidden)" } else { "" };
        let turn = format::format_value(record.turn);
        let [match_prefix, context_prefix] = [':', '-'].map(|separator| {
            format!("{separator}{}{label}{separator} ", format::format_value(record.role))
        });
        let mut segments = vec![("32", &*turn), ("", &match_prefix)];
        if self.query.only_matching {
            segments.push(("1;31", &text.matched_text));
            return out.print_colored_line(&segments);
        }
        let print_context = |lines: &Option<Vec<String>>| {
            lines.iter().flatten().try_for_each(|line| {
                out.print_colored_line(&[("32", &turn), ("", &context_prefix), ("", line)])
            })
        };
        if record.starts_group && !is_first {
            out.write_line(b"--")?;
        }
        print_context(&text.before)?;
        let mut copied_bytes = 0;
        for range in self
            .query
            .matcher
            .find_match_ranges(&text.line)
            .into_iter()
            .filter(|range| !range.is_empty())
        {
            segments.extend([
                ("", &text.line[copied_bytes..range.start]),
                ("1;31", &text.line[range.clone()]),
            ]);
            copied_bytes = range.end;
        }
        segments.push(("", &text.line[copied_bytes..]));
        out.print_colored_line(&segments)?;
        print_context(&text.after)
    }
}

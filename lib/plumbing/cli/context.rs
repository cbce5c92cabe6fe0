//! The parts of a running command: its flags, input, output, diagnostics and transactions.

use std::{
    env,
    io::{self, IsTerminal, Stdin},
    process::ExitCode,
    sync::Arc,
};

use super::{
    Flags, diagnostics::Diagnostics, output::Output, progress, receipts::OutcomeSummary,
    resolver::SessionResolver, table::ShortIds,
};
use crate::{
    error::{Cause, Result, fail},
    home::Home,
    ops::TransactionRunner,
};

pub struct CommandContext {
    pub flags: Flags,
    pub resolver: SessionResolver,
    pub out: Arc<Output>,
    pub diagnostics: Diagnostics,
    pub runner: TransactionRunner,
    pub(super) outcome_summary: OutcomeSummary,
}

impl CommandContext {
    pub(super) fn new(flags: Flags) -> Self {
        progress::start_reporting(flags.command_name);
        // Only text has colors, so `--color always` selects it for a pager.
        let mut out =
            Output::new(flags.text_override.or(flags.color_override.filter(|&is_on| is_on)));
        out.has_color = flags.color_override.unwrap_or(out.has_color);
        let out = Arc::new(out);
        Self {
            resolver: SessionResolver::new(flags.home.clone(), flags.root.clone()),
            diagnostics: Diagnostics::new(&flags, out.clone()),
            runner: TransactionRunner::new(flags.command_name, flags.dry_run, flags.wait_timeout),
            outcome_summary: OutcomeSummary::default(),
            out,
            flags,
        }
    }

    /// Returns the unique id prefixes of the default home's sessions, for text output.
    pub fn build_short_ids(&self) -> ShortIds {
        let index = self
            .out
            .is_text
            .then(|| self.resolver.load_index(&self.resolver.find_home().ok()?).ok())
            .flatten();
        ShortIds::from_ids(index.iter().flat_map(|index| index.list_session_ids()))
    }

    /// Whether the model reads the output and has not passed `--include-hidden`, so that the output
    /// must omit hidden text.
    pub fn omits_hidden_text(&self) -> bool {
        !self.flags.include_hidden
            && (self.flags.operands.iter().any(|operand| operand == "@")
                || env::var_os("DSH_SESSION_ID").is_some_and(|id| !id.is_empty()))
    }

    /// Prints `summary` after any buffered table. Does nothing if the output is NDJSON.
    pub fn print_summary(&self, summary: &str) -> Result<()> {
        if self.out.is_text {
            self.flush_table().and_then(|()| self.out.write_line(summary.as_bytes()))
        } else {
            Ok(())
        }
    }

    /// Prints the buffered table, whose column widths depend on all of its rows.
    fn flush_table(&self) -> Result<()> {
        let table = std::mem::take(&mut *self.out.table.lock().unwrap());
        let has_multiple_inputs =
            self.flags.all_sessions || self.flags.stdin || self.flags.operands.len() > 1;
        let list_ids = |home: &Home| {
            self.resolver
                .load_index(home)
                .map(|index| index.list_session_ids().collect())
                .unwrap_or_default()
        };
        table
            .format_lines(has_multiple_inputs, &list_ids)
            .iter()
            .try_for_each(|line| self.out.write_line(line.as_bytes()))
    }

    /// Returns stdin, or a usage error if it is a terminal.
    pub fn require_piped_stdin(&self) -> Result<Stdin> {
        if io::stdin().is_terminal() {
            fail!(Usage, "missing input: pass a SESSION, or pipe the input to stdin");
        }
        Ok(io::stdin())
    }

    pub(super) fn finish_command(&self, result: Result<()>) -> ExitCode {
        self.print_recoveries();
        progress::stop_reporting();
        for error in [self.flush_table().and_then(|()| self.out.flush()), result]
            .into_iter()
            .filter_map(Result::err)
        {
            if error.cause != Cause::Closed {
                self.diagnostics.report_error(&error);
                break;
            }
        }
        self.diagnostics.get_exit_code()
    }
}

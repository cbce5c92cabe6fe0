//! Reports what an edit command has done, or would do.

mod surface_edits;

use std::{
    mem,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use serde::Serialize;

use super::{CommandContext, TextRecord, format, progress};
use crate::{
    error::{Cause, Result},
    ops::{EditOutcome, OutcomeCallback, RecordSource, TransactionRunner},
};

/// Whether an edit is applied or is a dry run. Selects the wording of receipts.
#[derive(Clone, Copy)]
pub struct RunMode {
    dry_run: bool,
}

impl RunMode {
    pub fn select_text<'a>(self, applied_text: &'a str, dry_run_text: &'a str) -> &'a str {
        if self.dry_run { dry_run_text } else { applied_text }
    }
}

/// The combined outcome of a command's transactions so far.
#[derive(Default)]
pub(super) struct OutcomeSummary {
    has_changes: AtomicBool,
    /// Suppresses "Nothing to change." after an error, or after a log was printed to stdout.
    is_suppressed: AtomicBool,
    /// The lines about subagents and the context, which end the text output.
    context_lines: Mutex<Vec<String>>,
}

impl CommandContext {
    /// Prints a dry run of `edit` and `prompt` to stderr. Returns `true` on yes or for a no-op.
    pub fn confirm_edit<R>(
        &self,
        prompt: &str,
        format_receipt: fn(&R, &RecordSource, RunMode) -> Vec<String>,
        edit: impl FnOnce(&TransactionRunner, OutcomeCallback<R>) -> Result<()>,
    ) -> Result<bool> {
        let mut lines = Vec::new();
        let preview_runner = TransactionRunner::new(self.flags.command_name, true, None);
        edit(&preview_runner, &mut |result| {
            let receipts = result.iter().flat_map(|outcome| &outcome.receipts);
            lines.extend(receipts.flat_map(|(source, receipt)| {
                format_receipt(receipt, source, RunMode { dry_run: true })
            }));
        })?;
        self.runner.confirm_preview(preview_runner);
        if lines.is_empty() {
            return Ok(true);
        }
        progress::stop_reporting();
        lines.iter().for_each(|line| eprintln!("{}", format::escape_single_line(line)));
        surface_edits::ask_confirmation(prompt)
    }

    pub fn get_run_mode(&self) -> RunMode {
        RunMode { dry_run: self.flags.dry_run }
    }

    /// Prints the outcome of a transaction. Ignores a closed stdout, so that the edit continues.
    pub fn print_outcome<R: Serialize>(
        &self,
        result: Result<EditOutcome<R>>,
        format_receipt: fn(&R, &RecordSource, RunMode) -> Vec<String>,
    ) {
        self.print_recoveries();
        let outcome = result
            .unwrap_or_else(|error| EditOutcome { errors: vec![error], ..EditOutcome::default() });
        let print_result = match outcome.output {
            Some(mut log) if !self.flags.dry_run => {
                self.outcome_summary.is_suppressed.store(true, Relaxed);
                self.out.with_writer(|out| log.write_text(out))
            }
            _ => outcome.receipts.iter().try_for_each(|(source, receipt)| {
                self.outcome_summary.has_changes.store(true, Relaxed);
                self.print_receipt("receipt", source, receipt, || {
                    format_receipt(receipt, source, self.get_run_mode())
                })
            }),
        };
        outcome.notes.iter().for_each(|note| self.diagnostics.print_note(note));
        for error in outcome
            .errors
            .into_iter()
            .chain(print_result.err().filter(|error| error.cause != Cause::Closed))
        {
            self.outcome_summary.is_suppressed.store(true, Relaxed);
            self.diagnostics.report_error(&error);
        }
    }

    /// Prints `record` with the fields that every receipt has. In a dry run, the first receipt of a
    /// transaction has its plan.
    pub fn print_receipt<R: Serialize>(
        &self,
        kind: &str,
        source: &RecordSource,
        record: &R,
        format_lines: impl FnOnce() -> Vec<String>,
    ) -> Result<()> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct ReceiptEnvelope<'a, R> {
            command: &'a str,
            dry_run: bool,
            operation_id: Option<&'a str>,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            registry_pending: bool,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            plan: Vec<serde_json::Value>,
            #[serde(flatten)]
            record: &'a R,
        }
        let receipt = ReceiptEnvelope {
            command: self.flags.command_name,
            dry_run: self.flags.dry_run,
            operation_id: (!self.flags.dry_run).then_some(&self.runner.operation_id),
            registry_pending: self.runner.is_registry_pending(),
            plan: self.runner.take_previewed_steps(),
            record,
        };
        self.out.print_record(kind, source, &receipt, || TextRecord::Lines(format_lines()))
    }

    /// Prints what the command has done for earlier, interrupted commands.
    pub(super) fn print_recoveries(&self) {
        for recovery in self.runner.take_recoveries() {
            self.outcome_summary.is_suppressed.store(true, Relaxed);
            let format_lines = || {
                TextRecord::Lines(vec![format!(
                    "{}: {}.",
                    self.flags.command_name, recovery.summary
                )])
            };
            // An edit continues even if stdout is closed.
            let _ = self.out.print_record(
                "recovery",
                &RecordSource::from_home(&recovery.home),
                &recovery,
                format_lines,
            );
        }
    }

    /// Ends text output with `hint` after a change, or a no-op or dry-run notice, and the context.
    pub fn print_edit_summary(&self, hint: &str) -> Result<()> {
        self.print_recoveries();
        if self.runner.is_registry_pending() {
            self.print_summary("Pending: DSH is running without the plugin, so the first edit after it quits will update its workspaces and schedules.")?;
        }
        match (self.outcome_summary.has_changes.load(Relaxed), self.flags.dry_run) {
            (false, _) if self.outcome_summary.is_suppressed.load(Relaxed) => Ok(()),
            (false, _) => self.print_summary("Nothing to change."),
            (true, true) => self.print_summary("Dry run: nothing changed."),
            (true, false) if hint.is_empty() => Ok(()),
            (true, false) => self.print_summary(hint),
        }?;
        let context_lines = mem::take(&mut *self.outcome_summary.context_lines.lock().unwrap());
        context_lines
            .iter()
            .try_for_each(|line| self.print_summary(&format::escape_single_line(line)))
    }
}

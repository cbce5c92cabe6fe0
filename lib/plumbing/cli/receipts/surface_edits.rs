//! The text of hides and restores, and of the context size that they change.

use std::{
    collections::{BTreeSet, HashSet},
    io::{self, IsTerminal},
};

use serde::Serialize;

use super::RunMode;
use crate::{
    cli::{CommandContext, format, progress},
    edits::tombstones::SurfaceEffects,
    error::Result,
    model::surface::context::{ContextChange, ContextSize},
    ops::{
        EditOutcome, RecordSource,
        hide::{self, Direction, PendingReceipt, TombstoneReceipt},
        restore::ConfirmationPrompt,
        turn_list,
    },
};

impl ContextSize {
    /// Formats the size as in `90412 tokens (90%)`.
    pub fn format_tokens(&self) -> String {
        let percent = self.percent.map_or_default(|percent| format!(" ({percent}%)"));
        format!("{} tokens{percent}", self.tokens)
    }

    /// Formats the size with the window and the threshold, if they are known.
    pub fn format_with_limits(&self) -> String {
        let limits = self.window.zip(self.threshold).map_or_default(|(window, threshold)| {
            format!(" of {window}; DSH compacts at {threshold}")
        });
        self.format_tokens() + &limits
    }
}

fn format_effects(effects: &SurfaceEffects, name: &str, run_mode: RunMode) -> Vec<String> {
    let mut lines = Vec::new();
    let format_subagents = |ids: &[String]| {
        format!("subagent{} {}", if ids.len() == 1 { "" } else { "s" }, ids.join(", "))
    };
    if !effects.subagents.is_empty() {
        let verb = run_mode.select_text("applied", "would apply");
        lines.push(format!("{name}: {verb} the same to {}.", format_subagents(&effects.subagents)));
    }
    if !effects.pending_subagents.is_empty() {
        let subagents = format_subagents(&effects.pending_subagents);
        lines.push(format!(
            "{name}: the same applies to the running {subagents} from the next step."
        ));
    }
    lines
}

fn format_context_change(change: &ContextChange, name: &str, run_mode: RunMode) -> String {
    let verb = run_mode.select_text("went", "would go");
    format!(
        "{name}: the context {verb} from {} to {}.",
        change.before.format_tokens(),
        change.after.format_tokens()
    )
}

impl TombstoneReceipt {
    pub fn format_lines(&self, source: &RecordSource, run_mode: RunMode) -> Vec<String> {
        let turns = turn_list::format_turn_label(&self.extent.turns);
        let description = match self.extent.covers_whole_turns {
            true => format!("{turns} ({})", format::format_count(self.removed.len(), "message")),
            false => format!("{} of {turns}", hide::format_counts(&self.extent)),
        };
        let (session, verb) =
            (source.get_display_name(), run_mode.select_text("hid", "would hide"));
        let mut lines =
            vec![format!("{session}: {verb} {description}, freeing {} tokens.", self.tokens_freed)];
        if !self.one_off.is_empty() {
            let count = format::format_count(self.one_off.len(), "report or notice");
            lines.push(format!("  That includes input that DSH will not send again ({count})."));
        }
        lines.extend(self.forks.iter().map(|id| {
            format!(
                "  The fork {id} still has these messages; dsh-tombstone --like hides them there."
            )
        }));
        lines
    }
}

impl PendingReceipt {
    pub fn format_lines(&self, source: &RecordSource, run_mode: RunMode) -> Vec<String> {
        let verb = match self.action {
            Direction::Hide => run_mode.select_text("hid", "would hide"),
            Direction::Restore => run_mode.select_text("restored", "would restore"),
        };
        let turns = turn_list::format_turn_label(&self.turns);
        vec![format!("{}: {verb} inherited messages of {turns}.", source.get_display_name())]
    }
}

/// Replaces the receipts of each session with one that has their sums, for text output.
fn merge_receipts(outcome: &mut EditOutcome<TombstoneReceipt>) {
    outcome.receipts.dedup_by(|(source, receipt), (total_source, total)| {
        let is_same_session = source.session == total_source.session;
        if is_same_session {
            total.extent.turns.append(&mut receipt.extent.turns);
            total.extent.call_count += receipt.extent.call_count;
            total.extent.covers_whole_turns = false;
            total.tokens_freed += receipt.tokens_freed;
            total.forks = Vec::from_iter(
                total.forks.drain(..).chain(receipt.forks.drain(..)).collect::<BTreeSet<_>>(),
            );
        }
        is_same_session
    });
}

impl CommandContext {
    /// Like `print_outcome`, and queues the context of each session for `print_edit_summary`.
    pub fn print_surface_outcome<R: Serialize>(
        &self,
        result: Result<EditOutcome<R>>,
        get_effects: fn(&R) -> Option<&SurfaceEffects>,
        format_receipt: fn(&R, &RecordSource, RunMode) -> Vec<String>,
    ) {
        let (mut seen_names, mut lines) = (HashSet::new(), Vec::new());
        let prints_receipts =
            |outcome: &&EditOutcome<R>| outcome.output.is_none() || self.flags.dry_run;
        for (source, receipt) in
            result.iter().filter(prints_receipts).flat_map(|outcome| &outcome.receipts)
        {
            let name = source.get_display_name();
            if let Some(effects) = get_effects(receipt).filter(|_| seen_names.insert(name)) {
                lines.extend(format_effects(effects, name, self.get_run_mode()));
                lines.extend(
                    effects
                        .context
                        .map(|change| format_context_change(&change, name, self.get_run_mode())),
                );
            }
        }
        self.outcome_summary.context_lines.lock().unwrap().extend(lines);
        self.print_outcome(result, format_receipt);
    }

    /// Prints the outcome of a hide. With `merges_lines`, text output has one line per session.
    pub fn print_hide_outcome(
        &self,
        mut result: Result<EditOutcome<TombstoneReceipt>>,
        merges_lines: bool,
    ) {
        result.iter_mut().filter(|_| merges_lines && self.out.is_text).for_each(merge_receipts);
        self.print_surface_outcome(
            result,
            |receipt| Some(&receipt.effects),
            TombstoneReceipt::format_lines,
        );
    }

    /// Returns a function that asks the user a question, if the command is interactive.
    pub fn find_confirmation_prompt(&self) -> Option<ConfirmationPrompt> {
        let is_interactive =
            !self.flags.stdin && io::stdin().is_terminal() && io::stderr().is_terminal();
        is_interactive.then_some(ask_confirmation)
    }
}

/// Prints `prompt` to stderr, and returns whether the answer is yes.
pub(super) fn ask_confirmation(prompt: &str) -> Result<bool> {
    progress::stop_reporting();
    eprint!("{} [y/N] ", format::escape_single_line(prompt));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

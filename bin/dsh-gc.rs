//! Frees disk space, or reports what uses it.

use std::process::ExitCode;

use plumbing::{
    cli::{self, Command, CommandContext, Flag, RunMode, TextRecord, format},
    error::{Result, fail},
    ops::{
        RecordSource, disk_usage,
        gc::{self, GcRequest, GcScope},
        pack::{Action, GcReceipt},
    },
};

const COMMAND: Command<Options> = Command {
    synopsis: &["dsh-gc [SESSION... | --all | --stdin] [--prune AGE]", "dsh-gc --stats"],
    description: "Recompress logs with their text unchanged, and collect files that nothing uses.",
    flags: &[
        Flag::new(
            "--prune AGE",
            "delete trash older than AGE, and trash unreferenced attachments",
            |options, flags| flags.parse_age_cutoff().map(|time| options.prune_cutoff_ms = time),
        ),
        Flag::new_switch(
            "--stats",
            "print the bytes used, by category and by project",
            |options| &mut options.stats,
        ),
        Flag::new_all("every session of the home"),
        Flag::new_stdin("the logs referenced by the records on stdin"),
        Flag::DRY_RUN,
        Flag::WAIT,
    ],
};

#[derive(Default)]
struct Options {
    prune_cutoff_ms: Option<i64>,
    stats: bool,
}

fn run_command(
    context: &CommandContext,
    Options { prune_cutoff_ms, stats }: Options,
) -> Result<()> {
    let flags = &context.flags;
    let has_selection = flags.stdin || !flags.operands.is_empty();
    let scope = match prune_cutoff_ms {
        None if stats && !has_selection => return print_usage(context),
        _ if stats => fail!(Usage, "--stats takes no SESSION, --stdin or --prune"),
        None if !has_selection && !flags.all_sessions => {
            fail!(Usage, "missing selector: pass SESSION, --all, --stdin, --prune or --stats")
        }
        _ if !has_selection => GcScope::Home {
            home: context.resolver.find_home()?,
            packs_sessions: flags.all_sessions,
        },
        Some(_) if !flags.all_sessions => {
            GcScope::from_selections(context.resolve_selections(&[])?)
        }
        _ => {
            let sessions = context.resolve_inputs()?.into_iter().filter_map(|input| input.session);
            GcScope::Sessions { sessions: sessions.collect(), selections: <_>::default() }
        }
    };
    let skips_sessions = flags.operands.is_empty();
    let request = GcRequest { scope, prune_cutoff_ms, skips_sessions };
    let totals = gc::collect_garbage(&context.runner, request, &mut |mut result| {
        // cron would mail the same notes after every run.
        if let Ok(outcome) = &mut result
            && skips_sessions
            && !context.out.is_text
        {
            outcome.notes.clear();
        }
        context.print_outcome(result, format_receipt);
    })?;
    let skipped_counts = [
        (totals.busy_count, "that DSH has open"),
        (totals.uneditable_count, "that cannot be edited; see dsh-fsck --all"),
    ];
    for (count, reason) in skipped_counts.into_iter().filter(|&(count, _)| count > 0) {
        context.print_summary(&format!(
            "Skipped {} {reason}.",
            format::format_count(count, "session")
        ))?;
    }
    let verb = context.get_run_mode().select_text("freed", "would be freed");
    context.print_summary(&format!("{} {verb}.", format::format_size(totals.freed_bytes)))
}

fn print_usage(context: &CommandContext) -> Result<()> {
    let report = disk_usage::measure_home(&context.resolver.find_home()?)?;
    report.errors.iter().for_each(|error| context.diagnostics.report_error(error));
    for record in &report.records {
        context.out.print_record("usage", &report.source, record, || {
            TextRecord::Row(vec![
                ("SIZE", format::format_size(record.bytes)),
                ("SESSIONS", format::format_value(record.session_count)),
                ("USED BY", format::format_value(record.category.or(record.project.as_deref()))),
            ])
        })?;
    }
    context.print_summary(&format!("{} in total.", format::format_size(report.total_bytes)))
}

fn format_receipt(receipt: &GcReceipt, source: &RecordSource, run_mode: RunMode) -> Vec<String> {
    let size = format::format_size(receipt.bytes_before);
    let change = format!("from {size} to {}", format::format_size(receipt.bytes_after));
    let (past_verb, verb, object) = match receipt.action {
        Action::Packed => ("recompressed", "recompress", change),
        Action::Superseded => ("moved", "move", format!("a superseded log of {size} to the trash")),
        Action::Trashed => {
            ("moved", "move", format!("an unused attachment of {size} to the trash"))
        }
        Action::Restored => ("restored", "restore", format!("a used attachment of {size}")),
        Action::Pruned => ("pruned", "prune", format!("{size} from the trash")),
        Action::Evicted => ("deleted", "delete", format!("{size} of records of missing sessions")),
        Action::Trimmed => ("trimmed", "trim", format!("the operation log {change}")),
    };
    let name = source.session.as_ref().unwrap_or(&receipt.path);
    vec![format!("{name}: {} {object}.", run_mode.select_text(past_verb, &format!("would {verb}")))]
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

//! Deletes whole sessions.

use std::process::ExitCode;

use plumbing::{
    cli::{self, Command, CommandContext, Flag, RunMode, format},
    error::Result,
    ops::{
        RecordSource,
        delete_sessions::{self, DeleteSessionReceipt},
        delete_subagents::DeleteOptions,
    },
};

const COMMAND: Command<DeleteOptions> = Command {
    synopsis: &["dsh-rm-session [--permanent] (SESSION... | --stdin)"],
    description: "Move sessions to the trash, with their subagents and schedules. Forks are kept.",
    flags: &[
        Flag::new_stdin("delete the sessions that dsh-ls-sessions prints"),
        Flag::new_switch(
            "--permanent",
            "delete permanently, including what is in the trash",
            |options| &mut options.permanent,
        ),
        Flag::new_switch(
            "--force",
            "delete a v0 or v1 log even if its last turn is open",
            |options| &mut options.force,
        ),
        Flag::DRY_RUN,
        Flag::WAIT,
    ],
};

fn run_command(context: &CommandContext, options: DeleteOptions) -> Result<()> {
    context.require_one_selector(!context.flags.operands.is_empty())?;
    for (home, selection) in context.resolve_selections(&["session"])? {
        context.print_outcome(
            delete_sessions::delete_sessions(&context.runner, &home, &selection, options),
            format_receipt,
        );
    }
    context.print_edit_summary(if options.permanent {
        ""
    } else {
        "dsh-restore --last undoes this."
    })
}

fn format_receipt(
    receipt: &DeleteSessionReceipt,
    source: &RecordSource,
    run_mode: RunMode,
) -> Vec<String> {
    let verb = run_mode.select_text("deleted", "would be deleted");
    let qualifier = if receipt.permanent { " permanently" } else { "" };
    if let Some(category) = receipt.category {
        return vec![format!(
            "{}: its {} {verb} permanently.",
            source.get_display_name(),
            format::format_value(category).replace('-', " ")
        )];
    }
    let subagents = format::format_count(receipt.subagents.len(), "subagent");
    vec![format!(
        "{}: {verb}{qualifier}, with {subagents} ({}).",
        source.get_display_name(),
        format::format_size(receipt.total_bytes)
    )]
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

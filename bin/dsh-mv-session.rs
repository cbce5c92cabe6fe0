//! Moves sessions to another project, or imports them into the home.

use std::{ffi::OsString, path::Path, process::ExitCode};

use plumbing::{
    cli::{self, Command, CommandContext, Flag, RunMode, format},
    error::{Result, fail},
    ops::{
        RecordSource,
        move_sessions::{self, Destination, MoveOperand, MoveReceipt, Status},
    },
};

#[derive(Default)]
struct Options {
    old_directory: Option<OsString>,
    force: bool,
}

const COMMAND: Command<Options> = Command {
    synopsis: &[
        "dsh-mv-session [--from OLD] (SESSION... | --stdin) DIR",
        "dsh-mv-session --from OLD DIR",
    ],
    description: "Move sessions and their subagents to the project DIR. A SESSION that is another \
                  home or in one, or DSH's export as a ZIP or unpacked, is imported and left \
                  unchanged.",
    flags: &[
        Flag::new(
            "--from OLD",
            "select the sessions in OLD or below it, and keep their paths below OLD",
            |options, flags| flags.parse_path().map(|path| options.old_directory = Some(path)),
        ),
        Flag::new_stdin("move or import the sessions that dsh-ls-sessions prints"),
        Flag::new_switch(
            "--force",
            "move a v0 or v1 log even if its last turn is open",
            |options| &mut options.force,
        ),
        Flag::DRY_RUN,
        Flag::WAIT,
    ],
};

fn run_command(context: &CommandContext, options: Options) -> Result<()> {
    let Some((directory, names)) = context.flags.operands.split_last() else {
        fail!(Usage, "missing operands: pass the sessions and the destination DIR")
    };
    let (old_directory, mut operands) = (options.old_directory.as_ref().map(Path::new), Vec::new());
    if names.is_empty() && old_directory.is_some() && !context.flags.stdin {
        operands.push(MoveOperand::AllSessions);
    } else {
        context.require_one_selector(!names.is_empty())?;
    }
    for name in names {
        let resolve_session = || context.resolver.resolve_session(name);
        operands.push(MoveOperand::resolve_operand(name.as_ref(), resolve_session)?);
    }
    let (home, sessions) = context.read_sessions_of_any_home()?;
    operands.extend(sessions.into_iter().map(MoveOperand::Session));
    let destination = Destination::new(directory.as_ref(), old_directory)?;
    context.print_outcome(
        move_sessions::move_sessions(&context.runner, &home, operands, &destination, options.force),
        format_receipt,
    );
    context.print_edit_summary("")
}

fn format_receipt(receipt: &MoveReceipt, source: &RecordSource, run_mode: RunMode) -> Vec<String> {
    let (cwd, subagents) =
        (&receipt.cwd, format::format_count(receipt.subagents.len(), "subagent"));
    let details = match receipt.status {
        Status::Moved | Status::Imported => format!(" to {cwd}, with {subagents}"),
        Status::Updated => format!(" in {cwd}, with {subagents}"),
        Status::Skipped => format!(", because it is already in {cwd}"),
    };
    let id_note = (receipt.source_session.as_ref()).map_or_default(|id| {
        format!(" It is the source's {id}, which had diverged from this home's.")
    });
    vec![format!(
        "{}: {}{}{details}.{id_note}",
        source.get_display_name(),
        run_mode.select_text("", "would be "),
        format::format_value(receipt.status),
    )]
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

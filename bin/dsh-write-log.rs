//! Stores the log on stdin.

use std::process::ExitCode;

use plumbing::{
    cli::{self, Command, CommandContext, Flag, RunMode, format},
    error::{Result, fail},
    ops::{
        RecordSource,
        create_session::{self, CreateSessionReceipt},
        write_log::{self, WriteLogReceipt, WriteOptions},
    },
};

const COMMAND: Command<Options> = Command {
    synopsis: &["dsh-write-log [--force] [--unretire] SESSION", "dsh-write-log --new"],
    description: "Store the log on stdin as SESSION's log, unless that would lose or undo changes.",
    flags: &[
        Flag::new_switch("--new", "store the log as a new session, with a new id", |options| {
            &mut options.creates_session
        }),
        Flag::new_switch(
            "--force",
            "allow changes to stored events, and save the old log",
            |options| &mut options.write.force,
        ),
        Flag::new_switch("--unretire", "allow the stream to restore retired rows", |options| {
            &mut options.write.unretire
        }),
        Flag::DRY_RUN,
        Flag::WAIT,
    ],
};

#[derive(Default)]
struct Options {
    write: WriteOptions,
    creates_session: bool,
}

fn run_command(
    context: &CommandContext,
    Options { write: options, creates_session }: Options,
) -> Result<()> {
    if creates_session {
        if options.force
            || options.unretire
            || context.flags.operands.iter().any(|operand| operand != "-")
        {
            fail!(Usage, "--new takes no SESSION, --force or --unretire");
        }
        let (home, stream) = (context.resolver.find_home()?, context.read_complete_stdin()?);
        context.print_outcome(
            create_session::create_session(&context.runner, &home, &stream),
            format_creation,
        );
        return context.print_edit_summary("");
    } else if context.flags.operands.iter().all(|operand| operand == "-") {
        fail!(Usage, "missing SESSION: pass the session to write, or --new");
    }
    let stream = context.read_complete_stdin()?;
    let session = context.resolve_operand_session()?.expect("an operand other than - is present");
    context.print_outcome(
        write_log::write_log(&context.runner, &session, &stream, options),
        format_receipt,
    );
    context.print_edit_summary("")
}

fn format_creation(
    receipt: &CreateSessionReceipt,
    source: &RecordSource,
    run_mode: RunMode,
) -> Vec<String> {
    let (verb, turns) = (
        run_mode.select_text("created", "would be created"),
        format::format_count(receipt.turn_count, "turn"),
    );
    vec![format!("{}: {verb}, with {turns}.", source.get_display_name())]
}

fn format_receipt(
    receipt: &WriteLogReceipt,
    source: &RecordSource,
    run_mode: RunMode,
) -> Vec<String> {
    let counts = [
        receipt.appended as usize,
        receipt.retired.len(),
        receipt.restored.len(),
        receipt.rewritten.len(),
    ];
    let counts = counts
        .into_iter()
        .zip(["appended", "retired", "restored", "rewritten"])
        .filter(|entry| entry.0 > 0);
    let descriptions = counts.map(|(count, action)| {
        format!(
            "{} {}{action}",
            format::format_count(count, "event"),
            run_mode.select_text("", "would be ")
        )
    });
    let mut lines = vec![format!(
        "{}: {}.",
        source.get_display_name(),
        descriptions.collect::<Vec<_>>().join(", ")
    )];
    lines.extend(
        receipt
            .backup_path
            .as_ref()
            .map(|backup_path| format!("The old log is saved in {backup_path}")),
    );
    lines
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

//! Erases a secret or a turn from disk.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    process::ExitCode,
};

use plumbing::{
    cli::{
        self, Command, CommandContext, Flag,
        erase::{SecretRequest, format_receipt, open_terminal},
        format,
    },
    error::{Result, fail},
    ops::{
        OutcomeCallback, Selection, TransactionRunner,
        erase::{self, EraseReceipt},
        hide::HideRequest,
    },
};

const COMMAND: Command<Options> = Command {
    synopsis: &[
        "dsh-erase --secrets FILE [SESSION...]",
        "dsh-erase --stdin",
        "dsh-erase SESSION (-t LIST | --seq N... | --hidden)",
    ],
    description: "Erase text from disk irreversibly, after a preview and a confirmation prompt.",
    flags: &[
        Flag::new(
            "--secrets FILE",
            "erase each line of FILE from the home, or from SESSIONs; - is stdin",
            |options, flags| {
                options.secrets = Some(flags.parse_path()?);
                Ok(())
            },
        ),
        Flag::new_stdin("erase the secrets of the records of dsh-grep --secrets"),
        Flag::new(
            "-t, --turn LIST",
            "hide and redact these turns, in forks and subagents too",
            |options, flags| flags.parse_turns(&mut options.selection.turns),
        ),
        Flag::new(
            "--seq N",
            "likewise the step with this message; may be repeated",
            |options, flags| {
                _ = options.selection.seqs.insert(flags.parse_value()?);
                Ok(())
            },
        ),
        Flag::new_switch("--hidden", "redact every hidden message", |options| &mut options.hidden),
        Flag::new_switch(
            "--with-summary",
            "also erase a compaction summary that covers it",
            |options| &mut options.with_summary,
        ),
        Flag::new_switch("-y, --yes", "skip the confirmation prompt", |options| &mut options.yes),
        Flag::DRY_RUN,
        Flag::WAIT,
    ],
};

#[derive(Default)]
struct Options {
    secrets: Option<OsString>,
    selection: Selection,
    hidden: bool,
    with_summary: bool,
    yes: bool,
}

fn run_command(
    context: &CommandContext,
    Options { secrets, selection, hidden, with_summary, yes }: Options,
) -> Result<()> {
    let flags = &context.flags;
    let needs_confirmation = !yes && !flags.dry_run;
    let selectors = [secrets.is_some(), flags.stdin, !selection.is_empty(), hidden];
    let can_prompt = || io::stdin().is_terminal() || flags.stdin && open_terminal().is_ok();
    if selectors.iter().filter(|&&is_set| is_set).count() != 1 {
        fail!(Usage, "pass exactly one of --secrets, --stdin, --turn or --seq, and --hidden");
    } else if flags.stdin && !flags.operands.is_empty() {
        fail!(Usage, "--stdin erases from the whole home, and takes no SESSION");
    } else if secrets.is_none() && !flags.stdin && flags.operands.len() != 1 {
        fail!(Usage, "--turn, --seq and --hidden require exactly one SESSION");
    } else if needs_confirmation && !can_prompt() {
        fail!(Usage, "erasing is irreversible: preview the changes with -n, then pass --yes");
    }
    let secret_request = match secrets {
        Some(path) => Some(SecretRequest::from_file(context, &path)?),
        None => flags.stdin.then(|| SecretRequest::from_records(context)).transpose()?,
    };
    let placeholder = flags.resolve_placeholder()?;
    let request = HideRequest { selection, with_summary, placeholder, ..HideRequest::default() };
    // Returns the number of files that were checked.
    let run_erase = |runner: &TransactionRunner, on_outcome: OutcomeCallback<EraseReceipt>| {
        let Some(secret_request) = &secret_request else {
            let session = context.resolver.resolve_session(&flags.operands[0])?;
            let (outcome, checked_file_count) = erase::erase_turns(runner, &session, &request)?;
            on_outcome(Ok(outcome));
            return Ok(checked_file_count);
        };
        let counts = secret_request.sessions_by_home.iter().map(|(home, sessions)| {
            erase::erase_secrets(runner, home, sessions, &secret_request.secrets, on_outcome)
        });
        counts.sum::<Result<usize>>().map_err(|error| secret_request.mask_secrets(error))
    };
    if needs_confirmation
        && !context.confirm_edit("Erase permanently?", format_receipt, |runner, on_outcome| {
            run_erase(runner, on_outcome).map(drop)
        })?
    {
        fail!(Refused, "nothing was erased");
    }
    let file_count =
        run_erase(&context.runner, &mut |result| context.print_outcome(result, format_receipt))?;
    context.print_edit_summary("")?;
    match secret_request {
        Some(secret_request) => secret_request.print_summary(context, file_count),
        None => {
            context.print_summary(&format!("{} checked.", format::format_count(file_count, "file")))
        }
    }
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

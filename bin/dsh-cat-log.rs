//! Prints a log's lines, or a transcript.

use std::process::ExitCode;

use plumbing::{
    cli::{
        self, Command, CommandContext, Flag,
        log_printer::{self, OutputFormat},
    },
    error::{Result, fail},
    ops::cat::LineFilter,
};

const COMMAND: Command<Options> = Command {
    synopsis: &[
        "dsh-cat-log [--type GLOB]... [-t LIST] [--surface | -f] [SESSION... | --all | --stdin]",
        "dsh-cat-log --markdown [--full] [--no-redact] [-t LIST] [SESSION... | --all | --stdin]",
        "dsh-cat-log --squash [SESSION]",
    ],
    description: "Print a session's log as it is stored, or on a terminal as a transcript.",
    flags: &[
        Flag::new("--type GLOB", "only events of this type, such as 'tool/*'", |options, flags| {
            options.filter.add_type(&flags.parse_value::<String>()?);
            Ok(())
        }),
        Flag::new("-t, --turn LIST", "only these turns: 3, 3,5-7, 9- or last", |options, flags| {
            flags.parse_turns(&mut options.filter.turns)
        }),
        Flag::new(
            "--surface",
            "only messages that the model sees, in surface order",
            |options, _| {
                options.formats.push(OutputFormat::Surface);
                Ok(())
            },
        ),
        Flag::new("-f, --follow", "keep printing lines as they are appended", |options, _| {
            options.formats.push(OutputFormat::Follow);
            Ok(())
        }),
        Flag::new(
            "--markdown",
            "export a Markdown transcript without hidden text and secrets",
            |options, _| {
                options.formats.push(OutputFormat::Markdown { full: false, redact_secrets: true });
                Ok(())
            },
        ),
        Flag::new_switch(
            "--squash",
            "print a new log of what the model sees, for dsh-write-log --new",
            |options| &mut options.squash,
        ),
        Flag::new_switch("--full", "with --markdown, also reasoning and tool output", |options| {
            &mut options.full
        }),
        Flag::new_switch("--no-redact", "with --markdown, keep likely secrets", |options| {
            &mut options.no_redact
        }),
        Flag::new_include_hidden("show hidden text to the agent, or with --markdown"),
        Flag::new_all("every session of the home"),
        Flag::new_stdin("the logs referenced by the records on stdin"),
    ],
};

#[derive(Default)]
struct Options {
    filter: LineFilter,
    formats: Vec<OutputFormat>,
    full: bool,
    no_redact: bool,
    squash: bool,
}

fn run_command(
    context: &CommandContext,
    Options { filter, formats: mut forms, full, no_redact, squash }: Options,
) -> Result<()> {
    if squash && !(forms.is_empty() && filter.is_empty() && !full && !no_redact) {
        fail!(Usage, "--squash cannot be combined with a filter or another format");
    } else if squash {
        return log_printer::print_squashed_log(context);
    }
    forms.dedup();
    let format = match forms[..] {
        [OutputFormat::Markdown { .. }] if filter.has_types() => {
            fail!(Usage, "--markdown takes no --type")
        }
        [OutputFormat::Markdown { .. }] => {
            OutputFormat::Markdown { full, redact_secrets: !no_redact }
        }
        _ if full => fail!(Usage, "--full requires --markdown"),
        _ if no_redact => fail!(Usage, "--no-redact requires --markdown"),
        [OutputFormat::Follow] if filter.turns.includes_last_keyword() => {
            fail!(
                Usage,
                "--follow cannot be combined with --turn last, because the log is still growing"
            )
        }
        [format] => format,
        [] => OutputFormat::Lines,
        _ => fail!(Usage, "--surface, --follow and --markdown are mutually exclusive"),
    };
    log_printer::print_logs(context, &filter, format)
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

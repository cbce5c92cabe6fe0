//! Removes rows from a session's subagent catalog.

use std::process::ExitCode;

use plumbing::{
    cli::{self, Command, CommandContext, Flag, RunMode, format},
    error::{Result, fail},
    ops::{
        RecordSource,
        retire::{self, Request, RetireReceipt, RowStatus},
    },
};

const COMMAND: Command<Options> = Command {
    synopsis: &[
        "dsh-retire [SESSION] (--child ID... | --absent | --stdin)",
        "dsh-retire --pending",
    ],
    description: "Remove rows from a session's subagent catalog. Without SESSION, edit the log on \
                  stdin and print it.",
    flags: &[
        Flag::new("--child ID", "retire this child's row; may be repeated", |options, flags| {
            _ = options.request.children.insert(flags.parse_value()?);
            Ok(())
        }),
        Flag::new_switch("--absent", "retire each row whose session is missing", |options| {
            &mut options.request.absent
        }),
        Flag::new_stdin("retire the rows that dsh-find-catalog prints"),
        Flag::new_switch("--defer", "queue the rows if the session is busy", |options| {
            &mut options.defer
        }),
        Flag::new_switch("--pending", "process the queue", |options| &mut options.pending),
        Flag::DRY_RUN,
        Flag::WAIT,
    ],
};

#[derive(Default)]
struct Options {
    request: Request,
    pending: bool,
    defer: bool,
}

fn run_command(
    context: &CommandContext,
    Options { request, pending, defer }: Options,
) -> Result<()> {
    let has_selector = request.absent || !request.children.is_empty();

    if pending && (has_selector || context.flags.stdin || !context.flags.operands.is_empty()) {
        fail!(
            Usage,
            "--pending processes the entire queue, and cannot be combined with a SESSION or a selector"
        );
    } else if pending {
        retire::process_queue(&context.runner, &context.resolver.find_home()?, &mut |result| {
            context.print_outcome(result, format_receipt)
        })?;
        return context.print_edit_summary("");
    }
    let requests = context.collect_requests(
        has_selector.then_some(request),
        &["child"],
        |request, record| {
            request.children.insert(record.get_string("childId")?);
            Ok(())
        },
    )?;
    let piped_home = requests.first().and_then(|(target, _)| context.find_piped_home(target));
    let index = piped_home.map(|home| context.resolver.load_index(&home)).transpose()?;
    retire::retire_rows(&context.runner, &requests, index.as_deref(), defer, &mut |result| {
        context.print_outcome(result, format_receipt)
    });
    context.print_edit_summary("")
}

fn format_receipt(
    receipt: &RetireReceipt,
    source: &RecordSource,
    run_mode: RunMode,
) -> Vec<String> {
    let verb = if receipt.status == RowStatus::Deferred {
        "busy; queued"
    } else {
        run_mode.select_text("retired", "would retire")
    };
    vec![format!(
        "{}: {verb} the row of {} ({}).",
        source.get_display_name(),
        receipt.child_id,
        format::format_value(&receipt.label)
    )]
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

//! Hides turns and steps from the model.

use std::{ffi::OsString, process::ExitCode};

use plumbing::{
    cli::{self, Command, CommandContext, Flag},
    error::{Result, fail},
    ops::{
        Selection, TurnList,
        hide::{self, HideJob, HideRequest, HideSelector, PendingReceipt, TargetSize},
    },
};

const COMMAND: Command<Options> = Command {
    synopsis: &[
        "dsh-tombstone [SESSION] (-t LIST [--work] | --from N | --seq N... | --like [SESSION])",
        "dsh-tombstone [SESSION] --target SIZE [--keep-last N]",
        "dsh-tombstone [SESSION] [--work] --stdin",
    ],
    description: "Hide turns or steps from the model. Without SESSION, edit the log on stdin and print it.",
    flags: &[
        Flag::new("-t, --turn LIST", "hide these turns: 3, 3,5-7, 9- or last", |options, flags| {
            flags.parse_turns(&mut options.selection.turns)
        }),
        Flag::new("--from N", "hide turn N and all after it", |options, flags| {
            flags.parse_turns(&mut options.from)
        }),
        Flag::new_switch(
            "--work",
            "hide only the turns' tool calls, and keep prompts and answers",
            |options| &mut options.selection.tool_calls_only,
        ),
        Flag::new(
            "--seq N",
            "hide the step containing this message; may be repeated",
            |options, flags| {
                _ = options.selection.seqs.insert(flags.parse_value()?);
                Ok(())
            },
        ),
        Flag::new(
            "--like [SESSION]",
            "in a fork, hide every message that its origin, or SESSION, hides",
            |options, flags| {
                options.like = Some(flags.parse_optional_path()?);
                Ok(())
            },
        ),
        Flag::new(
            "--target SIZE",
            "hide tool calls down to SIZE, such as 40% or 150k; a compaction ends the undo",
            |options, flags| flags.parse_value().map(|size| options.target = Some(size)),
        ),
        Flag::new(
            "--keep-last N",
            "with --target, spare the last N turns (default: 2)",
            |options, flags| flags.parse_value().map(|count| options.kept_turn_count = Some(count)),
        ),
        Flag::new_stdin("hide the turns, steps or matches of dsh-turns, dsh-steps or dsh-grep"),
        Flag::new_switch("--forks", "hide the same messages in the user's forks", |options| {
            &mut options.includes_forks
        }),
        Flag::new_switch(
            "--pending",
            "apply the changes that a subagent missed while it was running",
            |options| &mut options.applies_pending,
        ),
        Flag::new_switch(
            "--with-summary",
            "also hide a compaction summary that covers them",
            |options| &mut options.with_summary,
        ),
        Flag::PLACEHOLDER,
        Flag::DRY_RUN,
        Flag::WAIT,
    ],
};

#[derive(Default)]
struct Options {
    selection: Selection,
    from: TurnList,
    like: Option<Option<OsString>>,
    target: Option<TargetSize>,
    kept_turn_count: Option<usize>,
    with_summary: bool,
    includes_forks: bool,
    applies_pending: bool,
}

fn run_command(context: &CommandContext, options: Options) -> Result<()> {
    let Options {
        mut selection,
        from,
        like,
        target,
        kept_turn_count,
        with_summary,
        includes_forks,
        applies_pending,
    } = options;
    let (tool_calls_only, from_records) = (selection.tool_calls_only, context.flags.stdin);
    let selectors = [
        !from.is_empty(),
        !selection.is_empty(),
        like.is_some(),
        target.is_some(),
        applies_pending,
    ];
    if selectors.iter().filter(|&&is_set| is_set).count() > 1 {
        fail!(
            Usage,
            "--from, --like, --target and --pending cannot be combined with each other, --turn or --seq"
        );
    } else if kept_turn_count.is_some() && target.is_none() {
        fail!(Usage, "--keep-last requires --target");
    } else if !from.is_empty() {
        let Some(turn_range) = from.to_open_range() else { fail!(Usage, "--from takes one turn") };
        selection.turns = turn_range;
    }
    if tool_calls_only && selection.turns.is_empty() && !from_records {
        fail!(Usage, "--work requires turns: pass -t, --from or --stdin");
    }
    let placeholder = context.flags.resolve_placeholder()?;
    if applies_pending {
        context.require_one_selector(true)?;
        let Some(session) = context.resolve_operand_session()? else {
            fail!(Usage, "--pending requires a SESSION")
        };
        context.print_outcome(
            hide::apply_pending_changes(&context.runner, &session, &placeholder),
            PendingReceipt::format_lines,
        );
        return context.print_edit_summary("");
    }
    let truncate = !from.is_empty() && !tool_calls_only;
    let kept_turn_count = kept_turn_count.unwrap_or(hide::DEFAULT_KEPT_TURN_COUNT);
    let flag_request =
        selectors.contains(&true).then(|| HideRequest { selection, ..HideRequest::default() });
    let mut jobs = Vec::new();
    for (log, mut request) in context.collect_requests(
        flag_request,
        &["turn", "step", "match"],
        HideRequest::add_record,
    )? {
        request.selection.tool_calls_only = tool_calls_only;
        let request = HideRequest {
            truncate,
            with_summary,
            from_records,
            placeholder: placeholder.clone(),
            ..request
        };
        let selector = match (&like, target) {
            (Some(Some(operand)), _) => {
                HideSelector::Like(context.resolver.resolve_session(operand)?)
            }
            (Some(None), _) => {
                HideSelector::Like(hide::find_origin(&context.find_stored_session(&log)?)?)
            }
            (None, Some(size)) => HideSelector::Target { size, kept_turn_count },
            (None, None) => HideSelector::Request,
        };
        jobs.push((log, HideJob { request, selector, includes_forks }));
    }
    let merges_lines = target.is_some() && !context.flags.dry_run;
    if target.is_some() && context.flags.operands.iter().any(|operand| operand != "-") {
        context.print_summary("A later compaction by DSH ends the undo of this hide.")?;
    }
    hide::hide_messages(&context.runner, &jobs, &mut |result| {
        context.print_hide_outcome(result, merges_lines)
    });
    context.print_edit_summary(
        "dsh-restore --last undoes this. Hidden text stays on disk; dsh-erase removes it.",
    )
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

//! Lists a session's steps.

use std::process::ExitCode;

use plumbing::{
    cli::{self, Command, CommandContext, Flag, TextRecord, format},
    error::Result,
    ops::steps::{self, Query, StepRecord, TokenCount},
};

const COMMAND: Command<Query> = Command {
    synopsis: &["dsh-steps [-t LIST] [--over TOKENS] [SESSION... | --all | --stdin]"],
    description: "List steps, the smallest units that can be hidden, with their token counts.",
    flags: &[
        Flag::new(
            "-t, --turn LIST",
            "only steps of these turns: 3, 3,5-7, 9- or last",
            |options, flags| flags.parse_turns(&mut options.turns),
        ),
        Flag::new(
            "--over TOKENS",
            "only steps with more tokens, such as 500 or 2k",
            |options, flags| {
                options.token_threshold = Some(flags.parse_value::<TokenCount>()?.0);
                Ok(())
            },
        ),
        Flag::new_include_hidden("show hidden text to the agent"),
        Flag::new_all("every session of the home"),
        Flag::new_stdin("the logs referenced by the records on stdin"),
    ],
};

fn run_command(context: &CommandContext, options: Query) -> Result<()> {
    let query = Query { omit_hidden_text: context.omits_hidden_text(), ..options };
    let (mut max_turn, mut total_tokens) = (None, None);
    context.for_each_log(
        context.resolve_inputs()?,
        steps::build_read_plan(),
        &mut |log_view, _| {
            max_turn = max_turn.max(Some(log_view.get_last_turn()));
            let source = log_view.get_source();
            log_view.list_steps(&query).try_for_each(|step| {
                *total_tokens.get_or_insert(0) += step.tokens;
                context.out.print_record("step", &source, &step, || format_table_row(&step))
            })
        },
    )?;
    total_tokens.map_or(Ok(()), |total_tokens| {
        context.print_summary(&format!("{total_tokens} tokens in total."))
    })?;
    context.require_turns(&query.turns, max_turn)
}

fn format_table_row(step: &StepRecord) -> TextRecord {
    TextRecord::Row(vec![
        ("SEQ", step.seq.to_string()),
        ("TURN", step.turn.to_string()),
        ("WHAT", format::format_value(step.kind)),
        ("STATE", format::format_value(step.state)),
        ("TOKENS", step.tokens.to_string()),
        ("PREVIEW", steps::format_labeled_preview(&step.tools, step.preview.unwrap_or("-"))),
    ])
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

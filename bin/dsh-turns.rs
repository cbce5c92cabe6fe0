//! Lists a session's turns.

use std::process::ExitCode;

use plumbing::{
    cli::{self, Command, CommandContext, Flag, TextRecord, format},
    error::Result,
    ops::turns::{Query, TurnRecord},
};

const COMMAND: Command<Options> = Command {
    synopsis: &["dsh-turns [-t LIST] [--grep TEXT]... [SESSION... | --all | --stdin]"],
    description: "List a session's turns, with their token counts and visibility to the model.",
    flags: &[
        Flag::new("-t, --turn LIST", "only these turns: 3, 3,5-7, 9- or last", |options, flags| {
            flags.parse_turns(&mut options.query.turns)
        }),
        Flag::new_grep("only turns with TEXT in a prompt, reply, call or result"),
        Flag::new_ignore_case("match TEXT case-insensitively"),
        Flag::new("--message ID", "only the turn with this message", |options, flags| {
            options.query.message_id = Some(flags.parse_value()?);
            Ok(())
        }),
        Flag::new_switch(
            "--context",
            "also print a record with the size of the context",
            |options| &mut options.prints_context,
        ),
        Flag::new_include_hidden("show hidden text to the agent"),
        Flag::new_all("every session of the home"),
        Flag::new_stdin("the logs referenced by the records on stdin"),
    ],
};

#[derive(Default)]
struct Options {
    query: Query,
    prints_context: bool,
}

fn run_command(context: &CommandContext, options: Options) -> Result<()> {
    let matcher = context.flags.build_grep_matcher()?;
    let query = Query { matcher, omit_hidden_text: context.omits_hidden_text(), ..options.query };
    let (mut max_turn, mut total_tokens, mut context_lines) = (None, None, Vec::new());
    context.for_each_log(
        context.resolve_inputs()?,
        query.build_read_plan(),
        &mut |log_view, _| {
            max_turn = max_turn.max(Some(log_view.get_last_turn()));
            let source = log_view.get_source();
            log_view.list_turns().iter().try_for_each(|turn| {
                *total_tokens.get_or_insert(0) += turn.tokens;
                context.out.print_record("turn", &source, turn, || format_table_row(turn))
            })?;
            if !context.out.is_text {
                return if options.prints_context {
                    context.out.print_record(
                        "context",
                        &source,
                        &log_view.build_context_record(),
                        || TextRecord::Lines(Vec::new()),
                    )
                } else {
                    Ok(())
                };
            }
            context_lines.push((source, log_view.compute_context_size().format_with_limits()));
            Ok(())
        },
    )?;
    total_tokens.map_or(Ok(()), |total_tokens| {
        context.print_summary(&format!("{total_tokens} tokens in total."))
    })?;
    match &context_lines[..] {
        [(_, size)] if total_tokens.is_some() || options.prints_context => {
            context.print_summary(&format!("Context: {size}."))?
        }
        lines if options.prints_context => lines.iter().try_for_each(|(source, size)| {
            context.print_summary(&format::escape_single_line(&format!(
                "{}: {size}.",
                source.get_display_name()
            )))
        })?,
        _ => {}
    }
    context.require_turns(&query.turns, max_turn)
}

fn format_table_row(turn: &TurnRecord) -> TextRecord {
    TextRecord::Row(vec![
        ("TURN", turn.turn.to_string()),
        ("STATE", format::format_value(turn.state)),
        ("TOKENS", turn.tokens.to_string()),
        ("WORK", turn.details.work_tokens.to_string()),
        ("CALLS", turn.tool_calls.to_string()),
        ("END", turn.end.unwrap_or("(open)").into()),
        ("PROMPT", turn.prompt.unwrap_or("-").into()),
    ])
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

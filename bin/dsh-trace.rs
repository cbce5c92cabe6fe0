//! Lists deletions and prints their events.

use std::process::ExitCode;

use plumbing::{
    cli::{self, Command, CommandContext, Flag, TextRecord, format, log_printer},
    error::Result,
    ops::{
        trace::{self, DeletionRecord, Query},
        turn_list,
    },
};

const COMMAND: Command<Options> = Command {
    synopsis: &["dsh-trace [--full] [-t LIST] [--grep TEXT]... [SESSION... | --all | --stdin]"],
    description: "List the deletions that hide messages from the model, made by any tool.",
    flags: &[
        Flag::new_switch("--full", "print the hidden events too", |options| &mut options.full),
        Flag::new(
            "-t, --turn LIST",
            "only deletions that overlap these turns",
            |options, flags| flags.parse_turns(&mut options.query.turns),
        ),
        Flag::new_grep("only deletions whose hidden text contains TEXT"),
        Flag::new_ignore_case("match TEXT case-insensitively"),
        Flag::new_switch("--compactions", "list DSH's compactions too", |options| {
            &mut options.query.compactions
        }),
        Flag::new_include_hidden("show hidden text to the agent"),
        Flag::new_all("every session of the home"),
        Flag::new_stdin("the logs referenced by the records on stdin"),
    ],
};

#[derive(Default)]
struct Options {
    query: Query,
    full: bool,
}

fn run_command(context: &CommandContext, options: Options) -> Result<()> {
    let matcher = context.flags.build_grep_matcher()?;
    let query = Query { matcher, omit_hidden_text: context.omits_hidden_text(), ..options.query };
    let mut max_turn = None;
    context.for_each_log(
        context.resolve_inputs()?,
        trace::build_read_plan(),
        &mut |log_view, _| {
            max_turn = max_turn.max(Some(log_view.get_last_turn()));
            let deletions = log_view.read_deletions(&query)?;
            let source = log_view.get_source();
            if options.full && !query.omit_hidden_text {
                return log_printer::print_deletions_with_events(context, log_view, &deletions);
            }
            deletions.iter().try_for_each(|deletion| {
                context
                    .out
                    .print_record("deletion", &source, deletion, || format_table_row(deletion))
            })
        },
    )?;
    context.require_turns(&query.turns, max_turn)
}

fn format_table_row(deletion: &DeletionRecord) -> TextRecord {
    let undo_status = match (deletion.restorable, deletion.erased) {
        (true, false) => "yes",
        (true, true) => "partly",
        (false, true) => "erased",
        (false, false) => "no",
    };
    let partial_suffix = if deletion.covers_whole_turns { "" } else { " (part)" };
    let producer = deletion.producer.unwrap_or("unknown");
    TextRecord::Row(vec![
        ("SEQ", deletion.seq.to_string()),
        ("WHEN", format::format_age(deletion.time)),
        ("ACTION", deletion.action.into()),
        ("TURNS", turn_list::format_ranges(&deletion.turns, "-", ",") + partial_suffix),
        ("UNDO", undo_status.into()),
        ("BY", producer.trim_prefix("dsh-").into()),
        ("PREVIEW", format::format_value(&deletion.preview)),
    ])
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

//! Undoes a tombstone, a retire or a delete.

use std::process::ExitCode;

use plumbing::{
    cli::{self, Command, CommandContext, Flag, RestoreInput, RunMode, TextRecord, format},
    error::{Result, fail},
    ops::{
        EditTarget, RecordSource,
        hide::Direction,
        restore::{
            self, LogChanges, OperationRecord, OperationSelector, RestoreOptions, RestoreReceipt,
        },
        turn_list,
    },
};

const COMMAND: Command<Options> = Command {
    synopsis: &[
        "dsh-restore [SESSION] (-t LIST | --seq N | --child ID | --stdin)",
        "dsh-restore [--force] --trashed ID",
        "dsh-restore (--last | --list) [SESSION]",
    ],
    description: "Undo an edit. Without SESSION, edit the log on stdin and print it.",
    flags: &[
        Flag::new_switch(
            "--last",
            "undo the latest command; run again for the one before",
            |options| &mut options.last,
        ),
        Flag::new_switch("--list", "list the commands that changed the home", |options| {
            &mut options.list
        }),
        Flag::new(
            "-t, --turn LIST",
            "make these turns visible to the model again",
            |options, flags| flags.parse_turns(&mut options.log_request.turns.selection.turns),
        ),
        Flag::new(
            "--seq N",
            "undo the tombstone, or restore the step, with this seq",
            |options, flags| {
                _ = options.log_request.turns.selection.seqs.insert(flags.parse_value()?);
                Ok(())
            },
        ),
        Flag::new(
            "--child ID",
            "restore this child's row, and its session from trash",
            |options, flags| {
                _ = options.log_request.children.insert(flags.parse_value()?);
                Ok(())
            },
        ),
        Flag::new(
            "--trashed ID",
            "restore this item of dsh-ls-sessions --trash",
            |options, flags| {
                options.trash_ids.push(flags.parse_value()?);
                Ok(())
            },
        ),
        Flag::new_switch(
            "--force",
            "restore a saved log over newer events, and ask no question",
            |options| &mut options.force,
        ),
        Flag::new_switch("--forks", "restore the same messages in the user's forks", |options| {
            &mut options.includes_forks
        }),
        Flag::new_stdin("restore what these records or receipts name"),
        Flag::PLACEHOLDER,
        Flag::DRY_RUN,
        Flag::WAIT,
    ],
};

#[derive(Default)]
struct Options {
    log_request: LogChanges,
    last: bool,
    list: bool,
    trash_ids: Vec<String>,
    force: bool,
    includes_forks: bool,
}

fn run_command(context: &CommandContext, options: Options) -> Result<()> {
    let Options { log_request, trash_ids, last, list, force, includes_forks } = options;
    let selector_count = [!log_request.is_empty(), !trash_ids.is_empty(), last, list]
        .into_iter()
        .filter(|&is_set| is_set)
        .count();
    context.require_one_selector(selector_count > 0)?;
    if selector_count > 1 || !trash_ids.is_empty() && !context.flags.operands.is_empty() {
        fail!(
            Usage,
            "--trashed, --last and --list cannot be combined with another selector, nor --trashed with a SESSION"
        );
    }
    let (runner, options) = (
        &context.runner,
        RestoreOptions {
            force,
            includes_forks,
            confirmation_prompt: context.find_confirmation_prompt(),
            placeholder: context.flags.resolve_placeholder()?,
        },
    );
    let print_outcome =
        |result| context.print_surface_outcome(result, RestoreReceipt::get_effects, format_receipt);
    let mut input = RestoreInput::default();
    if list {
        let (home, id) = context.resolve_history_filter()?;
        return restore::list_operations(&home, id.as_deref())?.iter().try_for_each(
            |(source, record)| {
                context.out.print_record("operation", source, record, || format_table_row(record))
            },
        );
    } else if last {
        let (home, id) = context.resolve_history_filter()?;
        print_outcome(restore::undo_operation(
            runner,
            &home,
            &OperationSelector::Last(id),
            &options,
        ));
    } else if context.flags.stdin {
        input = RestoreInput::read_from_stdin(context)?;
    } else if !trash_ids.is_empty() {
        input.requests.entry(Some(context.resolver.find_home()?)).or_default().trash.id_prefixes =
            trash_ids;
    } else {
        match context.resolve_target()? {
            EditTarget::Stored(session) => input.add_log(session, log_request),
            ref target @ EditTarget::Piped(ref file) => {
                let home =
                    context.find_piped_home(target).filter(|_| !log_request.children.is_empty());
                let graph =
                    home.map(|home| context.resolver.load_session_graph(&home)).transpose()?;
                print_outcome(restore::restore_in_piped_log(
                    file,
                    &log_request,
                    graph.as_deref(),
                    &options,
                ));
            }
        }
    }
    for (home, request) in &input.requests {
        print_outcome(restore::restore_in_home(runner, home.as_ref(), request, &options));
    }
    for (home, id) in input.operations {
        print_outcome(Ok(restore::undo_operation(
            runner,
            &home,
            &OperationSelector::Id(id),
            &options,
        )?));
    }
    context.print_edit_summary("")
}

fn format_table_row(record: &OperationRecord) -> TextRecord {
    let state = if record.undone {
        "undone"
    } else if record.undoable {
        "undoable"
    } else {
        "-"
    };
    TextRecord::Row(vec![
        ("AGE", format::format_age(Some(record.time))),
        ("COMMAND", record.command.clone()),
        ("STATE", state.into()),
        ("SUMMARY", record.summary.clone()),
    ])
}

fn format_receipt(
    receipt: &RestoreReceipt,
    source: &RecordSource,
    run_mode: RunMode,
) -> Vec<String> {
    let description = match receipt {
        RestoreReceipt::Operation(undo) => {
            return vec![format!(
                "{} {}: {}.",
                run_mode.select_text("Undid", "Would undo"),
                undo.undone_command,
                undo.summary
            )];
        }
        RestoreReceipt::Turns(hidden_turns) if hidden_turns.action == Direction::Hide => {
            return Vec::new();
        }
        RestoreReceipt::Session(session)
            if session.sessions.is_empty() && session.child_id.is_none() =>
        {
            "its workspace and schedules".into()
        }
        RestoreReceipt::Turns(restored_turns) if restored_turns.turns.is_empty() => {
            format!(
                "nothing, since {} stays hidden",
                turn_list::format_turn_label(&restored_turns.still_hidden)
            )
        }
        RestoreReceipt::Turns(restored_turns) if restored_turns.still_hidden.is_empty() => {
            turn_list::format_turn_label(&restored_turns.turns)
        }
        RestoreReceipt::Turns(restored_turns) => format!(
            "{}; still hidden: {}",
            turn_list::format_turn_label(&restored_turns.turns),
            turn_list::format_turn_label(&restored_turns.still_hidden)
        ),
        RestoreReceipt::Session(restored_session) if restored_session.sessions.is_empty() => {
            format!("the row of {}", format::format_value(&restored_session.child_id))
        }
        RestoreReceipt::Session(restored_session) => format!(
            "{} ({} from the trash)",
            restored_session.sessions[0],
            format::format_count(restored_session.sessions.len(), "session")
        ),
        RestoreReceipt::Log(restored_log) => {
            format!("its {}", format::format_value(restored_log.category).replace('-', " "))
        }
    };
    vec![format!(
        "{}: {} {description}.",
        source.get_display_name(),
        run_mode.select_text("restored", "would restore")
    )]
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

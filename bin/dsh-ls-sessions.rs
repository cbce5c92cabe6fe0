//! Lists the sessions of a home.

use std::process::ExitCode;

use plumbing::{
    cli::{self, Command, CommandContext, Flag, TextRecord, format},
    error::{Result, fail},
    ops::{
        RecordSource,
        list_sessions::{self, Query, SessionRecord},
    },
};

const COMMAND: Command<Options> = Command {
    synopsis: &[
        "dsh-ls-sessions [--subagents | --orphans | --trash] [--cwd DIR] [--older-than AGE]",
    ],
    description: "List the sessions of a DSH home, the most recently active first.",
    flags: &[
        Flag::new_switch("--subagents", "list subagents too", |options| {
            &mut options.query.subagents
        }),
        Flag::new_switch("--orphans", "only subagents whose parent is missing", |options| {
            &mut options.query.orphans
        }),
        Flag::new_switch("--archived", "only sessions that are archived in DSH", |options| {
            &mut options.query.archived
        }),
        Flag::new_switch("--empty", "only sessions that have no prompt", |options| {
            &mut options.query.empty
        }),
        Flag::new("--cwd DIR", "only sessions whose working directory is DIR", |options, flags| {
            options.query.cwd_filter.set_directory(flags.parse_path()?)
        }),
        Flag::new("--cwd-prefix DIR", "only sessions in DIR or below it", |options, flags| {
            options.query.cwd_filter.set_prefix(flags.parse_path()?)
        }),
        Flag::new(
            "--older-than AGE",
            "only unpinned sessions inactive for AGE: 12h, 7d, 6mo or a date",
            |options, flags| {
                flags.parse_age_cutoff().map(|time| options.query.active_before = time)
            },
        ),
        Flag::new("--newer-than AGE", "only sessions active within AGE", |options, flags| {
            flags.parse_age_cutoff().map(|time| options.query.active_since = time)
        }),
        Flag::new_switch(
            "--include-pinned",
            "with --older-than, list pinned sessions too",
            |options| &mut options.query.include_pinned,
        ),
        Flag::new("--sort KEY", "the sort key, active or size", |options, flags| {
            match &*flags.parse_value::<String>()? {
                key @ ("active" | "size") => options.query.sort_by_size = key == "size",
                _ => fail!(Usage, "--sort takes active or size"),
            }
            Ok(())
        }),
        Flag::new_switch(
            "--titles",
            "read titles from the logs, not from DSH's cache",
            |options| &mut options.query.read_all_titles,
        ),
        Flag::new_switch("--trash", "list the items in the trash instead", |options| {
            &mut options.trash
        }),
        Flag::new_include_hidden("show the titles of hidden prompts to the agent"),
    ],
};

#[derive(Default)]
struct Options {
    query: Query,
    trash: bool,
}

fn run_command(context: &CommandContext, Options { mut query, trash }: Options) -> Result<()> {
    if let Some(operand) = context.flags.operands.first() {
        fail!(Usage, "unexpected operand {operand:?}");
    }
    query.omit_hidden_text = context.omits_hidden_text();
    let (sessions, errors) = match trash {
        true => {
            (list_sessions::list_trash_items(&context.resolver.find_home()?, &query)?, Vec::new())
        }
        false => list_sessions::list_home_sessions(&context.resolver.find_home()?, &query)?,
    };
    errors.iter().for_each(|error| context.diagnostics.report_error(error));
    for (source, session) in &sessions {
        context
            .out
            .print_record("session", source, session, || format_table_row(source, session))?;
    }
    if trash {
        let total_size =
            format::format_size(sessions.iter().map(|(_, session)| session.total_bytes).sum());
        context.print_summary(&format!(
            "The trash contains {}, {total_size}.",
            format::format_count(sessions.len(), "item")
        ))?;
    }
    Ok(())
}

fn format_table_row(source: &RecordSource, session: &SessionRecord) -> TextRecord {
    let mut cells = vec![
        ("SESSION", source.get_display_name().into()),
        ("SIZE", format::format_size(session.total_bytes)),
    ];
    let states = session.list_states();
    cells.extend(match &session.trash {
        Some(trash_info) => [
            ("TRASHED", format::format_age(trash_info.time)),
            ("WHAT", format::format_value(trash_info.category)),
            ("PARENT", format::format_value(&session.parent)),
        ],
        None => [
            ("ACTIVE", format::format_age(session.active)),
            ("STATE", if states.is_empty() { "-".into() } else { states.join(",") }),
            ("IN", format::format_project_name(session.cwd.as_deref())),
        ],
    });
    cells.push(("TITLE", format::format_value(&session.title)));
    TextRecord::Row(cells)
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

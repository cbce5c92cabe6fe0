//! Lists a session's subagents.

use std::process::ExitCode;

use plumbing::{
    cli::{self, Command, CommandContext, Flag, TextRecord, format},
    error::{Result, fail},
    ops::{
        LogView,
        catalog::{CatalogReader, ChildRecord, Query},
    },
};

const COMMAND: Command<Query> = Command {
    synopsis: &["dsh-find-catalog [-r] [--absent | --present] [SESSION... | --all | --stdin]"],
    description: "List the rows of a session's subagent catalog.",
    flags: &[
        Flag::new_switch("-r, --recursive", "also the rows of its subagents", |options| {
            &mut options.recursive
        }),
        Flag::new("--absent", "only rows whose session is missing", |query, _| {
            select_by_presence(query, false)
        }),
        Flag::new("--present", "only rows whose session exists", |query, _| {
            select_by_presence(query, true)
        }),
        Flag::new_switch("--running", "only running subagents", |options| &mut options.running),
        Flag::new_switch("--skip-damaged", "omit a damaged log without an error", |options| {
            &mut options.skips_damaged
        }),
        Flag::new(
            "--older-than AGE",
            "only subagents whose subtree has been inactive for AGE",
            |options, flags| {
                options.active_before = flags.parse_age_cutoff()?;
                Ok(())
            },
        ),
        Flag::new(
            "--mode MODE",
            "only continuable, one-shot, unknown or external ones",
            |options, flags| {
                options.mode = Some(flags.parse_value()?);
                Ok(())
            },
        ),
        Flag::new_switch("--retired", "list the retired rows instead", |options| {
            &mut options.retired
        }),
        Flag::new_include_hidden("show hidden text to the agent"),
        Flag::new_all("every session of the home"),
        Flag::new_stdin("the logs referenced by the records on stdin"),
    ],
};

fn select_by_presence(query: &mut Query, is_present: bool) -> Result<()> {
    if query.present.replace(is_present) == Some(!is_present) {
        fail!(Usage, "--absent and --present are mutually exclusive");
    }
    Ok(())
}

fn run_command(context: &CommandContext, mut query: Query) -> Result<()> {
    const MODES: [&str; 4] = ["continuable", "one-shot", "unknown", "external"];
    if query.mode.as_deref().is_some_and(|mode| !MODES.contains(&mode)) {
        fail!(Usage, "--mode takes one of {}", MODES.join(", "));
    }
    query.omit_hidden_text = context.omits_hidden_text();
    // --all already reads every child session, so recursion would duplicate rows.
    query.recursive &= !context.flags.all_sessions;
    let mut print_children = |log_view: &mut LogView<CatalogReader>| {
        let home = log_view.has_rows().then(|| {
            context.resolver.find_session_home(log_view.session.as_ref(), log_view.get_id())
        });
        let session_graph =
            home.flatten().map(|home| context.resolver.load_session_graph(&home)).transpose()?;
        let (children, errors) = log_view.list_children(session_graph.as_deref());
        errors.iter().for_each(|error| context.diagnostics.report_error(error));
        children.iter().try_for_each(|(source, child)| {
            context.out.print_record("child", source, child, || format_table_row(child))
        })
    };
    match query.skips_damaged {
        true => context.for_each_intact_log(query.build_read_plan(), &mut print_children),
        false => context.for_each_log(
            context.resolve_inputs()?,
            query.build_read_plan(),
            &mut |log_view, _| print_children(log_view),
        ),
    }
}

fn format_table_row(child: &ChildRecord) -> TextRecord {
    let state = match child.present {
        _ if child.running => "running",
        Some(true) => "present",
        Some(false) => "absent",
        None => "-",
    };
    TextRecord::Row(vec![
        ("CHILD", "  ".repeat(child.depth - 1) + &child.child_id),
        ("NAME", format::format_value(&child.name)),
        ("MODE", format::format_value(&child.mode)),
        ("STATE", state.into()),
        ("ACTIVE", format::format_age(child.active)),
        ("LABEL", format::format_value(&child.label)),
    ])
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

//! Deletes subagents.

use std::{collections::BTreeMap, process::ExitCode};

use plumbing::{
    cli::{self, Command, CommandContext, Flag, RunMode, SessionRequests, format},
    error::{Result, fail},
    ops::{
        Home, RecordSource, Session,
        delete_subagents::{self, DeleteOptions, DeleteSubagentReceipt, Request, Status},
        purge::{self, PurgeReceipt},
        retire::RowStatus,
    },
};

const COMMAND: Command<Options> = Command {
    synopsis: &[
        "dsh-rm-subagent [-r] SESSION (CHILD... | --all-children)",
        "dsh-rm-subagent [-r] [SESSION] --stdin",
        "dsh-rm-subagent --empty-trash",
    ],
    description: "Move subagents to the trash, and retire their rows.",
    flags: &[
        Flag::new_switch(
            "--all-children",
            "delete every subagent of SESSION, recursively",
            |options| &mut options.all_children,
        ),
        Flag::new_switch("-r, --recursive", "delete a child's own subagents too", |options| {
            &mut options.delete_options.recursive
        }),
        Flag::new_stdin("delete the children or orphans in the input records"),
        Flag::new_switch(
            "--permanent",
            "delete permanently, including what is in the trash",
            |options| &mut options.delete_options.permanent,
        ),
        Flag::new_switch(
            "--force",
            "delete a v0 or v1 log even if its last turn is open",
            |options| &mut options.delete_options.force,
        ),
        Flag::new_switch(
            "--empty-trash",
            "permanently delete the subagents in the trash",
            |options| &mut options.empty_trash,
        ),
        Flag::new_switch("--defer", "queue the rows of a busy parent", |options| {
            &mut options.delete_options.defer
        }),
        Flag::new_switch(
            "--skip-busy",
            "skip children that cannot be deleted now, without an error",
            |options| &mut options.skips_busy,
        ),
        Flag::DRY_RUN,
        Flag::WAIT,
    ],
};

#[derive(Default)]
struct Options {
    delete_options: DeleteOptions,
    all_children: bool,
    empty_trash: bool,
    skips_busy: bool,
}

fn run_command(
    context: &CommandContext,
    Options { delete_options, all_children, empty_trash, skips_busy }: Options,
) -> Result<()> {
    let operands = &context.flags.operands;
    let stdin = context.flags.stdin;
    if [operands.len() > 1, all_children, stdin, empty_trash]
        .into_iter()
        .filter(|&is_set| is_set)
        .count()
        != 1
    {
        fail!(Usage, "pass exactly one of CHILD, --all-children, --stdin and --empty-trash");
    } else if skips_busy && !stdin {
        fail!(Usage, "--skip-busy requires --stdin");
    } else if all_children && operands.is_empty() {
        fail!(Usage, "--all-children requires a SESSION");
    } else if empty_trash && !operands.is_empty() {
        fail!(Usage, "--empty-trash applies to the entire home, and takes no SESSION");
    } else if empty_trash {
        context.print_outcome(
            purge::purge_subagents(&context.runner, &context.resolver.find_home()?),
            format_purge_receipt,
        );
        return context.print_edit_summary("");
    }
    let operand_session =
        operands.first().map(|operand| context.resolver.resolve_session(operand)).transpose()?;
    let mut requests = if stdin {
        read_requests_from_records(context, operand_session.as_ref())?
    } else {
        BTreeMap::new()
    };
    if let Some(session) = operand_session.filter(|_| !stdin) {
        let request = requests.entry(session.require_home()?.clone()).or_default();
        request.children = operands[1..]
            .iter()
            .map(|operand| (session.clone(), operand.to_string_lossy().into()))
            .collect();
        request.all_children_of = all_children.then_some(session);
    }
    for (home, request) in requests {
        let result = match skips_busy {
            true => Ok(delete_subagents::delete_available_subagents(
                &context.runner,
                &home,
                request,
                delete_options,
            )),
            false => {
                delete_subagents::delete_subagents(&context.runner, &home, &request, delete_options)
            }
        };
        context.print_outcome(result, format_delete_receipt);
    }
    context.print_edit_summary(if delete_options.permanent {
        ""
    } else {
        "dsh-restore --last undoes this."
    })
}

fn read_requests_from_records(
    context: &CommandContext,
    operand_session: Option<&Session>,
) -> Result<BTreeMap<Home, Request>> {
    let mut requests = BTreeMap::<Home, Request>::new();
    let mut children = SessionRequests::<Vec<_>>::default();
    context.for_each_record(&["child", "session"], &mut |record| {
        if let Some(trash_record) = record.get_trash_record()? {
            requests
                .entry(record.resolve_matching_home(operand_session)?)
                .or_default()
                .trash
                .records
                .push(trash_record);
        } else if record.has_kind("session") && operand_session.is_some() {
            fail!(Refused, "an orphan record has no parent session; omit the SESSION operand");
        } else if record.has_kind("session") {
            let orphan = record.resolve_session()?;
            requests.entry(orphan.require_home()?.clone()).or_default().orphans.push(orphan);
        } else if !record.field_equals("mode", "external") {
            children
                .get_or_insert_root_request(record, operand_session)?
                .push(record.get_string("childId")?);
        }
        Ok(())
    })?;
    for (session, ids) in children.entries {
        let request = requests.entry(session.require_home()?.clone()).or_default();
        request.children.extend(ids.into_iter().map(|id| (session.clone(), id)));
    }
    Ok(requests)
}

fn format_delete_receipt(
    receipt: &DeleteSubagentReceipt,
    source: &RecordSource,
    run_mode: RunMode,
) -> Vec<String> {
    let label = receipt.label.as_ref().map_or_default(|label| format!(" ({label})"));
    let status = if receipt.status == Status::Deleted {
        run_mode.select_text("deleted", "would be deleted")
    } else {
        "was already missing"
    };
    let row_status = match receipt.row {
        RowStatus::Retired => {
            run_mode.select_text("; its row is retired", "; its row would be retired")
        }
        RowStatus::Deferred => "; its row is queued, since its parent is busy",
        RowStatus::None => "",
    };
    vec![format!(
        "{}: {}{label} {status}{row_status}.",
        source.get_display_name(),
        receipt.child_id
    )]
}

fn format_purge_receipt(
    receipt: &PurgeReceipt,
    _: &RecordSource,
    run_mode: RunMode,
) -> Vec<String> {
    vec![format!(
        "{} {} permanently deleted ({}).",
        receipt.child_id,
        run_mode.select_text("is", "would be"),
        format::format_size(receipt.bytes)
    )]
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

//! Checks and repairs logs.

use std::process::ExitCode;

use plumbing::{
    cli::{
        self, Command, CommandContext, Flag, TextRecord,
        check_printer::{CheckCounts, format_check},
    },
    error::{Cause, Result, fail},
    ops::{
        RecordSource,
        check::{self, CheckReport, RepairOptions},
        check_home::HomeChecker,
    },
};

const COMMAND: Command<Options> = Command {
    synopsis: &[
        "dsh-fsck [--repair [--force] [--preset NAME] [--ignore-type TYPE]...] [SESSION... | --all | --stdin]",
        "dsh-fsck --salvage SESSION",
    ],
    description: "Check whether DSH can open and continue a session, and repair it if no data would be lost.",
    flags: &[
        Flag::new_switch(
            "--repair",
            "repair the log, and save the original in the trash",
            |options| &mut options.repair,
        ),
        Flag::new(
            "--ignore-type TYPE",
            "let a repair mark this unknown event type as ignorable",
            |options, flags| {
                _ = options.repair_options.ignored_types.insert(flags.parse_value()?);
                Ok(())
            },
        ),
        Flag::new_switch(
            "--force",
            "let a repair remove unknown keys, values and versions",
            |options| &mut options.repair_options.force,
        ),
        Flag::new(
            "--preset NAME",
            "let a repair select this in place of a missing preset",
            |options, flags| {
                options.repair_options.preset = Some(flags.parse_value()?);
                Ok(())
            },
        ),
        Flag::new_switch(
            "--salvage",
            "copy the longest valid prefix into a new session",
            |options| &mut options.salvage,
        ),
        Flag::PLACEHOLDER,
        Flag::new_all("every session of the home, and unexpected files"),
        Flag::new_stdin("the logs referenced by the records on stdin"),
        Flag::DRY_RUN,
        Flag::WAIT,
    ],
};

#[derive(Default)]
struct Options {
    repair_options: RepairOptions,
    repair: bool,
    salvage: bool,
}

fn run_command(
    context: &CommandContext,
    Options { mut repair_options, repair, salvage }: Options,
) -> Result<()> {
    let (is_edit, inputs) = (repair || salvage, context.resolve_inputs_by_header()?);
    repair_options.placeholder = context.flags.resolve_placeholder()?;
    if salvage && (repair || context.flags.operands.len() != 1) {
        fail!(Usage, "--salvage takes one SESSION, and no --repair");
    } else if is_edit && inputs.iter().any(|input| !input.is_stored) {
        fail!(Usage, "--repair and --salvage require a stored log: pass a SESSION or --all");
    } else if repair_options.preset.as_ref().is_some_and(|preset| preset.trim().is_empty()) {
        fail!(Usage, "--preset requires the name of a preset");
    }
    let mut counts = CheckCounts::default();
    let mut print_check = |source: &RecordSource, check: &CheckReport| {
        counts.add_report(source, check);
        context.diagnostics.set_exit_status(u8::from(
            !check.can_continue() && (!salvage || check.created.is_empty()),
        ));
        let format_lines = || format_check(context, source, check);
        let print_result = match is_edit {
            true => context.print_receipt("check", source, check, format_lines),
            false => context
                .out
                .print_record("check", source, check, || TextRecord::Lines(format_lines())),
        };
        // An edit continues even if stdout is closed.
        print_result.or_else(|error| {
            if is_edit && error.cause == Cause::Closed { Ok(()) } else { Err(error) }
        })
    };
    let mut home_checker = HomeChecker::new(repair.then_some(&context.runner), &repair_options);
    let inputs = match salvage {
        true => inputs,
        false => context.check_homes(&mut home_checker, inputs, &mut print_check)?,
    };
    context.read_logs(inputs, check::build_read_plan(), &mut |read_result, input| {
        let session = input.session.as_ref();
        let home =
            session.and_then(|session| session.get_home()).filter(|_| context.flags.all_sessions);
        let index = home.map(|home| context.resolver.load_index(home)).transpose()?;
        let (mut source, mut check) = check::check_log(read_result, session, index.as_deref());
        match session.filter(|_| input.is_stored) {
            Some(session) if salvage => {
                check = check.salvage_session(&context.runner, session, &repair_options)?
            }
            Some(session) if repair => {
                check = check.repair_session(
                    &context.runner,
                    session,
                    index.as_deref(),
                    &repair_options,
                    &mut source,
                )?
            }
            Some(session) => check.mark_repairable_findings(session, &repair_options),
            None => {}
        }
        home_checker.extend_report(session, &mut check);
        print_check(&source, &check)
    })?;
    if context.flags.all_sessions {
        context.print_summary(&counts.format_summary(context))?;
    }
    Ok(())
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

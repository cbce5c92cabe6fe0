//! Installs the manual, the skill or the plugin, prints completions, or reports the status.

use std::{env, path::Path, process::ExitCode};

use plumbing::{
    cli::{self, Command, CommandContext, Flag, TextRecord, completions},
    error::{Result, fail},
    ops::{
        RecordSource,
        setup::{InstallBundle, SetupReceipt, status},
    },
};

const COMMAND: Command<Options> = Command {
    synopsis: &[
        "dsh-setup",
        "dsh-setup [--remove] (man | skill | plugin [--profile NAME])",
        "dsh-setup completions (bash | zsh | fish)",
    ],
    description: "Install the man pages, the agent's skill, or the companion plugin. \
                  Without arguments, print what is installed and which DSH processes are running.",
    flags: &[
        Flag::new(
            "--profile NAME",
            "install the plugin only in this DSH profile, such as web",
            |options, flags| {
                options.profile = Some(flags.parse_value()?);
                Ok(())
            },
        ),
        Flag::new_switch("--remove", "uninstall the component", |options| &mut options.remove),
    ],
};

#[derive(Default)]
struct Options {
    profile: Option<String>,
    remove: bool,
}

fn run_command(context: &CommandContext, Options { profile, remove }: Options) -> Result<()> {
    let executable = env::current_exe()?;
    let bin_directory = executable.parent().unwrap_or(&executable);
    let operands: Vec<_> =
        context.flags.operands.iter().map(|operand| operand.to_str().unwrap_or_default()).collect();
    let bundles = match (&operands[..], &profile) {
        (["plugin"], _) => {
            InstallBundle::list_for_plugin(&context.resolver.find_home()?, profile, bin_directory)?
        }
        (_, Some(_)) => fail!(Usage, "--profile applies only to the plugin"),
        ([], None) if !remove => return print_status(context, bin_directory),
        (["man"], None) => vec![InstallBundle::for_manual(bin_directory)],
        (["skill"], None) => vec![InstallBundle::for_skill(&context.resolver.find_home()?)],
        (["completions", shell_name], None) => {
            return context
                .out
                .write_bytes(completions::build_script(shell_name, bin_directory)?.as_bytes());
        }
        (["completions"], None) => fail!(Usage, "missing shell: expected bash, zsh or fish"),
        ([component], None) => fail!(
            Usage,
            "unknown component {component:?}; expected man, skill, plugin or completions"
        ),
        _ => fail!(Usage, "pass exactly one of man, skill, plugin and completions"),
    };
    bundles.iter().try_for_each(|bundle| {
        let result = bundle.run_setup(remove).and_then(|receipt| print_receipt(context, receipt));
        context.diagnostics.report_and_continue(result)
    })
}

fn print_status(context: &CommandContext, bin_directory: &Path) -> Result<()> {
    let home = context.resolver.find_home()?;
    let home_path = Some(home.directory.to_string_lossy().into());
    let source = RecordSource { home: home_path, ..RecordSource::default() };
    let suffix = if home.directory.exists() { "" } else { " (does not exist)" };
    if context.out.is_text {
        let line = format!("home: {}{suffix}", home.directory.display());
        context.out.print_colored_line(&[("", &line)])?;
    }
    for component in status::list_components(&home, bin_directory) {
        let format_text = || TextRecord::Lines(vec![component.format_line()]);
        context.out.print_record("component", &source, &component, format_text)?;
    }
    status::list_hosts(&home).iter().try_for_each(|host| {
        context.out.print_record("host", &source, host, || TextRecord::Lines(host.format_lines()))
    })
}

fn print_receipt(context: &CommandContext, receipt: SetupReceipt) -> Result<()> {
    let SetupReceipt { component, status, path } = &receipt;
    let hint = if *component == "plugin" && *status != "present" { "; restart DSH" } else { "" };
    context.print_receipt("receipt", &RecordSource::default(), &receipt, || {
        vec![format!("{component}: {status} ({path}){hint}")]
    })
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

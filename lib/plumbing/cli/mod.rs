//! Code shared by all commands: flag parsing, input, output and the exit status.

mod age;
pub mod check_printer;
pub mod completions;
mod context;
mod diagnostics;
mod edit_modes;
pub mod erase;
mod flag_table;
mod flags;
pub mod format;
mod home_check;
mod input;
pub mod log_printer;
mod markdown;
mod output;
mod progress;
mod receipts;
mod records;
mod resolver;
mod restore_input;
mod table;
mod transcript;

use std::process::ExitCode;

pub use context::CommandContext;
pub use edit_modes::SessionRequests;
use flag_table::CommandSpec;
pub use flag_table::{Command, Flag};
pub use flags::Flags;
pub use output::TextRecord;
pub use receipts::RunMode;
pub use records::InputRecord;
pub use restore_input::RestoreInput;

use crate::{error::Result, fs::platform};

/// Parses the command line, calls `run_command` and returns the exit status.
pub fn run_main<O: Default>(
    command: &Command<O>,
    run_command: fn(&CommandContext, O) -> Result<()>,
) -> ExitCode {
    platform::prepare_process();
    let spec = CommandSpec::new(
        command.synopsis,
        command.description,
        command.flags.iter().map(Flag::build_spec).collect(),
    );
    let name = command.synopsis[0].split(' ').next().unwrap_or_default();
    let (mut flags, mut options) = (Flags::new(name, spec), O::default());
    let parse_result = flags.parse_arguments(&mut |index, flags| {
        flags.call_handler(&command.flags[index].handler, &mut options)
    });
    let context = CommandContext::new(flags);
    let result = parse_result.and_then(|()| match context.flags.format_info_text()? {
        Some(info_text) => context.out.write_bytes(info_text.as_bytes()),
        None => run_command(&context, options),
    });
    context.finish_command(result)
}

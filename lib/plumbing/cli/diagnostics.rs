//! Stderr and the exit status.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use serde_json::json;

use super::{Flags, format, output::Output, progress};
use crate::{
    codec::{Layout, TailState},
    error::{Cause, Error, Result},
    events::reader::FoldResult,
    home::Session,
    ops::log_input::add_input_context,
};

pub struct Diagnostics {
    command_name: &'static str,
    usage_line: String,
    is_json: bool,
    /// Flushed before each diagnostic, so that the two streams stay in order.
    out: Arc<Output>,
    exit_status: Mutex<u8>,
    uses_grep_exit_codes: AtomicBool,
}

impl Diagnostics {
    pub(super) fn new(flags: &Flags, out: Arc<Output>) -> Self {
        let (command_name, usage_line) = (flags.command_name, flags.spec.synopsis[0].clone());
        Self {
            command_name,
            usage_line,
            is_json: flags.json_errors,
            out,
            exit_status: Mutex::new(0),
            uses_grep_exit_codes: AtomicBool::new(false),
        }
    }

    pub(super) fn get_exit_code(&self) -> ExitCode {
        ExitCode::from(*self.exit_status.lock().unwrap())
    }

    pub fn print_note(&self, message: impl Display) {
        self.print_diagnostic(None, &message.to_string(), None);
    }

    /// Reports the error in `result` and returns `Ok`. Propagates `Cause::Closed` (stdout closed).
    pub fn report_and_continue(&self, result: Result<()>) -> Result<()> {
        match result {
            Err(error) if error.cause != Cause::Closed => self.report_error(&error),
            other => return other,
        }
        Ok(())
    }

    pub fn report_error(&self, error: &Error) {
        self.print_diagnostic(Some(error.cause), &error.message, error.session.as_deref());
        self.set_exit_status(match error.cause {
            _ if self.uses_grep_exit_codes.load(Relaxed) => 2,
            Cause::Usage => 2,
            Cause::Busy => 75,
            _ => 1,
        });
    }

    /// Makes every later error exit with status 2, which reserves 1 for "no match", as in grep.
    pub fn use_grep_exit_codes(&self) {
        self.uses_grep_exit_codes.store(true, Relaxed);
    }

    /// Keeps the first nonzero `code`. Any other overrides 75 (busy), which means a retry suffices.
    pub fn set_exit_status(&self, code: u8) {
        let mut exit_status = self.exit_status.lock().unwrap();
        if matches!(*exit_status, 0 | 75) && code != 0 {
            *exit_status = code;
        }
    }

    fn print_diagnostic(&self, cause: Option<Cause>, message: &str, session: Option<&str>) {
        let command = self.command_name;
        let line = match cause {
            _ if self.is_json => {
                json!({"cause": cause, "message": message, "session": session}).to_string()
            }
            Some(Cause::Usage) => {
                format!(
                    "{command}: {}\nusage: {}",
                    format::escape_single_line(message),
                    self.usage_line
                )
            }
            _ => format!("{command}: {}", format::escape_single_line(message)),
        };
        progress::stop_reporting();
        // Write errors are ignored: there is no other stream to report them on.
        let _ = self.out.flush();
        let _ = io::stderr().write_all((line + "\n").as_bytes());
    }

    /// Reports an invalid line, a seq gap or a tail error that truncated the read.
    pub(super) fn report_read_errors<F>(
        &self,
        session: Option<&Session>,
        fold_result: &FoldResult<F>,
    ) {
        if let Some(reason) =
            fold_result.invalid_line_error.as_ref().or(fold_result.seq_gap_error.as_ref())
        {
            self.report_error(&build_corruption_error(session, reason));
        }
        self.report_tail_error(session, &fold_result.layout);
    }

    pub(super) fn report_tail_error(&self, session: Option<&Session>, layout: &Layout) {
        match layout.describe_tail_error() {
            Some(reason) if layout.tail_state == TailState::Torn => {
                let name = session.map_or("stdin".into(), Session::get_display_name);
                self.print_note(format!("{name}: {reason}; only the complete lines were read"))
            }
            Some(reason) => self.report_error(&build_corruption_error(session, &reason)),
            None => {}
        }
    }
}

fn build_corruption_error(session: Option<&Session>, reason: &str) -> Error {
    add_input_context(session, Error::new(Cause::Refused, format!("{reason}; see dsh-fsck")))
}

//! Prints the share of the input that has been read to stderr, if it is a terminal, after the first second.
//!
//! A separate thread prints it, so that a blocked terminal never blocks the holder of a lock.

use std::{
    io::{self, IsTerminal, Write},
    sync::Mutex,
    thread,
    time::Duration,
};

use super::format;
use crate::{
    codec::progress::{self, Progress},
    ops::log_input::Input,
};

/// The width of the printed progress line, or `None` if progress reporting is off.
static PROGRESS_LINE_WIDTH: Mutex<Option<usize>> = Mutex::new(None);

pub fn start_reporting(command: &'static str) {
    if !io::stderr().is_terminal() {
        return;
    }
    progress::enable_tracking();
    *PROGRESS_LINE_WIDTH.lock().unwrap() = Some(0);
    thread::spawn(move || {
        thread::sleep(Duration::from_secs(1));
        while print_progress(command) {
            thread::sleep(Duration::from_millis(200));
        }
    });
}

/// Makes the stored size of `inputs` the total.
pub(super) fn track_inputs(inputs: &[Input]) {
    let sessions = inputs.iter().filter_map(Input::get_stored_session);
    progress::start_batch(sessions.map(|session| &*session.log_path));
}

fn format_progress(Progress { read_bytes, total_bytes, pass_number }: Progress) -> String {
    let read_size = format::format_size(read_bytes);
    let Some(total_bytes) = total_bytes else { return format!("{read_size} read") };
    let pass_suffix = if pass_number > 1 { format!(", pass {pass_number}") } else { String::new() };
    let percentage = read_bytes * 100 / total_bytes.max(1);
    format!("{percentage}% ({read_size} of {}){pass_suffix}", format::format_size(total_bytes))
}

fn print_progress(command: &str) -> bool {
    let Some(width) = &mut *PROGRESS_LINE_WIDTH.lock().unwrap() else { return false };
    let status = progress::get_progress().map_or_else(|| "waiting".into(), format_progress);
    let line = format!("{command}: {status}");
    *width = line.len().max(*width);
    write!(io::stderr(), "\r{line:width$}").is_ok()
}

pub fn stop_reporting() {
    if let Some(width @ 1..) = PROGRESS_LINE_WIDTH.lock().unwrap().take() {
        let _ = write!(io::stderr(), "\r{:width$}\r", "");
    }
}

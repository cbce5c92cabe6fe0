//! The input and the text output of dsh-erase.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal},
    sync::mpsc,
    thread,
    time::Duration,
};

use same_file::Handle;

use super::{CommandContext, RunMode, format, progress};
use crate::{
    error::{Error, Result, fail},
    home::{Home, Session, session::LogLocation},
    ops::{
        RecordSource,
        erase::{Action, EraseReceipt, SecretMatcher},
        grep::secrets::{self, SecretReference},
        turn_list,
    },
};

/// Returns stdin if it is a terminal, and otherwise the terminal of this process.
pub fn open_terminal() -> io::Result<Box<dyn BufRead>> {
    if io::stdin().is_terminal() {
        return Ok(Box::new(io::stdin().lock()));
    } else if !io::stderr().is_terminal() {
        return Err(io::Error::other("there is no terminal for the confirmation prompt"));
    }
    let path = if cfg!(windows) { "CONIN$" } else { "/dev/tty" };
    Ok(Box::new(BufReader::new(File::open(path)?)))
}

/// Whether stdin has data. A pipe that stays open and empty until the timeout counts as empty.
fn has_piped_input() -> bool {
    const INPUT_TIMEOUT: Duration = Duration::from_secs(2);
    let (sender, receiver) = mpsc::channel();
    !io::stdin().is_terminal() && {
        thread::spawn(move || {
            sender.send(io::stdin().lock().fill_buf().is_ok_and(|bytes| !bytes.is_empty()))
        });
        receiver.recv_timeout(INPUT_TIMEOUT).unwrap_or(false)
    }
}

/// The secrets to erase, and the sessions of each home to erase them from. No session means all.
pub struct SecretRequest {
    pub secrets: SecretMatcher,
    pub sessions_by_home: BTreeMap<Home, Vec<Session>>,
    /// What the number of a secret counts in the input.
    item_name: &'static str,
}

impl SecretRequest {
    /// Reads the list at `path`. Errors omit `path`, in case the user passed a secret instead.
    pub fn from_file(context: &CommandContext, path: &OsStr) -> Result<Self> {
        let secrets = match (path == "-", io::stdin().is_terminal()) {
            (true, true) => {
                progress::stop_reporting();
                SecretMatcher::from_reader(rpassword::prompt_password("Secret: ")?.as_bytes())
            }
            (true, false) => SecretMatcher::from_reader(io::stdin()),
            (false, _) => {
                File::open(path).map_err(Error::from).and_then(SecretMatcher::from_reader)
            }
        };
        let secrets = secrets.map_err(|error| error.with_context("--secrets"))?;
        let mut request =
            Self { secrets, sessions_by_home: BTreeMap::new(), item_name: "the secret on line" };
        let is_stdin = || path == "-" || Handle::from_path(path).ok() == Handle::stdin().ok();
        if !context.flags.operands.is_empty() {
            let sessions = context.resolve_sessions(&context.flags.operands);
            let sessions_by_home = sessions.and_then(|sessions| context.group_by_home(sessions));
            request.sessions_by_home =
                sessions_by_home.map_err(|error| request.mask_secrets(error))?;
        } else if has_piped_input() && !is_stdin() {
            fail!(
                Usage,
                "stdin has input, but dsh-erase is not a filter and would erase from the whole \
                 home; name a SESSION, or redirect stdin from /dev/null"
            );
        } else {
            request.sessions_by_home.insert(context.resolver.find_home()?, Vec::new());
        }
        Ok(request)
    }

    /// Reads the secrets that the `secret` records on stdin point to.
    pub fn from_records(context: &CommandContext) -> Result<Self> {
        let (mut references_by_log, mut sessions_by_home) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        let mut record_count = 0;
        context.for_each_record(&["secret"], &mut |record| {
            let (seq, index) = (record.get_integer("seq")?, record.get_integer("index")? as usize);
            let reference = SecretReference { seq, index, masked: record.get_string("masked")? };
            record_count += 1;
            references_by_log
                .entry(record.get_string("log")?)
                .or_default()
                .push((record_count, reference));
            sessions_by_home.insert(record.resolve_matching_home(None)?, Vec::new());
            Ok(())
        })?;
        let mut numbers_by_secret = BTreeMap::new();
        for (log_path, references) in references_by_log {
            let (numbers, references): (Vec<usize>, Vec<_>) = references.into_iter().unzip();
            let log = Session { log_path: log_path.into(), location: LogLocation::Inactive };
            for (number, parts) in
                numbers.into_iter().zip(secrets::read_secrets(&log, &references)?)
            {
                if parts.is_empty() {
                    fail!(
                        NotFound,
                        "record {number} is out of date: its log no longer has that secret; run dsh-grep --secrets again"
                    );
                }
                numbers_by_secret.entry(parts).or_insert(number);
            }
        }
        let numbered_secrets = numbers_by_secret
            .into_iter()
            .flat_map(|(parts, number)| parts.into_iter().map(move |part| (number, part)));
        let secrets = SecretMatcher::from_numbered_secrets(&Vec::from_iter(numbered_secrets))?;
        Ok(Self { secrets, sessions_by_home, item_name: "the secret of record" })
    }

    pub fn mask_secrets(&self, error: Error) -> Error {
        Error::new(error.cause, self.secrets.redact_text(&error.message))
    }

    /// Prints which secrets were not found, and the counts. With NDJSON output, these go to stderr.
    pub fn print_summary(&self, context: &CommandContext, checked_file_count: usize) -> Result<()> {
        let unmatched_numbers = self.secrets.list_unmatched_numbers();
        for number in &unmatched_numbers {
            context.diagnostics.print_note(format!("{} {number} matched nothing", self.item_name));
        }
        let found_count = self.secrets.count_secrets() - unmatched_numbers.len();
        let counts = format!(
            "{} checked, {} found, {} not found",
            format::format_count(checked_file_count, "file"),
            format::format_count(found_count, "secret"),
            unmatched_numbers.len()
        );
        if !context.out.is_text {
            context.diagnostics.print_note(&counts);
        }
        context.print_summary(&format!("{counts}."))?;
        context.print_summary("Data already sent to the provider cannot be erased. Rotate the key.")
    }
}

pub fn format_receipt(
    receipt: &EraseReceipt,
    source: &RecordSource,
    run_mode: RunMode,
) -> Vec<String> {
    let EraseReceipt { path, jobs, deleted_schedules, .. } = receipt;
    let erased = run_mode.select_text("erased", "would erase");
    let deleted = run_mode.select_text("deleted", "would delete");
    let mut description = match receipt.action {
        _ if !jobs.is_empty() => {
            return vec![format!("The running DSH: {erased} the text of job {}.", jobs.join(", "))];
        }
        _ if !deleted_schedules.is_empty() => {
            format!("{deleted} the schedule {}", deleted_schedules.join(", "))
        }
        Action::Rewritten => {
            format!("{erased} {}", format::format_count(receipt.match_count, "occurrence"))
        }
        Action::Deleted => deleted.into(),
        Action::Skipped => "left unchanged".into(),
    };
    if let Some(turns) = receipt.turns.as_ref().filter(|turns| !turns.is_empty()) {
        description += &format!(" in {}", turn_list::format_turn_label(turns));
    }
    if receipt.uploaded == Some(true) {
        description += "; DSH had already uploaded it";
    }
    match (&receipt.title, &source.session) {
        (Some(title), _) => vec![format!("\"{title}\": {description}."), format!("  {path}")],
        (None, Some(id)) => vec![format!("{id}: {description}."), format!("  {path}")],
        (None, None) => vec![format!("{path}: {description}.")],
    }
}

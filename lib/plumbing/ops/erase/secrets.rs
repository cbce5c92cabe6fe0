//! Erases secrets from a home, with one transaction per file, until a scan under the home lock
//! finds none.

mod files;
mod scope;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use files::SecretEraser;
use scope::FileList;

use super::{
    Action, EraseReceipt, SecretMatcher, build_outcome, build_skipped_outcome,
    configured_roots::report_unknown_roots,
};
use crate::{
    codec::{parallel, progress},
    edits::erase::redact_secrets::redact_chunks,
    error::{Cause, Error, PathContext, Result},
    home::{Home, Session, operations::OperationClass},
    ops::{EditOutcome, OutcomeCallback, RecordSource, TransactionRunner},
    transaction::{HostErasure, HostMemory, Transaction},
};

/// A file can be moved or written again between a scan and its transaction.
const MAX_ERASE_ROUNDS: usize = 3;

/// Erases `secrets` from the inventories of the sessions in `session_filter`, or from all of `home`
/// if it is empty. Returns the number of files that the last scan checked.
pub fn erase_secrets(
    runner: &TransactionRunner,
    home: &Home,
    session_filter: &[Session],
    secrets: &SecretMatcher,
    report: OutcomeCallback<EraseReceipt>,
) -> Result<usize> {
    home.require_exists()?;
    let mut job = SecretJob {
        runner,
        eraser: SecretEraser::new(home, secrets),
        named_ids: session_filter.iter().map(Session::get_id).collect(),
        report,
        skipped_paths: HashSet::new(),
        clean_stamps: HashMap::new(),
        erased_session_ids: BTreeSet::new(),
        checked_file_count: 0,
    };
    job.report_outcome(report_unknown_roots(home));
    for round in 0..=MAX_ERASE_ROUNDS {
        let matching_files = runner.run_transaction(Some(home), |scan| job.scan_home(scan))?;
        let is_last_scan = matching_files.is_empty() || runner.dry_run;
        for (path, match_count) in matching_files {
            if round < MAX_ERASE_ROUNDS {
                job.erase_from_file(&path, match_count);
            } else {
                let message = "verification failed: the file still contains the secret";
                job.report_skipped(
                    &path,
                    Error::new(Cause::Failed, message).with_context(path.display()),
                );
            }
        }
        if is_last_scan {
            break;
        }
    }
    let ids = &job.erased_session_ids;
    if let Err(error) = runner.run_transaction(Some(home), |pages| pages.reload_host_pages(ids)) {
        job.report_host_error(error);
    }
    Ok(job.checked_file_count)
}

/// The size and modification time of a file.
type FileStamp = (u64, SystemTime);

struct SecretJob<'a, 'b> {
    runner: &'a TransactionRunner,
    eraser: SecretEraser<'a>,
    named_ids: Vec<String>,
    report: OutcomeCallback<'b, EraseReceipt>,
    /// The paths that were reported as left.
    skipped_paths: HashSet<PathBuf>,
    /// The files in which a scan found no secret. A later scan reads them only if they changed.
    clean_stamps: HashMap<PathBuf, FileStamp>,
    erased_session_ids: BTreeSet<String>,
    checked_file_count: usize,
}

fn read_file_stamp(path: &Path) -> Option<FileStamp> {
    let metadata = fs::metadata(path).ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

impl SecretJob<'_, '_> {
    /// Redacts the jobs of running hosts, and then returns each file that contains a secret, with
    /// its match count. Logs come first, because the other files are derived from them.
    fn scan_home(&mut self, transaction: &mut Transaction) -> Result<Vec<(PathBuf, usize)>> {
        // The snapshot holds the home lock, so no other command moves a file during the scan.
        let snapshot = transaction.read_snapshot()?;
        if !self.named_ids.is_empty() && self.eraser.session_ids.is_none() {
            let ids = scope::expand_session_ids(snapshot.read_index()?.clone(), &self.named_ids)?;
            self.eraser.session_ids = Some(ids);
        }
        let host_memory = self.redact_host_jobs(transaction).unwrap_or_else(|error| {
            self.report_host_error(error);
            HostMemory::default()
        });
        let FileList { mut files, errors, .. } = match &self.eraser.session_ids {
            Some(ids) => {
                FileList::from_sessions(snapshot.read_index()?.clone(), ids, &host_memory)?
            }
            None => FileList::from_home(&snapshot.home),
        };
        errors.into_iter().for_each(|(path, error)| self.report_skipped(&path, error));
        self.checked_file_count = files.len();
        files.retain(|path| !self.skipped_paths.contains(path));
        files.sort_by_cached_key(|path| !files::has_log_name(path));
        let unread_files = files.iter().filter(|path| !self.clean_stamps.contains_key(*path));
        progress::start_batch(unread_files.map(PathBuf::as_path));
        let (eraser, clean_stamps) = (&self.eraser, &self.clean_stamps);
        let results = parallel::map_in_order(&files, |path| match read_file_stamp(path) {
            Some(stamp) if clean_stamps.get(path) == Some(&stamp) => (None, Ok(0)),
            stamp => (stamp, eraser.count_matches(path).with_path_context(path)),
        });
        let mut matching_files = Vec::new();
        for (path, (stamp, match_count)) in files.into_iter().zip(results) {
            match match_count {
                Ok(0) => self.clean_stamps.extend(stamp.map(|stamp| (path, stamp))),
                Ok(match_count) => matching_files.push((path, match_count)),
                Err(error) => self.report_skipped(&path, error),
            }
        }
        Ok(matching_files)
    }

    /// Returns the memory of the hosts as it was read.
    fn redact_host_jobs(&mut self, transaction: &mut Transaction) -> Result<HostMemory> {
        let SecretEraser { home, secrets, session_ids, .. } = &self.eraser;
        let memory = transaction.read_host_memory(session_ids.as_ref())?;
        let mut erasure = HostErasure::default();
        for mut job in memory.jobs.iter().cloned() {
            let mut chunks: Vec<_> = job.output.iter_mut().map(|(_, text)| text).collect();
            let field_counts =
                job.fields.values_mut().map(|text| redact_chunks(secrets, &mut [text]));
            if field_counts.sum::<usize>() + redact_chunks(secrets, &mut chunks) > 0 {
                erasure.redacted_jobs.push(job);
            }
        }
        transaction.erase_host_memory(&erasure)?;
        let job_ids: Vec<_> = erasure.redacted_jobs.into_iter().map(|job| job.id).collect();
        if !job_ids.is_empty() {
            self.report_outcome(build_outcome(home, EraseReceipt::from_jobs(home, job_ids)));
        }
        Ok(memory)
    }

    fn erase_from_file(&mut self, path: &Path, match_count: usize) {
        let result = self.runner.run_transaction(Some(self.eraser.home), |transaction| {
            transaction.operation.add_change(OperationClass::Irreversible, "erased a secret");
            self.eraser.erase_from_file(transaction, path, match_count)
        });
        match result {
            Ok(outcome) => {
                self.skipped_paths.extend((!outcome.errors.is_empty()).then(|| path.into()));
                let sources = outcome
                    .receipts
                    .iter()
                    .filter(|(_, receipt)| receipt.action != Action::Skipped);
                self.erased_session_ids
                    .extend(sources.filter_map(|(source, _)| source.session.clone()));
                self.report_outcome(outcome);
            }
            Err(error) => self.report_skipped(path, error),
        }
    }

    fn report_host_error(&mut self, error: Error) {
        self.report_skipped(&super::get_memory_path(self.eraser.home), error);
    }

    fn report_skipped(&mut self, path: &Path, error: Error) {
        if self.skipped_paths.insert(path.into()) {
            self.report_outcome(build_skipped_outcome(self.eraser.home, path, error));
        }
    }

    /// Masks secrets in `outcome`: a file name, or an error that quotes a log, can contain one.
    fn report_outcome(&mut self, mut outcome: EditOutcome<EraseReceipt>) {
        let receipt_strings = outcome.receipts.iter_mut().flat_map(|(source, receipt)| {
            let RecordSource { session, log, home, root } = source;
            [session, log, home, root, &mut receipt.title]
                .into_iter()
                .flatten()
                .chain([&mut receipt.path])
        });
        let error_strings = outcome
            .errors
            .iter_mut()
            .flat_map(|error| error.session.iter_mut().chain([&mut error.message]));
        for text in receipt_strings.chain(error_strings) {
            let masked_text = self.eraser.secrets.redact_text(text);
            if masked_text != *text {
                *text = masked_text;
                // The plan of a dry run has the same paths.
                self.runner.take_previewed_steps();
            }
        }
        (self.report)(Ok(outcome));
    }
}

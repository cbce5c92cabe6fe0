//! The journal of a running transaction, from which the next editor completes or cleans up after
//! it. This is a stored format: see dsh-log(5).

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::Step;
use crate::{
    error::{Cause, Error, PathContext, Result, ignore_not_found},
    fs::{
        atomic,
        lock::{self, HeldLocks, Lock, RetryTimeout},
        paths, platform,
    },
    home::{
        Home, cache,
        operations::{self, Operation},
        queue,
    },
};

const JOURNAL_EXTENSION: &str = "journal";

#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub operation: Operation,
    pub steps: Vec<Step>,
}

/// One line of a journal.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Entry<P> {
    Start { home: PathBuf, process_token: String },
    TempDirectory(PathBuf),
    Plan(P),
    CompletedCount(usize),
}

/// The journal of this process. Its lock shows that the process is alive.
pub(super) struct Journal {
    path: PathBuf,
    file: File,
    temp_directories: BTreeSet<PathBuf>,
    /// Whether the plan must be completed. Otherwise the file is removed on drop.
    pub is_pending: bool,
    _lock: Lock,
}

impl Journal {
    pub fn create_file(home: &Home, batch: &str) -> Result<Self> {
        let directory = operations::get_operations_directory(home);
        atomic::create_directories(&directory).with_path_context(&directory)?;
        let path =
            paths::resolve_symlinks(&directory).join(batch).with_added_extension(JOURNAL_EXTENSION);
        let lock = lock::try_acquire(&path)?.ok_or_else(build_home_busy_error)?;
        let file =
            File::options().append(true).create(true).open(&path).with_path_context(&path)?;
        let mut journal =
            Self { path, file, temp_directories: BTreeSet::new(), is_pending: false, _lock: lock };
        journal.write_entry(Entry::Start {
            home: home.directory.clone(),
            process_token: atomic::PROCESS_TOKEN.clone(),
        })?;
        Ok(journal)
    }

    fn write_entry(&mut self, entry: Entry<&Plan>) -> Result<()> {
        let mut line = serde_json::to_vec(&entry).with_path_context(&self.path)?;
        line.push(b'\n');
        self.file.write_all(&line).with_path_context(&self.path)
    }

    pub fn add_temp_directory(&mut self, directory: &Path) -> Result<()> {
        if !self.temp_directories.insert(directory.into()) {
            return Ok(());
        }
        self.write_entry(Entry::TempDirectory(directory.into()))
    }

    /// A plan that consists of one atomic change needs no sync: losing it loses nothing.
    pub fn write_plan(&mut self, plan: &Plan, needs_sync: bool) -> Result<()> {
        atomic::check_fault_injection()?;
        self.write_entry(Entry::Plan(plan))?;
        if needs_sync {
            self.file
                .sync_all()
                .and_then(|()| platform::sync_directory(paths::get_parent(&self.path)))
                .with_path_context(&self.path)?;
        }
        self.is_pending = true;
        Ok(())
    }

    /// Errors are ignored, because repeating a step is harmless.
    pub fn record_progress(&mut self, completed_count: usize) {
        let _ = self.write_entry(Entry::CompletedCount(completed_count));
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if !self.is_pending {
            // A directory that was created for a new session is empty if the plan was not applied.
            self.temp_directories
                .iter()
                .for_each(|directory| atomic::remove_empty_directory(directory));
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// The journal of another process.
#[derive(Default)]
pub(super) struct StoredJournal {
    pub path: PathBuf,
    process_token: String,
    pub temp_directories: Vec<PathBuf>,
    pub plan: Option<Plan>,
    pub completed_count: usize,
}

impl StoredJournal {
    fn read(path: PathBuf, home: &Home) -> Result<Self> {
        let bytes = ignore_not_found(fs::read(&path)).with_path_context(&path)?.unwrap_or_default();
        let mut journal = Self { path, ..Self::default() };
        for line in bytes.split(|&byte| byte == b'\n') {
            match serde_json::from_slice(line) {
                // The journal was copied with its home, and its paths refer to the original.
                Ok(Entry::Start { home: directory, .. })
                    if !paths::is_same_path(&directory, &home.directory) =>
                {
                    break;
                }
                Ok(Entry::Start { process_token, .. }) => journal.process_token = process_token,
                Ok(Entry::TempDirectory(directory)) => journal.temp_directories.push(directory),
                Ok(Entry::Plan(plan)) => journal.plan = Some(plan),
                Ok(Entry::CompletedCount(count)) => journal.completed_count = count,
                Err(_) => break,
            }
        }
        Ok(journal)
    }

    pub fn is_process_alive(&self) -> bool {
        HeldLocks::new_probing().contains(&self.path)
    }

    /// Removes the temporary files of the journal's process, and then the journal.
    pub fn remove_files(&self, home: &Home) -> Result<()> {
        let mut directories = BTreeSet::from_iter(self.temp_directories.clone());
        for step in self.plan.iter().flat_map(|plan| &plan.steps) {
            match step {
                Step::CopyFile { destination, .. } => {
                    directories.insert(paths::get_parent(destination).into())
                }
                Step::MoveSession { destination, .. }
                | Step::RestoreSession { destination, .. } => {
                    directories.insert(destination.clone())
                }
                _ => false,
            };
        }
        let shared_files = [
            cache::get_legacy_cache_path(home),
            queue::get_queue_path(home),
            operations::get_log_path(home),
        ];
        let shared_directories = shared_files.map(|path| paths::get_parent(&path).to_owned());
        for directory in
            directories.iter().chain(&shared_directories).chain([&cache::get_cache_directory(home)])
        {
            atomic::remove_temp_files_of_process(directory, &self.process_token)
                .with_path_context(directory)?;
        }
        directories.iter().for_each(|directory| atomic::remove_empty_directory(directory));
        atomic::remove_path(&self.path).with_path_context(&self.path)
    }
}

pub(super) fn list_journals(home: &Home) -> Result<Vec<StoredJournal>> {
    let directory = paths::resolve_symlinks(&operations::get_operations_directory(home));
    let paths = paths::list_directory(&directory).with_path_context(&directory)?.into_iter();
    let journal_paths = paths
        .filter(|path| path.extension().is_some_and(|extension| extension == JOURNAL_EXTENSION));
    journal_paths.map(|path| StoredJournal::read(path, home)).collect()
}

/// The caller must hold the home lock. A plan exists only while its process holds that lock, unless
/// it was interrupted.
pub(super) fn has_interrupted_plan(home: &Home) -> Result<bool> {
    Ok(list_journals(home)?.iter().any(|journal| journal.plan.is_some()))
}

fn build_home_busy_error() -> Error {
    Error::new(Cause::Busy, "busy: another command is changing this home")
}

/// Waits for the lock that covers the registry, the trash, the queue and the operation log. It is
/// taken on the home's directory, so it needs no file and no free disk space.
pub(super) fn lock_home(home: &Home) -> Result<Lock> {
    const HOME_LOCK_TIMEOUT: Duration = Duration::from_secs(60);
    home.require_exists()?;
    atomic::create_directories(&home.directory).with_path_context(&home.directory)?;
    let directory = paths::resolve_symlinks(&home.directory);
    RetryTimeout::new(HOME_LOCK_TIMEOUT)
        .retry_while_busy(|| lock::try_acquire(&directory)?.ok_or_else(build_home_busy_error))
}

/// Appends `operation` to the operation log. The caller must hold the home lock.
pub(super) fn record_operation(home: &Home, operation: &Operation, needs_sync: bool) -> Result<()> {
    let path = operations::get_log_path(home);
    let append_line = || -> io::Result<()> {
        if !path.exists() {
            atomic::write_file(&path, b"")?;
        }
        atomic::check_fault_injection()?;
        let (mut file, mut last_byte) =
            (File::options().read(true).append(true).open(&path)?, *b"\n");
        if file.seek(SeekFrom::End(-1)).is_ok() {
            file.read_exact(&mut last_byte)?;
        }
        // A crash may have truncated the previous line.
        let separator = if last_byte == *b"\n" { "" } else { "\n" };
        file.write_all(format!("{separator}{}\n", serde_json::to_string(operation)?).as_bytes())?;
        if needs_sync { file.sync_data() } else { Ok(()) }
    };
    append_line().with_path_context(&path)
}

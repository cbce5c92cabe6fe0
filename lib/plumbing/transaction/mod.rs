//! Every change to a home is applied by a [`Transaction`].
//!
//! An operation plans against the transaction, which owns a snapshot of the home, takes the locks
//! and collects [`Step`]s. The plan is written to a journal, applied, and then recorded in the
//! operation log. If that is interrupted, the next editor completes it. A dry run plans in the same
//! way, but takes no lock and applies no step.

mod commit;
mod draft;
mod executor;
mod file_steps;
mod host_client;
mod host_state;
mod journal;
mod log_access;
mod log_steps;
mod rebuilt_log;
mod registry_sync;
mod runner;
mod session_steps;
mod shared_file_steps;
mod speculative_validation;
mod step;
mod validated_log;
mod working_copy;

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    path::{Path, PathBuf},
    rc::Rc,
};

pub use draft::{Draft, Revision};
pub use file_steps::LogContent;
pub use host_client::memory::{HostErasure, HostMemory, ScheduleChange};
use host_client::{HostConnection, Request};
use journal::Journal;
pub use log_steps::BackupPolicy;
pub use registry_sync::RegistryUpdate;
pub use runner::{Recovery, RecoveryAction, TransactionRunner};
use step::{LogStamp, Step};
use tempfile::NamedTempFile;
pub use validated_log::ValidatedLog;

use crate::{
    error::{Cause, Error, Result},
    fs::lock::Lock,
    home::{Home, Session, operations::Operation, snapshot::HomeSnapshot, trash},
};

pub struct Transaction<'a> {
    runner: &'a TransactionRunner,
    /// `None` for a log outside any home, whose edits have no journal and no operation log.
    home: Option<&'a Home>,
    /// What the operation log will record. The planner describes its changes here.
    pub operation: Operation,
    snapshot: Option<Rc<HomeSnapshot>>,
    steps: Vec<Step>,
    registry_updates: Vec<RegistryUpdate>,
    /// The files that hold the new content of `steps`. They are deleted on drop.
    temp_paths: Vec<PathBuf>,
    /// The state of each opened log when it was opened, by its path.
    stamps: HashMap<PathBuf, LogStamp>,
    /// The host that has each opened log open, and whether only its catalog rows may change.
    hosts: HashMap<PathBuf, (HostConnection, bool)>,
    /// The request that replaces the step of each such log.
    host_requests: HashMap<PathBuf, (HostConnection, Request)>,
    /// Idle sessions that their host must close before the plan can be applied.
    sessions_to_release: Vec<(Session, HostConnection)>,
    /// The sessions whose in-memory state a running DSH must invalidate.
    stale_ids: BTreeSet<String>,
    /// Whether the home changed under the plan, so that it must be made again without waiting.
    needs_restart: bool,
    session_locks: HashMap<PathBuf, Lock>,
    journal: Option<Journal>,
    home_lock: Option<Lock>,
}

impl<'a> Transaction<'a> {
    fn new(runner: &'a TransactionRunner, home: Option<&'a Home>) -> Self {
        let operation = Operation {
            id: runner.operation_id.clone(),
            batch: trash::generate_timestamped_id(),

            command: runner.command.into(),
            ..Operation::default()
        };
        Self {
            runner,
            home,
            operation,
            snapshot: None,
            steps: Vec::new(),
            registry_updates: Vec::new(),
            temp_paths: Vec::new(),
            stamps: HashMap::new(),
            hosts: HashMap::new(),
            host_requests: HashMap::new(),
            sessions_to_release: Vec::new(),
            stale_ids: BTreeSet::new(),
            needs_restart: false,
            session_locks: HashMap::new(),
            journal: None,
            home_lock: None,
        }
    }

    pub fn is_dry_run(&self) -> bool {
        self.runner.dry_run
    }

    /// Whether this command has completed an interrupted operation, which may have been its own.
    pub fn has_recovered(&self) -> bool {
        self.runner.has_recovered()
    }

    fn require_home(&self) -> Result<&'a Home> {
        self.home.ok_or_else(|| Error::new(Cause::Refused, "the log is outside any home"))
    }

    /// Returns the snapshot of the home, and holds the home lock from now on.
    pub fn read_snapshot(&mut self) -> Result<Rc<HomeSnapshot>> {
        let home = self.require_home()?;
        self.lock_home()?;
        Ok(self.snapshot.get_or_insert_with(|| Rc::new(HomeSnapshot::new(home.clone()))).clone())
    }

    fn lock_home(&mut self) -> Result<()> {
        let Some(home) = self.home.filter(|_| self.home_lock.is_none() && !self.is_dry_run())
        else {
            return Ok(());
        };
        self.home_lock = Some(journal::lock_home(home)?);
        if journal::has_interrupted_plan(home)? {
            return Err(self.request_restart("another command was interrupted"));
        }
        Ok(())
    }

    /// Returns the error with which the planner must end, so that the runner plans again.
    pub fn request_restart(&mut self, reason: &str) -> Error {
        self.needs_restart = true;
        Error::new(Cause::Busy, format!("busy: {reason}; retry"))
    }

    /// Whether a DSH is running in this home. The locks of editors do not count.
    pub fn is_dsh_running(&mut self) -> Result<bool> {
        let snapshot = self.read_snapshot()?;
        Ok(host_state::is_dsh_running(snapshot.read_index()?, &self.session_locks))
    }

    /// Must precede the creation of a temporary file in `directory`, so that the next editor finds
    /// it if this process is killed.
    fn register_temp_directory(&mut self, directory: &Path) -> Result<()> {
        self.open_journal()?.map_or(Ok(()), |journal| journal.add_temp_directory(directory))
    }

    fn open_journal(&mut self) -> Result<Option<&mut Journal>> {
        if let Some(home) = self.home.filter(|_| self.journal.is_none() && !self.is_dry_run()) {
            self.journal = Some(Journal::create_file(home, &self.operation.batch)?);
        }
        Ok(self.journal.as_mut())
    }

    /// Closes `temp_file`, and returns its path for a step.
    fn keep_temp_file(&mut self, temp_file: NamedTempFile) -> Result<PathBuf> {
        let temp_path = temp_file.into_temp_path().keep().map_err(|error| error.error)?;
        self.temp_paths.push(temp_path.clone());
        Ok(temp_path)
    }

    fn remove_temp_files(&mut self) {
        self.temp_paths.drain(..).for_each(|path| drop(fs::remove_file(path)));
    }

    /// Records that session `id` changes, and that a running DSH must read it again.
    fn mark_stale(&mut self, id: &str) {
        self.operation.sessions.insert(id.into());
        self.stale_ids.insert(id.into());
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        self.remove_temp_files();
    }
}

//! The transaction that applies every change to a home.
//!
//! An operation plans against a [`Transaction`], which acquires the locks, validates the drafts and
//! stages steps. The steps are then applied in [`Phase`] order. A dry run plans in the same way,
//! but acquires no locks and applies no steps.
//!
//! No step requires a rollback. After a crash or an error at any step, DSH loads every log, no data
//! is lost, and rerunning the same command completes the operation.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::File,
    path::PathBuf,
    rc::Rc,
    time::Duration,
};

use super::{Draft, host_client::HostConnection};
use crate::{
    error::{Cause, Error, Result},
    fs::{
        atomic::{self, DirectorySyncBatch},
        lock::{self, Lock, RetryTimeout},
        paths,
    },
    home::{
        Home, Session, host_report::build_session_locked_error, session::SessionContext, trash,
    },
};

/// The order in which steps are applied.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Copies the files that will be replaced to the trash.
    Backup,
    /// Queues catalog rows before their children are removed, so that no row is missed.
    Enqueue,
    /// Trims DSH's cache before the logs change, so that it never has data that they lack.
    Cache,
    /// Adds sessions to the home before their catalog rows, so that no row lacks its child.
    AddSessions,
    /// Changes each log atomically: by one append, by one rename, or through its host.
    Logs,
    /// Updates DSH's workspace and schedule lists while a rerun can still find the session.
    Registry,
    /// Removes sessions after their catalog rows, deepest first. DSH tolerates a child without a
    /// row, and a rerun finds it by its header.
    RemoveSessions,
    /// Removes the records of pending work once it is complete: queued rows and trash copies.
    Cleanup,
    /// Removes the trash directories that earlier phases left empty.
    RemoveEmptyDirectories,
}

type Step = Box<dyn FnOnce(&mut DirectorySyncBatch) -> Result<()>>;

/// How an opened log is written.
pub(super) enum WriteAccess {
    Locked { stored_bytes: u64 },
    ViaHost { host: HostConnection, rows_only: bool },
    DryRun,
}

/// When a change may be applied through a DSH host that has the session open.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HostEditPolicy {
    Never,
    BetweenTurns,
    Always,
}

/// Runs the transactions of one command with the same dry-run setting and retry timeout.
pub struct TransactionRunner {
    pub dry_run: bool,
    retry_timeout: RetryTimeout,
}

impl TransactionRunner {
    pub fn new(dry_run: bool, wait_timeout: Option<Duration>) -> Self {
        Self {
            dry_run,
            retry_timeout: RetryTimeout::new(wait_timeout.unwrap_or(RetryTimeout::DEFAULT_TIMEOUT)),
        }
    }

    /// Calls `plan` and applies the transaction. Retries both on `Cause::Busy` until the timeout.
    pub fn run_transaction<T>(&self, plan: impl FnMut(&mut Transaction) -> Result<T>) -> Result<T> {
        self.run_with_retries(false, plan)
    }

    fn run_with_retries<T>(
        &self,
        mut is_retry: bool,
        mut plan: impl FnMut(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        self.retry_timeout.retry_while_busy(|| {
            let mut transaction = Transaction::new(self, is_retry);
            is_retry = true;
            let output = plan(&mut transaction)?;
            transaction.apply_steps().map(|()| output)
        })
    }

    /// Like `run_transaction`, but after the timeout, if `can_defer` is set, calls `plan` with
    /// `true` so that it queues its catalog rows instead.
    pub fn run_transaction_or_defer<T>(
        &self,
        can_defer: bool,
        mut plan: impl FnMut(&mut Transaction, bool) -> Result<T>,
    ) -> Result<T> {
        match self.run_transaction(|transaction| plan(transaction, false)) {
            Err(error) if can_defer && error.cause == Cause::Busy => {
                self.run_with_retries(true, |transaction| plan(transaction, true))
            }
            result => result,
        }
    }
}

pub struct Transaction<'a> {
    runner: &'a TransactionRunner,
    is_retry: bool,
    /// The name of this transaction's directory in the trash.
    pub(super) trash_batch: String,
    locks: HashMap<PathBuf, Lock>,
    pub(super) hosts: Vec<Rc<RefCell<HostConnection>>>,
    access_by_log: HashMap<PathBuf, WriteAccess>,
    steps: Vec<(Phase, Step)>,
    /// The session ids, per home, whose in-memory state a running DSH must invalidate.
    stale_sessions: BTreeMap<Home, BTreeSet<String>>,
}

impl<'a> Transaction<'a> {
    fn new(runner: &'a TransactionRunner, is_retry: bool) -> Self {
        Self {
            runner,
            is_retry,
            trash_batch: trash::generate_batch_name(),
            locks: HashMap::new(),
            hosts: Vec::new(),
            access_by_log: HashMap::new(),
            steps: Vec::new(),
            stale_sessions: BTreeMap::new(),
        }
    }

    /// Whether an earlier attempt failed with `Cause::Busy`, so that the home may have changed.
    pub fn is_retry(&self) -> bool {
        self.is_retry
    }

    /// Acquires the lock of `session`, or connects to the host that holds it, then opens the log.
    pub fn open_log(&mut self, session: &Session) -> Result<Draft> {
        self.open_log_with_policy(session, HostEditPolicy::BetweenTurns)
            .with_session_context(session)
    }

    /// Like `open_log`, for a change that is invisible to the model and so allowed during a turn.
    pub fn open_log_for_catalog_edit(&mut self, session: &Session) -> Result<Draft> {
        self.open_log_with_policy(session, HostEditPolicy::Always).with_session_context(session)
    }

    /// Like `open_log`, for a change that a host cannot apply. Fails if DSH has the session open.
    pub fn open_log_exclusive(&mut self, session: &Session) -> Result<Draft> {
        self.open_log_with_policy(session, HostEditPolicy::Never).with_session_context(session)
    }

    fn open_log_with_policy(&mut self, session: &Session, policy: HostEditPolicy) -> Result<Draft> {
        let is_available = self.runner.dry_run || self.try_lock(session)?;
        let host_access =
            if is_available { None } else { Some(acquire_host_access(session, policy)?) };
        session.require_newest_generation()?;
        let log_path = paths::resolve_symlinks(&session.log_path);
        let is_writable = !self.runner.dry_run;
        let file = File::options().read(true).write(is_writable).open(&log_path)?;
        let access = match host_access {
            Some(access) => access,
            None if is_writable => WriteAccess::Locked { stored_bytes: file.metadata()?.len() },
            None => WriteAccess::DryRun,
        };
        self.access_by_log.insert(session.log_path.clone(), access);
        if is_writable {
            atomic::remove_stale_temp_files(&log_path)?;
        }
        Draft::new(file, is_writable.then_some(&log_path))
    }

    /// Opens `log` without a lock. It must be in an opened session's directory, or in the trash.
    pub fn open_secondary_log(&mut self, log: &Session) -> Result<Draft> {
        let log_path = paths::resolve_symlinks(&log.log_path);
        let is_writable = !self.runner.dry_run;
        let file = File::open(&log_path)?;
        let stored_bytes = file.metadata()?.len();
        self.access_by_log.insert(
            log.log_path.clone(),
            if is_writable { WriteAccess::Locked { stored_bytes } } else { WriteAccess::DryRun },
        );
        Draft::new(file, is_writable.then_some(&log_path))
    }

    pub fn is_dry_run(&self) -> bool {
        self.runner.dry_run
    }

    /// Whether a host has the opened log of `session`, and so updates its cache record itself.
    pub fn is_open_in_host(&self, session: &Session) -> bool {
        matches!(self.access_by_log.get(&session.log_path), Some(WriteAccess::ViaHost { .. }))
    }

    fn try_lock(&mut self, session: &Session) -> Result<bool> {
        let path = session.get_lock_path();
        if !self.locks.contains_key(&path) {
            self.locks.extend(lock::try_acquire(&path)?.map(|lock| (path.clone(), lock)));
        }
        Ok(self.locks.contains_key(&path))
    }

    /// Acquires the lock of `session`, whose files will be moved. Returns `Cause::Busy` with
    /// `busy_message` if another process holds it.
    pub fn lock_session(&mut self, session: &Session, busy_message: &str) -> Result<()> {
        // macOS allows 256 open files. Further locks are released, and reacquired for their step.
        const MAX_HELD_LOCKS: usize = 100;
        let is_available = if self.runner.dry_run { Ok(true) } else { self.try_lock(session) };
        if is_available.is_err() && !session.get_directory().exists() {
            return Err(Error::new(
                Cause::Busy,
                "busy: the session was moved or deleted concurrently",
            ))
            .with_session_context(session);
        } else if !is_available.with_session_context(session)? {
            return Err(Error::new(Cause::Busy, busy_message)).with_session_context(session);
        } else if self.locks.len() > MAX_HELD_LOCKS {
            self.locks.remove(&session.get_lock_path());
        }
        Ok(())
    }

    pub(super) fn take_access(&mut self, session: &Session) -> WriteAccess {
        self.access_by_log
            .remove(&session.log_path)
            .expect("a log is stored at most once, by the transaction that opened it")
    }

    pub(super) fn stage_step(
        &mut self,
        phase: Phase,
        step: impl FnOnce(&mut DirectorySyncBatch) -> Result<()> + 'static,
    ) {
        self.steps.push((phase, Box::new(step)));
    }

    /// Stages `step` to run under the lock of `session`, which must have passed `lock_session`.
    pub(super) fn stage_locked_step(
        &mut self,
        phase: Phase,
        session: &Session,
        step: impl FnOnce(&mut DirectorySyncBatch) -> Result<()> + 'static,
    ) {
        let is_held = self.locks.contains_key(&session.get_lock_path());
        let session = session.clone();
        self.stage_step(phase, move |batch| {
            let acquire_lock = || {
                lock::try_acquire(&session.get_lock_path())?
                    .ok_or_else(|| build_session_locked_error(session.home.as_ref()))
            };
            let _lock = (!is_held).then(acquire_lock).transpose().with_session_context(&session)?;
            step(batch).with_session_context(&session)
        });
    }

    pub(super) fn mark_stale(&mut self, home: &Home, id: &str) {
        self.stale_sessions.entry(home.clone()).or_default().insert(id.into());
    }

    fn apply_steps(mut self) -> Result<()> {
        if self.runner.dry_run {
            return Ok(());
        }
        self.steps.sort_by_key(|&(phase, _)| phase);
        let (mut batch, mut current_phase) = (DirectorySyncBatch::default(), Phase::Backup);
        let result = self.steps.into_iter().try_for_each(|(phase, step)| {
            if std::mem::replace(&mut current_phase, phase) != phase {
                batch.sync_directories()?;
            }
            step(&mut batch)
        });
        let result = result.and(batch.sync_directories().map_err(Error::from));
        drop((self.locks, self.hosts, self.access_by_log));
        self.stale_sessions
            .iter()
            .for_each(|(home, ids)| HostConnection::refresh_sessions(home, ids));
        result
    }
}

fn acquire_host_access(session: &Session, policy: HostEditPolicy) -> Result<WriteAccess> {
    if policy == HostEditPolicy::Never {
        return Err(Error::new(Cause::Busy, SESSION_LOCKED_MESSAGE));
    }
    let rows_only = policy == HostEditPolicy::Always;
    match HostConnection::connect_to_lock_holder(session)?
        .ok_or_else(|| build_session_locked_error(session.home.as_ref()))?
    {
        host if host.is_turn_running && !rows_only => {
            Err(HostConnection::build_turn_running_error())
        }
        // A catalog edit always replaces the log, so it fails before it moves any session.
        HostConnection { replace_error: Some(reason), .. } if rows_only => {
            Err(Error::new(Cause::Busy, reason).with_context("busy"))
        }
        host => Ok(WriteAccess::ViaHost { host, rows_only }),
    }
}

pub const SESSION_LOCKED_MESSAGE: &str = "busy: DSH holds this session's lock, and closing its tab or archiving it does not release the lock. Quit DSH";

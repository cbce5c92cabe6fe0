//! Obtains the right to change a session: its lock, or the cooperation of the DSH that holds it.

use std::fs::File;

use super::{Draft, HostConnection, LogStamp, Transaction};
use crate::{
    error::{Cause, Error, Result},
    fs::{atomic, lock, paths},
    home::{
        Session,
        host_report::build_session_locked_error,
        session::{LogLocation, SessionContext},
        sqlite_store,
    },
};

/// What may be asked of a DSH host that has the session open.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HostPolicy {
    Refuse,
    /// The host closes the session if it is idle.
    Release,
    EditBetweenTurns,
    EditDuringTurn,
    /// Like `EditBetweenTurns`, but a running turn is no error if the host applies pending changes.
    DeferDuringTurn,
}

impl Transaction<'_> {
    /// Acquires the lock of `session`, or connects to the host that holds it, then opens the log.
    pub fn open_log(&mut self, session: &Session) -> Result<Draft> {
        self.open_log_with_policy(session, HostPolicy::EditBetweenTurns)
    }

    /// Like `open_log`, for a change that is invisible to the model and so allowed during a turn.
    pub fn open_log_for_catalog_edit(&mut self, session: &Session) -> Result<Draft> {
        self.open_log_with_policy(session, HostPolicy::EditDuringTurn)
    }

    /// Like `open_log`. Returns `None` during a turn, if the host applies pending changes.
    pub fn open_log_unless_running(&mut self, session: &Session) -> Result<Option<Draft>> {
        self.acquire_access(session, HostPolicy::DeferDuringTurn).with_session_context(session)?;
        if self.hosts.get(&session.log_path).is_some_and(|(host, _)| host.is_turn_running) {
            self.hosts.remove(&session.log_path);
            self.stamps.remove(&session.log_path);
            return Ok(None);
        }
        self.open_log(session).map(Some)
    }

    /// Whether this transaction has opened or locked `session`. A log can be staged only once.
    pub fn has_opened(&self, session: &Session) -> bool {
        self.stamps.contains_key(&session.log_path)
    }

    /// Like `open_log`, for a change that a host cannot apply. Fails if DSH has the session open.
    pub fn open_log_exclusive(&mut self, session: &Session) -> Result<Draft> {
        self.open_log_with_policy(session, HostPolicy::Refuse)
    }

    /// Like `lock_session`, and then opens the log.
    pub fn open_log_for_move(&mut self, session: &Session) -> Result<Draft> {
        self.open_log_with_policy(session, HostPolicy::Release)
    }

    /// Acquires the lock of `session`, whose files will be moved. If a host has it open and it is
    /// idle, the host closes it once the entire plan is valid.
    pub fn lock_session(&mut self, session: &Session) -> Result<()> {
        self.acquire_access(session, HostPolicy::Release).with_session_context(session)
    }

    /// Whether a host has the opened log of `session`, and so updates its cache record itself.
    pub fn is_open_in_host(&self, session: &Session) -> bool {
        self.hosts.contains_key(&session.log_path)
    }

    fn open_log_with_policy(&mut self, session: &Session, policy: HostPolicy) -> Result<Draft> {
        if session.location == LogLocation::Inactive {
            self.stamps.insert(session.log_path.clone(), LogStamp::read(&session.log_path, None)?);
            return self.open_draft(session);
        }
        let mut open_log = || {
            self.acquire_access(session, policy)?;
            session.require_newest_generation()?;
            if !self.is_dry_run() {
                atomic::remove_stale_temp_files(&paths::resolve_symlinks(&session.log_path))?;
            }
            self.open_draft(session)
        };
        open_log().with_session_context(session)
    }

    fn open_draft(&mut self, session: &Session) -> Result<Draft> {
        let (log_path, is_writable) =
            (paths::resolve_symlinks(&session.log_path), !self.is_dry_run());
        let file = File::options()
            .read(true)
            .write(is_writable && session.get_home().is_some())
            .open(&log_path)?;
        self.register_temp_directory(paths::get_parent(&log_path))?;
        Draft::new(file, is_writable.then_some(&log_path))
    }

    fn acquire_access(&mut self, session: &Session, policy: HostPolicy) -> Result<()> {
        sqlite_store::require_not_frozen(session)?;
        if self.stamps.contains_key(&session.log_path) {
            return Ok(());
        } else if !self.is_dry_run() && !self.try_lock(session)? {
            self.connect_to_host(session, policy)?;
        }
        self.stamps.insert(session.log_path.clone(), LogStamp::from_session(session)?);
        Ok(())
    }

    fn try_lock(&mut self, session: &Session) -> Result<bool> {
        // macOS allows 256 open files. Further locks are released, and reacquired for their step.
        const MAX_HELD_LOCKS: usize = 100;
        let lock_path = session.get_lock_path();
        match lock::try_acquire(&lock_path) {
            Err(_) if !session.get_directory().exists() => {
                Err(Error::new(Cause::NotFound, "the session was moved or deleted concurrently"))
            }
            Ok(Some(lock)) => {
                if self.session_locks.len() < MAX_HELD_LOCKS {
                    self.session_locks.insert(lock_path, lock);
                }
                Ok(true)
            }
            result => result.map(|_| false),
        }
    }

    fn connect_to_host(&mut self, session: &Session, policy: HostPolicy) -> Result<()> {
        let build_busy_error = |message| Err(Error::new(Cause::Busy, message));
        if policy == HostPolicy::Refuse {
            return build_busy_error(
                "busy: DSH holds this session's lock, and closing its tab or archiving it does not release the lock. Quit DSH",
            );
        } else if policy == HostPolicy::Release
            && session.read_header().is_ok_and(|header| header.is_subagent)
        {
            return build_busy_error("busy: this subagent is running; stop it in DSH first");
        }
        let host = HostConnection::connect_to_lock_holder(session)?
            .ok_or_else(|| build_session_locked_error(session.get_home()))?;
        match policy {
            HostPolicy::DeferDuringTurn if host.is_turn_running && !host.applies_pending => {
                return build_busy_error(
                    "busy: this subagent is running, and the plugin cannot edit it; run `dsh-setup plugin` and restart DSH, or wait for it to end",
                );
            }
            HostPolicy::EditBetweenTurns | HostPolicy::Release if host.is_turn_running => {
                return build_busy_error(
                    "busy: a turn is running in DSH; wait for it to end, or stop it",
                );
            }
            HostPolicy::EditDuringTurn if let Some(reason) = &host.replace_error => {
                return Err(Error::new(Cause::Busy, reason).with_context("busy"));
            }
            HostPolicy::Release => self.sessions_to_release.push((session.clone(), host)),
            _ => {
                _ = self
                    .hosts
                    .insert(session.log_path.clone(), (host, policy == HostPolicy::EditDuringTurn))
            }
        }
        Ok(())
    }
}

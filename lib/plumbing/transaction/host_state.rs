//! Detects a running DSH, and acquires the session locks that exclude it.

use std::{
    cell::LazyCell,
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use super::{HostConnection, journal};
use crate::{
    error::{Result, fail},
    fs::{
        lock::{self, HeldLocks, Lock},
        paths,
    },
    home::{Home, Session, index::SessionIndex, processes},
};

/// Whether a host has `session` open, which on Windows a free lock does not rule out.
pub(super) fn is_open_despite_free_lock(session: &Session) -> bool {
    cfg!(windows) && HostConnection::is_open_in_any_host(session)
}

/// Acquires the lock of `session`, or returns `None` if another process holds it. Fails with
/// `Cause::Busy` if the lock would not exclude a running DSH.
pub(super) fn try_lock_session(session: &Session) -> Result<Option<Lock>> {
    let mut aliases = Vec::new();
    if cfg!(windows) {
        let processes = processes::list_recent_dsh_processes();
        if let Some(home) = session.get_home()
            && let Some(process) = (processes.iter())
                .find(|process| process.is_in_other_logon_session && process.may_use_home(home))
        {
            fail!(
                Busy,
                "busy: DSH (process {}) runs in another Windows logon session, where its lock is \
                 not visible; run this command in that logon session, or quit DSH",
                process.pid
            );
        }
        let homes = Vec::from_iter(processes.iter().filter_map(|process| process.home.as_ref()));
        aliases = session.list_lock_aliases(&homes);
    }
    lock::try_acquire_with_aliases(&session.get_lock_path(), &aliases)
}

/// Like `try_lock_session`, for the `log_path` and `lock_path` of a step in a plan for `home`.
pub(super) fn try_lock_log(
    home: Option<&Home>,
    log_path: &Path,
    lock_path: &Path,
) -> Result<Option<Lock>> {
    if cfg!(windows) && log_path.is_file() {
        return try_lock_session(&Session::from_path(log_path, home)?);
    }
    lock::try_acquire(lock_path)
}

/// Whether a host socket, a process or a held lock shows that DSH is running in this home. Ignores
/// `own_locks`, and the locks of the sessions that other editors have open.
pub(super) fn is_dsh_running(index: &SessionIndex, own_locks: &HashMap<PathBuf, Lock>) -> bool {
    if HostConnection::connect_all(&index.home).next().is_some()
        || !processes::list_dsh_process_ids(&index.home).is_empty()
    {
        return true;
    }
    let (locks, own_lock_paths) = (HeldLocks::default(), HashSet::<_>::from_iter(own_locks.keys()));
    let find_locked_directory = |session: Session| {
        (session.is_locked(&locks) && !own_lock_paths.contains(&session.get_lock_path()))
            .then(|| paths::get_parent(&paths::resolve_symlinks(&session.log_path)).to_owned())
    };
    let mut locked_directories =
        index.map_sessions(find_locked_directory).into_iter().flatten().flatten();
    let journals = LazyCell::new(|| journal::list_journals(&index.home).unwrap_or_default());
    locked_directories.any(|directory| {
        !journals.iter().any(|journal| {
            journal.temp_directories.contains(&directory) && journal.is_process_alive()
        })
    })
}

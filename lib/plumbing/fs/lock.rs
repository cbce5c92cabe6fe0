//! The session lock that DSH uses.

use std::{
    path::{Path, PathBuf},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

pub use super::platform::{HeldLocks, Lock};
use crate::error::{Cause, PathContext, Result};

/// Acquires the lock at `path`, or returns `None` if another process holds it.
pub fn try_acquire(path: &Path) -> Result<Option<Lock>> {
    try_acquire_with_aliases(path, &[])
}

/// Like `try_acquire`. On Windows it also acquires the lock of each of `aliases`, which are other
/// paths to the same file.
pub fn try_acquire_with_aliases(path: &Path, aliases: &[PathBuf]) -> Result<Option<Lock>> {
    Lock::try_acquire(path, aliases).with_path_context(path)
}

/// The remaining time that a command may wait for locks, shared by all of its sessions.
pub struct RetryTimeout(Mutex<Duration>);

impl RetryTimeout {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_millis(250);

    pub fn new(timeout: Duration) -> Self {
        Self(Mutex::new(timeout))
    }

    /// Repeats `attempt` while it fails with `Cause::Busy`, until the timeout expires. A failed
    /// attempt releases all of its locks, so no process waits while holding one.
    pub fn retry_while_busy<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let mut result = attempt();
        let mut backoff = Duration::from_millis(2);
        while result.as_ref().is_err_and(|error| error.cause == Cause::Busy)
            && !self.0.lock().unwrap().is_zero()
        {
            let start = Instant::now();
            thread::sleep(backoff);
            (result, backoff) = (attempt(), (backoff * 2).min(Duration::from_millis(50)));
            let mut remaining = self.0.lock().unwrap();
            *remaining = remaining.saturating_sub(start.elapsed());
        }
        result
    }
}

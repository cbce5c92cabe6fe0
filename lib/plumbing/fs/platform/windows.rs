//! Windows. DSH's lock is a semaphore named after the path of a lock file that is never created.

use std::{
    collections::BTreeSet,
    fs::{self, File, Metadata},
    io::{self, ErrorKind::PermissionDenied},
    iter,
    os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle},
    path::{Path, PathBuf},
    ptr::{null, null_mut},
    thread,
    time::Duration,
};

use sha2::{Digest, Sha256};
use windows_sys::Win32::{
    Foundation::{ERROR_PIPE_BUSY, WAIT_OBJECT_0, WAIT_TIMEOUT},
    System::Threading::{CreateSemaphoreW, ReleaseSemaphore, WaitForSingleObject},
};

/// Held until dropped.
pub struct Lock(#[expect(dead_code, reason = "dropping releases the semaphores")] Vec<Semaphore>);

/// DSH's namespace is private to a logon session. The second name excludes our commands in others.
const SEMAPHORE_PREFIXES: [&str; 2] = [r"Local\dsh-session-lock-", r"Global\dsh-plumbing-lock-"];

fn hash_lock_path(path: &Path) -> String {
    let path = path.to_string_lossy().replace('/', r"\").replace(r"\\?\UNC\", r"\\");
    let digest = Sha256::digest(path.trim_start_matches(r"\\?\").to_lowercase());
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Lock {
    /// Acquires the semaphores of `path` and of all its `aliases`, or none of them.
    pub fn try_acquire(path: &Path, aliases: &[PathBuf]) -> io::Result<Option<Self>> {
        let paths = iter::once(path).chain(aliases.iter().map(PathBuf::as_path));
        let hashes = BTreeSet::from_iter(paths.map(hash_lock_path));
        let names = hashes.iter().flat_map(|hash| SEMAPHORE_PREFIXES.map(|it| [it, hash].concat()));
        let semaphores: io::Result<Option<_>> =
            names.map(|name| Semaphore::try_acquire(&name)).collect();
        Ok(semaphores?.map(Self))
    }

    pub(super) fn is_held(path: &Path) -> bool {
        matches!(Self::try_acquire(path, &[]), Ok(None))
    }
}

struct Semaphore(OwnedHandle);

impl Semaphore {
    fn try_acquire(name: &str) -> io::Result<Option<Self>> {
        let name = Vec::from_iter(name.encode_utf16().chain([0]));
        // SAFETY: the name ends in NUL and outlives the call. std has no named semaphores.
        let handle = unsafe { CreateSemaphoreW(null(), 1, 1, name.as_ptr()) };
        if handle.is_null() {
            let error = io::Error::last_os_error();
            // Access is denied if an elevated process or another user has the semaphore open.
            return if error.kind() == PermissionDenied { Ok(None) } else { Err(error) };
        }
        // SAFETY: the handle is open and has no other owner.
        let handle = unsafe { OwnedHandle::from_raw_handle(handle) };
        // SAFETY: the handle is open.
        match unsafe { WaitForSingleObject(handle.as_raw_handle(), 0) } {
            WAIT_OBJECT_0 => Ok(Some(Self(handle))),
            WAIT_TIMEOUT => Ok(None),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Semaphore {
    fn drop(&mut self) {
        // SAFETY: the handle is open until after this call.
        unsafe { ReleaseSemaphore(self.0.as_raw_handle(), 1, null_mut()) };
    }
}

/// Repeats `attempt` for up to 2 s while it fails with an error that `is_transient` accepts.
fn retry_transient_errors<T>(
    is_transient: impl Fn(&io::Error) -> bool,
    attempt: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    for _ in 0..100 {
        match attempt() {
            Err(error) if is_transient(&error) => thread::sleep(Duration::from_millis(20)),
            result => return result,
        }
    }
    attempt()
}

/// Does nothing: a new file inherits the ACL of its directory, as DSH's files do.
pub fn copy_owner(_: &Path, _: &Metadata) -> io::Result<()> {
    Ok(())
}

pub fn create_private_directory(path: &Path) -> io::Result<()> {
    fs::create_dir(path)
}

/// A virus scanner, or a reader on older Windows, causes a transient `PermissionDenied`.
pub fn rename_path(source: &Path, target: &Path) -> io::Result<()> {
    retry_transient_errors(|error| error.kind() == PermissionDenied, || fs::rename(source, target))
}

/// Uses std's rename, which unlike tempfile's can replace a file that a reader has open.
pub fn replace_file(source: &Path, target: &Path) -> io::Result<()> {
    rename_path(source, target)?;
    // Windows cannot sync a directory. Flushing the file commits its rename, unless it is read-only.
    File::options().write(true).open(target).map_or(Ok(()), |file| file.sync_all())
}

pub fn sync_directory(_: &Path) -> io::Result<()> {
    Ok(())
}

/// Copies the symlink's target, because creating a symlink requires a privilege.
pub fn copy_symlink(source: &Path, destination: &Path) -> io::Result<()> {
    fs::copy(source, destination).map(drop)
}

/// Always true, because each user has a separate temporary directory.
pub fn is_owned_by_current_user(_: &Metadata) -> bool {
    true
}

pub type Channel = File;

/// Opens the named pipe at `address`.
pub fn connect_channel(address: &str) -> io::Result<Channel> {
    // The pipe is busy between the host's accepting a client and its listening for the next.
    retry_transient_errors(
        |error| error.raw_os_error() == Some(ERROR_PIPE_BUSY as i32),
        || File::options().read(true).write(true).open(address),
    )
}

/// Uninhabited: Windows has no table of held locks.
pub enum LockTable {}

impl LockTable {
    pub(super) fn read() -> Option<Self> {
        None
    }

    pub(super) fn contains(&self, _: &Path) -> bool {
        match *self {}
    }
}

/// Always `None`, so callers must assume that a changed file was replaced.
pub fn get_file_identity(_: &Metadata) -> Option<(u64, u64)> {
    None
}

pub fn get_link_count(_: &Metadata) -> u64 {
    1
}

pub fn is_stdout_closed() -> bool {
    false
}

pub fn prepare_process() {}

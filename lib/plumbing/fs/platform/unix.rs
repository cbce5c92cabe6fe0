//! Linux, macOS and the BSDs. DSH's lock is `flock` on a file.

use std::{
    fs::{self, DirBuilder, File, Metadata, TryLockError},
    io::{self, ErrorKind},
    os::unix::{
        fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, chown, symlink},
        net::UnixStream,
    },
    path::{Path, PathBuf},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::error::ignore_not_found;

/// Held until dropped.
pub struct Lock(#[expect(dead_code, reason = "closing the file releases the lock")] File);

impl Lock {
    /// Ignores `_aliases`, because every path to a file has the same lock.
    pub fn try_acquire(path: &Path, _aliases: &[PathBuf]) -> io::Result<Option<Self>> {
        for _ in 0..3 {
            let file = open_or_create(path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                result => result?,
            }
            // The file may have been replaced or moved to the trash since it was opened.
            let path_identity = ignore_not_found(fs::metadata(path))?
                .and_then(|metadata| get_file_identity(&metadata));
            if path_identity == get_file_identity(&file.metadata()?) {
                return Ok(Some(Self(file)));
            }
        }
        Ok(None)
    }

    pub(super) fn is_held(path: &Path) -> bool {
        let is_locked =
            |file: File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        File::open(path).is_ok_and(is_locked)
    }
}

fn open_or_create(path: &Path) -> io::Result<File> {
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        // On NFS, `flock` needs a file that is open for writing.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            File::options().write(true).open(path).or_else(|_| File::open(path))
        }
        result => {
            let file = result?;
            copy_owner(path, &fs::metadata(path.parent().unwrap_or(path))?).map(|()| file)
        }
    }
}

/// The device and inode of each `flock` in `/proc/locks`.
pub struct LockTable(Vec<((u32, u32), u64)>);

impl LockTable {
    /// Returns `None` outside the initial PID namespace, as in DSH's sandbox, where the table omits
    /// the locks of processes in other namespaces.
    pub(super) fn read() -> Option<Self> {
        const INITIAL_PID_NAMESPACE_INODE: u64 = 0xEFFF_FFFC;
        fs::metadata("/proc/self/ns/pid")
            .ok()
            .filter(|metadata| metadata.ino() == INITIAL_PID_NAMESPACE_INODE)?;
        let parse_line = |line: &str| {
            let [_, "FLOCK", _, "WRITE", _, file_id, ..] =
                line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let mut fields = file_id.split(':');
            let mut parse_hex_field = || u32::from_str_radix(fields.next()?, 16).ok();
            Some(((parse_hex_field()?, parse_hex_field()?), fields.next()?.parse().ok()?))
        };
        Some(Self(fs::read_to_string("/proc/locks").ok()?.lines().filter_map(parse_line).collect()))
    }

    pub(super) fn contains(&self, path: &Path) -> bool {
        let is_listed = |metadata: Metadata| {
            let device =
                (rustix::fs::major(metadata.dev() as _), rustix::fs::minor(metadata.dev() as _));
            // On btrfs and overlayfs, `stat` and the table report different anonymous devices.
            self.0.iter().any(|&(lock_device, inode)| {
                inode == metadata.ino() && (lock_device == device || device.0 == 0)
            })
        };
        !self.0.is_empty() && fs::metadata(path).is_ok_and(is_listed)
    }
}

/// Gives `path` the owner and group in `reference_metadata`. Ignores errors unless running as root.
pub fn copy_owner(path: &Path, reference_metadata: &Metadata) -> io::Result<()> {
    match chown(path, Some(reference_metadata.uid()), Some(reference_metadata.gid())) {
        Err(_) if !rustix::process::geteuid().is_root() => Ok(()),
        result => result,
    }
}

pub fn create_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

pub fn rename_path(source: &Path, target: &Path) -> io::Result<()> {
    fs::rename(source, target)
}

pub fn replace_file(source: &Path, target: &Path) -> io::Result<()> {
    fs::rename(source, target)
}

pub fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Returns the device and inode, which an append preserves and a replacement changes.
pub fn get_file_identity(metadata: &Metadata) -> Option<(u64, u64)> {
    Some((metadata.dev(), metadata.ino()))
}

pub fn get_link_count(metadata: &Metadata) -> u64 {
    metadata.nlink()
}

pub fn copy_symlink(source: &Path, destination: &Path) -> io::Result<()> {
    symlink(fs::read_link(source)?, destination)
}

/// Whether the effective user owns the file or is root.
pub fn is_owned_by_current_user(metadata: &Metadata) -> bool {
    let user_id = rustix::process::geteuid();
    user_id.is_root() || user_id.as_raw() == metadata.uid()
}

/// Whether the reader of stdout closed the pipe. Does not write to it.
pub fn is_stdout_closed() -> bool {
    let stdout = io::stdout();
    let mut poll_fds = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut poll_fds, Some(&Timespec::default())).is_ok()
        && poll_fds[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

pub type Channel = UnixStream;

pub fn connect_channel(address: &str) -> io::Result<Channel> {
    UnixStream::connect(address)
}

/// Enlarges the stdout pipe buffer. This is only an optimization, so an error is ignored.
pub fn prepare_process() {
    #[cfg(target_os = "linux")]
    let _ = rustix::pipe::fcntl_setpipe_size(io::stdout(), 1 << 20);
}

//! Atomic file operations: a crash leaves either the old or the new state, and file ownership is
//! preserved under `sudo`. Only the transaction layer, the setup and the log index call these.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, ErrorKind, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use tempfile::NamedTempFile;
use uuid::Uuid;

use super::{
    paths::{get_file_name, get_parent, list_directory, walk_tree},
    platform,
};
use crate::error::ignore_not_found;

const TEMP_FILE_MARKER: &str = ".dsh-plumbing.";
/// Hold a tree during a copy or a removal, one level deeper than DSH scans.
const STAGING_DIRECTORY: &str = ".dsh-plumbing.arriving";
pub const REMOVAL_DIRECTORY: &str = ".dsh-plumbing.leaving";

/// Part of the name of each temporary file, so that those of a killed process can be identified.
pub static PROCESS_TOKEN: LazyLock<String> =
    LazyLock::new(|| format!("{:.8}", Uuid::new_v4().to_string()));

/// Called before each file system change. In a debug build, `DSH_TEST_FAULT=error:3` fails the
/// third call, and `kill:3` exits the process there.
pub fn check_fault_injection() -> io::Result<()> {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    static FAULT_POINT_COUNT: AtomicUsize = AtomicUsize::new(0);
    let fault = cfg!(debug_assertions).then(|| std::env::var("DSH_TEST_FAULT").ok()).flatten();
    match fault.as_ref().and_then(|fault| fault.split_once(':')) {
        Some((_, fault_index))
            if fault_index.parse() != Ok(FAULT_POINT_COUNT.fetch_add(1, Relaxed) + 1) =>
        {
            Ok(())
        }
        Some(("kill", _)) => std::process::exit(137),
        Some(_) => Err(io::Error::other("an injected fault")),
        None => Ok(()),
    }
}

/// Creates a temporary file in the directory of `target`, with the mode and owner of `target`.
/// It is deleted on drop unless passed to [`commit_temp_file`].
pub fn create_temp_file(target: &Path) -> io::Result<NamedTempFile> {
    check_fault_injection()?;
    let prefix = format!("{}{TEMP_FILE_MARKER}{}.", get_file_name(target), *PROCESS_TOKEN);
    let temp_file =
        tempfile::Builder::new().prefix(&prefix).suffix(".tmp").tempfile_in(get_parent(target))?;
    let target_metadata = ignore_not_found(fs::metadata(target))?;
    platform::copy_owner(
        temp_file.path(),
        target_metadata.as_ref().unwrap_or(&fs::metadata(get_parent(target))?),
    )?;
    if let Some(target_metadata) = target_metadata {
        temp_file.as_file().set_permissions(target_metadata.permissions())?;
    }
    Ok(temp_file)
}

/// Whether `path` is a temporary file or staging tree, such as a killed command leaves behind.
pub fn is_stale_temp_path(path: &Path) -> bool {
    get_file_name(path).contains(TEMP_FILE_MARKER) && get_file_name(path).ends_with(".tmp")
        || path
            .iter()
            .any(|component| component == STAGING_DIRECTORY || component == REMOVAL_DIRECTORY)
}

/// Removes the temporary files of killed edits. The caller must have exclusive access to `target`.
pub fn remove_stale_temp_files(target: &Path) -> io::Result<()> {
    let prefix = get_file_name(target) + TEMP_FILE_MARKER;
    let is_temp_file_of_target =
        |path: &PathBuf| get_file_name(path).starts_with(&prefix) && is_stale_temp_path(path);
    list_directory(get_parent(target))?
        .into_iter()
        .filter(is_temp_file_of_target)
        .try_for_each(|path| remove_path(&path))
}

/// Removes the temporary files in `directory` whose names contain `process_token`.
pub fn remove_temp_files_of_process(directory: &Path, process_token: &str) -> io::Result<()> {
    let marker = format!("{TEMP_FILE_MARKER}{process_token}.");
    let paths = list_directory(directory)?.into_iter();
    paths
        .filter(|path| get_file_name(path).contains(&marker))
        .try_for_each(|path| remove_path(&path))
}

pub fn commit_temp_file(temp_file: NamedTempFile, target: &Path) -> io::Result<()> {
    temp_file.as_file().sync_all()?;
    check_fault_injection()?;
    let temp_path = temp_file.into_temp_path().keep()?;
    platform::replace_file(&temp_path, target)
        .inspect_err(|_| drop(fs::remove_file(&temp_path)))?;
    platform::sync_directory(get_parent(target))
}

/// Atomically replaces the content of `target`.
pub fn write_file(target: &Path, content: &[u8]) -> io::Result<()> {
    create_directories(get_parent(target))?;
    let mut temp_file = create_temp_file(target)?;
    temp_file.write_all(content)?;
    commit_temp_file(temp_file, target)
}

/// Appends `bytes` to `file`. On error, truncates `file` to its original length.
pub fn append_bytes(mut file: &File, bytes: &[u8]) -> io::Result<()> {
    check_fault_injection()?;
    let length = file.seek(SeekFrom::End(0))?;
    let result = file.write_all(bytes).and_then(|()| file.sync_all());
    if result.is_err() {
        file.set_len(length)?;
    }
    result
}

/// Removes the file, symlink or directory tree at `path`, if it exists.
pub fn remove_path(path: &Path) -> io::Result<()> {
    let Some(metadata) = ignore_not_found(fs::symlink_metadata(path))? else { return Ok(()) };
    check_fault_injection()?;
    ignore_not_found(if metadata.is_dir() {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    })
    .map(drop)
}

/// Removes `directory` if it is empty. Errors are ignored.
pub fn remove_empty_directory(directory: &Path) {
    let _ = fs::remove_dir(directory);
}

/// Creates `path` and its ancestors, each with private permissions and the owner of its parent.
pub fn create_directories(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    create_directories(get_parent(path))?;
    check_fault_injection()?;
    match platform::create_private_directory(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_dir() => return Ok(()),
        result => result?,
    }
    platform::copy_owner(path, &fs::metadata(get_parent(path))?)?;
    platform::sync_directory(get_parent(path))
}

/// Copies `source`, following symlinks, with its mode and mtime. Syncs the copy and sets its owner.
pub fn copy_file(source: &Path, destination: &Path) -> io::Result<()> {
    commit_temp_file(copy_to_temp_file(source, destination)?, destination)
}

/// Copies `source`, with its mode and mtime, to a temporary file in the directory of `target`.
pub fn copy_to_temp_file(source: &Path, target: &Path) -> io::Result<NamedTempFile> {
    create_directories(get_parent(target))?;
    let (metadata, temp_file) = (fs::metadata(source)?, create_temp_file(target)?);
    io::copy(&mut File::open(source)?, &mut temp_file.as_file())?;
    temp_file.as_file().set_permissions(metadata.permissions())?;
    temp_file.as_file().set_modified(metadata.modified()?)?;
    Ok(temp_file)
}

fn copy_tree(source: &Path, destination: &Path) -> io::Result<()> {
    for entry in walk_tree(source) {
        let entry = entry?;
        let path =
            destination.components().chain(entry.relative_path().components()).collect::<PathBuf>();
        if entry.file_type().is_symlink() {
            create_directories(get_parent(&path))?;
            platform::copy_symlink(entry.path(), &path)?;
            continue;
        } else if entry.file_type().is_dir() {
            create_directories(&path)?;
        } else {
            copy_file(entry.path(), &path)?;
        }
        platform::copy_owner(&path, &fs::metadata(entry.path())?)?;
    }
    Ok(())
}

/// Calls `populate` to build a tree in `STAGING_DIRECTORY`, then renames it to `destination`.
fn create_directory_atomically(
    destination: &Path,
    populate: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let staging_path =
        get_parent(destination).join(STAGING_DIRECTORY).join(get_file_name(destination));
    remove_path(&staging_path)?;
    populate(&staging_path)?;
    rename_path(&staging_path, destination)?;
    remove_empty_directory(get_parent(&staging_path));
    platform::sync_directory(get_parent(destination))
}

fn rename_path(source: &Path, destination: &Path) -> io::Result<()> {
    check_fault_injection()?;
    platform::rename_path(source, destination)
}

/// Batches the directory syncs of moves and removals, of which there can be thousands.
#[derive(Default)]
pub struct DirectorySyncBatch(BTreeSet<PathBuf>);

impl DirectorySyncBatch {
    /// Moves a file or tree. Neither path ever has a partial tree, even across file systems.
    pub fn move_path(&mut self, source: &Path, destination: &Path) -> io::Result<()> {
        create_directories(get_parent(destination))?;
        self.0.extend([source, destination].map(|path| get_parent(path).to_owned()));
        match rename_path(source, destination) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                // An interrupted move may have completed the copy, which appears atomically.
                if destination.symlink_metadata().is_err() {
                    create_directory_atomically(destination, |staging_path| {
                        copy_tree(source, staging_path)
                    })?;
                }
                self.remove_atomically(source)
            }
            result => result,
        }
    }

    /// Renames the synced file `temp_path` over `target`.
    pub fn replace_file(&mut self, temp_path: &Path, target: &Path) -> io::Result<()> {
        check_fault_injection()?;
        self.add_directory(get_parent(target));
        platform::replace_file(temp_path, target)
    }

    /// Removes a file, or moves a tree to `REMOVAL_DIRECTORY` so no partial tree is visible.
    fn remove_atomically(&mut self, path: &Path) -> io::Result<()> {
        self.add_directory(get_parent(path));
        if !path.is_dir() {
            return remove_path(path);
        }
        let staging_path = get_parent(path).join(REMOVAL_DIRECTORY).join(get_file_name(path));
        create_directories(get_parent(&staging_path))?;
        remove_path(&staging_path)?;
        rename_path(path, &staging_path)
    }

    /// Schedules `directory` to be synced, and its `REMOVAL_DIRECTORY` to be deleted.
    pub fn add_directory(&mut self, directory: &Path) {
        self.0.insert(directory.into());
    }

    pub fn sync_directories(&mut self) -> io::Result<()> {
        for directory in std::mem::take(&mut self.0) {
            ignore_not_found(platform::sync_directory(&directory))?;
            list_directory(&directory.join(REMOVAL_DIRECTORY))?
                .iter()
                .try_for_each(|path| remove_path(path))?;
            remove_empty_directory(&directory.join(REMOVAL_DIRECTORY));
        }
        Ok(())
    }
}

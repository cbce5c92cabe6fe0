//! Read-only queries on paths and directories.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read},
    path::{self, Component, Path, PathBuf},
};

use walkdir::{DirEntry, WalkDir};

use super::platform;
use crate::error::ignore_not_found;

/// Makes `path` absolute and removes `..` lexically, as DSH does.
pub fn make_absolute(path: &Path) -> io::Result<PathBuf> {
    let mut normalized = PathBuf::new();
    for component in path::absolute(path)?.components() {
        match component {
            Component::ParentDir => _ = normalized.pop(),
            component => normalized.push(component),
        }
    }
    Ok(normalized)
}

/// Returns the canonical form of `path`, or `path` itself if it cannot be resolved.
pub fn resolve_symlinks(path: &Path) -> PathBuf {
    dunce::canonicalize(path).unwrap_or_else(|_| path.into())
}

pub fn get_parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub fn get_file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn format_path(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

/// Whether `path` exists. A dangling symlink counts.
pub fn has_directory_entry(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Whether `left` and `right` refer to the same file or directory.
pub fn is_same_path(left: &Path, right: &Path) -> bool {
    left == right || same_file::is_same_file(left, right).unwrap_or(false)
}

pub fn have_same_bytes(left: &Path, right: &Path) -> io::Result<bool> {
    let read_bytes =
        |path| File::open(path).map(|file| BufReader::new(file).bytes().map(Result::ok));
    let have_same_length = fs::metadata(left)?.len() == fs::metadata(right)?.len();
    Ok(have_same_length
        && read_bytes(left)?
            .zip(read_bytes(right)?)
            .all(|(left_byte, right_byte)| left_byte.is_some() && left_byte == right_byte))
}

/// Whether the file has other hard links, all of which an append would affect.
pub fn has_hard_links(metadata: &fs::Metadata) -> bool {
    platform::get_link_count(metadata) > 1
}

/// Returns the paths in `directory`, or an empty list if it does not exist.
pub fn list_directory(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(directory) {
        // Windows has several error codes for a path that is not a directory.
        Err(_) if cfg!(windows) && directory.is_file() => None,
        result => ignore_not_found(result)?,
    };
    entries.into_iter().flatten().map(|entry| Ok(entry?.path())).collect()
}

/// Yields `root` and everything under it, parents first. Follows no symlink, and skips entries
/// that disappear during the walk.
pub fn walk_tree(root: &Path) -> impl Iterator<Item = io::Result<DirEntry>> + use<> {
    let entries = WalkDir::new(root).follow_root_links(false).into_iter();
    entries.filter_map(|entry| ignore_not_found(entry.map_err(io::Error::from)).transpose())
}

/// Returns the size of a file or tree, without following symlinks. A missing path counts as 0.
pub fn compute_size_bytes(path: &Path) -> io::Result<u64> {
    match ignore_not_found(path.symlink_metadata())? {
        Some(metadata) if metadata.is_dir() => {}
        metadata => return Ok(metadata.map_or_default(|metadata| metadata.len())),
    }
    let get_size_bytes = |entry: DirEntry| match entry.file_type().is_dir() {
        true => Ok(0),
        false => ignore_not_found(entry.metadata().map_err(io::Error::from))
            .map(|metadata| metadata.map_or_default(|metadata| metadata.len())),
    };
    walk_tree(path).map(|entry| entry.and_then(get_size_bytes)).sum()
}

/// Returns the sorted regular files under `root`, skipping directory symlinks and `node_modules`.
pub fn list_files_recursively(
    root: &Path,
    read_errors: &mut Vec<(PathBuf, io::Error)>,
) -> Vec<PathBuf> {
    let entries = WalkDir::new(root).sort_by_file_name().into_iter();
    let mut files = Vec::new();
    for entry in entries.filter_entry(|entry| entry.file_name() != "node_modules") {
        match entry {
            Ok(entry) => files.extend(Some(entry.into_path()).filter(|path| path.is_file())),
            Err(error) => {
                let path = error.path().unwrap_or(root).to_owned();
                read_errors.extend(
                    ignore_not_found::<()>(Err(error.into())).err().map(|error| (path, error)),
                );
            }
        }
    }
    files
}

//! Files in the user's cache directory, which is outside every home and may be emptied at any time.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{atomic, paths};

const MAX_UNUSED_FILE_AGE: Duration = Duration::from_hours(90 * 24);

pub fn find_cache_directory() -> Option<PathBuf> {
    let read_path = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let base_directory = read_path("XDG_CACHE_HOME").or_else(|| match env::consts::OS {
        "windows" => read_path("LOCALAPPDATA"),
        "macos" => Some(env::home_dir()?.join("Library/Caches")),
        _ => Some(env::home_dir()?.join(".cache")),
    })?;
    Some(base_directory.join("dsh-plumbing"))
}

/// Writes `content` to `path`, and deletes the files beside it that are long unused.
pub fn write_cache_file(path: &Path, content: &[u8]) -> io::Result<()> {
    atomic::write_file(path, content)?;
    for other_path in paths::list_directory(paths::get_parent(path))? {
        if fs::metadata(&other_path)?
            .modified()?
            .elapsed()
            .is_ok_and(|age| age > MAX_UNUSED_FILE_AGE)
        {
            fs::remove_file(other_path)?;
        }
    }
    Ok(())
}

//! Maps the project of each session to its new one.

use std::path::Path;

use crate::{
    edits::change_cwd::{is_windows_path, replace_path_prefix},
    error::{Result, fail},
    fs::paths,
};

pub struct Destination {
    directory: String,
    /// The spellings of `--from`: as given, and with symlinks resolved. Empty without `--from`.
    old_directories: Vec<String>,
}

impl Destination {
    pub fn new(directory: &Path, old_directory: Option<&Path>) -> Result<Self> {
        if !directory.is_dir() {
            fail!(
                NotFound,
                "{}: the destination is not an existing directory",
                directory.display()
            );
        }
        let real_path = paths::resolve_symlinks(&paths::make_absolute(directory)?);
        let Ok(real_path) = real_path.into_os_string().into_string() else {
            fail!(
                Refused,
                "{}: the destination's path is not valid UTF-8, so a log cannot store it",
                directory.display()
            )
        };
        let old_directories = old_directory.map_or(Ok(Vec::new()), list_spellings)?;
        Ok(Self { directory: real_path, old_directories })
    }

    pub fn get_old_directory(&self) -> Option<&str> {
        self.old_directories.first().map(String::as_str)
    }

    /// Returns the new project of a session that works in `cwd`, or `None` if `--from` excludes it.
    pub fn map_cwd(&self, cwd: Option<&str>) -> Option<String> {
        if self.old_directories.is_empty() {
            return Some(self.directory.clone());
        }
        let new_cwd = (self.old_directories.iter())
            .find_map(|old_directory| replace_path_prefix(cwd?, old_directory, &self.directory))?;
        // DSH keys a workspace by its real path.
        Some(paths::format_path(&paths::resolve_symlinks(Path::new(&new_cwd))))
    }
}

fn list_spellings(directory: &Path) -> Result<Vec<String>> {
    let text = paths::format_path(directory);
    if if cfg!(windows) { text.starts_with('/') } else { is_windows_path(&text) } {
        return Ok(vec![text]);
    }
    // A renamed directory no longer exists, or is a symlink to its new path.
    let path = paths::make_absolute(directory)?;
    let real_paths =
        path.ancestors().filter(|ancestor| ancestor.exists()).take(2).map(|ancestor| {
            paths::resolve_symlinks(ancestor).join(path.strip_prefix(ancestor).unwrap_or(&path))
        });
    Ok([path.clone()].into_iter().chain(real_paths).map(|path| paths::format_path(&path)).collect())
}

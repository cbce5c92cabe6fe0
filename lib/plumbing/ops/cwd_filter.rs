//! Selects sessions by their working directory.

use std::{
    env,
    path::{Path, PathBuf},
};

use crate::{error::Result, fs::paths};

/// Each field has the spellings of one directory, or is empty to match every session.
#[derive(Default)]
pub struct CwdFilter {
    directories: Vec<PathBuf>,
    prefixes: Vec<PathBuf>,
}

impl CwdFilter {
    pub fn set_directory(&mut self, directory: impl AsRef<Path>) -> Result<()> {
        list_spellings(directory.as_ref()).map(|spellings| self.directories = spellings)
    }

    pub fn set_prefix(&mut self, directory: impl AsRef<Path>) -> Result<()> {
        list_spellings(directory.as_ref()).map(|spellings| self.prefixes = spellings)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.directories.is_empty() && self.prefixes.is_empty()
    }

    pub(super) fn matches_cwd(&self, cwd: Option<&str>) -> bool {
        let Some(cwd) = cwd else { return self.is_empty() };
        // On Unix, `Path` does not split the cwd of a session that was recorded on Windows.
        let is_windows_prefix = |prefix: &Path| {
            let prefix = prefix.to_str().map(|prefix| prefix.trim_end_matches('\\'));
            prefix
                .and_then(|prefix| cwd.strip_prefix(prefix))
                .is_some_and(|rest| rest.starts_with('\\'))
        };
        let is_prefix =
            |prefix: &PathBuf| Path::new(cwd).starts_with(prefix) || is_windows_prefix(prefix);
        (self.directories.is_empty() || self.directories.iter().any(|path| path == Path::new(cwd)))
            && (self.prefixes.is_empty() || self.prefixes.iter().any(is_prefix))
    }
}

/// Returns `directory` as given, which may be a path of another system, made absolute,
/// canonicalized, and joined to the shell's `$PWD`, which keeps symlinks.
fn list_spellings(directory: &Path) -> Result<Vec<PathBuf>> {
    let absolute = paths::make_absolute(directory)?;
    let mut spellings = vec![directory.into(), paths::resolve_symlinks(&absolute), absolute];
    let shell_directory = env::var_os("PWD").map(PathBuf::from);
    if let Some(base) = shell_directory.filter(|base| paths::is_same_path(base, ".".as_ref())) {
        let logical_path = paths::make_absolute(&base.join(directory))?;
        // After a symlink, `..` can lead to another directory than it does for the kernel.
        if paths::is_same_path(&logical_path, &spellings[1]) {
            spellings.push(logical_path);
        }
    }
    Ok(spellings)
}

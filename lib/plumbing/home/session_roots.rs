//! Finds every sessions root of a home. Profiles can have different roots, and still share the
//! attachments and the cache.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use regex_lite::Regex;

use super::{Home, host_report, profiles, sqlite_store};
use crate::{
    error::{PathContext, Result, fail},
    fs::paths,
};

/// Returns `home` once for each of its roots. Fails with the reason if it may have sessions that
/// cannot be listed: in a SQLite store, or in a root that is missing or cannot be determined.
pub fn list_all_roots(home: &Home) -> Result<Vec<Home>> {
    let reports = host_report::load_reports(home);
    let mut roots: BTreeSet<_> =
        reports.iter().filter_map(|report| report.directories.sessions.clone()).collect();
    roots.insert(home.sessions_root.clone());
    let profile_directories =
        profiles::list_profiles(home).into_iter().map(|profile| profile.directory);
    for directory in profile_directories.chain([home.directory.clone()]) {
        for path in paths::list_directory(&directory).with_path_context(&directory)? {
            if path.extension().is_some_and(|extension| extension == "yml" || extension == "yaml") {
                roots.extend(read_configured_roots(home, &path).with_path_context(&path)?);
            }
        }
    }
    let default_root = Home::from_directory(home.directory.clone()).sessions_root;
    if paths::has_directory_entry(&default_root) {
        roots.insert(default_root);
    } else if home.sessions_root != default_root {
        roots.remove(&default_root);
    }
    let build_home = |sessions_root: PathBuf| {
        let home = Home { directory: home.directory.clone(), sessions_root };
        if !home.sessions_root.is_dir() {
            fail!(NotFound, "the sessions root {} is missing", home.sessions_root.display());
        } else if sqlite_store::has_store(&home) {
            fail!(Refused, "{} has a SQLite store", home.sessions_root.display());
        }
        Ok(home)
    };
    roots.into_iter().map(build_home).collect()
}

/// Returns the `root` of each session-persistence row in the DSH configuration file at `path`.
fn read_configured_roots(home: &Home, path: &Path) -> Result<Vec<PathBuf>> {
    static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        [
            r"(?m)^[ \t]*- ",
            r#"(?m)^[^#\n]*?\broot["']?[ \t]*:[ \t]*([^\r\n,}]*)"#,
            r#"^!!js dshHomePath\(["']([^"']+)["']\)$"#,
        ]
        .map(|pattern| Regex::new(pattern).expect("the regex is valid"))
    });
    let [row_start, root_field, home_path_call] = &*PATTERNS;
    let text = String::from_utf8_lossy(&fs::read(path)?).into_owned();
    let rows = row_start
        .split(&text)
        .filter(|row| row.contains("session-persistence") || row.starts_with("id: sessions"));
    let parse_root = |field: regex_lite::Captures| {
        let value = field[1].trim();
        let literal_path = Path::new(value.trim_matches(['"', '\'']));
        match home_path_call.captures(value) {
            Some(call) => Ok(home.directory.join(&call[1])),
            None if literal_path.is_absolute() => Ok(literal_path.into()),
            None => fail!(Refused, "the sessions root {value:?} is not an absolute path"),
        }
    };
    rows.flat_map(|row| root_field.captures_iter(row)).map(parse_root).collect()
}

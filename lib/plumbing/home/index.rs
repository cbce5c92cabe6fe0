//! An index of the sessions in a home.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use super::{Home, Session, cache, path_encoding, session, sqlite_store};
use crate::{
    codec::parallel,
    error::{Error, PathContext, Result, fail, ignore_not_found},
    fs::{get_current_time_ms, paths},
    home::session::LogLocation,
    model::id_prefix::resolve_id_prefix,
};

/// Built from directory names only, so that looking up one session opens no other log.
pub struct SessionIndex {
    pub home: Home,
    /// The time before the directories were listed, in Unix ms.
    pub scanned_at: i64,
    has_sqlite_store: bool,
    /// Maps a session directory name to indexes into `project_directories`: one, in a valid home.
    project_indexes_by_name: BTreeMap<String, Vec<usize>>,
    pub project_directories: Vec<PathBuf>,
    /// Errors from listing project directories. If there are any, no session is provably absent.
    errors: Vec<Error>,
    /// Maps a session id to its cache record and DSH's backup copies of that record.
    cache_records: OnceLock<Result<HashMap<String, Vec<PathBuf>>>>,
}

impl SessionIndex {
    pub fn scan_home(home: &Home) -> Result<Self> {
        home.require_exists()?;
        let scanned_at = get_current_time_ms();
        let mut project_directories =
            paths::list_directory(&home.sessions_root).with_path_context(&home.sessions_root)?;
        project_directories.sort();
        // A link to another project directory is an alias, and does not duplicate its sessions.
        let links =
            project_directories.extract_if(.., |path| path.is_symlink()).collect::<Vec<_>>();
        for link in links {
            if !project_directories.iter().any(|path| paths::is_same_path(path, &link)) {
                project_directories.push(link);
            }
        }
        project_directories.push(home.get_move_staging_directory());
        let mut project_indexes_by_name = BTreeMap::<_, Vec<_>>::new();
        let mut errors = Vec::new();
        for (project_index, project_directory) in project_directories.iter().enumerate() {
            let listing = list_entry_names(project_directory)
                .with_path_context(project_directory)
                .map_err(|error| errors.push(error));
            for name in listing.unwrap_or_default() {
                project_indexes_by_name.entry(name).or_default().push(project_index);
            }
        }
        Ok(Self {
            home: home.clone(),
            scanned_at,
            has_sqlite_store: sqlite_store::has_store(home),
            project_indexes_by_name,
            project_directories,
            errors,
            cache_records: OnceLock::new(),
        })
    }

    /// Returns the ids decoded from the directory names. A directory may contain no log.
    pub fn list_session_ids(&self) -> impl Iterator<Item = String> {
        self.project_indexes_by_name.keys().map(|name| path_encoding::decode_session_id(name))
    }

    fn find_session_in_project(&self, project_index: usize, name: &str) -> Result<Option<Session>> {
        let directory = self.project_directories[project_index].join(name);
        let newest_log =
            session::find_newest_generation(&directory).with_path_context(&directory)?;
        Ok(newest_log
            .map(|log| Session { log_path: log, location: LogLocation::Home(self.home.clone()) }))
    }

    /// Returns every session with exactly this `id`: at most one, in a valid home.
    fn list_sessions_with_id(&self, id: &str) -> Result<Vec<Session>> {
        let name = path_encoding::encode_session_directory(id);
        let project_indexes = self.project_indexes_by_name.get(&name).into_iter().flatten();
        project_indexes
            .filter_map(|&project_index| {
                self.find_session_in_project(project_index, &name).transpose()
            })
            .collect()
    }

    /// Returns the session with exactly this `id`. `None` guarantees that it does not exist.
    pub fn find_session(&self, id: &str) -> Result<Option<Session>> {
        let mut sessions = self.list_sessions_with_id(id)?;
        if let [first, second, ..] = &sessions[..] {
            let [first, second] = [first, second]
                .map(|session| paths::get_file_name(paths::get_parent(session.get_directory())));
            fail!(
                Refused,
                "session {id} exists in two projects: {first} and {second}; dsh-fsck --repair merges \
                 the copies"
            );
        }
        if sessions.is_empty() && self.is_in_sqlite_store(id) {
            return Err(sqlite_store::build_refusal().with_session_context(id));
        }
        match self.errors.first() {
            Some(error) if sessions.is_empty() => Err(error
                .clone()
                .with_context(format_args!("cannot determine whether {id} exists"))),
            _ => Ok(sessions.pop()),
        }
    }

    /// Returns whether session `id` exists, or `None` if an I/O error makes that unknown.
    pub fn has_session(&self, id: &str) -> Option<bool> {
        let is_found = !self.list_sessions_with_id(id).ok()?.is_empty();
        (is_found || self.errors.is_empty() && !self.is_in_sqlite_store(id)).then_some(is_found)
    }

    /// Resolves `id_prefix` to a session: an exact id match, or else a unique prefix match.
    pub fn resolve_session(&self, id_prefix: &str) -> Result<Session> {
        let mut ids = Vec::new();
        for prefix in [id_prefix.to_owned(), format!("session-{id_prefix}")] {
            if self.has_session(&prefix) == Some(true) {
                return self
                    .find_session(&prefix)
                    .map(|session| session.expect("the session's existence was just checked"));
            }
            let prefix = path_encoding::encode_session_directory(&prefix);
            let names = self.project_indexes_by_name.range(prefix.clone()..).map(|(name, _)| name);
            ids.extend(
                names
                    .take_while(|name| name.starts_with(&prefix))
                    .map(|name| path_encoding::decode_session_id(name)),
            );
        }
        ids.retain(|id| self.has_session(id) != Some(false));
        let id = resolve_id_prefix(id_prefix, ids.iter().map(String::as_str))?;
        match (self.errors.first(), id.map(|id| self.find_session(id)).transpose()?.flatten()) {
            (Some(error), _) => Err(error.clone()),
            (None, Some(session)) => Ok(session),
            (None, None) => {
                fail!(NotFound, "no session id starts with {id_prefix}; see dsh-ls-sessions")
            }
        }
    }

    /// Calls `callback` on every session in parallel, and returns the results in id order.
    /// Each unreadable directory yields an `Err`.
    pub fn map_sessions<T: Send>(&self, callback: impl Fn(Session) -> T + Sync) -> Vec<Result<T>> {
        let session_locations =
            self.project_indexes_by_name.iter().flat_map(|(name, project_indexes)| {
                project_indexes.iter().map(move |&project_index| (project_index, name))
            });
        let session_locations: Vec<_> = session_locations.collect();
        let results = parallel::map_in_order(&session_locations, |&(project_index, name)| {
            self.find_session_in_project(project_index, name)
                .map(|session| session.map(&callback))
                .transpose()
        });
        self.errors.iter().cloned().map(Err).chain(results.into_iter().flatten()).collect()
    }

    pub fn list_cache_records(&self, id: &str) -> Result<&[PathBuf]> {
        let records_by_id =
            self.cache_records.get_or_init(|| cache::list_records_by_id(&self.home));
        Ok(records_by_id.as_ref().map_err(Error::clone)?.get(id).map_or_default(Vec::as_slice))
    }

    /// Whether session `id` exists in DSH's SQLite store, where it may have no log.
    pub fn is_in_sqlite_store(&self, id: &str) -> bool {
        self.has_sqlite_store && sqlite_store::has_session(&self.home, id)
    }
}

fn list_entry_names(project_directory: &Path) -> std::io::Result<Vec<String>> {
    let entries = ignore_not_found(fs::read_dir(project_directory))?.into_iter().flatten();
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

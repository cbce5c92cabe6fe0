//! Resolves the home and the SESSION operands of a command.

use std::{
    collections::HashMap,
    env,
    ffi::{OsStr, OsString},
    path::{self, Path},
    sync::{Arc, Mutex},
};

use crate::{
    error::{Result, fail},
    home::{
        Home, Session, index::SessionIndex, session::find_newest_generation,
        session_graph::SessionGraph,
    },
    ops::list_sessions,
};

/// Whether a SESSION operand is an id or a prefix of one, and not a path, `.` or `@`.
pub(super) fn is_id_prefix(operand: &OsStr) -> bool {
    let name = operand.to_string_lossy();
    let has_log_extension =
        [".jsonl", ".zstd", ".ndjson", ".zst"].iter().any(|extension| name.ends_with(extension));
    !(name.contains(path::is_separator) || matches!(&*name, "." | ".." | "@") || has_log_extension)
}

pub struct SessionResolver {
    /// The values of `--home` and `--root`.
    home_directory: Option<OsString>,
    sessions_root: Option<OsString>,
    indexes: Mutex<HashMap<Home, Arc<SessionIndex>>>,
    session_graphs: Mutex<HashMap<Home, Arc<SessionGraph>>>,
}

impl SessionResolver {
    pub(super) fn new(home_directory: Option<OsString>, sessions_root: Option<OsString>) -> Self {
        Self {
            home_directory,
            sessions_root,
            indexes: Mutex::default(),
            session_graphs: Mutex::default(),
        }
    }

    pub fn find_home(&self) -> Result<Home> {
        Home::resolve_home(self.home_directory.clone(), self.sessions_root.clone())
    }

    /// Returns the session index of `home`, which is scanned once and then cached.
    pub fn load_index(&self, home: &Home) -> Result<Arc<SessionIndex>> {
        let mut indexes = self.indexes.lock().unwrap();
        if !indexes.contains_key(home) {
            indexes.insert(home.clone(), Arc::new(SessionIndex::scan_home(home)?));
        }
        Ok(indexes[home].clone())
    }

    /// Discards the cached indexes, after an edit that adds or moves sessions.
    pub fn clear_indexes(&self) {
        self.indexes.lock().unwrap().clear();
    }

    /// Returns the session graph of `home`. It is cached, so use it only in read commands.
    pub fn load_session_graph(&self, home: &Home) -> Result<Arc<SessionGraph>> {
        let mut session_graphs = self.session_graphs.lock().unwrap();
        if !session_graphs.contains_key(home) {
            session_graphs.insert(home.clone(), Arc::new(SessionGraph::scan_lenient(home)?.0));
        }
        Ok(session_graphs[home].clone())
    }

    /// Returns the home in which to look up related sessions: that of `session`, or, for a log on
    /// stdin (`None`), the default home if it contains `id`.
    pub fn find_session_home(&self, session: Option<&Session>, id: &str) -> Option<Home> {
        let find_default_home = || {
            self.find_home().ok().filter(|home| {
                self.load_index(home).is_ok_and(|index| index.has_session(id) == Some(true))
            })
        };
        session.map_or_else(find_default_home, |session| session.get_home().cloned())
    }

    /// Resolves a SESSION operand: an id or id prefix, a path, `.` or `@`.
    pub fn resolve_session(&self, operand: &OsStr) -> Result<Session> {
        let name = operand.to_string_lossy();
        let path = Path::new(operand);
        if name.is_empty() {
            fail!(Usage, "SESSION is empty");
        } else if name == "." && find_newest_generation(path)?.is_none() {
            return list_sessions::find_latest_session(&self.find_home()?, path);
        } else if name != "@" && !is_id_prefix(operand) {
            return Session::from_path(path, self.find_home().ok().as_ref());
        }
        let current_session_id =
            (name == "@").then(|| env::var("DSH_SESSION_ID").unwrap_or_default());
        if current_session_id.as_deref() == Some("") {
            fail!(Usage, "@ requires $DSH_SESSION_ID, which is set only in a shell inside DSH");
        }
        let index = self.load_index(&self.find_home()?)?;
        let Some(id) = current_session_id else { return index.resolve_session(&name) };
        index
            .find_session(&id)?
            .map_or_else(|| fail!(NotFound, "the session {id} has no log yet"), Ok)
    }
}

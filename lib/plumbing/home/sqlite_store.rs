//! Detects DSH's SQLite store. It imports a log when it first opens the session, and from then on
//! ignores that file.

use std::{fmt::Write, path::PathBuf};

use sha2::{Digest, Sha256};

use super::{Home, Session};
use crate::error::{Cause, Error, Result};

pub const FROZEN_LOG_MESSAGE: &str =
    "the session is in DSH's SQLite store, and DSH no longer reads or updates this log";

pub fn get_store_directory(home: &Home) -> PathBuf {
    home.sessions_root.join(".segments")
}

/// Whether `home` has a store. Its sessions may reference any attachment or cache record.
pub fn has_store(home: &Home) -> bool {
    get_store_directory(home).is_dir()
}

/// Whether the store has written its marker file for session `id`.
pub fn has_session(home: &Home, id: &str) -> bool {
    let mut marker_name = String::new();
    Sha256::digest(id).iter().for_each(|byte| _ = write!(marker_name, "{byte:02x}"));
    get_store_directory(home).join(marker_name + ".json").exists()
}

pub fn is_frozen(session: &Session) -> bool {
    session.get_home().is_some_and(|home| has_session(home, &session.get_id()))
}

pub fn build_refusal() -> Error {
    Error::new(
        Cause::Refused,
        "the session is in DSH's SQLite store, which dsh-plumbing cannot edit",
    )
}

/// Fails if editing the log of `session` would have no effect on DSH.
pub fn require_not_frozen(session: &Session) -> Result<()> {
    if is_frozen(session) { Err(build_refusal()) } else { Ok(()) }
}

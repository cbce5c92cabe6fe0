//! Splits the operands into sessions of the home, which are moved, and sources to import.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::Destination;
use crate::{
    error::{Cause, Result, fail},
    fs::{archive, paths},
    home::{Home, Session, session::find_newest_generation},
    ops::import::{self, ImportSource},
};

pub enum MoveOperand {
    Session(Session),
    /// A home, a ZIP archive or an unpacked export.
    Path(PathBuf),
    /// Every session of the home that `--from` selects.
    AllSessions,
}

impl MoveOperand {
    /// Classifies the operand `path`, which as a SESSION resolves with `resolve_session`.
    pub fn resolve_operand(
        path: &Path,
        resolve_session: impl FnOnce() -> Result<Session>,
    ) -> Result<Self> {
        if archive::is_archive(path) {
            return Ok(Self::Path(path.into()));
        }
        let has_sessions = || {
            import::is_home_directory(path) || matches!(find_newest_generation(path), Ok(Some(_)))
        };
        match resolve_session() {
            Err(error) if error.cause == Cause::NotFound && has_sessions() => {
                Ok(Self::Path(path.into()))
            }
            result => result.map(Self::Session),
        }
    }
}

pub(super) enum LocalSelection {
    Sessions(Vec<Session>),
    All,
}

pub(super) fn partition_operands(
    home: &Home,
    operands: Vec<MoveOperand>,
    destination: &Destination,
) -> Result<(LocalSelection, Vec<ImportSource>)> {
    let (mut local_sessions, mut selects_all, mut sources) = (Vec::new(), false, Vec::new());
    let mut sessions_by_home = BTreeMap::<Home, Vec<_>>::new();
    let is_local_root = |path: &Path| paths::is_same_path(path, &home.sessions_root);
    for operand in operands {
        match operand {
            MoveOperand::AllSessions => selects_all = true,
            MoveOperand::Path(path)
                if is_local_root(&Home::from_directory(path.clone()).sessions_root) =>
            {
                if destination.get_old_directory().is_none() {
                    fail!(
                        Usage,
                        "{} is the home itself; select its sessions with --from",
                        path.display()
                    );
                }
                selects_all = true;
            }
            MoveOperand::Path(path) => sources.push(ImportSource::open_path(&path)?),
            MoveOperand::Session(session) => match session.get_home() {
                Some(other) if is_local_root(&other.sessions_root) => local_sessions.push(session),
                Some(other) => sessions_by_home.entry(other.clone()).or_default().push(session),
                None => sources.push(ImportSource::open_export(session)?),
            },
        }
    }
    for (other_home, sessions) in sessions_by_home {
        sources.push(ImportSource::open_home(&other_home, Some(sessions))?);
    }
    let selection =
        if selects_all { LocalSelection::All } else { LocalSelection::Sessions(local_sessions) };
    Ok((selection, sources))
}

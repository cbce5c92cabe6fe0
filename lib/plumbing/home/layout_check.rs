//! Checks a log's location in its home, and its references to other sessions.

use std::path::{Path, PathBuf};

use super::{Session, index::SessionIndex, path_encoding};
use crate::{
    events::Header,
    fs::paths,
    model::History,
    validation::{Code, Finding},
};

/// Returns a finding if the log's file name or directory contradicts `header` or `is_compressed`.
pub fn check_log_location(
    session: &Session,
    header: &Header,
    is_compressed: bool,
) -> Option<Finding> {
    let generation = session.get_generation()?;
    let path_components = [
        path_encoding::encode_project_directory(header.cwd.as_deref()),
        path_encoding::encode_session_directory(&header.id),
    ];
    let expected_directory: PathBuf = path_components.iter().collect();
    let message = if generation.version != header.version {
        format!(
            "the file name indicates format v{}, but the header has v{}",
            generation.version, header.version
        )
    } else if generation.is_compressed != is_compressed {
        format!(
            "the file is {}compressed, which contradicts its extension",
            if is_compressed { "" } else { "not " }
        )
    } else if let Some(home) = session.get_home()
        && !session.get_directory().ends_with(&expected_directory)
        // A file system may ignore case, and DSH accepts any path to the same directory.
        && !paths::is_same_path(session.get_directory(), &home.sessions_root.join(&expected_directory))
    {
        let expected_directory = expected_directory.display();
        match session.log_path.starts_with(home.get_move_staging_directory()) {
            true => format!(
                "a move to {expected_directory} was interrupted, so DSH does not find the session"
            ),
            false => format!(
                "the header requires the directory {expected_directory}, so DSH lists no session"
            ),
        }
    } else {
        return None;
    };
    Some(Finding::new(Code::Misplaced, message))
}

/// Returns a finding if `header.cwd` does not exist, which makes every request of the session fail.
pub fn check_cwd_exists(header: &Header) -> Option<Finding> {
    let cwd = header
        .cwd
        .as_ref()
        .filter(|cwd| Path::new(cwd).try_exists().is_ok_and(|exists| !exists))?;
    Some(Finding::new(Code::MissingCwd, format!("the project directory {cwd} does not exist")))
}

/// Returns a finding for each listed row whose child is missing, and for a missing parent.
pub fn find_dangling_references(index: &SessionIndex, history: &History) -> Vec<Finding> {
    let is_missing = |id: &str| index.has_session(id) == Some(false);
    let stale_rows = history
        .catalog
        .iter_active_rows()
        .filter(|row| !row.is_external() && is_missing(&row.child_id));
    let stale_findings = stale_rows.map(|row| {
        let message = format!("the child session {} does not exist", row.child_id);
        Finding { seq: Some(row.seq), ..Finding::new(Code::StaleRow, message) }
    });
    let orphan_finding =
        history.header.get_parent_id().filter(|id| is_missing(id)).map(|id| {
            Finding::new(Code::Orphan, format!("the parent session {id} does not exist"))
        });
    stale_findings.chain(orphan_finding).collect()
}

//! Locks the sessions that are about to be moved or deleted.

use std::{collections::HashSet, fs};

use super::Session;
use crate::{
    error::{Result, fail},
    events::{Header, ParseDepth},
    fs::to_epoch_ms,
    home::{session::SessionContext, session_graph::SessionGraph, session_tree::SessionEntry},
    transaction::Transaction,
};

/// Locks those of the sessions `ids` that exist, and checks that `ids` still has all their children.
/// With `force`, accepts an open turn in a format that DSH does not lock.
pub(super) fn lock_sessions(
    transaction: &mut Transaction,
    ids: &[String],
    force: bool,
) -> Result<()> {
    let snapshot = transaction.read_snapshot()?;
    let graph = snapshot.read_graph()?;
    for id in ids {
        let Some(SessionEntry { session, header }) = graph.get_unique_session(id)? else {
            continue;
        };
        transaction.lock_session(session)?;
        if let Some(header) = header {
            header.require_readable().with_session_context(session)?;
            if !force {
                require_no_open_turn(session, header, "pass --force")?;
            }
        }
    }
    match find_new_child(graph, ids)? {
        Some(child_id) => {
            Err(transaction
                .request_restart(&format!("DSH created subagent {child_id} after the scan")))
        }
        None => Ok(()),
    }
}

/// Returns `Cause::Busy` if `session` has format v0 or v1 and its last turn is open. DSH versions
/// that write those formats do not take the session lock.
pub(super) fn require_no_open_turn(session: &Session, header: &Header, hint: &str) -> Result<()> {
    if !header.has_lock_support()
        && session.read_history(ParseDepth::Outline)?.turns.get_open_turn().is_some()
    {
        let reason = "its last turn is open, and the DSH version that wrote it takes no lock";
        fail!(
            Busy,
            "{}: busy: {reason}; if that DSH is not running, {hint}",
            session.get_display_name()
        );
    }
    Ok(())
}

/// DSH does not take the home lock. Only a session whose log it has changed since the scan can have
/// a new child, so a second scan is rarely needed.
fn find_new_child(graph: &SessionGraph, ids: &[String]) -> Result<Option<String>> {
    // On some file systems, modification times lag the system clock by up to one tick.
    const MTIME_LAG_MS: i64 = 20;
    let is_idle = |entry: &SessionEntry| {
        let modified =
            fs::metadata(&entry.session.log_path).and_then(|metadata| metadata.modified());
        modified.is_ok_and(|time| to_epoch_ms(time) < graph.index.scanned_at - MTIME_LAG_MS)
    };
    if ids.iter().filter_map(|id| graph.home_tree.entries.get(id)).all(is_idle) {
        return Ok(None);
    }
    let (current_graph, _) = SessionGraph::scan_lenient(graph.get_home())?;
    let known_ids: HashSet<_> = ids.iter().collect();
    let mut child_ids = ids.iter().flat_map(|id| current_graph.home_tree.get_child_ids(id));
    Ok(child_ids.find(|child_id| !known_ids.contains(child_id)).cloned())
}

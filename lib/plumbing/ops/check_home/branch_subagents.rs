//! Moves the subagents that only a diverged copy has started to the session that it becomes.

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
};

use super::{edit_transfer::decompress_log, log_outline::LogOutline};
use crate::{
    edits::import_log::ImportTransform,
    error::{Result, fail},
    fs::{get_current_time_ms, paths},
    home::{
        Home, Session, activity,
        index::SessionIndex,
        log_files,
        session::{LogLocation, SessionContext},
    },
    model::catalog::Catalog,
    ops::move_sessions::validate_moved_draft,
    transaction::{LogContent, Transaction},
};

fn read_catalog(path: &Path) -> Result<Catalog> {
    Session { log_path: path.into(), location: LogLocation::Inactive }.read_catalog()
}

/// Returns the subagents in `home` that have a row in the log `path`, and none in `earlier_paths`.
pub(super) fn list_branch_subagents<'a>(
    home: &Home,
    path: &Path,
    earlier_paths: impl Iterator<Item = &'a Path>,
) -> Result<BTreeSet<String>> {
    let catalog = read_catalog(path)?;
    let mut row_ids: BTreeSet<_> = catalog.rows.iter().map(|row| &row.child_id).collect();
    for earlier_path in earlier_paths {
        read_catalog(earlier_path)?.rows.iter().for_each(|row| _ = row_ids.remove(&row.child_id));
    }
    let (index, mut child_ids) = (SessionIndex::scan_home(home)?, BTreeSet::new());
    for id in row_ids {
        let Some(child) = index.find_session(id)? else { continue };
        if child.read_header()?.get_parent_id() != Some(&catalog.header.id) {
            continue;
        }
        let has_copy = paths::list_directory(child.get_directory())?.iter().any(|entry| {
            log_files::get_generation(entry).is_none()
                && log_files::is_copy_name(&paths::get_file_name(entry))
        });
        if has_copy {
            fail!(Refused, "its subagent {id} has several logs too; repair that session first");
        } else if let Some(reason) = LogOutline::read(&child.log_path)?.read_error {
            fail!(Refused, "its subagent {id} is damaged ({reason}); repair that session first");
        } else if catalog.memberships.iter().any(|member| member.child_id == *id) {
            fail!(
                Refused,
                "only the diverged copy {} has the teammate {id}, which a repair cannot move to a new session; copy the project's directory out of the home, make that file the session's only log there, import the session with dsh-mv-session, and remove the file from the home",
                path.display()
            );
        }
        child_ids.insert(id.clone());
    }
    Ok(child_ids)
}

/// Stages the replacement of `old_parent_id` with `new_parent_id` in the log of `child_id`.
pub(super) fn stage_parent_change(
    transaction: &mut Transaction,
    child_id: &str,
    old_parent_id: &str,
    new_parent_id: &str,
) -> Result<()> {
    let Some(child) = transaction.read_snapshot()?.read_index()?.find_session(child_id)? else {
        fail!(NotFound, "the subagent {child_id} no longer exists")
    };
    transaction.lock_session(&child)?;
    let mut draft = decompress_log(&child.log_path)?;
    let header = draft.get_header().clone();
    let transform = ImportTransform {
        source_header: &header,
        cwd: header.cwd.as_deref(),
        new_ids: &HashMap::from([(old_parent_id.into(), new_parent_id.into())]),
        retired_children: &HashMap::new(),
    };
    let log = draft
        .transform_events(
            transform.build_header()?,
            &|event| transform.transform_event(event),
            || (),
        )
        .and_then(|()| validate_moved_draft(draft, false))
        .with_session_context(&child)?;
    let activity_ms =
        activity::read_last_activity_time(&child, &header)?.max(get_current_time_ms());
    transaction.stage_trim_cache_record(child_id, header.cwd.clone());
    transaction.stage_write_log_file(&child, LogContent::Text(Box::new(log)), activity_ms).map(drop)
}

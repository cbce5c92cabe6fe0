//! Reverts the repairs of a home's layout and registry, byte for byte.

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    path::{Component, Path, PathBuf},
};

use super::saved_logs;
use crate::{
    error::{PathContext, Result, fail},
    fs::paths,
    home::{
        Session,
        operations::UndoAction,
        registry,
        registry_schema::{self, RegistryKind, compute_registry_digest},
        session::{LogLocation, find_newest_generation},
        trash,
    },
    transaction::{LogContent, Transaction},
};

/// Must be staged after the other `actions`, because a command repairs the files before the logs.
/// `is_latest` means that every later change to the same sessions has been reverted.
pub(super) fn stage_file_actions(
    transaction: &mut Transaction,
    actions: &[UndoAction],
    is_latest: bool,
    force: bool,
) -> Result<()> {
    let home = &transaction.read_snapshot()?.home;
    let (mut created_ids, mut repaired_ids) = (BTreeSet::new(), HashSet::new());
    let mut refilled_directories = HashSet::new();
    for action in actions {
        match action {
            UndoAction::RestoreLogFile { path, saved_path: Some(_), .. } => {
                _ = refilled_directories.insert(paths::get_parent(path))
            }
            UndoAction::TrashSessions { ids, .. } => created_ids.extend(ids.clone()),
            UndoAction::RestoreLog { session, .. } => _ = repaired_ids.insert(session),
            _ => {}
        }
    }
    for action in actions {
        match action {
            UndoAction::RestoreLogFile { session: id, path, saved_path, activity_ms } => {
                let log_path = join_relative_path(&home.sessions_root, path)?;
                let target = Session { log_path, location: LogLocation::Home(home.clone()) };
                let is_unchanged = match *activity_ms {
                    None => !paths::has_directory_entry(&target.log_path),
                    Some(_)
                        if find_newest_generation(target.get_directory())?.as_ref()
                            != Some(&target.log_path) =>
                    {
                        fail!(Refused, "{id} was moved, deleted or migrated later")
                    }
                    // `RestoreLog` checks for later activity itself.
                    Some(time_ms) => {
                        repaired_ids.contains(id)
                            || !saved_logs::has_activity_after(&target, time_ms)
                    }
                };
                if !(force || is_latest && is_unchanged) {
                    fail!(Refused, "{id} has changed since; pass --force to restore its old files");
                }
                let trash_directory = trash::get_trash_directory(home);
                let saved_path =
                    saved_path.as_ref().map(|path| join_relative_path(&trash_directory, path));
                stage_log_file(transaction, id, &target, saved_path.transpose()?)?;
                if !refilled_directories.contains(paths::get_parent(path)) {
                    transaction.stage_remove_vacated_directory(target.get_directory())?;
                }
                if activity_ms.is_some() {
                    transaction.stage_remove_cache_records(id)?;
                }
            }
            UndoAction::RestoreRegistryFile { name, batch, digest, ignored_ids } => {
                let path = join_relative_path(&home.get_storage_directory(), name.as_ref())?;
                let saved_path = trash::get_saved_registry_path(
                    home,
                    &paths::get_file_name(batch.as_ref()),
                    name,
                );
                let saved_bytes = registry_schema::read_registry_bytes(&saved_path)
                    .with_path_context(&saved_path)?;
                let Some(saved_bytes) = saved_bytes else {
                    fail!(NotFound, "the saved {name} was pruned or erased")
                };
                let current = registry::read_json_file(&path);
                if !force
                    && !current.is_ok_and(|current| {
                        compute_registry_digest(current, &(&created_ids | ignored_ids)) == *digest
                    })
                {
                    fail!(
                        Refused,
                        "{name} has changed since; pass --force to overwrite it with the saved one"
                    );
                }
                transaction.stage_replace_registry_file(&path, &saved_bytes)?;
                // The saved workspaces predate every update, and an update fails on invalid JSON.
                if path == RegistryKind::Workspace.get_path(home)
                    || registry::read_json_file::<serde_json::Value>(&saved_path).is_err()
                {
                    transaction.discard_registry_updates();
                }
                transaction.stage_remove_path(saved_path);
            }
            _ => {}
        }
    }
    Ok(())
}

fn stage_log_file(
    transaction: &mut Transaction,
    id: &str,
    target: &Session,
    saved_path: Option<PathBuf>,
) -> Result<()> {
    match saved_path {
        Some(saved_path) if !fs::exists(&saved_path)? => {
            fail!(NotFound, "a saved log of {id} was pruned or erased")
        }
        Some(saved_path) if !paths::has_directory_entry(&target.log_path) => {
            transaction.stage_return_log_file(id, saved_path, &target.log_path)
        }
        Some(saved_path) => {
            transaction.stage_replace_log_file(id, target, LogContent::File(&saved_path))?;
            transaction.stage_remove_path(saved_path);
        }
        None => {
            transaction.lock_session(target)?;
            transaction.stage_trash_log_file(id, &target.log_path)?;
        }
    }
    Ok(())
}

/// The operation log is a plain file, so a path from it must not leave `directory`.
fn join_relative_path(directory: &Path, path: &Path) -> Result<PathBuf> {
    if !path.components().all(|component| matches!(component, Component::Normal(_))) {
        fail!(Refused, "the operation log has the invalid path {}", path.display());
    }
    Ok(directory.join(path))
}

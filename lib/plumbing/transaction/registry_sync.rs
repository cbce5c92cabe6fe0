//! Updates DSH's workspaces and schedules: through the plugin, in the files, or later.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{HostConnection, host_state};
use crate::{
    codec::json::lossless,
    error::{PathContext, Result},
    fs::atomic,
    home::{
        Home,
        index::SessionIndex,
        operations,
        registry::{self, Registry, RegistryEntries},
        trash::REGISTRY_BACKUP_FILE,
        workspaces::WorkspaceChange,
    },
};

/// An update is skipped if the session's existence contradicts it, so a pending one is safe to
/// apply after later operations.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "update", rename_all = "kebab-case")]
pub enum RegistryUpdate {
    /// Removes every entry of a deleted session.
    Remove {
        id: String,
    },
    /// Adds the entries that were saved in the session's directory.
    Restore {
        id: String,
    },
    SetWorkspace {
        id: String,
        workspace: Option<String>,
    },
    AddToLists {
        id: String,
        lists: BTreeSet<String>,
    },
    ChangeWorkspace {
        change: WorkspaceChange,
    },
}

impl RegistryUpdate {
    pub(super) fn get_session_id(&self) -> Option<&str> {
        match self {
            Self::Remove { id }
            | Self::Restore { id }
            | Self::SetWorkspace { id, .. }
            | Self::AddToLists { id, .. } => Some(id),
            Self::ChangeWorkspace { .. } => None,
        }
    }

    /// Whether it sets something that DSH's first start would not, if there is no workspace file.
    fn needs_workspace_file(&self) -> bool {
        matches!(
            self,
            Self::AddToLists { .. }
                | Self::ChangeWorkspace { change: WorkspaceChange::Create { title: Some(_), .. } }
        )
    }
}

fn get_pending_path(home: &Home) -> PathBuf {
    operations::get_operations_directory(home).join("pending-registry.json")
}

pub(super) fn has_pending_updates(home: &Home) -> bool {
    get_pending_path(home).exists()
}

/// Applies the pending updates and `new_updates`. Returns `false` if they stay pending, because a
/// DSH without the plugin would overwrite the files. The caller must hold the home lock.
pub(super) fn apply_updates(home: &Home, new_updates: &[RegistryUpdate]) -> Result<bool> {
    let pending_path = get_pending_path(home);
    let mut updates: Vec<RegistryUpdate> = registry::read_json_file(&pending_path)?;
    updates.extend_from_slice(new_updates);
    // The steps before this one have changed the sessions, so the transaction's index is stale.
    let (index, old_registry) = (SessionIndex::scan_home(home)?, Registry::read_from_home(home)?);
    let old_entries = old_registry.list_entries();
    let (new_entries, backup_paths) = compute_new_entries(&updates, &index, &old_entries)?;
    let workspace_changes = updates.iter().filter_map(|update| match update {
        RegistryUpdate::ChangeWorkspace { change } => Some(change),
        _ => None,
    });
    let mut new_registry = old_registry.clone();
    if updates.iter().any(RegistryUpdate::needs_workspace_file) {
        new_registry.create_workspace_file();
    }
    new_registry.set_entries(&new_entries);
    new_registry.apply_workspace_changes(&old_registry, &Vec::from_iter(workspace_changes), |id| {
        index.has_session(id) != Some(false)
    });

    let build_request = || {
        // A host prepends each session to its lists.
        let updates = new_entries.iter().rev().flat_map(|(id, entries)| {
            build_host_updates(
                id,
                old_entries.get(id.as_str()),
                entries,
                index.has_session(id) == Some(true),
            )
        });
        let workspaces = new_registry.build_host_workspace_updates(&old_registry);
        json!({"op": "registry", "updates": updates.collect::<Value>(), "workspaces": workspaces})
    };
    if !HostConnection::update_registries(
        home,
        &new_entries.iter().map(|(id, _)| id.clone()).collect(),
        build_request,
    ) && new_registry != old_registry
    {
        if host_state::is_dsh_running(&index, &Default::default()) {
            if !new_updates.is_empty() {
                atomic::write_file(
                    &pending_path,
                    lossless::format_json(&serde_json::to_value(updates)?, false).as_bytes(),
                )
                .with_path_context(&pending_path)?;
            }
            return Ok(false);
        }
        let files = [
            (&old_registry.workspaces, &new_registry.workspaces),
            (&old_registry.schedules, &new_registry.schedules),
        ];
        for ((old_content, new_content), path) in
            files.into_iter().zip(Registry::get_file_paths(home))
        {
            if old_content != new_content {
                atomic::write_file(&path, lossless::format_json(new_content, true).as_bytes())
                    .with_path_context(&path)?;
            }
        }
    }
    backup_paths
        .iter()
        .chain([&pending_path])
        .try_for_each(|path| atomic::remove_path(path).with_path_context(path))?;
    Ok(true)
}

type SessionEntries = Vec<(String, RegistryEntries)>;

/// Returns the entries that `updates` result in, in the order of each session's first update, and
/// the backup files that they include.
fn compute_new_entries(
    updates: &[RegistryUpdate],
    index: &SessionIndex,
    old_entries: &HashMap<&str, RegistryEntries>,
) -> Result<(SessionEntries, Vec<PathBuf>)> {
    let (mut new_entries, mut backup_paths) = (HashMap::<_, RegistryEntries>::new(), Vec::new());
    for update in updates {
        let Some(id) = update.get_session_id() else { continue };
        let Ok(session) = index.find_session(id) else { continue };
        let mut entries = new_entries.get(id).or(old_entries.get(id)).cloned().unwrap_or_default();
        match (update, session) {
            (RegistryUpdate::Remove { .. }, None) => entries = RegistryEntries::default(),
            (RegistryUpdate::Remove { .. }, Some(_)) | (_, None) => continue,
            (RegistryUpdate::AddToLists { lists, .. }, _) => entries.lists.extend(lists.clone()),
            (_, Some(session)) => {
                let backup_path = session.get_directory().join(REGISTRY_BACKUP_FILE);
                entries = registry::read_json_file::<RegistryEntries>(&backup_path)?
                    .merge_entries(entries);
                if let RegistryUpdate::SetWorkspace { workspace, .. } = update {
                    entries.workspace = workspace.clone();
                }
                backup_paths.push(backup_path);
            }
        }
        new_entries.insert(id, entries);
    }
    let ids = updates.iter().filter_map(RegistryUpdate::get_session_id);
    Ok((ids.filter_map(|id| Some((id.into(), new_entries.remove(id)?))).collect(), backup_paths))
}

/// Returns the items of a `registry` request that change `old_entries` into `new_entries`.
fn build_host_updates(
    id: &str,
    old_entries: Option<&RegistryEntries>,
    new_entries: &RegistryEntries,
    exists: bool,
) -> Vec<Value> {
    let mut updates = Vec::new();
    let leaves_workspace = new_entries.workspace.is_none()
        && old_entries.is_some_and(|entries| entries.workspace.is_some());
    if !exists || leaves_workspace {
        let old_task_ids = old_entries.iter().flat_map(|entries| entries.schedules.keys());
        let removed_task_ids: Vec<_> =
            old_task_ids.filter(|task_id| !new_entries.schedules.contains_key(*task_id)).collect();
        updates.push(json!({"session": id, "remove": true, "removeSchedules": removed_task_ids}));
    }
    if exists {
        let RegistryEntries { workspace, lists, schedules } = new_entries;
        updates.push(
            json!({"session": id, "workspace": workspace, "lists": lists, "schedules": schedules}),
        );
    }
    updates
}

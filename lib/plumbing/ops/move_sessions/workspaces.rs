//! Plans which workspaces a move or an import creates and removes, and how to undo that.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::{
    home::{
        index::SessionIndex,
        operations::UndoAction,
        registry::Registry,
        workspaces::{Workspace, WorkspaceChange},
    },
    transaction::{RegistryUpdate, Transaction},
};

pub struct WorkspacePlan<'a> {
    workspaces: HashMap<&'a str, Workspace<'a>>,
    /// The title and sidebar index of each workspace that will be created, by path.
    new_workspaces: BTreeMap<String, (Option<String>, usize)>,
    /// For each workspace that loses sessions, their ids and the new path of the first.
    departures: BTreeMap<&'a str, (HashSet<String>, String)>,
}

impl<'a> WorkspacePlan<'a> {
    pub fn new(registry: &'a Registry) -> Self {
        let workspaces = registry.iter_workspaces().map(|workspace| (workspace.path, workspace));
        let (new_workspaces, departures) = Default::default();
        Self { workspaces: workspaces.collect(), new_workspaces, departures }
    }

    /// Stages the entry of session `id` in the workspace of `path`. If that is created, it has
    /// `title`, or else the name of its directory.
    pub fn stage_entry(
        &mut self,
        transaction: &mut Transaction,
        id: &str,
        path: &str,
        title: Option<&str>,
    ) {
        if !self.workspaces.contains_key(path) {
            let index = self.new_workspaces.len();
            self.new_workspaces.entry(path.into()).or_insert((title.map(Into::into), index));
        }
        let workspace = Some(path.into());
        transaction
            .stage_registry_update(RegistryUpdate::SetWorkspace { id: id.into(), workspace });
    }

    pub fn record_departure(&mut self, id: &str, old_path: &str, new_path: &str) {
        if let Some(workspace) = self.workspaces.get(old_path).filter(|_| old_path != new_path) {
            let departure = self.departures.entry(workspace.path);
            departure.or_insert_with(|| (HashSet::new(), new_path.into())).0.insert(id.into());
        }
    }

    /// Stages the removal of each emptied workspace. One that is created for its sessions takes
    /// over its title and position.
    pub fn stage_changes(mut self, transaction: &mut Transaction, session_index: &SessionIndex) {
        let mut stage_change = |change, inverse| {
            transaction.stage_registry_update(RegistryUpdate::ChangeWorkspace { change });
            transaction
                .operation
                .undo_actions
                .push(UndoAction::ChangeWorkspace { change: inverse });
        };
        for (path, (departed_ids, new_path)) in &self.departures {
            let workspace = &self.workspaces[path];
            let is_absent = |id: &str| {
                departed_ids.contains(id) || session_index.has_session(id) == Some(false)
            };
            if workspace.iter_session_ids().all(is_absent) {
                if let Some(new_workspace) = self.new_workspaces.get_mut(new_path) {
                    *new_workspace =
                        (workspace.get_custom_title().map(Into::into), workspace.index);
                }
                let removal = WorkspaceChange::RemoveIfEmpty { path: (*path).into() };
                stage_change(removal, workspace.build_restoring_change());
            }
        }
        for (path, (title, index)) in self.new_workspaces {
            let removal = WorkspaceChange::RemoveIfEmpty { path: path.clone() };
            stage_change(WorkspaceChange::Create { path, title, index, saved_row: None }, removal);
        }
    }
}

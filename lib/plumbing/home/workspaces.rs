//! The rows of DSH's workspace file, and their order in the sidebar.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::registry::{Registry, iter_ids};

/// This is a stored format: see dsh-log(5).
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum WorkspaceChange {
    /// Describes the workspace of `path`, in case that a session's entry creates it.
    Create {
        path: String,
        title: Option<String>,
        index: usize,
        /// The id and the row that it had before it was removed.
        saved_row: Option<(String, Value)>,
    },
    RemoveIfEmpty {
        path: String,
    },
}

pub struct Workspace<'a> {
    id: &'a str,
    row: &'a Value,
    pub path: &'a str,
    /// Its position in the sidebar.
    pub index: usize,
}

impl<'a> Workspace<'a> {
    pub fn iter_session_ids(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        iter_ids(&self.row["sessionIds"])
    }

    /// Returns the title, unless it is DSH's default: the last component of the path.
    pub fn get_custom_title(&self) -> Option<&'a str> {
        let directory_name = self.path.rsplit(['/', '\\']).next();
        self.row["title"]
            .as_str()
            .filter(|&title| Some(title) != directory_name && title != self.path)
    }

    pub fn build_restoring_change(&self) -> WorkspaceChange {
        let mut row = self.row.clone();
        row["sessionIds"] = json!([]);
        let (path, saved_row) = (self.path.into(), Some((self.id.into(), row)));
        WorkspaceChange::Create { path, title: None, index: self.index, saved_row }
    }
}

impl Registry {
    /// Yields the workspaces in sidebar order.
    pub fn iter_workspaces(&self) -> impl Iterator<Item = Workspace<'_>> {
        iter_ids(&self.workspaces["global"]["workspaceIds"]).enumerate().filter_map(
            |(index, id)| {
                let row = &self.workspaces["tables"]["workspaces"][id];
                Some(Workspace { id, row, path: row["path"].as_str()?, index })
            },
        )
    }

    /// Maps each session that a workspace lists to its position in the sidebar.
    pub fn build_session_ranks(&self) -> HashMap<&str, usize> {
        self.iter_workspaces().flat_map(|workspace| workspace.iter_session_ids()).zip(0..).collect()
    }

    /// Creates an empty workspace file if there is none. DSH completes it at its first start.
    pub fn create_workspace_file(&mut self) {
        if self.workspaces.is_null() {
            let global = json!({"initialized": false, "workspaceIds": [], "archivedSessionIds": [], "pinnedSessionIds": []});
            let unit = json!({"name": "workspace", "version": 2});
            self.workspaces = json!({"unit": unit, "global": global, "tables": {"workspaces": {}}});
        }
    }

    /// Applies the last of `changes` for each path, after `set_entries` has turned `old_registry`
    /// into `self`. A workspace is empty if `has_session` rejects all of its ids.
    pub fn apply_workspace_changes(
        &mut self,
        old_registry: &Self,
        changes: &[&WorkspaceChange],
        has_session: impl Fn(&str) -> bool,
    ) {
        let mut changes_by_path = HashMap::new();
        for &change in changes {
            let (WorkspaceChange::Create { path, .. } | WorkspaceChange::RemoveIfEmpty { path }) =
                change;
            changes_by_path.insert(path.as_str(), change);
        }
        let (mut changed_ids, mut new_rows) = (HashSet::new(), Vec::new());
        let old_rows = &old_registry.workspaces["tables"]["workspaces"];
        for workspace in self.iter_workspaces() {
            match changes_by_path.get(workspace.path) {
                Some(WorkspaceChange::RemoveIfEmpty { .. })
                    if !workspace.iter_session_ids().any(&has_session) => {}
                Some(WorkspaceChange::Create { title, index, saved_row, .. })
                    if old_rows[workspace.id].is_null() =>
                {
                    let (id, mut row) = (saved_row.clone())
                        .filter(|(id, row)| old_rows[id].is_null() && row.is_object())
                        .unwrap_or_else(|| (workspace.id.into(), workspace.row.clone()));
                    row["sessionIds"] = workspace.row["sessionIds"].clone();
                    title.iter().for_each(|title| row["title"] = title.as_str().into());
                    new_rows.push((*index, id, row));
                }
                _ => continue,
            }
            changed_ids.insert(workspace.id.to_owned());
        }
        new_rows.sort_by_key(|&(index, ..)| index);
        if let Some(Value::Array(ids)) = self.workspaces.pointer_mut("/global/workspaceIds") {
            ids.retain(|id| id.as_str().is_none_or(|id| !changed_ids.contains(id)));
            for (index, id, _) in &new_rows {
                ids.insert(ids.len().min(*index), id.as_str().into());
            }
        }
        if let Some(Value::Object(rows)) = self.workspaces.pointer_mut("/tables/workspaces") {
            rows.retain(|id, _| !changed_ids.contains(id));
            rows.extend(new_rows.into_iter().map(|(_, id, row)| (id, row)));
        }
    }

    /// Returns the `workspaces` of a `registry` request that changes `old_registry` into `self`.
    pub fn build_host_workspace_updates(&self, old_registry: &Self) -> Vec<Value> {
        let mut old_paths: BTreeSet<_> =
            old_registry.iter_workspaces().map(|workspace| workspace.path).collect();
        let (mut updates, mut next_path) = (Vec::new(), None);
        for Workspace { path, row, .. } in Vec::from_iter(self.iter_workspaces()).into_iter().rev()
        {
            if !old_paths.remove(path) {
                updates.push(json!({"path": path, "title": row["title"], "before": next_path}));
            }
            next_path = Some(path);
        }
        updates.extend(old_paths.into_iter().map(|path| json!({"path": path, "remove": true})));
        updates
    }
}

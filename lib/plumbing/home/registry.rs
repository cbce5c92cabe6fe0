//! DSH's workspace and schedule lists. A running DSH holds both in memory and overwrites the files.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::Home;
use crate::{
    codec::json::lossless,
    error::{PathContext, Result, ignore_not_found},
    fs::paths,
};

pub const ARCHIVED_LIST: &str = "archivedSessionIds";
const PINNED_LIST: &str = "pinnedSessionIds";
const GLOBAL_LIST_KEYS: [&str; 2] = [ARCHIVED_LIST, PINNED_LIST];

/// The registry's entries for one session. This is a stored format: see dsh-log(5).
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RegistryEntries {
    /// The directory of the workspace that lists the session.
    pub workspace: Option<String>,
    /// The keys of the global lists that contain the session.
    pub lists: BTreeSet<String>,
    /// The session's scheduled tasks, by task id.
    pub schedules: Map<String, Value>,
}

impl RegistryEntries {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The workspace and tasks of `other` take precedence.
    pub fn merge_entries(mut self, other: Self) -> Self {
        self.lists.extend(other.lists);
        self.schedules.extend(other.schedules);
        Self { workspace: other.workspace.or(self.workspace), ..self }
    }
}

/// Parses the JSON file at `path`, or returns the default value if it does not exist.
pub fn read_json_file<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    let text = ignore_not_found(fs::read_to_string(path)).with_path_context(path)?;
    text.map_or(Ok(T::default()), |text| lossless::parse_json(&text).with_path_context(path))
}

#[derive(Clone, Default, PartialEq)]
pub struct Registry {
    /// `Value::Null` if the file does not exist.
    pub workspaces: Value,
    pub schedules: Value,
}

impl Registry {
    pub fn get_file_paths(home: &Home) -> [PathBuf; 2] {
        [home.get_storage_path("workspace.json"), home.get_storage_path("schedule.json")]
    }

    pub fn read_from_home(home: &Home) -> Result<Self> {
        let [workspaces, schedules] = Self::get_file_paths(home).map(|path| read_json_file(&path));
        Ok(Self { workspaces: workspaces?, schedules: schedules? })
    }

    pub fn get_archived_ids(&self) -> BTreeSet<&str> {
        iter_ids(&self.workspaces["global"][ARCHIVED_LIST]).collect()
    }

    pub fn get_pinned_ids(&self) -> BTreeSet<&str> {
        iter_ids(&self.workspaces["global"][PINNED_LIST]).collect()
    }

    /// Returns the entries of every session that has any, by session id.
    pub fn list_entries(&self) -> HashMap<&str, RegistryEntries> {
        let mut entries_by_id = HashMap::<_, RegistryEntries>::new();
        for (_, workspace) in iter_rows(&self.workspaces, "workspaces") {
            for id in iter_ids(&workspace["sessionIds"]) {
                entries_by_id.entry(id).or_default().workspace =
                    workspace["path"].as_str().map(Into::into);
            }
        }
        for list_key in GLOBAL_LIST_KEYS {
            for id in iter_ids(&self.workspaces["global"][list_key]) {
                entries_by_id.entry(id).or_default().lists.insert(list_key.into());
            }
        }
        for (task_id, task) in iter_rows(&self.schedules, "tasks") {
            if let Some(id) = get_task_session_id(task) {
                entries_by_id
                    .entry(id)
                    .or_default()
                    .schedules
                    .insert(task_id.clone(), task.clone());
            }
        }
        entries_by_id
    }

    /// Gives each session in `new_entries` exactly those entries. An id that stays in a list keeps
    /// its index there, and the others are prepended in the order of `new_entries`.
    pub fn set_entries(&mut self, new_entries: &[(String, RegistryEntries)]) {
        let entries_by_id: HashMap<_, _> =
            new_entries.iter().map(|(id, entries)| (id.as_str(), entries)).collect();
        let changed_ids = entries_by_id.keys().copied().collect();
        self.set_workspaces(new_entries, &changed_ids);
        for list_key in GLOBAL_LIST_KEYS {
            let members =
                new_entries.iter().filter(|(_, entries)| entries.lists.contains(list_key));
            let member_ids: Vec<_> = members.map(|(id, _)| id.as_str()).collect();
            // Files of early DSH releases lack these keys.
            if let Some(Value::Object(global)) = self.workspaces.get_mut("global") {
                if !member_ids.is_empty() {
                    global.entry(list_key).or_insert(json!([]));
                }
                update_id_list(global.get_mut(list_key), &changed_ids, &member_ids);
            }
        }
        let new_tasks = || new_entries.iter().flat_map(|(_, entries)| &entries.schedules);
        if self.schedules.is_null() && new_tasks().next().is_some() {
            let has_targets = new_tasks().any(|(_, task)| task.get("target").is_some());
            let unit = json!({"name": "schedule", "version": if has_targets { 2 } else { 1 }});
            self.schedules = json!({"unit": unit, "global": null, "tables": {"tasks": {}}});
        }
        if let Some(Value::Object(tasks)) = self.schedules.pointer_mut("/tables/tasks") {
            tasks.retain(|task_id, task| {
                let entries = get_task_session_id(task).and_then(|id| entries_by_id.get(id));
                entries.is_none_or(|entries| entries.schedules.contains_key(task_id))
            });
            new_tasks().for_each(|(task_id, task)| {
                _ = tasks.entry(task_id).or_insert_with(|| task.clone())
            });
        }
    }

    /// Does nothing without `workspace.json`, because DSH then assigns every session at its first
    /// start.
    fn set_workspaces(
        &mut self,
        new_entries: &[(String, RegistryEntries)],
        changed_ids: &HashSet<&str>,
    ) {
        let Some(Value::Object(workspaces)) = self.workspaces.pointer_mut("/tables/workspaces")
        else {
            return;
        };
        let mut ids_by_directory = BTreeMap::<_, Vec<_>>::new();
        for (id, entries) in new_entries {
            if let Some(directory) = entries.workspace.as_deref() {
                ids_by_directory.entry(directory).or_default().push(id.as_str());
            }
        }
        for workspace in workspaces.values_mut() {
            let member_ids =
                workspace["path"].as_str().and_then(|path| ids_by_directory.remove(path));
            update_id_list(
                workspace.get_mut("sessionIds"),
                changed_ids,
                &member_ids.unwrap_or_default(),
            );
        }
        let mut created_ids = Vec::new();
        for (directory, member_ids) in ids_by_directory {
            let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
            let (id, title) =
                (Uuid::new_v4().to_string(), paths::get_file_name(Path::new(directory)));
            created_ids.push(id.clone().into());
            workspaces.insert(id, json!({"path": directory, "title": title, "sessionIds": member_ids, "createdAt": now, "updatedAt": now}));
        }
        if let Some(Value::Array(workspace_ids)) =
            self.workspaces.pointer_mut("/global/workspaceIds")
        {
            workspace_ids.splice(..0, created_ids);
        }
    }
}

/// Version 2 of `schedule.json` names the session in `target`, which overrides `sessionId`.
fn get_task_session_id(task: &Value) -> Option<&str> {
    task.get("target").unwrap_or(task)["sessionId"].as_str()
}

fn iter_rows<'a>(
    file: &'a Value,
    table_name: &str,
) -> impl Iterator<Item = (&'a String, &'a Value)> + use<'a> {
    file["tables"][table_name].as_object().into_iter().flatten()
}

pub(super) fn iter_ids(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Keeps or prepends each of `member_ids`, and removes the other `changed_ids`.
fn update_id_list(list: Option<&mut Value>, changed_ids: &HashSet<&str>, member_ids: &[&str]) {
    let Some(Value::Array(ids)) = list else { return };
    let mut unlisted_ids: HashSet<_> = member_ids.iter().copied().collect();
    ids.retain(|id| {
        id.as_str().is_none_or(|id| unlisted_ids.remove(id) || !changed_ids.contains(id))
    });
    ids.splice(..0, member_ids.iter().filter(|id| unlisted_ids.contains(*id)).map(|&id| id.into()));
}

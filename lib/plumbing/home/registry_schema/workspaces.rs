//! The rules of `workspace.json`. DSH ignores unknown keys in it.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    time::SystemTime,
};

use serde_json::{Value, json};

use super::{CwdLookup, JsonObject, Violations};
use crate::fs::paths;

/// `has_lost_data` means that `root` may lack workspaces or members.
pub(super) fn correct_workspaces(
    root: &mut JsonObject,
    has_lost_data: bool,
    find_cwd: CwdLookup,
    violations: &mut Violations,
) {
    let mut global = root.get("global").cloned().unwrap_or_default();
    let mut empty_table = JsonObject::new();
    let workspaces = violations.require_table(root, "workspaces").unwrap_or(&mut empty_table);
    let stored_count = workspaces.len();
    let lacks_members = workspaces.values().any(|workspace| !workspace["sessionIds"].is_array());
    workspaces.retain(|id, workspace| correct_workspace(id, workspace, find_cwd, violations));
    let has_lost_data = has_lost_data
        || lacks_members
        || workspaces.len() < stored_count
        || list_strings(global.get("workspaceIds")).any(|id| !workspaces.contains_key(id));

    if !global.is_object() && !global.is_null() {
        violations.add_damage("`global` of the file is invalid".into(), "removed it");
        global = Value::Null;
    }
    // DSH deletes the workspace of an interrupted mutation before it checks consistency.
    let pending_id =
        global.as_object_mut().and_then(|global| correct_pending_mutation(global, violations));
    merge_equal_paths(workspaces, pending_id.as_deref(), violations);
    remove_repeated_members(workspaces, pending_id.as_deref(), find_cwd, violations);
    if let Some(global) = global.as_object_mut() {
        let ids = workspaces.keys().map(String::as_str);
        let ids: Vec<_> = ids.filter(|&id| Some(id) != pending_id.as_deref()).collect();
        correct_global(global, &ids, violations);
        // At its next start, DSH then assigns every session to the workspace of its directory.
        if has_lost_data && !violations.0.is_empty() {
            global["initialized"] = false.into();
        }
    }
    if root.contains_key("global") {
        root["global"] = global;
    }
}

/// Yields the strings of an array, or the value itself if it is a string.
fn list_strings(value: Option<&Value>) -> impl Iterator<Item = &str> {
    let items = value.and_then(Value::as_array).into_iter().flatten();
    items.chain(value).filter_map(Value::as_str)
}

/// Returns `false` if the workspace must be removed.
fn correct_workspace(
    id: &str,
    workspace: &mut Value,
    find_cwd: CwdLookup,
    violations: &mut Violations,
) -> bool {
    let (name, stored) = (format!("workspace {id}"), workspace.clone());
    let get_string = |key| stored[key].as_str().map(String::from);
    let session_ids: Vec<_> = list_strings(stored.get("sessionIds")).collect();
    let path = get_string("path").or_else(|| session_ids.iter().find_map(|id| find_cwd(id)));
    let (Some(workspace), Some(path)) = (workspace.as_object_mut(), path) else {
        violations.add_damage(format!("{name} has no `path`"), "removed the workspace");
        return false;
    };
    let format_now = || humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let created_at = get_string("createdAt").or(get_string("updatedAt")).unwrap_or_else(format_now);
    for (key, value) in [
        ("path", json!(path)),
        ("title", json!(get_string("title").unwrap_or(paths::get_file_name(Path::new(&path))))),
        ("sessionIds", json!(session_ids)),
        ("createdAt", json!(created_at)),
        ("updatedAt", json!(get_string("updatedAt").unwrap_or(created_at))),
    ] {
        violations.correct_member(workspace, &name, key, Some(value));
    }
    true
}

/// Returns the workspace id of a valid `pendingMutation`.
fn correct_pending_mutation(
    global: &mut JsonObject,
    violations: &mut Violations,
) -> Option<String> {
    let mutation = global.get("pendingMutation")?;
    let is_unlisted =
        |id: &&str| list_strings(global.get("workspaceIds")).all(|other| other != *id);
    let (operation, id) = (mutation["operation"].as_str(), mutation["workspaceId"].as_str());
    let is_known = matches!(operation, Some("create" | "delete"));
    if let Some(id) = id.filter(is_unlisted).filter(|_| is_known) {
        return Some(id.into());
    }
    let is_unknown = operation.is_some() && !is_known;
    let state = if is_unknown { "has an unknown operation" } else { "is invalid" };
    violations.add_violation(is_unknown, format!("`pendingMutation` {state}"), "removed it");
    global.shift_remove("pendingMutation");
    None
}

fn merge_equal_paths(
    workspaces: &mut JsonObject,
    pending_id: Option<&str>,
    violations: &mut Violations,
) {
    let (mut ids_by_path, mut moved_members) = (HashMap::new(), Vec::new());
    workspaces.retain(|id, workspace| {
        if Some(id.as_str()) == pending_id {
            return true;
        }
        let first_id = ids_by_path.entry(workspace["path"].to_string()).or_insert(id.clone());
        if first_id != id {
            let message = format!("workspaces {first_id} and {id} have the same `path`");
            violations.add_damage(message, "merged them");
            moved_members.push((first_id.clone(), workspace["sessionIds"].take()));
        }
        first_id == id
    });
    for (id, members) in moved_members {
        if let (Value::Array(session_ids), Value::Array(members)) =
            (&mut workspaces[&id]["sessionIds"], members)
        {
            session_ids.extend(members);
        }
    }
}

/// Keeps each session in the workspace of its directory, or else in the first that lists it.
fn remove_repeated_members(
    workspaces: &mut JsonObject,
    pending_id: Option<&str>,
    find_cwd: CwdLookup,
    violations: &mut Violations,
) {
    let is_active = |id: &str| Some(id) != pending_id;
    let mut owner_ids = HashMap::new();
    for (id, workspace) in workspaces.iter().filter(|(id, _)| is_active(id)) {
        for session_id in list_strings(workspace.get("sessionIds")) {
            let Some(owner_id) = owner_ids.get_mut(session_id) else {
                owner_ids.insert(session_id.to_owned(), id.clone());
                continue;
            };
            let message = match owner_id == id {
                true => format!("workspace {id} lists session {session_id} twice"),
                false => format!("workspaces {owner_id} and {id} both list session {session_id}"),
            };
            violations.add_damage(message, "kept one entry");
            if find_cwd(session_id).is_some_and(|cwd| workspace["path"] == cwd) {
                *owner_id = id.clone();
            }
        }
    }
    for (id, workspace) in workspaces.iter_mut().filter(|(id, _)| is_active(id)) {
        let Value::Array(session_ids) = &mut workspace["sessionIds"] else { continue };
        session_ids.retain(|session_id| {
            let session_id = session_id.as_str().unwrap_or_default();
            owner_ids.get(session_id) == Some(id) && owner_ids.remove(session_id).is_some()
        });
    }
}

fn correct_global(global: &mut JsonObject, workspace_ids: &[&str], violations: &mut Violations) {
    let stored = Value::Object(global.clone());
    let is_initialized = stored["initialized"].as_bool().unwrap_or(!workspace_ids.is_empty());
    let mut unlisted_ids: HashSet<_> = workspace_ids.iter().copied().collect();
    let mut ordered_ids: Vec<_> =
        list_strings(stored.get("workspaceIds")).filter(|id| unlisted_ids.remove(id)).collect();
    ordered_ids
        .extend(workspace_ids.iter().filter(|&id| is_initialized && unlisted_ids.contains(id)));
    let correct_list = |key| stored.get(key).map(|list| list_strings(Some(list)).collect());
    for (key, value) in [
        ("initialized", Some(json!(is_initialized))),
        ("workspaceIds", Some(json!(ordered_ids))),
        ("defaultWorkspaceId", stored["defaultWorkspaceId"].as_str().map(Value::from)),
        ("archivedSessionIds", correct_list("archivedSessionIds")),
        ("pinnedSessionIds", correct_list("pinnedSessionIds")),
    ] {
        violations.correct_member(global, "`global`", key, value);
    }
}

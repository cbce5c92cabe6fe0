//! Checks and repairs DSH's workspace and schedule files, and the membership of sessions.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::PathBuf,
};

use serde_json::Value;

use super::{HomeScope, build_repair_note, resolve_cwd};
use crate::{
    codec::json::lossless,
    error::{Cause, Result},
    fs::paths,
    home::{
        operations::UndoAction,
        registry::Registry,
        registry_schema::{self, RegistryKind, RegistryValidation, Violation},
    },
    transaction::{RegistryUpdate, Transaction},
    validation::{Code, Finding},
};

#[derive(Default)]
pub(super) struct RegistryReport {
    pub findings: Vec<Finding>,
    pub repaired: Vec<Finding>,
    pub saved_path: Option<PathBuf>,
    /// Maps each selected session that its workspace does not list to the path of that workspace.
    pub unlisted_sessions: BTreeMap<String, String>,
    /// Whether the repair has added `unlisted_sessions`.
    pub has_added_sessions: bool,
    /// The corrected content, if it may be stored.
    corrected: Option<Registry>,
}

impl RegistryReport {
    pub fn is_repairable(&self) -> bool {
        self.corrected.is_some()
    }
}

pub(super) fn check_registry_file(scope: &HomeScope, kind: RegistryKind) -> RegistryReport {
    let bytes = match registry_schema::read_registry_bytes(&kind.get_path(scope.home)) {
        Ok(Some(bytes)) => bytes,
        Ok(None) => return RegistryReport::default(),
        Err(error) => {
            let code = if error.cause == Cause::Limit { Code::OverLimit } else { Code::Unreadable };
            let findings = vec![Finding::new(code, error.message)];
            return RegistryReport { findings, ..RegistryReport::default() };
        }
    };
    let find_cwd = |id: &str| scope.find_header(id)?.cwd.as_deref().map(resolve_cwd);
    let RegistryValidation { corrected, violations, min_version } =
        registry_schema::validate_registry(kind, &bytes, &find_cwd);
    let has_unknown_data = violations.iter().any(|violation| violation.is_unknown);
    // A correction could destroy what a later DSH needs, or misread the rest of the file.
    let can_store = !has_unknown_data || scope.options.force;
    let suggestion = match has_unknown_data {
        true => format!(
            "If your DSH starts, upgrade dsh-plumbing. If not: {}",
            scope.home.format_command("dsh-fsck --all --repair --force")
        ),
        false => scope.format_repair_command(None),
    };
    let mut report = RegistryReport::default();
    let consequence = match kind {
        RegistryKind::Workspace => "the web UI lists no session",
        RegistryKind::Schedule => "no schedule runs",
    };
    for Violation { message, correction, is_unknown } in violations {
        let code = if is_unknown { Code::UnknownSchema } else { Code::BadRegistry };
        report.repaired.push(build_repair_note(code, format!("{message}; {correction}")));
        let message = if is_unknown { message } else { format!("{message}, so {consequence}") };
        let suggestion = Some(suggestion.clone());
        report.findings.push(Finding {
            repairable: can_store,
            suggestion,
            ..Finding::new(code, message)
        });
    }
    if let Some(version) = min_version.filter(|_| scope.selected_ids.is_none()) {
        let message = format!("version 2 of the file requires DSH {version}");
        report
            .findings
            .push(Finding { min_version, ..Finding::new(Code::RequiresNewerDsh, message) });
    }
    let mut registry = Registry::default();
    match kind {
        RegistryKind::Schedule => registry.schedules = corrected,
        RegistryKind::Workspace => registry.workspaces = corrected,
    }
    if can_store {
        report.unlisted_sessions = find_unlisted_sessions(scope, &registry.workspaces);
        let needs_repair = !report.repaired.is_empty() || !report.unlisted_sessions.is_empty();
        report.corrected = needs_repair.then_some(registry);
    }
    report
}

fn find_unlisted_sessions(scope: &HomeScope, content: &Value) -> BTreeMap<String, String> {
    // Until it is initialized, DSH assigns every session at its start.
    let workspaces = content["tables"]["workspaces"]
        .as_object()
        .filter(|_| content["global"]["initialized"] == true);
    let mut members_by_path = HashMap::new();
    let pending_id = &content["global"]["pendingMutation"]["workspaceId"];
    for (_, workspace) in workspaces.into_iter().flatten().filter(|(id, _)| pending_id != *id) {
        let ids =
            workspace["sessionIds"].as_array().into_iter().flatten().filter_map(Value::as_str);
        members_by_path.insert(workspace["path"].as_str(), ids.collect::<HashSet<_>>());
    }
    let (mut unlisted_sessions, mut paths_by_cwd) = (BTreeMap::new(), HashMap::new());
    for (id, files) in scope.logs.files_by_id.iter().filter(|(id, _)| scope.is_selected(id)) {
        let headers = || files.iter().filter_map(|file| file.header.as_ref());
        // Of copies in different projects, a repair keeps one, and then sets its workspace.
        let Some(cwd) = headers()
            .next()
            .filter(|header| !header.is_subagent)
            .and_then(|header| header.cwd.as_ref())
        else {
            continue;
        };
        let path: &String = paths_by_cwd.entry(cwd).or_insert_with(|| resolve_cwd(cwd));
        if headers().all(|header| header.cwd.as_ref() == Some(cwd))
            && members_by_path
                .get(&Some(path.as_str()))
                .is_some_and(|ids| !ids.contains(id.as_str()))
        {
            unlisted_sessions.insert(id.clone(), path.clone());
        }
    }
    unlisted_sessions
}

pub(super) fn stage_registry_repair(
    transaction: &mut Transaction,
    scope: &HomeScope,
    kind: RegistryKind,
) -> Result<RegistryReport> {
    // The snapshot takes the home lock, under which the file is read again.
    transaction.read_snapshot()?;
    let mut report = check_registry_file(scope, kind);
    let Some(mut registry) = report.corrected.take() else {
        return Ok(RegistryReport { repaired: Vec::new(), ..report });
    };
    let mut old_entries = registry.list_entries();
    let mut new_entries = Vec::new();
    let is_live_update = report.repaired.is_empty() && transaction.has_plugin_host();
    for (id, path) in &report.unlisted_sessions {
        let mut entries = old_entries.remove(id.as_str()).unwrap_or_default();
        let old_workspace = entries.workspace.replace(path.clone());
        let undo_action =
            UndoAction::SetWorkspace { session: id.clone(), workspace: old_workspace };
        let summary = format!("added {id} to its workspace");
        transaction.operation.sessions.insert(id.clone());
        transaction.operation.add_reversible_change(summary, is_live_update.then_some(undo_action));
        if is_live_update {
            let workspace = entries.workspace.clone();
            transaction
                .stage_registry_update(RegistryUpdate::SetWorkspace { id: id.clone(), workspace });
        }
        new_entries.push((id.clone(), entries));
    }
    if !is_live_update {
        registry.set_entries(&new_entries);
        let content = match kind {
            RegistryKind::Workspace => registry.workspaces,
            RegistryKind::Schedule => registry.schedules,
        };
        let path = kind.get_path(scope.home);
        let saved_path = transaction
            .stage_replace_registry_file(&path, lossless::format_json(&content, true).as_bytes())?;
        report.saved_path = (!transaction.is_dry_run()).then_some(saved_path);
        let name = paths::get_file_name(&path);
        // The merge of their copies, which follows, may change their workspace.
        let sessions = scope.logs.files_by_id.iter();
        let ignored_ids =
            sessions.filter(|(_, files)| files.len() > 1).map(|(id, _)| id.clone()).collect();
        let undo_action = UndoAction::RestoreRegistryFile {
            name: name.clone(),
            batch: transaction.operation.batch.clone(),
            digest: registry_schema::compute_registry_digest(content, &ignored_ids),
            ignored_ids,
        };
        transaction.operation.add_reversible_change(format!("repaired {name}"), [undo_action]);
    }
    report.findings.retain(|finding| !finding.repairable);
    Ok(RegistryReport { has_added_sessions: true, ..report })
}

//! Moves sessions to another project. Sessions from outside the home are handled by `import`.

mod destination;
mod operands;
mod workspaces;

use std::{collections::BTreeSet, io, path::Path};

pub use destination::Destination;
use operands::LocalSelection;
pub use operands::MoveOperand;
use serde::Serialize;
pub(super) use workspaces::WorkspacePlan;

use super::{
    EditOutcome, Home, RecordSource, Session, TransactionRunner, delete_sessions::list_root_ids,
    import, session_locking::lock_sessions,
};
use crate::{
    edits::change_cwd,
    error::Result,
    events::reader::Fold,
    fs::paths,
    home::{operations::UndoAction, session::SessionContext, session_graph::SessionGraph},
    transaction::{Draft, Transaction, ValidatedLog},
    validation::Code,
};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Moved,
    Imported,
    /// The home had the session, and the import has added its later events or subagents.
    Updated,
    /// The home already has everything that the source has.
    Skipped,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MoveReceipt {
    pub status: Status,
    pub from: Option<String>,
    pub cwd: String,
    /// The id in the source, if the home has the session under another one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_session: Option<String>,
    /// The ids of the subagents that were moved, imported or updated with it.
    pub subagents: Vec<String>,
    pub(super) attachments: usize,
}

/// Moves or imports all `operands` in one transaction.
pub fn move_sessions(
    runner: &TransactionRunner,
    home: &Home,
    operands: Vec<MoveOperand>,
    destination: &Destination,
    force: bool,
) -> Result<EditOutcome<MoveReceipt>> {
    let (selection, sources) = operands::partition_operands(home, operands, destination)?;
    if !sources.is_empty() {
        runner.create_home(home)?;
    }
    let mut outcome = runner.run_transaction(Some(home), |transaction| {
        let snapshot = transaction.read_snapshot()?;
        let mut workspace_plan = WorkspacePlan::new(snapshot.read_registry()?);
        let mut outcome =
            plan_moves(transaction, &selection, destination, force, &mut workspace_plan)?;
        let imports =
            import::plan_imports(transaction, &sources, destination, &mut workspace_plan)?;
        outcome.merge_outcome(imports);
        workspace_plan.stage_changes(transaction, snapshot.read_index()?);
        Ok(outcome)
    })?;
    let new_projects: BTreeSet<_> = (outcome.receipts.iter())
        .filter(|(_, receipt)| matches!(receipt.status, Status::Moved | Status::Imported))
        .map(|(_, receipt)| &receipt.cwd)
        .collect();
    for cwd in new_projects.into_iter().filter(|cwd| !Path::new(cwd).is_dir()) {
        outcome
            .notes
            .push(format!("{cwd} does not exist; create it before you continue its sessions"));
    }
    Ok(outcome)
}

/// Returns the id and the new `cwd` of each selected session that has no selected ancestor.
fn select_roots(
    graph: &SessionGraph,
    selection: &LocalSelection,
    destination: &Destination,
    notes: &mut Vec<String>,
) -> Result<Vec<(String, String)>> {
    let (tree, mut roots) = (&graph.home_tree, Vec::new());
    let LocalSelection::Sessions(sessions) = selection else {
        let map_cwd =
            |id: &str| destination.map_cwd(tree.entries.get(id)?.header.as_ref()?.cwd.as_deref());
        for (id, entry) in &tree.entries {
            if entry.header.is_none() {
                notes.push(format!(
                    "{id}: not moved, because its header is unreadable; see dsh-fsck"
                ));
            } else if let Some(cwd) = map_cwd(id)
                && tree.list_ancestor_ids(id).all(|ancestor_id| map_cwd(ancestor_id).is_none())
            {
                roots.push((id.clone(), cwd));
            }
        }
        roots.sort();
        return Ok(roots);
    };
    for id in list_root_ids(graph, sessions, false)? {
        let header = tree.entries[&id].session.read_header()?;
        roots.extend(destination.map_cwd(header.cwd.as_deref()).map(|cwd| (id, cwd)));
    }
    Ok(roots)
}

fn plan_moves(
    transaction: &mut Transaction,
    selection: &LocalSelection,
    destination: &Destination,
    force: bool,
    workspace_plan: &mut WorkspacePlan,
) -> Result<EditOutcome<MoveReceipt>> {
    let (snapshot, mut outcome) = (transaction.read_snapshot()?, EditOutcome::default());
    if matches!(selection, LocalSelection::Sessions(sessions) if sessions.is_empty()) {
        return Ok(outcome);
    }
    let (graph, registry) = (snapshot.read_graph()?, snapshot.read_registry()?);
    let (tree, entries_by_id) = (&graph.home_tree, registry.list_entries());
    let mut roots = select_roots(graph, selection, destination, &mut outcome.notes)?;
    if let Some(directory) = destination.get_old_directory().filter(|_| roots.is_empty()) {
        outcome.notes.push(format!("no session works in {directory} or below it"));
    }
    // A workspace lists its new sessions in the order in which they are staged.
    let ranks = registry.build_session_ranks();
    roots.sort_by_key(|(id, _)| ranks.get(id.as_str()).copied().unwrap_or(usize::MAX));
    let root_ids = roots.iter().map(|(id, _)| id.clone());
    lock_sessions(transaction, &tree.list_subtree_ids(root_ids), force)?;
    for (root_id, root_cwd) in roots {
        let root = &tree.entries[&root_id].session;
        let (ids, mut undo_actions) =
            (tree.list_subtree_ids([graph.require_unique_session(root)?]), Vec::new());
        for id in ids.iter().rev() {
            let (session, header) = (&tree.entries[id].session, tree.entries[id].header.as_ref());
            let cwd = destination.map_cwd(header.and_then(|header| header.cwd.as_deref()));
            let cwd = cwd.as_deref().unwrap_or(&root_cwd);
            let move_action = stage_move(transaction, session, Some(cwd), true)?;
            let workspace =
                entries_by_id.get(id.as_str()).and_then(|entries| entries.workspace.clone());
            // DSH's first start lists subagents too.
            let needs_entry =
                workspace.is_some() || header.is_some_and(|header| !header.is_subagent);
            let is_listed_elsewhere =
                !registry.workspaces.is_null() && workspace.as_deref() != Some(cwd);
            let changes_entry = needs_entry && (is_listed_elsewhere || move_action.is_some());
            undo_actions.extend(move_action);
            if changes_entry {
                workspace_plan.stage_entry(transaction, id, cwd, None);
                workspace.iter().for_each(|path| workspace_plan.record_departure(id, path, cwd));
                undo_actions.push(UndoAction::SetWorkspace { session: id.clone(), workspace });
            }
        }
        if undo_actions.is_empty() {
            continue;
        }
        let summary = format!("moved {root_id} to {root_cwd}");
        transaction.operation.add_reversible_change(summary, undo_actions);
        let directory = snapshot.home.get_session_directory(Some(&root_cwd), &root_id);
        let log_path = directory.join(paths::get_file_name(&root.log_path));
        let receipt = MoveReceipt {
            status: Status::Moved,
            from: tree.entries[&root_id].header.as_ref().and_then(|header| header.cwd.clone()),
            cwd: root_cwd,
            source_session: None,
            subagents: ids[1..].to_vec(),
            attachments: 0,
        };
        let source = RecordSource::new(&root_id, Some(&Session { log_path, ..root.clone() }));
        outcome.receipts.push((source, receipt));
    }
    Ok(outcome)
}

/// Stages the move of one session to the project `cwd`. Returns the action that reverts it, or
/// `None` if the session is already there.
pub(super) fn stage_move(
    transaction: &mut Transaction,
    session: &Session,
    cwd: Option<&str>,
    requires_valid_header: bool,
) -> Result<Option<UndoAction>> {
    let (id, mut draft) = (session.get_id(), transaction.open_log_for_move(session)?);
    let (old_cwd, destination) =
        (draft.get_header().cwd.clone(), session.require_home()?.get_session_directory(cwd, &id));
    let log = match old_cwd.as_deref() == cwd {
        true if session.get_directory() == destination => return Ok(None),
        true => None,
        false => Some(
            change_draft_cwd(&mut draft, cwd, || ())
                .and_then(|()| validate_moved_draft(draft, requires_valid_header))
                .with_session_context(session)?,
        ),
    };
    if log.as_ref().is_some_and(ValidatedLog::truncates_tail) {
        transaction.stage_backup(session);
    }
    transaction.stage_move_session(session, destination, log)?;
    Ok(Some(UndoAction::Move { session: id, cwd: old_cwd }))
}

/// Sets the `cwd` of `draft`, and passes its original events to the fold from `create_observer`.
pub(super) fn change_draft_cwd<F: Fold>(
    draft: &mut Draft,
    cwd: Option<&str>,
    create_observer: impl Fn() -> F + Sync,
) -> Result<F> {
    let old_header = draft.get_header().clone();
    let header = change_cwd::patch_header_cwd(&old_header, cwd)?;
    draft.transform_events(
        header,
        &|event| change_cwd::patch_event_cwd(event, &old_header, cwd?),
        create_observer,
    )
}

/// A move neither repairs nor causes damage, so a damaged log can be moved before it is repaired.
pub(super) fn validate_moved_draft(
    draft: Draft,
    requires_valid_header: bool,
) -> Result<ValidatedLog> {
    draft.append_and_validate_except(io::empty(), |finding| {
        !requires_valid_header || finding.code != Code::BadHeader
    })
}

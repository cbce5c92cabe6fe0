//! Lists the operation log, and reverts one of its operations.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
};

use serde::Serialize;

use super::{
    RestoreOptions, RestoreReceipt, UndoReceipt,
    change_set::{ChangeSet, build_purged_error},
    deleted_copies::{list_deleted_ids, select_deleted_copies},
    inherited::stage_inherited_changes,
    repaired_files, run_restore, saved_logs,
};
use crate::{
    error::{Result, fail},
    fs::{paths, to_epoch_ms},
    home::{
        operations::{self, Operation, OperationClass, UndoAction},
        snapshot::HomeSnapshot,
        trash::{TrashCategory, TrashItem},
    },
    model::id_prefix::resolve_id_prefix,
    ops::{
        EditOutcome, Home, RecordSource, Session, TransactionRunner, import::stage_log_truncation,
        move_sessions::stage_move, session_locking::lock_sessions,
    },
    transaction::{RegistryUpdate, Transaction},
};

#[derive(Serialize)]
pub struct OperationRecord {
    pub id: String,
    pub time: i64,
    pub command: String,
    pub sessions: BTreeSet<String>,
    pub summary: String,
    pub undoable: bool,
    pub undone: bool,
}

pub enum OperationSelector {
    /// The latest change that is still in effect, optionally among those of the session with this
    /// id or id prefix.
    Last(Option<String>),
    Id(String),
}

/// Returns the operations that changed the session `id_prefix`, or all of them, newest first.
fn filter_operations<'a>(
    operations: &'a [Operation],
    id_prefix: Option<&str>,
) -> Result<Vec<&'a Operation>> {
    let Some(id_prefix) = id_prefix else { return Ok(operations.iter().collect()) };
    let ids: BTreeSet<_> =
        operations.iter().flat_map(|operation| &operation.sessions).map(String::as_str).collect();
    let id = resolve_id_prefix(id_prefix, ids.into_iter())?;
    Ok(operations
        .iter()
        .filter(|operation| id.is_some_and(|id| operation.sessions.contains(id)))
        .collect())
}

pub fn list_operations(
    home: &Home,
    id_prefix: Option<&str>,
) -> Result<Vec<(RecordSource, OperationRecord)>> {
    home.require_exists()?;
    let operations = operations::read_operations(home)?;
    let build_record = |operation: &Operation| OperationRecord {
        id: operation.id.clone(),
        time: operation.time,
        command: operation.command.clone(),
        sessions: operation.sessions.clone(),
        summary: operation.format_summary(),
        undoable: operation.class == OperationClass::Reversible && !operation.is_reverted,
        undone: operation.is_reverted,
    };
    Ok(filter_operations(&operations, id_prefix)?
        .into_iter()
        .map(|operation| (RecordSource::from_home(home), build_record(operation)))
        .collect())
}

/// Reverts all of one operation, or fails and changes nothing.
pub fn undo_operation(
    runner: &TransactionRunner,
    home: &Home,
    selector: &OperationSelector,
    options: &RestoreOptions,
) -> Result<EditOutcome<RestoreReceipt>> {
    run_restore(runner, Some(home), options, |transaction| {
        let snapshot = transaction.read_snapshot()?;
        let operations = snapshot.read_operations()?;
        let operation = match selector {
            OperationSelector::Last(id_prefix) => {
                let operation = filter_operations(operations, id_prefix.as_deref())?
                    .into_iter()
                    .find(|operation| operation.is_in_effect());
                operation.map_or_else(
                    || fail!(NotFound, "nothing to undo; see dsh-restore --list"),
                    Ok,
                )?
            }
            OperationSelector::Id(id) => {
                match operations.iter().find(|operation| operation.id == *id) {
                    Some(operation) if operation.is_reverted => return Ok(EditOutcome::default()),
                    Some(operation) => operation,
                    None => fail!(NotFound, "the operation log has no operation {id}"),
                }
            }
        };
        let (command, summary) = (&operation.command, operation.format_summary());
        // Of the changes of dsh-gc, only this one is reverted.
        let summary = match &operation.undo_actions[..] {
            [UndoAction::RestoreAttachments { hashes }] => {
                format!("moved {} of the attachments to the trash", hashes.len())
            }
            _ => summary,
        };
        if operation.class != OperationClass::Reversible {
            fail!(
                Refused,
                "{command} ({summary}) cannot be undone; to undo an earlier operation, pipe its record from dsh-restore --list into dsh-restore --stdin"
            );
        }
        let mut later_operations = operations.iter().take_while(|other| other.id != operation.id);
        let is_latest = !later_operations
            .any(|other| other.is_in_effect() && !other.sessions.is_disjoint(&operation.sessions));
        let mut outcome =
            stage_undo_actions(transaction, operation, is_latest, options).map_err(|error| {
                error.with_context(format_args!("cannot undo {command} ({summary})"))
            })?;
        stage_inherited_changes(transaction, home, &mut outcome, options)?;
        transaction.operation = Operation {
            class: OperationClass::Undo,
            summaries: vec![format!("undid {command}: {summary}")],
            undo_actions: Vec::new(),
            reverted_ids: vec![operation.id.clone()],
            sessions: &operation.sessions | &transaction.operation.sessions,
            ..transaction.operation.clone()
        };
        let context =
            outcome.receipts.iter().find_map(|(_, receipt)| receipt.get_effects()?.context);
        let receipt = UndoReceipt {
            status: "undone",
            undone_id: operation.id.clone(),
            undone_command: command.clone(),
            summary,
            context,
        };
        outcome.receipts.push((RecordSource::from_home(home), RestoreReceipt::Operation(receipt)));
        Ok(outcome)
    })
}

/// `is_latest` means that every later change to the same sessions has been reverted.
fn stage_undo_actions(
    transaction: &mut Transaction,
    operation: &Operation,
    is_latest: bool,
    options: &RestoreOptions,
) -> Result<EditOutcome<RestoreReceipt>> {
    let (snapshot, actions) = (transaction.read_snapshot()?, &operation.undo_actions[..]);
    let (mut change_set, mut outcome) = (ChangeSet::default(), EditOutcome::default());
    // The other actions depend on which sessions leave or return.
    stage_trash_actions(transaction, operation, &mut change_set, options.force)?;
    let mut old_projects: HashMap<_, _> = actions
        .iter()
        .filter_map(|action| match action {
            UndoAction::MoveDirectory { session, project } => Some((session, project)),
            _ => None,
        })
        .collect();
    for action in actions {
        let find_session = |id: &str| find_session(&snapshot, id, &change_set);
        match action {
            UndoAction::Unhide { session, seq, removed_seqs } => {
                let turns = &mut change_set.get_log_changes(&find_session(session)?).turns;
                turns.hides.insert(*seq, removed_seqs.clone());
                turns.follows_messages = is_latest;
            }
            UndoAction::Hide { session, seqs } => {
                change_set.get_log_changes(&find_session(session)?).rehidden_seqs.extend(seqs)
            }
            UndoAction::RestoreRows { session, child_ids } => change_set
                .get_log_changes(&find_session(session)?)
                .children
                .extend(child_ids.clone()),
            UndoAction::RetireRows { session, child_ids } => {
                // A log cannot be edited while it moves to the trash, so it is restored with the row.
                if !change_set.trashed_ids.contains(session) {
                    change_set
                        .get_log_changes(&find_session(session)?)
                        .retired_child_ids
                        .extend(child_ids.clone());
                }
            }
            UndoAction::Move { session, cwd } => {
                _ = stage_move(transaction, &find_session(session)?, cwd.as_deref(), false)?
            }
            UndoAction::SetWorkspace { session, workspace } => {
                transaction.stage_registry_update(RegistryUpdate::SetWorkspace {
                    id: session.clone(),
                    workspace: workspace.clone(),
                });
            }
            UndoAction::ChangeWorkspace { change } => transaction
                .stage_registry_update(RegistryUpdate::ChangeWorkspace { change: change.clone() }),
            UndoAction::TruncateLog { session, start_seq, end_seq } => {
                let (session, seqs) = (find_session(session)?, *start_seq..*end_seq);
                stage_log_truncation(transaction, &session, seqs, !is_latest, options.force)?
            }
            UndoAction::RestoreLog { session: id, batch, bytes, modified_ms } => {
                let (session, item) = (
                    find_session(id)?,
                    find_saved_log(&snapshot, id, batch, (*bytes, *modified_ms))?,
                );
                saved_logs::require_same_cwd(item, &session)?;
                if !options.force
                    && (!is_latest || saved_logs::has_newer_events(&snapshot, &session, item)?)
                {
                    fail!(
                        Refused,
                        "{id} has changed since; pass --force to overwrite its log with the saved one"
                    );
                }
                outcome.merge_outcome(saved_logs::stage_item(transaction, item, Some(&session))?);
            }
            UndoAction::RestoreAttachments { hashes } => {
                transaction.stage_restore_attachments(hashes)?
            }
            UndoAction::Unknown => {
                fail!(TooNew, "a later release of dsh-plumbing recorded it; upgrade dsh-plumbing")
            }
            UndoAction::RestoreSessions { .. }
            | UndoAction::TrashSessions { .. }
            | UndoAction::RestoreLogFile { .. }
            | UndoAction::RestoreRegistryFile { .. }
            | UndoAction::MoveDirectory { .. } => {}
        }
    }
    for (id, project) in old_projects.drain() {
        let session = find_session(&snapshot, id, &change_set)?;
        let destination = snapshot
            .home
            .sessions_root
            .join(paths::get_file_name(project.as_ref()))
            .join(paths::get_file_name(session.get_directory()));
        if destination != session.get_directory() {
            transaction.lock_session(&session)?;
            transaction.stage_move_session(&session, destination, None)?;
        }
    }
    if !is_latest && actions.iter().any(|action| matches!(action, UndoAction::Move { .. })) {
        fail!(
            Refused,
            "a later operation has changed the same sessions; undo that first, or use dsh-mv-session"
        );
    }
    repaired_files::stage_file_actions(transaction, actions, is_latest, options.force)?;
    outcome.merge_outcome(change_set.stage_changes(transaction, &options.placeholder)?.outcome);
    Ok(outcome)
}

fn stage_trash_actions(
    transaction: &mut Transaction,
    operation: &Operation,
    change_set: &mut ChangeSet,
    force: bool,
) -> Result<()> {
    let snapshot = transaction.read_snapshot()?;
    let deletions: Vec<_> =
        list_deleted_ids(operation).map(|id| (id.clone(), operation.id.clone())).collect();
    select_deleted_copies(&snapshot, &[], &deletions)?;
    let mut trashed_groups = Vec::new();
    for action in &operation.undo_actions {
        match action {
            UndoAction::RestoreSessions { ids } => {
                let graph = snapshot.read_graph()?;
                for id in ids.iter().filter(|id| !graph.home_tree.entries.contains_key(*id)) {
                    change_set.add_restored_item(
                        graph
                            .read_trash_index()?
                            .items
                            .get(id)
                            .ok_or_else(|| build_purged_error(id))?,
                    );
                }
            }
            UndoAction::TrashSessions { ids, category } => trashed_groups.push((ids, *category)),
            _ => {}
        }
    }
    // Later groups are deeper, and must not be taken for subagents that an earlier one has gained.
    for (ids, category) in trashed_groups.into_iter().rev() {
        let tree = &snapshot.read_graph()?.home_tree;
        let mut subtree_ids =
            tree.list_subtree_ids(ids.iter().filter(|id| tree.entries.contains_key(*id)).cloned());
        // A subagent that a repair has reparented gets its old log, and so its old parent, back.
        let reparented_ids = operation.undo_actions.iter().filter_map(|action| match action {
            UndoAction::RestoreLogFile { session, .. } => tree
                .get_parent_id(session)
                .is_some_and(|parent_id| ids.iter().any(|id| id == parent_id))
                .then(|| session.clone()),
            _ => None,
        });
        let kept_ids = tree.list_subtree_ids(reparented_ids);
        subtree_ids.retain(|id| !kept_ids.contains(id));
        lock_sessions(transaction, &subtree_ids, false)?;
        if !force {
            require_no_later_conversation(&snapshot, operation, &subtree_ids)?;
        }
        let ids: Vec<_> = subtree_ids
            .into_iter()
            .filter(|id| change_set.trashed_ids.insert(id.clone()))
            .collect();
        transaction.stage_delete_sessions(&ids, Some(category))?;
    }
    Ok(())
}

/// Fails if DSH or an import has added conversation to any of the sessions `ids` after `operation`.
fn require_no_later_conversation(
    snapshot: &HomeSnapshot,
    operation: &Operation,
    ids: &[String],
) -> Result<()> {
    // Imported events keep their times, which can precede `operation`.
    let extended_ids: BTreeSet<_> = (snapshot.read_operations()?.iter())
        .take_while(|other| other.id != operation.id)
        .filter(|other| other.is_in_effect())
        .flat_map(|other| &other.undo_actions)
        .filter_map(|action| match action {
            UndoAction::TruncateLog { session, .. } => Some(session),
            _ => None,
        })
        .collect();
    let entries = &snapshot.read_graph()?.home_tree.entries;
    for id in ids {
        let activity_ms = entries[id].read_last_activity_time();
        if extended_ids.contains(id) || activity_ms.is_some_and(|time| time > operation.time) {
            fail!(
                Refused,
                "{id} has conversation that was added later; pass --force to move it to the trash"
            );
        }
    }
    Ok(())
}

/// Returns the session `id` in the home, or in the trash if `change_set` restores it.
fn find_session(snapshot: &HomeSnapshot, id: &str, change_set: &ChangeSet) -> Result<Session> {
    if let Some(session) = snapshot.read_index()?.find_session(id)? {
        return Ok(session);
    }
    match snapshot.read_graph()?.read_trash_index()?.items.get(id) {
        Some(item) if change_set.restores_session(id) => Ok(item.session.clone()),
        Some(_) => fail!(Refused, "{id} was deleted later; dsh-restore --trashed {id} restores it"),
        None => Err(build_purged_error(id)),
    }
}

/// A log that was restored and then saved again is in another batch, with the same `stamp`: its
/// size and modification time.
fn find_saved_log<'a>(
    snapshot: &'a HomeSnapshot,
    id: &'a str,
    batch: &str,
    stamp: (u64, i64),
) -> Result<&'a TrashItem> {
    let items = snapshot.read_graph()?.list_session_files(id).list_trash_items()?;
    let saved_items = || items.iter().filter(|item| item.category == TrashCategory::SavedLog);
    let has_stamp = |item: &&TrashItem| {
        fs::metadata(&item.path).is_ok_and(|metadata| {
            (metadata.len(), metadata.modified().map_or_default(to_epoch_ms)) == stamp
        })
    };
    let item = saved_items()
        .filter(|item| item.batch_directory.ends_with(batch))
        .max_by_key(|item| item.session.get_generation());
    item.or_else(|| saved_items().find(has_stamp))
        .map_or_else(|| fail!(NotFound, "the saved log of {id} was pruned or erased"), Ok)
}

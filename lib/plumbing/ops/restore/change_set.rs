//! Stages changes to logs together with the sessions that return from the trash.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    path::PathBuf,
};

use super::{
    LogChanges, RestoreReceipt,
    log_changes::{ChangedLog, ChildLookup},
};
use crate::{
    error::{Cause, Error, Result, fail},
    fs::paths,
    home::{
        operations::UndoAction,
        session::{LogLocation, SessionContext},
        snapshot::HomeSnapshot,
        trash::TrashItem,
    },
    model::catalog::CatalogRow,
    ops::{
        EditOutcome, Placeholder, RecordSource, Session, move_sessions::change_draft_cwd,
        retire::ChildState, turn_list,
    },
    transaction::{BackupPolicy, Draft, Transaction, ValidatedLog},
};

#[derive(Default)]
pub(super) struct ChangeSet {
    /// By log path. A log in the trash must belong to one of `restored_items`.
    logs: BTreeMap<PathBuf, (Session, LogChanges)>,
    /// The directories to restore from the trash, each after that of its parent.
    restored_items: Vec<TrashItem>,
    restored_ids: HashSet<String>,
    /// The sessions that the same transaction moves to the trash.
    pub trashed_ids: HashSet<String>,
}

#[derive(Default)]
pub(super) struct StagedChanges {
    /// The receipts for turns, and the notes.
    pub outcome: EditOutcome<RestoreReceipt>,
    /// By parent and child id, each row that is restored. A row that was only queued has no data.
    pub restored_rows: HashMap<(String, String), Option<CatalogRow>>,
    /// By id, each session from the trash as it will be in the home.
    pub restored_sessions: HashMap<String, Session>,
}

pub(super) fn build_purged_error(id: &str) -> Error {
    Error::new(Cause::NotFound, format!("{id} was permanently deleted"))
}

impl ChangeSet {
    pub fn get_log_changes(&mut self, session: &Session) -> &mut LogChanges {
        &mut self
            .logs
            .entry(session.log_path.clone())
            .or_insert_with(|| (session.clone(), LogChanges::default()))
            .1
    }

    /// Returns `false` if the session of `item` was already added.
    pub fn add_restored_item(&mut self, item: &TrashItem) -> bool {
        let is_new = self.restored_ids.insert(item.id.clone());
        self.restored_items.extend(is_new.then(|| item.clone()));
        is_new
    }

    pub fn restores_session(&self, id: &str) -> bool {
        self.restored_ids.contains(id)
    }

    pub fn stage_changes(
        mut self,
        transaction: &mut Transaction,
        placeholder: &Placeholder,
    ) -> Result<StagedChanges> {
        let (mut staged, mut new_cwds) = (StagedChanges::default(), HashMap::new());
        for item in &self.restored_items {
            let snapshot = transaction.read_snapshot()?;
            let (changes, cwd) = (
                self.logs.remove(&item.session.log_path),
                find_new_cwd(&snapshot, item, &new_cwds)?,
            );
            let mut log = None;
            if changes.is_some() || cwd.is_some() {
                let mut draft = transaction.open_log(&item.session)?;
                if let Some(cwd) = &cwd {
                    change_draft_cwd(&mut draft, Some(cwd), || ())
                        .with_session_context(&item.session)?;
                }
                log = Some(match changes {
                    Some((session, changes)) => self.change_log(
                        transaction,
                        &session,
                        draft,
                        &changes,
                        placeholder,
                        &mut staged,
                    )?,
                    None => draft.validate_lenient()?,
                });
            }
            if log.as_ref().is_some_and(|log| log.is_changed() && log.truncates_tail()) {
                transaction.stage_backup(&item.session);
            }
            let destination = match &cwd {
                Some(cwd) => snapshot.home.get_session_directory(Some(cwd), &item.id),
                None => item.original_directory.clone(),
            };
            let log_path = destination.join(paths::get_file_name(&item.session.log_path));
            transaction.stage_restore_session(item, destination, log)?;
            staged.restored_sessions.insert(
                item.id.clone(),
                Session { log_path, location: LogLocation::Home(snapshot.home.clone()) },
            );
            new_cwds.extend(cwd.map(|cwd| (item.id.clone(), cwd)));
        }
        for items in self.restored_items.chunk_by(|left, right| left.category == right.category) {
            let ids = items.iter().map(|item| item.id.clone()).collect();
            let summary = format!("restored {} from the trash", items[0].id);
            transaction.operation.add_reversible_change(
                summary,
                [UndoAction::TrashSessions { ids, category: items[0].category }],
            );
        }
        for (session, changes) in self.logs.values() {
            self.stage_stored_log(transaction, session, changes.clone(), placeholder, &mut staged)?;
        }
        Ok(staged)
    }

    fn stage_stored_log(
        &self,
        transaction: &mut Transaction,
        session: &Session,
        mut changes: LogChanges,
        placeholder: &Placeholder,
        staged: &mut StagedChanges,
    ) -> Result<()> {
        if !changes.children.is_empty() {
            // A row that is only queued needs no edit, so its child can return to a busy parent.
            let (snapshot, id) = (transaction.read_snapshot()?, session.get_id());
            let queued_ids = snapshot
                .read_queue()?
                .get(&id)
                .map_or_default(|queued_ids| queued_ids & &changes.children);
            if !queued_ids.is_empty() {
                let catalog = snapshot.read_graph()?.read_catalog(&id)?;
                let is_retired = |child_id: &String| {
                    catalog
                        .iter()
                        .flat_map(|catalog| &catalog.rows)
                        .any(|row| row.retired && row.child_id == *child_id)
                };
                changes
                    .children
                    .retain(|child_id| !queued_ids.contains(child_id) || is_retired(child_id));
                staged.restored_rows.extend(
                    queued_ids.iter().map(|child_id| ((id.clone(), child_id.clone()), None)),
                );
                record_restored_rows(transaction, &id, queued_ids.clone());
                transaction.stage_dequeue_rows(&id, queued_ids);
            }
        }
        if changes.is_empty() {
            return Ok(());
        }
        let draft = if changes.changes_surface() {
            transaction.open_log(session)?
        } else {
            transaction.open_log_for_catalog_edit(session)?
        };
        let log = self.change_log(transaction, session, draft, &changes, placeholder, staged)?;
        let backup_path =
            transaction.stage_store_log(session, log, BackupPolicy::IfTailTruncated)?;
        staged.outcome.merge_outcome(EditOutcome::default().with_backup_note(backup_path));
        Ok(())
    }

    fn change_log(
        &self,
        transaction: &mut Transaction,
        session: &Session,
        draft: Draft,
        changes: &LogChanges,
        placeholder: &Placeholder,
        staged: &mut StagedChanges,
    ) -> Result<ValidatedLog> {
        let snapshot =
            (!changes.children.is_empty()).then(|| transaction.read_snapshot()).transpose()?;
        let graph = snapshot.as_ref().map(|snapshot| snapshot.read_graph()).transpose()?;
        let (restored_ids, trashed_ids) = (&self.restored_ids, &self.trashed_ids);
        let find_child = |row: &CatalogRow| {
            let id = &row.child_id;
            match graph.map(|graph| graph.find_in_home_or_trash(id)).transpose()?.flatten() {
                None if row.deleted => Err(build_purged_error(id)),
                Some(entry)
                    if row.deleted
                        && entry.session.get_home().is_none()
                        && !restored_ids.contains(id) =>
                {
                    fail!(Refused, "{id} was deleted later; dsh-restore --trashed {id} restores it")
                }
                entry => Ok(entry.map(|entry| entry.session.clone())),
            }
        };
        let get_child_state = |id: &str| {
            if trashed_ids.contains(id) { ChildState::Deleted } else { ChildState::Present }
        };
        let children = ChildLookup {
            resolves_prefixes: false,
            find_child: &find_child,
            get_child_state: &get_child_state,
        };
        let (id, source) =
            (session.get_id(), RecordSource::new(&draft.get_header().id, Some(session)));
        let ChangedLog { log, restored_rows, restored_tombstones } =
            changes.apply_to_draft(draft, &children, placeholder).with_session_context(session)?;
        if !restored_rows.is_empty() {
            record_restored_rows(
                transaction,
                &id,
                restored_rows.iter().map(|row| row.child_id.clone()).collect(),
            );
        }
        if !restored_tombstones.is_empty() {
            let turns =
                restored_tombstones.iter().flat_map(|receipt| receipt.turns.clone()).collect();
            let seqs =
                restored_tombstones.iter().flat_map(|receipt| receipt.restored.clone()).collect();
            let summary = format!("restored {}", turn_list::format_turn_label(&turns));
            transaction
                .operation
                .add_reversible_change(summary, [UndoAction::Hide { session: id.clone(), seqs }]);
        }
        staged.restored_rows.extend(
            restored_rows.into_iter().map(|row| ((id.clone(), row.child_id.clone()), Some(row))),
        );
        staged.outcome.merge_outcome(EditOutcome::from_receipts(
            &source,
            restored_tombstones.into_iter().map(RestoreReceipt::Turns),
        ));
        Ok(log)
    }
}

fn record_restored_rows(
    transaction: &mut Transaction,
    parent_id: &str,
    child_ids: BTreeSet<String>,
) {
    let summary = format!("restored {} of the rows of {parent_id}", child_ids.len());
    transaction.operation.add_reversible_change(
        summary,
        [UndoAction::RetireRows { session: parent_id.into(), child_ids }],
    );
}

/// Returns the project to which the parent of the subagent `item` has moved without it.
/// `new_cwds` has that of each session that the same transaction restores to another project.
fn find_new_cwd(
    snapshot: &HomeSnapshot,
    item: &TrashItem,
    new_cwds: &HashMap<String, String>,
) -> Result<Option<String>> {
    let graph = snapshot.read_graph()?;
    let Some(header) =
        graph.find_in_home_or_trash(&item.id)?.and_then(|entry| entry.header.as_ref())
    else {
        return Ok(None);
    };
    let Some(parent_id) = header.get_parent_id() else { return Ok(None) };
    let stored_parent_cwd = graph
        .find_in_home_or_trash(parent_id)?
        .and_then(|entry| entry.header.as_ref()?.cwd.as_ref());
    let Some(parent_cwd) = new_cwds
        .get(parent_id)
        .or(stored_parent_cwd)
        .filter(|&cwd| header.cwd.as_ref() != Some(cwd))
    else {
        return Ok(None);
    };
    // A subagent can also have had a directory of its own. The operation log tells, if it has the deletion.
    let (operations, batch) =
        (snapshot.read_operations()?, paths::get_file_name(&item.batch_directory));
    let is_move_of_parent = |action: &UndoAction| matches!(action, UndoAction::Move { session, .. } if session == parent_id);
    let mut operations_since_creation =
        operations.iter().filter(|operation| operation.time >= header.created_at as i64);
    let has_moved = operations_since_creation
        .any(|operation| operation.undo_actions.iter().any(is_move_of_parent))
        || operations.iter().all(|operation| !operation.batches.contains(&batch));
    Ok((has_moved || new_cwds.contains_key(parent_id)).then(|| parent_cwd.clone()))
}

//! Restores saved logs and superseded generations from the trash.

use std::{collections::HashSet, path::PathBuf};

use super::{RestoreLogReceipt, RestoreReceipt, change_set::ChangeSet};
use crate::{
    error::{PathContext, Result, fail},
    events::{Kind, ParseDepth, ParsedLine, reader::Fold},
    fs::paths,
    home::{
        operations::{OperationClass, UndoAction},
        session::{LogLocation, SessionContext, list_generations},
        snapshot::HomeSnapshot,
        trash::{TrashCategory, TrashItem},
    },
    ops::{EditOutcome, RecordSource, Session},
    transaction::Transaction,
};

/// Whether the latest change to session `id` restored it, or its log, from the trash.
pub(super) fn was_just_restored(snapshot: &HomeSnapshot, id: &str) -> Result<bool> {
    let mut operations = snapshot.read_operations()?.iter();
    let latest_operation =
        operations.find(|operation| operation.is_in_effect() && operation.sessions.contains(id));
    let reverts_restore = |action: &UndoAction| {
        matches!(action, UndoAction::TrashSessions { .. } | UndoAction::RestoreLog { .. })
    };
    Ok(latest_operation.is_some_and(|operation| {
        operation.command == "dsh-restore" && operation.undo_actions.iter().any(reverts_restore)
    }))
}

/// A saved log never replaces a session that `change_set` restores, nor a newer one of `items`.
pub(super) fn stage_requested_items(
    transaction: &mut Transaction,
    mut items: Vec<&TrashItem>,
    change_set: &ChangeSet,
    force: bool,
) -> Result<EditOutcome<RestoreReceipt>> {
    let snapshot = transaction.read_snapshot()?;
    let deleted_items = &snapshot.read_graph()?.read_trash_index()?.items;
    items.sort_by_cached_key(|item| item.get_sort_key());
    items.dedup_by_key(|item| &item.path);
    let (mut outcome, mut restored_files, mut replaced_ids) =
        (EditOutcome::default(), HashSet::new(), HashSet::new());
    for item in items {
        let (id, file_name, is_saved_log) =
            (&item.id, paths::get_file_name(&item.path), item.category == TrashCategory::SavedLog);
        let deleted_item = deleted_items.get(id);
        if item.is_layout_copy() {
            fail!(
                Refused,
                "{id}: dsh-fsck --repair has merged the copy {}; undo that operation with dsh-restore --last, or read the copy with dsh-cat-log",
                item.path.display()
            );
        } else if deleted_item.is_some() && !change_set.restores_session(id) {
            fail!(
                Refused,
                "{id}: the session is in the trash; restore it before an older log of it"
            );
        } else if is_saved_log && (deleted_item.is_some() || !replaced_ids.insert(id))
            || !restored_files.insert((id, file_name.clone()))
        {
            outcome
                .notes
                .push(format!("{id}: an older log stays in the trash: {}", item.path.display()));
        } else if let Some(deleted_item) = deleted_item {
            let destination = deleted_item.session.get_directory().join(&file_name);
            if !paths::has_directory_entry(&destination) {
                transaction.stage_copy_file(item.path.clone(), destination);
                transaction.stage_purge_item(item)?;
                outcome.merge_outcome(build_outcome(
                    &snapshot,
                    item,
                    deleted_item.original_directory.join(file_name),
                    None,
                ));
            }
        } else {
            let session = snapshot.read_index()?.find_session(id)?;
            if let Some(session) = session.as_ref().filter(|_| is_saved_log) {
                require_same_cwd(item, session)?;
                if !force && has_newer_events(&snapshot, session, item)? {
                    fail!(
                        Refused,
                        "{id}: the current log has events newer than the saved log {}; pass --force to overwrite it",
                        item.path.display()
                    );
                }
            }
            outcome.merge_outcome(stage_item(transaction, item, session.as_ref())?);
        }
    }
    Ok(outcome)
}

/// Stages the return of `item` into the directory of `session`, or as a new session.
pub(super) fn stage_item(
    transaction: &mut Transaction,
    item: &TrashItem,
    session: Option<&Session>,
) -> Result<EditOutcome<RestoreReceipt>> {
    let (snapshot, file_name) = (transaction.read_snapshot()?, paths::get_file_name(&item.path));
    let summary = format!("restored an older log of {}", item.id);
    let Some(session) = session else {
        transaction.stage_restore_log(item, None)?;
        transaction.operation.add_reversible_change(
            summary,
            [UndoAction::TrashSessions {
                ids: vec![item.id.clone()],
                category: TrashCategory::Session,
            }],
        );
        return Ok(build_outcome(&snapshot, item, item.original_directory.join(file_name), None));
    };
    transaction.lock_session(session)?;
    let target = Session { log_path: session.get_directory().join(file_name), ..session.clone() };
    let (is_occupied, mut backup_path) = (paths::has_directory_entry(&target.log_path), None);
    let is_identical = is_occupied
        && paths::have_same_bytes(&target.log_path, &item.path)
            .with_path_context(&target.log_path)?;
    if item.category == TrashCategory::SavedLog && !(is_identical && target == *session) {
        for log_path in list_generations(session.get_directory()).with_session_context(session)? {
            if (Session { log_path: log_path.clone(), location: LogLocation::Inactive })
                .get_generation()
                > item.session.get_generation()
            {
                backup_path =
                    Some(transaction.stage_trash_file(TrashCategory::SavedLog, &log_path)?);
            }
        }
        transaction.stage_remove_cache_records(&item.id)?;
        let undo_action = transaction.build_restore_log_action(session);
        transaction.operation.add_reversible_change(summary, [undo_action]);
    } else {
        transaction.operation.add_change(OperationClass::Maintenance, summary);
    }
    if is_identical {
        transaction.stage_purge_item(item)?;
    } else {
        backup_path =
            backup_path.or(is_occupied.then(|| transaction.stage_backup(&target)).flatten());
        transaction.stage_restore_log(item, Some(session))?;
    }
    Ok(build_outcome(
        &snapshot,
        item,
        target.log_path,
        backup_path.filter(|_| !transaction.is_dry_run()),
    ))
}

fn build_outcome(
    snapshot: &HomeSnapshot,
    item: &TrashItem,
    log_path: PathBuf,
    backup_path: Option<PathBuf>,
) -> EditOutcome<RestoreReceipt> {
    let receipt = RestoreLogReceipt {
        status: "restored",
        category: item.category,
        backup_path: backup_path.as_deref().map(paths::format_path),
    };
    let session = Session { log_path, location: LogLocation::Home(snapshot.home.clone()) };
    EditOutcome::from_receipts(
        &RecordSource::new(&item.id, Some(&session)),
        [RestoreReceipt::Log(receipt)],
    )
}

/// DSH lists no sessions at all if a header names another project than its directory.
pub(super) fn require_same_cwd(item: &TrashItem, session: &Session) -> Result<()> {
    if let (Ok(saved_header), Ok(current_header)) =
        (item.session.read_header(), session.read_header())
        && saved_header.cwd != current_header.cwd
    {
        let cwd = saved_header.cwd.unwrap_or_default();
        fail!(
            Refused,
            "{}: the session was moved after that log was saved; move it back to {cwd} first",
            item.id
        );
    }
    Ok(())
}

/// Whether `session` has conversation that `item` lacks, or a tombstone from after it was saved.
pub(super) fn has_newer_events(
    snapshot: &HomeSnapshot,
    session: &Session,
    item: &TrashItem,
) -> Result<bool> {
    let (current, saved) = (read_last_activity(session), read_last_activity(&item.session));
    // The transaction that saved the log may itself have appended tombstones.
    let batch = paths::get_file_name(&item.batch_directory);
    let commit_time = snapshot
        .read_operations()?
        .iter()
        .find(|operation| operation.batches.contains(&batch))
        .map(|operation| operation.time);
    Ok(current.conversation_time > saved.conversation_time.or(commit_time)
        || current.message_time > saved.message_time.max(commit_time.or(item.get_trashed_time())))
}

fn read_last_activity(session: &Session) -> LastActivity {
    session.fold_log(ParseDepth::Envelopes, |_| LastActivity::default()).unwrap_or_default()
}

/// Whether `session` has a turn, a message or a tombstone from after `time_ms`.
pub(super) fn has_activity_after(session: &Session, time_ms: i64) -> bool {
    let LastActivity { conversation_time, message_time } = read_last_activity(session);
    conversation_time.max(message_time) > Some(time_ms)
}

#[derive(Default)]
struct LastActivity {
    conversation_time: Option<i64>,
    message_time: Option<i64>,
}

impl Fold for LastActivity {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        if let ParsedLine::Event(event) = parsed_line {
            self.conversation_time =
                self.conversation_time.max(event.time.filter(|_| event.is_conversation_event()));
            self.message_time = self
                .message_time
                .max(event.time.filter(|_| matches!(event.kind, Kind::Message(_))));
        }
        Ok(())
    }
}

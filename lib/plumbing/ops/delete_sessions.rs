//! Deletes whole sessions with their subagents. Forks are kept.

use std::{collections::HashSet, fs};

use serde::Serialize;

use super::{
    EditOutcome, Home, RecordSource, Session, SessionSelection, TransactionRunner,
    delete_subagents::{DeleteOptions, Status},
    session_locking::lock_sessions,
    trash_selection::list_ids_to_purge,
};
use crate::{
    codec::json::{Document, Patch, lossless},
    error::{PathContext, Result, fail},
    home::{
        operations::{OperationClass, UndoAction},
        registry::Registry,
        session_graph::SessionGraph,
        trash,
        trash::{TrashCategory, TrashItem},
    },
    transaction::Transaction,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeleteSessionReceipt {
    status: Status,
    /// The ids of the subagents that were deleted with it.
    pub subagents: Vec<String>,
    pub total_bytes: u64,
    /// The number of its schedules.
    schedules: usize,
    pub permanent: bool,
    /// Set if only this one item of the session was deleted from the trash.
    #[serde(rename = "what", skip_serializing_if = "Option::is_none")]
    pub category: Option<TrashCategory>,
}

/// A selected session that is in the trash stays there, unless the deletion is permanent.
pub fn delete_sessions(
    runner: &TransactionRunner,
    home: &Home,
    selection: &SessionSelection,
    options: DeleteOptions,
) -> Result<EditOutcome<DeleteSessionReceipt>> {
    runner.run_transaction(Some(home), |transaction| plan_deletion(transaction, selection, options))
}

fn plan_deletion(
    transaction: &mut Transaction,
    selection: &SessionSelection,
    options: DeleteOptions,
) -> Result<EditOutcome<DeleteSessionReceipt>> {
    let snapshot = transaction.read_snapshot()?;
    let (home, graph) = (&snapshot.home, snapshot.read_graph()?);
    let mut root_ids = list_root_ids(graph, &selection.sessions, transaction.has_recovered())?;
    let home_ids = graph.home_tree.list_subtree_ids(root_ids.clone());
    lock_sessions(transaction, &home_ids, options.force)?;
    let (trashed_ids, mut trash_items) =
        selection.trash.resolve_against(graph, transaction.has_recovered())?;
    if options.permanent {
        root_ids.extend(trashed_ids);
    } else {
        trash_items.clear();
    }

    let (home_ids, entries_by_id) =
        (HashSet::from_iter(&home_ids), snapshot.read_registry()?.list_entries());
    let (mut outcome, mut deleted_ids, mut seen_ids) =
        (EditOutcome::default(), Vec::new(), HashSet::new());
    let receipt = |subagents, total_bytes, schedules, category| DeleteSessionReceipt {
        status: Status::Deleted,
        subagents,
        total_bytes,
        schedules,
        permanent: options.permanent,
        category,
    };
    for root_id in &root_ids {
        let mut ids = match options.permanent {
            true => list_ids_to_purge(graph, root_id, &home_ids)?,
            false => graph.home_tree.list_subtree_ids([root_id.clone()]),
        };
        ids.retain(|id| seen_ids.insert(id.clone()));
        if ids.first() != Some(root_id) {
            deleted_ids.extend(ids);
            continue;
        }
        let mut total_bytes = 0;
        for files in ids.iter().map(|id| graph.list_session_files(id)) {
            let purged_items = if options.permanent { files.list_trash_items()? } else { &[] };
            total_bytes += files.compute_size_bytes()?
                + purged_items.iter().map(TrashItem::compute_size_bytes).sum::<Result<u64>>()?;
        }
        let schedule_count = ids
            .iter()
            .filter_map(|id| entries_by_id.get(id.as_str()))
            .map(|entries| entries.schedules.len())
            .sum();
        let source = RecordSource::with_home(
            home,
            root_id,
            graph.find_in_home_or_trash(root_id)?.map(|entry| &entry.session),
        );
        outcome
            .receipts
            .push((source, receipt(ids[1..].to_vec(), total_bytes, schedule_count, None)));
        match options.permanent {
            true => transaction
                .operation
                .add_change(OperationClass::Irreversible, format!("permanently deleted {root_id}")),
            false => transaction.operation.add_reversible_change(
                format!("deleted {root_id}"),
                [UndoAction::RestoreSessions { ids: ids.clone() }],
            ),
        }
        deleted_ids.extend(ids);
    }
    transaction.stage_delete_sessions(
        &deleted_ids,
        (!options.permanent).then_some(TrashCategory::Session),
    )?;
    for files in
        deleted_ids.iter().filter(|_| options.permanent).map(|id| graph.list_session_files(id))
    {
        // They are found through the log, so they are removed first.
        let temp_paths =
            files.list_spill_files()?.into_iter().chain(files.list_diff_directories()?);
        temp_paths.for_each(|path| transaction.stage_remove_derived_file(path));
    }
    if options.permanent {
        stage_remove_saved_schedules(transaction, home, &seen_ids)?;
    }
    for item in trash_items.into_iter().filter(|item| !seen_ids.contains(&item.id)) {
        transaction.stage_purge_item(item)?;
        transaction.operation.add_change(
            OperationClass::Irreversible,
            format!("permanently deleted a copy of {}", item.id),
        );
        let source = RecordSource::with_home(home, &item.id, Some(&item.session));
        outcome.receipts.push((
            source,
            receipt(Vec::new(), item.compute_size_bytes()?, 0, Some(item.category)),
        ));
    }
    Ok(outcome)
}

/// Returns the ids of `sessions`, without those that descend from another of them. Skips a session
/// that has left the home since it was named, if it is in the trash or `allows_missing` is set.
pub(super) fn list_root_ids(
    graph: &SessionGraph,
    sessions: &[Session],
    allows_missing: bool,
) -> Result<Vec<String>> {
    let tree = &graph.home_tree;
    let named_ids: HashSet<_> = sessions.iter().map(Session::get_id).collect();
    let (mut root_ids, mut seen_ids) = (Vec::new(), HashSet::new());
    for id in sessions.iter().map(Session::get_id).filter(|id| seen_ids.insert(id.clone())) {
        if graph.get_unique_session(&id)?.is_none() {
            if !allows_missing && graph.find_in_home_or_trash(&id)?.is_none() {
                fail!(NotFound, "{id}: the session no longer exists");
            }
        } else if !tree
            .list_ancestor_ids(&id)
            .any(|ancestor_id| ancestor_id != id && named_ids.contains(ancestor_id))
        {
            if let Some(parent_id) =
                tree.get_parent_id(&id).filter(|parent_id| tree.entries.contains_key(*parent_id))
            {
                fail!(
                    Refused,
                    "{id} is a subagent of {parent_id}: it moves with that session, and dsh-rm-subagent deletes it"
                );
            }
            root_ids.push(id);
        }
    }
    Ok(root_ids)
}

/// Removes the tasks of the sessions `ids` from the schedule files that repairs have saved.
fn stage_remove_saved_schedules(
    transaction: &mut Transaction,
    home: &Home,
    ids: &HashSet<String>,
) -> Result<()> {
    for path in trash::list_saved_schedule_files(home)? {
        let Ok(document) = Document::parse(fs::read(&path).with_path_context(&path)?) else {
            continue;
        };
        let (root, mut patch) = (document.get_root(), Patch::default());
        let schedules = lossless::parse_json(&String::from_utf8_lossy(root.get_raw_bytes()))?;
        let registry = Registry { schedules, ..Registry::default() };
        for (_, entries) in registry.list_entries().iter().filter(|(id, _)| ids.contains(**id)) {
            entries
                .schedules
                .keys()
                .for_each(|id| patch.remove_value(root.get_path(&["tables", "tasks", id])));
        }
        if !patch.is_empty() {
            transaction.stage_write_file(&path, &patch.apply_to_line(root))?;
        }
    }
    Ok(())
}

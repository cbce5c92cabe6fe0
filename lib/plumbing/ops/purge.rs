//! Permanently deletes items from the trash, and old records from the operation log.

use std::{collections::HashSet, fs};

use serde::Serialize;

use super::{
    EditOutcome, Home, RecordSource, Session, SessionSelection, TransactionRunner,
    pack::{Action, GcReceipt},
    trash_selection::list_ids_to_purge,
};
use crate::{
    error::Result,
    fs::paths,
    home::{
        operations::{self, OperationClass},
        trash::{self, TrashCategory, TrashItem},
    },
    transaction::Transaction,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PurgeReceipt {
    pub child_id: String,
    status: &'static str,
    pub bytes: u64,
}

/// Deletes every subagent in the trash, with its saved logs unless the home has it again.
pub fn purge_subagents(
    runner: &TransactionRunner,
    home: &Home,
) -> Result<EditOutcome<PurgeReceipt>> {
    runner.run_transaction(Some(home), |transaction| {
        let snapshot = transaction.read_snapshot()?;
        let deleted_items = &snapshot.read_graph()?.read_trash_index()?.items;
        let is_selected = |item: &TrashItem| match item.category.stores_directories() {
            true => item.category == TrashCategory::Subagent,
            false => deleted_items
                .get(&item.id)
                .is_some_and(|item| item.category == TrashCategory::Subagent),
        };
        let build_receipt = |item: &TrashItem, bytes| PurgeReceipt {
            child_id: item.id.clone(),
            status: "purged",
            bytes,
        };
        stage_purge(transaction, OperationClass::Irreversible, is_selected, build_receipt)
    })
}

/// Deletes the items trashed at or before `cutoff_ms`: those of `selection`, or all of them.
pub(super) fn purge_older_than(
    runner: &TransactionRunner,
    home: &Home,
    cutoff_ms: i64,
    selection: Option<&SessionSelection>,
) -> Result<EditOutcome<GcReceipt>> {
    runner.run_transaction(Some(home), |transaction| {
        let snapshot = transaction.read_snapshot()?;
        let graph = snapshot.read_graph()?;
        let (mut ids, mut item_paths) = (HashSet::new(), HashSet::new());
        if let Some(SessionSelection { sessions, trash }) = selection {
            let (trashed_ids, items) = trash.resolve_against(graph, transaction.has_recovered())?;
            ids.extend(sessions.iter().map(Session::get_id));
            item_paths.extend(items.into_iter().map(|item| &item.path));
            for id in trashed_ids {
                ids.extend(list_ids_to_purge(graph, &id, &HashSet::new())?);
            }
        }
        let is_selected = |item: &TrashItem| {
            item.get_trashed_time().is_some_and(|time| time <= cutoff_ms)
                && (selection.is_none()
                    || ids.contains(&item.id)
                    || item_paths.contains(&item.path))
        };
        stage_purge(transaction, OperationClass::Maintenance, is_selected, |item, bytes_before| {
            GcReceipt {
                action: Action::Pruned,
                path: paths::format_path(&item.path),
                bytes_before,
                bytes_after: 0,
            }
        })
    })
}

fn stage_purge<R>(
    transaction: &mut Transaction,
    class: OperationClass,
    is_selected: impl Fn(&TrashItem) -> bool,
    build_receipt: impl Fn(&TrashItem, u64) -> R,
) -> Result<EditOutcome<R>> {
    let snapshot = transaction.read_snapshot()?;
    let (home, graph) = (&snapshot.home, snapshot.read_graph()?);
    let mut items: Vec<_> = graph
        .read_trash_index()?
        .all_items_by_id
        .values()
        .flatten()
        .filter(|item| is_selected(item))
        .collect();
    items.sort_by_cached_key(|item| item.get_sort_key());
    let mut outcome = EditOutcome::default();
    for item in items {
        transaction.stage_purge_item(item)?;
        let source = RecordSource::with_home(home, &item.id, Some(&item.session));
        outcome.receipts.push((source, build_receipt(item, item.compute_size_bytes()?)));
    }
    trash::list_partly_removed_directories(&graph.index)
        .into_iter()
        .for_each(|path| transaction.stage_remove_path(path));
    let class = if outcome.receipts.is_empty() { OperationClass::Maintenance } else { class };
    transaction.operation.add_change(
        class,
        format!("permanently deleted {} of the items in the trash", outcome.receipts.len()),
    );
    Ok(outcome)
}

/// Removes the oldest operations from the operation log if it exceeds its limits.
pub(super) fn trim_operation_log(
    runner: &TransactionRunner,
    home: &Home,
) -> Result<EditOutcome<GcReceipt>> {
    runner.run_transaction(Some(home), |transaction| {
        let home = &transaction.read_snapshot()?.home;
        let Some(log_bytes) = operations::build_trimmed_log(home)? else {
            return Ok(EditOutcome::default());
        };
        let path = operations::get_log_path(home);
        transaction.stage_write_file(&path, &log_bytes)?;
        let (bytes_before, bytes_after) = (fs::metadata(&path)?.len(), log_bytes.len() as u64);
        let receipt = GcReceipt {
            action: Action::Trimmed,
            path: paths::format_path(&path),
            bytes_before,
            bytes_after,
        };
        Ok(EditOutcome::from_receipts(&RecordSource::from_home(home), [receipt]))
    })
}

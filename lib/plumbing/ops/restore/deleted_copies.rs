//! Selects the deleted copy that an operation or a record names, since an id can have several.

use std::collections::{HashMap, HashSet};

use super::change_set::build_purged_error;
use crate::{
    error::{Result, fail},
    fs::paths,
    home::{
        operations::{Operation, UndoAction},
        session_graph::SessionGraph,
        snapshot::HomeSnapshot,
        trash::{self, TrashItem},
    },
    ops::trash_selection::{TrashRecord, find_recorded_item},
};

/// Where the sessions that one operation deleted can be in the trash.
struct Deletion<'a> {
    operation: &'a Operation,
    /// The ids that were restored later, and so may be in another batch.
    restored_ids: HashSet<&'a String>,
    /// The batches of the operations that reverted those restores.
    later_batches: HashSet<&'a String>,
}

impl<'a> Deletion<'a> {
    /// `operations` is sorted from newest to oldest.
    fn from_operation(operations: &'a [Operation], operation: &'a Operation) -> Self {
        let later_operations = || operations.iter().take_while(|other| other.id != operation.id);
        let (mut restored_ids, mut restore_operation_ids) = (HashSet::new(), HashSet::new());
        for restore in later_operations().filter(|other| other.command == "dsh-restore") {
            for action in &restore.undo_actions {
                if let UndoAction::TrashSessions { ids, .. } = action {
                    restored_ids.extend(ids);
                    restore_operation_ids.insert(&restore.id);
                }
            }
        }
        let later_batches = later_operations()
            .filter(|undo| undo.reverted_ids.iter().any(|id| restore_operation_ids.contains(id)))
            .flat_map(|undo| &undo.batches)
            .collect();
        Self { operation, restored_ids, later_batches }
    }

    fn has_created_item(&self, item: &TrashItem) -> bool {
        self.operation.batches.contains(&paths::get_file_name(&item.batch_directory))
    }

    fn rank_item(&self, item: &TrashItem) -> u8 {
        match self.has_created_item(item) {
            true => 2,
            false => {
                self.later_batches.contains(&paths::get_file_name(&item.batch_directory)).into()
            }
        }
    }

    /// Fails if `id` now resolves to another copy than the one that the operation deleted.
    fn require_same_copy(&self, graph: &SessionGraph, id: &String) -> Result<()> {
        let trash_index = graph.read_trash_index()?;
        match trash_index.iter_deleted_copies(id).find(|item| self.has_created_item(item)) {
            Some(item) => require_absent_from_home(graph, item),
            None if trash_index.items.contains_key(id) && !self.restored_ids.contains(id) => {
                Err(build_purged_error(id))
            }
            None => Ok(()),
        }
    }
}

/// Returns the ids of the sessions that `operation` moved to the trash.
pub(super) fn list_deleted_ids(operation: &Operation) -> impl Iterator<Item = &String> {
    operation.undo_actions.iter().flat_map(|action| match action {
        UndoAction::RestoreSessions { ids } => &ids[..],
        _ => &[],
    })
}

fn require_absent_from_home(graph: &SessionGraph, item: &TrashItem) -> Result<()> {
    if graph.home_tree.entries.contains_key(&item.id) {
        fail!(
            Refused,
            "the home has another copy of {}; delete it with dsh-rm-session before restoring {}",
            item.id,
            item.path.display()
        );
    }
    Ok(())
}

/// Makes the trash index of `snapshot` resolve ids to the copies that `records` and `deletions`
/// name, and to the subagents of their batches. Each of `deletions` is a session id with the id of
/// the operation that deleted it. Returns a note for each named copy that a newer one displaces.
pub(super) fn select_deleted_copies(
    snapshot: &HomeSnapshot,
    records: &[TrashRecord],
    deletions: &[(String, String)],
) -> Result<Vec<String>> {
    if records.is_empty() && deletions.is_empty() {
        return Ok(Vec::new());
    }
    let (graph, operations) = (snapshot.read_graph()?, snapshot.read_operations()?);
    let operation_ids: HashSet<_> = deletions.iter().map(|(_, id)| id).collect();
    let deletions_by_operation: HashMap<_, _> = (operations.iter())
        .filter(|operation| operation_ids.contains(&operation.id))
        .map(|operation| (&operation.id, Deletion::from_operation(operations, operation)))
        .collect();
    let items = trash::list_trash_items(&snapshot.home)?;
    let log_paths: HashSet<_> = records.iter().map(|(log_path, _)| log_path).collect();
    let is_recorded = |item: &TrashItem| log_paths.contains(&item.session.log_path);
    let recorded_batches: HashSet<_> = (items.iter().filter(|item| is_recorded(item)))
        .map(|item| item.batch_directory.clone())
        .collect();
    graph.select_trash_items(items, |item| {
        match recorded_batches.contains(&item.batch_directory) {
            true => 3 + u8::from(is_recorded(item)),
            false => {
                let ranks =
                    deletions_by_operation.values().map(|deletion| deletion.rank_item(item));
                ranks.max().unwrap_or(0)
            }
        }
    });

    let deleted_pairs: HashSet<_> = (deletions_by_operation.iter())
        .flat_map(|(&operation_id, deletion)| {
            list_deleted_ids(deletion.operation).map(move |id| (id, operation_id))
        })
        .collect();
    for (id, operation_id) in deletions {
        if deleted_pairs.contains(&(id, operation_id)) {
            deletions_by_operation[operation_id].require_same_copy(graph, id)?;
        }
    }
    let mut notes = Vec::new();
    for record @ (log_path, id) in records {
        match (find_recorded_item(graph, record)?, graph.read_trash_index()?.items.get(id)) {
            (Some(item), _) if !item.category.stores_directories() => {}
            (Some(item), Some(selected_item)) if item.path != selected_item.path => {
                notes.push(format!(
                    "{} stays in the trash: a newer copy of {id} is restored",
                    item.path.display()
                ))
            }
            (Some(item), _) => require_absent_from_home(graph, item)?,
            (None, Some(selected_item)) if !is_recorded(selected_item) => fail!(
                NotFound,
                "{} is no longer in the trash; dsh-restore --trashed {id} restores another copy",
                log_path.display()
            ),
            (None, _) => {}
        }
    }
    Ok(notes)
}

//! Resolves the turns, children, sessions and trash items that the user names for a restore.

use std::collections::{BTreeMap, HashSet};

use super::{
    LogChanges, RestoreOptions, RestoreReceipt,
    change_set::{ChangeSet, build_purged_error},
    deleted_copies::select_deleted_copies,
    inherited::stage_inherited_changes,
    run_restore, saved_logs,
};
use crate::{
    edits::catalog_rows,
    error::{Result, fail},
    events::Header,
    home::{
        session::SessionContext,
        session_graph::SessionGraph,
        snapshot::HomeSnapshot,
        trash::{REGISTRY_BACKUP_FILE, TrashCategory, TrashItem},
    },
    ops::{
        EditOutcome, Home, RecordSource, Session, TransactionRunner, TrashSelection,
        trash_selection::{find_recorded_item, find_trashed_id},
    },
    transaction::{BackupPolicy, RegistryUpdate, Transaction},
};

/// What to restore in one home.
#[derive(Default)]
pub struct RestoreRequest {
    pub logs: Vec<(Session, LogChanges)>,
    pub trash: TrashSelection,
    /// The exact ids of deleted sessions, each with the id of its parent if that is known.
    pub session_ids: Vec<(String, Option<String>)>,
    /// Those of `session_ids` that come from receipts, each with the receipt's operation id.
    pub deletions: Vec<(String, String)>,
}

/// Restores all of `request` or nothing. `home` is `None` for logs that are outside any home.
pub fn restore_in_home(
    runner: &TransactionRunner,
    home: Option<&Home>,
    request: &RestoreRequest,
    options: &RestoreOptions,
) -> Result<EditOutcome<RestoreReceipt>> {
    run_restore(runner, home, options, |transaction| match home {
        Some(home) => {
            let mut outcome = plan_restore(transaction, request, options)?;
            stage_inherited_changes(transaction, home, &mut outcome, options)?;
            Ok(outcome)
        }
        None => request
            .logs
            .iter()
            .map(|(session, changes)| stage_standalone_log(transaction, session, changes, options))
            .collect(),
    })
}

fn stage_standalone_log(
    transaction: &mut Transaction,
    session: &Session,
    changes: &LogChanges,
    options: &RestoreOptions,
) -> Result<EditOutcome<RestoreReceipt>> {
    let draft = transaction.open_log(session)?;
    let source = RecordSource::new(&draft.get_header().id, Some(session));
    let (log, outcome) = changes
        .apply_to_standalone_log(draft, &source, None, &options.placeholder)
        .with_session_context(session)?;
    Ok(outcome.with_backup_note(transaction.stage_store_log(
        session,
        log,
        BackupPolicy::IfTailTruncated,
    )?))
}

fn plan_restore(
    transaction: &mut Transaction,
    request: &RestoreRequest,
    options: &RestoreOptions,
) -> Result<EditOutcome<RestoreReceipt>> {
    let mut change_set = ChangeSet::default();
    for (session, changes) in request.logs.iter().filter(|(_, changes)| !changes.turns.is_empty()) {
        change_set.get_log_changes(session).turns = changes.turns.clone();
    }
    // Restoring only turns needs neither the home lock nor the trash.
    if request.trash.is_empty()
        && request.session_ids.is_empty()
        && request.logs.iter().all(|(_, changes)| changes.children.is_empty())
    {
        return Ok(change_set.stage_changes(transaction, &options.placeholder)?.outcome);
    }
    let snapshot = transaction.read_snapshot()?;
    let graph = snapshot.read_graph()?;
    let mut notes = select_deleted_copies(&snapshot, &request.trash.records, &request.deletions)?;
    let (parents_by_id, saved_items) = resolve_names(&snapshot, request, options.force)?;
    let mut roots = Vec::new();
    let mut named_sessions = Vec::from_iter(&parents_by_id);
    let trash_tree = &graph.read_trash_index()?.tree;
    named_sessions.sort_by_cached_key(|(id, parent_id)| {
        (parent_id.is_some(), trash_tree.list_ancestor_ids(id).count())
    });
    for (id, parent_id) in named_sessions {
        let parent = parent_id
            .as_ref()
            .map(|parent_id| graph.find_in_home_or_trash(parent_id))
            .transpose()?
            .flatten();
        if let Some((parent_id, parent)) = parent_id.as_ref().zip(parent) {
            if graph.get_unique_session(parent_id)?.is_none()
                && !change_set.restores_session(parent_id)
            {
                fail!(
                    Refused,
                    "the parent of {id} is in the trash too; restore {parent_id} instead"
                );
            } else if change_set.restores_session(id) {
                continue;
            } else if parent.header.as_ref().is_none_or(Header::has_catalog) {
                change_set.get_log_changes(&parent.session).children.insert(id.clone());
            }
        }
        let restored_ids = add_subtree(&snapshot, id, &parents_by_id, &mut change_set, &mut notes)?;
        roots.push((id, parent_id.as_ref().filter(|_| parent.is_some()), restored_ids));
    }
    let saved_log_outcome =
        saved_logs::stage_requested_items(transaction, saved_items, &change_set, options.force)?;
    let mut staged = change_set.stage_changes(transaction, &options.placeholder)?;
    staged.outcome.merge_outcome(EditOutcome { notes, ..EditOutcome::default() });
    staged.outcome.merge_outcome(saved_log_outcome);

    let find_session = |id: &str| {
        staged.restored_sessions.get(id).or(graph
            .home_tree
            .entries
            .get(id)
            .map(|entry| &entry.session))
    };
    for (id, parent_id, restored_ids) in roots {
        let row = parent_id
            .and_then(|parent_id| staged.restored_rows.get(&(parent_id.clone(), id.clone())));
        // A row can exist without a session: that of an external child, or a stale one.
        if find_session(id).is_none()
            && row.is_none_or(Option::is_none)
            && !has_active_row(graph, parent_id, id, row.is_some())?
        {
            return Err(build_purged_error(id));
        }
        let has_saved_entries =
            graph.home_tree.entries.get(id).is_some_and(|entry| {
                entry.session.get_directory().join(REGISTRY_BACKUP_FILE).exists()
            });
        if has_saved_entries {
            transaction.stage_registry_update(RegistryUpdate::Restore { id: id.clone() });
        }
        if row.is_some() || !restored_ids.is_empty() || has_saved_entries {
            let owner_id = parent_id.unwrap_or(id);
            let receipt = RestoreReceipt::from_session(
                parent_id.map(|_| id.clone()),
                row.and_then(Option::as_ref),
                restored_ids,
            );
            staged.outcome.receipts.push((
                RecordSource::with_home(&snapshot.home, owner_id, find_session(owner_id)),
                receipt,
            ));
        }
    }
    Ok(staged.outcome)
}

/// Whether the row of `child_id` is neither retired nor queued, so that there is nothing to restore.
fn has_active_row(
    graph: &SessionGraph,
    parent_id: Option<&String>,
    child_id: &str,
    is_queued: bool,
) -> Result<bool> {
    let catalog =
        parent_id.filter(|_| !is_queued).map(|id| graph.read_catalog(id)).transpose()?.flatten();
    Ok(catalog
        .is_some_and(|catalog| catalog.iter_active_rows().any(|row| row.child_id == child_id)))
}

type ParentsById = BTreeMap<String, Option<String>>;

/// Returns the named sessions with their parents, and the named saved logs and generations.
fn resolve_names<'a>(
    snapshot: &'a HomeSnapshot,
    request: &RestoreRequest,
    force: bool,
) -> Result<(ParentsById, Vec<&'a TrashItem>)> {
    let graph = snapshot.read_graph()?;
    let (mut session_ids, mut saved_items) = (request.session_ids.clone(), Vec::new());
    for id_prefix in &request.trash.id_prefixes {
        let id = match find_trashed_id(graph, id_prefix)? {
            Some(id) if id == *id_prefix || graph.index.has_session(id_prefix) != Some(true) => id,
            // A repeated command finds the session in the home.
            _ => graph
                .index
                .resolve_session(id_prefix)
                .or_else(|_| {
                    fail!(NotFound, "no item in the trash has an id that starts with {id_prefix}")
                })?
                .get_id(),
        };
        let is_deleted = graph.read_trash_index()?.items.contains_key(&id);
        // Otherwise, repeating the command would also restore an older log of the session.
        let is_repeated = !force && saved_logs::was_just_restored(snapshot, &id)?;
        let items = graph.read_trash_index()?.all_items_by_id.get(&id).into_iter().flatten();
        match items
            .into_iter()
            .find(|item| !item.category.stores_directories())
            .filter(|_| !is_deleted && !is_repeated)
        {
            Some(item) => saved_items.push(item),
            None => session_ids.push((id, None)),
        }
    }
    for record in &request.trash.records {
        match find_recorded_item(graph, record)?.filter(|item| !item.category.stores_directories())
        {
            Some(item) => saved_items.push(item),
            None => session_ids.push((record.1.clone(), None)),
        }
    }
    let mut parents_by_id = ParentsById::new();
    for (id, parent_id) in session_ids {
        let parent_id = parent_id
            .map_or_else(|| graph.find_parent_id(&id, None), |parent_id| Ok(Some(parent_id)))?;
        parents_by_id.insert(id, parent_id);
    }
    for (ancestor, changes) in
        request.logs.iter().filter(|(_, changes)| !changes.children.is_empty())
    {
        let ancestor_id = graph.require_unique_session(ancestor)?;
        for id_prefix in &changes.children {
            let (id, parent_id) =
                resolve_child(graph, &ancestor_id, id_prefix).with_session_context(ancestor)?;
            parents_by_id.insert(id, Some(parent_id));
        }
    }
    Ok((parents_by_id, saved_items))
}

/// Returns the ids of the child and its parent. A row can also name another session's child.
fn resolve_child(
    graph: &SessionGraph,
    ancestor_id: &str,
    id_prefix: &str,
) -> Result<(String, String)> {
    graph.resolve_descendant(ancestor_id, id_prefix).or_else(|error| {
        match graph.read_catalog(ancestor_id)? {
            Some(catalog) => {
                let child_id =
                    catalog_rows::resolve_child_ids(&catalog, &[id_prefix.into()].into())?
                        .pop_first();
                child_id.map(|child_id| (child_id, ancestor_id.into())).ok_or(error)
            }
            None => Err(error),
        }
    })
}

/// Adds `root_id` and the descendants that were deleted with it. Returns those in the trash.
fn add_subtree(
    snapshot: &HomeSnapshot,
    root_id: &str,
    named_ids: &ParentsById,
    change_set: &mut ChangeSet,
    notes: &mut Vec<String>,
) -> Result<Vec<String>> {
    let (graph, queue) = (snapshot.read_graph()?, snapshot.read_queue()?);
    let trash_index = graph.read_trash_index()?;
    let (mut restored_ids, mut stack, mut seen_ids) =
        (Vec::new(), vec![root_id.to_owned()], HashSet::new());
    while let Some(id) = stack.pop() {
        if !seen_ids.insert(id.clone()) {
            continue;
        }
        let (item, child_ids) = (trash_index.items.get(&id), trash_index.tree.get_child_ids(&id));
        let catalog =
            if child_ids.is_empty() { None } else { graph.read_catalog(&id).unwrap_or(None) };
        let listed_ids: HashSet<_> = catalog
            .iter()
            .flat_map(|catalog| catalog.iter_active_rows())
            .map(|row| &row.child_id)
            .collect();
        for child_id in child_ids.iter().rev() {
            let child_item = &trash_index.items[child_id];
            let is_queued = queue.get(&id).is_some_and(|queued_ids| queued_ids.contains(child_id));
            let has_parent_in_batch = (trash_index.iter_deleted_copies(&id))
                .any(|copy| copy.batch_directory == child_item.batch_directory);
            // A deletion that was interrupted and repeated is spread over several batches.
            if child_item.category == TrashCategory::Session && !has_parent_in_batch
                || item.is_some_and(|item| item.batch_directory == child_item.batch_directory)
                || listed_ids.contains(child_id) && !is_queued
            {
                stack.push(child_id.clone());
            } else if item.is_some() && !named_ids.contains_key(child_id) {
                notes.push(format!("{child_id} was deleted separately, and stays in the trash"));
            }
        }
        stack.extend_from_slice(graph.home_tree.get_child_ids(&id));
        restored_ids.extend(item.filter(|item| change_set.add_restored_item(item)).map(|_| id));
    }
    Ok(restored_ids)
}

//! Deletes subagents and retires their catalog rows.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::Serialize;

use super::{
    EditOutcome, Home, RecordSource, Session, TransactionRunner, TrashSelection,
    retire::{ChildState, Retirement, RowSelector, RowStatus},
    session_locking::lock_sessions,
    trash_selection::list_ids_to_purge,
};
use crate::{
    error::{Cause, Result, fail},
    events::Header,
    home::{
        operations::{OperationClass, UndoAction},
        session_graph::SessionGraph,
        session_tree::SessionEntry,
        trash::TrashCategory,
    },
    model::catalog::Catalog,
    transaction::Transaction,
};

/// The subagents to delete from one home.
#[derive(Default)]
pub struct Request {
    /// Pairs of an ancestor session and the id, or unique id prefix, of one of its descendants.
    pub children: Vec<(Session, String)>,
    pub orphans: Vec<Session>,
    /// Subagents in the trash. Only a permanent deletion affects them.
    pub trash: TrashSelection,
    pub all_children_of: Option<Session>,
}

#[derive(Clone, Copy, Default)]
pub struct DeleteOptions {
    pub recursive: bool,
    pub permanent: bool,
    pub defer: bool,
    /// Deletes a session of format v0 or v1, which DSH does not lock, even if a turn is open.
    pub force: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Deleted,
    AlreadyAbsent,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeleteSubagentReceipt {
    pub child_id: String,
    pub label: Option<String>,
    pub status: Status,
    pub row: RowStatus,
    /// Whether the child was a member of a Team.
    pub team_member: bool,
    pub permanent: bool,
}

/// The children of one parent that are deleted with one edit of its log.
#[derive(Default)]
struct DeletionJob {
    parent: String,
    children: BTreeSet<String>,
    all_children: bool,
    recursive: bool,
}

pub fn delete_subagents(
    runner: &TransactionRunner,
    home: &Home,
    request: &Request,
    options: DeleteOptions,
) -> Result<EditOutcome<DeleteSubagentReceipt>> {
    runner.run_transaction_or_defer(Some(home), options.defer, |transaction, is_deferred| {
        let snapshot = transaction.read_snapshot()?;
        let graph = snapshot.read_graph()?;
        let (jobs, requested_ids) = build_jobs(graph, request, options)?;
        jobs.iter()
            .map(|job| plan_deletion(transaction, graph, job, &requested_ids, options, is_deferred))
            .collect()
    })
}

/// Like `delete_subagents`, but skips each child or orphan that is busy or refused. It bisects a
/// request that fails, so that the number of transactions depends on the number of failures.
pub fn delete_available_subagents(
    runner: &TransactionRunner,
    home: &Home,
    mut request: Request,
    options: DeleteOptions,
) -> EditOutcome<DeleteSubagentReceipt> {
    match delete_subagents(runner, home, &request, options) {
        Ok(outcome) => outcome,
        Err(error) if !matches!(error.cause, Cause::Busy | Cause::Refused) => {
            EditOutcome { errors: vec![error], ..EditOutcome::default() }
        }
        Err(_) if request.children.len() + request.orphans.len() <= 1 => EditOutcome::default(),
        Err(_) => {
            let children = request.children.split_off(request.children.len() / 2);
            let orphans = request.orphans.split_off(request.orphans.len().div_ceil(2));
            let halves = [request, Request { children, orphans, ..Request::default() }];
            halves
                .into_iter()
                .map(|half| delete_available_subagents(runner, home, half, options))
                .collect()
        }
    }
}

/// Returns the jobs and the ids of all explicitly requested children.
fn build_jobs(
    graph: &SessionGraph,
    request: &Request,
    options: DeleteOptions,
) -> Result<(Vec<DeletionJob>, HashSet<String>)> {
    let (mut targets, mut ancestor_ids) = (Vec::new(), HashMap::new());
    for (ancestor, id_prefix) in &request.children {
        if !ancestor_ids.contains_key(ancestor) {
            ancestor_ids.insert(ancestor, graph.require_unique_session(ancestor)?);
        }
        targets.push((
            graph.resolve_descendant(&ancestor_ids[ancestor], id_prefix)?,
            options.recursive,
        ));
    }
    for orphan in &request.orphans {
        let id = graph.require_unique_session(orphan)?;
        match graph.home_tree.get_parent_id(&id) {
            Some(parent) if !graph.home_tree.entries.contains_key(parent) => {
                targets.push(((id, parent.into()), true));
            }
            _ => fail!(NotYours, "{id} is not an orphan (a subagent whose parent is missing)"),
        }
    }
    let (trashed_ids, trash_items) = request.trash.resolve_against(graph, false)?;
    if options.permanent
        && let Some(item) = trash_items.iter().find(|item| item.category.stores_directories())
    {
        fail!(
            Refused,
            "{} has several copies; dsh-rm-session --permanent --stdin deletes that of a record",
            item.id
        );
    }
    for id in trashed_ids {
        let Some(parent) = graph.find_parent_id(&id, None)? else {
            fail!(NotYours, "{id} is not a subagent; dsh-rm-session --permanent deletes it")
        };
        targets.extend(options.permanent.then_some(((id, parent), true)));
    }
    let requested_ids: HashSet<_> = targets.iter().map(|((child, _), _)| child.clone()).collect();
    let mut jobs = BTreeMap::<_, DeletionJob>::new();
    for ((child, parent), recursive) in targets {
        // A descendant of another requested session is deleted by that session's job.
        let tree = &graph.home_tree;
        let is_covered = tree.list_ancestor_ids(&child).any(|ancestor_id| {
            requested_ids.contains(ancestor_id) && tree.entries.contains_key(ancestor_id)
        });
        let is_in_cycle = tree.list_ancestor_ids(&child).any(|ancestor_id| ancestor_id == child);
        if is_in_cycle || !is_covered {
            let job = jobs
                .entry(parent.clone())
                .or_insert(DeletionJob { parent, ..DeletionJob::default() });
            job.children.insert(child);
            job.recursive |= recursive;
        }
    }
    let mut jobs: Vec<_> = jobs.into_values().collect();
    if let Some(session) = &request.all_children_of {
        let parent = graph.require_unique_session(session)?;
        let children = graph.home_tree.get_child_ids(&parent).iter().cloned().collect();
        jobs.push(DeletionJob { parent, children, all_children: true, recursive: true });
    }
    Ok((jobs, requested_ids))
}

fn plan_deletion(
    transaction: &mut Transaction,
    graph: &SessionGraph,
    job: &DeletionJob,
    requested_ids: &HashSet<String>,
    options: DeleteOptions,
    is_deferred: bool,
) -> Result<EditOutcome<DeleteSubagentReceipt>> {
    let tree = &graph.home_tree;
    let mut ids = tree.list_subtree_ids(job.children.iter().cloned());
    if let Some(id) = ids.iter().find(|id| !job.recursive && !requested_ids.contains(*id)) {
        let parent = tree.get_parent_id(id).unwrap_or_default();
        fail!(HasChildren, "{parent} has subagents; pass --recursive to delete them too");
    } else if ids.contains(&job.parent) {
        fail!(Refused, "parent cycle: the headers make {} a descendant of itself", job.parent);
    }
    // Lock before reading the parent, so that a running child is reported immediately.
    lock_sessions(transaction, &ids, options.force)?;

    let has_catalog = |entry: &&SessionEntry| entry.header.as_ref().is_none_or(Header::has_catalog);
    let parent = graph.get_unique_session(&job.parent)?;
    let retirement = parent
        .filter(has_catalog)
        .map(|entry| retire_child_rows(transaction, graph, job, &entry.session, is_deferred));
    let retirement = retirement.transpose()?;
    let rows: HashMap<_, _> = retirement
        .iter()
        .flat_map(|retirement| &retirement.rows)
        .map(|row| (&row.child_id, row))
        .collect();
    let catalog_only_ids =
        rows.keys().filter(|id| !job.children.contains(**id)).map(|id| (*id).clone());
    let catalog_only_ids = tree.list_subtree_ids(catalog_only_ids.collect::<BTreeSet<_>>());
    lock_sessions(transaction, &catalog_only_ids, options.force)?;
    ids.extend(catalog_only_ids);
    if options.permanent {
        let (home_ids, mut seen_ids) = (HashSet::from_iter(&ids), HashSet::new());
        let subtrees = ids
            .iter()
            .map(|id| list_ids_to_purge(graph, id, &home_ids))
            .collect::<Result<Vec<_>>>()?;
        ids = ids
            .iter()
            .cloned()
            .chain(subtrees.concat())
            .filter(|id| seen_ids.insert(id.clone()))
            .collect();
    }
    transaction
        .stage_delete_sessions(&ids, (!options.permanent).then_some(TrashCategory::Subagent))?;
    let mut deleted_ids = Vec::new();
    for id in &ids {
        if tree.entries.contains_key(id)
            || options.permanent && !graph.list_session_files(id).list_trash_items()?.is_empty()
        {
            deleted_ids.push(id.clone());
        }
    }
    let summary = format!("deleted {} of the subagents of {}", deleted_ids.len(), job.parent);
    if options.permanent && !deleted_ids.is_empty() {
        transaction
            .operation
            .add_change(OperationClass::Irreversible, format!("permanently {summary}"));
    } else if !deleted_ids.is_empty() {
        transaction.operation.add_reversible_change(
            summary,
            [UndoAction::RestoreSessions { ids: deleted_ids.clone() }],
        );
    }
    let deleted_ids = HashSet::<String>::from_iter(deleted_ids);

    let team: HashSet<_> = retirement
        .iter()
        .flat_map(|retirement| &retirement.catalog.memberships)
        .map(|team_member| &team_member.child_id)
        .collect();
    let build_receipt = |id: &String| {
        let parent = tree.get_parent_id(id).unwrap_or(&job.parent);
        let source = RecordSource::with_home(
            graph.get_home(),
            parent,
            tree.entries.get(parent).map(|entry| &entry.session),
        );
        let receipt = DeleteSubagentReceipt {
            child_id: id.clone(),
            label: rows.get(id).and_then(|row| row.label.clone()),
            status: if deleted_ids.contains(id) { Status::Deleted } else { Status::AlreadyAbsent },
            row: retirement
                .as_ref()
                .filter(|_| rows.contains_key(id))
                .map_or(RowStatus::None, |retirement| retirement.status),
            team_member: team.contains(id),
            permanent: options.permanent,
        };
        (source, receipt)
    };
    let outcome =
        EditOutcome { receipts: ids.iter().map(build_receipt).collect(), ..EditOutcome::default() };
    Ok(outcome.with_backup_note(retirement.and_then(|retirement| retirement.backup_path)))
}

fn retire_child_rows(
    transaction: &mut Transaction,
    graph: &SessionGraph,
    job: &DeletionJob,
    parent: &Session,
    is_deferred: bool,
) -> Result<Retirement> {
    let find_entry = |id: &str| graph.home_tree.entries.get(id);
    let select_children = |catalog: &Catalog| {
        let mut children = job.children.clone();
        for row in catalog.iter_active_rows() {
            let child = &row.child_id;
            if row.is_external() && children.contains(child) {
                fail!(
                    Refused,
                    "{child} is external and has no session; dsh-retire removes its row"
                );
            }
            // The child's header takes precedence over the row if it names another parent, or none.
            let lacks_header =
                !row.is_external() && find_entry(child).is_none_or(|entry| entry.header.is_none());
            children.extend((job.all_children && lacks_header).then(|| child.clone()));
        }
        Ok(children)
    };
    let selector = RowSelector {
        predict_selected: &|child| job.all_children || job.children.contains(child),
        select_children: &select_children,
        get_child_state: &|id| {
            if find_entry(id).is_some() { ChildState::Deleted } else { ChildState::Missing }
        },
    };
    selector.stage_retirement(transaction, parent, is_deferred)
}

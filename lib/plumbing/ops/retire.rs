//! Retires rows of a session's subagent catalog, immediately or through the queue.

use std::{collections::BTreeSet, io, path::PathBuf, sync::Arc};

use serde::Serialize;

use super::{
    EditOutcome, EditTarget, Home, OutcomeCallback, RecordSource, Session, TransactionRunner,
    edit_log::edit_targets,
};
use crate::{
    edits::catalog_rows,
    error::{Cause, Result, fail},
    events::{Event, Kind},
    fs::get_current_time_ms,
    home::{
        index::SessionIndex,
        operations::{OperationClass, UndoAction},
        queue,
        session::SessionContext,
    },
    model::catalog::{Catalog, CatalogRow},
    transaction::{BackupPolicy, Draft, Transaction},
};

#[derive(Default)]
pub struct Request {
    /// Child ids, or unique prefixes of them.
    pub children: BTreeSet<String>,
    pub absent: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RowStatus {
    Retired,
    Deferred,
    None,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RetireReceipt {
    seq: u64,
    pub child_id: String,
    pub name: Option<String>,
    pub label: Option<String>,
    pub status: RowStatus,
}

/// The state of the child session that a row references.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ChildState {
    Present,
    Missing,
    /// Deleted by the current transaction.
    Deleted,
}

/// Selects the rows to retire.
pub(super) struct RowSelector<'a> {
    /// Predicts the result of `select_children` from a child's id alone.
    pub predict_selected: &'a (dyn Fn(&str) -> bool + Sync),
    pub select_children: &'a dyn Fn(&Catalog) -> Result<BTreeSet<String>>,
    pub get_child_state: &'a (dyn Fn(&str) -> ChildState + Sync),
}

/// The catalog before the edit, and the retired rows.
pub(super) struct Retirement {
    pub catalog: Catalog,
    pub rows: Vec<CatalogRow>,
    pub status: RowStatus,
    pub backup_path: Option<PathBuf>,
}

impl RowSelector<'_> {
    /// Retires the selected rows in the log of `session`. If `can_defer` is set and the session is
    /// locked, queues them instead.
    pub fn stage_retirement(
        &self,
        transaction: &mut Transaction,
        session: &Session,
        can_defer: bool,
    ) -> Result<Retirement> {
        let (mut draft, is_deferred) = match can_defer
            .then(|| transaction.open_log_exclusive(session))
        {
            None => (transaction.open_log_for_catalog_edit(session)?, false),
            Some(Err(error)) if error.cause == Cause::Busy => (Draft::open_preview(session)?, true),
            Some(draft) => (draft?, false),
        };
        let mut retirement = self.retire_in_draft(&mut draft).with_session_context(session)?;
        let log = draft.append_and_validate(io::empty()).with_session_context(session)?;
        let child_ids: BTreeSet<_> =
            retirement.rows.iter().map(|row| row.child_id.clone()).collect();
        if !child_ids.is_empty() {
            let summary =
                format!("retired {} of the rows of {}", child_ids.len(), session.get_id());
            transaction.operation.add_reversible_change(
                summary,
                [UndoAction::RestoreRows {
                    session: session.get_id(),
                    child_ids: child_ids.clone(),
                }],
            );
        }
        if is_deferred {
            transaction.stage_enqueue_rows(&retirement.catalog.header.id, child_ids)?;
            retirement.status = RowStatus::Deferred;
        } else {
            retirement.backup_path =
                transaction.stage_store_log(session, log, BackupPolicy::IfTailTruncated)?;
        }
        Ok(retirement)
    }

    pub fn retire_in_draft(&self, draft: &mut Draft) -> Result<Retirement> {
        let now = get_current_time_ms();
        let build_retired_event = |event: &Event| {
            let child = event.data.get("childId").get_text().unwrap_or_default();
            catalog_rows::build_retired_row(
                event.json,
                now,
                (self.get_child_state)(&child) == ChildState::Deleted,
            )
        };
        let predict_change = |catalog: &Catalog, event: &Event| {
            let row = catalog.rows.last().filter(|row| row.seq == event.seq && !row.retired);
            let is_predicted =
                row.is_some_and(|row| !row.is_external() && (self.predict_selected)(&row.child_id));
            is_predicted.then(|| build_retired_event(event)).into()
        };
        let (catalog, revision) = draft.read_strict(Catalog::new, &predict_change)?;
        let mut children = (self.select_children)(&catalog)?;
        let rows = catalog_rows::list_rows_to_retire(&catalog, &children);
        // A previously retired row must now record that its child is deleted.
        let is_deleted = |child: &String| {
            children.contains(child) && (self.get_child_state)(child) == ChildState::Deleted
        };
        let previously_retired = catalog
            .rows
            .iter()
            .filter(|row| row.retired && !row.deleted && is_deleted(&row.child_id));
        let mut spans: Vec<_> = previously_retired.map(|row| row.span).collect();
        children.retain(|child| {
            !catalog.memberships.is_empty() && (self.get_child_state)(child) != ChildState::Present
        });
        spans.extend(catalog_rows::list_memberships_to_retire(&catalog, &children));
        spans.extend(rows.iter().map(|row| row.span));
        spans.sort();
        revision.replace_events(&spans, |_, event| match event.kind {
            Kind::Catalog => Ok(build_retired_event(event)),
            Kind::Retired => Ok(catalog_rows::mark_row_deleted(event.json)),
            _ => Ok(catalog_rows::build_membership_event(event.json, true)),
        })?;
        Ok(Retirement { catalog, rows, status: RowStatus::Retired, backup_path: None })
    }
}

impl Retirement {
    fn into_outcome(self, session: Option<&Session>) -> EditOutcome<RetireReceipt> {
        let source = &RecordSource::new(&self.catalog.header.id, session);
        let status = self.status;
        let build_receipt = |row: CatalogRow| RetireReceipt {
            seq: row.seq,
            child_id: row.child_id,
            name: row.name,
            label: row.label,
            status,
        };
        EditOutcome::from_receipts(source, self.rows.into_iter().map(build_receipt))
            .with_backup_note(self.backup_path)
    }
}

/// `default_index` is the index of the home that a log on stdin belongs to, if any.
pub fn retire_rows(
    runner: &TransactionRunner,
    requests: &[(EditTarget, Request)],
    default_index: Option<&SessionIndex>,
    can_defer: bool,
    report: OutcomeCallback<RetireReceipt>,
) {
    let stage_request =
        |transaction: &mut Transaction, session: &Session, request: &Request, can_defer| {
            let snapshot = session.get_home().map(|_| transaction.read_snapshot()).transpose()?;
            let index = snapshot.as_ref().map(|snapshot| snapshot.read_index()).transpose()?;
            with_selector(request, index.map(Arc::as_ref), true, |selector| {
                selector
                    .stage_retirement(transaction, session, can_defer)
                    .map(|retirement| retirement.into_outcome(Some(session)))
            })
        };
    let edit_draft = |mut draft: Draft, _: &RecordSource, request: &Request| {
        let retirement = with_selector(request, default_index, true, |selector| {
            selector.retire_in_draft(&mut draft)
        })?;
        Ok((draft.append_and_validate(io::empty())?, retirement.into_outcome(None)))
    };
    edit_targets(runner, requests, can_defer, stage_request, edit_draft, report);
}

/// Calls `retire` with the selector for `request`. Unless `resolves_prefixes` is set, its children
/// are exact ids that need not have a row.
fn with_selector<T>(
    request: &Request,
    index: Option<&SessionIndex>,
    resolves_prefixes: bool,
    retire: impl FnOnce(&RowSelector) -> Result<T>,
) -> Result<T> {
    let is_missing =
        |child: &str| index.is_some_and(|index| index.has_session(child) == Some(false));
    let predict_selected = |child: &str| {
        let candidate_prefix = request.children.range(..=child.to_owned()).next_back();
        candidate_prefix.is_some_and(|prefix| child.starts_with(prefix))
            || request.absent && is_missing(child)
    };
    let select_children = |catalog: &Catalog| {
        let mut children = match resolves_prefixes {
            true => catalog_rows::resolve_child_ids(catalog, &request.children)?,
            false => request.children.clone(),
        };
        if request.absent {
            children.extend(list_absent_children(catalog, index)?);
        }
        let mut rows = catalog.iter_active_rows().filter(|row| children.contains(&row.child_id));
        if let Some(row) = rows.find(|row| {
            catalog.header.version == 3 && index.is_some() && !is_missing(&row.child_id)
        }) {
            fail!(
                Refused,
                "in format v3, DSH would list {} again while that session exists; delete it with \
                 dsh-rm-subagent, or open the session once in a current DSH",
                row.child_id
            );
        }
        Ok(children)
    };
    let get_child_state =
        |id: &str| if is_missing(id) { ChildState::Missing } else { ChildState::Present };
    retire(&RowSelector {
        predict_selected: &predict_selected,
        select_children: &select_children,
        get_child_state: &get_child_state,
    })
}

fn list_absent_children(catalog: &Catalog, index: Option<&SessionIndex>) -> Result<Vec<String>> {
    let Some(index) = index.filter(|index| index.has_session(&catalog.header.id) == Some(true))
    else {
        fail!(
            Refused,
            "cannot detect absent children: this session is not in the home; pass --home"
        )
    };
    // Scan after reading the rows, because DSH creates a child before it writes the row.
    let index = SessionIndex::scan_home(&index.home)?;
    let mut absent_ids = Vec::new();
    for row in catalog.iter_active_rows().filter(|row| !row.is_external()) {
        let is_absent = !index.is_in_sqlite_store(&row.child_id)
            && index.find_session(&row.child_id)?.is_none();
        absent_ids.extend(is_absent.then(|| row.child_id.clone()));
    }
    Ok(absent_ids)
}

/// Retires the queued rows of every unlocked session, and removes them from the queue.
pub fn process_queue(
    runner: &TransactionRunner,
    home: &Home,
    report: OutcomeCallback<RetireReceipt>,
) -> Result<()> {
    home.require_exists()?;
    runner.recover_home(home)?;
    for parent_id in queue::read_queue(home)?.keys() {
        report(runner.run_transaction_or_defer(Some(home), true, |transaction, can_defer| {
            let outcome = stage_queued_rows(transaction, parent_id, can_defer)?;
            // The operation that queued the rows has the action that restores them.
            transaction.operation.class = OperationClass::Maintenance;
            transaction.operation.undo_actions.clear();
            Ok(outcome)
        }));
    }
    Ok(())
}

fn stage_queued_rows(
    transaction: &mut Transaction,
    parent_id: &str,
    can_defer: bool,
) -> Result<EditOutcome<RetireReceipt>> {
    let snapshot = transaction.read_snapshot()?;
    let (index, mut outcome) = (snapshot.read_index()?, EditOutcome::default());
    let Some(children) = snapshot.read_queue()?.get(parent_id).cloned() else { return Ok(outcome) };
    let request = Request { children, absent: false };
    if let Some(session) = index.find_session(parent_id)?
        && session.read_header()?.has_catalog()
    {
        // The queue may reference rows that never existed, or that a fork only inherited.
        let retirement = with_selector(&request, Some(index), false, |selector| {
            selector.stage_retirement(transaction, &session, can_defer)
        })?;
        outcome = retirement.into_outcome(Some(&session));
    }
    if outcome.receipts.iter().all(|(_, receipt)| receipt.status != RowStatus::Deferred) {
        transaction.stage_dequeue_rows(parent_id, request.children);
    }
    Ok(outcome)
}

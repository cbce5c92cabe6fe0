//! The reversible changes to one log: hidden turns and catalog rows, in either direction.

use std::collections::{BTreeSet, HashMap};

use super::RestoreReceipt;
use crate::{
    edits::{
        catalog_rows,
        restore::{self, RestoreTombstoneReceipt, UnhideRequest},
        tombstones::SurfaceEffects,
    },
    error::{Result, fail},
    events::{Event, Kind},
    fs::get_current_time_ms,
    home::session_graph::SessionGraph,
    model::{
        History,
        catalog::{Catalog, CatalogRow},
    },
    ops::{
        EditOutcome, Placeholder, RecordSource, Session,
        retire::{ChildState, RowSelector},
    },
    transaction::{Draft, ValidatedLog},
};

#[derive(Clone, Default)]
pub struct LogChanges {
    pub turns: UnhideRequest,
    /// The children whose rows are restored. The user may give unique prefixes of their ids.
    pub children: BTreeSet<String>,
    pub(super) rehidden_seqs: BTreeSet<u64>,
    pub(super) retired_child_ids: BTreeSet<String>,
}

/// What a change to catalog rows needs to know about the children.
pub(super) struct ChildLookup<'a> {
    pub resolves_prefixes: bool,
    /// Returns the child's session, if any. Fails if the row must not be restored.
    pub find_child: &'a (dyn Fn(&CatalogRow) -> Result<Option<Session>> + Sync),
    pub get_child_state: &'a (dyn Fn(&str) -> ChildState + Sync),
}

pub(super) struct ChangedLog {
    pub log: ValidatedLog,
    pub restored_rows: Vec<CatalogRow>,
    pub restored_tombstones: Vec<RestoreTombstoneReceipt>,
}

impl LogChanges {
    pub fn is_empty(&self) -> bool {
        !self.changes_surface() && self.children.is_empty() && self.retired_child_ids.is_empty()
    }

    pub(super) fn changes_surface(&self) -> bool {
        !self.turns.is_empty() || !self.rehidden_seqs.is_empty()
    }

    pub(super) fn apply_to_draft(
        &self,
        mut draft: Draft,
        children: &ChildLookup,
        placeholder: &Placeholder,
    ) -> Result<ChangedLog> {
        if !self.retired_child_ids.is_empty() {
            let selector = RowSelector {
                predict_selected: &|child_id| self.retired_child_ids.contains(child_id),
                select_children: &|_| Ok(self.retired_child_ids.clone()),
                get_child_state: children.get_child_state,
            };
            selector.retire_in_draft(&mut draft)?;
        }
        let restored_rows = if self.children.is_empty() {
            Vec::new()
        } else {
            restore_rows(&mut draft, &self.children, children)?
        };
        let (mut appended_lines, mut restored_tombstones) = (Vec::new(), Vec::new());
        let mut context_before = None;
        if !self.turns.is_empty() {
            let request = UnhideRequest { placeholder: placeholder.clone(), ..self.turns.clone() };
            let (history, revision) = draft.read_strict(History::new, &|history, event| {
                request.predict_change(history, event)
            })?;
            let plan = restore::plan_unhide(&history, &request, get_current_time_ms())?;
            context_before = Some(history.compute_context_size());
            drop(history);
            revision.apply_replacements(plan.replacements)?;
            (appended_lines, restored_tombstones) = (plan.appended_lines, plan.receipts);
        }
        if !self.rehidden_seqs.is_empty() {
            if !appended_lines.is_empty() {
                fail!(
                    Refused,
                    "cannot restore part of a hidden range and hide other turns in one edit"
                );
            }
            let history = draft.read_history()?;
            context_before.get_or_insert_with(|| history.compute_context_size());
            let plan = restore::plan_rehide(
                history,
                &self.rehidden_seqs,
                placeholder,
                get_current_time_ms(),
            )?;
            appended_lines = plan.appended_lines;
            restored_tombstones.extend(plan.receipts);
        }
        let log = draft.append_and_validate(&appended_lines[..])?;
        if let Some(effects) =
            context_before.map(|before| SurfaceEffects::new(before, log.get_history()))
        {
            restored_tombstones.iter_mut().for_each(|receipt| receipt.effects = effects.clone());
        }
        Ok(ChangedLog { log, restored_rows, restored_tombstones })
    }

    /// For a log on stdin or outside any home, whose children cannot be restored from the trash.
    pub(super) fn apply_to_standalone_log(
        &self,
        draft: Draft,
        source: &RecordSource,
        graph: Option<&SessionGraph>,
        placeholder: &Placeholder,
    ) -> Result<(ValidatedLog, EditOutcome<RestoreReceipt>)> {
        let find_child = |row: &CatalogRow| match graph
            .map(|graph| graph.home_tree.entries.get(&row.child_id))
        {
            Some(None) if row.deleted => {
                fail!(Refused, "{} was deleted; pass the SESSION to restore it", row.child_id)
            }
            entry => Ok(entry.flatten().map(|entry| entry.session.clone())),
        };
        let children = ChildLookup {
            resolves_prefixes: true,
            find_child: &find_child,
            get_child_state: &|_| ChildState::Present,
        };
        let ChangedLog { log, restored_rows, restored_tombstones } =
            self.apply_to_draft(draft, &children, placeholder)?;
        let row_receipts = restored_rows.iter().map(|row| {
            RestoreReceipt::from_session(Some(row.child_id.clone()), Some(row), Vec::new())
        });
        Ok((
            log,
            EditOutcome::from_receipts(
                source,
                row_receipts.chain(restored_tombstones.into_iter().map(RestoreReceipt::Turns)),
            ),
        ))
    }
}

/// Restores the rows and Team memberships of `child_ids` in `draft`, and returns those rows.
fn restore_rows(
    draft: &mut Draft,
    child_ids: &BTreeSet<String>,
    children: &ChildLookup,
) -> Result<Vec<CatalogRow>> {
    let predict_change = |_: &Catalog, event: &Event| {
        let is_selected = event.kind == Kind::Retired
            && event
                .data
                .get("childId")
                .get_text()
                .is_some_and(|child_id| child_ids.contains(&*child_id));
        is_selected.then(|| catalog_rows::recover_catalog_row(event.json, None)).flatten().into()
    };
    let (catalog, revision) = draft.read_strict(Catalog::new, &predict_change)?;
    let child_ids = if children.resolves_prefixes {
        catalog_rows::resolve_child_ids(&catalog, child_ids)?
    } else {
        child_ids.clone()
    };
    let mut rows = catalog_rows::list_rows_to_restore(&catalog, &child_ids);
    let sessions_by_seq = rows
        .iter()
        .map(|row| Ok((row.seq, (children.find_child)(row)?)))
        .collect::<Result<HashMap<_, _>>>()?;
    let new_names = catalog_rows::rename_conflicting_rows(&catalog, &mut rows);
    let mut spans = catalog_rows::list_memberships_to_restore(
        &catalog,
        &rows.iter().map(|row| row.child_id.clone()).collect(),
    );
    spans.extend(rows.iter().map(|row| row.span));
    spans.sort();
    revision.replace_events(&spans, |_, event| {
        if event.kind == Kind::RetiredMember {
            return Ok(catalog_rows::build_membership_event(event.json, false));
        }
        let new_name = new_names.get(&event.seq).map(String::as_str);
        match (catalog_rows::recover_catalog_row(event.json, new_name), &sessions_by_seq[&event.seq]) {
            (Some(row), _) => Ok(row),
            (None, Some(child)) => Ok(catalog_rows::rebuild_catalog_row(event.json, &child.read_catalog()?)),
            (None, None) => {
                let id = event.data.get("childId").get_text().unwrap_or_default();
                fail!(Refused, "cannot restore the row of {id}: its data was not kept, and the session is missing")
            }
        }
    })?;
    Ok(rows)
}

//! Repeats a hide or a restore in the subagents and forks that inherited its messages.

use std::{
    collections::{BTreeSet, HashSet},
    io, mem,
};

use serde::Serialize;

use super::{Direction, pending::PendingChanges};
use crate::{
    edits::{
        event_replacement::PredictedChange,
        hide::{
            self, HideRequest,
            inherited::{self, MessageKey},
        },
        restore::{self, RestoreTombstoneReceipt, UnhideRequest},
        tombstones::SurfaceEffects,
    },
    error::{Cause, Result},
    events::ParseDepth,
    fs::get_current_time_ms,
    home::{fork_origin::ForkIndex, operations::OperationClass, session_graph::SessionGraph},
    model::{History, deletions::collect_covered_turns},
    ops::{
        EditOutcome, Placeholder, RecordSource, Selection, Session, TransactionRunner, turn_list,
    },
    transaction::{BackupPolicy, Draft, Transaction, ValidatedLog},
};

/// Returns the seeded subagents of session `id`, and theirs. Reads no log.
pub fn list_seeded_subagents<'a>(
    graph: &'a SessionGraph,
    id: &str,
    includes_trash: bool,
) -> Result<Vec<&'a Session>> {
    let mut trees = vec![&graph.home_tree];
    if includes_trash {
        trees.push(&graph.read_trash_index()?.tree);
    }
    let list_children = |id: &str| {
        Vec::from_iter(trees.iter().flat_map(|&tree| {
            tree.get_child_ids(id)
                .iter()
                .filter_map(|child_id| tree.entries.get_key_value(child_id))
        }))
    };
    let (mut subagents, mut seen_ids, mut stack) =
        (Vec::new(), HashSet::from([id]), list_children(id));
    while let Some((child_id, entry)) = stack.pop() {
        if entry.header.as_ref().is_some_and(|header| header.is_seeded) && seen_ids.insert(child_id)
        {
            subagents.push(&entry.session);
            stack.extend(list_children(child_id));
        }
    }
    subagents.sort_by_key(|session| &session.log_path);
    Ok(subagents)
}

/// Returns the user's transitive forks of session `id` that are in the home.
pub fn list_user_forks<'a>(graph: &'a SessionGraph, id: &str) -> Result<Vec<&'a Session>> {
    let forks = ForkIndex::new(graph)?.list_forks(id)?.into_iter();
    let user_forks = forks.filter(|(fork, header)| {
        !header.is_subagent && graph.home_tree.entries.contains_key(&fork.get_id())
    });
    Ok(user_forks.map(|(fork, _)| fork).collect())
}

/// Selects the messages at `seqs` that can be hidden. Adds a note about summarized ones.
pub(super) fn select_unhidden(
    history: &History,
    seqs: &BTreeSet<u64>,
    notes: &mut Vec<String>,
) -> Vec<u64> {
    let [visible_ids, summarized_ids] = inherited::partition_unhidden(history, seqs);
    if !summarized_ids.is_empty() {
        notes.push(format!(
            "{}: its own summary still covers {}; dsh-tombstone --with-summary hides that",
            history.header.id,
            turn_list::format_turn_label(&collect_covered_turns(history, &summarized_ids))
        ));
    }
    history.surface.get_seqs(&visible_ids)
}

/// Restores what the origin's tombstones hide among the seqs that `select_seqs` returns.
pub fn restore_inherited(
    mut draft: Draft,
    placeholder: &Placeholder,
    select_seqs: impl FnOnce(&History) -> BTreeSet<u64>,
) -> Result<(ValidatedLog, Vec<RestoreTombstoneReceipt>)> {
    let (history, revision) =
        draft.read_strict(History::new, &|_, _| PredictedChange::Unchanged)?;
    let seqs = inherited::select_restorable(&history, &select_seqs(&history));
    let request = UnhideRequest {
        selection: Selection { seqs, ..Selection::default() },
        placeholder: placeholder.clone(),
        ..UnhideRequest::default()
    };
    let mut plan = restore::plan_unhide(&history, &request, get_current_time_ms())?;
    let context_before = history.compute_context_size();
    drop(history);
    revision.apply_replacements(plan.replacements)?;
    let log = draft.append_and_validate(&plan.appended_lines[..])?;
    let effects = SurfaceEffects::new(context_before, log.get_history());
    plan.receipts.iter_mut().for_each(|receipt| receipt.effects = effects.clone());
    Ok((log, plan.receipts))
}

/// A hide or a restore of inherited messages.
pub struct InheritedChange<'a> {
    pub direction: Direction,
    pub keys: &'a [MessageKey],
    pub placeholder: &'a Placeholder,
}

enum SubagentResult {
    Unchanged,
    /// These turns changed.
    Changed(BTreeSet<u64>),
    Pending,
}

impl InheritedChange<'_> {
    /// Stages the change in each of `subagents`, and lists those that it affects in `effects`. One
    /// whose log cannot be edited gets a note, and does not prevent the change to its origin.
    pub fn stage_in_subagents(
        &self,
        transaction: &mut Transaction,
        subagents: &[&Session],
        effects: &mut SurfaceEffects,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        for subagent in subagents {
            if transaction.has_opened(subagent) {
                continue;
            }
            match self.stage_in_subagent(transaction, subagent, notes) {
                Ok(SubagentResult::Unchanged) => {}
                Ok(SubagentResult::Changed(_)) => effects.subagents.push(subagent.get_id()),
                Ok(SubagentResult::Pending) => effects.pending_subagents.push(subagent.get_id()),
                Err(error) if error.cause == Cause::Busy => return Err(error),
                Err(error) => {
                    notes.push(format!("the subagent {} is unchanged: {error}", subagent.get_id()))
                }
            }
        }
        Ok(())
    }

    /// Also applies the pending changes of the same direction, or adds to them during a turn.
    fn stage_in_subagent(
        &self,
        transaction: &mut Transaction,
        subagent: &Session,
        notes: &mut Vec<String>,
    ) -> Result<SubagentResult> {
        // The home lock protects the file of pending changes.
        transaction.read_snapshot()?;
        let stored_changes = PendingChanges::read_from_session(subagent)?;
        let mut changes = stored_changes.clone();
        let mut result = SubagentResult::Unchanged;
        if let Some(draft) = transaction.open_log_unless_running(subagent)? {
            let take_seqs = |history: &History| {
                mem::take(
                    changes
                        .add_seqs(self.direction, inherited::find_shared_seqs(history, self.keys)),
                )
            };
            let (log, turns) = self.apply_to_draft(draft, take_seqs, notes)?;
            if log.is_changed() {
                result = SubagentResult::Changed(turns);
            }
            let backup_path =
                transaction.stage_store_log(subagent, log, BackupPolicy::IfTailTruncated)?;
            notes.extend(EditOutcome::<()>::default().with_backup_note(backup_path).notes);
        } else {
            let history = subagent.read_history(ParseDepth::Full)?;
            let seqs = inherited::find_shared_seqs(&history, self.keys);
            let effective_seqs = match self.direction {
                Direction::Hide => select_unhidden(&history, &seqs, notes).into_iter().collect(),
                Direction::Restore => inherited::select_restorable(&history, &seqs),
            };
            if !effective_seqs.is_empty() {
                result = SubagentResult::Pending;
            }
            // The other seqs only cancel pending changes of the opposite direction.
            let ineffective_seqs = &seqs - &effective_seqs;
            changes.add_seqs(self.direction, seqs).retain(|seq| !ineffective_seqs.contains(seq));
        }
        if changes != stored_changes {
            changes.stage_store(transaction, subagent)?;
        }
        Ok(result)
    }

    /// Returns the edited log and the turns that changed.
    fn apply_to_draft(
        &self,
        mut draft: Draft,
        select_seqs: impl FnOnce(&History) -> BTreeSet<u64>,
        notes: &mut Vec<String>,
    ) -> Result<(ValidatedLog, BTreeSet<u64>)> {
        if self.direction == Direction::Restore {
            let (log, receipts) = restore_inherited(draft, self.placeholder, select_seqs)?;
            return Ok((log, receipts.into_iter().flat_map(|receipt| receipt.turns).collect()));
        }
        let history = draft.read_history()?;
        let request = HideRequest {
            required_seqs: select_unhidden(history, &select_seqs(history), notes)
                .into_iter()
                .collect(),
            is_inherited: true,
            placeholder: self.placeholder.clone(),
            ..HideRequest::default()
        };
        let tombstones = hide::plan_hide(history, &request, get_current_time_ms())?.tombstones;
        let turns =
            tombstones.receipts.into_iter().flat_map(|receipt| receipt.extent.turns).collect();
        let appended_lines = io::Cursor::new(tombstones.appended_lines);
        Ok((draft.append_and_validate(appended_lines)?, turns))
    }
}

#[derive(Serialize)]
pub struct PendingReceipt {
    pub action: Direction,
    pub turns: BTreeSet<u64>,
}

/// Applies the pending changes of `subagent`. They belong to earlier operations, which also undo
/// them. A restore that cannot be applied is only noted, so that it does not stop the subagent.
pub fn apply_pending_changes(
    runner: &TransactionRunner,
    subagent: &Session,
    placeholder: &Placeholder,
) -> Result<EditOutcome<PendingReceipt>> {
    let mut outcome = EditOutcome::default();
    let source = RecordSource::new(&subagent.get_id(), Some(subagent));
    for direction in [Direction::Hide, Direction::Restore] {
        if PendingChanges::read_from_session(subagent)?
            .add_seqs(direction, BTreeSet::new())
            .is_empty()
        {
            continue;
        }
        let result = runner.run_transaction(Some(subagent.require_home()?), |transaction| {
            transaction
                .operation
                .add_change(OperationClass::Maintenance, "applied pending changes");
            let (change, mut notes) =
                (InheritedChange { direction, keys: &[], placeholder }, Vec::new());
            let receipt = match change.stage_in_subagent(transaction, subagent, &mut notes)? {
                SubagentResult::Changed(turns) => Some(PendingReceipt { action: direction, turns }),
                _ => None,
            };
            Ok(EditOutcome { notes, ..EditOutcome::from_receipts(&source, receipt) })
        });
        match result {
            Err(error) if direction == Direction::Restore => {
                outcome.notes.push(format!("the restore stays pending: {error}"))
            }
            result => outcome.merge_outcome(result?),
        }
    }
    Ok(outcome)
}

//! Hides turns and steps from the model, and from the subagents that inherited them.

mod pending;
pub(super) mod propagation;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
};

use pending::PendingChanges;
use propagation::InheritedChange;
pub use propagation::{PendingReceipt, apply_pending_changes};

use super::{
    EditOutcome, EditTarget, OutcomeCallback, RecordSource, Session, TransactionRunner,
    edit_log::edit_targets_by_home, turn_list,
};
pub use crate::edits::{
    hide::{
        HideRequest,
        inherited::Direction,
        target::{DEFAULT_KEPT_TURN_COUNT, TargetSize},
    },
    placeholder::format_counts,
    tombstones::TombstoneReceipt,
};
use crate::{
    edits::{
        hide::{
            self,
            inherited::{self, MessageKey},
            target::{self, CallDigests},
        },
        tombstones::SurfaceEffects,
    },
    error::{Result, fail},
    events::ParseDepth,
    fs::get_current_time_ms,
    home::{
        fork_origin::ForkIndex, operations::UndoAction, session::SessionContext,
        session_graph::SessionGraph,
    },
    model::turns::{Visibility, compute_visibilities},
    transaction::{BackupPolicy, Draft, Transaction, ValidatedLog},
};

/// Returns the session from which `fork` was forked.
pub fn find_origin(fork: &Session) -> Result<Session> {
    let (graph, _) = SessionGraph::scan_lenient(fork.require_home()?)?;
    let id = fork.get_id();
    match ForkIndex::new(&graph)?.find_origin(&id)? {
        Some(origin) => Ok(origin.clone()),
        None if !fork.read_header()?.is_seeded => fail!(Refused, "{id}: the session is not a fork"),
        None => {
            fail!(NotFound, "{id}: the origin of this fork is neither in the home nor in the trash")
        }
    }
}

/// What selects the messages of a hide.
#[derive(Clone, Default)]
pub enum HideSelector {
    /// The selection of the request.
    #[default]
    Request,
    /// The messages that are hidden in this session.
    Like(Session),
    /// The tool calls that reduce the context to `size`.
    Target { size: TargetSize, kept_turn_count: usize },
}

/// A hide in one log.
#[derive(Clone, Default)]
pub struct HideJob {
    pub request: HideRequest,
    pub selector: HideSelector,
    /// Whether the same messages are hidden in the user's forks.
    pub includes_forks: bool,
}

pub fn hide_messages(
    runner: &TransactionRunner,
    jobs: &[(EditTarget, HideJob)],
    report: OutcomeCallback<TombstoneReceipt>,
) {
    let hide_in_piped_log =
        |draft, source: &RecordSource, job: &HideJob| hide_in_draft(draft, source, job, &[]);
    edit_targets_by_home(
        runner,
        jobs,
        false,
        |transaction, jobs, _| stage_hides(transaction, jobs),
        hide_in_piped_log,
        report,
    );
}

/// Sorts each fork after its origin, and other sessions by `index`.
fn get_job_order(session: &Session, index: usize) -> (u64, usize) {
    let header = session.read_header().ok().filter(|header| header.is_seeded);
    (header.map_or_default(|header| header.created_at), index)
}

/// Stages the `jobs` of one home. A log is staged once, with its own job and all that it inherits.
fn stage_hides(
    transaction: &mut Transaction,
    jobs: &[(&Session, &HideJob)],
) -> Result<EditOutcome<TombstoneReceipt>> {
    let (mut queue, mut inherited_keys) =
        (BTreeMap::new(), HashMap::<Session, Vec<MessageKey>>::new());
    for (index, &(session, job)) in jobs.iter().enumerate() {
        queue.insert(get_job_order(session, index), (session.clone(), job.clone()));
        inherited_keys.insert(session.clone(), Vec::new());
    }
    let (mut cached_graph, mut total_outcome) = (None, EditOutcome::default());
    while let Some((_, (session, job))) = queue.pop_first() {
        let draft = transaction.open_log(&session)?;
        let source = RecordSource::new(&draft.get_header().id, Some(&session));
        let own_keys = inherited_keys.get_mut(&session).map_or_default(mem::take);
        let (log, mut outcome) =
            hide_in_draft(draft, &source, &job, &own_keys).with_session_context(&session)?;
        if let Some(home) = session.get_home().filter(|_| !outcome.receipts.is_empty()) {
            record_hide(transaction, &session, &outcome);
            let graph = match &mut cached_graph {
                Some(graph) => graph,
                empty => empty.insert(SessionGraph::scan_lenient(home)?.0),
            };
            let keys: Vec<_> = outcome
                .receipts
                .iter()
                .flat_map(|(_, receipt)| receipt.message_keys.clone())
                .collect();
            if job.includes_forks {
                for fork in propagation::list_user_forks(graph, &session.get_id())? {
                    if !inherited_keys.contains_key(fork) {
                        let placeholder = job.request.placeholder.clone();
                        let request = HideRequest {
                            is_inherited: true,
                            placeholder,
                            ..HideRequest::default()
                        };
                        let fork_job =
                            HideJob { request, includes_forks: true, ..HideJob::default() };
                        queue.insert(
                            get_job_order(fork, inherited_keys.len()),
                            (fork.clone(), fork_job),
                        );
                    }
                    inherited_keys.entry(fork.clone()).or_default().extend(&keys);
                }
            } else if let Err(error) = record_forks(graph, &session, &mut outcome) {
                // The list only informs, so an unreadable fork must not prevent the hide.
                outcome.notes.push(format!("the list of forks may be incomplete: {error}"));
            }
            let mut subagents = propagation::list_seeded_subagents(graph, &session.get_id(), true)?;
            subagents.retain(|&subagent| {
                inherited_keys
                    .get_mut(subagent)
                    .map(|queued_keys| queued_keys.extend(&keys))
                    .is_none()
            });
            let mut effects = outcome.receipts[0].1.effects.clone();
            let change = InheritedChange {
                direction: Direction::Hide,
                keys: &keys,
                placeholder: &job.request.placeholder,
            };
            change.stage_in_subagents(transaction, &subagents, &mut effects, &mut outcome.notes)?;
            outcome.receipts.iter_mut().for_each(|(_, receipt)| receipt.effects = effects.clone());
        }
        // The origin follows its subagents, so that a retry after a conflict still finds its messages.
        let backup_path =
            transaction.stage_store_log(&session, log, BackupPolicy::IfTailTruncated)?;
        total_outcome.merge_outcome(outcome.with_backup_note(backup_path));
    }
    Ok(total_outcome)
}

fn record_hide(
    transaction: &mut Transaction,
    session: &Session,
    outcome: &EditOutcome<TombstoneReceipt>,
) {
    let receipts = || outcome.receipts.iter().map(|(_, receipt)| receipt);
    let turns = receipts().flat_map(|receipt| receipt.extent.turns.clone()).collect();
    let qualifier =
        if receipts().all(|receipt| receipt.extent.covers_whole_turns) { "" } else { "steps of " };
    let undo_actions = receipts().map(|receipt| UndoAction::Unhide {
        session: session.get_id(),
        seq: receipt.seq,
        removed_seqs: receipt.removed.clone(),
    });
    transaction.operation.add_reversible_change(
        format!("hid {qualifier}{}", turn_list::format_turn_label(&turns)),
        undo_actions,
    );
}

/// Sets `forks` in each receipt of a hide in `session`.
fn record_forks(
    graph: &SessionGraph,
    session: &Session,
    outcome: &mut EditOutcome<TombstoneReceipt>,
) -> Result<()> {
    for fork in propagation::list_user_forks(graph, &session.get_id())? {
        let history = fork.read_history(ParseDepth::Full)?;
        let visibilities = compute_visibilities(&history.surface);
        let is_unhidden = |seq| {
            history
                .surface
                .find_by_seq(seq)
                .is_some_and(|id| visibilities[id as usize] != Visibility::Hidden)
        };
        for (_, receipt) in &mut outcome.receipts {
            if inherited::find_shared_seqs(&history, &receipt.message_keys)
                .into_iter()
                .any(is_unhidden)
            {
                receipt.forks.push(fork.get_id());
            }
        }
    }
    Ok(())
}

/// Hides what `job` selects, and the messages that match `inherited_keys`.
fn hide_in_draft(
    mut draft: Draft,
    source: &RecordSource,
    job: &HideJob,
    inherited_keys: &[MessageKey],
) -> Result<(ValidatedLog, EditOutcome<TombstoneReceipt>)> {
    let (mut request, mut notes) = (job.request.clone(), Vec::new());
    match &job.selector {
        HideSelector::Request => {}
        HideSelector::Like(origin) => {
            let pending_seqs = PendingChanges::read_from_session(origin)?.hide;
            let (history, origin) = (draft.read_history()?, origin.read_history(ParseDepth::Full)?);
            request.required_seqs =
                inherited::select_hidden_in_origin(history, &origin, &pending_seqs)?;
            request.is_inherited = true;
        }
        &HideSelector::Target { size, kept_turn_count } => {
            // This pass also validates the log, so `read_history` does not read it again.
            let call_digests = draft.transform_events(
                draft.get_header().clone(),
                &|_| None,
                CallDigests::default,
            )?;
            request.selection.seqs = target::select_target_steps(
                draft.read_history()?,
                &call_digests,
                size,
                kept_turn_count,
                &request.placeholder,
            )?;
            request.from_records = true;
        }
    }
    let history = draft.read_history()?;
    let inherited_seqs: BTreeSet<_> = inherited::find_shared_seqs(history, inherited_keys);
    if !inherited_seqs.is_empty() {
        request.required_seqs.extend(propagation::select_unhidden(
            history,
            &inherited_seqs,
            &mut notes,
        ));
    }
    let context_before = history.compute_context_size();
    let hide::HidePlan { tombstones, errors, skip_notes } =
        hide::plan_hide(history, &request, get_current_time_ms())?;
    let (appended_lines, mut receipts) = (tombstones.appended_lines, tombstones.receipts);
    let (log, name) = (draft.append_and_validate(&appended_lines[..])?, source.get_display_name());
    let effects = SurfaceEffects::new(context_before, log.get_history());
    receipts.iter_mut().for_each(|receipt| receipt.effects = effects.clone());
    if !matches!(job.selector, HideSelector::Target { .. }) {
        notes.extend(skip_notes.into_iter().map(|note| format!("{name}: {note}")));
    }
    let errors = errors.into_iter().map(|error| error.with_session_context(name)).collect();
    Ok((log, EditOutcome { errors, notes, ..EditOutcome::from_receipts(source, receipts) }))
}

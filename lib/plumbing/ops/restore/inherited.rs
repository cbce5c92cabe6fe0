//! Repeats a restore, or its undo, in the sessions that inherited its messages.

use std::mem;

use super::{RestoreOptions, RestoreReceipt};
use crate::{
    edits::hide::inherited::{self, MessageKey},
    error::Result,
    home::{operations::UndoAction, session::SessionContext, session_graph::SessionGraph},
    ops::{
        EditOutcome, Home, RecordSource, Session,
        hide::{
            Direction,
            propagation::{self, InheritedChange},
        },
    },
    transaction::{BackupPolicy, Transaction},
};

/// Stages the changes that the turn receipts of `outcome` describe in the inheriting sessions.
pub(super) fn stage_inherited_changes(
    transaction: &mut Transaction,
    home: &Home,
    outcome: &mut EditOutcome<RestoreReceipt>,
    options: &RestoreOptions,
) -> Result<()> {
    if outcome.receipts.iter().all(|(_, receipt)| !matches!(receipt, RestoreReceipt::Turns(_))) {
        return Ok(());
    }
    let (graph, _) = SessionGraph::scan_lenient(home)?;
    // A log cannot be edited in the trash by the transaction that moves it out.
    let includes_trash =
        !outcome.receipts.iter().any(|(_, receipt)| matches!(receipt, RestoreReceipt::Session(_)));
    let (mut receipts, mut start_index) = (mem::take(&mut outcome.receipts), 0);
    // The receipts of a fork are appended, so that its subagents follow it in turn.
    while let Some((source, _)) = receipts.get(start_index) {
        let id = source.session.clone().unwrap_or_default();
        let receipt_count = receipts[start_index..]
            .iter()
            .take_while(|(other, _)| other.session == source.session)
            .count();
        let mut turn_receipts: Vec<_> =
            receipts[start_index..][..receipt_count]
                .iter_mut()
                .filter_map(|(_, receipt)| {
                    if let RestoreReceipt::Turns(turns) = receipt { Some(turns) } else { None }
                })
                .collect();
        start_index += receipt_count;
        let Some(first_receipt) = turn_receipts.first() else { continue };
        let (direction, mut effects) = (first_receipt.action, first_receipt.effects.clone());
        let keys: Vec<_> = turn_receipts
            .iter()
            .filter(|receipt| receipt.action == direction)
            .flat_map(|receipt| receipt.message_keys.clone())
            .collect();
        let change = InheritedChange { direction, keys: &keys, placeholder: &options.placeholder };
        let subagents = propagation::list_seeded_subagents(&graph, &id, includes_trash)?;
        change.stage_in_subagents(transaction, &subagents, &mut effects, &mut outcome.notes)?;
        turn_receipts.iter_mut().for_each(|receipt| receipt.effects = effects.clone());
        if options.includes_forks && direction == Direction::Restore {
            for fork in propagation::list_user_forks(&graph, &id)? {
                if !transaction.has_opened(fork) {
                    let fork_outcome = stage_fork_restore(transaction, fork, &keys, options)?;
                    receipts.extend(fork_outcome.receipts);
                    outcome.notes.extend(fork_outcome.notes);
                }
            }
        }
    }
    outcome.receipts = receipts;
    Ok(())
}

fn stage_fork_restore(
    transaction: &mut Transaction,
    fork: &Session,
    keys: &[MessageKey],
    options: &RestoreOptions,
) -> Result<EditOutcome<RestoreReceipt>> {
    let (log, receipts) = propagation::restore_inherited(
        transaction.open_log(fork)?,
        &options.placeholder,
        |history| inherited::find_shared_seqs(history, keys),
    )
    .with_session_context(fork)?;
    if !receipts.is_empty() {
        let seqs = receipts.iter().flat_map(|receipt| receipt.restored.clone()).collect();
        let undo_action = UndoAction::Hide { session: fork.get_id(), seqs };
        transaction.operation.add_reversible_change(
            format!("restored the same in {}", fork.get_id()),
            [undo_action],
        );
    }
    let backup_path = transaction.stage_store_log(fork, log, BackupPolicy::IfTailTruncated)?;
    let source = RecordSource::new(&fork.get_id(), Some(fork));
    Ok(EditOutcome::from_receipts(&source, receipts.into_iter().map(RestoreReceipt::Turns))
        .with_backup_note(backup_path))
}

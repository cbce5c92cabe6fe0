//! Collects the files that no session uses: attachments, and the cache records of missing sessions.

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    path::PathBuf,
};

use super::{
    EditOutcome, Home, RecordSource, TransactionRunner,
    log_index::LogIndex,
    log_summary::get_attachment_key,
    pack::{Action, GcReceipt},
};
use crate::{
    codec::{parallel, progress},
    error::{Error, PathContext, Result},
    fs::{get_current_time_ms, paths, to_epoch_ms},
    home::{
        attachment_references::find_referenced_hashes,
        attachments::{self, Attachment},
        cache,
        index::SessionIndex,
        operations::{OperationClass, UndoAction},
        processes,
        session_graph::SessionGraph,
        session_roots, trash,
    },
    transaction::Transaction,
};

/// Moves to the trash the unreferenced attachments that were stored at or before `cutoff_ms`, and
/// deletes those that were trashed by then. Restores a trashed one that is referenced again.
/// `pruned_paths` are the trash items that this command deletes, which a dry run leaves in place.
pub(super) fn collect_attachments(
    runner: &TransactionRunner,
    home: &Home,
    cutoff_ms: i64,
    pruned_paths: &HashSet<PathBuf>,
) -> Result<EditOutcome<GcReceipt>> {
    let candidate_hashes = list_candidate_hashes(home, cutoff_ms)?;
    runner.run_transaction(Some(home), |transaction| {
        // The home lock keeps other editors from moving a log during the search.
        transaction.read_snapshot()?;
        let trashed = attachments::list_trashed_attachments(home)?;
        let trashed_hashes = trashed.iter().map(|attachment| &attachment.hash);
        let hashes: BTreeSet<_> = trashed_hashes.chain(&candidate_hashes).map(String::as_str).collect();
        if hashes.is_empty() {
            return Ok(EditOutcome::default());
        }
        let search_start_ms = get_current_time_ms();
        let referenced_hashes = match find_referenced_hashes(home, &hashes, pruned_paths) {
            Ok(hashes) => hashes,
            Err(error) => return Ok(build_kept_outcome("attachments", &error)),
        };
        let mut outcome = stage_trashed_attachments(transaction, home, &trashed, &referenced_hashes, cutoff_ms)?;
        // This is listed after the search, during which DSH can store an attachment again.
        let mut unreferenced = attachments::list_attachments(&home.get_attachments_directory())?;
        unreferenced.retain(|Attachment { hash, .. }| {
            candidate_hashes.contains(hash) && !referenced_hashes.contains(hash)
        });
        if !unreferenced.is_empty() && transaction.is_dsh_running()? {
            // A draft exists only in DSH's memory, and can use any upload since DSH started.
            let idle_before_ms = find_dsh_start_ms(home).unwrap_or(0).min(cutoff_ms).min(search_start_ms);
            let draft_count = unreferenced.extract_if(.., |item| item.changed_ms >= idle_before_ms).count();
            outcome.notes.extend((draft_count > 0).then(|| {
                format!("kept {draft_count} of the attachments, which a draft in the running DSH may use")
            }));
        }
        for attachment in &unreferenced {
            transaction.stage_trash_attachment(attachment)?;
            outcome.receipts.push(build_receipt(home, Action::Trashed, attachment));
        }
        if !unreferenced.is_empty() {
            let summary = format!("moved {} of the attachments to the trash", unreferenced.len());
            let hashes = unreferenced.into_iter().map(|attachment| attachment.hash).collect();
            transaction.operation.add_reversible_change(summary, [UndoAction::RestoreAttachments { hashes }]);
        }
        Ok(outcome)
    })
}

/// Returns the old attachments for which the log index has no reference, so that the usual run
/// needs no search.
fn list_candidate_hashes(home: &Home, cutoff_ms: i64) -> Result<BTreeSet<String>> {
    let mut candidates = attachments::list_attachments(&home.get_attachments_directory())?;
    candidates
        .retain(|attachment| !attachment.files.is_empty() && attachment.modified_ms <= cutoff_ms);
    if candidates.is_empty() {
        return Ok(BTreeSet::new());
    }
    let (log_index, (graph, _)) = (LogIndex::new(home), SessionGraph::scan_lenient(home)?);
    let entries = Vec::from_iter(graph.home_tree.entries.values());
    progress::start_batch(entries.iter().map(|entry| &*entry.session.log_path));
    let summaries = parallel::map_in_order(&entries, |entry| log_index.read_summary(entry));
    let keys: HashSet<_> =
        summaries.into_iter().flatten().flat_map(|summary| summary.attachment_keys).collect();
    let hashes = candidates.into_iter().map(|attachment| attachment.hash);
    Ok(hashes.filter(|hash| !keys.contains(&get_attachment_key(hash))).collect())
}

fn stage_trashed_attachments(
    transaction: &mut Transaction,
    home: &Home,
    trashed: &[Attachment],
    referenced_hashes: &HashSet<String>,
    cutoff_ms: i64,
) -> Result<EditOutcome<GcReceipt>> {
    let mut outcome = EditOutcome::default();
    for attachment in trashed {
        let trashed_ms = trash::parse_batch_time(attachment.get_batch_directory());
        if referenced_hashes.contains(&attachment.hash)
            && transaction.stage_restore_attachment(attachment)?
        {
            outcome.receipts.push(build_receipt(home, Action::Restored, attachment));
        } else if trashed_ms.is_some_and(|time| time <= cutoff_ms) {
            for entry in &attachment.entries {
                transaction.stage_remove_path(attachment.root.join(entry));
            }
            outcome.receipts.push(build_receipt(home, Action::Pruned, attachment));
        }
    }
    if !outcome.receipts.is_empty() {
        let summary = format!(
            "pruned or restored {} of the attachments in the trash",
            outcome.receipts.len()
        );
        transaction.operation.add_change(OperationClass::Maintenance, summary);
    }
    Ok(outcome)
}

fn build_receipt(
    home: &Home,
    action: Action,
    attachment: &Attachment,
) -> (RecordSource, GcReceipt) {
    // The last file of an upload has its original name.
    let file = attachment.files.last().unwrap_or(&attachment.entries[0]);
    let receipt = GcReceipt {
        action,
        path: paths::format_path(&attachment.root.join(file)),
        bytes_before: attachment.bytes,
        bytes_after: if matches!(action, Action::Pruned) { 0 } else { attachment.bytes },
    };
    (RecordSource::from_home(home), receipt)
}

fn build_kept_outcome(noun: &str, reason: &Error) -> EditOutcome<GcReceipt> {
    let note = format!("kept all {noun}, because some sessions cannot be checked: {reason}");
    EditOutcome { notes: vec![note], ..EditOutcome::default() }
}

/// Returns when the oldest DSH process of `home` started, if `/proc` has any.
fn find_dsh_start_ms(home: &Home) -> Option<i64> {
    /// Linux reports times in ticks of 1/100 s.
    const TICK_MS: i64 = 10;
    let system_stat = fs::read_to_string("/proc/stat").ok()?;
    let boot_seconds: i64 =
        system_stat.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()?;
    let read_start_ms = |process_id: u32| {
        let stat = fs::read_to_string(format!("/proc/{process_id}/stat")).ok()?;
        // `starttime` is the 20th field after the command name, which can contain spaces.
        let start_ticks: i64 = stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
        Some(boot_seconds * 1000 + start_ticks * TICK_MS)
    };
    processes::list_dsh_process_ids(home).into_iter().map(read_start_ms).min()?
}

/// Deletes the cache records of the sessions that no root of `home` has.
pub(super) fn remove_orphaned_records(
    runner: &TransactionRunner,
    home: &Home,
) -> Result<EditOutcome<GcReceipt>> {
    /// DSH can cache a new session before it writes the log.
    const NEW_RECORD_AGE_MS: i64 = 24 * 3_600_000;
    runner.run_transaction(Some(home), |transaction| {
        let snapshot = transaction.read_snapshot()?;
        let mut records = cache::list_records_by_id(home)?;
        let index = snapshot.read_index()?;
        records.retain(|id, _| cache::is_cacheable(id) && index.has_session(id) == Some(false));
        if records.is_empty() {
            return Ok(EditOutcome::default());
        }
        let roots = match session_roots::list_all_roots(home) {
            Ok(roots) => roots,
            Err(error) => return Ok(build_kept_outcome("cache records", &error)),
        };
        for root in roots.iter().filter(|&root| root != home) {
            let index = SessionIndex::scan_home(root)?;
            records.retain(|id, _| index.has_session(id) == Some(false));
        }
        if transaction.is_dsh_running()? {
            let is_old = |path: &PathBuf| {
                let modified = fs::metadata(path).and_then(|metadata| metadata.modified());
                modified
                    .is_ok_and(|time| to_epoch_ms(time) < get_current_time_ms() - NEW_RECORD_AGE_MS)
            };
            records.retain(|_, record_paths| record_paths.iter().all(is_old));
        }
        if records.is_empty() {
            return Ok(EditOutcome::default());
        }
        let (ids, record_paths): (BTreeSet<_>, Vec<_>) = records.into_iter().unzip();
        let record_paths = record_paths.concat();
        let sizes =
            record_paths.iter().map(|path| paths::compute_size_bytes(path).with_path_context(path));
        let receipt = GcReceipt {
            action: Action::Evicted,
            path: paths::format_path(&cache::get_cache_directory(home)),
            bytes_before: sizes.sum::<Result<_>>()?,
            bytes_after: 0,
        };
        let summary = format!("deleted {} of the cache records", ids.len());
        transaction.operation.add_change(OperationClass::Maintenance, summary);
        transaction.stage_remove_orphaned_records(ids, record_paths);
        Ok(EditOutcome::from_receipts(&RecordSource::from_home(home), [receipt]))
    })
}

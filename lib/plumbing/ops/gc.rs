//! Runs the phases of a garbage collection in order.

use std::collections::BTreeMap;

use super::{
    EditOutcome, Home, Session, SessionSelection, TransactionRunner,
    pack::{self, GcReceipt},
    purge, unreferenced_files,
};
use crate::{
    error::{Cause, Result},
    home::index::SessionIndex,
};

pub enum GcScope {
    /// Everything that belongs to the home. Its sessions are packed only with `packs_sessions`.
    Home { home: Home, packs_sessions: bool },
    /// Packs `sessions`, and prunes the trash items of `selections`.
    Sessions { sessions: Vec<Session>, selections: BTreeMap<Home, SessionSelection> },
}

impl GcScope {
    pub fn from_selections(selections: BTreeMap<Home, SessionSelection>) -> Self {
        let sessions =
            selections.values().flat_map(|selection| selection.sessions.clone()).collect();
        Self::Sessions { sessions, selections }
    }
}

pub struct GcRequest {
    pub scope: GcScope,
    pub prune_cutoff_ms: Option<i64>,
    /// Whether a session that is busy or cannot be edited is counted, instead of being an error.
    pub skips_sessions: bool,
}

#[derive(Default)]
pub struct GcTotals {
    pub freed_bytes: u64,
    pub busy_count: usize,
    /// The sessions that are damaged, of a newer format, over a limit, or in the SQLite store.
    pub uneditable_count: usize,
}

pub fn collect_garbage(
    runner: &TransactionRunner,
    request: GcRequest,
    report: &mut (dyn FnMut(Result<EditOutcome<GcReceipt>>) + Send),
) -> Result<GcTotals> {
    let mut totals = GcTotals::default();
    let mut count_and_report = |result: Result<EditOutcome<GcReceipt>>| {
        for (_, receipt) in result.iter().flat_map(|outcome| &outcome.receipts) {
            totals.freed_bytes += receipt.bytes_before - receipt.bytes_after;
        }
        report(result);
    };
    // Pruning is first, so that what this run moves to the trash stays there.
    let (sessions, home) = match request.scope {
        GcScope::Home { home, packs_sessions } => {
            home.require_exists()?;
            if let Some(cutoff_ms) = request.prune_cutoff_ms {
                let result = purge::purge_older_than(runner, &home, cutoff_ms, None);
                let receipts = result.iter().flat_map(|outcome| &outcome.receipts);
                let pruned_paths =
                    receipts.map(|(_, receipt)| receipt.path.clone().into()).collect();
                count_and_report(result);
                count_and_report(unreferenced_files::collect_attachments(
                    runner,
                    &home,
                    cutoff_ms,
                    &pruned_paths,
                ));
            }
            count_and_report(unreferenced_files::remove_orphaned_records(runner, &home));
            let results = match packs_sessions {
                true => SessionIndex::scan_home(&home)?.map_sessions(|session| session),
                false => Vec::new(),
            };
            let sessions = results
                .into_iter()
                .filter_map(|result| result.map_err(|error| count_and_report(Err(error))).ok());
            (sessions.collect(), Some(home))
        }
        GcScope::Sessions { sessions, selections } => {
            for (home, selection) in &selections {
                if let Some(cutoff_ms) = request.prune_cutoff_ms {
                    count_and_report(purge::purge_older_than(
                        runner,
                        home,
                        cutoff_ms,
                        Some(selection),
                    ));
                }
            }
            (sessions, None)
        }
    };
    pack::pack_sessions(runner, &sessions, &mut |result| {
        match result.as_ref().err().filter(|_| request.skips_sessions).map(|error| error.cause) {
            Some(Cause::Busy) => totals.busy_count += 1,
            Some(Cause::Refused | Cause::TooNew | Cause::Limit) => totals.uneditable_count += 1,
            _ => count_and_report(result),
        }
        Ok(())
    })?;
    home.iter().for_each(|home| count_and_report(purge::trim_operation_log(runner, home)));
    Ok(totals)
}

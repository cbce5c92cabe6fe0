//! Reports whatever still contains an erased prompt, in the inventories of the erased sessions.
//!
//! An erased log is not read again: its redacted lines were searched before they were stored.

use std::{
    collections::{BTreeSet, HashSet},
    path::{Path, PathBuf},
};

use super::EraseJob;
use crate::{
    edits::erase::prompt_search::MAX_MATCH_BYTES,
    error::{Cause, Error, Result},
    fs::paths,
    home::{cache, session_graph::SessionGraph},
    ops::erase::{
        Action, build_skipped_outcome, get_memory_path, raw_scan, schedules::get_schedule_path,
    },
    transaction::Transaction,
};

impl EraseJob<'_> {
    /// Returns the number of files that were checked.
    pub(super) fn prove_erasure(&mut self, transaction: &mut Transaction) -> Result<usize> {
        let ids = self.list_erased_session_ids();
        let has_changes =
            self.outcome.receipts.iter().any(|(_, receipt)| receipt.action != Action::Skipped);
        if has_changes && let Err(error) = transaction.reload_host_pages(&ids) {
            let path = get_memory_path(self.home);
            self.outcome.merge_outcome(build_skipped_outcome(self.home, &path, error));
        }
        let occurrences = self.erased_logs.values().map(|log| &log.prompt_occurrences);
        let repeated_prompts: HashSet<_> =
            occurrences.flat_map(|found| found.repeated_prompts.clone()).collect();
        if !repeated_prompts.is_empty() {
            self.outcome.notes.push(
                "the text of an erased prompt also occurs in a turn that was not selected; --secrets erases a text everywhere".into(),
            );
        }
        let mut failures = self.list_quoting_logs(&repeated_prompts);
        if transaction.is_dry_run() {
            self.report_failures(failures);
            return Ok(self.examined_logs.len());
        }

        let snapshot = transaction.read_snapshot()?;
        let graph = snapshot.read_graph()?;
        for log in graph.list_stored_logs()? {
            let is_new = self.examined_logs.insert(log.session.log_path.clone());
            if is_new && self.find_matches(&log.session, &log.id, Vec::new()).has_unique_id {
                let reason =
                    "was created or moved during the erasure, and may have a copy; run this again";
                failures.push((log.session.log_path, reason.into()));
            }
        }
        let files = self.list_inventory_files(graph, &ids, &mut failures)?;
        let is_match = |bytes: &[u8]| {
            self.prompt_search.find_prompts(bytes).any(|index| !repeated_prompts.contains(&index))
        };
        for path in &files {
            match raw_scan::search_file(path, MAX_MATCH_BYTES, is_match) {
                Ok(false) => {}
                Ok(true) => failures.push((
                    path.clone(),
                    "still contains an erased prompt; edit or delete the file manually".into(),
                )),
                Err(error) => failures.push((path.clone(), error.to_string())),
            }
        }
        self.report_failures(failures);
        Ok(self.examined_logs.len() + files.difference(&self.unverified_logs).count())
    }

    /// Returns each erased log in which a later event quotes a prompt, with the reason to report.
    fn list_quoting_logs(&self, repeated_prompts: &HashSet<usize>) -> Vec<(PathBuf, String)> {
        let mut failures = Vec::new();
        for (path, log) in &self.erased_logs {
            let occurrences = log.prompt_occurrences.seqs_by_prompt.iter();
            let seqs = occurrences.filter(|(index, _)| !repeated_prompts.contains(index));
            if let Some(seq) = seqs.map(|(_, seq)| seq).min() {
                let (location, advice) = match log.turns_by_seq.get(seq) {
                    Some(turn) => (format!("turn {turn}"), "erase that turn too, or the text"),
                    None => (format!("the event at seq {seq}"), "erase the text"),
                };
                failures.push((
                    path.clone(),
                    format!("{location} quotes an erased prompt; {advice} with --secrets"),
                ));
            }
        }
        failures
    }

    /// Returns the files of the sessions `ids` other than the logs that were already searched.
    fn list_inventory_files(
        &self,
        graph: &SessionGraph,
        ids: &BTreeSet<String>,
        failures: &mut Vec<(PathBuf, String)>,
    ) -> Result<BTreeSet<PathBuf>> {
        let mut roots = vec![cache::get_legacy_cache_path(self.home), get_schedule_path(self.home)];
        for id in ids {
            roots.extend(graph.list_session_files(id).list_stored_paths()?);
        }
        let mut read_errors = Vec::new();
        let files =
            roots.iter().flat_map(|root| paths::list_files_recursively(root, &mut read_errors));
        let mut files: BTreeSet<_> =
            files.filter(|path| !self.examined_logs.contains(path)).collect();
        failures.extend(read_errors.into_iter().map(|(path, error)| (path, error.to_string())));
        files.extend(self.unverified_logs.iter().cloned());
        Ok(files)
    }

    fn report_failures(&mut self, failures: Vec<(PathBuf, String)>) {
        let build_outcome = |path: &Path, reason| {
            let error = Error::new(Cause::Refused, reason).with_context(path.display());
            build_skipped_outcome(self.home, path, error)
        };
        let outcome =
            failures.into_iter().map(|(path, reason)| build_outcome(&path, reason)).collect();
        self.outcome.merge_outcome(outcome);
    }
}

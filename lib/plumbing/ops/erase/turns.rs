//! Erases turns and steps from a session, from its copies and subagents, and from related files.

mod copies;
mod files;
mod proof;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::PathBuf,
    sync::Mutex,
};

use super::{
    EraseReceipt, configured_roots::report_unknown_roots, find_turn_number, stage_erased_log,
};
use crate::{
    edits::{
        erase::{
            copies::StartedObjects,
            log_eraser::{LogEraser, RedactionPlan},
            prompt_search::{self, PromptOccurrences, PromptSearch},
            redact_messages,
        },
        hide::{self, HideRequest},
        selection::Selection,
    },
    error::Result,
    events::{Event, ParseDepth},
    fs::get_current_time_ms,
    home::{
        Home, Session,
        inventory::{message_copies::MessageIds, temp_files::FileUsage},
        operations::OperationClass,
        session::SessionContext,
    },
    model::{
        History,
        turns::{Visibility, compute_visibilities},
    },
    ops::{EditOutcome, RecordSource, TransactionRunner},
    transaction::Transaction,
};

/// Hides and redacts the messages that `request` selects. An empty selection means all hidden ones.
/// Also returns the number of files that were searched for remaining copies.
pub fn erase_turns(
    runner: &TransactionRunner,
    session: &Session,
    request: &HideRequest,
) -> Result<(EditOutcome<EraseReceipt>, usize)> {
    let home = session.require_home()?;
    let mut job = runner.run_transaction(Some(home), |transaction| {
        let snapshot = transaction.read_snapshot()?;
        let graph = snapshot.read_graph()?;
        transaction.operation.add_change(
            OperationClass::Irreversible,
            format!("erased messages of {}", session.get_id()),
        );
        let mut job = EraseJob::new(home, request)?;
        let selection = Some(&request.selection).filter(|selection| !selection.is_empty());
        job.erase_from_log(transaction, session, &|_| selection.cloned(), false)
            .with_session_context(session)?;
        if !job.message_ids.is_empty() {
            job.outcome.merge_outcome(report_unknown_roots(home));
            job.erase_from_related_logs(transaction, graph, session)?;
            job.erase_external_text(transaction, graph)?;
        }
        Ok(job)
    })?;
    if job.message_ids.is_empty() {
        return Ok((job.outcome, 1));
    }
    // The erasure is stored, so an error from here on must not suppress its receipts.
    let result = runner.run_transaction(Some(home), |transaction| job.prove_erasure(transaction));
    let checked_file_count = result.map_err(|error| job.outcome.errors.push(error));
    Ok((job.outcome, checked_file_count.unwrap_or(0)))
}

/// What was redacted in one log.
struct ErasedLog {
    id: String,
    changed_seqs: Vec<u64>,
    /// The turns in which every conversation message is redacted.
    redacted_turns: Vec<u64>,
    started_objects: StartedObjects,
    prompt_occurrences: PromptOccurrences,
    /// The turn of each seq in `prompt_occurrences`.
    turns_by_seq: BTreeMap<u64, u64>,
}

struct EraseJob<'a> {
    home: &'a Home,
    request: &'a HideRequest,
    outcome: EditOutcome<EraseReceipt>,
    /// The ids of the erased messages of every log so far.
    message_ids: MessageIds,
    /// Those of `message_ids` that the named session inherited from its origin.
    inherited_ids: MessageIds,
    /// The time of the first erased message.
    first_time: i64,
    /// The plan for the named session, which recognizes quotations of its messages.
    named_plan: Option<RedactionPlan>,
    /// The erased prompts of the named session.
    prompt_search: PromptSearch,
    /// The files that the redacted events used.
    file_usage: Mutex<FileUsage>,
    erased_logs: BTreeMap<PathBuf, ErasedLog>,
    /// The logs that were searched for `message_ids`, or cannot contain them.
    examined_logs: HashSet<PathBuf>,
    /// Related logs in which a copy could not be identified by its id.
    unverified_logs: BTreeSet<PathBuf>,
    /// Whether a summary prevented the selection in some log, which must abort the whole erasure.
    is_selection_refused: bool,
}

impl<'a> EraseJob<'a> {
    fn new(home: &'a Home, request: &'a HideRequest) -> Result<Self> {
        Ok(Self {
            home,
            request,
            outcome: EditOutcome::default(),
            message_ids: MessageIds::default(),
            inherited_ids: MessageIds::default(),
            first_time: i64::MAX,
            named_plan: None,
            prompt_search: PromptSearch::new(BTreeSet::new())?,
            file_usage: Mutex::default(),
            erased_logs: BTreeMap::new(),
            examined_logs: HashSet::new(),
            unverified_logs: BTreeSet::new(),
            is_selection_refused: false,
        })
    }

    fn list_erased_session_ids(&self) -> BTreeSet<String> {
        self.erased_logs.values().map(|log| log.id.clone()).collect()
    }

    /// Erases the messages that `select_messages` returns, or all hidden ones for `None`. The first
    /// call must be for the named session.
    fn erase_from_log(
        &mut self,
        transaction: &mut Transaction,
        log: &Session,
        select_messages: &dyn Fn(&History) -> Option<Selection>,
        includes_descriptor: bool,
    ) -> Result<()> {
        let mut draft = transaction.open_log(log)?;
        draft.get_header().require_editable()?;
        let (history, revision) = draft.read_lenient(ParseDepth::Full, History::new)?;
        let selection = select_messages(&history);
        let selection_turns =
            match selection.as_ref().filter(|selection| !selection.tool_calls_only) {
                Some(selection) => selection.turns.resolve_turn_numbers(&history.turns)?,
                None => BTreeSet::new(),
            };
        let selected_ids = redact_messages::select_messages_to_redact(
            &history,
            selection.as_ref(),
            self.request.with_summary,
        )
        .inspect_err(|_| self.is_selection_refused = true)?;
        let nodes = || selected_ids.iter().map(|&id| &history.surface[id]);
        let turns = nodes().map(|node| history.turns.get_turn_number(node.turn_index)).collect();
        let visibilities = compute_visibilities(&history.surface);
        let unhidden_ids =
            selected_ids.iter().filter(|&&id| visibilities[id as usize] != Visibility::Hidden);
        let seqs = unhidden_ids.map(|&id| history.surface[id].seq).collect();
        let selection = Selection { seqs, ..Selection::default() };
        let request = HideRequest { selection, ..self.request.clone() };

        let mut plan = RedactionPlan::new(&history, &selected_ids);
        plan.copies.includes_descriptor = includes_descriptor;
        let titles = self.erased_logs.values().flat_map(|log| &log.started_objects.titles);
        plan.copies.erased_titles = titles.cloned().collect();
        if let Some(marker) = &history.catalog.squash_marker {
            // Its turns may have lost their messages, and still have the title or the todos.
            let origin = self.erased_logs.values().find(|erased| erased.id == marker.origin);
            let selected_turns = selection_turns.into_iter().filter(|_| self.named_plan.is_none());
            let origin_turns = origin.into_iter().flat_map(|origin| origin.redacted_turns.clone());
            plan.copies.fully_redacted_turns.extend(
                origin_turns.filter(|&turn| turn <= marker.last_turn).chain(selected_turns),
            );
            plan.copies.origin_objects =
                Some(origin.map_or_default(|origin| origin.started_objects.select_inherited()));
        }
        let (is_named, mut prompt_prefixes) = (self.named_plan.is_none(), BTreeSet::new());
        revision.read_events_at(&Vec::from_iter(nodes().map(|node| node.span)), |_, message| {
            plan.copies.record_message(message);
            prompt_prefixes.extend(prompt_search::list_prompt_prefixes(message));
            let id = message.get_message().get("id").get_string_bytes().into_owned();
            if is_named && message.seq < history.catalog.inherited_event_count {
                self.inherited_ids.insert(id.clone());
            }
            self.message_ids.insert(id);
            self.first_time = self.first_time.min(message.time.unwrap_or(0));
            Ok(())
        })?;
        if is_named {
            self.prompt_search = PromptSearch::new(prompt_prefixes)?;
        }
        let old_title = history.title.clone();
        drop(history);

        let record_usage = |event: &Event| self.file_usage.lock().unwrap().record_event(event);
        let (redactor, revision) = draft.read_strict(
            |header| LogEraser::new(header, &plan, &self.prompt_search, &record_usage),
            &LogEraser::predict_change,
        )?;
        let mut redaction = redactor.finish_redaction()?;
        revision.apply_splices(std::mem::take(&mut redaction.result.splices))?;

        // Hide the redacted messages: DSH would not reinject instructions that remain visible.
        let tombstones = hide::plan_hide(draft.read_history()?, &request, get_current_time_ms())?
            .tombstones
            .appended_lines;
        let validated_log = draft.append_and_validate(&tombstones[..])?;
        let history = validated_log.get_history();
        let seqs = redaction.prompt_occurrences.seqs_by_prompt.values();
        let turns_by_seq =
            seqs.filter_map(|&seq| Some((seq, find_turn_number(history, seq)?))).collect();
        let receipt = validated_log.is_changed().then(|| {
            let receipt = EraseReceipt::from_log(log, &redaction.result, history);
            let title = if transaction.is_dry_run() { old_title } else { receipt.title };
            EraseReceipt { turns: Some(turns), title, ..receipt }
        });
        stage_erased_log(transaction, log, validated_log)?;

        let source = RecordSource::with_home(self.home, &log.get_id(), Some(log));
        self.outcome.merge_outcome(EditOutcome::from_receipts(&source, receipt));
        let redacted_turns = plan.copies.fully_redacted_turns.iter().copied().collect();
        self.named_plan.get_or_insert(plan);
        let erased_log = ErasedLog {
            id: log.get_id(),
            changed_seqs: redaction.result.changed_seqs,
            redacted_turns,
            started_objects: redaction.started_objects,
            prompt_occurrences: redaction.prompt_occurrences,
            turns_by_seq,
        };
        self.erased_logs.insert(log.log_path.clone(), erased_log);
        Ok(())
    }
}

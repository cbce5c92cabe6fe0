//! Repairs a log in multiple passes, and moves events that cannot stay in it to new sessions.

pub(super) mod header_recovery;
pub(super) mod salvage;

use std::{
    collections::BTreeSet,
    io::{BufWriter, Write},
    mem,
};

use super::{Session, create_session::stage_new_session};
use crate::{
    codec::Span,
    edits::{
        renumber::{Renumberer, SeqMap},
        repair::{
            RepairChanges, RepairOptions, RepairPass, ValidationReport, appended_tombstones,
            attachments::AttachmentRepair,
            derived_session::{self, DerivedSessionWriter},
            presets,
        },
    },
    error::{Result, fail},
    events::{Header, ParseDepth},
    fs::get_current_time_ms,
    home::image_check,
    transaction::{Draft, Revision, Transaction, ValidatedLog},
    validation::{Code, Finding},
};

/// One pass can expose further corruption, but no real log needs this many passes.
const MAX_REPAIR_PASSES: usize = 40;

pub(super) struct RepairResult {
    pub log: ValidatedLog,
    /// Human-readable descriptions of the applied repairs.
    pub repair_notes: Vec<Finding>,
    pub derived_sessions: Vec<ValidatedLog>,
    /// Whether events were inserted or moved.
    pub is_renumbered: bool,
    /// The session's preset after the repair.
    pub preset: Option<String>,
    /// The finding for the images that could not be repaired.
    image_finding: Option<Finding>,
}

impl RepairResult {
    /// Returns the findings that remain in the log and its images.
    pub fn list_findings(&self) -> Vec<Finding> {
        self.log.list_findings().into_iter().chain(self.image_finding.clone()).collect()
    }
}

/// Repairs `draft`. Fails if any damage would remain.
pub(super) fn repair_log(draft: Draft, options: &RepairOptions) -> Result<RepairResult> {
    repair_and_hide(draft, options, BTreeSet::new())
}

/// Returns the changes for the images in `report`, or else a finding if any is still defective.
fn plan_image_repair(
    revision: &Revision,
    report: &ValidationReport,
    options: &RepairOptions,
) -> Result<(Option<RepairChanges>, Option<Finding>)> {
    let defects = match &options.attachment_directories[..] {
        [] => return Ok((None, None)),
        directories => image_check::find_image_defects(directories, &report.images),
    };
    if defects.is_empty() {
        return Ok((None, None));
    }
    let create_fold = |_| AttachmentRepair { defects: &defects, changes: RepairChanges::default() };
    let changes = revision.reread_log(ParseDepth::Full, create_fold)?.changes;
    let finding = image_check::build_finding(&report.history, &defects);
    Ok((Some(changes).filter(|changes| !changes.repair_notes.is_empty()), finding))
}

/// Like `repair_log`, and also hides the messages at `seqs_to_hide`.
fn repair_and_hide(
    mut draft: Draft,
    options: &RepairOptions,
    seqs_to_hide: BTreeSet<u64>,
) -> Result<RepairResult> {
    let (mut all_changes, mut derived_sessions) = (RepairChanges::default(), Vec::new());
    let (mut is_renumbered, mut preset, mut image_finding) = (false, None, None);
    let pending_tombstones = &mut all_changes.pending_tombstones;
    pending_tombstones.seqs_to_hide = seqs_to_hide;
    for _ in 0..MAX_REPAIR_PASSES {
        let (repair_pass, revision) =
            draft.read_lenient(ParseDepth::Full, |header| RepairPass::new(header, options))?;
        let (report, mut changes) = repair_pass.finish_pass(revision.get_layout())?;
        if changes.is_none() {
            (changes, image_finding) = plan_image_repair(&revision, &report, options)?;
        }
        let Some(mut changes) = changes else {
            let messages = report.rejected_messages.iter().map(|&(code, seq)| (seq, code));
            pending_tombstones.rejected_seqs = messages
                .filter(|(_, code)| matches!(code, Code::EmptyMessage | Code::EmptyReply))
                .collect();
            preset = report.preset;
            break;
        };
        for plan in changes.derived_sessions {
            let (header, spans) = (&report.history.header, &plan.excluded_spans);
            let derived_draft =
                derive_draft(&revision, header, spans, &|span| !spans.contains(&span))?;
            let hidden_seqs = &plan.seqs_to_hide | &pending_tombstones.seqs_to_hide;
            let result = repair_and_hide(derived_draft, options, hidden_seqs)?;
            derived_sessions.extend(result.derived_sessions.into_iter().chain([result.log]));
        }
        if !changes.insertions.is_empty() {
            let seq_map = SeqMap::new(mem::take(&mut changes.insertions), report.history.next_seq);
            let create_fold = |header| Renumberer::new(header, &seq_map, &options.ignored_types);
            changes.splices =
                revision.reread_log(ParseDepth::Full, create_fold)?.finish_splices()?;
            pending_tombstones.apply_seq_map(&seq_map);
            is_renumbered = true;
        }
        revision.rewrite_log(changes.splices)?;
        all_changes.repair_notes.extend(changes.repair_notes);
        pending_tombstones.repaired_seqs.extend(changes.pending_tombstones.repaired_seqs);
        pending_tombstones.seqs_to_hide.extend(changes.pending_tombstones.seqs_to_hide);
    }
    let (history, now) = (draft.read_history_lenient()?, get_current_time_ms());
    let mut appended = appended_tombstones::plan_appended_tombstones(
        history,
        &options.placeholder,
        now,
        &mut all_changes,
    );
    if let Some(new_preset) = options.preset.as_ref().filter(|_| options.preset != preset) {
        let seq = history.next_seq + memchr::memchr_iter(b'\n', &appended).count() as u64;
        appended.extend(presets::plan_preset_change(new_preset, seq, now, &mut all_changes));
        preset = Some(new_preset.clone());
    }
    let log = draft.append_and_validate_except(&appended[..], |_| true)?;
    let is_unrepaired = |finding: &Finding| {
        finding.prevents_resume() && !finding.is_unknown || finding.obscures_surface
    };
    if let Some(remaining) = log.list_findings().into_iter().find(is_unrepaired) {
        fail!(Refused, "cannot repair the log; this error would remain: {}", remaining.message);
    }
    // A later DSH may define unknown data so that the events after it are valid.
    if let Some(unknown) = log.list_findings().into_iter().find(|finding| finding.is_unknown)
        && !all_changes.repair_notes.iter().all(|(note, _)| is_independent_of_payloads(note.code))
    {
        fail!(Refused, "cannot repair events while unknown data remains: {}", unknown.message);
    }
    let annotate_finding = |(mut finding, count): (Finding, usize)| {
        let location = finding
            .seq
            .map(|seq| format!(", {} seq {seq}", if count > 1 { "first at" } else { "at" }));
        let count_suffix = (count > 1).then(|| format!(" ({count} times)"));
        finding.message += &(count_suffix.unwrap_or_default() + &location.unwrap_or_default());
        Finding { repairable: true, ..finding }
    };
    Ok(RepairResult {
        log,
        repair_notes: all_changes.repair_notes.into_iter().map(annotate_finding).collect(),
        derived_sessions,
        is_renumbered,
        preset,
        image_finding,
    })
}

/// Whether a finding with `code` holds regardless of what other events mean.
fn is_independent_of_payloads(code: Code) -> bool {
    use Code::*;
    matches!(code, BadHeader | HeaderFrame | ZeroTail | NoFinalNewline | TornTail)
        || matches!(code, BadLine | BadEnvelope | SeqGap | DroppedRows | UnknownType)
        || code == MissingPreset
}

/// Returns a draft of a new session with the lines that `should_keep` accepts. Its id is derived
/// from `id_seed`, which must differ for each selection of lines.
fn derive_draft(
    revision: &Revision,
    header: &Header,
    id_seed: impl std::fmt::Debug,
    should_keep: &(dyn Fn(Span) -> bool + Sync),
) -> Result<Draft> {
    let file = tempfile::tempfile()?;
    (&file).write_all(&derived_session::build_header_line(
        header,
        &derived_session::derive_session_id(header, id_seed),
    )?)?;
    revision
        .reread_log(ParseDepth::Full, |_| DerivedSessionWriter {
            output: BufWriter::new(&file),
            should_keep,
        })?
        .output
        .flush()?;
    Draft::from_text_file(file)
}

/// Stages a new session in the workspace of `origin`, unless an earlier run created it. Returns its id.
pub(super) fn stage_derived_session(
    transaction: &mut Transaction,
    origin: &Session,
    log: ValidatedLog,
) -> Result<String> {
    origin.require_home()?;
    let id = log.get_history().header.id.clone();
    let snapshot = transaction.read_snapshot()?;
    if snapshot.read_index()?.find_session(&id)?.is_some() {
        return Ok(id);
    }
    let workspace = snapshot
        .read_registry()
        .ok()
        .and_then(|registry| registry.list_entries().remove(origin.get_id().as_str())?.workspace);

    transaction.operation.sessions.insert(origin.get_id());
    stage_new_session(transaction, log, workspace).map(|_| id)
}

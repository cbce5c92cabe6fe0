//! Checks whether DSH would load a log, without running DSH, and repairs or salvages it.

mod advice;
mod presets;
mod trial;

use std::path::PathBuf;

use serde::Serialize;

use super::{
    Home, LogView, ReadPlan, RecordSource, Session, TransactionRunner,
    repair::{self, header_recovery, salvage},
};
pub use crate::{edits::repair::RepairOptions, validation::Finding};
use crate::{
    error::{Cause, Error, Result, fail},
    events::{ParseDepth, reader::FoldResult},
    fs::paths,
    home::{
        image_check,
        index::SessionIndex,
        layout_check,
        operations::{OperationClass, UndoAction},
        session::SessionContext,
        sqlite_store,
    },
    model::{History, turns::compute_visibilities},
    transaction::{BackupPolicy, Transaction, ValidatedLog},
    validation::{Checker, Code, container::MOVE_ADVICE},
};

#[derive(Default, Serialize)]
pub struct CheckReport {
    pub ok: bool,
    pub findings: Vec<Finding>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub repaired: Vec<Finding>,
    #[serde(rename = "saved", skip_serializing_if = "Option::is_none")]
    pub backup_path: Option<String>,
    /// The ids of new sessions.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub created: Vec<String>,
    /// The number of turns that a salvage kept.
    #[serde(rename = "keptTurns", skip_serializing_if = "Option::is_none")]
    pub turn_count: Option<usize>,
    /// What a salvage changed in the new session.
    #[serde(rename = "salvaged", skip_serializing_if = "Vec::is_empty")]
    pub salvage_notes: Vec<Finding>,
    /// Why a repair is not possible.
    #[serde(rename = "repairError", skip_serializing_if = "Option::is_none")]
    pub repair_error: Option<String>,
    #[serde(skip)]
    pub title: Option<String>,
    /// Whether `title` was generated from a hidden prompt.
    #[serde(skip)]
    pub is_title_hidden: bool,
    /// Whether the log has no readable header.
    #[serde(skip)]
    pub(super) is_header_lost: bool,
    /// Whether the session has a preset, and DSH has not reported which presets exist.
    #[serde(skip)]
    pub(super) is_preset_unverified: bool,
}

pub fn build_read_plan() -> ReadPlan<'static, Checker> {
    ReadPlan::new(ParseDepth::Full, Checker::new)
}

/// If `index` is given, also reports rows and parent ids that reference missing sessions.
pub fn check_log(
    view: Result<LogView<Checker>>,
    session: Option<&Session>,
    index: Option<&SessionIndex>,
) -> (RecordSource, CheckReport) {
    let view = match view {
        Ok(view) => view,
        Err(error) => return build_unreadable_report(session, error),
    };
    let FoldResult { fold: checker, layout, .. } = &view.result;
    let (history, home) = (&checker.history, session.and_then(Session::get_home));
    let mut findings = checker.list_findings(layout);
    // Only a log whose last request failed is read again, to search its text for the cause.
    if let Some(session) =
        session.filter(|session| checker.is_request_rejected() && session.log_path.is_file())
        && let Ok(scanner) = session
            .fold_log(ParseDepth::Full, |header| Checker::new(header).with_special_token_scan())
    {
        let tokens = scanner
            .list_findings(layout)
            .into_iter()
            .find(|finding| finding.code == Code::SpecialToken);
        let failing_index = findings.iter().position(|finding| finding.code == Code::Failing);
        let index = failing_index.unwrap_or(findings.len());
        findings.splice(index..index, tokens);
    }
    let (preset, images) = (checker.get_preset(), checker.list_sent_images());
    if let Some(home) = home.filter(|_| !images.is_empty()) {
        let defects = image_check::find_image_defects(&[home.get_attachments_directory()], &images);
        findings.extend(image_check::build_finding(history, &defects));
    }
    findings.extend(check_against_home(
        session,
        history,
        preset.as_deref(),
        layout.is_compressed,
        index,
    ));
    let mut report = CheckReport::from_findings(findings);
    report.is_preset_unverified = preset.is_some() && home.and_then(Home::find_presets).is_none();
    if !report.findings.is_empty() {
        report.title = history.title.clone();
        report.is_title_hidden =
            history.has_hidden_title_source(&compute_visibilities(&history.surface));
    }
    (view.get_source(), report)
}

fn check_against_home(
    session: Option<&Session>,
    history: &History,
    preset: Option<&str>,
    compressed: bool,
    index: Option<&SessionIndex>,
) -> Vec<Finding> {
    let Some(session) = session.filter(|session| session.get_home().is_some()) else {
        return Vec::new();
    };
    if sqlite_store::is_frozen(session) {
        return vec![Finding::new(Code::SqliteBacked, sqlite_store::FROZEN_LOG_MESSAGE)];
    }
    let misplacement = layout_check::check_log_location(session, &history.header, compressed);
    let dangling_references =
        index.into_iter().flat_map(|index| layout_check::find_dangling_references(index, history));
    misplacement
        .into_iter()
        .chain(layout_check::check_cwd_exists(&history.header))
        .chain(
            session
                .get_home()
                .zip(preset)
                .and_then(|(home, preset)| presets::check_preset(home, preset)),
        )
        .chain(dangling_references)
        .collect()
}

fn build_unreadable_report(session: Option<&Session>, error: Error) -> (RecordSource, CheckReport) {
    let code = match error.cause {
        Cause::TooNew => Code::FutureVersion,
        Cause::Limit => Code::OverLimit,
        Cause::Refused => Code::BadHeader,
        _ => Code::Unreadable,
    };
    let header_id = session
        .filter(|session| session.log_path.is_file())
        .and_then(|session| session.read_header().ok())
        .map(|header| header.id);
    let id = header_id
        .or_else(|| session.filter(|session| session.get_home().is_some()).map(Session::get_id));
    let report = CheckReport::from_findings(vec![Finding::new(code, error.message)]);
    (
        RecordSource { session: id, ..RecordSource::new("", session) },
        CheckReport { is_header_lost: code == Code::BadHeader, ..report },
    )
}

impl CheckReport {
    pub(super) fn from_findings(mut findings: Vec<Finding>) -> Self {
        findings.sort_by_key(|finding| !finding.is_error());
        for finding in &mut findings {
            finding.suggestion.get_or_insert_with(|| get_advice(finding.code).into());
        }
        let prevents_load =
            |finding: &Finding| finding.is_error() && finding.code != Code::BadAttachment;
        Self { ok: !findings.iter().any(prevents_load), findings, ..Self::default() }
    }

    /// Whether DSH can open the session with its complete conversation, and run another turn.
    pub fn can_continue(&self) -> bool {
        !self.findings.iter().any(Finding::prevents_next_turn)
    }

    /// Repairs `session` and returns the report for the result. Updates `source` if the log moves.
    pub fn repair_session(
        mut self,
        editor: &TransactionRunner,
        session: &Session,
        index: Option<&SessionIndex>,
        options: &RepairOptions,
        source: &mut RecordSource,
    ) -> Result<Self> {
        let options = &self.select_options(session, options, index.is_none());
        presets::require_preset(session, options)?;
        // Run a trial repair first, so that an unrepairable log is never locked.
        let trial = self.run_trial_repair(session, options);
        let repairs_image = (self.findings.iter())
            .any(|finding| finding.code == Code::BadAttachment && finding.repairable);
        let trial = trial.filter(|trial| repairs_image || !trial.repair_notes.is_empty());
        // A host cannot apply these changes to a session that it has open.
        let needs_release =
            trial.as_ref().is_some_and(|trial| trial.is_renumbered || options.preset.is_some());
        let repairs_log = trial.is_some();
        drop(trial);
        if !repairs_log && !self.findings.iter().any(|finding| finding.repairable) {
            return Ok(self);
        }
        let (mut report, session) = editor.run_transaction(session.get_home(), |transaction| {
            self.plan_repair(
                transaction,
                session,
                index,
                repairs_log.then_some(options),
                needs_release,
            )
        })?;
        if !editor.dry_run {
            source.log = Some(paths::format_path(&session.log_path));
        }
        advice::add_commands(&mut report.findings, &session, options);
        Ok(Self { title: self.title, is_title_hidden: self.is_title_hidden, ..report })
    }

    /// `options` is `None` if the events need no repair.
    fn plan_repair(
        &self,
        transaction: &mut Transaction,
        session: &Session,
        index: Option<&SessionIndex>,
        options: Option<&RepairOptions>,
        needs_release: bool,
    ) -> Result<(Self, Session)> {
        let mut moved_session = session.clone();
        let directory = match session.get_home() {
            Some(_) => find_expected_directory(session, transaction.read_snapshot()?.read_index()?),
            None => None,
        };
        let (mut repaired, mut created) = (Vec::new(), Vec::new());
        let draft = if self.is_header_lost {
            repaired.push(Finding {
                repairable: true,
                ..Finding::new(Code::BadHeader, "rebuilt the header")
            });
            transaction.open_rebuilt_log(session, header_recovery::rebuild_log)?
        } else if directory.is_some() || needs_release {
            transaction.open_log_for_move(session)?
        } else {
            transaction.open_log(session)?
        };
        let (log, mut findings, preset) = if let Some(options) = options {
            let repair_result = repair::repair_log(draft, options).with_session_context(session)?;
            let findings = repair_result.list_findings();
            if session.get_home().is_some() {
                repaired.extend(stage_attachment_restore(transaction, &repair_result.log)?);
            }
            for derived_session in repair_result.derived_sessions {
                created.push(repair::stage_derived_session(transaction, session, derived_session)?);
            }
            repaired.extend(repair_result.repair_notes);
            (repair_result.log, findings, repair_result.preset)
        } else {
            let log = draft.validate_lenient()?;
            let is_external = |finding: &&Finding| {
                matches!(finding.code, Code::BadAttachment | Code::MissingPreset)
            };
            let external_findings = self
                .findings
                .iter()
                .filter(is_external)
                .map(|finding| Finding { suggestion: None, ..finding.clone() });
            let findings = log.list_findings().into_iter().chain(external_findings).collect();
            (log, findings, None)
        };
        if let Some(directory) = &directory {
            moved_session.log_path = directory.join(paths::get_file_name(&session.log_path));
            let message = format!(
                "moved its directory to {}",
                paths::get_file_name(paths::get_parent(directory))
            );
            repaired.push(Finding { repairable: true, ..Finding::new(Code::Misplaced, message) });
        }
        findings.extend(check_against_home(
            Some(&moved_session),
            log.get_history(),
            preset.as_deref(),
            log.is_compressed(),
            index,
        ));
        let (id, is_changed) = (session.get_id(), log.is_changed());
        if is_changed {
            let undo_action = transaction.build_restore_log_action(session);
            transaction.operation.add_reversible_change(format!("repaired {id}"), [undo_action]);
        }
        let backup_path = match directory {
            Some(directory) => {
                let project = paths::get_file_name(paths::get_parent(session.get_directory()));
                transaction.operation.add_reversible_change(
                    format!("moved the directory of {id}"),
                    [UndoAction::MoveDirectory { session: id, project }],
                );
                transaction.stage_move_session(session, directory, is_changed.then_some(log))?;
                is_changed.then(|| transaction.stage_backup(session)).flatten()
            }
            None => transaction.stage_store_log(session, log, BackupPolicy::Always)?,
        };
        let backup_path = backup_path.as_deref().map(paths::format_path);
        Ok((
            Self { repaired, backup_path, created, ..Self::from_findings(findings) },
            moved_session,
        ))
    }

    /// Copies the longest valid prefix into a new session. Does not modify `session`.
    pub fn salvage_session(
        mut self,
        editor: &TransactionRunner,
        session: &Session,
        options: &RepairOptions,
    ) -> Result<Self> {
        let options = &self.select_options(session, options, true);
        presets::require_preset(session, options)?;
        let is_in_log =
            |finding: &&Finding| !matches!(finding.code, Code::MissingCwd | Code::MissingPreset);
        if !self.findings.iter().filter(is_in_log).any(Finding::prevents_next_turn) {
            fail!(Refused, "nothing to salvage: DSH would load the entire log");
        }
        (self.created, self.turn_count, self.salvage_notes) =
            editor.run_transaction(session.get_home(), |transaction| {
                let result = salvage::salvage_log(session, options)?;
                let home_and_preset = session.get_home().zip(result.preset.as_deref());
                if let Some(finding) =
                    home_and_preset.and_then(|(home, preset)| presets::check_preset(home, preset))
                {
                    fail!(Refused, "{}; pass --preset to select another", finding.message);
                }
                let turn_count = salvage::count_turns(result.log.get_history());
                let id = repair::stage_derived_session(transaction, session, result.log)?;
                Ok((vec![id], Some(turn_count), result.repair_notes))
            })?;
        self.findings.iter_mut().for_each(|finding| finding.suggestion = None);
        Ok(self)
    }
}

/// Stages the return of the attachments of `log` from the trash. Returns a note if there are any.
fn stage_attachment_restore(
    transaction: &mut Transaction,
    log: &ValidatedLog,
) -> Result<Option<Finding>> {
    let restored_count = transaction.stage_restore_referenced_attachments(log)?;
    Ok((restored_count > 0).then(|| {
        let message = format!("restored {restored_count} of the attachments from the trash");
        transaction.operation.add_change(OperationClass::Maintenance, &message);
        Finding { repairable: true, ..Finding::new(Code::BadAttachment, message) }
    }))
}

/// Returns the expected directory of `session`, if it is elsewhere and can safely move there.
fn find_expected_directory(session: &Session, index: &SessionIndex) -> Option<PathBuf> {
    let header = session.read_header().ok()?;
    let home = session.get_home().filter(|_| session.get_id() == header.id)?;
    let directory = home.get_session_directory(header.cwd.as_deref(), &header.id);
    let is_unique = || index.find_session(&header.id).is_ok();
    (!paths::is_same_path(&directory, session.get_directory()) && is_unique()).then_some(directory)
}

fn get_advice(code: Code) -> &'static str {
    use Code::*;
    match code {
        Unreadable => "Check the file's owner and mode, and the disk",
        FutureVersion => "Upgrade dsh-plumbing",
        BadHeader => "Restore the file from a backup, or move its directory out of the tree",
        UnknownType => {
            "If your DSH opens the session, upgrade dsh-plumbing. If not, mark the type as ignorable"
        }
        UnknownSchema => {
            "If your DSH opens the session, upgrade dsh-plumbing. If not, remove what is unknown"
        }
        RequiresNewerDsh => "Open the session with that release of DSH or a later one",
        SqliteBacked => "Use DSH itself to read or change the session",
        Misplaced | Stray => "Move it out of the sessions tree",
        MissingCwd => MOVE_ADVICE,
        MissingPreset => "Install that preset, or select another",
        BadAttachment => "Check the owner and mode of the attachments directory",
        StaleRow => "Remove the child's row",
        Orphan => "Delete the subagent",
        TornTail => "DSH repairs this on its next write",
        OverdrawnMeter => "dsh-fsck --repair lowers the price rows once no error remains",
        QueuedInput => {
            "Remove the prompts that should not run from the queue in DSH. To print them"
        }
        Failing => "If the error recurs, inspect the turn",
        EmptyMessage | LoneSurrogate => "If a provider rejects it, dsh-fsck --repair repairs it",
        _ => advice::SALVAGE_ADVICE,
    }
}

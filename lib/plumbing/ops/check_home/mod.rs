//! Checks and repairs what makes DSH fail outside a session's own log: the workspace and schedule
//! files, and log files that are duplicated or misnamed. It runs before the logs are checked.

mod branch_subagents;
mod edit_transfer;
mod layout_findings;
mod log_merge;
mod log_outline;
mod merge_steps;
mod registry_files;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
};

use log_merge::SessionCopies;

use super::{
    Home, RecordSource, Session, TransactionRunner,
    check::{CheckReport, RepairOptions},
    log_input::Input,
};
use crate::{
    error::Result,
    events::Header,
    fs::paths,
    home::{
        index::SessionIndex,
        log_files::{self, Defect, LogFile, LogFiles},
        registry::{Registry, RegistryEntries},
        registry_schema::RegistryKind,
        session::LogLocation,
    },
    validation::{Code, Finding},
};

/// Receives the report of each file that is not the log of a checked session, and each error.
pub type ReportCallback<'a> = &'a mut dyn FnMut(Result<(RecordSource, CheckReport)>) -> Result<()>;

/// The part of one home that a command checks.
struct HomeScope<'a> {
    home: &'a Home,
    logs: LogFiles,
    /// `None` selects every session.
    selected_ids: Option<BTreeSet<String>>,
    options: &'a RepairOptions,
}

impl HomeScope<'_> {
    fn is_selected(&self, id: &str) -> bool {
        self.selected_ids.as_ref().is_none_or(|ids| ids.contains(id))
    }

    fn find_header(&self, id: &str) -> Option<&Header> {
        self.logs.files_by_id.get(id)?.iter().find_map(|file| file.header.as_ref())
    }

    /// Returns the command line that repairs the home for session `id`, or for the selection.
    fn format_repair_command(&self, id: Option<&str>) -> String {
        let is_shell_word = |id: &&str| {
            id.starts_with(char::is_alphanumeric)
                && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        };
        let selected_id =
            self.selected_ids.as_ref().and_then(|ids| ids.first()).map(String::as_str);
        let operand = id.filter(|id| self.is_selected(id)).or(selected_id).filter(is_shell_word);
        self.home.format_command(&format!("dsh-fsck --repair {}", operand.unwrap_or("--all")))
    }

    fn build_file_source(&self, path: &Path) -> RecordSource {
        RecordSource { log: Some(paths::format_path(path)), ..RecordSource::from_home(self.home) }
    }
}

/// Returns `cwd` as a workspace stores it.
fn resolve_cwd(cwd: &str) -> String {
    paths::format_path(&paths::resolve_symlinks(Path::new(cwd)))
}

fn build_repair_note(code: Code, message: String) -> Finding {
    Finding { repairable: true, ..Finding::new(code, message) }
}

/// The results that belong in the report of a session's log.
#[derive(Default)]
struct SessionNotes {
    report: CheckReport,
    /// Whether the log's `misplaced` finding is superseded.
    has_checked_location: bool,
}

pub struct HomeChecker<'a> {
    /// `None` unless the command repairs.
    runner: Option<&'a TransactionRunner>,
    options: &'a RepairOptions,
    notes_by_log: HashMap<PathBuf, SessionNotes>,
}

impl<'a> HomeChecker<'a> {
    pub fn new(runner: Option<&'a TransactionRunner>, options: &'a RepairOptions) -> Self {
        Self { runner, options, notes_by_log: HashMap::new() }
    }

    /// Checks `entire_home`, or else the homes of `inputs`. Returns the logs to check: one for each
    /// selected session, and those that keep DSH from listing it.
    pub fn check_homes(
        &mut self,
        mut inputs: Vec<Input>,
        entire_home: Option<&Home>,
        report: ReportCallback,
    ) -> Result<Vec<Input>> {
        let stored_sessions = inputs.iter().filter_map(Input::get_stored_session);
        let homes = stored_sessions.filter_map(Session::get_home).chain(entire_home);
        for home in homes.cloned().collect::<BTreeSet<_>>() {
            self.runner.map_or(Ok(()), |runner| runner.recover_home(&home))?;
            let logs = LogFiles::scan_home(&SessionIndex::scan_home(&home)?);
            let files = logs.files_by_id.iter().flat_map(|(id, files)| {
                files.iter().map(move |file| (file.path.clone(), id.clone()))
            });
            let ids_by_path: HashMap<_, _> = files.collect();
            let find_id = |input: &Input| {
                let session = input.session.as_ref()?;
                // The completion of an interrupted repair may have moved the log.
                let is_moved = || {
                    session.get_home() == Some(&home)
                        && !paths::has_directory_entry(&session.log_path)
                };
                ids_by_path
                    .get(&session.log_path)
                    .cloned()
                    .or_else(|| is_moved().then(|| session.get_id()))
            };
            let selected_ids =
                entire_home.is_none().then(|| inputs.iter().filter_map(find_id).collect());
            let scope = HomeScope { home: &home, logs, selected_ids, options: self.options };
            let mut log_paths = self.check_home(&scope, report)?;
            let build_input = |log_path| {
                Input::new(
                    Some(Session { log_path, location: LogLocation::Home(home.clone()) }),
                    true,
                )
            };
            let replace_input = |input: Input| match find_id(&input) {
                Some(id) => log_paths.remove(&id).map(build_input),
                None => Some(input),
            };
            inputs = inputs.into_iter().filter_map(replace_input).collect();
            inputs.extend(log_paths.into_values().map(build_input));
        }
        Ok(inputs)
    }

    /// Returns the log to check for each session id.
    fn check_home(
        &mut self,
        scope: &HomeScope,
        report: ReportCallback,
    ) -> Result<BTreeMap<String, PathBuf>> {
        let mut membership_reports = HashMap::new();
        for kind in RegistryKind::ALL {
            membership_reports.extend(self.check_registry(scope, kind, report)?);
        }
        let mut log_paths = BTreeMap::new();
        let has_conflicts =
            scope.logs.files_by_id.values().any(|files| layout_findings::needs_merge(files));
        let registry = has_conflicts.then(|| Registry::read_from_home(scope.home).ok()).flatten();
        let entries_by_id = registry.as_ref().map_or_default(Registry::list_entries);
        for (id, files) in &scope.logs.files_by_id {
            if !scope.is_selected(id) && !layout_findings::affects_other_sessions(files) {
                continue;
            }
            let log_path = match layout_findings::needs_merge(files) {
                true => self.check_copies(scope, id, entries_by_id.get(id.as_str()), report)?,
                false => Some(files[0].path.clone()),
            };
            let Some(log_path) = log_path else { continue };
            if let Some(CheckReport { findings, repaired, .. }) = membership_reports.remove(id) {
                let notes = &mut self.notes_by_log.entry(log_path.clone()).or_default().report;
                notes.findings.extend(findings);
                notes.repaired.extend(repaired);
            }
            log_paths.insert(id.clone(), log_path);
        }
        Ok(log_paths)
    }

    /// Returns a report for each session that its workspace did not list.
    fn check_registry(
        &self,
        scope: &HomeScope,
        kind: RegistryKind,
        report: ReportCallback,
    ) -> Result<HashMap<String, CheckReport>> {
        let mut result = registry_files::check_registry_file(scope, kind);
        result.repaired.clear();
        if let Some(runner) = self.runner.filter(|_| result.is_repairable()) {
            match runner.run_transaction(Some(scope.home), |transaction| {
                registry_files::stage_registry_repair(transaction, scope, kind)
            }) {
                Ok(repair_result) => result = repair_result,
                Err(error) => return report(Err(error)).map(|()| HashMap::new()),
            }
        }
        if !result.findings.is_empty() || !result.repaired.is_empty() {
            let backup_path = result.saved_path.as_deref().map(paths::format_path);
            let check = CheckReport {
                repaired: result.repaired,
                backup_path,
                ..CheckReport::from_findings(result.findings)
            };
            report(Ok((scope.build_file_source(&kind.get_path(scope.home)), check)))?;
        }
        let build_report = |(id, path): (String, String)| {
            let mut check = CheckReport::default();
            if result.has_added_sessions {
                let message = format!("added it to the workspace of {path}");
                check.repaired.push(build_repair_note(Code::NotInWorkspace, message));
            } else {
                let message =
                    format!("the workspace of {path} does not list it, so the sidebar omits it");
                let suggestion = Some(scope.format_repair_command(Some(&id)));
                check.findings.push(Finding {
                    suggestion,
                    ..build_repair_note(Code::NotInWorkspace, message)
                });
            }
            (id, check)
        };
        Ok(result.unlisted_sessions.into_iter().map(build_report).collect())
    }

    /// Checks or merges the files of session `id`. Returns its log, if DSH would look at one.
    fn check_copies(
        &mut self,
        scope: &HomeScope,
        id: &str,
        entries: Option<&RegistryEntries>,
        report: ReportCallback,
    ) -> Result<Option<PathBuf>> {
        let (home, files) = (scope.home, &scope.logs.files_by_id[id]);
        let listed_directory = entries.and_then(|entries| entries.workspace.as_deref());
        let read_copies = || SessionCopies::read(home, id, files, scope.logs.is_compressed);
        let copies = read_copies();
        // A trial merge comes first, so that an unrepairable session is never locked.
        let refusal = copies.plan_merge(listed_directory, scope.options).err();
        let is_opened_by_dsh = |file: &&LogFile| {
            log_files::get_generation(&file.path).is_some()
                && file.defect != Some(Defect::InProjectDirectory)
        };
        let mut log_path = files.iter().find(is_opened_by_dsh).map(|file| file.path.clone());
        let mut outcomes = None;
        if let Some(runner) = self.runner.filter(|_| refusal.is_none()) {
            let result = runner.run_transaction(Some(home), |transaction| {
                transaction.read_snapshot()?;
                for file in files.iter().filter(is_opened_by_dsh) {
                    transaction.lock_session(&file.build_session(home))?;
                }
                let copies = read_copies();
                let plan = copies.plan_merge(listed_directory, scope.options)?;
                Ok((plan.get_log_path(), copies.stage_merge(transaction, plan, listed_directory)?))
            });
            match result {
                Ok((new_log_path, file_outcomes)) => {
                    // A dry run checks the old log, unless the repair discards it as unreadable.
                    let is_readable = |path: &PathBuf| {
                        files.iter().any(|file| file.path == *path && file.header.is_some())
                    };
                    log_path =
                        if runner.dry_run { log_path.filter(is_readable) } else { new_log_path };
                    outcomes = Some(file_outcomes);
                }
                Err(error) => return report(Err(error)).map(|()| None),
            }
        }
        for (index, file) in files.iter().enumerate() {
            let finding = layout_findings::build_finding(&copies, index);
            let code = finding.as_ref().map_or(Code::DuplicateLog, |finding| finding.code);
            let check = match (outcomes.as_mut().map(|outcomes| outcomes[index].take()), finding) {
                (Some(Some(outcome)), _) => CheckReport {
                    repaired: vec![build_repair_note(code, outcome.summary)],
                    backup_path: outcome.saved_path.as_deref().map(paths::format_path),
                    created: outcome.created_id.into_iter().collect(),
                    ..CheckReport::from_findings(Vec::new())
                },
                (None, Some(finding)) => {
                    let suggestion = Some(match &refusal {
                        Some(error) => format!("It cannot be repaired: {error}"),
                        None => scope.format_repair_command(Some(id)),
                    });
                    CheckReport::from_findings(vec![Finding {
                        repairable: refusal.is_none(),
                        suggestion,
                        ..finding
                    }])
                }
                _ => continue,
            };
            match log_path.as_ref().filter(|&path| *path == file.path || files.len() == 1) {
                Some(path) => self.notes_by_log.entry(path.clone()).or_default().report = check,
                None => report(Ok((scope.build_file_source(&file.path), check)))?,
            }
        }
        if let Some(path) = &log_path {
            self.notes_by_log.entry(path.clone()).or_default().has_checked_location = true;
        }
        Ok(log_path)
    }

    /// Adds what the home's check has found or repaired to `check`, the report for `session`.
    pub fn extend_report(&mut self, session: Option<&Session>, check: &mut CheckReport) {
        let Some(notes) = session.and_then(|session| self.notes_by_log.remove(&session.log_path))
        else {
            return;
        };
        let CheckReport { mut findings, repaired, backup_path, created, .. } = notes.report;
        let is_current =
            |finding: &Finding| finding.code != Code::Misplaced || !notes.has_checked_location;
        findings.splice(..0, check.findings.drain(..).filter(is_current));
        CheckReport { ok: check.ok, findings: check.findings, .. } =
            CheckReport::from_findings(findings);
        check.repaired.splice(..0, repaired);
        check.created.extend(created);
        check.backup_path = backup_path.or(check.backup_path.take());
    }
}

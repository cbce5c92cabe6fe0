//! Finds out which findings are repairable, by running a repair and discarding its result.

use super::{CheckReport, Finding, RepairOptions, advice, find_expected_directory};
use crate::{
    home::{Home, Session, attachments, index::SessionIndex},
    ops::repair::{self, RepairResult, header_recovery},
    transaction::Draft,
    validation::Code,
};

impl CheckReport {
    fn should_attempt_repair(&self, options: &RepairOptions) -> bool {
        use Code::*;
        let is_unrepairable = |finding: &Finding| {
            matches!(finding.code, SqliteBacked | Unreadable | FutureVersion | OverLimit | BadFrame)
        };
        let is_in_log = |finding: &Finding| match finding.code {
            LoneSurrogate => finding.blocks_next_turn,
            Misplaced | StaleRow | Orphan | MissingCwd | MissingPreset => false,
            Failing | QueuedInput | RequiresNewerDsh => false,
            _ => true,
        };
        !self.findings.iter().any(is_unrepairable)
            && (options.preset.is_some() || self.findings.iter().any(is_in_log))
    }

    /// Returns `options` for `session`. The preset applies only if the current one is missing, or
    /// if that is unknown and the user named the session.
    pub(super) fn select_options(
        &self,
        session: &Session,
        options: &RepairOptions,
        is_named: bool,
    ) -> RepairOptions {
        let needs_preset = is_named && self.is_preset_unverified
            || self.findings.iter().any(|finding| finding.code == Code::MissingPreset);
        let home = session.get_home();
        // A repair restores an image from the trash, so it must not count as missing.
        let trashed_directories = (home.filter(|_| !self.findings.is_empty()))
            .map_or_default(|home| attachments::list_trashed_directories(home).unwrap_or_default());
        let home_directory = home.map(Home::get_attachments_directory);
        RepairOptions {
            preset: options.preset.clone().filter(|_| needs_preset),
            attachment_directories: home_directory.into_iter().chain(trashed_directories).collect(),
            ..options.clone()
        }
    }

    /// Sets `repairable` and the advice on each finding, without changing the log.
    pub fn mark_repairable_findings(&mut self, session: &Session, options: &RepairOptions) {
        if !self.findings.is_empty() {
            self.run_trial_repair(session, &self.select_options(session, options, false));
        }
    }

    /// Returns the result of a repair that is not stored, if one is possible.
    pub(super) fn run_trial_repair(
        &mut self,
        session: &Session,
        options: &RepairOptions,
    ) -> Option<RepairResult> {
        let open_draft = || match self.is_header_lost {
            true => Draft::from_text_file(header_recovery::rebuild_log(session)?),
            false => Draft::open_preview(session),
        };
        let result =
            self.should_attempt_repair(options).then(|| repair::repair_log(open_draft()?, options));
        let result = result.and_then(|result| {
            result.map_err(|error| self.repair_error = Some(error.message)).ok()
        });
        let remaining_findings = result.as_ref().map(RepairResult::list_findings);
        for finding in &mut self.findings {
            finding.repairable = match finding.code {
                Code::Misplaced => session
                    .get_home()
                    .and_then(|home| SessionIndex::scan_home(home).ok())
                    .is_some_and(|index| find_expected_directory(session, &index).is_some()),
                Code::StaleRow
                | Code::Orphan
                | Code::MissingCwd
                | Code::Failing
                | Code::RequiresNewerDsh
                | Code::SqliteBacked => false,
                Code::MissingPreset => result.is_some() && options.preset.is_some(),
                code => remaining_findings.as_ref().is_some_and(|remaining_findings| {
                    remaining_findings.iter().all(|other| {
                        other.code != code || finding.is_unknown && other.seq != finding.seq
                    })
                }),
            };
        }
        advice::add_commands(&mut self.findings, session, options);
        result
    }
}

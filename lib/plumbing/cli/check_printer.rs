//! The text form of dsh-fsck's reports.

use super::{CommandContext, format};
use crate::ops::{
    RecordSource,
    check::{CheckReport, Finding},
};

/// The totals of `dsh-fsck --all`.
#[derive(Default)]
pub struct CheckCounts {
    session_count: usize,
    finding_count: usize,
    blocked_count: usize,
    repaired_count: usize,
}

impl CheckCounts {
    pub fn add_report(&mut self, source: &RecordSource, check: &CheckReport) {
        self.session_count += usize::from(source.session.is_some());
        self.finding_count += check.findings.len();
        self.blocked_count += usize::from(source.session.is_some() && !check.can_continue());
        self.repaired_count += usize::from(!check.repaired.is_empty());
    }

    pub fn format_summary(&self, context: &CommandContext) -> String {
        let mut summary = format!(
            "Checked {}: {}",
            format::format_count(self.session_count, "session"),
            format::format_count(self.finding_count, "finding")
        );
        if self.repaired_count > 0 {
            let verb = context.get_run_mode().select_text("repaired", "would repair");
            summary += &format!(", {verb} {}", self.repaired_count);
        }
        if self.blocked_count > 0 {
            summary += &format!(", {} cannot be continued", self.blocked_count);
        }
        summary + "."
    }
}

/// Returns no lines for a session that `--all` selected and that has nothing to report.
pub fn format_check(
    context: &CommandContext,
    source: &RecordSource,
    check: &CheckReport,
) -> Vec<String> {
    let (run_mode, is_all) = (context.get_run_mode(), context.flags.all_sessions);
    if is_all && check.findings.is_empty() && check.repaired.is_empty() {
        return Vec::new();
    }
    let status = match check.ok {
        true if !check.can_continue() => "DSH would load this log, but cannot continue it",
        true if check.repaired.is_empty() => "ok",
        true => run_mode.select_text("ok", "would be ok"),
        false if !check.findings.iter().any(Finding::is_damage) => "no damage, but unknown data",
        false if source.session.is_none() => "DSH would refuse this file",
        false => "DSH would refuse this log",
    };
    let title = (check.title.as_ref())
        .filter(|_| is_all && !(check.is_title_hidden && context.omits_hidden_text()))
        .map_or_default(|title| format!(" ({title:.60})"));
    let format_finding = |label: &str, finding: &Finding| {
        format!("  {label} {}: {}", format::format_value(finding.code), finding.message)
    };
    let mut lines = vec![format!("{}{title}: {status}", source.get_display_name())];
    let label = run_mode.select_text("repaired", "would repair");
    lines.extend(check.repaired.iter().map(|finding| format_finding(label, finding)));
    for finding in &check.findings {
        lines.push(format_finding(&format::format_value(finding.severity), finding));
        lines.extend(finding.hint.iter().map(|hint| format!("    {hint}:")));
        lines.extend(finding.suggestion.iter().map(|suggestion| format!("    {suggestion}")));
    }
    lines.extend(check.repair_error.iter().map(|error| format!("  {error}")));
    let turns = check
        .turn_count
        .map_or_default(|count| format!(" with {}", format::format_count(count, "turn")));
    let verb = run_mode.select_text("created", "would create");
    lines.extend(check.created.iter().map(|id| format!("  {verb} the session {id}{turns}")));
    lines.extend(
        check.salvage_notes.iter().map(|finding| format_finding("  in the copy,", finding)),
    );
    lines.extend(check.backup_path.iter().map(|path| format!("  the old log is saved in {path}")));
    lines
}

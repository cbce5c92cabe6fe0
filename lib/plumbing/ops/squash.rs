//! Builds a small log in which the model sees what it sees in a long session.

use std::io::{BufWriter, Cursor, Read, Seek};

use super::{LogView, ReadPlan};
use crate::{
    edits::squash::{SquashPlanner, SquashWriter},
    error::{Result, fail},
    events::ParseDepth,
    fs::get_current_time_ms,
    validation::{Code, Finding},
};

pub fn build_read_plan() -> ReadPlan<'static, SquashPlanner> {
    ReadPlan { needs_reread: true, ..ReadPlan::new(ParseDepth::Full, SquashPlanner::new) }
}

/// Returns the text of the new log, which has a new id.
pub fn squash_log(log_view: &LogView<SquashPlanner>) -> Result<impl Read> {
    let planner = &log_view.result.fold;
    let is_blocking = |finding: &Finding| {
        finding.blocks_edits()
            || matches!(finding.code, Code::SplitCall | Code::BadLifecycle | Code::BadToolCall)
    };
    let findings = planner.checker.list_findings(&log_view.result.layout);
    if let Some(finding) = findings.iter().find(|finding| is_blocking(finding)) {
        fail!(Refused, "cannot squash the log: {}; see dsh-fsck", finding.message);
    } else if let Some(finding) = findings.iter().find(|finding| finding.code == Code::UnknownType)
    {
        fail!(
            Refused,
            "cannot squash the log, because it may require an unknown event: {}",
            finding.message
        );
    }
    let mut events_file = tempfile::tempfile()?;
    let mut writer = SquashWriter::new(planner, BufWriter::with_capacity(256 << 10, &events_file));
    log_view.read_events_at(&planner.list_spans(), |_, event| writer.write_event(event))?;
    let first_lines = writer.finish_log(&generate_session_id(), get_current_time_ms())?;
    events_file.rewind()?;
    Ok(Cursor::new(first_lines).chain(events_file))
}

pub(super) fn generate_session_id() -> String {
    format!("session-{}", uuid::Uuid::new_v4())
}

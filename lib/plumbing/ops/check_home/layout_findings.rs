//! Describes the log files that DSH ignores or fails on.

use std::cmp::Ordering;

use super::log_merge::SessionCopies;
use crate::{
    fs::paths,
    home::log_files::{Defect, LogFile},
    validation::{Code, Finding},
};

/// Whether the files of one session need a merge. The check of the log itself handles a single
/// log in the wrong project, because it moves the entire directory.
pub(super) fn needs_merge(files: &[LogFile]) -> bool {
    !matches!(files, [LogFile { defect: None | Some(Defect::WrongProject), .. }])
}

/// Whether the files of one session prevent DSH from listing or opening other sessions.
pub(super) fn affects_other_sessions(files: &[LogFile]) -> bool {
    let used_files = files.iter().filter(|file| file.defect != Some(Defect::CopyName));
    used_files.enumerate().any(|(index, file)| {
        index > 0
            || !matches!(file.defect, None | Some(Defect::WrongExtension))
            || file.has_retired_header_member()
    })
}

/// Returns `None` for the first file of `copies` if DSH can use it.
pub(super) fn build_finding(copies: &SessionCopies, file_index: usize) -> Option<Finding> {
    let (id, file) = (copies.id, &copies.files[file_index]);
    let is_only_file = copies.files.len() == 1;
    let (code, mut message) = match file.defect {
        None if file_index == 0 => return None,
        Some(Defect::InProjectDirectory) => (
            Code::Stray,
            "a log directly in a project directory makes DSH reject every session".into(),
        ),
        Some(Defect::OtherEncoding) => (
            Code::Stray,
            "compressed and plain logs in one sessions tree make DSH reject every session".into(),
        ),
        Some(Defect::CopyName) => {
            (Code::DuplicateLog, format!("DSH ignores this copy of session {id}"))
        }
        Some(Defect::WrongVersion) => (
            Code::Misplaced,
            "the file name has another format version than the header, so DSH lists no session"
                .into(),
        ),
        Some(Defect::WrongExtension) => {
            (Code::Misplaced, "the file's encoding contradicts its extension".into())
        }
        Some(Defect::WrongDirectoryName) if is_only_file => (
            Code::Misplaced,
            format!("the directory is not named after session {id}, so DSH lists no session"),
        ),
        _ => (Code::Stray, format!("a second directory of session {id} makes DSH list no session")),
    };
    let other_index = usize::from(file_index == 0);
    if let (Ok(outline), Some(Ok(other))) =
        (&copies.outlines[file_index], copies.outlines.get(other_index))
    {
        let other_path = &copies.files[other_index].path;
        let other_name = paths::format_path(
            other_path.strip_prefix(&copies.home.sessions_root).unwrap_or(other_path),
        );
        let [turn_count, other_turn_count] = [outline, other].map(|log| log.history.turns.len());
        let comparison = match turn_count.cmp(&other_turn_count) {
            Ordering::Greater => "more turns than",
            Ordering::Less => "fewer turns than",
            Ordering::Equal => "as many turns as",
        };
        message +=
            &format!("; it has {comparison} {other_name} ({turn_count} and {other_turn_count})");
        if !outline.contains_messages_of(other) && !other.contains_messages_of(outline) {
            message += ", and each has messages that the other lacks";
        }
    }
    Some(Finding::new(code, message))
}

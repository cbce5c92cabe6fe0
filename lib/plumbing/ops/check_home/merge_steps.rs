//! Stages a planned merge of one session's files.

use std::path::{Path, PathBuf};

use super::{
    branch_subagents::stage_parent_change,
    log_merge::{MergePlan, SessionCopies, is_same_entry},
    log_outline::LogOutline,
};
use crate::{
    error::Result,
    fs::{get_current_time_ms, paths},
    home::{
        Session, cache,
        log_files::{self, Defect, LogFile},
        operations::UndoAction,
        session::LogLocation,
    },
    ops::repair,
    transaction::{LogContent, RegistryUpdate, Transaction, ValidatedLog},
};

/// What a repair has done with one file.
#[derive(Default)]
pub(super) struct FileOutcome {
    pub summary: String,
    pub saved_path: Option<PathBuf>,
    pub created_id: Option<String>,
}

impl SessionCopies<'_> {
    /// Whether `file` has the text of a message that another copy has erased.
    fn has_erased_text(&self, file: &LogFile) -> bool {
        let own_copy = self.iter_copies().find(|(_, copy)| copy.path == file.path);
        own_copy.is_some_and(|(_, own)| {
            self.iter_copies().any(|(_, other)| {
                let pairs = own.outline.messages.iter().zip(&other.outline.messages);
                pairs
                    .take(own.outline.count_shared_messages(other.outline))
                    .any(|(own, other)| other.has_redaction_marker && !own.has_redaction_marker)
            })
        })
    }

    /// Returns the outcome of each file, or `None` if it is unchanged.
    pub fn stage_merge(
        &self,
        transaction: &mut Transaction,
        plan: MergePlan,
        listed_directory: Option<&str>,
    ) -> Result<Vec<Option<FileOutcome>>> {
        let build_outcome = |(file, outline): (&LogFile, &Result<LogOutline>)| {
            let summary = match plan.get_log_path() {
                _ if !matches!(outline, Ok(LogOutline { read_error: None, .. })) => {
                    "moved the damaged file to the trash"
                }
                Some(path) if is_same_entry(&file.path, &path) => {
                    "replaced the log with a copy that has all of its turns"
                }
                _ => "moved it to the trash, since it adds no turn",
            };
            Some(FileOutcome { summary: summary.into(), ..FileOutcome::default() })
        };
        let mut outcomes: Vec<_> =
            self.files.iter().zip(&self.outlines).map(build_outcome).collect();
        let main_path = plan.get_log_path();
        let main_session = main_path
            .clone()
            .map(|log_path| Session { log_path, location: LogLocation::Home(self.home.clone()) });
        let mut replaced_log_path = None;
        if let Some(((kept, path), session)) = plan.main_log.zip(main_session.as_ref()) {
            let file = &self.files[kept.file_index];
            let cwds = || self.files.iter().filter_map(|file| file.header.as_ref()?.cwd.as_deref());
            let cwd = file
                .header
                .as_ref()
                .filter(|header| !header.is_subagent)
                .and_then(|header| header.cwd.as_deref());
            if let Some(cwd) =
                cwd.filter(|&cwd| cwds().any(|other| other != cwd)).map(super::resolve_cwd)
                && listed_directory != Some(&cwd)
            {
                let undo_action = UndoAction::SetWorkspace {
                    session: self.id.into(),
                    workspace: listed_directory.map(Into::into),
                };
                if stage_workspace(transaction, self.id, Some(cwd), listed_directory)? {
                    transaction.operation.undo_actions.push(undo_action);
                }
            }
            let is_in_place = is_same_entry(&file.path, &path);
            let summary = match is_in_place {
                true => "kept it as the session's log".to_owned(),
                false => format!("stored it as {}", path.display()),
            } + &kept.edit_summary;
            outcomes[kept.file_index] = Some(FileOutcome { summary, ..FileOutcome::default() });
            if is_in_place && kept.log.is_none() {
                outcomes[kept.file_index] = None;
            } else {
                let outline = self.outlines[kept.file_index].as_ref().map_err(Clone::clone)?;
                let history = kept.log.as_ref().map_or(&outline.history, ValidatedLog::get_history);
                // The clock of the machine that wrote the copy may be ahead.
                let event_times = outline.events.iter().filter_map(|event| event.time);
                let activity_ms = event_times.fold(get_current_time_ms(), i64::max);
                transaction.stage_remove_cache_records(self.id)?;
                if let Some(path) =
                    cache::get_record_path(self.home, self.id).filter(|_| history.title.is_some())
                {
                    transaction.stage_write_file(&path, &cache::build_title_record(history))?;
                }
                let content = kept
                    .log
                    .map_or(LogContent::File(&file.path), |log| LogContent::Text(Box::new(log)));
                replaced_log_path =
                    transaction.stage_write_log_file(session, content, activity_ms)?;
            }
            for kept in plan.diverged_logs {
                let log = kept.log.expect("a log with a new id is rewritten");
                let workspace = log.get_history().header.cwd.as_deref().map(super::resolve_cwd);
                let id = repair::stage_derived_session(transaction, session, log)?;
                for child_id in &kept.child_ids {
                    stage_parent_change(transaction, child_id, self.id, &id)?;
                }
                // The copy may belong to another project than its origin.
                stage_workspace(transaction, &id, workspace, listed_directory)?;
                let summary = format!(
                    "stored it as a new session, since it has turns of its own{}",
                    kept.edit_summary
                );
                outcomes[kept.file_index] =
                    Some(FileOutcome { summary, saved_path: None, created_id: Some(id) });
            }
        }
        let is_main_path = |path: &Path| {
            main_path.as_deref().is_some_and(|main_path| is_same_entry(path, main_path))
        };
        let stays_superseded = |path: &Path| {
            main_path.as_deref().is_some_and(|main_path| {
                let [old, new] = [path, main_path].map(log_files::get_generation);
                paths::is_same_path(paths::get_parent(path), paths::get_parent(main_path))
                    && old.zip(new).is_some_and(|(old, new)| {
                        old.is_compressed == new.is_compressed && old <= new
                    })
            })
        };
        for (file, outcome) in self.files.iter().zip(&mut outcomes) {
            for path in file.superseded_paths.iter().filter(|path| !stays_superseded(path)) {
                transaction.stage_trash_log_file(self.id, path)?;
            }
            let saved_path = match is_main_path(&file.path) {
                true => replaced_log_path.clone(),
                false => Some(transaction.stage_trash_log_file(self.id, &file.path)?),
            };
            if let Some(outcome) = outcome {
                if self.has_erased_text(file) {
                    outcome.summary += "; until dsh-gc --prune, the saved file has text that another copy has erased";
                }
                outcome.saved_path = saved_path.filter(|_| !transaction.is_dry_run());
            }
            let main_directory = main_path.as_deref().map(paths::get_parent);
            if file.defect != Some(Defect::InProjectDirectory)
                && !main_directory
                    .is_some_and(|directory| paths::is_same_path(directory, file.get_directory()))
            {
                transaction.stage_remove_vacated_directory(file.get_directory())?;
            }
        }
        transaction
            .operation
            .add_reversible_change(format!("repaired the files of {}", self.id), []);
        Ok(outcomes)
    }
}

/// Lists session `id` in the workspace of `directory`, which is created only if the session's
/// origin was listed. Returns `false` if that needs no update.
fn stage_workspace(
    transaction: &mut Transaction,
    id: &str,
    directory: Option<String>,
    listed_directory: Option<&str>,
) -> Result<bool> {
    let snapshot = transaction.read_snapshot()?;
    let Ok(registry) = snapshot.read_registry() else { return Ok(false) };
    let workspaces = registry.workspaces["tables"]["workspaces"].as_object();
    let mut paths = workspaces.into_iter().flatten().filter_map(|(_, row)| row["path"].as_str());
    let needs_update =
        listed_directory.is_some() || paths.any(|path| Some(path) == directory.as_deref());
    if needs_update {
        transaction.stage_registry_update(RegistryUpdate::SetWorkspace {
            id: id.into(),
            workspace: directory,
        });
    }
    Ok(needs_update)
}

//! Stages the replacement and removal of single files, which repairs a home's layout and registry.
//! Each original is saved in the trash, and each change records its undo.

use std::{
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use super::{HostConnection, Step, Transaction, ValidatedLog};
use crate::{
    codec::{chunks::Source, writer::Writer},
    error::{PathContext, Result, fail},
    events::NEWEST_VERSION,
    fs::{atomic, paths},
    home::{
        Session, log_files,
        operations::UndoAction,
        path_encoding::{self, Generation, LOCK_FILE},
        session,
        trash::{self, TrashCategory},
    },
};

pub enum LogContent<'a> {
    /// The bytes of this file.
    File(&'a Path),
    /// An uncompressed log, which gets the encoding of the target's name.
    Text(Box<ValidatedLog>),
}

impl Transaction<'_> {
    /// Returns the trash path of the log file `path`, under the name that its content requires.
    fn allocate_copy_path(&self, id: &str, path: &Path) -> Result<PathBuf> {
        let file = File::open(path).with_path_context(path)?;
        let generation = Generation {
            version: session::read_header(&file).map_or(NEWEST_VERSION, |header| header.version),
            is_compressed: Source::from_stored_file(&file).with_path_context(path)?.is_compressed,
        };
        let home = self.require_home()?;
        let project = path.ancestors().find(|path| paths::get_parent(path) == home.sessions_root);
        let directory = project.unwrap_or(path).join(path_encoding::encode_session_directory(id));
        let batch_name = trash::format_copy_batch_name(&self.operation.batch, self.steps.len());
        Ok(trash::get_trash_path(home, &batch_name, TrashCategory::SavedLog, &directory)
            .join(generation.format_file_name()))
    }

    fn record_file_change(
        &mut self,
        id: &str,
        path: &Path,
        saved_path: Option<&Path>,
        activity_ms: Option<i64>,
    ) -> Result<()> {
        let home = self.require_home()?;
        let make_relative =
            |path: &Path, base: &Path| path.strip_prefix(base).unwrap_or(path).into();
        self.operation.undo_actions.push(UndoAction::RestoreLogFile {
            session: id.into(),
            path: make_relative(path, &home.sessions_root),
            saved_path: saved_path
                .map(|path| make_relative(path, &trash::get_trash_directory(home))),
            activity_ms,
        });
        self.mark_stale(id);
        Ok(())
    }

    /// Stages the move of `path`, a log file of session `id`, to the trash. Returns its destination.
    pub fn stage_trash_log_file(&mut self, id: &str, path: &Path) -> Result<PathBuf> {
        let destination = self.allocate_copy_path(id, path)?;
        self.steps.push(Step::TrashFile { path: path.into(), destination: destination.clone() });
        self.record_file_change(id, path, Some(&destination), None).map(|()| destination)
    }

    /// Stages the write of the log of `session`, whose last activity is at or before `activity_ms`.
    /// Returns the trash path of the file that it replaces.
    pub fn stage_write_log_file(
        &mut self,
        session: &Session,
        content: LogContent,
        activity_ms: i64,
    ) -> Result<Option<PathBuf>> {
        let (id, path) = (session.get_id(), &session.log_path);
        let saved_path = self.stage_replace_log_file(&id, session, content)?;
        self.record_file_change(&id, path, saved_path.as_deref(), Some(activity_ms))?;
        Ok(saved_path)
    }

    /// Like `stage_write_log_file`, for any file of session `id`. Records no undo.
    pub fn stage_replace_log_file(
        &mut self,
        id: &str,
        target: &Session,
        content: LogContent,
    ) -> Result<Option<PathBuf>> {
        let path = &target.log_path;
        let saved_path = path.exists().then(|| self.allocate_copy_path(id, path)).transpose()?;
        if let Some(saved_path) = &saved_path {
            self.lock_session(target)?;
            self.stage_copy_file(path.clone(), saved_path.clone());
        }
        let file = self.prepare_file(path, |path| match content {
            LogContent::File(source) => {
                atomic::copy_to_temp_file(source, path).with_path_context(path)
            }
            LogContent::Text(mut log) => {
                let temp_file = atomic::create_temp_file(path)?;
                let generation = log_files::get_generation(path);
                let mut writer = Writer::new(
                    temp_file.as_file(),
                    generation.is_some_and(|name| name.is_compressed),
                );
                writer.is_at_header = true;
                log.write_text(&mut writer).and_then(|()| writer.flush())?;
                drop(writer);
                Ok(temp_file)
            }
        })?;
        self.steps.push(match saved_path {
            // The step would refuse a log that a newer generation supersedes.
            Some(_) if target.require_newest_generation().is_err() => Step::WriteFile { file },
            Some(_) => Step::ReplaceLog { expected: self.get_stamp(target), file },
            None => Step::CreateSession { file },
        });
        self.mark_stale(id);
        Ok(saved_path)
    }

    /// Stages the move of `saved_path` from the trash to the vacant `path`, after any log is replaced.
    pub fn stage_return_log_file(&mut self, id: &str, saved_path: PathBuf, path: &Path) {
        self.steps.push(Step::TrashFile { path: saved_path, destination: path.into() });
        self.mark_stale(id);
    }

    /// Stages the removal of a session `directory`, if it is empty once its logs have left.
    pub fn stage_remove_vacated_directory(&mut self, directory: &Path) -> Result<()> {
        self.stage_remove_path(directory.join(LOCK_FILE));
        // The journal removes its empty temporary directories.
        self.register_temp_directory(directory)
    }

    /// Stages the replacement of the workspace or schedule file at `path`. Returns the trash path
    /// of the old file.
    pub fn stage_replace_registry_file(&mut self, path: &Path, content: &[u8]) -> Result<PathBuf> {
        let name = paths::get_file_name(path);
        if !self.is_dry_run() && self.is_dsh_running()? {
            fail!(Busy, "busy: DSH is running, and would overwrite {name}; quit DSH");
        }
        let saved_path =
            trash::get_saved_registry_path(self.require_home()?, &self.operation.batch, &name);
        if path.exists() {
            self.stage_copy_file(path.into(), saved_path.clone());
        }
        self.stage_write_file(path, content).map(|()| saved_path)
    }

    /// Drops the staged registry updates, which a restored registry file makes obsolete.
    pub fn discard_registry_updates(&mut self) {
        self.registry_updates.clear();
    }

    /// Whether a running DSH has the plugin, through which its workspaces can be changed.
    pub fn has_plugin_host(&self) -> bool {
        self.home.is_some_and(|home| HostConnection::connect_all(home).next().is_some())
    }
}

//! Stages the steps that change one log or one file. Each change is a single append or rename.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom, Write},
    mem,
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use super::{
    HostConnection, LogStamp, Step, Transaction, ValidatedLog, host_client::ReplaceRequest,
    step::NewFile,
};
use crate::{
    codec::{
        frames::{self, Encoder, Frame},
        splices::Splices,
        writer::{CompressionOptions, Writer},
    },
    error::{PathContext, Result, fail},
    fs::{atomic, get_current_time_ms, paths},
    home::{
        Session,
        operations::UndoAction,
        session::SessionContext,
        trash::{self, TrashCategory},
    },
};

/// Whether the old log is copied to the trash before it is replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BackupPolicy {
    /// For a reversible edit: back up only if a torn tail is truncated.
    IfTailTruncated,
    Always,
    /// For erasing, which must leave no copy.
    Never,
}

impl Transaction<'_> {
    pub(super) fn get_stamp(&self, session: &Session) -> LogStamp {
        self.stamps
            .get(&session.log_path)
            .expect("a session is opened or locked before it is staged")
            .clone()
    }

    /// Stages the write of `log`, opened by this transaction, if changed. Returns the backup path.
    pub fn stage_store_log(
        &mut self,
        session: &Session,
        log: ValidatedLog,
        backup_policy: BackupPolicy,
    ) -> Result<Option<PathBuf>> {
        if !log.is_changed() {
            return Ok(None);
        }
        let needs_backup = backup_policy == BackupPolicy::Always
            || backup_policy == BackupPolicy::IfTailTruncated && log.truncates_tail();
        let id = log.get_history().header.id.clone();
        self.operation.sessions.insert(id.clone());
        let step = match self.hosts.remove(&session.log_path) {
            // An apparently torn tail may be a write that DSH has in progress.
            Some(_) if needs_backup && backup_policy != BackupPolicy::Always => {
                fail!(Busy, "{}: busy: DSH is writing to the log", session.get_display_name())
            }
            Some((host, rows_only)) => {
                self.prepare_host_step(session, host, log, rows_only, backup_policy)
            }
            None => {
                if session.get_home().is_some() {
                    // DSH detects an append, but not a rewrite.
                    self.stale_ids.extend(log.working_copy.original.is_some().then(|| id.clone()));
                    self.steps.push(Step::TrimCacheRecord { id, cwd: None });
                }
                self.prepare_log_step(session, log, !needs_backup)
            }
        };
        self.steps.push(step.with_session_context(session)?);
        Ok(needs_backup.then(|| self.stage_backup(session)).flatten())
    }

    fn prepare_log_step(
        &mut self,
        session: &Session,
        mut log: ValidatedLog,
        can_append: bool,
    ) -> Result<Step> {
        let expected = self.get_stamp(session);
        match if can_append { encode_appended_frame(&mut log)? } else { None } {
            Some(frame) => {
                Ok(Step::AppendLog { expected, file: self.prepare_frame(session, &frame)? })
            }
            None => Ok(Step::ReplaceLog { expected, file: self.prepare_log_copy(session, log)? }),
        }
    }

    fn prepare_host_step(
        &mut self,
        session: &Session,
        host: HostConnection,
        mut log: ValidatedLog,
        rows_only: bool,
        backup_policy: BackupPolicy,
    ) -> Result<Step> {
        let (expected, mut appended) = (self.get_stamp(session), Vec::new());
        log.copy_appended(&mut appended)?;
        let (step, request) = match log.working_copy.original {
            Some((_, stored_bytes)) => {
                let splice_passes = mem::take(&mut log.working_copy.splice_passes);
                let preserves_cache_rows = backup_policy == BackupPolicy::IfTailTruncated;
                let file = self.prepare_log_copy(session, log)?;
                let replacement = ReplaceRequest {
                    stored_bytes,
                    rows_only,
                    preserves_cache_rows,
                    splice_passes,
                    appended,
                };
                let request = HostConnection::build_replace_request(&file.temp_path, replacement)?;
                (Step::ReplaceLog { expected, file }, request)
            }
            None => {
                let request = HostConnection::build_append_request(&appended)?;
                (Step::AppendLog { expected, file: self.prepare_frame(session, &[])? }, request)
            }
        };
        self.host_requests.insert(session.log_path.clone(), (host, request));
        Ok(step)
    }

    /// Calls `create_file` with the resolved `path`, unless this is a dry run, and keeps its result.
    fn keep_new_file(
        &mut self,
        path: &Path,
        create_file: impl FnOnce(&Path) -> Result<NamedTempFile>,
    ) -> Result<NewFile> {
        let path = paths::resolve_symlinks(path);
        if self.is_dry_run() {
            return Ok(NewFile { path, ..NewFile::default() });
        }
        self.register_temp_directory(paths::get_parent(&path))?;
        atomic::create_directories(paths::get_parent(&path)).with_path_context(&path)?;
        let temp_path = self.keep_temp_file(create_file(&path)?)?;
        Ok(NewFile { temp_path, path })
    }

    /// Like `keep_new_file`, and syncs the file.
    pub(super) fn prepare_file(
        &mut self,
        path: &Path,
        create_file: impl FnOnce(&Path) -> Result<NamedTempFile>,
    ) -> Result<NewFile> {
        self.keep_new_file(path, |path| {
            let temp_file = create_file(path)?;
            temp_file.as_file().sync_all()?;
            Ok(temp_file)
        })
    }

    /// Does not sync the file, because the executor verifies the frame's checksum.
    fn prepare_frame(&mut self, session: &Session, frame: &[u8]) -> Result<NewFile> {
        self.keep_new_file(&session.log_path, |path| write_temp_file(path, frame))
    }

    /// Writes the complete new log to a temporary file in the directory of the old one.
    pub(super) fn prepare_log_copy(
        &mut self,
        session: &Session,
        mut log: ValidatedLog,
    ) -> Result<NewFile> {
        self.prepare_file(&session.log_path, |_| {
            if log.working_copy.original.is_none() {
                log.layout = log.working_copy.apply_splices(&log.layout, Splices::default())?;
            }
            let mut copy = log.working_copy.file.try_clone()?;
            copy.seek(SeekFrom::End(0))?;
            let mut writer = Writer::new(&copy, log.layout.is_compressed);
            log.copy_appended(&mut writer).and_then(|()| writer.flush())?;
            Ok(log
                .working_copy
                .temp_file
                .expect("the working copy of a writable log has a named temporary file"))
        })
    }

    /// Stages the replacement of the log with the file that `write_log` fills with the same text,
    /// unless `write_log` returns `false`.
    pub fn stage_recompressed_log(
        &mut self,
        session: &Session,
        write_log: impl FnOnce(&File) -> Result<bool>,
    ) -> Result<()> {
        let temp_file = match self.is_dry_run() {
            true => NamedTempFile::new()?,
            false => atomic::create_temp_file(&paths::resolve_symlinks(&session.log_path))?,
        };
        if write_log(temp_file.as_file())? {
            temp_file.as_file().set_modified(fs::metadata(&session.log_path)?.modified()?)?;
            let file = self.prepare_file(&session.log_path, |_| Ok(temp_file))?;
            self.operation.sessions.insert(session.get_id());
            self.steps.push(Step::ReplaceLog { expected: self.get_stamp(session), file });
        }
        Ok(())
    }

    pub(super) fn get_trash_path(
        &self,
        category: TrashCategory,
        directory: &Path,
    ) -> Result<PathBuf> {
        Ok(trash::get_trash_path(self.require_home()?, &self.operation.batch, category, directory))
    }

    /// Stages a byte-for-byte copy of `log`. Returns its path, or `None` in a dry run.
    pub fn stage_backup(&mut self, log: &Session) -> Option<PathBuf> {
        let file_name = paths::get_file_name(&log.log_path);
        let destination = match self.get_trash_path(TrashCategory::SavedLog, log.get_directory()) {
            Ok(directory) => directory.join(file_name),
            Err(_) => {
                log.log_path.with_file_name(format!("{file_name}.{}.bak", get_current_time_ms()))
            }
        };
        self.stage_copy_file(log.log_path.clone(), destination.clone());
        (!self.is_dry_run()).then_some(destination)
    }

    /// Returns the action that restores the copy that this transaction saves of the log of `session`.
    pub fn build_restore_log_action(&self, session: &Session) -> UndoAction {
        let LogStamp { bytes, modified_ms, .. } = self.get_stamp(session);
        UndoAction::RestoreLog {
            session: session.get_id(),
            batch: self.operation.batch.clone(),
            bytes,
            modified_ms,
        }
    }

    /// `destination` must not exist.
    pub fn stage_copy_file(&mut self, path: PathBuf, destination: PathBuf) {
        self.steps.push(Step::CopyFile { path, destination });
    }

    pub fn stage_write_file(&mut self, path: &Path, content: &[u8]) -> Result<()> {
        let file =
            self.prepare_file(path, |path| write_temp_file(path, content).with_path_context(path))?;
        self.steps.push(Step::WriteFile { file });
        Ok(())
    }

    /// Stages the removal of `path` before any log changes.
    pub fn stage_remove_derived_file(&mut self, path: PathBuf) {
        self.steps.push(Step::RemoveDerivedFile { path });
    }

    /// Stages the removal of `path` after every log has changed.
    pub fn stage_remove_path(&mut self, path: PathBuf) {
        self.steps.push(Step::RemovePath { path });
    }

    /// Stages the move of a session's `file` to the trash, and returns its destination.
    pub fn stage_trash_file(&mut self, category: TrashCategory, file: &Path) -> Result<PathBuf> {
        let destination = self
            .get_trash_path(category, paths::get_parent(file))?
            .join(paths::get_file_name(file));
        self.steps.push(Step::TrashFile { path: file.into(), destination: destination.clone() });
        Ok(destination)
    }
}

fn write_temp_file(target: &Path, content: &[u8]) -> Result<NamedTempFile> {
    let mut temp_file = atomic::create_temp_file(target)?;
    temp_file.write_all(content)?;
    Ok(temp_file)
}

/// Returns the appended lines of `log` as one frame, if appending that frame is atomic.
fn encode_appended_frame(log: &mut ValidatedLog) -> Result<Option<Vec<u8>>> {
    let is_appendable = log.layout.is_compressed
        && log.working_copy.original.is_none()
        && !paths::has_hard_links(&log.working_copy.file.metadata()?);
    let Some(appended) = log.appended.as_mut().filter(|_| is_appendable) else { return Ok(None) };
    let (mut text, mut frame) = (Vec::new(), Vec::new());
    appended.rewind()?;
    Read::take(appended, frames::MAX_BLOCK_TEXT_BYTES as u64 + 1).read_to_end(&mut text)?;
    Encoder::new(CompressionOptions::DEFAULT.level)?.encode_frame(&text, &mut frame)?;
    // DSH reads a single-block frame completely or not at all.
    Ok(matches!(frames::inspect_frame(&frame), Frame::Small { block_count: 1, .. })
        .then_some(frame))
}

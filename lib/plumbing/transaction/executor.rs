//! Applies steps to the file system. Each step checks what an interrupted run has already done.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use super::{
    HostConnection, Journal, LogStamp, Request, Step, host_state, registry_sync, step::NewFile,
};
use crate::{
    codec::json::{Document, Json, Patch, quote_string},
    error::{Cause, Error, PathContext, Result, ignore_not_found},
    fs::{
        atomic::{self, DirectorySyncBatch},
        get_current_time_ms,
        lock::Lock,
        paths::{self, has_directory_entry},
    },
    home::{
        Home, cache,
        path_encoding::{LOCK_FILE, decode_session_id},
        queue::{self, Queue},
        session::{find_newest_generation, list_generations},
        trash::{self, CACHE_BACKUP_FILE},
    },
};

#[derive(Default)]
pub(super) struct Executor<'a> {
    pub home: Option<&'a Home>,
    pub session_locks: HashMap<PathBuf, Lock>,
    pub host_requests: HashMap<PathBuf, (HostConnection, Request)>,
    /// The connections of completed requests. They exclude other editors until they are dropped.
    pub used_hosts: Vec<HostConnection>,
    /// The number of steps that are complete.
    pub completed_count: usize,
    /// Whether a running DSH prevented the registry update.
    pub is_registry_pending: bool,
    /// The logs that an earlier step has checked, and possibly changed.
    pub checked_logs: HashSet<PathBuf>,
    pub batch: DirectorySyncBatch,
    /// The id and new `cwd` of each record to trim in the legacy cache, which is rewritten once.
    pub legacy_trims: HashMap<String, Option<String>>,
}

impl Executor<'_> {
    fn get_home(&self) -> &Home {
        self.home.expect("only the steps for a single log are staged outside a home")
    }

    /// Fails with `Cause::Busy` unless every remaining step would find the state that it expects.
    pub fn check_preconditions(&self, steps: &[Step]) -> Result<()> {
        steps[self.completed_count..]
            .iter()
            .try_for_each(|step| self.lock_and_check(step).map(drop))
    }

    /// Returns the session's lock if this executor does not hold it already.
    fn lock_and_check(&self, step: &Step) -> Result<Option<Lock>> {
        let is_unchecked = |stamp: &&LogStamp| {
            !self.host_requests.contains_key(&stamp.path)
                && !self.checked_logs.contains(&stamp.path)
        };
        let Some(stamp) = step.get_expected_stamp().filter(is_unchecked) else { return Ok(None) };
        if has_started(step)? {
            return Ok(None);
        }
        let lock_path =
            stamp.lock_path.as_ref().filter(|path| !self.session_locks.contains_key(*path));
        let build_busy_error = || {
            Error::new(Cause::Busy, "busy: DSH has opened the session")
                .with_context(stamp.path.display())
        };
        let acquire_lock = |lock_path: &PathBuf| {
            host_state::try_lock_log(self.home, &stamp.path, lock_path)?
                .ok_or_else(build_busy_error)
        };
        let lock = lock_path.map(acquire_lock).transpose()?;
        stamp.require_unchanged().map(|()| lock)
    }

    /// Applies the remaining `steps`, and records the progress after each group of one variant.
    pub fn apply_steps(&mut self, steps: &[Step], mut journal: Option<&mut Journal>) -> Result<()> {
        for group in steps[self.completed_count..]
            .chunk_by(|left, right| left.get_rank() == right.get_rank())
        {
            for step in group {
                let _lock = self.lock_and_check(step)?;
                self.apply_step(step)?;
                self.checked_logs.extend(step.get_expected_stamp().map(|stamp| stamp.path.clone()));
                self.completed_count += 1;
            }
            self.trim_legacy_cache()?;
            self.batch.sync_directories()?;
            journal.iter_mut().for_each(|journal| journal.record_progress(self.completed_count));
        }
        Ok(())
    }

    /// Reverts the completed steps if they have only saved copies or trimmed the cache, or, with
    /// `can_remove_sessions`, added sessions. Returns `false` and does nothing otherwise.
    pub fn try_revert_steps(&mut self, steps: &[Step], can_remove_sessions: bool) -> Result<bool> {
        let (completed_steps, remaining_steps) = steps.split_at(self.completed_count);
        let is_revertible =
            |step: &Step| step.is_preparation() || can_remove_sessions && step.adds_session();
        let Some(failed_step) =
            remaining_steps.first().filter(|_| completed_steps.iter().all(is_revertible))
        else {
            return Ok(false);
        };
        // After a kill, any step of the unfinished group may have been applied.
        for step in
            remaining_steps.iter().take_while(|step| step.get_rank() == failed_step.get_rank())
        {
            if !step.is_preparation() && (step.get_expected_stamp().is_none() || has_started(step)?)
            {
                return Ok(false);
            }
        }
        for step in completed_steps.iter().rev() {
            match step {
                Step::CopyFile { destination: path, .. }
                | Step::CreateSession { file: NewFile { path, .. } } => self.remove_path(path)?,
                Step::RestoreSession { id, path, destination, .. } => {
                    self.trash_session(id, destination, path)?
                }
                _ => {}
            }
        }
        Ok(self.batch.sync_directories().map(|()| true)?)
    }

    pub fn apply_step(&mut self, step: &Step) -> Result<()> {
        match step {
            Step::AppendLog { expected, .. } | Step::ReplaceLog { expected, .. }
                if let Some((mut host, request)) = self.host_requests.remove(&expected.path) =>
            {
                let session_id =
                    decode_session_id(&paths::get_file_name(paths::get_parent(&expected.path)));
                host.execute_request(request)
                    .map_err(|error| error.with_session_context(&session_id))?;
                self.used_hosts.push(host);
                Ok(())
            }
            Step::CopyFile { destination, .. } if has_directory_entry(destination) => Ok(()),
            Step::CopyFile { path, destination } => {
                atomic::copy_file(path, destination).with_path_context(destination)
            }
            Step::EnqueueRows { parent_id, child_ids } => update_queue(self.get_home(), |queue| {
                queue.entry(parent_id.clone()).or_default().extend(child_ids.clone());
            }),
            Step::DequeueRows { rows } => update_queue(self.get_home(), |queue| {
                for (parent_id, child_ids) in rows {
                    queue
                        .entry(parent_id.clone())
                        .or_default()
                        .retain(|id| !child_ids.contains(id));
                }
            }),
            Step::RemoveCacheRecords { ids, paths } => {
                paths.iter().try_for_each(|path| self.remove_path(path))?;
                patch_file(&cache::get_legacy_cache_path(self.get_home()), |root, patch| {
                    let records = root.get_path(&["tables", "sessions"]).iter_members();
                    let removed_records = records
                        .filter(|(id, _)| id.get_text().is_some_and(|id| ids.contains(&*id)));
                    removed_records.for_each(|(_, record)| patch.remove_value(record));
                })
            }
            Step::TrimCacheRecord { id, cwd } => self.trim_cache_record(id, cwd),
            Step::WriteFile { file }
            | Step::CreateSession { file }
            | Step::ReplaceLog { file, .. } => self.commit_file(file),
            Step::AppendLog { file, .. } => {
                if !has_started(step)? {
                    append_frame(file).with_path_context(&file.path)?;
                }
                Ok(atomic::remove_path(&file.temp_path)?)
            }
            Step::RestoreSession { id, path, destination, file, cache_backup, cwd } => {
                file.iter().try_for_each(|file| self.commit_file(file))?;
                if let Some((cache_backup, record_path)) =
                    cache_backup.as_ref().zip(cache::get_record_path(self.get_home(), id))
                {
                    self.move_path(cache_backup, &record_path)?;
                }
                // The log may have been edited while it was in the trash.
                self.trim_cache_record(id, cwd).and_then(|()| self.trim_legacy_cache())?;
                self.move_session_directory(path, destination)
            }
            Step::MoveSession { path, destination, file, .. } => {
                self.move_session(path, destination, file.as_ref())
            }
            Step::TrashSession { id, path, destination, .. } => {
                self.trash_session(id, path, destination)
            }
            Step::TrashFile { path, destination } => self.move_path(path, destination),
            Step::RestoreFile { destination, .. } if has_directory_entry(destination) => Ok(()),
            Step::RestoreFile { path, destination } => self.move_path(path, destination),
            Step::RemoveSession { path, .. }
            | Step::RemoveDerivedFile { path }
            | Step::RemovePath { path } => self.remove_path(path),
            Step::UpdateRegistry { updates } => {
                // They would be mistaken for a running DSH's locks, or keep DSH from the sessions.
                self.session_locks.clear();
                self.used_hosts.clear();
                self.is_registry_pending = !registry_sync::apply_updates(self.get_home(), updates)?;
                Ok(())
            }
        }
    }

    fn trim_cache_record(&mut self, id: &str, cwd: &Option<String>) -> Result<()> {
        let Some(path) = cache::get_record_path(self.get_home(), id) else { return Ok(()) };
        let legacy_cwd = self.legacy_trims.entry(id.into()).or_default();
        *legacy_cwd = cwd.clone().or(legacy_cwd.take());
        patch_file(&path, |root, patch| {
            patch_cache_record(root.get("record"), cwd.as_deref(), patch)
        })
    }

    fn trim_legacy_cache(&mut self) -> Result<()> {
        let trims = std::mem::take(&mut self.legacy_trims);
        if trims.is_empty() {
            return Ok(());
        }
        patch_file(&cache::get_legacy_cache_path(self.get_home()), |root, patch| {
            for (id, record) in root.get_path(&["tables", "sessions"]).iter_members() {
                if let Some(cwd) = id.get_text().and_then(|id| trims.get(&*id)) {
                    patch_cache_record(record, cwd.as_deref(), patch);
                }
            }
        })
    }

    fn commit_file(&mut self, NewFile { temp_path, path }: &NewFile) -> Result<()> {
        if !temp_path.exists() {
            return Ok(());
        }
        self.batch.replace_file(temp_path, path).with_path_context(path)
    }

    fn move_path(&mut self, source: &Path, destination: &Path) -> Result<()> {
        if has_directory_entry(source) {
            self.batch.move_path(source, destination).with_path_context(source)?;
        }
        self.remove_empty_parents(source);
        Ok(())
    }

    /// Needs no free disk space. In a session directory, it removes the newest generation last, so
    /// that DSH never falls back to an older one.
    fn remove_path(&mut self, path: &Path) -> Result<()> {
        let logs = if path.is_symlink() || !path.is_dir() {
            Vec::new()
        } else {
            list_generations(path).with_path_context(path)?
        };
        logs.iter()
            .map(PathBuf::as_path)
            .chain([path])
            .try_for_each(atomic::remove_path)
            .with_path_context(path)?;
        self.batch.add_directory(paths::get_parent(path));
        self.remove_empty_parents(path);
        Ok(())
    }

    fn remove_empty_parents(&self, path: &Path) {
        let Some(trash_directory) = self.home.map(trash::get_trash_directory) else { return };
        let is_in_trash =
            |parent: &&Path| parent.starts_with(&trash_directory) && *parent != trash_directory;
        path.ancestors().skip(1).take_while(is_in_trash).for_each(atomic::remove_empty_directory);
    }

    fn trash_session(&mut self, id: &str, directory: &Path, destination: &Path) -> Result<()> {
        if let Some(record_path) =
            cache::get_record_path(self.get_home(), id).filter(|_| directory.exists())
        {
            self.move_path(&record_path, &directory.join(CACHE_BACKUP_FILE))?;
        }
        self.move_path(directory, destination)
    }

    /// DSH lists no session at all while a header disagrees with its path, so the log is replaced
    /// in a staging directory.
    fn move_session(
        &mut self,
        source: &Path,
        destination: &Path,
        file: Option<&NewFile>,
    ) -> Result<()> {
        let staging_path =
            self.get_home().get_move_staging_directory().join(paths::get_file_name(source));
        if let Some(file) = file {
            if file.temp_path.exists() && source != staging_path {
                self.move_path(source, &staging_path)?;
            }
            let real_source = paths::resolve_symlinks(paths::get_parent(source))
                .join(paths::get_file_name(source));
            let [temp_path, path] = [&file.temp_path, &file.path].map(|path| {
                path.strip_prefix(&real_source)
                    .map_or_else(|_| path.clone(), |name| staging_path.join(name))
            });
            self.commit_file(&NewFile { temp_path, path })?;
        }
        self.move_session_directory(
            if file.is_some() { &staging_path } else { source },
            destination,
        )?;
        staging_path.ancestors().skip(1).take(2).for_each(atomic::remove_empty_directory);
        Ok(())
    }

    /// If `destination` exists without a log, its files are kept in the moved directory.
    fn move_session_directory(&mut self, source: &Path, destination: &Path) -> Result<()> {
        if has_directory_entry(source) && has_directory_entry(destination) {
            if find_newest_generation(destination)?.is_some() {
                return Err(Error::new(
                    Cause::Busy,
                    "busy: a session was created there concurrently",
                ))
                .with_path_context(destination);
            }
            for path in
                paths::list_directory(destination)?.iter().filter(|path| !path.ends_with(LOCK_FILE))
            {
                let mut target_path = source.join(paths::get_file_name(path));
                if has_directory_entry(&target_path) {
                    target_path.add_extension(get_current_time_ms().to_string());
                }
                self.move_path(path, &target_path)?;
            }
            atomic::remove_path(destination)?;
        }
        self.move_path(source, destination)
    }
}

/// Whether `step` has already changed its log, whose stamp then no longer applies.
fn has_started(step: &Step) -> Result<bool> {
    Ok(match step {
        Step::AppendLog { expected, file } => match ignore_not_found(fs::read(&file.temp_path))? {
            Some(frame) => {
                let (mut log, mut stored_bytes) = (File::open(&file.path)?, Vec::new());
                log.seek(SeekFrom::Start(expected.bytes))?;
                log.take(frame.len() as u64).read_to_end(&mut stored_bytes)?;
                !frame.is_empty() && stored_bytes == frame
            }
            None => true,
        },
        Step::ReplaceLog { file, .. } => !file.temp_path.exists(),
        Step::MoveSession { file: Some(file), .. } if !file.temp_path.exists() => true,
        step => step.get_expected_stamp().is_some_and(|stamp| !has_directory_entry(&stamp.path)),
    })
}

fn append_frame(file: &NewFile) -> io::Result<()> {
    let frame = fs::read(&file.temp_path)?;
    // The file is not synced, and it is empty if a host was to append the events.
    if zstd::zstd_safe::find_frame_compressed_size(&frame) != Ok(frame.len())
        || zstd::decode_all(&frame[..]).is_err()
    {
        return Err(io::Error::other("the events to append were not saved"));
    }
    atomic::append_bytes(&File::options().write(true).open(&file.path)?, &frame)
}

/// DSH shows a cached title only if the record's `cwd` matches the header's.
fn patch_cache_record(record: Json, cwd: Option<&str>, patch: &mut Patch) {
    if let Some(cwd) = cwd {
        patch.set_member(record.get("identity"), "cwd", quote_string(cwd));
    }
    cache::remove_stale_rows(record, patch);
}

/// Skips a missing or invalid file, which DSH ignores too.
fn patch_file(path: &Path, build_patch: impl FnOnce(Json, &mut Patch)) -> Result<()> {
    let bytes = ignore_not_found(fs::read(path)).with_path_context(path)?;
    let Some(document) = bytes.and_then(|bytes| Document::parse(bytes).ok()) else { return Ok(()) };
    let mut patch = Patch::default();
    build_patch(document.get_root(), &mut patch);
    if patch.is_empty() {
        return Ok(());
    }
    atomic::write_file(path, &patch.apply_to_value(document.get_root())).with_path_context(path)
}

fn update_queue(home: &Home, update: impl FnOnce(&mut Queue)) -> Result<()> {
    let mut old_queue = queue::read_queue(home)?;
    let mut new_queue = old_queue.clone();
    update(&mut new_queue);
    [&mut old_queue, &mut new_queue]
        .into_iter()
        .for_each(|queue| queue.retain(|_, rows| !rows.is_empty()));
    if new_queue == old_queue {
        return Ok(());
    }
    let path = queue::get_queue_path(home);
    atomic::write_file(&path, format!("{:#}\n", serde_json::to_value(new_queue)?).as_bytes())
        .with_path_context(&path)
}

//! Finds and erases the secrets in one file, according to its kind.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
};

use crate::{
    codec::{
        TailState,
        chunks::Source,
        json::{Document, Json, Patch, lossless},
    },
    edits::erase::redact_secrets::{self, SecretRedactor},
    error::{Cause, Error, PathContext, Result, fail, ignore_not_found},
    events::{ParseDepth, reader},
    fs::{atomic, paths},
    home::{
        Home, Session, cache, external_files,
        inventory::message_copies::is_renamed_log,
        path_encoding::Generation,
        registry::Registry,
        session::{self, LogLocation},
        trash::{self, CACHE_BACKUP_FILE, REGISTRY_BACKUP_FILE},
    },
    ops::{
        EditOutcome, RecordSource,
        edit_log::update_price_rows,
        erase::{
            Action, EraseReceipt, SecretMatcher, build_outcome, build_skipped_outcome, raw_scan,
            require_dsh_stopped,
            schedules::{get_schedule_path, stage_schedule_patch},
            stage_delete_files, stage_erased_log,
        },
        session_locking::require_no_open_turn,
    },
    transaction::{Draft, HostErasure, Transaction, ValidatedLog},
    validation::Finding,
};

pub(super) struct SecretEraser<'a> {
    pub home: &'a Home,
    pub secrets: &'a SecretMatcher,
    /// The sessions to erase from, or `None` for the whole home.
    pub session_ids: Option<BTreeSet<String>>,
    cache_directory: PathBuf,
    legacy_cache_path: PathBuf,
    schedule_path: PathBuf,
    trash_directory: PathBuf,
}

pub(super) fn has_log_name(path: &Path) -> bool {
    Generation::from_file_name(&paths::get_file_name(path)).is_some()
}

fn is_log(path: &Path) -> bool {
    has_log_name(path) || is_renamed_log(path)
}

fn find_first_error(log: &ValidatedLog) -> Option<Finding> {
    log.list_findings().into_iter().find(Finding::is_damage)
}

impl<'a> SecretEraser<'a> {
    pub fn new(home: &'a Home, secrets: &'a SecretMatcher) -> Self {
        Self {
            home,
            secrets,
            session_ids: None,
            cache_directory: cache::get_cache_directory(home),
            legacy_cache_path: cache::get_legacy_cache_path(home),
            schedule_path: get_schedule_path(home),
            trash_directory: trash::get_trash_directory(home),
        }
    }

    pub fn count_matches(&self, path: &Path) -> Result<usize> {
        let mut match_count =
            usize::from(self.secrets.is_match(paths::get_file_name(path).as_bytes()));
        if is_log(path) {
            let Some(file) = ignore_not_found(File::open(path))? else { return Ok(0) };
            let line_filter = redact_secrets::build_parse_filter(self.secrets);
            let create_fold = |header| Ok(SecretRedactor::new_counting(self.secrets, &header));
            if let Ok(log) = reader::read_log(
                Source::from_stored_file(&file)?,
                ParseDepth::OutlineAnd(&line_filter),
                create_fold,
            ) {
                let erasure = log.fold.finish_redaction()?;
                match_count += erasure.match_count + erasure.structural_match_count;
                if log.layout.tail_state == TailState::Clean {
                    return Ok(match_count);
                }
            }
        } else if let Some(document) = self.read_derived_json(path)? {
            match_count += self.redact_json(path, document.get_root(), &mut Patch::default())?;
            // The schedules of other sessions may contain the secret.
            if self.is_schedule_file(path) && self.session_ids.is_some() {
                return Ok(match_count);
            }
        }
        if match_count > 0 {
            return Ok(match_count);
        }
        let is_match = |bytes: &[u8]| self.secrets.is_match(bytes);
        Ok(raw_scan::search_file(path, self.secrets.get_max_match_bytes(), is_match)?.into())
    }

    /// Whether `path` is a cache record, in the home or the trash.
    fn is_cache_record(&self, path: &Path) -> bool {
        path.starts_with(&self.cache_directory)
            || path.ends_with(CACHE_BACKUP_FILE)
            || path.starts_with(&self.trash_directory) && paths::get_parent(path).ends_with("cache")
    }

    /// Whether `path` is DSH's schedule file, or a copy that a repair has saved.
    fn is_schedule_file(&self, path: &Path) -> bool {
        *path == self.schedule_path
            || path.starts_with(&self.trash_directory) && path.ends_with("storages/schedule.json")
    }

    /// Parses `path` if it is valid JSON that is derived from sessions: cache records or schedules.
    fn read_derived_json(&self, path: &Path) -> Result<Option<Document>> {
        let is_derived = self.is_cache_record(path)
            || path.ends_with(REGISTRY_BACKUP_FILE)
            || *path == self.legacy_cache_path
            || self.is_schedule_file(path);
        let bytes = if is_derived { ignore_not_found(fs::read(path))? } else { None };
        Ok(bytes.and_then(|bytes| Document::parse(bytes).ok()))
    }

    /// Returns the number of matches in `root`, the content of the derived file `path`.
    fn redact_json(&self, path: &Path, root: Json, patch: &mut Patch) -> Result<usize> {
        let mut redact_value =
            |value| redact_secrets::redact_derived_file(self.secrets, value, patch);
        let Some(session_ids) = self.session_ids.as_ref().filter(|_| self.is_schedule_file(path))
        else {
            return Ok(redact_value(root));
        };
        let schedules = lossless::parse_json(&String::from_utf8_lossy(root.get_raw_bytes()))?;
        let registry = Registry { schedules, ..Registry::default() };
        let mut entries_by_id = registry.list_entries();
        entries_by_id.retain(|id, _| session_ids.contains(*id));
        let task_ids = entries_by_id.values().flat_map(|entries| entries.schedules.keys());
        Ok(task_ids.map(|id| redact_value(root.get_path(&["tables", "tasks", id]))).sum())
    }

    pub fn erase_from_file(
        &self,
        transaction: &mut Transaction,
        path: &Path,
        match_count: usize,
    ) -> Result<EditOutcome<EraseReceipt>> {
        let home = self.home;
        if is_log(path) && path.exists() && !atomic::is_stale_temp_path(path) {
            if path.starts_with(home.get_state_directory()) || path.starts_with(&home.sessions_root)
            {
                return self.rewrite_log(transaction, path).with_path_context(path);
            } else if let Some(outcome) = self.rewrite_linked_trash_log(transaction, path)? {
                return Ok(outcome);
            }
        }
        transaction.read_snapshot()?;
        // An earlier transaction may have deleted, moved or rewritten the file.
        if !path.exists() || self.count_matches(path).with_path_context(path)? == 0 {
            return Ok(EditOutcome::default());
        }
        if let Some(document) = self.read_derived_json(path).with_path_context(path)? {
            let (root, mut patch) = (document.get_root(), Patch::default());
            if self.redact_json(path, root, &mut patch)? > 0 {
                self.require_log_of_record(transaction, path)?;
                self.stage_json_patch(transaction, path, root, &patch)?;
                let receipt = EraseReceipt::from_file(path, Action::Rewritten, match_count);
                return Ok(build_outcome(home, receipt));
            }
        } else if let Ok(Some(files)) = external_files::find_search_index_files(path) {
            require_dsh_stopped(transaction, path)?;
            return Ok(stage_delete_files(transaction, home, files));
        } else if let Some(directory) = external_files::find_diff_directory(path) {
            return self.discard_diffs(transaction, directory, path);
        }
        if !self.is_deletable(path) {
            fail!(
                Refused,
                "{}: contains the secret, but dsh-erase does not modify this file type; edit or \
                 delete the file manually",
                path.display()
            );
        } else if atomic::is_stale_temp_path(path)
            && let Some(log_path) = session::find_newest_generation(paths::get_parent(path))?
            && paths::get_file_name(path).starts_with(&paths::get_file_name(&log_path))
        {
            // The file may belong to a running command, which then holds the session's lock.
            transaction.open_log(&self.locate_log(&log_path)?)?;
        }
        Ok(stage_delete_files(transaction, home, [path.into()]))
    }

    /// Whether neither DSH nor the user needs `path`. Deleting a link would leave its target.
    fn is_deletable(&self, path: &Path) -> bool {
        !path.is_symlink()
            && (atomic::is_stale_temp_path(path)
                || self.is_cache_record(path)
                || external_files::is_upload(self.home, path)
                || path.starts_with(external_files::get_resized_images_directory(self.home))
                || external_files::is_spill_file(self.home, path))
    }

    /// Fails for a cache record in a home without any log, whose logs must be in another directory.
    fn require_log_of_record(&self, transaction: &mut Transaction, path: &Path) -> Result<()> {
        let snapshot = transaction.read_snapshot()?;
        if path.starts_with(&self.cache_directory)
            && snapshot.read_index()?.list_session_ids().next().is_none()
        {
            fail!(
                Refused,
                "{}: contains the secret, but {} has no log; pass DSH's sessions directory as \
                 --root, or delete the file if its session no longer exists",
                path.display(),
                self.home.sessions_root.display()
            );
        }
        Ok(())
    }

    fn stage_json_patch(
        &self,
        transaction: &mut Transaction,
        path: &Path,
        root: Json,
        patch: &Patch,
    ) -> Result<()> {
        if *path != self.schedule_path {
            return transaction.stage_write_file(path, &patch.apply_to_line(root));
        }
        let memory = transaction.read_host_memory(Some(&BTreeSet::new()))?;
        let mut erasure = HostErasure::default();
        stage_schedule_patch(transaction, self.home, (root, patch), &memory, &mut erasure)?;
        transaction.erase_host_memory(&erasure)
    }

    /// Makes the host that uses the diff `directory` discard it, or else deletes its file `path`.
    fn discard_diffs(
        &self,
        transaction: &mut Transaction,
        directory: &Path,
        path: &Path,
    ) -> Result<EditOutcome<EraseReceipt>> {
        let memory = transaction.read_host_memory(self.session_ids.as_ref())?;
        let owners = (memory.diff_directories.into_iter())
            .filter(|(_, used_directory)| paths::is_same_path(used_directory, directory));
        let diff_session_ids: BTreeSet<_> = owners.map(|(id, _)| id).collect();
        if diff_session_ids.is_empty() {
            if !memory.has_host {
                require_dsh_stopped(transaction, path)?;
            }
            return Ok(stage_delete_files(transaction, self.home, [path.into()]));
        }
        transaction.erase_host_memory(&HostErasure { diff_session_ids, ..Default::default() })?;
        Ok(build_outcome(self.home, EraseReceipt::from_file(directory, Action::Deleted, 1)))
    }

    /// Rewrites `path` if it is the log of a trashed session whose directory is a relative link.
    fn rewrite_linked_trash_log(
        &self,
        transaction: &mut Transaction,
        path: &Path,
    ) -> Result<Option<EditOutcome<EraseReceipt>>> {
        let items = trash::list_trash_items(self.home)?;
        let is_trashed =
            items.iter().any(|item| item.session.get_directory() == paths::get_parent(path));
        is_trashed.then(|| self.rewrite_log(transaction, path).with_path_context(path)).transpose()
    }

    fn locate_log(&self, path: &Path) -> Result<Session> {
        let is_active = path.starts_with(&self.home.sessions_root)
            && session::find_newest_generation(paths::get_parent(path))?.as_deref() == Some(path);
        let location =
            if is_active { LogLocation::Home(self.home.clone()) } else { LogLocation::Inactive };
        Ok(Session { log_path: path.into(), location })
    }

    fn rewrite_log(
        &self,
        transaction: &mut Transaction,
        path: &Path,
    ) -> Result<EditOutcome<EraseReceipt>> {
        let log = self.locate_log(path)?;
        let add_advice = |error: Error| match error.cause {
            Cause::Refused if path.starts_with(&self.trash_directory) => Error::new(
                Cause::Refused,
                format!(
                    "contains the secret, but {error}; dsh-gc --prune deletes it from the trash"
                ),
            ),
            _ => error,
        };
        match self.stage_redacted_log(transaction, &log) {
            // The next scan finds the log if it was moved.
            Err(_) if !path.exists() => Err(transaction.request_restart("the log was moved")),
            result => result.map_err(add_advice),
        }
    }

    fn stage_redacted_log(
        &self,
        transaction: &mut Transaction,
        log: &Session,
    ) -> Result<EditOutcome<EraseReceipt>> {
        let header = log.read_header()?;
        if log.get_home().is_some() && !header.has_lock_support() && transaction.is_dsh_running()? {
            require_no_open_turn(log, &header, "quit the running DSH")?;
        }
        let mut draft = transaction.open_log(log)?;
        let line_filter = redact_secrets::build_parse_filter(self.secrets);
        let (redactor, revision) = draft
            .read_lenient(ParseDepth::OutlineAnd(&line_filter), |header| {
                SecretRedactor::new(self.secrets, &header)
            })?;
        let mut erasure = redactor.finish_redaction()?;
        let is_torn = revision.get_layout().tail_state != TailState::Clean;
        let mut outcome = EditOutcome::default();
        if erasure.match_count > 0 || is_torn {
            revision.rewrite_log(std::mem::take(&mut erasure.splices))?;
            update_price_rows(&mut draft, &erasure.changed_seqs)?;
            // Erase the secret even from a log that DSH refuses to load.
            let validated_log = draft.validate_lenient()?;
            if let Some(finding) = find_first_error(&validated_log)
                && find_first_error(&Draft::open_preview(log)?.validate_lenient()?).is_none()
            {
                fail!(Failed, "erasing the secret would make the log invalid: {}", finding.message);
            }
            outcome = EditOutcome::from_receipts(
                &RecordSource::with_home(self.home, &header.id, Some(log)),
                [EraseReceipt::from_log(log, &erasure, validated_log.get_history())],
            );
            stage_erased_log(transaction, log, validated_log)?;
        }
        if erasure.structural_match_count > 0 {
            let reason = "the secret occurs in an id, a key or another structural field, which cannot \
                       be changed; dsh-rm-session --permanent deletes the session";
            let error = Error::new(Cause::Refused, reason).with_context(log.log_path.display());
            outcome.merge_outcome(build_skipped_outcome(self.home, &log.log_path, error));
        }
        Ok(outcome)
    }
}

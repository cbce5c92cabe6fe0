//! Erases what the erased events left outside the logs: files, schedules and the memory of DSH.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
};

use super::EraseJob;
use crate::{
    codec::{
        chunks::Source,
        json::{Document, Json, Patch},
        lines,
    },
    error::{PathContext, Result, ignore_not_found},
    fs::{atomic, paths},
    home::{
        external_files::{self, FileReferences},
        inventory::temp_files::FileUsage,
        session::list_generations,
        session_graph::SessionGraph,
        sqlite_store, trash,
        trash::{CACHE_BACKUP_FILE, REGISTRY_BACKUP_FILE},
    },
    ops::erase::{
        Action, EraseReceipt, build_outcome, build_skipped_outcome, require_dsh_stopped,
        schedules::{get_schedule_path, stage_schedule_patch},
        stage_delete_files,
    },
    transaction::{HostErasure, HostMemory, Transaction},
};

fn read_json(path: &Path) -> Result<Option<Document>> {
    let bytes = ignore_not_found(fs::read(path)).with_path_context(path)?;
    Ok(bytes.and_then(|bytes| Document::parse(bytes).ok()))
}

impl EraseJob<'_> {
    pub(super) fn erase_external_text(
        &mut self,
        transaction: &mut Transaction,
        graph: &SessionGraph,
    ) -> Result<()> {
        let ids = self.list_erased_session_ids();
        let (memory, mut erasure) =
            (transaction.read_host_memory(Some(&ids))?, HostErasure::default());
        let usage = std::mem::take(&mut *self.file_usage.lock().unwrap());
        let mut files = self.list_obsolete_copies(graph, &ids)?;
        files.extend(self.erase_jobs(graph, &usage, &memory, &mut erasure)?);
        files.extend(self.erase_diffs(graph, &memory, &mut erasure)?);
        self.delete_schedules(transaction, graph, &memory, &mut erasure)?;

        let attachments = self.list_unshared_attachments(graph, usage.references, &files)?;
        let (uploads, mut images): (Vec<_>, Vec<_>) =
            attachments.into_iter().partition(|path| external_files::is_upload(self.home, path));
        files.extend(uploads);
        let index_files = self.home.list_search_index_files()?;
        match index_files.first().map(|path| (path, require_dsh_stopped(transaction, path))) {
            Some((path, Err(error))) => {
                self.outcome.merge_outcome(build_skipped_outcome(self.home, path, error))
            }
            _ => files.extend(index_files),
        }
        self.outcome.merge_outcome(stage_delete_files(transaction, self.home, files));
        if !images.is_empty() {
            let directory = external_files::get_resized_images_directory(self.home);
            images.extend(paths::list_files_recursively(&directory, &mut Vec::new()));
        }
        // A turn fails while a visible image is missing, so delete images after storing the logs.
        for image in images {
            let receipt = EraseReceipt::from_file(&image, Action::Deleted, 1);
            self.outcome.merge_outcome(build_outcome(self.home, receipt));
            transaction.stage_remove_path(image);
        }
        transaction.erase_host_memory(&erasure)
    }

    /// Returns the older generations, saved logs, saved cache records and stale temporary files of
    /// the sessions `ids`.
    fn list_obsolete_copies(
        &self,
        graph: &SessionGraph,
        ids: &BTreeSet<String>,
    ) -> Result<BTreeSet<PathBuf>> {
        let mut files = BTreeSet::new();
        for directory in self.erased_logs.keys().map(|log| paths::get_parent(log)) {
            let mut generations = list_generations(directory).with_path_context(directory)?;
            // A renamed copy can be the only log in its directory that has the messages.
            if generations.pop().is_some_and(|newest| self.erased_logs.contains_key(&newest)) {
                files.extend(
                    generations.into_iter().filter(|log| !self.erased_logs.contains_key(log)),
                );
            }
            let entries = paths::list_directory(directory).with_path_context(directory)?;
            files.extend(entries.into_iter().filter(|path| {
                path.ends_with(CACHE_BACKUP_FILE)
                    || atomic::is_stale_temp_path(path)
                        && !paths::get_file_name(path).contains(&*atomic::PROCESS_TOKEN)
            }));
        }
        for session_files in ids.iter().map(|id| graph.list_session_files(id)) {
            for item in session_files.list_trash_items()? {
                if item.category.stores_directories() {
                    files.extend(
                        item.get_cache_record_paths().into_iter().filter(|path| path.exists()),
                    );
                } else if !self.erased_logs.contains_key(&item.path) {
                    files.insert(item.path.clone());
                }
            }
            files.extend(session_files.list_partly_removed_directories());
        }
        Ok(files)
    }

    /// Adds the started jobs to `erasure`. Returns the spill files of the erased calls and jobs.
    fn erase_jobs(
        &mut self,
        graph: &SessionGraph,
        usage: &FileUsage,
        memory: &HostMemory,
        erasure: &mut HostErasure,
    ) -> Result<Vec<PathBuf>> {
        let mut files = usage.list_job_output_files(graph)?;
        for job in &memory.jobs {
            let is_started =
                self.erased_logs.values().any(|log| log.started_objects.job_ids.contains(&job.id));
            files
                .retain(|path| !job.spill_paths.iter().any(|used| paths::is_same_path(used, path)));
            if is_started && !job.is_erased {
                erasure.erased_job_ids.insert(job.id.clone());
                files.extend(job.spill_paths.iter().filter(|path| path.exists()).cloned());
            }
        }
        if !erasure.erased_job_ids.is_empty() {
            let receipt =
                EraseReceipt::from_jobs(self.home, Vec::from_iter(erasure.erased_job_ids.clone()));
            self.outcome.merge_outcome(build_outcome(self.home, receipt));
        }
        let spill_files = graph.list_temp_paths().spill_files.iter();
        files.extend(spill_files.filter(|path| usage.references.has_spill_file(path)).cloned());
        Ok(files)
    }

    /// Discards the diffs of each session in which an erased call may have edited a file. All turns
    /// share one directory. Returns the directories that no host uses.
    fn erase_diffs(
        &mut self,
        graph: &SessionGraph,
        memory: &HostMemory,
        erasure: &mut HostErasure,
    ) -> Result<Vec<PathBuf>> {
        let mut directories = Vec::new();
        for log in self.erased_logs.values() {
            if !log.started_objects.has_tool_calls || log.changed_seqs.is_empty() {
                continue;
            }
            directories.extend(graph.list_session_files(&log.id).list_diff_directories()?);
            if let Some(directory) = memory.diff_directories.get(&log.id)
                && erasure.diff_session_ids.insert(log.id.clone())
            {
                let receipt = EraseReceipt::from_file(directory, Action::Deleted, 1);
                self.outcome.merge_outcome(build_outcome(self.home, receipt));
            }
        }
        let used_directories = || memory.diff_directories.values();
        directories.retain(|path| !used_directories().any(|used| paths::is_same_path(used, path)));
        Ok(directories)
    }

    /// Deletes the schedules that the erased calls created, also from a trashed session.
    fn delete_schedules(
        &mut self,
        transaction: &mut Transaction,
        graph: &SessionGraph,
        memory: &HostMemory,
        erasure: &mut HostErasure,
    ) -> Result<()> {
        let started_ids =
            self.erased_logs.values().flat_map(|log| &log.started_objects.schedule_ids);
        let started_ids: BTreeSet<_> = started_ids.cloned().collect();
        if started_ids.is_empty() {
            return Ok(());
        }
        let mut remove_tasks = |path: &Path, tasks: Json, task_ids: &BTreeSet<String>| {
            let (mut patch, mut receipt) =
                (Patch::default(), EraseReceipt::from_file(path, Action::Rewritten, 0));
            for id in task_ids.iter().filter(|id| tasks.get(id).exists()) {
                patch.remove_value(tasks.get(id));
                receipt.match_count += 1;
                receipt.deleted_schedules.push(id.clone());
            }
            (!patch.is_empty()).then(|| {
                self.outcome.merge_outcome(build_outcome(graph.get_home(), receipt));
                patch
            })
        };
        let directories = self.erased_logs.keys().map(|log| paths::get_parent(log));
        for path in
            BTreeSet::from_iter(directories.map(|directory| directory.join(REGISTRY_BACKUP_FILE)))
        {
            if let Some(document) = read_json(&path)?
                && let Some(patch) =
                    remove_tasks(&path, document.get_root().get("schedules"), &started_ids)
            {
                transaction.stage_write_file(&path, &patch.apply_to_line(document.get_root()))?;
            }
        }
        for path in trash::list_saved_schedule_files(self.home)? {
            if let Some(document) = read_json(&path)?
                && let root = document.get_root()
                && let Some(patch) =
                    remove_tasks(&path, root.get_path(&["tables", "tasks"]), &started_ids)
            {
                transaction.stage_write_file(&path, &patch.apply_to_line(root))?;
            }
        }
        // A fork inherits the call, but the schedule still belongs to the origin.
        let snapshot = transaction.read_snapshot()?;
        let mut entries_by_id = snapshot.read_registry()?.list_entries();
        entries_by_id.retain(|id, _| self.erased_logs.values().any(|log| log.id == *id));
        let owned_ids = entries_by_id.values().flat_map(|entries| entries.schedules.keys());
        let task_ids = owned_ids.filter(|id| started_ids.contains(*id)).cloned().collect();
        let path = get_schedule_path(self.home);
        if let Some(document) = read_json(&path)?
            && let root = document.get_root()
            && let Some(patch) = remove_tasks(&path, root.get_path(&["tables", "tasks"]), &task_ids)
        {
            stage_schedule_patch(transaction, self.home, (root, &patch), memory, erasure)?;
        }
        Ok(())
    }

    /// Returns the attachments in `references` that no remaining event references. The logs in
    /// `deleted_files` do not count.
    fn list_unshared_attachments(
        &mut self,
        graph: &SessionGraph,
        mut references: FileReferences,
        deleted_files: &BTreeSet<PathBuf>,
    ) -> Result<Vec<PathBuf>> {
        let erased_count = references.attachment_hashes.len();
        // The sessions in a SQLite store cannot be read, and may reference any attachment.
        if sqlite_store::has_store(self.home) {
            references.attachment_hashes.clear();
        }
        let logs = if references.attachment_hashes.is_empty() {
            Vec::new()
        } else {
            graph.list_stored_logs()?
        };
        for log in
            logs.iter().map(|log| &log.session.log_path).filter(|log| !deleted_files.contains(*log))
        {
            let file = File::open(log).with_path_context(log)?;
            let redacted_seqs =
                self.erased_logs.get(log).map_or_default(|log| &log.changed_seqs[..]);
            let has_attachment =
                |line: &[u8]| external_files::find_attachment_hashes(line).next().is_some();
            let read_result =
                lines::read_lines(Source::from_stored_file(&file)?, &has_attachment, &mut |line| {
                    let seq = line.json.ok().and_then(|json| json.get("seq").as_u64());
                    if seq.is_some_and(|seq| redacted_seqs.binary_search(&seq).is_err()) {
                        external_files::find_attachment_hashes(line.bytes)
                            .for_each(|hash| _ = references.attachment_hashes.remove(&hash));
                    }
                    Ok(())
                });
            read_result.with_path_context(log)?;
        }
        if references.attachment_hashes.len() < erased_count {
            self.outcome
                .notes
                .push("an attachment was kept, because another turn or session uses it".into());
        }
        references.list_attachment_files(self.home)
    }
}

//! Stages the steps that create, move, delete and restore whole sessions, with their cache records,
//! queued rows and registry entries.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write},
    mem,
    path::{Path, PathBuf},
};

use super::{RegistryUpdate, Step, Transaction, TransactionRunner, ValidatedLog};
use crate::{
    codec::{chunks::Source, json::lossless, lines, writer::Writer},
    error::{PathContext, Result, fail},
    fs::{atomic, paths},
    home::{
        Home, Session, cache, inventory,
        path_encoding::Generation,
        queue::Queue,
        registry::{self, RegistryEntries},
        session::{LogLocation, find_newest_generation},
        trash::{REGISTRY_BACKUP_FILE, TrashCategory, TrashItem},
    },
};

impl Transaction<'_> {
    /// Stages the removal of the sessions `ids`, each listed after its parent and locked if it
    /// exists. They move to `category` in the trash with their cache records and registry entries.
    /// If `category` is `None`, all of their files are deleted, including those in the trash.
    pub fn stage_delete_sessions(
        &mut self,
        ids: &[String],
        category: Option<TrashCategory>,
    ) -> Result<()> {
        let snapshot = self.read_snapshot()?;
        let graph = snapshot.read_graph()?;
        let mut entries_by_id = match (snapshot.read_registry(), category) {
            // Subagents rarely have entries, and an invalid file has none that DSH would use.
            (Err(_), Some(TrashCategory::Subagent) | None) => Default::default(),
            (registry, _) => registry?.list_entries(),
        };
        let mut record_paths = Vec::new();
        for id in ids.iter().rev() {
            let (files, entries) =
                (graph.list_session_files(id), entries_by_id.remove(id.as_str()));
            let is_top_level = graph
                .home_tree
                .entries
                .get(id)
                .is_some_and(|entry| entry.get_parent_id().is_none());
            if entries.is_some() || is_top_level {
                self.stage_registry_update(RegistryUpdate::Remove { id: id.clone() });
            }
            let saved_record = files
                .get_session()
                .and(category)
                .and_then(|_| cache::get_record_path(&snapshot.home, id));
            record_paths.extend(
                files
                    .list_cache_records()?
                    .iter()
                    .filter(|path| Some(*path) != saved_record.as_ref())
                    .cloned(),
            );
            match (files.get_session(), category) {
                (Some(session), Some(category)) => {
                    self.stage_trash_session(session, category, entries)?
                }
                (Some(session), None) => {
                    self.stage_remove_link_targets(session.get_directory())?;
                    self.steps.push(Step::RemoveSession {
                        expected: self.get_stamp(session),
                        path: session.get_directory().into(),
                    });
                }
                (None, _) => {}
            }
            if category.is_none() {
                files
                    .list_trash_items()?
                    .iter()
                    .try_for_each(|item| self.stage_purge_item(item))?;
                files
                    .list_partly_removed_directories()
                    .into_iter()
                    .for_each(|path| self.stage_remove_path(path));
            }
        }
        if !record_paths.is_empty() || ids.iter().any(|id| graph.home_tree.entries.contains_key(id))
        {
            self.steps.push(Step::RemoveCacheRecords {
                ids: ids.iter().cloned().collect(),
                paths: record_paths,
            });
        }
        ids.iter().for_each(|id| self.mark_stale(id));
        Ok(())
    }

    fn stage_trash_session(
        &mut self,
        session: &Session,
        category: TrashCategory,
        entries: Option<RegistryEntries>,
    ) -> Result<()> {
        let directory = session.get_directory();
        if let Some(entries) = entries {
            // A backup remains in the directory while the update of an earlier restore is pending.
            let backup_path = directory.join(REGISTRY_BACKUP_FILE);
            let entries =
                registry::read_json_file::<RegistryEntries>(&backup_path)?.merge_entries(entries);
            self.stage_write_file(
                &backup_path,
                lossless::format_json(&serde_json::to_value(entries)?, false).as_bytes(),
            )?;
        }
        let destination = self.get_trash_path(category, directory)?;
        self.steps.push(Step::TrashSession {
            expected: self.get_stamp(session),
            id: session.get_id(),
            path: directory.into(),
            destination,
        });
        Ok(())
    }

    fn stage_remove_link_targets(&mut self, directory: &Path) -> Result<()> {
        inventory::list_link_targets(directory)?
            .into_iter()
            .for_each(|path| self.stage_remove_path(path));
        Ok(())
    }

    /// Stages the removal of the link targets of `item`, except those that a session in the home or
    /// a remaining deleted copy resolves to.
    fn stage_remove_unshared_targets(&mut self, item: &TrashItem) -> Result<()> {
        let mut targets = inventory::list_link_targets(&item.path)?;
        if targets.is_empty() {
            return Ok(());
        }
        let snapshot = self.read_snapshot()?;
        let graph = snapshot.read_graph()?;
        let is_removed = |copy: &TrashItem| {
            let removes_copy =
                |step: &Step| matches!(step, Step::RemovePath { path } if *path == copy.path);
            copy.path == item.path || self.steps.iter().any(removes_copy)
        };
        let copies = graph.read_trash_index()?.iter_deleted_copies(&item.id);
        let entries = graph.home_tree.entries.values().chain(&graph.home_tree.duplicates);
        let sessions = (entries.map(|entry| &entry.session))
            .chain(copies.filter(|copy| !is_removed(copy)).map(|copy| &copy.session));
        for directory in sessions.map(Session::get_directory) {
            for path in paths::list_directory(directory).with_path_context(directory)? {
                targets.remove(&paths::resolve_symlinks(&path));
            }
        }
        targets.into_iter().for_each(|path| self.stage_remove_path(path));
        Ok(())
    }

    /// Stages the permanent deletion of the trash `item`.
    pub fn stage_purge_item(&mut self, item: &TrashItem) -> Result<()> {
        if item.category.stores_directories() {
            self.stage_remove_unshared_targets(item)?;
            let [_, legacy_record] = item.get_cache_record_paths();
            self.steps
                .extend(legacy_record.exists().then_some(Step::RemovePath { path: legacy_record }));
        }
        self.operation.sessions.insert(item.id.clone());
        self.stage_remove_path(item.path.clone());
        Ok(())
    }

    /// Stages the move of a deleted session to `destination`, with its cache record and registry
    /// entries. `log` is its edited log, from `open_log`.
    pub fn stage_restore_session(
        &mut self,
        item: &TrashItem,
        destination: PathBuf,
        log: Option<ValidatedLog>,
    ) -> Result<()> {
        require_no_log(&destination)?;
        let log = log.filter(ValidatedLog::is_changed);
        let cwd = log.as_ref().and_then(|log| log.get_history().header.cwd.clone());
        let file = log.map(|log| self.prepare_log_copy(&item.session, log)).transpose()?;
        let cache_backup = item.get_cache_record_paths().into_iter().find(|path| path.exists());
        if item.session.get_directory().join(REGISTRY_BACKUP_FILE).exists() {
            self.stage_registry_update(RegistryUpdate::Restore { id: item.id.clone() });
        }
        self.mark_stale(&item.id);
        self.steps.push(Step::RestoreSession {
            id: item.id.clone(),
            path: item.path.clone(),
            destination,
            file,
            cache_backup,
            cwd,
        });
        Ok(())
    }

    /// Stages the move of a saved log into the directory of the locked `session`, overwriting any
    /// file of the same name. Without `session`, it creates the session.
    pub fn stage_restore_log(&mut self, item: &TrashItem, session: Option<&Session>) -> Result<()> {
        let directory = session.map_or(&*item.original_directory, Session::get_directory);
        let path = directory.join(paths::get_file_name(&item.path));
        let file = self.prepare_file(&path, |path| {
            atomic::copy_to_temp_file(&item.path, path).with_path_context(path)
        })?;
        self.steps.push(match session {
            Some(session) => Step::ReplaceLog { expected: self.get_stamp(session), file },
            None => Step::CreateSession { file },
        });
        self.mark_stale(&item.id);
        self.stage_purge_item(item)
    }

    /// Stages the creation of a session from `log`, which was never stored. Returns the session.
    pub fn stage_create_session(
        &mut self,
        mut log: ValidatedLog,
        is_compressed: bool,
    ) -> Result<Session> {
        let (home, header) = (self.require_home()?, log.get_history().header.clone());
        let directory = home.get_session_directory(header.cwd.as_deref(), &header.id);
        require_no_log(&directory)?;
        self.stage_restore_referenced_attachments(&log)?;
        let log_path = directory
            .join(Generation { version: header.version, is_compressed }.format_file_name());
        let file = self.prepare_file(&log_path, |path| {
            let temp_file = atomic::create_temp_file(path)?;
            let mut writer = Writer::new(temp_file.as_file(), is_compressed);
            writer.is_at_header = true;
            lines::read_line_batches(Source::from_stored_file(&log.working_copy.file)?, |text| {
                Ok(writer.write_all(text)?)
            })?;
            log.copy_appended(&mut writer).and_then(|()| writer.flush())?;
            drop(writer);
            Ok(temp_file)
        })?;
        self.mark_stale(&header.id);
        self.steps.push(Step::CreateSession { file });
        Ok(Session { log_path, location: LogLocation::Home(home.clone()) })
    }

    /// Stages a private copy of `source` at each of `destinations`, as hard links where possible.
    /// It is made now, so `source` need not exist when an interrupted plan is completed.
    pub fn stage_import_file<'p>(
        &mut self,
        source: &Path,
        destinations: impl IntoIterator<Item = &'p PathBuf>,
    ) -> Result<()> {
        let mut first_copy = None;
        for destination in destinations {
            let create_copy = |path: &Path| {
                if let Some(first_copy) = &first_copy {
                    let link = atomic::create_temp_file(path)?;
                    fs::remove_file(link.path())?;
                    if fs::hard_link(first_copy, link.path()).is_ok() {
                        return Ok(link);
                    }
                }
                let temp_file = atomic::create_temp_file(path)?;
                let mut source_file = File::open(source).with_path_context(source)?;
                io::copy(&mut source_file, &mut temp_file.as_file()).with_path_context(path)?;
                Ok(temp_file)
            };
            let file = self.prepare_file(destination, create_copy)?;
            first_copy.get_or_insert_with(|| file.temp_path.clone());
            self.steps.push(Step::WriteFile { file });
        }
        Ok(())
    }

    /// Calls `stage`, and discards the steps that it has staged if it fails.
    pub fn stage_or_discard<T>(&mut self, stage: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let (step_count, update_count) = (self.steps.len(), self.registry_updates.len());
        let (temp_count, release_count) = (self.temp_paths.len(), self.sessions_to_release.len());
        let old_sessions = mem::take(&mut self.operation.sessions);
        let result = stage(self);
        let new_sessions = mem::replace(&mut self.operation.sessions, old_sessions);
        if result.is_ok() {
            self.operation.sessions.extend(new_sessions);
        } else {
            self.steps.truncate(step_count);
            self.registry_updates.truncate(update_count);
            self.sessions_to_release.truncate(release_count);
            self.temp_paths.drain(temp_count..).for_each(|path| drop(fs::remove_file(path)));
        }
        result
    }

    /// Stages the move of the locked `session` to `destination`, and stores its edited `log`.
    pub fn stage_move_session(
        &mut self,
        session: &Session,
        destination: PathBuf,
        log: Option<ValidatedLog>,
    ) -> Result<()> {
        let path = session.get_directory().to_owned();
        if path != destination {
            require_no_log(&destination)?;
        }
        if let Some(log) = &log {
            self.stage_trim_cache_record(&session.get_id(), log.get_history().header.cwd.clone());
        }
        let file = log.map(|log| self.prepare_log_copy(session, log)).transpose()?;
        self.mark_stale(&session.get_id());
        self.steps.push(Step::MoveSession {
            expected: self.get_stamp(session),
            path,
            destination,
            file,
        });
        Ok(())
    }

    /// Stages the removal of the rows that an edit can make stale, and sets the record's `cwd`.
    pub fn stage_trim_cache_record(&mut self, id: &str, cwd: Option<String>) {
        self.steps.push(Step::TrimCacheRecord { id: id.into(), cwd });
    }

    /// Stages the removal of the cache record of session `id`, including DSH's copies of it.
    pub fn stage_remove_cache_records(&mut self, id: &str) -> Result<()> {
        let paths = self.read_snapshot()?.read_index()?.list_cache_records(id)?.to_vec();
        self.mark_stale(id);
        self.steps.push(Step::RemoveCacheRecords { ids: [id.into()].into(), paths });
        Ok(())
    }

    /// Stages the queueing of the catalog rows of `child_ids`, to retire once `parent_id` is idle.
    pub fn stage_enqueue_rows(
        &mut self,
        parent_id: &str,
        child_ids: BTreeSet<String>,
    ) -> Result<()> {
        let snapshot = self.read_snapshot()?;
        if child_ids.is_subset(snapshot.read_queue()?.get(parent_id).unwrap_or(&BTreeSet::new())) {
            return Ok(());
        }
        self.operation.sessions.insert(parent_id.into());
        self.steps.push(Step::EnqueueRows { parent_id: parent_id.into(), child_ids });
        Ok(())
    }

    pub fn stage_dequeue_rows(&mut self, parent_id: &str, child_ids: BTreeSet<String>) {
        self.operation.sessions.insert(parent_id.into());
        self.steps.push(Step::DequeueRows { rows: Queue::from([(parent_id.into(), child_ids)]) });
    }

    /// All updates share one step, so that each registry file is written once.
    pub fn stage_registry_update(&mut self, update: RegistryUpdate) {
        self.operation.sessions.extend(update.get_session_id().map(Into::into));
        self.registry_updates.push(update);
    }
}

impl TransactionRunner {
    /// Creates the directory of `home` if only its parent exists, as before DSH's first start.
    pub fn create_home(&self, home: &Home) -> Result<()> {
        if self.dry_run || !paths::get_parent(&home.directory).is_dir() {
            return Ok(());
        }
        atomic::create_directories(&home.directory).with_path_context(&home.directory)
    }
}

fn require_no_log(directory: &Path) -> Result<()> {
    if find_newest_generation(directory).with_path_context(directory)?.is_some() {
        fail!(Refused, "session {} already exists in the home", paths::get_file_name(directory));
    }
    Ok(())
}

//! Plans how the files of one session become the log that DSH expects, without losing a turn.
//!
//! A copy that adds no message is moved to the trash. Of copies that have diverged, one keeps the
//! id and each other becomes a new session.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::{
    branch_subagents::list_branch_subagents,
    edit_transfer::{LogCopy, MissingEdits},
    log_outline::{LogOutline, is_empty_file},
};
use crate::{
    edits::repair::{RepairOptions, derived_session},
    error::{Cause, Error, Result, fail},
    events::{Header, NEWEST_VERSION},
    fs::paths,
    home::{
        Home,
        log_files::{Defect, LogFile},
        path_encoding::Generation,
        session::list_generations,
        trash,
    },
    ops::repair,
    transaction::{Draft, ValidatedLog},
};

/// The files of one session, and what each contains.
pub(super) struct SessionCopies<'a> {
    pub home: &'a Home,
    pub id: &'a str,
    pub files: &'a [LogFile],
    /// Indexed like `files`.
    pub outlines: Vec<Result<LogOutline>>,
    is_tree_compressed: bool,
}

/// A log that remains a session.
pub(super) struct KeptLog {
    pub file_index: usize,
    /// `None` if its bytes stay the same.
    pub log: Option<ValidatedLog>,
    /// Describes the edits that it has received from other copies.
    pub edit_summary: String,
    /// The subagents that move with it to a new session.
    pub child_ids: BTreeSet<String>,
}

pub(super) struct MergePlan {
    /// The log that keeps the id, and the path at which DSH expects it.
    pub main_log: Option<(KeptLog, PathBuf)>,
    pub diverged_logs: Vec<KeptLog>,
}

impl MergePlan {
    pub fn get_log_path(&self) -> Option<PathBuf> {
        self.main_log.as_ref().map(|(_, path)| path.clone())
    }
}

impl<'a> SessionCopies<'a> {
    pub fn read(
        home: &'a Home,
        id: &'a str,
        files: &'a [LogFile],
        is_tree_compressed: bool,
    ) -> Self {
        let read_outline = |file: &LogFile| match file.path.is_file() {
            true => LogOutline::read(&file.path),
            false => fail!(Refused, "it is not a regular file"),
        };
        Self {
            home,
            id,
            files,
            outlines: files.iter().map(read_outline).collect(),
            is_tree_compressed,
        }
    }

    pub fn iter_copies(&self) -> impl Iterator<Item = (usize, LogCopy<'_>)> {
        self.files.iter().zip(&self.outlines).enumerate().filter_map(|(index, (file, outline))| {
            Some((index, LogCopy { path: &file.path, outline: outline.as_ref().ok()? }))
        })
    }

    /// Returns the copies that no other copy contains. The first keeps the id.
    fn select_kept_copies(&self, listed_directory: Option<&str>) -> Vec<(usize, LogCopy<'_>)> {
        let mut copies: Vec<_> = self.iter_copies().collect();
        let rank_location = |index: usize, outline: &LogOutline| {
            let cwd = outline.history.header.cwd.as_deref().map(Path::new);
            let is_listed = cwd
                .zip(listed_directory)
                .is_some_and(|(cwd, directory)| paths::is_same_path(cwd, Path::new(directory)));
            (self.files[index].defect.is_none(), is_listed, cwd.is_some_and(Path::is_dir))
        };
        copies.sort_by_cached_key(|&(index, LogCopy { path, outline })| {
            let content_rank = (
                outline.messages.len(),
                outline.damage.is_none(),
                outline.history.header.version,
                outline.history.next_seq,
            );
            let modified_time = path.metadata().and_then(|metadata| metadata.modified()).ok();
            Reverse((content_rank, rank_location(index, outline), modified_time))
        });
        // The session continues with the history that DSH has shown, or with an extension of it.
        let shown_copy =
            copies.iter().rev().max_by_key(|(index, copy)| rank_location(*index, copy.outline));
        let shown_outline = shown_copy.map(|(_, copy)| copy.outline);
        let mut kept_copies = Vec::<(usize, LogCopy)>::new();
        for (index, copy) in copies {
            if !kept_copies.iter().any(|(_, kept)| kept.outline.contains_messages_of(copy.outline))
            {
                kept_copies.push((index, copy));
            }
        }
        kept_copies.sort_by_key(|(_, kept)| {
            !shown_outline.is_some_and(|shown| kept.outline.contains_messages_of(shown))
        });
        kept_copies
    }

    /// Fails if a repair could lose a turn, or show what one copy has hidden or erased.
    /// `listed_directory` is the path of the workspace that lists the session.
    pub fn plan_merge(
        &self,
        listed_directory: Option<&str>,
        options: &RepairOptions,
    ) -> Result<MergePlan> {
        let kept_copies = self.select_kept_copies(listed_directory);
        for (index, file) in self.files.iter().enumerate() {
            let (path, is_kept) =
                (file.path.display(), kept_copies.iter().any(|kept| kept.0 == index));
            let read_error = match &self.outlines[index] {
                Ok(outline) => outline.read_error.as_ref(),
                Err(error) => Some(&error.message),
            };
            let has_identical_copy = || {
                kept_copies
                    .iter()
                    .any(|(_, kept)| paths::have_same_bytes(kept.path, &file.path).unwrap_or(false))
            };
            if file.path.is_symlink() {
                fail!(
                    Refused,
                    "{path} is a symbolic link; move the redundant file out of the sessions tree"
                );
            } else if let Some(reason) = read_error
                && !(is_kept || options.force || is_empty_file(&file.path) || has_identical_copy())
            {
                fail!(
                    Refused,
                    "{path} may contain turns that cannot be read ({reason}); --force moves it to the trash"
                );
            }
        }
        if !options.force {
            self.require_not_deleted()?;
        }
        let plan_main_log = |&(index, copy): &(usize, LogCopy)| -> Result<_> {
            let path = self.find_expected_path(&copy.outline.history.header)?;
            Ok((self.plan_kept_log(index, copy, None, BTreeSet::new(), options)?, path))
        };
        let main_log = kept_copies.first().map(plan_main_log).transpose()?;
        let plan_diverged_log = |position: usize| {
            let (index, copy) = kept_copies[position];
            let line_digests = copy.outline.events.iter().map(|event| event.line_digest);
            let id_seed = line_digests.fold(0, |seed: u64, digest| seed.rotate_left(1) ^ digest);
            let id = derived_session::derive_session_id(&copy.outline.history.header, id_seed);
            let earlier_paths = kept_copies[..position].iter().map(|(_, earlier)| earlier.path);
            let child_ids = list_branch_subagents(self.home, copy.path, earlier_paths)?;
            self.plan_kept_log(index, copy, Some(&id), child_ids, options)
        };
        let diverged_logs = (1..kept_copies.len()).map(plan_diverged_log).collect::<Result<_>>()?;
        Ok(MergePlan { main_log, diverged_logs })
    }

    /// A copy must not revive a deleted session, whose log may have been edited after the copy.
    fn require_not_deleted(&self) -> Result<()> {
        let is_copy = |file: &LogFile| {
            matches!(
                file.defect,
                Some(Defect::WrongDirectoryName | Defect::InProjectDirectory | Defect::CopyName)
            )
        };
        let is_deleted_session =
            |item: &trash::TrashItem| item.category.stores_directories() && item.id == self.id;
        if self.files.iter().all(is_copy)
            && trash::list_trash_items(self.home)?.iter().any(is_deleted_session)
        {
            fail!(
                Refused,
                "it is a copy of the deleted session {}; delete the copy, or first restore the session with dsh-restore --trashed",
                self.id
            );
        }
        Ok(())
    }

    fn owns_path(&self, path: &Path) -> bool {
        let mut own_paths =
            self.files.iter().flat_map(|file| file.superseded_paths.iter().chain([&file.path]));
        own_paths.any(|own_path| is_same_entry(own_path, path))
    }

    fn find_expected_path(&self, header: &Header) -> Result<PathBuf> {
        let directory = self.home.get_session_directory(header.cwd.as_deref(), &header.id);
        // A file system that ignores case has the directory, and its lock, under another spelling.
        let mut own_directories = self.files.iter().map(LogFile::get_directory);
        let directory =
            own_directories.find(|own| paths::is_same_path(own, &directory)).unwrap_or(&directory);
        if let Some(path) = list_generations(directory)?.iter().find(|path| !self.owns_path(path)) {
            fail!(
                Refused,
                "its directory contains {}, which is the log of another session",
                path.display()
            );
        }
        let generation =
            Generation { version: header.version, is_compressed: self.is_tree_compressed };
        Ok(directory.join(generation.format_file_name()))
    }

    fn plan_kept_log(
        &self,
        file_index: usize,
        copy: LogCopy,
        new_id: Option<&str>,
        child_ids: BTreeSet<String>,
        options: &RepairOptions,
    ) -> Result<KeptLog> {
        let (file, path) = (&self.files[file_index], copy.path.display());
        let other_copies = self.iter_copies().filter(|(index, _)| *index != file_index);
        let edits = MissingEdits::find_edits(copy.outline, other_copies.map(|(_, other)| other))?;
        let keeps_bytes =
            edits.is_empty() && new_id.is_none() && file.is_compressed == self.is_tree_compressed;
        // A damaged log must not replace another. The check of the log repairs one that does not.
        let is_only_log = self.files.len() == 1 && file.defect != Some(Defect::WrongVersion);
        let damage = copy
            .outline
            .damage
            .as_ref()
            .filter(|_| !(is_only_log || keeps_bytes && file.defect.is_none()));
        let build_refusal = |reason: &str| {
            Error::new(
                Cause::Refused,
                format!(
                    "{path} is damaged ({reason}); repair a copy of it outside the home, and put that in its place"
                ),
            )
        };
        // If the header's version is the damage, a repair would apply the rules of the wrong format.
        let has_doubtful_version = file.defect == Some(Defect::WrongVersion)
            && copy.outline.history.header.version < NEWEST_VERSION;
        let build_log = || edits.build_log(copy, new_id, &child_ids, &options.placeholder);
        let log = match (damage, &copy.outline.read_error) {
            (None, _) if keeps_bytes => None,
            (_, Some(reason)) => return Err(build_refusal(reason)),
            (Some(reason), _) if has_doubtful_version => return Err(build_refusal(reason)),
            (Some(reason), _) => {
                let log = build_log().and_then(|mut log| {
                    let text_file = tempfile::tempfile()?;
                    log.write_text(&mut &text_file)?;
                    repair::repair_log(Draft::from_text_file(text_file)?, options)
                });
                let result = log.ok().filter(|result| result.derived_sessions.is_empty());
                Some(result.ok_or_else(|| build_refusal(reason))?.log)
            }
            (None, None) => Some(build_log()?),
        };
        let findings = log.iter().flat_map(ValidatedLog::list_findings);
        if let Some(finding) =
            findings.filter(|_| copy.outline.damage.is_none()).find(|finding| finding.is_damage())
        {
            fail!(Refused, "DSH would not load the merged log: {}", finding.message);
        }
        let mut edit_summary =
            damage.map_or_default(|reason| format!("; repaired its damage ({reason})"));
        for (count, noun, verb) in [
            (edits.hidden_seqs.len(), "messages", "hid"),
            (edits.count_erased_events(), "events", "erased or retired"),
        ] {
            edit_summary.extend(
                (count > 0).then(|| format!("; {verb} {count} of its {noun}, as another copy has")),
            );
        }
        Ok(KeptLog { file_index, log, edit_summary, child_ids })
    }
}

/// Unlike `is_same_path`, distinguishes two hard links of one file.
pub(super) fn is_same_entry(left: &Path, right: &Path) -> bool {
    left.file_name() == right.file_name()
        && paths::is_same_path(paths::get_parent(left), paths::get_parent(right))
}

//! Stages the steps for files that belong to no single session: attachments and orphaned cache
//! records.

use std::{collections::BTreeSet, path::PathBuf};

use super::{Step, Transaction, ValidatedLog};
use crate::{
    codec::chunks::Source,
    error::{Result, fail},
    fs::paths,
    home::{
        attachment_references::HashSearch,
        attachments::{self, Attachment, TRASH_CATEGORY_DIRECTORY},
        trash,
    },
};

impl Transaction<'_> {
    pub fn stage_trash_attachment(&mut self, attachment: &Attachment) -> Result<()> {
        let trash_root = trash::get_trash_directory(self.require_home()?)
            .join(&self.operation.batch)
            .join(TRASH_CATEGORY_DIRECTORY);
        self.steps.extend(attachment.entries.iter().map(|entry| Step::TrashFile {
            path: attachment.root.join(entry),
            destination: trash_root.join(entry),
        }));
        Ok(())
    }

    /// Stages the return of those files of the trashed `attachment` that the home lacks. Returns
    /// whether there are any.
    pub fn stage_restore_attachment(&mut self, attachment: &Attachment) -> Result<bool> {
        let (root, step_count) =
            (self.require_home()?.get_attachments_directory(), self.steps.len());
        for file in &attachment.files {
            let (path, destination) = (attachment.root.join(file), root.join(file));
            let has_destination = |step: &Step| matches!(step, Step::RestoreFile { destination: other, .. } if *other == destination);
            if !paths::has_directory_entry(&destination) && !self.steps.iter().any(has_destination)
            {
                self.steps.push(Step::RestoreFile { path, destination });
            }
        }
        Ok(self.steps.len() > step_count)
    }

    /// Stages the return of the attachments `hashes`. Fails if any is permanently deleted.
    pub fn stage_restore_attachments(&mut self, hashes: &[String]) -> Result<()> {
        let home = self.require_home()?;
        let mut missing_hashes = BTreeSet::from_iter(hashes);
        for attachment in attachments::list_trashed_attachments(home)? {
            if hashes.binary_search(&attachment.hash).is_ok() {
                self.stage_restore_attachment(&attachment)?;
                missing_hashes.remove(&attachment.hash);
            }
        }
        for attachment in attachments::list_attachments(&home.get_attachments_directory())? {
            missing_hashes.remove(&attachment.hash);
        }
        match missing_hashes.first() {
            Some(hash) => fail!(NotFound, "attachment {hash} was pruned or erased"),
            None => Ok(()),
        }
    }

    /// Stages the return of the attachments in the trash that `log` references. Returns their count.
    pub fn stage_restore_referenced_attachments(&mut self, log: &ValidatedLog) -> Result<usize> {
        let trashed = attachments::list_trashed_attachments(self.require_home()?)?;
        if trashed.is_empty() {
            return Ok(0);
        }
        let search =
            HashSearch::new(&trashed.iter().map(|attachment| &*attachment.hash).collect())?;
        search.search_source(Source::from_stored_file(&log.working_copy.file)?)?;
        let (hashes, mut restored_count) = (search.into_found_hashes(), 0);
        for attachment in trashed.iter().filter(|attachment| hashes.contains(&attachment.hash)) {
            restored_count += usize::from(self.stage_restore_attachment(attachment)?);
        }
        Ok(restored_count)
    }

    /// Stages the removal of `paths`, the cache records of the sessions `ids`, which do not exist.
    pub fn stage_remove_orphaned_records(&mut self, ids: BTreeSet<String>, paths: Vec<PathBuf>) {
        self.steps.push(Step::RemoveCacheRecords { ids, paths });
    }
}

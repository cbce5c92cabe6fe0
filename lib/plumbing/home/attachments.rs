//! Lists the attachments of a home and of its trash. Each is named by the SHA-256 of its content.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use super::{Home, trash};
use crate::{
    error::{PathContext, Result, ignore_not_found},
    fs::{paths, to_epoch_ms},
};

/// The directory of a trash batch that has the layout of the attachments directory.
pub const TRASH_CATEGORY_DIRECTORY: &str = "attachments";
/// `files` is last, because its entries are hard links to those of `file-objects`.
const STORE_DIRECTORIES: [&str; 3] = ["objects", "file-objects", "files"];

#[derive(Default)]
pub struct Attachment {
    pub hash: String,
    /// The directory that contains `STORE_DIRECTORIES`.
    pub root: PathBuf,
    /// The files and the directory that are named `hash`, relative to `root`.
    pub entries: Vec<PathBuf>,
    /// Every file in `entries`, relative to `root`.
    pub files: Vec<PathBuf>,
    /// Counts hard links to one file once.
    pub bytes: u64,
    pub modified_ms: i64,
    /// The latest status change. DSH sets the mode of an existing file that is uploaded again.
    pub changed_ms: i64,
}

impl Attachment {
    fn add_entry(&mut self, entry_path: &Path) -> std::io::Result<()> {
        let root = self.root.clone();
        let get_relative_path = |path: &Path| path.strip_prefix(&root).unwrap_or(path).to_owned();
        self.entries.push(get_relative_path(entry_path));
        for entry in paths::walk_tree(entry_path) {
            let entry = entry?;
            let metadata = ignore_not_found(fs::symlink_metadata(entry.path()))?;
            let Some(metadata) = metadata.filter(|metadata| !metadata.is_dir()) else { continue };
            let is_counted = |file: &PathBuf| paths::is_same_path(&root.join(file), entry.path());
            if !metadata.is_file() || !self.files.iter().any(is_counted) {
                self.bytes += metadata.len();
            }
            self.files.push(get_relative_path(entry.path()));
            self.modified_ms = self.modified_ms.max(to_epoch_ms(metadata.modified()?));
            self.changed_ms = self.changed_ms.max(get_status_change_ms(&metadata));
        }
        Ok(())
    }

    /// Returns the batch directory of an attachment that is in the trash.
    pub fn get_batch_directory(&self) -> &Path {
        paths::get_parent(&self.root)
    }
}

/// Returns `i64::MAX` on a platform that does not report the time.
fn get_status_change_ms(_metadata: &fs::Metadata) -> i64 {
    cfg_select! {
        unix => std::os::unix::fs::MetadataExt::ctime(_metadata).saturating_add(1).saturating_mul(1000),
        _ => i64::MAX,
    }
}

/// Returns the attachments under `root`, sorted by hash. Omits every file with another name.
pub fn list_attachments(root: &Path) -> Result<Vec<Attachment>> {
    let list_directory = |path: &Path| paths::list_directory(path).with_path_context(path);
    let is_hex_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    let mut attachments = BTreeMap::new();
    for store in STORE_DIRECTORIES {
        for shard in list_directory(&root.join(store))? {
            for path in list_directory(&shard)? {
                let hash = paths::get_file_name(&path);
                if hash.len() == 64 && hash.bytes().all(is_hex_digit) {
                    attachments
                        .entry(hash.clone())
                        .or_insert_with(|| Attachment { hash, root: root.into(), ..<_>::default() })
                        .add_entry(&path)
                        .with_path_context(&path)?;
                }
            }
        }
    }
    Ok(attachments.into_values().collect())
}

/// Returns the attachment directories in the trash, oldest batch first.
pub fn list_trashed_directories(home: &Home) -> Result<Vec<PathBuf>> {
    let trash_directory = trash::get_trash_directory(home);
    let mut batches =
        paths::list_directory(&trash_directory).with_path_context(&trash_directory)?;
    batches.sort();
    let directories = batches.into_iter().map(|batch| batch.join(TRASH_CATEGORY_DIRECTORY));
    Ok(directories.filter(|directory| !matches!(fs::exists(directory), Ok(false))).collect())
}

/// Returns the attachments in the trash, oldest batch first.
pub fn list_trashed_attachments(home: &Home) -> Result<Vec<Attachment>> {
    let mut attachments = Vec::new();
    for directory in list_trashed_directories(home)? {
        attachments.extend(list_attachments(&directory)?);
    }
    Ok(attachments)
}

//! Files outside the log in which DSH stores session text: attachments, spill files, file diffs
//! and the search index.

use std::{
    collections::BTreeSet,
    env,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use memchr::memmem;

use super::Home;
use crate::{
    error::{PathContext, Result},
    fs::{paths, platform},
};

/// The prefix of the names of a job's output file and of its directory.
pub const JOB_OUTPUT_PREFIX: &str = "dsh-subprocess-";
const DIFF_DIRECTORY_PREFIX: &str = "dsh-workspace-changes-";

/// Returns the files that `home` stores under `hash`, the SHA-256 of their content.
pub fn list_attachment_files(home: &Home, hash: &str) -> Result<Vec<PathBuf>> {
    let build_path = |subdirectory| {
        home.get_attachments_directory().join(subdirectory).join(&hash[..2]).join(hash)
    };
    let mut files =
        paths::list_directory(&build_path("files")).with_path_context(&build_path("files"))?;
    files.extend(["objects", "file-objects"].map(build_path));
    files.retain(|path| path.symlink_metadata().is_ok_and(|metadata| metadata.is_file()));
    Ok(files)
}

/// A session works without an uploaded file, but its turns fail if a visible image is missing.
pub fn is_upload(home: &Home, path: &Path) -> bool {
    let trash_path =
        path.strip_prefix(super::trash::get_trash_directory(home)).unwrap_or("".as_ref());
    let batch_path: PathBuf = trash_path.components().skip(1).collect();
    ["files", "file-objects"].iter().any(|subdirectory| {
        path.starts_with(home.get_attachments_directory().join(subdirectory))
            || batch_path.starts_with(
                Path::new(super::attachments::TRASH_CATEGORY_DIRECTORY).join(subdirectory),
            )
    })
}

/// Returns the directory of the resized copies of images, which DSH creates again on demand. Their
/// names do not identify the originals.
pub fn get_resized_images_directory(home: &Home) -> PathBuf {
    home.directory.join("cache").join("attachments").join("request-images")
}

fn is_lowercase_hex(text: &[u8]) -> bool {
    text.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Returns the hashes of the attachments that `lines` reference.
pub fn find_attachment_hashes(lines: &[u8]) -> impl Iterator<Item = String> {
    const KEY: &[u8] = br#""attachmentId""#;
    memmem::find_iter(lines, KEY).filter_map(|offset| {
        let value = lines[offset + KEY.len()..].trim_ascii_start().strip_prefix(b":")?;
        let value = value.trim_ascii_start().strip_prefix(b"\"")?;
        let hash = value[..memchr::memchr(b'"', value)?].last_chunk::<64>()?;
        is_lowercase_hex(hash).then(|| String::from_utf8_lossy(hash).into_owned())
    })
}

/// Whether `name` is that of a session's spill directory.
fn is_spill_directory_name(name: &[u8]) -> bool {
    name.strip_prefix(b"session-").is_some_and(|hash| hash.len() == 12 && is_lowercase_hex(hash))
}

/// Yields the name that follows each spill directory in `text`.
fn find_spill_file_names(text: &[u8]) -> impl Iterator<Item = String> {
    const MAX_PATH_BYTES: usize = 512;
    let is_separator = |byte: &u8| b"/\\".contains(byte);
    let is_path_byte = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_.-~/\\".contains(byte);
    let prefixes = ["dsh-spill-", JOB_OUTPUT_PREFIX, "session-"];
    let offsets = prefixes.into_iter().flat_map(|prefix| memmem::find_iter(text, prefix));
    offsets.filter_map(move |offset| {
        let length = text[offset..].iter().take(MAX_PATH_BYTES).take_while(is_path_byte).count();
        let mut names =
            text[offset..][..length].split(is_separator).filter(|name| !name.is_empty());
        let directory = names.next()?;
        let name = names.find(|name| !name.starts_with(b"session-"))?;
        (directory.starts_with(b"dsh-") || is_spill_directory_name(directory))
            .then(|| String::from_utf8_lossy(name).trim_end_matches('.').into())
    })
}

/// The attachments and spill files that log lines reference.
#[derive(Default)]
pub struct FileReferences {
    pub attachment_hashes: BTreeSet<String>,
    /// File names only, because a path in a log is untrusted.
    spill_file_names: BTreeSet<String>,
}

impl FileReferences {
    pub fn collect_references(&mut self, lines: &[u8]) {
        self.attachment_hashes.extend(find_attachment_hashes(lines));
        self.spill_file_names.extend(find_spill_file_names(lines));
    }

    pub fn has_spill_file(&self, path: &Path) -> bool {
        self.spill_file_names.contains(&paths::get_file_name(path))
    }

    pub fn list_attachment_files(&self, home: &Home) -> Result<Vec<PathBuf>> {
        let files = self.attachment_hashes.iter().map(|hash| list_attachment_files(home, hash));
        Ok(files.collect::<Result<Vec<_>>>()?.concat())
    }
}

fn is_owned_non_symlink(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| {
        !metadata.is_symlink() && platform::is_owned_by_current_user(&metadata)
    })
}

/// Returns the current user's directories in `parent` whose names satisfy `is_selected`.
fn list_owned_directories(parent: &Path, is_selected: fn(&str) -> bool) -> Vec<PathBuf> {
    let mut directories = paths::list_directory(parent).unwrap_or_default();
    directories.retain(|path| {
        is_selected(&paths::get_file_name(path)) && is_owned_non_symlink(path) && path.is_dir()
    });
    directories
}

/// Returns the current user's regular files in `directories`, sorted.
pub fn list_owned_files(directories: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let files = (directories.into_iter())
        .flat_map(|directory| paths::list_files_recursively(&directory, &mut Vec::new()));
    BTreeSet::from_iter(files.filter(|path| is_owned_non_symlink(path))).into_iter().collect()
}

/// Returns the spill files in DSH's directories under the temp directory, and in the session
/// directories of the spill directory that `home` is configured with.
pub fn list_spill_files(home: &Home) -> Vec<PathBuf> {
    list_owned_files(list_spill_directories(home))
}

pub fn is_spill_file(home: &Home, path: &Path) -> bool {
    list_spill_directories(home).iter().any(|directory| path.starts_with(directory))
}

fn list_spill_directories(home: &Home) -> Vec<PathBuf> {
    let temp_directories = list_owned_directories(&env::temp_dir(), |name| {
        name.starts_with("dsh-spill-") || name.starts_with(JOB_OUTPUT_PREFIX)
    });
    let configured_directories = home.find_spill_directory().map_or_default(|root| {
        list_owned_directories(&root, |name| is_spill_directory_name(name.as_bytes()))
    });
    [temp_directories, configured_directories].concat()
}

/// Returns the directories in which DSH keeps copies of edited files, one for each open session.
/// They outlive a killed DSH.
pub fn list_diff_directories() -> Vec<PathBuf> {
    list_owned_directories(&env::temp_dir(), |name| name.starts_with(DIFF_DIRECTORY_PREFIX))
}

/// Returns the diff directory that contains `path`.
pub fn find_diff_directory(path: &Path) -> Option<&Path> {
    path.ancestors()
        .find(|ancestor| paths::get_file_name(ancestor).starts_with(DIFF_DIRECTORY_PREFIX))
}

impl Home {
    /// Returns the roots of DSH's stores that this home is configured to keep outside its directory.
    pub fn list_relocated_roots(&self) -> Vec<PathBuf> {
        let stores = ["session_projcache", "session_projcache.json", "schedule.json"];
        let roots = stores.map(|name| self.get_storage_path(name)).into_iter();
        let index_files = self
            .find_search_index_path()
            .and_then(|path| find_search_index_files(&path).ok()?)
            .unwrap_or_default();
        roots
            .chain([self.get_attachments_directory()])
            .chain(index_files)
            .filter(|root| !root.starts_with(&self.directory))
            .collect()
    }

    /// Returns the files of the search index at its configured path, or in the home's directory.
    pub fn list_search_index_files(&self) -> Result<BTreeSet<PathBuf>> {
        let paths = paths::list_directory(&self.directory).with_path_context(&self.directory)?;
        let files = paths.into_iter().chain(self.find_search_index_path());
        let files = files.filter(|path| path.is_file());
        Ok(files.filter_map(|path| find_search_index_files(&path).ok()?).flatten().collect())
    }
}

/// Returns the database and journal files of DSH's search index, if `path` is one of them.
pub fn find_search_index_files(path: &Path) -> io::Result<Option<Vec<PathBuf>>> {
    const JOURNAL_SUFFIXES: [&str; 3] = ["-wal", "-shm", "-journal"];
    let name = paths::get_file_name(path);
    let mut header_bytes = Vec::new();
    let name =
        JOURNAL_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(&name);
    File::open(path.with_file_name(name))?.take(72).read_to_end(&mut header_bytes)?;
    // Bytes 68..72 of the header are SQLite's application id.
    let is_index =
        header_bytes.starts_with(b"SQLite format 3\0") && header_bytes.ends_with(b"DSHQ");
    let files = JOURNAL_SUFFIXES
        .iter()
        .chain([&""])
        .map(|suffix| path.with_file_name(format!("{name}{suffix}")));
    Ok(is_index.then(|| files.filter(|file| paths::has_directory_entry(file)).collect()))
}

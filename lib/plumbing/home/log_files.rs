//! Every log file in the sessions tree, grouped by the session that its header names.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    path::{Path, PathBuf},
};

use super::{
    Home, Session,
    index::SessionIndex,
    path_encoding::{self, Generation},
    session::{self, LogLocation},
};
use crate::{
    codec::{chunks::Source, json::Document, parallel},
    events::Header,
    fs::paths,
};

/// Why DSH does not use a log file as it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Defect {
    InProjectDirectory,
    /// Its name has the encoding that the rest of the tree does not use.
    OtherEncoding,
    /// A sync tool or a file manager has renamed it, so DSH ignores it.
    CopyName,
    /// Its name has another format version than its header.
    WrongVersion,
    /// Its name has another encoding than its content.
    WrongExtension,
    WrongDirectoryName,
    WrongProject,
}

pub struct LogFile {
    pub path: PathBuf,
    /// `None` if it is unreadable.
    pub header: Option<Header>,
    /// Whether the content is compressed, regardless of the name.
    pub is_compressed: bool,
    pub defect: Option<Defect>,
    /// The older generations in its directory, which DSH does not read.
    pub superseded_paths: Vec<PathBuf>,
}

impl LogFile {
    fn read(path: PathBuf, home: &Home) -> Self {
        let file = path.is_file().then(|| File::open(&path).ok()).flatten();
        let header = file.as_ref().and_then(|file| session::read_header(file).ok());
        let source = file.as_ref().and_then(|file| Source::from_stored_file(file).ok());
        let is_compressed = source.is_some_and(|source| source.is_compressed);
        let mut log = Self { path, header, is_compressed, defect: None, superseded_paths: vec![] };
        log.defect = log.find_defect(home);
        log
    }

    fn find_defect(&self, home: &Home) -> Option<Defect> {
        let directory = self.get_directory();
        if paths::get_parent(directory) == home.sessions_root {
            return Some(Defect::InProjectDirectory);
        }
        let Some(generation) = get_generation(&self.path) else { return Some(Defect::CopyName) };
        let header = self.header.as_ref()?;
        let expected_directory = home.get_session_directory(header.cwd.as_deref(), &header.id);
        if generation.version != header.version {
            Some(Defect::WrongVersion)
        } else if generation.is_compressed != self.is_compressed {
            Some(Defect::WrongExtension)
        } else if paths::is_same_path(directory, &expected_directory) {
            None
        } else if directory.file_name() == expected_directory.file_name() {
            Some(Defect::WrongProject)
        } else {
            Some(Defect::WrongDirectoryName)
        }
    }

    pub fn get_directory(&self) -> &Path {
        paths::get_parent(&self.path)
    }

    /// Without a header, returns the id that the path implies.
    fn get_session_id(&self) -> String {
        let name = match (&self.header, self.defect) {
            (Some(header), _) => return header.id.clone(),
            (None, Some(Defect::InProjectDirectory)) => paths::get_file_name(&self.path),
            (None, _) => paths::get_file_name(self.get_directory()),
        };
        path_encoding::decode_session_id(&name)
    }

    pub fn build_session(&self, home: &Home) -> Session {
        Session { log_path: self.path.clone(), location: LogLocation::Home(home.clone()) }
    }

    /// Whether the header has a member with which DSH lists no session.
    pub fn has_retired_header_member(&self) -> bool {
        let document = self.header.as_ref().and_then(|header| Document::parse(&*header.line).ok());
        document.is_some_and(|document| {
            ["sandboxMode", "approvalPolicy"]
                .iter()
                .any(|key| document.get_root().get(key).exists())
        })
    }
}

pub fn get_generation(path: &Path) -> Option<Generation> {
    Generation::from_file_name(&paths::get_file_name(path))
}

pub struct LogFiles {
    /// The encoding that DSH expects in this tree.
    pub is_compressed: bool,
    /// In a valid home, each id has one file. Files without a defect come first.
    pub files_by_id: BTreeMap<String, Vec<LogFile>>,
}

impl LogFiles {
    /// Reads one header for each session. Skips unlistable directories, which `index` reports.
    pub fn scan_home(index: &SessionIndex) -> Self {
        let home = &index.home;
        let staging_directory = home.get_move_staging_directory();
        let projects = index.project_directories.iter().filter(|path| **path != staging_directory);
        let entries = projects.flat_map(|path| paths::list_directory(path).unwrap_or_default());
        let entries: Vec<_> = entries.collect();
        let files = parallel::map_in_order(&entries, |path| read_project_entry(path, home));
        let files: Vec<_> = files.into_iter().flatten().collect();
        let is_compressed = is_tree_compressed(&files, home);
        let mut files_by_id = BTreeMap::<_, Vec<_>>::new();
        for mut file in files {
            if file.defect != Some(Defect::InProjectDirectory)
                && get_generation(&file.path)
                    .is_some_and(|name| name.is_compressed != is_compressed)
            {
                file.defect = Some(Defect::OtherEncoding);
            }
            files_by_id.entry(file.get_session_id()).or_default().push(file);
        }
        for files in files_by_id.values_mut() {
            files.sort_by_cached_key(|file| (file.defect.is_some(), file.path.clone()));
        }
        Self { is_compressed, files_by_id }
    }
}

fn has_log_extension(name: &str) -> bool {
    name.ends_with(".jsonl") || name.ends_with(".jsonl.zstd")
}

/// Whether `name` is a generation's name with an insertion or a suffix. Temporary files and
/// deliberate backups are not copies.
pub fn is_copy_name(name: &str) -> bool {
    let name = name.to_lowercase();
    let has_copy_suffix = [".zstd", ".jsonl", ")"].iter().any(|suffix| name.ends_with(suffix))
        || ["conflict", "copy"].iter().any(|word| name.contains(word));
    name.contains("session")
        && name.contains(".jsonl")
        && has_copy_suffix
        && ![".tmp", ".bak", "backup"].iter().any(|word| name.contains(word))
}

fn read_project_entry(path: &Path, home: &Home) -> Vec<LogFile> {
    if has_log_extension(&paths::get_file_name(path)) && path.is_file() {
        return vec![LogFile::read(path.into(), home)];
    }
    let mut entries = paths::list_directory(path).unwrap_or_default();
    entries.sort_by_cached_key(|path| Reverse(get_generation(path)));
    let mut files = Vec::<LogFile>::new();
    for entry in entries {
        let Some(generation) = get_generation(&entry) else {
            let copy =
                is_copy_name(&paths::get_file_name(&entry)).then(|| LogFile::read(entry, home));
            files.extend(copy.filter(|copy| copy.header.is_some()));
            continue;
        };
        let supersedes_entry = |file: &&mut LogFile| {
            file.defect != Some(Defect::WrongVersion)
                && get_generation(&file.path)
                    .is_some_and(|newer| newer.is_compressed == generation.is_compressed)
        };
        match files.iter_mut().find(supersedes_entry) {
            Some(newer_file) => newer_file.superseded_paths.push(entry),
            None => files.push(LogFile::read(entry, home)),
        }
    }
    // DSH's listing follows no link, so a linked directory matters only where DSH opens it by id.
    let is_foreign = |file: &LogFile| {
        matches!(file.defect, Some(Defect::WrongDirectoryName | Defect::WrongProject))
    };
    if files.iter().any(is_foreign) && (path.is_symlink() || paths::get_parent(path).is_symlink()) {
        files.clear();
    }
    files
}

/// The tree does not record its encoding. DSH compresses by default, so a tree with both encodings
/// counts as plain only if its profile, or nearly all of its sessions, show that.
fn is_tree_compressed(files: &[LogFile], home: &Home) -> bool {
    const PLAIN_TREE_RATIO: usize = 10;
    let mut directories = [HashSet::new(), HashSet::new()];
    for file in files {
        if let Some(name) = get_generation(&file.path) {
            directories[usize::from(name.is_compressed || file.is_compressed)]
                .insert(file.get_directory());
        }
    }
    match directories.map(|directories| directories.len()) {
        [0, 0] => files.iter().any(|file| file.is_compressed) || !has_plain_profile(home),
        [0, _] => true,
        [plain_count, compressed_count] => {
            plain_count < compressed_count * PLAIN_TREE_RATIO
                && (plain_count < compressed_count || !has_plain_profile(home))
        }
    }
}

fn has_plain_profile(home: &Home) -> bool {
    let profiles = paths::list_directory(&home.directory.join("profiles")).unwrap_or_default();
    let disables_compression = |directory: &PathBuf| {
        let patch = fs::read_to_string(directory.join("cordis.patch.yml")).unwrap_or_default();
        let mut settings = patch.lines().filter_map(|line| line.split('#').next());
        directory.ends_with("sdk-minimal")
            || settings.any(|line| line.contains("compression") && line.contains("none"))
    };
    profiles.iter().chain([&home.directory]).any(disables_compression)
}

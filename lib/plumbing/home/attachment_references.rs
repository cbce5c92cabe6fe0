//! Proves that nothing in a home references an attachment. Any occurrence of its hash counts,
//! whatever the event type or the file format.

use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, File},
    io::Read,
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::Mutex,
};

use aho_corasick::AhoCorasick;

use super::{Home, attachments::TRASH_CATEGORY_DIRECTORY, cache, session_roots, trash};
use crate::{
    codec::{
        TailState,
        chunks::{self, Source},
        parallel::{self, CONTINUE},
        progress,
    },
    error::{PathContext, Result, fail, ignore_not_found},
    fs::paths,
};

const HASH_LENGTH: usize = 64;

/// Returns those of `hashes` that a log, a trash item or a store of `home` mentions. Fails with the
/// reason if anything that cannot be read may mention another one. Omits the files at
/// and under `ignored_paths`.
pub fn find_referenced_hashes(
    home: &Home,
    hashes: &BTreeSet<&str>,
    ignored_paths: &HashSet<PathBuf>,
) -> Result<HashSet<String>> {
    let attachments_directory = paths::resolve_symlinks(&home.get_attachments_directory());
    if attachments_directory.exists()
        && !attachments_directory.starts_with(paths::resolve_symlinks(&home.directory))
    {
        fail!(Refused, "other homes may share {}", attachments_directory.display());
    }
    let files = list_referencing_files(home, ignored_paths)?;
    progress::start_batch(files.iter().map(PathBuf::as_path));
    let (search, mut first_error) = (HashSearch::new(hashes)?, None);
    parallel::fold_in_order(
        files.iter(),
        |path| search.search_file(path).with_path_context(path),
        |result| {
            first_error = first_error.take().or(result.err());
            if search.is_complete() { Ok(ControlFlow::Break(())) } else { CONTINUE }
        },
    )?;
    match first_error {
        Some(error) if !search.is_complete() => Err(error),
        _ => Ok(search.into_found_hashes()),
    }
}

/// Returns the files of every sessions root, of the trash and of DSH's stores, and every other log
/// in the home's directory.
fn list_referencing_files(home: &Home, ignored_paths: &HashSet<PathBuf>) -> Result<Vec<PathBuf>> {
    let trash_directory = trash::get_trash_directory(home);
    let roots = session_roots::list_all_roots(home)?.into_iter().map(|home| home.sessions_root);
    // The projection cache is derived from logs, and outlives them.
    let excluded_paths = [
        cache::get_cache_directory(home),
        cache::get_legacy_cache_path(home),
        home.get_attachments_directory(),
    ];
    let is_excluded = |path: &Path| {
        excluded_paths.iter().any(|excluded_path| excluded_path == path)
            || ignored_paths.contains(path)
            || path.ends_with(TRASH_CATEGORY_DIRECTORY)
                && path.ancestors().nth(2) == Some(&trash_directory)
    };
    // Each path is paired with whether all files under it are searched, or only logs.
    let mut pending_paths = vec![(home.directory.clone(), false)];
    let directories = roots.chain([trash_directory.clone(), home.get_storage_directory()]);
    pending_paths.extend(directories.map(|directory| (directory, true)));
    let (mut files, mut visited_directories) = (Vec::new(), HashSet::new());
    while let Some((path, includes_all_files)) = pending_paths.pop() {
        if !includes_all_files && path.ends_with("node_modules") {
            continue;
        }
        let Some(metadata) = ignore_not_found(fs::metadata(&path)).with_path_context(&path)? else {
            if includes_all_files && path.is_symlink() {
                fail!(NotFound, "{}: the link's target is missing", path.display());
            }
            continue;
        };
        if metadata.is_file() {
            files.extend((includes_all_files || has_log_name(&path)).then_some(path));
        } else if metadata.is_dir() && visited_directories.insert(paths::resolve_symlinks(&path)) {
            if path.ends_with(".segments") {
                fail!(Refused, "{} is a SQLite store", path.display());
            }
            let entries = paths::list_directory(&path).with_path_context(&path)?.into_iter();
            let entries = entries.filter(|entry| !is_excluded(entry));
            pending_paths.extend(entries.map(|entry| (entry, includes_all_files)));
        }
    }
    Ok(files)
}

fn has_log_name(path: &Path) -> bool {
    let name = paths::get_file_name(path);
    name.starts_with("session") && name.contains(".jsonl")
}

/// Collects the hashes that occur in the searched files.
pub struct HashSearch<'a> {
    hashes: Vec<&'a str>,
    automaton: AhoCorasick,
    found_indexes: Mutex<HashSet<usize>>,
}

impl<'a> HashSearch<'a> {
    pub fn new(hashes: &BTreeSet<&'a str>) -> Result<Self> {
        let automaton = AhoCorasick::new(hashes)
            .or_else(|error| fail!(Limit, "cannot search for {} hashes: {error}", hashes.len()))?;
        let hashes = hashes.iter().copied().collect();
        Ok(Self { hashes, automaton, found_indexes: Mutex::default() })
    }

    fn is_complete(&self) -> bool {
        self.found_indexes.lock().unwrap().len() == self.hashes.len()
    }

    pub fn into_found_hashes(self) -> HashSet<String> {
        let indexes = self.found_indexes.into_inner().unwrap();
        indexes.into_iter().map(|index| self.hashes[index].into()).collect()
    }

    fn search_file(&self, path: &Path) -> Result<()> {
        let (file, mut first_byte) = (File::open(path)?, Vec::new());
        (&file).take(1).read_to_end(&mut first_byte)?;
        let source = Source::from_stored_file(&file)?;
        if has_log_name(path) && !source.is_compressed && !matches!(*first_byte, [] | [b'{']) {
            fail!(Refused, "the log is neither zstd nor JSON; see dsh-fsck");
        }
        self.search_source(source)
    }

    /// Fails if a part of `source` cannot be decoded.
    pub fn search_source(&self, source: Source) -> Result<()> {
        let search_text = |text: &[u8]| {
            for found in self.automaton.find_iter(text) {
                self.found_indexes.lock().unwrap().insert(found.pattern().as_usize());
            }
        };
        // A hash can span chunks, so the text around each boundary is searched too.
        let mut boundary_text = Vec::new();
        let layout = chunks::read_chunks(source, &search_text, &mut |_, text, ()| {
            let (start, remaining) = text.split_at(text.len().min(HASH_LENGTH));
            boundary_text.extend_from_slice(start);
            search_text(&boundary_text);
            boundary_text
                .extend_from_slice(&remaining[remaining.len().saturating_sub(HASH_LENGTH)..]);
            boundary_text.drain(..boundary_text.len().saturating_sub(HASH_LENGTH));
            CONTINUE
        })?;
        match (&layout.tail_state, layout.describe_tail_error()) {
            (TailState::Damaged(_), Some(reason)) => fail!(Refused, "{reason}; see dsh-fsck"),
            _ => Ok(()),
        }
    }
}

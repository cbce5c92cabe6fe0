//! Measures what uses a home's disk space, from file sizes and headers alone.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use serde::Serialize;

use super::{Home, RecordSource, Session};
use crate::{
    error::{Error, PathContext, Result, ignore_not_found},
    fs::paths,
    home::{
        attachments::{self, TRASH_CATEGORY_DIRECTORY},
        cache,
        index::SessionIndex,
        path_encoding::Generation,
        sqlite_store, trash,
    },
};

/// Has either a `category` or a `session_count`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UsageRecord {
    pub category: Option<&'static str>,
    /// The cwd of a project's sessions. `None` also if they have none, or their header is invalid.
    pub project: Option<String>,
    pub session_count: Option<usize>,
    pub bytes: u64,
}

#[derive(Default)]
pub struct UsageReport {
    pub source: RecordSource,
    /// The categories, and then the projects, largest first.
    pub records: Vec<UsageRecord>,
    /// The sum of the categories.
    pub total_bytes: u64,
    pub errors: Vec<Error>,
}

#[derive(Default)]
struct SessionUsage {
    cwd: Option<String>,
    log_bytes: u64,
    generation_bytes: u64,
    other_bytes: u64,
}

pub fn measure_home(home: &Home) -> Result<UsageReport> {
    let mut errors = Vec::new();
    let mut projects = BTreeMap::<_, (usize, u64)>::new();
    let mut totals = SessionUsage::default();
    let measure =
        |session: Session| measure_session(&session).with_path_context(session.get_directory());
    for result in SessionIndex::scan_home(home)?.map_sessions(measure) {
        let Ok(usage) = result.flatten().map_err(|error| errors.push(error)) else { continue };
        totals.log_bytes += usage.log_bytes;
        totals.generation_bytes += usage.generation_bytes;
        totals.other_bytes += usage.other_bytes;
        let (session_count, bytes) = projects.entry(usage.cwd).or_default();
        *session_count += 1;
        *bytes += usage.log_bytes + usage.generation_bytes + usage.other_bytes;
    }
    let cache_paths = [
        cache::get_cache_directory(home),
        cache::get_legacy_cache_path(home),
        home.directory.join("cache"),
    ];
    let categories = [
        (
            "logs",
            measure_paths(&[sqlite_store::get_store_directory(home)])
                .map(|bytes| bytes + totals.log_bytes),
        ),
        ("generations", Ok(totals.generation_bytes)),
        ("attachments", measure_attachments(&home.get_attachments_directory())),
        ("cache", measure_paths(&cache_paths)),
        ("trash", measure_trash(home)),
        ("other", Ok(totals.other_bytes)),
    ];
    let mut records = Vec::new();
    for (category, result) in categories {
        let Ok(bytes) = result.map_err(|error| errors.push(error)) else { continue };
        records.push(UsageRecord {
            category: Some(category),
            project: None,
            session_count: None,
            bytes,
        });
    }
    let total_bytes = records.iter().map(|record| record.bytes).sum();
    let mut projects = Vec::from_iter(projects);
    projects.sort_by_key(|(_, (_, bytes))| Reverse(*bytes));
    records.extend(projects.into_iter().map(|(project, (session_count, bytes))| UsageRecord {
        category: None,
        project,
        session_count: Some(session_count),
        bytes,
    }));
    Ok(UsageReport { source: RecordSource::from_home(home), records, total_bytes, errors })
}

fn measure_session(session: &Session) -> io::Result<SessionUsage> {
    let cwd = session.read_header().ok().and_then(|header| header.cwd);
    let mut usage = SessionUsage { cwd, ..SessionUsage::default() };
    for entry in ignore_not_found(fs::read_dir(session.get_directory()))?.into_iter().flatten() {
        let path = entry?.path();
        let category_bytes = match Generation::from_file_name(&paths::get_file_name(&path)) {
            _ if path == session.log_path => &mut usage.log_bytes,
            Some(_) => &mut usage.generation_bytes,
            None => &mut usage.other_bytes,
        };
        *category_bytes += paths::compute_size_bytes(&path)?;
    }
    Ok(usage)
}

fn measure_paths(roots: &[PathBuf]) -> Result<u64> {
    let measure_path = |path: &PathBuf| {
        paths::compute_size_bytes(&paths::resolve_symlinks(path)).with_path_context(path)
    };
    roots.iter().map(measure_path).sum()
}

/// Includes `tmp`, where DSH writes an upload until it is complete.
fn measure_attachments(root: &Path) -> Result<u64> {
    let stored_bytes: u64 =
        attachments::list_attachments(root)?.iter().map(|item| item.bytes).sum();
    Ok(stored_bytes + measure_paths(&[root.join("tmp")])?)
}

fn measure_trash(home: &Home) -> Result<u64> {
    let list_directory = |path: &Path| paths::list_directory(path).with_path_context(path);
    let mut bytes = 0;
    for batch in list_directory(&trash::get_trash_directory(home))? {
        for directory in list_directory(&batch)? {
            bytes += match directory.ends_with(TRASH_CATEGORY_DIRECTORY) {
                true => measure_attachments(&directory)?,
                false => measure_paths(&[directory])?,
            };
        }
    }
    Ok(bytes)
}

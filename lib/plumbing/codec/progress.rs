//! Tracks how many stored bytes this process has read, for the progress line.

use std::{
    collections::BTreeMap,
    fs::{self, File, Metadata},
    path::Path,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

/// Identifies an open file without its path, on every platform.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FileKey {
    bytes: u64,
    modified: Option<SystemTime>,
}

impl FileKey {
    fn from_metadata(metadata: Metadata) -> Self {
        Self { bytes: metadata.len(), modified: metadata.modified().ok() }
    }

    /// Returns `None` unless tracking is enabled.
    pub(super) fn from_file(file: &File) -> Option<Self> {
        IS_ENABLED.load(Relaxed).then(|| file.metadata().ok().map(Self::from_metadata))?
    }

    fn from_path(path: &Path) -> Option<Self> {
        IS_ENABLED.load(Relaxed).then(|| fs::metadata(path).ok().map(Self::from_metadata))?
    }
}

#[derive(Clone, Copy)]
pub struct Progress {
    pub read_bytes: u64,
    /// `None` for a stream.
    pub total_bytes: Option<u64>,
    /// How many times the reading of the current file has started. It is 1 in a batch.
    pub pass_number: u32,
}

struct Tracker {
    /// The highest offset read of each file of the batch, so that a second pass adds nothing.
    batch_offsets: BTreeMap<FileKey, u64>,
    pass_counts: BTreeMap<FileKey, u32>,
    latest_pass: Option<Progress>,
}

static IS_ENABLED: AtomicBool = AtomicBool::new(false);
static TRACKER: Mutex<Tracker> = Mutex::new(Tracker {
    batch_offsets: BTreeMap::new(),
    pass_counts: BTreeMap::new(),
    latest_pass: None,
});

pub fn enable_tracking() {
    IS_ENABLED.store(true, Relaxed);
}

/// Makes the total size of `paths` the total of the progress. A single file is tracked by pass.
pub fn start_batch<'a>(paths: impl IntoIterator<Item = &'a Path>) {
    let keys = paths.into_iter().filter_map(FileKey::from_path);
    let offsets: BTreeMap<_, _> = keys.map(|key| (key, 0)).collect();
    TRACKER.lock().unwrap().batch_offsets =
        if offsets.len() > 1 { offsets } else { BTreeMap::new() };
}

/// Counts the file at `path` as read, although it was skipped.
pub fn skip_file(path: &Path) {
    FileKey::from_path(path).into_iter().for_each(|key| record_offset(Some(key), key.bytes));
}

pub(super) fn start_pass(key: FileKey) {
    *TRACKER.lock().unwrap().pass_counts.entry(key).or_default() += 1;
}

/// Records that the file `key`, or a stream if it is `None`, has been read up to `file_offset`.
pub(super) fn record_offset(key: Option<FileKey>, file_offset: u64) {
    if !IS_ENABLED.load(Relaxed) {
        return;
    }
    let mut tracker = TRACKER.lock().unwrap();
    let read_bytes = key.map_or(file_offset, |key| file_offset.min(key.bytes));
    if let Some(offset) = key.and_then(|key| tracker.batch_offsets.get_mut(&key)) {
        *offset = read_bytes.max(*offset);
    }
    let pass_number = key.and_then(|key| tracker.pass_counts.get(&key).copied()).unwrap_or(1);
    tracker.latest_pass =
        Some(Progress { read_bytes, total_bytes: key.map(|key| key.bytes), pass_number });
}

/// Returns the progress of the batch, or else of the latest pass. `None` if nothing was read yet.
pub fn get_progress() -> Option<Progress> {
    let Tracker { batch_offsets, latest_pass, .. } = &*TRACKER.lock().unwrap();
    if batch_offsets.is_empty() {
        return *latest_pass;
    }
    Some(Progress {
        read_bytes: batch_offsets.values().sum(),
        total_bytes: Some(batch_offsets.keys().map(|key| key.bytes).sum()),
        pass_number: 1,
    })
}

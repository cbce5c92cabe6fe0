//! Caches the summary of each log of a home between commands. The file is in the user's cache
//! directory, because a reader must not write to the home. It can be deleted at any time.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs::{self, File},
    path::{Path, PathBuf},
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    Home, Session,
    cat::hidden_text::HiddenTextFilter,
    log_summary::{FileStamp, LogSummary, compute_digest, get_attachment_key},
};
use crate::{
    codec::progress,
    error::{Error, Result},
    fs::user_cache,
    home::{
        attachments, index::SessionIndex, session_graph::SessionGraph, session_tree::SessionEntry,
        trash,
    },
    limits::MIB,
};

/// Less work than this is faster to repeat than to save.
const MIN_SAVED_WORK_BYTES: u64 = MIB as u64;
/// The cost of opening a log, as a number of stored bytes to decode.
const OPEN_COST_BYTES: u64 = 4 << 10;

/// Loads its file on first use, and saves it on drop.
pub(super) struct LogIndex {
    home: Home,
    /// The key is the digest of the log's path.
    summaries: OnceLock<Mutex<HashMap<u64, LogSummary>>>,
    unsaved_work_bytes: AtomicU64,
    attachment_bytes_by_key: OnceLock<Result<HashMap<u64, u64>>>,
}

fn get_path_key(path: &Path) -> u64 {
    compute_digest(path.as_os_str().as_encoded_bytes())
}

fn find_index_path(home: &Home) -> Option<PathBuf> {
    let file_name = format!("v1-{:016x}.json", get_path_key(&home.sessions_root));
    Some(user_cache::find_cache_directory()?.join("log-index").join(file_name))
}

impl LogIndex {
    pub fn new(home: &Home) -> Self {
        let (summaries, unsaved_work_bytes, attachment_bytes_by_key) = Default::default();
        Self { home: home.clone(), summaries, unsaved_work_bytes, attachment_bytes_by_key }
    }

    fn load_summaries(&self) -> &Mutex<HashMap<u64, LogSummary>> {
        let read_file =
            || serde_json::from_slice(&fs::read(find_index_path(&self.home)?).ok()?).ok();
        self.summaries.get_or_init(|| read_file().unwrap_or_default())
    }

    fn store_summary(&self, session: &Session, summary: LogSummary, read_bytes: u64) {
        self.unsaved_work_bytes.fetch_add(read_bytes + OPEN_COST_BYTES, Relaxed);
        self.load_summaries().lock().unwrap().insert(get_path_key(&session.log_path), summary);
    }

    /// Returns `None` if the log cannot be read.
    pub fn read_summary(
        &self,
        SessionEntry { session, header }: &SessionEntry,
    ) -> Option<LogSummary> {
        let (header, key) = (header.as_ref()?, get_path_key(&session.log_path));
        let stamp = FileStamp::from_metadata(&fs::metadata(&session.log_path).ok()?);
        let previous = self.load_summaries().lock().unwrap().get(&key).cloned();
        if previous.as_ref().is_some_and(|summary| summary.stamp == stamp) {
            progress::skip_file(&session.log_path);
            return previous;
        }
        let file = File::open(&session.log_path).ok()?;
        let (summary, read_bytes) = LogSummary::read_from_file(&file, header, previous).ok()?;
        self.store_summary(session, summary.clone(), read_bytes);
        Some(summary)
    }

    /// Returns the log's latest title. With `omit_hidden_text`, only if no hidden turn produced it.
    pub fn read_title(&self, entry: &SessionEntry, omit_hidden_text: bool) -> Option<String> {
        let (mut summary, log_path) = (self.read_summary(entry)?, &entry.session.log_path);
        let location = summary.title?;
        if omit_hidden_text && summary.has_replacement {
            if summary.is_title_hidden.is_none() {
                let filter = HiddenTextFilter::from_path(log_path).ok()?;
                summary.is_title_hidden = Some(filter.filter_line(location.seq, b"").is_none());
                self.store_summary(&entry.session, summary.clone(), summary.stamp.bytes);
            }
            summary.is_title_hidden.filter(|is_hidden| !is_hidden)?;
        }
        location.read_title(&File::open(log_path).ok()?, entry.header.as_ref()?.version)
    }

    /// Returns the size of each attachment of the home, by `get_attachment_key`.
    pub fn read_attachment_sizes(&self) -> Result<&HashMap<u64, u64>> {
        let list_sizes = || {
            let attachments =
                attachments::list_attachments(&self.home.get_attachments_directory())?;
            Ok(attachments
                .iter()
                .map(|item| (get_attachment_key(&item.hash), item.bytes))
                .collect())
        };
        self.attachment_bytes_by_key.get_or_init(list_sizes).as_ref().map_err(Error::clone)
    }

    /// Returns the size of the distinct attachments that session `id` and its subagents reference.
    /// Reads no log if the home has no attachment.
    pub fn compute_attachment_bytes(&self, graph: &SessionGraph, id: &str) -> u64 {
        let Some(sizes) = self.read_attachment_sizes().ok().filter(|sizes| !sizes.is_empty())
        else {
            return 0;
        };
        let tree = &graph.home_tree;
        let ids = tree.list_subtree_ids([id.into()]);
        let summaries = ids.iter().filter_map(|id| self.read_summary(tree.entries.get(id)?));
        let keys: BTreeSet<_> = summaries.flat_map(|summary| summary.attachment_keys).collect();
        keys.iter().filter_map(|key| sizes.get(key)).sum()
    }

    /// Saves the summaries of the logs that still exist, and deletes the old indexes of other homes.
    fn save_summaries(&self) -> Result<()> {
        let Some(index_path) = find_index_path(&self.home) else { return Ok(()) };
        let get_key = |session: Session| get_path_key(&session.log_path);
        let home_keys = SessionIndex::scan_home(&self.home)?.map_sessions(get_key);
        let trash_items = trash::list_trash_items(&self.home)?.into_iter();
        let keys: HashSet<_> = home_keys
            .into_iter()
            .flatten()
            .chain(trash_items.map(|item| get_key(item.session)))
            .collect();
        let mut summaries = self.load_summaries().lock().unwrap();
        summaries.retain(|key, _| keys.contains(key));
        Ok(user_cache::write_cache_file(&index_path, &serde_json::to_vec(&*summaries)?)?)
    }
}

impl Drop for LogIndex {
    fn drop(&mut self) {
        if self.unsaved_work_bytes.load(Relaxed) >= MIN_SAVED_WORK_BYTES {
            // Without the file, as in a read-only sandbox, the next command reads the logs again.
            let _ = self.save_summaries();
        }
    }
}

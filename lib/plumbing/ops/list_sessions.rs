//! Lists the sessions of a home, or the items in its trash.

use std::{cell::LazyCell, cmp::Reverse, collections::HashMap, fs, path::Path};

use serde::Serialize;

use super::{
    Home, RecordSource, Session, cat::hidden_text::HiddenTextFilter, cwd_filter::CwdFilter,
    log_index::LogIndex,
};
use crate::{
    codec::{parallel, progress},
    error::{Error, Result, fail},
    fs::{lock::HeldLocks, paths, to_epoch_ms},
    home::{
        activity, cache,
        fork_origin::ForkIndex,
        registry::Registry,
        session::SessionContext,
        session_graph::SessionGraph,
        session_tree::SessionEntry,
        trash::{self, TrashCategory, TrashItem},
    },
};

#[derive(Default)]
pub struct Query {
    pub subagents: bool,
    pub orphans: bool,
    pub archived: bool,
    /// Selects the sessions that have no prompt.
    pub empty: bool,
    pub cwd_filter: CwdFilter,
    pub active_before: Option<i64>,
    pub active_since: Option<i64>,
    /// Whether `active_before` also selects pinned sessions.
    pub include_pinned: bool,
    pub sort_by_size: bool,
    /// Whether to ignore the titles in DSH's cache.
    pub read_all_titles: bool,
    /// Omits the titles and labels that hidden turns produced, for output that the model reads.
    pub omit_hidden_text: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionRecord {
    pub title: Option<String>,
    pub cwd: Option<String>,
    version: Option<u64>,
    pub parent: Option<String>,
    pub subagent: bool,
    /// Whether it is a user's fork, even if its origin no longer exists.
    pub fork: bool,
    bytes: u64,
    pub total_bytes: u64,
    /// The part of `total_bytes` that is in attachments. `None` in the trash.
    #[serde(skip_serializing_if = "Option::is_none")]
    attachment_bytes: Option<u64>,
    modified: i64,
    pub active: Option<i64>,
    pub pinned: bool,
    pub archived: bool,
    pub busy: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trash: Option<TrashInfo>,
}

#[derive(Serialize)]
pub struct TrashInfo {
    #[serde(rename = "what")]
    pub category: TrashCategory,
    pub time: Option<i64>,
    /// A subagent's label in its parent's catalog.
    pub label: Option<String>,
}

impl SessionRecord {
    fn new(entry: &SessionEntry, active: Option<i64>) -> Self {
        let header = entry.header.as_ref();
        let metadata = fs::metadata(&entry.session.log_path).ok();
        let bytes = metadata.as_ref().map_or_default(fs::Metadata::len);
        Self {
            title: None,
            cwd: header.and_then(|header| header.cwd.clone()),
            version: header.map(|header| header.version),
            parent: header.and_then(|header| header.parent_id.clone()),
            subagent: header.is_some_and(|header| header.is_subagent),
            fork: header.is_some_and(|header| header.is_seeded && !header.is_subagent),
            bytes,
            total_bytes: bytes,
            attachment_bytes: None,
            modified: metadata
                .and_then(|metadata| metadata.modified().ok())
                .map_or_default(to_epoch_ms),
            active,
            pinned: false,
            archived: false,
            busy: false,
            trash: None,
        }
    }

    /// Returns the names of the flags that are set.
    pub fn list_states(&self) -> Vec<&'static str> {
        let states = [
            (self.busy, "busy"),
            (self.pinned, "pinned"),
            (self.archived, "archived"),
            (self.fork, "fork"),
            (self.subagent, "subagent"),
        ];
        states.into_iter().filter_map(|(is_set, name)| is_set.then_some(name)).collect()
    }
}

pub type SourcedRecord = (RecordSource, SessionRecord);

/// Returns the sessions, most recently active first, and the read errors.
pub fn list_home_sessions(home: &Home, query: &Query) -> Result<(Vec<SourcedRecord>, Vec<Error>)> {
    let locks = HeldLocks::default();
    locks.prefetch_table();
    let (graph, mut errors) = SessionGraph::scan_lenient(home)?;
    let omits_pinned = query.active_before.is_some() && !query.include_pinned;
    let registry = match Registry::read_from_home(home) {
        Err(error) if omits_pinned => {
            return Err(error.with_context("cannot determine which sessions are pinned"));
        }
        result => result.map_err(|error| errors.push(error)).unwrap_or_default(),
    };
    let (archived_ids, pinned_ids) = (registry.get_archived_ids(), registry.get_pinned_ids());
    let log_index = LogIndex::new(home);
    errors.extend(log_index.read_attachment_sizes().err());
    let build_record = |&entry: &&SessionEntry| -> Result<_> {
        let (session, id) = (&entry.session, entry.session.get_id());
        let header = entry.header.clone().map_or_else(|| session.read_header(), Ok)?;
        let (is_archived, is_pinned) =
            (archived_ids.contains(&*header.id), pinned_ids.contains(&*header.id));
        let is_orphan = || {
            header
                .get_parent_id()
                .is_some_and(|parent| graph.index.has_session(parent) == Some(false))
        };
        let is_selected =
            if query.orphans { is_orphan() } else { query.subagents || !header.is_subagent };
        if !is_selected
            || query.archived && !is_archived
            || omits_pinned && is_pinned
            || !query.cwd_filter.matches_cwd(header.cwd.as_deref())
            || query.active_before.is_some_and(|time| graph.is_active_since(&id, time))
            || query.active_since.is_some_and(|time| !graph.is_active_since(&id, time))
            || query.empty && !is_empty_session(&graph, &log_index, entry)
        {
            return Ok(None);
        }
        let uses_cache = !query.read_all_titles && !query.omit_hidden_text;
        let read_cached_title = || uses_cache.then(|| cache::read_cached_title(home, &header))?;
        let (active, tail_title) =
            match activity::read_activity_and_title(session, &header, read_cached_title()) {
                Ok((time, title)) => (Some(time), title.filter(|_| !query.omit_hidden_text)),
                Err(_) => (None, None),
            };
        let mut record = SessionRecord::new(entry, active);
        record.title = match tail_title {
            Some(title) => title,
            // The cache is the only source for a log of a newer format.
            None if header.require_readable().is_err() => {
                read_cached_title().and_then(|cached| cached.title)
            }
            None => log_index.read_title(entry, query.omit_hidden_text),
        };
        let attachment_bytes = log_index.compute_attachment_bytes(&graph, &id);
        record.attachment_bytes = Some(attachment_bytes);
        record.total_bytes =
            graph.compute_subtree_bytes(&id).with_session_context(session)? + attachment_bytes;
        (record.archived, record.pinned) = (is_archived, is_pinned);
        record.busy = session.is_locked(&locks);
        Ok(Some((RecordSource::new(&header.id, Some(session)), record)))
    };
    let entries: Vec<_> =
        graph.home_tree.entries.values().chain(&graph.home_tree.duplicates).collect();
    progress::start_batch(entries.iter().map(|entry| &*entry.session.log_path));
    let results = parallel::map_in_order(&entries, |entry| {
        let result = build_record(entry);
        progress::skip_file(&entry.session.log_path);
        result
    });
    let mut records: Vec<_> = results
        .into_iter()
        .filter_map(|result| result.map_err(|error| errors.push(error)).ok()?)
        .collect();
    records.sort_by_cached_key(|(source, record)| {
        (
            Reverse((
                query.sort_by_size.then_some(record.total_bytes),
                record.active,
                record.modified,
            )),
            source.log.clone(),
        )
    });
    resolve_fork_origins(&graph, &mut records);
    Ok((records, errors))
}

/// Whether the session has no subagent, and its whole log is readable and has no prompt.
fn is_empty_session(graph: &SessionGraph, log_index: &LogIndex, entry: &SessionEntry) -> bool {
    let created = entry.header.as_ref().map(|header| header.created_at as i64);
    graph.home_tree.get_child_ids(&entry.session.get_id()).is_empty()
        && !graph.index.is_in_sqlite_store(&entry.session.get_id())
        && entry.read_last_activity_time() == created
        && log_index.read_summary(entry).is_some_and(|summary| !summary.has_content)
}

/// Returns the trash items, most recently deleted first.
pub fn list_trash_items(home: &Home, query: &Query) -> Result<Vec<SourcedRecord>> {
    let (log_index, (graph, _)) = (LogIndex::new(home), SessionGraph::scan_lenient(home)?);
    let mut labels_by_parent = HashMap::new();
    let mut build_record = |item: TrashItem| -> Result<_> {
        let (entry, trashed_time) =
            (SessionEntry::from_session(item.session.clone()), item.get_trashed_time());
        if query.active_before.is_some_and(|before| trashed_time >= Some(before))
            || query.active_since.is_some_and(|since| trashed_time < Some(since))
            || !query
                .cwd_filter
                .matches_cwd(entry.header.as_ref().and_then(|header| header.cwd.as_deref()))
            || query.empty && !is_empty_session(&graph, &log_index, &entry)
        {
            return Ok(None);
        }
        let mut record = SessionRecord::new(&entry, entry.read_last_activity_time());
        if item.category.stores_directories() && record.version.is_none() {
            record.parent = graph.find_parent_id(&item.id, None)?;
            record.subagent = record.parent.is_some();
        }
        let mut label = None;
        if let Some(parent) = record.parent.as_ref().filter(|_| record.subagent) {
            let labels = labels_by_parent
                .entry(parent.clone())
                .or_insert_with(|| read_labels(&graph, parent, query));
            label = labels.get(&item.id).cloned().or_else(|| {
                // The descriptor repeats the label of the row, which may be hidden.
                (!query.omit_hidden_text)
                    .then(|| item.session.read_catalog().ok()?.descriptor?.label)?
            });
        }
        record.bytes = item.compute_size_bytes()?;
        record.total_bytes = record.bytes;
        record.title = label
            .clone()
            .filter(|_| item.category.stores_directories())
            .or_else(|| log_index.read_title(&entry, query.omit_hidden_text));
        record.trash = Some(TrashInfo { category: item.category, time: trashed_time, label });
        Ok(Some((RecordSource::with_home(home, &item.id, Some(&item.session)), record)))
    };
    let items = trash::list_trash_items(home)?.into_iter();
    let mut records =
        items.filter_map(|item| build_record(item).transpose()).collect::<Result<Vec<_>>>()?;
    records.sort_by_key(|(_, record)| Reverse(query.sort_by_size.then_some(record.bytes)));
    resolve_fork_origins(&graph, &mut records);
    Ok(records)
}

/// Returns the labels in the catalog of session `parent_id`, by child id.
fn read_labels(graph: &SessionGraph, parent_id: &str, query: &Query) -> HashMap<String, String> {
    let catalog = graph.read_catalog(parent_id).ok().flatten();
    let filter = LazyCell::new(|| {
        HiddenTextFilter::from_path(&graph.find_in_home_or_trash(parent_id).ok()??.session.log_path)
            .ok()
    });
    let is_visible =
        |seq| filter.as_ref().is_some_and(|filter| filter.filter_line(seq, b"").is_some());
    let rows = catalog.iter().flat_map(|catalog| &catalog.rows);
    rows.filter(|row| !query.omit_hidden_text || is_visible(row.seq))
        .filter_map(|row| Some((row.child_id.clone(), row.label.clone()?)))
        .collect()
}

/// Sets `parent` for each fork without `parentSession`. It stays null if a log cannot be read.
fn resolve_fork_origins(graph: &SessionGraph, records: &mut [SourcedRecord]) {
    let fork_index = LazyCell::new(|| ForkIndex::new(graph).ok());
    for (source, record) in records {
        if record.fork
            && record.parent.is_none()
            && let (Some(id), Some(fork_index)) = (&source.session, &*fork_index)
        {
            record.parent = fork_index.find_origin(id).ok().flatten().map(Session::get_id);
        }
    }
}

/// Returns the most recently active top-level session whose cwd is `directory`, or else its nearest
/// ancestor that has a session.
pub fn find_latest_session(home: &Home, directory: &Path) -> Result<Session> {
    let (graph, _) = SessionGraph::scan_lenient(home)?;
    // DSH creates an empty session at startup, so rank sessions with a conversation higher.
    let get_recency_key = |entry: &&SessionEntry| {
        let active = entry.read_last_activity_time();
        let created = entry.header.as_ref().map(|header| header.created_at as i64);
        (active > created, active, entry.session.get_id())
    };
    let absolute_directory = paths::make_absolute(directory)?;
    let mut ancestor = directory.to_owned();
    for _ in absolute_directory.ancestors() {
        let mut filter = CwdFilter::default();
        filter.set_directory(&ancestor)?;
        let matches_cwd = |entry: &&SessionEntry| {
            entry.header.as_ref().is_some_and(|header| {
                !header.is_subagent && filter.matches_cwd(header.cwd.as_deref())
            })
        };
        if let Some(entry) =
            graph.home_tree.entries.values().filter(matches_cwd).max_by_key(get_recency_key)
        {
            return Ok(entry.session.clone());
        }
        ancestor.push("..");
    }
    fail!(
        NotFound,
        "no session has cwd {} or one of its parents; see dsh-ls-sessions",
        absolute_directory.display()
    )
}

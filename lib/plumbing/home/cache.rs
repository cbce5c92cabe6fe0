//! DSH's projection cache. A record has no checksum of its log, so an edit must remove the record's
//! stale rows.

use std::{collections::HashMap, fs, path::PathBuf};

use serde_json::json;

use super::Home;
use crate::{
    codec::json::{Document, Json, Patch},
    error::{PathContext, Result},
    events::Header,
    fs::paths,
    model::History,
};

/// The rows that DSH's session and subagent lists display. No reversible edit changes them.
pub const PRESERVED_CACHE_ROWS: [&str; 6] =
    ["title", "sessionListMetadata", "subagent", "subagentTiming", "tokenUsage", "agentPreset"];

pub fn get_cache_directory(home: &Home) -> PathBuf {
    home.get_storage_path("session_projcache").join("sessions")
}

/// Returns the single cache file of older hosts. DSH reimports it whenever there are no records.
pub fn get_legacy_cache_path(home: &Home) -> PathBuf {
    home.get_storage_path("session_projcache.json")
}

/// Whether DSH writes a cache record for a session with this `id`.
pub fn is_cacheable(id: &str) -> bool {
    !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

/// Returns the path of the cache record for `id`, or `None` if DSH does not cache such an id.
pub fn get_record_path(home: &Home, id: &str) -> Option<PathBuf> {
    is_cacheable(id).then(|| get_cache_directory(home).join(format!("{id}.json")))
}

pub fn list_records_by_id(home: &Home) -> Result<HashMap<String, Vec<PathBuf>>> {
    let mut records = HashMap::<_, Vec<_>>::new();
    for path in paths::list_directory(&get_cache_directory(home))
        .with_path_context(&get_cache_directory(home))?
    {
        if let Some((id, _)) = paths::get_file_name(&path).split_once(".json") {
            records.entry(id.into()).or_default().push(path);
        }
    }
    Ok(records)
}

/// The title of a session after the event `seq`. A later event may have changed it.
pub struct CachedTitle {
    pub seq: u64,
    pub title: Option<String>,
}

/// Returns the title that DSH's session list shows, or `None` on a cache miss.
pub fn read_cached_title(home: &Home, header: &Header) -> Option<CachedTitle> {
    let document = Document::parse(fs::read(get_record_path(home, &header.id)?).ok()?).ok()?;
    let record = document.get_root().get("record");
    let title = record.get("rows").get("title");
    let is_same_session =
        record.get("identity").get("createdAt").as_u64() == Some(header.created_at);
    let seq = title.get("seq").as_u64()?;
    is_same_session.then(|| CachedTitle { seq, title: title.get("val").get_string() })
}

/// Removes from `record` every row that an edit could make stale.
pub fn remove_stale_rows(record: Json, patch: &mut Patch) {
    let stale_rows = record
        .get("rows")
        .iter_members()
        .filter(|(name, _)| !name.equals_any_str(&PRESERVED_CACHE_ROWS));
    stale_rows.for_each(|(_, row)| patch.remove_value(row));
}

/// Builds a title-only record, so that DSH lists the title of a session that it has never opened.
pub fn build_title_record(history: &History) -> Vec<u8> {
    let header = &history.header;
    let last_seq = history.next_seq.saturating_sub(1);
    let identity = json!({
        "formatVersion": header.version, "createdAt": header.created_at, "cwd": header.cwd,
        "isSeeded": header.is_seeded, "inheritedEventCount": history.catalog.inherited_event_count,
    });
    let rows = json!({"title": {"ver": 1, "seq": last_seq, "val": history.title}});
    json!({"version": 7, "record": {"identity": identity, "rows": rows}}).to_string().into()
}

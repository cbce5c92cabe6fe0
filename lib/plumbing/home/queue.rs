//! The queue of catalog rows to retire once their session is unlocked. The file is shared with
//! dsh-plugin-subagent-clean.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
};

use super::Home;
use crate::error::{PathContext, Result, fail, ignore_not_found};

/// Child ids by parent id.
pub type Queue = BTreeMap<String, BTreeSet<String>>;

pub fn get_queue_path(home: &Home) -> PathBuf {
    home.directory.join("plugin-subagent-delete-pending.json")
}

pub fn read_queue(home: &Home) -> Result<Queue> {
    let path = get_queue_path(home);
    let text =
        ignore_not_found(fs::read_to_string(&path)).with_path_context(&path)?.unwrap_or_default();
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Ok(Queue::new()),
        text => serde_json::from_str(text).or_else(|error| {
fail!(Refused, "{}: invalid queue file: {error}; expected a JSON object that maps parent ids to arrays of child ids", path.display())
        }),
    }
}

//! Classifies surface replacements as DSH's own or as deletions and edits by any tool.

use super::{
    PriceRow,
    surface::{NodeId, Surface},
};
use crate::{
    codec::json::Json,
    events::{Event, Kind, Role, message},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplacementKind {
    Deletion,
    /// Another tool's edited text for the replaced messages.
    Edit,
    /// DSH's compaction summary.
    Summary,
    /// A tool result that DSH pruned or a system prompt that it updated: still the same message.
    Rewrite,
}

pub struct Replacement {
    pub kind: ReplacementKind,
    pub covered: Vec<NodeId>,
    pub last_turn_index: u32,
    /// The preceding price row, which reported this replacement to the meter.
    pub price_row: Option<PriceRow>,
    pub(super) metered_tokens: i64,
    pub time: Option<i64>,
    pub producer: Option<String>,
    /// Whether `source.action` is `truncate`: it declares that it hid a turn and all later ones.
    pub truncates: bool,
    /// Whether `source.inherited` is set: it repeats a hide in the session's origin.
    pub is_inherited: bool,
    /// For a dsh-tombstone tombstone, its message id and the number of times it was narrowed.
    pub tombstone_revision: Option<(String, u64)>,
}

impl Replacement {
    pub fn new(event: &Event, covered: Vec<NodeId>, surface: &Surface) -> Self {
        Self {
            kind: classify_replacement(event, &covered, surface),
            last_turn_index: covered
                .iter()
                .map(|&id| surface[id].get_last_turn_index())
                .max()
                .unwrap_or(0),
            covered,
            price_row: None,
            metered_tokens: 0,
            time: event.time,
            producer: find_producer(event.get_message()),
            truncates: event.get_message().get("source").get("action").equals_str("truncate"),
            is_inherited: event.get_message().get("source").get("inherited").is_true(),
            tombstone_revision: get_tombstone_revision(event.get_message()),
        }
    }
}

pub const TOMBSTONE_SOURCE_KIND: &str = "plugin:dsh-tombstone";

/// Returns the id and `narrowed` count of `message`, or `None` unless dsh-tombstone wrote it.
pub fn get_tombstone_revision(message: Json) -> Option<(String, u64)> {
    let source = message.get("source");
    let id = source
        .get("kind")
        .equals_str(TOMBSTONE_SOURCE_KIND)
        .then(|| message.get("id").get_string())??;
    Some((id, source.get("narrowed").as_u64().unwrap_or(0)))
}

pub fn classify_replacement(
    event: &Event,
    covered: &[NodeId],
    surface: &Surface,
) -> ReplacementKind {
    let covers_only_system = || covered.iter().all(|&id| surface[id].role == Role::System);
    let is_from_edit_plugin = find_producer(event.get_message()).is_some_and(|producer_name| {
        producer_name.ends_with("edit-turn") || producer_name.ends_with("rerun-turn")
    });
    match event.kind {
        Kind::Message(Role::Tool) => ReplacementKind::Rewrite,
        Kind::Message(Role::System) if covers_only_system() => ReplacementKind::Rewrite,
        _ if message::is_checkpoint(event.get_message()) => ReplacementKind::Summary,
        _ if is_from_edit_plugin
            || event.get_message().get("source").get("editedBy").is_non_null() =>
        {
            ReplacementKind::Edit
        }
        _ => ReplacementKind::Deletion,
    }
}

fn find_producer(message: Json) -> Option<String> {
    let source = message.get("source");
    let kind = message::get_source_kind(message);
    let has_text_prefix =
        |prefix| message::format_preview(message).is_some_and(|text| text.starts_with(prefix));
    match kind.trim_prefix("plugin:") {
        _ if has_text_prefix("[消息删除]") || has_text_prefix("[消息回滚]") => {
            Some("dsh-message-ops".into())
        }
        "" | "user" | "system-prompt" => {
            source.get("producer").or(source.get("editedBy")).get_string()
        }
        "model" => source.get("provider").get_string(),
        name => Some(name.into()),
    }
}

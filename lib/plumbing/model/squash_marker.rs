//! What a squashed log records about the session from which it was made.

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SquashMarker {
    /// The id of that session.
    pub origin: String,
    /// The number of events that were written, which lets a reader detect truncation.
    pub event_count: u64,
    /// The number of the origin's last turn. Later turns of the two sessions are unrelated.
    pub last_turn: u64,
    /// The number of the last turn that a copied summary covers, or 0.
    pub last_summarized_turn: u64,
}

impl SquashMarker {
    pub fn from_event(event: &crate::events::Event) -> Self {
        serde_json::from_slice(event.data.get_raw_bytes()).unwrap_or_default()
    }
}

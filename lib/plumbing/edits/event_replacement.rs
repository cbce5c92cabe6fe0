//! Planned replacements for events of which the plan knows only the span.

use super::{event_builders, meter};
use crate::events::Event;

pub enum EventReplacement {
    /// Undoes a tombstone or its price row.
    UndoTombstone {
        through_seq: Option<u64>,
    },
    Line(Vec<u8>),
    /// Sets a price row's `shadowedTokenCount`.
    SetPriceTokens(i64),
    /// Adds this delta to a reply's reported input tokens.
    AddInputTokens(i64),
}

impl EventReplacement {
    pub fn build_line(&self, old_event: &Event) -> Vec<u8> {
        match self {
            Self::UndoTombstone { through_seq: through } => {
                event_builders::build_restored_event(old_event.json, *through)
            }
            Self::Line(line) => line.clone(),
            Self::SetPriceTokens(tokens) => meter::patch_price_row_tokens(old_event, *tokens),
            Self::AddInputTokens(token_delta) => meter::patch_input_tokens(old_event, *token_delta),
        }
    }
}

/// A prediction of how a plan will change an event, made before the rest of the log is read.
pub enum PredictedChange {
    Unchanged,
    Line(Vec<u8>),
    /// The event will change, but its new line depends on later events.
    Unknown,
}

impl From<Option<Vec<u8>>> for PredictedChange {
    fn from(line: Option<Vec<u8>>) -> Self {
        line.map_or(Self::Unchanged, Self::Line)
    }
}

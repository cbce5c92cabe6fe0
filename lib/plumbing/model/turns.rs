//! Turns, and the visibility of their messages to the model.

use std::ops::Deref;

use serde::Serialize;

use super::{
    History,
    replacement::ReplacementKind,
    surface::{Origin, Surface},
};
use crate::events::{Event, Kind};

pub struct Turn {
    pub number: u64,
    pub start_seq: u64,
    pub time: Option<i64>,
    /// The seq and reason of its `turn/end`.
    pub end: Option<(u64, String)>,
    /// The error message, if the turn failed.
    pub error: Option<String>,
    pub tool_call_count: u32,
    /// The beginning of its first prompt.
    pub prompt_preview: Option<String>,
}

/// The turns of a log so far, in order.
#[derive(Default)]
pub struct Turns(Vec<Turn>);

impl Deref for Turns {
    type Target = [Turn];
    fn deref(&self) -> &[Turn] {
        &self.0
    }
}

impl Turns {
    pub fn apply_event(&mut self, event: &Event) {
        if event.kind == Kind::TurnStart {
            // Old formats could leave a turn open. DSH's migration closes it as interrupted.
            self.close_turn(event.seq.saturating_sub(1), "interrupted".into(), None);
            self.0.push(Turn {
                number: event.data.get("turn").as_u64().unwrap_or(self.get_last_turn_number() + 1),
                start_seq: event.seq,
                time: event.time,
                end: None,
                error: None,
                tool_call_count: 0,
                prompt_preview: None,
            });
        } else if event.kind == Kind::TurnEnd {
            let reason = event.data.get("reason");
            let kind =
                reason.get("kind").or(reason).get_string().unwrap_or_else(|| "unknown".into());
            let error = reason.get("error").or(reason.get("failure")).or(reason).get("message");
            self.close_turn(event.seq, kind, error.get_string());
        }
    }

    fn close_turn(&mut self, seq: u64, reason: String, error: Option<String>) {
        if let Some(turn) = self.get_open_turn_mut() {
            (turn.end, turn.error) = (Some((seq, reason)), error);
        }
    }

    pub fn get_open_turn(&self) -> Option<&Turn> {
        self.last().filter(|turn| turn.end.is_none())
    }

    pub(super) fn get_open_turn_mut(&mut self) -> Option<&mut Turn> {
        self.0.last_mut().filter(|turn| turn.end.is_none())
    }

    /// Returns the number of the turn at `index`, or 0 if there is none.
    pub fn get_turn_number(&self, index: u32) -> u64 {
        self.get(index as usize).map_or_default(|turn| turn.number)
    }

    pub fn get_last_turn_number(&self) -> u64 {
        self.last().map_or_default(|turn| turn.number)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Visibility {
    Visible,
    Compacted,
    Hidden,
}

/// Returns each node's visibility, indexed by node id. `Hidden` takes precedence over `Compacted`.
pub fn compute_visibilities(surface: &Surface) -> Vec<Visibility> {
    let mut visibilities = vec![Visibility::Visible; surface.len()];
    for (id, node) in surface.iter_nodes().rev() {
        let Some(replacement_id) = node.covered_by else { continue };
        let direct_visibility = match surface[replacement_id].get_replacement_kind() {
            Some(ReplacementKind::Deletion | ReplacementKind::Edit) => Visibility::Hidden,
            Some(ReplacementKind::Summary) => Visibility::Compacted,
            Some(ReplacementKind::Rewrite) | None => Visibility::Visible,
        };
        visibilities[id as usize] = direct_visibility.max(visibilities[replacement_id as usize]);
    }
    visibilities
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum TurnState {
    Visible,
    Hidden,
    PartlyHidden,
    Compacted,
    PartlyCompacted,
    Empty,
}

#[derive(Clone, Default)]
pub struct TurnSummary {
    /// The tokens that it currently occupies on the surface, excluding the system prompt.
    pub tokens: u64,
    pub has_hidden_prompt: bool,
    /// For each [`Visibility`], whether any message of the turn has it.
    has_visibility_flags: [bool; 3],
}

impl TurnSummary {
    pub fn has_visibility(&self, visibility: Visibility) -> bool {
        self.has_visibility_flags[visibility as usize]
    }

    pub fn get_state(&self) -> TurnState {
        match [Visibility::Visible, Visibility::Compacted, Visibility::Hidden]
            .map(|visibility| self.has_visibility(visibility))
        {
            [false, false, false] => TurnState::Empty,
            [true, false, false] => TurnState::Visible,
            [false, true, false] => TurnState::Compacted,
            [true, true, false] => TurnState::PartlyCompacted,
            [false, false, true] => TurnState::Hidden,
            [_, _, true] => TurnState::PartlyHidden,
        }
    }
}

/// Returns a summary of each turn, indexed by turn index.
pub fn compute_turn_summaries(history: &History) -> Vec<TurnSummary> {
    let surface = &history.surface;
    let system_prompt = surface.find_system_prompt();
    let mut summaries = vec![TurnSummary::default(); history.turns.len()];
    for ((id, node), visibility) in surface.iter_nodes().zip(compute_visibilities(surface)) {
        let Some(summary) = summaries.get_mut(node.turn_index as usize) else { continue };
        if node.is_visible() && Some(id) != system_prompt && !node.has_sections {
            summary.tokens += u64::from(node.token_estimate);
        }
        if node.is_conversation() {
            summary.has_visibility_flags[visibility as usize] = true;
            summary.has_hidden_prompt |=
                node.origin == Origin::Prompt && visibility == Visibility::Hidden;
        }
    }
    summaries
}

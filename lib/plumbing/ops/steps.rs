//! Lists steps, the smallest units that can be hidden, with their token counts.

use serde::Serialize;

use super::{LogView, ReadPlan, TurnList};
pub use crate::{edits::hide::target::TokenCount, model::steps::calls::format_labeled_preview};
use crate::{
    error::Result,
    events::{Event, ParseDepth, ParsedLine, Role, message, reader::Fold},
    model::{
        History, deletions,
        steps::{
            self, StepKind,
            calls::{self, CallSizes},
        },
        surface::context::Usage,
        turns::Visibility,
    },
};

#[derive(Default)]
pub struct Query {
    pub turns: TurnList,
    /// Selects only steps with more tokens than this.
    pub token_threshold: Option<u64>,
    /// Omits the text of hidden messages, for output that the model reads.
    pub omit_hidden_text: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StepRecord<'a> {
    pub seq: u64,
    pub turn: u64,
    #[serde(rename = "what")]
    pub kind: StepKind,
    pub tools: Vec<&'a str>,
    pub tokens: u64,
    /// The tokens that restoring it would add.
    hidden_tokens: u64,
    pub state: Visibility,
    time: Option<i64>,
    /// Whether the step was copied from the origin of this fork.
    inherited: bool,
    /// Whether one of its calls failed.
    is_error: bool,
    usage: Option<Usage>,
    pub preview: Option<&'a str>,
}

/// What a step record needs of a node, in addition to the history.
#[derive(Default)]
struct NodeDetails {
    /// The end of its description in `StepIndex::text`.
    end_offset: usize,
    time: Option<i64>,
    usage: Option<Usage>,
    largest_call_index: u32,
    is_error: bool,
}

/// A history, with a description of each message.
pub struct StepIndex {
    history: History,
    /// For each node, a preview, or else the name and preview of each call. Each ends in a line feed.
    text: String,
    details: Vec<NodeDetails>,
    call_sizes: CallSizes,
}

impl Fold for StepIndex {
    fn visit_line(&mut self, row: ParsedLine) -> Result<()> {
        self.history.visit_line(row)?;
        if let ParsedLine::Event(event) = row
            && let Some((_, node)) = self.history.surface.get_last_node_if_seq(event.seq)
            && self.details.len() < self.history.surface.len()
        {
            if node.call_message.is_none() && node.role != Role::System {
                append_description(event, node.call_count > 0, &mut self.text);
            }
            let mut details = NodeDetails {
                end_offset: self.text.len(),
                time: event.time,
                ..NodeDetails::default()
            };
            // A pruned copy of a result describes the same call as the original.
            if node.replacement.is_none() {
                self.call_sizes.apply_event(event);
                details.usage =
                    (node.role == Role::Assistant).then(|| Usage::find_reported(event)).flatten();
                if let Some(reply_details) =
                    node.call_message.map(|id| &mut self.details[id as usize])
                {
                    reply_details.largest_call_index = self.call_sizes.find_largest_index() as u32;
                    reply_details.is_error |= calls::is_failed_result(event.get_message());
                }
            }
            self.details.push(details);
        }
        Ok(())
    }
}

fn append_description(event: &Event, has_calls: bool, output: &mut String) {
    if has_calls {
        let lines = message::iter_tool_calls(event.get_message()).flat_map(calls::describe_call);
        output.extend(lines.map(|line| line + "\n"));
    } else {
        output.extend(message::format_preview(event.get_message()).map(|line| line + "\n"));
    }
}

pub fn build_read_plan() -> ReadPlan<'static, StepIndex> {
    ReadPlan::new(ParseDepth::Full, |header| StepIndex {
        history: History::new(header),
        text: String::new(),
        details: Vec::new(),
        call_sizes: CallSizes::default(),
    })
}

impl LogView<StepIndex> {
    pub fn get_last_turn(&self) -> u64 {
        self.result.fold.history.turns.get_last_turn_number()
    }

    pub fn list_steps<'a>(&'a self, query: &'a Query) -> impl Iterator<Item = StepRecord<'a>> {
        let StepIndex { history, text, details, .. } = &self.result.fold;
        let surface = &history.surface;
        let mut hidden_tokens = vec![0; surface.len()];
        for id in deletions::list_restorable_nodes(surface) {
            hidden_tokens[steps::find_step_head(surface, id) as usize] +=
                u64::from(surface[id].token_estimate);
        }
        let records = steps::list_steps(surface).into_iter().map(move |step| {
            let (node, index) = (&surface[step.head_id], step.head_id as usize);
            let NodeDetails { end_offset, time, usage, largest_call_index, is_error } =
                details[index];
            let start_offset = index
                .checked_sub(1)
                .map_or_default(|previous_index| details[previous_index].end_offset);
            let lines = text[start_offset..end_offset].lines();
            let preview_index =
                if node.call_count > 0 { 2 * largest_call_index as usize + 1 } else { 0 };
            let includes_preview =
                !(query.omit_hidden_text && step.visibility == Visibility::Hidden);
            StepRecord {
                seq: node.seq,
                turn: history.turns.get_turn_number(node.turn_index),
                kind: step.kind,
                preview: lines
                    .clone()
                    .nth(preview_index)
                    .filter(|preview| includes_preview && !preview.is_empty()),
                tools: lines.step_by(2).take(node.call_count as usize).collect(),
                tokens: step.tokens,
                hidden_tokens: hidden_tokens[index],
                state: step.visibility,
                time,
                inherited: history.is_inherited(node.seq),
                is_error,
                usage,
            }
        });
        records.filter(move |record| {
            query.token_threshold.is_none_or(|token_threshold| record.tokens > token_threshold)
                && (query.turns.is_empty()
                    || query.turns.contains(record.turn, self.get_last_turn()))
        })
    }
}

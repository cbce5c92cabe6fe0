//! Lists turns with their token counts and their visibility to the model.

mod actions;

use actions::TurnDetails;
use serde::Serialize;

use super::{LogView, Matcher, ReadPlan, TurnList};
use crate::{
    edits::hide::target,
    error::Result,
    events::{Event, Kind, ParseDepth, ParsedLine, Role, SurfaceOp, reader::Fold},
    model::{
        History,
        deletions::collect_direct_turns,
        replacement::ReplacementKind,
        surface::{
            NodeId,
            context::{ContextSize, Usage},
        },
        turns::{TurnState, Visibility, compute_turn_summaries, compute_visibilities},
    },
};

#[derive(Default)]
pub struct Query {
    pub turns: TurnList,
    pub matcher: Option<Matcher>,
    pub message_id: Option<String>,
    /// Omits the text of hidden messages, for output that the model reads.
    pub omit_hidden_text: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TurnRecord<'a> {
    pub turn: u64,
    start_seq: u64,
    end_seq: Option<u64>,
    time: Option<i64>,
    pub end: Option<&'a str>,
    error: Option<&'a str>,
    pub state: TurnState,
    pub tokens: u64,
    pub tool_calls: u32,
    #[serde(flatten)]
    pub details: TurnDetails,
    /// Whether the turn was copied from the origin of this fork.
    inherited: bool,
    usage: Usage,
    pub prompt: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ContextRecord {
    #[serde(flatten)]
    size: ContextSize,
    /// The lowest size that `dsh-tombstone --target` reaches by default.
    min_tokens: u64,
    min_percent: Option<u64>,
}

/// The usage of each turn, by turn index. As in DSH, a later report for one request replaces the
/// earlier one.
#[derive(Default)]
struct TurnUsages {
    totals: Vec<Usage>,
    /// The latest report of the current request, with its turn index.
    open_report: Option<(usize, Usage)>,
}

impl TurnUsages {
    fn apply_event(&mut self, event: &Event, turn_count: usize) {
        match event.kind {
            Kind::Message(Role::Assistant) if event.surface_op != Some(SurfaceOp::Append) => {}
            Kind::Message(Role::Assistant) | Kind::Attempt if turn_count > 0 => {
                if let Some(usage) = Usage::find_reported(event) {
                    self.open_report = Some((turn_count - 1, usage));
                }
            }
            Kind::StepStart | Kind::TurnStart | Kind::RetryStarted => {
                self.totals.resize(turn_count, Usage::default());
                if let Some((index, usage)) = self.open_report.take() {
                    self.totals[index] += usage;
                }
            }
            _ => {}
        }
    }

    fn get_total(&self, turn_index: usize) -> Usage {
        let mut total = self.totals[turn_index];
        total += self
            .open_report
            .filter(|&(index, _)| index == turn_index)
            .map_or_default(|(_, usage)| usage);
        total
    }
}

/// A history, and the messages in it that match the filters of `query`.
pub struct TurnSearch<'a> {
    history: History,
    query: &'a Query,
    matched_nodes: Vec<NodeId>,
    usages: TurnUsages,
}

impl Fold for TurnSearch<'_> {
    fn visit_line(&mut self, row: ParsedLine) -> Result<()> {
        self.history.visit_line(row)?;
        if let ParsedLine::Event(event) = row {
            self.usages.apply_event(event, self.history.turns.len());
        }
        let Query { matcher, message_id, .. } = self.query;
        if let ParsedLine::Event(event) = row
            && self.query.has_search_filter()
            && let Some((id, node)) = self.history.surface.get_last_node_if_seq(event.seq)
            && !node.is_outside_turn
            && !matches!(
                node.get_replacement_kind(),
                Some(ReplacementKind::Deletion | ReplacementKind::Rewrite)
            )
            && message_id.as_ref().is_none_or(|id| event.get_message().get("id").equals_str(id))
            && matcher.as_ref().is_none_or(|matcher| matcher.matches_event(event))
        {
            self.matched_nodes.push(id);
        }
        Ok(())
    }
}

impl Query {
    fn has_search_filter(&self) -> bool {
        self.matcher.is_some() || self.message_id.is_some()
    }

    pub fn build_read_plan(&self) -> ReadPlan<'_, TurnSearch<'_>> {
        ReadPlan::new(ParseDepth::Full, |header| TurnSearch {
            history: History::new(header),
            query: self,
            matched_nodes: Vec::new(),
            usages: TurnUsages::default(),
        })
    }
}

impl LogView<TurnSearch<'_>> {
    pub fn get_last_turn(&self) -> u64 {
        self.result.fold.history.turns.get_last_turn_number()
    }

    pub fn compute_context_size(&self) -> ContextSize {
        self.result.fold.history.compute_context_size()
    }

    pub fn build_context_record(&self) -> ContextRecord {
        let size = self.compute_context_size();
        let max_saving =
            target::compute_max_saving(&self.result.fold.history, target::DEFAULT_KEPT_TURN_COUNT);
        let min_tokens = size.tokens.saturating_sub(max_saving);
        let min_percent = size.window.map(|window| target::compute_min_percent(min_tokens, window));
        ContextRecord { size, min_tokens, min_percent }
    }

    pub fn list_turns(&self) -> Vec<TurnRecord<'_>> {
        let TurnSearch { history, query, matched_nodes, usages } = &self.result.fold;
        let visibilities = compute_visibilities(&history.surface);
        let is_reportable = |id: &NodeId| {
            !query.omit_hidden_text || visibilities[*id as usize] != Visibility::Hidden
        };
        let matched_turns = collect_direct_turns(
            history,
            &matched_nodes.iter().copied().filter(is_reportable).collect::<Vec<_>>(),
        );
        let summaries = compute_turn_summaries(history);
        let details = actions::compute_turn_details(history, &visibilities, &summaries);
        let last_turn = self.get_last_turn();
        let records = history.turns.iter().zip(summaries).zip(details).enumerate().map(
            |(index, ((turn, summary), details))| TurnRecord {
                turn: turn.number,
                start_seq: turn.start_seq,
                end_seq: turn.end.as_ref().map(|(seq, _)| *seq),
                time: turn.time,
                end: turn.end.as_ref().map(|(_, reason)| &**reason),
                error: turn.error.as_deref().filter(|_| {
                    !(query.omit_hidden_text && summary.has_visibility(Visibility::Hidden))
                }),
                state: summary.get_state(),
                tokens: summary.tokens,
                tool_calls: turn.tool_call_count,
                details,
                inherited: history.is_inherited(turn.start_seq),
                usage: usages.get_total(index),
                prompt: turn
                    .prompt_preview
                    .as_deref()
                    .filter(|_| !(query.omit_hidden_text && summary.has_hidden_prompt)),
            },
        );
        let is_listed = |record: &TurnRecord| {
            (query.turns.is_empty() || query.turns.contains(record.turn, last_turn))
                && (!query.has_search_filter() || matched_turns.contains(&record.turn))
        };
        records.filter(is_listed).collect()
    }
}

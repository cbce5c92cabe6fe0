//! Lists the messages that any tool has hidden from the model, and reads their content.

use std::{cmp::Reverse, collections::BTreeSet, ops::Range};

use serde::Serialize;

use super::{LogView, Matcher, ReadPlan, TurnList};
use crate::{
    codec::Span,
    error::Result,
    events::{Event, Kind, ParseDepth, Role, message},
    model::{
        History,
        deletions::{self, collect_direct_turns},
        replacement::ReplacementKind,
        steps::calls::{self, CallSizes},
        surface::{Node, NodeId},
    },
};

pub fn build_read_plan() -> ReadPlan<'static, History> {
    ReadPlan { needs_reread: true, ..ReadPlan::new(ParseDepth::Outline, History::new) }
}

#[derive(Default)]
pub struct Query {
    pub turns: TurnList,
    pub matcher: Option<Matcher>,
    pub compactions: bool,
    /// Omits the text of hidden messages, for output that the model reads.
    pub omit_hidden_text: bool,
}

#[derive(Serialize)]
pub struct DeletionRecord<'a> {
    pub seq: u64,
    pub time: Option<i64>,
    pub producer: Option<&'a str>,
    pub action: &'static str,
    pub turns: BTreeSet<u64>,
    /// Whether no other message of `turns` is visible to the model.
    #[serde(rename = "whole")]
    pub covers_whole_turns: bool,
    removed: Vec<u64>,
    pub preview: Option<String>,
    /// False if a later replacement covers this one, or if all its messages are erased.
    pub restorable: bool,
    pub erased: bool,
    /// Spans of the removed events. Empty if `Query::omit_hidden_text` is set.
    #[serde(skip)]
    pub(crate) spans: Vec<Span>,
    /// The indexes in `spans` of the events that the preview describes.
    #[serde(skip)]
    preview_range: Range<usize>,
}

#[derive(Default)]
struct PreviewBuilder {
    prompt: Option<String>,
    other_text: Option<String>,
    calls: Vec<[String; 2]>,
    call_sizes: CallSizes,
}

impl PreviewBuilder {
    fn apply_event(&mut self, event: &Event) {
        let message = event.get_message();
        if self.calls.is_empty() || event.kind == Kind::Message(Role::Tool) {
            self.calls.extend(message::iter_tool_calls(message).map(calls::describe_call));
            self.call_sizes.apply_event(event);
        }
        let is_prompt = message::get_source_kind(message) == "user";
        let slot = if is_prompt { &mut self.prompt } else { &mut self.other_text };
        *slot = slot.take().or_else(|| message::format_preview(message));
    }

    fn into_preview(self) -> Option<String> {
        let tools: Vec<_> = self.calls.iter().map(|[name, _]| name.as_str()).collect();
        let largest_call = self.calls.get(self.call_sizes.find_largest_index());
        let call_preview =
            largest_call.map(|[_, preview]| calls::format_labeled_preview(&tools, preview));
        self.prompt.or(call_preview).or(self.other_text)
    }
}

/// Returns the range of the largest step with tool results, if `nodes` has no user message.
/// Otherwise returns the first nodes, because injected context can precede the prompt.
fn find_preview_range(nodes: &[&Node]) -> Range<usize> {
    const MAX_LEADING_COUNT: usize = 4;
    let mut end_index = 0;
    let steps = nodes.chunk_by(|_, next| next.role == Role::Tool).map(|step| {
        end_index += step.len();
        let bytes: u64 = step.iter().map(|node| node.span.end - node.span.start).sum();
        (Reverse(bytes), end_index - step.len()..end_index)
    });
    match steps.filter(|(_, range)| range.len() > 1).min_by_key(|(bytes, _)| *bytes) {
        Some((_, range)) if nodes.iter().all(|node| node.role != Role::User) => range,
        _ => 0..nodes.len().min(MAX_LEADING_COUNT),
    }
}

impl LogView<History> {
    pub fn get_last_turn(&self) -> u64 {
        self.result.fold.turns.get_last_turn_number()
    }

    pub fn read_deletions(&self, query: &Query) -> Result<Vec<DeletionRecord<'_>>> {
        let mut records = list_deletions(&self.result.fold, query);
        if let Some(matcher) = &query.matcher {
            let mut matches = vec![false; records.len()];
            self.for_each_event(&records, usize::MAX, |index, event| {
                matches[index] = matches[index] || matcher.matches_event(event);
                Ok(())
            })?;
            let mut matches = matches.into_iter();
            records.retain(|_| matches.next() == Some(true));
        }
        let preview_spans = records.iter().enumerate().flat_map(|(index, deletion)| {
            let spans = deletion.spans.get(deletion.preview_range.clone()).unwrap_or_default();
            spans.iter().map(move |&span| (index, span))
        });
        let (deletion_indexes, spans): (Vec<_>, Vec<_>) = preview_spans.unzip();
        let mut builders: Vec<_> = records.iter().map(|_| PreviewBuilder::default()).collect();
        self.read_events_at(&spans, |span_index, event| {
            builders[deletion_indexes[span_index]].apply_event(event);
            Ok(())
        })?;
        for (deletion, builder) in records.iter_mut().zip(builders) {
            deletion.preview = builder.into_preview();
        }
        Ok(records)
    }

    /// Calls `visit` with each deletion's index and each of its first `max_event_count` events.
    pub(crate) fn for_each_event(
        &self,
        deletions: &[DeletionRecord],
        max_event_count: usize,
        mut visit: impl FnMut(usize, &Event) -> Result<()> + Send,
    ) -> Result<()> {
        let indexed_spans = deletions.iter().enumerate().flat_map(|(index, deletion)| {
            deletion.spans.iter().take(max_event_count).map(move |&span| (index, span))
        });
        let (deletion_indexes, spans): (Vec<_>, Vec<_>) = indexed_spans.unzip();
        self.read_events_at(&spans, |span_index, event| visit(deletion_indexes[span_index], event))
    }
}

fn list_deletions<'a>(history: &'a History, query: &Query) -> Vec<DeletionRecord<'a>> {
    let surface = &history.surface;
    let summaries = surface.iter_nodes().filter(|(_, node)| {
        query.compactions && node.get_replacement_kind() == Some(ReplacementKind::Summary)
    });
    let ids: BTreeSet<_> =
        deletions::iter_outermost_deletions(surface).chain(summaries.map(|(id, _)| id)).collect();
    let visible_turns = deletions::collect_conversation_turn_indexes(
        surface,
        surface.iter_visible().map(|(id, _)| id),
    );
    let build_record = |id: NodeId| {
        let node = &surface[id];
        let removed = deletions::list_removed_messages(surface, id);
        let replacement = node.replacement.as_ref()?;
        let turns = collect_direct_turns(history, &removed);
        let is_selected =
            |&turn: &u64| query.turns.contains(turn, history.turns.get_last_turn_number());
        let nodes = || removed.iter().map(|&id| &surface[id]);
        let is_summary = replacement.kind == ReplacementKind::Summary;
        (query.turns.is_empty() || turns.iter().any(is_selected)).then(|| DeletionRecord {
            seq: node.seq,
            time: replacement.time,
            producer: replacement.producer.as_deref(),
            action: match replacement.kind {
                ReplacementKind::Summary => "compact",
                ReplacementKind::Edit => "edit",
                _ if replacement.truncates => "truncate",
                _ => "delete",
            },
            covers_whole_turns: nodes().all(|node| !visible_turns.contains(&node.turn_index)),
            preview: None,
            restorable: node.is_visible() && !is_summary && !nodes().all(|node| node.is_erased),
            erased: nodes().any(|node| node.is_erased),
            spans: nodes().filter(|_| !query.omit_hidden_text).map(|node| node.span).collect(),
            preview_range: find_preview_range(&nodes().collect::<Vec<_>>()),
            removed: surface.get_seqs(&removed),
            turns: turns.clone(),
        })
    };
    ids.into_iter().filter_map(build_record).collect()
}

//! Determines what the model sees of each turn, and which edits of it would succeed.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::Serialize;

use crate::{
    edits::hide,
    model::{
        History,
        deletions::{self, collect_covered_turns},
        replacement::ReplacementKind,
        steps::{self, StepKind},
        surface::NodeId,
        turn_list,
        turns::{TurnSummary, Visibility},
    },
};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
enum TurnAction {
    Hide,
    HideWork,
    HideWithSummary,
    Truncate,
    Restore,
    RestoreWithSummary,
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TurnDetails {
    /// Tokens that hiding only the turn's tool calls would free.
    pub work_tokens: i64,
    /// The tokens of its visible messages, without placeholders and summaries.
    visible_tokens: u64,
    /// The tokens that restoring it would add.
    hidden_tokens: u64,
    visible_calls: u32,
    compacted_calls: u32,
    hidden_calls: u32,
    prompt_state: Option<Visibility>,
    answer_state: Option<Visibility>,
    /// The turns that share a summary with it, as a turn list.
    summary_turns: Option<String>,
    /// Whether the turn has hidden messages, and all of them can be restored.
    restorable: bool,
    actions: Vec<TurnAction>,
}

/// Returns the details of each turn, by turn index.
pub(super) fn compute_turn_details(
    history: &History,
    visibilities: &[Visibility],
    summaries: &[TurnSummary],
) -> Vec<TurnDetails> {
    let mut details = count_messages(history, visibilities);
    let surface = &history.surface;
    let visible_summaries = SummaryGroups::new(history, surface.iter_visible().map(|(id, _)| id));
    let restorable_ids = deletions::list_restorable_nodes(surface);
    let hidden_summaries = SummaryGroups::new(history, restorable_ids.iter().copied());
    for node in restorable_ids.into_iter().map(|id| &surface[id]) {
        if let Some(turn) = details.get_mut(node.turn_index as usize) {
            turn.hidden_tokens += u64::from(node.token_estimate);
        }
    }
    let unrestorable_turns = find_unrestorable_turns(history);
    let pending_calls = history.pending_calls.values().map(|call| &surface[call.message]);
    let pending_turn = pending_calls
        .filter(|node| node.is_visible())
        .map(|node| history.turns.get_turn_number(node.turn_index))
        .max();
    let last_blocked_turn =
        visible_summaries.indexes_by_turn.keys().copied().chain(pending_turn).max();
    let last_visible_index =
        summaries.iter().rposition(|summary| summary.has_visibility(Visibility::Visible));
    let work_tokens = hide::compute_tool_call_savings(history);
    let format_groups = |summaries: &SummaryGroups| -> Vec<_> {
        summaries.groups.iter().map(|turns| turn_list::format_ranges(turns, "-", ",")).collect()
    };
    let (visible_labels, hidden_labels) =
        (format_groups(&visible_summaries), format_groups(&hidden_summaries));
    let restorable_groups: Vec<_> = hidden_summaries
        .groups
        .iter()
        .map(|turns| turns.iter().all(|turn| !unrestorable_turns.contains(turn)))
        .collect();

    for (index, (turn, detail)) in history.turns.iter().zip(&mut details).enumerate() {
        let visible_group = visible_summaries.indexes_by_turn.get(&turn.number).copied();
        let hidden_group = hidden_summaries.indexes_by_turn.get(&turn.number).copied();
        let shared_hidden_group =
            hidden_group.filter(|&group| hidden_summaries.groups[group].len() > 1);
        let is_closed = pending_turn != Some(turn.number);
        detail.work_tokens = work_tokens[index];
        detail.summary_turns = visible_group
            .map(|group| &visible_labels[group])
            .or(hidden_group.map(|group| &hidden_labels[group]))
            .cloned();
        detail.restorable = summaries[index].has_visibility(Visibility::Hidden)
            && !unrestorable_turns.contains(&turn.number);
        let is_visible = summaries[index].has_visibility(Visibility::Visible);
        let conditions = [
            (TurnAction::Hide, is_visible && is_closed && visible_group.is_none()),
            (TurnAction::HideWork, detail.work_tokens > 0 && is_closed),
            (
                TurnAction::HideWithSummary,
                visible_group.is_some_and(|group| {
                    pending_turn.is_none_or(|turn| !visible_summaries.groups[group].contains(&turn))
                }),
            ),
            (
                TurnAction::Truncate,
                Some(turn.number) > last_blocked_turn && Some(index) <= last_visible_index,
            ),
            (TurnAction::Restore, detail.restorable && shared_hidden_group.is_none()),
            (
                TurnAction::RestoreWithSummary,
                visible_group.is_none()
                    && shared_hidden_group.is_some_and(|group| restorable_groups[group]),
            ),
        ];
        let possible_actions = conditions
            .into_iter()
            .filter(|&(_, is_possible)| is_possible && history.header.is_editable());
        detail.actions = possible_actions.map(|(action, _)| action).collect();
    }
    details
}

fn count_messages(history: &History, visibilities: &[Visibility]) -> Vec<TurnDetails> {
    let surface = &history.surface;
    let mut details = vec![TurnDetails::default(); history.turns.len()];
    for ((id, node), &visibility) in surface.iter_nodes().zip(visibilities) {
        let Some(turn) = details.get_mut(node.turn_index as usize) else { continue };
        let kind = steps::classify_step(surface, id);
        if node.is_visible() && (node.is_conversation() || kind == StepKind::Call) {
            turn.visible_tokens += u64::from(node.token_estimate);
        }
        match (kind, visibility) {
            _ if !node.is_conversation() => {}
            (StepKind::Call, Visibility::Visible) => turn.visible_calls += node.call_count,
            (StepKind::Call, Visibility::Compacted) => turn.compacted_calls += node.call_count,
            (StepKind::Call, Visibility::Hidden) => turn.hidden_calls += node.call_count,
            (StepKind::Prompt, _) => _ = turn.prompt_state.get_or_insert(visibility),
            (StepKind::Answer, _) => turn.answer_state = Some(visibility),
            _ => {}
        }
    }
    details
}

/// The turns of summaries. Adjacent summaries that share a turn form one group.
#[derive(Default)]
struct SummaryGroups {
    groups: Vec<BTreeSet<u64>>,
    indexes_by_turn: HashMap<u64, usize>,
}

impl SummaryGroups {
    fn new(history: &History, ids: impl Iterator<Item = NodeId>) -> Self {
        let mut summaries = Self::default();
        for id in ids.filter(|&id| {
            history.surface[id].get_replacement_kind() == Some(ReplacementKind::Summary)
        }) {
            let turns = collect_covered_turns(history, &[id]);
            let shared_index =
                turns.iter().find_map(|turn| summaries.indexes_by_turn.get(turn).copied());
            let index = shared_index.unwrap_or(summaries.groups.len());
            summaries.groups.extend(shared_index.is_none().then(BTreeSet::new));
            summaries.indexes_by_turn.extend(turns.iter().map(|&turn| (turn, index)));
            summaries.groups[index].extend(turns);
        }
        summaries
    }
}

/// Returns the turns with hidden messages that `dsh-restore --turn` cannot restore.
fn find_unrestorable_turns(history: &History) -> HashSet<u64> {
    let surface = &history.surface;
    let unrestorable_nodes =
        deletions::iter_outermost_deletions(surface).flat_map(|replacement_id| {
            let is_unrestorable = !surface[replacement_id].is_visible()
                || surface[replacement_id].get_replacement_kind() == Some(ReplacementKind::Edit);
            deletions::list_removed_messages(surface, replacement_id)
                .into_iter()
                .filter(move |&id| is_unrestorable || surface[id].is_erased)
        });
    unrestorable_nodes.map(|id| history.turns.get_turn_number(surface[id].turn_index)).collect()
}

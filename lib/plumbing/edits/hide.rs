//! Plans the tombstones that hide turns or steps, and reports what cannot be hidden.

pub mod inherited;
pub mod target;

use std::collections::{BTreeSet, HashSet};

use super::{
    placeholder::{self, Placeholder},
    selection::{ResolvedSelection, Selection},
    tombstones::{self, TombstoneBuilder},
};
use crate::{
    error::{Cause, Error, Result, fail},
    events::Role,
    model::{
        History,
        deletions::{collect_conversation_turn_indexes, collect_covered_turns},
        replacement::ReplacementKind,
        steps,
        surface::NodeId,
        turn_list,
        turns::{Visibility, compute_visibilities},
    },
};

#[derive(Clone, Default)]
pub struct HideRequest {
    pub selection: Selection,
    /// More steps to hide, by the seq of a message, even if their placeholder costs more tokens.
    pub required_seqs: BTreeSet<u64>,
    /// Whether the hide repeats one in the session's origin.
    pub is_inherited: bool,
    /// Whether the turns extend to the end of the log. Messages between turns are then hidden too.
    pub truncate: bool,
    pub with_summary: bool,
    /// Whether the selection comes from piped records. One refusal then does not abort the rest.
    pub from_records: bool,
    pub placeholder: Placeholder,
}

pub struct HidePlan<'a> {
    pub tombstones: TombstoneBuilder<'a>,
    /// One error for each turn or step from the input records that cannot be hidden.
    pub errors: Vec<Error>,
    /// One note for each run that is skipped because hiding it would free no tokens.
    pub skip_notes: Vec<String>,
}

pub fn plan_hide<'a>(
    history: &'a History,
    request: &'a HideRequest,
    now: i64,
) -> Result<HidePlan<'a>> {
    let surface = &history.surface;
    let mut resolved_selection = request.selection.resolve_against(history)?;
    let required_selection =
        Selection { seqs: request.required_seqs.clone(), ..Selection::default() }
            .resolve_against(history)?;
    resolved_selection.step_heads.extend(&required_selection.step_heads);
    let mut errors = Vec::new();
    let summary_ids =
        select_summaries(history, &mut resolved_selection, request.with_summary, &mut errors);
    deselect_pending_calls(history, &mut resolved_selection, &mut errors);
    if let Some(error) = errors.first().filter(|_| !request.from_records) {
        return Err(error.clone());
    }
    let mut target_ids = select_messages(history, &resolved_selection, request.truncate);
    target_ids.extend(summary_ids);
    require_paired_calls(history, &target_ids)?;

    let is_skippable = |id: &NodeId| match resolved_selection.selects_by_turn(history, *id) {
        _ if required_selection.selects_by_step(history, *id) => false,
        true => resolved_selection.tool_calls_only,
        false => request.from_records,
    };
    let mut tombstones =
        TombstoneBuilder::new_excluding(history, &request.placeholder, now, &target_ids);
    tombstones.is_inherited = request.is_inherited;
    let mut skip_notes = Vec::new();
    for run in tombstones::split_into_runs(history, &target_ids) {
        let extent = tombstones.compute_extent(&run);
        if run
            .iter()
            .all(|&id| surface[id].get_replacement_kind() == Some(ReplacementKind::Deletion))
        {
            continue;
        } else if run.iter().all(is_skippable)
            && surface.sum_metered_tokens(&run) <= tombstones.format_placeholder(&extent).1
        {
            let counts_text = placeholder::format_counts(&extent);
            let turns_text = turn_list::format_turn_label(&extent.turns);
            skip_notes.push(format!("skipped {counts_text} of {turns_text}: the placeholder would cost at least as many tokens"));
        } else {
            tombstones.append_tombstone(&run, if request.truncate { "truncate" } else { "delete" });
        }
    }
    Ok(HidePlan { tombstones, errors, skip_notes })
}

/// Returns the selected visible messages, including the placeholders in a fully selected turn.
fn select_messages(
    history: &History,
    resolved_selection: &ResolvedSelection,
    truncate: bool,
) -> HashSet<NodeId> {
    let surface = &history.surface;
    let visible_turns =
        collect_conversation_turn_indexes(surface, surface.iter_visible().map(|(id, _)| id));
    let selected_nodes = surface.iter_visible().filter(|&(id, node)| {
        let is_selected_by_turn =
            resolved_selection.selects_by_turn(history, id) && (truncate || !node.is_outside_turn);
        match node.get_replacement_kind() {
            _ if node.role == Role::System => false,
            Some(ReplacementKind::Summary) => false,
            Some(ReplacementKind::Deletion) => {
                is_selected_by_turn
                    && node.get_last_turn_index() == node.turn_index
                    && visible_turns.contains(&node.turn_index)
            }
            _ => is_selected_by_turn || resolved_selection.selects_by_step(history, id),
        }
    });
    selected_nodes.map(|(id, _)| id).collect()
}

fn build_refusal_error(message: String) -> Error {
    Error::new(Cause::Refused, message)
}

/// Returns the summaries to hide, and adds every turn that they cover to `resolved_selection`.
fn select_summaries(
    history: &History,
    resolved_selection: &mut ResolvedSelection,
    with_summary: bool,
    errors: &mut Vec<Error>,
) -> HashSet<NodeId> {
    let surface = &history.surface;
    let visibilities = compute_visibilities(&history.surface);
    let is_compacted = |id: &NodeId| visibilities[*id as usize] == Visibility::Compacted;
    let mut compacted_ids: Vec<_> =
        resolved_selection.step_heads.iter().copied().filter(is_compacted).collect();
    compacted_ids.sort_unstable();
    for id in
        compacted_ids.into_iter().filter(|_| !with_summary || resolved_selection.tool_calls_only)
    {
        let seq = surface[id].seq;
        errors.push(build_refusal_error(format!(
            "seq {seq} is already covered by a compaction summary"
        )));
    }
    let mut summary_ids: HashSet<_> = resolved_selection.step_heads.iter().copied().collect();
    summary_ids.retain(|&id| surface[id].get_replacement_kind() == Some(ReplacementKind::Summary));
    if resolved_selection.tool_calls_only {
        return summary_ids;
    }
    let summaries = surface
        .iter_visible()
        .filter(|(_, node)| node.get_replacement_kind() == Some(ReplacementKind::Summary));
    let summaries: Vec<_> =
        summaries.map(|(id, _)| (id, collect_covered_turns(history, &[id]))).collect();
    if with_summary {
        let steps = resolved_selection.step_heads.iter().filter(|id| is_compacted(id));
        let turns: Vec<_> =
            steps.map(|&id| history.turns.get_turn_number(surface[id].turn_index)).collect();
        resolved_selection.turns.extend(turns);
    }
    // Adjacent summaries can share a turn, so iterate once in each direction.
    for (id, summary_turns) in summaries.iter().chain(summaries.iter().rev()) {
        let requested_turns: BTreeSet<_> =
            summary_turns.intersection(&resolved_selection.turns).copied().collect();
        if !requested_turns.is_empty() && with_summary {
            resolved_selection.turns.extend(summary_turns);
            summary_ids.insert(*id);
        } else if !requested_turns.is_empty() {
            errors.push(build_refusal_error(format!(
                "{} {} inside a compaction summary, which the model would still receive; \
                 pass --with-summary to hide the summary too, which covers {}",
                turn_list::format_turn_label(&requested_turns),
                if requested_turns.len() == 1 { "is" } else { "are" },
                turn_list::format_turn_label(summary_turns)
            )));
            resolved_selection.turns.retain(|turn| !requested_turns.contains(turn));
        }
    }
    summary_ids
}

fn deselect_pending_calls(
    history: &History,
    resolved_selection: &mut ResolvedSelection,
    errors: &mut Vec<Error>,
) {
    for call in
        history.pending_calls.values().filter(|call| history.surface[call.message].is_visible())
    {
        let turn = history.turns.get_turn_number(history.surface[call.message].turn_index);
        let step_head = steps::find_step_head(&history.surface, call.message);
        if resolved_selection.turns.remove(&turn) | resolved_selection.step_heads.remove(&step_head)
        {
            errors.push(build_refusal_error(format!(
                "turn {turn} has a tool call with no result, and DSH would append a result with no \
                 call; open the session once in DSH to close the turn"
            )));
        }
    }
}

fn require_paired_calls(history: &History, target_ids: &HashSet<NodeId>) -> Result<()> {
    let surface = &history.surface;
    let unpaired_before: HashSet<_> = surface.find_unpaired_nodes(|_| true).into_iter().collect();
    let unpaired_after = surface.find_unpaired_nodes(|id| !target_ids.contains(&id));
    if let Some(&id) = unpaired_after.iter().find(|id| !unpaired_before.contains(id)) {
        let turn = history.turns.get_turn_number(surface[id].turn_index);
        fail!(Refused, "the selection would separate a tool call from its result in turn {turn}");
    }
    Ok(())
}

/// Returns, by turn index, the tokens that hiding only that turn's tool calls would free.
pub fn compute_tool_call_savings(history: &History) -> Vec<i64> {
    let surface = &history.surface;
    let call_ids = surface
        .iter_visible()
        .filter(|&(id, _)| steps::classify_step(surface, id) == steps::StepKind::Call);
    compute_savings_by_turn(history, &Placeholder::default(), &call_ids.map(|(id, _)| id).collect())
}

/// Returns, by turn index, the tokens that hiding `ids` frees, without runs that would free none.
fn compute_savings_by_turn(
    history: &History,
    placeholder: &Placeholder,
    ids: &HashSet<NodeId>,
) -> Vec<i64> {
    let surface = &history.surface;
    let tombstones = TombstoneBuilder::new_excluding(history, placeholder, 0, ids);
    let mut savings_by_turn = vec![0; history.turns.len()];
    for run in tombstones::split_into_runs(history, ids) {
        if let Some(turn_savings) = savings_by_turn.get_mut(surface[run[0]].turn_index as usize) {
            let placeholder_tokens =
                tombstones.format_placeholder(&tombstones.compute_extent(&run)).1;
            *turn_savings += (surface.sum_metered_tokens(&run) - placeholder_tokens).max(0);
        }
    }
    savings_by_turn
}

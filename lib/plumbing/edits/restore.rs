//! Undoes tombstones in place. Messages outside the selection stay hidden.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    ops::RangeInclusive,
};

use serde::Serialize;

use super::{
    event_builders,
    event_replacement::{EventReplacement, PredictedChange},
    hide::inherited::{self, Direction, MessageKey},
    placeholder::Placeholder,
    selection::{ResolvedSelection, Selection},
    tombstones::{Narrowing, SurfaceEffects, TombstoneBuilder},
};
use crate::{
    codec::Span,
    error::{Result, fail},
    events::{Event, SurfaceOp},
    model::{
        History,
        deletions::{self, collect_covered_turns, list_original_messages, split_layers},
        replacement::ReplacementKind,
        surface::NodeId,
        turn_list,
        turns::{Visibility, compute_visibilities},
    },
};

#[derive(Clone, Default)]
pub struct UnhideRequest {
    /// `selection.seqs` may also contain tombstone seqs.
    pub selection: Selection,
    /// Seqs that an input record lists as hidden by its tombstone. All of them must be restored.
    pub expected_seqs: Vec<u64>,
    /// Earlier hides to revert: the seq of each tombstone, and the seqs that it covered. What was
    /// already hidden before stays hidden.
    pub hides: BTreeMap<u64, Vec<u64>>,
    /// Whether to restore the messages of such a hide even if another tombstone now covers them.
    pub follows_messages: bool,
    pub placeholder: Placeholder,
}

impl UnhideRequest {
    pub fn is_empty(&self) -> bool {
        self.selection.is_empty() && self.hides.is_empty()
    }

    /// Predicts the plan's replacement for `event` from the `history` up to that event.
    pub fn predict_change(&self, history: &History, event: &Event) -> PredictedChange {
        let Some((tombstone_seq, seq_range, turn_range)) = find_tombstone_range(history, event)
        else {
            return PredictedChange::Unchanged;
        };
        let Selection { turns, seqs: selected_seqs, .. } = &self.selection;
        let last_turn = history.turns.get_last_turn_number();
        if selected_seqs.contains(&tombstone_seq)
            || self.hides.contains_key(&tombstone_seq)
            || turns.contains_range(turn_range.clone(), last_turn)
        {
            PredictedChange::Line(event_builders::build_restored_event(event.json, None))
        } else if turns.overlaps_range(turn_range, last_turn)
            || selected_seqs
                .range(seq_range.start()..)
                .next()
                .is_some_and(|seq| seq_range.contains(seq))
        {
            // A narrowed tombstone records the log's last seq, which is not known yet.
            PredictedChange::Unknown
        } else {
            PredictedChange::Unchanged
        }
    }
}

/// If `event` is a tombstone or its price row, returns the tombstone's seq, seq range and turns.
fn find_tombstone_range(
    history: &History,
    event: &Event,
) -> Option<(u64, RangeInclusive<u64>, RangeInclusive<u64>)> {
    let History { surface, turns, .. } = history;
    let (tombstone_seq, op) = match history.pending_price_row {
        // DSH writes its own price rows only inside a turn.
        Some(price_row) => (
            event.seq + 1,
            price_row.op.filter(|_| price_row.is_prune && turns.get_open_turn().is_none()),
        ),
        None => {
            let (_, node) = surface.get_last_node_if_seq(event.seq)?;
            (
                event.seq,
                event
                    .surface_op
                    .filter(|_| node.get_replacement_kind() == Some(ReplacementKind::Deletion)),
            )
        }
    };
    let SurfaceOp::Replace { start, end } = op? else { return None };
    let first_turn = turns.get_turn_number(surface[surface.find_by_seq(start)?].turn_index);
    let last_turn = turns.get_turn_number(surface[surface.find_by_seq(end)?].get_last_turn_index());
    Some((tombstone_seq, start..=end, first_turn..=last_turn))
}

#[derive(Default)]
pub struct UnhidePlan {
    pub replacements: Vec<(Span, EventReplacement)>,
    /// Complete lines: tombstones for still-hidden runs that cannot reuse an existing tombstone.
    pub appended_lines: Vec<u8>,
    pub receipts: Vec<RestoreTombstoneReceipt>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RestoreTombstoneReceipt {
    /// The seq of the tombstone.
    pub seq: u64,
    /// `Direction::Hide` for the undo of a restore.
    pub action: Direction,
    pub turns: BTreeSet<u64>,
    pub restored: Vec<u64>,
    pub still_hidden: BTreeSet<u64>,
    #[serde(flatten)]
    pub effects: SurfaceEffects,
    #[serde(skip)]
    pub(crate) message_keys: Vec<MessageKey>,
}

/// One deletion to undo, fully or partially.
struct TombstoneUndo {
    outermost_id: NodeId,
    tombstone_ids: Vec<NodeId>,
    restored_ids: Vec<NodeId>,
    /// The contiguous runs that stay hidden, in ascending order of metered tokens.
    hidden_runs: Vec<Vec<NodeId>>,
}

pub fn plan_unhide(history: &History, request: &UnhideRequest, now: i64) -> Result<UnhidePlan> {
    let surface = &history.surface;
    let undos = plan_tombstone_undos(history, request)?;
    let restored_ids = undos.iter().flat_map(|undo| undo.restored_ids.iter().copied());
    let remaining_ids = surface.iter_visible().map(|(id, _)| id).chain(restored_ids);
    let mut tombstones = TombstoneBuilder::new(history, &request.placeholder, now, remaining_ids);
    let find_reusable_slot = |undo: &TombstoneUndo| {
        let replacement = surface[undo.outermost_id].replacement.as_ref()?;
        let price_row_span = replacement
            .price_row
            .filter(|price_row| price_row.is_prune && !undo.hidden_runs.is_empty())?
            .span;
        Some((price_row_span, replacement.tombstone_revision.as_ref()?, replacement.time?))
    };
    let appended_counts = undos
        .iter()
        .map(|undo| undo.hidden_runs.len() - usize::from(find_reusable_slot(undo).is_some()));
    let through_seq = history.next_seq - 1 + 2 * appended_counts.sum::<usize>() as u64;

    let mut plan = UnhidePlan::default();
    // The tokens that the last request would have had in addition, in the restored log.
    let mut request_token_delta = 0;
    let precedes_last_request =
        |id: NodeId| history.last_usage.is_some_and(|(seq, _)| surface[id].seq < seq);
    let sum_estimates = |ids: &[NodeId]| -> i64 {
        ids.iter().map(|&id| i64::from(surface[id].token_estimate)).sum()
    };
    for undo in &undos {
        for &id in undo.tombstone_ids.iter().filter(|&&id| precedes_last_request(id)) {
            request_token_delta +=
                sum_estimates(surface[id].get_covered_nodes()) - sum_estimates(&[id]);
        }
        tombstones.is_inherited =
            undo.tombstone_ids.iter().all(|&id| history.is_inherited_tombstone(id));
        let outermost_node = &surface[undo.outermost_id];
        let hidden_ids = undo.hidden_runs.concat();
        tombstones.meter_tokens += surface.sum_metered_tokens(&undo.restored_ids)
            + surface.sum_metered_tokens(&hidden_ids)
            - outermost_node.get_metered_tokens();
        let mut runs = undo.hidden_runs.iter().rev();
        let mut undone_ids = &undo.tombstone_ids[..];
        // Narrowing in place avoids a second subtraction from the meter, and forks inherit it.
        if let Some((price_row_span, (id, narrow_count), time)) = find_reusable_slot(undo) {
            let run = runs.next();
            let narrowing = Narrowing { id, narrow_count: narrow_count + 1, through_seq };
            let run = run.expect("a reusable slot implies at least one hidden run");
            if precedes_last_request(undo.outermost_id) {
                request_token_delta -= sum_estimates(run)
                    - tombstones.format_placeholder(&tombstones.compute_extent(run)).1;
            }
            let (lines, _) = tombstones.build_tombstone(
                run,
                "delete",
                outermost_node.seq,
                time,
                Some(narrowing),
            );
            plan.replacements.extend(
                [price_row_span, outermost_node.span]
                    .into_iter()
                    .zip(lines.map(EventReplacement::Line)),
            );
            undone_ids = &undone_ids[1..];
        }
        for node in undone_ids.iter().map(|&id| &surface[id]) {
            let price_row = node
                .replacement
                .as_ref()
                .and_then(|replacement| replacement.price_row)
                .filter(|price_row| price_row.is_prune);
            let through_seq = (!hidden_ids.is_empty()).then_some(through_seq);
            let spans = price_row.map(|price_row| price_row.span).into_iter().chain([node.span]);
            plan.replacements
                .extend(spans.map(|span| (span, EventReplacement::UndoTombstone { through_seq })));
        }
        runs.for_each(|run| tombstones.append_tombstone(run, "delete"));
        let (inner_ids, restored_ids): (Vec<_>, Vec<_>) =
            undo.restored_ids.iter().partition(|&&id| is_deletion(history, id));
        let inner_hidden_ids =
            inner_ids.into_iter().flat_map(|id| split_layers(surface, id).covered_nodes);
        let hidden_ids: Vec<_> = hidden_ids.into_iter().chain(inner_hidden_ids).collect();
        plan.receipts.push(RestoreTombstoneReceipt {
            seq: outermost_node.seq,
            action: Direction::Restore,
            turns: collect_covered_turns(history, &restored_ids),
            restored: surface.get_seqs(&restored_ids),
            still_hidden: collect_covered_turns(history, &hidden_ids),
            effects: SurfaceEffects::default(),
            message_keys: inherited::list_message_keys(surface, &restored_ids),
        });
    }
    // Another tool's replacement can itself be the last reply.
    let usage_to_adjust = history.last_usage.filter(|(_, usage_span)| {
        request_token_delta != 0 && plan.replacements.iter().all(|(span, _)| span != usage_span)
    });
    plan.replacements.extend(
        usage_to_adjust
            .map(|(_, span)| (span, EventReplacement::AddInputTokens(request_token_delta))),
    );
    Ok(UnhidePlan { appended_lines: tombstones.appended_lines, ..plan })
}

fn plan_tombstone_undos(history: &History, request: &UnhideRequest) -> Result<Vec<TombstoneUndo>> {
    let surface = &history.surface;
    let (mut undos, request) = plan_exact_undos(history, request)?;
    let undone_ids: HashSet<_> = undos.iter().map(|undo| undo.outermost_id).collect();
    let (resolved_selection, mut expected_ids) = resolve_request(history, &request)?;
    for outermost_id in
        deletions::iter_outermost_deletions(surface).filter(|id| !undone_ids.contains(id))
    {
        let layers = split_layers(surface, outermost_id);
        let is_fully_selected = resolved_selection.step_heads.contains(&outermost_id);
        let is_edit = surface[outermost_id].get_replacement_kind() == Some(ReplacementKind::Edit);
        let mut restored_ids = HashSet::new();
        for &id in &layers.covered_nodes {
            if is_fully_selected || !is_edit && is_selected(history, &resolved_selection, id)? {
                restored_ids.insert(id);
            }
        }
        // Steps that were hidden before their turn stay hidden under the turn's tombstone.
        let has_selected_layer =
            layers.tombstones.iter().any(|id| resolved_selection.step_heads.contains(id));
        if restored_ids.is_empty() && !has_selected_layer {
            continue;
        }
        let hidden_runs = layers
            .covered_nodes
            .split(|id| restored_ids.contains(id))
            .filter(|run| !run.is_empty());
        let mut hidden_runs: Vec<_> = hidden_runs.map(Vec::from).collect();
        hidden_runs.sort_by_key(|run| surface.sum_metered_tokens(run));
        let restored_ids: Vec<_> =
            layers.covered_nodes.iter().copied().filter(|id| restored_ids.contains(id)).collect();
        require_restorable(history, outermost_id, &restored_ids)?;
        let satisfied_ids = if has_selected_layer { &layers.covered_nodes } else { &restored_ids };
        list_original_messages(surface, satisfied_ids, true)
            .iter()
            .for_each(|id| _ = expected_ids.remove(id));
        undos.push(TombstoneUndo {
            outermost_id,
            tombstone_ids: layers.tombstones,
            restored_ids,
            hidden_runs,
        });
    }
    if !expected_ids.is_empty() {
        let turns = turn_list::format_turn_label(&collect_covered_turns(
            history,
            &Vec::from_iter(expected_ids),
        ));
        fail!(
            Refused,
            "the tombstone has changed, and a different tombstone now hides {turns}; see dsh-trace"
        );
    }
    Ok(undos)
}

/// Undoes each of `request.hides` whose tombstone is unchanged and outermost, and no other layer.
/// Returns a request that selects the remaining ones.
fn plan_exact_undos(
    history: &History,
    request: &UnhideRequest,
) -> Result<(Vec<TombstoneUndo>, UnhideRequest)> {
    let surface = &history.surface;
    let is_unchanged_hide = |id: NodeId| {
        is_deletion(history, id)
            && request.hides.get(&surface[id].seq)
                == Some(&surface.get_seqs(surface[id].get_covered_nodes()))
    };
    let (mut undos, mut remaining_request) = (Vec::new(), request.clone());
    for outermost_id in
        deletions::iter_outermost_deletions(surface).filter(|&id| is_unchanged_hide(id))
    {
        let (mut stack, mut tombstone_ids, mut restored_ids) =
            (vec![outermost_id], Vec::new(), Vec::new());
        while let Some(id) = stack.pop() {
            if is_unchanged_hide(id) {
                remaining_request.hides.remove(&surface[id].seq);
                tombstone_ids.push(id);
                stack.extend(surface[id].get_covered_nodes().iter().rev());
            } else {
                restored_ids.push(id);
            }
        }
        require_restorable(history, outermost_id, &restored_ids)?;
        undos.push(TombstoneUndo {
            outermost_id,
            tombstone_ids,
            restored_ids,
            hidden_runs: Vec::new(),
        });
    }
    for (seq, removed_seqs) in std::mem::take(&mut remaining_request.hides) {
        if request.follows_messages {
            let is_message =
                |&seq: &u64| surface.find_by_seq(seq).is_some_and(|id| !is_deletion(history, id));
            remaining_request.selection.seqs.extend(removed_seqs.into_iter().filter(is_message));
        } else {
            remaining_request.selection.seqs.insert(seq);
            remaining_request.expected_seqs.extend(removed_seqs);
        }
    }
    Ok((undos, remaining_request))
}

fn is_deletion(history: &History, id: NodeId) -> bool {
    history.surface[id].get_replacement_kind() == Some(ReplacementKind::Deletion)
}

/// Plans the tombstones that hide the messages at `seqs` again, after a restore.
pub fn plan_rehide(
    history: &History,
    seqs: &BTreeSet<u64>,
    placeholder: &Placeholder,
    now: i64,
) -> Result<UnhidePlan> {
    let (surface, visibilities) = (&history.surface, compute_visibilities(&history.surface));
    let mut ids = HashSet::new();
    for mut id in seqs
        .iter()
        .filter_map(|&seq| surface.find_by_seq(seq))
        .filter(|&id| !is_deletion(history, id))
    {
        match visibilities[id as usize] {
            Visibility::Hidden => continue,
            Visibility::Compacted => fail!(
                Refused,
                "cannot hide {} again: a later compaction has summarized it",
                turn_list::format_turn_label(&collect_covered_turns(history, &[id]))
            ),
            Visibility::Visible => {}
        }
        // DSH may have pruned a tool result since.
        while let Some(rewrite_id) = surface[id].covered_by {
            id = rewrite_id;
        }
        ids.insert(id);
    }
    let tombstones = TombstoneBuilder::from_nodes(history, placeholder, now, &ids, "delete");
    let receipts = tombstones.receipts.into_iter().map(|receipt| RestoreTombstoneReceipt {
        seq: receipt.seq,
        action: Direction::Hide,
        turns: receipt.extent.turns.clone(),
        restored: Vec::new(),
        still_hidden: receipt.extent.turns,
        effects: receipt.effects,
        message_keys: receipt.message_keys,
    });
    Ok(UnhidePlan {
        replacements: Vec::new(),
        receipts: receipts.collect(),
        appended_lines: tombstones.appended_lines,
    })
}

/// Returns the resolved selection and the hidden messages that the caller expects to be restored.
fn resolve_request(
    history: &History,
    request: &UnhideRequest,
) -> Result<(ResolvedSelection, HashSet<NodeId>)> {
    let surface = &history.surface;
    let visibilities = compute_visibilities(&history.surface);
    let mut selection = request.selection.clone();
    let mut expected_seqs = request.expected_seqs.clone();
    for &seq in &request.selection.seqs {
        if let Some(covered_seqs) = history.restored_tombstones.get(&seq) {
            selection.seqs.remove(&seq);
            expected_seqs.extend(covered_seqs);
        } else if surface.find_by_seq(seq).is_none() {
            fail!(NotFound, "seq {seq} is not a tombstone; run dsh-trace to list tombstones");
        }
    }
    let expected_ids: Vec<_> =
        expected_seqs.into_iter().filter_map(|seq| surface.find_by_seq(seq)).collect();
    let expected_ids = list_original_messages(surface, &expected_ids, true).into_iter();
    Ok((
        selection.resolve_against(history)?,
        expected_ids.filter(|&id| visibilities[id as usize] == Visibility::Hidden).collect(),
    ))
}

fn is_selected(
    history: &History,
    resolved_selection: &ResolvedSelection,
    id: NodeId,
) -> Result<bool> {
    if history.surface[id].get_replacement_kind() != Some(ReplacementKind::Summary) {
        return Ok(resolved_selection.selects_by_turn(history, id)
            || resolved_selection.selects_by_step(history, id));
    }
    let summary_turns = collect_covered_turns(history, &[id]);
    let selected_turn_count = summary_turns.intersection(&resolved_selection.turns).count();
    if (1..summary_turns.len()).contains(&selected_turn_count) {
        let turns_text = turn_list::format_turn_label(&summary_turns);
        let turn_argument = turn_list::format_ranges(&summary_turns, "-", ",");
        fail!(
            Refused,
            "{turns_text} share a summary and can only be restored together: use --turn {turn_argument}"
        );
    }
    Ok(selected_turn_count > 0 || resolved_selection.selects_by_step(history, id))
}

fn require_restorable(
    history: &History,
    outermost_id: NodeId,
    restored_ids: &[NodeId],
) -> Result<()> {
    let surface = &history.surface;
    let format_turns =
        |nodes: &[NodeId]| turn_list::format_turn_label(&collect_covered_turns(history, nodes));
    let erased_ids: Vec<_> =
        restored_ids.iter().copied().filter(|&id| surface[id].is_erased).collect();
    if !erased_ids.is_empty() {
        fail!(Refused, "cannot restore {}: erased by dsh-erase", format_turns(&erased_ids));
    } else if let Some(covering_id) = surface[outermost_id].covered_by {
        let is_compacted =
            surface[covering_id].get_replacement_kind() == Some(ReplacementKind::Summary);
        fail!(
            Refused,
            "cannot restore {}: a later {} (seq {}) covers the tombstone at seq {}; \
             `dsh-trace --full` still shows the text",
            format_turns(&split_layers(surface, outermost_id).covered_nodes),
            if is_compacted { "compaction" } else { "replacement" },
            surface[covering_id].seq,
            surface[outermost_id].seq
        );
    }
    Ok(())
}

//! The targets of a hide, restore or erase: turns, their tool calls, or single steps.

use std::collections::{BTreeSet, HashSet};

use crate::{
    error::{Result, fail},
    model::{
        History,
        steps::{self, StepKind},
        surface::NodeId,
        turn_list::TurnList,
    },
};

#[derive(Clone, Default)]
pub struct Selection {
    pub turns: TurnList,
    /// Whether only the `call` steps of `turns` are selected.
    pub tool_calls_only: bool,
    /// The seq of any one message of each selected step.
    pub seqs: BTreeSet<u64>,
}

impl Selection {
    pub fn is_empty(&self) -> bool {
        self.turns.is_empty() && self.seqs.is_empty()
    }

    /// Resolves the turns and steps against `history`. Fails if any of them does not exist.
    pub fn resolve_against(&self, history: &History) -> Result<ResolvedSelection> {
        let find_step_head = |&seq: &u64| match history.surface.find_by_seq(seq) {
            Some(id) => Ok(steps::find_step_head(&history.surface, id)),
            None => fail!(NotFound, "seq {seq} is not a message; run dsh-steps to list messages"),
        };
        Ok(ResolvedSelection {
            turns: self.turns.resolve_turn_numbers(&history.turns)?,
            tool_calls_only: self.tool_calls_only,
            step_heads: self.seqs.iter().map(find_step_head).collect::<Result<_>>()?,
        })
    }
}

pub struct ResolvedSelection {
    pub turns: BTreeSet<u64>,
    pub tool_calls_only: bool,
    /// The first message of each selected step.
    pub step_heads: HashSet<NodeId>,
}

impl ResolvedSelection {
    pub fn selects_by_turn(&self, history: &History, id: NodeId) -> bool {
        let is_call = || steps::classify_step(&history.surface, id) == StepKind::Call;
        self.turns.contains(&history.turns.get_turn_number(history.surface[id].turn_index))
            && (!self.tool_calls_only || is_call())
    }

    pub fn selects_by_step(&self, history: &History, id: NodeId) -> bool {
        self.step_heads.contains(&steps::find_step_head(&history.surface, id))
    }
}

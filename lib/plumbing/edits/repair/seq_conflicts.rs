//! Repairs skipped seqs, and duplicate seqs from two concurrent writers.
//!
//! The lines form a tree in which a line's parent has the preceding seq. The branch with the latest
//! conversation event is kept. Any other branch becomes a new session if it contains conversation
//! events, and is dropped otherwise.

use std::{collections::BTreeSet, hash::BuildHasher};

use foldhash::{HashMap, HashSet, quality::FixedState};

use super::{
    Code, RepairChanges, RepairRule, ValidationReport, derived_session::DerivedSessionPlan,
    hidden_messages,
};
use crate::{
    codec::Span,
    edits::event_builders,
    error::Result,
    events::{Event, Kind, ParsedLine, Role, SurfaceOp},
};

/// A larger seq gap indicates lost conversation, and is not filled with no-op events.
const MAX_SEQ_GAP: u64 = 1000;

/// The importance of a line, or the maximum over a branch since it diverged.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    /// A resume marker, or an event that DSH writes to close a turn after a crash.
    ClosingEvent,
    Other,
    Conversation,
}

struct LineNode {
    span: Span,
    seq: u64,
    digest: u64,
    parent_index: Option<usize>,
    has_child: bool,
    priority: Priority,
    branch_priority: Priority,
    /// The seqs that this line hides, if it is a tombstone.
    hidden_seqs: Vec<u64>,
}

#[derive(Default)]
pub struct SeqConflictRepair {
    lines: Vec<LineNode>,
    /// For each seq, the indexes of the lines that it can directly follow.
    indexes_by_next_seq: HashMap<u64, Vec<usize>>,
    expected_seq: u64,
    /// The first seq gap: the insertion point, the first missing seq, and the no-op lines for it.
    gap: Option<(Span, u64, Vec<u8>)>,
}

impl RepairRule for SeqConflictRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::SeqGap, Code::DroppedRows]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, _: &mut RepairChanges) -> Result<()> {
        let ParsedLine::Event(event) = parsed_line else { return Ok(()) };
        let (span, index) = (event.line.span, self.lines.len());
        let rank_parent = |&line_index: &usize| {
            (!self.lines[line_index].has_child, self.lines[line_index].branch_priority, line_index)
        };
        let parent_index = self
            .indexes_by_next_seq
            .get(&event.seq)
            .and_then(|candidates| candidates.iter().copied().max_by_key(rank_parent));
        if parent_index.is_none()
            && event.seq > self.expected_seq
            && event.seq - self.expected_seq <= MAX_SEQ_GAP
            && self.gap.is_none()
        {
            let build_noop =
                |seq| event_builders::build_noop_event(seq, event.time.unwrap_or(0), event.version);
            let noop_lines = (self.expected_seq..event.seq).flat_map(build_noop).collect();
            self.gap = Some((Span { end: span.start, ..span }, self.expected_seq, noop_lines));
        }
        let priority = get_event_priority(event);
        let continued_index = parent_index
            .filter(|&line_index| !std::mem::replace(&mut self.lines[line_index].has_child, true));
        let branch_priority = continued_index
            .map_or(priority, |line_index| priority.max(self.lines[line_index].branch_priority));
        // The parent's earlier child now also starts a branch.
        if let Some(sibling_index) = parent_index.and_then(|line_index| {
            (line_index + 1..index)
                .find(|&child_index| self.lines[child_index].parent_index == parent_index)
        }) {
            self.recompute_branch_priority(sibling_index);
        }
        let is_tombstone = hidden_messages::is_tombstone(event);
        let hidden_seqs = event
            .iter_source_ranges()
            .flatten()
            .flatten()
            .take(if is_tombstone { 1 << 20 } else { 0 })
            .collect();
        self.lines.push(LineNode {
            span,
            seq: event.seq,
            digest: FixedState::default().hash_one(event.line.bytes),
            parent_index,
            has_child: false,
            priority,
            branch_priority,
            hidden_seqs,
        });
        self.indexes_by_next_seq.entry(event.next_seq).or_default().push(index);
        self.expected_seq = self.expected_seq.max(event.next_seq);
        Ok(())
    }

    fn finish_pass(&mut self, _: &ValidationReport, changes: &mut RepairChanges) -> Result<()> {
        if let Some((span, seq, noop_lines)) = &self.gap {
            changes.record_repair(Code::SeqGap, Some(*seq), "filled a seq gap with no-op events");
            return Ok(changes.splices.replace_span(*span, noop_lines)?);
        }
        let is_conversation =
            |line_index: &usize| self.lines[*line_index].priority == Priority::Conversation;
        let last_conversation_index = (0..self.lines.len()).rfind(is_conversation);
        let leaf_indexes =
            (0..self.lines.len()).filter(|&line_index| !self.lines[line_index].has_child);
        let mut branches: Vec<BTreeSet<_>> =
            leaf_indexes.map(|leaf_index| self.list_ancestors(leaf_index).collect()).collect();
        let rank_branch = |branch: &BTreeSet<usize>| {
            (
                last_conversation_index.is_some_and(|line_index| branch.contains(&line_index)),
                branch.len(),
                branch.last().map(|&line_index| self.lines[line_index].branch_priority),
            )
        };
        branches.sort_by_key(rank_branch);
        let Some(main_branch) = branches.pop().filter(|branch| branch.contains(&0)) else {
            return Ok(());
        };
        if branches.iter().any(|branch| !branch.contains(&0) && branch.iter().any(is_conversation))
        {
            return Ok(());
        }
        let list_lines_outside = |branch: &BTreeSet<usize>| -> Vec<_> {
            (0..self.lines.len())
                .filter(|line_index| !branch.contains(line_index))
                .map(|line_index| &self.lines[line_index])
                .collect()
        };
        let main_digests: HashSet<_> =
            main_branch.iter().map(|&line_index| self.lines[line_index].digest).collect();
        for branch in &branches {
            let iter_own_lines =
                || branch.difference(&main_branch).map(|&index| &self.lines[index]);
            // A tombstone on either branch applies to the messages that both have.
            let divergence_seq = iter_own_lines().map(|line| line.seq).min().unwrap_or(0);
            let list_shared_seqs = |line: &LineNode| -> Vec<_> {
                line.hidden_seqs.iter().copied().filter(|&seq| seq < divergence_seq).collect()
            };
            changes
                .pending_tombstones
                .seqs_to_hide
                .extend(iter_own_lines().flat_map(list_shared_seqs));
            if iter_own_lines().all(|line| main_digests.contains(&line.digest)) {
                changes.record_repair(Code::SeqGap, None, "dropped lines that were written twice");
            } else if branch.difference(&main_branch).any(is_conversation) {
                let excluded_lines = list_lines_outside(branch);
                changes.derived_sessions.push(DerivedSessionPlan {
                    excluded_spans: excluded_lines.iter().map(|line| line.span).collect(),
                    seqs_to_hide: excluded_lines.into_iter().flat_map(list_shared_seqs).collect(),
                });
                changes.record_repair(
                    Code::SeqGap,
                    None,
                    "moved the conversation of a second writer to a new session",
                );
            } else {
                changes.record_repair(
                    Code::SeqGap,
                    None,
                    "dropped the events of a second writer, which contained no conversation",
                );
            }
        }
        list_lines_outside(&main_branch)
            .iter()
            .try_for_each(|line| Ok(changes.splices.replace_span(line.span, b"")?))
    }
}

impl SeqConflictRepair {
    fn list_ancestors(&self, leaf_index: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(leaf_index), |&line_index| self.lines[line_index].parent_index)
    }

    /// Recomputes `branch_priority` from `first_index` on, ignoring the lines before that index.
    fn recompute_branch_priority(&mut self, first_index: usize) {
        self.lines[first_index].branch_priority = self.lines[first_index].priority;
        for line_index in first_index + 1..self.lines.len() {
            if let Some(parent_index) = self.lines[line_index]
                .parent_index
                .filter(|&parent_index| parent_index >= first_index)
            {
                self.lines[line_index].branch_priority =
                    self.lines[line_index].priority.max(self.lines[parent_index].branch_priority);
            }
        }
    }
}

fn get_event_priority(event: &Event) -> Priority {
    let is_crash_result = || {
        event.get_message().get("id").get_string_bytes().starts_with(b"interrupted-tool-result-")
    };
    match event.kind {
        Kind::EndSeed if !event.is_fork_boundary() => Priority::ClosingEvent,
        Kind::StepEnd => Priority::ClosingEvent,
        Kind::TurnEnd if event.data.get_path(&["reason", "kind"]).equals_str("interrupted") => {
            Priority::ClosingEvent
        }
        Kind::Message(Role::Tool) if is_crash_result() => Priority::ClosingEvent,
        Kind::Message(_) if event.surface_op == Some(SurfaceOp::Append) => Priority::Conversation,
        Kind::Inbox if event.data.get("inserted").iter_items().next().is_some() => {
            Priority::Conversation
        }
        _ => Priority::Other,
    }
}

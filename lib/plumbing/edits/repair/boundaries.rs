//! Adds the missing starts and ends of turns and steps, and moves an end that came too early.
//!
//! The turn numbering rule corrects the numbers in a later pass.

use std::collections::BTreeSet;

use serde_json::json;

use super::{Code, RepairChanges, RepairRule, ValidatedEvent, ValidationReport};
use crate::{
    edits::{event_builders, renumber::Insertion},
    error::Result,
    events::{Event, INERT_EVENT_TYPE, Kind, Role, SurfaceOp},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    Turn,
    Step,
}

/// The open turn or step, or else the last closed one.
#[derive(Default)]
struct Scope {
    is_open: bool,
    /// Whether this rule inserted its start.
    is_inserted: bool,
    number: u64,
    /// Its end event. While the scope is open, that event came too early.
    end: Option<EndEvent>,
}

struct EndEvent {
    seq: u64,
    line: Vec<u8>,
    noop_line: Vec<u8>,
}

#[derive(Default)]
pub struct BoundaryRepair {
    /// Indexed by [`Level`].
    scopes: [Scope; 2],
    /// The lowest seq before which the next boundary may be placed.
    min_seq: u64,
    /// The first event since `min_seq` that belongs to the following step, such as a prompt.
    input_seq: Option<u64>,
    /// The seq after the last event that belongs in a turn.
    content_end_seq: u64,
    /// The no-op events that fill a seq gap. A boundary replaces one without renumbering.
    free_seqs: BTreeSet<u64>,
    has_message: bool,
    has_step: bool,
    /// The time for inserted events. A later one would look like new conversation to an undo.
    time: i64,
}

impl RepairRule for BoundaryRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadLifecycle, Code::BadMigration, Code::NoSystemHead]
    }

    fn visit_validated_event(
        &mut self,
        ValidatedEvent { event, violation, .. }: ValidatedEvent,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        use Kind::*;
        use Level::*;
        let (seq, is_append) = (event.seq, event.surface_op == Some(SurfaceOp::Append));
        let get_number = |key| event.data.get(key).as_u64();
        if self.time == 0 || event.is_conversation_event() {
            self.time = event.time.unwrap_or(self.time);
        }
        match event.kind {
            TurnStart => {
                // Without a violation, the migration adds the end of the previous turn.
                let turn = &self.scopes[Turn as usize];
                if violation.is_some() || turn.is_inserted || turn.end.is_some() {
                    self.close_turn(self.content_end_seq, seq, changes);
                }
                self.begin_scope(Turn, get_number("turn"), false);
            }
            StepStart => {
                self.close_scope(Step, self.content_end_seq, seq, changes);
                self.require_turn(event, changes);
                self.begin_scope(Step, get_number("step"), false);
            }
            StepEnd | TurnEnd => {
                let (level, key) =
                    if event.kind == TurnEnd { (Turn, "turn") } else { (Step, "step") };
                let scope = &self.scopes[level as usize];
                if !scope.is_open && get_number(key).is_none_or(|number| number <= scope.number) {
                    let noop_line = event_builders::build_noop_replacement(event);
                    discard_end(seq, noop_line, changes);
                    return Ok(());
                }
                self.require_turn(event, changes);
                if level == Step || self.has_message && !self.has_step {
                    self.require_step(seq, get_number("step"), changes);
                }
                if level == Turn {
                    self.close_scope(Step, self.content_end_seq, seq, changes);
                }
                self.end_scope(level, event, changes);
            }
            Message(Role::User) | RequestHeader | RequestContext | Chunk => {
                if is_append || !matches!(event.kind, Message(_)) {
                    self.has_message |= is_append;
                    self.input_seq.get_or_insert(seq);
                    self.content_end_seq = event.next_seq;
                }
                return Ok(());
            }
            // These hold no conversation, so they alone do not justify a new step.
            Attempt | ToolCall if !self.scopes[Step as usize].is_open => {
                self.input_seq.get_or_insert(seq);
                return Ok(());
            }
            Message(_) | Attempt | ToolCall if is_append || !matches!(event.kind, Message(_)) => {
                self.require_turn(event, changes);
                let step = &mut self.scopes[Step as usize];
                let is_same_step = get_number("step").is_none_or(|number| number == step.number);
                if matches!(event.kind, ToolCall | Message(Role::Tool)) {
                    step.is_open |= is_same_step && step.end.is_some();
                } else if step.is_inserted && !is_same_step {
                    self.close_scope(Step, 0, self.input_seq.unwrap_or(seq), changes);
                }
                self.require_step(seq, get_number("step"), changes);
            }
            Message(Role::Tool) | Retry | RetryStarted | DispatchStart | Dispatch => {
                self.content_end_seq = event.next_seq;
                return Ok(());
            }
            CompactionEnd if get_number("turn").is_some() => {}
            _ => {
                if *event.event_type == *INERT_EVENT_TYPE.as_bytes()
                    && event.data.has_only_keys(&[])
                {
                    self.free_seqs.insert(seq);
                }
                return Ok(());
            }
        }
        (self.min_seq, self.content_end_seq, self.input_seq) =
            (event.next_seq, event.next_seq, None);
        Ok(())
    }

    fn finish_pass(
        &mut self,
        report: &ValidationReport,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let end_seq = report.history.next_seq;
        if self.has_message && !self.has_step {
            if !self.scopes[Level::Turn as usize].is_open {
                self.insert_start(Level::Turn, end_seq, None, changes);
            }
            self.require_step(end_seq, None, changes);
        }
        // DSH itself closes the last turn if its writer left it open.
        let [turn, step] = &self.scopes;
        if turn.is_inserted || turn.end.is_some() {
            self.close_turn(self.content_end_seq, end_seq, changes);
        } else if step.end.is_some() {
            self.close_scope(Level::Step, self.content_end_seq, end_seq, changes);
        }
        Ok(())
    }
}

impl BoundaryRepair {
    fn begin_scope(&mut self, level: Level, number: Option<u64>, is_inserted: bool) {
        let scope = &mut self.scopes[level as usize];
        let number = number.unwrap_or(scope.number + 1);
        *scope = Scope { is_open: true, is_inserted, number, end: None };
        match level {
            Level::Turn => self.scopes[Level::Step as usize] = Scope::default(),
            Level::Step => self.has_step = true,
        }
    }

    /// Closes the scope with `event`, which supersedes an end that came too early.
    fn end_scope(&mut self, level: Level, event: &Event, changes: &mut RepairChanges) {
        let scope = &mut self.scopes[level as usize];
        let noop_line = event_builders::build_noop_replacement(event);
        let end = EndEvent { seq: event.seq, line: event.line.bytes.into(), noop_line };
        if let Some(early_end) = scope.end.replace(end) {
            discard_end(early_end.seq, early_end.noop_line, changes);
        }
        scope.is_open = false;
    }

    /// Ensures that a turn is open for `event`, by reopening the last turn or by starting one.
    fn require_turn(&mut self, event: &Event, changes: &mut RepairChanges) {
        let (number, turn) =
            (event.data.get("turn").as_u64(), &mut self.scopes[Level::Turn as usize]);
        let is_later_turn = number.is_some_and(|number| number > turn.number);
        if turn.is_open && !(is_later_turn && (turn.is_inserted || turn.end.is_some())) {
            return;
        } else if !is_later_turn && turn.end.is_some() {
            turn.is_open = true;
            return;
        }
        self.close_turn(0, self.input_seq.unwrap_or(event.seq), changes);
        self.insert_start(Level::Turn, event.seq, number, changes);
    }

    fn require_step(&mut self, seq: u64, number: Option<u64>, changes: &mut RepairChanges) {
        if !self.scopes[Level::Step as usize].is_open {
            self.insert_start(Level::Step, seq, number, changes);
        }
    }

    /// Inserts a start before the event at `seq`, and before the input that precedes that event.
    fn insert_start(
        &mut self,
        level: Level,
        seq: u64,
        number: Option<u64>,
        changes: &mut RepairChanges,
    ) {
        self.begin_scope(level, number, true);
        let (max_seq, line) = (self.input_seq.unwrap_or(seq), self.build_boundary(level, "start"));
        self.insert_line(line, max_seq, max_seq, changes);
    }

    fn close_turn(&mut self, seq: u64, max_seq: u64, changes: &mut RepairChanges) {
        self.close_scope(Level::Step, seq, max_seq, changes);
        self.close_scope(Level::Turn, seq, max_seq, changes);
    }

    /// If the scope is open, places its end before an event from `seq` to `max_seq`.
    fn close_scope(&mut self, level: Level, seq: u64, max_seq: u64, changes: &mut RepairChanges) {
        let scope = &mut self.scopes[level as usize];
        if !std::mem::take(&mut scope.is_open) {
            return;
        }
        self.min_seq = self.min_seq.max(seq);
        self.input_seq = self.input_seq.filter(|&input_seq| input_seq >= self.min_seq);
        let Some(EndEvent { seq: end_seq, line, .. }) = scope.end.take() else {
            return self.insert_line(
                self.build_boundary(level, "end"),
                self.min_seq,
                max_seq,
                changes,
            );
        };
        changes.insertions.push(Insertion {
            before_seq: self.min_seq,
            line,
            replaced_seq: Some(end_seq),
        });
        let description = "moved the end of a turn or step behind its last event";
        changes.record_repair(Code::BadLifecycle, Some(end_seq), description);
    }

    /// Puts `line` in place of a no-op event below `max_seq`, or else before the event at `seq`.
    fn insert_line(&mut self, line: Vec<u8>, seq: u64, max_seq: u64, changes: &mut RepairChanges) {
        let free_seq = self.free_seqs.range(self.min_seq..).next().copied();
        let replaced_seq = free_seq.filter(|&free_seq| free_seq < max_seq);
        let before_seq = replaced_seq.unwrap_or(seq.max(self.min_seq));
        self.min_seq = replaced_seq.map_or(before_seq, |free_seq| free_seq + 1);
        changes.insertions.push(Insertion { before_seq, line, replaced_seq });
        let description = "added the missing start or end of a turn or step";
        changes.record_repair(Code::BadLifecycle, Some(before_seq), description);
    }

    /// Builds the event of the current scope at `level`. `edge` is `start` or `end`.
    fn build_boundary(&self, level: Level, edge: &str) -> Vec<u8> {
        let [turn, step] = &self.scopes;
        let (name, data) = match (level, edge) {
            (Level::Step, _) => ("step", json!({"turn": turn.number, "step": step.number})),
            (Level::Turn, "start") => ("turn", json!({"turn": turn.number})),
            (Level::Turn, _) => {
                ("turn", json!({"turn": turn.number, "reason": {"kind": "interrupted"}}))
            }
        };
        let event_type = format!("{name}/{edge}");
        json!({"type": event_type, "seq": 0, "time": self.time, "data": data}).to_string().into()
    }
}

fn discard_end(seq: u64, noop_line: Vec<u8>, changes: &mut RepairChanges) {
    changes.insertions.push(Insertion {
        before_seq: seq,
        line: noop_line,
        replaced_seq: Some(seq),
    });
    let description = "replaced a redundant end of a turn or step with a no-op event";
    changes.record_repair(Code::BadLifecycle, Some(seq), description);
}

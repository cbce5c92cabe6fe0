//! Writes the events that a squash keeps with new seqs, and the steps and calls that they require.

use std::{collections::HashMap, io::Write};

use serde_json::json;

use super::{SquashPlanner, is_goal_change, is_goal_round};
use crate::{
    codec::json::{Json, Patch, quote_string},
    error::Result,
    events::{Event, Kind, Role, SQUASH_EVENT_TYPE, message},
    model::{History, replacement::ReplacementKind, squash_marker::SquashMarker, surface::Origin},
};

pub struct SquashWriter<'a, W> {
    history: &'a History,
    output: W,
    meter_baseline: Option<(u64, u64)>,
    next_seq: u64,
    /// The time of the source event that is being written.
    time: i64,
    /// The new seq of each message and request header, by its original seq.
    new_seqs: HashMap<u64, u64>,
    /// `None` between turns.
    turn: Option<TurnState>,
    /// The id and the serialized members of each call that has no `tool/call` event yet.
    unstarted_calls: Vec<(Vec<u8>, Vec<u8>)>,
    goal_round_count: u64,
}

#[derive(Default)]
struct TurnState {
    number: u64,
    step: u64,
    is_step_open: bool,
    /// Whether the open step has a reply.
    has_reply: bool,
    has_conversation: bool,
}

impl<'a, W: Write> SquashWriter<'a, W> {
    /// `output` receives all lines except those that [`Self::finish_log`] returns.
    pub fn new(planner: &'a SquashPlanner, output: W) -> Self {
        let history = &planner.checker.history;
        Self {
            history,
            output,
            meter_baseline: planner.compute_meter_baseline(),
            next_seq: u64::from(supports_marker(history)),
            time: 0,
            new_seqs: HashMap::new(),
            turn: None,
            unstarted_calls: Vec::new(),
            goal_round_count: 0,
        }
    }

    /// Writes `event`, which must be the next one of [`SquashPlanner::list_spans`].
    pub fn write_event(&mut self, event: &Event) -> Result<()> {
        let (data, mut patch) = (event.data, Patch::default());
        self.time = event.time.unwrap_or(self.time);
        match event.kind {
            Kind::TurnStart => {
                self.turn = data
                    .get("turn")
                    .as_u64()
                    .map(|number| TurnState { number, ..TurnState::default() });
            }
            Kind::TurnEnd => {
                self.close_step()?;
                // The error of a hidden turn may quote it.
                let has_details = !data.get("reason").has_only_keys(&["kind"]);
                if self.turn.take().is_some_and(|turn| !turn.has_conversation) && has_details {
                    patch.replace_value(data.get("reason"), r#"{"kind":"interrupted"}"#);
                }
            }
            Kind::Message(role) => self.prepare_message(event, role, &mut patch)?,
            Kind::RequestHeader => _ = self.new_seqs.insert(event.seq, self.next_seq),
            // Only a title that the user set may cite no prompt.
            Kind::Title => {
                patch.replace_value(data.get("messageSeqs"), "[]");
                patch.replace_value(data.get("source"), r#"{"kind":"user"}"#);
            }
            Kind::ImageOffload => {
                let mut has_visible_target = false;
                for target in data.get("targets").iter_items() {
                    match self.renumber_seq(target.get("seq"), &mut patch) {
                        true => has_visible_target = true,
                        false => patch.remove_value(target),
                    }
                }
                if !has_visible_target {
                    return Ok(());
                }
            }
            _ if is_goal_change(event) => {
                if data.get("operation").equals_str("create") {
                    self.goal_round_count = 0;
                }
                patch.replace_value(data.get("roundsStarted"), self.goal_round_count.to_string());
            }
            _ => {}
        }
        patch.replace_value(event.json.get("seq"), self.next_seq.to_string());
        self.write_line(&patch.apply_to_line(event.json))
    }

    /// Returns the lines that precede the output: the header, with `id`, and the marker event.
    pub fn finish_log(mut self, id: &str, now_ms: i64) -> Result<Vec<u8>> {
        // DSH closes an open turn, and tells the model which of its calls had started.
        for (call_id, members) in std::mem::take(&mut self.unstarted_calls) {
            if self.history.pending_calls.get(&call_id).is_some_and(|call| call.started) {
                self.write_step_event("tool/call", &members)?;
            }
        }
        self.output.flush()?;
        let header = self.history.header.apply_patch(|json, patch| {
            patch.set_member(json, "id", quote_string(id));
            patch.set_member(json, "createdAt", now_ms.to_string());
            patch.replace_value(json.get("isSeeded"), "false");
            patch.replace_value(json.get("delegationDepth"), "0");
            for key in ["parentSession", "origin", "seedLength"] {
                patch.remove_value(json.get(key));
            }
        })?;
        let mut lines = header.get_line_with_newline();
        if supports_marker(self.history) {
            let data = self.build_marker();
            let marker = json!({"type": SQUASH_EVENT_TYPE, "seq": 0, "time": now_ms, "data": data, "ignorable": true});
            writeln!(lines, "{marker}")?;
        }
        Ok(lines)
    }

    fn build_marker(&self) -> SquashMarker {
        let History { surface, turns, catalog, header, .. } = self.history;
        let summaries =
            surface.iter_visible().filter(|(_, node)| node.origin == Origin::Checkpoint);
        let last_turns =
            summaries.map(|(_, node)| turns.get_turn_number(node.get_last_turn_index()));
        let earlier_marker = catalog.squash_marker.iter().map(|marker| marker.last_summarized_turn);
        SquashMarker {
            origin: header.id.clone(),
            event_count: self.next_seq,
            last_turn: turns.get_last_turn_number(),
            last_summarized_turn: last_turns.chain(earlier_marker).max().unwrap_or(0),
        }
    }

    /// Writes the events that must precede the message `event`, and makes it an appended message.
    fn prepare_message(&mut self, event: &Event, role: Role, patch: &mut Patch) -> Result<()> {
        let (data, message, surface) = (event.data, event.get_message(), &self.history.surface);
        let node = surface.find_by_seq(event.seq).map(|id| &surface[id]);
        if role != Role::Tool && self.unstarted_calls.is_empty() {
            self.open_step()?;
        }
        if let Some(turn) = &mut self.turn {
            turn.has_reply |= role == Role::Assistant;
            turn.has_conversation |= node.is_some_and(|node| node.is_conversation());
            patch.replace_value(data.get("turn"), turn.number.to_string());
            patch.replace_value(data.get("step"), turn.step.to_string());
        }
        patch.replace_value(event.json.get("surfaceOp"), r#""append""#);
        patch.remove_value(event.json.get("sourceEventSeqs"));
        match node.and_then(|node| node.get_replacement_kind()) {
            // The other members are old seqs, or another tool's preview of the hidden text.
            Some(ReplacementKind::Deletion) => {
                let members = message.get("source").iter_members();
                for (_, value) in
                    members.filter(|(key, _)| !key.equals_any_str(&["kind", "plugin"]))
                {
                    patch.remove_value(value);
                }
            }
            // The metadata of a pruned result still has the complete text.
            Some(ReplacementKind::Rewrite) => patch.remove_value(data.get("meta")),
            _ => {}
        }
        match role {
            Role::Assistant => self.prepare_reply(event, patch),
            Role::Tool => self.prepare_result(event, patch)?,
            Role::Developer => _ = self.renumber_seq(data.get("headerSeq"), patch),
            Role::User if is_goal_round(event) => {
                self.goal_round_count += 1;
                patch.replace_value(
                    data.get_path(&["source", "round"]),
                    self.goal_round_count.to_string(),
                );
            }
            Role::User | Role::System => {}
        }
        self.new_seqs.insert(event.seq, self.next_seq);
        Ok(())
    }

    /// The stream repeats the content, and the usage remains accounted for in the origin.
    fn prepare_reply(&mut self, event: &Event, patch: &mut Patch) {
        patch.replace_value(event.data.get("stream"), "[]");
        match self.meter_baseline {
            Some((seq, input_tokens)) if seq == event.seq => {
                let usage = json!({"inputTokens": input_tokens, "outputTokens": 0});
                patch.set_member(event.data, "usage", usage.to_string());
            }
            _ => patch.remove_value(event.data.get("usage")),
        }
        for call in message::iter_tool_calls(event.get_message()) {
            let [id, name, arguments] =
                ["id", "name", "arguments"].map(|key| call.get(key).get_raw_bytes());
            let members =
                [br#","callId":"#, id, br#","name":"#, name, br#","arguments":"#, arguments];
            self.unstarted_calls.push((call.get("id").get_string_bytes().into(), members.concat()));
        }
    }

    fn prepare_result(&mut self, event: &Event, patch: &mut Patch) -> Result<()> {
        const FORK_RESULT_PREFIX: &str = "forked-tool-result-";
        let message = event.get_message();
        let call_id = message::get_call_id(message);
        let call_index =
            self.unstarted_calls.iter().position(|call| call.0 == *call_id.get_string_bytes());
        let Some((_, members)) = call_index.map(|index| self.unstarted_calls.remove(index)) else {
            return Ok(());
        };
        if !event.data.get_path(&["error", "code"]).equals_str("TOOL_NOT_STARTED") {
            patch.set_member(event.json, "sourceEventSeqs", format!("[{}]", self.next_seq));
            self.write_step_event("tool/call", &members)?;
        } else if message.get("id").get_text().is_some_and(|id| id.starts_with(FORK_RESULT_PREFIX))
        {
            let id = format!(
                "{FORK_RESULT_PREFIX}{}-{}",
                call_id.get_text().unwrap_or_default(),
                self.next_seq
            );
            patch.replace_value(message.get("id"), quote_string(&id));
        }
        Ok(())
    }

    /// Returns whether the new log has the event that `seq` refers to.
    fn renumber_seq(&self, seq: Json, patch: &mut Patch) -> bool {
        let new_seq = seq.as_u64().and_then(|seq| self.new_seqs.get(&seq));
        new_seq.inspect(|new_seq| patch.replace_value(seq, new_seq.to_string())).is_some()
    }

    /// Starts the turn's next step, unless the open step has no reply yet.
    fn open_step(&mut self) -> Result<()> {
        if self.turn.as_ref().is_some_and(|turn| turn.has_reply) {
            self.close_step()?;
        }
        let Some(turn) = self.turn.as_mut().filter(|turn| !turn.is_step_open) else {
            return Ok(());
        };
        (turn.step, turn.is_step_open) = (turn.step + 1, true);
        self.write_step_event("step/start", b"")
    }

    fn close_step(&mut self) -> Result<()> {
        let Some(turn) = self.turn.as_mut().filter(|turn| turn.is_step_open) else { return Ok(()) };
        (turn.is_step_open, turn.has_reply) = (false, false);
        self.write_step_event("step/end", b"")
    }

    /// `members` is serialized JSON that follows `turn` and `step` in the event's data.
    fn write_step_event(&mut self, event_type: &str, members: &[u8]) -> Result<()> {
        let (turn, step) = self.turn.as_ref().map_or_default(|turn| (turn.number, turn.step));
        let (seq, time) = (self.next_seq, self.time);
        let prefix = format!(
            r#"{{"type":"{event_type}","seq":{seq},"time":{time},"data":{{"turn":{turn},"step":{step}"#
        );
        self.write_line(&[prefix.as_bytes(), members, b"}}\n"].concat())
    }

    fn write_line(&mut self, line: &[u8]) -> Result<()> {
        self.next_seq += 1;
        Ok(self.output.write_all(line)?)
    }
}

/// Formats before v3 have no ignorable events.
fn supports_marker(history: &History) -> bool {
    history.header.version >= 3
}

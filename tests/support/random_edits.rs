//! Seeded random edit sequences, checked against a model of the hidden turns and retired rows.

use std::collections::BTreeSet;

use serde_json::json;

use super::{Home, Session};

const TURN_COUNT: u64 = 9;

pub struct RandomEditModel {
    pub session_id: String,
    rng: fastrand::Rng,
    hidden_turns: BTreeSet<u64>,
    retired_child_ids: BTreeSet<String>,
    child_ids: Vec<String>,
    initial_surface: Vec<u64>,
}

impl RandomEditModel {
    pub fn create_session(home: &Home, seed: u64) -> Self {
        let session_id = format!("walk{seed}");
        let child_ids: Vec<_> =
            (0..3).map(|index| format!("child{index}-of-{session_id}")).collect();
        let mut session = Session::build_plain(&session_id)
            .begin_turn("prompt-6")
            .prune_last_tool_result()
            .finish_turn_with_answer("answer-6");
        for child_id in &child_ids {
            session = session
                .add_tool_turn("delegate", &[&"started ".repeat(20)], "done")
                .add_catalog_row(child_id);
            let grandchild = Session::build_child(&format!("grand{child_id}"), child_id);
            for subagent in [
                Session::build_child(child_id, &session_id).add_catalog_row(grandchild.get_id()),
                grandchild,
            ] {
                home.store_log(&subagent, &subagent.encode_log());
            }
        }
        home.store_log(&session, &session.encode_log());
        let hidden_turns = BTreeSet::new();
        let retired_child_ids = BTreeSet::new();
        let rng = fastrand::Rng::with_seed(seed);
        Self {
            initial_surface: home.read_surface_seqs(&session_id),
            session_id,
            rng,
            hidden_turns,
            retired_child_ids,
            child_ids,
        }
    }

    pub fn apply_random_edit(&mut self, home: &Home) {
        let (session_id, first_turn) = (&self.session_id, self.rng.u64(1..=TURN_COUNT));
        let last_turn = TURN_COUNT.min(first_turn + self.rng.u64(0..3));
        let child_id = self.rng.choice(&self.child_ids).unwrap().clone();
        let command_line = match self.rng.u8(0..9) {
            0..=1 => format!("dsh-tombstone {session_id} -t {first_turn}-{last_turn}"),
            2 => format!(
                "dsh-cat-log {session_id} | dsh-tombstone --from {first_turn} | dsh-write-log {session_id}"
            ),
            3..=4 => format!("dsh-restore {session_id} -t {first_turn}-{last_turn}"),
            5 => format!(
                "dsh-cat-log {session_id} | dsh-restore -t {first_turn}-{last_turn} | dsh-write-log {session_id}"
            ),
            6 => format!("dsh-retire {session_id} --child {child_id}"),
            7 => format!("dsh-rm-subagent {session_id} -r {child_id}"),
            _ => format!("dsh-restore {session_id} --child {child_id}"),
        };
        // A preceding `--work` tombstone on the same turns must not affect the final state.
        if command_line.contains(" -t ") && self.rng.bool() {
            home.run_command(&format!(
                "dsh-tombstone {session_id} -t {first_turn}-{last_turn} --work"
            ))
            .assert_success();
        }
        match (command_line.contains("restore"), command_line.contains(&child_id)) {
            (false, false) => self.hidden_turns.extend(
                first_turn..=if command_line.contains("--from") { TURN_COUNT } else { last_turn },
            ),
            (true, false) => {
                self.hidden_turns.retain(|turn| !(first_turn..=last_turn).contains(turn))
            }
            (false, true) => self.retired_child_ids.extend([child_id]),
            (true, true) => self.retired_child_ids.retain(|retired_id| *retired_id != child_id),
        }
        home.run_command(&command_line).assert_success();
        self.assert_state(home, &command_line);
    }

    fn assert_state(&self, home: &Home, last_operation: &str) {
        let get_expected_state =
            |turn| if self.hidden_turns.contains(&turn) { "hidden" } else { "visible" };
        assert_eq!(
            home.read_turn_states(&self.session_id),
            json!((1..=TURN_COUNT).map(get_expected_state).collect::<Vec<_>>()),
            "after {last_operation}"
        );
        assert_eq!(
            home.list_child_ids(&self.session_id),
            json!(self.list_expected_child_ids()),
            "after {last_operation}"
        );
        assert_eq!(
            home.run_command(&format!("dsh-fsck {}", self.session_id)).expect_record()["findings"],
            json!([]),
            "after {last_operation}"
        );
    }

    pub fn list_expected_child_ids(&self) -> Vec<&String> {
        self.child_ids
            .iter()
            .filter(|child_id| !self.retired_child_ids.contains(*child_id))
            .collect()
    }

    pub fn restore_all(&mut self, home: &Home) {
        let session_id = &self.session_id;
        home.run_command(&format!("dsh-trace {session_id} | dsh-restore --stdin")).assert_success();
        home.run_command(&format!("dsh-find-catalog {session_id} --retired | dsh-restore --stdin"))
            .assert_success();
        (self.hidden_turns, self.retired_child_ids) = Default::default();
        self.assert_state(home, "restoring all turns and rows");
        assert_eq!(home.read_surface_seqs(&self.session_id), self.initial_surface);
        let present_flags = home
            .run_command(&format!("dsh-find-catalog {} -r", self.session_id))
            .get_field_values("present");
        assert_eq!(present_flags, json!(vec![true; 6]));
    }
}

//! Runs a seeded mix of reversible commands, several at once, and then undoes all of them.

use std::{fs, process::Stdio};

use serde_json::{Value, json};

use super::Home;

/// Returns each session's project, turns, surface and children, and the registry.
pub fn read_visible_state(home: &Home) -> Value {
    let mut records = home.run_command("dsh-ls-sessions --subagents").expect_records();
    records.sort_by_key(|record| record["session"].to_string());
    let read_session_state = |record: &Value| {
        let id = record["session"].as_str().unwrap();
        json!([
            id,
            record["cwd"],
            home.read_turn_states(id),
            home.read_surface_seqs(id),
            home.count_tokens(id),
            home.list_child_ids(id)
        ])
    };
    json!([records.iter().map(read_session_state).collect::<Value>(), home.read_registry_state()])
}

/// `home` must have a registry, and a session `family` with subagents. Returns the number of
/// operations that were undone.
pub fn run_and_undo_commands(home: &Home, seed: u64, round_count: usize) -> usize {
    let initial_state = read_visible_state(home);
    let mut rng = fastrand::Rng::with_seed(seed);
    let top_ids = home.run_command("dsh-ls-sessions").get_field_values("session");
    let child_ids = home.run_command("dsh-find-catalog family").get_field_values("childId");
    for name in ["project-1", "project-2"] {
        fs::create_dir_all(home.temp_directory.path().join(name)).unwrap();
    }
    for _ in 0..round_count {
        let spawn_command = |_| {
            let [id, child_id] = [&top_ids, &child_ids]
                .map(|ids| rng.choice(ids.as_array().unwrap()).unwrap().as_str().unwrap());
            let (turn, project) = (rng.u8(1..=3), rng.u8(1..=2));
            let command_line = match rng.u8(0..12) {
                0 | 1 => format!("dsh-tombstone {id} -t {turn}"),
                2 => format!("dsh-tombstone {id} -t {turn} --work"),
                3 => format!("dsh-tombstone {id} -t 1-{turn}"),
                4 => format!("dsh-restore {id} -t {turn}"),
                5 => format!("dsh-retire family --child {child_id}"),
                6 => format!("dsh-rm-subagent family {child_id} -r"),
                7 => format!("dsh-restore family --child {child_id}"),
                8 => format!("dsh-rm-session {id}"),
                9 => format!("dsh-restore --trashed {id}"),
                10 => format!("dsh-mv-session {id} project-{project}"),
                _ => "dsh-gc --all".into(),
            };
            let mut command = home.build_command(&format!("{command_line} --wait=20"));
            (command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap(), command_line)
        };
        for (process, command_line) in (0..3).map(spawn_command).collect::<Vec<_>>() {
            // A command fails if, for example, an earlier one has deleted its session.
            let output = process.wait_with_output().unwrap();
            assert!(
                matches!(output.status.code(), Some(0 | 1)),
                "seed {seed}, {command_line}: {output:?}"
            );
        }
    }
    let operations = home.run_command("dsh-restore --list").expect_records();
    let undoable_count =
        operations.iter().filter(|operation| operation["undoable"] == true).count();
    for _ in 0..undoable_count {
        let result = home.run_command("dsh-restore --last");
        assert_eq!(result.get_exit_code(), Some(0), "seed {seed}: {:?}", result.0.get_output());
    }
    home.assert_refused("", "dsh-restore --last", 1, "nothing to undo");
    assert_eq!(read_visible_state(home), initial_state, "seed {seed}: {operations:#?}");
    assert_eq!(home.list_temp_files(), Vec::<std::path::PathBuf>::new());
    undoable_count
}

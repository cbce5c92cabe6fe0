//! Injects a fault at each file system mutation of a command in turn. Requires a debug build.

use serde_json::{Value, json};

use super::{CommandResult, Home, Session};

/// `(setup commands, command that receives the fault)`.
pub type FaultScenario = (&'static str, &'static str);

pub const EDIT_SCENARIOS: [FaultScenario; 10] = [
    ("", "dsh-tombstone family -t 2"),
    ("dsh-tombstone family -t 1-3", "dsh-restore family -t 2"),
    ("", "dsh-rm-subagent family --all-children"),
    ("", "dsh-rm-subagent family b -r --permanent"),
    ("dsh-rm-subagent family b -r", "dsh-restore family --child b"),
    ("dsh-rm-subagent family b -r", "dsh-rm-subagent --empty-trash"),
    ("dsh-rm-subagent family b -r", "dsh-restore --last"),
    ("", "dsh-rm-session family --permanent"),
    ("", "dsh-erase family -t 2 --yes"),
    ("", "dsh-erase --secrets home/secrets family fork --yes"),
];

pub const SESSION_SCENARIOS: [FaultScenario; 5] = [
    ("", "dsh-rm-session family"),
    ("dsh-rm-session family", "dsh-restore --trashed family"),
    ("", "dsh-mv-session family ./home"),
    ("", "dsh-mv-session home/outside/sessions/--root--/guest ./home"),
    ("", "dsh-gc family"),
];

/// Creates a subagent tree, plus a second home whose session `guest` has an image and a subagent.
fn create_home() -> Home {
    let home = Home::with_subagent_tree();
    home.write_registry("/", &["family", "fork"]);
    home.write_file("secrets", "prompt-1 hello");
    let source_home = Home { path: home.path.join("outside"), ..Home::new() };
    source_home.store_log_with_image(&Session::build_plain("guest").add_catalog_row("helper"));
    let subagent = Session::build_child("helper", "guest");
    source_home.store_log(&subagent, &subagent.encode_log());
    home
}

/// Returns the user-visible state of `home`: its sessions, trash items and image attachment.
fn read_home_state(home: &Home, command: &str) -> Value {
    let read_session_state = |id: &String| {
        let cwd = home.run_command(&format!("dsh-cat-log {id} --type none")).expect_record()["cwd"]
            .clone();
        // dsh-erase deletes a cache record before it writes the one with the new title.
        let is_cached = command.contains("erase") || home.get_cache_record_path(id).exists();
        json!([id, cwd == "/", home.read_turn_states(id), home.list_child_ids(id), is_cached])
    };
    let trash_records = home.run_command("dsh-ls-sessions --trash").expect_records();
    let mut trash_items: Vec<_> = trash_records
        .iter()
        .map(|record| format!("{}{}", record["session"], record["trash"]["what"]))
        .collect();
    trash_items.sort();
    trash_items.dedup();
    json!([
        home.list_session_ids().iter().map(read_session_state).collect::<Vec<_>>(),
        trash_items,
        home.get_image_path().exists(),
        home.read_registry_state()
    ])
}

/// Asserts that after each fault every log passes dsh-fsck, that the next editor completes a recorded
/// plan and removes every temporary file, and that a retry reaches the expected state. Calls
/// `inspect_home` directly after the fault.
pub fn inject_fault_at_each_step(
    &(setup_commands, command): &FaultScenario,
    mut inspect_home: impl FnMut(&Home),
) {
    let initial_home = create_home();
    setup_commands.lines().for_each(|line| drop(initial_home.run_command(line).assert_success()));
    let reference_home = Home::copy_from(&initial_home.path);
    reference_home.run_command(command).assert_success();
    let expected_state = read_home_state(&reference_home, command);
    let initial_state = read_home_state(&initial_home, command);
    for step_number in 1.. {
        for fault_kind in ["error", "kill"] {
            let home = Home::copy_from(&initial_home.path);
            let fault_spec = format!("{fault_kind}:{step_number}");
            let result = CommandResult::from_command(
                home.build_command(command).env("DSH_TEST_FAULT", &fault_spec),
                b"",
            );
            if result.get_exit_code() == Some(0) && fault_kind == "kill" {
                return assert!(step_number > 1, "{command} has no fault injection point");
            }
            for report in home.run_command("dsh-fsck --all").parse_stdout_records() {
                assert!(
                    report["ok"] == true || report.to_string().contains("a move to"),
                    "{report}"
                );
            }
            inspect_home(&home);
            let has_recorded_plan = home.read_files().iter().any(|(path, content)| {
                path.extension().is_some_and(|extension| extension == "journal")
                    && String::from_utf8_lossy(content).contains(r#"{"plan":"#)
            });
            home.run_command("dsh-retire --pending").assert_success();
            assert_eq!(
                home.list_temp_files(),
                Vec::<std::path::PathBuf>::new(),
                "{command}, {fault_spec}"
            );
            let state = read_home_state(&home, command);
            // dsh-erase reports a copy that it cannot write, and still erases the others.
            let reports_copy =
                result.get_exit_code() == Some(1) && result.get_stdout_text().contains(r#""left""#);
            assert!(
                state == expected_state
                    || state == initial_state && !has_recorded_plan
                    || reports_copy,
                "{command}, {fault_spec}: {state}"
            );
            if command.contains("--last") && state == expected_state {
                continue;
            }
            // The retry may fail because the first run completed and the session no longer exists.
            let retry_result = home.run_command(command);
            let retry_output = retry_result.0.get_output();
            assert_eq!(
                read_home_state(&home, command),
                expected_state,
                "{command}, {fault_spec}: {retry_output:?}"
            );
        }
    }
}

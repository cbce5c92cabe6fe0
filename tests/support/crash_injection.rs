//! Kills edit commands after random delays and validates the home after each kill.

use std::{
    env, fs,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{Home, Session};

const EDIT_COMMANDS: [&str; 8] = [
    "dsh-tombstone family -t 3-4",
    "dsh-retire family --child a",
    "dsh-restore family -t 1",
    "dsh-restore family --child c",
    "dsh-rm-subagent family --all-children",
    "dsh-rm-subagent family b -r --permanent",
    "dsh-write-log family",
    "dsh-fsck family --repair",
];

pub fn get_round_count(default_count: usize) -> usize {
    env::var("DSH_TEST_KILLS").map_or(default_count, |value| value.parse().unwrap())
}

/// Creates a home that has committed edits, and a `stream` file as stdin for `dsh-write-log`.
fn create_home(command_line: &str) -> Home {
    let home = Home::with_subagent_tree();
    let parent = Session::build_plain("family")
        .add_catalog_row("a")
        .add_catalog_row("b")
        .add_catalog_row("c");
    for session in [parent, Session::build_child("c", "family"), Session::build_child("d", "c")] {
        home.store_log(&session, &session.encode_log());
    }
    home.run_command("dsh-tombstone family -t 1-2").assert_success();
    home.run_command("dsh-rm-subagent family c -r").assert_success();
    home.write_cache_record("family");
    let stream = home
        .run_command("dsh-cat-log family | dsh-retire --child b | dsh-tombstone -t 5")
        .expect_bytes();
    fs::write(home.temp_directory.path().join("stream"), stream).unwrap();
    if command_line.contains("repair") {
        fs::write(
            home.find_log_path("family"),
            [home.read_log_bytes("family"), b"ab".to_vec()].concat(),
        )
        .unwrap();
    }
    home
}

fn spawn_command(home: &Home, command_line: &str) -> std::process::Child {
    let stream = fs::File::open(home.temp_directory.path().join("stream")).unwrap();
    home.build_command(command_line)
        .stdin(stream)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap()
}

fn read_log_state(home: &Home) -> Value {
    json!([home.read_turn_states("family"), home.list_child_ids("family")])
}

fn read_home_state(home: &Home) -> Value {
    let cache_records_exist =
        ["a", "b", "grandchild"].map(|id| home.get_cache_record_path(id).exists());
    json!([read_log_state(home), home.list_session_ids(), cache_records_exist])
}

/// Calls `inspect_home` after each kill. Returns the number of processes killed before exiting.
pub fn run_crash_rounds(round_count: usize, mut inspect_home: impl FnMut(&Home)) -> usize {
    let (mut rng, mut killed_count) = (fastrand::Rng::with_seed(7), 0);
    for command_line in EDIT_COMMANDS {
        let reference_home = create_home(command_line);
        let (state_before, start_time) = (read_log_state(&reference_home), Instant::now());
        assert!(
            spawn_command(&reference_home, command_line).wait().unwrap().success(),
            "{command_line}"
        );
        let run_duration = start_time.elapsed();
        let state_after = read_log_state(&reference_home);
        let expected_home_state = read_home_state(&reference_home);
        for _ in 0..round_count.div_ceil(EDIT_COMMANDS.len()) {
            let home = create_home(command_line);
            let mut process = spawn_command(&home, command_line);
            thread::sleep(Duration::from_secs_f64(run_duration.as_secs_f64() * rng.f64()));
            process.kill().unwrap();
            killed_count += usize::from(!process.wait().unwrap().success());

            home.run_command("dsh-fsck --all").assert_success();
            let state = read_log_state(&home);
            assert!(
                state == state_before || state == state_after,
                "{command_line} left the intermediate state {state}"
            );
            assert!(
                state == state_before
                    || !fs::read_to_string(home.get_cache_record_path("family"))
                        .unwrap()
                        .contains("stale")
            );
            let stale_rows = home.run_command("dsh-find-catalog family --absent").expect_text();
            assert_eq!(stale_rows, "", "{command_line} left a catalog row whose child is absent");
            inspect_home(&home);
            assert!(
                spawn_command(&home, command_line).wait().unwrap().success(),
                "{command_line} failed on retry"
            );
            assert_eq!(read_home_state(&home), expected_home_state, "{command_line}");
        }
    }
    killed_count
}

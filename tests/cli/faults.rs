//! Process kills, write failures and concurrent edits. `DSH_TEST_KILLS=1000` runs 1000 kill rounds.

use std::process::Stdio;

use serde_json::json;

use crate::support::{Home, Session, crash_injection};

#[test]
fn edit_loses_no_data_when_killed_at_random_time() {
    let killed_count = crash_injection::run_crash_rounds(
        crash_injection::get_round_count(if cfg!(windows) { 8 } else { 64 }),
        |_| {},
    );
    assert!(killed_count > 0, "every process exited before it was killed");
}

#[test]
fn concurrent_edits_all_commit() {
    let mut session = Session::new("s");
    for index in 0..4 {
        session =
            session.add_text_turn("prompt", "answer").add_catalog_row(&format!("child{index}"));
    }
    let home = Home::from_sessions(&[session]);
    let command_lines = (0..4).flat_map(|index| {
        [format!("dsh-tombstone s -t {}", index + 1), format!("dsh-retire s --child child{index}")]
    });
    let spawn_command = |command_line: String| {
        home.build_command(&command_line).arg("--wait").stdout(Stdio::null()).spawn().unwrap()
    };
    for mut process in command_lines.map(spawn_command).collect::<Vec<_>>() {
        assert!(process.wait().unwrap().success());
    }
    assert_eq!(
        (home.read_turn_states("s"), home.list_child_ids("s")),
        (json!(vec!["hidden"; 4]), json!([]))
    );
    home.run_command("dsh-fsck s").assert_success();
}

/// A file size limit causes a partial write, as a full disk does, and requires no privileges.
#[test]
#[cfg(target_os = "linux")]
fn edit_preserves_log_when_write_exceeds_file_size_limit() {
    let home = Home::with_subagent_tree();
    let bytes_before = home.read_log_bytes("family");
    for (edit_command, max_file_bytes) in [
        ("dsh-tombstone family -t 2", bytes_before.len() + 50),
        ("dsh-rm-subagent family a", bytes_before.len() - 50),
    ] {
        let script = format!("trap '' XFSZ; exec prlimit --fsize={max_file_bytes} {edit_command}");
        crate::support::CommandResult::from_command(
            home.build_program_command("sh").args(["-c", &script]),
            b"",
        )
        .assert_failure(1, "File too large");
        assert_eq!(
            (home.read_log_bytes("family"), home.list_session_ids().len()),
            (bytes_before.clone(), 5)
        );
        assert_eq!(std::fs::read_dir(home.find_session_directory("family")).unwrap().count(), 2);
    }
}

/// Changes the owner of `home` to `nobody` if it is root. Returns the owner's uid.
#[cfg(unix)]
pub fn chown_home_if_root(home: &Home) -> u32 {
    use std::os::unix::fs::MetadataExt;
    if home.path.metadata().unwrap().uid() == 0 {
        assert!(
            home.build_program_command("chown")
                .args(["-R", "65534:65534", "."])
                .status()
                .unwrap()
                .success()
        );
    }
    home.path.metadata().unwrap().uid()
}

#[test]
#[cfg(unix)]
fn retire_modifies_nothing_when_permission_is_denied() {
    use std::{
        fs,
        os::unix::{fs::PermissionsExt, process::CommandExt},
    };

    use crate::support::{CommandResult, get_executable_path};

    let home = Home::with_subagent_tree();
    drop(home.lock_session("family"));
    // Root bypasses permissions, and another user may lack access to the build directory.
    assert!(
        home.build_program_command("cp")
            .arg(get_executable_path("dsh-retire"))
            .arg(".")
            .status()
            .unwrap()
            .success()
    );
    let (uid, files_before) = (chown_home_if_root(&home), home.read_files());
    let assert_permission_denied = |flags: &[&str], path: &std::path::Path, mode| {
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        let result = CommandResult::from_command(
            home.build_program_command(home.temp_directory.path().join("dsh-retire"))
                .arg("family")
                .args(flags)
                .uid(uid),
            b"",
        );
        fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
        result.assert_failure(1, "Permission denied");
        assert!(home.read_files() == files_before);
    };
    assert_permission_denied(&["--child", "a"], &home.find_session_directory("family"), 0o500);
    assert_permission_denied(&["--child", "a"], &home.find_log_path("family"), 0o400);
    assert_permission_denied(&["--absent"], &home.find_session_directory("a"), 0o000);
}

//! Operations that span several files: all or nothing, complete after an interruption, and lossless.

use std::{fs, path::PathBuf, process::Stdio};

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::{CommandResult, Home, Session, encode_frame, get_field_values};

fn create_home() -> Home {
    let home = Home::with_subagent_tree();
    home.write_registry("/", &["family", "fork"]);
    home
}

fn append_to_log(home: &Home, id: &str, bytes: &[u8]) {
    fs::write(home.find_log_path(id), [&home.read_log_bytes(id), bytes].concat()).unwrap();
}

/// Returns the first home in which a kill of `command_line` has left a recorded plan.
fn kill_after_planning(command_line: &str) -> Home {
    let kill_at_step = |step_number| {
        let home = create_home();
        CommandResult::from_command(
            home.build_command(command_line).env("DSH_TEST_FAULT", format!("kill:{step_number}")),
            b"",
        )
        .assert_failure(137, "");
        let has_plan = home
            .read_files()
            .values()
            .any(|content| String::from_utf8_lossy(content).contains(r#"{"plan":"#));
        has_plan.then_some(home)
    };
    (1..).find_map(kill_at_step).unwrap()
}

fn list_log_paths(home: &Home) -> Vec<PathBuf> {
    home.read_files().into_keys().filter(|path| path.to_str().unwrap().contains(".jsonl")).collect()
}

#[test]
#[cfg(target_os = "linux")]
fn erase_refuses_confirmed_plan_if_log_changed_during_prompt() {
    use std::io::{Read, Write};
    let home = Home::with_plain_session();
    home.run_command("dsh-tombstone plain -t 1").assert_success();
    let mut command = home.build_program_command("script");
    let mut terminal = command
        .args(["-qec", "dsh-erase plain --hidden", "/dev/null"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut stdout, mut output, mut byte) = (terminal.stdout.take().unwrap(), Vec::new(), [0]);
    while !output.ends_with(b"[y/N] ") {
        stdout.read_exact(&mut byte).unwrap();
        output.push(byte[0]);
    }
    home.run_command("dsh-tombstone plain -t 3").assert_success();
    let log_bytes = home.read_log_bytes("plain");
    terminal.stdin.as_mut().unwrap().write_all(b"y\n").unwrap();
    stdout.read_to_end(&mut output).unwrap();
    assert_eq!(terminal.wait().unwrap().code(), Some(1));
    assert!(String::from_utf8_lossy(&output).contains("changed after the preview"));
    assert!(home.read_log_bytes("plain") == log_bytes);
}

#[test]
fn concurrent_restores_keep_every_registry_entry() {
    let ids = ["s0", "s1", "s2", "s3"];
    let home = Home::from_sessions(&ids.map(Session::build_plain));
    home.write_registry("/", &ids);
    let initial_state = home.read_registry_state();
    for command in ["dsh-rm-session", "dsh-restore --trashed"].repeat(5) {
        let processes = ids.map(|id| {
            home.build_command(&format!("{command} {id}")).stdout(Stdio::null()).spawn().unwrap()
        });
        assert!(processes.map(|mut process| process.wait().unwrap().success()) == [true; 4]);
        let is_deleted = command == "dsh-rm-session";
        assert_eq!(
            home.read_registry_state(),
            if is_deleted { json!([{}, [], []]) } else { initial_state.clone() }
        );
    }
}

#[test]
fn rm_session_saves_registry_entries_added_while_waiting() {
    let home = Home::with_subagent_tree();
    let lock = home.lock_session("fork");
    let mut process =
        home.build_command("dsh-rm-session fork --wait").stdout(Stdio::null()).spawn().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(200));
    home.write_registry("/", &["fork"]);
    let expected_state = home.read_registry_state();
    std::thread::sleep(std::time::Duration::from_millis(200));
    drop(lock);
    assert!(process.wait().unwrap().success());
    home.run_command("dsh-restore --last").assert_success();
    assert_eq!(home.read_registry_state(), expected_state);
}

#[test]
fn restore_prefers_deleted_session_to_its_saved_log_and_repeat_changes_nothing() {
    for restore_command in
        ["dsh-ls-sessions --trash | dsh-restore --stdin", "dsh-restore --trashed plain"]
    {
        let home = Home::with_plain_session();
        append_to_log(&home, "plain", b"ab");
        home.run_command("dsh-fsck plain --repair").assert_success();
        let repaired_bytes = home.read_log_bytes("plain");
        home.run_command("dsh-rm-session plain").assert_success();
        home.run_command(restore_command).assert_success();
        assert_eq!(home.run_command("dsh-restore --trashed plain").expect_text(), "");
        assert!(home.read_log_bytes("plain") == repaired_bytes);
        assert_eq!(
            home.run_command("dsh-ls-sessions --trash").expect_record()["trash"]["what"],
            "saved-log"
        );
    }
}

#[test]
fn registry_update_stays_pending_while_dsh_runs_and_next_edit_applies_it() {
    let home = create_home();
    let (initial_state, dsh_lock) = (home.read_registry_state(), home.lock_session("fork"));
    let result = home.run_command("dsh-rm-session family --permanent").assert_success();
    assert!(result.0.get_output().stderr.is_empty());
    assert_eq!(
        (&result.expect_record()["registryPending"], home.read_registry_state()),
        (&json!(true), initial_state)
    );
    drop(dsh_lock);
    let records = home.run_command("dsh-tombstone fork -t 1").expect_records();
    assert_eq!(get_field_values(&records, "kind"), json!(["recovery", "receipt"]));
    assert_eq!(home.read_registry_state(), json!([{"fork": ""}, [], ["fork"]]));
    assert_eq!(home.list_temp_files(), Vec::<PathBuf>::new());
}

#[test]
fn pending_removal_is_dropped_if_session_was_restored() {
    let home = create_home();
    let (initial_state, dsh_lock) = (home.read_registry_state(), home.lock_session("fork"));
    home.run_command("dsh-rm-session family").assert_success();
    home.run_command("dsh-restore --last").assert_success();
    drop(dsh_lock);
    home.run_command("dsh-retire --pending").assert_success();
    assert_eq!(home.read_registry_state(), initial_state);
}

#[test]
fn gc_keeps_generation_with_turns_that_newer_log_lacks() {
    let older_session =
        Session::build_plain("s").set_version(3).add_text_turn("added by an older DSH", "answer");
    let home = Home::from_sessions(&[older_session, Session::build_plain("s")]);
    let result = home.run_command("dsh-gc s").assert_success();
    assert!(
        String::from_utf8_lossy(&result.0.get_output().stderr)
            .contains("has turns that the newer log lacks")
    );
    assert_eq!(home.run_command("dsh-ls-sessions --trash").expect_text(), "");
}

#[test]
fn permanent_deletion_removes_every_copy_in_home_and_trash() {
    let last_commands = [
        "dsh-rm-session family --permanent",
        "dsh-rm-session family\ndsh-rm-session fam --permanent",
        "dsh-rm-session family\ndsh-ls-sessions --trash | dsh-rm-session --permanent --stdin",
        "dsh-rm-session family\ndsh-gc family --prune 0s",
    ];
    for command_lines in last_commands {
        let home = create_home();
        let older_session = Session::build_plain("family").set_version(3);
        home.store_log(&older_session, &older_session.encode_log());
        home.write_file(
            "sessions/--root--/.dsh-plumbing.leaving/a/session.v4.jsonl.zstd",
            "left by a kill",
        );
        ["family", "a"].iter().for_each(|id| append_to_log(&home, id, b"ab"));
        let setup_lines =
            ["dsh-fsck family a --repair", "dsh-gc family", "dsh-rm-subagent family b -r"];
        setup_lines
            .into_iter()
            .chain(command_lines.lines())
            .for_each(|line| drop(home.run_command(line).assert_success()));
        assert_eq!(list_log_paths(&home), [home.find_log_path("fork")], "{command_lines}");
        home.assert_refused("", "dsh-restore --trashed family", 1, "no item in the trash");
    }
}

#[test]
fn permanent_deletion_takes_one_subagent_from_trash() {
    let home = create_home();
    home.run_command("dsh-rm-subagent family --all-children").assert_success();
    assert_eq!(
        home.run_command("dsh-rm-subagent family b --permanent").get_field_values("status"),
        json!(["deleted", "deleted"])
    );
    assert_eq!(home.run_command("dsh-ls-sessions --trash").expect_record()["session"], "a");
    home.run_command("dsh-ls-sessions --trash | dsh-rm-subagent --permanent --stdin")
        .assert_success();
    assert_eq!(home.run_command("dsh-ls-sessions --trash").expect_text(), "");
}

#[test]
#[cfg(unix)]
fn permanent_deletion_removes_logs_behind_linked_directory() {
    let home = Home::with_plain_session();
    let (link_path, target_path) =
        (home.find_session_directory("plain"), home.path.join("elsewhere"));
    fs::rename(&link_path, &target_path).unwrap();
    std::os::unix::fs::symlink(&target_path, &link_path).unwrap();
    let unrelated_path = home.write_file("elsewhere/notes.txt", "unrelated");
    home.run_command("dsh-rm-session plain --permanent").assert_success();
    assert!(list_log_paths(&home).is_empty() && unrelated_path.exists());
}

#[test]
fn permanent_deletion_proceeds_if_journal_cannot_be_written() {
    let home = Home::with_plain_session();
    home.write_file("dsh-plumbing", "a file, so that no directory can be created");
    home.run_command("dsh-rm-session plain --permanent").assert_success();
    assert_eq!(list_log_paths(&home), Vec::<PathBuf>::new());
}

#[test]
fn move_import_and_restore_change_nothing_if_one_part_fails() {
    let home = create_home();
    home.run_command("dsh-tombstone family -t 1").assert_success();
    home.assert_refused("", "dsh-restore family -t 1 --child nosuch", 1, "nosuch");
    home.run_command("dsh-rm-subagent family a").assert_success();
    let lock = home.lock_session("family");
    home.assert_refused("", "dsh-restore family --child a", 75, "busy");
    home.assert_refused("", "dsh-rm-session fork family", 75, "busy");
    drop(lock);

    let mut damaged_frame = encode_frame(b"{}\n");
    *damaged_frame.last_mut().unwrap() ^= 1;
    append_to_log(&home, "family", &[damaged_frame, encode_frame(b"{}\n")].concat());
    home.assert_refused("", "dsh-mv-session fork family home", 1, "cannot read");
    let other_home = Home::new();
    other_home
        .run_with_args("dsh-mv-session", &[&home.find_session_directory("family"), &home.path])
        .assert_failure(1, "cannot read");
    assert!(other_home.read_files().is_empty());
}

#[test]
fn restored_subagent_follows_parent_that_moved() {
    let home = create_home();
    for command_line in [
        "dsh-rm-subagent family b -r",
        "dsh-mv-session family home",
        "dsh-restore family --child b",
        "dsh-fsck --all",
    ] {
        home.run_command(command_line).assert_success();
    }
    assert_eq!(
        home.run_with_args("dsh-ls-sessions --subagents --cwd", &[&home.path])
            .expect_records()
            .len(),
        4
    );
}

#[test]
fn repair_lists_derived_session_in_workspace_of_its_origin() {
    let (home, session) = (Home::new(), Session::build_plain("s"));
    let encode_branch = |prompt| {
        encode_frame(
            &session.clone().add_text_turn(prompt, "ok").format_log().as_bytes()
                [session.format_log().len()..],
        )
    };
    home.store_log(
        &session,
        &[session.encode_log(), encode_branch("one"), encode_branch("two")].concat(),
    );
    home.write_registry("/", &["s"]);
    let report = home.run_command("dsh-fsck s --repair").expect_record();
    assert_eq!(home.read_registry_state()[0][report["created"][0].as_str().unwrap()], "");
    home.run_command("dsh-restore --last").assert_success();
    assert_eq!(
        (home.list_session_ids(), &home.read_registry_state()[0]),
        (vec!["s".into()], &json!({"s": ""}))
    );
}

#[test]
fn every_change_has_a_record() {
    let home = create_home();
    home.run_command("dsh-mv-session fork home").assert_success();
    home.write_registry("/", &["family", "fork"]);
    assert_eq!(home.run_command("dsh-mv-session fork home").expect_record()["status"], "moved");
    assert_eq!(
        home.run_command("dsh-mv-session fork home --text").expect_text(),
        "Nothing to change.\n"
    );

    let output = kill_after_planning("dsh-rm-session family")
        .run_command("dsh-rm-session family --text")
        .expect_text();
    assert_eq!(
        output,
        "dsh-rm-session: completed the interrupted dsh-rm-session (deleted family).\n"
    );
}

#[test]
fn interrupted_deletion_is_abandoned_if_session_was_used_since() {
    let home = kill_after_planning("dsh-rm-session family --permanent");
    let copied_home = Home::copy_from(&home.path);
    assert_eq!(copied_home.run_command("dsh-retire --pending").expect_text(), "");
    let continued_session =
        Session::build_child("a", "family").add_text_turn("continued", "answer");
    home.store_log(&continued_session, &continued_session.encode_log());
    assert_eq!(home.run_command("dsh-retire --pending").expect_record()["action"], "abandoned");
    for home in [home, copied_home] {
        assert_eq!(
            (home.list_session_ids().len(), home.read_registry_state()),
            (5, create_home().read_registry_state())
        );
        assert_eq!(home.list_temp_files(), Vec::<PathBuf>::new());
    }
}

#[test]
fn registry_preserves_lone_surrogates_and_schedules_of_version_2() {
    let home = Home::with_subagent_tree();
    let tasks = r#"{"own":{"sessionId":"fork","target":{"kind":"session","sessionId":"family"},"title":"a\ud83d \\ud83d \ufdd0 \ud83d\ude00"},"other":{"target":{"kind":"new"},"involvedSessionIds":["family"],"title":"\udc00"}}"#;
    let path = home.write_file(
        "storages/schedule.json",
        format!(r#"{{"unit":{{"name":"schedule","version":2}},"tables":{{"tasks":{tasks}}}}}"#),
    );
    assert_eq!(
        home.run_command("dsh-rm-session family fork").get_field_values("schedules"),
        json!([1, 0])
    );
    let text = fs::read_to_string(&path).unwrap();
    assert!(text.contains(r#""\udc00""#) && !text.contains("own"), "{text}");
    home.run_command("dsh-restore --last").assert_success();
    assert!(fs::read_to_string(&path).unwrap().contains(r#""a\ud83d \\ud83d \ufdd0 😀""#));
}

#[test]
#[cfg(target_os = "linux")]
fn move_refuses_destination_that_is_not_utf8() {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};
    let home = Home::with_plain_session();
    let directory = home.temp_directory.path().join(OsStr::from_bytes(b"caf\xe9"));
    fs::create_dir(&directory).unwrap();
    home.run_with_args("dsh-mv-session plain", &[&directory]).assert_failure(1, "not valid UTF-8");
}

#[test]
fn editors_refuse_session_in_sqlite_store_and_readers_say_so() {
    let home = Home::from_sessions(&[
        Session::build_plain("frozen"),
        Session::build_plain("parent").add_catalog_row("born"),
    ]);
    for id in ["frozen", "born"] {
        let digest: String = Sha256::digest(id).iter().map(|byte| format!("{byte:02x}")).collect();
        home.write_file(format!("sessions/.segments/{digest}.json"), json!({"id": id}).to_string());
    }
    let command_lines = [
        "dsh-tombstone frozen -t 1",
        "dsh-restore frozen -t 1",
        "dsh-erase frozen -t 1 -y",
        "dsh-gc frozen",
        "dsh-rm-session frozen",
        "dsh-mv-session frozen home",
        "dsh-rm-subagent parent born",
    ];
    command_lines
        .iter()
        .for_each(|command_line| home.assert_refused("", command_line, 1, "SQLite"));
    assert_eq!(home.run_command("dsh-retire parent --absent").expect_text(), "");
    for reader in ["dsh-turns", "dsh-cat-log", "dsh-grep prompt"] {
        home.run_command(&format!("{reader} frozen")).assert_failure(0, "SQLite");
    }
    assert_eq!(
        home.run_command("dsh-fsck frozen").expect_record()["findings"][0]["code"],
        "sqlite-backed"
    );
}

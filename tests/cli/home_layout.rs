//! dsh-fsck on duplicated and misnamed log files.

use std::fs;

use serde_json::json;

use crate::support::{
    Home, Session,
    home_repair::{assert_reversible_repair, collect_values},
};

const LOG_PATH: &str = "sessions/--root--/s/session.v4.jsonl.zstd";
const CONFLICT_PATH: &str = "sessions/--root--/s/session.v4.jsonl.sync-conflict-20270101-A.zstd";

fn build_short_session() -> Session {
    Session::new("s").add_text_turn("first PRIVATE-WORDS", "one").add_text_turn("second", "two")
}

fn build_long_session() -> Session {
    build_short_session().add_text_turn("third", "three")
}

/// Returns the log of `session` after `command_line` has edited it.
fn edit_log(session: Session, input: &str, command_line: &str) -> Vec<u8> {
    let home = Home::from_sessions(&[session]);
    home.run_with_stdin(input, command_line).assert_success();
    home.read_log_bytes("s")
}

fn create_home(files: &[(&str, Vec<u8>)]) -> Home {
    let home = Home::new();
    files.iter().for_each(|(path, bytes)| drop(home.write_file(path, bytes)));
    home
}

#[test]
fn repair_keeps_longer_log_for_each_kind_of_copy() {
    let (short, long) = (build_short_session(), build_long_session());
    for (path, code, exit_code) in [
        (CONFLICT_PATH, "duplicate-log", 0),
        (
            "sessions/--root--/s/session.v4.jsonl (conflicted copy 2027-01-01).zstd",
            "duplicate-log",
            0,
        ),
        ("sessions/--root--/s/session.v4 2.jsonl.zstd", "duplicate-log", 0),
        ("sessions/--root--/s/session.v4.jsonl", "stray", 1),
        ("sessions/--root--/s/session.v5.jsonl.zstd", "misplaced", 1),
        ("sessions/--root--/s copy/session.v4.jsonl.zstd", "stray", 1),
        ("sessions/--root-- (1)/s/session.v4.jsonl.zstd", "stray", 1),
        ("sessions/--root--/s.jsonl.zstd", "stray", 1),
    ] {
        for (log, copy, comparison) in
            [(&short, &long, "more turns"), (&long, &short, "fewer turns")]
        {
            let bytes =
                if path.ends_with(".jsonl") { copy.format_log().into() } else { copy.encode_log() };
            let home = create_home(&[(LOG_PATH, log.encode_log()), (path, bytes)]);
            assert!(
                home.run_command("dsh-fsck --all").get_stdout_text().contains(comparison),
                "{path}"
            );
            assert_reversible_repair(&home, "s", (json!([code]), exit_code), |_| {
                assert_eq!(home.read_log_text("s"), long.format_log(), "{path}");
                assert_eq!(home.list_session_ids(), ["s"]);
                assert!(
                    !home.path.join(path).exists()
                        && !home.path.join("sessions/--root--/s copy").exists()
                );
            });
        }
    }
}

#[test]
fn repair_renames_or_reencodes_only_log() {
    let session = build_long_session();
    for (path, is_compressed, code, exit_code) in [
        (CONFLICT_PATH, true, "duplicate-log", 0),
        ("sessions/--root--/s/session.v3.jsonl.zstd", true, "misplaced", 1),
        ("sessions/--root--/s/session.v4.jsonl", false, "stray", 1),
        (LOG_PATH, false, "misplaced", 1),
        ("sessions/--root--/renamed/session.v4.jsonl.zstd", true, "misplaced", 1),
    ] {
        let home = Home::with_plain_session();
        home.write_file(
            path,
            if is_compressed { session.encode_log() } else { session.format_log().into() },
        );
        assert_reversible_repair(&home, "--all", (json!([code]), exit_code), |_| {
            let bytes = fs::read(home.path.join(LOG_PATH)).unwrap();
            assert_eq!(zstd::decode_all(&bytes[..]).unwrap(), session.format_log().as_bytes());
        });
    }
}

#[test]
fn diverged_copy_becomes_session_without_hidden_turn() {
    let hidden_log = edit_log(build_long_session(), "", "dsh-tombstone s -t 1");
    let other_log = build_short_session().add_text_turn("other", "x").add_text_turn("more", "y");
    let home =
        create_home(&[(LOG_PATH, hidden_log.clone()), (CONFLICT_PATH, other_log.encode_log())]);
    assert_reversible_repair(&home, "s", (json!(["duplicate-log"]), 0), |repair| {
        let id = repair.parse_stdout_records()[0]["created"][0].as_str().unwrap().to_owned();
        assert_eq!(home.read_turn_states(&id), json!(["hidden", "visible", "visible", "visible"]));
        assert_eq!(home.read_log_bytes("s"), hidden_log);
    });
}

#[test]
fn hidden_and_erased_text_does_not_return_through_longer_copy() {
    for (input, command_line, first_state, is_erased) in [
        ("", "dsh-tombstone s -t 1", "hidden", false),
        ("", "dsh-erase s -t 1 --yes", "hidden", true),
        ("PRIVATE-WORDS\n", "dsh-erase --secrets - --yes", "visible", true),
    ] {
        for [edited_path, long_path] in [[LOG_PATH, CONFLICT_PATH], [CONFLICT_PATH, LOG_PATH]] {
            let edited_log = edit_log(build_short_session(), input, command_line);
            let home = create_home(&[
                (edited_path, edited_log),
                (long_path, build_long_session().encode_log()),
            ]);
            assert_reversible_repair(&home, "s", (json!(["duplicate-log"]), 0), |_| {
                assert_eq!(home.read_turn_states("s"), json!([first_state, "visible", "visible"]));
                assert_eq!(home.read_log_text("s").contains("PRIVATE-WORDS"), !is_erased);
                assert_eq!(home.list_session_ids(), ["s"]);
            });
        }
    }
}

#[test]
fn retired_row_does_not_return_through_longer_copy() {
    let session = build_short_session().add_catalog_row("child").add_text_turn("third", "three");
    let retired_log = edit_log(session.clone(), "", "dsh-retire s --child child");
    let long_log = session.add_text_turn("fourth", "four").encode_log();
    let home = create_home(&[(LOG_PATH, retired_log), (CONFLICT_PATH, long_log)]);
    assert_reversible_repair(&home, "s", (json!(["duplicate-log"]), 0), |_| {
        assert_eq!(home.read_turn_states("s").as_array().unwrap().len(), 4);
        assert_eq!(home.list_child_ids("s"), json!([]));
    });
}

#[test]
fn damaged_longer_copy_is_repaired_before_it_replaces_log() {
    let delivery = json!({"sessionId": "other", "sessionFormatVersion": 4, "throughSeq": 1});
    let damaged_session =
        build_long_session().add_event("session-log-deepseek/delivery-accepted", delivery);
    let home = create_home(&[
        (LOG_PATH, build_short_session().encode_log()),
        (CONFLICT_PATH, damaged_session.encode_log()),
    ]);
    assert_reversible_repair(&home, "s", (json!(["duplicate-log"]), 0), |repair| {
        assert!(repair.get_stdout_text().contains("repaired its damage"));
        assert_eq!(home.read_turn_states("s"), json!(["visible", "visible", "visible"]));
    });
}

#[test]
fn id_in_two_projects_keeps_copy_that_workspace_lists() {
    let (session, mut copy) = (build_long_session(), build_long_session());
    let home = Home::with_plain_session();
    copy.header["cwd"] = json!(home.temp_directory.path());
    home.store_log(&session, &session.encode_log());
    home.store_log(&copy, &copy.encode_log());
    home.write_registry("/", &["s", "plain"]);
    assert_reversible_repair(&home, "plain", (json!(["stray"]), 1), |_| {
        assert_eq!(home.read_log_text("s"), session.format_log());
    });
}

#[test]
fn check_of_one_session_includes_misplaced_session_that_blocks_listing() {
    let home = Home::with_plain_session();
    home.write_file(
        "sessions/--other--/s/session.v4.jsonl.zstd",
        build_long_session().encode_log(),
    );
    assert_reversible_repair(&home, "plain", (json!(["misplaced"]), 1), |_| {
        assert!(home.path.join(LOG_PATH).exists());
    });
}

#[test]
fn repair_refuses_unreadable_copy_and_locked_session() {
    let log = build_short_session().encode_log();
    let home =
        create_home(&[(LOG_PATH, log.clone()), (CONFLICT_PATH, build_long_session().encode_log())]);
    let lock = home.lock_session("s");
    home.assert_refused("", "dsh-fsck --repair s --wait=0", 75, "busy");
    drop(lock);

    let home = create_home(&[
        (LOG_PATH, log),
        ("sessions/--root--/s/session.v4.jsonl", b"lost header\n".into()),
    ]);
    let files = home.read_files();
    let result = home.run_command("dsh-fsck --repair s").assert_failure(1, "");
    assert_eq!(collect_values(&result, "findings", "repairable"), json!([false]));
    assert!(home.read_files() == files);
    assert_reversible_repair(&home, "s --force", (json!(["stray"]), 1), |_| {});
}

#[test]
fn copy_does_not_restore_deleted_session() {
    let home = Home::from_sessions(&[build_short_session()]);
    home.run_command("dsh-rm-session s").assert_success();
    home.write_file(
        "sessions/--root--/s copy/session.v4.jsonl.zstd",
        build_short_session().encode_log(),
    );
    let result = home.run_command("dsh-fsck --repair --all").assert_failure(1, "");
    assert!(result.get_stdout_text().contains("copy of the deleted session s"));
    assert!(!home.path.join(LOG_PATH).exists());
}

#[test]
fn saved_copies_are_erased_and_undo_protects_later_turns() {
    let home = create_home(&[
        (LOG_PATH, build_short_session().encode_log()),
        (CONFLICT_PATH, build_long_session().encode_log()),
    ]);
    home.run_command("dsh-fsck --repair s").assert_success();
    home.assert_refused("", "dsh-restore --trashed s", 1, "dsh-restore --last");
    let later_log = build_long_session()
        .encode_mutated_log("turn/end", |event| event["time"] = json!(1i64 << 42));
    home.write_file(LOG_PATH, later_log);
    home.assert_refused("", "dsh-restore --last", 1, "has changed since");
    home.run_command("dsh-erase s -t 1 --yes").assert_success();
    assert_eq!(home.run_command("dsh-ls-sessions --trash").expect_text(), "");
}

/// A link stands for the second spelling under which a case-insensitive file system has a directory.
#[test]
#[cfg(unix)]
fn project_directory_in_other_case_is_accepted() {
    let home = create_home(&[(
        "sessions/--ROOT--/s/session.v4.jsonl.zstd",
        build_long_session().encode_log(),
    )]);
    if !home.path.join(LOG_PATH).exists() {
        std::os::unix::fs::symlink("--ROOT--", home.path.join("sessions/--root--")).unwrap();
    }
    for command_line in ["dsh-fsck --all", "dsh-fsck s"] {
        assert_eq!(home.run_command(command_line).expect_record()["findings"], json!([]));
    }
}

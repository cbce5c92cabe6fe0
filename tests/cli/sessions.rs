//! Resolution of session arguments, and dsh-ls-sessions.

use std::fs;

use plumbing::parts::path_encoding;
use serde_json::{Value, json};

use crate::support::{CommandResult, Home, Session};

fn build_text_session(id: &str) -> Session {
    Session::new(id).add_text_turn("hello", "hi")
}

#[test]
fn session_argument_accepts_id_prefix_or_path() {
    let home =
        Home::from_sessions(&["abc", "abcd", "session-77f0", "odd id.1"].map(build_text_session));
    let resolve_session_id = |argument: &dyn AsRef<std::ffi::OsStr>| {
        home.run_with_args("dsh-turns", &[argument]).expect_record()["session"].clone()
    };
    assert_eq!(
        [
            resolve_session_id(&"abc"),
            resolve_session_id(&"77"),
            resolve_session_id(&"session-7"),
            resolve_session_id(&"odd i")
        ],
        ["abc", "session-77f0", "session-77f0", "odd id.1"]
    );
    assert_eq!(
        [
            resolve_session_id(&home.find_session_directory("abcd")),
            resolve_session_id(&home.find_log_path("abcd"))
        ],
        ["abcd", "abcd"]
    );
    assert_eq!(
        CommandResult::from_command(
            home.build_command("dsh-turns @").env("DSH_SESSION_ID", "abcd"),
            b""
        )
        .expect_record()["session"],
        "abcd"
    );
    home.run_command("dsh-turns ab").assert_failure(1, "abc, abcd");
    home.run_command("dsh-turns zz").assert_failure(1, "no session");
    home.run_command("dsh-turns @").assert_failure(2, "DSH_SESSION_ID");
    home.run_with_args("dsh-turns", &[&""]).assert_failure(2, "empty");
    home.run_command("dsh-turns abc --home nowhere").assert_failure(1, "no DSH home");
    home.run_command("dsh-turns abc --wait").assert_failure(2, "unknown flag --wait");
}

#[test]
fn path_encoding_matches_dsh() {
    assert_eq!(
        path_encoding::encode_project_directory(Some("/home/x/我 p")),
        "--home-x-~6211~0020p--"
    );
    assert_eq!(path_encoding::encode_project_directory(Some(r"C:\a")), "--C-a--");
    assert_eq!(path_encoding::encode_session_directory("../😀~"), "..~002F~D83D~DE00~007E");
    assert_eq!(path_encoding::encode_session_directory(".."), "~002E~002E");
    assert_eq!(path_encoding::decode_session_id("..~002F~D83D~DE00~007E"), "../😀~");
}

#[test]
fn session_id_resolves_to_newest_generation() {
    let home = Home::with_plain_session();
    let v3_session = Session::new("plain").set_version(3).add_text_turn("old", "old");
    let v3_log_path = home.store_log(&v3_session, &v3_session.encode_log());
    assert_eq!(home.run_command("dsh-turns plain").expect_records().len(), 5);
    assert_eq!(home.run_with_args("dsh-turns", &[&v3_log_path]).expect_records().len(), 1);
    home.run_with_args("dsh-tombstone -t 1", &[&v3_log_path])
        .assert_failure(1, "DSH reads session.v4.jsonl.zstd instead");
}

#[test]
fn commands_accept_sessions_root_outside_home() {
    let home = Home::with_plain_session();
    let record_path = home.write_cache_record("plain");
    let sessions_root = home.temp_directory.path().join("tree");
    fs::rename(home.path.join("sessions"), &sessions_root).unwrap();
    CommandResult::from_command(
        home.build_command("dsh-tombstone plain -t 1").env("DSH_SESSIONS_DIR", &sessions_root),
        b"",
    )
    .assert_success();
    assert_eq!(
        home.run_command("dsh-turns plain -t 1 --root tree").expect_record()["state"],
        "hidden"
    );
    assert!(!fs::read_to_string(record_path).unwrap().contains("stale"));
}

#[test]
fn ls_sessions_lists_newest_first_with_titles() {
    let home = Home::with_subagent_tree();
    let log_file = fs::File::options().write(true).open(home.find_log_path("fork")).unwrap();
    log_file.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(5)).unwrap();
    let _lock = home.lock_session("family");
    home.update_cache_record_seq("family");
    let sessions = home.run_command("dsh-ls-sessions").expect_records();
    assert_eq!(sessions.len(), 2);
    assert_eq!(
        (&sessions[0]["title"], &sessions[0]["busy"]),
        (&json!("cached title"), &json!(true))
    );
    let expected_record = json!({
        "kind": "session", "session": "fork", "log": home.find_log_path("fork"), "title": "prompt-1 hello", "cwd": "/", "version": 4,
        "parent": "family", "subagent": false, "fork": true, "bytes": home.read_log_bytes("fork").len(), "modified": 5000, "busy": false,
        "home": home.path, "totalBytes": home.read_log_bytes("fork").len(), "active": 1_767_225_640_600_u64, "archived": false,
        "pinned": false, "attachmentBytes": 0,
    });
    assert_eq!(sessions[1], expected_record);
    assert_eq!(
        home.run_command("dsh-ls-sessions --titles").expect_records()[0]["title"],
        "prompt-1 hello"
    );
    assert_eq!(home.list_session_ids(), ["a", "b", "family", "fork", "grandchild"]);
    assert_eq!(home.run_command("dsh-ls-sessions --cwd .").expect_records(), Vec::<Value>::new());
}

#[test]
fn ls_sessions_reports_orphan_only_when_parent_is_absent() {
    let home = Home::with_subagent_tree();
    let list_orphans = || home.run_command("dsh-ls-sessions --orphans");
    fs::write(home.find_log_path("b"), "garbage").unwrap();
    list_orphans().assert_failure(1, "not a DSH log").0.stdout("");
    fs::rename(
        home.find_log_path("b"),
        home.find_session_directory("b").join("session.v9.jsonl.zstd"),
    )
    .unwrap();
    list_orphans().0.stdout("");
    fs::remove_file(home.find_log_path("b")).unwrap();
    assert_eq!(list_orphans().get_field_values("session"), json!(["grandchild"]));
}

#[test]
fn readers_create_no_file() {
    let home = Home::with_subagent_tree();
    let files_before = home.read_files();
    for read_command in ["cat-log", "turns", "find-catalog -r", "trace", "fsck"] {
        home.run_command(&format!("dsh-{read_command} --all")).assert_success();
    }
    home.run_command("dsh-ls-sessions").assert_success();
    assert!(
        home.read_files() == files_before
            && !home.find_session_directory("family").join("session.lock").exists()
    );
}

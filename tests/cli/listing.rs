//! The filters and titles of dsh-ls-sessions.

use std::{fs, io::Write};

use serde_json::{Value, json};

use crate::support::{CommandResult, Home, Session};

fn list_ids(home: &Home, flags: &str) -> Vec<String> {
    let records = home.run_command(&format!("dsh-ls-sessions {flags}")).expect_records();
    let mut ids: Vec<_> =
        records.iter().map(|record| record["session"].as_str().unwrap().to_owned()).collect();
    ids.sort();
    ids
}

fn add_user_title(session: Session, title: &str) -> Session {
    let data = json!({"title": title, "messageSeqs": [], "source": {"kind": "user"}});
    session.add_event("session/title", data).end_frame()
}

fn read_title(home: &Home, flags: &str) -> Value {
    home.run_command(&format!("dsh-ls-sessions {flags}")).expect_record()["title"].clone()
}

#[test]
fn age_accepts_units_and_dates_but_not_bare_m() {
    let home = Home::with_plain_session();
    for age in ["6m", "6M", "6ms", "1h30m"] {
        home.assert_refused(
            "",
            &format!("dsh-ls-sessions --older-than {age}"),
            2,
            "min for minutes or mo for months",
        );
    }
    for age in ["6", "d", "-1d", "2026-02-30", "６d"] {
        home.assert_refused("", &format!("dsh-gc --prune={age}"), 2, "takes an age");
    }
    for age in ["6min", "1mo", "2026-01-02", "2026-01-01T12:00:00Z"] {
        assert_eq!(list_ids(&home, &format!("--older-than {age}")), ["plain"], "{age}");
    }
    for age in ["6000mo", "2026-01-01"] {
        assert_eq!(list_ids(&home, &format!("--newer-than {age}")), ["plain"], "{age}");
    }
}

#[test]
fn newer_than_is_complement_of_older_than() {
    let home = Home::with_subagent_tree();
    // Only this subagent has events after 2027.
    let recent_text = home.read_log_text("grandchild").replace("17672256", "18672256");
    fs::write(
        home.find_log_path("grandchild"),
        crate::support::encode_frame(recent_text.as_bytes()),
    )
    .unwrap();
    assert_eq!(list_ids(&home, "--subagents --older-than 2027-01-01"), ["a", "fork"]);
    assert_eq!(
        list_ids(&home, "--subagents --newer-than 2027-01-01"),
        ["b", "family", "grandchild"]
    );
}

#[test]
fn older_than_omits_pinned_sessions() {
    let home = Home::from_sessions(&["pinned", "other"].map(Session::build_plain));
    home.write_registry("/", &["pinned", "other"]);
    assert_eq!(list_ids(&home, "--older-than 1d"), ["other"]);
    let records =
        home.run_command("dsh-ls-sessions --older-than 1d --include-pinned").expect_records();
    assert!(
        records.len() == 2
            && records.iter().all(|record| record["pinned"] == (record["session"] == "pinned"))
    );
    home.write_file(home.path.join("storages/workspace.json"), "{");
    home.assert_refused("", "dsh-ls-sessions --older-than 1d", 1, "which sessions are pinned");
}

#[test]
fn empty_lists_only_readable_sessions_without_input() {
    let queued_input = json!({"target": "next-turn", "start": 0, "inserted": [{"id": "m"}]});
    let home = Home::from_sessions(&[
        Session::new("blank").add_event("sandbox/mode", json!({"mode": "read-only"})),
        Session::new("queued").add_event("agent/inbox/spliced", queued_input),
        Session::new("damaged").add_line("{oops"),
        Session::build_plain("plain"),
        Session::build_plain("plain").build_fork("fork"),
    ]);
    assert_eq!(list_ids(&home, "--empty"), ["blank"]);
}

#[test]
fn relative_directories_select_sessions() {
    let home = Home::new();
    let base = dunce::canonicalize(home.temp_directory.path()).unwrap();
    for (id, directory) in [("shop", "shop"), ("api", "shop/api"), ("shopping", "shopping")] {
        let mut session = Session::build_plain(id);
        session.header["cwd"] = json!(base.join(directory));
        fs::create_dir_all(base.join(directory).join("src")).unwrap();
        home.store_log(&session, &session.encode_log());
    }
    assert_eq!(list_ids(&home, "--cwd ./shopping/../shop/"), ["shop"]);
    assert_eq!(list_ids(&home, "--cwd-prefix shop"), ["api", "shop"]);
    for (directory, expected_id) in [("shop/src", "shop"), ("shop/api/src", "api")] {
        let mut command = home.build_command("dsh-turns . -t 1");
        let result = CommandResult::from_command(command.current_dir(base.join(directory)), b"");
        assert_eq!(result.expect_record()["session"], expected_id);
    }
    home.run_command("dsh-turns .").assert_failure(1, "or one of its parents");
}

#[test]
fn title_is_current_when_cache_record_is_stale() {
    let session = add_user_title(Session::build_plain("s"), "renamed");
    for session in [session.clone(), session.add_text_turn("more", "ok")] {
        let home = Home::from_sessions(&[session]);
        home.write_cache_record("s");
        assert_eq!(read_title(&home, ""), "renamed");
    }
}

#[test]
fn log_index_follows_appends_and_rewrites_and_stores_no_text() {
    let mut random = fastrand::Rng::with_seed(1);
    let output = String::from_iter((0..6 << 20).map(|_| random.alphanumeric()));
    let session = add_user_title(
        Session::build_plain("s").add_tool_turn("large", &[&output], "ok"),
        "first title",
    )
    .add_text_turn("a", "b");
    let home = Home::from_sessions(std::slice::from_ref(&session));
    let (log_path, stored_bytes) = (home.find_log_path("s"), home.read_log_bytes("s"));
    assert!(stored_bytes.len() > 4 << 20);
    assert_eq!(read_title(&home, ""), "first title");
    let index_directory = home.temp_directory.path().join("user-cache/dsh-plumbing/log-index");
    let index_path = fs::read_dir(index_directory).unwrap().next().unwrap().unwrap().path();
    assert!(!fs::read_to_string(&index_path).unwrap().contains("first title"));

    // A complete read would stop at this frame, which precedes both titles.
    let mut log_file = fs::File::options().write(true).open(&log_path).unwrap();
    let mut bytes = add_user_title(session, "second title").add_text_turn("c", "d").encode_log();
    bytes[1 << 20] ^= 1;
    log_file.write_all(&bytes).unwrap();
    let has_birth_time = log_file.metadata().unwrap().created().is_ok();
    assert_eq!(
        read_title(&home, ""),
        if has_birth_time { "second title" } else { "prompt-1 hello" }
    );

    fs::write(&log_path, Session::new("s").add_text_turn("rewritten", "ok").encode_log()).unwrap();
    assert_eq!(read_title(&home, ""), "rewritten");
    fs::write(&index_path, "{oops").unwrap();
    assert_eq!(read_title(&home, ""), "rewritten");
}

#[test]
fn agent_sees_no_title_of_hidden_prompt() {
    let home = Home::with_plain_session();
    let read_agent_title = |flags: &str| {
        let mut command = home.build_command(&format!("dsh-ls-sessions {flags}"));
        CommandResult::from_command(command.env("DSH_SESSION_ID", "other"), b"").expect_record()["title"].clone()
    };
    home.write_cache_record("plain");
    home.run_command("dsh-tombstone plain -t 2").assert_success();
    assert_eq!(read_agent_title(""), "prompt-1 hello");
    home.run_command("dsh-tombstone plain -t 1").assert_success();
    assert_eq!(read_agent_title(""), Value::Null);
    assert_eq!(read_agent_title("--include-hidden"), "prompt-1 hello");
    assert_eq!(read_title(&home, ""), "prompt-1 hello");
    home.run_command("dsh-rm-session plain").assert_success();
    assert_eq!(read_agent_title("--trash"), Value::Null);
}

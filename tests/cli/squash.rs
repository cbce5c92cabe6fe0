//! `dsh-cat-log --squash` and `dsh-write-log --new`.

use serde_json::{Value, json};

use crate::support::{Home, Session};

/// Returns the id of the new session.
fn squash_session(home: &Home, id: &str) -> String {
    let receipt = home
        .run_command(&format!("dsh-cat-log {id} --squash | dsh-write-log --new"))
        .expect_record();
    receipt["session"].as_str().unwrap().into()
}

/// Returns the id and content of each message that the model sees.
fn read_messages(home: &Home, id: &str) -> Vec<Value> {
    let events = home.run_command(&format!("dsh-cat-log {id} --surface")).expect_records();
    let summarize_message = |event: &Value| {
        let message = event["data"].get("message").unwrap_or(&event["data"]);
        json!([message["id"], message["content"]])
    };
    events[1..].iter().map(summarize_message).collect()
}

#[test]
fn squash_keeps_surface_and_turn_numbers_and_drops_hidden_text() {
    for version in [3, 4] {
        let session = Session::new("long")
            .set_version(version)
            .add_text_turn("COMPACTED prompt", "COMPACTED answer")
            .add_compaction(1..3)
            .add_tool_turn("HIDDEN prompt", &["HIDDEN output"], "HIDDEN answer")
            .add_tool_turn("third", &["HIDDEN work", "HIDDEN work"], "third answer")
            .add_tool_turn("fourth", &["one", "two"], "fourth answer");
        let home = Home::from_sessions(&[session]);
        home.run_command("dsh-tombstone long -t 2").assert_success();
        home.run_command("dsh-tombstone long -t 3 --work").assert_success();
        let origin_bytes = home.read_log_bytes("long");

        let id = squash_session(&home, "long");
        assert_eq!(read_messages(&home, &id), read_messages(&home, "long"));
        assert_eq!(home.count_tokens(&id), home.count_tokens("long"));
        assert_eq!(
            home.run_command(&format!("dsh-turns {id}")).get_field_values("turn"),
            json!([1, 2, 3, 4])
        );
        let text = home.read_log_text(&id);
        assert!(!text.contains("HIDDEN") && !text.contains("COMPACTED answer"), "{text}");
        assert_eq!(home.run_command(&format!("dsh-trace {id}")).expect_text(), "");
        home.run_command(&format!("dsh-fsck {id}")).assert_success();
        assert!(home.read_log_bytes("long") == origin_bytes);
        assert_eq!(read_messages(&home, &squash_session(&home, &id)), read_messages(&home, "long"));
    }
}

#[test]
fn squash_of_fork_with_running_call_is_valid() {
    let origin = Session::build_plain("plain");
    let fork = origin.build_fork("fork").begin_turn("interrupted").add_tool_calls(2);
    let home = Home::from_sessions(&[origin, fork]);
    let id = squash_session(&home, "fork");
    assert_eq!(read_messages(&home, &id), read_messages(&home, "fork"));
    assert!(!home.read_log_text(&id).contains("parentSession"));
}

#[test]
fn new_session_is_listed_without_subagents_and_can_be_undone() {
    for command_line in ["dsh-cat-log family --squash", "dsh-cat-log family"] {
        let home = Home::with_subagent_tree();
        home.write_registry("/project", &["family"]);
        let (ids_before, children_before) =
            (home.list_session_ids(), home.list_child_ids("family"));
        let receipt =
            home.run_command(&format!("{command_line} | dsh-write-log --new")).expect_record();
        let id = receipt["session"].as_str().unwrap();
        assert_eq!(
            (home.list_child_ids(id), home.list_child_ids("family")),
            (json!([]), children_before)
        );
        assert!(home.read_registry_state()[0][id].is_string());
        home.run_command("dsh-restore --last").assert_success();
        assert_eq!(home.list_session_ids(), ids_before);
    }
}

#[test]
fn squashed_log_is_refused_if_truncated_or_written_over_its_origin() {
    let home = Home::with_plain_session();
    let text = home.run_command("dsh-cat-log plain --squash").expect_text();
    home.assert_refused(&text, "dsh-write-log --force plain", 1, "differs from the stored header");
    let truncated_text = &text[..=text.trim_end().rfind('\n').unwrap()];
    home.assert_refused(truncated_text, "dsh-write-log --new", 1, "truncated");
    let filtered_text = home.run_command("dsh-cat-log plain --surface").expect_text();
    home.assert_refused(filtered_text, "dsh-write-log --new", 1, "would not load");
    home.assert_refused(&text, "dsh-write-log --new plain", 2, "takes no SESSION");
    home.assert_refused("", "dsh-cat-log plain --squash -t 1", 2, "cannot be combined");
}

#[test]
fn squash_refuses_log_with_required_unknown_event() {
    let home =
        Home::from_sessions(&[Session::build_plain("plain").add_event("future/state", json!({}))]);
    home.assert_refused("", "dsh-cat-log plain --squash", 1, "future/state");
}

#[test]
fn erasing_hidden_turn_reaches_title_and_todos_of_squashed_copy() {
    let session = Session::new("long").begin_turn("CANARY prompt");
    let prompt_seq = *session.get_surface_seqs(1..2).first().unwrap();
    let title = json!({"title": "CANARY title", "messageSeqs": [prompt_seq], "source": {"kind": "fallback"}});
    let session = session
        .add_event("session/title", title)
        .add_event(
            "todo/write",
            json!({"todos": [{"content": "CANARY todo", "status": "pending"}]}),
        )
        .finish_turn_with_answer("answer");
    let home = Home::from_sessions(&[session]);
    home.run_command("dsh-tombstone long -t 1").assert_success();
    let id = squash_session(&home, "long");
    assert!(home.read_log_text(&id).contains("CANARY"));
    home.run_command("dsh-erase long --hidden --yes").assert_success();
    assert!(!home.read_log_text(&id).contains("CANARY"));
}

#[test]
fn erasing_in_copy_leaves_origin_and_other_copies_unchanged() {
    let session = Session::build_plain("plain");
    let text = session
        .format_log()
        .replace(r#""id":"m"#, r#""id":"3f59c2e1-0000-4000-8000-000000000000-m"#);
    for command_line in ["dsh-cat-log plain --squash", "dsh-cat-log plain"] {
        let home = Home::new();
        home.store_log(&session, text.as_bytes());
        let receipt =
            home.run_command(&format!("{command_line} | dsh-write-log --new")).expect_record();
        let (id, sibling_id) =
            (receipt["session"].as_str().unwrap(), squash_session(&home, "plain"));
        let read_other_logs = || [home.read_log_bytes("plain"), home.read_log_bytes(&sibling_id)];
        let logs_before = read_other_logs();
        let result = home.run_command(&format!("dsh-erase {id} -t 1 --yes")).assert_success();
        result.0.stderr(predicates::str::contains("plain still has these messages"));
        assert!(read_other_logs() == logs_before);
    }
}

#[test]
fn erasing_summarized_turn_of_squashed_copy_requires_with_summary() {
    let session =
        Session::new("long").add_text_turn("a", "b").add_text_turn("c", "d").add_compaction(1..5);
    let home = Home::from_sessions(&[session.add_text_turn("e", "f")]);
    let id = squash_session(&home, "long");
    home.assert_refused("", &format!("dsh-erase {id} -t 2 --yes"), 1, "spans turns 1-2");
    home.run_command(&format!("dsh-erase {id} -t 2 --with-summary --yes")).assert_success();
    assert!(home.read_log_text(&id).contains(r#""erased":true"#));
}

//! Logs that a DSH after 0.2.1 writes, and logs with data that no known release writes.

use serde_json::{Value, json};

use crate::support::{Home, Session, encode_frame, get_field_values};

const DELIVERY_TYPE: &str = "session-log-deepseek/delivery-accepted";

fn add_named_row(session: Session, child_id: &str, name: &str) -> Session {
    let row = json!({"version": 3, "childId": child_id, "childCreatedAt": 1, "mode": "continuable", "label": "x", "name": name});
    session.add_event("subagent/catalog", row)
}

fn add_sections(session: Session, sections: Value) -> Session {
    let content = json!([{"type": "text", "text": " notice "}, {"type": "text", "text": "update"}]);
    let source = json!({"kind": "system-prompt", "sections": sections});
    let message = json!({"role": "system", "content": content, "source": source, "id": "update"});
    let data = json!({"turn": 6, "step": 1, "message": message});
    session
        .begin_turn("prompt-6")
        .add_event_with_fields("system/message", data, json!({"surfaceOp": "append"}))
        .finish_turn_with_answer("answer-6")
}

fn build_valid_sections() -> Value {
    json!([{"name": "a", "order": 0, "state": "active", "contentIndex": 1, "noticeIndex": [0]}])
}

fn build_parentless_fork(origin: &Session, id: &str) -> Session {
    let mut fork = origin.build_fork(id);
    fork.header.as_object_mut().unwrap().shift_remove("parentSession");
    fork
}

/// Stores `session` with `prefix` in each message id, because the builder derives ids from seqs.
fn store_with_id_prefix(home: &Home, session: &Session, prefix: &str, first_seq: u64) {
    let mut text = session.format_log();
    for seq in first_seq..session.next_seq {
        text = text.replace(&format!(r#""id":"m{seq}""#), &format!(r#""id":"{prefix}{seq}""#));
    }
    home.store_log(session, &encode_lines(&text));
}

fn encode_lines(text: &str) -> Vec<u8> {
    text.split_inclusive('\n').flat_map(|line| encode_frame(line.as_bytes())).collect()
}

fn run_fsck(home: &Home, arguments: &str) -> Value {
    home.run_command(&format!("dsh-fsck {arguments}")).parse_stdout_records().remove(0)
}

fn list_codes(report: &Value) -> Value {
    get_field_values(report["findings"].as_array().unwrap(), "code")
}

#[track_caller]
fn assert_repair_changes_nothing(home: &Home) {
    let files_before = home.read_files();
    assert_eq!(run_fsck(home, "s --repair")["repaired"], Value::Null);
    assert!(home.read_files() == files_before);
}

#[test]
fn fsck_reports_min_version_for_each_addition() {
    let plain = || Session::build_plain("s");
    let delivery = json!({"sessionId": "origin", "sessionFormatVersion": 4, "throughSeq": 1});
    let origin = Session::build_plain("origin").add_event(DELIVERY_TYPE, delivery);
    let root_change = plain().add_event("workspace-root/change", json!({"cwd": "/"}));
    let cases = [
        ("0.2.2-rc.1", build_parentless_fork(&add_named_row(origin, "a", "a"), "s")),
        ("0.2.2-rc.2", add_named_row(plain(), "a", "agent-1")),
        ("0.2.2-rc.2", plain().add_event("team/mode", json!({"enabled": true}))),
        ("0.2.2-rc.2", plain().add_event("team/task", json!({"task": {"ownerName": "a"}}))),
        ("0.2.3-alpha.1", plain().add_event("action-cards/decision", json!({"cardId": "m7"}))),
        ("0.2.3-alpha.1", root_change.add_event("team/mode", json!({"enabled": true}))),
        ("0.2.3-alpha.1", add_sections(plain(), build_valid_sections())),
    ];
    for (expected_version, session) in cases {
        let home = Home::from_sessions(&[session]);
        let report = home.run_command("dsh-fsck s").expect_record();
        assert_eq!(
            (&report["ok"], list_codes(&report)),
            (&json!(true), json!(["requires-newer-dsh"]))
        );
        assert_eq!(report["findings"][0]["minVersion"], expected_version);
        assert_repair_changes_nothing(&home);
        home.run_command("dsh-tombstone s -t 2").assert_success().0.stderr("");
    }
}

#[test]
fn fsck_reports_violations_of_newer_rules_as_damage() {
    let plain = || Session::build_plain("s");
    let delivery = json!({"sessionId": "other", "sessionFormatVersion": 4, "throughSeq": 1});
    let fork = build_parentless_fork(&Session::build_plain("origin"), "s");
    let mut cases = vec![("bad-delivery", fork.add_event(DELIVERY_TYPE, delivery))];
    for name in ["", "lead", "1a", "Agent", &"a".repeat(33)] {
        cases.push(("bad-catalog", add_named_row(plain(), "a", name)));
    }
    for sections in [
        json!([{"name": "a", "order": 0, "state": "active", "contentIndex": 2}]),
        json!([{"name": "a", "order": 0, "state": "active", "contentIndex": 0, "noticeIndex": [0]}]),
        json!([{"name": "a", "state": "active", "contentIndex": 0}]),
        json!([{"name": "a", "state": "retired", "contentIndex": 0}]),
        json!([{"name": "a", "state": "retired"}, {"name": "a", "state": "retired"}]),
    ] {
        cases.push(("bad-message", add_sections(plain(), sections)));
    }
    for (expected_code, session) in cases {
        let report = run_fsck(&Home::from_sessions(&[session]), "s");
        assert_eq!(
            (&report["ok"], &list_codes(&report)[0]),
            (&json!(false), &json!(expected_code))
        );
    }
}

#[test]
fn unknown_schema_is_repaired_only_with_force() {
    let plain = || Session::build_plain("s");
    let mut side_session = plain();
    side_session.header["origin"] = "side".into();
    let todos = json!({"todos": [{"content": "x", "status": "blocked"}]});
    let splice = json!({"target": "later", "start": 0, "inserted": []});
    for session in [
        side_session,
        plain().add_event_with_fields("plan/mode", json!({"active": true}), json!({"extra": 1})),
        plain().add_event("subagent/catalog", json!({"version": 9, "childId": "a"})),
        plain().add_event("todo/write", todos),
        plain().add_event("agent/inbox/spliced", splice),
    ] {
        let home = Home::from_sessions(&[session]);
        let report = run_fsck(&home, "s");
        assert_eq!(
            (&report["ok"], list_codes(&report)),
            (&json!(false), json!(["unknown-schema"]))
        );
        assert_repair_changes_nothing(&home);
        home.run_command("dsh-tombstone s -t 2").assert_success();
        home.run_command("dsh-fsck s --repair --force").assert_success();
        assert_eq!(list_codes(&run_fsck(&home, "s")), json!([]));
    }
}

#[test]
fn repair_preserves_event_whose_error_may_follow_from_unknown_type() {
    let session = Session::build_plain("s")
        .add_event("command/future-run", json!({"commandId": "c"}))
        .add_event("command/done", json!({"commandId": "c"}));
    let home = Home::from_sessions(&[session]);
    assert_repair_changes_nothing(&home);
    home.run_command("dsh-fsck s --repair --ignore-type command/future-run").assert_success();
}

#[test]
fn edit_is_refused_when_unknown_event_changes_surface() {
    let message = json!({"role": "user", "id": "x", "content": [], "source": {"kind": "user"}});
    for (event_type, operation) in [("user/message", "prepend"), ("future/message", "append")] {
        let fields = json!({"surfaceOp": operation});
        let session =
            Session::build_plain("s").add_event_with_fields(event_type, message.clone(), fields);
        let home = Home::from_sessions(&[session]);
        home.assert_refused("", "dsh-tombstone s -t 2", 1, "cannot compute which messages");
        assert_repair_changes_nothing(&home);
    }
}

#[test]
fn edit_is_refused_only_for_error_that_it_introduces() {
    let add_error = |session: Session| session.add_event("command/done", json!({"commandId": "c"}));
    let session = add_error(Session::build_plain("s"));
    let home = Home::from_sessions(std::slice::from_ref(&session));
    let unknown_key = session.clone().add_event_with_fields(
        "plan/mode",
        json!({"active": true}),
        json!({"extra": 1}),
    );
    for invalid_session in [add_error(session), unknown_key] {
        home.assert_refused(
            invalid_session.format_log(),
            "dsh-write-log s",
            1,
            "would not load the result",
        );
    }
    home.run_command("dsh-tombstone s -t 2").assert_success();
    home.run_command("dsh-restore s -t 2").assert_success();
    assert_eq!(list_codes(&run_fsck(&home, "s")), json!(["bad-command"]));
}

#[test]
fn restore_keeps_row_name_unless_it_was_reused() {
    let long_name = "a".repeat(32);
    for (name, expected_name) in
        [("agent-1", "agent-1-2".into()), (&*long_name, "a".repeat(30) + "-2")]
    {
        let session = add_named_row(Session::build_plain("s"), "a", name);
        let home = Home::from_sessions(&[session.clone(), Session::build_child("a", "s")]);
        assert_eq!(home.run_command("dsh-retire s --child a").expect_record()["name"], name);
        home.run_command("dsh-restore s --child a").assert_success();
        assert_eq!(home.read_log_text("s"), session.format_log());

        home.run_command("dsh-rm-subagent s a").assert_success();
        let new_row = add_named_row(session, "b", name).take_batches().concat();
        let text = home.read_log_text("s") + new_row.lines().last().unwrap() + "\n";
        home.run_with_stdin(text, "dsh-write-log s").assert_success();
        home.run_command("dsh-restore s --child a").assert_success();
        assert_eq!(
            home.run_command("dsh-find-catalog s").get_field_values("name"),
            json!([expected_name, name])
        );
        assert_eq!(run_fsck(&home, "s")["ok"], true);
    }
}

#[test]
fn repair_renames_earlier_row_with_duplicate_name() {
    let session = add_named_row(add_named_row(Session::build_plain("s"), "a", "x"), "b", "x");
    let home = Home::from_sessions(&[session]);
    assert_eq!(list_codes(&run_fsck(&home, "s"))[0], "bad-catalog");
    home.run_command("dsh-fsck s --repair").assert_success();
    assert_eq!(
        home.run_command("dsh-find-catalog s").get_field_values("name"),
        json!(["x-2", "x"])
    );
}

#[test]
fn system_sections_stay_visible_and_count_toward_no_turn() {
    let session = add_sections(Session::build_plain("s"), build_valid_sections());
    let reference = Session::build_plain("reference").add_text_turn("prompt-6", "answer-6");
    let home = Home::from_sessions(&[session, reference]);
    assert_eq!(home.count_tokens("s"), home.count_tokens("reference"));
    home.run_command("dsh-tombstone s --from 1").assert_success();
    let surface_text = home.run_command("dsh-cat-log s --surface").expect_text();
    assert!(surface_text.contains("sections") && !surface_text.contains("prompt-6"));
}

#[test]
fn system_sections_are_priced_as_trimmed_and_joined_text() {
    let session = add_sections(Session::build_plain("s"), build_valid_sections());
    let text = session.format_log();
    let is_system_message = |seq: &u64| text.contains(&format!(r#""system/message","seq":{seq},"#));
    let update_seq = (0..session.next_seq).rfind(is_system_message).unwrap();
    // An unpriced replacement keeps the metered tokens of the update, which a price row then reports.
    let message = json!({"role": "user", "id": "x", "content": [{"type": "text", "text": "x"}], "source": {"kind": "user"}});
    let fields = json!({"sourceEventSeqs": [update_seq], "surfaceOp": {"op": "replace", "startSeq": update_seq, "endSeq": update_seq}});
    let session = session.add_event_with_fields("user/message", message, fields);
    let home = Home::from_sessions(&[session]);
    home.run_command("dsh-tombstone s -t 6").assert_success();
    let reference = Session::build_plain("s").add_text_turn("prompt-6", "answer-6");
    let turn_tokens: u64 = reference.surface.iter().rev().take(2).map(|node| node.1).sum();
    let events = home.run_command("dsh-cat-log s").expect_records();
    // "notice", 2 separator characters and "update" are 4 tokens, and the message adds 4.
    assert_eq!(events[events.len() - 2]["data"]["shadowedTokenCount"], turn_tokens + 8);
}

#[test]
fn empty_retry_prompt_is_reported_only_after_failure() {
    let message = json!({"role": "user", "id": "r", "content": [], "source": {"kind": "retry", "rpcId": "r1"}});
    let session = Session::build_plain("s")
        .begin_turn("prompt-6")
        .add_event_with_fields("user/message", message, json!({"surfaceOp": "append"}))
        .finish_turn_with_answer("answer-6");
    let failed_session = session.clone().add_failed_turn("prompt-7");
    assert_eq!(list_codes(&run_fsck(&Home::from_sessions(&[session]), "s")), json!([]));
    let home = Home::from_sessions(&[failed_session]);
    assert_eq!(list_codes(&run_fsck(&home, "s")), json!(["empty-message", "failing"]));
    assert_eq!(list_codes(&run_fsck(&home, "s --repair")), json!(["failing"]));
    assert_eq!(home.read_turn_states("s")[5], "partly-hidden");
}

/// Creates `root`, its forks `left` and `right`, the fork `leaf` of `left`, and `unrelated`.
fn create_fork_tree() -> Home {
    let root = Session::build_plain("root");
    let home = Home::from_sessions(std::slice::from_ref(&root));
    let [left, right] = ["left", "right"]
        .map(|id| build_parentless_fork(&root, id).add_text_turn(&format!("prompt-{id}"), "ok"));
    store_with_id_prefix(&home, &build_parentless_fork(&left, "leaf"), "left", root.next_seq);
    store_with_id_prefix(&home, &left, "left", root.next_seq);
    store_with_id_prefix(&home, &right, "right", root.next_seq);
    store_with_id_prefix(&home, &Session::build_plain("unrelated"), "unrelated", 0);
    home
}

fn read_parents(home: &Home) -> Value {
    let records = home.run_command("dsh-ls-sessions").expect_records();
    let forks = records.iter().filter(|record| record["fork"] == true);
    forks.map(|record| (record["session"].as_str().unwrap(), record["parent"].clone())).collect()
}

#[test]
fn listing_reports_origin_or_nearest_remaining_ancestor() {
    let home = create_fork_tree();
    assert_eq!(read_parents(&home), json!({"left": "root", "right": "root", "leaf": "left"}));
    std::fs::remove_dir_all(home.find_session_directory("left")).unwrap();
    assert_eq!(read_parents(&home), json!({"right": "root", "leaf": "root"}));
}

#[test]
fn hide_lists_forks_and_like_finds_origin() {
    let home = create_fork_tree();
    let receipt = home.run_command("dsh-tombstone root -t 2").expect_record();
    assert_eq!(receipt["forks"], json!(["leaf", "left", "right"]));
    let receipt = home.run_command("dsh-tombstone --like --json left").expect_record();
    assert_eq!((&receipt["turns"], &receipt["forks"]), (&json!([2]), &json!(["leaf"])));
    home.run_command("dsh-tombstone leaf --like").assert_success();
    assert_eq!(home.read_turn_states("leaf")[1], "hidden");
    home.assert_refused("", "dsh-tombstone root --like", 1, "not a fork");
}

#[test]
fn erase_reaches_forks_without_parent_session() {
    let home = create_fork_tree();
    home.run_command("dsh-erase root -t 2 --yes").assert_success();
    for id in ["root", "left", "right", "leaf", "unrelated"] {
        assert_eq!(home.read_log_text(id).contains("output-2"), id == "unrelated", "{id}");
    }
}

/// Returns a log with unknown data at random positions after turn 1, and the inserted JSON texts.
fn build_log_with_unknown_data(rng: &mut fastrand::Rng) -> (Session, String, Vec<String>) {
    let mut session = Session::new("s").add_text_turn("prompt-1 sk-secret-0123456789", "answer-1");
    let first_seq = session.next_seq;
    for (index, child_id) in ["a", "b"].into_iter().enumerate() {
        let version = rng.u64(3..6);
        let row = json!({"version": version, "childId": child_id, "childCreatedAt": 1, "mode": "continuable", "label": "x", "name": child_id});
        let fields = if rng.bool() { json!({"ignorable": true}) } else { json!({}) };
        session = session
            .add_tool_turn("prompt", &["output"], "answer")
            .add_event("subagent/catalog", row)
            .add_event_with_fields(
                &format!("future/type-{index}"),
                json!({"version": version}),
                fields,
            );
    }
    let (mut text, mut fragments) = (String::new(), Vec::new());
    for line in session.format_log().lines() {
        let event: Value = serde_json::from_str(line).unwrap();
        let mut line = line.to_owned();
        // Parsing and serializing this member would change its bytes.
        let member = format!(r#""future{}":[1.50, 1e2]"#, fragments.len());
        let is_row = event["type"] == "subagent/catalog";
        if event["seq"].as_u64().is_none_or(|seq| seq >= first_seq) && (is_row || rng.bool()) {
            line = match rng.u8(..4) {
                0 => line.replacen(r#""data":{"#, &format!(r#""data":{{{member},"#), 1),
                1 => line.replacen(r#""source":{"#, &format!(r#""source":{{{member},"#), 1),
                2 => line.replacen(
                    r#""content":["#,
                    &format!(r#""content":[{{"type":"future",{member}}},"#),
                    1,
                ),
                _ => format!("{},{member}}}", line.strip_suffix('}').unwrap()),
            };
            fragments.extend(line.contains(&member).then_some(member));
        }
        fragments.extend(line.starts_with(r#"{"type":"future/"#).then(|| line.clone()));
        text += &(line + "\n");
    }
    (session, text, fragments)
}

#[test]
fn every_editor_preserves_unknown_data() {
    for seed in 0..12 {
        let (session, text, fragments) =
            build_log_with_unknown_data(&mut fastrand::Rng::with_seed(seed));
        let home = Home::from_sessions(&["a", "b"].map(|id| Session::build_child(id, "s")));
        let blank_line_log = encode_lines(&text.replacen("}}\n", "}}\n\n", 1));
        home.store_log(&session, &blank_line_log);
        assert!(run_fsck(&home, "s --repair")["saved"].is_string(), "seed {seed}");
        assert_eq!(home.read_log_text("s"), text, "seed {seed}");
        for command_line in [
            "dsh-retire s --child a",
            "dsh-restore s --child a",
            "dsh-rm-subagent s b",
            "dsh-restore s --child b",
            "dsh-rm-session s",
            "dsh-restore --trashed s",
            "dsh-gc s",
        ] {
            home.run_command(command_line).assert_success();
        }
        assert_eq!(home.read_log_text("s"), text, "seed {seed}");
        for command_line in [
            "dsh-tombstone s -t 2-3",
            "dsh-restore s -t 2",
            "dsh-cat-log s | dsh-tombstone -t 2 --work | dsh-write-log s",
            "dsh-erase --secrets - --yes",
            "dsh-erase s -t 1 --yes",
            "dsh-mv-session s .",
            "dsh-gc s",
        ] {
            let input =
                if command_line.contains("--secrets") { "sk-secret-0123456789\n" } else { "" };
            home.run_with_stdin(input, command_line).assert_success();
            let edited_text = home.read_log_text("s");
            for fragment in &fragments {
                assert!(
                    edited_text.contains(fragment),
                    "seed {seed}: {command_line} lost {fragment}"
                );
            }
        }
    }
}

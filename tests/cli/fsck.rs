//! dsh-fsck findings. The conformance suite compares them with DSH's results on thousands of logs.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Home, LONE_SURROGATE, Session, encode_frame, get_field_values};

fn run_fsck(home: &Home, session: &Session, log_bytes: &[u8]) -> (bool, Value) {
    home.store_log(session, log_bytes);
    let result = home.run_command(&format!("dsh-fsck {}", session.get_id()));
    let report = &result.parse_stdout_records()[0];
    fs::remove_dir_all(home.find_session_directory(session.get_id())).unwrap();
    (report["ok"] == true, get_field_values(report["findings"].as_array().unwrap(), "code"))
}

#[test]
fn fsck_reports_expected_code_for_each_rule() {
    let (home, build_plain_session) = (Home::new(), || Session::build_plain("s"));
    let build_open_turn_session = || build_plain_session().begin_turn("open");
    let prune_data = json!({"shadowedRange": {"start": 5, "end": 8}, "shadowedSeqs": [5], "shadowedTokenCount": 1});
    let delivery_data = json!({"sessionId": "other", "sessionFormatVersion": 4, "throughSeq": 1});
    let cases = [
        ("bad-line", build_plain_session().add_line("{oops")),
        (
            "bad-envelope",
            build_plain_session().add_event_with_fields(
                "plan/mode",
                json!({}),
                json!({"ignorable": false}),
            ),
        ),
        ("unknown-type", build_plain_session().add_event("cost-meter/sample", json!({}))),
        ("bad-message", build_plain_session().add_injected_message("text", "plugin")),
        (
            "bad-request",
            build_open_turn_session()
                .add_event("request/header", json!({"header": {"config": {}}})),
        ),
        ("bad-tombstone", build_plain_session().add_foreign_tombstone(0..3)),
        (
            "bad-surface",
            build_plain_session().add_event(
                "user/message",
                json!({"role": "user", "id": "x", "content": [], "source": {"kind": "user"}}),
            ),
        ),
        ("bad-lifecycle", build_plain_session().add_event("turn/start", json!({"turn": 9}))),
        (
            "bad-tool-call",
            build_open_turn_session()
                .add_event("tool/call", json!({"turn": 6, "step": 1, "callId": "x"})),
        ),
        (
            "bad-dispatch",
            build_open_turn_session().add_event(
                "tool/ptc-dispatch",
                json!({"subCallId": "a", "rootCallId": "r", "parentCallId": "r"}),
            ),
        ),
        (
            "bad-retry",
            build_open_turn_session()
                .add_event("llm/retry-started", json!({"retryId": "r", "retry": 1})),
        ),
        ("bad-command", build_plain_session().add_event("command/done", json!({"commandId": "c"}))),
        ("bad-compaction", build_plain_session().add_event("compaction/prune", prune_data)),
        (
            "bad-title",
            build_plain_session().add_event(
                "session/title",
                json!({"title": "t", "messageSeqs": [0], "source": {}}),
            ),
        ),
        (
            "bad-delivery",
            build_plain_session()
                .add_event("session-log-deepseek/delivery-accepted", delivery_data),
        ),
        (
            "bad-seed",
            build_plain_session().add_event("session/end-seed", json!({"inherited": true})),
        ),
        ("bad-catalog", build_plain_session().add_catalog_row("a").add_catalog_row("a")),
        (
            "bad-inbox",
            build_plain_session().add_event(
                "agent/inbox/spliced",
                json!({"target": "next-turn", "start": 1, "inserted": []}),
            ),
        ),
        ("bad-projection", build_plain_session().add_event("todo/write", json!({"todos": [1]}))),
    ];
    for (expected_code, session) in cases {
        assert_eq!(
            run_fsck(&home, &session, &session.encode_log()),
            (false, json!([expected_code]))
        );
    }
}

#[test]
fn fsck_warns_with_turn_number_when_next_request_would_fail() {
    let cases = [
        ("split-call", 1, Session::build_plain("s").add_foreign_tombstone(4..5), "turn 2"),
        (
            "lone-surrogate",
            0,
            Session::build_plain("s").add_text_turn(LONE_SURROGATE, "ok"),
            "turn 6",
        ),
    ];
    for (expected_code, expected_status, session, selector) in cases {
        let home = Home::from_sessions(&[session]);
        let result = home.run_command("dsh-fsck s");
        assert_eq!(result.get_exit_code(), Some(expected_status));
        let finding = &result.parse_stdout_records()[0]["findings"][0];
        assert_eq!(
            (&finding["code"], &finding["severity"]),
            (&json!(expected_code), &json!("warning"))
        );
        assert!(finding["message"].as_str().unwrap().contains(selector), "{finding}");
        home.run_command(&format!("dsh-tombstone s --{selector}")).assert_success();
        assert_eq!(home.run_command("dsh-fsck s").expect_record()["findings"], json!([]));
    }
}

#[test]
fn fsck_matches_dsh_on_container_errors() {
    let (home, session) = (Home::new(), Session::build_plain("s"));
    let (log_bytes, text) = (session.encode_log(), session.format_log());
    let skippable_frame = [0x50, 0x2a, 0x4d, 0x18, 0, 0, 0, 0];
    let cases = [
        ([&log_bytes[..], &encode_frame(b"\n")].concat(), false, json!(["bad-line"])),
        ([&log_bytes[..], &encode_frame(b"{")].concat(), false, json!(["no-final-newline"])),
        ([&log_bytes[..], &skippable_frame].concat(), false, json!(["bad-frame"])),
        (
            [
                &log_bytes[..log_bytes.len() - 9],
                &encode_frame(b"{}\n")[..9],
                &encode_frame(b"{}\n"),
            ]
            .concat(),
            false,
            json!(["bad-frame"]),
        ),
        (encode_frame(format!("\u{feff}{text}").as_bytes()), false, json!(["bad-header"])),
        (Vec::new(), false, json!(["bad-header"])),
        (text.replace('\n', "\r\n").into(), true, json!([])),
        (format!("{text}garbage\n").into(), true, json!(["dropped-rows"])),
        (text.replacen("}}\n", "}}\ngarbage\n", 1).into(), false, json!(["bad-line"])),
    ];
    for (log_bytes, expected_ok, expected_codes) in cases {
        assert_eq!(run_fsck(&home, &session, &log_bytes), (expected_ok, expected_codes));
    }
}

#[test]
fn fsck_all_reports_stray_files_and_dangling_references() {
    let home = Home::with_subagent_tree();
    let project_directory = home.find_session_directory("a").parent().unwrap().to_owned();
    let log_bytes = home.read_log_bytes("a");
    fs::remove_dir_all(home.find_session_directory("b")).unwrap();
    let list_finding_codes = |result: &crate::support::CommandResult| {
        let findings = result
            .parse_stdout_records()
            .into_iter()
            .flat_map(|report| report["findings"].as_array().unwrap().clone());
        get_field_values(&findings.collect::<Vec<_>>(), "code")
    };
    assert_eq!(
        list_finding_codes(&home.run_command("dsh-fsck --all").assert_success()),
        json!(["stale-row", "orphan"])
    );

    fs::write(project_directory.join("backup.jsonl"), "").unwrap();
    fs::write(home.find_session_directory("fork").join("session.v3.jsonl"), "").unwrap();
    for copy_directory in
        [project_directory.join("a.bak"), home.path.join("sessions").join(".trash").join("a")]
    {
        fs::create_dir_all(&copy_directory).unwrap();
        fs::write(copy_directory.join("session.v4.jsonl.zstd"), &log_bytes).unwrap();
    }
    let result = home.run_command("dsh-fsck --all").assert_failure(1, "");
    assert_eq!(
        list_finding_codes(&result),
        json!(["stray", "stray", "stray", "stray", "stale-row", "orphan"])
    );
}

#[test]
fn meter_underflow_warns_in_fsck_and_is_rejected_by_write_log() {
    let session = Session::build_plain("s");
    let seqs = session.get_surface_seqs(1..3);
    let range = json!({"start": seqs[0], "end": seqs[1]});
    let price_row =
        json!({"shadowedRange": range, "shadowedSeqs": seqs, "shadowedTokenCount": 99_999});
    let underflow_session =
        session.clone().add_event("compaction/prune", price_row).add_foreign_tombstone(1..3);
    Home::from_sessions(&[session]).assert_refused(
        underflow_session.format_log(),
        "dsh-write-log s",
        1,
        "subtract more tokens",
    );

    let home = Home::from_sessions(&[underflow_session]);
    assert_eq!(
        home.run_command("dsh-fsck s").expect_record()["findings"][0]["code"],
        "overdrawn-meter"
    );
    home.run_command("dsh-restore s -t 1").assert_success();
    assert_eq!(home.run_command("dsh-fsck s").expect_record()["findings"], json!([]));
}

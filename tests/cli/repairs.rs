//! dsh-fsck --repair.

mod reported;
mod salvage;

use std::fs;

use serde_json::json;

use crate::support::{Home, Session, corrupt_logs, encode_frame, split_frames};

#[test]
fn repair_preserves_every_turn_and_saves_original() {
    for case in corrupt_logs::list_repairable_cases() {
        let (home, session_id) = (Home::new(), case.session.get_id());
        home.store_log(&case.session, &case.log_bytes);
        let command_line = format!("dsh-fsck {session_id} --ignore-type cost-meter/sample");
        let finding = &home.run_command(&command_line).parse_stdout_records()[0]["findings"][0];
        assert_eq!(
            (&finding["code"], &finding["repairable"]),
            (&json!(case.code), &json!(true)),
            "{session_id}"
        );

        // A repair reports the root cause, whose code can differ from the rule that DSH fails on.
        let expected_repair_code = match session_id {
            "unanswered" => "bad-tool-call",
            "marker-made-append" => "bad-tombstone",
            _ => case.code,
        };
        let dry_run_report =
            home.run_command(&format!("{command_line} --repair -n")).expect_record();
        assert_eq!(dry_run_report["repaired"][0]["code"], expected_repair_code, "{session_id}");
        assert_eq!(home.read_files().into_values().collect::<Vec<_>>(), [&case.log_bytes[..]]);

        let report = home.run_command(&format!("{command_line} --repair")).expect_record();
        assert_eq!(
            fs::read(report["saved"].as_str().unwrap()).unwrap(),
            case.log_bytes,
            "{session_id}"
        );
        assert_eq!(
            home.run_command(&format!("dsh-fsck {session_id}")).expect_record()["findings"],
            json!([]),
            "{session_id}"
        );
        let turn_2_state = if case.hides_turn_2 { "hidden" } else { "visible" };
        assert_eq!(
            home.read_turn_states(session_id),
            json!(["visible", turn_2_state, "visible", "visible", "visible"]),
            "{session_id}"
        );
        let is_intact = home
            .read_log_text(session_id)
            .starts_with(&Session::build_plain(session_id).format_log());
        assert!(is_intact || case.modifies_event, "{session_id}");

        let files_after = home.read_files();
        home.run_command(&format!("{command_line} --repair")).assert_success();
        assert!(home.read_files() == files_after, "{session_id}");
    }
}

#[test]
fn repair_skips_log_when_data_would_be_lost() {
    let session = Session::build_plain("s");
    let mut corrupt_frames = split_frames(&session.encode_log());
    *corrupt_frames[4].last_mut().unwrap() ^= 1;
    let unknown_type_log = session.clone().add_event("cost-meter/sample", json!({})).encode_log();
    for log_bytes in [corrupt_frames.concat(), unknown_type_log] {
        let home = Home::new();
        home.store_log(&session, &log_bytes);
        let report =
            &home.run_command("dsh-fsck s --repair").assert_failure(1, "").parse_stdout_records()
                [0];
        assert_eq!(
            (&report["ok"], &report["findings"][0]["repairable"]),
            (&json!(false), &json!(false))
        );
        assert_eq!(home.read_files().into_values().collect::<Vec<_>>(), [log_bytes]);
    }
}

#[test]
fn seq_conflict_finding_reports_line_and_both_seqs() {
    let case = corrupt_logs::list_repairable_cases()
        .into_iter()
        .find(|case| case.code == "seq-gap")
        .unwrap();
    let home = Home::new();
    home.store_log(&case.session, &case.log_bytes);
    let finding = &home.run_command("dsh-fsck --all").parse_stdout_records()[0]["findings"][0];
    assert_eq!((&finding["line"], &finding["seq"]), (&json!(14), &json!(11)));
    assert!(finding["message"].as_str().unwrap().contains("seq 11, expected 12"));
    home.assert_refused(
        "",
        &format!("dsh-tombstone {} -t 1", case.session.get_id()),
        1,
        "dsh-fsck --repair",
    );
}

#[test]
fn repair_all_locks_only_corrupt_sessions() {
    let (home, corrupt_session) = (Home::with_plain_session(), Session::build_plain("broken"));
    home.store_log(&corrupt_session, &encode_frame(corrupt_session.format_log().as_bytes()));
    let _lock = home.lock_session("plain");
    assert_eq!(
        home.run_command("dsh-fsck --all --repair").get_field_values("ok"),
        json!([true, true])
    );
    home.assert_refused(corrupt_session.format_log(), "dsh-fsck --repair", 2, "pass a SESSION");
}

/// Repairs every log in `home`, asserts that no finding remains, and returns the repaired codes.
fn repair_and_list_codes(home: &Home) -> serde_json::Value {
    let report = home.run_command("dsh-fsck --all --repair").expect_record();
    assert_eq!(home.run_command("dsh-fsck --all").expect_record()["findings"], json!([]));
    crate::support::get_field_values(report["repaired"].as_array().unwrap(), "code")
}

#[test]
fn repair_hides_minimal_range_when_tombstone_covers_system_prompt_or_partial_step() {
    let home = Home::from_sessions(&[Session::build_plain("s").add_foreign_tombstone(0..3)]);
    assert_eq!(repair_and_list_codes(&home)[0], "bad-tombstone");
    assert_eq!(
        home.read_turn_states("s"),
        json!(["hidden", "visible", "visible", "visible", "visible"])
    );
    assert!(
        home.run_command("dsh-cat-log s --surface")
            .expect_text()
            .contains("You are a coding agent.")
    );

    let home = Home::from_sessions(&[Session::build_plain("s").add_foreign_tombstone(4..5)]);
    assert_eq!(repair_and_list_codes(&home), json!(["split-call"]));
    let surface_text = home.run_command("dsh-cat-log s --surface").expect_text();
    assert!(
        surface_text.contains("prompt-2")
            && surface_text.contains("answer-2")
            && !surface_text.contains("output-2")
    );
}

#[test]
fn repair_removes_synthetic_turn_with_duplicate_number() {
    let session = Session::build_plain("s")
        .add_event("turn/start", json!({"turn": 6}))
        .add_foreign_tombstone(3..7)
        .add_event("turn/end", json!({"turn": 6, "reason": {"kind": "completed"}}));
    let home = Home::from_sessions(&[session.add_text_turn("prompt-6", "answer-6")]);
    assert_eq!(repair_and_list_codes(&home), json!(["bad-lifecycle"]));
    assert_eq!(home.run_command("dsh-turns s -t last").expect_record()["prompt"], "prompt-6");
    assert_eq!(home.read_turn_states("s")[1], "hidden");
}

#[test]
fn repair_swaps_early_prompt_with_step_start_in_v0_log() {
    let session = Session::new("s").set_version(0).add_plain_turns();
    let mut events: Vec<serde_json::Value> =
        session.format_log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    events.swap(4, 5);
    (events[4]["seq"], events[5]["seq"], events[7]["data"]["messageSeqs"]) =
        (json!(3), json!(4), json!([3]));
    let home = Home::new();
    home.store_log(
        &session,
        &events
            .iter()
            .flat_map(|event| encode_frame(format!("{event}\n").as_bytes()))
            .collect::<Vec<_>>(),
    );
    assert_eq!(repair_and_list_codes(&home), json!(["bad-migration"]));
    assert_eq!(home.read_log_text("s"), session.format_log());
}

#[test]
fn repair_moves_misplaced_session_directory() {
    let home = Home::with_plain_session();
    let expected_directory = home.find_session_directory("plain");
    fs::rename(expected_directory.parent().unwrap(), home.path.join("sessions/--elsewhere--"))
        .unwrap();
    assert_eq!(repair_and_list_codes(&home), json!(["misplaced"]));
    assert_eq!(home.find_session_directory("plain"), expected_directory);
}

#[test]
fn fsck_rejects_v0_log_when_last_line_has_no_type() {
    let session = Session::new("s").set_version(0).add_text_turn("hello", "hi");
    let untyped_line = json!({"seq": session.next_seq, "time": 1, "data": {}}).to_string();
    let home = Home::from_sessions(&[session.add_line(&untyped_line)]);
    assert_eq!(home.run_command("dsh-fsck s").parse_stdout_records()[0]["ok"], false);
}

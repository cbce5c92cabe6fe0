//! Repairs of a log's structure, and of a log that loads but fails its next turn.

use serde_json::{Value, json};

use crate::support::{
    CommandResult, Home, LONE_SURROGATE, Session, get_field_values,
    reported_logs::{self, PNG_BYTES, build_headless, encode_events, find_index, parse_events},
    split_frames,
};

fn read_report(home: &Home, command_line: &str) -> Value {
    home.run_command(command_line).parse_stdout_records().remove(0)
}

fn list_codes(report: &Value) -> Value {
    get_field_values(report["findings"].as_array().unwrap(), "code")
}

#[test]
fn advice_repairs_each_reported_log_once_and_undo_restores_it() {
    for case in reported_logs::list_reported_cases() {
        let (home, id) =
            (Home::from_sessions(&[Session::build_plain("sibling")]), case.session.get_id());
        reported_logs::store_images(&home);
        home.store_log(&case.session, &case.log_bytes);
        let result = home.run_command(&format!("dsh-fsck {id}"));
        let finding = &result.parse_stdout_records()[0]["findings"][0];
        assert_eq!(finding["code"], case.code, "{id}");
        assert_eq!(result.get_exit_code(), Some(i32::from(case.code != "missing-reason")), "{id}");

        let advice = finding["next"].as_str().unwrap();
        assert!(advice.starts_with(&format!("dsh-fsck {id} --repair")), "{id}: {advice}");
        let report = home.run_command(advice).expect_record();
        assert_eq!(report["created"], Value::Null, "{id}");
        let codes = list_codes(&home.run_command(&format!("dsh-fsck {id}")).expect_record());
        assert!(codes == json!([]) || codes == json!(["failing"]), "{id}: {codes}");
        let surface =
            json!(home.run_command(&format!("dsh-cat-log {id} --surface")).expect_records())
                .to_string();
        for text in case.expected_texts {
            assert!(surface.contains(text), "{id}: {text}");
        }

        let files = home.read_files();
        home.run_command(advice).assert_success();
        assert!(home.read_files() == files, "{id}");
        home.run_command("dsh-restore --last").assert_success();
        assert!(home.read_log_bytes(id) == case.log_bytes, "{id}");
    }
}

#[test]
fn repair_restores_original_text_of_reordered_or_incomplete_log() {
    let session =
        Session::build_plain("s").add_compaction(1..7).add_text_turn("prompt-6", "answer-6");
    let mutations: [fn(&mut Vec<Value>, usize); 6] = [
        |events, summary_index| events.swap(summary_index, summary_index + 1),
        |events, _| events[20..26].rotate_left(2),
        |events, _| _ = events.splice(20..20, events[14..20].to_vec()),
        |events, summary_index| events[summary_index - 1]["data"]["compactionId"] = "x".into(),
        |events, summary_index| events[summary_index]["data"]["shadowedSeqs"] = json!([]),
        |events, summary_index| events[summary_index]["type"] = 0.into(),
    ];
    for (index, mutate_events) in mutations.into_iter().enumerate() {
        let (home, mut events) = (Home::new(), parse_events(&session));
        let summary_index = find_index(&events, "compaction/summary", 0);
        mutate_events(&mut events, summary_index);
        home.store_log(&session, &encode_events(&events));
        assert_eq!(home.run_command("dsh-fsck s --repair").expect_record()["created"], Value::Null);
        assert_eq!(home.read_log_text("s"), session.format_log(), "mutation {index}");
    }
}

#[test]
fn repair_fills_seq_gap_in_uncompressed_log() {
    let (home, session) = (Home::new(), Session::build_plain("s"));
    let mut events = parse_events(&session);
    events.remove(find_index(&events, "tool/result", 0));
    let text: String = events.iter().map(|event| format!("{event}\n")).collect();
    home.store_log(&session, text.as_bytes());
    home.run_command("dsh-fsck s --repair").assert_success();
    assert_eq!(home.read_turn_states("s"), json!((["visible"; 5])));
}

#[test]
fn repair_keeps_title_text_and_rebuilds_subagent_header() {
    let title =
        json!({"title": "A better title", "messageSeqs": [0, 1], "source": {"kind": "fallback"}});
    let child = Session::build_child("child", "s");
    let home = Home::from_sessions(&[Session::build_plain("s")
        .add_catalog_row("child")
        .add_event("session/title", title)]);
    home.store_log(&child, &split_frames(&child.encode_log())[1..].concat());
    home.run_command("dsh-fsck --all --repair").assert_success();
    let titles = home.run_command("dsh-cat-log s --type session/title").expect_records();
    assert_eq!(titles.last().unwrap()["data"]["title"], "A better title");
    assert_eq!(home.run_command("dsh-cat-log child").expect_records()[0], child.header);
}

#[test]
fn renumbering_preserves_hidden_and_restored_turns() {
    let home = Home::from_sessions(&[build_headless("s")]);
    for command_line in ["dsh-tombstone s -t 2", "dsh-tombstone s -t 4", "dsh-restore s -t 4"] {
        home.run_command(command_line).assert_success();
    }
    let states = home.read_turn_states("s");
    home.run_command("dsh-fsck s --repair").assert_success();
    assert_eq!(home.read_turn_states("s"), states);
    let messages = home.run_command("dsh-cat-log s --type user/message").expect_records();
    let tombstone = messages.last().unwrap();
    assert_eq!(tombstone["data"]["source"]["removed"], tombstone["sourceEventSeqs"]);
    home.run_command("dsh-restore s -t 2").assert_success();
    assert_eq!(home.read_turn_states("s"), json!(["empty", "visible", "visible", "visible"]));
}

#[test]
fn renumbering_is_refused_only_if_unknown_event_may_hold_changed_seq() {
    let build_home = |data| {
        let fields = json!({"ignorable": true});
        Home::from_sessions(&[build_headless("s").add_event_with_fields(
            "plugin:x/y",
            data,
            fields,
        )])
    };
    let home = build_home(json!({"turn": 9, "text": "a", "tokens": 5000}));
    home.run_command("dsh-fsck s --repair").assert_success();

    let home = build_home(json!({"anchors": [{"at": 9}]}));
    let files = home.read_files();
    let report =
        &home.run_command("dsh-fsck s --repair").assert_failure(1, "").parse_stdout_records()[0];
    assert!(report["repairError"].as_str().unwrap().contains("9 in plugin:x/y"), "{report}");
    assert!(home.read_files() == files);
    home.run_command("dsh-fsck s --repair --ignore-type plugin:x/y").assert_success();
}

#[test]
fn repair_leaves_provider_specific_defects_unless_request_was_rejected() {
    let text = format!("<|image_pad|> {LONE_SURROGATE}");
    let session = Session::build_plain("s").add_tool_turn("prompt-6", &[&text], "answer-6");
    let rate_limit = json!({"kind": "error", "error": {"code": "RATE_LIMIT", "message": "wait"}});
    for session in [session.clone(), session.begin_turn("prompt-7").end_turn(rate_limit)] {
        let home = Home::from_sessions(&[session]);
        let files = home.read_files();
        let report = home.run_command("dsh-fsck s --repair").expect_record();
        assert_eq!(report["findings"][0]["code"], "lone-surrogate");
        assert!(home.read_files() == files);
    }
}

#[test]
fn fsck_accepts_intact_and_hidden_images_and_missing_uploads() {
    let image = reported_logs::build_image_block(PNG_BYTES, 1);
    let lost_image = reported_logs::build_image_block(b"lost", 1);
    let lost_file = json!({"type": "file", "attachment": lost_image["attachment"]});
    let add_turn = |session: Session, blocks| {
        reported_logs::add_user_message(session.begin_turn("look"), "user", blocks)
            .finish_turn_with_answer("seen")
    };
    let session =
        add_turn(add_turn(Session::new("s"), json!([image, lost_file])), json!([lost_image]));
    let home = Home::from_sessions(&[session]);
    reported_logs::store_images(&home);
    let report = read_report(&home, "dsh-fsck s");
    assert_eq!((&report["ok"], list_codes(&report)), (&json!(true), json!(["bad-attachment"])));
    home.run_command("dsh-tombstone s -t 2").assert_success();
    assert_eq!(list_codes(&home.run_command("dsh-fsck s").expect_record()), json!([]));
}

#[test]
fn preset_is_replaced_only_where_dsh_lacks_it() {
    let build_session = |id, preset: &str| {
        Session::build_plain(id).add_event("agent-preset/selected", json!({"agentPreset": preset}))
    };
    let home = Home::from_sessions(&[build_session("a", "mine"), build_session("b", "gone")]);
    let repair_all =
        || home.run_command("dsh-fsck --all --repair --preset standard").expect_records();
    assert!(repair_all().iter().all(|report| report["repaired"].is_null()));

    let report =
        json!({"home": home.path, "pid": 1, "stopped": true, "presets": ["mine", "standard"]});
    home.write_file("dsh-plumbing/reports/web.1.json", report.to_string());
    assert_eq!(list_codes(&read_report(&home, "dsh-fsck b")), json!(["missing-preset"]));
    home.assert_refused("", "dsh-fsck b --repair --preset typo", 2, "mine, standard");
    let reports = repair_all();
    assert!(
        reports[0]["repaired"].is_null() && reports[1]["repaired"][0]["code"] == "missing-preset"
    );
    home.run_command("dsh-fsck --all").assert_success();
}

#[test]
fn queued_prompts_are_reported_and_searchable() {
    let build_prompt = |id: &str| {
        let content = json!([{"type": "text", "text": format!("stale {id}")}]);
        json!({"content": content, "source": {"kind": "user"}, "role": "user", "id": id})
    };
    let insertion =
        json!({"target": "next-turn", "start": 0, "inserted": (["a", "b", "c"].map(build_prompt))});
    let removal = json!({"target": "next-turn", "start": 1, "removedCount": 1, "inserted": []});
    let home = Home::from_sessions(&[Session::build_plain("s")
        .add_event("agent/inbox/spliced", insertion)
        .add_event("agent/inbox/spliced", removal)]);
    let finding = &home.run_command("dsh-fsck s").expect_record()["findings"][0];
    assert_eq!(finding["code"], "queued-input");
    for command_line in [finding["next"].as_str().unwrap(), "dsh-grep stale s"] {
        assert_eq!(
            home.run_command(command_line).get_field_values("line"),
            json!(["stale a", "stale c"])
        );
    }
    assert_eq!(home.run_command("dsh-grep prompt-2 s").expect_record()["role"], "user");
}

#[test]
fn text_output_of_all_lists_only_sessions_with_findings() {
    let home = Home::from_sessions(&[
        Session::build_plain("good"),
        Session::build_plain("it's split").add_foreign_tombstone(4..5),
    ]);
    let mut command = home.build_command("dsh-fsck --all --text --home");
    command.arg(&home.path).env("DSH_HOME", home.path.join("other"));
    let text =
        CommandResult::from_command(&mut command, b"").assert_failure(1, "").get_stdout_text();
    let lines: Vec<_> = text.lines().collect();
    assert!(lines[0].starts_with("it's split (prompt-1 hello): "), "{text}");
    assert_eq!(lines[3..], ["Checked 2 sessions: 1 finding, 1 cannot be continued."]);
    #[cfg(unix)]
    {
        let mut shell = home.build_program_command("sh");
        shell.args(["-c", lines[2]]).env("DSH_HOME", home.path.join("other"));
        CommandResult::from_command(&mut shell, b"").assert_success();
        assert_eq!(
            home.run_command("dsh-fsck --all --text").expect_text(),
            "Checked 2 sessions: 0 findings.\n"
        );
    }
}

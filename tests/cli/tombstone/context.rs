//! The size of the context: `--target`, the receipts, and the meter after an undo.

use serde_json::{Value, json};

use crate::support::{Home, Session, encode_frame, get_field_values};

const WINDOW_TOKENS: u64 = 10_000;

fn start_session() -> Session {
    let context = json!({"provider": "deepseek-official", "model": "deepseek-v4-flash", "contextWindow": WINDOW_TOKENS});
    Session::new("s")
        .begin_turn("hello")
        .add_event("request/context", context)
        .finish_turn_with_answer("hi")
}

/// Builds turns 2 to 5 with one call each, of about 1000, 4000, 2000 and 1500 tokens, and turn 6.
fn build_large_session() -> Session {
    let add_turn = |session: Session, tokens: usize| {
        session.add_tool_turn("prompt", &[&"four".repeat(tokens)], "answer")
    };
    [1000, 4000, 2000, 1500]
        .into_iter()
        .fold(start_session(), add_turn)
        .add_text_turn("last", "end")
}

/// Encodes the header as its own frame, as DSH requires.
fn encode_log_text(text: &str) -> Vec<u8> {
    let (header, events) = text.split_at(text.find('\n').unwrap() + 1);
    [encode_frame(header.as_bytes()), encode_frame(events.as_bytes())].concat()
}

/// Gives the call of each turn in `turns` its own arguments, so that none supersedes another.
fn store_with_distinct_calls(session: &Session, turns: &[u64]) -> Home {
    let (home, log) = (Home::new(), session.format_log());
    let edit_line =
        |line: &str| match turns.iter().find(|turn| line.contains(&format!("call-{turn}-"))) {
            Some(turn) => line.replace(r#"\"ls\""#, &format!(r#"\"l{turn}\""#)),
            None => line.into(),
        };
    let text: String = log.split_inclusive('\n').map(edit_line).collect();
    home.store_log(session, &encode_log_text(&text));
    home
}

fn read_context(home: &Home) -> Value {
    home.run_command("dsh-turns s --context").expect_records().pop().unwrap()
}

#[test]
fn target_hides_fewest_calls_as_one_operation() {
    let home = store_with_distinct_calls(&build_large_session(), &[2, 3, 4, 5]);
    let (surface_seqs, context) = (home.read_surface_seqs("s"), read_context(&home));
    assert_eq!((&context["kind"], &context["percent"]), (&json!("context"), &json!(87)));
    let select_turns = |size: &str| {
        home.run_command(&format!("dsh-tombstone s -n --target {size}")).get_field_values("turns")
    };
    assert_eq!(select_turns("90%"), json!([]));
    assert_eq!(select_turns("80%"), json!([[2]]));
    assert_eq!(select_turns("5k"), json!([[3]]));

    let receipts = home.run_command("dsh-tombstone s --target 40%").expect_records();
    assert_eq!(get_field_values(&receipts, "turns"), json!([[2], [3]]));
    assert_eq!(receipts[0]["contextBefore"]["tokens"], context["tokens"]);
    assert_eq!(receipts[0]["context"]["tokens"], read_context(&home)["tokens"]);
    assert_eq!(receipts[0]["context"]["percent"], 37);
    let undo = home.run_command("dsh-restore --last").assert_failure(0, "threshold of 8000 tokens");
    assert_eq!(undo.parse_stdout_records().last().unwrap()["context"]["tokens"], context["tokens"]);
    assert_eq!(home.read_surface_seqs("s"), surface_seqs);
    let text = home.run_command("dsh-tombstone s --target 40% --text").expect_text();
    assert!(text.contains("s: hid 2 tool calls of turns 2-3,"), "{text}");
    assert!(text.contains("(87%) to ") && text.ends_with("(37%).\n"), "{text}");
}

#[test]
fn target_hides_superseded_calls_first() {
    let home = store_with_distinct_calls(&build_large_session(), &[2, 3]);
    let receipts = home.run_command("dsh-tombstone s --target 80%");
    assert_eq!(receipts.get_field_values("turns"), json!([[4]]));
}

#[test]
fn unreachable_target_reports_lowest_size_and_changes_nothing() {
    let home = Home::from_sessions(&[build_large_session(), Session::build_plain("plain")]);
    assert_eq!(read_context(&home)["minPercent"], 18);
    home.assert_refused("", "dsh-tombstone s --target 17%", 1, "lowest reachable size is 18%");
    home.assert_refused("", "dsh-tombstone plain --target 16%", 1, "no context window");
    for size in ["101%", "1e3", "k", "nan%"] {
        home.assert_refused("", &format!("dsh-tombstone s --target {size}"), 2, "invalid size");
    }
    home.assert_refused("", "dsh-tombstone s -t 2 --keep-last 1", 2, "requires --target");
    assert_eq!(home.run_command("dsh-tombstone s -n --target 18%").expect_records().len(), 3);
    assert_eq!(
        home.run_command("dsh-tombstone s --target 5% --keep-last 0").expect_records().len(),
        4
    );
}

#[test]
fn meter_is_exact_after_restoring_turns_that_last_request_lacked() {
    let session = build_large_session();
    let hidden_range = 3..session.surface.len() - 2;
    let session = session.add_foreign_tombstone(hidden_range).begin_turn("more");
    let usage = json!({"inputTokens": 500, "outputTokens": 9, "totalTokens": 509});
    let source =
        json!({"kind": "model", "provider": "deepseek-official", "model": "deepseek-v4-flash"});
    let message = json!({"role": "assistant", "content": [{"type": "text", "text": "ok"}], "source": source, "id": "reply"});
    let stream = json!([{"type": "chunk", "time": 1, "chunk": {"type": "usage", "usage": usage}}]);
    let reply = json!({"turn": 7, "step": 1, "message": message, "usage": usage, "stream": stream});
    let session = session
        .add_event_with_fields("assistant/message", reply, json!({"surfaceOp": "append"}))
        .end_turn(json!({"kind": "completed"}));
    let home = Home::from_sessions(&[session]);
    let compute_offset =
        || read_context(&home)["tokens"].as_i64().unwrap() - home.count_tokens("s");
    let expected_offset = compute_offset();
    for command in [
        "dsh-restore s -t 3",
        "dsh-restore s -t 2-5",
        "dsh-tombstone s -t 2-4",
        "dsh-restore s -t 3",
        "dsh-restore --last",
    ] {
        assert!(!home.run_command(command).expect_records().is_empty());
        assert_eq!(compute_offset(), expected_offset, "{command}");
    }
    assert_eq!(home.run_command("dsh-turns s -t 7").expect_record()["usage"]["inputTokens"], 500);
}

#[test]
fn turn_actions_are_exactly_the_edits_that_succeed() {
    // The summary ends after the prompt of turn 3.
    let session = build_large_session().add_foreign_tombstone(4..6).add_compaction(1..7);
    let home = Home::from_sessions(&[session]);
    let turn = home.run_command("dsh-turns s -t 3").expect_record();
    let fields = ["promptState", "answerState", "visibleCalls", "summaryTurns", "actions"];
    assert_eq!(
        json!(fields.map(|field| &turn[field])),
        json!(["compacted", "visible", 1, "1-3", ["hide-work", "hide-with-summary"]])
    );
    home.run_command("dsh-tombstone s -t 4 --work").assert_success();
    let hidden_tokens =
        home.run_command("dsh-turns s -t 4").expect_record()["hiddenTokens"].clone();
    assert_eq!(hidden_tokens, 2027);
    let commands = [
        ("hide", "dsh-tombstone s -n -t"),
        ("hide-work", "dsh-tombstone s -n --work -t"),
        ("truncate", "dsh-tombstone s -n --from"),
        ("restore", "dsh-restore s -n -t"),
    ];
    for turn in home.run_command("dsh-turns s").expect_records() {
        for (action, command) in commands {
            let result = home.run_command(&format!("{command} {}", turn["turn"]));
            let succeeds =
                result.get_exit_code() == Some(0) && !result.parse_stdout_records().is_empty();
            assert_eq!(
                turn["actions"].as_array().unwrap().contains(&json!(action)),
                succeeds,
                "{action}: {turn}"
            );
        }
    }
}

#[test]
fn steps_report_failed_commands_and_preview_largest_call() {
    let session = start_session()
        .add_tool_turn("run", &["short", "a longer output\n[exit code: 2]"], "failed")
        .add_tool_turn("read", &["the text says [exit code: 2]"], "done");
    let (home, mut log) = (Home::new(), session.format_log());
    for prefix in [r#""id":"call-2-1-1""#, r#""callId":"call-2-1-1""#] {
        let call = format!(r#"{prefix},"name":"bash","arguments":"{{\"command\": \""#);
        log = log.replace(&format!("{call}ls"), &format!("{call}make"));
    }
    home.store_log(&session, &encode_log_text(&log));
    let mut calls = home.run_command("dsh-steps s").expect_records();
    calls.retain(|step| step["what"] == "call");
    assert_eq!(get_field_values(&calls, "isError"), json!([true, false]));
    assert_eq!(calls[0]["preview"], "command: make description: list");
    home.run_command("dsh-tombstone s -t 2 --work").assert_success();
    let deletion = home.run_command("dsh-trace s").expect_record();
    assert_eq!(deletion["preview"], "bash: command: make description: list");
}

#[test]
fn match_records_hide_their_steps_regardless_of_size() {
    let home = Home::with_plain_session();
    let receipts =
        home.run_command("dsh-grep -e prompt-1 -e output-2 plain | dsh-tombstone --stdin");
    assert_eq!(receipts.get_field_values("calls"), json!([0, 1]));
}

//! dsh-cat-log, dsh-turns and dsh-trace.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use serde_json::{Value, json};

use crate::support::{Home, LONE_SURROGATE, Session, encode_frame, get_field_values, split_frames};

/// Returns the log of `session` in each container layout that DSH loads.
pub fn encode_container_variants(session: &Session) -> Vec<Vec<u8>> {
    let text = session.format_log();
    let (header, body) = text.as_bytes().split_at(text.find('\n').unwrap() + 1);
    let encode_in_chunks = |chunk_bytes| {
        [
            encode_frame(header),
            body.chunks(chunk_bytes).flat_map(encode_frame).collect(),
            encode_frame(b""),
        ]
        .concat()
    };
    vec![
        session.encode_log(),
        encode_in_chunks(usize::MAX),
        encode_in_chunks(97),
        text.into_bytes(),
    ]
}

fn sort_json_keys(text: &str) -> String {
    let sort_line_keys = |line| {
        let mut event: Value = serde_json::from_str(line).unwrap();
        event.sort_all_objects();
        format!("{event}\n")
    };
    text.lines().map(sort_line_keys).collect()
}

#[test]
fn readers_print_same_output_for_every_container() {
    let session = Session::build_plain("plain").add_catalog_row("a").add_foreign_tombstone(3..7);
    let mut outputs = Vec::new();
    for log_bytes in encode_container_variants(&session) {
        let home = Home::new();
        home.store_log(&session, &log_bytes);
        assert_eq!(home.run_command("dsh-cat-log plain").expect_text(), session.format_log());
        assert_eq!(
            home.run_with_stdin(&log_bytes, "dsh-cat-log").expect_text(),
            session.format_log()
        );
        let mut records = ["turns", "find-catalog", "trace --full"]
            .map(|command| home.run_command(&format!("dsh-{command} plain")).expect_records())
            .concat();
        records.iter_mut().for_each(|record| (record["log"], record["home"]) = Default::default());
        outputs.push((records, home.read_surface_seqs("plain")));
    }
    assert_eq!(outputs[0].0.len(), 7);
    assert!(outputs.iter().all(|output| *output == outputs[0]));
}

#[test]
fn readers_preserve_order_when_log_exceeds_buffers() {
    let mut session = Session::new("big");
    let mut rng = fastrand::Rng::with_seed(1);
    for turn in 0..60 {
        let output: String =
            (0..if turn == 30 { 6_000_000 } else { 40_000 }).map(|_| rng.lowercase()).collect();
        session = session.add_tool_turn(&format!("prompt {turn}"), &[&output], "done");
    }
    let text = session.format_log();
    let (header, body) = text.split_at(text.find('\n').unwrap() + 1);
    for log_bytes in [
        session.encode_log(),
        [encode_frame(header.as_bytes()), encode_frame(body.as_bytes())].concat(),
    ] {
        let home = Home::new();
        home.store_log(&session, &log_bytes);
        assert!(home.run_command("dsh-cat-log big").expect_text() == text);
        assert_eq!(
            home.read_surface_seqs("big"),
            session.get_surface_seqs(0..session.surface.len())
        );
        assert_eq!(
            home.count_tokens("big") as u64,
            session.surface[1..].iter().map(|node| node.1).sum::<u64>()
        );
    }
}

#[test]
fn turns_prints_documented_fields() {
    let home = Home::with_plain_session();
    let turns = home.run_command("dsh-turns plain").expect_records();
    let expected = json!({
        "kind": "turn", "session": "plain", "log": home.find_log_path("plain"), "turn": 2, "startSeq": 12, "endSeq": 23,
        "time": 1_767_225_608_400_u64, "end": "completed", "state": "visible", "tokens": 52, "toolCalls": 1,
        "prompt": "prompt-2 list files", "home": home.path, "error": null, "workTokens": 16,
        "hiddenCalls": 0, "restorable": false, "visibleTokens": 52, "hiddenTokens": 0, "visibleCalls": 1,
        "compactedCalls": 0, "promptState": "visible", "answerState": "visible", "summaryTurns": null,
        "actions": ["hide", "hide-work", "truncate"], "inherited": false,
        "usage": {"inputTokens": 0, "outputTokens": 0, "cacheReadTokens": 0, "cacheWriteTokens": 0},
    });
    assert_eq!(turns[1], expected);
    assert_eq!(get_field_values(&turns, "toolCalls"), json!([0, 1, 2, 0, 1]));
    assert_eq!(turns[3]["end"], "error");
    assert_eq!(
        home.run_command("dsh-cat-log plain | dsh-turns -t 2").expect_record()["log"],
        Value::Null
    );
}

#[test]
fn turns_selects_by_list_pattern_or_message_id() {
    let home = Home::with_plain_session();
    let select_turns =
        |flags| home.run_command(&format!("dsh-turns plain {flags}")).get_field_values("turn");
    assert_eq!(select_turns("-t 1，3~4"), json!([1, 3, 4]));
    assert_eq!(select_turns("-t last -t 2"), json!([2, 5]));
    assert_eq!(select_turns("-t 4-"), json!([4, 5]));
    home.assert_refused("", "dsh-turns plain -t 9", 1, "turn 9 does not exist");
    assert_eq!(select_turns("--grep \"quoted\""), json!([3]));
    assert_eq!(select_turns("--grep OUTPUT-2"), json!([]));
    assert_eq!(select_turns("--grep OUTPUT-2 -i"), json!([2]));
    assert_eq!(select_turns("--message m11"), json!([2]));
    for invalid_list in ["0", "3-2", "x", "1,,2", "-1"] {
        home.run_command(&format!("dsh-turns plain --turn={invalid_list}"))
            .assert_failure(2, "invalid turn list");
    }
}

#[test]
fn turns_attributes_replacements_to_replaced_turns() {
    let pruned_session = Session::build_plain("s")
        .begin_turn("prompt-6")
        .prune_last_tool_result()
        .finish_turn_with_answer("answer-6");
    let session = pruned_session.add_compaction(1..8).begin_turn("open").add_tool_calls(1);
    let home = Home::from_sessions(std::slice::from_ref(&session));
    let turns = home.run_command("dsh-turns s").expect_records();
    let expected_states =
        ["compacted", "compacted", "partly-compacted", "visible", "visible", "visible", "visible"];
    assert_eq!(get_field_values(&turns, "state"), json!(expected_states));
    assert_eq!(
        (&turns[0]["tokens"], &turns[1]["tokens"]),
        (&json!(session.surface[1].1), &json!(0))
    );
    assert_eq!((&turns[6]["end"], &turns[6]["endSeq"]), (&Value::Null, &Value::Null));
    assert_eq!(home.read_surface_seqs("s"), session.get_surface_seqs(0..session.surface.len()));
    assert_eq!(home.run_command("dsh-trace s").expect_records().len(), 0);
    let compaction = home.run_command("dsh-trace s --compactions").expect_record();
    assert_eq!(
        (&compaction["action"], &compaction["turns"]),
        (&json!("compact"), &json!([1, 2, 3]))
    );
}

#[test]
fn cat_log_filters_lines_and_keeps_header() {
    let home = Home::with_plain_session();
    let list_event_types =
        |flags| home.run_command(&format!("dsh-cat-log plain {flags}")).get_field_values("type");
    assert_eq!(
        list_event_types("--type tool/* -t 2"),
        json!(["session", "tool/call", "tool/result"])
    );
    assert_eq!(
        list_event_types("--type turn/* --type session/title -t 1"),
        json!(["session", "turn/start", "session/title", "turn/end"])
    );
    assert_eq!(list_event_types("--surface -t 4"), json!(["session", "user/message"]));
    assert_eq!(
        home.run_command("dsh-cat-log plain -t 2,last").expect_text(),
        home.run_command("dsh-cat-log plain -t 2,5").expect_text()
    );
    let transcript = home.run_command("dsh-cat-log plain -t 3 --text").expect_text();
    assert!(
        transcript.contains("  output-3b \"quoted\"\n  line\n") && !transcript.contains("prompt-2")
    );
    assert_eq!(
        home.run_command("dsh-cat-log plain -t 3 | dsh-cat-log --text").expect_text(),
        transcript
    );
}

#[test]
fn text_output_escapes_control_characters() {
    let home = Home::with_plain_session();
    home.run_command("dsh-tombstone plain -t 5").assert_success();
    for command_line in
        ["dsh-turns plain", "dsh-cat-log plain", "dsh-trace plain", "dsh-trace plain --full"]
    {
        let text = home.run_command(&format!("{command_line} --text")).expect_text();
        assert!(text.contains(r"\u001b[31mred \u009b2J"), "{text}");
        assert!(!text.contains(|character: char| character.is_control() && character != '\n'));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn readers_print_escaped_tables_and_skip_stdin_on_terminal() {
    let home = Home::with_plain_session();
    let run_in_terminal = |command_line: &str| {
        crate::support::CommandResult::from_command(
            home.build_program_command("script").args(["-qec", command_line, "/dev/null"]),
            b"",
        )
    };
    assert!(run_in_terminal("dsh-turns plain").expect_text().starts_with("TURN  STATE"));
    assert!(run_in_terminal("dsh-cat-log plain").expect_text().contains("=== turn 5 ==="));
    assert!(run_in_terminal("dsh-cat-log plain --json").expect_text().contains(r"red \u009b2J"));
    let no_args_result = run_in_terminal("dsh-turns");
    assert!(
        no_args_result.get_exit_code() == Some(2)
            && no_args_result.get_stdout_text().contains("usage: dsh-turns")
    );
}

#[test]
fn readers_accept_crlf_bom_utf16_and_reformatted_logs() {
    let session = Session::build_plain("plain").add_catalog_row("a").add_foreign_tombstone(3..7);
    let (home, canonical_text) = (Home::new(), session.format_log());
    let crlf_text = canonical_text.replace('\n', "\r\n");
    let utf16_bytes =
        format!("\u{feff}{crlf_text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        crlf_text,
        format!("\u{feff}{canonical_text}"),
        canonical_text.replace('\n', "\n\n"),
        canonical_text.trim_end().into(),
        sort_json_keys(&canonical_text),
    ];
    for variant_bytes in texts.map(String::into_bytes).into_iter().chain([utf16_bytes]) {
        fs::write(home.temp_directory.path().join("saved.jsonl"), &variant_bytes).unwrap();
        for command_line in [
            "dsh-turns",
            "dsh-find-catalog",
            "dsh-trace --full",
            "dsh-fsck",
            "dsh-tombstone -t 3 | dsh-turns",
        ] {
            assert_eq!(
                home.run_with_stdin(&variant_bytes, command_line).expect_records(),
                home.run_with_stdin(&canonical_text, command_line).expect_records(),
                "{command_line}"
            );
        }
        assert_eq!(
            home.run_command("dsh-turns saved.jsonl").get_field_values("tokens"),
            home.run_with_stdin(&canonical_text, "dsh-turns").get_field_values("tokens")
        );
    }
    let pretty_header = format!("{:#}\n", session.header);
    home.run_with_stdin(&pretty_header, "dsh-turns").assert_failure(1, "jq -c");
    home.run_with_stdin(&pretty_header, "dsh-tombstone -t 1").assert_failure(1, "jq -c");
}

#[test]
fn readers_continue_after_unsupported_log() {
    let sessions = [
        Session::build_plain("a"),
        Session::build_plain("b").set_version(5),
        Session::new("c").add_text_turn("hi", "ho"),
    ];
    let home = Home::from_sessions(&sessions);
    let stream = sessions.iter().flat_map(Session::encode_log).collect::<Vec<_>>();
    for result in [
        home.run_command("dsh-turns --all -t 1"),
        home.run_command("dsh-turns a b c -t 1"),
        home.run_with_stdin(stream, "dsh-turns -t 1"),
    ] {
        assert_eq!(
            get_field_values(
                &result.assert_failure(1, "upgrade").parse_stdout_records(),
                "session"
            ),
            json!(["a", "c"])
        );
    }
    home.run_command("dsh-cat-log b").assert_failure(1, "upgrade").0.stdout("");
}

#[test]
fn cat_log_prints_valid_prefix_then_reports_corruption() {
    let session = Session::build_plain("s");
    let (home, log_bytes) = (Home::new(), session.encode_log());
    let store_and_read =
        |bytes: &[u8]| (home.store_log(&session, bytes), home.run_command("dsh-cat-log s")).1;

    assert_eq!(
        store_and_read(&log_bytes[..log_bytes.len() - 2])
            .assert_failure(0, "unfinished")
            .get_stdout_text(),
        session.format_log()
    );
    assert_eq!(
        store_and_read(&[&log_bytes[..], b"ab"].concat())
            .assert_failure(0, "unfinished")
            .get_stdout_text(),
        session.format_log()
    );
    assert_eq!(
        store_and_read(&[&log_bytes[..], &[0; 200_000]].concat())
            .assert_failure(1, "zero bytes")
            .get_stdout_text(),
        session.format_log()
    );

    let mut log_frames = split_frames(&log_bytes);
    *log_frames[3].last_mut().unwrap() ^= 1;
    let valid_prefix = log_frames[..3].concat();
    let result = store_and_read(&log_frames.concat())
        .assert_failure(1, &format!("byte {} is damaged", valid_prefix.len()));
    assert_eq!(result.get_stdout_text().as_bytes(), zstd::decode_all(&valid_prefix[..]).unwrap());
}

#[test]
fn lone_surrogates_are_counted_preserved_and_printed_as_valid_json() {
    let session = Session::new("s").add_tool_turn(
        &format!("half {LONE_SURROGATE} pair"),
        &[&format!("{LONE_SURROGATE}{LONE_SURROGATE}")],
        "ok",
    );
    let home = Home::from_sessions(std::slice::from_ref(&session));
    assert_eq!(home.run_command("dsh-turns s").expect_record()["prompt"], "half \u{fffd} pair");
    assert_eq!(
        home.count_tokens("s") as u64,
        session.surface[1..].iter().map(|node| node.1).sum::<u64>()
    );
    home.run_command("dsh-tombstone s -t 1").assert_success();
    assert_eq!(
        home.run_command("dsh-trace s --full").expect_record()["events"][0]["data"]["content"][0]["text"],
        "half \u{fffd} pair"
    );
    assert!(home.read_log_text("s").starts_with(&session.format_log()));
}

#[test]
fn readers_accept_v0_log_with_packed_chunks() {
    let mut session = Session::new("old").set_version(0).begin_turn("prompt-1");
    let packed_line = json!({"type": "text-chunks", "seq0": session.next_seq, "time0": 1, "data": {"turn": 1, "step": 1, "index": 0, "dt": [1, 1], "texts": ["a", "b", "c"]}});
    session.next_seq += 3;
    let session = session
        .add_line(&packed_line.to_string())
        .finish_turn_with_answer("abc")
        .add_tool_turn("prompt-2", &["output"], "done");
    let source = json!({"kind": "plugin", "plugin": "dsh-delete-turn"});
    let session =
        session.add_replacement(0..2, "user/message", json!({"content": [], "source": source}));
    let home = Home::from_sessions(&[session]);
    assert_eq!(home.read_turn_states("old"), json!(["hidden", "visible"]));
    assert_eq!(home.run_command("dsh-trace old").expect_record()["producer"], "dsh-delete-turn");

    home.assert_refused("", "dsh-tombstone old -t 2", 1, "open it once in a current DSH");
}

#[test]
fn trace_resolves_nested_tombstones() {
    let plain_session = Session::build_plain("s");
    let removed_seqs = plain_session.get_surface_seqs(3..7);
    let session = plain_session.add_foreign_tombstone(3..7).add_foreign_tombstone(3..4);
    let home = Home::from_sessions(std::slice::from_ref(&session));
    let deletion = home.run_command("dsh-trace s --full").expect_record();
    assert_eq!(deletion["seq"], session.next_seq - 1);
    assert_eq!((&deletion["turns"], &deletion["removed"]), (&json!([2]), &json!(removed_seqs)));
    assert_eq!(
        (&deletion["producer"], &deletion["preview"]),
        (&json!("session-tools"), &json!("prompt-2 list files"))
    );
    assert_eq!(
        get_field_values(deletion["events"].as_array().unwrap(), "seq"),
        json!(removed_seqs)
    );
    let count_deletions =
        |flags| home.run_command(&format!("dsh-trace --all {flags}")).expect_records().len();
    assert_eq!(
        ["--grep output-2", "--grep output-3", "-t 2", "-t 3"].map(count_deletions),
        [1, 0, 1, 0]
    );
}

#[test]
fn cat_log_exits_silently_on_broken_pipe() {
    let home =
        Home::from_sessions(&[Session::new("s").add_text_turn(&"long ".repeat(1_000_000), "ok")]);
    let mut process = home
        .build_command("dsh-cat-log s")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    drop(process.stdout.take());
    let output = process.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn follow_prints_each_event_once_across_torn_writes_and_rewrites() {
    let session = Session::build_plain("s").add_catalog_row("a");
    let home = Home::from_sessions(std::slice::from_ref(&session));
    let mut process =
        home.build_command("dsh-cat-log s -f").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines =
        BufReader::new(process.stdout.take().unwrap()).lines().map(|line| line.unwrap() + "\n");
    let mut assert_next_output = |text: &str| {
        assert_eq!(lines.by_ref().take(text.lines().count()).collect::<String>(), text)
    };
    assert_next_output(&session.format_log());

    let extended_session = session.clone().add_event("plan/mode", json!({"active": true}));
    let appended_text = &extended_session.format_log()[session.format_log().len()..];
    let mut log_file = fs::File::options().append(true).open(home.find_log_path("s")).unwrap();
    let appended_frame = encode_frame(appended_text.as_bytes());
    log_file.write_all(&appended_frame[..appended_frame.len() - 1]).unwrap();
    assert_next_output(appended_text);
    log_file.write_all(&appended_frame[appended_frame.len() - 1..]).unwrap();
    drop(log_file);

    home.run_command("dsh-retire s --child a").assert_success();
    let length_before = home.read_log_text("s").len();
    home.run_command("dsh-tombstone s -t 1").assert_success();
    assert_next_output(&home.read_log_text("s")[length_before..]);
    process.kill().unwrap();
    process.wait().unwrap();
}

#[test]
fn readers_count_and_print_multi_megabyte_line() {
    let output = "字😀 plain text\n".repeat(200_000);
    let session = Session::new("s").add_tool_turn("one", &[&output], "ok").add_tool_turn(
        "two",
        &[&output],
        "ok",
    );
    let home = Home::from_sessions(std::slice::from_ref(&session));
    assert!(home.run_command("dsh-cat-log s").expect_text() == session.format_log());
    assert_eq!(
        home.count_tokens("s") as u64,
        session.surface[1..].iter().map(|node| node.1).sum::<u64>()
    );
}

//! dsh-grep, transcript output and Markdown export.

mod flags;
mod hidden_text;
mod secrets;

use pulldown_cmark::{Event, HeadingLevel, Options, Parser, Tag};
use serde_json::json;

use crate::support::{CommandResult, Home, Session};

fn create_home() -> Home {
    let tool_call_content = json!([{"type": "tool-call", "id": "c", "name": "bash", "arguments": r#"{"command":"curl -H \"Authorization: 密钥\""}"#}]);
    let session = Session::new("talk")
        .add_text_turn("ΟΔΟΣΤΡΩΜΑ\nsecond line", "死锁 deadlock")
        .add_text_turn("```\n<b>open", "fence");
    Home::from_sessions(&[
        session.add_compaction(1..3).begin_turn("call").add_reply(tool_call_content),
        Session::build_plain("plain"),
    ])
}

#[test]
fn grep_matches_decoded_text() {
    let home = create_home();
    let grep_lines = |args: &[&str]| {
        CommandResult::from_command(home.build_command("dsh-grep --all").args(args), b"")
            .get_field_values("line")
    };
    assert_eq!(
        grep_lines(&["-F", "-e", r#"-H "Authorization: 密"#]),
        json!([r#"bash command: curl -H "Authorization: 密钥""#])
    );
    assert_eq!(grep_lines(&["-i", "οδος", "--role", "user"]), json!(["ΟΔΟΣΤΡΩΜΑ"]));
    assert_eq!(grep_lines(&["^second|the summ"]).as_array().unwrap().len(), 3);
    assert_eq!(home.run_command("dsh-grep 死. --all").expect_record()["state"], "compacted");
    assert_eq!(
        home.run_command("dsh-turns plain --grep prompt-1 --grep 试试").get_field_values("turn"),
        json!([1, 3])
    );
}

#[test]
fn grep_uses_standard_grep_exit_codes() {
    let home = create_home();
    home.assert_refused("", "dsh-grep nowhere --all", 1, "");
    home.assert_refused("", "dsh-grep ( --all", 2, "invalid regular expression");
    home.assert_refused("", "dsh-grep a nobody", 2, "nobody");
}

#[test]
fn grep_records_are_valid_reader_input() {
    let home = create_home();
    assert_eq!(
        home.run_command("dsh-grep -l deadlock --all | dsh-turns --stdin").get_field_values("turn"),
        json!([1, 2, 3])
    );
    let transcript =
        home.run_command("dsh-grep deadlock --all | dsh-cat-log --stdin --markdown").expect_text();
    assert!(transcript.contains("死锁 deadlock") && !transcript.contains("fence"));
}

#[test]
fn markdown_includes_conversation_and_omits_hidden_turns() {
    let home = create_home();
    home.run_command("dsh-tombstone plain -t 1-2").assert_success();
    let export_text = home.run_command("dsh-cat-log plain --markdown").expect_text();
    assert!(
        export_text.contains("answer-3")
            && !["prompt-1", "prompt-2", "coding agent", "output-3a", "\u{1b}"]
                .iter()
                .any(|excluded_text| export_text.contains(excluded_text)),
        "{export_text}"
    );
    assert!(export_text.contains("## Turn 1 (hidden)\n\n## Turn 2 (hidden)\n\n## Turn 3\n"));
    assert!(
        home.run_command("dsh-cat-log plain --markdown --full").expect_text().contains("output-3a")
    );
    let markdown = home.run_command("dsh-cat-log talk --markdown").expect_text();
    let parse_markdown = || Parser::new(&markdown);
    assert!(!parse_markdown().any(|event| matches!(event, Event::Html(_) | Event::InlineHtml(_))));
    let headings = parse_markdown().filter(|event| {
        matches!(event, Event::Start(Tag::Heading { level: HeadingLevel::H2, .. }))
    });
    assert_eq!(headings.count(), 3, "{markdown}");
}

#[test]
fn markdown_turns_active_content_into_text_and_preserves_code() {
    let messages = [
        "| a | b |\n|---|---|\n| `x | <img src=x onerror=y> ` |",
        "![pixel](https://example.test/p.png) [a](javascript:alert(1)) [b]( JAVAscript:x) <javascript:x>",
        "[name]: javascript:x\n\n[name] ![name] [c](java&#115;cript:x)",
        "<div>\n`<b>`\n</div>\n\n`Vec<u8>` [docs](https://example.test)\n```\n<i>![x](y)\n```",
    ];
    let session =
        messages.iter().fold(Session::new("s"), |session, text| session.add_text_turn(text, "ok"));
    let markdown =
        Home::from_sessions(&[session]).run_command("dsh-cat-log s --markdown").expect_text();
    for event in [Options::empty(), Options::all()]
        .into_iter()
        .flat_map(|options| Parser::new_ext(&markdown, options))
    {
        match event {
            Event::Html(_) | Event::InlineHtml(_) | Event::Start(Tag::Image { .. }) => {
                panic!("{markdown}")
            }
            Event::Start(Tag::Link { dest_url, .. }) => {
                assert!(dest_url.starts_with("https://"), "{markdown}")
            }
            _ => {}
        }
    }
    for expected in
        ["`Vec<u8>` [docs](https://example.test)", "> <i>![x](y)", "Date: 2026-01-01. Project: /"]
    {
        assert!(markdown.contains(expected), "{markdown}");
    }
}

#[test]
fn trace_grep_ignores_ids_and_tables_fit_80_columns() {
    let long_id = "session-3f59c2e1-0000-4000-8000-000000000000";
    let home = Home::from_sessions(&[Session::build_plain(long_id)
        .add_text_turn(&"很长的 prompt ".repeat(30), "ok")
        .add_catalog_row("a")
        .add_foreign_tombstone(3..7)]);
    assert_eq!(home.run_command("dsh-trace --all --grep session").expect_text(), "");
    for table_command in
        ["ls-sessions", "turns --all", "steps --all", "trace --all", "find-catalog --all"]
    {
        let text = home.run_command(&format!("dsh-{table_command} --text")).expect_text();
        assert!(text.contains("3f59c2e1") && !text.contains("0000"), "{text}");
        assert!(
            text.lines().all(|line| unicode_width::UnicodeWidthStr::width(line) <= 80),
            "{text}"
        );
    }
}

#[test]
fn usage_errors_suggest_flag_and_dot_selects_session_of_cwd() {
    let home = create_home();
    home.assert_refused("", "dsh-tombstone plain --trun 3", 2, "--turn");
    home.assert_refused("", "dsh-tombstone plain 3", 2, "-t");
    let mut session = Session::new("here");
    session.header["cwd"] = json!(dunce::canonicalize(home.temp_directory.path()).unwrap());
    let session = session.add_text_turn("a", "b");
    home.store_log(&session, &session.encode_log());
    assert_eq!(home.run_command("dsh-turns .").expect_record()["session"], "here");
}

#[test]
fn grep_reads_flat_v0_tool_results() {
    let legacy_session =
        Session::new("old").set_version(0).add_tool_turn("ask", &["printed"], "answered");
    let flatten_tool_result = |event: &mut serde_json::Value| {
        let message = event["data"].as_object_mut().unwrap().remove("message").unwrap();
        event["data"]["callId"] = message["source"]["callId"].clone();
        event["data"]["content"] = message["content"][0]["content"].clone();
        event["data"]["isError"] = false.into();
    };
    let home = Home::new();
    home.store_log(
        &legacy_session,
        &legacy_session.encode_mutated_log("tool/result", flatten_tool_result),
    );
    assert_eq!(home.run_command("dsh-grep printed old").expect_record()["role"], "tool");
}

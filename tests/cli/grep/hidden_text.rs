//! No reader shows hidden text to the agent, unless it passes `--include-hidden`.

use serde_json::json;

use crate::support::{CommandResult, Home, Session};

#[test]
fn readers_omit_hidden_text_when_run_by_agent() {
    let source = json!({"kind": "user", "producer": "session-tools", "preview": "CANARY prompt"});
    let tombstone = json!({"id": "t", "role": "user", "content": [{"type": "text", "text": "[deleted]"}], "source": source});
    let session = Session::new("s")
        .begin_turn("CANARY prompt")
        .add_tool_step(&["CANARY output"])
        .add_catalog_row("child")
        .add_event("todo/write", json!({"todos": [{"content": "CANARY", "status": "pending"}]}))
        .end_turn(json!({"kind": "error", "error": {"message": "CANARY", "code": "FAILED"}}))
        .add_text_turn("visible prompt", "visible answer")
        .add_replacement(1..4, "user/message", tombstone);
    let home = Home::from_sessions(&[session]);
    let session_record = home.run_command("dsh-ls-sessions").expect_bytes();
    let run_as_agent = |command_line: &str| {
        let mut command = home.build_command(&format!("dsh-{command_line}"));
        CommandResult::from_command(command.env("DSH_SESSION_ID", "s"), &session_record)
            .expect_text()
    };
    let readers = [
        "turns",
        "steps",
        "trace --full",
        "grep -C9 prompt",
        "grep -l prompt",
        "cat-log -t 1",
        "cat-log --type *",
        "cat-log --surface",
        "cat-log --markdown --full",
    ];
    for reader in readers {
        for selection in ["@", "s", "--all", "--stdin"] {
            for format in ["--json", "--text"] {
                let output = run_as_agent(&format!("{reader} {selection} {format}"));
                assert!(
                    !output.is_empty() && !output.contains("CANARY"),
                    "{reader} {selection}: {output}"
                );
            }
        }
    }
    assert!(!run_as_agent("find-catalog @").contains("label of child"));
    assert!(run_as_agent("find-catalog @ --include-hidden").contains("label of child"));
    let transcript = run_as_agent("cat-log @ --text");
    assert!(transcript.contains("=== turn 1 (hidden) ===") && !transcript.contains("CANARY"));
    assert!(run_as_agent("cat-log @ --type *").contains("visible answer"));
    assert_eq!(run_as_agent("cat-log @"), home.read_log_text("s"));
    for reader in
        ["turns", "steps", "trace", "grep prompt", "cat-log -t 1 --text", "cat-log --markdown"]
    {
        assert!(
            run_as_agent(&format!("{reader} @ --include-hidden")).contains("CANARY prompt"),
            "{reader}"
        );
    }
}

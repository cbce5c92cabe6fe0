//! DSH continues an erased session, and its next request is valid and lacks the erased text.

use serde_json::{Value, json};

use crate::{
    dsh::{self, HostSession},
    support::{CommandResult, Home},
};

const CANARY: &str = "canary-7f3a9c51e2d8";

/// Returns the request that follows a tool call whose reasoning had a secret erased from it.
fn read_request_after_erase(api: &str) -> Value {
    let home = Home::new();
    let run_turn = |prompt: &str| {
        let mut command = home
            .build_program_command(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host/openai-host"));
        command.arg(api).arg(&home.path).args(["s", prompt]);
        let result = CommandResult::from_command(&mut command, b"").expect_record();
        assert_eq!(result["finish"], "completed", "{result}");
        result["request"].clone()
    };
    assert!(run_turn(CANARY).to_string().contains(&format!("THINKING {CANARY}")));
    home.run_with_stdin(CANARY, "dsh-erase --secrets - --yes").assert_success();
    let request = run_turn("continue");
    assert!(!request.to_string().contains(CANARY));
    request
}

#[test]
#[ignore = "runs the real DSH"]
fn responses_request_keeps_reasoning_item_before_its_call() {
    let request = read_request_after_erase("openai-responses");
    let items = request["input"].as_array().unwrap();
    let call_index = items.iter().position(|item| item["id"] == "fc_1").unwrap();
    let summary = json!([{"type": "summary_text", "text": "THINKING [erased]"}]);
    assert_eq!(
        items[call_index - 1],
        json!({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "opaque"})
    );
}

#[test]
#[ignore = "runs the real DSH"]
fn completions_request_keeps_reasoning_content_with_tool_calls() {
    let request = read_request_after_erase("openai-completions");
    let mut messages = request["messages"].as_array().unwrap().iter();
    let reply = messages.find(|message| message["tool_calls"].is_array()).unwrap();
    assert_eq!(reply["reasoning_content"], "THINKING [erased]");
}

#[test]
#[ignore = "runs the real DSH"]
fn erased_turn_leaves_no_text_in_later_job_and_subagent_notices() {
    let home = Home::new();
    let command = format!("sleep 1; echo {CANARY}");
    let job = json!({"command": command, "description": CANARY, "run_in_background": true});
    let todos = json!({"todos": [{"content": CANARY, "status": "pending"}]});
    let subagent_call = dsh::format_subagent_call("subagent", CANARY, CANARY);
    let mut session = HostSession::open_session(&home, "s");
    session.send_prompt(&format!(
        "turn-1\n!tool bash {job}\n!tool todo_write {todos}\n!tool {subagent_call}"
    ));
    session.send_prompt("/wait");
    session.send_prompt(&format!("later-turn\n!tool {}", dsh::format_bash_call("sleep 2")));
    drop(session);
    assert!(home.read_log_text("s").contains("tool-jobs"));
    home.run_command("dsh-erase s -t 1 --yes").assert_success();
    let log_text = home.read_log_text("s");
    assert_eq!(log_text.lines().find(|line| line.contains(CANARY)), None);
    let metered_tokens = &dsh::assert_sessions_load(&home)["s"]["messageTokens"];
    assert_eq!(*metered_tokens, home.count_tokens("s"));
    let request = dsh::read_next_request(&home, "s");
    assert!(request.contains("later-turn") && !request.contains(CANARY));
}

//! Erasing a turn redacts every string of its events and of their later copies.

use serde_json::{Value, json};

use crate::support::{Home, Session};

const JOB_ID: &str = "bash-0123456789abcdef";

fn add_plugin_event(session: Session, event_type: &str, data: Value) -> Session {
    session.add_event_with_fields(event_type, data, json!({"ignorable": true}))
}

fn build_goal_change(operation: &str, objective: &str) -> Value {
    json!({"kind": "goal/change", "operation": operation, "goal": {"id": "goal-1", "objective": objective, "phase": "active"}})
}

#[test]
fn erase_redacts_unknown_fields_opening_command_and_later_references() {
    let prompt =
        "CANARY is the subject of this prompt, which a plugin copies in part, much later on";
    let job = json!({"jobId": JOB_ID, "kind": "bash", "label": "echo CANARY"});
    let command = |id: &str, args: &str| json!({"commandId": id, "name": "plan", "args": args, "source": {"kind": "user"}});
    let session = Session::new("s")
        .add_event("command/run", command("c0", "kept-command"))
        .add_event("command/done", json!({"commandId": "c0", "kind": "success"}))
        .add_event("command/run", command("c1", prompt))
        .begin_turn(prompt)
        .add_event("command/done", json!({"commandId": "c1", "kind": "success", "text": "CANARY"}))
        .add_event("job/registered", job.clone())
        .add_event("goal/change", build_goal_change("create", "CANARY"))
        .add_event("tool-workflow/run-start", json!({"runId": "run-1", "name": "CANARY"}))
        .add_event(
            "deliverables/presented",
            json!({"files": [{"path": "/CANARY"}], "newField": "CANARY"}),
        );
    let unknown_data = json!({"kind": "note", "name": "CANARY", "status": "CANARY 1", "files": {"/CANARY.txt": 1}});
    let session = add_plugin_event(session, "plugin:new", unknown_data)
        .finish_turn_with_answer("answer")
        .begin_turn("kept-prompt")
        .add_event("job/settled", job)
        .add_injected_message(&format!("job {JOB_ID} (echo CANARY) finished"), "tool-jobs")
        .add_event("goal/change", build_goal_change("pause", "CANARY"))
        .add_event("goal/change", build_goal_change("edit", "kept-objective"))
        .add_event("tool-workflow/agent-start", json!({"runId": "run-1", "phase": "CANARY"}))
        .finish_turn_with_answer("kept-answer");
    let request_seq = session.next_seq;
    let session =
        add_plugin_event(session, "plugin:translator/request", json!({"text": &prompt[..70]}));
    let session = add_plugin_event(
        session,
        "plugin:translator/result",
        json!({"requestSeq": request_seq, "text": "CANARY"}),
    );
    let source = json!({"kind": "user", "producer": "session-tools", "preview": prompt});
    let tombstone = json!({"id": "t", "role": "user", "content": [{"type": "text", "text": "kept-placeholder"}], "source": source});
    let session = add_plugin_event(session, "plugin:new", json!({"text": "kept-record"}))
        .add_replacement(1..3, "user/message", tombstone);
    let title =
        json!({"title": format!("{prompt} (1)"), "messageSeqs": [], "source": {"kind": "user"}});
    let home = Home::from_sessions(&[
        session.build_fork("fork").add_event("session/title", title),
        session,
    ]);

    home.run_command("dsh-erase s -t 1 --yes").assert_success();
    for id in ["s", "fork"] {
        let text = home.read_log_text(id);
        assert_eq!(text.lines().find(|line| line.contains("CANARY")), None);
        for name in ["command", "prompt", "objective", "answer", "record", "placeholder"] {
            assert!(text.contains(&format!("kept-{name}")), "{name}");
        }
        assert!(text.contains(r#"{"kind":"note","name":"[erased]""#) && text.contains(JOB_ID));
    }
    home.run_command("dsh-fsck --all").assert_success();
    assert_eq!(home.run_command("dsh-erase s -t 1 --yes").expect_text(), "");
}

#[test]
fn erase_keeps_agent_names_valid_and_system_sections_aligned() {
    let build_row = |id: &str| json!({"version": 3, "childId": id, "childCreatedAt": 5, "mode": "external", "name": format!("canary-name-{id}")});
    let session = Session::new("origin")
        .begin_turn("prompt")
        .add_event("subagent/catalog", build_row("a"))
        .add_event("subagent/catalog", build_row("b"))
        .finish_turn_with_answer("answer")
        .build_fork("s");
    let sections = json!([{"name": "style", "order": 0, "state": "active", "contentIndex": 1, "noticeIndex": [0]}]);
    let log = session.encode_mutated_log("system/message", |event| {
        event["data"]["message"]["source"]["sections"] = sections.clone();
        event["data"]["message"]["content"] =
            json!([{"type": "text", "text": "notice"}, {"type": "text", "text": "canary-name"}]);
    });
    for command_line in ["dsh-erase --secrets - --yes", "dsh-erase s -t 1 --yes --json"] {
        let home = Home::new();
        home.store_log(&session, &log);
        home.run_with_stdin("canary-name", command_line).assert_success();
        let read_data = |event_type: &str| {
            let events =
                home.run_command(&format!("dsh-cat-log s --type {event_type}")).expect_records();
            events[1..].iter().map(|event| event["data"].clone()).collect::<Vec<_>>()
        };
        let rows = read_data("subagent/catalog");
        let [first, second] = [0, 1].map(|index| rows[index]["name"].as_str().unwrap());
        let digits = first.strip_prefix("erased-").unwrap();
        assert!(first != second && first.len() <= 32 && u64::from_str_radix(digits, 16).is_ok());
        let message = &read_data("system/message")[0]["message"];
        assert_eq!(message["source"]["sections"], sections);
        assert!(
            message["content"][0]["text"] == "notice" && message["content"][1]["type"] == "text"
        );
    }
}

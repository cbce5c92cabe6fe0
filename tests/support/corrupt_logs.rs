//! Corrupt logs that `dsh-fsck --repair` can repair, modeled on bug reports and other tools.

use serde_json::{Value, json};

use super::{Session, encode_frame};

pub struct RepairCase {
    pub session: Session,
    pub log_bytes: Vec<u8>,
    pub code: &'static str,
    pub hides_turn_2: bool,
    pub modifies_event: bool,
}

pub fn list_repairable_cases() -> Vec<RepairCase> {
    let build_container_case = |id, code, corrupt_log: &dyn Fn(&Session) -> Vec<u8>| {
        let session = Session::build_plain(id);
        RepairCase {
            log_bytes: corrupt_log(&session),
            session,
            code,
            hides_turn_2: false,
            modifies_event: false,
        }
    };
    let build_tombstone_case = |id, code, event_type, data| {
        let session = Session::build_plain(id).add_replacement(3..7, event_type, data);
        RepairCase {
            log_bytes: session.encode_log(),
            session,
            code,
            hides_turn_2: true,
            modifies_event: false,
        }
    };
    let build_mutated_case = |id, version, code, event_type, mutate_event: &dyn Fn(&mut Value)| {
        let session = Session::new(id).set_version(version).add_plain_turns();
        RepairCase {
            log_bytes: session.encode_mutated_log(event_type, mutate_event),
            session,
            code,
            hides_turn_2: false,
            modifies_event: true,
        }
    };
    let build_session_case = |code, hides_turn_2, session: Session| RepairCase {
        log_bytes: session.encode_log(),
        session,
        code,
        hides_turn_2,
        modifies_event: true,
    };
    let build_v0_session = |id| Session::new(id).set_version(0).add_plain_turns();
    let build_reply_data = |turn, content| {
        let source = json!({"kind": "model", "provider": "other", "model": "marker"});
        let message = json!({"role": "assistant", "content": content, "source": source, "id": "x"});
        json!({"turn": turn, "step": 1, "message": message})
    };
    let build_placeholder_data = || {
        let content = json!([{"type": "text", "text": "x"}]);
        json!({"content": content, "source": {"kind": "user"}, "role": "user", "id": "x"})
    };
    let build_substitution_case = |id, code, pattern: &str, replacement: &str| {
        let session = Session::build_plain(id);
        let text = session.format_log().replace(pattern, replacement);
        let log_bytes =
            text.split_inclusive('\n').flat_map(|line| encode_frame(line.as_bytes())).collect();
        RepairCase { log_bytes, session, code, hides_turn_2: false, modifies_event: true }
    };
    let format_resume_marker = |seq| {
        format!("{}\n", json!({"type": "session/end-seed", "seq": seq, "time": 1, "data": {}}))
    };
    let insert_line = |session: &Session, line_index: usize, line: &str| {
        let text = session.format_log();
        let mut lines: Vec<_> = text.split_inclusive('\n').collect();
        lines.insert(line_index, line);
        lines.iter().flat_map(|line| encode_frame(line.as_bytes())).collect()
    };
    let system_message =
        json!({"role": "system", "content": [], "id": "x", "source": {"kind": "system-prompt"}});
    vec![
        build_container_case("single-frame", "header-frame", &|session| {
            encode_frame(session.format_log().as_bytes())
        }),
        build_container_case("zero-tail", "zero-tail", &|session| {
            [session.encode_log(), vec![0; 4096]].concat()
        }),
        build_container_case("torn-frame", "torn-tail", &|session| {
            session.encode_log()[..session.encode_log().len() - 2].to_vec()
        }),
        build_container_case("blank-line", "bad-line", &|session| insert_line(session, 5, "\n")),
        build_container_case("unterminated", "no-final-newline", &|session| {
            let text = session.format_log();
            let (header, body) = text.trim_end().split_at(text.find('\n').unwrap() + 1);
            [encode_frame(header.as_bytes()), encode_frame(body.as_bytes())].concat()
        }),
        build_container_case("marker-first", "seq-gap", &|session| {
            insert_line(session, 12, &format_resume_marker(11))
        }),
        build_container_case("marker-later", "seq-gap", &|session| {
            insert_line(session, 16, &format_resume_marker(11))
        }),
        build_container_case("unknown-event", "unknown-type", &|session| {
            session.clone().add_event("cost-meter/sample", json!({})).encode_log()
        }),
        build_mutated_case("source-key", 0, "bad-migration", "user/message", &|event| {
            event["data"]["source"]["extra"] = 1.into()
        }),
        build_mutated_case("source-kind", 1, "bad-migration", "user/message", &|event| {
            event["data"]["source"]["kind"] = "mine".into()
        }),
        build_mutated_case("old-unknown", 0, "unknown-type", "session/title", &|event| {
            event["type"] = "cost-meter/old".into()
        }),
        build_mutated_case("old-header", 0, "bad-header", "session", &|header| {
            drop(header.as_object_mut().unwrap().remove("delegationDepth"))
        }),
        build_mutated_case("summary-key", 0, "bad-migration", "user/message", &|event| {
            event["data"]["source"]["summary"] = "x".into()
        }),
        build_mutated_case("old-no-id", 2, "bad-migration", "assistant/message", &|event| {
            event["data"]["message"]["id"] = Value::Null
        }),
        build_mutated_case("old-call-id", 0, "bad-migration", "tool/call", &|event| {
            event["data"]["callId"] = "".into()
        }),
        build_mutated_case("plugin-kind", 4, "bad-message", "user/message", &|event| {
            event["data"]["source"] = json!({"kind": "plugin", "plugin": "mine"})
        }),
        build_mutated_case("unanswered", 4, "bad-lifecycle", "tool/result", &|event| {
            *event = json!({"type": "gone", "seq": event["seq"], "time": 1, "data": {}, "ignorable": true})
        }),
        build_substitution_case("call-id-twice", "bad-tool-call", "call-3-1-1", "call-3-1-0"),
        build_session_case(
            "bad-migration",
            false,
            build_v0_session("preset-origin")
                .add_event("permission/preset", json!({"preset": "p", "origin": "x"})),
        ),
        build_session_case(
            "bad-migration",
            false,
            build_v0_session("descriptor").add_event(
                "subagent/descriptor",
                json!({"version": 2, "mode": "one-shot", "provider": "spawn"}),
            ),
        ),
        build_session_case(
            "bad-tombstone",
            true,
            build_v0_session("assistant-marker").add_replacement(
                2..6,
                "assistant/message",
                build_reply_data(2, json!([])),
            ),
        ),
        build_session_case(
            "bad-lifecycle",
            false,
            Session::build_plain("pruned-between-turns").prune_last_tool_result(),
        ),
        build_session_case(
            "bad-lifecycle",
            false,
            Session::build_plain("marker-made-append").add_event_with_fields(
                "assistant/message",
                {
                    let mut data = build_reply_data(2, json!([]));
                    data["stream"] = json!([]);
                    data
                },
                json!({"surfaceOp": "append"}),
            ),
        ),
        build_session_case("bad-tombstone", true, {
            let session = Session::build_plain("end-off-surface");
            let seqs = session.get_surface_seqs(3..7);
            let surface_op = json!({"op": "replace", "startSeq": seqs[0], "endSeq": seqs[3] + 1});
            session.add_event_with_fields(
                "user/message",
                build_placeholder_data(),
                json!({"sourceEventSeqs": seqs, "surfaceOp": surface_op}),
            )
        }),
        build_container_case("closers", "seq-gap", &|session| {
            let build_event = |seq, event_type, data| json!({"type": event_type, "seq": seq, "time": 1, "data": data});
            let step_end = build_event(8, "step/end", json!({"turn": 1, "step": 1}));
            let turn_end =
                build_event(9, "turn/end", json!({"turn": 1, "reason": {"kind": "interrupted"}}));
            insert_line(session, 9, &format!("{step_end}\n{turn_end}\n"))
        }),
        build_mutated_case("no-id", 4, "bad-message", "user/message", &|event| {
            event["data"]["id"] = Value::Null
        }),
        build_mutated_case("no-stream", 4, "bad-message", "assistant/message", &|event| {
            event["data"]["stream"] = Value::Null
        }),
        build_mutated_case("bare-result", 4, "bad-message", "tool/result", &|event| {
            event["data"]["message"]["content"] = "output".into()
        }),
        build_mutated_case("empty-call-id", 4, "bad-tool-call", "tool/call", &|event| {
            event["data"]["callId"] = "".into()
        }),
        build_tombstone_case(
            "kindless",
            "bad-tombstone",
            "user/message",
            json!({"content": [{"type": "text", "text": "x"}], "source": {}}),
        ),
        build_tombstone_case(
            "system",
            "bad-tombstone",
            "system/message",
            json!({"turn": 2, "step": 1, "message": system_message}),
        ),
        build_tombstone_case(
            "empty",
            "empty-message",
            "user/message",
            json!({"content": [], "source": {"kind": "user"}, "role": "user", "id": "x"}),
        ),
    ]
}

//! Logs that DSH refuses for their structure, or that load but fail the next turn.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Home, LONE_SURROGATE, Session, encode_frame, split_frames};

/// A valid PNG file of 1 by 1 pixels.
pub const PNG_BYTES: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\x06\0\0\0\
\x1f\x15\xc4\x89\0\0\0\nIDATx\x9cc\0\x01\0\0\x05\0\x01\r\n-\xb4\0\0\0\0IEND\xaeB`\x82";

pub struct ReportedCase {
    pub session: Session,
    pub log_bytes: Vec<u8>,
    /// The code of the first finding.
    pub code: &'static str,
    /// Texts that the model must see after a repair.
    pub expected_texts: Vec<&'static str>,
}

fn compute_hash(content: &[u8]) -> String {
    Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Returns a block that references the image with `content`, and declares `width`.
pub fn build_image_block(content: &[u8], width: u64) -> Value {
    let attachment = json!({
        "attachmentId": format!("sha256:{}", compute_hash(content)), "mediaType": "image/png",
        "bytes": content.len(), "width": width, "height": 1,
    });
    json!({"type": "image", "attachment": attachment})
}

/// Stores `PNG_BYTES`, and a corrupt file in place of the image with the content `corrupt`.
pub fn store_images(home: &Home) {
    for (content, stored_content) in [(PNG_BYTES, PNG_BYTES), (b"corrupt", b"CORRUPT")] {
        let hash = compute_hash(content);
        let path = home.path.join("attachments/v1/objects").join(&hash[..2]).join(&hash);
        home.write_file(path, stored_content);
    }
}

pub fn parse_events(session: &Session) -> Vec<Value> {
    session.format_log().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Encodes one frame per event.
pub fn encode_events(events: &[Value]) -> Vec<u8> {
    events.iter().flat_map(|event| encode_frame(format!("{event}\n").as_bytes())).collect()
}

/// Returns the index of the event of `event_type` that has `skip_count` such events before it.
pub fn find_index(events: &[Value], event_type: &str, skip_count: usize) -> usize {
    let mut indexes = (0..events.len()).filter(|&index| events[index]["type"] == event_type);
    indexes.nth(skip_count).unwrap()
}

/// Adds a user message with `content` and the source `kind` to the open turn.
pub fn add_user_message(session: Session, kind: &str, content: Value) -> Session {
    let id = format!("m{}", session.next_seq);
    let message = json!({"content": content, "source": {"kind": kind}, "role": "user", "id": id});
    session.add_event_with_fields("user/message", message, json!({"surfaceOp": "append"}))
}

/// Builds two imported turns that have no steps and no system prompt.
pub fn build_import(id: &str, version: u64, has_turn_events: bool) -> Session {
    let mut session = Session::new(id).set_version(version);
    for turn in 1..=2 {
        session.turn = turn;
        if has_turn_events {
            session = session.add_event("turn/start", json!({"turn": turn}));
        }
        session = session
            .add_injected_message(&format!("prompt-{turn}"), "user")
            .add_reply(json!([{"type": "text", "text": format!("answer-{turn}")}]));
        if has_turn_events {
            let data = json!({"turn": turn, "reason": {"kind": "completed"}});
            session = session.add_event("turn/end", data);
        }
    }
    session
}

/// Builds a valid log of four turns with no system prompt. Its first turn is empty.
pub fn build_headless(id: &str) -> Session {
    let mut session = Session::new(id)
        .add_event("turn/start", json!({"turn": 1}))
        .add_event("turn/end", json!({"turn": 1, "reason": {"kind": "completed"}}));
    session.turn = 1;
    session
        .add_text_turn("prompt-2", "answer-2")
        .add_tool_turn("prompt-3", &["output-3"], "answer-3")
        .add_text_turn("prompt-4", "answer-4")
}

pub fn list_reported_cases() -> Vec<ReportedCase> {
    let build_case = |code, texts: &[&'static str], session: Session| ReportedCase {
        log_bytes: session.encode_log(),
        session,
        code,
        expected_texts: texts.into(),
    };
    let build_mutated_case = |code, session: Session, mutate_events: &dyn Fn(&mut Vec<Value>)| {
        let mut events = parse_events(&session);
        mutate_events(&mut events);
        let texts = ["prompt-1", "output-2", "answer-2", "answer-5"];
        ReportedCase { log_bytes: encode_events(&events), ..build_case(code, &texts, session) }
    };
    let build_plain = Session::build_plain;
    let build_image_case = |id, expected_text, blocks: Value| {
        let session = add_user_message(build_plain(id).begin_turn("prompt-6"), "user", blocks);
        build_case("bad-attachment", &[expected_text], session.finish_turn_with_answer("answer-6"))
    };
    let build_rejected_case = |code, texts: &[&'static str], session: Session| {
        build_case(code, texts, session.add_failed_turn("prompt-7"))
    };
    let end_turn_early = |events: &mut Vec<Value>| {
        let turn_end = events.remove(find_index(events, "turn/end", 1));
        events.insert(find_index(events, "step/end", 1) + 1, turn_end);
        (events.iter_mut().skip(1).enumerate()).for_each(|(seq, event)| event["seq"] = seq.into());
    };
    let import_texts = ["prompt-1", "answer-1", "prompt-2", "answer-2"];
    let (lost_text, lost_image) = ("is no longer available", build_image_block(b"lost", 1));
    let late_system_prompt = json!({"turn": 5, "step": 1, "message": {
        "role": "system", "id": "late", "source": {"kind": "system-prompt"},
        "content": [{"type": "text", "text": "You are a coding agent."}],
    }});
    let mut offloaded_image_session = build_plain("offloaded-image").begin_turn("prompt-6");
    let offload =
        json!({"targets": [{"seq": offloaded_image_session.next_seq, "imageIndexes": [1]}]});
    offloaded_image_session =
        add_user_message(offloaded_image_session, "user", json!([lost_image, lost_image]))
            .add_event("image/offload", offload)
            .finish_turn_with_answer("answer-6");
    let mut renamed_preset_session = build_plain("renamed-preset");
    renamed_preset_session.header["agentPreset"] = "code".into();
    let build_frames_case = |id, first_frame: &[u8]| {
        let case = build_case("bad-header", &["prompt-1", "answer-5"], build_plain(id));
        let log_bytes = [first_frame, &split_frames(&case.log_bytes)[1..].concat()].concat();
        ReportedCase { log_bytes, ..case }
    };
    vec![
        build_image_case("lost-image", lost_text, json!([lost_image])),
        build_image_case("corrupt-image", lost_text, json!([build_image_block(b"corrupt", 1)])),
        build_image_case("wrong-width", "answer-6", json!([build_image_block(PNG_BYTES, 9)])),
        build_case("bad-attachment", &[lost_text], offloaded_image_session),
        build_rejected_case(
            "lone-surrogate",
            &["half \u{fffd} pair", "answer-6"],
            build_plain("surrogate").add_tool_turn("prompt-6", &[&format!("half {LONE_SURROGATE} pair")], "answer-6"),
        ),
        build_rejected_case(
            "special-token",
            &[r"before <\\|image_pad|> after", "answer-6"],
            build_plain("token").add_tool_turn("prompt-6", &["before <|image_pad|> after"], "answer-6"),
        ),
        build_rejected_case(
            "empty-message",
            &["prompt-6", "answer-6"],
            add_user_message(build_plain("empty-retry").begin_turn("prompt-6"), "retry", json!([]))
                .finish_turn_with_answer("answer-6"),
        ),
        build_rejected_case(
            "empty-reply",
            &["prompt-6", "prompt-7"],
            (build_plain("reasoning-only").begin_turn("prompt-6"))
                .add_reply(json!([{"type": "reasoning", "text": "thinking"}]))
                .end_turn(json!({"kind": "aborted", "reason": {"kind": "user"}})),
        ),
        build_case("missing-preset", &["answer-5"], renamed_preset_session),
        build_frames_case("lost-header", b""),
        build_frames_case("zeroed-header", &[0; 90]),
        build_frames_case("torn-header", &build_plain("torn-header").encode_log()[..40]),
        build_case("bad-migration", &import_texts, build_import("import-v0", 0, true)),
        build_case("bad-lifecycle", &import_texts, build_import("import-v3", 3, true)),
        build_case("bad-lifecycle", &import_texts, build_import("import-v4", 4, true)),
        build_case("bad-lifecycle", &import_texts, build_import("import-no-turns", 4, false)),
        build_case(
            "no-system-head",
            &["the summary", "[deleted]", "answer-4"],
            build_headless("no-head").add_compaction(0..2).add_foreign_tombstone(1..5),
        ),
        build_case(
            "no-system-head",
            &["prompt-1"],
            Session::new("only-prompt").add_injected_message("prompt-1", "user"),
        ),
        build_case(
            "bad-surface",
            &["prompt-2", "answer-5"],
            (build_headless("late-head").begin_turn("prompt-5"))
                .add_event_with_fields("system/message", late_system_prompt, json!({"surfaceOp": "append"}))
                .finish_turn_with_answer("answer-5"),
        ),
        build_mutated_case("bad-lifecycle", build_plain("early-end"), &end_turn_early),
        build_mutated_case("bad-lifecycle", Session::new("early-end-v2").set_version(2).add_plain_turns(), &end_turn_early),
        build_mutated_case("missing-reason", build_plain("null-reason"), &|events| {
            let index = find_index(events, "turn/end", 1);
            events[index]["data"]["reason"] = Value::Null;
        }),
        build_mutated_case("seq-gap", build_plain("swapped-result"), &|events| {
            let index = find_index(events, "tool/result", 0);
            events.swap(index, index + 1);
        }),
        build_mutated_case("seq-gap", build_plain("lost-step-start"), &|events| {
            events.remove(find_index(events, "step/start", 2));
        }),
        build_mutated_case("bad-line", build_plain("lost-type"), &|events| {
            let index = find_index(events, "tool/result", 0);
            events[index]["type"] = Value::Null;
        }),
        build_case(
            "bad-title",
            &["answer-5"],
            build_plain("bad-title").add_event(
                "session/title",
                json!({"title": "A better title", "messageSeqs": [9, 10], "source": {"kind": "fallback"}}),
            ),
        ),
    ]
}

//! dsh-fsck --salvage, and the other sessions that a repair creates.

use serde_json::{Value, json};

use crate::support::{Home, Session, encode_frame, reported_logs, split_frames};

/// Corrupts the checksum of each frame of the log of `session` that contains `text`.
fn corrupt_frames(home: &Home, session: &Session, text: &str) {
    let mut frames = split_frames(&home.read_log_bytes(session.get_id()));
    for frame in &mut frames {
        if zstd::decode_all(&frame[..])
            .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text))
        {
            *frame.last_mut().unwrap() ^= 1;
        }
    }
    home.store_log(session, &frames.concat());
}

/// Salvages the session `s`. Returns the number of kept turns and the state of each.
fn salvage_session(home: &Home) -> (Value, Value) {
    let report = home.run_command("dsh-fsck s --salvage").expect_record();
    let id = report["created"][0].as_str().unwrap();
    home.run_command(&format!("dsh-fsck {id}")).assert_success();
    (report["keptTurns"].clone(), home.read_turn_states(id))
}

#[test]
fn salvage_keeps_turn_hidden_when_its_tombstone_is_behind_or_in_damaged_frame() {
    let expected = (json!(3), json!(["visible", "hidden", "visible"]));
    let session = Session::build_plain("s");
    let home = Home::from_sessions(&[session.clone().add_foreign_tombstone(3..7)]);
    corrupt_frames(&home, &session, "prompt-4");
    assert_eq!(salvage_session(&home), expected);

    let home = Home::from_sessions(std::slice::from_ref(&session));
    home.run_command("dsh-tombstone s -t 2").assert_success();
    corrupt_frames(&home, &session, "prompt-4");
    corrupt_frames(&home, &session, "dsh-tombstone");
    assert_eq!(salvage_session(&home), expected);
}

#[test]
fn salvage_drops_hidden_turn_that_ends_in_unanswered_call() {
    let session = Session::build_plain("s").add_foreign_tombstone(3..7);
    let home = Home::from_sessions(std::slice::from_ref(&session));
    corrupt_frames(&home, &session, "output-2");
    assert_eq!(salvage_session(&home), (json!(1), json!(["visible"])));
}

#[test]
fn salvage_fails_when_no_turn_has_message() {
    let session = reported_logs::build_headless("s").end_frame();
    let home = Home::new();
    home.store_log(&session, &reported_logs::encode_events(&reported_logs::parse_events(&session)));
    corrupt_frames(&home, &session, "prompt-2");
    home.assert_refused("", "dsh-fsck s --salvage", 1, "contains no turn");
}

#[test]
fn salvage_adds_missing_system_head() {
    let session = reported_logs::build_headless("s");
    let home = Home::from_sessions(std::slice::from_ref(&session));
    corrupt_frames(&home, &session, "prompt-4");
    assert_eq!(salvage_session(&home).0, 2);
}

#[test]
fn salvage_omits_only_line_over_length_limit() {
    let (home, session) = (Home::new(), Session::build_plain("s"));
    let text = session.format_log();
    let (prefix, suffix) = text.split_once("output-2").unwrap();
    let padding = encode_frame(&vec![b'a'; 1 << 20]).repeat(129);
    let (header, prefix) = prefix.split_at(prefix.find('\n').unwrap() + 1);
    let [header, prefix, suffix] =
        [header, prefix, suffix].map(|text| encode_frame(text.as_bytes()));
    home.store_log(&session, &[header, prefix, padding, suffix].concat());
    assert_eq!(salvage_session(&home).0, 5);
}

#[test]
fn tombstone_of_one_writer_applies_to_both_sessions() {
    let (home, session) = (Home::new(), Session::build_plain("s"));
    let encode_branch = |branch: Session| {
        encode_frame(&branch.format_log().as_bytes()[session.format_log().len()..])
    };
    let branches = [
        encode_branch(session.clone().add_foreign_tombstone(3..7).add_text_turn("one", "ok")),
        encode_branch(session.clone().add_text_turn("two", "ok")),
    ];
    for branches in [[&branches[0][..], &branches[1]], [&branches[1], &branches[0]]] {
        home.store_log(&session, &[session.encode_log(), branches.concat()].concat());
        let report = home.run_command("dsh-fsck s --repair").expect_record();
        for id in ["s", report["created"][0].as_str().unwrap()] {
            assert_eq!(home.read_turn_states(id)[1], "hidden", "{id}");
        }
    }
}

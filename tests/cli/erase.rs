//! dsh-erase: erased text remains in no file, and all other data is preserved.

mod copies;
mod inventory;
mod secret_list;

use std::fs;

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{Home, Session};

const SECRET: &str = "postgres://admin:hunter2@db/shop";
const ERASE_COMMAND: &str = "dsh-erase --secrets - --yes";

/// Concatenates the path, decompressed text and decoded JSON strings of every file in `home`.
/// Decodes nested JSON, and joins strings without separators so that stream fragments match.
fn read_all_text(home: &Home) -> String {
    fn collect_strings(value: &Value, all_text: &mut String) {
        match value {
            Value::String(text) => {
                all_text.push_str(text);
                serde_json::from_str(text)
                    .iter()
                    .for_each(|nested_value| collect_strings(nested_value, all_text));
            }
            Value::Array(items) => items.iter().for_each(|item| collect_strings(item, all_text)),
            Value::Object(members) => {
                members.values().for_each(|member| collect_strings(member, all_text))
            }
            _ => {}
        }
    }
    let mut all_text = String::new();
    for (path, bytes) in home.read_files() {
        let text =
            String::from_utf8_lossy(&zstd::decode_all(&bytes[..]).unwrap_or(bytes)).into_owned();
        text.lines()
            .flat_map(serde_json::from_str)
            .for_each(|line| collect_strings(&line, &mut all_text));
        all_text += &format!("{path:?}{text}");
    }
    all_text
}

#[test]
fn erase_removes_secret_from_every_copy_and_from_output() {
    let add_secret_turn = |session: Session| {
        session.add_tool_turn(SECRET, &[SECRET], &format!("use postgres at {SECRET}"))
    };
    let session = add_secret_turn(Session::new("s"));
    let home = Home::from_sessions(&[
        session.build_fork("fork"),
        session,
        add_secret_turn(Session::new("s").set_version(0)),
        Session::build_plain("clean"),
    ]);
    home.run_with_stdin(
        home.read_log_text("s").replace("use postgres", "try postgres"),
        "dsh-write-log s --force",
    )
    .assert_success();
    home.write_cache_record("s");
    let record = json!({"id": "t", "kind": "at", "title": "t", "prompt": SECRET, "scheduledAt": "2099-01-01T00:00:00.000Z"});
    let schedules = json!({"unit": {"name": "schedule", "version": 1}, "tables": {"tasks": {"t": {"sessionId": "s", "record": record}}}});
    home.write_file("storages/schedule.json", schedules.to_string());
    home.write_file("attachments/v1/files/ab/cd/key.txt", SECRET);
    let [spill_path, unrelated_path] = ["dsh-spill-a/session-1/out.txt", "other/out.txt"]
        .map(|path| home.write_file(home.temp_directory.path().join(path), SECRET));
    let clean_log_bytes = home.read_log_bytes("clean");

    home.assert_refused(SECRET, "dsh-erase --secrets -", 2, "--yes");
    home.assert_refused("short", ERASE_COMMAND, 2, "under 8 characters");
    let stdout = home
        .run_with_stdin(format!("\u{feff}{SECRET}\r\n"), &format!("{ERASE_COMMAND} --text"))
        .expect_text();
    assert!(!stdout.contains("hunter2") && stdout.ends_with("Rotate the key.\n"), "{stdout}");
    assert!(
        !read_all_text(&home).contains("hunter2")
            && home.read_log_text("s").contains("try postgres at [erased]")
    );
    assert!(
        !spill_path.exists()
            && unrelated_path.exists()
            && home.read_log_bytes("clean") == clean_log_bytes
    );
    assert!(
        fs::read_to_string(home.get_cache_record_path("s"))
            .unwrap()
            .contains(r#""val":"[erased]""#)
    );
    home.run_command("dsh-fsck --all").assert_success();
}

#[test]
fn erase_matches_partial_secret_only_at_truncation_marker() {
    let (prefix, suffix) = (&SECRET[..20], &SECRET[10..]);
    let pruned_output = format!("{prefix}\n\n[... tool result middle pruned ...]\n\n{suffix}");
    let home =
        Home::from_sessions(&[Session::new("s").add_tool_turn(prefix, &[&pruned_output], prefix)]);
    home.run_with_stdin(SECRET, ERASE_COMMAND).assert_success();
    assert_eq!(
        home.run_command("dsh-grep admin s").get_field_values("role"),
        json!(["user", "assistant"])
    );
}

#[test]
fn erase_reports_and_skips_structural_fields_and_unmanaged_files() {
    let home = Home::from_sessions(&[Session::build_plain("s").add_catalog_row("secret-child-id")]);
    home.write_file(".credentials.yaml", "key: secret-child-id");
    let result = home
        .run_with_stdin("secret-child-id", ERASE_COMMAND)
        .assert_failure(1, "structural field")
        .assert_failure(1, "does not modify this file type");
    assert_eq!(
        crate::support::get_field_values(&result.parse_stdout_records(), "action"),
        json!(["rewritten", "left", "left"])
    );
    assert_eq!(home.list_child_ids("s"), json!(["secret-child-id"]));
}

#[test]
fn erase_continues_after_locked_session() {
    let home =
        Home::from_sessions(&["a", "b"].map(|id| Session::new(id).add_text_turn(SECRET, "ok")));
    let _lock = home.lock_session("a");
    home.run_with_stdin(SECRET, ERASE_COMMAND).assert_failure(75, "busy");
    assert!(!home.read_log_text("b").contains(SECRET));
}

#[test]
fn erase_drops_signature_of_redacted_reasoning_and_reports_upload() {
    let reasoning_content =
        json!([{"type": "reasoning", "text": SECRET}, {"type": "reasoning", "text": "plain"}]);
    let session = Session::new("s")
        .begin_turn("think")
        .add_reply(reasoning_content)
        .end_turn(json!({"kind": "completed"}));
    let delivery_data =
        json!({"sessionId": "s", "sessionFormatVersion": 4, "throughSeq": session.next_seq - 1});
    let session = session.add_event("session-log-deepseek/delivery-accepted", delivery_data);
    let replay_state = json!({"blocks": [{"signature": "first"}, {"signature": "second"}]});
    let home = Home::new();
    home.store_log(
        &session,
        &session.encode_mutated_log("assistant/message", |event| {
            event["data"]["message"]["source"]["replayState"] = replay_state.clone()
        }),
    );
    assert_eq!(home.run_with_stdin(SECRET, ERASE_COMMAND).expect_record()["uploaded"], true);
    assert!(home.read_log_text("s").contains(r#"[{},{"signature":"second"}]"#));
}

#[test]
fn erase_removes_turn_permanently_from_copies_and_forks() {
    let session = Session::build_plain("s")
        .begin_turn("prompt-6")
        .prune_last_tool_result()
        .finish_turn_with_answer("answer-6");
    let home = Home::from_sessions(&[
        session.build_fork("fork"),
        session,
        Session::build_plain("s").set_version(3),
    ]);
    let index_bytes = [&b"SQLite format 3\0"[..], &[0; 52], b"DSHQ prompt-1"].concat();
    home.write_file("search.db", index_bytes);
    home.run_command("dsh-tombstone s -t 1 --placeholder was-prompt-1").assert_success();
    home.run_command("dsh-restore s -t 1").assert_success();
    home.run_command("dsh-erase s -t 1,5 --yes").assert_success();
    let remaining_text = read_all_text(&home);
    assert!(
        !["prompt-1", "answer-1", "prompt-5", "output-5", "\"pruned"]
            .iter()
            .any(|erased_text| remaining_text.contains(erased_text))
    );
    assert_eq!(
        home.read_turn_states("fork"),
        json!(["hidden", "visible", "visible", "visible", "hidden", "visible"])
    );
    assert_eq!(home.run_command("dsh-trace s").get_field_values("erased"), json!([true, true]));
    home.assert_refused("", "dsh-restore s -t 1", 1, "erased");
    assert_eq!(home.run_command("dsh-erase s -t 1,5 --yes").expect_text(), "");

    home.run_command("dsh-tombstone s -t 2-3").assert_success();
    home.run_command("dsh-erase s --hidden --yes").assert_success();
    assert!(
        !read_all_text(&home).contains("output-3") && home.read_log_text("s").contains("prompt-4")
    );
    assert_eq!(home.run_command("dsh-fsck --all").get_field_values("findings"), json!([[], []]));
}

#[test]
fn erase_hidden_reduces_log_size() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut add_random_turn = |session: Session, _| {
        let output: String = (0..5000).map(|_| rng.alphanumeric()).collect();
        session.add_tool_turn("prompt", &[&output], "answer")
    };
    let home = Home::from_sessions(&[(0..20).fold(Session::new("s"), &mut add_random_turn)]);
    home.run_command("dsh-tombstone s -t 1-15").assert_success();
    let size_before = home.read_log_bytes("s").len();
    home.run_command("dsh-erase s --hidden --yes").assert_success();
    assert!(home.read_log_bytes("s").len() < size_before - 15 * 3000);
}

#[test]
fn erase_requires_with_summary_for_compacted_turn() {
    let home = Home::from_sessions(&[Session::build_plain("s").add_compaction(1..7)]);
    home.assert_refused("", "dsh-erase s -t 2 --yes", 1, "--with-summary");
    home.run_command("dsh-erase s -t 2 --yes --with-summary").assert_success();
    assert!(
        !["the summary", "output-2"]
            .iter()
            .any(|erased_text| read_all_text(&home).contains(erased_text))
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn erase_removes_every_encoding_and_preserves_other_lines(
        secret in r#"Z[A-Y0-9"\\/é字😀 -]{8,30}Z"#, prefix in "[a-z \n]{0,11}", version in prop::sample::select(vec![0, 1, 3, 4]),
    ) {
        let message_text = format!("{prefix}{secret} and on");
        let nested_json = json!({"inner": json!({"key": message_text}).to_string()}).to_string();
        let session = Session::new("s").set_version(version).add_text_turn("first", "one").add_tool_turn(&message_text, &[&nested_json], &message_text);
        let home = Home::from_sessions(std::slice::from_ref(&session));
        prop_assert!(read_all_text(&home).contains(&secret));
        home.run_with_stdin(&secret, ERASE_COMMAND).assert_success();
        prop_assert!(!read_all_text(&home).contains(&secret) && !home.read_log_text("s").contains('Z'));
        for (old, new) in session.format_log().lines().zip(home.read_log_text("s").lines()) {
            prop_assert!(old == new || old.contains('Z'));
        }
        prop_assert_eq!(&home.run_command("dsh-fsck s").expect_record()["findings"], &json!([]));
    }
}

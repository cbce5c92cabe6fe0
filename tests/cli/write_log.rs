//! dsh-write-log.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Home, Session};

#[test]
fn write_log_stores_pipeline_of_edits() {
    let home = Home::with_subagent_tree();
    let receipt = home.run_command("dsh-cat-log family | dsh-tombstone --from 4 | dsh-retire --child a | dsh-write-log family").expect_record();
    assert_eq!(
        (&receipt["appended"], receipt["retired"].as_array().unwrap().len()),
        (&json!(2), 1)
    );
    assert_eq!(
        home.read_turn_states("family"),
        json!(["visible", "visible", "visible", "hidden", "hidden"])
    );
    assert_eq!(home.list_child_ids("family"), json!(["b", "outside"]));
}

#[test]
fn write_log_modifies_nothing_for_equivalent_stream() {
    let home = Home::with_subagent_tree();
    let files_before = home.read_files();
    let reformatted_text =
        home.read_log_text("family").replace(r#","seq":"#, r#", "seq": "#).replace('\n', "\r\n");
    assert_eq!(home.run_with_stdin(reformatted_text, "dsh-write-log family").expect_text(), "");
    assert!(home.read_files() == files_before);
}

#[test]
fn write_log_rejects_lossy_stream_even_with_force() {
    let home = Home::with_plain_session();
    let text = home.read_log_text("plain");
    let tombstoned_text = home.run_command("dsh-cat-log plain | dsh-tombstone -t 2").expect_text();
    let drop_last_line = |text: &str| text[..=text.trim_end().rfind('\n').unwrap()].to_owned();
    let assert_stream_refused = |stream: &str, expected_message| {
        home.assert_refused(stream, "dsh-write-log plain --force", 1, expected_message)
    };
    assert_stream_refused("", "empty");
    assert_stream_refused(&drop_last_line(&text), "lacks the stored event");
    assert_stream_refused(&drop_last_line(&tombstoned_text), "ends in a price row");
    assert_stream_refused(tombstoned_text.trim_end(), "line feed");
    assert_stream_refused(&tombstoned_text[..tombstoned_text.len() - 20], "truncated or corrupt");
    assert_stream_refused(
        &Session::build_plain("other").format_log(),
        "differs from the stored header",
    );
    assert_stream_refused(
        &tombstoned_text.replace(r#""kind":"plugin:dsh-tombstone","#, ""),
        "would not load",
    );
    assert_stream_refused(&format!("{text}{text}"), "would not load");

    let extended_session = Session::build_plain("plain").add_text_turn("meanwhile", "DSH went on");
    home.store_log(&extended_session, &extended_session.encode_log());
    assert_stream_refused(&tombstoned_text, "lacks the stored event");
    home.store_log(
        &extended_session,
        &[extended_session.encode_log(), b"garbage".to_vec()].concat(),
    );
    assert_stream_refused(&extended_session.format_log(), "cannot read the log to its end");
}

#[test]
fn write_log_requires_force_and_saves_original_for_changed_event() {
    let home = Home::with_subagent_tree();
    let old_bytes = home.read_log_bytes("family");
    let new_text = home.read_log_text("family").replace("output-2", "redacted");
    home.assert_refused(&new_text, "dsh-write-log family", 1, "--force");
    let receipt = home.run_with_stdin(&new_text, "dsh-write-log family --force").expect_record();
    assert_eq!(
        (home.read_log_text("family"), fs::read(receipt["saved"].as_str().unwrap()).unwrap()),
        (new_text, old_bytes)
    );
    assert!(!home.get_cache_record_path("family").exists());
}

#[test]
fn write_log_requires_force_for_prompt_wrapped_as_restored() {
    let home = Home::with_plain_session();
    let wrap_as_restored = |event: Value| match event["data"]["content"][0]["text"]
        == "prompt-4 fails"
    {
        true => {
            json!({"type": "dsh-plumbing/restored", "seq": event["seq"], "time": event["time"], "ignorable": true, "data": {"event": event}})
        }
        false => event,
    };
    let stream: String = home
        .run_command("dsh-cat-log plain")
        .expect_records()
        .into_iter()
        .map(|event| format!("{}\n", wrap_as_restored(event)))
        .collect();
    home.assert_refused(stream, "dsh-write-log plain", 1, "--force");
}

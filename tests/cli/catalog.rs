//! dsh-find-catalog, dsh-retire and the queue of deferred retirements.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Home, Session, get_field_values, split_frames};

fn read_queue(home: &Home) -> Value {
    serde_json::from_slice(
        &fs::read(home.path.join("plugin-subagent-delete-pending.json")).unwrap(),
    )
    .unwrap()
}

#[test]
fn find_catalog_lists_non_inherited_rows_with_state() {
    let home = Home::with_subagent_tree();
    fs::remove_dir_all(home.find_session_directory("a")).unwrap();
    let _lock = home.lock_session("grandchild");
    let rows = home.run_command("dsh-find-catalog family -r").expect_records();
    assert_eq!(get_field_values(&rows, "childId"), json!(["a", "b", "grandchild", "outside"]));
    assert_eq!(get_field_values(&rows, "present"), json!([false, true, true, null]));
    let expected_row = json!({
        "kind": "child", "session": "b", "log": home.find_log_path("b"), "seq": 12, "childId": "grandchild", "name": null, "label": "label of grandchild",
        "mode": "continuable", "depth": 2, "present": true, "running": true, "retired": false,
        "home": home.path, "active": 1_767_225_607_700_u64,
        "totalBytes": home.read_log_bytes("grandchild").len() + fs::read(home.get_cache_record_path("grandchild")).unwrap().len(),
    });
    assert_eq!(rows[2], expected_row);
    let list_child_ids =
        |flags| home.run_command(&format!("dsh-find-catalog {flags}")).get_field_values("childId");
    let matched_ids =
        ["--all --absent", "family --present", "--all --running", "family --mode external", "fork"]
            .map(list_child_ids);
    assert_eq!(json!(matched_ids), json!([["a"], ["b"], ["grandchild"], ["outside"], []]));
    assert_eq!(
        Home::new()
            .run_with_stdin(home.read_log_bytes("family"), "dsh-find-catalog")
            .get_field_values("present"),
        json!([null, null, null])
    );
}

#[test]
fn find_catalog_ignores_row_json_in_message_text() {
    let prompt = r#"{"type":"subagent/catalog","seq":1,"time":1,"data":{"childId":"x"}}"#;
    assert_eq!(
        Home::from_sessions(&[Session::new("s").add_text_turn(prompt, prompt)]).list_child_ids("s"),
        json!([])
    );
}

#[test]
fn retire_changes_one_line_and_one_frame_in_every_mode() {
    let command_lines = [
        "dsh-retire family --absent",
        "dsh-retire family --child a",
        "dsh-find-catalog --all --absent | dsh-retire --stdin",
        "dsh-cat-log family | dsh-retire --absent | dsh-write-log family",
    ];
    for command_line in command_lines {
        let home = Home::with_subagent_tree();
        fs::remove_dir_all(home.find_session_directory("a")).unwrap();
        let (text_before, bytes_before) =
            (home.read_log_text("family"), home.read_log_bytes("family"));
        home.run_command(command_line).expect_record();
        let text_after = home.read_log_text("family");
        let frames_after = split_frames(&home.read_log_bytes("family"));
        let changed_lines: Vec<_> =
            text_before.lines().zip(text_after.lines()).filter(|(old, new)| old != new).collect();
        let [(old, new)] = changed_lines[..] else {
            panic!("{command_line} changed {changed_lines:?}")
        };
        let [old, new] = [old, new].map(|line| serde_json::from_str::<Value>(line).unwrap());
        let data = json!({"childId": "a", "retiredAt": new["data"]["retiredAt"].as_u64().unwrap(), "row": old["data"]});
        assert_eq!(
            new,
            json!({"type": "subagent-delete/retired", "seq": old["seq"], "time": old["time"], "ignorable": true, "data": data})
        );
        assert_eq!(
            split_frames(&bytes_before)
                .iter()
                .zip(&frames_after)
                .filter(|(old, new)| old != new)
                .count(),
            1
        );
        assert_eq!(home.run_command(command_line).expect_text(), "");
        home.run_command("dsh-restore family --child a").assert_success();
        assert_eq!(home.read_log_text("family"), text_before);
    }
}

#[test]
fn retire_rejects_inherited_row_unknown_child_or_log_outside_home() {
    let home = Home::with_subagent_tree();
    home.assert_refused("", "dsh-retire fork --child a", 1, "inherited");
    home.assert_refused(
        "",
        "dsh-retire family --child a --child nobody",
        1,
        "no catalog row matches the child id nobody",
    );
    Home::new().assert_refused(
        home.read_log_bytes("family"),
        "dsh-retire --absent",
        1,
        "not in the home",
    );
    fs::copy(home.find_log_path("family"), home.temp_directory.path().join("copy.zstd")).unwrap();
    home.assert_refused("", "dsh-retire copy.zstd --absent", 1, "not in the home");
}

#[test]
fn retire_absent_skips_unreadable_child() {
    let home = Home::with_subagent_tree();
    fs::write(home.find_log_path("a"), "").unwrap();
    assert_eq!(home.run_command("dsh-retire family --absent").expect_text(), "");
}

#[test]
fn retire_rejects_v3_row_while_child_exists() {
    let home = Home::from_sessions(&[
        Session::new("old").set_version(3).add_text_turn("hi", "ho").add_catalog_row("a"),
        Session::build_child("a", "old"),
    ]);
    home.assert_refused("", "dsh-retire old --child a", 1, "dsh-rm-subagent");
    assert_eq!(home.run_command("dsh-rm-subagent old a").expect_record()["row"], "retired");
}

#[test]
fn retire_defer_queues_rows_of_locked_session() {
    let home = Home::with_subagent_tree();
    fs::write(
        home.path.join("plugin-subagent-delete-pending.json"),
        r#"{"gone": ["x"], "b": ["grandchild", "never"], "fork": ["a"]}"#,
    )
    .unwrap();
    let (lock, bytes_before) = (home.lock_session("family"), home.read_log_bytes("family"));
    assert_eq!(
        home.run_command("dsh-retire family --child a --child b --defer")
            .get_field_values("status"),
        json!(["deferred", "deferred"])
    );
    home.run_command("dsh-restore family --child b").expect_record();
    assert_eq!(
        home.run_command("dsh-retire --pending").get_field_values("status"),
        json!(["retired", "deferred"])
    );
    assert_eq!(
        (read_queue(&home), home.read_log_bytes("family")),
        (json!({"family": ["a"]}), bytes_before)
    );
    drop(lock);
    assert_eq!(home.run_command("dsh-retire --pending").get_field_values("childId"), json!(["a"]));
    assert_eq!(
        (read_queue(&home), home.list_child_ids("family")),
        (json!({}), json!(["b", "outside"]))
    );
}

#[test]
fn defer_does_not_overwrite_invalid_queue_file() {
    let home = Home::with_subagent_tree();
    fs::write(home.path.join("plugin-subagent-delete-pending.json"), "{\"family\": [").unwrap();
    let _lock = home.lock_session("family");
    home.assert_refused("", "dsh-retire family --child a --defer", 1, "invalid queue file");
    home.assert_refused("", "dsh-rm-subagent family a --defer", 1, "invalid queue file");
}

#[test]
fn restore_rebuilds_row_from_child_when_row_data_is_missing() {
    let add_retired_row = |session: Session, event_type, child_id| {
        session.add_event_with_fields(
            event_type,
            json!({"childId": child_id, "retiredAt": 9}),
            json!({"ignorable": true}),
        )
    };
    let parent = add_retired_row(
        add_retired_row(Session::build_plain("s"), "plugin:subagent-delete/retired", "a"),
        "subagent-delete/retired",
        "gone",
    );
    let home = Home::from_sessions(&[parent, Session::build_child("a", "s")]);
    home.assert_refused("", "dsh-restore s --child gone", 1, "its data was not kept");
    home.run_command("dsh-restore s --child a").assert_success();
    let expected_text = Session::build_plain("s").add_catalog_row("a").format_log();
    assert!(home.read_log_text("s").starts_with(&expected_text));
}

#[test]
fn restore_rejects_row_that_would_invalidate_log() {
    let data = json!({"childId": "a", "retiredAt": 1, "row": {"childId": "a", "mode": "odd"}});
    let session = Session::build_plain("s").add_event_with_fields(
        "subagent-delete/retired",
        data,
        json!({"ignorable": true}),
    );
    let home = Home::from_sessions(&[session]);
    home.assert_refused("", "dsh-restore s --child a", 1, "would not load the result");
}

//! `dsh-restore --list` and `--last`, and the exact undo of one edit.

use std::fs;

use serde_json::json;

use crate::support::{Home, Session, get_field_values, operation_model};

fn create_home() -> Home {
    let home = Home::with_subagent_tree();
    home.write_registry("/", &["family", "fork"]);
    home
}

#[test]
fn undo_restores_initial_home_after_concurrent_random_commands() {
    let undone_count: usize =
        (0..6).map(|seed| operation_model::run_and_undo_commands(&create_home(), seed, 10)).sum();
    assert!(undone_count > 40, "{undone_count}");
}

#[test]
fn list_has_one_record_per_command_and_no_conversation_text() {
    let home = create_home();
    let receipts = home.run_command("dsh-tombstone family -t 1,3").expect_records();
    for command_line in [
        "dsh-tombstone family -t 2 -n",
        "dsh-rm-subagent family a",
        "dsh-gc --all",
        "dsh-rm-session fork",
        "dsh-restore --last",
    ] {
        home.run_command(command_line).assert_success();
    }
    let operations = home.run_command("dsh-restore --list").expect_records();
    assert_eq!(
        get_field_values(&operations, "command"),
        json!(["dsh-restore", "dsh-rm-session", "dsh-gc", "dsh-rm-subagent", "dsh-tombstone"])
    );
    assert_eq!(get_field_values(&operations, "undoable"), json!([false, false, false, true, true]));
    assert_eq!(
        (&operations[4]["summary"], &operations[3]["sessions"]),
        (&json!("hid turns 1,3"), &json!(["a", "family"]))
    );
    assert_eq!(
        get_field_values(&receipts, "operationId"),
        json!([operations[4]["id"], operations[4]["id"]])
    );
    assert_eq!(
        home.run_command("dsh-restore --list a").get_field_values("command"),
        json!(["dsh-rm-subagent"])
    );
    let log_text =
        fs::read_to_string(home.path.join("dsh-plumbing/operations/log.ndjson")).unwrap();
    assert!(
        ["prompt", "answer", "label", "nightly"].iter().all(|word| !log_text.contains(word)),
        "{log_text}"
    );

    home.run_with_stdin(format!("{}\n", operations[4]), "dsh-restore --stdin").assert_success();
    assert_eq!(home.read_surface_seqs("family"), create_home().read_surface_seqs("family"));
    assert_eq!(home.list_child_ids("family"), json!(["b", "outside"]));
}

#[test]
fn undo_of_hide_keeps_earlier_hide_of_same_turn() {
    for undo_command in ["dsh-restore --stdin", "dsh-restore --last"] {
        let home = Home::with_plain_session();
        home.run_command("dsh-tombstone plain -t 2 --work --placeholder custom").assert_success();
        let (surface_seqs, token_count) =
            (home.read_surface_seqs("plain"), home.count_tokens("plain"));
        let receipts = home.run_command("dsh-tombstone plain -t 1-3").expect_text();
        let undo_receipts = home.run_with_stdin(receipts, undo_command).expect_records();
        assert_eq!(
            (home.read_surface_seqs("plain"), home.count_tokens("plain")),
            (surface_seqs, token_count)
        );
        assert_eq!(undo_receipts[0]["stillHidden"], json!([2]));
    }
}

#[test]
fn undo_selects_latest_operation_of_named_session_even_if_deleted() {
    let home = create_home();
    for command_line in
        ["dsh-rm-session fork", "dsh-tombstone family -t 1", "dsh-restore --last fo"]
    {
        home.run_command(command_line).assert_success();
    }
    assert!(home.list_session_ids().contains(&"fork".into()));
    assert_eq!(home.read_turn_states("family")[0], "hidden");
}

#[test]
fn undo_changes_nothing_after_erase_prune_or_compaction() {
    let home = create_home();
    home.run_command("dsh-rm-subagent family a").assert_success();
    home.run_command("dsh-gc --prune 0s").assert_success();
    home.assert_refused("", "dsh-restore --last", 1, "a was permanently deleted");

    home.run_command("dsh-tombstone fork -t 1").assert_success();
    let hide_record = format!("{}\n", home.run_command("dsh-restore --list").expect_records()[0]);
    home.run_command("dsh-erase fork --hidden -y").assert_success();
    home.assert_refused("", "dsh-restore --last", 1, "cannot be undone");
    home.assert_refused(hide_record, "dsh-restore --stdin", 1, "erased by dsh-erase");

    let session = Session::build_plain("s").add_foreign_tombstone(1..3);
    let home = Home::from_sessions(std::slice::from_ref(&session));
    home.run_command("dsh-restore s -t 1").assert_success();
    let compacted_session = Session::build_plain("s").add_compaction(1..3);
    home.store_log(&compacted_session, &compacted_session.encode_log());
    home.assert_refused("", "dsh-restore --last", 1, "a later compaction");
}

#[test]
fn undo_reverts_repair_import_and_piped_write() {
    let (home, source_home) =
        (create_home(), Home::from_sessions(&[Session::build_plain("guest")]));
    let (log_path, initial_state) =
        (home.find_log_path("fork"), operation_model::read_visible_state(&home));
    let misplaced_log_path =
        home.path.join("sessions/--other--/fork").join(log_path.file_name().unwrap());
    let torn_log = [home.read_log_bytes("fork"), b"ab".to_vec()].concat();
    fs::remove_dir_all(log_path.parent().unwrap()).unwrap();
    home.write_file(&misplaced_log_path, &torn_log);
    home.run_command("dsh-fsck fork --repair").assert_success();
    assert_eq!(home.find_log_path("fork"), log_path);
    home.run_with_args(
        "dsh-mv-session",
        &[&source_home.find_session_directory("guest"), &home.path],
    )
    .assert_success();
    for edits in ["dsh-tombstone -t 1-3 | dsh-retire --child a", "dsh-restore -t 2"] {
        home.run_command(&format!("dsh-cat-log family | {edits} | dsh-write-log family"))
            .assert_success();
    }
    (0..4).for_each(|_| drop(home.run_command("dsh-restore --last").assert_success()));
    assert_eq!(fs::read(misplaced_log_path).unwrap(), torn_log);
    assert_eq!(operation_model::read_visible_state(&home), initial_state);
}

#[test]
fn gc_bounds_operation_log_and_reader_skips_truncated_line() {
    let home = Home::with_plain_session();
    let lines: String = (0..1500).map(|index| format!("{}\n", json!({"id": index.to_string(), "class": "future", "undoActions": [{"action": "future"}]}))).collect();
    home.write_file("dsh-plumbing/operations/log.ndjson", lines + r#"{"id":"trunc"#);
    home.run_command("dsh-tombstone plain -t 1").assert_success();
    assert_eq!(home.run_command("dsh-gc --prune 1d").expect_record()["action"], "trimmed");
    assert_eq!(home.run_command("dsh-restore --list").expect_records().len(), 1000);
    assert_eq!(home.run_command("dsh-gc --prune 1d").expect_text(), "");
    home.run_command("dsh-restore --last").assert_success();
    home.assert_refused("", "dsh-restore --last", 1, "cannot be undone");
}

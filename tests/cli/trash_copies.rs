//! Commands on an id that has several copies, in the home, in the trash or beside its log.

use std::{
    fs,
    time::{SystemTime, UNIX_EPOCH},
};

use predicates::str::contains;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::{Home, Session};

const CONFLICT_PATH: &str = "sessions/--root--/s/session.v4.jsonl.sync-conflict-20270101-A.zstd";

fn build_short_session() -> Session {
    Session::new("s").add_text_turn("first", "one").add_catalog_row("a")
}

fn build_long_session() -> Session {
    build_short_session().add_text_turn("second", "two").add_catalog_row("b")
}

fn create_backup_home() -> Home {
    Home::from_sessions(&[build_short_session(), Session::build_child("a", "s")])
}

fn create_long_home() -> Home {
    let child = Session::build_child("a", "s").add_text_turn("LATER-PROMPT", "answer");
    Home::from_sessions(&[build_long_session(), child, Session::build_child("b", "s")])
}

/// Imports every session of `source`, and returns the receipts.
fn import_home(home: &Home, source: &Home) -> String {
    home.run_with_args("dsh-mv-session", &[&source.path, &home.temp_directory.path()]).expect_text()
}

/// Deletes the long copy of `s`, and imports the short one. Returns the deletion's receipt.
fn create_replaced_home() -> (Home, String) {
    let home = create_long_home();
    let receipt = home.run_command("dsh-rm-session s").expect_text();
    import_home(&home, &create_backup_home());
    (home, receipt)
}

/// Returns the trash records of `s`, newest first.
fn list_trash_records(home: &Home) -> Vec<String> {
    let records = home.run_command("dsh-ls-sessions --trash").expect_records();
    let records = records.iter().filter(|record| record["session"] == "s");
    records.map(|record| format!("{record}\n")).collect()
}

#[track_caller]
fn assert_long_copy_is_live(home: &Home) {
    assert_eq!(home.list_session_ids(), ["a", "b", "s"]);
    assert_eq!(home.read_log_text("s"), build_long_session().format_log());
    assert!(home.read_log_text("a").contains("LATER-PROMPT"));
}

#[test]
fn undo_of_delete_restores_copy_of_its_batch() {
    let (home, _) = create_replaced_home();
    for _ in 0..2 {
        home.run_command("dsh-restore --last").assert_success();
    }
    assert_long_copy_is_live(&home);
}

#[test]
fn undo_of_delete_finds_copy_after_reverted_restore() {
    let home = create_long_home();
    for command_line in ["dsh-rm-session s", "dsh-restore --trashed s", "dsh-restore --last"] {
        home.run_command(command_line).assert_success();
    }
    import_home(&home, &create_backup_home());
    for _ in 0..2 {
        home.run_command("dsh-restore --last").assert_success();
    }
    assert_long_copy_is_live(&home);
}

#[test]
fn record_or_receipt_restores_its_copy_unless_another_is_live() {
    for uses_receipt in [false, true] {
        let (home, receipt) = create_replaced_home();
        let input = if uses_receipt { receipt } else { list_trash_records(&home).remove(0) };
        home.assert_refused(&input, "dsh-restore --stdin", 1, "the home has another copy of s");
        home.run_command("dsh-rm-session s").assert_success();
        for _ in 0..2 {
            home.run_with_stdin(&input, "dsh-restore --stdin").assert_success();
            assert_long_copy_is_live(&home);
        }
    }
}

#[test]
fn restore_of_one_copy_leaves_subagents_of_another() {
    let (home, _) = create_replaced_home();
    home.run_command("dsh-rm-session s").assert_success();
    home.run_command("dsh-restore --trashed s").assert_success();
    assert_eq!(home.list_session_ids(), ["a", "s"]);
}

#[test]
fn permanent_delete_of_record_keeps_other_copy() {
    let (home, _) = create_replaced_home();
    home.run_command("dsh-rm-session s").assert_success();
    let record = list_trash_records(&home).remove(0);
    let result = home.run_with_stdin(&record, "dsh-rm-session --permanent --stdin");
    assert_eq!(result.get_field_values("session"), json!(["s", "a"]));
    home.assert_refused(&record, "dsh-restore --stdin", 1, "is no longer in the trash");
    home.run_command("dsh-restore --trashed s").assert_success();
    assert_long_copy_is_live(&home);
    assert_eq!(home.run_command("dsh-ls-sessions --trash").expect_text(), "");
}

#[test]
fn undo_of_import_requires_force_after_later_conversation() {
    for id in ["s", "a"] {
        let home = Home::new();
        import_home(&home, &create_backup_home());
        let time_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64 + 1;
        let set_time = |line: &str| {
            let mut event: Value = serde_json::from_str(line).unwrap();
            if let Some(time) = event.get_mut("time") {
                *time = time_ms.into();
            }
            format!("{event}\n")
        };
        let frames = home.read_log_text(id).lines().map(set_time).collect::<Vec<_>>();
        let frames = frames.iter().flat_map(|line| zstd::encode_all(line.as_bytes(), 1).unwrap());
        fs::write(home.find_log_path(id), frames.collect::<Vec<_>>()).unwrap();
        let expected_message = format!("{id} has conversation that was added later");
        home.assert_refused("", "dsh-restore --last", 1, &expected_message);
        home.run_command("dsh-restore --last --force").assert_success();
        assert!(home.list_session_ids().is_empty());
    }
}

#[test]
fn undo_of_unused_new_session_needs_no_force() {
    let home = Home::with_plain_session();
    home.run_command("dsh-cat-log plain | dsh-write-log --new").assert_success();
    home.run_command("dsh-restore --last").assert_success();
    assert_eq!(home.list_session_ids(), ["plain"]);
}

#[test]
fn repair_moves_subagent_of_diverged_copy_to_new_session() {
    let home = create_long_home();
    let main_session = build_short_session().add_text_turn("other prompt", "other answer");
    home.store_log(&main_session, &main_session.encode_log());
    home.write_file(CONFLICT_PATH, build_long_session().encode_log());
    let child_bytes = home.read_log_bytes("b");
    home.run_command("dsh-fsck s --repair").assert_success();
    home.run_command("dsh-restore --last").assert_success();
    assert_eq!(home.list_session_ids(), ["a", "b", "s"]);
    assert_eq!(home.read_log_bytes("b"), child_bytes);

    home.run_command("dsh-fsck s --repair").assert_success();
    let new_id = home.list_session_ids().pop().unwrap();
    assert_eq!(
        (home.list_child_ids("s"), home.list_child_ids(&new_id)),
        (json!(["a"]), json!(["b"]))
    );
    home.run_command("dsh-rm-session s --permanent").assert_success();
    assert_eq!(home.list_session_ids(), ["b", &new_id]);
    home.run_command("dsh-fsck --all").assert_success();
}

#[cfg(unix)]
#[test]
fn prune_keeps_link_target_of_live_session() {
    let home = Home::with_plain_session();
    let (link, target) =
        (home.find_session_directory("plain"), home.temp_directory.path().join("target"));
    fs::rename(&link, &target).unwrap();
    std::os::unix::fs::symlink(&target, &link).unwrap();
    home.run_command("dsh-rm-session plain").assert_success();
    std::os::unix::fs::symlink(&target, &link).unwrap();
    home.run_with_args("dsh-mv-session plain", &[&home.temp_directory.path()]).assert_success();
    let log_text = home.read_log_text("plain");
    home.run_command("dsh-gc --prune 0min").assert_success();
    assert_eq!((home.read_log_text("plain"), count_trash_items(&home)), (log_text, 0));
}

#[cfg(unix)]
fn count_trash_items(home: &Home) -> usize {
    home.run_command("dsh-ls-sessions --trash").expect_records().len()
}

#[test]
fn repair_restores_image_from_trash() {
    let image = b"GIF89a\x01\0\x01\0\0\0\0;";
    let hash: String = Sha256::digest(image).iter().map(|byte| format!("{byte:02x}")).collect();
    let attachment = json!({"attachmentId": format!("sha256:{hash}"), "mediaType": "image/gif", "bytes": image.len(), "width": 1, "height": 1});
    let (home, session) = (Home::new(), Session::build_plain("plain"));
    let log_bytes = session.encode_mutated_log("user/message", |event| {
        event["data"]["content"] = json!([{"type": "image", "attachment": attachment}])
    });
    home.store_log(&session, &log_bytes);
    let object_path = format!("objects/{}/{hash}", &hash[..2]);
    home.write_file(format!("dsh-plumbing/trash/1-batch/attachments/{object_path}"), image);
    for command_line in ["dsh-fsck plain --repair -n", "dsh-fsck plain --repair"] {
        let output = home.run_command(command_line).expect_text();
        assert!(output.contains("restored 1 of the attachments from the trash"), "{output}");
    }
    assert_eq!(home.read_log_bytes("plain"), log_bytes);
    assert_eq!(fs::read(home.path.join("attachments/v1").join(object_path)).unwrap(), image);
}

#[test]
fn import_reports_conflict_copy() {
    let (home, source) = (Home::new(), create_backup_home());
    source.write_file(CONFLICT_PATH, build_long_session().encode_log());
    let result = home.run_with_args("dsh-mv-session", &[&source.path, &home.temp_directory.path()]);
    result.0.success().stderr(contains("sync-conflict")).stderr(contains("dsh-fsck --repair"));
}

#[test]
fn receipt_undoes_move_or_import() {
    let home = Home::new();
    let import_receipt = import_home(&home, &create_backup_home());
    let log_path = home.find_log_path("s");
    let move_receipt = home.run_with_args("dsh-mv-session s", &[&home.path]).expect_text();
    home.run_with_stdin(move_receipt, "dsh-restore --stdin").assert_success();
    assert_eq!(home.find_log_path("s"), log_path);
    home.run_with_stdin(import_receipt, "dsh-restore --stdin").assert_success();
    assert!(home.list_session_ids().is_empty());
}

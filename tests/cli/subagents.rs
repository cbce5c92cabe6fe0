//! dsh-rm-subagent, the trash, and restoring deleted subagents.

use std::fs;

use serde_json::json;

use crate::support::{Home, Session, get_field_values, strip_run_fields};

#[test]
fn rm_subagent_all_children_removes_rows_and_cache_records_reversibly() {
    let home = Home::with_subagent_tree();
    let child_bytes = home.read_log_bytes("b");
    let grandchild_bytes = home.read_log_bytes("grandchild");
    fs::write(home.get_cache_record_path("a").with_extension("json.bak.1"), "{}").unwrap();
    let dry_run_receipts =
        home.run_command("dsh-rm-subagent family --all-children -n").expect_records();
    assert_eq!(home.list_session_ids().len(), 5);

    let result = home.run_command("dsh-rm-subagent family --all-children").assert_success();
    assert_eq!(strip_run_fields(result.parse_stdout_records()), strip_run_fields(dry_run_receipts));
    assert_eq!(
        get_field_values(&result.parse_stdout_records(), "childId"),
        json!(["a", "b", "grandchild"])
    );
    assert_eq!(
        get_field_values(&result.parse_stdout_records(), "row"),
        json!(["retired", "retired", "none"])
    );
    assert_eq!(
        (home.list_session_ids(), home.list_child_ids("family")),
        (vec!["family".into(), "fork".into()], json!(["outside"]))
    );
    assert_eq!(fs::read_dir(home.get_cache_record_path("a").parent().unwrap()).unwrap().count(), 1);
    let trash_records = home.run_command("dsh-ls-sessions --trash").expect_records();
    assert_eq!(
        (get_field_values(&trash_records, "session"), &trash_records[1]["bytes"]),
        (json!(["a", "b", "grandchild"]), &json!(child_bytes.len()))
    );

    home.assert_refused("", "dsh-restore family --child grandchild", 1, "restore b instead");
    assert_eq!(
        home.run_command("dsh-restore family --child b").expect_record()["sessions"],
        json!(["b", "grandchild"])
    );
    assert_eq!(
        (
            home.read_log_bytes("b"),
            home.read_log_bytes("grandchild"),
            home.list_child_ids("family")
        ),
        (child_bytes, grandchild_bytes, json!(["b", "outside"]))
    );
    assert!(fs::read_to_string(home.get_cache_record_path("b")).unwrap().contains("cached title"));
    assert_eq!(
        home.run_command("dsh-ls-sessions --trash").get_field_values("session"),
        json!(["a"])
    );
}

#[test]
fn rm_subagent_retires_grandchild_row_in_direct_parent() {
    let home = Home::with_subagent_tree();
    let _lock = home.lock_session("family");
    let root_bytes = home.read_log_bytes("family");
    assert_eq!(
        home.run_command("dsh-rm-subagent family grandchild").expect_record()["session"],
        "b"
    );
    assert_eq!((home.list_child_ids("b"), home.read_log_bytes("family")), (json!([]), root_bytes));
    assert_eq!(
        home.run_command("dsh-rm-subagent family grandchild").expect_record()["status"],
        "already_absent"
    );
    home.run_command("dsh-restore family --child grandchild").assert_success();
    assert_eq!(
        (home.list_child_ids("b"), home.list_session_ids().len()),
        (json!(["grandchild"]), 5)
    );
}

#[test]
fn restore_skips_separately_deleted_descendant() {
    let home = Home::with_subagent_tree();
    home.run_command("dsh-rm-subagent family grandchild").assert_success();
    home.run_command("dsh-rm-subagent family b").assert_success();
    assert_eq!(
        home.run_command("dsh-restore family --child b").expect_record()["sessions"],
        json!(["b"])
    );
}

#[test]
fn rm_subagent_rejects_non_descendants() {
    let home = Home::with_subagent_tree();
    home.assert_refused("", "dsh-rm-subagent family a b", 1, "--recursive");
    for arguments in ["family fork", "family family", "fork a", "a b", "b family"] {
        home.assert_refused(
            "",
            &format!("dsh-rm-subagent {arguments} -r"),
            1,
            "is not a direct or indirect subagent of",
        );
    }
    assert_eq!(
        home.run_command("dsh-rm-subagent family grand -n").expect_record()["childId"],
        "grandchild"
    );
    home.assert_refused("", "dsh-rm-subagent family ../fork", 1, "has no subagent");
    home.assert_refused("", "dsh-rm-subagent family outside", 1, "external");
    home.assert_refused(
        "",
        "dsh-ls-sessions --subagents | dsh-rm-subagent --stdin",
        1,
        "is not an orphan",
    );
    home.assert_refused("", "dsh-rm-subagent family", 2, "pass exactly one of");
    assert_eq!(home.run_command("dsh-rm-subagent fork --all-children").expect_text(), "");
    assert_eq!(home.list_session_ids().len(), 5);
}

#[test]
fn rm_subagent_rejects_session_linked_only_by_catalog_row() {
    let home = Home::from_sessions(&[
        Session::build_plain("s").add_catalog_row("other"),
        Session::build_plain("other"),
    ]);
    home.assert_refused(
        "",
        "dsh-rm-subagent s other",
        1,
        "is not a direct or indirect subagent of",
    );
    assert_eq!(home.run_command("dsh-rm-subagent s --all-children").expect_text(), "");
}

#[test]
fn rm_subagent_aborts_when_child_or_parent_is_locked() {
    let home = Home::with_subagent_tree();
    let child_lock = home.lock_session("grandchild");
    home.assert_refused(
        "",
        "dsh-rm-subagent family --all-children --defer",
        75,
        "grandchild: busy",
    );
    drop(child_lock);
    let parent_lock = home.lock_session("family");
    home.assert_refused("", "dsh-rm-subagent family a", 75, "DSH holds this session");
    assert_eq!(
        home.run_command("dsh-rm-subagent family a --defer").expect_record()["row"],
        "deferred"
    );
    drop(parent_lock);
    home.run_command("dsh-retire --pending").expect_record();
    assert_eq!(
        (home.list_child_ids("family"), home.list_session_ids().len()),
        (json!(["b", "outside"]), 4)
    );
}

#[test]
fn rm_subagent_retires_row_of_absent_child() {
    let home = Home::with_subagent_tree();
    fs::remove_dir_all(home.find_session_directory("a")).unwrap();
    let receipt = home.run_command("dsh-rm-subagent family a").expect_record();
    assert_eq!(
        (&receipt["status"], &receipt["row"]),
        (&json!("already_absent"), &json!("retired"))
    );
    assert!(!home.get_cache_record_path("a").exists());
}

#[test]
fn rm_subagent_stdin_accepts_child_and_orphan_records() {
    let home = Home::with_subagent_tree();
    home.run_command("dsh-find-catalog family -r | dsh-rm-subagent --stdin").assert_success();
    assert_eq!(home.list_session_ids(), ["family", "fork"]);

    let home = Home::with_subagent_tree();
    fs::remove_dir_all(home.find_session_directory("family")).unwrap();
    home.run_command("dsh-ls-sessions --orphans | dsh-rm-subagent --stdin -r").assert_success();
    assert_eq!(home.list_session_ids(), ["fork"]);
}

#[test]
fn rm_subagent_does_not_modify_pre_v3_parent() {
    let home = Home::from_sessions(&[
        Session::new("old").set_version(0).add_text_turn("hi", "ho"),
        Session::build_child("a", "old"),
    ]);
    let bytes_before = home.read_log_bytes("old");
    assert_eq!(
        home.run_command("dsh-rm-subagent old --all-children").expect_record()["row"],
        "none"
    );
    home.run_command("dsh-restore old --child a").expect_record();
    assert_eq!((home.read_log_bytes("old"), home.list_session_ids().len()), (bytes_before, 2));
}

#[test]
fn rm_subagent_keeps_children_when_parent_is_corrupt() {
    let home = Home::with_subagent_tree();
    let mut corrupt_bytes = home.read_log_bytes("family");
    *corrupt_bytes.last_mut().unwrap() ^= 1;
    fs::write(home.find_log_path("family"), corrupt_bytes).unwrap();
    home.assert_refused("", "dsh-rm-subagent family a", 1, "damaged");
}

#[test]
fn rm_subagent_reports_team_member() {
    let parent = Session::build_plain("s")
        .add_catalog_row("a")
        .add_event("team/member", json!({"member": {"id": "a"}}));
    let home = Home::from_sessions(&[parent, Session::build_child("a", "s")]);
    assert_eq!(home.run_command("dsh-rm-subagent s a").expect_record()["teamMember"], true);
}

#[test]
fn empty_trash_keeps_saved_logs() {
    let home = Home::with_subagent_tree();
    home.run_command("dsh-rm-subagent family a --permanent").assert_success();
    assert_eq!(home.run_command("dsh-ls-sessions --trash").expect_text(), "");
    home.run_command("dsh-rm-subagent family b -r").assert_success();
    home.run_with_stdin(
        home.read_log_text("fork").replace("answer-1", "other"),
        "dsh-write-log fork --force",
    )
    .assert_success();
    assert_eq!(
        home.run_command("dsh-rm-subagent --empty-trash").get_field_values("childId"),
        json!(["b", "grandchild"])
    );
    assert_eq!(
        home.run_command("dsh-ls-sessions --trash").expect_record()["trash"]["what"],
        "saved-log"
    );
}

#[test]
#[cfg(target_os = "linux")]
fn trash_supports_separate_file_system() {
    use std::os::unix::fs::{MetadataExt, symlink};
    let home = Home::with_subagent_tree();
    let external_directory = tempfile::tempdir_in("/dev/shm").unwrap();
    assert_ne!(
        external_directory.path().metadata().unwrap().dev(),
        home.path.metadata().unwrap().dev()
    );
    symlink(external_directory.path(), home.path.join("dsh-plumbing")).unwrap();
    let bytes_before = home.read_log_bytes("grandchild");
    home.run_command("dsh-rm-subagent family --all-children").assert_success();
    assert_eq!(home.list_session_ids().len(), 2);
    assert_eq!(external_directory.path().join("trash").metadata().unwrap().mode() & 0o777, 0o700);
    home.run_command("dsh-restore family --child b").assert_success();
    assert_eq!(home.read_log_bytes("grandchild"), bytes_before);
}

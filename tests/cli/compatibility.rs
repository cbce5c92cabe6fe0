//! Every release must read the data that earlier releases wrote. Never regenerate these fixtures.

use serde_json::json;

use crate::support::{Home, sample};

/// The fixture is the sample home after these edits: tombstone turns 1-3, restore turn 2, delete
/// c1a0e6d2, and defer retiring the row of 9d41b7f0.
#[test]
fn commands_read_tombstones_retired_rows_trash_and_queue_from_0_1_0() {
    let home = Home::copy_from(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored-0.1.0"));
    assert_eq!(home.read_turn_states("3f59"), json!(["hidden", "visible", "hidden", "visible"]));
    assert_eq!(
        home.run_command("dsh-retire --pending").get_field_values("childId"),
        json!(["9d41b7f0"])
    );
    home.run_command("dsh-restore 3f59 -t 1- --child c1a0e6d2 --child 9d41b7f0").assert_success();

    let initial_home = Home::from_sessions(&sample::build_sessions());
    let read_state = |home: &Home| {
        (home.read_surface_seqs("3f59"), home.list_child_ids("3f59"), home.list_session_ids())
    };
    assert_eq!(read_state(&home), read_state(&initial_home));
    assert!(home.get_cache_record_path("c1a0e6d2").exists());
}

/// The fixture is the sample home after these edits: tombstone turns 1-3, restore turn 2, erase
/// turn 4, repair and then delete c1a0e6d2, and delete the session.
#[test]
fn commands_read_narrowed_tombstones_erased_turns_and_trash_from_0_2_0() {
    let home = Home::copy_from(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored-0.2.0"));
    assert_eq!(home.run_command("dsh-ls-sessions --trash").expect_records().len(), 3);
    home.run_command("dsh-restore --trashed 3f59").assert_success();
    assert_eq!(home.read_turn_states("3f59"), json!(["hidden", "visible", "hidden", "hidden"]));
    home.run_command("dsh-restore 3f59 -t 1-3 --child c1a0e6d2").assert_success();
    home.assert_refused("", "dsh-restore 3f59 -t 4", 1, "erased");
    assert_eq!(home.read_turn_states("3f59"), json!(["visible", "visible", "visible", "hidden"]));
    assert_eq!(home.list_child_ids("3f59"), json!(["c1a0e6d2", "9d41b7f0"]));
    assert_eq!(
        home.run_command("dsh-ls-sessions --trash").expect_record()["trash"]["what"],
        "saved-log"
    );
}

/// The fixture is the sample home, with a pinned workspace entry and a schedule, after these edits:
/// hide the tool calls of turns 1 and 3, erase turn 4, recompress both logs, and delete the session.
#[test]
fn restore_recovers_session_registry_entries_and_hidden_steps_from_0_2_0() {
    let home = Home::copy_from(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored-0.2.0-registry"));
    let read_storage = |name| home.read_storage(name);
    home.run_command("dsh-restore --trashed 3f59").assert_success();
    assert_eq!(home.list_session_ids(), ["c1a0e6d2", "session-3f59c2e1"]);
    let (workspaces, ids) = (read_storage("workspace.json"), json!(["session-3f59c2e1"]));
    assert_eq!(workspaces["tables"]["workspaces"]["w1"]["sessionIds"], ids);
    assert_eq!(workspaces["global"]["pinnedSessionIds"], ids);
    let task = &read_storage("schedule.json")["tables"]["tasks"]["t1"];
    assert_eq!(task["record"]["prompt"], "Run the build");

    let initial_home = Home::from_sessions(&sample::build_sessions());
    initial_home.run_command("dsh-tombstone 3f59 -t 4").assert_success();
    let read_turn_tokens =
        |home: &Home| home.run_command("dsh-turns 3f59").get_field_values("tokens");
    assert_ne!(read_turn_tokens(&home), read_turn_tokens(&initial_home));
    home.run_command("dsh-restore 3f59 -t 1,3").assert_success();
    assert_eq!(read_turn_tokens(&home), read_turn_tokens(&initial_home));
    home.assert_refused("", "dsh-restore 3f59 -t 4", 1, "erased");
}

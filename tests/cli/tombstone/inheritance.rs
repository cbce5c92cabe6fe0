//! Hides and restores in the subagents and forks that inherited the messages.

use serde_json::json;

use crate::support::{Home, Session};

const IDS: [&str; 5] = ["origin", "child", "grandchild", "fork", "fork-child"];

fn build_seeded_child(parent: &Session, id: &str) -> Session {
    let mut child = parent.build_fork(id).add_text_turn("the task", "the report");
    child.header["origin"] = "subagent".into();
    child
}

fn create_home() -> Home {
    let origin = Session::build_plain("origin");
    let (child, fork) = (build_seeded_child(&origin, "child"), origin.build_fork("fork"));
    let (grandchild, fork_child) =
        (build_seeded_child(&child, "grandchild"), build_seeded_child(&fork, "fork-child"));
    Home::from_sessions(&[origin, child, grandchild, fork, fork_child])
}

/// Returns the sessions in which turn 2 is hidden.
fn list_hiding_ids(home: &Home) -> Vec<&'static str> {
    IDS.into_iter().filter(|id| home.read_turn_states(id)[1] == "hidden").collect()
}

#[test]
fn hide_and_undo_reach_seeded_subagents() {
    let home = create_home();
    let receipt = home.run_command("dsh-tombstone origin -t 2").expect_record();
    assert_eq!(
        (&receipt["subagents"], &receipt["forks"]),
        (&json!(["child", "grandchild"]), &json!(["fork"]))
    );
    assert_eq!(list_hiding_ids(&home), IDS[..3]);
    home.run_command("dsh-restore origin -t 2").assert_success();
    assert_eq!(list_hiding_ids(&home), IDS[..0]);
    home.run_command("dsh-restore --last").assert_success();
    assert_eq!(list_hiding_ids(&home), IDS[..3]);
    home.run_command("dsh-restore --last").assert_success();
    assert_eq!(list_hiding_ids(&home), IDS[..0]);
    let inherited_flags = home.run_command("dsh-turns child -t 5-6").get_field_values("inherited");
    assert_eq!(inherited_flags, json!([true, false]));
}

#[test]
fn undo_preserves_separate_hide_in_subagent() {
    let home = create_home();
    home.run_command("dsh-tombstone grandchild -t 2").assert_success();
    home.run_command("dsh-tombstone origin -t 2-3").assert_success();
    home.run_command("dsh-restore --last").assert_success();
    assert_eq!(list_hiding_ids(&home), ["grandchild"]);
    assert_eq!(home.read_turn_states("grandchild")[2], "visible");
}

#[test]
fn forks_flag_reaches_user_forks_and_their_subagents() {
    let home = create_home();
    for undo_command in ["dsh-restore --last", "dsh-restore origin -t 2 --forks"] {
        let receipts = home.run_command("dsh-tombstone origin -t 2 --forks");
        assert_eq!(receipts.get_field_values("session"), json!(["origin", "fork"]));
        assert_eq!(list_hiding_ids(&home), IDS);
        home.run_command(undo_command).assert_success();
        assert_eq!(list_hiding_ids(&home), IDS[..0]);
    }
}

#[test]
fn records_of_origin_and_subagent_are_combined() {
    let home = create_home();
    let records = home.run_command("dsh-turns child -t 6").expect_text()
        + &home.run_command("dsh-turns origin -t 2").expect_text();
    home.run_with_stdin(records, "dsh-tombstone --stdin").assert_success();
    assert_eq!(list_hiding_ids(&home), IDS[..3]);
    assert_eq!(home.read_turn_states("child")[5], "hidden");
}

#[test]
fn bare_like_finds_origin_of_log_on_stdin() {
    let home = create_home();
    home.run_command("dsh-tombstone origin -t 2").assert_success();
    let turn = home.run_command("dsh-cat-log fork | dsh-tombstone --like | dsh-turns -t 2");
    assert_eq!(turn.expect_record()["state"], "hidden");
    home.assert_refused(
        Session::build_plain("absent").format_log(),
        "dsh-tombstone --like",
        1,
        "not in the home",
    );
}

#[test]
fn hide_reaches_subagent_in_trash() {
    let home = create_home();
    home.run_command("dsh-rm-subagent origin child -r").assert_success();
    home.run_command("dsh-tombstone origin -t 2").assert_success();
    home.run_command("dsh-restore origin --child child").assert_success();
    assert_eq!(list_hiding_ids(&home), IDS[..3]);
}

//! dsh-restore with turn selectors.

use serde_json::json;

use crate::support::{Home, Session, random_edits::RandomEditModel};

#[test]
fn restore_preserves_seq_and_original_event_of_tombstone() {
    let home = Home::with_plain_session();
    let surface_before = home.read_surface_seqs("plain");
    home.run_command("dsh-tombstone plain -t 2").assert_success();
    let events_before = home.run_command("dsh-cat-log plain").expect_records();
    let receipt = home.run_command("dsh-restore plain -t 2").expect_record();
    assert_eq!((&receipt["turns"], home.read_surface_seqs("plain")), (&json!([2]), surface_before));

    let events_after = home.run_command("dsh-cat-log plain").expect_records();
    let unchanged_count = events_before.len() - 2;
    assert_eq!(
        (&events_after[..unchanged_count], events_after.len()),
        (&events_before[..unchanged_count], events_before.len())
    );
    for (old, new) in events_before[unchanged_count..].iter().zip(&events_after[unchanged_count..])
    {
        let expected = json!({"type": "dsh-plumbing/restored", "seq": old["seq"], "time": old["time"], "ignorable": true, "data": {"event": old}});
        assert_eq!(*new, expected);
    }
    let files_after = home.read_files();
    assert_eq!(
        home.run_command(&format!("dsh-restore plain -t 2 --seq {}", receipt["seq"])).expect_text(),
        ""
    );
    assert!(home.read_files() == files_after);
    home.assert_refused("", "dsh-restore plain --seq 3", 1, "not a tombstone");
}

#[test]
fn partial_restore_keeps_other_turns_hidden() {
    let home = Home::with_plain_session();
    home.run_command("dsh-tombstone plain -t 2-5").assert_success();
    assert_eq!(
        home.run_command("dsh-restore plain -t 3").expect_record()["stillHidden"],
        json!([2, 4, 5])
    );
    assert_eq!(
        home.read_turn_states("plain"),
        json!(["visible", "hidden", "visible", "hidden", "hidden"])
    );
    assert_eq!(home.run_command("dsh-trace plain").get_field_values("turns"), json!([[4, 5], [2]]));
}

#[test]
fn restore_reverts_nested_foreign_tombstones() {
    let session = Session::build_plain("s");
    let home = Home::from_sessions(&[session
        .clone()
        .add_foreign_tombstone(3..7)
        .add_foreign_tombstone(1..4)
        .add_foreign_tombstone(1..2)]);
    home.run_command("dsh-restore s -t 1").assert_success();
    assert_eq!(
        home.read_turn_states("s"),
        json!(["visible", "hidden", "visible", "visible", "visible"])
    );
    home.run_command("dsh-turns s | dsh-restore --stdin").assert_success();
    assert_eq!(home.read_surface_seqs("s"), session.get_surface_seqs(0..session.surface.len()));
}

#[test]
fn restore_rejects_compacted_tombstone() {
    let home = Home::from_sessions(&[Session::build_plain("s")
        .add_foreign_tombstone(3..7)
        .add_compaction(1..5)]);
    home.assert_refused("", "dsh-restore s -t 2", 1, "a later compaction");
    assert_eq!(home.run_command("dsh-trace s").expect_record()["restorable"], false);
}

#[test]
fn restore_recovers_initial_state_after_random_edits() {
    let home = Home::new();
    for seed in 0..if cfg!(windows) { 1 } else { 8 } {
        let mut model = RandomEditModel::create_session(&home, seed);
        (0..16).for_each(|_| model.apply_random_edit(&home));
        model.restore_all(&home);
    }
}

#[test]
fn partial_restore_validates_events_after_tombstone() {
    let session =
        Session::build_plain("s").add_foreign_tombstone(3..12).add_text_turn("later", "talk");
    // The restore removes the tombstone that this price row references.
    let seq = session.surface[3].0;
    let price_row = json!({"shadowedRange": {"start": seq, "end": seq}, "shadowedSeqs": [seq], "shadowedTokenCount": 1});
    let home = Home::from_sessions(&[session.add_event("compaction/prune", price_row)]);
    home.run_command("dsh-fsck s").assert_success();
    home.assert_refused("", "dsh-restore s -t 2", 1, "DSH would not load the result");
}

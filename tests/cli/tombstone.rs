//! dsh-tombstone.

mod context;
mod inheritance;

use serde_json::{Value, json};

use crate::support::{
    CommandResult, Home, Session, get_field_values, split_frames, strip_run_fields,
};

fn read_last_events(home: &Home, id: &str, event_count: usize) -> Vec<Value> {
    let events = home.run_command(&format!("dsh-cat-log {id}")).expect_records();
    events[events.len() - event_count..].to_vec()
}

#[test]
fn tombstone_matches_documented_schema_with_exact_price_row() {
    let session = Session::build_plain("plain");
    let (home, removed_seqs) = (Home::with_plain_session(), session.get_surface_seqs(3..12));
    let tokens_before = home.count_tokens("plain");
    let metered_tokens = session.surface[3..12].iter().map(|node| node.1).sum::<u64>();
    let receipt = home.run_command("dsh-tombstone plain --turn 2-3").expect_record();
    assert_eq!(
        (&receipt["seq"], &receipt["turns"], &receipt["removed"]),
        (&json!(session.next_seq + 1), &json!([2, 3]), &json!(removed_seqs))
    );
    assert_eq!(receipt["tokensFreed"], tokens_before - home.count_tokens("plain"));

    let [price_row, tombstone] = &read_last_events(&home, "plain", 2)[..] else { unreachable!() };
    let range = json!({"start": removed_seqs[0], "end": removed_seqs[8]});
    assert_eq!(
        price_row["data"],
        json!({"shadowedRange": range, "shadowedSeqs": removed_seqs, "shadowedTokenCount": metered_tokens})
    );
    let source = json!({"kind": "plugin:dsh-tombstone", "producer": "session-tools", "action": "delete", "removed": removed_seqs, "turn": 2});
    let data = json!({"content": [{"type": "text", "text": "[已删除第 2~3 轮]"}], "source": source, "role": "user", "id": tombstone["data"]["id"]});
    assert_eq!((&tombstone["data"], &tombstone["sourceEventSeqs"]), (&data, &json!(removed_seqs)));
    assert_eq!(
        tombstone["surfaceOp"],
        json!({"op": "replace", "startSeq": removed_seqs[0], "endSeq": removed_seqs[8]})
    );

    let stored_frames = split_frames(&home.read_log_bytes("plain"));
    assert_eq!(stored_frames[..stored_frames.len() - 1], split_frames(&session.encode_log()));
}

#[test]
fn tombstone_from_preserves_system_prompt_and_earlier_tombstones() {
    let home = Home::with_plain_session();
    let system_prompt_seq = home.read_surface_seqs("plain")[0];
    let earlier_tombstone_seq =
        home.run_command("dsh-tombstone plain -t 3").expect_record()["seq"].clone();
    let receipts = home.run_command("dsh-tombstone plain --from 1").expect_records();
    assert_eq!(
        (get_field_values(&receipts, "turns"), &receipts[0]["action"]),
        (json!([[1, 2], [4, 5]]), &json!("truncate"))
    );
    assert_eq!(
        json!(home.read_surface_seqs("plain")),
        json!([system_prompt_seq, receipts[0]["seq"], earlier_tombstone_seq, receipts[1]["seq"]])
    );
}

#[test]
fn tombstone_of_turn_without_reply_hides_no_other_turn() {
    let home = Home::with_plain_session();
    home.run_command("dsh-tombstone plain -t 4").assert_success();
    assert_eq!(
        home.read_turn_states("plain"),
        json!(["visible", "visible", "visible", "hidden", "visible"])
    );
}

#[test]
fn tombstone_modifies_nothing_on_repeat_or_dry_run() {
    let home = Home::with_plain_session();
    let files_before = home.read_files();
    let lock = home.lock_session("plain");
    let dry_run_receipts = home.run_command("dsh-tombstone plain -t 1,3 -n").expect_records();
    assert_eq!(
        crate::support::get_field_values(dry_run_receipts[0]["plan"].as_array().unwrap(), "step"),
        json!(["trim-cache-record", "append-log"])
    );
    assert!(home.read_files() == files_before);
    drop(lock);
    assert_eq!(
        strip_run_fields(home.run_command("dsh-tombstone plain -t 1,3").expect_records()),
        strip_run_fields(dry_run_receipts)
    );
    let files_after = home.read_files();
    assert_eq!(home.run_command("dsh-tombstone plain -t 1,3").expect_text(), "");
    assert!(home.read_files() == files_after);
}

#[test]
fn tombstone_hides_pruned_result_with_its_original_turn() {
    let session = Session::build_plain("s")
        .begin_turn("prompt-6")
        .prune_last_tool_result()
        .finish_turn_with_answer("answer-6");
    let home = Home::from_sessions(&[session]);
    assert_eq!(
        home.run_command("dsh-tombstone s -t 6").expect_record()["removed"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    home.run_command("dsh-tombstone s -t 5").assert_success();
    assert!(!home.run_command("dsh-cat-log s --surface").expect_text().contains("pruned"));
    assert!(home.run_command("dsh-trace s -t 5 --full").expect_text().contains("output-5"));
}

#[test]
fn price_row_counts_original_tokens_of_unpriced_replacement() {
    let session = Session::build_plain("s");
    let metered_tokens: u64 = session.surface[3..7].iter().map(|node| node.1).sum();
    let edit_data = json!({"content": [{"type": "text", "text": "reworded"}], "source": {"kind": "user", "editedBy": "x"}, "role": "user", "id": "e"});
    let home = Home::from_sessions(&[session.add_replacement(3..4, "user/message", edit_data)]);
    assert_eq!(home.run_command("dsh-trace s").expect_record()["action"], "edit");
    home.run_command("dsh-tombstone s -t 2").assert_success();
    assert_eq!(read_last_events(&home, "s", 2)[0]["data"]["shadowedTokenCount"], metered_tokens);
}

#[test]
fn tombstone_of_summary_requires_flag_and_restores_as_unit() {
    let home = Home::from_sessions(&[Session::build_plain("s").add_compaction(1..8)]);
    let surface_before = home.read_surface_seqs("s");
    home.assert_refused("", "dsh-tombstone s -t 1", 1, "--with-summary");
    home.assert_refused("", "dsh-tombstone s -t 3", 1, "inside a compaction summary");
    assert_eq!(
        home.run_command("dsh-tombstone s -t 2 --with-summary").expect_record()["turns"],
        json!([1, 2, 3])
    );
    assert_eq!(
        home.read_turn_states("s"),
        json!(["hidden", "hidden", "hidden", "visible", "visible"])
    );
    assert!(home.run_command("dsh-trace s --full").expect_text().contains("output-2"));
    home.assert_refused("", "dsh-restore s -t 2", 1, "only be restored together: use --turn 1-3");
    home.run_command("dsh-restore s -t 1-3").assert_success();
    assert_eq!(home.read_surface_seqs("s"), surface_before);
}

#[test]
fn tombstone_rejects_invalid_selection_or_unanswered_tool_call() {
    let home = Home::from_sessions(&[
        Session::build_plain("s").begin_turn("crashed").add_tool_calls(1),
        Session::build_plain("new").set_version(5),
    ]);
    home.assert_refused("", "dsh-tombstone s -t 1,6", 1, "turn 6 has a tool call with no result");
    home.assert_refused("", "dsh-tombstone s -t 1,7", 1, "turn 7 does not exist");
    home.assert_refused("", "dsh-tombstone new -t 1", 1, "upgrade");
    home.assert_refused("", "dsh-tombstone s", 2, "missing selector");
    home.assert_refused("", "dsh-tombstone s --from 1-2", 2, "one turn");
    home.assert_refused("", "dsh-cat-log s | dsh-tombstone -t 6", 1, "no result");
    home.run_command("dsh-tombstone s -t 1-5").assert_success();
}

#[test]
fn placeholder_accepts_custom_text_and_rejects_blank_text() {
    let home = Home::with_plain_session();
    let read_placeholder =
        || read_last_events(&home, "plain", 1)[0]["data"]["content"][0]["text"].clone();
    home.run_with_args("dsh-tombstone plain -t 1-2 --placeholder", &[&"[turns {} deleted]"])
        .assert_success();
    assert_eq!(read_placeholder(), "[turns 1-2 deleted]");
    CommandResult::from_command(
        home.build_command("dsh-tombstone plain -t 4").env("DSH_PLACEHOLDER", "gone: {}"),
        b"",
    )
    .assert_success();
    assert_eq!(read_placeholder(), "gone: 4");
    home.run_with_args("dsh-tombstone plain -t 5 --placeholder", &[&" "])
        .assert_failure(2, "blank");
}

#[test]
fn tombstone_receipt_lists_one_off_messages() {
    let session = Session::build_plain("s")
        .begin_turn("and?")
        .add_injected_message("the child's report", "subagent-settled");
    let report_seq = session.next_seq - 1;
    let home = Home::from_sessions(&[session.finish_turn_with_answer("ok")]);
    assert_eq!(
        home.run_command("dsh-tombstone s -t last").expect_record()["oneOff"],
        json!([report_seq])
    );
}

#[test]
fn tombstone_edits_v3_log_without_migration() {
    let home = Home::from_sessions(&[Session::new("old").set_version(3).add_plain_turns()]);
    assert_eq!(home.count_tokens("old"), Home::with_plain_session().count_tokens("plain"));
    home.run_command("dsh-tombstone old -t 2").assert_success();
    assert!(home.find_log_path("old").ends_with("session.v3.jsonl.zstd"));
    assert_eq!(home.run_command("dsh-fsck old").expect_record()["findings"], json!([]));
}

#[test]
fn tombstone_stdin_edits_each_log_once_or_rejects_all_records() {
    let home = Home::from_sessions(&[Session::build_plain("a"), Session::build_plain("b")]);
    let records = home.run_command("dsh-turns a b -t 2-3").expect_text();
    home.assert_refused(
        &records.as_bytes()[..records.len() - 9],
        "dsh-tombstone --stdin",
        1,
        "the last record is truncated",
    );
    home.assert_refused(
        format!("{records}nonsense\n"),
        "dsh-tombstone --stdin",
        1,
        "line 5 is not single-line JSON",
    );
    home.assert_refused(&records, "dsh-tombstone a --stdin", 1, "a record of session b");
    home.assert_refused(
        "",
        "dsh-ls-sessions | dsh-tombstone --stdin",
        1,
        "not a complete turn or step or match record",
    );
    home.assert_refused(
        "",
        "dsh-cat-log a | dsh-turns | dsh-tombstone --stdin",
        1,
        "has no log field",
    );
    assert_eq!(home.run_command("dsh-tombstone --stdin").expect_text(), "");
    assert_eq!(
        home.run_with_stdin(records.replace('\n', "\r\n"), "dsh-tombstone --stdin")
            .get_field_values("turns"),
        json!([[2, 3], [2, 3]])
    );
    assert_eq!(
        home.run_command("dsh-cat-log a | dsh-turns -t 5 | dsh-tombstone a --stdin")
            .get_field_values("turns"),
        json!([[5]])
    );
}

//! dsh-steps, tombstones for parts of a turn, and copying tombstones to a fork.

use serde_json::json;

use crate::support::{Home, Session};

fn build_large_output_session() -> Session {
    let tool_output = "noise ".repeat(200);
    let session = Session::new("s").add_text_turn("hello", "hi").begin_turn("diagnose");
    session
        .add_tool_step(&[&tool_output, &tool_output])
        .add_tool_step(&[&tool_output])
        .finish_turn_with_answer("the cause")
        .add_tool_turn("more", &[""], "done")
}

#[test]
fn step_tokens_sum_to_turn_tokens() {
    let home = Home::from_sessions(&[build_large_output_session()]);
    let steps = home.run_command("dsh-steps s -t 2");
    assert_eq!(steps.get_field_values("what"), json!(["prompt", "call", "call", "answer"]));
    let token_counts = home
        .run_command("dsh-steps s")
        .expect_records()
        .into_iter()
        .map(|step| step["tokens"].as_i64().unwrap());
    assert_eq!(token_counts.sum::<i64>(), home.count_tokens("s"));
    assert_eq!(
        home.run_command("dsh-steps s --over 400").get_field_values("tools"),
        json!([["bash", "bash"]])
    );
}

#[test]
fn tombstone_work_hides_tool_calls_and_keeps_conversation() {
    let home = Home::from_sessions(&[build_large_output_session()]);
    let tokens_before = home.count_tokens("s");
    let predicted_tokens =
        home.run_command("dsh-turns s -t 2").expect_record()["workTokens"].clone();
    let receipt = home.run_command("dsh-tombstone s -t 2 --work").expect_record();
    assert_eq!(
        (&receipt["tokensFreed"], &predicted_tokens),
        (&json!(tokens_before - home.count_tokens("s")), &receipt["tokensFreed"])
    );
    let surface_text = home.run_command("dsh-cat-log s --surface").expect_text();
    assert!(
        surface_text.contains("[turn 2: 3 tool calls deleted]")
            && surface_text.contains("the cause")
            && !surface_text.contains("noise")
    );
    assert_eq!(home.run_command("dsh-turns s -t 2").expect_record()["hiddenCalls"], 3);
}

#[test]
fn tombstone_of_result_includes_call_and_restores_in_any_order() {
    for restore_selectors in [["-t 2", "-t 2"], ["--seq RESULT", "-t 2"]] {
        let home = Home::from_sessions(&[build_large_output_session()]);
        let initial_surface = home.read_surface_seqs("s");
        let result_seq = initial_surface[5].to_string();
        assert_eq!(
            home.run_command(&format!("dsh-tombstone s --seq {result_seq}")).expect_record()["removed"],
            json!(initial_surface[4..7])
        );
        home.run_command("dsh-tombstone s -t 2").assert_success();
        for selector in restore_selectors {
            home.run_command(&format!("dsh-restore s {}", selector.replace("RESULT", &result_seq)))
                .assert_success();
            assert_eq!(home.run_command("dsh-fsck s").expect_record()["findings"], json!([]));
        }
        assert_eq!(home.read_surface_seqs("s"), initial_surface);
    }
}

#[test]
fn tombstone_skips_step_that_frees_no_tokens() {
    let home = Home::from_sessions(&[build_large_output_session()]);
    home.assert_refused(
        "",
        &format!("dsh-steps s -t 1 | dsh-tombstone --stdin --placeholder {}", "a".repeat(99)),
        0,
        "skipped 2 messages",
    );
}

#[test]
fn placeholder_uses_conversation_language() {
    let home =
        Home::from_sessions(&[build_large_output_session(), Session::build_plain("chinese")]);
    for (id, placeholder) in [("s", "[turn 2 deleted]"), ("chinese", "[已删除第 2 轮]")] {
        home.run_command(&format!("dsh-tombstone {id} -t 2")).assert_success();
        assert!(home.read_log_text(id).contains(placeholder));
    }
}

#[test]
fn tombstone_stdin_continues_after_compacted_turn() {
    let home = Home::from_sessions(&[Session::build_plain("s").add_compaction(1..7)]);
    home.run_command("dsh-turns s -t 1,5 | dsh-tombstone --stdin")
        .assert_failure(1, "turn 1 is inside a compaction");
    assert_eq!(home.read_turn_states("s")[4], "hidden");
}

#[test]
fn tombstone_like_copies_tombstones_to_fork() {
    let source_session = build_large_output_session();
    let home = Home::from_sessions(&[
        source_session.build_fork("fork").add_text_turn("own", "talk"),
        source_session.add_text_turn("later", "talk"),
    ]);
    for edit_command in ["tombstone s -t 1,4", "tombstone s -t 2 --work", "tombstone fork --like s"]
    {
        home.run_command(&format!("dsh-{edit_command}")).assert_success();
    }
    assert_eq!(
        home.read_turn_states("fork"),
        json!(["hidden", "partly-hidden", "visible", "visible"])
    );
}

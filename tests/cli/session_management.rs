//! dsh-rm-session, dsh-mv-session and dsh-gc.

mod import;
mod moves;

use std::{collections::BTreeMap, fs, path::PathBuf};

use serde_json::{Value, json};

use crate::support::{Home, Session};

#[test]
fn rm_session_deletes_subagents_reversibly() {
    let home = Home::with_subagent_tree();
    let files_before = home.read_files();
    home.assert_refused("", "dsh-rm-session a", 1, "dsh-rm-subagent");
    let lock = home.lock_session("grandchild");
    home.assert_refused("", "dsh-rm-session family", 75, "grandchild");
    drop(lock);
    let receipt = home.run_command("dsh-rm-session family").expect_text();
    assert_eq!(home.list_session_ids(), ["fork"]);
    assert!(!home.get_cache_record_path("b").exists());
    home.run_with_stdin(receipt, "dsh-restore --stdin").assert_success();
    let filter_logs = |files: BTreeMap<PathBuf, _>| {
        Vec::from_iter(files.into_iter().filter(|entry| entry.0.extension().unwrap() == "zstd"))
    };
    assert!(
        filter_logs(home.read_files()) == filter_logs(files_before)
            && home.get_cache_record_path("b").exists()
    );
}

#[test]
fn listing_uses_conversation_age_and_subtree_size() {
    let home = Home::with_subagent_tree();
    home.run_command("dsh-tombstone family -t 1").assert_success();
    let old_sessions =
        home.run_command("dsh-ls-sessions --older-than 1d --sort size").expect_records();
    assert_eq!(old_sessions.len(), 2);
    assert!(
        old_sessions[0]["totalBytes"].as_u64()
            > old_sessions[0]["bytes"].as_u64().map(|log_size| log_size + 2000)
    );
    assert_eq!(home.run_command("dsh-ls-sessions --newer-than 1d").expect_text(), "");

    let now_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    let recent_session = Session::build_child("grandchild", "b");
    let text = recent_session.format_log().replace("17672256", &(now_ms / 100_000).to_string());
    fs::write(
        home.find_log_path("grandchild"),
        text.split_inclusive('\n')
            .flat_map(|line| crate::support::encode_frame(line.as_bytes()))
            .collect::<Vec<_>>(),
    )
    .unwrap();
    assert_eq!(
        home.run_command("dsh-find-catalog family --older-than 1d").get_field_values("childId"),
        json!(["a"])
    );
}

#[test]
fn mv_session_moves_subagents_and_replaces_cwd_of_other_platform() {
    let home = Home::with_subagent_tree();
    let mut foreign_session = Session::build_plain("foreign");
    foreign_session.header["cwd"] =
        if cfg!(windows) { "/srv/shop" } else { r"C:\work\shop" }.into();
    home.store_log(&foreign_session, &foreign_session.encode_log());
    let project_directory = dunce::canonicalize(&home.path).unwrap();
    home.assert_refused("", "dsh-mv-session family nowhere", 1, "nowhere");
    home.run_with_args("dsh-mv-session family foreign", &[&project_directory]).assert_success();
    assert_eq!(
        home.run_with_args("dsh-ls-sessions --subagents --cwd", &[&project_directory])
            .expect_records()
            .len(),
        5
    );
    home.run_command("dsh-fsck --all").assert_success();
}

#[test]
fn gc_preserves_log_text_and_deletes_only_with_prune() {
    let home = Home::with_subagent_tree();
    let v3_session = Session::build_plain("family").set_version(3);
    let text_before = home.read_log_text("family");
    let superseded_path = home.store_log(&v3_session, &v3_session.encode_log());
    let lock = home.lock_session("fork");
    let receipts = home.run_command("dsh-gc --all").expect_records();
    assert!(
        receipts
            .iter()
            .all(|receipt| receipt["bytesAfter"].as_u64() <= receipt["bytesBefore"].as_u64())
    );
    assert!(home.read_log_text("family") == text_before && !superseded_path.exists());
    drop(lock);
    assert_eq!(home.run_command("dsh-gc family").expect_text(), "");
    assert_eq!(home.run_command("dsh-gc --prune 1d").expect_text(), "");
    assert_eq!(home.run_command("dsh-gc --prune 0min").expect_record()["action"], "pruned");
    assert_eq!(home.run_command("dsh-ls-sessions --trash").expect_records(), Vec::<Value>::new());
}

#[test]
fn gc_keeps_old_generation_when_newest_is_invalid() {
    let home = Home::from_sessions(&[
        Session::build_plain("s").set_version(3),
        Session::build_plain("s").add_line("{oops").add_text_turn("a", "b"),
    ]);
    home.assert_refused("", "dsh-gc s", 1, "dsh-fsck");
}

#[test]
fn fsck_splits_divergent_branches_and_salvages_valid_prefix() {
    let (home, session) = (Home::new(), Session::build_plain("s"));
    let encode_branch = |prompt| {
        crate::support::encode_frame(
            &session.clone().add_text_turn(prompt, "ok").format_log().as_bytes()
                [session.format_log().len()..],
        )
    };
    home.store_log(
        &session,
        &[session.encode_log(), encode_branch("one"), encode_branch("two")].concat(),
    );
    home.run_command("dsh-fsck s --repair").assert_success();
    assert_eq!(home.run_command("dsh-grep -l ^(one|two)$ --all").expect_records().len(), 2);

    let mut log_frames = crate::support::split_frames(&session.encode_log());
    *log_frames[8].last_mut().unwrap() ^= 1;
    home.store_log(&session, &log_frames.concat());
    assert!(
        home.run_command("dsh-fsck s")
            .assert_failure(1, "")
            .get_stdout_text()
            .contains("--salvage")
    );
    let created_id = home.run_command("dsh-fsck --salvage s").parse_stdout_records()[0]["created"]
        [0]
    .as_str()
    .unwrap()
    .to_owned();
    home.run_command(&format!("dsh-fsck {created_id}")).assert_success();
    assert!(
        home.read_log_text(&created_id).contains("answer-2")
            && home.read_log_bytes("s") == log_frames.concat()
    );
}

#[test]
fn schedules_are_deleted_and_restored_with_session_when_dsh_is_stopped() {
    let home = Home::with_subagent_tree();
    let tasks = json!({"t1": {"sessionId": "family", "record": {"title": "nightly"}}});
    let schedule_json = json!({"unit": {"name": "schedule", "version": 1}, "global": null, "tables": {"tasks": tasks}});
    let path = home.write_file("storages/schedule.json", schedule_json.to_string());
    let read_schedules = || serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(home.run_command("dsh-rm-session family").expect_record()["schedules"], 1);
    assert_eq!(read_schedules()["tables"]["tasks"], json!({}));
    home.run_command("dsh-restore --trashed family").assert_success();
    assert_eq!(read_schedules(), schedule_json);
}

#[test]
fn recompressed_multi_frame_log_supports_reads_and_edits() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut add_random_turn = |session: Session, _| {
        let output: String = (0..400_000).map(|_| rng.char('a'..'e')).collect();
        session.add_tool_turn("prompt", &[&output], "answer")
    };
    let home = Home::from_sessions(&[(0..20).fold(Session::new("s"), &mut add_random_turn)]);
    home.run_command("dsh-tombstone s -t 9-11").assert_success();
    let text_before = home.read_log_text("s");
    home.run_command("dsh-gc s").expect_record();
    assert_eq!(crate::support::split_frames(&home.read_log_bytes("s")).len(), 5);
    assert!(home.run_command("dsh-cat-log s").expect_text() == text_before);
    home.run_command("dsh-restore s -t 10").assert_success();
    assert_eq!(home.run_command("dsh-trace s").get_field_values("turns"), json!([[11], [9]]));
    assert_eq!(home.run_command("dsh-fsck s").expect_record()["findings"], json!([]));
}

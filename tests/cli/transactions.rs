//! Transaction guarantees: only the selected targets change, a retry completes after a failure at
//! any step, and messages and exit statuses match the outcome.

use std::{fs, path::Path, process::Stdio};

use proptest::prelude::*;
use serde_json::json;

#[cfg(unix)]
use crate::support::CommandResult;
use crate::support::{Home, Session, encode_frame};

#[test]
#[cfg(all(unix, debug_assertions))]
fn logs_stay_valid_and_retry_completes_after_fault_at_any_step() {
    use crate::support::fault_injection::{
        EDIT_SCENARIOS, SESSION_SCENARIOS, inject_fault_at_each_step,
    };
    std::thread::scope(|scope| {
        for scenario in EDIT_SCENARIOS.iter().chain(&SESSION_SCENARIOS) {
            scope.spawn(|| inject_fault_at_each_step(scenario, |_| ()));
        }
    });
}

#[test]
fn only_transaction_layer_modifies_files() {
    let library_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("lib/plumbing");
    let mutating_calls = [
        "fs::write",
        "fs::rename",
        "fs::remove",
        "create_dir",
        "File::create",
        "atomic::write",
        "atomic::remove",
        "atomic::commit_temp_file",
    ];
    for (path, source_bytes) in
        (Home { path: library_directory.clone(), ..Home::new() }).read_files()
    {
        let is_allowed = ["transaction", "fs", "ops/setup/mod.rs"]
            .iter()
            .any(|allowed_path| path.starts_with(library_directory.join(allowed_path)));
        assert!(
            is_allowed
                || !mutating_calls
                    .iter()
                    .any(|call| String::from_utf8_lossy(&source_bytes).contains(call)),
            "{path:?}"
        );
    }
}

#[test]
#[cfg(unix)]
fn edit_of_symlinked_log_locks_session_directory_and_preserves_symlink() {
    let home = Home::with_plain_session();
    let link_path = home.find_log_path("plain");
    let target_path = home.temp_directory.path().join("elsewhere.zstd");
    fs::rename(&link_path, &target_path).unwrap();
    std::os::unix::fs::symlink(&target_path, &link_path).unwrap();
    let lock = home.lock_session("plain");
    home.assert_refused("", "dsh-turns plain -t 2 | dsh-tombstone --stdin", 75, "busy");
    drop(lock);
    home.run_command("dsh-tombstone plain -t 2").assert_success();
    home.run_command("dsh-restore plain -t 2").assert_success();
    assert!(
        link_path.is_symlink() && home.read_log_text("plain").contains("dsh-plumbing/restored")
    );
}

#[test]
fn stdin_records_modify_only_their_source_home() {
    let (home, home_copy) = (Home::with_subagent_tree(), Home::with_subagent_tree());
    let records = home_copy.run_command("dsh-find-catalog family --present").expect_text();
    home.assert_refused(&records, "dsh-rm-subagent -r family --stdin", 1, "");
    home.assert_refused(&records, "dsh-rm-subagent -r --stdin --home home", 1, "home");
    let files_before = home.read_files();
    home.run_with_stdin(&records, "dsh-rm-subagent -r --stdin").assert_success();
    assert!(home.read_files() == files_before);
    assert_eq!(home_copy.list_session_ids(), ["family", "fork"]);

    for id in ["family", "a"] {
        home.write_file(format!("sessions/zz/{id}/session.v4.jsonl.zstd"), home.read_log_bytes(id));
    }
    home.assert_refused("", "dsh-rm-subagent home/sessions/zz/family a --permanent", 1, "");
}

#[test]
fn write_log_rejects_stale_truncated_or_mixed_stream() {
    let home = Home::with_subagent_tree();
    let text = home.read_log_text("family");
    let extended_text = home.run_command("dsh-cat-log family | dsh-tombstone -t 1").expect_text();
    let mixed_stream =
        [text.as_bytes(), &encode_frame(&extended_text.as_bytes()[text.len()..]), b"\n"].concat();
    home.assert_refused(mixed_stream, "dsh-write-log family", 1, "");
    home.run_command("dsh-rm-subagent family a").assert_success();
    home.assert_refused(&text, "dsh-write-log family", 1, "--unretire");

    home.run_command("dsh-tombstone family -t 1-3").assert_success();
    let restored_text = home.run_command("dsh-cat-log family | dsh-restore -t 2").expect_text();
    let lines: Vec<_> = restored_text.split_inclusive('\n').collect();
    for dropped_line_count in 1..=4 {
        home.assert_refused(
            lines[..lines.len() - dropped_line_count].concat(),
            "dsh-write-log family",
            1,
            "truncated",
        );
    }
}

#[test]
fn restore_recovers_every_trash_item() {
    let home = Home::with_subagent_tree();
    let all_session_ids = home.list_session_ids();
    home.run_command("dsh-retire b --child grandchild").assert_success();
    home.run_command("dsh-rm-subagent -r family b").assert_success();
    let unrelated_path = home.write_file("sessions/--root--/b/notes.bak", "mine");
    home.run_command("dsh-restore family --child b").assert_success();
    assert!(home.list_session_ids() == all_session_ids && unrelated_path.exists());

    fs::remove_dir_all(home.find_session_directory("family")).unwrap();
    home.run_command("dsh-ls-sessions --orphans | dsh-rm-subagent --stdin").assert_success();
    assert_eq!(home.list_session_ids(), ["fork"]);
    home.run_command("dsh-ls-sessions --trash | dsh-restore --stdin").assert_success();
    assert_eq!(home.list_session_ids(), ["a", "b", "fork", "grandchild"]);

    home.run_command("dsh-rm-subagent b grandchild --permanent").assert_success();
    home.assert_refused("", "dsh-restore b --child grandchild", 1, "permanently deleted");
}

#[test]
fn trash_lists_and_restores_child_with_unreadable_header() {
    let home = Home::with_subagent_tree();
    fs::write(home.find_log_path("a"), "no log").unwrap();
    home.run_command("dsh-rm-subagent family a").assert_success();
    assert_eq!(
        home.run_command("dsh-ls-sessions --trash").expect_record()["trash"]["label"],
        "label of a"
    );
    home.run_command("dsh-restore --trashed a").assert_success();
    assert_eq!(
        (home.read_log_bytes("a"), &home.list_child_ids("family")[0]),
        (b"no log".to_vec(), &json!("a"))
    );
}

#[test]
#[cfg(unix)]
fn restore_recovers_child_directory_that_is_relative_symlink() {
    let home = Home::with_subagent_tree();
    let link_path = home.find_session_directory("a");
    fs::rename(&link_path, home.path.join("elsewhere")).unwrap();
    std::os::unix::fs::symlink("../../elsewhere", &link_path).unwrap();
    let receipt = home.run_command("dsh-rm-subagent family a").expect_text();
    assert!(!link_path.is_symlink());
    home.run_with_stdin(receipt, "dsh-restore --stdin").assert_success();
    assert!(link_path.is_symlink() && home.list_child_ids("family")[0] == "a");
    home.run_command("dsh-fsck a").assert_success();
}

#[test]
fn stdin_records_resolve_home_when_sessions_root_is_external() {
    let home = Home::with_subagent_tree();
    fs::rename(home.path.join("sessions"), home.temp_directory.path().join("tree")).unwrap();
    home.run_command("dsh-find-catalog family --root tree | dsh-rm-subagent -r --stdin")
        .assert_success();
    assert!(
        !home.get_cache_record_path("a").exists()
            && !home.temp_directory.path().join("dsh-plumbing").exists()
    );
    home.run_command("dsh-ls-sessions --trash --root tree | dsh-restore --stdin").assert_success();
    assert_eq!(
        home.run_command("dsh-ls-sessions --subagents --root tree").expect_records().len(),
        5
    );
}

#[test]
#[cfg(all(unix, debug_assertions))]
fn rm_subagent_defer_queues_row_before_deleting_child() {
    for step_number in 1.. {
        let home = Home::with_subagent_tree();
        let _lock = home.lock_session("family");
        let mut command = home.build_command("dsh-rm-subagent family a --defer --wait=0");
        let result = CommandResult::from_command(
            command.env("DSH_TEST_FAULT", format!("kill:{step_number}")),
            b"",
        );
        let queue = fs::read_to_string(home.path.join("plugin-subagent-delete-pending.json"));
        assert!(
            home.list_session_ids()[0] == "a"
                || queue.is_ok_and(|queue_text| queue_text.contains(r#""a""#))
        );
        if result.get_exit_code() == Some(0) {
            return assert_ne!(home.list_session_ids()[0], "a");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn lock_file_is_opened_writable_for_nfs() {
    use std::os::unix::fs::PermissionsExt;
    let home = Home::with_plain_session();
    drop(home.lock_session("plain"));
    let _lock = home.lock_session("plain");
    let lock_path =
        fs::canonicalize(home.find_session_directory("plain").join("session.lock")).unwrap();
    let mut descriptor_paths =
        fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let link_path = descriptor_paths
        .find(|path| fs::read_link(path).is_ok_and(|target_path| target_path == lock_path))
        .unwrap();
    // The permission bits of a /proc/self/fd link reflect the descriptor's access mode.
    assert_ne!(link_path.symlink_metadata().unwrap().permissions().mode() & 0o200, 0);
}

#[test]
fn edit_writes_non_negative_price_row_after_meter_underflow() {
    let session = Session::new("s").set_version(3).add_plain_turns();
    let seqs = session.get_surface_seqs(1..3);
    let range = json!({"start": seqs[0], "end": seqs[1]});
    let price_row =
        json!({"shadowedRange": range, "shadowedSeqs": seqs, "shadowedTokenCount": 99_999});
    let home = Home::from_sessions(&[session
        .add_event("compaction/prune", price_row)
        .add_foreign_tombstone(1..3)
        .add_catalog_row("gone")]);
    for edit_command in ["tombstone s -t 2-3", "restore s -t 3", "retire s --absent"] {
        home.run_command(&format!("dsh-{edit_command}")).expect_record();
    }
    let price_rows = home.run_command("dsh-cat-log s --type compaction/prune").expect_records();
    assert!(price_rows.len() == 3 && price_rows[2]["data"]["shadowedTokenCount"].is_u64());
}

#[test]
fn restore_of_saved_log_requires_force_to_overwrite_newer_turns() {
    let (home, session) = (Home::new(), Session::build_plain("s"));
    home.store_log(&session, &session.encode_log());
    home.run_with_stdin(
        session.format_log().replace("answer-1", "changed"),
        "dsh-write-log s --force",
    )
    .assert_success();
    home.store_log(&session, &session.clone().add_text_turn("later", "talk").encode_log());
    home.assert_refused("", "dsh-restore --trashed s", 1, "--force");
    home.run_command("dsh-restore --trashed s --force").assert_success();
    assert_eq!(home.read_log_text("s"), session.format_log());
    assert_eq!(home.run_command("dsh-ls-sessions --trash").expect_records().len(), 1);
}

#[test]
fn rm_subagent_requires_force_for_v0_child_with_open_turn() {
    let child = Session::build_child("a", "old").set_version(0).begin_turn("at work");
    let home = Home::from_sessions(&[
        Session::new("old").set_version(0).add_text_turn("hello", "hi"),
        child,
    ]);
    home.assert_refused("", "dsh-rm-subagent old a", 75, "its last turn is open");
    home.run_command("dsh-rm-subagent old a --force").assert_success();
}

#[test]
fn dry_run_prints_conditional_wording_and_modifies_nothing() {
    let home = Home::with_subagent_tree();
    home.run_command("dsh-rm-subagent family a").assert_success();
    home.write_file("plugin-subagent-delete-pending.json", r#"{"family": ["b"]}"#);
    fs::write(home.find_log_path("fork"), [home.read_log_bytes("fork"), vec![0; 99]].concat())
        .unwrap();
    let files_before = home.read_files();
    for command_line in [
        "fsck --all --repair",
        "rm-subagent --empty-trash",
        "retire --pending",
        "rm-session fork",
        "gc family",
    ] {
        let stdout = home.run_command(&format!("dsh-{command_line} -n --text")).get_stdout_text();
        assert!(
            stdout.contains("would") && !stdout.contains("repaired"),
            "{command_line}: {stdout}"
        );
    }
    assert!(home.read_files() == files_before);
    let [dry_run_receipt, receipt] = [" -n", ""]
        .map(|flag| home.run_command(&format!("dsh-retire --pending{flag}")).expect_record());
    assert_eq!([&dry_run_receipt["dryRun"], &receipt["dryRun"]], [true, false]);
}

#[test]
fn repair_completes_after_broken_pipe() {
    let home = Home::new();
    for session in (0..200).map(|index| Session::new(&format!("s{index}")).add_text_turn("a", "b"))
    {
        home.store_log(&session, &[session.encode_log(), vec![0; 99]].concat());
    }
    let mut process =
        home.build_command("dsh-fsck --all --repair").stdout(Stdio::piped()).spawn().unwrap();
    drop(process.stdout.take());
    assert!(process.wait().unwrap().success());
    home.run_command("dsh-fsck --all").assert_success();
}

#[test]
fn failed_edit_exits_nonzero() {
    let home = Home::with_plain_session();
    assert!(
        home.run_command("dsh-fsck")
            .assert_failure(1, "")
            .get_stdout_text()
            .contains("the input is empty")
    );
    home.assert_refused("", "dsh-rm-subagent --empty-trash --home typo", 1, "typo");
    home.assert_refused("", "dsh-tombstone plain -t last-2", 2, "last-2");
    home.run_command("dsh-tombstone plain -t 1-3").assert_success();
    let stale_records = home.run_command("dsh-trace plain").expect_text();
    home.run_command("dsh-restore plain -t 2").assert_success();
    home.assert_refused(stale_records, "dsh-restore --stdin", 1, "");
}

#[test]
fn write_log_force_recomputes_price_rows() {
    let home = Home::with_plain_session();
    home.run_command("dsh-tombstone plain -t 2").assert_success();
    let read_shadowed_tokens = || {
        home.run_command("dsh-cat-log plain --type compaction/prune").expect_records()[1]["data"]["shadowedTokenCount"].as_i64()
    };
    let tokens_before = read_shadowed_tokens().unwrap();
    home.run_with_stdin(
        home.read_log_text("plain").replace("prompt-2 list files", "p"),
        "dsh-write-log plain --force",
    )
    .assert_success();
    assert_eq!(read_shadowed_tokens(), Some(tokens_before - 4));
}

#[test]
#[cfg(unix)]
fn rm_subagent_stdin_deletes_all_or_none_under_hundreds_of_parents() {
    let build_parent_and_child = |index| {
        let [parent_id, child_id] = ["p", "c"].map(|prefix| format!("{prefix}{index:03}"));
        [
            Session::new(&parent_id).add_text_turn("a", "b").add_catalog_row(&child_id),
            Session::build_child(&child_id, &parent_id),
        ]
    };
    let home = Home::from_sessions(&(0..300).flat_map(build_parent_and_child).collect::<Vec<_>>());
    let lock = home.lock_session("p007");
    let script = "ulimit -n 256; dsh-find-catalog --all | dsh-rm-subagent --stdin";
    CommandResult::from_command(home.build_program_command("sh").args(["-c", script]), b"")
        .assert_failure(75, "p007");
    assert_eq!(home.list_session_ids().len(), 600);
    drop(lock);
    CommandResult::from_command(home.build_program_command("sh").args(["-c", script]), b"")
        .assert_success();
    assert_eq!(home.list_session_ids().len(), 300);
}

#[test]
fn cache_invalidation_keeps_subagent_dropdown_rows() {
    let home = Home::with_subagent_tree();
    let row_names = ["subagentTiming", "tokenUsage", "subagent", "agentPreset"];
    let record = fs::read_to_string(home.get_cache_record_path("b")).unwrap();
    let extra_rows = row_names.map(|row| format!(r#""{row}":{{}},"#)).concat();
    fs::write(
        home.get_cache_record_path("b"),
        record.replace(r#""title":"#, &format!(r#"{extra_rows}"title":"#)),
    )
    .unwrap();
    home.run_command("dsh-retire b --child grandchild").assert_success();
    let record = fs::read_to_string(home.get_cache_record_path("b")).unwrap();
    assert!(record.contains(&extra_rows) && !record.contains("stale"));
}

#[test]
fn open_turn_range_handles_very_large_turn_number() {
    let mut session = Session::build_plain("s");
    session.turn = 3_999_999_999;
    let home = Home::from_sessions(&[session.add_text_turn("far", "away")]);
    assert_eq!(
        home.run_command("dsh-turns s -t 5-").get_field_values("turn"),
        json!([5, 4_000_000_000_u64])
    );
    let receipt = home.run_command("dsh-tombstone s -t 3-").expect_record();
    assert_eq!(receipt["turns"], json!([3, 4, 5, 4_000_000_000_u64]));
    assert!(matches!(home.run_command("dsh-restore s -t 3-").get_exit_code(), Some(0 | 1)));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn edit_introduces_no_error_for_mutated_input(mutations in crate::parsers::generate_mutations(), command_index in 0..5_usize, is_compressed: bool) {
        let session = Session::build_plain("s").add_catalog_row("a").add_foreign_tombstone(3..7);
        let home = Home::from_sessions(std::slice::from_ref(&session));
        let stream = home.run_command("dsh-cat-log s | dsh-tombstone -t 4").expect_bytes();
        let stream = crate::parsers::apply_mutations(if is_compressed { encode_frame(&stream) } else { stream }, mutations.clone());
        let command_line = ["write-log s --force", "write-log s", "tombstone s -t 5", "restore s -t 2", "retire s --child a"][command_index];
        if command_index > 1 {
            let text = crate::parsers::apply_mutations(session.format_log().into(), mutations);
            fs::write(home.find_log_path("s"), text.split_inclusive(|&byte| byte == b'\n').flat_map(encode_frame).collect::<Vec<_>>()).unwrap();
        }
        let bytes_before = home.read_log_bytes("s");
        let list_errors = || -> Vec<_> {
            let report = home.run_command("dsh-fsck s").parse_stdout_records().remove(0);
            // An unknown event type, as a newer DSH may write, does not block edits.
            let findings = report["findings"].as_array().unwrap().iter().filter(|finding| finding["severity"] == "error" && finding["code"] != "unknown-type");
            findings.map(|finding| (finding["code"].clone(), finding["seq"].clone())).collect()
        };
        let errors_before = list_errors();
        let exit_code = home.run_with_stdin(stream, &format!("dsh-{command_line}")).get_exit_code();
        prop_assert!(exit_code == Some(0) || exit_code == Some(1) && home.read_log_bytes("s") == bytes_before);
        if home.read_log_bytes("s") != bytes_before {
            let errors = list_errors();
            prop_assert!(errors.iter().all(|error| errors_before.contains(error)), "{:?}", errors);
        }
    }
}

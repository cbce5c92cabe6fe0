//! Compares the tools' view of a log with DSH's, before and after each kind of edit.

use std::fs;

use serde_json::{Value, json};

use crate::{
    dsh::{self, HostSession},
    support::{Home, Session, corrupt_logs, get_field_values, random_edits::RandomEditModel},
};

fn get_catalog_ids(load_result: &Value) -> Value {
    get_field_values(load_result["catalog"].as_array().unwrap(), "id")
}

/// Asserts that every session's surface, meter and catalog match DSH's. Returns DSH's load results.
#[track_caller]
fn assert_matches_dsh(home: &Home) -> std::collections::BTreeMap<String, Value> {
    let load_results = dsh::assert_sessions_load(home);
    for (id, load_result) in &load_results {
        let actual =
            json!([home.read_surface_seqs(id), home.count_tokens(id), home.list_child_ids(id)]);
        assert_eq!(
            actual,
            json!([
                load_result["surface"],
                load_result["messageTokens"],
                get_catalog_ids(load_result)
            ]),
            "{id}"
        );
    }
    load_results
}

#[test]
#[ignore = "runs the real DSH"]
fn tombstone_removes_turns_from_request_and_meter() {
    let home = dsh::create_recorded_home();
    let before = assert_matches_dsh(&home);
    let edits = [
        ("plain", "--turn 1,3-4", vec![1, 3, 4], vec![2, 5, 6]),
        ("family", "--from 2", vec![2], vec![1]),
        ("pruned", "--turn 2 --with-summary", vec![1, 2], vec![3]),
        ("compacted", "--turn 2 --with-summary", vec![1, 2, 3], vec![4, 5]),
    ];
    let freed_tokens = edits.each_ref().map(|(id, flags, ..)| {
        let receipts = home.run_command(&format!("dsh-tombstone {id} {flags}")).expect_records();
        receipts.iter().map(|receipt| receipt["tokensFreed"].as_i64().unwrap()).sum::<i64>()
    });
    let after = assert_matches_dsh(&home);
    for ((id, _, hidden_turns, visible_turns), freed_tokens) in edits.into_iter().zip(freed_tokens)
    {
        assert_eq!(
            after[id]["messageTokens"],
            before[id]["messageTokens"].as_i64().unwrap() - freed_tokens
        );
        let request = dsh::read_next_request(&home, id);
        let trace = home.run_command(&format!("dsh-trace {id} --full")).expect_text();
        let contains_turn = |text: &str, turn: &i32| text.contains(&format!("PROMPT turn-{turn}"));
        assert!(
            request.contains(if id == "plain" { "[已删除第 " } else { " deleted]" })
                && !request.contains("SUMMARY"),
            "{id}"
        );
        assert!(
            hidden_turns
                .iter()
                .all(|turn| !contains_turn(&request, turn) && contains_turn(&trace, turn)),
            "{id}"
        );
        assert!(visible_turns.iter().all(|turn| contains_turn(&request, turn)), "{id}");
    }
    assert!(home.run_command("dsh-trace pruned --full").expect_text().contains(r"\n3500\n"));
}

#[test]
#[ignore = "runs the real DSH"]
fn restore_recovers_turn_after_new_turns_until_compaction() {
    let home = dsh::create_recorded_home();
    home.run_command("dsh-tombstone plain -t 2-5").assert_success();
    let mut session = HostSession::open_session(&home, "plain");
    session.send_prompt("turn-7\n!say 3000");
    let locked_bytes = home.read_log_bytes("plain");
    home.run_command("dsh-restore plain -t 3").assert_failure(75, "DSH holds this session");
    assert!(
        home.read_turn_states("plain")[1] == "hidden"
            && home.read_log_bytes("plain").starts_with(&locked_bytes)
    );
    assert!(
        home.run_command("dsh-ls-sessions")
            .expect_records()
            .iter()
            .all(|record| record["busy"] == (record["session"] == "plain"))
    );
    drop(session);

    home.run_command("dsh-restore plain -t 3").assert_success();
    assert_matches_dsh(&home);
    let request = dsh::read_next_request(&home, "plain");
    assert_eq!(
        [2, 3, 4, 5].map(|turn| request.contains(&format!("turn-{turn}"))),
        [false, true, false, false]
    );

    let mut session = HostSession::open_session(&home, "plain");
    session.send_prompt("turn-8\n!say 3000");
    session.send_prompt("/compact");
    drop(session);
    home.assert_refused("", "dsh-restore plain -t 2", 1, "a later compaction");
    assert_matches_dsh(&home);
}

#[test]
#[ignore = "runs the real DSH"]
fn catalog_matches_dsh_after_subagent_removal_and_restore() {
    let home = dsh::create_recorded_home();
    let rows = home.run_command("dsh-find-catalog family -r").expect_records();
    let find_child_id =
        |label| rows.iter().find(|row| row["label"] == label).unwrap()["childId"].as_str().unwrap();
    fs::remove_dir_all(home.find_session_directory(find_child_id("first"))).unwrap();
    home.run_command("dsh-cat-log family | dsh-retire --absent | dsh-write-log family")
        .assert_success();
    assert_eq!(
        get_catalog_ids(&assert_matches_dsh(&home)["family"]),
        json!([find_child_id("second"), find_child_id("forked")])
    );

    home.run_command("dsh-rm-subagent family --all-children").assert_success();
    let load_results = assert_matches_dsh(&home);
    assert_eq!((get_catalog_ids(&load_results["family"]), load_results.len()), (json!([]), 4));
    assert!(
        ["second", "forked", "grandchild"]
            .iter()
            .all(|label| !home.get_cache_record_path(find_child_id(label)).exists())
    );

    home.run_command(&format!("dsh-restore family --child {}", find_child_id("second")))
        .assert_success();
    assert_eq!(
        get_catalog_ids(&assert_matches_dsh(&home)[find_child_id("second")]),
        json!([find_child_id("grandchild")])
    );
    dsh::read_next_request(&home, "family");
}

#[test]
#[ignore = "runs the real DSH"]
fn dsh_loads_random_edits_and_v3_edits() {
    let home = Home::from_sessions(&[
        Session::new("old").set_version(3).add_plain_turns().add_catalog_row("a"),
        Session::build_child("a", "old"),
    ]);
    for edit in ["tombstone old -t 1-4", "restore old -t 3", "rm-subagent old a"] {
        home.run_command(&format!("dsh-{edit}")).assert_success();
    }
    let mut models: Vec<_> =
        (100..108).map(|seed| RandomEditModel::create_session(&home, seed)).collect();
    for _ in 0..3 {
        models.iter_mut().for_each(|model| (0..6).for_each(|_| model.apply_random_edit(&home)));
        assert_matches_dsh(&home);
    }
    models.iter_mut().for_each(|model| model.restore_all(&home));
    assert_matches_dsh(&home);
}

#[test]
#[ignore = "runs the real DSH"]
fn repair_preserves_all_turns_on_resume() {
    let (home, cases) = (Home::new(), corrupt_logs::list_repairable_cases());
    let ids: Vec<_> = cases.iter().map(|case| case.session.get_id().to_owned()).collect();
    cases.iter().for_each(|case| drop(home.store_log(&case.session, &case.log_bytes)));
    let load_results = dsh::read_load_results(&home, &ids);
    for report in home.run_command("dsh-fsck --all").parse_stdout_records() {
        assert_eq!(
            report["ok"],
            load_results[report["session"].as_str().unwrap()]["ok"],
            "{report}"
        );
    }
    home.run_command("dsh-fsck --all --repair --ignore-type cost-meter/sample").assert_success();
    dsh::assert_sessions_load(&home);
    for case in cases {
        let request = dsh::read_next_request(&home, case.session.get_id());
        let visible_prompts =
            [1, 2, 3, 4, 5].map(|turn| request.contains(&format!("prompt-{turn}")));
        assert_eq!(
            visible_prompts,
            [true, !case.hides_turn_2, true, true, true],
            "{}",
            case.session.get_id()
        );
    }
}

#[test]
#[ignore = "runs the real DSH"]
fn tombstone_work_preserves_conversation_through_compaction() {
    let home = dsh::create_recorded_home();
    let before = assert_matches_dsh(&home);
    home.run_command("dsh-tombstone plain -t 1- --work").assert_success();
    assert_matches_dsh(&home);
    let request = dsh::read_next_request(&home, "plain");
    assert!(!request.contains("tool_use") && request.contains("ANSWER PROMPT turn-2"));
    home.run_command("dsh-restore plain -t 1-").assert_success();
    assert_eq!(assert_matches_dsh(&home), before);
    home.run_command("dsh-steps plain --over 40 | dsh-tombstone --stdin").assert_success();
    let mut session = HostSession::open_session(&home, "plain");
    ["turn-7\n!say 3000", "/compact"].iter().for_each(|prompt| drop(session.send_prompt(prompt)));
    drop(session);
    assert_matches_dsh(&home);
}

#[test]
#[ignore = "runs the real DSH"]
fn erase_leaves_resumable_logs_with_exact_meter() {
    let home = dsh::create_recorded_home();
    let secret = "sk-live-0123456789abcdef";
    let mut session = HostSession::open_session(&home, "plain");
    session.send_prompt(&format!(
        "{secret}\n!tool {}",
        dsh::format_bash_call(&format!("yes {secret} | head -n 9000"))
    ));
    drop(session);
    let build_legacy_session = |id, version| {
        Session::new(id)
            .set_version(version)
            .add_text_turn(secret, &format!("it is {secret}"))
            .add_plain_turns()
    };
    [build_legacy_session("v0", 0), build_legacy_session("v3", 3)].iter().for_each(
        |legacy_session| drop(home.store_log(legacy_session, &legacy_session.encode_log())),
    );
    home.run_command("dsh-tombstone plain -t last").assert_success();
    home.run_with_stdin(secret, "dsh-erase --secrets - --yes").assert_success();
    home.run_command("dsh-restore plain -t last").assert_success();
    for turns in ["plain -t 2-6", "pruned -t 2", "compacted -t 1", "family -t 1", "v3 -t 2-4"] {
        home.run_command(&format!("dsh-erase {turns} --with-summary --yes")).assert_success();
    }
    assert!(
        !home.read_log_text("pruned").contains(r"\n3500\n")
            && !home.read_log_text("plain").contains("turn-3")
    );
    for id in ["v0", "v3", "plain", "pruned", "compacted", "family"] {
        assert!(!dsh::read_next_request(&home, id).contains(secret));
    }
    fs::remove_dir_all(home.find_session_directory("v0")).unwrap();
    let mut session = HostSession::open_session(&home, "plain");
    session.send_prompt(&format!(
        "fork\n!tool {}",
        dsh::format_subagent_call("subagent_fork", "twin", "go")
    ));
    for prompt in ["/wait", "more\n!say 3000", "/compact", "/context"] {
        assert!(!session.send_prompt(prompt).to_string().contains(secret));
    }
    drop(session);
    assert!(
        home.read_turn_states("plain")[0] == "compacted"
            && home.list_child_ids("plain")[0].is_string()
    );
    assert_matches_dsh(&home);
}

#[test]
#[ignore = "runs the real DSH"]
fn dsh_resumes_restored_moved_and_packed_sessions() {
    let (home, other_home) = (dsh::create_recorded_home(), Home::new());
    let before = dsh::assert_sessions_load(&home);
    home.run_command("dsh-rm-session family").assert_success();
    assert_eq!(dsh::assert_sessions_load(&home).len(), 3);
    home.run_command("dsh-restore --trashed family").assert_success();
    home.run_command("dsh-gc --all").assert_success();
    assert_eq!(dsh::assert_sessions_load(&home), before);

    let project = home.temp_directory.path().join("new project");
    fs::create_dir(&project).unwrap();
    other_home
        .run_with_args("dsh-mv-session", &[&home.find_session_directory("family"), &project])
        .assert_success();
    assert_eq!(dsh::assert_sessions_load(&other_home)["family"], before["family"]);
    HostSession::open_session(&home, "pruned").send_prompt("after packing");
    assert!(dsh::read_next_request(&home, "pruned").contains("after packing"));
    let mut foreign = Session::build_plain("foreign");
    foreign.header["cwd"] = r"C:\work\shop".into();
    home.store_log(&foreign, &foreign.encode_log());
    home.run_with_args("dsh-mv-session plain foreign", &[&project]).assert_success();
    assert!(dsh::read_next_request(&home, "foreign").contains("prompt-5"));
    HostSession::open_session(&home, "plain")
        .send_prompt(&format!("where\n!tool {}", dsh::format_bash_call("touch here")));
    assert!(project.join("here").exists());
    assert_matches_dsh(&home);
}

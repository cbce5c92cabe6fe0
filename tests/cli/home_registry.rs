//! dsh-fsck on DSH's workspace and schedule files.

use std::fs;

use serde_json::{Value, json};

use crate::support::{
    Home, Session,
    home_repair::{assert_reversible_repair, collect_values},
};

/// Creates a home with the session `plain`, whose storage file `name` is changed by `mutate`.
fn create_home(name: &str, mutate: impl FnOnce(&mut Value)) -> Home {
    let home = Home::with_plain_session();
    home.write_registry("/", &["plain"]);
    let mut content = home.read_storage(name);
    mutate(&mut content);
    home.write_file(format!("storages/{name}"), format!("{content:#}\n"));
    home
}

#[test]
fn repair_adds_missing_keys_and_keeps_titles_and_members() {
    let home = create_home("workspace.json", |file| {
        file["global"] = json!({"pinnedSessionIds": ["plain"]})
    });
    let (path, tables) = (
        home.path.join("storages/workspace.json"),
        home.read_storage("workspace.json")["tables"].clone(),
    );
    let original_bytes = fs::read(&path).unwrap();
    assert_reversible_repair(
        &home,
        "plain",
        (json!(["bad-registry", "bad-registry"]), 1),
        |repair| {
            let (record, file) =
                (&repair.parse_stdout_records()[0], home.read_storage("workspace.json"));
            assert_eq!(record["log"], json!(path));
            assert_eq!(fs::read(record["saved"].as_str().unwrap()).unwrap(), original_bytes);
            assert_eq!(
                file["global"],
                json!({"pinnedSessionIds": ["plain"], "initialized": true, "workspaceIds": ["w1"]})
            );
            assert_eq!(file["tables"], tables);
        },
    );
}

#[test]
fn repair_recovers_values_from_invalid_json() {
    let home = create_home("schedule.json", |_| {});
    let content = home.read_storage("schedule.json");
    let text = content.to_string();
    let utf16_bytes = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        text.replace('}', ",}").into(),
        text.trim_end_matches('}').into(),
        format!("{text}\0\0").into(),
        utf16_bytes,
    ] {
        home.write_file("storages/schedule.json", Vec::<u8>::into_boxed_slice(bytes));
        assert_reversible_repair(&home, "--all", (json!(["bad-registry"]), 1), |_| {
            assert_eq!(home.read_storage("schedule.json"), content);
        });
    }
}

#[test]
fn session_in_two_workspaces_stays_in_that_of_its_directory() {
    let home = create_home("workspace.json", |file| {
        let workspaces = &mut file["tables"]["workspaces"];
        workspaces["w2"] = workspaces["w1"].clone();
        workspaces["w1"]["path"] = json!("/other");
        file["global"]["workspaceIds"] = json!(["w1", "w2"]);
    });
    assert_reversible_repair(&home, "plain", (json!(["bad-registry"]), 1), |_| {
        let workspaces = &home.read_storage("workspace.json")["tables"]["workspaces"];
        assert_eq!(
            [&workspaces["w1"]["sessionIds"], &workspaces["w2"]["sessionIds"]],
            [&json!([]), &json!(["plain"])]
        );
    });
}

#[test]
fn repair_adds_top_level_sessions_to_workspace_unless_dsh_runs() {
    let home = create_home("workspace.json", |_| {});
    for session in [Session::build_plain("unlisted"), Session::build_child("child", "plain")] {
        home.store_log(&session, &session.encode_log());
    }
    assert_eq!(home.run_command("dsh-fsck plain").expect_record()["findings"], json!([]));
    assert_eq!(
        home.run_command("dsh-fsck unlisted").expect_record()["findings"][0]["code"],
        "not-in-workspace"
    );
    let (lock, files) = (home.lock_session("plain"), home.read_files());
    home.run_command("dsh-fsck --repair unlisted --wait=0")
        .assert_failure(75, "would overwrite workspace.json");
    assert!(home.read_files() == files);
    drop(lock);
    assert_reversible_repair(&home, "--all", (json!(["not-in-workspace"]), 0), |_| {
        let file = home.read_storage("workspace.json");
        assert_eq!(file["tables"]["workspaces"]["w1"]["sessionIds"], json!(["unlisted", "plain"]));
    });
}

#[test]
fn unknown_data_is_repaired_only_with_force() {
    for (name, pointer, key, value) in [
        ("workspace.json", "/unit", "version", json!(3)),
        ("schedule.json", "/tables/tasks/plain", "priority", json!(1)),
        ("schedule.json", "/tables/tasks/plain/record", "kind", json!("monthly")),
    ] {
        let home = create_home(name, |file| file.pointer_mut(pointer).unwrap()[key] = value);
        let files = home.read_files();
        home.run_command("dsh-fsck --all --repair").assert_failure(1, "");
        assert!(home.read_files() == files);
        assert_reversible_repair(&home, "--all --force", (json!(["unknown-schema"]), 1), |_| {
            assert_eq!(
                home.read_storage("schedule.json")["tables"]["tasks"]["plain"]["record"]["prompt"],
                "scheduled prompt"
            );
        });
    }
}

#[test]
fn schedule_version_2_is_valid_and_keeps_its_members_in_repair() {
    let home = create_home("schedule.json", |file| {
        file["unit"]["version"] = json!(2);
        let record = file["tables"]["tasks"]["plain"]["record"].take();
        file["tables"]["tasks"]["plain"] = json!({"record": record, "target": {"kind": "new", "create": {}}, "involvedSessionIds": [], "status": "paused"});
    });
    let result = home.run_command("dsh-fsck --all").assert_success();
    assert_eq!(collect_values(&result, "findings", "code"), json!(["requires-newer-dsh"]));
    let (expected, mut content) =
        (home.read_storage("schedule.json"), home.read_storage("schedule.json"));
    content["tables"]["tasks"]["plain"]["record"]["id"].take();
    home.write_file("storages/schedule.json", content.to_string());
    assert_reversible_repair(&home, "plain", (json!(["bad-registry"]), 1), |_| {
        assert_eq!(home.read_storage("schedule.json"), expected);
    });
}

#[test]
fn one_undo_reverts_repairs_of_registry_copies_and_log() {
    let home = create_home("workspace.json", |_| {});
    let [own_log, other_log] = ["own", "other"]
        .map(|prompt| Session::build_plain("plain").add_text_turn(prompt, "x").encode_log());
    let directory = home.find_session_directory("plain");
    home.write_file(directory.join("session.v4.jsonl.zstd"), [own_log, b"ab".into()].concat());
    home.write_file(directory.join("session.v4.jsonl copy.zstd"), other_log);
    home.write_file("storages/workspace.json", format!("{},", home.read_storage("workspace.json")));
    let expected_codes = json!(["bad-registry", "duplicate-log", "torn-tail"]);
    assert_reversible_repair(&home, "plain", (expected_codes, 1), |_| {
        let file = home.read_storage("workspace.json");
        assert_eq!(file["tables"]["workspaces"]["w1"]["sessionIds"].as_array().unwrap().len(), 2);
    });
}

#[test]
fn undo_protects_later_changes_and_prune_deletes_saved_file() {
    let home = create_home("workspace.json", |file| file["global"]["initialized"] = json!("yes"));
    home.run_command("dsh-fsck --all --repair").assert_success();
    home.write_registry("/", &["later"]);
    home.assert_refused("", "dsh-restore --last", 1, "workspace.json has changed since");
    home.run_command("dsh-gc --prune 0s").assert_success();
    home.assert_refused("", "dsh-restore --last --force", 1, "pruned or erased");
}

#[test]
fn erasure_and_permanent_deletion_cover_saved_schedule_file() {
    for command_line in ["dsh-rm-session plain --permanent", "dsh-erase --secrets - plain --yes"] {
        let home = create_home("schedule.json", |file| {
            file["tables"]["tasks"]["plain"]["status"] = json!(1)
        });
        home.run_command("dsh-fsck --all --repair").assert_success();
        let count_copies = || {
            let files = home.read_files().into_values();
            files
                .filter(|bytes| String::from_utf8_lossy(bytes).contains("scheduled prompt"))
                .count()
        };
        assert_eq!(count_copies(), 2);
        home.run_with_stdin("scheduled prompt", command_line).assert_success();
        assert_eq!(count_copies(), 0, "{command_line}");
    }
}

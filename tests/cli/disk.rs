//! Disk usage, the collection of attachments and cache records, and the nightly job.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde_json::{Value, json};

use crate::support::{CommandResult, Home, Session, encode_frame};

const UPLOAD_BYTES: u64 = 50_000;

fn build_hash(byte: &str) -> String {
    byte.repeat(32)
}

/// Stores an upload of 60 days ago as DSH does, and returns the path that has its name.
fn store_upload(home: &Home, byte: &str) -> PathBuf {
    let (root, hash) = (home.path.join("attachments/v1"), build_hash(byte));
    let object_path = root.join("file-objects").join(byte).join(&hash);
    home.write_file(&object_path, vec![b'x'; UPLOAD_BYTES as usize]);
    let file = fs::File::options().write(true).open(&object_path).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_hours(60 * 24)).unwrap();
    let named_path = root.join("files").join(byte).join(&hash).join("data.csv");
    fs::create_dir_all(named_path.parent().unwrap()).unwrap();
    fs::hard_link(&object_path, &named_path).unwrap();
    named_path
}

fn add_upload_reference(session: Session, byte: &str) -> Session {
    let attachment = json!({"attachmentId": format!("sha256:{}", build_hash(byte))});
    let data = json!({"attachment": attachment});
    session
        .add_event_with_fields("plugin:test/upload", data, json!({"ignorable": true}))
        .end_frame()
}

fn build_upload_session(id: &str, byte: &str) -> Session {
    add_upload_reference(Session::new(id).add_text_turn("hello", "hi"), byte)
}

fn run_prune(home: &Home, age: &str) -> Value {
    let result = home.run_command(&format!("dsh-gc --prune {age}"));
    CommandResult(result.0.stderr("")).get_field_values("action")
}

fn read_category_bytes(home: &Home, category: &str) -> u64 {
    let records = home.run_command("dsh-gc --stats").expect_records();
    records.iter().find(|record| record["category"] == category).unwrap()["bytes"].as_u64().unwrap()
}

#[test]
fn session_size_counts_each_attachment_of_its_subtree_once() {
    let parent = build_upload_session("parent", "aa").add_catalog_row("child");
    let child = add_upload_reference(
        add_upload_reference(Session::build_child("child", "parent"), "aa"),
        "bb",
    );
    let home = Home::from_sessions(&[parent, child]);
    let bytes_without_uploads =
        home.run_command("dsh-ls-sessions").expect_record()["totalBytes"].as_u64().unwrap();
    for byte in ["aa", "bb", "cc"] {
        store_upload(&home, byte);
    }
    let record = home.run_command("dsh-ls-sessions").expect_record();
    assert_eq!(record["attachmentBytes"], 2 * UPLOAD_BYTES);
    assert_eq!(record["totalBytes"], bytes_without_uploads + 2 * UPLOAD_BYTES);
    assert_eq!(
        home.run_command("dsh-find-catalog parent").expect_record()["totalBytes"],
        home.read_log_bytes("child").len() as u64 + 2 * UPLOAD_BYTES
    );
}

#[test]
fn stats_sum_bytes_by_category_and_project() {
    let mut other_session = Session::build_plain("other");
    other_session.header["cwd"] = "/other".into();
    let old_generation = Session::build_plain("s").set_version(3);
    let home = Home::from_sessions(&[
        Session::build_plain("s"),
        other_session,
        Session::build_plain("deleted"),
    ]);
    let generation_bytes =
        fs::metadata(home.store_log(&old_generation, &old_generation.encode_log())).unwrap().len();
    let [log_bytes, other_bytes, trash_bytes] =
        ["s", "other", "deleted"].map(|id| home.read_log_bytes(id).len() as u64);
    home.run_command("dsh-rm-session deleted").assert_success();
    let cache_bytes = fs::metadata(home.write_cache_record("s")).unwrap().len();
    home.write_file(home.find_session_directory("s").join("notes.txt"), "12345");
    store_upload(&home, "aa");
    let records = home.run_command("dsh-gc --stats").expect_records();
    let get_row = |record: &Value| {
        assert_eq!(record["kind"], "usage");
        json!([record["category"], record["project"], record["bytes"]])
    };
    assert_eq!(
        Value::from_iter(records.iter().map(get_row)),
        json!([
            ["logs", null, log_bytes + other_bytes],
            ["generations", null, generation_bytes],
            ["attachments", null, UPLOAD_BYTES],
            ["cache", null, cache_bytes],
            ["trash", null, trash_bytes],
            ["other", null, 5],
            [null, "/", log_bytes + generation_bytes + 5],
            [null, "/other", other_bytes],
        ])
    );
    home.assert_refused("", "dsh-gc --stats --prune 1d", 2, "--stats takes no");
}

#[test]
fn prune_trashes_old_unreferenced_attachment_reversibly_and_deletes_it_later() {
    let home = Home::from_sessions(&[build_upload_session("s", "aa")]);
    let [used_path, unused_path] = ["aa", "bb"].map(|byte| store_upload(&home, byte));
    assert_eq!(run_prune(&home, "90d"), json!([]));
    assert_eq!(run_prune(&home, "30d"), json!(["trashed"]));
    assert!(used_path.exists() && !unused_path.parent().unwrap().exists());
    assert_eq!(read_category_bytes(&home, "trash"), UPLOAD_BYTES);
    assert_eq!(run_prune(&home, "30d"), json!([]));

    let receipt = home.run_command("dsh-restore --last").expect_record();
    assert_eq!(receipt["summary"], "moved 1 of the attachments to the trash");
    assert!(unused_path.exists());
    assert_eq!(read_category_bytes(&home, "attachments"), 2 * UPLOAD_BYTES);

    assert_eq!(run_prune(&home, "0s"), json!(["trashed"]));
    assert_eq!(run_prune(&home, "0s"), json!(["pruned"]));
    assert_eq!(fs::read_dir(home.path.join("dsh-plumbing/trash")).unwrap().count(), 0);
    home.assert_refused("", "dsh-restore --last", 1, "was pruned or erased");
}

#[test]
fn attachment_stays_until_its_deleted_session_is_pruned() {
    let home = Home::from_sessions(&[build_upload_session("s", "aa")]);
    let upload_path = store_upload(&home, "aa");
    home.run_command("dsh-rm-session s").assert_success();
    assert_eq!(run_prune(&home, "30d"), json!([]));
    assert_eq!(run_prune(&home, "0s --dry-run"), json!(["pruned", "trashed"]));
    assert!(upload_path.exists());
    assert_eq!(run_prune(&home, "0s"), json!(["pruned", "trashed"]));
}

#[test]
fn returning_session_gets_its_attachments_from_trash() {
    let session = build_upload_session("s", "aa");
    for return_method in ["import", "copy"] {
        let home = Home::with_plain_session();
        let upload_path = store_upload(&home, "aa");
        assert_eq!(run_prune(&home, "30d"), json!(["trashed"]));
        if return_method == "import" {
            let log_path = home
                .write_file(home.temp_directory.path().join("backup.jsonl"), session.format_log());
            home.run_with_args("dsh-mv-session", &[&log_path, &"."]).assert_success();
        } else {
            home.store_log(&session, &session.encode_log());
            assert_eq!(run_prune(&home, "0s"), json!(["restored"]));
        }
        assert!(upload_path.exists(), "{return_method}");
    }
}

#[test]
fn prune_keeps_attachment_that_anything_may_use() {
    fn build_mention() -> Session {
        Session::new("s").add_text_turn(&format!("read /files/{}/data.csv", build_hash("aa")), "ok")
    }
    fn write_log(home: &Home, root: &Path) {
        home.write_file(root.join("project/s/session.v4.jsonl.zstd"), build_mention().encode_log());
    }
    fn write_profile_root(home: &Home, root: &str) {
        let row = format!("- id: session-persistence-jsonl\n  config:\n    root: {root}\n");
        home.write_file(home.create_profile("work").with_file_name("cordis.patch.yml"), row);
    }
    type Scenario = (&'static str, fn(&Home));
    let scenarios: [Scenario; _] = [
        ("text of a prompt", |home| {
            _ = home.store_log(&build_mention(), &build_mention().encode_log())
        }),
        ("older generation", |home| {
            let old_generation = build_upload_session("plain", "aa").set_version(3);
            home.store_log(&old_generation, &old_generation.encode_log());
        }),
        ("newer format, across frames", |home| {
            let frames = [format!("{{\"version\":9}}\n{}", "a".repeat(30)), "a".repeat(34)];
            let bytes = frames.map(|text| encode_frame(text.as_bytes())).concat();
            home.write_file(home.path.join("sessions/p/s/session.v9.jsonl.zstd"), bytes);
        }),
        ("damaged frame", |home| {
            let mut bytes = home.read_log_bytes("plain");
            *bytes.last_mut().unwrap() ^= 1;
            fs::write(home.find_log_path("plain"), bytes).unwrap();
        }),
        ("unknown encoding", |home| {
            fs::write(home.find_log_path("plain"), b"\x1f\x8b\x08").unwrap()
        }),
        ("schedule", |home| {
            _ = home.write_file(home.path.join("storages/other.json"), build_hash("aa"))
        }),
        ("SQLite store", |home| fs::create_dir(home.path.join("sessions/.segments")).unwrap()),
        ("root in the home", |home| write_log(home, &home.path.join("work-sessions"))),
        ("root of a profile", |home| {
            let root = home.temp_directory.path().join("root");
            write_log(home, &root);
            write_profile_root(home, root.to_str().unwrap());
        }),
        ("missing root", |home| {
            write_profile_root(home, home.temp_directory.path().join("volume").to_str().unwrap())
        }),
        ("computed root", |home| write_profile_root(home, "!!js process.env.ROOT")),
    ];
    for (name, prepare_home) in scenarios {
        let home = Home::with_plain_session();
        let upload_path = store_upload(&home, "aa");
        write_profile_root(&home, "!!js dshHomePath('sessions')");
        assert_eq!(run_prune(&home, "30d --dry-run"), json!(["trashed"]), "{name}");
        prepare_home(&home);
        assert_eq!(run_prune(&home, "30d"), json!([]), "{name}");
        assert!(upload_path.exists(), "{name}");
    }
}

#[test]
fn prune_keeps_attachment_that_draft_may_use() {
    let home = Home::with_plain_session();
    store_upload(&home, "aa");
    let lock = home.lock_session("plain");
    home.run_command("dsh-gc --prune 30d --text").assert_failure(0, "a draft in the running DSH");
    drop(lock);
    assert_eq!(run_prune(&home, "30d"), json!(["trashed"]));
}

#[test]
fn gc_deletes_cache_records_of_missing_sessions_only() {
    let home = Home::with_plain_session();
    let [live_path, missing_path] = ["plain", "missing"].map(|id| home.write_cache_record(id));
    let backup_path = home.write_file(missing_path.with_extension("json.bak.1"), "{}");
    let lock = home.lock_session("plain");
    assert_eq!(run_prune(&home, "30d"), json!([]));
    drop(lock);
    let store_path = home.path.join("sessions/.segments");
    fs::create_dir(&store_path).unwrap();
    assert_eq!(run_prune(&home, "30d"), json!([]));
    fs::remove_dir(&store_path).unwrap();
    assert_eq!(
        home.run_command("dsh-gc --all").get_field_values("action"),
        json!(["evicted", "packed"])
    );
    assert!(live_path.exists() && !missing_path.exists() && !backup_path.exists());
}

#[test]
#[cfg(unix)]
fn crontab_line_is_quiet_and_skips_open_and_damaged_sessions() {
    let home = Home::new();
    for id in ["idle", "open", "corrupt", "unreadable", "running"] {
        let child_id = format!("{id}-child");
        let mut parent = Session::build_plain(id).add_catalog_row(&child_id);
        if id == "unreadable" {
            parent = parent.add_line("{oops").add_text_turn("a", "b");
        }
        for session in [parent, Session::build_child(&child_id, id)] {
            home.store_log(&session, &session.encode_log());
        }
    }
    let corrupt_log = [home.read_log_bytes("corrupt"), b"not a frame".into()].concat();
    fs::write(home.find_log_path("corrupt"), corrupt_log).unwrap();
    home.store_log(&Session::new("garbage"), b"garbage");
    let _locks = ["open", "running-child"].map(|id| home.lock_session(id));
    let open_log = home.read_log_bytes("open");
    let unpacked_bytes = home.read_log_bytes("running").len();

    let user_home = home.temp_directory.path();
    let bin_directory = crate::support::get_executable_path("dsh-gc").parent().unwrap().to_owned();
    fs::create_dir(user_home.join(".cargo")).unwrap();
    std::os::unix::fs::symlink(bin_directory, user_home.join(".cargo/bin")).unwrap();
    std::os::unix::fs::symlink(&home.path, user_home.join(".dsh")).unwrap();
    let page = include_str!("../../man/dsh-plumbing.7");
    let script = page.lines().find_map(|line| line.strip_prefix("30 3 * * * ")).unwrap();
    for _ in 0..2 {
        let mut shell = home.build_program_command("/bin/sh");
        shell.env_clear().env("HOME", user_home).env("PATH", "/usr/bin:/bin").args(["-c", script]);
        CommandResult::from_command(&mut shell, b"").assert_success().0.stdout("").stderr("");
    }
    assert_eq!(
        home.run_command("dsh-ls-sessions --trash").get_field_values("session"),
        json!(["idle-child"])
    );
    assert!(
        home.read_log_bytes("open") == open_log
            && home.read_log_bytes("running").len() < unpacked_bytes
    );
    let summary = home.run_command("dsh-gc --all --text").expect_text();
    assert!(
        summary.contains("Skipped 2 sessions that DSH has open.\nSkipped 2 sessions that cannot"),
        "{summary}"
    );
    home.run_command("dsh-gc open").assert_failure(75, "busy");
}

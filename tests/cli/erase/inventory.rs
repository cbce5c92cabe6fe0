//! Erasing reaches every file and session that has a copy, and reports what remains.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, SystemTime},
};

use flate2::write::ZlibEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{ERASE_COMMAND, read_all_text};
use crate::support::{CommandResult, Home, Session, encode_frame};

const PROMPT: &str = "CANARY-prompt that is long enough";
const SECRET: &str = "CANARY-prompt";
const ERASE_TURN_COMMAND: &str = "dsh-erase s -t 1 --yes";

fn build_session(id: &str) -> Session {
    Session::new(id).add_tool_turn(PROMPT, &["CANARY-prompt output"], "answer")
}

/// Stores `session` with message ids that contain a UUID, after applying `edit_text` to its log.
fn store_with_unique_ids(
    home: &Home,
    session: &Session,
    edit_text: fn(String) -> String,
) -> PathBuf {
    let unique_id = r#""id":"0f8fad5b-d9cb-469f-a165-70867728950e-m"#;
    let text = edit_text(session.format_log().replace(r#""id":"m"#, unique_id));
    let (header, events) = text.split_at(text.find('\n').unwrap() + 1);
    home.store_log(session, &[header, events].map(|text| encode_frame(text.as_bytes())).concat())
}

fn list_skipped_names(result: &CommandResult) -> Vec<String> {
    let records = result.parse_stdout_records().into_iter();
    let paths = records.filter(|record| record["action"] == "left");
    let get_name = |record: Value| {
        Path::new(record["path"].as_str().unwrap()).file_name().unwrap().to_str().unwrap().into()
    };
    paths.map(get_name).collect()
}

/// Writes a file in the temp directory whose modification time is that of the event `event_type`.
fn write_temp_file_at(home: &Home, name: &str, content: &[u8], event_type: &str) -> PathBuf {
    let text = home.read_log_text("s");
    let line = text.lines().find(|line| line.contains(event_type)).unwrap();
    let time = serde_json::from_str::<Value>(line).unwrap()["time"].as_u64().unwrap();
    let path = home.write_file(home.temp_directory.path().join(name), content);
    let file = File::options().write(true).open(&path).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_millis(time)).unwrap();
    path
}

fn encode_git_object(text: &str) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.repeat(20).as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn erase_finds_copies_by_message_id() {
    for command_line in [ERASE_TURN_COMMAND, "dsh-erase --secrets - s --yes"] {
        let home = Home::new();
        let session = build_session("s").add_text_turn("kept-prompt", "kept-answer");
        store_with_unique_ids(&home, &session, |text| text);
        home.run_command("dsh-rm-session s").assert_success();
        let log_path = store_with_unique_ids(&home, &session, |text| text);
        store_with_unique_ids(&home, &session.build_fork("gone").build_fork("orphan"), |text| text);
        // The derived session has other seqs, and no link to its source.
        let derived = Session::new("derived")
            .add_event("sandbox/mode", json!({"mode": "read-only"}))
            .add_tool_turn(PROMPT, &["CANARY-prompt output"], "answer");
        store_with_unique_ids(&home, &derived, |text| {
            (1..30).fold(text, |text, seq| {
                text.replace(&format!("-m{seq}\""), &format!("-m{}\"", seq - 1))
            })
        });
        let copy_paths = ["session.v4.sync-conflict-1.jsonl.zstd", "session.v4.jsonl.zstd.bak"]
            .map(|name| home.write_file(log_path.with_file_name(name), home.read_log_bytes("s")));
        home.write_file(log_path.with_file_name("session.v3.jsonl.dsh-plumbing.0.x.tmp"), PROMPT);
        let unrelated = Session::new("unrelated").add_text_turn("kept-unrelated", "kept-answer");
        home.store_log(&unrelated, &unrelated.encode_log());

        home.run_with_stdin(SECRET, command_line).assert_success();
        assert!(!read_all_text(&home).contains("CANARY"), "{command_line}");
        for path in copy_paths {
            let text = zstd::decode_all(&fs::read(path).unwrap()[..]).unwrap();
            assert!(String::from_utf8(text).unwrap().contains("kept-prompt"));
        }
        assert_eq!(home.read_log_bytes("unrelated"), unrelated.encode_log());
    }
}

#[test]
fn erase_in_fork_keeps_and_names_origin() {
    let (home, origin) = (Home::new(), build_session("origin"));
    store_with_unique_ids(&home, &origin, |text| text);
    store_with_unique_ids(&home, &origin.build_fork("s"), |text| text);
    home.run_command(ERASE_TURN_COMMAND).assert_failure(0, "origin still has these messages");
    assert!(
        home.read_log_text("origin").contains(PROMPT) && !home.read_log_text("s").contains(PROMPT)
    );
}

#[test]
fn erase_covers_subagent_of_turn_and_of_named_session() {
    let row = json!({"version": 0, "childId": "child", "childCreatedAt": 5, "mode": "continuable", "label": SECRET});
    let parent = Session::new("s").begin_turn(PROMPT).add_event("subagent/catalog", row);
    let child = Session::build_child("child", "s").add_text_turn("kept-follow-up", SECRET);
    let sessions = [parent.finish_turn_with_answer("answer"), child, build_session("other")];
    let home = Home::from_sessions(&sessions);
    home.run_command(ERASE_TURN_COMMAND).assert_success();
    let text = home.read_log_text("child");
    assert!(!["the task", "the report", "label of"].iter().any(|erased| text.contains(erased)));
    assert!(text.contains("kept-follow-up") && text.contains(SECRET));

    home.write_registry("/", &["child", "other"]);
    let schedules = home.read_storage("schedule.json").to_string();
    home.write_file("storages/schedule.json", schedules.replace("scheduled prompt", SECRET));
    home.run_with_stdin(SECRET, "dsh-erase --secrets - s --yes").assert_success();
    let tasks = &home.read_storage("schedule.json")["tables"]["tasks"];
    assert_eq!(["child", "other"].map(|id| &tasks[id]["record"]["prompt"]), ["[erased]", SECRET]);
    assert!(
        !home.read_log_text("child").contains(SECRET)
            && home.read_log_text("other").contains(SECRET)
    );
}

#[test]
fn erase_deletes_schedule_of_turn_and_previews_titles_and_turns() {
    let session = Session::new("s")
        .add_tool_turn(PROMPT, &[r#"{"id":"schedule-0001"}"#], "answer")
        .add_text_turn("kept-prompt", "kept-answer");
    let title = json!({"title": "My title", "messageSeqs": [], "source": {"kind": "user"}});
    let (home, session) = (Home::new(), session.add_event("session/title", title));
    store_with_unique_ids(&home, &session, |text| text.replace("\"bash\"", "\"schedule_create\""));
    home.write_registry("/", &["s", "other"]);
    let mut schedules = home.read_storage("schedule.json");
    schedules["tables"]["tasks"]["schedule-0001"] =
        json!({"sessionId": "s", "record": {"id": "schedule-0001", "prompt": PROMPT}});
    home.write_file("storages/schedule.json", schedules.to_string());

    let preview = home.run_command("dsh-erase s -t 1 -n --text").expect_text();
    assert!(
        preview.starts_with("\"My title\": would erase") && preview.contains(" in turn 1.\n"),
        "{preview}"
    );
    assert!(preview.contains("would delete the schedule schedule-0001"), "{preview}");
    home.run_command(ERASE_TURN_COMMAND).assert_success();
    assert_eq!(home.read_registry_state()[2], json!(["other", "s"]));
}

#[test]
fn erase_and_permanent_deletion_remove_temp_files_of_session() {
    let job = json!({"jobId": "bash-0123456789abcdef", "kind": "bash", "label": "label"});
    let digest = Sha256::digest("s");
    let hash: String = digest[..6].iter().map(|byte| format!("{byte:02x}")).collect();
    let spill_name = format!("dsh-spill-a/session-{hash}/out.txt");
    let session = Session::new("s")
        .begin_turn(PROMPT)
        .add_event("job/registered", job.clone())
        .add_event("job/settled", job)
        .add_tool_step(&[&format!("see /tmp/{spill_name}.")])
        .finish_turn_with_answer("answer");
    let other = Session::new("other").add_tool_turn(
        "prompt",
        &["/dsh-subprocess-a/dsh-subprocess-1-2.log"],
        "answer",
    );
    for command_line in
        [ERASE_TURN_COMMAND, "dsh-erase --secrets - s --yes", "dsh-rm-session s --permanent"]
    {
        let home = Home::from_sessions(&[session.clone(), other.clone()]);
        let write_file =
            |name: &str, content: &[u8]| write_temp_file_at(&home, name, content, "job/settled");
        let removed_paths = [
            write_file(&spill_name, SECRET.as_bytes()),
            write_file("dsh-subprocess-a/dsh-subprocess-1-1.log", SECRET.as_bytes()),
            write_file("dsh-workspace-changes-a/objects/ab/cd", &encode_git_object(SECRET)),
        ];
        let write_recent_file =
            |name: &str| home.write_file(home.temp_directory.path().join(name), SECRET);
        let kept_paths = [
            write_file("dsh-subprocess-a/dsh-subprocess-1-2.log", SECRET.as_bytes()),
            write_recent_file("dsh-subprocess-a/dsh-subprocess-1-3.log"),
            write_recent_file("dsh-spill-a/session-000000000000/other.txt"),
            write_recent_file("dsh-workspace-changes-b/captures/ab"),
        ];
        home.run_with_stdin(SECRET, command_line).assert_success();
        assert_eq!(removed_paths.iter().find(|path| path.exists()), None, "{command_line}");
        assert_eq!(kept_paths.iter().find(|path| !path.exists()), None, "{command_line}");
    }
}

#[test]
fn erase_deletes_resized_copies_with_image() {
    let home = Home::new();
    home.store_log_with_image(&build_session("s"));
    let resized_path = home.write_file("cache/attachments/request-images/cd/cdcd", "webp");
    home.run_command(ERASE_TURN_COMMAND).assert_success();
    assert!(!home.get_image_path().exists() && !resized_path.exists());
}

#[test]
fn erase_reports_remaining_prompt_unless_user_repeated_it() {
    let home = Home::from_sessions(&[build_session("s").add_text_turn("quote it", PROMPT)]);
    home.write_file(home.find_session_directory("s").join("notes.txt"), PROMPT);
    let result =
        home.run_command(ERASE_TURN_COMMAND).assert_failure(1, "turn 2 quotes an erased prompt");
    assert_eq!(list_skipped_names(&result), ["session.v4.jsonl.zstd", "notes.txt"]);

    let home = Home::from_sessions(&[build_session("s").add_text_turn(PROMPT, "answer")]);
    home.run_command(ERASE_TURN_COMMAND)
        .assert_failure(0, "also occurs in a turn that was not selected");
}

#[test]
fn erase_reports_damaged_copy_and_keeps_it() {
    for command_line in [ERASE_TURN_COMMAND, ERASE_COMMAND] {
        let home = Home::new();
        store_with_unique_ids(&home, &build_session("s"), |text| text);
        let bytes = [b"junk", &home.read_log_bytes("s")[..]].concat();
        let path =
            home.write_file("dsh-plumbing/trash/1-0/deleted/p/x/session.v4.jsonl.zstd", &bytes);
        let result = home.run_with_stdin(SECRET, command_line).assert_failure(1, "deleted");
        assert_eq!(list_skipped_names(&result), ["session.v4.jsonl.zstd"]);
        assert!(fs::read(path).unwrap() == bytes && !home.read_log_text("s").contains(SECRET));
    }
}

#[test]
#[cfg(unix)]
fn erase_follows_linked_stores_and_reports_dangling_link() {
    let home = Home::from_sessions(&[build_session("s"), build_session("deleted")]);
    home.write_registry("/", &["deleted", "s"]);
    let schedules = home.read_storage("schedule.json").to_string();
    home.write_file("storages/schedule.json", schedules.replace("scheduled prompt", SECRET));
    home.run_command("dsh-rm-session deleted").assert_success();
    home.write_file("attachments/v1/files/ab/cd/key.txt", SECRET);
    for (index, name) in ["storages", "attachments", "dsh-plumbing/trash"].iter().enumerate() {
        let target = home.temp_directory.path().join(format!("disk-{index}"));
        fs::rename(home.path.join(name), &target).unwrap();
        std::os::unix::fs::symlink(target, home.path.join(name)).unwrap();
    }
    home.run_with_stdin(SECRET, ERASE_COMMAND).assert_success();
    assert!(!read_all_text(&home).contains(SECRET));
    home.run_command("dsh-restore --last").assert_failure(1, "erase");

    fs::remove_dir_all(home.temp_directory.path().join("disk-1")).unwrap();
    let result =
        home.run_with_stdin(SECRET, ERASE_COMMAND).assert_failure(1, "link does not exist");
    assert_eq!(list_skipped_names(&result), ["attachments"]);
}

#[test]
fn erase_uses_reported_roots_and_reports_unknown_ones() {
    let home = Home::from_sessions(&[build_session("s")]);
    let [root, attachments] = ["logs", "blobs"].map(|name| home.temp_directory.path().join(name));
    fs::rename(home.path.join("sessions"), &root).unwrap();
    let record_path =
        home.write_file(home.get_cache_record_path("s"), json!({"title": SECRET}).to_string());
    home.run_with_stdin(SECRET, ERASE_COMMAND).assert_failure(1, "--root");
    fs::remove_file(record_path).unwrap();
    let manifest_path = home.create_profile("web");
    let patch =
        format!("- id: session-persistence-jsonl\n  config:\n    root: '{}'\n", root.display());
    home.write_file(manifest_path.with_file_name("cordis.patch.yml"), patch);
    home.run_with_stdin(SECRET, ERASE_COMMAND).assert_failure(1, "was not searched");

    let report = json!({"home": home.path, "stopped": true, "directories": {"sessions": root, "attachments": attachments}});
    home.write_file("dsh-plumbing/reports/web.json", report.to_string());
    let [upload_path, image_path] = ["files/ab/cd/key.txt", "objects/ab/cd"]
        .map(|name| home.write_file(attachments.join(name), SECRET));
    let result = home.run_with_stdin(SECRET, ERASE_COMMAND).assert_failure(1, "file type");
    assert_eq!(list_skipped_names(&result), ["cd"]);
    assert!(image_path.exists() && !upload_path.exists());
    assert!(!home.run_command("dsh-cat-log s").expect_text().contains(SECRET));
}

#[test]
fn erase_covers_squashed_session_and_its_title() {
    let title = json!({"title": SECRET, "messageSeqs": [], "source": {"kind": "user"}});
    let session = build_session("s")
        .add_event("session/title", title)
        .add_text_turn("kept-prompt", "kept-answer");
    let home = Home::new();
    store_with_unique_ids(&home, &session, |text| {
        let prompt_line = text.lines().find(|line| line.contains("user/message")).unwrap();
        let seq = &serde_json::from_str::<Value>(prompt_line).unwrap()["seq"];
        let source = format!(r#""messageSeqs":[{seq}],"source":{{"kind":"fallback"}}"#);
        text.replace(r#""messageSeqs":[],"source":{"kind":"user"}"#, &source)
    });
    home.run_command("dsh-cat-log s --squash | dsh-write-log --new").assert_success();
    assert_eq!(home.run_command(ERASE_TURN_COMMAND).get_field_values("turns"), json!([[1], [1]]));
    assert!(!read_all_text(&home).contains("CANARY"));
    home.run_command("dsh-fsck --all").assert_success();
}

#[test]
fn erase_finds_log_that_moved_after_first_scan() {
    let home = Home::from_sessions(&["a", "b", "c"].map(build_session));
    home.write_file(home.temp_directory.path().join("secrets"), SECRET);
    let lock = home.lock_session("b");
    let mut command = home.build_command("dsh-erase --secrets secrets --yes --wait=200");
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn().unwrap();
    while home.read_log_text("a").contains(SECRET) {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(20));
    }
    home.run_command("dsh-rm-session c").assert_success();
    drop(lock);
    assert!(child.wait().unwrap().success() && !read_all_text(&home).contains(SECRET));
}

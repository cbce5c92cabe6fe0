//! Invariants of every edit to a stored log: locking, container encoding and cache invalidation.

use std::{fs, process::Stdio, thread, time::Duration};

use plumbing::parts::HeldLocks;
use serde_json::json;

use crate::{
    readers::encode_container_variants,
    support::{Home, Session, encode_frame, split_frames},
};

#[test]
fn locked_session_allows_reads_and_rejects_edits() {
    let home = Home::with_subagent_tree();
    let _lock = home.lock_session("family");
    let edit_commands = [
        "tombstone family -t 1",
        "retire family --child a",
        "restore family -t 1",
        "rm-subagent family a",
    ];
    for edit_command in edit_commands {
        home.assert_refused("", &format!("dsh-{edit_command}"), 75, "closing its tab");
    }
    home.assert_refused(
        "",
        "dsh-cat-log family | dsh-tombstone -t 1 | dsh-write-log family --wait=0.1",
        75,
        "Quit DSH",
    );
    let stderr =
        home.run_command("dsh-tombstone family -t 1 --json-errors").0.get_output().stderr.clone();
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&stderr).unwrap()["cause"], "busy");
}

#[test]
fn wait_flag_blocks_until_lock_is_released() {
    let home = Home::with_plain_session();
    let lock = home.lock_session("plain");
    let mut process = home
        .build_command("dsh-tombstone plain -t 1 --wait")
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    thread::sleep(Duration::from_millis(600));
    assert!(process.try_wait().unwrap().is_none());
    drop(lock);
    assert!(process.wait().unwrap().success());
    assert_eq!(home.read_turn_states("plain")[0], "hidden");
}

#[test]
fn lock_detection_methods_agree_and_create_no_file() {
    let home = Home::with_plain_session();
    let lock_path = home.find_session_directory("plain").join("session.lock");
    let detect_lock =
        || [HeldLocks::default(), HeldLocks::new_probing()].map(|locks| locks.contains(&lock_path));
    assert!(detect_lock() == [false; 2] && !lock_path.exists());
    let _lock = home.lock_session("plain");
    assert_eq!(detect_lock(), [true; 2]);
}

#[test]
#[cfg(target_os = "linux")]
fn session_lock_conflicts_with_flock() {
    let home = Home::with_plain_session();
    let mut flock_command = home.build_program_command("flock");
    flock_command.arg(home.find_session_directory("plain").join("session.lock")).args([
        "dsh-tombstone",
        "plain",
        "-t",
        "1",
    ]);
    crate::support::CommandResult::from_command(&mut flock_command, b"").assert_failure(75, "busy");
}

/// The test process acts as DSH: it derives the semaphore name independently and acquires it.
#[test]
#[cfg(windows)]
fn session_lock_conflicts_with_dsh_semaphore() {
    use std::ptr::{null, null_mut};

    use sha2::{Digest, Sha256};
    use windows_sys::Win32::System::Threading::{
        CreateSemaphoreW, ReleaseSemaphore, WaitForSingleObject,
    };

    let home = Home::with_plain_session();
    let path =
        format!(r"{}\sessions\--root--\plain\session.lock", home.path.display()).to_lowercase();
    let digest = Sha256::digest(path.as_bytes());
    let high = u128::from_be_bytes(digest[..16].try_into().unwrap());
    let low = u128::from_be_bytes(digest[16..].try_into().unwrap());
    let name: Vec<_> =
        format!("Local\\dsh-session-lock-{high:032x}{low:032x}\0").encode_utf16().collect();
    let semaphore = unsafe { CreateSemaphoreW(null(), 1, 1, name.as_ptr()) };
    assert_eq!(unsafe { WaitForSingleObject(semaphore, 0) }, 0);
    home.assert_refused("", "dsh-tombstone plain -t 1", 75, "busy");
    home.assert_refused("", "dsh-tombstone HOME/sessions/--root--/plain/../plain -t 1", 75, "busy");
    assert_eq!(home.run_command("dsh-ls-sessions").expect_record()["busy"], true);
    assert_ne!(unsafe { ReleaseSemaphore(semaphore, 1, null_mut()) }, 0);
    home.run_command("dsh-tombstone plain -t 1").assert_success();
    assert_eq!(unsafe { WaitForSingleObject(semaphore, 0) }, 0, "semaphore was not released");
    assert!(!home.find_session_directory("plain").join("session.lock").exists());
}

#[test]
fn edit_preserves_encoding_of_every_container() {
    let session = Session::build_plain("s")
        .add_catalog_row("a")
        .add_text_turn("more", "text")
        .add_catalog_row("b");
    for log_bytes in encode_container_variants(&session) {
        let home = Home::new();
        let path = home.store_log(&session, &log_bytes);
        for edit_command in [
            "retire s --child a --child b",
            "tombstone s -t 2-4",
            "restore s -t 3",
            "restore s --child a --child b",
        ] {
            home.run_command(&format!("dsh-{edit_command}")).assert_success();
            assert_eq!(home.run_command("dsh-fsck s").expect_record()["findings"], json!([]));
        }
        assert!(home.read_log_text("s").starts_with(&session.format_log()));
        assert_eq!(
            (home.read_log_bytes("s")[0], home.read_files().into_keys().collect()),
            (log_bytes[0], vec![home.path.join("dsh-plumbing/operations/log.ndjson"), path])
        );
    }
}

#[test]
fn edit_repairs_torn_tail_and_saves_original() {
    let session = Session::build_plain("s");
    let log_bytes = session.encode_log();
    let next_frame = encode_frame(br#"{"type":"turn/start","seq":"#);
    let torn_logs = [
        log_bytes[..log_bytes.len() - 3].to_vec(),
        [&log_bytes[..], &next_frame[..2]].concat(),
        [&log_bytes[..], &next_frame[..7]].concat(),
        [&log_bytes[..], &next_frame[..next_frame.len() - 1]].concat(),
        format!("{}{{\"type\":", session.format_log()).into_bytes(),
    ];
    for torn_log in torn_logs {
        let home = Home::new();
        home.store_log(&session, &torn_log);
        home.run_command("dsh-restore s -t 1").assert_success();
        assert_eq!(
            home.read_log_bytes("s"),
            torn_log,
            "a no-op edit must not repair the torn tail"
        );
        home.run_command("dsh-tombstone s -t 1").assert_failure(0, "is saved in");
        assert!(home.read_log_text("s").starts_with(&session.format_log()));
        assert_eq!(home.run_command("dsh-fsck s").expect_record()["findings"], json!([]));
        assert!(home.read_files().values().any(|bytes| *bytes == torn_log));
    }
}

#[test]
fn edit_succeeds_with_unknown_event_type() {
    let home =
        Home::from_sessions(&[Session::build_plain("s").add_event("newer/thing", json!({}))]);
    home.run_command("dsh-tombstone s -t 1").expect_record();
}

#[test]
fn cache_invalidation_keeps_only_session_list_rows() {
    let home = Home::with_subagent_tree();
    let legacy_cache_path = home.path.join("storages").join("session_projcache.json");
    let legacy_record = r#"{"rows":{"todos":"\ud83d","title":1}}"#;
    fs::write(&legacy_cache_path, format!(r#"{{"tables":{{"sessions":{{"a":{legacy_record},"family":{legacy_record},"b":{legacy_record}}}}}}}"#)).unwrap();
    let unrelated_record = fs::read(home.get_cache_record_path("b")).unwrap();
    home.run_command("dsh-rm-subagent family a").assert_success();
    let record: serde_json::Value =
        serde_json::from_slice(&fs::read(home.get_cache_record_path("family")).unwrap()).unwrap();
    assert!(
        record["record"]["rows"].as_object().unwrap().keys().eq(["title", "sessionListMetadata"])
    );
    assert_eq!(fs::read(home.get_cache_record_path("b")).unwrap(), unrelated_record);
    let expected = format!(
        r#"{{"tables":{{"sessions":{{"family":{{"rows":{{"title":1}}}},"b":{legacy_record}}}}}}}"#
    );
    assert_eq!(fs::read_to_string(legacy_cache_path).unwrap(), expected);
}

#[test]
fn edit_by_path_modifies_only_containing_home() {
    let (default_home, other_home) = (Home::with_subagent_tree(), Home::with_subagent_tree());
    let files_before = default_home.read_files();
    let copy_path = other_home.temp_directory.path().join("copy.jsonl.zstd");
    fs::copy(other_home.find_log_path("family"), &copy_path).unwrap();
    default_home.run_with_args("dsh-tombstone -t 1", &[&copy_path]).expect_record();
    assert!(
        fs::read_to_string(other_home.get_cache_record_path("family")).unwrap().contains("stale")
    );
    default_home
        .run_with_args("dsh-tombstone -t 1", &[&other_home.find_session_directory("family")])
        .expect_record();
    assert!(
        !fs::read_to_string(other_home.get_cache_record_path("family")).unwrap().contains("stale")
    );
    assert!(default_home.read_files() == files_before);
}

#[test]
#[cfg(unix)]
fn edit_through_symlink_uses_lock_of_target_session() {
    let home = Home::with_subagent_tree();
    let link_path = home.temp_directory.path().join("link.zstd");
    std::os::unix::fs::symlink(home.find_log_path("family"), &link_path).unwrap();
    let lock = home.lock_session("family");
    home.assert_refused("", "dsh-retire link.zstd --child a", 75, "busy");
    drop(lock);
    home.run_command("dsh-retire link.zstd --child a --wait").expect_record();
    assert!(link_path.is_symlink() && home.list_child_ids("family") == json!(["b", "outside"]));
}

/// As root, first changes the home's owner to another user, to simulate running under `sudo`.
#[test]
#[cfg(unix)]
fn edit_preserves_file_mode_and_owner() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    let home = Home::with_subagent_tree();
    let owner_uid = crate::faults::chown_home_if_root(&home);
    fs::set_permissions(home.find_log_path("family"), fs::Permissions::from_mode(0o640)).unwrap();
    home.run_command("dsh-rm-subagent family a").assert_success();
    assert_eq!(home.find_log_path("family").metadata().unwrap().mode() & 0o777, 0o640);
    let created_paths = [
        home.find_log_path("family"),
        home.find_session_directory("family").join("session.lock"),
        home.get_cache_record_path("family"),
        home.path.join("dsh-plumbing/trash"),
    ];
    assert_eq!(created_paths.map(|path| path.metadata().unwrap().uid()), [owner_uid; 4]);
}

#[test]
fn edit_of_large_frame_preserves_other_lines_in_order() {
    let build_output = |turn| format!("output-{turn} ").repeat(20_000);
    let session = (0..30).fold(Session::new("s").add_catalog_row("a"), |session, turn| {
        session.add_tool_turn("go", &[&build_output(turn)], "done")
    });
    let (home, text) = (Home::new(), session.format_log());
    let (header, body) = text.split_at(text.find('\n').unwrap() + 1);
    home.store_log(
        &session,
        &[header, body].map(|frame_text| encode_frame(frame_text.as_bytes())).concat(),
    );
    home.run_command("dsh-retire s --child a").assert_success();
    assert!(split_frames(&home.read_log_bytes("s")).len() > 8);
    assert!(home.read_log_text("s").lines().skip(2).eq(text.lines().skip(2)));
}

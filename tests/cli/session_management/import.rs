//! Imports from another home and from DSH's export.

use std::{fs, io::Write, path::PathBuf};

use serde_json::{Value, json};
use zip::{ZipWriter, write::SimpleFileOptions};

use super::moves::{create_project, read_cwd, read_sidebar, store_in_project, write_workspaces};
use crate::support::{CommandResult, Home, Session};

fn run_import(home: &Home, source: &Home) -> CommandResult {
    home.run_with_args("dsh-mv-session", &[&source.path, &"."])
}

#[track_caller]
fn assert_import_changes_nothing(home: &Home, source: &Home) {
    let files_before = home.read_files();
    let receipts = run_import(home, source).expect_records();
    assert!(!receipts.is_empty() && receipts.iter().all(|receipt| receipt["status"] == "skipped"));
    assert!(home.read_files() == files_before);
}

fn get_session_id(receipt: &Value) -> &str {
    receipt["session"].as_str().unwrap()
}

fn build_family(prompt: Option<&str>) -> Home {
    let parent = Session::build_plain("s").add_catalog_row("a").add_catalog_row("b");
    let parent =
        prompt.into_iter().fold(parent, |parent, prompt| parent.add_text_turn(prompt, "ok"));
    Home::from_sessions(&[parent, Session::build_child("a", "s"), Session::build_child("b", "s")])
}

fn write_archive(home: &Home, add_entries: impl FnOnce(&mut ZipWriter<fs::File>)) -> PathBuf {
    let path = home.temp_directory.path().join("export.zip");
    let mut writer = ZipWriter::new(fs::File::create(&path).unwrap());
    add_entries(&mut writer);
    writer.finish().unwrap();
    path
}

fn add_entry(writer: &mut ZipWriter<fs::File>, name: &str, content: &str) {
    writer.start_file(name, SimpleFileOptions::default().unix_permissions(0o777)).unwrap();
    writer.write_all(content.as_bytes()).unwrap();
}

#[test]
fn home_is_imported_with_workspaces_and_is_undone() {
    let (source, home) = (Home::new(), Home::with_plain_session());
    for (id, cwd) in [("y", "/me/shop"), ("x", "/me/shop"), ("z", "/me/blog"), ("other", "/srv")] {
        store_in_project(&source, Session::build_plain(id), cwd);
    }
    store_in_project(&source, Session::build_child("child", "x"), "/me/shop");
    let workspaces: [(_, _, &[_]); 2] =
        [("/me/shop", "My shop", &["y", "x"]), ("/me/blog", "blog", &["z"])];
    write_workspaces(&source, &workspaces, [&["x"], &["z"]]);
    write_workspaces(&home, &[("/", "main", &["plain"])], [&["plain"], &[]]);
    let (source_files, file_before) = (source.read_files(), home.read_storage("workspace.json"));
    let (project, empty_home) = (create_project(&home, "shop"), Home::new());
    fs::remove_dir_all(&empty_home.path).unwrap();

    let sidebar =
        [json!(["My shop", ["y", "x"]]), json!(["blog", ["z"]]), json!(["main", ["plain"]])];
    for (target, workspace_count) in [(&home, 3), (&empty_home, 2)] {
        let directory = project.parent().unwrap();
        target
            .run_with_args("dsh-mv-session --from /me", &[&source.path, &directory])
            .assert_success();
        assert_eq!(read_sidebar(target), json!(sidebar[..workspace_count]));
        let global = &target.read_storage("workspace.json")["global"];
        assert_eq!(
            (&global["pinnedSessionIds"][0], &global["archivedSessionIds"]),
            (&json!("x"), &json!(["z"]))
        );
        assert_eq!(read_cwd(target, "child"), project);
    }
    assert_eq!(empty_home.list_session_ids(), ["child", "x", "y", "z"]);
    assert!(source.read_files() == source_files);
    home.run_command("dsh-restore --last").assert_success();
    assert_eq!(
        (home.list_session_ids(), home.read_storage("workspace.json")),
        (vec!["plain".into()], file_before)
    );
}

#[test]
fn records_of_another_home_are_imported_and_never_change_it() {
    let (source, home) = (Home::with_subagent_tree(), Home::new());
    source.store_log_with_image(&Session::build_plain("s"));
    let (files_before, flag_home) = (source.read_files(), Home::new());
    let records = source.run_command("dsh-ls-sessions --subagents").expect_text();
    let flag_command = format!("dsh-mv-session --stdin . --home {}", flag_home.path.display());
    for (command, target) in [("dsh-mv-session --stdin .", &home), (&flag_command, &flag_home)] {
        let statuses = home.run_with_stdin(&records, command).get_field_values("status");
        assert_eq!(statuses, json!(["imported", "imported", "imported"]));
        assert_eq!(target.list_session_ids(), source.list_session_ids());
        assert!(source.read_files() == files_before && target.get_image_path().exists());
        assert_import_changes_nothing(target, &source);
    }
}

#[test]
fn extension_is_appended_and_is_undone() {
    let (home, short_source, source) =
        (Home::new(), build_family(None), build_family(Some("later")));
    run_import(&home, &short_source).assert_success();
    home.run_command("dsh-rm-subagent s a --permanent").assert_success();
    assert_import_changes_nothing(&home, &short_source);
    let text_before = home.read_log_text("s");

    assert_eq!(run_import(&home, &source).expect_record()["status"], "updated");
    assert!(home.read_log_text("s").strip_prefix(&text_before).unwrap().contains("later"));
    assert_eq!(home.list_session_ids(), ["b", "s"]);
    [&source, &short_source].iter().for_each(|source| assert_import_changes_nothing(&home, source));
    home.run_command("dsh-restore --last").assert_success();
    assert_eq!(home.read_log_text("s"), text_before);

    run_import(&home, &source).assert_success();
    let next_turn = Session::build_plain("s")
        .add_catalog_row("a")
        .add_catalog_row("b")
        .add_text_turn("later", "ok");
    let lines =
        &next_turn.clone().add_text_turn("mine", "ok").format_log()[next_turn.format_log().len()..];
    let log_bytes =
        [home.read_log_bytes("s"), crate::support::encode_frame(lines.as_bytes())].concat();
    fs::write(home.find_log_path("s"), log_bytes).unwrap();
    home.assert_refused("", "dsh-restore --last", 1, "has changed since");
}

#[test]
fn diverged_session_gets_new_ids_once_and_keeps_what_is_hidden() {
    let (home, source) = (build_family(Some("mine")), build_family(Some("theirs")));
    for command in ["dsh-tombstone s -t 2", "dsh-tombstone s -t 3 --work", "dsh-rm-subagent s a"] {
        home.run_command(command).assert_success();
    }
    let log_before = home.read_log_bytes("s");
    let receipt = run_import(&home, &source).expect_record();
    let id = get_session_id(&receipt);
    assert_eq!((&receipt["status"], &receipt["sourceSession"]), (&json!("imported"), &json!("s")));
    assert_eq!(home.read_turn_states(id), home.read_turn_states("s"));
    assert_eq!(home.list_child_ids(id), receipt["subagents"]);
    assert_eq!(home.list_session_ids().len(), 4);
    assert!(home.read_log_text(id).contains("theirs") && home.read_log_bytes("s") == log_before);
    assert_eq!(
        home.run_command("dsh-fsck --all").get_field_values("ok"),
        json!([true, true, true, true])
    );
    assert_import_changes_nothing(&home, &source);
    home.run_command("dsh-restore --last").assert_success();
    assert_eq!(home.list_session_ids(), ["b", "s"]);
}

#[test]
fn copy_under_a_new_id_is_updated_by_a_later_import() {
    let session = Session::build_plain("s");
    let home = Home::from_sessions(&[session.clone().add_text_turn("mine", "ok")]);
    let session = session.add_text_turn("theirs", "ok");
    let first_receipt =
        run_import(&home, &Home::from_sessions(std::slice::from_ref(&session))).expect_record();
    let receipt = run_import(&home, &Home::from_sessions(&[session.add_text_turn("more", "ok")]))
        .expect_record();
    assert_eq!(
        (&receipt["status"], &receipt["session"]),
        (&json!("updated"), &first_receipt["session"])
    );
}

#[test]
fn new_subagent_hides_what_it_inherited_from_a_hidden_turn() {
    let (parent, home) =
        (Session::build_plain("s"), Home::from_sessions(&[Session::build_plain("s")]));
    home.run_command("dsh-tombstone s -t 2").assert_success();
    let mut child = parent.build_fork("child");
    (child.header["origin"], child.header["delegationDepth"]) = ("subagent".into(), 1.into());
    let source =
        Home::from_sessions(&[parent.add_catalog_row("child").add_text_turn("more", "ok"), child]);
    let receipt = run_import(&home, &source).expect_record();
    assert_eq!(
        home.read_turn_states(receipt["subagents"][0].as_str().unwrap()),
        home.read_turn_states("s")
    );
}

#[test]
fn erased_text_never_returns() {
    const SECRET: &str = "sk-secret-0123456789";
    let session = Session::build_plain("s").add_text_turn(&format!("use {SECRET}"), "ok");
    for command in ["dsh-erase --secrets - --yes", "dsh-erase s -t 6 --yes"] {
        let [home, source] = [(); 2].map(|()| Home::from_sessions(std::slice::from_ref(&session)));
        home.run_with_stdin(SECRET, command).assert_success();
        assert_import_changes_nothing(&home, &source);
        let sessions = [session.clone().add_text_turn("again", "ok"), session.build_fork("fork")];
        for is_trashed in [false, true] {
            if is_trashed {
                home.run_command("dsh-rm-session s").assert_success();
            }
            for source in sessions.chunks(1).map(Home::from_sessions) {
                let command = format!("dsh-mv-session {} .", source.path.display());
                home.assert_refused("", &command, 1, "erased from this home");
            }
        }
    }
}

#[test]
fn damaged_session_does_not_stop_the_others() {
    let (source, home) = (Home::with_subagent_tree(), Home::new());
    let mut damaged_frame = crate::support::encode_frame(b"{}\n");
    *damaged_frame.last_mut().unwrap() ^= 1;
    let frames =
        [source.read_log_bytes("grandchild"), damaged_frame, crate::support::encode_frame(b"{}\n")];
    fs::write(source.find_log_path("grandchild"), frames.concat()).unwrap();
    run_import(&home, &source).assert_failure(1, "grandchild: cannot read");
    assert_eq!((home.list_session_ids(), home.list_temp_files()), (vec!["fork".into()], vec![]));
    assert!(!home.get_cache_record_path("family").exists());
}

#[test]
fn export_is_imported_as_zip_and_unpacked_with_private_modes() {
    let (source, upload_hash) = (Home::new(), "cd".repeat(32));
    let upload = json!({"attachmentId": format!("sha256:{upload_hash}")});
    source.store_log_with_image(
        &Session::build_plain("s").add_catalog_row("a").add_event("feedback/record", upload),
    );
    let entries = [
        ("session.v4.jsonl".to_owned(), source.read_log_text("s")),
        ("subagents/a/session.v4.jsonl".into(), Session::build_child("a", "s").format_log()),
        (format!("media/sha256:{}.png", "ab".repeat(32)), "png".into()),
        (format!("files/cd/{upload_hash}/notes.txt"), "notes".into()),
    ];
    let archive_path = write_archive(&source, |writer| {
        entries.iter().for_each(|(name, content)| add_entry(writer, name, content))
    });
    for (name, content) in &entries {
        source.write_file(format!("unpacked/{}", name.replace(':', "_")), content);
    }
    let unpacked_path = source.path.join("unpacked");
    for (first_path, second_path) in
        [(&archive_path, &unpacked_path), (&unpacked_path, &archive_path)]
    {
        let home = Home::new();
        let receipt =
            home.run_with_args("dsh-mv-session", &[first_path, second_path, &"."]).expect_record();
        assert_eq!((&receipt["subagents"], &receipt["attachments"]), (&json!(["a"]), &json!(3)));
        let upload_path =
            home.path.join(format!("attachments/v1/files/cd/{upload_hash}/notes.txt"));
        assert_eq!(
            [home.get_image_path(), upload_path].map(|path| fs::read_to_string(path).unwrap()),
            ["png", "notes"]
        );
        assert_eq!(fs::read_dir(home.temp_directory.path()).unwrap().count(), 1);
        #[cfg(unix)]
        for path in home.read_files().keys() {
            use std::os::unix::fs::MetadataExt;
            let modes =
                [path, path.parent().unwrap()].map(|path| path.metadata().unwrap().mode() & 0o777);
            assert_eq!(modes, [0o600, 0o700], "{path:?}");
        }
        assert_import_changes_nothing(&home, &source);
    }
}

#[test]
fn invalid_archives_are_refused() {
    let (home, log_text) = (Home::new(), Session::build_plain("s").format_log());
    let assert_refused =
        |message| home.assert_refused("", "dsh-mv-session export.zip .", 1, message);
    for name in ["../outside", "media/../../outside", r"..\outside", "/outside", r"C:\outside"] {
        write_archive(&home, |writer| {
            add_entry(writer, "session.v4.jsonl", &log_text);
            add_entry(writer, name, "text");
        });
        assert_refused("outside the archive");
    }
    write_archive(&home, |writer| {
        writer.add_symlink("media", "home", SimpleFileOptions::default()).unwrap()
    });
    assert_refused("symbolic link");
    let path = write_archive(&home, |writer| {
        ["a", "b"].iter().for_each(|name| add_entry(writer, name, "text"))
    });
    assert_refused("no session log");

    let archive_bytes = fs::read(&path).unwrap();
    for (declared_bytes, message) in [(3u32 << 30, "limit of 4 GiB"), (1, "\"a\"")] {
        let mut bytes = archive_bytes.clone();
        for offset in memchr::memmem::find_iter(&archive_bytes, b"PK\x01\x02") {
            bytes[offset + 24..][..4].copy_from_slice(&declared_bytes.to_le_bytes());
        }
        fs::write(&path, bytes).unwrap();
        assert_refused(message);
    }
    fs::write(&path, &archive_bytes[..40]).unwrap();
    assert_refused("export.zip");
    assert_eq!(fs::read_dir(home.temp_directory.path()).unwrap().count(), 2);
}

//! dsh-setup: installation and removal of each component.

use std::{env::consts::EXE_SUFFIX, fs, path::Path};

use serde_json::{Value, json};

use crate::support::{CommandResult, Home, get_executable_path};

fn list_file_names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn list_packaged_files(directory: &str) -> Vec<String> {
    list_file_names(&Path::new(env!("CARGO_MANIFEST_DIR")).join(directory))
}

#[test]
fn setup_installs_man_pages_relative_to_executable() {
    let home = Home::new();
    let bin_directory = home.temp_directory.path().join("bin");
    let man_directory = home.temp_directory.path().join("share/man");
    let setup_path = bin_directory.join(format!("dsh-setup{EXE_SUFFIX}"));
    fs::create_dir(&bin_directory).unwrap();
    // Prefer a hard link: a copy fails with ETXTBSY while another test's child process has it open.
    fs::hard_link(get_executable_path("dsh-setup"), &setup_path)
        .or_else(|_| fs::copy(get_executable_path("dsh-setup"), &setup_path).map(drop))
        .unwrap();
    CommandResult::from_command(home.build_program_command(&setup_path).arg("man"), b"")
        .assert_success();
    let mut pages = ["man1", "man5", "man7"]
        .map(|section| list_file_names(&man_directory.join(section)))
        .concat();
    pages.sort();
    assert_eq!(pages, list_packaged_files("man"));

    fs::write(man_directory.join("man1/other.1"), "").unwrap();
    CommandResult::from_command(
        home.build_program_command(&setup_path).args(["man", "--remove"]),
        b"",
    )
    .assert_success();
    assert_eq!(
        [list_file_names(&man_directory), list_file_names(&man_directory.join("man1"))],
        [["man1"], ["other.1"]]
    );
}

#[test]
fn setup_installs_and_removes_skill() {
    let home = Home::new();
    assert_eq!(home.run_command("dsh-setup skill").expect_record()["status"], "installed");
    let skill = fs::read_to_string(home.path.join("skills/dsh-plumbing/SKILL.md")).unwrap();
    assert!(skill.contains("dsh-cat-log '@' --turn 38 --text"));
    home.run_command("dsh-setup skill --remove").assert_success();
    assert_eq!(list_file_names(&home.path), ["sessions"]);
}

#[test]
fn setup_plugin_preserves_other_profile_content() {
    let home = Home::new();
    let manifest_path = home.create_profile("web");
    let files_before = home.read_files();
    for _ in 0..2 {
        home.run_command("dsh-setup plugin --profile web").assert_success();
    }
    let updated_manifest: Value =
        serde_json::from_slice(&fs::read(&manifest_path).unwrap()).unwrap();
    assert_eq!(updated_manifest["dsh"]["profile"]["bundles"], json!(["base", "dsh-plumbing"]));
    let installed_files =
        list_file_names(&manifest_path.with_file_name("node_modules").join("dsh-plumbing"));
    assert!(
        list_packaged_files("lib/plugin")
            .iter()
            .all(|file_name| installed_files.contains(file_name)
                || ["dsh.d.ts", "page"].contains(&&**file_name))
    );
    let client_bundle =
        fs::read_to_string(manifest_path.with_file_name("node_modules/dsh-plumbing/client.js"))
            .unwrap();
    for module in list_packaged_files("lib/plugin/page") {
        let text = fs::read_to_string(
            Path::new(env!("CARGO_MANIFEST_DIR")).join("lib/plugin/page").join(module),
        );
        assert!(
            client_bundle.contains(text.unwrap().lines().next().unwrap())
                && !client_bundle.contains("\nimport ")
        );
    }
    home.run_command("dsh-setup plugin --profile web --remove").assert_success();
    assert!(home.read_files() == files_before);
}

#[test]
fn setup_plugin_rejects_invalid_or_conflicting_profile() {
    let home = Home::new();
    let manifest_path = home.create_profile("web");
    home.assert_refused("", "dsh-setup skill --profile web", 2, "only to the plugin");
    home.assert_refused("", "dsh-setup plugin --profile ../profiles/web", 2, "not a path");
    home.assert_refused("", "dsh-setup plugin --profile other", 1, "start DSH with it once");
    let conflicting_manifest =
        json!({"dsh": {"profile": {"bundles": ["dsh-turn-eraser"]}}}).to_string();
    for (text, expected_message) in
        [(&*conflicting_manifest, "replaces dsh-turn-eraser"), ("[]", "not an array"), ("{", "EOF")]
    {
        fs::write(&manifest_path, text).unwrap();
        home.assert_refused("", "dsh-setup plugin --profile web", 1, expected_message);
    }
}

#[test]
fn setup_skill_preserves_edited_file() {
    let home = Home::new();
    home.run_command("dsh-setup skill").assert_success();
    home.write_file("skills/dsh-plumbing/SKILL.md", "edited");
    for command_line in ["dsh-setup skill", "dsh-setup skill --remove"] {
        home.assert_refused("", command_line, 1, "was edited");
    }
    assert_eq!(home.run_command("dsh-setup").expect_records()[1]["status"], "modified");

    // An earlier release installed this text: the recorded hash is that of "edited".
    home.write_file(
        "skills/dsh-plumbing/.dsh-plumbing.sha256",
        "1fb9f4097256db2d7b1e13aff79cee44339891a31c556b9cf6093885773b3618",
    );
    assert_eq!(home.run_command("dsh-setup").expect_records()[1]["status"], "outdated");
    home.run_command("dsh-setup skill").assert_success();
    assert_eq!(home.run_command("dsh-setup").expect_records()[1]["status"], "installed");
}

#[test]
fn setup_plugin_defaults_to_every_profile() {
    let home = Home::new();
    home.assert_refused("", "dsh-setup plugin", 1, "has no profile");
    for name in ["web", "desktop"] {
        home.create_profile(name);
    }
    let read_statuses = || {
        let records = home.run_command("dsh-setup").expect_records();
        Value::from_iter(
            records[2..].iter().map(|record| json!([record["profile"], record["status"]])),
        )
    };
    assert_eq!(read_statuses(), json!([["desktop", "absent"], ["web", "absent"]]));
    assert_eq!(home.run_command("dsh-setup plugin").expect_records().len(), 2);
    home.write_file(
        "profiles/web/node_modules/dsh-plumbing/package.json",
        r#"{"version":"0.1.0"}"#,
    );
    assert_eq!(read_statuses(), json!([["desktop", "installed"], ["web", "outdated"]]));
    let text = home.run_command("dsh-setup --text").expect_text();
    assert!(text.contains("profile web: outdated (0.1.0); run `dsh-setup plugin`"), "{text}");
}

#[test]
fn locked_session_advice_follows_plugin_installation() {
    let home = Home::with_plain_session();
    let _lock = home.lock_session("plain");
    home.create_profile("web");
    let command_line = "dsh-tombstone plain --turn 1";
    home.run_command(command_line).assert_failure(75, "install the plugin with `dsh-setup plugin`");
    home.run_command("dsh-setup plugin").assert_success();
    home.run_command(command_line).assert_failure(75, "installed but not loaded; restart DSH");
}

#[test]
fn commands_use_reported_directories_unless_overridden_or_copied() {
    let home = Home::with_plain_session();
    let cache_path = home.write_cache_record("plain");
    let [sessions, storage] = ["logs", "stores"].map(|name| home.temp_directory.path().join(name));
    let moved_cache_path =
        storage.join(cache_path.strip_prefix(home.path.join("storages")).unwrap());
    fs::rename(home.path.join("sessions"), &sessions).unwrap();
    fs::rename(home.path.join("storages"), &storage).unwrap();
    fs::create_dir(home.path.join("sessions")).unwrap();
    let directories = json!({"sessions": sessions, "storage": storage});
    let report = json!({"home": home.path, "pid": 1, "stopped": true, "directories": directories});
    home.write_file("dsh-plumbing/reports/web.1.json", report.to_string());
    home.write_file("dsh-plumbing/reports/web.2.json", "{");
    assert_eq!(home.list_session_ids(), ["plain"]);

    let mut command = home.build_command("dsh-ls-sessions");
    command.env("DSH_SESSIONS_DIR", home.path.join("sessions"));
    assert_eq!(CommandResult::from_command(&mut command, b"").expect_text(), "");
    assert!(Home::copy_from(&home.path).list_session_ids().is_empty());

    assert!(moved_cache_path.exists());
    home.run_command("dsh-rm-session plain --permanent").assert_success();
    assert!(!moved_cache_path.exists());
}

#[test]
#[cfg(unix)]
fn bash_completes_flags_and_sessions() {
    let script = r#"eval "$(dsh-setup completions bash)"
        for word in --gr pl 3f59c2e1 session- ''; do
            COMPREPLY=(); _dsh_turns dsh-turns "$word" dsh-turns
            echo "${COMPREPLY[*]}"
        done"#;
    let home = build_completion_home();
    assert_eq!(
        crate::support::CommandResult::from_command(
            home.build_program_command("bash").args(["-c", script]),
            b""
        )
        .expect_text(),
        "--grep\nplain\n3f59c2e1-77\nsession-3f59c2e1-77\nplain 3f59c2e1-77\n"
    );
}

#[test]
#[cfg(unix)]
#[ignore = "needs fish and zsh"]
fn fish_and_zsh_complete_flags_and_sessions() {
    let home = build_completion_home();
    let run_script = |shell: &str, script: &str| {
        crate::support::CommandResult::from_command(
            home.build_program_command(shell).args(["-c", script]),
            b"",
        )
        .expect_text()
    };
    let completions = run_script(
        "fish",
        "dsh-setup completions fish | source; complete -C 'dsh-turns --gr'; complete -C 'dsh-turns 3f5'; complete -C 'dsh-turns session-'; complete -C 'dsh-turns pl'",
    );
    assert!(
        completions.starts_with("--grep\t")
            && completions.ends_with("\n3f59c2e1-77\nsession-3f59c2e1-77\nplain\n"),
        "{completions}"
    );

    // zsh completion requires a terminal, which the zpty module provides.
    let script = r#"zmodload zsh/zpty; zpty shell zsh -fi
        zpty -w shell 'autoload compinit; compinit -uD; eval "$(dsh-setup completions zsh)"'
        zpty -w shell $'dsh-turns --json --gr\tprompt-4 pl\t; dsh-turns --json 3f5\t; exit'
        zpty -r shell"#;
    let terminal_output = run_script("zsh", script);
    assert!(terminal_output.contains(r#""session":"session-3f59c2e1-77""#), "{terminal_output}");
    assert!(terminal_output.contains(r#""prompt":"prompt-4 fails""#), "{terminal_output}");
}

#[cfg(unix)]
fn build_completion_home() -> Home {
    use crate::support::Session;
    let short_session = Session::new("session-3f59c2e1-77").add_text_turn("hello", "hi");
    Home::from_sessions(&[Session::build_plain("plain"), short_session])
}

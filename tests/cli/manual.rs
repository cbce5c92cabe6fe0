//! Checks the README and the man pages against the behaviour of the commands.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use crate::support::{Home, sample};

fn get_source_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Returns the file stem and text of each file in `directory`, relative to the repository root.
fn read_source_files(directory: &str) -> Vec<(String, String)> {
    let read_file = |path: PathBuf| {
        (path.file_stem().unwrap().to_str().unwrap().into(), fs::read_to_string(path).unwrap())
    };
    fs::read_dir(get_source_path(directory))
        .unwrap()
        .map(|entry| read_file(entry.unwrap().path()))
        .collect()
}

#[test]
fn help_and_man_page_list_same_flags() {
    let home = Home::new();
    for (command, _) in read_source_files("bin") {
        let help = home.run_command(&format!("{command} --help")).expect_text();
        let flag_lines = help
            .lines()
            .filter(|line| line.starts_with("  -") || line.starts_with("      --"))
            .map(str::trim);
        let words =
            flag_lines.flat_map(|line| line.split("  ").next().unwrap().split([' ', ',', '[']));
        let help_flags: BTreeSet<_> = words.filter_map(|word| word.strip_prefix('-')).collect();

        let page = fs::read_to_string(get_source_path(&format!("man/{command}.1"))).unwrap();
        let items = page.lines().filter(|line| line.starts_with(".It Fl "));
        let flags = items.flat_map(|line| line.split("Fl ").skip(1));
        let man_page_flags: BTreeSet<_> =
            flags.map(|flag| flag.split(' ').next().unwrap()).collect();
        assert_eq!(help_flags, man_page_flags, "{command}");
        for section in ["OUTPUT", "EXIT STATUS", "EXAMPLES"] {
            assert!(page.contains(&format!(".Sh {section}\n")), "{command} lacks {section}");
        }
    }
}

#[test]
fn fsck_man_page_documents_every_finding_code() {
    let source_code =
        fs::read_to_string(get_source_path("lib/plumbing/validation/finding.rs")).unwrap();
    let page = fs::read_to_string(get_source_path("man/dsh-fsck.1")).unwrap().replace('-', "");
    let variants = source_code.lines().skip_while(|line| !line.contains("enum Code")).skip(1);
    let variant_names: Vec<_> = variants.map_while(|line| line.trim().strip_suffix(',')).collect();
    assert!(variant_names.contains(&"Orphan"));
    for name in variant_names {
        assert!(page.contains(&format!(".It Cm {}\n", name.to_lowercase())), "{name}");
    }
}

/// Set `DSH_TEST_WRITE_SAMPLE=1` to regenerate tests/sample.
#[test]
fn sample_home_matches_builder_output() {
    let sample_home = Home { path: get_source_path("tests/sample"), ..Home::new() };
    for session in sample::build_sessions() {
        if std::env::var_os("DSH_TEST_WRITE_SAMPLE").is_some() {
            sample_home.store_log(&session, &session.encode_log());
        }
        assert!(
            sample_home.read_log_text(session.get_id()) == session.format_log(),
            "{}",
            session.get_id()
        );
    }
}

/// Runs each `$ ` example that `is_selected` accepts in a pseudo-terminal, and compares its output
/// with the documented output, if any. Returns the number of examples run.
#[cfg(target_os = "linux")]
fn run_examples(is_selected: fn(&str) -> bool) -> usize {
    let mut documents = read_source_files("man");
    // Strip the install step from the README's first command, and merge in its output block.
    let readme = fs::read_to_string(get_source_path("README.md")).unwrap();
    let normalized_readme = readme.replacen("cargo install --locked --path . && ", "$ ", 1);
    documents.push(("README".into(), normalized_readme.replacen("```\n\n```\n", "", 1)));
    let mut example_count = 0;
    for (name, text) in documents {
        let home = Home::from_sessions(&sample::build_sessions());
        // dsh-fsck exits 1 if a session's cwd does not exist.
        let mut local_sessions = sample::build_sessions();
        local_sessions.iter_mut().for_each(|session| session.header["cwd"] = "/".into());
        let local_home = Home::from_sessions(&local_sessions);
        home.create_profile("web");
        std::os::unix::fs::symlink(
            get_source_path("tests"),
            home.temp_directory.path().join("tests"),
        )
        .unwrap();
        for example in text.split("\n$ ").skip(1) {
            let mut lines = example.lines().take_while(|&line| line != ".Ed" && line != "```");
            let command = lines.next().unwrap();
            let expected_output = lines.collect::<Vec<_>>().join("\n");
            if !is_selected(command) {
                continue;
            }
            let script = format!(r#"set -o pipefail; jq() {{ command jq -M "$@"; }}; {command}"#);
            let home = if command.starts_with("dsh-fsck") { &local_home } else { &home };
            let mut pty_command = home.build_program_command("script");
            pty_command.env("SHELL", "/bin/bash").args(["-qec", &script, "/dev/null"]);
            let output =
                crate::support::CommandResult::from_command(&mut pty_command, b"").expect_text();
            // A slow command prints a progress line, and then overwrites it after a CR.
            let lines = output.lines().map(|line| line.rsplit('\r').next().unwrap());
            let actual_output = lines.collect::<Vec<_>>().join("\n");
            assert!(
                expected_output.is_empty() || actual_output.trim_end() == expected_output,
                "{name}: {command}\n{actual_output}"
            );
            example_count += 1;
        }
    }
    example_count
}

#[test]
#[cfg(target_os = "linux")]
fn examples_print_documented_output_without_jq() {
    assert!(run_examples(|command| !command.contains("| jq ")) > 40);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs jq"]
fn examples_print_documented_output_with_jq() {
    assert!(run_examples(|_| true) > 50);
}

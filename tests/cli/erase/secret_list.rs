//! The secrets file of dsh-erase, and the extent of a match.

use serde_json::json;

use super::ERASE_COMMAND;
use crate::support::{Home, Session};

fn erase_from_answer(answer: &str, secrets: &str) -> (String, String) {
    let home = Home::from_sessions(&[Session::new("s").add_text_turn("prompt", answer)]);
    let result = home.run_with_stdin(secrets, ERASE_COMMAND).assert_success();
    let events = home.run_command("dsh-cat-log s --type assistant/message").expect_records();
    let text = events[1]["data"]["message"]["content"][0]["text"].as_str().unwrap();
    (text.into(), String::from_utf8_lossy(&result.0.get_output().stderr).into())
}

#[test]
fn erase_parses_values_and_reports_unmatched_lines() {
    let secrets = "# a comment\r'first-value'\rA=second-value\r\nexport B=\"third value\" # note\nmissing-value\n\"C\": \"#fourth-value\",";
    let (text, stderr) = erase_from_answer(
        "first-value second-value third value #fourth-value # a comment",
        secrets,
    );
    assert_eq!(text, "[erased] [erased] [erased] [erased] # a comment");
    assert_eq!(
        stderr,
        "dsh-erase: the secret on line 5 matched nothing\n\
         dsh-erase: 3 files checked, 4 secrets found, 1 not found\n"
    );
}

#[test]
fn erase_covers_overlapping_secrets_and_whole_tokens() {
    let (text, _) = erase_from_answer(
        "a one.two.three.four.five 密钥pre_start-of-key_tail。",
        "one.two.three\nthree.four.five\nstart-of",
    );
    assert_eq!(text, "a [erased] 密钥[erased]。");
    let nested_json = json!({"text": "line\nstart-of-key\t"}).to_string();
    assert_eq!(erase_from_answer(&nested_json, "start-of").0, r#"{"text":"line\n[erased]\t"}"#);
}

#[test]
fn erase_accepts_10000_secrets_and_refuses_more() {
    let format_secrets =
        |count| (0..count).map(|index| format!("value-{index:05}\n")).collect::<String>();
    let (text, stderr) = erase_from_answer("a value-09999 b", &format_secrets(10_000));
    assert_eq!((&*text, stderr.matches("matched nothing").count()), ("a [erased] b", 9_999));
    Home::new().assert_refused(format_secrets(10_001), ERASE_COMMAND, 1, "limit of 10000");
}

#[test]
fn erase_refuses_log_on_stdin() {
    let home = Home::with_plain_session();
    home.write_file(home.temp_directory.path().join("secrets"), "prompt-1");
    for log in [home.read_log_text("plain").into_bytes(), home.read_log_bytes("plain")] {
        home.assert_refused(&log, "dsh-erase --secrets secrets -y", 2, "not a filter");
        home.assert_refused(&log, ERASE_COMMAND, 2, "not a filter");
    }
    home.run_command("dsh-erase --secrets secrets -y").assert_success();
    assert!(!home.read_log_text("plain").contains("prompt-1"));
}

#[test]
fn erase_stdin_erases_secrets_of_records_from_whole_home() {
    let keys = ["ghp_Zx81KqLm02Vb7TyHs4Wd9RfGc3Nj6PuEa5Ok", "sk-9f86d081884c7d659a2feaa0c55ad015"];
    let build_session = |id, key| Session::new(id).add_text_turn(&format!("use {key}"), "kept");
    let home = Home::from_sessions(&[
        build_session("a", keys[0]),
        build_session("b", keys[0]),
        build_session("deleted", keys[1]),
    ]);
    home.run_command("dsh-rm-session deleted").assert_success();
    assert_eq!(home.run_with_stdin("", "dsh-erase --stdin -y").expect_text(), "");
    let records = home.run_command("dsh-grep --secrets a").expect_text();
    home.assert_refused(&records, "dsh-erase --stdin", 2, "--yes");
    let output = home.run_with_stdin(&records, "dsh-erase --stdin -y --text").expect_text();
    assert!(
        output.contains("1 secret found, 0 not found.") && !output.contains(keys[0]),
        "{output}"
    );
    assert_eq!(keys.map(|key| super::read_all_text(&home).contains(key)), [false, true]);
    home.assert_refused(&records, "dsh-erase --stdin -y", 1, "out of date");
    home.run_command("dsh-grep --secrets --all | dsh-erase --stdin -y").assert_success();
    assert!(!super::read_all_text(&home).contains(keys[1]));
}

#[test]
fn erase_preview_omits_secret_in_file_name() {
    let home = Home::with_plain_session();
    home.write_file("attachments/v1/files/ab/cd/secret-name.txt", "content");
    let output = home.run_with_stdin("secret-name", "dsh-erase --secrets - -n").expect_text();
    assert!(output.contains("[erased].txt") && !output.contains("secret-name"), "{output}");
}

/// Runs `command_line` on a terminal, and types each answer after its prompt, once the progress
/// line would have appeared. Returns the output from the first prompt on.
#[cfg(target_os = "linux")]
fn answer_prompts(home: &Home, command_line: &str, answers: &[(&str, &str)]) -> String {
    use std::{
        io::{Read, Write},
        process::Stdio,
    };
    let mut command = home.build_program_command("script");
    command.args(["-qec", command_line, "/dev/null"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut terminal = command.spawn().unwrap();
    let (mut stdout, mut output, mut byte) = (terminal.stdout.take().unwrap(), Vec::new(), [0]);
    for (prompt, answer) in answers {
        while !output.ends_with(prompt.as_bytes()) {
            stdout.read_exact(&mut byte).unwrap();
            output.push(byte[0]);
        }
        std::thread::sleep(std::time::Duration::from_millis(1200));
        writeln!(terminal.stdin.as_mut().unwrap(), "{answer}").unwrap();
    }
    stdout.read_to_end(&mut output).unwrap();
    assert!(terminal.wait().unwrap().success());
    String::from_utf8(output).unwrap().split_once(answers[0].0).unwrap().1.into()
}

#[test]
#[cfg(target_os = "linux")]
fn erase_prompts_on_terminal_without_progress_line() {
    let keys = ["first-secret", "sk-9f86d081884c7d659a2feaa0c55ad015"];
    let home = Home::from_sessions(&[Session::new("s").add_text_turn(&keys.join(" "), "kept")]);
    let answers = [("Secret: ", keys[0]), ("[y/N] ", "y")];
    let output = answer_prompts(&home, "dsh-erase --secrets -", &answers);
    assert!(!output.contains("dsh-erase: ") && output.contains("in turn 1."), "{output}");
    answer_prompts(&home, "dsh-grep --secrets s | dsh-erase --stdin", &answers[1..]);
    assert!(!keys.iter().any(|key| home.read_log_text("s").contains(key)));
}

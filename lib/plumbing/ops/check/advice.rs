//! Turns the advice of a finding into a command line that can be pasted into a shell.

use super::RepairOptions;
use crate::{
    fs::paths,
    home::{Home, Session},
    validation::{Code, Finding, container::MOVE_ADVICE},
};

pub const SALVAGE_ADVICE: &str =
    "dsh-fsck --salvage copies the longest valid prefix into a new session";

/// Returns `word` as one shell word.
fn quote_word(word: &str) -> String {
    let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"._-/:".contains(&byte);
    if !word.is_empty() && word.bytes().all(is_safe) {
        word.into()
    } else if cfg!(windows) {
        // No quoting protects these characters in both cmd.exe and PowerShell.
        format!("\"{}\"", word.replace(['"', '$', '`', '%'], "_"))
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Returns the operand that names `session`. Its id does not if the log is not where DSH expects it.
fn format_operand(session: &Session, findings: &[Finding]) -> String {
    let id = session.get_id();
    let is_named_by_id = session.get_home().is_some()
        && id.starts_with(|character: char| character.is_ascii_alphanumeric())
        && !id.contains(['/', '\\'])
        && !id.contains(char::is_control)
        && !(cfg!(windows) && id.contains(['"', '$', '`', '%']))
        && findings.iter().all(|finding| finding.code != Code::Misplaced);
    quote_word(&if is_named_by_id { id } else { paths::format_path(&session.log_path) })
}

fn add_home_flags(home: &Home, command: &str) -> String {
    let default_home = Home::resolve_home(Some(home.directory.clone().into()), None);
    if default_home.is_ok_and(|default_home| default_home == *home) {
        return home.format_command(command);
    }
    let root = quote_word(&paths::format_path(&home.sessions_root));
    home.format_command(&format!("{command} --root {root}"))
}

/// Sets the suggestion of each of `findings` to a command for `session`, if there is one, and keeps
/// the explanation as the hint. `options` are those with which the trial repair ran.
pub fn add_commands(findings: &mut [Finding], session: &Session, options: &RepairOptions) {
    if findings.is_empty() {
        return;
    }
    let operand = format_operand(session, findings);
    let mut repair_flags = String::from(if options.force { " --force" } else { "" });
    for event_type in &options.ignored_types {
        repair_flags += &format!(" --ignore-type {}", quote_word(event_type));
    }
    repair_flags
        .extend(options.preset.iter().map(|preset| format!(" --preset {}", quote_word(preset))));
    let has_repairable_cause =
        findings.iter().any(|finding| finding.repairable && finding.blocks_next_turn);
    for finding in findings {
        let advice = finding.suggestion.as_deref();
        let is_repair = finding.repairable || finding.code == Code::Failing && has_repairable_cause;
        let command = match finding.code {
            _ if is_repair => format!("dsh-fsck {operand} --repair{repair_flags}"),
            _ if advice == Some(MOVE_ADVICE) => format!("dsh-mv-session {operand} ."),
            _ if advice == Some(SALVAGE_ADVICE) => format!("dsh-fsck {operand} --salvage"),
            Code::UnknownSchema => format!("dsh-fsck {operand} --repair --force"),
            Code::UnknownType if let Some(event_type) = &finding.argument => {
                format!("dsh-fsck {operand} --repair --ignore-type {}", quote_word(event_type))
            }
            Code::MissingPreset if let Some(preset) = &finding.argument => {
                format!("dsh-fsck {operand} --repair --preset {}", quote_word(preset))
            }
            Code::QueuedInput => format!("dsh-grep --role queued . {operand}"),
            Code::Failing => format!("dsh-steps {operand} --turn last"),
            Code::StaleRow => format!("dsh-retire {operand} --absent"),
            Code::Orphan => format!("dsh-rm-subagent {operand}"),
            _ => continue,
        };
        let command =
            session.get_home().map_or(command.clone(), |home| add_home_flags(home, &command));
        finding.hint = finding.suggestion.replace(command).filter(|_| !is_repair);
    }
}

//! Completion scripts for bash, zsh and fish, generated from each command's flag table.

use std::{env, fmt::Write, path::Path, process::Command};

use super::flag_table::{CommandSpec, FlagSpec};
use crate::{
    error::{PathContext, Result, fail},
    ops::setup,
};

/// Prints each session id. Relies on `kind` and the id being the first two fields of a record.
const LIST_SESSION_IDS_COMMAND: &str = r#"dsh-ls-sessions --json 2>/dev/null | cut -d'"' -f8"#;
/// Reads ids, and prints each as the tables start it: without `session-`. If the variable `word`,
/// the text to complete, is not empty, it also prints the full id.
const FORMAT_IDS_PROGRAM: &str =
    r#"'{ if (sub(/^session-/, "") && word != "") print "session-" $0; print }'"#;

/// Builds the completion script for `shell` from the commands in `bin_directory`.
pub fn build_script(shell: &str, bin_directory: &Path) -> Result<String> {
    type CompletionBuilder = fn(&str, &[FlagSpec], bool) -> String;
    let format_id_pipeline = |word_expression: &str| {
        format!("{LIST_SESSION_IDS_COMMAND} | awk -v word={word_expression} {FORMAT_IDS_PROGRAM}")
    };
    let (preamble, build_completion): (_, CompletionBuilder) = match shell {
        "bash" => (
            format!("_dsh_sessions() {{ {}; }}\n", format_id_pipeline(r#""${1:+set}""#)),
            build_bash_completion,
        ),
        "zsh" => (
            format!(
                "_dsh_sessions() {{ local ids=\"$({})\"; compadd -- ${{(f)ids}}; _files; }}\n",
                format_id_pipeline(r#""${PREFIX:+set}""#)
            ),
            build_zsh_completion,
        ),
        "fish" => (
            format!(
                "function __dsh_sessions; set -l word (commandline -ct | string match -r '^[[:alnum:]]'); {}; end\n",
                format_id_pipeline(r#""$word""#)
            ),
            build_fish_completion,
        ),
        _ => fail!(Usage, "unsupported shell {shell:?}; expected bash, zsh or fish"),
    };
    setup::list_commands().try_fold(preamble, |script, name| {
        let program = bin_directory.join(format!("{name}{}", env::consts::EXE_SUFFIX));
        let output = Command::new(&program)
            .args(["--help", "--json"])
            .output()
            .with_path_context(&program)?;
        let spec: CommandSpec =
            serde_json::from_slice(&output.stdout).with_path_context(&program)?;
        let takes_sessions = spec.synopsis.iter().any(|line| line.contains("SESSION"));
        Ok(script + &build_completion(name, &spec.flags, takes_sessions))
    })
}

fn build_bash_completion(command: &str, flags: &[FlagSpec], takes_sessions: bool) -> String {
    let join_names = |flags: Vec<&FlagSpec>, separator| {
        flags.iter().flat_map(|flag| flag.iter_names()).collect::<Vec<_>>().join(separator)
    };
    let all_flags = join_names(flags.iter().collect(), " ");
    let value_flags =
        join_names(flags.iter().filter(|flag| flag.get_value_name().is_some()).collect(), "|");
    let function_name = command.replace('-', "_");
    let ids_expression = if takes_sessions { r#"$(_dsh_sessions "$2")"# } else { "" };
    // `compgen -W` would expand the ids as shell code, so a loop matches them instead.
    format!(
        r#"_{function_name}() {{
    case $3 in {value_flags}) return;; esac
    case $2 in -*) COMPREPLY=($(compgen -W '{all_flags}' -- "$2")); return;; esac
    local id
    while read -r id; do [[ $id && $id == "$2"* ]] && COMPREPLY+=("$id"); done <<<"{ids_expression}"
}}
complete -o default -o filenames -F _{function_name} {command}
"#
    )
}

fn build_zsh_completion(command: &str, flags: &[FlagSpec], takes_sessions: bool) -> String {
    let function_name = command.replace('-', "_");
    let mut specs = String::new();
    for flag in flags {
        let help = flag.help.replace('\'', r"'\''").replace('[', r"\[").replace(']', r"\]");
        let value = flag.get_value_name().map_or_default(|name| format!(":{name}:_files"));
        flag.iter_names()
            .for_each(|name| _ = write!(specs, " \\\n        '*{name}[{help}]{value}'"));
    }
    let operands = if takes_sessions { "'*:session:_dsh_sessions'" } else { "'*:operand:_files'" };
    format!(
        "_{function_name}() {{\n    _arguments -s{specs} \\\n        {operands}\n}}\ncompdef _{function_name} {command}\n"
    )
}

fn build_fish_completion(command: &str, flags: &[FlagSpec], takes_sessions: bool) -> String {
    let format_flag = |flag: &FlagSpec| {
        let format_name = |name: &str| {
            name.strip_prefix("--")
                .map_or_else(|| format!("-s {}", &name[1..]), |long_name| format!("-l {long_name}"))
        };
        let names = flag.iter_names().map(format_name).collect::<Vec<_>>().join(" ");
        let value = flag.get_value_name().map_or_default(|_| " -r");
        format!("complete -c {command} {names}{value} -d '{}'\n", flag.help.replace('\'', r"\'"))
    };
    let session_completion =
        takes_sessions.then(|| format!("complete -c {command} -a '(__dsh_sessions)'\n"));
    flags.iter().map(format_flag).chain(session_completion).collect()
}

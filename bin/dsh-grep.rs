//! Finds the lines of conversations that match a pattern.

use std::process::ExitCode;

use plumbing::{
    cli::{
        self, Command, CommandContext, Flag,
        log_printer::search_results::{self, SearchInputs, TrashMode},
    },
    error::{Result, fail},
    ops::{
        TextRole,
        grep::{PatternOptions, Query, RegexMatcher, SessionFilter},
    },
};

const COMMAND: Command<Options> = Command {
    synopsis: &[
        "dsh-grep [-iFlow] [-C N] (PATTERN | -e PATTERN...) [SESSION... | --all | --stdin]",
        "dsh-grep --secrets [SESSION... | --all | --stdin]",
    ],
    description: "Find the lines of prompts, replies, calls and results that match a regex.",
    flags: &[
        Flag::new("-e, --regexp PATTERN", "a pattern; may be repeated", |options, flags| {
            options.patterns.push(flags.parse_value()?);
            Ok(())
        }),
        Flag::new_switch("-F, --fixed-strings", "treat patterns as literal strings", |options| {
            &mut options.pattern_options.fixed_strings
        }),
        Flag::new_switch("-i, --ignore-case", "match case-insensitively", |options| {
            &mut options.pattern_options.ignore_case
        }),
        Flag::new_switch("-w, --word-regexp", "match only whole words", |options| {
            &mut options.pattern_options.whole_words
        }),
        Flag::new_switch(
            "-o, --only-matching",
            "print each match, instead of each matching line",
            |options| &mut options.only_matching,
        ),
        Flag::new(
            "-A, --after-context N",
            "also print N lines after each match",
            |options, flags| {
                options.after_count = Some(flags.parse_value()?);
                Ok(())
            },
        ),
        Flag::new(
            "-B, --before-context N",
            "also print N lines before each match",
            |options, flags| {
                options.before_count = Some(flags.parse_value()?);
                Ok(())
            },
        ),
        Flag::new(
            "-C, --context N",
            "also print N lines before and after each match",
            |options, flags| {
                options.context_count = flags.parse_value()?;
                Ok(())
            },
        ),
        Flag::new_switch("-l, --list", "print each session that matches, once", |options| {
            &mut options.list_sessions
        }),
        Flag::COLOR,
        Flag::new_switch(
            "--secrets",
            "find likely keys, tokens and passwords, in the trash too",
            |options| &mut options.secrets,
        ),
        Flag::new(
            "--role ROLE",
            "only user, assistant, reasoning, call, tool, summary, title, queued or context",
            |options, flags| {
                options.roles.push(flags.parse_value()?);
                Ok(())
            },
        ),
        Flag::new("--cwd DIR", "only sessions whose working directory is DIR", |options, flags| {
            options.filter.cwd.set_directory(flags.parse_path()?)
        }),
        Flag::new(
            "--cwd-prefix DIR",
            "only sessions whose working directory is DIR or below it",
            |options, flags| options.filter.cwd.set_prefix(flags.parse_path()?),
        ),
        Flag::new(
            "--newer-than AGE",
            "only sessions active within AGE: 12h, 7d, 6mo or a date",
            |options, flags| {
                options.filter.active_since = flags.parse_age_cutoff()?;
                Ok(())
            },
        ),
        Flag::new("--older-than AGE", "only sessions inactive for AGE", |options, flags| {
            options.filter.active_before = flags.parse_age_cutoff()?;
            Ok(())
        }),
        Flag::new_switch("--trash", "search the trash; with --all, the sessions too", |options| {
            &mut options.trash
        }),
        Flag::new_include_hidden("show hidden text to the agent"),
        Flag::new_all("every session of the home"),
        Flag::new_stdin("the logs referenced by the records on stdin"),
    ],
};

#[derive(Default)]
struct Options {
    patterns: Vec<String>,
    pattern_options: PatternOptions,
    only_matching: bool,
    before_count: Option<usize>,
    after_count: Option<usize>,
    context_count: usize,
    list_sessions: bool,
    secrets: bool,
    trash: bool,
    roles: Vec<TextRole>,
    filter: SessionFilter,
}

fn run_command(context: &CommandContext, mut options: Options) -> Result<()> {
    context.diagnostics.use_grep_exit_codes();
    let mut operands = &context.flags.operands[..];
    let context_line_counts = [options.before_count, options.after_count]
        .map(|count| count.unwrap_or(options.context_count));
    let has_line_options = !options.patterns.is_empty()
        || !options.roles.is_empty()
        || options.list_sessions
        || options.only_matching
        || context_line_counts != [0, 0];
    if options.secrets && has_line_options {
        fail!(Usage, "--secrets cannot be combined with -e, -l, -o, -A, -B, -C or --role");
    } else if !options.secrets && options.patterns.is_empty() {
        let Some(pattern) = operands.split_off_first() else { fail!(Usage, "missing PATTERN") };
        options.patterns.push(pattern.to_string_lossy().into());
    }
    let trash_mode = match (options.trash, options.secrets) {
        (true, _) => TrashMode::Select,
        (false, true) => TrashMode::Include,
        (false, false) => TrashMode::Exclude,
    };
    let resolve_inputs =
        |filter| SearchInputs::resolve_inputs(context, operands, filter, trash_mode);
    let has_match = if options.secrets {
        search_results::print_secrets(context, &resolve_inputs(&options.filter)?)?
    } else {
        let query = Query {
            matcher: RegexMatcher::new(&options.patterns, options.pattern_options)?,
            roles: options.roles,
            session_filter: options.filter,
            only_matching: options.only_matching,
            context_line_counts,
            omit_hidden_text: context.omits_hidden_text(),
        };
        let inputs = resolve_inputs(&query.session_filter)?;
        search_results::print_matches(context, &inputs, &query, options.list_sessions)?
    };
    context.diagnostics.set_exit_status(u8::from(!has_match));
    Ok(())
}

fn main() -> ExitCode {
    cli::run_main(&COMMAND, run_command)
}

//! Command-line parsing, and the flags that commands have in common.

use std::{env, ffi::OsString, fmt::Display, str::FromStr, time::Duration};

use lexopt::{Arg, Parser, ValueExt};

use super::{
    age,
    flag_table::{COMMON_FLAGS, CommandSpec, FlagHandler},
};
use crate::{
    edits::placeholder::Placeholder,
    error::{Result, fail},
    model::{search::Matcher, turn_list::TurnList},
};

pub struct Flags {
    parser: Parser,
    /// The flag whose value is being read.
    current_flag: String,
    pub(super) command_name: &'static str,
    pub(super) spec: CommandSpec,
    pub(super) shows_help: bool,
    pub(super) shows_version: bool,
    pub operands: Vec<OsString>,
    pub(super) home: Option<OsString>,
    pub(super) root: Option<OsString>,
    pub(super) text_override: Option<bool>,
    pub(super) json_errors: bool,
    pub(super) color_override: Option<bool>,
    pub(super) include_hidden: bool,
    /// Whether to read every session of the home.
    pub all_sessions: bool,
    /// Whether `--stdin` was passed, so that stdin contains records.
    pub stdin: bool,
    pub dry_run: bool,
    pub(super) wait_timeout: Option<Duration>,
    pub(super) grep_patterns: Vec<String>,
    pub(super) ignore_case: bool,
    pub(super) placeholder: Option<Placeholder>,
}

impl Flags {
    pub(super) fn new(command_name: &'static str, spec: CommandSpec) -> Self {
        Self {
            parser: Parser::from_env(),
            current_flag: String::new(),
            command_name,
            spec,
            shows_help: false,
            shows_version: false,
            operands: Vec::new(),
            home: None,
            root: None,
            text_override: None,
            color_override: None,
            json_errors: false,
            all_sessions: false,
            stdin: false,
            dry_run: false,
            wait_timeout: None,
            include_hidden: false,
            grep_patterns: Vec::new(),
            ignore_case: false,
            placeholder: None,
        }
    }

    /// Collects the operands, and calls `parse_own_flag` with the table index of each flag that is
    /// not one of `COMMON_FLAGS`.
    pub(super) fn parse_arguments(
        &mut self,
        parse_own_flag: &mut dyn FnMut(usize, &mut Self) -> Result<()>,
    ) -> Result<()> {
        let own_flag_count = self.spec.flags.len() - COMMON_FLAGS.len();
        while let Some(argument) = self.parser.next()? {
            self.current_flag = match argument {
                Arg::Short(character) => format!("-{character}"),
                Arg::Long(name) => format!("--{name}"),
                Arg::Value(operand) => {
                    self.operands.push(operand);
                    continue;
                }
            };
            let flag = &self.current_flag;
            match self.spec.find_flag_index(flag) {
                Some(index) if index < own_flag_count => parse_own_flag(index, self)?,
                Some(index) => {
                    self.call_handler(&COMMON_FLAGS[index - own_flag_count].handler, &mut ())?
                }
                None if let Some(name) = self.spec.find_similar_flag(flag) => {
                    fail!(Usage, "unknown flag {flag}; did you mean {name}?")
                }
                None => fail!(Usage, "unknown flag {flag}"),
            }
        }
        Ok(())
    }

    pub(super) fn call_handler<O>(
        &mut self,
        handler: &FlagHandler<O>,
        options: &mut O,
    ) -> Result<()> {
        match handler {
            FlagHandler::Switch(get_option) => *get_option(options) = true,
            FlagHandler::Parse(parse) => parse(options, self)?,
            FlagHandler::Shared(parse) => parse(self)?,
        }
        Ok(())
    }

    /// Returns the text for `--help` or `--version`, which is printed instead of running the command.
    pub(super) fn format_info_text(&self) -> Result<Option<String>> {
        Ok(match (self.shows_help, self.text_override) {
            (true, Some(false)) => Some(serde_json::to_string(&self.spec)? + "\n"),
            (true, _) => Some(self.spec.format_help()),
            (false, _) => self
                .shows_version
                .then(|| format!("{} {}\n", self.command_name, env!("CARGO_PKG_VERSION"))),
        })
    }

    pub fn parse_value<T: FromStr<Err: Display>>(&mut self) -> Result<T> {
        let value = self.parser.value()?.string()?;
        value.parse().or_else(|error| fail!(Usage, "{}: {error}", self.current_flag))
    }

    /// Rejects an empty path, so that an unset shell variable never means the current directory.
    pub fn parse_path(&mut self) -> Result<OsString> {
        match self.parser.value()? {
            path if path.is_empty() => {
                fail!(Usage, "{} requires a non-empty path", self.current_flag)
            }
            path => Ok(path),
        }
    }

    /// Like `parse_path`, but returns `None` if no argument follows, or if it is another flag.
    pub fn parse_optional_path(&mut self) -> Result<Option<OsString>> {
        let is_flag = |argument: &std::ffi::OsStr| argument.as_encoded_bytes().starts_with(b"-");
        // `try_raw_args` returns `None` if a value is attached with `=`.
        let has_value = self
            .parser
            .try_raw_args()
            .is_none_or(|arguments| arguments.peek().is_some_and(|argument| !is_flag(argument)));
        has_value.then(|| self.parse_path()).transpose()
    }

    /// Extends `turn_list` with the flag's value, so that the flag can be repeated.
    pub fn parse_turns(&mut self, turn_list: &mut TurnList) -> Result<()> {
        turn_list.extend(self.parse_value()?);
        Ok(())
    }

    /// Parses an AGE value, and returns the time that it denotes in epoch milliseconds.
    pub fn parse_age_cutoff(&mut self) -> Result<Option<i64>> {
        let cutoff_ms = age::parse_cutoff_ms(&self.parse_value::<String>()?);
        cutoff_ms.map(Some).or_else(|reason| fail!(Usage, "{} {reason}", self.current_flag))
    }

    /// Parses the value of `--wait[=SECONDS]`. Without a value, the timeout is unlimited.
    pub(super) fn parse_wait_timeout(&mut self) -> Result<()> {
        self.wait_timeout = match self.parser.optional_value() {
            None => Some(Duration::MAX),
            Some(seconds) => seconds
                .string()?
                .parse()
                .ok()
                .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
        };
        self.wait_timeout
            .map_or_else(|| fail!(Usage, "--wait= takes a number of seconds"), |_| Ok(()))
    }

    /// Returns a matcher for the `--grep` patterns, or `None` if there are none.
    pub fn build_grep_matcher(&self) -> Result<Option<Matcher>> {
        let has_patterns = !self.grep_patterns.is_empty();
        has_patterns
            .then(|| Matcher::from_literals(&self.grep_patterns, self.ignore_case))
            .transpose()
    }

    pub fn resolve_placeholder(&self) -> Result<Placeholder> {
        match (&self.placeholder, env::var("DSH_PLACEHOLDER")) {
            (Some(placeholder), _) => Ok(placeholder.clone()),
            (None, Ok(template)) => {
                template.parse().or_else(|error| fail!(Usage, "DSH_PLACEHOLDER: {error}"))
            }
            (None, Err(_)) => Ok(Placeholder::default()),
        }
    }
}

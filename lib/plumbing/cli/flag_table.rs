//! Each command's table of flags, which drives parsing, `--help`, suggestions and completions.

use serde::{Deserialize, Serialize};

use super::Flags;
use crate::error::{Result, fail};

/// `O` is the type that holds the command's own options.
pub struct Command<O: 'static> {
    /// One line for each form. Each starts with the command's name.
    pub synopsis: &'static [&'static str],
    pub description: &'static str,
    pub flags: &'static [Flag<O>],
}

pub struct Flag<O> {
    /// As `--help` shows it, such as `-t, --turn LIST` or `--wait[=SECONDS]`.
    syntax: &'static str,
    help: &'static str,
    pub(super) handler: FlagHandler<O>,
}

pub(super) enum FlagHandler<O> {
    /// Returns the option that the flag sets to `true`.
    Switch(fn(&mut O) -> &mut bool),
    Parse(fn(&mut O, &mut Flags) -> Result<()>),
    /// Sets a value that has the same meaning in every command.
    Shared(fn(&mut Flags) -> Result<()>),
}

impl<O> Flag<O> {
    pub const DRY_RUN: Self =
        Self::new_shared("-n, --dry-run", "print the receipts, and change nothing", |flags| {
            enable_option(&mut flags.dry_run)
        });
    pub const WAIT: Self =
        Self::new_shared("--wait[=SECONDS]", "wait for a busy session", Flags::parse_wait_timeout);
    pub const PLACEHOLDER: Self = Self::new_shared(
        "--placeholder TEXT",
        "text shown to the model; {} expands to the turns",
        |flags| flags.parse_value().map(|placeholder| flags.placeholder = Some(placeholder)),
    );
    pub const COLOR: Self =
        Self::new_shared("--color WHEN", "use colors: auto, always or never", |flags| {
            flags.color_override = match &*flags.parse_value::<String>()? {
                "auto" => None,
                when @ ("always" | "never") => Some(when == "always"),
                _ => fail!(Usage, "--color takes auto, always or never"),
            };
            Ok(())
        });

    pub const fn new(
        syntax: &'static str,
        help: &'static str,
        parse: fn(&mut O, &mut Flags) -> Result<()>,
    ) -> Self {
        Self { syntax, help, handler: FlagHandler::Parse(parse) }
    }

    pub const fn new_switch(
        syntax: &'static str,
        help: &'static str,
        get_option: fn(&mut O) -> &mut bool,
    ) -> Self {
        Self { syntax, help, handler: FlagHandler::Switch(get_option) }
    }

    const fn new_shared(
        syntax: &'static str,
        help: &'static str,
        parse: fn(&mut Flags) -> Result<()>,
    ) -> Self {
        Self { syntax, help, handler: FlagHandler::Shared(parse) }
    }

    pub const fn new_all(help: &'static str) -> Self {
        Self::new_shared("--all", help, |flags| enable_option(&mut flags.all_sessions))
    }

    pub const fn new_stdin(help: &'static str) -> Self {
        Self::new_shared("--stdin", help, |flags| enable_option(&mut flags.stdin))
    }

    pub const fn new_grep(help: &'static str) -> Self {
        Self::new_shared("--grep TEXT", help, |flags| {
            flags.parse_value().map(|text| flags.grep_patterns.push(text))
        })
    }

    pub const fn new_ignore_case(help: &'static str) -> Self {
        Self::new_shared("-i, --ignore-case", help, |flags| enable_option(&mut flags.ignore_case))
    }

    pub const fn new_include_hidden(help: &'static str) -> Self {
        Self::new_shared("--include-hidden", help, |flags| enable_option(&mut flags.include_hidden))
    }

    pub(super) fn build_spec(&self) -> FlagSpec {
        FlagSpec { syntax: self.syntax.into(), help: self.help.into() }
    }
}

fn enable_option(option: &mut bool) -> Result<()> {
    *option = true;
    Ok(())
}

/// The flags of every command.
pub(super) const COMMON_FLAGS: [Flag<()>; 7] = [
    Flag::new_shared("--home DIR", "the DSH home (default: $DSH_HOME, or ~/.dsh)", |flags| {
        flags.parse_path().map(|path| flags.home = Some(path))
    }),
    Flag::new_shared(
        "--root DIR",
        "the sessions directory (default: $DSH_SESSIONS_DIR)",
        |flags| flags.parse_path().map(|path| flags.root = Some(path)),
    ),
    Flag::new_shared("--json", "print NDJSON, even on a terminal", |flags| {
        flags.text_override = Some(false);
        Ok(())
    }),
    Flag::new_shared("--text", "print text, even in a pipe", |flags| {
        flags.text_override = Some(true);
        Ok(())
    }),
    Flag::new_shared("--json-errors", "print diagnostics as NDJSON", |flags| {
        enable_option(&mut flags.json_errors)
    }),
    Flag::new_shared("-h, --help", "show this help; see `man` for details", |flags| {
        enable_option(&mut flags.shows_help)
    }),
    Flag::new_shared("-V, --version", "show the version", |flags| {
        enable_option(&mut flags.shows_version)
    }),
];

/// A flag without its handler.
#[derive(Serialize, Deserialize)]
pub(super) struct FlagSpec {
    syntax: String,
    pub help: String,
}

impl FlagSpec {
    pub fn iter_names(&self) -> impl Iterator<Item = &str> {
        self.syntax.split([' ', ',', '[']).filter(|token| token.starts_with('-'))
    }

    /// Returns the name of its value, such as `DIR`, if it requires one.
    pub fn get_value_name(&self) -> Option<&str> {
        self.syntax
            .rsplit_once(' ')
            .map(|(_, name)| name)
            .filter(|name| name.starts_with(char::is_uppercase))
    }
}

/// A command without its handlers. `--help --json` prints it, for the completion scripts.
#[derive(Serialize, Deserialize)]
pub(super) struct CommandSpec {
    pub synopsis: Vec<String>,
    description: String,
    /// The command's own flags, and then `COMMON_FLAGS`.
    pub flags: Vec<FlagSpec>,
}

impl CommandSpec {
    pub fn new(synopsis: &[&str], description: &str, mut flags: Vec<FlagSpec>) -> Self {
        flags.extend(COMMON_FLAGS.iter().map(Flag::build_spec));
        Self {
            synopsis: synopsis.iter().map(|&line| line.into()).collect(),
            description: description.into(),
            flags,
        }
    }

    pub fn find_flag_index(&self, name: &str) -> Option<usize> {
        self.flags.iter().position(|flag| flag.iter_names().any(|flag_name| flag_name == name))
    }

    pub fn find_similar_flag(&self, name: &str) -> Option<&str> {
        const MIN_SIMILARITY: f64 = 0.8;
        let long_names =
            self.flags.iter().flat_map(FlagSpec::iter_names).filter(|name| name.starts_with("--"));
        let scores = long_names.map(|long_name| {
            (strsim::jaro_winkler(name.trim_start_matches('-'), &long_name[2..]), long_name)
        });
        let candidates = scores.filter(|&(score, _)| score > MIN_SIMILARITY && name.len() > 2);
        candidates.max_by(|left, right| left.0.total_cmp(&right.0)).map(|(_, long_name)| long_name)
    }

    pub fn format_help(&self) -> String {
        let mut help = String::new();
        for (index, line) in self.synopsis.iter().enumerate() {
            help += &wrap_text(if index == 0 { "usage: " } else { "       " }, 11, line);
        }
        help += &format!("\n{}", wrap_text("", 0, &self.description));
        for (index, FlagSpec { syntax, help: flag_help }) in self.flags.iter().enumerate() {
            if index == 0 || index == self.flags.len() - COMMON_FLAGS.len() {
                help.push('\n');
            }
            let indent = if syntax.starts_with("--") { "      " } else { "  " };
            help += &wrap_text(&format!("{:24}  ", indent.to_owned() + syntax), 26, flag_help);
        }
        help
    }
}

/// Wraps `text` at 80 columns. Its first line starts with `prefix`, and the others with `indent` spaces.
fn wrap_text(prefix: &str, indent: usize, text: &str) -> String {
    let (mut wrapped, mut line) = (String::new(), prefix.to_owned());
    for word in text.split(' ') {
        if line.len() + word.len() > 80 {
            wrapped += &format!("{}\n", line.trim_end());
            line = " ".repeat(indent);
        }
        line += &format!("{word} ");
    }
    wrapped + line.trim_end() + "\n"
}

//! Literal matching on the decoded text of events, and the text that every search covers.

pub mod regex_matcher;

use std::borrow::Cow;

use memchr::memmem::{self, Finder};

use crate::{
    error::Result,
    events::{
        Event,
        text_fields::{self, TextRole, TextSegment},
    },
};

pub struct Matcher {
    /// Case-folded if `ignore_case` is set.
    literals: Vec<Finder<'static>>,
    /// For each literal, a substring that a raw log line stores verbatim.
    verbatim_runs: Vec<Finder<'static>>,
    ignore_case: bool,
}

impl Matcher {
    /// Builds a matcher for any of `literals`.
    pub fn from_literals(literals: &[String], ignore_case: bool) -> Result<Self> {
        let mut matcher = Self { literals: Vec::new(), verbatim_runs: Vec::new(), ignore_case };
        for literal in literals {
            let literal = matcher.fold_case(literal);
            // `may_match` folds only the ASCII letters of a line.
            let is_unstable = |character: char| {
                character == char::REPLACEMENT_CHARACTER || ignore_case && !character.is_ascii()
            };
            let runs = literal.split(is_unstable).map(str::as_bytes).map(find_longest_verbatim_run);
            let longest_run = runs.max_by_key(|run| run.len()).unwrap_or_default();
            matcher.verbatim_runs.push(Finder::new(longest_run).into_owned());
            matcher.literals.push(Finder::new(&*literal).into_owned());
        }
        Ok(matcher)
    }

    fn fold_case<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.ignore_case {
            false => text.into(),
            true if text.is_ascii() => text.to_ascii_lowercase().into(),
            true => text.chars().map(fold_char_case).collect(),
        }
    }

    /// Returns `false` only if no text of the event on the raw log `line` can match.
    pub fn may_match(&self, line: &[u8]) -> bool {
        let line: Cow<_> =
            if self.ignore_case { line.to_ascii_lowercase().into() } else { line.into() };
        self.verbatim_runs.iter().any(|run| run.find(&line).is_some())
            || memmem::find(&line, br"\u").is_some()
    }

    pub fn matches_event(&self, event: &Event) -> bool {
        self.may_match(event.line.bytes)
            && list_searchable_segments(event).any(|segment| {
                let text = self.fold_case(&segment.text);
                self.literals.iter().any(|literal| literal.find(text.as_bytes()).is_some())
            })
    }
}

/// Converts through upper case, so that both forms of sigma are equal. Never maps a non-ASCII
/// character to an ASCII one.
fn fold_char_case(character: char) -> char {
    if character.is_ascii() {
        return character.to_ascii_lowercase();
    }
    let mut folded = character.to_uppercase().flat_map(char::to_lowercase);
    folded.next().filter(|first| !first.is_ascii() && folded.next().is_none()).unwrap_or(character)
}

/// Yields the text segments of `event`, except system prompts. A call is prefixed by its tool name.
pub fn list_searchable_segments<'a>(event: &Event<'a>) -> impl Iterator<Item = TextSegment<'a>> {
    let segments = text_fields::list_text_segments(event)
        .into_iter()
        .filter(|segment| segment.role != TextRole::System);
    segments.map(|segment| match segment.role {
        TextRole::Call => TextSegment {
            text: format!("{} {}", segment.tool_name, segment.text).into(),
            ..segment
        },
        _ => segment,
    })
}

/// Splits `text` at bytes that JSON escapes or that a text segment inserts between stored values.
fn find_longest_verbatim_run(text: &[u8]) -> &[u8] {
    let runs = text.split(|byte| *byte <= b' ' || br#""\/:()"#.contains(byte));
    runs.max_by_key(|run| run.len()).unwrap_or_default()
}

//! Regular expressions on the decoded text of events. The engine doubles the size of an executable,
//! so commands that match only literals use [`super::Matcher`].

use std::ops::Range;

use regex::{Regex, RegexBuilder, bytes};
use regex_syntax::{
    ParserBuilder,
    hir::{Hir, HirKind, Look, literal::Extractor},
};

use super::find_longest_verbatim_run;
use crate::error::{Result, fail};

#[derive(Clone, Copy, Default)]
pub struct PatternOptions {
    pub fixed_strings: bool,
    pub ignore_case: bool,
    /// Whether a match must not be adjacent to a word character.
    pub whole_words: bool,
}

pub struct RegexMatcher {
    regex: Regex,
    /// Matches a raw log line if it contains a literal that every match of `regex` requires.
    prefilter: Option<bytes::Regex>,
}

impl RegexMatcher {
    /// Builds a matcher for the alternation of the regular expressions in `patterns`.
    pub fn new(patterns: &[String], options: PatternOptions) -> Result<Self> {
        let mut parser = ParserBuilder::new();
        parser.case_insensitive(options.ignore_case).multi_line(true).crlf(true);
        let parse_pattern = |pattern: &String| {
            let escaped = options.fixed_strings.then(|| regex::escape(pattern));
            parser.build().parse(escaped.as_ref().unwrap_or(pattern)).or_else(|error| {
                let error_text = error.to_string();
                let reason = error_text.rsplit("error: ").next().unwrap_or_default();
                fail!(
                    Usage,
                    "invalid regular expression {pattern:?}: {reason}; pass -F for literal text"
                )
            })
        };
        let alternation =
            Hir::alternation(patterns.iter().map(parse_pattern).collect::<Result<_>>()?);
        let mut parts = vec![alternation.clone()];
        if options.whole_words {
            parts.insert(0, Hir::look(Look::WordStartHalfUnicode));
            parts.push(Hir::look(Look::WordEndHalfUnicode));
        }
        let regex = RegexBuilder::new(&Hir::concat(parts).to_string()).build();
        let regex = regex.or_else(|error| fail!(Usage, "the pattern is too large: {error}"))?;
        Ok(Self {
            regex,
            prefilter: extract_required_literals(&alternation).and_then(build_prefilter),
        })
    }

    /// Returns `false` only if no text of the event on the raw log `line` can match.
    pub fn may_match(&self, line: &[u8]) -> bool {
        self.prefilter.as_ref().is_none_or(|prefilter| prefilter.is_match(line))
    }

    /// Yields the byte range of each matching line of `text`, and of the first match in that line.
    pub fn find_matching_lines(
        &self,
        text: &str,
    ) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let mut search_offset = 0;
        std::iter::from_fn(move || {
            while search_offset < text.len() {
                let match_offset = self.regex.find_at(text, search_offset)?.start();
                let start = text[..match_offset]
                    .rfind('\n')
                    .map_or_default(|newline_offset| newline_offset + 1);
                let end = text[match_offset..]
                    .find('\n')
                    .map_or(text.len(), |length| match_offset + length);
                search_offset = end + 1;
                // As in grep, a match never spans lines.
                let line = text[start..end].trim_end_matches('\r');
                if let Some(regex_match) = self.regex.find(line).filter(|_| start < text.len()) {
                    return Some((start..start + line.len(), regex_match.range()));
                }
            }
            None
        })
    }

    /// Returns the byte range of every match in `line`.
    pub fn find_match_ranges(&self, line: &str) -> Vec<Range<usize>> {
        self.regex.find_iter(line).map(|regex_match| regex_match.range()).collect()
    }
}

/// Returns literals that are stored verbatim, one of which occurs in every match of `pattern`.
fn extract_required_literals(pattern: &Hir) -> Option<Vec<Vec<u8>>> {
    let parts = match pattern.kind() {
        HirKind::Capture(group) => return extract_required_literals(&group.sub),
        HirKind::Alternation(branches) => {
            return branches
                .iter()
                .map(extract_required_literals)
                .collect::<Option<Vec<_>>>()
                .map(|branch_literals| branch_literals.concat());
        }
        HirKind::Concat(parts) => &parts[..],
        _ => std::slice::from_ref(pattern),
    };
    let extract_from = |start_index: usize| {
        // `-i` multiplies the literals, and regex has no SIMD search for more than 32.
        let prefixes =
            Extractor::new().limit_total(32).extract(&Hir::concat(parts[start_index..].to_vec()));
        let literals = prefixes
            .literals()?
            .iter()
            .map(|literal| find_longest_verbatim_run(literal.as_bytes()).to_vec());
        Some(literals.collect::<Vec<_>>())
    };
    let get_min_length = |literals: &Vec<Vec<u8>>| literals.iter().map(Vec::len).min().unwrap_or(0);
    let best_literals =
        (0..parts.len().min(16)).rev().filter_map(extract_from).max_by_key(get_min_length)?;
    (get_min_length(&best_literals) > 0).then_some(best_literals)
}

/// Any character can be stored as `\uXXXX`, so a line with such an escape always passes.
fn build_prefilter(mut literals: Vec<Vec<u8>>) -> Option<bytes::Regex> {
    literals.extend([br"\u".to_vec(), "\u{fffd}".into()]);
    literals.sort();
    literals.dedup();
    let escape_as_hex =
        |literal: &Vec<u8>| literal.iter().map(|byte| format!(r"\x{byte:02x}")).collect::<String>();
    bytes::Regex::new(&format!(
        "(?-u){}",
        literals.iter().map(escape_as_hex).collect::<Vec<_>>().join("|")
    ))
    .ok()
}

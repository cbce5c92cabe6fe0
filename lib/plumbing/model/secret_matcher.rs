//! Finds given secrets in text, whether literal, JSON-escaped or truncated. The cost of a search
//! does not grow with the number of secrets.

pub mod detection;
mod normalization;
mod secret_list;

use std::{
    collections::BTreeMap,
    io::Read,
    ops::Range,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use memchr::memmem::{self, Finder};
use normalization::{map_to_source_ranges, normalize_escapes};

use crate::error::{Result, fail};

/// Replaces erased text.
pub const REDACTION_MARKER: &str = "[erased]";
const MAX_SECRET_COUNT: usize = 10_000;
/// The number of characters from which a truncated prefix or suffix counts as a secret.
const MIN_FRAGMENT_LENGTH: usize = 12;
/// The maximum length of a prefilter literal, which bounds the size of the automaton.
const PREFILTER_LITERAL_BYTES: usize = 6;

pub struct SecretMatcher {
    patterns: Vec<Pattern>,
    /// Matches the normalized prefix and suffix of each pattern.
    anchors: AhoCorasick,
    /// For each anchor, the indexes of the patterns that start or end with it.
    patterns_by_anchor: Vec<Vec<usize>>,
    /// Matches part of each anchor in text that is not normalized.
    prefilter: AhoCorasick,
    /// The number of each secret, and whether any search has matched it.
    match_flags: BTreeMap<usize, AtomicBool>,
}

struct Pattern {
    normalized_text: Vec<u8>,
    secret_number: usize,
}

/// Whether DSH may have truncated a text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TruncationMode {
    Never,
    /// Only if the text contains a truncation notice.
    Marked,
    Unmarked,
}

impl SecretMatcher {
    /// Reads a secrets file, whose line numbers become the numbers of the secrets. Errors never
    /// include a secret.
    pub fn from_reader(reader: impl Read) -> Result<Self> {
        Self::from_numbered_secrets(&secret_list::read_secret_list(reader)?)
    }

    /// Builds a matcher from `(number, text)` pairs. Several texts can have the same number.
    pub fn from_numbered_secrets(secrets: &[(usize, String)]) -> Result<Self> {
        let match_flags: BTreeMap<_, _> =
            secrets.iter().map(|(number, _)| (*number, AtomicBool::new(false))).collect();
        if match_flags.len() > MAX_SECRET_COUNT {
            fail!(Limit, "the number of secrets exceeds the limit of {MAX_SECRET_COUNT}");
        }
        let (mut patterns, mut literals) = (Vec::new(), Vec::new());
        let mut patterns_by_anchor = BTreeMap::<_, Vec<_>>::new();
        for &(secret_number, ref secret) in secrets {
            for fragment in get_prefix_and_suffix(secret) {
                let anchor = normalize_escapes(fragment.as_bytes());
                if anchor.len() < 4 {
                    fail!(Usage, "the secret on line {secret_number} has too many backslashes");
                }
                patterns_by_anchor.entry(anchor).or_default().push(patterns.len());
                literals.push(select_prefilter_literal(fragment));
            }
            let normalized_text = normalize_escapes(secret.as_bytes());
            patterns.push(Pattern { normalized_text, secret_number });
        }
        let prefilter = AhoCorasick::builder().kind(Some(AhoCorasickKind::DFA)).build(literals);
        let (Ok(anchors), Ok(prefilter)) = (AhoCorasick::new(patterns_by_anchor.keys()), prefilter)
        else {
            fail!(Limit, "too many secrets for one run; split the list")
        };
        let patterns_by_anchor = patterns_by_anchor.into_values().collect();
        Ok(Self { patterns, anchors, patterns_by_anchor, prefilter, match_flags })
    }

    pub fn count_secrets(&self) -> usize {
        self.match_flags.len()
    }

    /// Returns the numbers of the secrets that no search has matched so far.
    pub fn list_unmatched_numbers(&self) -> Vec<usize> {
        let unmatched = self.match_flags.iter().filter(|(_, is_matched)| !is_matched.load(Relaxed));
        unmatched.map(|(&number, _)| number).collect()
    }

    fn passes_prefilter(&self, text: &[u8]) -> bool {
        static UNICODE_ESCAPE: LazyLock<Finder> = LazyLock::new(|| Finder::new(br"\u"));
        self.prefilter.is_match(text) || UNICODE_ESCAPE.find(text).is_some()
    }

    /// Returns `false` only if no single string in `json` contains a secret or a fragment of one.
    pub fn may_match(&self, json: &[u8]) -> bool {
        self.passes_prefilter(json) && self.anchors.is_match(&normalize_escapes(json))
    }

    pub fn is_match(&self, text: &[u8]) -> bool {
        !self.find_redaction_ranges(text, TruncationMode::Never).is_empty()
    }

    /// Returns the maximum length, in bytes, of an encoded secret that a scan must detect.
    pub fn get_max_match_bytes(&self) -> usize {
        self.patterns.iter().map(|pattern| pattern.normalized_text.len() * 16).max().unwrap_or(0)
    }

    /// Returns the byte ranges of `text` to redact, sorted and disjoint. Each extends over the
    /// token characters around its match.
    pub fn find_redaction_ranges(
        &self,
        text: &[u8],
        truncation: TruncationMode,
    ) -> Vec<Range<usize>> {
        self.find_ranges(text, truncation, |number| self.match_flags[&number].store(true, Relaxed))
    }

    fn find_ranges(
        &self,
        text: &[u8],
        truncation: TruncationMode,
        on_match: impl Fn(usize),
    ) -> Vec<Range<usize>> {
        if !self.passes_prefilter(text) {
            return Vec::new();
        }
        let contains_keyword = |keyword: &&str| memmem::find(text, keyword.as_bytes()).is_some();
        let may_be_truncated = truncation == TruncationMode::Unmarked
            || truncation == TruncationMode::Marked
                && ["truncated", "pruned", "mitted", "…"].iter().any(contains_keyword);
        let normalized = normalize_escapes(text);
        let mut ranges = Vec::new();
        for anchor in self.anchors.find_overlapping_iter(&normalized) {
            for &index in &self.patterns_by_anchor[anchor.pattern()] {
                let Pattern { normalized_text: secret, secret_number } = &self.patterns[index];
                let range = match normalized[anchor.start()..].starts_with(secret) {
                    true => Some(anchor.start()..anchor.start() + secret.len()),
                    false if may_be_truncated => {
                        find_truncated(&normalized, anchor.range(), secret)
                    }
                    false => None,
                };
                if let Some(range) = range {
                    on_match(*secret_number);
                    ranges.push(range);
                }
            }
        }
        let mut previous_end = 0;
        let source_ranges = map_to_source_ranges(text, &merge_ranges(ranges)).into_iter();
        let extended_ranges = source_ranges.map(|range| {
            let range = extend_over_token(text, range, previous_end);
            previous_end = range.end;
            range
        });
        merge_ranges(extended_ranges.collect())
    }

    pub fn redact_bytes(&self, text: &[u8]) -> Vec<u8> {
        replace_ranges(text, &self.find_ranges(text, TruncationMode::Never, drop), REDACTION_MARKER)
    }

    /// Redacts a path or message for display.
    pub fn redact_text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.redact_bytes(text.as_bytes())).into()
    }
}

/// Sorts `ranges`, and merges those that overlap.
pub fn merge_ranges(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, previous| {
        let overlaps = next.start < previous.end;
        previous.end = if overlaps { previous.end.max(next.end) } else { previous.end };
        overlaps
    });
    ranges
}

/// Replaces each of `ranges`, which are sorted and disjoint, with `marker`.
pub fn replace_ranges(text: &[u8], ranges: &[Range<usize>], marker: &str) -> Vec<u8> {
    let (mut output, mut offset) = (Vec::new(), 0);
    for range in ranges {
        output.extend_from_slice(&text[offset..range.start]);
        output.extend_from_slice(marker.as_bytes());
        offset = range.end;
    }
    output.extend_from_slice(&text[offset..]);
    output
}

fn is_token_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_')
}

/// Returns the number of bytes at `offset` that complete a JSON escape, such as the `n` of `\n`.
fn count_escape_bytes(text: &[u8], offset: usize) -> usize {
    match &text[offset..] {
        _ if !text[..offset].ends_with(b"\\") => 0,
        [b'b' | b'f' | b'n' | b'r' | b't', ..] => 1,
        rest if normalization::parse_code_unit(rest).is_some() => 5,
        _ => 0,
    }
}

/// Extends `range` over adjacent token bytes, but not into an escape of nested JSON.
fn extend_over_token(text: &[u8], range: Range<usize>, previous_end: usize) -> Range<usize> {
    if range.end <= previous_end {
        return range.start..previous_end;
    }
    let is_token = |byte: &&u8| is_token_byte(**byte);
    let start = range.start - text[..range.start].iter().rev().take_while(is_token).count();
    let end = range.end + text[range.end..].iter().take_while(is_token).count();
    range.start.min(start + count_escape_bytes(text, start))..end
}

/// Returns the prefix of `secret` that starts with `anchor` and ends at a truncation point, or the
/// suffix that starts at one and ends with `anchor`. In normalized `text`, a line feed is `n`.
fn find_truncated(text: &[u8], anchor: Range<usize>, secret: &[u8]) -> Option<Range<usize>> {
    let is_continuation = |offset: usize| text.get(offset).is_some_and(|byte| byte & 0xc0 == 0x80);
    let is_equal = |(left, right): &(&u8, &u8)| left == right;
    let ellipses = ["…".as_bytes(), b"..."];
    let mut end =
        anchor.start + text[anchor.start..].iter().zip(secret).take_while(is_equal).count();
    while end > anchor.start && is_continuation(end) {
        end -= 1;
    }
    let (after, newline_count) =
        (&text[end..], text[end..].iter().take_while(|&&byte| byte == b'n').count());
    let has_notice_after = matches!(after.get(newline_count), Some(b'[' | b'('))
        && (newline_count > 0 || text[..end].ends_with(b"n"));
    if end >= anchor.end
        && (after.is_empty()
            || has_notice_after
            || ellipses.iter().any(|dots| after.starts_with(dots)))
    {
        return Some(anchor.start..end);
    }
    let common_bytes =
        text[..anchor.end].iter().rev().zip(secret.iter().rev()).take_while(is_equal);
    let mut start = anchor.end - common_bytes.count();
    while start < anchor.end && is_continuation(start) {
        start += 1;
    }
    let before = &text[..start];
    let last_byte = before.iter().rev().find(|&&byte| byte != b'n');
    let has_notice_before = matches!(last_byte, Some(b']' | b')'))
        && (before.ends_with(b"n") || text[start..].starts_with(b"n"));
    (start <= anchor.start
        && (before.is_empty()
            || has_notice_before
            || ellipses.iter().any(|dots| before.ends_with(dots))))
    .then_some(start..anchor.end)
}

/// Returns the first and the last `MIN_FRAGMENT_LENGTH` characters of `secret`.
fn get_prefix_and_suffix(secret: &str) -> [&str; 2] {
    let boundaries = || secret.char_indices().map(|(offset, _)| offset);
    let prefix_length = boundaries().nth(MIN_FRAGMENT_LENGTH).unwrap_or(secret.len());
    [
        &secret[..prefix_length],
        &secret[boundaries().nth_back(MIN_FRAGMENT_LENGTH - 1).unwrap_or(0)..],
    ]
}

/// Returns bytes of `fragment` that every encoding without `\u` stores verbatim. A stream can split
/// a character above U+FFFF into its surrogates.
fn select_prefilter_literal(fragment: &str) -> &[u8] {
    let runs =
        fragment.split(|character| matches!(character, ..' ' | '"' | '\\' | '/' | '\u{10000}'..));
    let run = runs.max_by_key(|run| run.len()).unwrap_or_default().as_bytes();
    &run[run.len().saturating_sub(PREFILTER_LITERAL_BYTES)..]
}

//! Detects likely secrets in text, which may be JSON-escaped.
//!
//! Two vectorized scans yield the candidates: long runs of token characters, and a few keywords.
//! The rules in [`rules`] run only on those.

mod rules;

use std::{collections::BTreeMap, ops::Range, sync::LazyLock};

use aho_corasick::{AhoCorasick, MatchKind};
use wide::u8x16;

use crate::events::{
    Event, Kind,
    text_fields::structure::{self, ScalarClass},
};

/// The minimum length of a run of token characters that is a candidate.
const MIN_RUN_BYTES: usize = 16;

pub struct Detection {
    pub rule: &'static str,
    pub range: Range<usize>,
    /// The length of the rule's public prefix, such as `ghp_`.
    prefix_length: usize,
}

/// A detected secret. It has no `Debug` or `Serialize`, so that it cannot reach an output.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Secret {
    /// The literals to erase: one, or each line of a private key, as tools reformat its lines.
    pub parts: Vec<String>,
    pub rule: &'static str,
    prefix_length: usize,
}

impl Secret {
    /// Returns the public prefix, and the last 4 characters if at least 20 others remain masked.
    pub fn format_masked(&self) -> String {
        let (prefix, rest) = self.parts[0].split_at(self.prefix_length);
        let shows_suffix = rest.len() >= 24 && rest.is_ascii() && self.parts.len() == 1;
        format!("{prefix}…{}", if shows_suffix { &rest[rest.len() - 4..] } else { "" })
    }

    /// Whether this is a prefixed key that DSH truncated, as in a title, and `other` continues it.
    pub fn is_truncation_of(&self, other: &Self) -> bool {
        (self.prefix_length > 0
            || self.rule == rules::ASSIGNMENT && self.parts[0].len() >= MIN_RUN_BYTES)
            && other.parts[0].starts_with(&self.parts[0])
    }
}

/// Returns the detections in `text`, sorted and disjoint.
pub fn detect_in_text(text: &[u8]) -> Vec<Detection> {
    static KEYWORDS: LazyLock<AhoCorasick> = LazyLock::new(|| {
        let keywords = ["://", "PRIVATE KEY", "assw", "ASSW", "ecret", "ECRET"];
        let automaton = AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst).build(keywords);
        automaton.expect("the keywords are valid")
    });
    let mut detections = Vec::new();
    for_each_long_run(text, |run| rules::match_run(text, run, &mut detections));
    detections.extend(KEYWORDS.find_iter(text).filter_map(|keyword| {
        match keyword.pattern().as_usize() {
            0 => rules::match_url_password(text, keyword.end()),
            1 => rules::match_private_key(text, keyword.end()),
            _ => rules::match_password_assignment(text, keyword.end()),
        }
    }));
    detections.sort_by_key(|detection| {
        (detection.range.start, detection.prefix_length == 0, usize::MAX - detection.range.end)
    });
    detections.dedup_by(|next, previous| next.range.start < previous.range.end);
    detections
}

/// Returns `false` only if [`detect_in_event`] finds nothing in the event on the raw log `line`.
pub fn may_contain_secret(kind: Kind, line: &[u8]) -> bool {
    // A reply repeats its fragments as whole blocks, but a failed stream does not.
    matches!(kind, Kind::Attempt | Kind::Chunk) || !detect_in_text(line).is_empty()
}

/// Returns every occurrence of a secret in `event`, in a stable order.
pub fn detect_in_event(event: &Event) -> Vec<Secret> {
    let mut secrets = Vec::new();
    structure::visit_scalars(event.data, event.kind, &mut |scalar| {
        if !matches!(scalar.class, ScalarClass::Fragment) && scalar.value.is_string() {
            // The key can be the name in an assignment.
            let key = scalar.member.0.get_string_bytes();
            append_secrets(
                &[&key, &b": "[..], &scalar.value.get_string_bytes()].concat(),
                &mut secrets,
            );
        }
    });
    let mut streamed_texts = BTreeMap::<_, Vec<u8>>::new();
    for (block_index, fragment) in structure::list_fragments(event.data) {
        streamed_texts.entry(block_index).or_default().extend(&*fragment.get_string_bytes());
    }
    streamed_texts.values().for_each(|text| append_secrets(text, &mut secrets));
    secrets
}

fn append_secrets(text: &[u8], secrets: &mut Vec<Secret>) {
    for Detection { rule, range, prefix_length } in detect_in_text(text) {
        let part_ranges = match rule {
            rules::PRIVATE_KEY => rules::list_base64_lines(text, range.start),
            _ => vec![range],
        };
        let parts =
            part_ranges.into_iter().map(|range| String::from_utf8_lossy(&text[range]).into());
        secrets.push(Secret { parts: parts.collect(), rule, prefix_length });
    }
}

fn is_run_byte(byte: u8) -> bool {
    super::is_token_byte(byte) || matches!(byte, b'+' | b'/')
}

/// Returns a mask with a bit for each byte of `block` that satisfies [`is_run_byte`].
#[inline(always)]
fn compute_run_mask(block: &[u8; 64]) -> u64 {
    let (vectors, _) = block.as_chunks::<16>();
    vectors.iter().enumerate().fold(0, |mask, (index, &vector)| {
        let bytes = u8x16::from_array(vector);
        let is_in_range = |bytes: u8x16, first: u8, last: u8| {
            let offsets = bytes - u8x16::splat(first);
            offsets.min(u8x16::splat(last - first)).simd_eq(offsets)
        };
        let equals = |byte| bytes.simd_eq(u8x16::splat(byte));
        let matches = is_in_range(bytes | u8x16::splat(0x20), b'a', b'z')
            | is_in_range(bytes, b'/', b'9')
            | equals(b'-')
            | equals(b'_')
            | equals(b'+');
        mask | u64::from(matches.to_bitmask()) << (16 * index)
    })
}

/// Calls `visit` with each maximal run of at least `MIN_RUN_BYTES` run bytes.
fn for_each_long_run(text: &[u8], mut visit: impl FnMut(Range<usize>)) {
    let (blocks, remainder) = text.as_chunks::<64>();
    let mut last_block = [0; 64];
    last_block[..remainder.len()].copy_from_slice(remainder);
    let (mut previous_mask, mut was_long, mut start) = (0, 0, 0);
    for (index, block) in blocks.iter().chain([&last_block]).enumerate() {
        let mask = compute_run_mask(block);
        // A bit remains set if its byte and the 15 before it are run bytes.
        let window = u128::from(mask) << 64 | u128::from(previous_mask);
        let long_mask =
            ([1, 2, 4, 8].iter().fold(window, |bits, shift| bits & bits << shift) >> 64) as u64;
        let mut edges = long_mask ^ (long_mask << 1 | was_long);
        while edges != 0 {
            let bit = edges.trailing_zeros() as usize;
            match long_mask >> bit & 1 {
                1 => start = index * 64 + bit + 1 - MIN_RUN_BYTES,
                _ => visit(start..index * 64 + bit),
            }
            edges &= edges - 1;
        }
        (previous_mask, was_long) = (mask, long_mask >> 63);
    }
}

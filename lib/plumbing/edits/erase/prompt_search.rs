//! Searches for the erased prompts, to prove that no copy remains.

use std::collections::{BTreeMap, BTreeSet};

use aho_corasick::AhoCorasick;
use memchr::memmem::Finder;

use crate::{
    codec::json::quote_string,
    error::{Result, fail},
    events::{Event, Kind, Role, message},
    model::secret_matcher::REDACTION_MARKER,
};

/// A shorter prompt, such as `continue`, occurs in unrelated text.
const MIN_PROMPT_BYTES: usize = 16;
/// The length of the prefix that represents a prompt.
const PREFIX_BYTES: usize = 64;
/// An escape has at most 6 bytes, and 7 in nested JSON.
pub const MAX_MATCH_BYTES: usize = PREFIX_BYTES * 7;

fn is_prompt(event: &Event) -> bool {
    event.kind == Kind::Message(Role::User)
        && event.get_message().get_path(&["source", "kind"]).equals_str("user")
}

/// Returns the prefix of each text of `event`, if it is a prompt.
pub fn list_prompt_prefixes(event: &Event) -> Vec<String> {
    let blocks = message::iter_blocks(event.get_message()).filter(|_| is_prompt(event));
    let texts = blocks.filter_map(|block| block.get("text").get_string());
    texts
        .map(|text| text.trim()[..text.trim().floor_char_boundary(PREFIX_BYTES)].to_owned())
        .filter(|prefix| prefix.len() >= MIN_PROMPT_BYTES && prefix != REDACTION_MARKER)
        .collect()
}

pub struct PromptSearch {
    /// Matches each prefix as plain text, as JSON, and as JSON nested in a string.
    automaton: AhoCorasick,
    prompt_indexes_by_pattern: Vec<usize>,
    /// For a few patterns, separate searches reject a text much faster than `automaton` does.
    prefilter: Option<Vec<Finder<'static>>>,
}

/// The occurrences of the prompts in the lines of a redacted log.
#[derive(Default)]
pub struct PromptOccurrences {
    /// The first seq at which each prompt remains, by prompt index.
    pub seqs_by_prompt: BTreeMap<usize, u64>,
    /// The prompts whose text also has another source: an earlier event, or a separate prompt.
    pub repeated_prompts: BTreeSet<usize>,
}

impl PromptSearch {
    pub fn new(prefixes: BTreeSet<String>) -> Result<Self> {
        let escape_text = |text: &String| {
            let quoted_text = quote_string(text);
            Some(quoted_text[1..quoted_text.len() - 1].to_owned()).filter(|escaped| escaped != text)
        };
        let (mut patterns, mut prompt_indexes_by_pattern) = (Vec::new(), Vec::new());
        for (prompt_index, prefix) in prefixes.into_iter().enumerate() {
            patterns.extend(std::iter::successors(Some(prefix), escape_text).take(3));
            prompt_indexes_by_pattern.resize(patterns.len(), prompt_index);
        }
        const MAX_PREFILTER_PATTERNS: usize = 8;
        let finders = patterns.iter().map(|pattern| Finder::new(pattern).into_owned());
        let prefilter = (patterns.len() <= MAX_PREFILTER_PATTERNS).then(|| finders.collect());
        let Ok(automaton) = AhoCorasick::new(patterns) else {
            fail!(Limit, "too many prompts for one run; select fewer turns")
        };
        Ok(Self { automaton, prompt_indexes_by_pattern, prefilter })
    }

    /// Yields the index of the prompt of each match in `text`.
    pub fn find_prompts(&self, text: &[u8]) -> impl Iterator<Item = usize> {
        let may_match = (self.prefilter.as_ref())
            .is_none_or(|finders| finders.iter().any(|finder| finder.find(text).is_some()));
        let matches = may_match.then(|| self.automaton.find_overlapping_iter(text));
        matches.into_iter().flatten().map(|found| self.prompt_indexes_by_pattern[found.pattern()])
    }

    /// Adds the prompts in the redacted `event` to `occurrences`.
    pub(super) fn search_event(
        &self,
        event: &Event,
        precedes_redaction: bool,
        occurrences: &mut PromptOccurrences,
    ) {
        for prompt_index in self.find_prompts(event.line.bytes) {
            occurrences.seqs_by_prompt.entry(prompt_index).or_insert(event.seq);
            if precedes_redaction || is_prompt(event) {
                occurrences.repeated_prompts.insert(prompt_index);
            }
        }
    }
}

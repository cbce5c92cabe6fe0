//! Recognizes verbatim copies of texts without storing the texts.

use std::hash::BuildHasher;

use foldhash::{HashSet, quality::FixedState};

use crate::model::secret_matcher::REDACTION_MARKER;

const BLOCK_BYTES: usize = 32;
/// A shorter text, such as `ok`, can equal another by chance.
const MIN_TEXT_BYTES: usize = 6;

pub fn hash_text(text: &[u8]) -> u64 {
    FixedState::default().hash_one(text)
}

/// The hashes of whole texts, and of their aligned blocks.
#[derive(Default)]
pub struct TextFingerprints(HashSet<u64>);

impl TextFingerprints {
    pub fn add_whole_text(&mut self, text: &[u8]) {
        if text.trim_ascii().len() >= MIN_TEXT_BYTES && text != REDACTION_MARKER.as_bytes() {
            self.0.insert(hash_text(text.trim_ascii()));
        }
    }

    /// Also makes excerpts of `text` recognizable.
    pub fn add_text_with_excerpts(&mut self, text: &[u8]) {
        self.add_whole_text(text);
        // Indentation and rulers occur in unrelated texts.
        let is_distinctive = |block: &&[u8]| {
            block.array_windows().filter(|[left, right]| left != right).count() > BLOCK_BYTES / 2
        };
        let blocks = text.as_chunks::<BLOCK_BYTES>().0.iter().map(|block| &block[..]);
        self.0.extend(blocks.filter(is_distinctive).map(hash_text));
    }

    /// Whether `text` equals an added text, or contains one of its blocks.
    pub fn matches_text(&self, text: &[u8]) -> bool {
        let mut candidates = text.windows(BLOCK_BYTES).chain([text.trim_ascii()]);
        candidates.any(|candidate| self.0.contains(&hash_text(candidate)))
    }
}

//! Replacements in a log's text. They are spooled, so they need not fit in memory.

use std::{
    hash::BuildHasher,
    io::{self, Read, Seek, SeekFrom, Write},
};

use foldhash::quality::FixedState;
use tempfile::SpooledTempFile;

use super::Span;
use crate::limits::MIB;

/// An order-independent hash for comparing two sets of splices.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Fingerprint {
    splice_count: usize,
    hash_sum: u64,
}

impl Fingerprint {
    pub fn add_splice(&mut self, span: Span, text: &[u8]) {
        *self = self.add_hash(hash_splice(span, text));
    }

    fn add_hash(self, hash: u64) -> Self {
        Self { splice_count: self.splice_count + 1, hash_sum: self.hash_sum.wrapping_add(hash) }
    }
}

fn hash_splice(span: Span, text: &[u8]) -> u64 {
    FixedState::default().hash_one((span, text))
}

#[derive(Clone, Copy)]
pub struct Splice {
    /// The replaced span of the original text.
    pub old_span: Span,
    /// The span of the replacement text in the spool.
    pub new_span: Span,
    hash: u64,
}

impl Splice {
    /// Creates a splice that deletes `old_span`.
    pub fn new_deletion(old_span: Span) -> Self {
        Self { old_span, new_span: Span::default(), hash: 0 }
    }
}

pub struct Splices {
    splices: Vec<Splice>,
    spool: SpooledTempFile,
    spooled_bytes: u64,
}

impl Default for Splices {
    fn default() -> Self {
        let spool = SpooledTempFile::new(2 * MIB);
        Self { splices: Vec::new(), spool, spooled_bytes: 0 }
    }
}

impl Splices {
    /// Replaces `old_span` with `text`. No other splice may overlap `old_span`.
    pub fn replace_span(&mut self, old_span: Span, text: &[u8]) -> io::Result<()> {
        self.spool.seek(SeekFrom::Start(self.spooled_bytes))?;
        self.spool.write_all(text)?;
        let new_span =
            Span { start: self.spooled_bytes, end: self.spooled_bytes + text.len() as u64 };
        self.spooled_bytes = new_span.end;
        self.splices.push(Splice { old_span, new_span, hash: hash_splice(old_span, text) });
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.splices.is_empty()
    }

    fn iter_before(&self, offset: u64) -> impl Iterator<Item = &Splice> {
        self.splices.iter().filter(move |splice| splice.old_span.start < offset)
    }

    /// Returns the fingerprint of the splices that start before `offset` in the original text.
    pub fn compute_fingerprint_before(&self, offset: u64) -> Fingerprint {
        self.iter_before(offset)
            .fold(Fingerprint::default(), |fingerprint, splice| fingerprint.add_hash(splice.hash))
    }

    /// Maps the `offset` of a line start in the original text to its offset in the new text.
    pub fn map_offset(&self, offset: u64) -> u64 {
        let added_bytes: u64 =
            self.iter_before(offset).map(|splice| splice.new_span.get_length()).sum();
        offset + added_bytes
            - self.iter_before(offset).map(|splice| splice.old_span.get_length()).sum::<u64>()
    }

    /// Returns the splices sorted by their offset in the original text.
    pub fn list_sorted(&self) -> Vec<Splice> {
        let mut splices = self.splices.clone();
        splices.sort_by_key(|splice| splice.old_span);
        splices
    }

    pub fn read_replacement(&mut self, splice: Splice) -> io::Result<impl Read> {
        self.spool.seek(SeekFrom::Start(splice.new_span.start))?;
        Ok(Read::take(&mut self.spool, splice.new_span.get_length()))
    }
}

//! A buffer for a line that spans several chunks.

use std::ops::Deref;

use memmap2::MmapMut;

use crate::{
    error::{Result, fail},
    limits::{MAX_LINE_BYTES, MIB},
};

/// Above this line length, faulting in small pages costs more than decoding into them.
const MMAP_THRESHOLD_BYTES: usize = 2 * MIB;

#[derive(Default)]
pub struct PartialLineBuffer {
    heap_buffer: Vec<u8>,
    /// Set once a line exceeds the threshold: a mapping of `MAX_LINE_BYTES`, and its used length.
    mapped_buffer: Option<(MmapMut, usize)>,
}

impl Deref for PartialLineBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.mapped_buffer
            .as_ref()
            .map_or(&self.heap_buffer, |(mapping, length)| &mapping[..*length])
    }
}

impl PartialLineBuffer {
    pub fn extend(&mut self, bytes: &[u8]) -> Result<()> {
        let end = self.len() + bytes.len();
        if end > MAX_LINE_BYTES {
            fail!(Limit, "a line exceeds the length limit of {} MiB", MAX_LINE_BYTES / MIB);
        } else if end > MMAP_THRESHOLD_BYTES && self.mapped_buffer.is_none() {
            let mut mapping = MmapMut::map_anon(MAX_LINE_BYTES)?;
            // Huge pages are only an optimization, so an error is ignored.
            #[cfg(target_os = "linux")]
            let _ = mapping.advise(memmap2::Advice::HugePage);
            mapping[..self.len()].copy_from_slice(self);
            self.mapped_buffer = Some((mapping, std::mem::take(&mut self.heap_buffer).len()));
        }
        match &mut self.mapped_buffer {
            Some((mapping, length)) => {
                mapping[std::mem::replace(length, end)..end].copy_from_slice(bytes)
            }
            None => self.heap_buffer.extend_from_slice(bytes),
        }
        Ok(())
    }

    pub fn clear(&mut self) {
        self.heap_buffer.clear();
        if let Some((_, length)) = &mut self.mapped_buffer {
            *length = 0;
        }
    }
}

//! Recompresses the many small frames that DSH writes into large frames at a higher level.

use std::{
    fs::File,
    hash::BuildHasher,
    io::{self, BufReader, Seek, Write},
};

use foldhash::quality::FixedState;

use super::{
    chunks::Source,
    frames, lines,
    writer::{CompressionOptions, Writer},
};
use crate::{
    error::{Result, fail},
    limits::MIB,
};

/// Larger frames save more than higher levels. Frames of 4 MiB or more are not decoded in parallel.
const HIGH_COMPRESSION: CompressionOptions =
    CompressionOptions { level: 5, frame_text_bytes: 3 * MIB };
/// The last lines get a separate frame, so that the last conversation time can be read quickly.
const TAIL_BYTES: usize = 2 << 10;

/// Frames with less text than this are worth merging.
const SMALL_FRAME_TEXT_BYTES: u64 = 64 << 10;

/// Whether at least 10% of `file` is in small or streamed frames, or it has over 1000 small ones.
pub fn needs_recompression(mut file: &File) -> io::Result<bool> {
    file.rewind()?;
    let length = file.metadata()?.len();
    let mut input = BufReader::with_capacity(512, file);
    let (mut streamed_bytes, mut small_frame_sizes) = (0, Vec::new());
    while let Some((stored_bytes, content_size)) = frames::skip_frame(&mut input)? {
        match content_size {
            None => streamed_bytes += stored_bytes,
            Some(content_size) if content_size < SMALL_FRAME_TEXT_BYTES => {
                small_frame_sizes.push(stored_bytes)
            }
            Some(_) => {}
        }
        // Skip three: the header, last body frame and tail are small in a recompressed log too.
        if (streamed_bytes + small_frame_sizes.iter().skip(3).sum::<u64>()) * 10 >= length
            || small_frame_sizes.len() > 1000
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Recompresses `source_file` into `target_file`. Returns the text's digest, for verification.
pub fn recompress_log(source_file: &File, target_file: &File) -> Result<Digest> {
    let mut writer = Writer::with_compression(target_file, Some(HIGH_COMPRESSION));
    let mut digest = Digest::default();
    let mut tail = Vec::new();
    writer.is_at_header = true;
    let layout = lines::read_line_batches(Source::from_stored_file(source_file)?, |text| {
        digest.add_text(text);
        tail.extend_from_slice(text);
        let last_newline = memchr::memrchr(b'\n', &tail[..tail.len().saturating_sub(TAIL_BYTES)]);
        let body_length = last_newline.map_or_default(|offset| offset + 1);
        writer.write_all(&tail[..body_length])?;
        tail.drain(..body_length);
        Ok(())
    })?;
    if let Some(error) = layout.describe_tail_error() {
        fail!(Refused, "the log was not recompressed: {error}; see dsh-fsck");
    }
    // A short log gets no separate tail frame.
    if digest.length > SMALL_FRAME_TEXT_BYTES {
        writer.flush()?;
    }
    writer.write_all(&tail).and_then(|()| writer.flush())?;

    Ok(digest)
}

/// An incremental hash of a text that is independent of chunk boundaries.
#[derive(Default, PartialEq, Eq)]
pub struct Digest {
    hash: u64,
    length: u64,
    pending_bytes: Vec<u8>,
}

impl Digest {
    const BLOCK_BYTES: usize = 16 << 10;

    pub fn add_text(&mut self, mut text: &[u8]) {
        self.length += text.len() as u64;
        while !text.is_empty() {
            let (prefix, remaining) =
                text.split_at(text.len().min(Self::BLOCK_BYTES - self.pending_bytes.len()));
            self.pending_bytes.extend_from_slice(prefix);
            if self.pending_bytes.len() == Self::BLOCK_BYTES {
                self.hash = FixedState::with_seed(self.hash).hash_one(&self.pending_bytes);
                self.pending_bytes.clear();
            }
            text = remaining;
        }
    }
}

//! Splits stored bytes into segments that can be decoded independently.

use std::{
    io::{self, Read},
    mem,
};

use zstd::zstd_safe::{DCtx, InBuffer, OutBuffer, get_error_name};

use super::{
    TailState,
    frames::{self, Frame},
};

/// Sized so that a segment's text and tokens fit in one core's cache.
const READ_BYTES: usize = 96 << 10;
const TEXT_BYTES: usize = 512 << 10;
/// Applies to the frames' `max_text_bytes`, which for DSH's frames is 100 times the actual size.
const MAX_SEGMENT_TEXT_BYTES: usize = 16 << 20;

pub enum InputSegment {
    /// Complete frames starting at `file_offset`, each with its length and maximum decoded size.
    Frames { file_offset: u64, bytes: Vec<u8>, frames: Vec<(usize, usize)> },
    /// Text of a plain file or a streamed frame. A frame's first segment has its `frame_offset`.
    Text { text: Vec<u8>, frame_offset: Option<u64>, end_file_offset: u64 },
    /// No more text can be decoded from `file_offset` on.
    End { file_offset: u64, tail_state: TailState },
}

pub struct FrameSplitter<R> {
    input: R,
    is_compressed: bool,
    /// Bytes that were read but not yet yielded. They start at `file_offset`.
    pending_bytes: Vec<u8>,
    file_offset: u64,
    is_input_exhausted: bool,
    /// The decoder of a frame that is too large to buffer, and that frame's file offset.
    stream_decoder: Option<(DCtx<'static>, u64)>,
    final_segment: Option<InputSegment>,
    is_finished: bool,
}

impl<R: Read> FrameSplitter<R> {
    pub fn new(input: R, is_compressed: bool, file_offset: u64) -> Self {
        Self {
            input,
            is_compressed,
            pending_bytes: Vec::with_capacity(2 * READ_BYTES),
            file_offset,
            is_input_exhausted: false,
            stream_decoder: None,
            final_segment: None,
            is_finished: false,
        }
    }

    fn read_segment(&mut self) -> io::Result<Option<InputSegment>> {
        match (self.is_compressed, &self.stream_decoder) {
            (false, _) => self.read_plain_text(),
            (true, Some(_)) => self.read_streamed_text(None).map(Some),
            (true, None) => self.read_complete_frames(),
        }
    }

    /// Reads only once, so that data from a slow pipe is yielded as soon as it arrives.
    fn read_plain_text(&mut self) -> io::Result<Option<InputSegment>> {
        let mut text = Vec::with_capacity(2 * TEXT_BYTES);
        text.resize(TEXT_BYTES / 2, 0);
        let length = self.input.read(&mut text)?;
        text.truncate(length);
        self.file_offset += length as u64;
        Ok((length > 0).then_some(InputSegment::Text {
            text,
            frame_offset: None,
            end_file_offset: self.file_offset,
        }))
    }

    /// Starts small: for a small log, page faults on new memory cost as much as decoding.
    fn get_read_size(&self) -> usize {
        (self.file_offset / 32).clamp(16 << 10, READ_BYTES as u64) as usize
    }

    fn fill_buffer(&mut self) -> io::Result<()> {
        let size = self.get_read_size();
        self.is_input_exhausted =
            self.input.by_ref().take(size as u64).read_to_end(&mut self.pending_bytes)? < size;
        Ok(())
    }

    fn read_complete_frames(&mut self) -> io::Result<Option<InputSegment>> {
        let (mut frames, mut consumed_bytes, mut total_text_bytes) = (Vec::new(), 0, 0);
        while total_text_bytes < MAX_SEGMENT_TEXT_BYTES {
            match frames::inspect_frame(&self.pending_bytes[consumed_bytes..]) {
                Frame::Small { length, max_text_bytes: most_text, .. } => {
                    frames.push((length, most_text));
                    consumed_bytes += length;
                    total_text_bytes += most_text;
                }
                Frame::Incomplete
                    if !self.is_input_exhausted && consumed_bytes < self.get_read_size() / 2 =>
                {
                    self.fill_buffer()?;
                }
                _ if consumed_bytes > 0 => break,
                Frame::Incomplete if self.pending_bytes.is_empty() => return Ok(None),
                Frame::Invalid(reason) => return self.classify_undecodable_tail(reason).map(Some),
                Frame::Incomplete if frames::contains_complete_frame(&self.pending_bytes) => {
                    let reason = "the frame is incomplete, and later frames were appended after it";
                    return self.classify_undecodable_tail(reason).map(Some);
                }
                Frame::Incomplete | Frame::Large => {
                    self.stream_decoder = Some((DCtx::create(), self.file_offset));
                    return self.read_streamed_text(Some(self.file_offset)).map(Some);
                }
            }
        }
        let mut remaining = Vec::with_capacity(2 * READ_BYTES);
        remaining.extend_from_slice(&self.pending_bytes[consumed_bytes..]);
        let bytes = mem::replace(&mut self.pending_bytes, remaining);
        let file_offset = self.file_offset;
        self.file_offset += consumed_bytes as u64;
        Ok(Some(InputSegment::Frames { file_offset, bytes, frames }))
    }

    fn read_streamed_text(&mut self, frame_offset: Option<u64>) -> io::Result<InputSegment> {
        let mut text = Vec::with_capacity(2 * TEXT_BYTES);
        while let Some((decoder, frame_start)) = self.stream_decoder.as_mut() {
            // Fewer than four trailing bytes count as a torn frame, regardless of their values.
            let is_short_tail =
                self.is_input_exhausted && frame_offset.is_some() && self.pending_bytes.len() < 4;
            let mut input = InBuffer::around(if is_short_tail { &[] } else { &self.pending_bytes });
            let initial_length = text.len();
            let mut output = OutBuffer::around_pos(&mut text, initial_length);
            let result = decoder.decompress_stream(&mut output, &mut input);
            let consumed_bytes = if is_short_tail { self.pending_bytes.len() } else { input.pos() };
            self.pending_bytes.drain(..consumed_bytes);
            self.file_offset += consumed_bytes as u64;
            match result {
                Ok(0) => self.stream_decoder = None,
                Err(code) => {
                    let tail_state = TailState::Damaged(get_error_name(code).into());
                    return Ok(InputSegment::End { file_offset: *frame_start, tail_state });
                }
                Ok(_) if text.len() >= TEXT_BYTES => break,
                Ok(_) if !self.pending_bytes.is_empty() => {}
                Ok(_) if self.is_input_exhausted => {
                    self.final_segment = Some(InputSegment::End {
                        file_offset: self.file_offset,
                        tail_state: TailState::Torn,
                    });
                    break;
                }
                Ok(_) => self.fill_buffer()?,
            }
        }
        Ok(InputSegment::Text { text, frame_offset, end_file_offset: self.file_offset })
    }

    fn classify_undecodable_tail(&mut self, reason: &str) -> io::Result<InputSegment> {
        let tail_state = loop {
            if self.pending_bytes.iter().any(|&byte| byte != 0) {
                break TailState::Damaged(reason.into());
            } else if self.is_input_exhausted {
                break TailState::TrailingZeros;
            }
            self.pending_bytes.clear();
            self.fill_buffer()?;
        };
        Ok(InputSegment::End { file_offset: self.file_offset, tail_state })
    }
}

impl<R: Read> Iterator for FrameSplitter<R> {
    type Item = io::Result<InputSegment>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.is_finished {
            return None;
        }
        let segment = self.final_segment.take().map(Ok).or_else(|| self.read_segment().transpose());
        let is_fully_consumed = self.is_input_exhausted
            && self.pending_bytes.is_empty()
            && self.stream_decoder.is_none();
        self.is_finished = is_fully_consumed
            || !matches!(
                segment,
                Some(Ok(InputSegment::Frames { .. } | InputSegment::Text { .. }))
            );
        segment
    }

    /// Reports an upper bound of 0 when finished, so that reading a small log spawns no thread.
    fn size_hint(&self) -> (usize, Option<usize>) {
        (0, self.is_finished.then_some(0))
    }
}

//! The reader that all others build on: decodes a log in parallel and yields its text in order.

use std::{
    fs::File,
    io::{self, Cursor, Read, Seek, SeekFrom},
    ops::{ControlFlow, Range},
};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{
    Layout, LogOffset, TailState,
    frame_splitter::{FrameSplitter, InputSegment},
    frames,
    parallel::{self, CONTINUE, Flow},
    progress::{self, FileKey},
};
use crate::{
    error::{Result, fail},
    limits,
};

/// An input that contains a log or a part of one.
pub struct Source<'a> {
    input: Box<dyn Read + Send + 'a>,
    pub is_compressed: bool,
    start: LogOffset,
    /// Whether to accept BOMs, CRLF, blank lines and a missing final LF (editors, shells, `jq`).
    pub is_lenient: bool,
    /// Set if the input is a whole file whose progress is tracked.
    file_key: Option<FileKey>,
}

impl<'a> Source<'a> {
    /// Reads a stored log strictly, as DSH does.
    pub fn from_stored_file(mut file: &'a File) -> io::Result<Self> {
        file.rewind()?;
        Ok(Self { file_key: FileKey::from_file(file), ..Self::detect_compression(file)? })
    }

    /// Leniently reads a log that a user saved or piped.
    pub fn from_stream(input: impl Read + Send + 'a) -> io::Result<Self> {
        let mut source = Self { is_lenient: true, ..Self::detect_compression(input)? };
        if !source.is_compressed {
            let mut decoder_builder = DecodeReaderBytesBuilder::new();
            source.input = Box::new(decoder_builder.utf8_passthru(true).build(source.input));
        }
        Ok(source)
    }

    /// Reads `text` byte for byte, without detecting compression or an encoding.
    pub fn from_verbatim_text(text: impl Read + Send + 'a) -> Self {
        Self {
            input: Box::new(text),
            is_compressed: false,
            start: LogOffset::default(),
            is_lenient: false,
            file_key: None,
        }
    }

    /// Reads `range` of `file`. In a compressed log, `range` must consist of complete frames.
    pub fn from_file_range(
        mut file: &'a File,
        is_compressed: bool,
        range: Range<LogOffset>,
    ) -> io::Result<Self> {
        file.seek(SeekFrom::Start(range.start.file_offset))?;
        let input = Box::new(file.take(range.end.file_offset - range.start.file_offset));
        Ok(Self { input, is_compressed, start: range.start, is_lenient: false, file_key: None })
    }

    fn detect_compression(mut input: impl Read + Send + 'a) -> io::Result<Self> {
        let mut magic_bytes = Vec::new();
        input.by_ref().take(4).read_to_end(&mut magic_bytes)?;
        let is_compressed = frames::has_zstd_magic(&magic_bytes);
        let input = Box::new(Cursor::new(magic_bytes).chain(input));
        Ok(Self {
            input,
            is_compressed,
            start: LogOffset::default(),
            is_lenient: false,
            file_key: None,
        })
    }
}

#[derive(Default)]
struct DecodedSegment {
    text: Option<Vec<u8>>,
    /// Frame starts, with `text_offset` relative to the start of this segment.
    frames: Vec<LogOffset>,
    end_file_offset: u64,
    tail_state: TailState,
}

/// Calls `prepare` on each chunk of text in parallel, and then `fold` in order.
///
/// `fold` also receives the chunk's text offset. A chunk may end in the middle of a line.
pub fn read_chunks<P: Send>(
    source: Source,
    prepare: &(dyn Fn(&[u8]) -> P + Sync),
    fold: &mut (dyn FnMut(u64, &[u8], P) -> Flow + Send),
) -> Result<Layout> {
    let Source { input, is_compressed, start, is_lenient, file_key } = source;
    file_key.into_iter().for_each(progress::start_pass);
    let mut layout = Layout {
        is_compressed,
        end: start,
        complete_lines_end: start.text_offset,
        ..Layout::default()
    };
    let decode_and_prepare = |segment: io::Result<InputSegment>| {
        let decoded = decode_segment(segment?);
        let prepared = decoded.text.as_ref().map(|text| prepare(text));
        io::Result::Ok((decoded, prepared))
    };
    parallel::fold_in_order(
        FrameSplitter::new(input, is_compressed, start.file_offset),
        decode_and_prepare,
        |result| {
            let (decoded, prepared) = result?;
            let text_offset = layout.end.text_offset;
            layout.frame_offsets.extend(
                decoded.frames.iter().map(|frame| LogOffset {
                    text_offset: text_offset + frame.text_offset,
                    ..*frame
                }),
            );
            layout.end.file_offset = decoded.end_file_offset;
            layout.tail_state = decoded.tail_state;
            if let (Some(text), Some(prepared)) = (decoded.text, prepared) {
                layout.end.text_offset += text.len() as u64;
                if layout.end.text_offset > limits::compute_max_text_bytes(layout.end.file_offset) {
                    fail!(
                        Limit,
                        "the decompressed log exceeds the limit of 256 MiB plus 1000 times its stored size"
                    );
                }
                if let Some(last_newline) = memchr::memrchr(b'\n', &text) {
                    layout.complete_lines_end = text_offset + last_newline as u64 + 1;
                }
                if file_key.is_some() || is_lenient {
                    progress::record_offset(file_key, layout.end.file_offset);
                }
                if fold(text_offset, &text, prepared)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            if layout.tail_state == TailState::Clean {
                CONTINUE
            } else {
                Ok(ControlFlow::Break(()))
            }
        },
    )?;
    if layout.tail_state == TailState::Clean && layout.complete_lines_end < layout.end.text_offset {
        layout.tail_state = if is_compressed { TailState::Unterminated } else { TailState::Torn };
    }
    Ok(layout)
}

/// Like [`read_chunks`], without a `prepare` step.
pub fn for_each_chunk(
    source: Source,
    mut fold: impl FnMut(u64, &[u8]) -> Flow + Send,
) -> Result<Layout> {
    read_chunks(source, &|_| (), &mut |text_offset, text, ()| fold(text_offset, text))
}

fn decode_segment(segment: InputSegment) -> DecodedSegment {
    match segment {
        InputSegment::End { file_offset: stored, tail_state: ending } => DecodedSegment {
            end_file_offset: stored,
            tail_state: ending,
            ..DecodedSegment::default()
        },
        InputSegment::Text { text, frame_offset: frame, end_file_offset: stored_end } => {
            let frames = frame
                .map(|file_offset| LogOffset { file_offset, text_offset: 0 })
                .into_iter()
                .collect();
            DecodedSegment {
                text: Some(text),
                frames,
                end_file_offset: stored_end,
                tail_state: TailState::Clean,
            }
        }
        InputSegment::Frames { file_offset: stored, bytes, frames } => {
            let mut text = Vec::with_capacity(limits::MIB);
            let (mut frame_offsets, mut offset) = (Vec::with_capacity(frames.len()), 0);
            let mut tail_state = TailState::Clean;
            for (length, max_text_bytes) in frames {
                let start = LogOffset {
                    file_offset: stored + offset as u64,
                    text_offset: text.len() as u64,
                };
                if let Err(reason) =
                    frames::decode_frame(&bytes[offset..offset + length], max_text_bytes, &mut text)
                {
                    tail_state = TailState::Damaged(reason.into());
                    break;
                }
                frame_offsets.push(start);
                offset += length;
            }
            DecodedSegment {
                text: Some(text),
                frames: frame_offsets,
                end_file_offset: stored + offset as u64,
                tail_state,
            }
        }
    }
}

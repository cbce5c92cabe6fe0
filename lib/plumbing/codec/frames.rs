//! Single zstd frames: finding their boundaries without decoding, decoding and encoding.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, BufRead, BufReader, Cursor, Read},
};

use zstd::zstd_safe::{
    CCtx, CParameter, DCtx, ResetDirective, get_error_name, get_frame_content_size,
};

use crate::limits;

pub const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// The maximum decoded size of one block.
pub const MAX_BLOCK_TEXT_BYTES: usize = 128 << 10;
/// A frame that may decode to more bytes than this is streamed instead of decoded in one call.
const MAX_SMALL_FRAME_TEXT_BYTES: usize = 4 * limits::MIB;

#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    Small {
        length: usize,
        block_count: usize,
        max_text_bytes: usize,
    },
    Large,
    /// The input ends inside the frame.
    Incomplete,
    Invalid(&'static str),
}

/// Classifies the frame at the start of `bytes` without decoding it.
pub fn inspect_frame(bytes: &[u8]) -> Frame {
    parse_frame_structure(bytes).unwrap_or(Frame::Incomplete)
}

fn parse_frame_structure(bytes: &[u8]) -> Option<Frame> {
    match bytes.first_chunk()? {
        &MAGIC => {}
        [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            return Some(Frame::Invalid("DSH rejects skippable frames"));
        }
        _ => return Some(Frame::Invalid("missing zstd magic number")),
    }
    let descriptor = *bytes.get(4)?;
    if descriptor & 0b1_1000 != 0 {
        return Some(Frame::Invalid("a reserved bit is set in the frame header"));
    }
    let is_single_segment = descriptor & 0x20 != 0;
    if !is_single_segment {
        let exponent = bytes.get(5)? >> 3;
        let mantissa = u64::from(bytes[5] & 7);
        if (8 + mantissa) << (exponent + 7) > limits::MAX_WINDOW_BYTES {
            return Some(Frame::Invalid("the window size exceeds the limit of 128 MiB"));
        }
    }
    let mut offset = compute_header_length(descriptor);
    // A declared content size is a tighter bound than the block count, since blocks can be short.
    let declared_size =
        get_frame_content_size(bytes).ok().flatten().and_then(|size| size.try_into().ok());
    for block_count in 1.. {
        let max_text_bytes =
            declared_size.unwrap_or(usize::MAX).min(block_count * MAX_BLOCK_TEXT_BYTES);
        if max_text_bytes.max(offset) > MAX_SMALL_FRAME_TEXT_BYTES {
            break;
        }
        let &[low, middle, high] = bytes.get(offset..)?.first_chunk()?;
        let header = u32::from_le_bytes([low, middle, high, 0]) as usize;
        offset += 3 + match (header >> 1 & 3, header >> 3) {
            (3, _) => return Some(Frame::Invalid("a block has the reserved type 3")),
            (_, size) if size > MAX_BLOCK_TEXT_BYTES => {
                return Some(Frame::Invalid("a block exceeds 128 KiB"));
            }
            (1, _) => 1,
            (_, size) => size,
        };
        if header & 1 != 0 {
            let length = offset + if descriptor & 4 != 0 { 4 } else { 0 };
            return (length <= bytes.len()).then_some(Frame::Small {
                length,
                block_count,
                max_text_bytes,
            });
        }
    }
    Some(Frame::Large)
}

/// Seeks past the next frame. Returns its stored length and its content size, if declared.
pub fn skip_frame(input: &mut BufReader<&File>) -> io::Result<Option<(u64, Option<u64>)>> {
    let mut header_bytes = Vec::new();
    input.take(18).read_to_end(&mut header_bytes)?;
    let (true, Ok(content_size)) =
        (header_bytes.starts_with(&MAGIC), get_frame_content_size(&header_bytes))
    else {
        return Ok(None);
    };
    let (mut length, mut skip_bytes) = (0, compute_header_length(header_bytes[4]) as i64);
    input.seek_relative(-(header_bytes.len() as i64))?;
    loop {
        let mut block = [0; 4];
        input.seek_relative(skip_bytes)?;
        if input.read_exact(&mut block[..3]).is_err() {
            return Ok(None);
        }
        let block = u32::from_le_bytes(block);
        length += skip_bytes + 3;
        skip_bytes = if block >> 1 & 3 == 1 { 1 } else { i64::from(block >> 3) };
        if block & 1 != 0 {
            skip_bytes += i64::from(header_bytes[4] & 4);
            input.seek_relative(skip_bytes)?;
            return Ok(Some(((length + skip_bytes) as u64, content_size)));
        }
    }
}

fn compute_header_length(descriptor: u8) -> usize {
    let is_single_segment = descriptor & 0x20 != 0;
    let dictionary_id_bytes = [0, 1, 2, 4][usize::from(descriptor & 3)];
    let content_size_bytes =
        [usize::from(is_single_segment), 2, 4, 8][usize::from(descriptor >> 6)];
    5 + usize::from(!is_single_segment) + dictionary_id_bytes + content_size_bytes
}

/// Whether `prefix` starts with a zstd magic number, including the skippable ones that DSH rejects.
pub fn has_zstd_magic(prefix: &[u8]) -> bool {
    prefix.starts_with(&MAGIC) || matches!(prefix, [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

/// Whether `torn_frame` contains a complete frame, which a writer appended without repairing it.
pub fn contains_complete_frame(torn_frame: &[u8]) -> bool {
    let mut magic_offsets =
        memchr::memmem::find_iter(torn_frame, &MAGIC).filter(|&offset| offset > 0);
    magic_offsets.any(|offset| matches!(inspect_frame(&torn_frame[offset..]), Frame::Small { .. }))
}

thread_local! {
    static DECODER: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// Appends the content of a small `frame` to `text`. Appends nothing if the frame is damaged.
pub fn decode_frame(
    frame: &[u8],
    max_text_bytes: usize,
    text: &mut Vec<u8>,
) -> Result<(), &'static str> {
    text.reserve(max_text_bytes);
    let initial_length = text.len() as u64;
    let mut output = Cursor::new(text);
    output.set_position(initial_length);
    let result = DECODER.with_borrow_mut(|decoder| decoder.decompress(&mut output, frame));
    result.map(drop).map_err(get_error_name)
}

/// Returns the first line of `file` with its LF, up to 1 MiB. Reads as few bytes as possible.
pub fn read_first_line(file: impl Read) -> io::Result<Vec<u8>> {
    fn read_line(text: impl BufRead) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        text.take(limits::MIB as u64).read_until(b'\n', &mut line).map(|_| line)
    }
    let mut reader = BufReader::with_capacity(1024, file);
    if !has_zstd_magic(reader.fill_buf()?) {
        return read_line(reader);
    }
    DECODER.with_borrow_mut(|decoder| {
        decoder.reset(ResetDirective::SessionOnly).map_err(convert_zstd_error)?;
        read_line(BufReader::with_capacity(1024, zstd::Decoder::with_context(reader, decoder)))
    })
}

/// Writes frames as DSH does: independent, and each with a checksum.
pub struct Encoder(CCtx<'static>);

impl Encoder {
    pub fn new(level: i32) -> io::Result<Self> {
        let mut context = CCtx::create();
        context.set_parameter(CParameter::CompressionLevel(level)).map_err(convert_zstd_error)?;
        context.set_parameter(CParameter::ChecksumFlag(true)).map_err(convert_zstd_error)?;
        Ok(Self(context))
    }

    /// Compresses `text` into `frame`, replacing its contents.
    pub fn encode_frame(&mut self, text: &[u8], frame: &mut Vec<u8>) -> io::Result<()> {
        frame.clear();
        frame.reserve(zstd::zstd_safe::compress_bound(text.len()));
        self.0.compress2(frame, text).map(drop).map_err(convert_zstd_error)
    }
}

fn convert_zstd_error(code: usize) -> io::Error {
    io::Error::other(get_error_name(code))
}

//! Searches the bytes of any file, including its zstd and zlib streams.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    path::Path,
};

use flate2::read::ZlibDecoder;
use memchr::memmem;

use crate::{codec::frames::MAGIC, error::ignore_not_found, limits::MIB};

/// Whether `is_match` accepts a window of the raw bytes of `path`, or of any decodable part of a
/// zstd frame or a git object. It receives every window, and a match has at most `overlap_bytes`.
/// A file that no longer exists has no match.
pub fn search_file(
    path: &Path,
    overlap_bytes: usize,
    is_match: impl Fn(&[u8]) -> bool,
) -> io::Result<bool> {
    const ZLIB_FIRST_BYTE: u8 = 0x78;
    let Some(mut file) = ignore_not_found(File::open(path))? else { return Ok(false) };
    let (mut frame_offsets, mut is_zlib, mut is_found) = (Vec::new(), false, false);
    for_each_window(&file, overlap_bytes, |offset, bytes| {
        frame_offsets.extend(memmem::find_iter(bytes, &MAGIC).map(|index| offset + index as u64));
        is_zlib |= offset == 0 && bytes.first() == Some(&ZLIB_FIRST_BYTE);
        is_found |= is_match(bytes);
    })?;
    if is_zlib {
        file.rewind()?;
        // A decoding error means that the file only starts like a zlib stream.
        let _ = for_each_window(ZlibDecoder::new(&file), overlap_bytes, |_, text| {
            is_found |= is_match(text)
        });
    }
    let mut decoded_end_offset = 0;
    for frame_offset in frame_offsets {
        if frame_offset >= decoded_end_offset {
            file.seek(SeekFrom::Start(frame_offset))?;
            let mut decoder = zstd::Decoder::with_buffer(BufReader::new(&file))?.single_frame();
            let search_window = |_, text: &[u8]| is_found |= is_match(text);
            if for_each_window(&mut decoder, overlap_bytes, search_window).is_ok() {
                decoded_end_offset = decoder.finish().stream_position()?;
            }
        }
    }
    Ok(is_found)
}

/// Calls `visit` with the offset and bytes of each window of `stream`. Consecutive windows overlap
/// by `overlap_bytes`.
fn for_each_window(
    mut stream: impl Read,
    overlap_bytes: usize,
    mut visit: impl FnMut(u64, &[u8]),
) -> io::Result<()> {
    let (mut window, mut offset) = (Vec::new(), 0);
    loop {
        let read_result = stream.by_ref().take(MIB as u64).read_to_end(&mut window);
        visit(offset, &window);
        if read_result? < MIB {
            return Ok(());
        }
        offset += window.drain(..window.len().saturating_sub(overlap_bytes)).len() as u64;
    }
}

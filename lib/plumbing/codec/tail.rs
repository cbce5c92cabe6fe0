//! Reads the end of a log without decoding the preceding part.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
};

use super::frames::{self, Frame};

/// Calls `match_line` on the lines in the last `max_stored_bytes`, last first, until one matches.
pub fn find_last_line<T>(
    mut file: &File,
    is_compressed: bool,
    max_stored_bytes: u64,
    mut match_line: impl FnMut(&[u8]) -> Option<T>,
) -> io::Result<Option<T>> {
    let length = file.metadata()?.len();
    let mut stored_bytes = Vec::with_capacity(max_stored_bytes.min(length) as usize);
    file.seek(SeekFrom::Start(length.saturating_sub(max_stored_bytes)))?;
    file.take(max_stored_bytes).read_to_end(&mut stored_bytes)?;
    let mut search_lines =
        |text: &[u8]| text.rsplit(|&byte| byte == b'\n').find_map(&mut match_line);
    if !is_compressed {
        return Ok(search_lines(&stored_bytes));
    }
    let (mut end, mut text) = (stored_bytes.len(), Vec::new());
    for start in memchr::memmem::rfind_iter(&stored_bytes, &frames::MAGIC) {
        // The magic number can also occur inside a frame. A real frame ends where the next starts.
        if let Frame::Small { length, max_text_bytes: most_text, .. } =
            frames::inspect_frame(&stored_bytes[start..end])
            && start + length == end
        {
            text.clear();
            if frames::decode_frame(&stored_bytes[start..end], most_text, &mut text).is_err() {
                break;
            } else if let Some(result) = search_lines(&text) {
                return Ok(Some(result));
            }
            end = start;
        }
    }
    Ok(None)
}

//! Reads what remains of a damaged log: it skips over-long lines, and resumes after a bad frame.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
};

use memchr::memmem;

use super::{
    LogOffset, TailState,
    chunks::{self, Source},
    frames::MAGIC,
    parallel::CONTINUE,
};
use crate::{
    error::Result,
    limits::{MAX_LINE_BYTES, MIB},
};

pub struct RecoveredLine<'a> {
    /// The line without its LF, or `None` if it exceeds `MAX_LINE_BYTES`.
    pub bytes: Option<&'a [u8]>,
    /// Whether a frame before this line could not be decoded.
    pub follows_damage: bool,
}

/// Calls `visit` with each complete line of every frame of `file` that can be decoded.
pub fn read_recoverable_lines(
    file: &File,
    is_compressed: bool,
    mut visit: impl FnMut(RecoveredLine) -> Result<()> + Send,
) -> Result<()> {
    let end = LogOffset { file_offset: file.metadata()?.len(), text_offset: 0 };
    let mut next_offset = Some(0);
    while let Some(file_offset) = next_offset {
        let range = LogOffset { file_offset, text_offset: 0 }..end;
        let (mut line, mut is_too_long) = (Vec::new(), false);
        let source = Source::from_file_range(file, is_compressed, range)?;
        let layout = chunks::for_each_chunk(source, |_, text| {
            for part in text.split_inclusive(|&byte| byte == b'\n') {
                let content = part.trim_suffix(b"\n");
                is_too_long |= line.len() + content.len() > MAX_LINE_BYTES;
                line.extend_from_slice(if is_too_long { &[] } else { content });
                if content.len() < part.len() {
                    let bytes = (!std::mem::take(&mut is_too_long)).then_some(&line[..]);
                    visit(RecoveredLine { bytes, follows_damage: file_offset > 0 })?;
                    line.clear();
                }
            }
            CONTINUE
        })?;
        next_offset = match layout.tail_state {
            TailState::Damaged(_) => {
                find_frame_start(file, layout.end.file_offset.max(file_offset) + 1)?
            }
            _ => None,
        };
    }
    Ok(())
}

/// Returns the offset of the first zstd magic number at or after `offset`.
pub fn find_frame_start(mut file: &File, mut offset: u64) -> io::Result<Option<u64>> {
    const WINDOW_BYTES: usize = MIB / 16;
    let mut window = Vec::new();
    loop {
        window.clear();
        file.seek(SeekFrom::Start(offset))?;
        file.take(WINDOW_BYTES as u64).read_to_end(&mut window)?;
        if let Some(index) = memmem::find(&window, &MAGIC) {
            return Ok(Some(offset + index as u64));
        } else if window.len() < WINDOW_BYTES {
            return Ok(None);
        }
        offset += (WINDOW_BYTES - MAGIC.len()) as u64;
    }
}

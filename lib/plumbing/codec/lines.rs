//! A log's lines, borrowed from the decoded text, with their JSON scanned in parallel.

use std::ops::Range;

use memchr::{memchr, memchr_iter, memrchr};

use super::{
    Layout, Span, TailState,
    chunks::{self, Source},
    json::{self, Json, SyntaxError, Token},
    line_buffer::PartialLineBuffer,
    parallel::CONTINUE,
};
use crate::{
    error::{Result, fail},
    limits,
};

#[derive(Clone, Copy)]
pub struct Line<'a> {
    /// The line without its LF.
    pub bytes: &'a [u8],
    /// The line's span in the text, including its LF.
    pub span: Span,
    /// 1-based.
    pub line_number: u64,
    /// [`Json::MISSING`] if `needs_parsing` returned false for the line.
    pub json: Result<Json<'a>, SyntaxError>,
}

/// The tape index of a line's first token, or `None` if the line was not scanned.
type LineScanResult = Option<Result<usize, SyntaxError>>;

/// The lines that are entirely inside a chunk, limited to its first 65,536 lines and 4 MiB.
struct ScannedChunk {
    lines: Vec<(Range<usize>, LineScanResult)>,
    tape: Vec<Token>,
}

/// Calls `visit` with each complete line. Scans a line as JSON only if `needs_parsing` accepts it.
pub fn read_lines(
    source: Source,
    needs_parsing: &(dyn Fn(&[u8]) -> bool + Sync),
    visit: &mut (dyn FnMut(Line) -> Result<()> + Send),
) -> Result<Layout> {
    let is_lenient = source.is_lenient;
    let scan_if_needed = |line: &[u8], tape: &mut Vec<Token>| -> LineScanResult {
        let (line, first_token_index) = (normalize_line(line, is_lenient), tape.len());
        needs_parsing(line).then(|| json::scan_line(line, tape).map(|()| first_token_index))
    };
    let scan_chunk = |text: &[u8]| {
        let mut scanned_chunk = ScannedChunk { lines: Vec::with_capacity(512), tape: Vec::new() };
        let mut newline_offsets = memchr_iter(b'\n', text).take(1 << 16);
        let Some(mut start) = newline_offsets.next().map(|end| end + 1) else {
            return scanned_chunk;
        };
        for end in newline_offsets.take_while(|&end| end < 4 * limits::MIB) {
            scanned_chunk
                .lines
                .push((start..end, scan_if_needed(&text[start..end], &mut scanned_chunk.tape)));
            start = end + 1;
        }
        scanned_chunk
    };

    let (mut line_number, mut blank_line_count) = (0, 0);
    let mut emit_line = |raw_line: &[u8], end: u64, scan_result: LineScanResult, tape: &[Token]| {
        line_number += 1;
        let bytes = normalize_line(raw_line, is_lenient);
        blank_line_count =
            if is_lenient && bytes.trim_ascii().is_empty() { blank_line_count + 1 } else { 0 };
        let json = match scan_result {
            _ if blank_line_count > limits::MAX_INVALID_LINES => {
                fail!(
                    Limit,
                    "line {line_number} exceeds the limit of {} consecutive blank lines",
                    limits::MAX_INVALID_LINES
                )
            }
            _ if blank_line_count > 0 => return Ok(()),
            None => Ok(Json::MISSING),
            Some(Ok(first_token_index)) => Ok(Json::new(bytes, &tape[first_token_index..])),
            Some(Err(error @ SyntaxError::UnexpectedByte { .. })) => Err(error),
            Some(Err(error)) => fail!(Limit, "line {line_number} {error}"),
        };
        let span = Span { start: end - raw_line.len() as u64, end: end + 1 };
        visit(Line { bytes, span, line_number, json })
    };

    let mut partial_line = PartialLineBuffer::default();
    let mut tape = Vec::new();
    let mut layout =
        chunks::read_chunks(source, &scan_chunk, &mut |chunk_offset, text, scanned_chunk| {
            let mut scanned_lines = scanned_chunk.lines.into_iter();
            let mut start = 0;
            while let Some(length) = memchr(b'\n', &text[start..]) {
                partial_line.extend(&text[start..start + length])?;
                tape.clear();
                emit_line(
                    &partial_line,
                    chunk_offset + (start + length) as u64,
                    scan_if_needed(&partial_line, &mut tape),
                    &tape,
                )?;
                partial_line.clear();
                start += length + 1;
                for (line_range, scan_result) in &mut scanned_lines {
                    start = line_range.end + 1;
                    emit_line(
                        &text[line_range.clone()],
                        chunk_offset + line_range.end as u64,
                        scan_result,
                        &scanned_chunk.tape,
                    )?;
                }
            }
            partial_line.extend(&text[start..])?;
            CONTINUE
        })?;

    // Editors often omit the final LF. A truncated last line is invalid JSON and remains torn.
    let unterminated_state =
        if layout.is_compressed { TailState::Unterminated } else { TailState::Torn };
    if is_lenient && layout.tail_state == unterminated_state {
        let last_line = normalize_line(&partial_line, true);
        if last_line.trim_ascii().is_empty() || json::scan_line(last_line, &mut tape).is_ok() {
            emit_line(
                &partial_line,
                layout.end.text_offset,
                scan_if_needed(&partial_line, &mut tape),
                &tape,
            )?;
            layout.tail_state = TailState::Clean;
        }
    }
    Ok(layout)
}

/// Calls `visit` with batches of complete lines, including their LFs, without parsing them.
pub fn read_line_batches(
    source: Source,
    mut visit: impl FnMut(&[u8]) -> Result<()> + Send,
) -> Result<Layout> {
    let mut partial_line = PartialLineBuffer::default();
    let fold = |_, text: &[u8]| {
        let (complete_lines, remaining) =
            text.split_at(memrchr(b'\n', text).map_or_default(|last_newline| last_newline + 1));
        if !complete_lines.is_empty() {
            visit(&partial_line)?;
            partial_line.clear();
            visit(complete_lines)?;
        }
        partial_line.extend(remaining)?;
        CONTINUE
    };
    chunks::for_each_chunk(source, fold)
}

fn normalize_line(line: &[u8], is_lenient: bool) -> &[u8] {
    if !is_lenient {
        return line;
    }
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    line.trim_suffix(b"\r")
}

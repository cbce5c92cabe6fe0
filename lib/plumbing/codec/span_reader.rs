//! Reads individual lines of a log with a known layout, decoding only their frames.

use std::{
    collections::HashMap,
    fs::File,
    io::{Read, Seek, SeekFrom, Write},
    ops::ControlFlow,
};

use tempfile::SpooledTempFile;

use super::{
    Layout, Span,
    chunks::{self, Source},
    parallel::CONTINUE,
};
use crate::{
    error::{Result, fail},
    limits::MIB,
};

/// Calls `visit` with the index and the line, without its LF, of each of `spans`, in that order.
pub fn read_spans(
    file: &File,
    layout: &Layout,
    spans: &[Span],
    visit: &mut (dyn FnMut(usize, &[u8]) -> Result<()> + Send),
) -> Result<()> {
    // Spans in file order are streamed. Out-of-order spans are read first and spooled.
    let mut streamed_indices = Vec::new();
    let mut spooled_spans = Vec::new();
    let mut min_start = u64::MAX;
    for (index, span) in spans.iter().enumerate().rev() {
        if span.start < min_start {
            min_start = span.start;
            streamed_indices.push(index);
        } else {
            spooled_spans.push(*span);
        }
    }
    streamed_indices.reverse();
    spooled_spans.sort();
    spooled_spans.dedup();

    let mut spool = SpooledTempFile::new(16 * MIB);
    let mut spool_ranges = HashMap::new();
    read_sorted_spans(file, layout, &spooled_spans, &mut |index, line| {
        spool_ranges.insert(spooled_spans[index].start, (spool.stream_position()?, line.len()));
        Ok(spool.write_all(line)?)
    })?;

    let streamed_spans: Vec<_> = streamed_indices.iter().map(|&index| spans[index]).collect();
    let (mut next_index, mut spooled_line) = (0, Vec::new());
    read_sorted_spans(file, layout, &streamed_spans, &mut |index, line| {
        for spooled_index in next_index..streamed_indices[index] {
            let (spool_offset, length) = spool_ranges[&spans[spooled_index].start];
            spooled_line.resize(length, 0);
            spool.seek(SeekFrom::Start(spool_offset))?;
            spool.read_exact(&mut spooled_line)?;
            visit(spooled_index, &spooled_line)?;
        }
        next_index = streamed_indices[index] + 1;
        visit(streamed_indices[index], line)
    })
}

fn read_sorted_spans(
    file: &File,
    layout: &Layout,
    spans: &[Span],
    visit: &mut (dyn FnMut(usize, &[u8]) -> Result<()> + Send),
) -> Result<()> {
    const MIN_SEEK_BYTES: u64 = 16 << 10;
    let (mut next_index, mut line) = (0, Vec::new());
    while next_index < spans.len() {
        let mut range = layout.get_enclosing_range(spans[next_index]);
        let mut end_index = next_index + 1;
        while let Some(next_range) =
            spans.get(end_index).map(|&span| layout.get_enclosing_range(span))
            && next_range.start.file_offset < range.end.file_offset + MIN_SEEK_BYTES
        {
            range.end = next_range.end;
            end_index += 1;
        }
        let fold = |chunk_offset: u64, text: &[u8]| {
            let clamp_to_chunk =
                |offset: u64| offset.saturating_sub(chunk_offset).min(text.len() as u64) as usize;
            for span in &spans[next_index..end_index] {
                line.extend_from_slice(
                    &text[clamp_to_chunk(span.start)..clamp_to_chunk(span.end - 1)],
                );
                if span.end > chunk_offset + text.len() as u64 {
                    return CONTINUE;
                }
                visit(next_index, &line)?;
                line.clear();
                next_index += 1;
            }
            Ok(ControlFlow::Break(()))
        };
        chunks::for_each_chunk(Source::from_file_range(file, layout.is_compressed, range)?, fold)?;
        if next_index < end_index {
            fail!(Failed, "the log changed while it was being read; try again");
        }
    }
    Ok(())
}

//! Copies a log and applies splices to its text. Unaffected frames are copied without re-encoding.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
};

use super::{
    Layout, LogOffset, Span, TailState,
    chunks::{self, Source},
    parallel::CONTINUE,
    splices::{Splice, Splices},
    writer::Writer,
};
use crate::error::{Result, fail};

/// Copies the decodable part of `source_file` to `target_file`, applying `splices` and repairing a
/// torn tail. Returns the layout of the copy.
pub fn copy_with_splices(
    source_file: &File,
    layout: &Layout,
    splices: &mut Splices,
    target_file: &File,
) -> Result<Layout> {
    let torn_range = layout.find_torn_write_start().map(|torn_start| torn_start..layout.end);
    let partial_line = Span { start: layout.complete_lines_end, end: layout.end.text_offset };
    let mut sorted_splices = splices.list_sorted();
    sorted_splices.extend(torn_range.is_some().then_some(Splice::new_deletion(partial_line)));
    // A torn frame may decode to no text, so a lookup by span would miss it.
    let get_affected_range = |splice: &Splice| match &torn_range {
        Some(torn_range) if splice.old_span == partial_line => {
            layout.get_enclosing_range(partial_line).start.min(torn_range.start)..torn_range.end
        }
        _ => layout.get_enclosing_range(splice.old_span),
    };
    let mut copier = LogCopier {
        source_file,
        source_layout: layout,
        target_file,
        writer: Writer::new(target_file, layout.is_compressed),
        target_layout: Layout { is_compressed: layout.is_compressed, ..Layout::default() },
    };
    let (mut remaining, mut copied_until) = (&sorted_splices[..], LogOffset::default());
    while let Some(first_splice) = remaining.first() {
        let (mut range, mut splice_count) = (get_affected_range(first_splice), 1);
        while let Some(next_range) = remaining.get(splice_count).map(get_affected_range)
            && next_range.start < range.end
        {
            range.end = next_range.end;
            splice_count += 1;
        }
        copier.copy_range(copied_until..range.start)?;
        copied_until = range.end;
        copier.reencode_range(range, &remaining[..splice_count], splices)?;
        remaining = &remaining[splice_count..];
    }
    copier.copy_range(copied_until..layout.end)?;
    Ok(Layout { complete_lines_end: copier.target_layout.end.text_offset, ..copier.target_layout })
}

struct LogCopier<'a> {
    source_file: &'a File,
    source_layout: &'a Layout,
    target_file: &'a File,
    writer: Writer<'a>,
    /// The layout of the output written so far.
    target_layout: Layout,
}

impl LogCopier<'_> {
    fn copy_range(&mut self, range: Range<LogOffset>) -> Result<()> {
        let length = range.end.file_offset - range.start.file_offset;
        let end = self.target_layout.end;
        self.source_file.seek(SeekFrom::Start(range.start.file_offset))?;
        if io::copy(&mut self.source_file.take(length), &mut self.target_file)? < length {
            fail!(Failed, "the log shrank while it was being copied");
        }
        let map_offset = |offset: &LogOffset| LogOffset {
            file_offset: end.file_offset + offset.file_offset - range.start.file_offset,
            text_offset: end.text_offset + offset.text_offset - range.start.text_offset,
        };
        let find_frame_index = |offset: LogOffset| {
            self.source_layout
                .frame_offsets
                .partition_point(|frame| frame.file_offset < offset.file_offset)
        };
        let copied_frames = &self.source_layout.frame_offsets
            [find_frame_index(range.start)..find_frame_index(range.end)];
        self.target_layout.frame_offsets.extend(copied_frames.iter().map(map_offset));
        self.target_layout.end = map_offset(&range.end);
        Ok(())
    }

    fn reencode_range(
        &mut self,
        range: Range<LogOffset>,
        mut pending_splices: &[Splice],
        splices: &mut Splices,
    ) -> Result<()> {
        let mut consumed_offset = range.start.text_offset;
        let old_end = range.end.text_offset;
        let writer = &mut self.writer;
        let expected_end = pending_splices
            .iter()
            .fold(self.target_layout.end.text_offset + old_end - consumed_offset, |end, splice| {
                end + splice.new_span.get_length() - splice.old_span.get_length()
            });
        writer.is_at_header = self.target_layout.end.text_offset == 0;
        let fold = |chunk_offset: u64, text: &[u8]| {
            let clamp_to_chunk =
                |offset: u64| offset.saturating_sub(chunk_offset).min(text.len() as u64) as usize;
            while let Some((&splice, later_splices)) = pending_splices.split_first()
                && splice.old_span.start <= chunk_offset + text.len() as u64
            {
                writer.write_all(
                    &text[clamp_to_chunk(consumed_offset)..clamp_to_chunk(splice.old_span.start)],
                )?;
                io::copy(&mut splices.read_replacement(splice)?, writer)?;
                (consumed_offset, pending_splices) = (splice.old_span.end, later_splices);
            }
            writer.write_all(&text[clamp_to_chunk(consumed_offset)..])?;
            CONTINUE
        };
        let source =
            Source::from_file_range(self.source_file, self.source_layout.is_compressed, range)?;
        if chunks::for_each_chunk(source, fold)?.end.text_offset != old_end {
            fail!(Failed, "the log changed while it was being copied");
        }
        // An insertion into a plain file has an empty range, which yields no chunk.
        for &splice in pending_splices {
            io::copy(&mut splices.read_replacement(splice)?, &mut self.writer)?;
        }
        self.writer.flush()?;
        self.verify_written_range(LogOffset {
            file_offset: self.target_file.metadata()?.len(),
            text_offset: expected_end,
        })
    }

    /// Verifies that the bytes just written decode and end at `end`.
    fn verify_written_range(&mut self, end: LogOffset) -> Result<()> {
        let source = Source::from_file_range(
            self.target_file,
            self.target_layout.is_compressed,
            self.target_layout.end..end,
        )?;
        let decoded_layout = chunks::for_each_chunk(source, |_, _| CONTINUE)?;
        if decoded_layout.end != end || decoded_layout.tail_state == TailState::Torn {
            fail!(Failed, "the copy does not read back as written; the log is unchanged");
        }
        self.target_layout.frame_offsets.extend(decoded_layout.frame_offsets);
        self.target_layout.end = end;
        Ok(self.target_file.seek(SeekFrom::End(0)).map(drop)?)
    }
}

//! What a listing needs to know about a log, and only a complete read can tell.

use std::{
    collections::BTreeSet,
    fs::{File, Metadata},
    io::{self, Read, Seek, SeekFrom},
    time::UNIX_EPOCH,
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    codec::{Layout, LogOffset, Span, TailState, chunks::Source},
    error::Result,
    events::{
        Event, Header, Kind, ParseDepth, ParsedLine, SurfaceOp,
        reader::{self, Fold},
    },
    home::external_files::find_attachment_hashes,
};

/// Contains no text of the log, so that an erase need not find its copies.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct LogSummary {
    pub stamp: FileStamp,
    /// Set if the log was valid up to its last byte, so that appended bytes can be read alone.
    checkpoint: Option<Checkpoint>,
    pub title: Option<TitleLocation>,
    /// Whether the title derives from hidden text. `None` until it is first needed.
    pub is_title_hidden: Option<bool>,
    /// Whether any event replaces messages, as a tombstone does.
    pub has_replacement: bool,
    /// Whether it has a turn, a message, queued input, or a part that cannot be read.
    pub has_content: bool,
    /// See `get_attachment_key`.
    pub attachment_keys: BTreeSet<u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FileStamp {
    pub bytes: u64,
    modified_ns: Option<u64>,
    /// Changes when an edit replaces the file.
    created_ns: Option<u64>,
}

impl FileStamp {
    pub fn from_metadata(metadata: &Metadata) -> Self {
        let [modified_ns, created_ns] = [metadata.modified(), metadata.created()]
            .map(|time| Some(time.ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos() as u64));
        Self { bytes: metadata.len(), modified_ns, created_ns }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Checkpoint {
    is_compressed: bool,
    file_offset: u64,
    text_offset: u64,
    /// The digest of the bytes just before `file_offset`, which end with a frame's checksum.
    tail_digest: u64,
}

/// The line of the latest title event.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct TitleLocation {
    pub seq: u64,
    is_compressed: bool,
    /// The start of its frame, or of the line itself in a plain file.
    file_offset: u64,
    /// The length of the text between `file_offset` and the line.
    skipped_bytes: u64,
    line_bytes: u64,
}

impl TitleLocation {
    fn new(seq: u64, span: Span, layout: &Layout) -> Self {
        let start = layout.get_enclosing_range(span).start;
        Self {
            seq,
            is_compressed: layout.is_compressed,
            file_offset: start.file_offset,
            skipped_bytes: span.start - start.text_offset,
            line_bytes: span.get_length() - 1,
        }
    }

    /// Decodes `file`, a log of format `version`, only from the title's frame to the title.
    pub fn read_title(&self, mut file: &File, version: u64) -> Option<String> {
        file.seek(SeekFrom::Start(self.file_offset)).ok()?;
        let mut text: Box<dyn Read> = match self.is_compressed {
            true => Box::new(zstd::Decoder::with_buffer(io::BufReader::new(file)).ok()?),
            false => Box::new(file),
        };
        let mut line = Vec::new();
        io::copy(&mut text.by_ref().take(self.skipped_bytes), &mut io::sink()).ok()?;
        text.take(self.line_bytes).read_to_end(&mut line).ok()?;
        let get_title = |event: &Event| {
            event.data.get("title").get_string().filter(|_| event.kind == Kind::Title)
        };
        Event::parse_and_visit(&line, Span::default(), version, get_title).ok()?
    }
}

/// Returns the first 64 bits of the hexadecimal `hash`.
pub(super) fn get_attachment_key(hash: &str) -> u64 {
    u64::from_str_radix(&hash[..16], 16).expect("an attachment hash has 64 hexadecimal digits")
}

/// Returns a digest that is the same in every process and release.
pub(super) fn compute_digest(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*Sha256::digest(bytes).first_chunk().expect("SHA-256 has 32 bytes"))
}

fn read_tail_digest(mut file: &File, end_offset: u64) -> io::Result<u64> {
    let (start_offset, mut bytes) = (end_offset.saturating_sub(256), Vec::new());
    file.seek(SeekFrom::Start(start_offset))?;
    file.take(end_offset - start_offset).read_to_end(&mut bytes)?;
    Ok(compute_digest(&bytes))
}

impl LogSummary {
    /// Summarizes `file`, and returns the number of stored bytes that it read. If the file has only
    /// grown since `previous`, it reads just the new bytes.
    pub fn read_from_file(
        file: &File,
        header: &Header,
        previous: Option<Self>,
    ) -> Result<(Self, u64)> {
        let stamp = FileStamp::from_metadata(&file.metadata()?);
        let find_checkpoint = |previous: Self| {
            let checkpoint = previous.checkpoint?;
            let is_extension = stamp.created_ns.is_some()
                && stamp.created_ns == previous.stamp.created_ns
                && stamp.bytes > checkpoint.file_offset
                && read_tail_digest(file, checkpoint.file_offset).ok()? == checkpoint.tail_digest;
            is_extension.then_some((previous, checkpoint))
        };
        let create_fold = |summary| SummaryFold { summary, title_event: None };
        let (result, start_offset) = match previous.and_then(find_checkpoint) {
            Some((summary, Checkpoint { is_compressed, file_offset, text_offset, .. })) => {
                let end = LogOffset { file_offset: stamp.bytes, text_offset };
                let range = LogOffset { file_offset, text_offset }..end;
                let source = Source::from_file_range(file, is_compressed, range)?;
                let fold = create_fold(summary);
                (
                    reader::resume_log(source, ParseDepth::Outline, header.clone(), fold)?,
                    file_offset,
                )
            }
            None => {
                let source = Source::from_stored_file(file)?;
                let start_fold = |_| Ok(create_fold(Self::default()));
                (reader::read_log(source, ParseDepth::Outline, start_fold)?, 0)
            }
        };
        let (SummaryFold { mut summary, title_event }, layout) = (result.fold, result.layout);
        if let Some((seq, span)) = title_event {
            summary.title = Some(TitleLocation::new(seq, span, &layout));
        }
        let is_valid = layout.tail_state == TailState::Clean && result.invalid_line_error.is_none();
        let LogOffset { file_offset, text_offset } = layout.end;
        let tail_digest = read_tail_digest(file, file_offset)?;
        let is_compressed = layout.is_compressed;
        summary.checkpoint =
            is_valid.then_some(Checkpoint { is_compressed, file_offset, text_offset, tail_digest });
        summary.has_content |= !is_valid;
        (summary.stamp, summary.is_title_hidden) = (stamp, None);
        Ok((summary, file_offset.saturating_sub(start_offset)))
    }
}

struct SummaryFold {
    summary: LogSummary,
    /// The seq and span of the latest title event in this read.
    title_event: Option<(u64, Span)>,
}

impl Fold for SummaryFold {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        let (line, summary) = (parsed_line.get_line(), &mut self.summary);
        let hashes = find_attachment_hashes(line.bytes);
        summary.attachment_keys.extend(hashes.map(|hash| get_attachment_key(&hash)));
        if let Some(event) = parsed_line.get_event() {
            summary.has_replacement |= matches!(event.surface_op, Some(SurfaceOp::Replace { .. }));
            match event.kind {
                Kind::Title => self.title_event = Some((event.seq, line.span)),
                Kind::TurnStart | Kind::Message(_) | Kind::Inbox => summary.has_content = true,
                _ => {}
            }
        }
        Ok(())
    }
}

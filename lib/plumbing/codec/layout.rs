//! The mapping between a log's text and its file, and the state of the file's tail.

use std::ops::Range;

/// A byte range of the decoded text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    pub fn get_length(self) -> u64 {
        self.end - self.start
    }
}

/// A position in a log, as byte offsets into the stored file and into the decoded text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogOffset {
    pub file_offset: u64,
    pub text_offset: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum TailState {
    #[default]
    Clean,
    /// An interrupted write: the last frame, or the last line of a plain file, is incomplete.
    Torn,
    /// The frames are complete, but the last line has no LF.
    Unterminated,
    /// Only zero bytes follow the last frame.
    TrailingZeros,
    /// The remaining bytes cannot be decoded, for the given reason.
    Damaged(String),
}

#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub is_compressed: bool,
    /// The start of each frame, including a torn one.
    pub frame_offsets: Vec<LogOffset>,
    /// The end of the decodable part of the file.
    pub end: LogOffset,
    /// The text offset just after the last LF.
    pub complete_lines_end: u64,
    pub tail_state: TailState,
}

impl Layout {
    /// Returns the range of the frames that contain `span`, or `span` itself for a plain file.
    pub fn get_enclosing_range(&self, span: Span) -> Range<LogOffset> {
        if !self.is_compressed {
            let to_log_offset = |offset| LogOffset { file_offset: offset, text_offset: offset };
            return to_log_offset(span.start)..to_log_offset(span.end);
        }
        let first_index =
            self.frame_offsets.partition_point(|frame| frame.text_offset <= span.start).max(1) - 1;
        let end_index = self
            .frame_offsets
            .partition_point(|frame| frame.text_offset < span.end)
            .max(first_index + 1);
        let get_frame_offset = |index| self.frame_offsets.get(index).copied().unwrap_or(self.end);
        get_frame_offset(first_index)..get_frame_offset(end_index)
    }

    /// Returns the start of the interrupted write, if the tail is torn.
    pub fn find_torn_write_start(&self) -> Option<LogOffset> {
        let plain_offset = LogOffset {
            file_offset: self.complete_lines_end,
            text_offset: self.complete_lines_end,
        };
        (self.tail_state == TailState::Torn)
            .then(|| self.frame_offsets.last().copied().unwrap_or(plain_offset))
    }

    /// Describes the error at the end of the file, or returns `None` if the tail is clean.
    pub fn describe_tail_error(&self) -> Option<String> {
        let offset = self.find_torn_write_start().unwrap_or(self.end).file_offset;
        Some(match &self.tail_state {
            TailState::Clean => return None,
            TailState::Torn => format!("the write at byte {offset} is unfinished"),
            TailState::Unterminated => "the last line has no line feed".into(),
            TailState::TrailingZeros => {
                format!("zero bytes follow the last frame, from byte {offset}")
            }
            TailState::Damaged(reason) => {
                format!("the frame at byte {offset} is damaged: {reason}")
            }
        })
    }
}

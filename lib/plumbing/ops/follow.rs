//! Follows a growing log. Each event is emitted once, even if an edit replaces the file or DSH
//! repairs its tail.

use std::{
    fs::{self, File, Metadata},
    thread,
    time::{Duration, SystemTime},
};

use crate::{
    codec::{Layout, LogOffset, TailState, chunks::Source},
    error::Result,
    events::{
        Header, ParseDepth, ParsedLine,
        reader::{self, Fold, FoldResult},
    },
    fs::platform,
    home::Session,
};

#[derive(PartialEq)]
struct FileState {
    identity: Option<(u64, u64)>,
    length: u64,
    modified: Option<SystemTime>,
}

impl From<Metadata> for FileState {
    fn from(metadata: Metadata) -> Self {
        let identity = platform::get_file_identity(&metadata);
        Self { identity, length: metadata.len(), modified: metadata.modified().ok() }
    }
}

/// Keeps `file` open so that its identity is not reused. Returns `None` on Windows, where no
/// identity is available and an open handle can prevent replacing the file.
fn pin_file(file: File, state: &FileState) -> Option<File> {
    state.identity.and(Some(file))
}

/// Runs until stdout is closed (returns `None`) or the log is corrupt (returns its layout).
pub(crate) fn follow_log<F: Fold>(
    session: &Session,
    depth: ParseDepth,
    create_fold: impl Fn(Header) -> Result<F> + Sync,
    on_caught_up: impl Fn() -> Result<()>,
) -> Result<Option<Layout>> {
    let file = File::open(&session.log_path)?;
    let mut previous_state = FileState::from(file.metadata()?);
    let create_fold = |header| create_fold(header).map(|fold| NewEventFilter { fold, next_seq: 0 });
    let mut result = reader::read_log(Source::from_stored_file(&file)?, depth, create_fold)?;
    let mut _pinned_file = pin_file(file, &previous_state);
    loop {
        let FoldResult { header, fold, layout, .. } = result;
        if !matches!(
            layout.tail_state,
            TailState::Clean | TailState::Torn | TailState::Unterminated
        ) {
            return Ok(Some(layout));
        }
        on_caught_up()?;
        while previous_state == fs::metadata(&session.log_path)?.into() {
            if platform::is_stdout_closed() {
                return Ok(None);
            }
            thread::sleep(Duration::from_millis(100));
        }
        let file = File::open(&session.log_path)?;
        let current_state = FileState::from(file.metadata()?);
        let is_append = current_state.identity.is_some()
            && current_state.identity == previous_state.identity
            && layout.tail_state == TailState::Clean
            && layout.end.file_offset <= current_state.length;
        let start = if is_append { layout.end } else { LogOffset::default() };
        let unread_range =
            start..LogOffset { file_offset: current_state.length, text_offset: u64::MAX };
        result = reader::resume_log(
            Source::from_file_range(&file, layout.is_compressed, unread_range)?,
            depth,
            header,
            fold,
        )?;
        (_pinned_file, previous_state) = (pin_file(file, &current_state), current_state);
    }
}

/// Forwards to `fold` only the events with a seq of at least `next_seq`.
struct NewEventFilter<F> {
    fold: F,
    next_seq: u64,
}

impl<F: Fold> Fold for NewEventFilter<F> {
    fn visit_line(&mut self, row: ParsedLine) -> Result<()> {
        match row {
            ParsedLine::Event(event) if event.seq >= self.next_seq => {
                self.next_seq = event.next_seq;
                self.fold.visit_line(row)
            }
            _ => Ok(()),
        }
    }
}

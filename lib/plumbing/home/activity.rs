//! What the end of a log tells: the time of its last conversation event, which edits preserve,
//! unlike the file's mtime, and whether its cached title is current.

use std::{fs::File, io::Read};

use super::{Session, cache::CachedTitle, session::SessionContext};
use crate::{
    codec::{Span, frames, tail},
    error::Result,
    events::{Event, Header, Kind, ParseDepth, ParsedLine, reader::Fold},
};

/// Returns the time of the last conversation event, or else the creation time, in Unix ms.
pub fn read_last_activity_time(session: &Session, header: &Header) -> Result<i64> {
    scan_tail(session, header, &mut |_| ())
}

/// Like `read_last_activity_time`, and also returns the latest title if the events that it reads
/// determine it: one of them sets it, or they reach back to the seq of `cached_title`. The title is
/// `Some(None)` for a session that is known to have none.
pub fn read_activity_and_title(
    session: &Session,
    header: &Header,
    mut cached_title: Option<CachedTitle>,
) -> Result<(i64, Option<Option<String>>)> {
    let mut title = None;
    let activity_time = scan_tail(session, header, &mut |event| {
        let is_cached = |cached: &mut CachedTitle| {
            cached.seq < event.next_seq && event.seq <= cached.seq.saturating_add(1)
        };
        if title.is_none() && event.kind == Kind::Title {
            title = Some(event.data.get("title").get_string());
        } else if title.is_none() {
            title = cached_title.take_if(is_cached).map(|cached| cached.title);
        }
    })?;
    Ok((activity_time, title))
}

/// Returns the last activity time. Calls `visit` with consecutive events from the last one backward,
/// and may restart at the last one.
fn scan_tail(session: &Session, header: &Header, visit: &mut dyn FnMut(&Event)) -> Result<i64> {
    let mut parse_activity_time = |line: &[u8]| {
        let get_event_time = |event: &Event| {
            visit(event);
            event.time.filter(|_| event.is_conversation_event())
        };
        Event::parse_and_visit(line, Span::default(), header.version, get_event_time).ok()?
    };
    let mut file = File::open(&session.log_path).with_session_context(session)?;
    let mut magic_bytes = [0; 4];
    let is_compressed =
        file.read_exact(&mut magic_bytes).is_ok() && frames::has_zstd_magic(&magic_bytes);
    for max_tail_bytes in [4 << 10, 64 << 10, 2 << 20] {
        if let Some(time) =
            tail::find_last_line(&file, is_compressed, max_tail_bytes, &mut parse_activity_time)
                .with_session_context(session)?
        {
            return Ok(time.max(header.created_at as i64));
        }
    }
    let create_fold = |header: Header| LastActivity(header.created_at as i64);
    session.fold_log(ParseDepth::Envelopes, create_fold).map(|last_activity| last_activity.0)
}

struct LastActivity(i64);

impl Fold for LastActivity {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        if let ParsedLine::Event(event) = parsed_line
            && event.is_conversation_event()
        {
            self.0 = self.0.max(event.time.unwrap_or(0));
        }
        Ok(())
    }
}

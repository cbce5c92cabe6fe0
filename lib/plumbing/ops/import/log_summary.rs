//! Compares two copies of a session, either of which may have been edited in place or migrated.

use std::{
    collections::HashMap,
    fs::File,
    hash::{DefaultHasher, Hasher},
};

use memchr::memmem;

use crate::{
    codec::{TailState, chunks::Source},
    error::Result,
    events::{
        Event, Header, Kind, ParseDepth, ParsedLine, Role, SurfaceOp,
        reader::{self, Fold},
    },
    home::{Session, session::SessionContext},
    model::{catalog::Catalog, secret_matcher::REDACTION_MARKER},
};

/// How a source log relates to a log in the home.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Relation {
    Missing,
    /// The home has all of its messages.
    Contained,
    /// It continues the home's log, from this seq.
    Extension(u64),
    Diverged,
}

/// What an event keeps through an erase or a retire. Undoing a hide changes `is_replacement`.
#[derive(PartialEq)]
struct EventKey {
    seq: u64,
    time: i64,
    is_replacement: bool,
}

struct MessageKey {
    time: i64,
    /// `None` if text was erased from the message.
    text_digest: Option<u64>,
}

/// The number of redaction markers in the events of each timestamp that has any.
#[derive(Clone, Default)]
pub(super) struct Erasures {
    version: u64,
    marker_counts: HashMap<i64, usize>,
}

impl Erasures {
    pub fn is_empty(&self) -> bool {
        self.marker_counts.is_empty()
    }
}

pub(super) struct LogSummary {
    pub catalog: Catalog,
    pub erasures: Erasures,
    /// Why the log cannot be read to its end.
    pub read_error: Option<String>,
    event_keys: Vec<EventKey>,
    /// The prompts, injected messages and replies, which a migration keeps.
    message_keys: Vec<MessageKey>,
    next_seq: u64,
}

impl Fold for LogSummary {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        let Some(event) = parsed_line.get_event() else { return Ok(()) };
        let (seq, time) = (event.seq, event.time.unwrap_or(0));
        let is_replacement = matches!(event.surface_op, Some(SurfaceOp::Replace { .. }));
        self.event_keys.push(EventKey { seq, time, is_replacement });
        self.next_seq = event.next_seq;
        let marker_count = memmem::find_iter(event.line.bytes, REDACTION_MARKER).count();
        if marker_count > 0 {
            *self.erasures.marker_counts.entry(time).or_default() += marker_count;
        }
        if matches!(event.kind, Kind::Message(Role::User | Role::Assistant))
            && event.surface_op == Some(SurfaceOp::Append)
        {
            let text_digest = (marker_count == 0).then(|| compute_text_digest(event));
            self.message_keys.push(MessageKey { time, text_digest });
        }
        self.catalog.visit_line(parsed_line)
    }
}

fn compute_text_digest(event: &Event) -> u64 {
    let mut hasher = DefaultHasher::new();
    for block in event.get_message().get("content").iter_items() {
        hasher.write(&block.get("text").get_string_bytes());
    }
    hasher.finish()
}

impl LogSummary {
    pub fn read_from_log(session: &Session) -> Result<Self> {
        let create_summary = |header: Header| {
            let (read_error, event_keys, message_keys, next_seq) = Default::default();
            let erasures = Erasures { version: header.version, ..Erasures::default() };
            let catalog = Catalog::new(header);
            Ok(Self { catalog, erasures, read_error, event_keys, message_keys, next_seq })
        };
        let read_log = || {
            let file = File::open(&session.log_path)?;
            reader::read_log(Source::from_stored_file(&file)?, ParseDepth::Full, create_summary)
        };
        let result = read_log().with_session_context(session)?;
        let is_damaged = matches!(result.layout.tail_state, TailState::Damaged(_));
        let read_error = result.layout.describe_tail_error().filter(|_| is_damaged);
        Ok(Self { read_error, ..result.fold })
    }

    /// Returns how this source log relates to `local`.
    pub fn compare_with(&self, local: &Self) -> Relation {
        let (header, local_header) = (&self.catalog.header, &local.catalog.header);
        let is_same_format = header.version == local_header.version;
        let is_same_message = |(left, right): (&MessageKey, &MessageKey)| {
            (left.time == right.time || !is_same_format)
                && left.text_digest.zip(right.text_digest).is_none_or(|(left, right)| left == right)
        };
        if header.created_at != local_header.created_at
            || !self.message_keys.iter().zip(&local.message_keys).all(is_same_message)
        {
            return Relation::Diverged;
        }
        let has_new_messages = self.message_keys.len() > local.message_keys.len();
        let is_extension = is_same_format
            && local.read_error.is_none()
            && self.event_keys.len() > local.event_keys.len()
            && self.event_keys.starts_with(&local.event_keys);
        if is_extension && (has_new_messages || !self.has_erased_text(&local.erasures)) {
            Relation::Extension(local.next_seq)
        } else if has_new_messages {
            Relation::Diverged
        } else {
            Relation::Contained
        }
    }

    /// Like `has_erased_text`, for a squashed copy, which keeps only the messages.
    pub fn has_erased_message(&self, erasures: &Erasures) -> bool {
        (self.message_keys.iter())
            .any(|key| key.text_digest.is_some() && erasures.marker_counts.contains_key(&key.time))
    }

    /// Whether this log still has text that `erasures` removed from another copy of its events.
    pub fn has_erased_text(&self, erasures: &Erasures) -> bool {
        // A migration merges events, which changes the counts.
        let max_count = if self.erasures.version == erasures.version { usize::MAX } else { 1 };
        let count_markers = |erasures: &Erasures, time| {
            erasures.marker_counts.get(&time).map_or(0, |&count| count.min(max_count))
        };
        (self.event_keys.iter())
            .any(|key| count_markers(&self.erasures, key.time) < count_markers(erasures, key.time))
    }
}

//! What is needed to compare two copies of a log, without their text.

use std::{
    fs::{self, File},
    hash::BuildHasher,
    path::Path,
};

use foldhash::fast::FixedState;
use memchr::memmem;

use crate::{
    codec::{Span, TailState, chunks::Source},
    error::Result,
    events::{
        Kind, ParseDepth, ParsedLine, Role, SurfaceOp,
        reader::{self, Fold},
    },
    model::{History, replacement::ReplacementKind, secret_matcher::REDACTION_MARKER},
    validation::{Checker, Code, Finding},
};

pub(super) struct EventKey {
    pub seq: u64,
    pub time: Option<i64>,
    pub kind: Kind,
    pub span: Span,
    /// The digest of the seq, the time and the type, which no erasure changes.
    pub envelope_digest: u64,
    pub line_digest: u64,
    pub has_redaction_marker: bool,
    /// Whether it is part of a tombstone or a compaction.
    pub is_replacement: bool,
}

/// A message that adds to the conversation.
pub(super) struct MessageKey {
    pub seq: u64,
    id_digest: u64,
    content_digest: u64,
    pub has_redaction_marker: bool,
    pub is_erased: bool,
}

struct OutlineFold {
    checker: Checker,
    events: Vec<EventKey>,
    messages: Vec<MessageKey>,
}

impl Fold for OutlineFold {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        let event = parsed_line.get_event();
        self.checker.visit_line(parsed_line)?;
        let Some(event) = event else { return Ok(()) };
        let (seq, hasher) = (event.seq, FixedState::default());
        let has_marker = |bytes| memmem::find(bytes, REDACTION_MARKER.as_bytes()).is_some();
        self.events.push(EventKey {
            seq,
            time: event.time,
            kind: event.kind,
            span: event.line.span,
            envelope_digest: hasher.hash_one((seq, event.time, &event.event_type)),
            line_digest: event.json.compute_digest(&[]),
            has_redaction_marker: has_marker(event.line.bytes),
            is_replacement: event.kind == Kind::Prune
                || matches!(event.surface_op, Some(SurfaceOp::Replace { .. })),
        });
        let surface = &self.checker.history.surface;
        let is_conversation = || {
            surface.find_by_seq(seq).is_none_or(|id| {
                matches!(surface[id].get_replacement_kind(), None | Some(ReplacementKind::Edit))
            })
        };
        if matches!(event.kind, Kind::Message(role) if role != Role::System) && is_conversation() {
            let (message, is_erased) = (event.get_message(), event.data.get("erased").is_true());
            self.messages.push(MessageKey {
                seq,
                id_digest: message.get("id").compute_digest(&[]),
                content_digest: message.get("content").compute_digest(&[]),
                has_redaction_marker: is_erased || has_marker(message.get_raw_bytes()),
                is_erased,
            });
        }
        Ok(())
    }
}

pub(super) struct LogOutline {
    pub history: History,
    pub events: Vec<EventKey>,
    pub messages: Vec<MessageKey>,
    /// Why the file may contain messages that `messages` lacks.
    pub read_error: Option<String>,
    /// Why DSH would not load the log.
    pub damage: Option<String>,
}

impl LogOutline {
    pub fn read(path: &Path) -> Result<Self> {
        let result = reader::read_log(
            Source::from_stored_file(&File::open(path)?)?,
            ParseDepth::Full,
            |header| {
                Ok(OutlineFold { checker: Checker::new(header), events: vec![], messages: vec![] })
            },
        )?;
        let OutlineFold { checker, events, messages } = result.fold;
        let findings = checker.list_findings(&result.layout);
        let find_message = |predicate: fn(&Finding) -> bool| {
            findings
                .iter()
                .find(|finding| predicate(finding))
                .map(|finding| finding.message.clone())
        };
        let tail_error = result.layout.describe_tail_error();
        let read_error = tail_error
            .filter(|_| matches!(result.layout.tail_state, TailState::Damaged(_)))
            .or(find_message(|finding| {
                use Code::*;
                matches!(
                    finding.code,
                    BadFrame | NoFinalNewline | BadLine | BadEnvelope | DroppedRows
                )
            }));
        let damage = find_message(Finding::is_damage);
        Ok(Self { history: checker.history, events, messages, read_error, damage })
    }

    pub fn has_same_version(&self, other: &Self) -> bool {
        self.history.header.version == other.history.header.version
    }

    /// Returns the number of leading messages that both logs have. An erasure changes the content
    /// of a message, and so does a migration.
    pub fn count_shared_messages(&self, other: &Self) -> usize {
        let is_shared = |(left, right): &(&MessageKey, &MessageKey)| {
            left.id_digest == right.id_digest
                && (left.content_digest == right.content_digest
                    || left.has_redaction_marker
                    || right.has_redaction_marker
                    || !self.has_same_version(other))
        };
        self.messages.iter().zip(&other.messages).take_while(is_shared).count()
    }

    pub fn contains_messages_of(&self, other: &Self) -> bool {
        self.count_shared_messages(other) == other.messages.len()
    }
}

pub(super) fn is_empty_file(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.is_file() && metadata.len() == 0)
}

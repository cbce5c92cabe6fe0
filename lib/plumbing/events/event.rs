//! An event's envelope, parsed from only as much of its line as the caller needs.

use std::{borrow::Cow, ops::RangeInclusive};

use super::{Kind, Role};
use crate::codec::{
    Span,
    json::{Document, Json, parse_leading_digits},
    lines::Line,
};

/// Selects the lines that are scanned as JSON. For other lines, `json` and `data` are missing.
#[derive(Clone, Copy)]
pub enum ParseDepth<'a> {
    /// Only lines whose type and seq cannot be parsed from their prefix.
    Envelopes,
    /// Also the events that affect the catalog.
    Catalog,
    /// Also the events that affect turns and replacements, but not appended messages.
    Outline,
    /// Also the lines that match this filter.
    OutlineAnd(&'a dyn LineFilter),
    Full,
}

pub trait LineFilter: Sync {
    fn matches_line(&self, kind: Kind, line: &[u8]) -> bool;
}

impl<T: Fn(Kind, &[u8]) -> bool + Sync> LineFilter for T {
    fn matches_line(&self, kind: Kind, line: &[u8]) -> bool {
        self(kind, line)
    }
}

impl ParseDepth<'_> {
    pub fn needs_parsing(self, line: &[u8]) -> bool {
        use Kind::*;
        // Version 0 also recognizes every legacy event type.
        let is_selected = |event_type| match (self, Kind::from_event_type(event_type, 0)) {
            (Self::Envelopes, _) => false,
            (_, EndSeed | Catalog | Retired | RetiredMember | Descriptor | TeamMember) => true,
            (_, SquashMarker) => true,
            (Self::Catalog, _) => false,
            (_, TurnStart | TurnEnd | Title | Prune | CompactionSummary) => true,
            (_, Message(_)) if !has_append_suffix(line) || has_erased_marker(line) => true,
            (Self::OutlineAnd(filter), kind) => filter.matches_line(kind, line),
            _ => false,
        };
        matches!(self, Self::Full)
            || parse_envelope_prefix(line).is_none_or(|(event_type, ..)| is_selected(event_type))
    }
}

/// Returns the type, seq and time of `line` if it starts with them in DSH's serialization.
fn parse_envelope_prefix(line: &[u8]) -> Option<(&[u8], u64, u64)> {
    let remaining = line.strip_prefix(br#"{"type":""#)?;
    let (event_type, remaining) = remaining.split_at(memchr::memchr2(b'"', b'\\', remaining)?);
    let (seq, remaining) = parse_leading_digits(remaining.strip_prefix(br#"","seq":"#)?)?;
    let (time, remaining) = parse_leading_digits(remaining.strip_prefix(br#","time":"#)?)?;
    (remaining.starts_with(b",") && line.ends_with(b"}")).then_some((event_type, seq, time))
}

/// Whether `line` appears to have the `erased` marker that `dsh-erase` appends to `data`.
fn has_erased_marker(line: &[u8]) -> bool {
    let suffix = &line[line.len().saturating_sub(80)..];
    memchr::memchr_iter(b'}', suffix).any(|offset| suffix[..offset].ends_with(br#""erased":true"#))
}

fn has_append_suffix(line: &[u8]) -> bool {
    line.ends_with(br#","surfaceOp":"append"}"#)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SurfaceOp {
    Append,
    Replace { start: u64, end: u64 },
}

impl SurfaceOp {
    /// Returns the keys of a replace operation's start and end seq in format `version`.
    pub fn get_range_keys(version: u64) -> [&'static str; 2] {
        if version < 3 { ["start", "end"] } else { ["startSeq", "endSeq"] }
    }
}

#[derive(Clone, Copy)]
pub enum ParsedLine<'a> {
    Event(&'a Event<'a>),
    /// A line that is not an event, and the reason.
    Invalid(&'a Line<'a>, &'a str),
}

impl<'a> ParsedLine<'a> {
    pub fn get_event(self) -> Option<&'a Event<'a>> {
        if let Self::Event(event) = self { Some(event) } else { None }
    }

    pub fn get_line(&self) -> &Line<'_> {
        match self {
            Self::Event(event) => &event.line,
            Self::Invalid(line, _) => line,
        }
    }
}

pub struct Event<'a> {
    pub line: Line<'a>,
    pub event_type: Cow<'a, [u8]>,
    pub kind: Kind,
    /// The format version of the event's log.
    pub version: u64,
    pub seq: u64,
    /// The expected seq of the next line. A packed line of v0 or v1 represents several events.
    pub next_seq: u64,
    pub time: Option<i64>,
    pub surface_op: Option<SurfaceOp>,
    pub json: Json<'a>,
    pub data: Json<'a>,
    /// Whether the event has members other than `type`, `seq`, `time` and `data`.
    pub has_extra_members: bool,
}

impl<'a> Event<'a> {
    pub fn parse(line: Line<'a>, version: u64) -> Result<Self, String> {
        let json = line.json.map_err(|error| error.to_string())?;
        let mut event = Self {
            line,
            event_type: Cow::default(),
            kind: Kind::Unknown,
            version,
            seq: 0,
            next_seq: 0,
            time: None,
            surface_op: None,
            json,
            data: Json::MISSING,
            has_extra_members: false,
        };
        if json.exists() {
            event.read_members().ok_or("is not an event: missing `type` or `seq`")?;
        } else {
            let (event_type, seq, time) =
                parse_envelope_prefix(line.bytes).ok_or("was not scanned")?;
            (event.event_type, event.time) = (event_type.into(), Some(time as i64));
            (event.seq, event.next_seq) = (seq, seq + 1);
            event.surface_op = has_append_suffix(line.bytes).then_some(SurfaceOp::Append);
        }
        event.kind = Kind::from_event_type(&event.event_type, version);
        Ok(event)
    }

    /// Parses `bytes` as a standalone line with the given `span`, and calls `visit` with the event.
    pub fn parse_and_visit<T>(
        bytes: &[u8],
        span: Span,
        version: u64,
        visit: impl FnOnce(&Event) -> T,
    ) -> Result<T, String> {
        let document = Document::parse(bytes);
        let json = document.as_ref().map(Document::get_root).map_err(|&error| error);
        Event::parse(Line { bytes, span, line_number: 0, json }, version).map(|event| visit(&event))
    }

    fn read_members(&mut self) -> Option<()> {
        let [mut event_type, mut seq, mut time, mut surface_op] = [Json::MISSING; 4];
        for (key, value) in self.json.iter_members() {
            match &*key.get_string_bytes() {
                b"type" => event_type = value,
                b"seq" => seq = value,
                b"time" => time = value,
                b"data" => self.data = value,
                b"surfaceOp" => (surface_op, self.has_extra_members) = (value, true),
                _ => self.has_extra_members = true,
            }
        }
        let mut event_count = 1;
        if !seq.exists() {
            (seq, time) = (self.json.get("seq0"), self.json.get("time0"));
            event_count =
                self.data.get("texts").or(self.data.get("args")).iter_items().count() as u64;
        }
        self.event_type = event_type.is_string().then(|| event_type.get_string_bytes())?;
        self.seq = seq.as_u64()?;
        self.next_seq = self.seq + event_count;
        self.time = time.as_i64();
        self.surface_op = parse_surface_op(surface_op, self.version);
        Some(())
    }

    pub fn get_type_name(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.event_type)
    }

    /// Returns the message of a surface event, or [`Json::MISSING`] for other events.
    pub fn get_message(&self) -> Json<'a> {
        match self.kind {
            // Early logs store reply and result content in `data`, and wrap a steering message.
            Kind::Message(_) if self.version == 0 => self.data.get("message").or(self.data),
            Kind::Message(Role::User) => self.data,
            Kind::Message(_) => self.data.get("message"),
            _ => Json::MISSING,
        }
    }

    /// Whether this is a turn boundary or an appended message. dsh-plumbing's edits write neither.
    pub fn is_conversation_event(&self) -> bool {
        matches!(self.kind, Kind::TurnStart | Kind::TurnEnd)
            || self.surface_op == Some(SurfaceOp::Append)
    }

    /// Whether this event marks the end of the events that a fork inherited.
    pub fn is_fork_boundary(&self) -> bool {
        self.kind == Kind::EndSeed && self.data.get("inherited").is_true()
    }

    /// Iterates over `sourceEventSeqs` as unexpanded ranges, with `None` for a malformed item.
    pub fn iter_source_ranges(
        &self,
    ) -> impl Iterator<Item = Option<RangeInclusive<u64>>> + use<'a> {
        self.json.get("sourceEventSeqs").iter_items().map(|item| {
            if let Some(seq) = item.as_u64() {
                return Some(seq..=seq);
            }
            let mut bounds = item.iter_items();
            let range = bounds.next()?.as_u64()?..=bounds.next()?.as_u64()?;
            (bounds.next().is_none() && !range.is_empty()).then_some(range)
        })
    }
}

fn parse_surface_op(surface_op: Json, version: u64) -> Option<SurfaceOp> {
    if !surface_op.is_object() {
        return surface_op.equals_str("append").then_some(SurfaceOp::Append);
    }
    let start = surface_op.get("startSeq").or(surface_op.get("start")).as_u64()?;
    let end = surface_op.get("endSeq").or(surface_op.get("end")).as_u64()?;
    // DSH's migration from v1 ignores the `op` member.
    (surface_op.get("op").equals_str("replace") || version < 2)
        .then_some(SurfaceOp::Replace { start, end })
}

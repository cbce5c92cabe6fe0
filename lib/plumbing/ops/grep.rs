//! Searches a conversation for lines that match a pattern.

mod scope;
pub mod secrets;

use std::{
    collections::HashSet,
    io::{BufRead, BufReader, BufWriter, Seek, Write},
    ops::Range,
};

pub use scope::{SessionFilter, list_trash_logs};
use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;

use super::{LogView, ReadPlan, TextRole};
pub use crate::model::search::regex_matcher::{PatternOptions, RegexMatcher};
use crate::{
    error::Result,
    events::{Event, Kind, LineFilter, ParseDepth, ParsedLine, message, reader::Fold, text_fields},
    limits::MIB,
    model::{
        History,
        inbox::Inbox,
        replacement::ReplacementKind,
        search,
        surface::Origin,
        turns::{Visibility, compute_visibilities},
    },
};

pub struct Query {
    pub matcher: RegexMatcher,
    /// Roles to search. If empty, all text except the context that DSH injects into every session.
    pub roles: Vec<TextRole>,
    pub session_filter: SessionFilter,
    /// Whether to report each match of a line, instead of each matching line.
    pub only_matching: bool,
    /// The numbers of context lines before and after a matching line.
    pub context_line_counts: [usize; 2],
    /// Omits the text of hidden messages, for output that the model reads.
    pub omit_hidden_text: bool,
}

#[derive(Serialize)]
pub struct MatchRecord<'a> {
    pub turn: Option<u64>,
    pub seq: u64,
    pub role: TextRole,
    pub state: Visibility,
    pub time: Option<i64>,
    pub title: Option<&'a str>,
    pub cwd: Option<&'a str>,
    #[serde(flatten)]
    pub text: &'a MatchText,
    /// Whether context is requested and does not continue that of the previous match.
    #[serde(skip)]
    pub starts_group: bool,
}

/// As in grep, a context line is reported once, and only if it does not match.
#[derive(Serialize, Deserialize)]
pub struct MatchText {
    pub line: String,
    #[serde(rename = "match")]
    pub matched_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Vec<String>>,
}

/// The seq, time and message id digest of each event whose matches were reported.
#[derive(Default)]
pub struct ReportedEvents(HashSet<(u64, Option<i64>, u32)>);

/// Collects a history and its matching lines. The lines are spooled, because the visibility of a
/// message is known only at the end of the log.
pub struct MatchCollector<'a> {
    query: &'a Query,
    history: History,
    /// The events that match, in the order of their lines in `line_spool`.
    events: Vec<MatchedEvent>,
    line_spool: BufWriter<SpooledTempFile>,
    /// For each queued message, the range of its entries in `events`.
    inbox: Inbox<Range<usize>>,
}

struct MatchedEvent {
    seq: u64,
    time: Option<i64>,
    turn_index: u32,
    role: TextRole,
    line_count: u32,
    /// Whether it is inherited, and was reported for another session.
    is_repeated: bool,
    /// Whether it is the queued copy of a prompt that has left the queue.
    is_dequeued: bool,
}

impl Query {
    pub fn build_read_plan(&self) -> ReadPlan<'_, MatchCollector<'_>> {
        ReadPlan::new(ParseDepth::OutlineAnd(self), |header| {
            let line_spool = BufWriter::new(SpooledTempFile::new(MIB));
            MatchCollector {
                query: self,
                history: History::new(header),
                events: Vec::new(),
                line_spool,
                inbox: Inbox::default(),
            }
        })
    }

    /// Writes each match in `text` to `spool` as a JSON line. Returns their number.
    fn spool_matches(&self, text: &str, spool: &mut impl Write) -> Result<u32> {
        let [before_count, after_count] = self.context_line_counts;
        let has_context = self.context_line_counts != [0, 0];
        let format_line = |line: &str| format_excerpt(line.trim_end_matches(['\r', '\n']), 0..0);
        let mut matches = self.matcher.find_matching_lines(text).peekable();
        let (mut match_count, mut reported_end) = (0, 0);
        while let Some((line_range, first_match)) = matches.next() {
            let mut preceding_lines = text[reported_end..line_range.start].split_inclusive('\n');
            let mut before: Vec<_> =
                preceding_lines.by_ref().rev().take(before_count).map(format_line).collect();
            before.reverse();
            let mut starts_group =
                has_context && (match_count == 0 || preceding_lines.next_back().is_some());
            let next_start = matches.peek().map_or(text.len(), |(range, _)| range.start);
            let mut following_lines = text[line_range.end..next_start].split_inclusive('\n');
            reported_end = line_range.end + following_lines.next().map_or_default(str::len);
            let after =
                following_lines.take(after_count).inspect(|line| reported_end += line.len());
            let after: Vec<_> = after.map(format_line).collect();
            let line = &text[line_range];
            let mut ranges = vec![first_match];
            if self.only_matching {
                ranges = self.matcher.find_match_ranges(line);
                ranges.retain(|range| !range.is_empty());
            }
            for range in ranges {
                let match_text = MatchText {
                    matched_text: line[range.clone()].into(),
                    line: format_excerpt(line, range),
                    before: has_context.then(|| before.clone()),
                    after: has_context.then(|| after.clone()),
                };
                serde_json::to_writer(
                    &mut *spool,
                    &(match_text, std::mem::take(&mut starts_group)),
                )?;
                spool.write_all(b"\n")?;
                match_count += 1;
            }
        }
        Ok(match_count)
    }
}

impl LineFilter for Query {
    fn matches_line(&self, kind: Kind, line: &[u8]) -> bool {
        kind == Kind::Inbox || text_fields::has_text_segments(kind) && self.matcher.may_match(line)
    }
}

impl Fold for MatchCollector<'_> {
    fn visit_line(&mut self, row: ParsedLine) -> Result<()> {
        self.history.visit_line(row)?;
        match row {
            ParsedLine::Event(event)
                if event.json.exists() && text_fields::has_text_segments(event.kind) =>
            {
                self.search_event(event)
            }
            ParsedLine::Event(event) if event.kind == Kind::Inbox => self.search_queue(event),
            _ => Ok(()),
        }
    }
}

impl MatchCollector<'_> {
    /// Searches the prompts that `event` queues, and discards the matches of those that it removes.
    fn search_queue(&mut self, event: &Event) -> Result<()> {
        let Self { query, events, line_spool, inbox, .. } = self;
        let is_selected = (query.roles.is_empty() || query.roles.contains(&TextRole::Queued))
            && query.matcher.may_match(event.line.bytes);
        let mut result = Ok(());
        let removed_ranges = inbox.apply_splice(event.data, |queued_message| {
            let start = events.len();
            if is_selected && message::get_source_kind(queued_message) == "user" {
                let mut blocks = message::iter_blocks(queued_message);
                result = result.clone().and(blocks.try_for_each(|block| {
                    let text = block.get("text").get_text().unwrap_or_default();
                    let line_count = query.spool_matches(&text, line_spool)?;
                    events.extend((line_count > 0).then_some(MatchedEvent {
                        seq: event.seq,
                        time: event.time,
                        turn_index: u32::MAX,
                        role: TextRole::Queued,
                        line_count,
                        is_repeated: false,
                        is_dequeued: false,
                    }));
                    Ok(())
                }));
            }
            start..events.len()
        });
        for index in removed_ranges.into_iter().flatten().flatten() {
            events[index].is_dequeued = true;
        }
        result
    }

    fn search_event(&mut self, event: &Event) -> Result<()> {
        let node = self.history.surface.get_last_node_if_seq(event.seq).map(|(_, node)| node);
        // A pruned result duplicates the original, and a placeholder has no searchable content.
        if node.is_some_and(|node| {
            matches!(
                node.get_replacement_kind(),
                Some(ReplacementKind::Deletion | ReplacementKind::Rewrite)
            )
        }) {
            return Ok(());
        }
        let is_selected = |role| match &self.query.roles[..] {
            [] => {
                role != TextRole::Context
                    || node.is_some_and(|node| node.origin == Origin::OneTimeInput)
            }
            roles => roles.contains(&role),
        };
        let turn_index =
            node.map_or(self.history.turns.len().saturating_sub(1) as u32, |node| node.turn_index);
        for segment in
            search::list_searchable_segments(event).filter(|segment| is_selected(segment.role))
        {
            let line_count = self.query.spool_matches(&segment.text, &mut self.line_spool)?;
            let matched_event = MatchedEvent {
                seq: event.seq,
                time: event.time,
                turn_index,
                role: segment.role,
                line_count,
                is_repeated: false,
                is_dequeued: false,
            };
            self.events.extend((line_count > 0).then_some(matched_event));
        }
        Ok(())
    }
}

/// Returns at most `MAX_EXCERPT_CHARS` characters of `line` around `match_range`, plus ellipses.
fn format_excerpt(line: &str, match_range: Range<usize>) -> String {
    const LEADING_CONTEXT_CHARS: usize = 60;
    const MAX_EXCERPT_CHARS: usize = 200;
    let find_excerpt_end = |start_offset: usize| {
        line[start_offset..]
            .char_indices()
            .nth(MAX_EXCERPT_CHARS)
            .map(|(offset, _)| start_offset + offset)
    };
    if find_excerpt_end(0).is_none() {
        return line.into();
    }
    let start = line[..match_range.start]
        .char_indices()
        .nth_back(LEADING_CONTEXT_CHARS)
        .map_or_default(|(offset, _)| offset);
    let prefix = if start > 0 { "…" } else { "" };
    let suffix = if find_excerpt_end(start).is_some() { "…" } else { "" };
    format!("{prefix}{}{suffix}", &line[start..find_excerpt_end(start).unwrap_or(line.len())])
}

/// Aggregated matches of one session.
#[derive(Serialize)]
pub struct MatchSummary<'a> {
    pub title: Option<&'a str>,
    pub cwd: Option<&'a str>,
    /// Timestamp of the last match.
    pub time: Option<i64>,
    /// Number of matching lines.
    pub matches: u64,
}

impl MatchedEvent {
    /// Returns the visibility of the message, or `None` if its matches are not reported.
    fn get_visibility(
        &self,
        query: &Query,
        history: &History,
        visibilities: &[Visibility],
    ) -> Option<Visibility> {
        let visibility = history
            .surface
            .find_by_seq(self.seq)
            .map_or(Visibility::Visible, |id| visibilities[id as usize]);
        let reveals_hidden_text = visibility == Visibility::Hidden
            || self.role == TextRole::Title && history.has_hidden_title_source(visibilities);
        (!self.is_repeated
            && !self.is_dequeued
            && (!query.omit_hidden_text || !reveals_hidden_text))
            .then_some(visibility)
    }
}

fn get_title<'a>(
    query: &Query,
    history: &'a History,
    visibilities: &[Visibility],
) -> Option<&'a str> {
    history
        .title
        .as_deref()
        .filter(|_| !query.omit_hidden_text || !history.has_hidden_title_source(visibilities))
}

impl LogView<MatchCollector<'_>> {
    pub fn has_inherited_match(&self) -> bool {
        let MatchCollector { history, events, .. } = &self.result.fold;
        events.first().is_some_and(|event| event.seq < history.catalog.inherited_event_count)
    }

    /// Drops the inherited matches that are in `reported_events`, and adds the others to it.
    pub fn drop_repeated_matches(&mut self, ReportedEvents(reported_events): &mut ReportedEvents) {
        let MatchCollector { query, history, events, .. } = &mut self.result.fold;
        if events.is_empty() {
            return;
        }
        let (surface, visibilities) = (&history.surface, compute_visibilities(&history.surface));
        let get_key = |event: &MatchedEvent| {
            let id_digest =
                surface.find_by_seq(event.seq).map_or_default(|id| surface[id].id_digest);
            (event.seq, event.time, id_digest)
        };
        for event in events.iter_mut() {
            event.is_repeated = event.seq < history.catalog.inherited_event_count
                && reported_events.contains(&get_key(event));
        }
        let new_events = events
            .iter()
            .filter(|event| event.get_visibility(query, history, &visibilities).is_some());
        reported_events.extend(new_events.map(get_key));
    }

    /// Returns `None` if nothing matches.
    pub fn build_summary(&self) -> Option<MatchSummary<'_>> {
        let MatchCollector { query, history, events, .. } = &self.result.fold;
        // `SessionFilter::should_read` has already filtered stored logs, but not stdin.
        let last_active =
            history.turns.last().and_then(|turn| turn.time).filter(|_| self.session.is_none());
        if events.is_empty() || !query.session_filter.matches_log(&history.header, last_active) {
            return None;
        }
        let visibilities = compute_visibilities(&history.surface);
        let reported_events = || {
            events
                .iter()
                .filter(|event| event.get_visibility(query, history, &visibilities).is_some())
        };
        let time = reported_events().next_back()?.time;
        let matches = reported_events().map(|event| u64::from(event.line_count)).sum();
        Some(MatchSummary {
            title: get_title(query, history, &visibilities),
            cwd: history.header.cwd.as_deref(),
            time,
            matches,
        })
    }

    pub fn for_each_match(
        &mut self,
        visit: &mut dyn FnMut(&MatchRecord) -> Result<()>,
    ) -> Result<()> {
        let MatchCollector { query, history, events, line_spool, .. } = &mut self.result.fold;
        let visibilities = compute_visibilities(&history.surface);
        let title = get_title(query, history, &visibilities);
        let cwd = history.header.cwd.as_deref();
        line_spool.rewind()?;
        let mut spool_reader = BufReader::new(line_spool.get_mut());
        let mut line = String::new();
        for matched_event @ &MatchedEvent { seq, time, role, .. } in events.iter() {
            let state = matched_event.get_visibility(query, history, &visibilities);
            let turn = history.turns.get_turn_number(matched_event.turn_index);
            for _ in 0..matched_event.line_count {
                line.clear();
                spool_reader.read_line(&mut line)?;
                let turn = Some(turn).filter(|&number| number > 0);
                let (text, starts_group) = &serde_json::from_str(&line)?;
                let starts_group = *starts_group;
                state.map_or(Ok(()), |state| {
                    visit(&MatchRecord {
                        turn,
                        seq,
                        role,
                        state,
                        time,
                        title,
                        cwd,
                        text,
                        starts_group,
                    })
                })?;
            }
        }
        Ok(())
    }
}

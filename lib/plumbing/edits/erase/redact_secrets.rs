//! Redacts secrets in every text string, and across the fragments of streams.

use std::{collections::BTreeMap, ops::Range};

use super::{RedactionResult, format_erased_name, replay_state};
use crate::{
    codec::{
        Span,
        json::{Document, Json, Patch, quote_wtf8},
    },
    error::Result,
    events::{
        Header, Kind, ParsedLine,
        reader::Fold,
        text_fields::structure::{self, Scalar, ScalarClass, has_fragments, list_fragments},
    },
    model::secret_matcher::{REDACTION_MARKER, SecretMatcher, TruncationMode},
};

/// Keys whose text DSH truncates without adding an ellipsis or other marker.
const TRUNCATED_KEYS: &[&str] =
    &["title", "label", "summary", "preview", "detail", "stderrSummary"];

/// Returns a predicate for the lines that must be parsed as JSON for a [`SecretRedactor`].
pub fn build_parse_filter(secrets: &SecretMatcher) -> impl Fn(Kind, &[u8]) -> bool + Sync {
    |kind, line| {
        has_fragments(kind)
            || matches!(kind, Kind::Delivery | Kind::Unknown)
            || secrets.may_match(line)
    }
}

pub struct SecretRedactor<'a> {
    secrets: &'a SecretMatcher,
    /// Before v2 a stream spans many chunk events, which are buffered here until it ends.
    pending_chunks: Vec<(u64, Span, Document)>,
    /// Whether only the match counts are needed, so that no redacted line is stored.
    is_counting: bool,
    redaction: RedactionResult,
}

impl<'a> SecretRedactor<'a> {
    pub fn new(secrets: &'a SecretMatcher, header: &Header) -> Self {
        let structural_match_count = secrets.is_match(&header.line).into();
        Self {
            secrets,
            pending_chunks: Vec::new(),
            is_counting: false,
            redaction: RedactionResult { structural_match_count, ..RedactionResult::default() },
        }
    }

    pub fn new_counting(secrets: &'a SecretMatcher, header: &Header) -> Self {
        Self { is_counting: true, ..Self::new(secrets, header) }
    }

    pub fn finish_redaction(mut self) -> Result<RedactionResult> {
        self.flush_stream(None)?;
        self.redaction.changed_seqs.sort_unstable();
        Ok(self.redaction)
    }

    fn flush_stream(&mut self, last_event: Option<(u64, Span, Json)>) -> Result<()> {
        let pending_chunks = std::mem::take(&mut self.pending_chunks);
        let events =
            pending_chunks.iter().map(|(seq, span, document)| (*seq, *span, document.get_root()));
        self.redact_events(
            &events.chain(last_event).collect::<Vec<_>>(),
            Kind::Chunk,
            TruncationMode::Never,
        )
    }

    /// Redacts `events` as one group, so that a secret can match across their fragments.
    fn redact_events(
        &mut self,
        events: &[(u64, Span, Json)],
        kind: Kind,
        truncation_mode: TruncationMode,
    ) -> Result<()> {
        let mut visitors: Vec<_> =
            events.iter().map(|_| RedactionVisitor::new(self.secrets)).collect();
        let mut fragments_by_block = BTreeMap::<_, Vec<_>>::new();
        for (event_index, (.., json)) in events.iter().enumerate() {
            for (block_index, fragment) in list_fragments(json.get("data")) {
                fragments_by_block.entry(block_index).or_default().push((event_index, fragment));
            }
            if self.secrets.may_match(json.get_raw_bytes()) {
                visitors[event_index].visit_root(*json, kind, truncation_mode);
            }
        }
        for fragments in fragments_by_block.values() {
            self.redaction.match_count +=
                redact_across_fragments(self.secrets, fragments, &mut visitors);
        }
        let changed_block_indexes = events
            .last()
            .map_or_default(|event| find_reasoning_with_secrets(self.secrets, event.2));
        for (&(seq, span, json), mut visitor) in events.iter().zip(visitors) {
            changed_block_indexes.iter().for_each(|&block_index| {
                replay_state::remove_stale_signatures(
                    json.get("data"),
                    block_index,
                    &mut visitor.patch,
                )
            });
            self.redaction.match_count += visitor.match_count;
            self.redaction.structural_match_count += visitor.structural_match_count;
            if !visitor.patch.is_empty() && !self.is_counting {
                self.redaction.changed_seqs.push(seq);
                self.redaction.splices.replace_span(span, &visitor.patch.apply_to_line(json))?;
            }
        }
        Ok(())
    }
}

impl Fold for SecretRedactor<'_> {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        let ParsedLine::Event(event) = parsed_line else {
            let line = parsed_line.get_line();
            if self.secrets.is_match(line.bytes) {
                self.redaction.match_count += 1;
                self.redaction.splices.replace_span(
                    line.span,
                    &[self.secrets.redact_bytes(line.bytes), b"\n".into()].concat(),
                )?;
            }
            return Ok(());
        };
        self.redaction.record_delivery(event);
        let event_entry = (event.seq, event.line.span, event.json);
        match event.kind {
            Kind::Chunk => self.pending_chunks.extend(
                Document::parse(event.line.bytes)
                    .map(|document| (event_entry.0, event_entry.1, document)),
            ),
            kind if has_fragments(kind) => self.flush_stream(Some(event_entry))?,
            Kind::StepEnd | Kind::Retry => self.flush_stream(None)?,
            _ => {}
        }
        if !has_fragments(event.kind) && event.json.exists() {
            self.redact_events(&[event_entry], event.kind, TruncationMode::Marked)?;
        }
        Ok(())
    }
}

/// Redacts a `file` that DSH derives from logs, in which any text may be truncated. Returns the
/// number of matches.
pub fn redact_derived_file(secrets: &SecretMatcher, file: Json, patch: &mut Patch) -> usize {
    let mut visitor = RedactionVisitor::new(secrets);
    visitor.patch = std::mem::take(patch);
    visitor.visit_root(file, Kind::Other, TruncationMode::Unmarked);
    *patch = visitor.patch;
    visitor.match_count
}

/// Redacts consecutive `chunks` of one text, which may be truncated. Returns the number of matches.
pub fn redact_chunks(secrets: &SecretMatcher, chunks: &mut [&mut String]) -> usize {
    let text: Vec<_> = chunks.iter().flat_map(|chunk| chunk.bytes()).collect();
    let (matches, mut start) = (secrets.find_redaction_ranges(&text, TruncationMode::Unmarked), 0);
    for chunk in chunks {
        let range = start..start + chunk.len();
        start = range.end;
        let redacted_text =
            redact_range(&text, range.clone(), select_overlapping(&matches, &range));
        **chunk = String::from_utf8_lossy(&redacted_text).into();
    }
    matches.len()
}

struct RedactionVisitor<'a> {
    secrets: &'a SecretMatcher,
    patch: Patch,
    match_count: usize,
    structural_match_count: usize,
}

impl<'a> RedactionVisitor<'a> {
    fn new(secrets: &'a SecretMatcher) -> Self {
        Self { secrets, patch: Patch::default(), match_count: 0, structural_match_count: 0 }
    }

    fn visit_root(&mut self, root: Json, kind: Kind, truncation_mode: TruncationMode) {
        let has_stream = list_fragments(root.get("data")).next().is_some();
        structure::visit_scalars(root, kind, &mut |scalar| {
            // `redact_across_fragments` handles the fragments of an event's stream.
            if !has_stream || !matches!(scalar.class, ScalarClass::Fragment) {
                self.visit_scalar(scalar, truncation_mode);
            }
        });
    }

    fn visit_scalar(&mut self, scalar: &Scalar, truncation_mode: TruncationMode) {
        let value = scalar.value;
        let text =
            if value.is_string() { value.get_string_bytes() } else { value.get_raw_bytes().into() };
        if matches!(scalar.class, ScalarClass::Structure | ScalarClass::Key) {
            return self.structural_match_count += usize::from(self.secrets.is_match(&text));
        }
        let truncation_mode = match scalar.tool_data {
            // A call event's arguments must equal those of its block, and DSH truncates neither.
            Some((key, _)) if key.equals_str("arguments") => TruncationMode::Never,
            None if scalar.member.0.equals_any_str(TRUNCATED_KEYS) => TruncationMode::Unmarked,
            _ => truncation_mode,
        };
        let matches = self.secrets.find_redaction_ranges(&text, truncation_mode);
        if !matches.is_empty() {
            self.match_count += matches.len();
            let replacement = match scalar.class {
                ScalarClass::AgentName(agent_id) => format_erased_name(agent_id),
                _ => quote_wtf8(&redact_range(&text, 0..text.len(), &matches)),
            };
            self.patch.replace_value(value, replacement);
        }
    }
}

/// Puts the marker in the fragment where a secret starts, and removes the remainder of the secret
/// from the following fragments. Returns the number of matches.
fn redact_across_fragments(
    secrets: &SecretMatcher,
    fragments: &[(usize, Json)],
    visitors: &mut [RedactionVisitor],
) -> usize {
    let mut text = Vec::new();
    fragments.iter().for_each(|(_, fragment)| {
        text.extend_from_slice(&fragment.get_raw_bytes()[1..fragment.get_raw_bytes().len() - 1])
    });
    if !secrets.may_match(&text) {
        return 0;
    }
    text.clear();
    let append_fragment = |(_, fragment): &(usize, Json)| {
        let start = text.len();
        text.extend_from_slice(&fragment.get_string_bytes());
        start..text.len()
    };
    let fragment_ranges: Vec<_> = fragments.iter().map(append_fragment).collect();
    let matches = secrets.find_redaction_ranges(&text, TruncationMode::Never);
    for (&(event_index, fragment), fragment_range) in fragments.iter().zip(fragment_ranges) {
        let overlapping_matches = select_overlapping(&matches, &fragment_range);
        if !overlapping_matches.is_empty() && !fragment_range.is_empty() {
            visitors[event_index].patch.replace_value(
                fragment,
                quote_wtf8(&redact_range(&text, fragment_range, overlapping_matches)),
            );
        }
    }
    matches.len()
}

/// Returns those of the sorted `matches` that overlap `range`.
fn select_overlapping<'a>(matches: &'a [Range<usize>], range: &Range<usize>) -> &'a [Range<usize>] {
    let matches = &matches[matches.partition_point(|match_range| match_range.end <= range.start)..];
    &matches[..matches.partition_point(|match_range| match_range.start < range.end)]
}

/// Returns `text[text_range]` with `matches` removed, and with a marker for each match that starts
/// in the range.
fn redact_range(text: &[u8], text_range: Range<usize>, matches: &[Range<usize>]) -> Vec<u8> {
    let (mut output, mut offset) = (Vec::new(), text_range.start);
    for match_range in matches {
        if match_range.start >= text_range.start {
            output.extend_from_slice(&text[offset..match_range.start]);
            output.extend_from_slice(REDACTION_MARKER.as_bytes());
        }
        offset = match_range.end.min(text_range.end);
    }
    output.extend_from_slice(&text[offset..text_range.end]);
    output
}

/// Returns the indexes of the reasoning blocks in `reply` that contain a secret.
fn find_reasoning_with_secrets(secrets: &SecretMatcher, reply: Json) -> Vec<usize> {
    let data = reply.get("data");
    let blocks = data.get("message").or(data).get("content").iter_items().enumerate();
    let matching_blocks = blocks.filter(|(_, block)| {
        block.get("type").equals_str("reasoning")
            && secrets.is_match(block.get("text").get_raw_bytes())
    });
    matching_blocks.map(|(index, _)| index).collect()
}

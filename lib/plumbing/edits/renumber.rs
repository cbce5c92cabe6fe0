//! Inserts and moves events, and updates every seq and every reference to one.
//!
//! This is the only module that changes the seq of an event. It fails if data that it does not
//! know may hold a seq that changes.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    codec::{
        Span,
        json::{Document, Json, Patch, quote_string},
        splices::Splices,
    },
    error::{Result, fail},
    events::{Event, Header, INERT_EVENT_TYPE, Kind, ParsedLine, Role, reader::Fold},
    model::replacement::TOMBSTONE_SOURCE_KIND,
};

/// An event to place before the event that now has `before_seq`, or at the end of the log.
pub struct Insertion {
    pub before_seq: u64,
    /// The event's JSON. Its `seq` is overwritten.
    pub line: Vec<u8>,
    /// The seq of an event to remove. References to it then name the inserted event.
    pub replaced_seq: Option<u64>,
}

/// Maps old seqs to new ones.
pub struct SeqMap {
    /// Sorted by `before_seq`, and otherwise in the given order.
    insertions: Vec<Insertion>,
    /// Sorted.
    removed_seqs: Vec<u64>,
    /// Maps each of `removed_seqs` to its index in `insertions`.
    insertion_indexes: BTreeMap<u64, usize>,
    /// The seq after the last event of the old log.
    end_seq: u64,
}

impl SeqMap {
    pub fn new(mut insertions: Vec<Insertion>, end_seq: u64) -> Self {
        insertions.sort_by_key(|insertion| insertion.before_seq);
        let insertion_indexes: BTreeMap<_, _> = (insertions.iter().enumerate())
            .filter_map(|(index, insertion)| Some((insertion.replaced_seq?, index)))
            .collect();
        let removed_seqs = insertion_indexes.keys().copied().collect();
        Self { insertions, removed_seqs, insertion_indexes, end_seq }
    }

    fn count_kept_before(&self, seq: u64) -> u64 {
        seq - self.removed_seqs.partition_point(|&removed_seq| removed_seq < seq) as u64
    }

    fn get_inserted_seq(&self, index: usize) -> u64 {
        self.count_kept_before(self.insertions[index].before_seq) + index as u64
    }

    pub fn map_seq(&self, seq: u64) -> u64 {
        match self.insertion_indexes.get(&seq) {
            Some(&index) => self.get_inserted_seq(index),
            None => {
                let inserted_count =
                    self.insertions.partition_point(|insertion| insertion.before_seq <= seq);
                self.count_kept_before(seq) + inserted_count as u64
            }
        }
    }

    fn is_changed(&self, seq: u64) -> bool {
        seq < self.end_seq && self.map_seq(seq) != seq
    }

    fn patch_seq(&self, value: Json, patch: &mut Patch) {
        if let Some(seq) = value.as_u64() {
            patch.replace_value(value, self.map_seq(seq).to_string());
        }
    }

    /// Patches the references of `event`. Returns the first other value that may be a changed seq.
    fn patch_references<'a>(&self, event: &Event<'a>, patch: &mut Patch) -> Option<Json<'a>> {
        let (json, data) = (event.json, event.data);
        if event.kind == Kind::Unknown {
            // DSH never reads the event that a repair wrapped in a no-op event.
            let is_noop = event.event_type.ends_with(INERT_EVENT_TYPE.as_bytes());
            let mut members =
                json.iter_members().filter(|(key, _)| !key.equals_any_str(&["seq", "time"]));
            return members
                .find_map(|(_, value)| self.find_changed_seq(value))
                .filter(|_| !is_noop);
        }
        self.patch_sources(json, patch);
        let mut references = list_range_bounds(json.get("surfaceOp"));
        let mut sources = vec![event.get_message().get("source")];
        match event.kind {
            Kind::Prune | Kind::CompactionSummary => references.extend(list_price_references(data)),
            Kind::Title | Kind::TitleRequest => references.push(data.get("messageSeqs")),
            Kind::CommandDone => references.push(data.get("sourceEventSeq")),
            Kind::Message(Role::Developer) => references.push(data.get("headerSeq")),
            Kind::Message(Role::Tool) => self.patch_result_id(event, patch),
            Kind::ImageOffload => {
                references.extend(data.get("targets").iter_items().map(|target| target.get("seq")))
            }
            Kind::Inbox => {
                sources.extend(data.get("inserted").iter_items().map(|item| item.get("source")))
            }
            // A marker of an older format version counts in the seqs of that version.
            Kind::Delivery => {
                if data.get("sessionFormatVersion").as_u64().unwrap_or(0) == event.version {
                    self.patch_seq(data.get("throughSeq"), patch);
                }
                return None;
            }
            Kind::Restored => {
                let original = data.get("event");
                self.patch_sources(original, patch);
                references.extend([data.get("through"), original.get("seq")]);
                references.extend(list_range_bounds(original.get("surfaceOp")));
                references.extend(list_price_references(original.get("data")));
                sources.push(original.get_path(&["data", "source"]));
            }
            _ => {}
        }
        for source in &sources {
            let is_tombstone = source.get("kind").equals_str(TOMBSTONE_SOURCE_KIND)
                || source.get("producer").equals_str("session-tools");
            if is_tombstone || source.get("kind").equals_str("action-cards") {
                references.extend([source.get("removed"), source.get("through")]);
            }
        }
        for &reference in &references {
            reference.iter_items().chain([reference]).for_each(|seq| self.patch_seq(seq, patch));
        }
        let is_known = |value: Json| {
            references.iter().any(|known| known.exists() && known.get_range() == value.get_range())
        };
        // The `seq` of a workflow's agent is a counter, not the seq of an event.
        let data =
            if event.event_type.starts_with(b"tool-workflow/") { Json::MISSING } else { data };
        (sources.into_iter().chain([data]).flat_map(Json::iter_members))
            .filter(|&(key, value)| is_seq_key(key) && !is_known(value))
            .find_map(|(_, value)| self.find_changed_seq(value))
    }

    fn patch_sources(&self, event: Json, patch: &mut Patch) {
        let sources = event.get("sourceEventSeqs");
        let list_seqs = |item: Json| {
            let mut bounds = item.iter_items().chain([item]).filter_map(Json::as_u64);
            let start = bounds.next().unwrap_or(u64::MAX);
            start..=bounds.next().unwrap_or(start).min(self.end_seq)
        };
        // A list without pairs is valid in any order.
        let iter_seqs = || sources.iter_items().flat_map(list_seqs).take(self.end_seq as usize);
        if iter_seqs().any(|seq| self.is_changed(seq)) {
            let new_seqs: Vec<_> = iter_seqs().map(|seq| self.map_seq(seq)).collect();
            patch.replace_value(sources, serde_json::json!(new_seqs).to_string());
        }
    }

    /// The id of a result that DSH synthesized ends with the seq of that result.
    fn patch_result_id(&self, event: &Event, patch: &mut Patch) {
        let id = event.get_message().get("id");
        let text = id.get_text().unwrap_or_default();
        if (text.starts_with("forked-tool-result-") || text.starts_with("interrupted-tool-result-"))
            && let Some((prefix, suffix)) = text.rsplit_once('-')
            && let Ok(seq) = suffix.parse()
            && self.is_changed(seq)
        {
            patch.replace_value(id, quote_string(&format!("{prefix}-{}", self.map_seq(seq))));
        }
    }

    /// Returns a number or a numeric string in `value` that equals a seq that changes.
    fn find_changed_seq<'a>(&self, value: Json<'a>) -> Option<Json<'a>> {
        let number = value.as_u64().or_else(|| value.get_text()?.parse().ok());
        if number.is_some_and(|seq| self.is_changed(seq)) {
            return Some(value);
        }
        let members =
            value.iter_members().filter(|(key, _)| !key.equals_any_str(&["turn", "step"]));
        let mut children = members.map(|(_, child)| child).chain(value.iter_items());
        children.find_map(|child| self.find_changed_seq(child))
    }
}

fn list_range_bounds(range: Json) -> Vec<Json> {
    ["start", "end", "startSeq", "endSeq"].map(|key| range.get(key)).into()
}

fn list_price_references(data: Json) -> impl Iterator<Item = Json> {
    list_range_bounds(data.get("shadowedRange")).into_iter().chain([data.get("shadowedSeqs")])
}

fn is_seq_key(key: Json) -> bool {
    let key = key.get_string_bytes().to_ascii_lowercase();
    key.ends_with(b"seq") || key.ends_with(b"seqs")
}

/// Produces the splices that apply a [`SeqMap`] to a log whose seqs have no gap.
pub struct Renumberer<'a> {
    seq_map: &'a SeqMap,
    /// Unknown event types that the user has declared safe to ignore.
    ignored_types: &'a BTreeSet<String>,
    header: Header,
    next_insertion_index: usize,
    end_offset: u64,
    splices: Splices,
}

impl<'a> Renumberer<'a> {
    pub fn new(header: Header, seq_map: &'a SeqMap, ignored_types: &'a BTreeSet<String>) -> Self {
        let (end_offset, splices) = (header.get_span().end, Splices::default());
        Self { seq_map, ignored_types, header, next_insertion_index: 0, end_offset, splices }
    }

    /// Returns the lines of the remaining insertions that precede the event at `seq`.
    fn take_insertions(&mut self, seq: u64) -> Vec<u8> {
        let mut lines = Vec::new();
        while let Some(insertion) = self.seq_map.insertions.get(self.next_insertion_index)
            && insertion.before_seq <= seq
        {
            let document = Document::parse(insertion.line.trim_ascii_end())
                .expect("an inserted line is valid JSON");
            let (json, mut patch) = (document.get_root(), Patch::default());
            let new_seq = self.seq_map.get_inserted_seq(self.next_insertion_index);
            patch.set_member(json, "seq", new_seq.to_string());
            lines.extend(patch.apply_to_line(json));
            self.next_insertion_index += 1;
        }
        lines
    }

    pub fn finish_splices(mut self) -> Result<Splices> {
        let (lines, end) = (self.take_insertions(u64::MAX), self.end_offset);
        if !lines.is_empty() {
            self.splices.replace_span(Span { start: end, end }, &lines)?;
        }
        if let Some(last_inherited_seq) = self.header.seed_length.checked_sub(1) {
            let seed_length = self.seq_map.map_seq(last_inherited_seq) + 1;
            let header = self.header.apply_patch(|json, patch| {
                patch.set_member(json, "seedLength", seed_length.to_string())
            })?;
            self.splices.replace_span(self.header.get_span(), &header.get_line_with_newline())?;
        }
        Ok(self.splices)
    }
}

impl Fold for Renumberer<'_> {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        let Some(event) = parsed_line.get_event() else {
            let line_number = parsed_line.get_line().line_number;
            fail!(Refused, "cannot renumber the events: line {line_number} is not an event")
        };
        self.end_offset = event.line.span.end;
        let mut lines = self.take_insertions(event.seq);
        if !self.seq_map.insertion_indexes.contains_key(&event.seq) {
            let (type_name, mut patch) = (event.get_type_name(), Patch::default());
            self.seq_map.patch_seq(event.json.get("seq").or(event.json.get("seq0")), &mut patch);
            if let Some(value) = self.seq_map.patch_references(event, &mut patch)
                && !self.ignored_types.contains(&*type_name)
            {
                fail!(
                    Refused,
                    "cannot renumber the events: the unknown value {value} in {type_name:.80} at \
                     seq {} may be a seq; if it is not, pass that type to --ignore-type",
                    event.seq
                );
            } else if patch.is_empty() && lines.is_empty() {
                return Ok(());
            }
            lines.extend(patch.apply_to_line(event.json));
        }
        Ok(self.splices.replace_span(event.line.span, &lines)?)
    }
}

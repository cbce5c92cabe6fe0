//! The filter for output that must not reveal hidden text. It withholds exactly the events that
//! `dsh-erase --hidden` would redact, so both have one definition of a copy.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs::File,
    io::Read,
    path::Path,
};

use crate::{
    codec::chunks::Source,
    edits::erase::redact_messages::{CopyIndex, MessageRedactor},
    error::Result,
    events::{
        Kind, ParseDepth, ParsedLine,
        reader::{self, Fold},
    },
    model::{
        History,
        replacement::ReplacementKind,
        turns::{Visibility, compute_visibilities},
    },
    ops::LogView,
};

#[derive(Default)]
pub(crate) struct HiddenTextFilter {
    omitted_seqs: HashSet<u64>,
    /// The redacted lines of tombstones and turn ends, which remain in the output.
    redacted_lines: HashMap<u64, Vec<u8>>,
}

impl HiddenTextFilter {
    pub fn from_path(log_path: &Path) -> Result<Self> {
        let file = File::open(log_path)?;
        let result = reader::read_log(
            Source::from_stored_file(&file)?,
            ParseDepth::Outline,
            History::start_fold,
        )?;
        Self::from_log(&LogView { result, session: None, file: Some(file.into()) })
    }

    pub fn from_log(log_view: &LogView<History>) -> Result<Self> {
        let history = &log_view.result.fold;
        let (surface, visibilities) = (&history.surface, compute_visibilities(&history.surface));
        let hidden_ids: BTreeSet<_> = surface
            .iter_nodes()
            .map(|(id, _)| id)
            .filter(|&id| visibilities[id as usize] == Visibility::Hidden)
            .collect();
        if hidden_ids.is_empty() {
            return Ok(Self::default());
        }
        // The outline does not parse appended messages, whose text identifies their copies.
        let mut copy_index = CopyIndex::from_history(history, &hidden_ids);
        let spans: Vec<_> = hidden_ids.iter().map(|&id| surface[id].span).collect();
        log_view.read_events_at(&spans, |_, message| {
            copy_index.record_message(message);
            Ok(())
        })?;
        let create_fold =
            |_| Ok((MessageRedactor::new(&copy_index, &|_| ()), TurnEndSeqs::default()));
        let (redactor, TurnEndSeqs(mut seqs_by_offset)) =
            log_view.reread_log(ParseDepth::Full, create_fold)?;
        let mut redaction = redactor.redaction;
        let mut omitted_seqs: HashSet<_> = redaction.changed_seqs.into_iter().collect();
        for ((_, node), visibility) in surface.iter_nodes().zip(visibilities) {
            match visibility {
                Visibility::Hidden => _ = omitted_seqs.insert(node.seq),
                _ if node.get_replacement_kind() == Some(ReplacementKind::Deletion) => {
                    seqs_by_offset.insert(node.span.start, node.seq);
                }
                _ => _ = omitted_seqs.remove(&node.seq),
            }
        }
        let mut redacted_lines = HashMap::new();
        for splice in redaction.splices.list_sorted() {
            if let Some(&seq) = seqs_by_offset.get(&splice.old_span.start) {
                let line: &mut Vec<u8> = redacted_lines.entry(seq).or_default();
                redaction.splices.read_replacement(splice)?.read_to_end(line)?;
                line.pop();
                omitted_seqs.remove(&seq);
            }
        }
        Ok(Self { omitted_seqs, redacted_lines })
    }

    pub fn is_empty(&self) -> bool {
        self.omitted_seqs.is_empty()
    }

    /// Returns the line to print for the event at `seq`, or `None` to omit the event.
    pub fn filter_line<'a>(&'a self, seq: u64, line: &'a [u8]) -> Option<&'a [u8]> {
        (!self.omitted_seqs.contains(&seq))
            .then(|| self.redacted_lines.get(&seq).map_or(line, Vec::as_slice))
    }
}

/// Maps the text offset of each turn end to its seq.
#[derive(Default)]
struct TurnEndSeqs(HashMap<u64, u64>);

impl Fold for (MessageRedactor<'_>, TurnEndSeqs) {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        let (redactor, TurnEndSeqs(seqs_by_offset)) = self;
        if let Some(event) = parsed_line.get_event().filter(|event| event.kind == Kind::TurnEnd) {
            seqs_by_offset.insert(event.line.span.start, event.seq);
        }
        redactor.visit_line(parsed_line)
    }
}

//! Sorts a run of lines that has every seq exactly once, but in the wrong order.

use std::collections::BTreeMap;

use super::{Code, OwnedEvent, RepairChanges, RepairRule};
use crate::{codec::Span, error::Result, events::ParsedLine, limits::MIB};

/// Limits the memory for a run. A run after a real seq gap never completes.
const MAX_RUN_BYTES: u64 = 64 * MIB as u64;

#[derive(Default)]
pub struct LineOrderRepair {
    /// The seq after the last line that precedes the run.
    expected_seq: u64,
    run: Option<UnsortedRun>,
}

struct UnsortedRun {
    start_offset: u64,
    /// Maps the seq of each line to its next seq and its content.
    lines: BTreeMap<u64, (u64, OwnedEvent)>,
    /// The first seq from `expected_seq` on that no line has.
    missing_seq: u64,
}

impl RepairRule for LineOrderRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::SeqGap, Code::DroppedRows]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, changes: &mut RepairChanges) -> Result<()> {
        let Some(event) = parsed_line.get_event().filter(|event| event.next_seq > event.seq) else {
            self.run = None;
            return Ok(());
        };
        if self.run.is_none() && event.seq <= self.expected_seq {
            self.expected_seq = self.expected_seq.max(event.next_seq);
            return Ok(());
        }
        let span = event.line.span;
        let run = self.run.get_or_insert_with(|| UnsortedRun {
            start_offset: span.start,
            lines: BTreeMap::new(),
            missing_seq: self.expected_seq,
        });
        let line = (event.next_seq, OwnedEvent::from_event(event));
        if event.seq < run.missing_seq
            || run.lines.insert(event.seq, line).is_some()
            || span.end - run.start_offset > MAX_RUN_BYTES
        {
            (self.run, self.expected_seq) = (None, event.next_seq);
            return Ok(());
        }
        while let Some(&(next_seq, _)) = run.lines.get(&run.missing_seq) {
            run.missing_seq = next_seq;
        }
        if run.lines.range(run.missing_seq..).next().is_none() {
            let lines = run.lines.values().flat_map(|(_, line)| [&line.bytes[..], b"\n"]);
            let text = lines.collect::<Vec<_>>().concat();
            changes.splices.replace_span(Span { start: run.start_offset, ..span }, &text)?;
            changes.record_repair(Code::SeqGap, Some(self.expected_seq), "sorted lines by seq");
            self.expected_seq = run.missing_seq;
            self.run = None;
        }
        Ok(())
    }
}

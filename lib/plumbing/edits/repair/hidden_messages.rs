//! Finds what the tombstones among some events hide, so that a log without them can hide it too.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use crate::events::{Event, Kind, Role, SurfaceOp, message};

#[derive(Default)]
pub struct HiddenMessages {
    /// Maps the seq of each summary and pruned result to the seqs that it covers.
    covered_ranges: BTreeMap<u64, Vec<RangeInclusive<u64>>>,
    /// The seqs that tombstones cover directly.
    pub hidden_ranges: Vec<RangeInclusive<u64>>,
}

/// Whether the replacement `event` hides the messages that it covers, instead of shortening them.
pub fn is_tombstone(event: &Event) -> bool {
    matches!(event.kind, Kind::Message(role) if role != Role::Tool)
        && matches!(event.surface_op, Some(SurfaceOp::Replace { .. }))
        && !message::is_checkpoint(event.get_message())
}

impl HiddenMessages {
    pub fn record_event(&mut self, event: &Event) {
        let (Kind::Message(_), Some(SurfaceOp::Replace { start, end })) =
            (event.kind, event.surface_op)
        else {
            return;
        };
        let mut ranges: Vec<_> = event.iter_source_ranges().flatten().collect();
        ranges.extend(ranges.is_empty().then_some(start..=end));
        if is_tombstone(event) {
            self.hidden_ranges.extend(ranges);
        } else {
            self.covered_ranges.insert(event.seq, ranges);
        }
    }

    /// Returns the hidden seqs below `end_seq`, including those under a hidden summary.
    pub fn collect_seqs(&self, end_seq: u64) -> BTreeSet<u64> {
        let (mut seqs, mut visited_seqs) = (BTreeSet::new(), BTreeSet::new());
        let mut pending_ranges: Vec<_> = self.hidden_ranges.iter().collect();
        while let Some(range) = pending_ranges.pop() {
            if range.is_empty() {
                continue;
            }
            seqs.extend(range.clone().take_while(|&seq| seq < end_seq));
            for (seq, ranges) in self.covered_ranges.range(range.clone()) {
                if visited_seqs.insert(*seq) {
                    pending_ranges.extend(ranges);
                }
            }
        }
        seqs
    }
}

//! Parses and formats turn lists: `3`, `3,5-7`, `9-`, `last`.

use std::{collections::BTreeSet, ops::RangeInclusive, str::FromStr};

use super::turns::Turns;
use crate::error::{Result, fail};

/// The upper bound of an open range such as `9-`.
const OPEN_END: u64 = u64::MAX;

#[derive(Clone, Debug, Default)]
pub struct TurnList {
    /// Inclusive ranges of turn numbers: sorted, disjoint and not adjacent.
    ranges: Vec<(u64, u64)>,
    /// The highest explicit turn number. That turn must exist.
    max_turn: u64,
    includes_last: bool,
}

impl FromStr for TurnList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let format_error =
            || format!("invalid turn list {text:?}: expected a form such as 3, 3,5-7, 9- or last");
        let parse_number = |token: &str| {
            token
                .parse()
                .ok()
                .filter(|&number| number > 0 && !token.starts_with('+'))
                .ok_or_else(format_error)
        };
        let mut list = Self::default();
        // Placeholders use the full-width separators, and users copy lists from them.
        for item in text.split([',', '，', '、']) {
            let (start, end) = item.split_once(['-', '~', '～', '–']).unwrap_or((item, item));
            match (start.trim(), end.trim()) {
                ("last", "last" | "") => list.includes_last = true,
                (start, "" | "last") => list.add_range(parse_number(start)?, OPEN_END),
                (start, end) if parse_number(start)? > parse_number(end)? => {
                    return Err(format_error());
                }
                (start, end) => list.add_range(parse_number(start)?, parse_number(end)?),
            }
        }
        Ok(list)
    }
}

impl FromIterator<u64> for TurnList {
    fn from_iter<I: IntoIterator<Item = u64>>(turns: I) -> Self {
        let mut list = Self::default();
        turns
            .into_iter()
            .collect::<BTreeSet<_>>()
            .into_iter()
            .for_each(|turn| list.add_range(turn, turn));
        list
    }
}

impl TurnList {
    pub fn add_range(&mut self, start: u64, end: u64) {
        self.max_turn = self.max_turn.max(if end == OPEN_END { start } else { end });
        let merged_indexes = self.ranges.partition_point(|range| range.1.saturating_add(1) < start)
            ..self.ranges.partition_point(|range| range.0 <= end.saturating_add(1));
        let merged_ranges = self.ranges[merged_indexes.clone()].iter();
        let merged_range = merged_ranges
            .fold((start, end), |merged, range| (merged.0.min(range.0), merged.1.max(range.1)));
        self.ranges.splice(merged_indexes, [merged_range]);
    }

    pub fn extend(&mut self, other: Self) {
        other.ranges.iter().for_each(|&(start, end)| self.add_range(start, end));
        self.max_turn = self.max_turn.max(other.max_turn);
        self.includes_last |= other.includes_last;
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty() && !self.includes_last
    }

    /// Converts the single turn `N` to the range `N-`. Returns `None` for any other list.
    pub fn to_open_range(&self) -> Option<Self> {
        match (&self.ranges[..], self.includes_last) {
            ([], true) => Some(self.clone()),
            (&[(start, end)], false) if start == end => {
                Some(Self { ranges: vec![(start, OPEN_END)], ..self.clone() })
            }
            _ => None,
        }
    }

    pub fn includes_last_keyword(&self) -> bool {
        self.includes_last
    }

    pub fn contains(&self, turn: u64, last_turn: u64) -> bool {
        self.overlaps_range(turn..=turn, last_turn)
    }

    pub fn overlaps_range(&self, turns: RangeInclusive<u64>, last_turn: u64) -> bool {
        let candidate = self.find_range_at_or_after(*turns.start());
        candidate.is_some_and(|range| range.0 <= *turns.end())
            || self.includes_last && turns.contains(&last_turn)
    }

    pub fn contains_range(&self, turns: RangeInclusive<u64>, last_turn: u64) -> bool {
        let candidate = self.find_range_at_or_after(*turns.start());
        candidate.is_some_and(|range| range.0 <= *turns.start() && *turns.end() <= range.1)
            || self.includes_last && turns == (last_turn..=last_turn)
    }

    fn find_range_at_or_after(&self, turn: u64) -> Option<&(u64, u64)> {
        self.ranges.get(self.ranges.partition_point(|range| range.1 < turn))
    }

    /// Returns `Cause::NotFound` if the list includes a turn after `last_turn`.
    pub fn require_existing_turns(&self, last_turn: u64) -> Result<()> {
        if last_turn == 0 && !self.is_empty() {
            fail!(NotFound, "the session has no turns yet");
        } else if self.max_turn > last_turn {
            fail!(NotFound, "turn {} does not exist; the last is {last_turn}", self.max_turn);
        }
        Ok(())
    }

    /// Returns the numbers of the listed turns. Fails if one is after the last of `turns`.
    pub fn resolve_turn_numbers(&self, turns: &Turns) -> Result<BTreeSet<u64>> {
        let last_turn = turns.get_last_turn_number();
        self.require_existing_turns(last_turn)?;
        Ok(turns
            .iter()
            .map(|turn| turn.number)
            .filter(|&number| self.contains(number, last_turn))
            .collect())
    }
}

/// Formats `turns` as ranges of consecutive numbers, such as `3,5-7`.
pub fn format_ranges(turns: &BTreeSet<u64>, range_separator: &str, list_separator: &str) -> String {
    let turns: Vec<_> = turns.iter().collect();
    let runs = turns.chunk_by(|&&previous, &&next| previous + 1 == next).map(|run| match run {
        [first, .., last] => format!("{first}{range_separator}{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(list_separator)
}

/// Returns `turn 3` or `turns 3,5-7`, for use in a message.
pub fn format_turn_label(turns: &BTreeSet<u64>) -> String {
    format!("turn{} {}", if turns.len() == 1 { "" } else { "s" }, format_ranges(turns, "-", ","))
}

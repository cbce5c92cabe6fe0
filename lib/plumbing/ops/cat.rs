//! Selects the lines of a log by event type and turn.

pub(crate) mod hidden_text;

use std::io::{BufRead, BufReader, Seek, Write};

use tempfile::SpooledTempFile;
use wildmatch::WildMatch;

use super::TurnList;
use crate::{
    codec::lines::Line,
    error::Result,
    events::{Kind, ParseDepth, ParsedLine, reader::Fold},
    limits::MIB,
    model::turns::Turns,
};

#[derive(Clone, Default)]
pub struct LineFilter {
    types: Vec<WildMatch>,
    pub turns: TurnList,
}

impl LineFilter {
    pub fn add_type(&mut self, glob: &str) {
        self.types.push(WildMatch::new(glob));
    }

    pub(crate) fn with_turns(&self, turns: TurnList) -> Self {
        Self { turns, ..self.clone() }
    }

    pub fn has_types(&self) -> bool {
        !self.types.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.types.is_empty() && self.turns.is_empty()
    }

    pub(crate) fn matches_type(&self, name: &str) -> bool {
        self.types.is_empty() || self.types.iter().any(|glob| glob.matches(name))
    }

    pub(crate) fn matches_turn(&self, turn: u64, last_turn: u64) -> bool {
        self.turns.is_empty() || self.turns.contains(turn, last_turn)
    }

    pub(crate) fn get_parse_depth(&self) -> ParseDepth<'static> {
        if self.turns.is_empty() { ParseDepth::Envelopes } else { ParseDepth::Outline }
    }
}

/// Receives a line without its LF, and its scanned form unless the line was buffered.
pub(crate) type LineSink<'a> = Box<dyn FnMut(&[u8], Option<&Line>) -> Result<()> + Send + 'a>;

pub(crate) struct LineSelector<'a> {
    filter: &'a LineFilter,
    sink: LineSink<'a>,
    turns: Turns,
    /// The lines of the latest turn, buffered in case it is the last turn of the log.
    turn_buffer: Option<SpooledTempFile>,
}

impl<'a> LineSelector<'a> {
    pub fn new(filter: &'a LineFilter, sink: LineSink<'a>) -> Self {
        let turn_buffer =
            filter.turns.includes_last_keyword().then(|| SpooledTempFile::new(16 * MIB));
        Self { filter, sink, turns: Turns::default(), turn_buffer }
    }

    /// Flushes `turn_buffer` to the sink, and returns the number of the last turn.
    pub fn finish_selection(&mut self) -> Result<u64> {
        if let Some(mut turn_buffer) = self.turn_buffer.take() {
            turn_buffer.rewind()?;
            BufReader::new(turn_buffer)
                .split(b'\n')
                .try_for_each(|line| (self.sink)(&line?, None))?;
        }
        Ok(self.turns.get_last_turn_number())
    }
}

impl Fold for LineSelector<'_> {
    fn visit_line(&mut self, row: ParsedLine) -> Result<()> {
        let (filter, line) = (self.filter, row.get_line());
        let ParsedLine::Event(event) = row else {
            return if filter.is_empty() { (self.sink)(line.bytes, Some(line)) } else { Ok(()) };
        };
        let was_in_turn = self.turns.get_open_turn().is_some();
        self.turns.apply_event(event);
        if let Some(turn_buffer) =
            self.turn_buffer.as_mut().filter(|_| event.kind == Kind::TurnStart)
        {
            turn_buffer.set_len(0).and_then(|()| turn_buffer.rewind())?;
        }
        let in_turn = was_in_turn || self.turns.get_open_turn().is_some();
        match &mut self.turn_buffer {
            _ if !in_turn && !filter.turns.is_empty() => Ok(()),
            _ if filter.has_types() && !filter.matches_type(&event.get_type_name()) => Ok(()),
            _ if filter.matches_turn(self.turns.get_last_turn_number(), 0) => {
                (self.sink)(line.bytes, Some(line))
            }
            Some(turn_buffer) => {
                Ok(turn_buffer.write_all(line.bytes).and_then(|()| turn_buffer.write_all(b"\n"))?)
            }
            None => Ok(()),
        }
    }
}

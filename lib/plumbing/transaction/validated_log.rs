//! The final state of a draft, and the only one that can be stored.

use std::io::{self, BufReader, Seek, Write};

use tempfile::SpooledTempFile;

use super::working_copy::WorkingCopy;
use crate::{
    codec::{Layout, TailState, chunks::Source},
    error::{Result, fail},
    events::{ParseDepth, reader},
    limits::MIB,
    model::History,
    validation::{Checker, Finding},
};

/// A validated draft, which is immutable.
pub struct ValidatedLog {
    pub(super) working_copy: WorkingCopy,
    /// The layout of `working_copy`.
    pub(super) layout: Layout,
    /// Complete lines to append after `working_copy`.
    pub(super) appended: Option<SpooledTempFile>,
    pub(super) checker: Checker,
}

impl ValidatedLog {
    pub fn is_changed(&self) -> bool {
        self.working_copy.original.is_some() || self.appended.is_some()
    }

    pub fn is_compressed(&self) -> bool {
        self.layout.is_compressed
    }

    /// Whether storing the log truncates a torn or zero-filled tail.
    pub fn truncates_tail(&self) -> bool {
        self.working_copy.is_tail_truncated || self.layout.tail_state != TailState::Clean
    }

    pub fn get_history(&self) -> &History {
        &self.checker.history
    }

    pub fn list_findings(&self) -> Vec<Finding> {
        self.checker.list_findings(&self.layout)
    }

    /// Returns the log as it was before the edit.
    fn open_original(&self) -> Result<Source<'_>> {
        let WorkingCopy { file, original, .. } = &self.working_copy;
        Ok(Source::from_stored_file(original.as_ref().map_or(file, |(file, _)| file))?)
    }

    /// Fails if the result has an error that the original log does not have.
    pub(super) fn require_no_new_error(&self) -> Result<()> {
        let errors = self.checker.collect_errors(&self.layout);
        if errors.is_empty() {
            return Ok(());
        }
        let original = reader::read_log(self.open_original()?, ParseDepth::Full, |header| {
            Ok(Checker::new(header))
        })?;
        let original_errors = original.fold.collect_errors(&original.layout);
        let Some(&(code, seq)) = errors.difference(&original_errors).min_by_key(|(_, seq)| seq)
        else {
            return Ok(());
        };
        let finding = self
            .list_findings()
            .into_iter()
            .find(|finding| (finding.code, finding.seq) == (code, seq));
        let message = finding.map_or_else(
            || format!("the event at seq {} would be invalid", seq.unwrap_or_default()),
            |finding| finding.message,
        );
        fail!(Refused, "DSH would not load the result completely: {message}")
    }

    /// Fails if the edit makes the meter negative, or more negative than before. A long log of
    /// DSH 0.1.5 can have a negative meter without any edit, and must stay editable.
    pub(super) fn require_no_new_meter_underflow(&mut self) -> Result<()> {
        let meter = self.get_history().surface.compute_meter_total();
        if meter >= 0 {
            return Ok(());
        }
        let source = self.open_original()?;
        if meter
            < reader::read_log(source, ParseDepth::Full, History::start_fold)?
                .fold
                .surface
                .compute_meter_total()
        {
            fail!(
                Refused,
                "price rows would subtract more tokens than the context meter has (result: {meter})"
            );
        }
        Ok(())
    }

    /// Writes the log to `out`. The working copy must be uncompressed.
    pub fn write_text(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.working_copy.file.rewind()?;
        io::copy(&mut BufReader::with_capacity(MIB / 4, &self.working_copy.file), out)?;
        self.copy_appended(out)
    }

    pub(super) fn copy_appended(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let Some(appended) = &mut self.appended else { return Ok(()) };
        appended.rewind()?;
        io::copy(appended, out).map(drop)
    }
}

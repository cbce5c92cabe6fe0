//! The backing file of a draft: initially the stored log, and a new copy after each splice pass.

use std::{fs::File, mem, path::PathBuf};

use tempfile::NamedTempFile;

use crate::{
    codec::{Layout, TailState, rewrite, splices::Splices},
    error::{Result, fail},
    fs::atomic,
};

/// The current file of a draft, and the splices applied so far.
pub(super) struct WorkingCopy {
    pub file: File,
    /// The log that a copy will replace, in whose directory it is created. `None` if never stored.
    target_path: Option<PathBuf>,
    /// The named temporary file behind `file`, if that is a copy for `target_path`.
    pub temp_file: Option<NamedTempFile>,
    /// The stored log and the number of its bytes that were read. Set once `file` is a copy.
    pub original: Option<(File, u64)>,
    /// The splices of each pass, in order.
    pub splice_passes: Vec<Splices>,
    /// Whether the copy omits a torn or zero-filled tail.
    pub is_tail_truncated: bool,
}

impl WorkingCopy {
    pub fn new(file: File, target_path: Option<PathBuf>) -> Self {
        Self {
            file,
            target_path,
            temp_file: None,
            original: None,
            splice_passes: Vec::new(),
            is_tail_truncated: false,
        }
    }

    /// Replaces `file` with a spliced copy without a torn or zero-filled tail. Returns its layout.
    pub fn apply_splices(&mut self, layout: &Layout, mut splices: Splices) -> Result<Layout> {
        if let (TailState::Damaged(_), Some(reason)) =
            (&layout.tail_state, layout.describe_tail_error())
        {
            fail!(Refused, "cannot read the log to its end: {reason}");
        }
        let temp_file = self.target_path.as_deref().map(atomic::create_temp_file).transpose()?;
        let copy = temp_file.as_ref().map_or_else(tempfile::tempfile, NamedTempFile::reopen)?;
        let new_layout = rewrite::copy_with_splices(&self.file, layout, &mut splices, &copy)?;
        let old_file = mem::replace(&mut self.file, copy);
        self.original.get_or_insert((old_file, layout.end.file_offset));
        self.temp_file = temp_file;
        self.is_tail_truncated |= layout.tail_state != TailState::Clean;
        self.splice_passes.push(splices);
        Ok(new_layout)
    }
}

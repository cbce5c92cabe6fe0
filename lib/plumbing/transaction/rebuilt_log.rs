//! Opens a draft for a log that cannot be opened itself, because it has no header.

use std::fs::File;

use super::{Draft, Transaction};
use crate::{codec::splices::Splices, error::Result, events::ParseDepth, fs::paths, home::Session};

impl Transaction<'_> {
    /// Locks `session`, and returns a changed draft of its log with the content from `rebuild_log`.
    pub fn open_rebuilt_log(
        &mut self,
        session: &Session,
        rebuild_log: impl FnOnce(&Session) -> Result<File>,
    ) -> Result<Draft> {
        self.lock_session(session)?;
        session.require_newest_generation()?;
        let log_path = paths::resolve_symlinks(&session.log_path);
        self.register_temp_directory(paths::get_parent(&log_path))?;
        let target_path = (!self.is_dry_run()).then_some(&*log_path);
        let mut draft = Draft::new(rebuild_log(session)?, target_path)?;
        draft.read_lenient(ParseDepth::Envelopes, |_| ())?.1.rewrite_log(Splices::default())?;
        Ok(draft)
    }
}

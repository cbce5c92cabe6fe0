//! Selects the logs that a search reads.

use crate::{
    error::Result,
    events::Header,
    home::{activity, trash},
    ops::{Home, LogView, RecordSource, Session, cwd_filter::CwdFilter},
};

#[derive(Default)]
pub struct SessionFilter {
    pub cwd: CwdFilter,
    pub active_since: Option<i64>,
    pub active_before: Option<i64>,
}

impl SessionFilter {
    /// Also `true` if the header of `session` is invalid, so that reading the log reports the error.
    pub fn should_read(&self, session: &Session) -> bool {
        let has_age = self.active_since.or(self.active_before).is_some();
        let has_filter = has_age || !self.cwd.is_empty();
        has_filter.then(|| session.read_header().ok()).flatten().is_none_or(|header| {
            let last_active =
                has_age.then(|| activity::read_last_activity_time(session, &header).ok());
            self.matches_log(&header, last_active.flatten())
        })
    }

    /// The age filters apply only if `last_active` is known.
    pub(super) fn matches_log(&self, header: &Header, last_active: Option<i64>) -> bool {
        self.cwd.matches_cwd(header.cwd.as_deref())
            && last_active.is_none_or(|time| {
                self.active_since.is_none_or(|since| time >= since)
                    && self.active_before.is_none_or(|before| time < before)
            })
    }
}

/// Returns the id and log of each item in the trash of `home`. A saved log may predate a hide, so
/// it is omitted with `omits_hidden_text`.
pub fn list_trash_logs(home: &Home, omits_hidden_text: bool) -> Result<Vec<(String, Session)>> {
    let items = trash::list_trash_items(home)?.into_iter();
    let items = items.filter(|item| !omits_hidden_text || item.category.stores_directories());
    Ok(items.map(|item| (item.id, item.session)).collect())
}

impl<F> LogView<F> {
    /// Returns the source of a log that is in the trash of `home`.
    pub fn get_trash_source(&self, home: &Home) -> RecordSource {
        RecordSource::with_home(home, self.get_id(), self.session.as_ref())
    }
}

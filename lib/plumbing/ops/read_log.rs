//! Types shared by all read operations.

use std::{fs::File, sync::Arc};

use serde::Serialize;

use crate::{
    codec::{Span, chunks::Source, span_reader},
    error::Result,
    events::{
        Event, Header, ParseDepth,
        reader::{self, Fold, FoldResult},
    },
    fs::paths,
    home::{Home, Session},
};

/// Identifies the log that an output record describes.
#[derive(Clone, Default, Serialize)]
pub struct RecordSource {
    pub session: Option<String>,
    /// `None` for stdin.
    pub log: Option<String>,
    pub home: Option<String>,
    /// Set only if the sessions root is not the home's default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root: Option<String>,
}

impl RecordSource {
    pub fn new(id: &str, session: Option<&Session>) -> Self {
        let source = Self::from_optional_home(session.and_then(Session::get_home));
        Self {
            session: Some(id.into()),
            log: session.map(|session| paths::format_path(&session.log_path)),
            ..source
        }
    }

    fn from_optional_home(home: Option<&Home>) -> Self {
        let home_with_custom_root =
            home.filter(|home| **home != Home::from_directory(home.directory.clone()));
        let root = home_with_custom_root.map(|home| paths::format_path(&home.sessions_root));
        Self { home: home.map(|home| paths::format_path(&home.directory)), root, ..Self::default() }
    }

    /// For a session that is in the trash of `home`, or permanently deleted.
    pub(super) fn with_home(home: &Home, id: &str, session: Option<&Session>) -> Self {
        let Self { session, log, .. } = Self::new(id, session);
        Self { session, log, ..Self::from_optional_home(Some(home)) }
    }

    /// For a file in `home` that belongs to no single session.
    pub(crate) fn from_home(home: &Home) -> Self {
        Self::from_optional_home(Some(home))
    }

    /// Returns the name for messages: the session id, else the log path, else `stdin`.
    pub fn get_display_name(&self) -> &str {
        self.session.as_deref().or(self.log.as_deref()).unwrap_or("stdin")
    }
}

/// How an operation reads each log.
pub struct ReadPlan<'a, F> {
    pub(crate) depth: ParseDepth<'a>,
    pub(crate) create_fold: Box<dyn Fn(Header) -> F + Sync + 'a>,
    /// Whether the operation rereads lines after the first pass.
    pub(crate) needs_reread: bool,
}

impl<'a, F> ReadPlan<'a, F> {
    pub(super) fn new(
        depth: ParseDepth<'a>,
        create_fold: impl Fn(Header) -> F + Sync + 'a,
    ) -> Self {
        Self { depth, create_fold: Box::new(create_fold), needs_reread: false }
    }
}

/// The result of reading one log.
pub struct LogView<F> {
    pub(crate) result: FoldResult<F>,
    /// `None` for stdin.
    pub session: Option<Session>,
    /// The file for rereading lines. Present if the plan sets `needs_reread`.
    pub(crate) file: Option<Arc<File>>,
}

impl<F> LogView<F> {
    pub fn get_source(&self) -> RecordSource {
        RecordSource::new(
            self.get_id(),
            self.session.as_ref().filter(|session| session.log_path.is_file()),
        )
    }

    pub fn get_id(&self) -> &str {
        &self.result.header.id
    }

    fn get_file(&self) -> &File {
        self.file.as_ref().expect("rereading a log requires ReadPlan::needs_reread")
    }

    /// Calls `visit` with the index and the event of each of `spans`, in the given order.
    pub(crate) fn read_events_at(
        &self,
        spans: &[Span],
        visit: impl FnMut(usize, &Event) -> Result<()> + Send,
    ) -> Result<()> {
        let FoldResult { layout, header, .. } = &self.result;
        reader::read_events_at(self.get_file(), layout, header.version, spans, visit)
    }

    /// Calls `visit` with the unparsed line at each of `spans`, in the given order.
    pub(crate) fn read_lines_at(
        &self,
        spans: &[Span],
        mut visit: impl FnMut(&[u8]) -> Result<()> + Send,
    ) -> Result<()> {
        span_reader::read_spans(self.get_file(), &self.result.layout, spans, &mut |_, line| {
            visit(line)
        })
    }

    /// Reads the same range of the file again, into a new fold.
    pub(crate) fn reread_log<G: Fold>(
        &self,
        depth: ParseDepth,
        create_fold: impl FnMut(Header) -> Result<G> + Send,
    ) -> Result<G> {
        let FoldResult { layout, span, .. } = &self.result;
        let source = Source::from_file_range(
            self.get_file(),
            layout.is_compressed,
            layout.get_enclosing_range(*span),
        )?;
        reader::read_log(source, depth, create_fold).map(|result| result.fold)
    }
}

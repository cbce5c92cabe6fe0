//! Reads the logs that a command was given: stored files in parallel, and streams in order.

use std::{
    fs::File,
    io::{self, Read},
    sync::Arc,
};

use super::{LogView, ReadPlan, Session, TurnList};
use crate::{
    codec::{
        Layout,
        chunks::Source,
        lines,
        parallel::{self, CONTINUE},
    },
    error::{Cause, Error, Result},
    events::{
        Header, ParseDepth,
        reader::{self, Fold, FoldResult},
    },
    fs::spool::Spool,
    home::session::{self, SessionContext},
};

#[derive(Clone)]
pub struct Input {
    /// `None` for stdin.
    pub session: Option<Session>,
    /// Whether the log is parsed with DSH's rules. Stdin, a pipe or an exported text file is parsed
    /// leniently, and may contain several logs.
    pub is_stored: bool,
    /// The turns that the input records selected. Empty if any record had no `turn`.
    pub(crate) turns: TurnList,
}

impl Input {
    pub(crate) fn new(session: Option<Session>, is_stored: bool) -> Self {
        Self { session, is_stored, turns: TurnList::default() }
    }

    pub(crate) fn from_session(session: Session) -> Result<Self> {
        let is_stored = session.log_path.is_file()
            && (session.get_generation().is_some()
                || Source::from_stored_file(
                    &File::open(&session.log_path).with_session_context(&session)?,
                )?
                .is_compressed);
        Ok(Self::new(Some(session), is_stored))
    }

    /// Calls `finish_log` for each log of this input. Only a stream can contain several.
    pub(crate) fn fold_logs<F: Fold>(
        &self,
        depth: ParseDepth,
        create_fold: impl FnMut(Header) -> Result<F> + Send,
        mut finish_log: impl FnMut(Result<FoldResult<F>>) -> Result<()> + Send,
    ) -> Result<()> {
        match self.get_stored_session() {
            Some(session) => finish_log(reader::read_log(
                Source::from_stored_file(&File::open(&session.log_path)?)?,
                depth,
                create_fold,
            )),
            None => reader::read_logs(
                Source::from_stream(self.open_stream()?)?,
                depth,
                create_fold,
                finish_log,
            ),
        }
    }

    /// Passes the unparsed text of a stored log to `write_text`. Returns `None` and reads no further
    /// for a stream or an invalid header, which `fold_logs` must handle.
    pub(crate) fn copy_stored_text(
        &self,
        write_text: impl FnMut(&[u8]) -> Result<()> + Send,
    ) -> Result<Option<Layout>> {
        let Some(session) = self.get_stored_session() else { return Ok(None) };
        let file = File::open(&session.log_path)?;
        let Ok(header) = session::read_header(&file) else { return Ok(None) };
        header.require_readable()?;
        lines::read_line_batches(Source::from_stored_file(&file)?, write_text).map(Some)
    }

    pub(crate) fn get_stored_session(&self) -> Option<&Session> {
        self.session.as_ref().filter(|_| self.is_stored)
    }

    fn open_stream(&self) -> Result<Box<dyn Read + Send>> {
        Ok(match &self.session {
            Some(session) => Box::new(File::open(&session.log_path)?),
            None => Box::new(io::stdin()),
        })
    }
}

pub(crate) fn add_input_context(session: Option<&Session>, error: Error) -> Error {
    match session {
        Some(session) => error.with_session_context(&session.get_display_name()),
        None => error.with_context("stdin"),
    }
}

type LogVisitor<'a, F> = &'a mut (dyn FnMut(Result<LogView<F>>, &Input) -> Result<()> + Send);

/// Calls `visit` with each log, or the error from reading it, in input order. Calls `visit_layout`
/// for a stream that was spooled, since its logs do not have the layout of the stream.
pub(crate) fn read_logs<F: Fold>(
    inputs: Vec<Input>,
    read_plan: ReadPlan<F>,
    visit: LogVisitor<F>,
    visit_layout: &(dyn Fn(&Input, &Layout) + Sync),
) -> Result<()> {
    let create_fold = |header| Ok((read_plan.create_fold)(header));
    let read_stored_log = |session: &Session| {
        let file = File::open(&session.log_path)?;
        let result =
            reader::read_log(Source::from_stored_file(&file)?, read_plan.depth, create_fold)?;
        Ok(LogView {
            result,
            session: Some(session.clone()),
            file: read_plan.needs_reread.then(|| Arc::new(file)),
        })
    };
    let read_input = |input: Input| (input.get_stored_session().map(read_stored_log), input);
    parallel::fold_in_order(inputs.into_iter(), read_input, |(log_view, input)| {
        if let Some(log_view) = log_view {
            return visit(log_view, &input).and(CONTINUE);
        }
        let mut visit_result = |result: Result<FoldResult<F>>, file: Option<Arc<File>>| {
            visit(
                result.map(|result| LogView { result, session: input.session.clone(), file }),
                &input,
            )
        };
        let stream_result = match read_plan.needs_reread {
            true => read_spooled_stream(&input, &read_plan, &mut visit_result)
                .map(|layout| visit_layout(&input, &layout)),
            false => {
                input.fold_logs(read_plan.depth, create_fold, |result| visit_result(result, None))
            }
        };
        match stream_result {
            Err(error) if error.cause != Cause::Closed => visit(Err(error), &input).and(CONTINUE),
            result => result.and(CONTINUE),
        }
    })
}

/// Copies the stream to a temporary file, so that its lines can be read again. Returns its layout.
fn read_spooled_stream<F: Fold>(
    input: &Input,
    read_plan: &ReadPlan<F>,
    mut visit_result: impl FnMut(Result<FoldResult<F>>, Option<Arc<File>>) -> Result<()>,
) -> Result<Layout> {
    let (spool, mut results) = (Spool::from_stream(input.open_stream()?)?, Vec::new());
    let create_fold = |header| Ok((read_plan.create_fold)(header));
    reader::read_logs(
        Source::from_verbatim_text(spool.rewind_file()?),
        read_plan.depth,
        create_fold,
        |result| {
            results.push(result);
            Ok(())
        },
    )?;
    let file = Arc::new(spool.file);
    results.into_iter().try_for_each(|result| visit_result(result, Some(file.clone())))?;
    Ok(spool.layout)
}

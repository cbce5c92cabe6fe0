//! The three modes of an edit command: on a session, as a stdin filter, and on input records.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    fs::File,
};

use super::{CommandContext, InputRecord, resolver::is_id_prefix};
use crate::{
    codec::TailState,
    error::{Cause, Result, fail},
    fs::spool::Spool,
    home::{Home, Session, session::read_header},
    ops::{EditTarget, SessionSelection, TurnList, hide::HideRequest},
};

/// One request per session, in order of first occurrence.
pub struct SessionRequests<R> {
    pub entries: Vec<(Session, R)>,
    index_and_id_by_session: HashMap<Session, (usize, String)>,
}

impl<R> Default for SessionRequests<R> {
    fn default() -> Self {
        Self { entries: Vec::new(), index_and_id_by_session: HashMap::new() }
    }
}

impl<R: Default> SessionRequests<R> {
    /// Returns the request for the session of `record`, which must be `operand_session` if set.
    pub fn get_or_insert_request(
        &mut self,
        record: &InputRecord,
        operand_session: Option<&Session>,
    ) -> Result<&mut R> {
        let session = record.resolve_matching_session(operand_session)?;
        if !self.index_and_id_by_session.contains_key(&session) {
            self.index_and_id_by_session
                .insert(session.clone(), (self.entries.len(), session.read_header()?.id));
            self.entries.push((session.clone(), R::default()));
        }
        let (index, id) = &self.index_and_id_by_session[&session];
        if !record.field_equals("session", id) {
            let (record_session_id, name) =
                (record.get_string("session")?, session.get_display_name());
            fail!(
                NotYours,
                "a record of session {record_session_id} does not belong to {name}; nothing was edited"
            );
        }
        Ok(&mut self.entries[*index].1)
    }

    /// Like `get_or_insert_request`, but `record` may belong to a descendant of `operand_session`.
    pub fn get_or_insert_root_request(
        &mut self,
        record: &InputRecord,
        operand_session: Option<&Session>,
    ) -> Result<&mut R> {
        let Some(operand_session) = operand_session else {
            return self.get_or_insert_request(record, None);
        };
        if record.has_field("log") {
            record.resolve_matching_home(Some(operand_session))?;
            // A copy of the session in another project has the same id.
            record.resolve_matching_session(
                Some(operand_session)
                    .filter(|session| record.field_equals("session", &session.get_id())),
            )?;
        }
        if self.entries.is_empty() {
            self.entries.push((operand_session.clone(), R::default()));
        }
        Ok(&mut self.entries[0].1)
    }
}

impl HideRequest {
    /// Selects the turn or step of `record`, or the step that contains its match.
    pub fn add_record(&mut self, record: &InputRecord) -> Result<()> {
        if record.has_kind("step") {
            self.selection.seqs.insert(record.get_integer("seq")?);
        } else if record.has_kind("turn") {
            let turn = record.get_integer("turn")?;
            self.selection.turns.add_range(turn, turn);
        } else if !record.field_equals("role", "title") {
            self.required_seqs.insert(record.get_integer("seq")?);
        }
        Ok(())
    }
}

fn read_piped_id(mut file: &File) -> Result<String> {
    std::io::Seek::rewind(&mut file)?;
    Ok(read_header(file).map_err(|error| error.with_context("stdin"))?.id)
}

impl CommandContext {
    /// Resolves the optional single SESSION operand of an edit command.
    pub fn resolve_operand_session(&self) -> Result<Option<Session>> {
        let is_turn_list =
            |operand: &std::ffi::OsStr| operand.to_string_lossy().parse::<TurnList>().is_ok();
        match &self.flags.operands[..] {
            [] => Ok(None),
            [operand] if operand == "-" => Ok(None),
            [operand] => self.resolver.resolve_session(operand).map(Some),
            [_, turns]
                if is_turn_list(turns) && self.flags.spec.find_flag_index("--turn").is_some() =>
            {
                fail!(Usage, "-t is missing before {}", turns.display())
            }
            [_, extra_operand, ..] => fail!(Usage, "unexpected operand {extra_operand:?}"),
        }
    }

    /// Returns the home whose operation log to read, and the id or id prefix from the SESSION operand.
    /// The session need not exist any more.
    pub fn resolve_history_filter(&self) -> Result<(Home, Option<String>)> {
        match (self.resolve_operand_session(), &self.flags.operands[..]) {
            (Ok(Some(session)), _) => Ok((session.require_home()?.clone(), Some(session.get_id()))),
            (Err(error), [operand]) if error.cause == Cause::NotFound && is_id_prefix(operand) => {
                Ok((self.resolver.find_home()?, Some(operand.to_string_lossy().into())))
            }
            (result, _) => result.and_then(|_| Ok((self.resolver.find_home()?, None))),
        }
    }

    /// Fails unless exactly one of `has_selector` and `--stdin` is set.
    pub fn require_one_selector(&self, has_selector: bool) -> Result<()> {
        match (has_selector, self.flags.stdin) {
            (true, true) => fail!(Usage, "--stdin cannot be combined with another selector"),
            (false, false) if self.flags.operands.len() > 1 => {
                self.resolve_operand_session().map(drop)
            }
            (false, false) => {
                fail!(Usage, "missing selector: select what to edit, or pass --stdin")
            }
            _ => Ok(()),
        }
    }

    /// Returns `flag_request`, or with `--stdin` one request per log that the records reference.
    pub fn collect_requests<R: Default + Send>(
        &self,
        flag_request: Option<R>,
        kinds: &[&str],
        add_record: fn(&mut R, &InputRecord) -> Result<()>,
    ) -> Result<Vec<(EditTarget, R)>> {
        self.require_one_selector(flag_request.is_some())?;
        if let Some(request) = flag_request {
            return Ok(vec![(self.resolve_target()?, request)]);
        }
        let operand_session = self.resolve_operand_session()?;
        let mut requests = SessionRequests::default();
        self.for_each_record(kinds, &mut |record| {
            add_record(requests.get_or_insert_request(record, operand_session.as_ref())?, record)
        })?;
        Ok(requests
            .entries
            .into_iter()
            .map(|(session, request)| (EditTarget::Stored(session), request))
            .collect())
    }

    /// Returns the SESSION operand as the edit target, or the log on stdin if there is none.
    pub fn resolve_target(&self) -> Result<EditTarget> {
        if let Some(session) = self.resolve_operand_session()? {
            return Ok(EditTarget::Stored(session));
        }
        let spool = self.spool_stdin()?;
        match spool.layout.describe_tail_error() {
            Some(_) if spool.layout.is_compressed && spool.layout.tail_state == TailState::Torn => {
                self.diagnostics.report_tail_error(None, &spool.layout);
            }
            Some(reason) => fail!(Refused, "stdin: the log is truncated or corrupt: {reason}"),
            None => {}
        }
        Ok(EditTarget::Piped(spool.file))
    }

    /// Returns the default home if `target` is a log on stdin whose session is in that home.
    pub fn find_piped_home(&self, target: &EditTarget) -> Option<Home> {
        let EditTarget::Piped(file) = target else { return None };
        self.resolver.find_session_home(None, &read_piped_id(file).ok()?)
    }

    /// Returns the session of `target`. For a log on stdin, that is the one with its id in the home.
    pub fn find_stored_session(&self, target: &EditTarget) -> Result<Session> {
        let id = match target {
            EditTarget::Stored(session) => return Ok(session.clone()),
            EditTarget::Piped(file) => read_piped_id(file)?,
        };
        match self.resolver.load_index(&self.resolver.find_home()?)?.find_session(&id)? {
            Some(session) => Ok(session),
            None => fail!(
                NotFound,
                "the log on stdin is that of session {id}, which is not in the home"
            ),
        }
    }

    fn spool_stdin(&self) -> Result<Spool> {
        Spool::from_stream(self.require_piped_stdin()?).map_err(|error| error.with_context("stdin"))
    }

    /// Spools the log on stdin to a plain-text file. Fails if the log may be truncated.
    pub fn read_complete_stdin(&self) -> Result<File> {
        let Spool { file, layout } = self.spool_stdin()?;
        if let Some(reason) = layout.describe_tail_error() {
            fail!(Refused, "stdin: the log is truncated or corrupt: {reason}; nothing was written");
        } else if layout.complete_lines_end < layout.end.text_offset {
            fail!(
                Refused,
                "stdin: the log does not end in a line feed, so it may be truncated; nothing was written"
            );
        }
        Ok(file)
    }

    /// Resolves `operands`, and with `--stdin` adds the session of each `session` record.
    pub fn resolve_sessions(&self, operands: &[OsString]) -> Result<Vec<Session>> {
        let mut sessions = operands
            .iter()
            .map(|operand| self.resolver.resolve_session(operand))
            .collect::<Result<Vec<_>>>()?;
        if self.flags.stdin {
            self.for_each_record(&["session"], &mut |record| {
                record.resolve_session().map(|session| sessions.push(session))
            })?;
        }
        Ok(sessions)
    }

    /// Groups the operands, or with `--stdin` the records of `kinds`, by home. An id that matches no
    /// session in the default home selects from its trash, and so does the record of a trash item.
    pub fn resolve_selections(&self, kinds: &[&str]) -> Result<BTreeMap<Home, SessionSelection>> {
        let mut selections = BTreeMap::<_, SessionSelection>::new();
        for operand in &self.flags.operands {
            match self.resolver.resolve_session(operand) {
                Ok(session) => selections
                    .entry(session.require_home()?.clone())
                    .or_default()
                    .sessions
                    .push(session),
                Err(error) if error.cause == Cause::NotFound && is_id_prefix(operand) => {
                    selections
                        .entry(self.resolver.find_home()?)
                        .or_default()
                        .trash
                        .id_prefixes
                        .push(operand.to_string_lossy().into());
                }
                Err(error) => return Err(error),
            }
        }
        if self.flags.stdin {
            self.for_each_record(kinds, &mut |record| {
                match record.get_trash_record()? {
                    Some(trash_record) => selections
                        .entry(record.resolve_matching_home(None)?)
                        .or_default()
                        .trash
                        .records
                        .push(trash_record),
                    None => {
                        let session = record.resolve_session()?;
                        selections
                            .entry(session.require_home()?.clone())
                            .or_default()
                            .sessions
                            .push(session);
                    }
                }
                Ok(())
            })?;
        }
        Ok(selections)
    }

    /// Groups `sessions` by home. Fails if a session is outside any home.
    pub fn group_by_home(&self, sessions: Vec<Session>) -> Result<BTreeMap<Home, Vec<Session>>> {
        let mut sessions_by_home = BTreeMap::<_, Vec<_>>::new();
        for session in sessions {
            sessions_by_home.entry(session.require_home()?.clone()).or_default().push(session);
        }
        Ok(sessions_by_home)
    }
}

//! Parses the NDJSON records of one command as the input of another.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Mutex,
};

use super::CommandContext;
use crate::{
    codec::{chunks::Source, json::Json, lines},
    error::{Result, fail},
    fs::paths,
    home::{Home, Session, session::LogLocation},
};

pub struct InputRecord<'a> {
    json: Json<'a>,
    line_number: u64,
    context: &'a CommandContext,
    /// Keyed by a record's raw `log` and `home` values, which most records repeat.
    session_cache: &'a Mutex<HashMap<Vec<u8>, Session>>,
}

impl InputRecord<'_> {
    pub fn has_kind(&self, kind: &str) -> bool {
        self.json.get("kind").equals_str(kind)
    }

    /// Whether the field `key` is the string `expected`.
    pub fn field_equals(&self, key: &str, expected: &str) -> bool {
        self.json.get(key).equals_str(expected)
    }

    pub fn has_field(&self, key: &str) -> bool {
        self.json.get(key).is_non_null() && self.json.get(key).get_raw_bytes() != b"false"
    }

    pub fn get_integer(&self, key: &str) -> Result<u64> {
        self.json.get(key).as_u64().map_or_else(|| self.fail_missing_field(key), Ok)
    }

    pub fn get_integers(&self, key: &str) -> impl Iterator<Item = u64> {
        self.json.get(key).iter_items().filter_map(Json::as_u64)
    }

    pub fn get_string(&self, key: &str) -> Result<String> {
        self.json.get(key).get_string().map_or_else(|| self.fail_missing_field(key), Ok)
    }

    /// Returns the `log` and `session` of a record that describes an item in the trash.
    pub fn get_trash_record(&self) -> Result<Option<(PathBuf, String)>> {
        self.has_field("trash")
            .then(|| Ok((self.get_string("log")?.into(), self.get_string("session")?)))
            .transpose()
    }

    fn fail_missing_field<T>(&self, key: &str) -> Result<T> {
        fail!(Refused, "the record on line {} has no valid {key} field", self.line_number)
    }

    /// Resolves the session from the record's `log` and `home` fields.
    pub fn resolve_session(&self) -> Result<Session> {
        self.resolve_checked_session(|home| self.require_flag_home(home))
    }

    fn resolve_checked_session(
        &self,
        check_home: impl FnOnce(Option<&Home>) -> Result<()>,
    ) -> Result<Session> {
        let (log, home) = (self.json.get("log"), self.json.get("home"));
        let mut session_cache = self.session_cache.lock().unwrap();
        let key = [log.get_raw_bytes(), home.get_raw_bytes()].concat();
        if let Some(session) = session_cache.get(&key) {
            return Ok(session.clone());
        }
        let Some(log) = log.get_text() else {
            fail!(
                Refused,
                "the record on line {} has no log field; pass the SESSION operand",
                self.line_number
            )
        };
        let session = match home.get_text() {
            Some(home) => Session::from_record(Path::new(&*log), Path::new(&*home))?,
            None => Session::from_path(
                Path::new(&*log),
                self.context.resolver.find_home().ok().as_ref(),
            )?,
        };
        check_home(session.get_home())?;
        session_cache.insert(key, session.clone());
        Ok(session)
    }

    /// Returns the record's home, even if its log is in the trash or missing.
    /// Fails if `operand_session` is set and belongs to a different home.
    pub fn resolve_matching_home(&self, operand_session: Option<&Session>) -> Result<Home> {
        let home = self.resolve_home()?;
        let is_different_home = |other_home: &Home| {
            !paths::is_same_path(&other_home.directory, &home.directory)
                || !paths::is_same_path(&other_home.sessions_root, &home.sessions_root)
        };
        if let Some(operand_session) =
            operand_session.filter(|session| session.get_home().is_none_or(is_different_home))
        {
            fail!(
                NotYours,
                "the record on line {} belongs to a different home than {}; nothing was edited",
                self.line_number,
                operand_session.get_display_name()
            );
        }
        Ok(home)
    }

    fn resolve_home(&self) -> Result<Home> {
        let Some(directory) = self.json.get("home").get_string() else {
            return match self.resolve_session() {
                Ok(Session { location: LogLocation::Home(home), .. }) => Ok(home),
                _ => self.context.resolver.find_home(),
            };
        };
        let mut home = Home::from_directory(directory.into());
        home.sessions_root =
            self.json.get("root").get_string().map_or(home.sessions_root, Into::into);
        self.require_flag_home(Some(&home)).map(|()| home)
    }

    /// Fails if `home` differs from the one that `--home` or `--root` specifies.
    fn require_flag_home(&self, home: Option<&Home>) -> Result<()> {
        let flags = &self.context.flags;
        if flags.home.is_none() && flags.root.is_none() {
            return Ok(());
        }
        let flag_home = self.context.resolver.find_home()?;
        let matches_flags = |home: &Home| {
            (flags.home.is_none() || paths::is_same_path(&home.directory, &flag_home.directory))
                && (flags.root.is_none()
                    || paths::is_same_path(&home.sessions_root, &flag_home.sessions_root))
        };
        if home.is_some_and(matches_flags) || home.is_none() && !self.has_field("home") {
            return Ok(());
        }
        fail!(
            NotYours,
            "the record on line {} belongs to a different home than --home or --root specifies",
            self.line_number
        )
    }

    /// Returns the session to edit: that of the record, which must be `operand_session` if set.
    pub(super) fn resolve_matching_session(
        &self,
        operand_session: Option<&Session>,
    ) -> Result<Session> {
        let Some(operand_session) = operand_session else { return self.resolve_session() };
        let is_same_session = |record_session: Session| {
            let homes = record_session.get_home().zip(operand_session.get_home());
            paths::is_same_path(&record_session.log_path, &operand_session.log_path)
                && homes.is_none_or(|(record_home, operand_home)| {
                    paths::is_same_path(&record_home.directory, &operand_home.directory)
                })
        };
        if self.has_field("log") && !is_same_session(self.resolve_session()?) {
            let (id, name) = (self.get_string("session")?, operand_session.get_display_name());
            fail!(
                NotYours,
                "a record of session {id} does not belong to {name} in this home; nothing was edited"
            );
        }
        Ok(operand_session.clone())
    }
}

impl CommandContext {
    /// Returns the command's home, and with `--stdin` the sessions of the records, which may belong
    /// to other homes. Without `--root`, the records of the command's home select its sessions root.
    pub fn read_sessions_of_any_home(&self) -> Result<(Home, Vec<Session>)> {
        let (mut home, mut sessions) = (self.resolver.find_home()?, Vec::new());
        if self.flags.stdin {
            self.for_each_record(&["session"], &mut |record| {
                let session = record.resolve_checked_session(|_| Ok(()))?;
                let record_home = session.require_home()?;
                if self.flags.root.is_none() && record_home.directory == home.directory {
                    home = record_home.clone();
                }
                sessions.push(session);
                Ok(())
            })?;
        }
        Ok((home, sessions))
    }

    /// Calls `visit` for each record on stdin. Fails on a line whose `kind` is not in `kinds`.
    /// If `kinds` is empty, accepts any record with a `log` field.
    pub fn for_each_record(
        &self,
        kinds: &[&str],
        visit: &mut (dyn FnMut(&InputRecord) -> Result<()> + Send),
    ) -> Result<()> {
        let session_cache = Mutex::default();
        let layout = lines::read_lines(
            Source::from_stream(self.require_piped_stdin()?)?,
            &|_| true,
            &mut |line| {
                let Ok(json) = line.json else {
                    fail!(Refused, "line {} is not single-line JSON; use `jq -c`", line.line_number)
                };
                let line_number = line.line_number;
                let record = InputRecord {
                    json,
                    line_number: line.line_number,
                    context: self,
                    session_cache: &session_cache,
                };
                if record.has_kind("recovery") {
                    return Ok(());
                } else if kinds.is_empty() && !record.has_field("log") {
                    fail!(
                        Refused,
                        "line {line_number} is not a record with a log field; to read a log from stdin, omit --stdin"
                    );
                } else if !(kinds.is_empty()
                    || json.get("kind").equals_any_str(kinds)
                        && (record.has_field("session") || record.has_field("home")))
                {
                    fail!(
                        Refused,
                        "line {line_number} is not a complete {} record as a read command prints it",
                        kinds.join(" or ")
                    );
                }
                visit(&record)
            },
        );
        match layout.map_err(|error| error.with_context("stdin"))?.describe_tail_error() {
            Some(_) => fail!(Refused, "stdin: the last record is truncated; nothing was done"),
            None => Ok(()),
        }
    }
}

//! The crate's error type: a human-readable message and a machine-readable cause.

use std::{fmt, io, path::Path};

use serde::Serialize;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Usage,
    NotFound,
    NotYours,
    HasChildren,
    Refused,
    TooNew,
    Limit,
    Busy,
    Failed,
    /// The reader of stdout closed the pipe.
    Closed,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub cause: Cause,
    pub message: String,
    /// The name of the affected session, which is also the prefix of `message`.
    pub session: Option<String>,
}

impl Error {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into(), session: None }
    }

    /// Prefixes the message with `context`.
    pub fn with_context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// Sets `session` and prefixes the message with `session_name`, unless `session` is set.
    pub fn with_session_context(self, session_name: &str) -> Self {
        match self.session {
            Some(_) => self,
            None => Self { session: Some(session_name.into()), ..self.with_context(session_name) },
        }
    }
}

/// Returns early with an [`Error`] of the given [`Cause`].
#[macro_export]
macro_rules! fail {
    ($cause:ident, $($message:tt)+) => {
        return Err($crate::error::Error::new($crate::error::Cause::$cause, format!($($message)+)))
    };
}
pub use fail;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let is_broken_pipe = error.kind() == io::ErrorKind::BrokenPipe;
        Self::new(if is_broken_pipe { Cause::Closed } else { Cause::Failed }, error.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        io::Error::from(error).into()
    }
}

impl From<lexopt::Error> for Error {
    fn from(error: lexopt::Error) -> Self {
        Self::new(Cause::Usage, error.to_string())
    }
}

pub trait PathContext<T> {
    /// Prefixes the error message with `path`.
    fn with_path_context(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<Error>> PathContext<T> for Result<T, E> {
    fn with_path_context(self, path: &Path) -> Result<T> {
        self.map_err(|error| error.into().with_context(path.display()))
    }
}

/// Maps `NotFound` and `NotADirectory` to `None`. Other errors do not imply absence and propagate.
pub fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

//! Stdout: NDJSON records, or human-readable tables and lines.

use std::{
    env,
    io::{self, BufWriter, IsTerminal, Stdout, Write},
    sync::{LazyLock, Mutex},
};

use serde::Serialize;

use super::{format, progress, table::Table};
use crate::{
    error::{Error, Result},
    fs::paths,
    home::Home,
    ops::RecordSource,
};

/// The human-readable representation of a record.
pub enum TextRecord {
    /// A table row as (heading, cell) pairs.
    Row(Vec<(&'static str, String)>),
    Lines(Vec<String>),
}

/// Serializes `kind`, `source` and `record` as one JSON object, without a trailing LF.
pub fn serialize_record<R: Serialize>(
    kind: &str,
    source: &RecordSource,
    record: &R,
) -> Result<Vec<u8>> {
    #[derive(Serialize)]
    struct RecordEnvelope<'a, R> {
        kind: &'a str,
        #[serde(flatten)]
        source: &'a RecordSource,
        #[serde(flatten)]
        record: &'a R,
    }
    Ok(serde_json::to_vec(&RecordEnvelope { kind, source, record })?)
}

/// Appends the home of `source` to the first of a receipt's `lines`, unless it is the home that a
/// command uses without `--home`.
pub(super) fn append_home_name(source: &RecordSource, mut lines: Vec<String>) -> Vec<String> {
    static DEFAULT_HOME: LazyLock<Option<Home>> =
        LazyLock::new(|| Home::resolve_home(None, None).ok());
    let is_default = |directory: &str| {
        DEFAULT_HOME
            .as_ref()
            .is_some_and(|home| paths::is_same_path(&home.directory, directory.as_ref()))
    };
    if let Some((line, directory)) = lines.first_mut().zip(source.home.as_deref())
        && !is_default(directory)
    {
        *line += &format!(" (home: {directory})");
    }
    lines
}

pub struct Output {
    pub is_text: bool,
    pub has_color: bool,
    stream: Mutex<BufWriter<EscapingWriter>>,
    pub(super) table: Mutex<Table>,
}

impl Output {
    pub fn new(text_override: Option<bool>) -> Self {
        let is_terminal = io::stdout().is_terminal();
        let writer =
            EscapingWriter { stdout: io::stdout(), partial_line: is_terminal.then(Vec::new) };
        Self {
            is_text: text_override.unwrap_or(is_terminal),
            has_color: is_terminal && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
            stream: Mutex::new(BufWriter::with_capacity(128 << 10, writer)),
            table: Mutex::default(),
        }
    }

    pub fn print_record<R: Serialize>(
        &self,
        kind: &str,
        source: &RecordSource,
        record: &R,
        format_text: impl FnOnce() -> TextRecord,
    ) -> Result<()> {
        if self.is_text {
            self.print_text_record(source, format_text())
        } else {
            self.write_line(&serialize_record(kind, source, record)?)
        }
    }

    fn print_text_record(&self, source: &RecordSource, text_record: TextRecord) -> Result<()> {
        match text_record {
            TextRecord::Row(cells) => self.table.lock().unwrap().add_row(source, cells),
            TextRecord::Lines(lines) => {
                lines.iter().try_for_each(|line| {
                    self.write_line(format::escape_single_line(line).as_bytes())
                })?;
            }
        }
        Ok(())
    }

    /// Prints (SGR code, text) `segments` as one line. An empty code leaves its text uncolored.
    pub fn print_colored_line(&self, segments: &[(&str, &str)]) -> Result<()> {
        let colorize =
            |&(sgr_code, segment): &(&str, &str)| match format::escape_control_chars(segment) {
                segment if self.has_color && !sgr_code.is_empty() => {
                    format!("\x1b[{sgr_code}m{segment}\x1b[0m")
                }
                segment => segment.into(),
            };
        let line = segments.iter().map(colorize).collect::<String>();
        if !self.has_color {
            return self.write_line(line.as_bytes());
        }
        progress::stop_reporting();
        self.flush()?;
        Ok(writeln!(io::stdout(), "{line}")?)
    }

    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        self.with_writer(|stream| stream.write_all(bytes))
    }

    pub fn write_line(&self, line: &[u8]) -> Result<()> {
        self.with_writer(|stream| stream.write_all(line).and_then(|()| stream.write_all(b"\n")))
    }

    pub fn with_writer(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let result = write(&mut *self.stream.lock().unwrap());
        result.map_err(|error| Error::from(error).with_context("stdout"))
    }

    pub fn flush(&self) -> Result<()> {
        self.with_writer(|stream| stream.flush())
    }
}

/// Escapes control characters if stdout is a terminal, because even JSON can contain them.
struct EscapingWriter {
    stdout: Stdout,
    /// The bytes after the last LF. `None` if stdout is not a terminal.
    partial_line: Option<Vec<u8>>,
}

impl Write for EscapingWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(line) = &mut self.partial_line else { return self.stdout.write(bytes) };
        progress::stop_reporting();
        let line_end =
            memchr::memrchr(b'\n', bytes).map_or_default(|newline_index| newline_index + 1);
        if line_end > 0 {
            line.extend_from_slice(&bytes[..line_end]);
            self.stdout.write_all(
                format::escape_control_chars(&String::from_utf8_lossy(line)).as_bytes(),
            )?;
            line.clear();
        }
        line.extend_from_slice(&bytes[line_end..]);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stdout.flush()
    }
}

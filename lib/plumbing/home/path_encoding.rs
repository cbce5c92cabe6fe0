//! DSH's naming scheme for project directories, session directories and generation files.

use std::fmt::Write;

pub const LOCK_FILE: &str = "session.lock";

fn push_escaped(name: &mut String, code_unit: u16) {
    match u8::try_from(code_unit) {
        Ok(byte) if byte.is_ascii_alphanumeric() || b"._-".contains(&byte) => {
            name.push(byte.into())
        }
        _ => write!(name, "~{code_unit:04X}").expect("writing to a String cannot fail"),
    }
}

/// Encodes `id` as a directory name. The result is a single path component for any `id`.
pub fn encode_session_directory(id: &str) -> String {
    if matches!(id, "." | "..") {
        return "~002E".repeat(id.len());
    }
    let mut name = String::with_capacity(id.len());
    id.encode_utf16().for_each(|code_unit| push_escaped(&mut name, code_unit));
    name
}

/// Decodes the session id from `directory_name`.
pub fn decode_session_id(directory_name: &str) -> String {
    let mut parts = directory_name.split('~');
    let mut code_units: Vec<_> = parts.next().unwrap_or_default().encode_utf16().collect();
    for part in parts {
        let code_unit = part.get(..4).and_then(|hex| u16::from_str_radix(hex, 16).ok());
        code_units.push(code_unit.unwrap_or(b'~'.into()));
        code_units.extend(part[if code_unit.is_some() { 4 } else { 0 }..].encode_utf16());
    }
    String::from_utf16_lossy(&code_units)
}

pub fn encode_project_directory(cwd: Option<&str>) -> String {
    let Some(cwd) = cwd else { return "_no-cwd".into() };
    let (mut encoded_name, mut after_separator) = (String::new(), false);
    for code_unit in cwd.encode_utf16() {
        let is_separator = u8::try_from(code_unit).is_ok_and(|byte| b"/\\:".contains(&byte));
        if !(is_separator && after_separator) {
            push_escaped(&mut encoded_name, if is_separator { b'-'.into() } else { code_unit });
        }
        after_separator = is_separator;
    }
    match encoded_name.trim_start_matches('-') {
        "" => "--root--".into(),
        encoded_name => format!("--{encoded_name:.251}--"),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation {
    pub version: u64,
    pub is_compressed: bool,
}

impl Generation {
    pub fn format_file_name(self) -> String {
        let version_suffix =
            if self.version == 0 { String::new() } else { format!(".v{}", self.version) };
        format!("session{version_suffix}.jsonl{}", if self.is_compressed { ".zstd" } else { "" })
    }

    pub fn from_file_name(file_name: &str) -> Option<Self> {
        let uncompressed_name = file_name.strip_suffix(".zstd");
        let version_suffix = uncompressed_name
            .unwrap_or(file_name)
            .strip_prefix("session")?
            .strip_suffix(".jsonl")?;
        let version = match version_suffix.strip_prefix(".v") {
            Some(digits) if digits.starts_with(['+', '0']) => return None,
            Some(digits) => digits.parse().ok()?,
            None => version_suffix.is_empty().then_some(0)?,
        };
        Some(Self { version, is_compressed: uncompressed_name.is_some() })
    }
}

//! Changes a log's `cwd`: in the header, and in working-directory events under the old `cwd`.

use std::path::{MAIN_SEPARATOR, is_separator};

use crate::{
    codec::json::{Patch, quote_string},
    error::Result,
    events::{Event, Header, Kind},
};

pub fn patch_header_cwd(old_header: &Header, new_cwd: Option<&str>) -> Result<Header> {
    old_header.apply_patch(|json, patch| match new_cwd {
        Some(new_cwd) => patch.set_member(json, "cwd", quote_string(new_cwd)),
        None => patch.remove_value(json.get("cwd")),
    })
}

/// Returns the patched line if `event` sets a working directory under `old_header.cwd`.
pub fn patch_event_cwd(event: &Event, old_header: &Header, new_cwd: &str) -> Option<Vec<u8>> {
    if event.kind != Kind::WorkingDirectory {
        return None;
    }
    let cwd = event.data.get("cwd").get_text()?;
    let new_path = replace_path_prefix(&cwd, old_header.cwd.as_deref()?, new_cwd)?;
    let mut patch = Patch::default();
    patch.set_member(event.data, "cwd", quote_string(&new_path));
    Some(patch.apply_to_line(event.json))
}

/// Whether `path` starts with a drive letter or is a UNC path.
pub fn is_windows_path(path: &str) -> bool {
    matches!(
        path.as_bytes(),
        [b'\\', b'\\', ..]
            | [b'a'..=b'z' | b'A'..=b'Z', b':']
            | [b'a'..=b'z' | b'A'..=b'Z', b':', b'/' | b'\\', ..]
    )
}

/// Returns `path` below `new_prefix`, if it is `old_prefix` or below it. `path` and `old_prefix`
/// may be from any operating system. Windows paths match in any case, with either separator.
pub fn replace_path_prefix(path: &str, old_prefix: &str, new_prefix: &str) -> Option<String> {
    fn split_path(path: &str) -> impl Iterator<Item = &str> {
        let separators: &[char] = if is_windows_path(path) { &['/', '\\'] } else { &['/'] };
        let components = path.strip_prefix(r"\\?\").unwrap_or(path).split(separators);
        components.filter(|component| !matches!(*component, "" | "."))
    }
    let (is_windows, mut components) = (is_windows_path(path), split_path(path));
    let matches_next = |expected: &str| {
        components.next().is_some_and(|component| {
            component == expected
                || is_windows && component.to_lowercase() == expected.to_lowercase()
        })
    };
    if is_windows != is_windows_path(old_prefix) || !split_path(old_prefix).all(matches_next) {
        return None;
    }
    let mut new_path = new_prefix.to_owned();
    for component in components {
        if component.split(is_separator).any(|name| name == "..") {
            return None;
        } else if !new_path.ends_with(is_separator) {
            new_path.push(MAIN_SEPARATOR);
        }
        new_path += component;
    }
    Some(new_path)
}

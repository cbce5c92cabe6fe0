//! Converts JSON strings, which may contain lone surrogates or invalid UTF-8, to Unicode.

use std::{borrow::Cow, fmt};

use serde::Deserializer;

use super::string_scanner::{self, LONE_SURROGATE};

/// Equivalent to `String::from_utf8_lossy`, but several times faster on valid UTF-8.
pub(super) fn decode_utf8_lossy(bytes: &[u8]) -> Cow<'_, str> {
    simdutf8::basic::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::from)
}

/// Replaces lone surrogates and invalid UTF-8 in `json` with U+FFFD, for strict parsers.
pub fn make_well_formed(json: &[u8]) -> Cow<'_, str> {
    let (mut text, mut offset) = (decode_utf8_lossy(json), 0);
    while let Some(relative_offset) =
        text.as_bytes().get(offset..).and_then(|remaining| memchr::memchr(b'\\', remaining))
    {
        let start = offset + relative_offset;
        let (end, metadata) =
            string_scanner::parse_rare_escape(text.as_bytes(), start, 0).unwrap_or((start + 2, 0));
        if metadata & LONE_SURROGATE != 0 {
            text.to_mut().replace_range(start..end, "\\ufffd");
        }
        offset = end;
    }
    text
}

/// Returns the content of the JSON `string` as WTF-8, which preserves lone surrogates.
#[inline(never)]
pub(super) fn unescape_string(string: &[u8]) -> Vec<u8> {
    struct BytesVisitor;
    impl serde::de::Visitor<'_> for BytesVisitor {
        type Value = Vec<u8>;
        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a string")
        }
        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
            Ok(bytes.to_vec())
        }
    }
    serde_json::Deserializer::from_slice(string).deserialize_bytes(BytesVisitor).unwrap_or_default()
}

/// Replaces each surrogate in `wtf8` with one U+FFFD. A lossy conversion would produce three.
pub(super) fn replace_surrogates(wtf8: &mut [u8]) {
    let mut offset = 0;
    while let Some(relative_offset) = memchr::memchr(0xed, &wtf8[offset..]) {
        offset += relative_offset;
        if let Some(surrogate @ [_, 0xa0..=0xbf, _]) = wtf8.get_mut(offset..offset + 3) {
            surrogate.copy_from_slice("\u{fffd}".as_bytes());
        }
        offset += 1;
    }
}

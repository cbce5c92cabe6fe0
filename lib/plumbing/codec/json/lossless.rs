//! Round-trips JSON through Serde even if it contains lone surrogates, which JavaScript writes but
//! a Rust string cannot hold. In memory, such a code unit is `MARKER` and its four hex digits.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// A Unicode noncharacter. Where it occurs in the input, it is encoded like a lone surrogate.
const MARKER: char = '\u{fdd0}';

pub fn parse_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    let text = text.replace(MARKER, r"\ufdd0");
    let parse_escape =
        |text: &str| u16::from_str_radix(text.strip_prefix(r"\u")?.get(..4)?, 16).ok();
    let (mut encoded, mut remaining) = (String::new(), text.as_str());
    while let Some(offset) = remaining.find('\\') {
        encoded += &remaining[..offset];
        remaining = &remaining[offset..];
        let escape_length =
            match (parse_escape(remaining), remaining.get(6..).and_then(parse_escape)) {
                (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => 12,
                (Some(0xd800..=0xdfff | 0xfdd0), _) => {
                    encoded.push(MARKER);
                    remaining = &remaining[2..];
                    4
                }
                _ => remaining.ceil_char_boundary(2),
            };
        encoded += &remaining[..escape_length];
        remaining = &remaining[escape_length..];
    }
    serde_json::from_str(&(encoded + remaining))
}

/// Formats `value`, whose strings came from [`parse_json`], with a final line feed.
pub fn format_json(value: &Value, is_indented: bool) -> String {
    let text = if is_indented { format!("{value:#}\n") } else { format!("{value}\n") };
    text.replace(MARKER, r"\u")
}

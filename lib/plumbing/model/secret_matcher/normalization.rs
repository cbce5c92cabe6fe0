//! Maps a text and its JSON-escaped forms, of any depth, to the same bytes.
//!
//! Backslashes are dropped, `\uXXXX` is decoded, a tab or line end becomes the letter of its escape,
//! and a character above U+FFFF becomes its two surrogates, as a stream can split them.

use std::ops::Range;

/// Parses `uXXXX` at the start of `text`.
pub(super) fn parse_code_unit(text: &[u8]) -> Option<u16> {
    let digits = text.strip_prefix(b"u")?.get(..4)?;
    digits
        .iter()
        .try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)? as u16))
}

fn append_code_unit(unit: u16, output: &mut Vec<u8>) {
    let get_continuation = |shift: u16| 0x80 | (unit >> shift & 63) as u8;
    match unit {
        0x09 => output.push(b't'),
        0x0a => output.push(b'n'),
        0x0d => output.push(b'r'),
        0x5c => {}
        ..0x80 => output.push(unit as u8),
        0x80..0x800 => output.extend([0xc0 | (unit >> 6) as u8, get_continuation(0)]),
        _ => output.extend([0xe0 | (unit >> 12) as u8, get_continuation(6), get_continuation(0)]),
    }
}

/// Appends the normalized form of the escape or byte that starts `text`. Returns its source length.
fn append_next(text: &[u8], output: &mut Vec<u8>) -> usize {
    let backslash_count = text.iter().take_while(|&&byte| byte == b'\\').count();
    let rest = &text[backslash_count..];
    if backslash_count > 0 {
        if let Some(unit) = parse_code_unit(rest) {
            append_code_unit(unit, output);
            return backslash_count + 5;
        }
        let is_escape = |byte: &&u8| {
            br#""/"#.contains(byte) || backslash_count % 2 == 1 && b"bfnrt".contains(byte)
        };
        let escaped_byte = rest.first().filter(is_escape);
        output.extend(escaped_byte);
        return backslash_count + usize::from(escaped_byte.is_some());
    }
    if text[0] >= 0xf0
        && let Some(Ok(character)) = text.get(..4).map(str::from_utf8)
    {
        character.encode_utf16().for_each(|unit| append_code_unit(unit, output));
        return 4;
    }
    match text[0] {
        byte @ ..0x80 => append_code_unit(byte.into(), output),
        byte => output.push(byte),
    }
    1
}

pub(super) fn normalize_escapes(mut text: &[u8]) -> Vec<u8> {
    let mut output = Vec::with_capacity(text.len());
    while let Some(offset) = text.iter().position(|byte| matches!(byte, ..b' ' | b'\\' | 0xf0..)) {
        output.extend_from_slice(&text[..offset]);
        text = &text[offset + append_next(&text[offset..], &mut output)..];
    }
    output.extend_from_slice(text);
    output
}

/// Maps sorted, disjoint `ranges` of the normalized form of `text` to ranges of `text`.
pub(super) fn map_to_source_ranges(text: &[u8], ranges: &[Range<usize>]) -> Vec<Range<usize>> {
    let (mut source_range, mut normalized_end, mut buffer) = (0..0, 0, Vec::new());
    let mut find_source_of = |normalized_offset: usize| {
        while normalized_end <= normalized_offset {
            buffer.clear();
            let start = source_range.end;
            source_range = start..start + append_next(&text[start..], &mut buffer);
            normalized_end += buffer.len();
        }
        source_range.clone()
    };
    ranges
        .iter()
        .map(|range| find_source_of(range.start).start..find_source_of(range.end - 1).end)
        .collect()
}

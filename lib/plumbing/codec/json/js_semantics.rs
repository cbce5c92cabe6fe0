//! Length and equality of JSON values, with JavaScript semantics.

use std::{borrow::Cow, collections::BTreeMap, hash::BuildHasher, sync::LazyLock};

use foldhash::quality::RandomState;

use super::{Json, string_scanner::LONE_SURROGATE};

impl<'a> Json<'a> {
    /// Returns a string's JavaScript `length` in UTF-16 code units, or 0 for other values.
    pub fn get_utf16_length(self) -> u64 {
        match self.get_raw_bytes() {
            [b'"', content @ .., _] => {
                count_utf16_units(content) - u64::from(self.token.metadata & !LONE_SURROGATE)
            }
            _ => 0,
        }
    }

    /// Returns `JSON.stringify(value).length`, excluding the member `omitted_key`.
    pub fn compute_stringified_length(self, omitted_key: Option<&str>) -> u64 {
        let add_delimiters = |(sum, count): (u64, u64)| 2 + sum + count.saturating_sub(1);
        let accumulate = |(sum, count), length| (sum + length, count + 1);
        if self.is_object() {
            let members = self.collect_distinct_members(omitted_key).into_values();
            let lengths = members.map(|(key, value)| {
                key.compute_stringified_length(None) + 1 + value.compute_stringified_length(None)
            });
            add_delimiters(lengths.fold((0, 0), accumulate))
        } else if self.is_array() {
            add_delimiters(
                self.iter_items()
                    .map(|item| item.compute_stringified_length(None))
                    .fold((0, 0), accumulate),
            )
        } else if self.is_string() {
            2 + self.get_utf16_length() + compute_escape_overhead(&self.get_string_bytes())
        } else {
            match self.as_f64() {
                Some(number) if number.is_finite() => {
                    ryu_js::Buffer::new().format_finite(number).len() as u64
                }
                Some(_) => "null".len() as u64,
                None => self.get_raw_bytes().len() as u64,
            }
        }
    }

    /// Returns the integer that JavaScript's numeric coercion produces for this value.
    pub fn coerce_to_integer(self) -> Option<i64> {
        match self.get_raw_bytes() {
            b"null" | b"false" | b"[]" | br#""""# => Some(0),
            b"true" => Some(1),
            [b'"', digits @ .., _] => {
                str::from_utf8(digits).ok()?.parse::<i32>().ok().map(i64::from)
            }
            _ => self.as_i64(),
        }
    }

    /// Whether two values are deeply equal, ignoring key order, whitespace and escapes.
    pub fn is_deep_equal(self, other: Json) -> bool {
        self.get_raw_bytes() == other.get_raw_bytes()
            || self.compute_digest(&[]) == other.compute_digest(&[])
    }

    /// Returns a hash that deeply equal values share, excluding the member at `omitted_path`.
    pub fn compute_digest(self, omitted_path: &[&str]) -> u64 {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        if self.is_object() {
            let members = self.iter_members().filter_map(|(key, value)| match omitted_path {
                [last_key] if key.equals_str(last_key) => None,
                [first_key, remaining_path @ ..] if key.equals_str(first_key) => {
                    Some((key.compute_digest(&[]), value.compute_digest(remaining_path)))
                }
                _ => Some((key.compute_digest(&[]), value.compute_digest(&[]))),
            });
            let mut members: Vec<_> = members.collect();
            members.reverse();
            members.sort_by_key(|&(key, _)| key);
            members.dedup_by_key(|&mut (key, _)| key);
            HASHER.hash_one((b'{', members))
        } else if self.is_array() {
            self.iter_items().fold(0, |prefix_hash, item| {
                HASHER.hash_one((b'[', prefix_hash, item.compute_digest(omitted_path)))
            })
        } else if self.is_string() {
            HASHER.hash_one((b'"', self.get_string_bytes()))
        } else if let Some(number) = self.as_f64() {
            HASHER.hash_one((b'0', number.to_bits()))
        } else {
            HASHER.hash_one(self.get_raw_bytes())
        }
    }

    fn collect_distinct_members(
        self,
        omitted_key: Option<&str>,
    ) -> BTreeMap<Cow<'a, [u8]>, (Self, Self)> {
        let included_members = self
            .iter_members()
            .filter(|(key, _)| omitted_key.is_none_or(|name| !key.equals_str(name)));
        included_members.map(|(key, value)| (key.get_string_bytes(), (key, value))).collect()
    }
}

/// Counts per chunk, so that non-ASCII text slows only its own chunk, which fits in the CPU cache.
fn count_utf16_units(mut utf8: &[u8]) -> u64 {
    const CHUNK_BYTES: usize = 4096;
    let mut length = 0;
    while let Some(remaining) = utf8.get(CHUNK_BYTES..) {
        let continuation_bytes = remaining.iter().take_while(|&&byte| byte & 0xc0 == 0x80).count();
        let chunk;
        (chunk, utf8) = utf8.split_at(CHUNK_BYTES + continuation_bytes);
        length += count_chunk_utf16_units(chunk);
    }
    length + count_chunk_utf16_units(utf8)
}

fn count_chunk_utf16_units(utf8: &[u8]) -> u64 {
    if utf8.is_ascii() {
        return utf8.len() as u64;
    }
    let Ok(text) = simdutf8::basic::from_utf8(utf8) else {
        return String::from_utf8_lossy(utf8).encode_utf16().count() as u64;
    };
    // Summed as `u8` in blocks too short to overflow, so that the loop is vectorized.
    let surrogate_pair_counts =
        utf8.chunks(128).map(|block| block.iter().map(|&byte| u8::from(byte >= 0xf0)).sum::<u8>());
    text.chars().count() as u64 + surrogate_pair_counts.map(u64::from).sum::<u64>()
}

/// Returns the number of code units that the escapes of `JSON.stringify` add to `wtf8`.
fn compute_escape_overhead(wtf8: &[u8]) -> u64 {
    let overheads = wtf8.iter().enumerate().map(|(index, byte)| match byte {
        b'"' | b'\\' | b'\x08' | b'\x0c' | b'\n' | b'\r' | b'\t' => 1,
        0..0x20 => 5,
        0xed if wtf8.get(index + 1) >= Some(&0xa0) => 5,
        _ => 0,
    });
    overheads.sum()
}

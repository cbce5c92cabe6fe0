//! A JSON reader with JavaScript semantics. Values borrow from their line.
//!
//! serde_json writes all output but cannot read a log: a `Value` cannot represent a lone surrogate,
//! and building one per line takes several times as long as decompressing the line.

mod js_semantics;
pub mod lossless;
mod patch;
mod scan;
mod string_scanner;
mod unescape;

use std::{borrow::Cow, fmt, iter, ops::Range};

pub use patch::{Patch, quote_string, quote_wtf8};
pub use scan::{SyntaxError, Token, scan_line};
use string_scanner::{LONE_SURROGATE, StringScanner};
pub use unescape::make_well_formed;
use unescape::{decode_utf8_lossy, replace_surrogates, unescape_string};

pub const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

/// A value, or [`Json::MISSING`], so that lookups chain as `?.` does in JavaScript.
#[derive(Clone, Copy)]
pub struct Json<'a> {
    line: &'a [u8],
    token: Token,
    descendants: &'a [Token],
}

/// An owned line with its tokens, for values that outlive a pass over the log.
pub struct Document {
    line: Vec<u8>,
    tape: Vec<Token>,
}

impl Document {
    pub fn parse(line: impl Into<Vec<u8>>) -> Result<Self, SyntaxError> {
        let line = line.into();
        let mut tape = Vec::new();
        scan_line(&line, &mut tape)?;
        Ok(Self { line, tape })
    }

    pub fn get_root(&self) -> Json<'_> {
        Json::new(&self.line, &self.tape)
    }
}

impl<'a> Json<'a> {
    pub const MISSING: Self =
        Self { line: &[], token: Token { start: 0, end: 0, metadata: 0 }, descendants: &[] };

    /// Creates the value whose token is `tape[0]`.
    #[inline]
    pub fn new(line: &'a [u8], tape: &'a [Token]) -> Self {
        let token = tape[0];
        Self { line, token, descendants: &tape[1..count_tokens(token)] }
    }

    /// Returns the byte range of the value in its line.
    pub fn get_range(self) -> Range<usize> {
        self.token.start as usize..self.token.end as usize
    }

    /// Returns the source bytes of the value.
    #[inline]
    pub fn get_raw_bytes(self) -> &'a [u8] {
        &self.line[self.get_range()]
    }

    #[inline]
    fn get_first_byte(self) -> u8 {
        scan::peek_byte(self.line, self.token.start as usize)
    }

    pub fn exists(self) -> bool {
        self.token.end != 0
    }

    pub fn is_object(self) -> bool {
        self.get_first_byte() == b'{'
    }

    pub fn is_array(self) -> bool {
        self.get_first_byte() == b'['
    }

    pub fn is_string(self) -> bool {
        self.get_first_byte() == b'"'
    }

    pub fn is_non_empty_string(self) -> bool {
        self.is_string() && self.get_raw_bytes().len() > 2
    }

    pub fn is_null(self) -> bool {
        self.get_first_byte() == b'n'
    }

    /// Whether this is neither missing nor null.
    pub fn is_non_null(self) -> bool {
        self.exists() && !self.is_null()
    }

    pub fn is_true(self) -> bool {
        self.get_first_byte() == b't'
    }

    pub fn is_bool(self) -> bool {
        matches!(self.get_first_byte(), b't' | b'f')
    }

    pub fn is_empty_array(self) -> bool {
        self.is_array() && self.iter_items().next().is_none()
    }

    /// Whether the value is missing or satisfies `predicate`.
    pub fn is_missing_or(self, predicate: impl FnOnce(Self) -> bool) -> bool {
        !self.exists() || predicate(self)
    }

    pub fn or(self, fallback: Self) -> Self {
        if self.is_non_null() { self } else { fallback }
    }

    /// Whether this is the string `text`.
    #[inline]
    pub fn equals_str(self, text: &str) -> bool {
        self.is_string() && token_equals_str(self.line, self.token, text)
    }

    pub fn equals_any_str(self, texts: &[&str]) -> bool {
        texts.iter().any(|text| self.equals_str(text))
    }

    /// Returns a string's content as WTF-8, or an empty slice for other values.
    pub fn get_string_bytes(self) -> Cow<'a, [u8]> {
        match self.get_raw_bytes() {
            [b'"', content @ .., _] if self.token.metadata == 0 => content.into(),
            raw_bytes @ [b'"', ..] => unescape_string(raw_bytes).into(),
            _ => Cow::default(),
        }
    }

    /// Returns a string's content, with U+FFFD for lone surrogates and invalid UTF-8.
    pub fn get_text(self) -> Option<Cow<'a, str>> {
        self.is_string().then(|| match self.get_string_bytes() {
            Cow::Borrowed(bytes) => decode_utf8_lossy(bytes),
            Cow::Owned(mut bytes) => {
                replace_surrogates(&mut bytes);
                decode_utf8_lossy(&bytes).into_owned().into()
            }
        })
    }

    pub fn get_string(self) -> Option<String> {
        self.get_text().map(Cow::into_owned)
    }

    pub fn as_f64(self) -> Option<f64> {
        matches!(self.get_first_byte(), b'-' | b'0'..=b'9')
            .then(|| str::from_utf8(self.get_raw_bytes()).ok()?.parse().ok())?
    }

    /// Returns the value if it is a safe integer in any notation, such as `1e3`.
    #[inline]
    pub fn as_i64(self) -> Option<i64> {
        match parse_leading_digits(self.get_raw_bytes()) {
            Some((number, [])) => Some(number as i64),
            _ => self
                .as_f64()
                .filter(|number| number.fract() == 0.0 && number.abs() <= MAX_SAFE_INTEGER as f64)
                .map(|number| number as i64),
        }
    }

    /// Returns the value if it is a non-negative safe integer.
    #[inline]
    pub fn as_u64(self) -> Option<u64> {
        self.as_i64().filter(|_| self.get_first_byte() != b'-').map(|count| count as u64)
    }

    pub fn is_u64(self) -> bool {
        self.as_u64().is_some()
    }

    pub fn is_positive_integer(self) -> bool {
        self.as_u64() > Some(0)
    }

    /// Returns the member `key` of an object. The last of duplicate keys takes precedence.
    // Inlining lets the compiler compare `key` as a constant, without calling memcmp.
    #[inline(always)]
    pub fn get(self, key: &str) -> Self {
        let tape = if self.is_object() { self.descendants } else { &[] };
        let (mut token_index, mut match_index) = (0, None);
        while let Some([key_token, value, ..]) = tape.get(token_index..) {
            if token_equals_str(self.line, *key_token, key) {
                match_index = Some(token_index + 1);
            }
            token_index += 1 + count_tokens(*value);
        }
        match_index.map_or(Self::MISSING, |token_index| Self::new(self.line, &tape[token_index..]))
    }

    /// Returns the nested value at the path `keys`.
    pub fn get_path(self, keys: &[&str]) -> Self {
        keys.iter().fold(self, |json, key| json.get(key))
    }

    /// Iterates over an object's keys and values in source order.
    pub fn iter_members(self) -> impl Iterator<Item = (Self, Self)> {
        let mut tape = if self.is_object() { self.descendants } else { &[] };
        iter::from_fn(move || {
            let (&token, remaining) = tape.split_first()?;
            let value = Self::new(self.line, remaining);
            tape = &remaining[1 + value.descendants.len()..];
            Some((Self { line: self.line, token, descendants: &[] }, value))
        })
    }

    /// Whether this is an object whose keys are all in `keys`.
    pub fn has_only_keys(self, keys: &[&str]) -> bool {
        self.is_object() && self.iter_members().all(|(key, _)| key.equals_any_str(keys))
    }

    /// Iterates over an array's items.
    pub fn iter_items(self) -> impl Iterator<Item = Self> {
        let line = self.line;
        let mut tape = self.descendants;
        let (mut offset, end) = if self.is_array() {
            (self.get_range().start + 1, self.get_range().end)
        } else {
            (0, 0)
        };
        let mut string_scanner = StringScanner::default();
        iter::from_fn(move || {
            offset = scan::skip_whitespace(line, offset);
            let item = match scan::peek_byte(line, offset) {
                _ if offset + 1 >= end => return None,
                b'{' | b'[' => {
                    let item = Self::new(line, tape);
                    tape = &tape[1 + item.descendants.len()..];
                    item
                }
                _ => Self {
                    line,
                    token: scan::scan_scalar(line, offset, &mut string_scanner).ok()?,
                    descendants: &[],
                },
            };
            offset = scan::skip_whitespace(line, item.get_range().end) + 1;
            Some(item)
        })
    }

    /// Whether this string, or the string of any nested member, contains a lone surrogate.
    pub fn has_lone_surrogate(self) -> bool {
        iter::once(&self.token)
            .chain(self.descendants)
            .any(|token| token.metadata & LONE_SURROGATE != 0)
    }
}

/// Formats the source text of the value, truncated to 80 characters for messages.
impl fmt::Display for Json<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.get_raw_bytes() {
            [] => formatter.write_str("nothing"),
            raw_bytes => write!(
                formatter,
                "{:.80}",
                String::from_utf8_lossy(&raw_bytes[..raw_bytes.len().min(320)])
            ),
        }
    }
}

#[inline(always)]
fn count_tokens(token: Token) -> usize {
    1 + if token.metadata & scan::CONTAINER_FLAG != 0 {
        (token.metadata ^ scan::CONTAINER_FLAG) as usize
    } else {
        0
    }
}

#[inline(always)]
fn token_equals_str(line: &[u8], token: Token, text: &str) -> bool {
    let (start, end) = (token.start as usize, token.end as usize);
    if token.metadata == 0 {
        end - start == text.len() + 2 && &line[start + 1..][..text.len()] == text.as_bytes()
    } else {
        end - start <= 6 * text.len() + 2 && escaped_string_equals(&line[start..end], text)
    }
}

#[cold]
fn escaped_string_equals(string: &[u8], text: &str) -> bool {
    unescape_string(string) == text.as_bytes()
}

/// Parses up to 15 leading digits of `bytes`. Returns the number and the remaining bytes.
#[inline]
pub fn parse_leading_digits(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (mut number, mut length) = (0, 0);
    while let Some(digit @ b'0'..=b'9') = bytes.get(length).filter(|_| length < 15) {
        number = number * 10 + u64::from(digit - b'0');
        length += 1;
    }
    (length > 0).then(|| (number, &bytes[length..]))
}

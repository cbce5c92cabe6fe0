//! A single validating pass over a line that records the offsets of its values without copying.
//!
//! It accepts what JavaScript's `JSON.parse` accepts, lone surrogates and invalid UTF-8 included.

use std::fmt;

use super::string_scanner::StringScanner;
use crate::limits;

/// A value's byte range in its line. Scalar array items have no token: a model stream has millions.
#[derive(Clone, Copy, Debug)]
pub struct Token {
    pub(super) start: u32,
    pub(super) end: u32,
    /// For a container: the number of descendant tokens, plus [`CONTAINER_FLAG`]. For a string: the
    /// bytes in its escapes minus the UTF-16 units they encode, plus the flag `LONE_SURROGATE`.
    pub(super) metadata: u32,
}

pub(super) const CONTAINER_FLAG: u32 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyntaxError {
    UnexpectedByte { offset: u32 },
    TooDeep,
    TooManyValues,
}

impl fmt::Display for SyntaxError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::UnexpectedByte { offset: at } => {
                write!(formatter, "is not JSON (column {})", at + 1)
            }
            Self::TooDeep => write!(
                formatter,
                "exceeds the nesting limit of {} levels",
                limits::MAX_NESTING_DEPTH
            ),
            Self::TooManyValues => {
                write!(formatter, "exceeds the limit of {} values", limits::MAX_LINE_VALUES)
            }
        }
    }
}

pub(super) type ScanResult<T> = Result<T, SyntaxError>;

#[cold]
pub(super) fn report_syntax_error<T>(offset: usize) -> ScanResult<T> {
    Err(SyntaxError::UnexpectedByte { offset: offset as u32 })
}

/// Appends the tokens of `line` to `tape`. On error, the appended tokens are invalid.
pub fn scan_line(line: &[u8], tape: &mut Vec<Token>) -> ScanResult<()> {
    let max_tape_length = tape.len() + limits::MAX_LINE_VALUES;
    let end = Scanner { line, tape, max_tape_length, string_scanner: StringScanner::default() }
        .scan_value(skip_whitespace(line, 0), 0)?;
    match skip_whitespace(line, end) {
        end if end == line.len() => Ok(()),
        end => report_syntax_error(end),
    }
}

struct Scanner<'a> {
    line: &'a [u8],
    tape: &'a mut Vec<Token>,
    max_tape_length: usize,
    string_scanner: StringScanner,
}

impl Scanner<'_> {
    #[inline(always)]
    fn scan_value(&mut self, offset: usize, depth: usize) -> ScanResult<usize> {
        if let b'{' | b'[' = peek_byte(self.line, offset) {
            return self.scan_container(offset, depth + 1);
        }
        let token = scan_scalar(self.line, offset, &mut self.string_scanner)?;
        self.tape.push(token);
        Ok(token.end as usize)
    }

    fn scan_container(&mut self, start: usize, depth: usize) -> ScanResult<usize> {
        if depth > limits::MAX_NESTING_DEPTH {
            return Err(SyntaxError::TooDeep);
        }
        let index = self.require_capacity()?;
        self.tape.push(Token { start: start as u32, end: 0, metadata: 0 });
        let first_offset = skip_whitespace(self.line, start + 1);
        let end = match (self.line[start], peek_byte(self.line, first_offset)) {
            (b'{', b'}') | (b'[', b']') => first_offset + 1,
            (b'{', _) => self.scan_members(first_offset, depth)?,
            _ => self.scan_items(first_offset, depth)?,
        };
        self.tape[index].metadata = (self.tape.len() - index - 1) as u32 | CONTAINER_FLAG;
        self.tape[index].end = end as u32;
        Ok(end)
    }

    #[inline(always)]
    fn require_capacity(&self) -> ScanResult<usize> {
        if self.tape.len() < self.max_tape_length {
            Ok(self.tape.len())
        } else {
            Err(SyntaxError::TooManyValues)
        }
    }

    #[inline(always)]
    fn scan_members(&mut self, mut offset: usize, depth: usize) -> ScanResult<usize> {
        let line = self.line;
        loop {
            self.require_capacity()?;
            if peek_byte(line, offset) != b'"' {
                return report_syntax_error(offset);
            }
            let key = self.string_scanner.scan_string(line, offset)?;
            self.tape.push(key);
            offset = skip_whitespace(line, key.end as usize);
            if peek_byte(line, offset) != b':' {
                return report_syntax_error(offset);
            }
            offset =
                skip_whitespace(line, self.scan_value(skip_whitespace(line, offset + 1), depth)?);
            match peek_byte(line, offset) {
                b',' => offset = skip_whitespace(line, offset + 1),
                b'}' => return Ok(offset + 1),
                _ => return report_syntax_error(offset),
            }
        }
    }

    #[inline(always)]
    fn scan_items(&mut self, mut offset: usize, depth: usize) -> ScanResult<usize> {
        let line = self.line;
        loop {
            let end = match peek_byte(line, offset) {
                b'{' | b'[' => self.scan_container(offset, depth + 1)?,
                // Fast path: most delays in a model stream are single digits.
                b'0'..=b'9' if peek_byte(line, offset + 1) == b',' => offset + 1,
                _ => scan_scalar(line, offset, &mut self.string_scanner)?.end as usize,
            };
            offset = skip_whitespace(line, end);
            match peek_byte(line, offset) {
                b',' => offset = skip_whitespace(line, offset + 1),
                b']' => return Ok(offset + 1),
                _ => return report_syntax_error(offset),
            }
        }
    }
}

/// Returns the byte at `offset`, or NUL past the end of `line`. No grammar rule accepts NUL.
#[inline(always)]
pub(super) fn peek_byte(line: &[u8], offset: usize) -> u8 {
    line.get(offset).copied().unwrap_or(0)
}

#[inline(always)]
pub(super) fn skip_whitespace(line: &[u8], mut offset: usize) -> usize {
    while peek_byte(line, offset) <= b' '
        && matches!(peek_byte(line, offset), b' ' | b'\t' | b'\r' | b'\n')
    {
        offset += 1;
    }
    offset
}

#[inline(always)]
pub(super) fn scan_scalar(
    line: &[u8],
    offset: usize,
    string_scanner: &mut StringScanner,
) -> ScanResult<Token> {
    let scan_literal = |literal: &[u8]| {
        if line[offset..].starts_with(literal) {
            Ok(offset + literal.len())
        } else {
            report_syntax_error(offset)
        }
    };
    let end = match peek_byte(line, offset) {
        b'"' => return string_scanner.scan_string(line, offset),
        b'0'..=b'9' => scan_number(line, offset)?,
        b'-' => scan_number(line, offset + 1)?,
        b't' => scan_literal(b"true")?,
        b'f' => scan_literal(b"false")?,
        b'n' => scan_literal(b"null")?,
        _ => return report_syntax_error(offset),
    };
    Ok(Token { start: offset as u32, end: end as u32, metadata: 0 })
}

#[inline(always)]
fn scan_number(line: &[u8], offset: usize) -> ScanResult<usize> {
    let scan_digits = |start: usize| {
        let mut end = start;
        while peek_byte(line, end).is_ascii_digit() {
            end += 1;
        }
        if end > start { Ok(end) } else { report_syntax_error(start) }
    };
    let mut offset =
        if peek_byte(line, offset) == b'0' { offset + 1 } else { scan_digits(offset)? };
    if peek_byte(line, offset) == b'.' {
        offset = scan_digits(offset + 1)?;
    }
    if peek_byte(line, offset) | 0x20 == b'e' {
        offset = scan_digits(
            offset + 1 + usize::from(matches!(peek_byte(line, offset + 1), b'+' | b'-')),
        )?;
    }
    Ok(offset)
}

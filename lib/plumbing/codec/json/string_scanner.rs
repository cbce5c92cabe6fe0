//! Finds the end of JSON strings in 64-byte blocks, without a branch per escape.
//!
//! Source code has an escape every few dozen bytes, and a model stream a string every nine bytes.

use wide::u8x16;

use super::scan::{ScanResult, Token, peek_byte, report_syntax_error};

pub(super) const LONE_SURROGATE: u32 = 1 << 31;

/// Bit masks with one bit per byte of `start..end`. No escape crosses either boundary.
#[derive(Default)]
pub(super) struct StringScanner {
    start: usize,
    end: usize,
    /// The backslashes of the common escapes.
    escape_mask: u64,
    /// Closing quotes, control bytes, and the backslashes of other escapes.
    stop_mask: u64,
}

impl StringScanner {
    /// Scans the string whose opening quote is at `start`. `start` must increase between calls.
    #[inline(always)]
    pub fn scan_string(&mut self, line: &[u8], start: usize) -> ScanResult<Token> {
        let (mut offset, mut metadata) = (start + 1, 0);
        loop {
            if offset >= self.end {
                *self = Self::scan_block(line, offset);
            }
            let stop_mask = self.stop_mask >> (offset - self.start);
            let escape_mask = self.escape_mask >> (offset - self.start);
            if stop_mask == 0 {
                metadata += escape_mask.count_ones();
                offset = self.end;
                continue;
            }
            let skipped_escapes = escape_mask & (stop_mask - 1) & !stop_mask;
            if skipped_escapes != 0 {
                metadata += skipped_escapes.count_ones();
            }
            offset += stop_mask.trailing_zeros() as usize;
            if peek_byte(line, offset) == b'"' {
                return Ok(Token { start: start as u32, end: offset as u32 + 1, metadata });
            }
            (offset, metadata) = parse_rare_escape(line, offset, metadata)?;
        }
    }

    #[inline(always)]
    fn scan_block(line: &[u8], start: usize) -> Self {
        let remaining = line.get(start..).unwrap_or_default();
        let mut padded_block;
        let bytes = match remaining.first_chunk::<64>() {
            Some(bytes) => bytes,
            None => {
                padded_block = [0; 64];
                padded_block[..remaining.len()].copy_from_slice(remaining);
                &padded_block
            }
        };
        let match_byte = |bytes: u8x16, byte| bytes.simd_eq(u8x16::splat(byte));
        let backslashes = compute_mask(bytes, |lane| match_byte(lane, b'\\'));
        let stop_mask = compute_mask(bytes, |lane| {
            match_byte(lane, b'"') | lane.min(u8x16::splat(0x1f)).simd_eq(lane)
        });
        if backslashes == 0 {
            return Self { start, end: start + 64, escape_mask: 0, stop_mask };
        }
        // In a run of backslashes, every second one starts an escape. The subtraction propagates
        // the parity of each run, as in Langdale and Lemire's simdjson.
        const ODD_BITS: u64 = 0xaaaa_aaaa_aaaa_aaaa;
        let escape_mask =
            (((backslashes << 1) | ODD_BITS).wrapping_sub(backslashes) ^ ODD_BITS) & backslashes;
        let escape_letters = compute_mask(bytes, |lane| {
            match_byte(lane, b'n')
                | match_byte(lane, b'"')
                | match_byte(lane, b't')
                | match_byte(lane, b'r')
        });
        let common_escapes = escape_mask & ((escape_letters | backslashes) >> 1);
        let rare_escapes = escape_mask & !common_escapes & (u64::MAX >> 1);
        let end = start + 64 - (escape_mask >> 63) as usize;
        Self {
            start,
            end,
            escape_mask: common_escapes,
            stop_mask: stop_mask & !(escape_mask << 1) | rare_escapes,
        }
    }
}

#[inline(always)]
fn compute_mask(bytes: &[u8; 64], predicate: impl Fn(u8x16) -> u8x16) -> u64 {
    let lanes = bytes.as_chunks().0.iter().enumerate();
    lanes.fold(0, |mask, (lane_index, &lane_bytes)| {
        mask | u64::from(predicate(u8x16::from_array(lane_bytes)).to_bitmask()) << (16 * lane_index)
    })
}

/// Returns the end offset of the escape at `offset`, and `metadata` updated for that escape.
#[inline(never)]
pub(super) fn parse_rare_escape(
    line: &[u8],
    offset: usize,
    metadata: u32,
) -> ScanResult<(usize, u32)> {
    let parse_code_unit = |offset: usize| {
        let hex = line.get(offset..offset + 6)?.strip_prefix(b"\\u")?;
        hex.iter()
            .try_fold(0, |code_unit, &digit| Some(code_unit * 16 + char::from(digit).to_digit(16)?))
    };
    match parse_code_unit(offset) {
        None if matches!(line.get(offset..offset + 2), Some(br"\/" | br"\b" | br"\f")) => {
            Ok((offset + 2, metadata + 1))
        }
        None => report_syntax_error(offset),
        Some(0xd800..0xdc00) if matches!(parse_code_unit(offset + 6), Some(0xdc00..0xe000)) => {
            Ok((offset + 12, metadata + 10))
        }
        Some(0xd800..0xe000) => Ok((offset + 6, (metadata + 5) | LONE_SURROGATE)),
        Some(_) => Ok((offset + 6, metadata + 5)),
    }
}

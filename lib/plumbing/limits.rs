//! Input limits. dsh-plumbing(7) documents the same values.

pub const MIB: usize = 1 << 20;

pub const MAX_LINE_BYTES: usize = 128 * MIB;
pub const MAX_NESTING_DEPTH: usize = 1000;
/// Counts the keys, member values, objects and arrays in one line.
pub const MAX_LINE_VALUES: usize = 16_000_000;
/// The maximum zstd window size, the same as in DSH.
pub const MAX_WINDOW_BYTES: u64 = 128 * MIB as u64;
/// Limits the non-event and repeated-seq lines in one log, and also consecutive blank lines.
pub const MAX_INVALID_LINES: u64 = 10_000;

/// Returns the maximum decoded size of a log with `stored_bytes` bytes on disk.
pub fn compute_max_text_bytes(stored_bytes: u64) -> u64 {
    256 * MIB as u64 + 1000 * stored_bytes
}

/// `dsh-gc` keeps this many operations in the operation log, or fewer if they exceed the size.
pub const MAX_OPERATION_COUNT: usize = 1000;
pub const MAX_OPERATION_LOG_BYTES: usize = 4 * MIB;

//! Files, locks and the clock. This layer does not depend on the layout of a home.

pub mod archive;
pub mod atomic;
pub mod lock;
pub mod paths;
pub mod platform;
pub mod spool;
pub mod user_cache;

use std::time::{SystemTime, UNIX_EPOCH};

/// Converts `time` to milliseconds since the Unix epoch, the unit of DSH's timestamps.
pub fn to_epoch_ms(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or_default(|duration| duration.as_millis() as i64)
}

pub fn get_current_time_ms() -> i64 {
    to_epoch_ms(SystemTime::now())
}

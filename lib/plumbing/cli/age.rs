//! Parses an AGE: a duration before now, or a date.

use crate::fs::{get_current_time_ms, to_epoch_ms};

/// Returns the time that `text` denotes in Unix ms, or the reason that it is invalid.
pub(super) fn parse_cutoff_ms(text: &str) -> Result<i64, String> {
    let build_syntax_error = || {
        format!(
            "takes an age, such as 30min, 12h, 7d, 4w or 6mo, or a date, such as 2026-12-31; \
             found {text:?}"
        )
    };
    if text.contains('-') {
        let time_suffix = if text.contains(':') { "" } else { "T00:00:00" };
        return humantime::parse_rfc3339_weak(&format!("{text}{time_suffix}"))
            .map(to_epoch_ms)
            .map_err(|_| build_syntax_error());
    }
    let mut duration_text = Vec::new();
    let is_same_class =
        |left: &u8, right: &u8| left.is_ascii_alphabetic() == right.is_ascii_alphabetic();
    for token in text.as_bytes().chunk_by(is_same_class) {
        duration_text.extend_from_slice(match token {
            b"m" | b"M" | b"ms" => {
                return Err(format!(
                    "has an ambiguous unit in {text:?}; write min for minutes or mo for months"
                ));
            }
            b"mo" => b"months",
            token => token,
        });
    }
    let age = humantime::parse_duration(&String::from_utf8_lossy(&duration_text))
        .map_err(|_| build_syntax_error())?;
    Ok(get_current_time_ms().saturating_sub(age.as_millis().try_into().unwrap_or(i64::MAX)))
}

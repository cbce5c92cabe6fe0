//! DSH stores a cron expression in one canonical form, and rejects every other spelling.

use std::collections::BTreeSet;

/// The inclusive bounds of minute, hour, day, month and weekday. Weekday 7 is an alias of 0.
const FIELD_BOUNDS: [(usize, usize); 5] = [(0, 59), (0, 23), (1, 31), (1, 12), (0, 7)];

/// Returns `None` if `expression` is invalid.
pub(super) fn canonicalize_expression(expression: &str) -> Option<String> {
    let fields: [&str; 5] = Vec::from_iter(expression.split_whitespace()).try_into().ok()?;
    let canonical_fields = fields.into_iter().zip(FIELD_BOUNDS).map(canonicalize_field);
    Some(canonical_fields.collect::<Option<Vec<_>>>()?.join(" "))
}

fn canonicalize_field((field, (min, max)): (&str, (usize, usize))) -> Option<String> {
    let expand_range = |start: usize, end: usize, step: usize| -> BTreeSet<_> {
        (start..=end).step_by(step).map(|value| if max == 7 { value % 7 } else { value }).collect()
    };
    let parse_number = |text: &str| text.parse::<usize>().ok().filter(|_| !text.starts_with('+'));
    let mut values = BTreeSet::new();
    for element in field.split(',') {
        let (range, step) = element.split_once('/').unwrap_or((element, "1"));
        let (start, end) = match range.split_once('-') {
            Some((start, end)) => (parse_number(start)?, parse_number(end)?),
            None if range == "*" => (min, max),
            None => parse_number(element).map(|value| (value, value))?,
        };
        let step = parse_number(step)
            .filter(|&step| step > 0 && min <= start && start <= end && end <= max)?;
        values.extend(expand_range(start, end, step));
    }
    if !field.starts_with('*') {
        return Some(format_values(Vec::from_iter(values)));
    }
    // A leading `*` stays, with the smallest step that covers the most values.
    let candidates = (1..=max - min + 1).rev().map(|step| (step, expand_range(min, max, step)));
    let (step, covered_values) = candidates
        .filter(|(_, covered_values)| covered_values.is_subset(&values))
        .max_by_key(|(_, covered_values)| covered_values.len())?;
    Some(match Vec::from_iter(&values - &covered_values) {
        _ if step == 1 => "*".into(),
        other_values if other_values.is_empty() => format!("*/{step}"),
        other_values => format!("*/{step},{}", format_values(other_values)),
    })
}

/// Formats the ascending `values` as one stepped range if possible, and otherwise as a list.
fn format_values(values: Vec<usize>) -> String {
    let steps: BTreeSet<_> = values.array_windows().map(|[left, right]| right - left).collect();
    let format_range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    match Vec::from_iter(steps)[..] {
        [step] if step > 1 => format!("{}/{step}", format_range(&values)),
        _ => Vec::from_iter(values.chunk_by(|left, right| left + 1 == *right).map(format_range))
            .join(","),
    }
}

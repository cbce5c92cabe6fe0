//! Resolves a session id from a prefix.

use std::collections::BTreeSet;

use crate::error::{Result, fail};

/// Returns `prefix` if it is in `ids`, or else the only id with that prefix. Fails if ambiguous.
pub fn resolve_id_prefix<'a>(
    prefix: &str,
    ids: impl Iterator<Item = &'a str>,
) -> Result<Option<&'a str>> {
    let has_prefix = |id: &&str| {
        id.starts_with(prefix)
            || id.strip_prefix("session-").is_some_and(|bare_id| bare_id.starts_with(prefix))
    };
    let candidates: BTreeSet<_> = ids.filter(has_prefix).collect();
    match (candidates.get(prefix), candidates.len()) {
        _ if prefix.is_empty() => fail!(Usage, "the id must not be empty"),
        (Some(&exact_id), _) => Ok(Some(exact_id)),
        (None, 0 | 1) => Ok(candidates.first().copied()),
        (None, candidate_count) => {
            let examples = candidates.into_iter().take(10).collect::<Vec<_>>().join(", ");
            let ellipsis = if candidate_count > 10 { ", …" } else { "" };
            fail!(
                Refused,
                "{prefix} is ambiguous: {candidate_count} ids have this prefix ({examples}{ellipsis})"
            )
        }
    }
}

//! Classifies the difference between a stored event and its counterpart in an input stream.

use super::meter;
use crate::{
    codec::json::{Document, Json, Patch},
    events::{Event, Kind, Role, SurfaceOp, message, token_estimate},
    model::replacement::get_tombstone_revision,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EventChange {
    /// Only the serialization differs, as after `jq -cS`.
    None,
    /// A catalog row or Team member is retired. Holds `retiredAt`, if the event has it.
    Retire(Option<i64>),
    /// A catalog row or Team member is restored. A stream that predates retirement looks the same.
    Unretire,
    /// A tombstone is undone or narrowed. Holds the last seq that the stream must include, if any.
    Restore(Option<u64>),
    /// A price row or the provider's token usage is adjusted, as by a partial restore.
    TokenAdjustment,
    /// The same event with different content. The change cannot be undone from the log alone.
    Rewrite,
    /// The input event predates a restore.
    Stale,
    /// The seq or time differs, so the stored event would be lost.
    DataLoss,
}

pub fn classify_change(stored_event: &Event, input_event: &Event) -> EventChange {
    let (old_data, new_data) = (stored_event.data, input_event.data);
    let is_same_child = old_data.get("childId").is_deep_equal(new_data.get("childId"));
    let (saved_row, wrapped_event) = (old_data.get("row"), new_data.get("event"));
    let get_through_seq = |tombstone: Json| tombstone.get_path(&["source", "through"]).as_u64();
    match (stored_event.kind, input_event.kind) {
        _ if (stored_event.seq, stored_event.time) != (input_event.seq, input_event.time) => {
            EventChange::DataLoss
        }
        _ if stored_event.json.is_deep_equal(input_event.json) => EventChange::None,
        (Kind::Catalog, Kind::Retired)
            if is_same_child && old_data.is_deep_equal(new_data.get("row")) =>
        {
            EventChange::Retire(new_data.get("retiredAt").as_i64())
        }
        (Kind::Retired, Kind::Retired)
            if is_same_child && saved_row.is_deep_equal(new_data.get("row")) =>
        {
            EventChange::None
        }
        (Kind::Retired, Kind::Catalog)
            if is_same_child
                && saved_row.is_missing_or(|row| is_same_except_name(row, new_data)) =>
        {
            EventChange::Unretire
        }
        (Kind::TeamMember, Kind::RetiredMember) if old_data.is_deep_equal(new_data) => {
            EventChange::Retire(None)
        }
        (Kind::RetiredMember, Kind::TeamMember) if old_data.is_deep_equal(new_data) => {
            EventChange::Unretire
        }
        (Kind::Restored, Kind::Prune | Kind::Message(_)) => EventChange::Stale,
        (Kind::Prune, Kind::Restored)
            if wrapped_event.get("type").is_deep_equal(stored_event.json.get("type")) =>
        {
            EventChange::Restore(new_data.get("through").as_u64())
        }
        (Kind::Message(_), Kind::Restored)
            if is_tombstone(stored_event)
                && (stored_event.json.is_deep_equal(wrapped_event)
                    || is_narrowed_version(old_data, wrapped_event.get("data"))) =>
        {
            EventChange::Restore(
                new_data.get("through").as_u64().max(get_through_seq(wrapped_event.get("data"))),
            )
        }
        (Kind::Message(_), Kind::Message(_)) if is_narrowed_version(old_data, new_data) => {
            EventChange::Restore(get_through_seq(new_data))
        }
        (Kind::Message(_), Kind::Message(_)) if is_narrowed_version(new_data, old_data) => {
            EventChange::Stale
        }
        (Kind::Prune, Kind::Prune) => EventChange::TokenAdjustment,
        _ if differs_only_in_input_tokens(stored_event, input_event) => {
            EventChange::TokenAdjustment
        }
        _ => EventChange::Rewrite,
    }
}

/// A restore renames a row whose name is in use.
fn is_same_except_name(saved_row: Json, restored_row: Json) -> bool {
    let mut patch = Patch::default();
    if saved_row.get("name").is_string() && restored_row.get("name").is_string() {
        patch.set_member(saved_row, "name", restored_row.get("name").get_raw_bytes());
    }
    Document::parse(patch.apply_to_value(saved_row))
        .is_ok_and(|document| document.get_root().is_deep_equal(restored_row))
}

fn is_tombstone(event: &Event) -> bool {
    event.kind != Kind::Message(Role::Tool)
        && matches!(event.surface_op, Some(SurfaceOp::Replace { .. }))
        && !message::is_checkpoint(event.get_message())
}

fn is_narrowed_version(earlier: Json, later: Json) -> bool {
    get_tombstone_revision(earlier).zip(get_tombstone_revision(later)).is_some_and(
        |(earlier_version, later_version)| {
            earlier_version.0 == later_version.0 && earlier_version.1 < later_version.1
        },
    )
}

fn differs_only_in_input_tokens(stored_event: &Event, input_event: &Event) -> bool {
    let get_input_tokens =
        |event| token_estimate::iter_usages(event).next()?.get("inputTokens").as_i64();
    get_input_tokens(stored_event).zip(get_input_tokens(input_event)).is_some_and(
        |(old_tokens, new_tokens)| {
            let adjusted_document =
                Document::parse(meter::patch_input_tokens(stored_event, new_tokens - old_tokens));
            adjusted_document
                .is_ok_and(|document| document.get_root().is_deep_equal(input_event.json))
        },
    )
}

//! Builds the events that these tools write, one line each. They are stored formats: dsh-log(5).
//!
//! Values from a log are copied verbatim, because they may contain lone surrogates.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use uuid::Uuid;

use crate::{
    codec::json::Json,
    events::{
        Event, INERT_EVENT_TYPE, RESTORED_EVENT_TYPE, RETIRED_EVENT_TYPE,
        RETIRED_MEMBER_EVENT_TYPE, SurfaceOp,
    },
    model::replacement::TOMBSTONE_SOURCE_KIND,
    validation::unknown_schema::ENVELOPE_KEYS,
};

fn serialize_line(event: Value) -> Vec<u8> {
    format!("{event}\n").into_bytes()
}

pub fn build_price_row(seq: u64, time: i64, removed_seqs: &[u64], tokens: i64) -> Vec<u8> {
    let data = json!({
        "shadowedRange": {"start": removed_seqs.first(), "end": removed_seqs.last()},
        "shadowedSeqs": removed_seqs,
        "shadowedTokenCount": tokens,
    });
    serialize_line(json!({"type": "compaction/prune", "seq": seq, "time": time, "data": data}))
}

pub struct Tombstone<'a> {
    pub text: &'a str,
    pub action: &'a str,
    pub removed_seqs: &'a [u64],
    pub turns: &'a BTreeSet<u64>,
    pub narrowing: Option<Narrowing<'a>>,
    /// The format version of the target log.
    pub format_version: u64,
}

/// Extra fields of a tombstone that replaces a wider one.
#[derive(Clone, Copy)]
pub struct Narrowing<'a> {
    pub id: &'a str,
    pub narrow_count: u64,
    /// The last seq of the edited log, used to detect a truncated stream.
    pub through_seq: u64,
}

impl Tombstone<'_> {
    pub fn build_line(&self, seq: u64, time: i64) -> Vec<u8> {
        self.build_marked_line(seq, time, false)
    }

    /// `is_inherited` marks a tombstone that repeats a hide in the session's origin.
    pub fn build_marked_line(&self, seq: u64, time: i64, is_inherited: bool) -> Vec<u8> {
        let Self { text, action, removed_seqs, turns, narrowing, format_version } = self;
        // Every key except `kind` exists for dsh-turn-eraser's page and script.
        let mut source = json!({
            "kind": TOMBSTONE_SOURCE_KIND,
            "producer": "session-tools",
            "action": action,
            "removed": removed_seqs,
            "turn": turns.first(),
        });
        if let Some(Narrowing { narrow_count: times, through_seq: through, .. }) = *narrowing {
            (source["narrowed"], source["through"]) = (times.into(), through.into());
        }
        if is_inherited {
            source["inherited"] = true.into();
        }
        if *format_version < 3 {
            // DSH's migration rejects the log if the source has any other key.
            source = json!({"kind": "plugin", "plugin": TOMBSTONE_SOURCE_KIND.trim_start_matches("plugin:")});
        }
        let [start_key, end_key] = SurfaceOp::get_range_keys(*format_version);
        let id =
            narrowing.map_or_else(|| Uuid::new_v4().to_string(), |narrowing| narrowing.id.into());
        serialize_line(json!({
            "type": "user/message",
            "seq": seq,
            "time": time,
            "data": {"content": [{"type": "text", "text": text}], "source": source, "role": "user", "id": id},
            "sourceEventSeqs": removed_seqs,
            "surfaceOp": {"op": "replace", start_key: removed_seqs.first(), end_key: removed_seqs.last()},
        }))
    }
}

/// Builds an event of type `type_name` with the seq and time of `old_event`, then `members`.
pub fn build_replacement_event(old_event: Json, type_name: &str, members: &[&[u8]]) -> Vec<u8> {
    let prefix = format!(
        r#"{{"type":"{type_name}","seq":{},"time":{},"#,
        old_event.get("seq"),
        old_event.get("time")
    );
    [&[prefix.as_bytes()], members, &[b"}\n"]].concat().concat()
}

/// Like `build_replacement_event`, but also copies the unknown envelope members of `old_event`.
fn build_retyped_event(old_event: Json, type_name: &str, members: &[&[u8]]) -> Vec<u8> {
    let unknown_members = (old_event.iter_members())
        .filter(|(key, _)| !key.equals_any_str(ENVELOPE_KEYS))
        .flat_map(|(key, value)| [b",", key.get_raw_bytes(), b":", value.get_raw_bytes()]);
    let members: Vec<_> = members.iter().copied().chain(unknown_members).collect();
    build_replacement_event(old_event, type_name, &members)
}

/// `is_deleted` records that the child is deleted too, so the row must not be restored alone.
pub fn build_retired_row(row: Json, now: i64, is_deleted: bool) -> Vec<u8> {
    let deleted_member = if is_deleted { r#""deleted":true,"# } else { "" };
    let data = row.get("data");
    let middle_members = format!(r#","retiredAt":{now},{deleted_member}"row":"#);
    let prefix = br#""ignorable":true,"data":{"childId":"#;
    build_retyped_event(
        row,
        RETIRED_EVENT_TYPE,
        &[
            prefix,
            data.get("childId").get_raw_bytes(),
            middle_members.as_bytes(),
            data.get_raw_bytes(),
            b"}",
        ],
    )
}

pub fn build_catalog_row(retired_row: Json, data: &[u8]) -> Vec<u8> {
    build_retyped_event(retired_row, "subagent/catalog", &[br#""data":"#, data])
}

/// Rebuilds a `team/member` event, under a type that DSH ignores if `is_retired` is true.
pub fn build_membership_event(event: Json, is_retired: bool) -> Vec<u8> {
    let (type_name, ignorable_member) = if is_retired {
        (RETIRED_MEMBER_EVENT_TYPE, IGNORABLE_MEMBER)
    } else {
        ("team/member", &[][..])
    };
    build_retyped_event(
        event,
        type_name,
        &[ignorable_member, br#""data":"#, event.get("data").get_raw_bytes()],
    )
}

const IGNORABLE_MEMBER: &[u8] = br#""ignorable":true,"#;

/// `through_seq` is as in [`Narrowing`]. It is set if a later tombstone hides part of the range.
pub fn build_restored_event(event: Json, through_seq: Option<u64>) -> Vec<u8> {
    let suffix = through_seq.map_or("}".into(), |seq| format!(r#","through":{seq}}}"#));
    build_replacement_event(
        event,
        RESTORED_EVENT_TYPE,
        &[IGNORABLE_MEMBER, br#""data":{"event":"#, event.get_raw_bytes(), suffix.as_bytes()],
    )
}

pub fn mark_ignorable(event: Json) -> Vec<u8> {
    let members = &event.get_raw_bytes()[..event.get_raw_bytes().len() - 1];
    [members, b",\"ignorable\":true}\n"].concat()
}

/// Builds a no-op event that replaces `event`.
pub fn build_noop_replacement(event: &Event) -> Vec<u8> {
    let (seq, time) = (event.seq, event.time.unwrap_or(0));
    let prefix = format!(
        r#"{{"type":"{INERT_EVENT_TYPE}","seq":{seq},"time":{time},"ignorable":true,"data":{{"event":"#
    );
    match event.version {
        ..3 => (seq..event.next_seq.max(seq + 1))
            .flat_map(|seq| build_noop_event(seq, time, event.version))
            .collect(),
        _ => [prefix.as_bytes(), event.json.get_raw_bytes(), b"}}\n"].concat(),
    }
}

/// Builds a no-op event for `seq`. Before v3 no event is ignorable, so it is an empty inbox splice.
pub fn build_noop_event(seq: u64, time: i64, format_version: u64) -> Vec<u8> {
    let empty_splice = json!({"target": "next-step", "start": 0, "inserted": []});
    serialize_line(match format_version {
        ..3 => {
            json!({"type": "agent/inbox/spliced", "seq": seq, "time": time, "data": empty_splice})
        }
        _ => {
            json!({"type": INERT_EVENT_TYPE, "seq": seq, "time": time, "ignorable": true, "data": {}})
        }
    })
}

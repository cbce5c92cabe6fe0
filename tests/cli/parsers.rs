//! Property tests of the parsers against reference implementations and randomly mutated input.
//!
//! `PROPTEST_CASES=500000 cargo test --release --test cli parsers` fuzzes them for minutes.

use plumbing::parts::{
    Checker, Event, Line, ParseDepth, Source, Span, TurnList, format_ranges,
    frames::{self, Frame},
    json::{Document, Json},
    reader,
};
use proptest::{collection::vec, prelude::*, sample::Index};
use serde_json::{Value, json};

use crate::support::{Session, encode_frame};

fn generate_json_values() -> impl Strategy<Value = Value> {
    let scalars = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        "(?s).{0,70}".prop_map(Value::from)
    ];
    scalars.prop_recursive(4, 40, 6, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..6).prop_map(Value::from),
            vec(("(?s).{0,4}", inner), 0..6).prop_map(Value::from_iter)
        ]
    })
}

fn convert_to_serde_value(json: Json) -> Value {
    if json.is_object() {
        json.iter_members()
            .map(|(key, _)| key.get_string().unwrap())
            .map(|key| (key.clone(), convert_to_serde_value(json.get(&key))))
            .collect()
    } else if json.is_array() {
        json.iter_items().map(convert_to_serde_value).collect()
    } else {
        json.get_string()
            .map_or_else(|| serde_json::from_slice(json.get_raw_bytes()).unwrap(), Value::from)
    }
}

pub type ByteMutations = Vec<(Index, u8, u8)>;

pub fn generate_mutations() -> impl Strategy<Value = ByteMutations> {
    let byte = prop_oneof![any::<u8>(), proptest::sample::select(&b"\"\\{}[],:0129-.eu \n"[..])];
    vec((any::<Index>(), 0..4_u8, byte), 0..4)
}

pub fn apply_mutations(mut bytes: Vec<u8>, mutations: ByteMutations) -> Vec<u8> {
    for (index, action, byte) in mutations {
        let offset = index.index(bytes.len() + 1);
        match action {
            0 => bytes.insert(offset, byte),
            _ if offset == bytes.len() => {}
            1 => bytes[offset] = byte,
            2 => drop(bytes.remove(offset)),
            _ => bytes.truncate(offset),
        }
    }
    bytes
}

static SAMPLE_LOG: std::sync::LazyLock<(String, Vec<u8>)> = std::sync::LazyLock::new(|| {
    let session = Session::build_plain("s")
        .begin_turn("6")
        .prune_last_tool_result()
        .finish_turn_with_answer("6")
        .add_catalog_row("a")
        .add_foreign_tombstone(3..7)
        .add_compaction(1..5);
    (session.format_log(), session.encode_log())
});

fn validate_log(bytes: &[u8]) {
    if let Ok(log) = Source::from_stream(bytes).map_err(Into::into).and_then(|source| {
        reader::read_log(source, ParseDepth::Full, |header| Ok(Checker::new(header.clone())))
    }) {
        log.fold.list_findings(&log.layout);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn scanner_round_trips_serde_json_output(value in generate_json_values()) {
        let compact_json = value.to_string();
        for text in [format!("{value:#}"), compact_json.clone()] {
            let document = Document::parse(text).unwrap();
            prop_assert_eq!(&convert_to_serde_value(document.get_root()), &value);
            prop_assert_eq!(document.get_root().compute_stringified_length(None), compact_json.encode_utf16().count() as u64);
        }
    }

    #[test]
    fn scanner_accepts_same_input_as_serde_json(value in generate_json_values(), mutations in generate_mutations()) {
        let text = String::from_utf8_lossy(&apply_mutations(value.to_string().into(), mutations)).into_owned();
        let expected = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
        prop_assert_eq!(Document::parse(&*text).is_ok(), expected, "{}", text);
    }

    #[test]
    fn scanner_handles_escape_runs_across_block_boundaries(fragments in vec(r#"\\\\|\\[nt"/b]|\\u00e9|\\ud83d\\ude00|","|a{0,40}|字"#, 0..60), mutations in generate_mutations()) {
        let text = apply_mutations(format!("[\"{}\"]", fragments.concat()).into(), mutations);
        let text = String::from_utf8_lossy(&text);
        let document = Document::parse(&*text);
        prop_assert_eq!(document.is_ok(), serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok());
        if let (Ok(document), Ok(strings)) = (document, serde_json::from_str::<Vec<String>>(&text)) {
            let lengths = strings.iter().map(|string| string.encode_utf16().count() as u64);
            prop_assert!(document.get_root().iter_items().map(Json::get_utf16_length).eq(lengths), "{}", text);
        }
    }

    #[test]
    fn envelope_fast_path_matches_full_parse(
        event_type in "(user/message|tool/result|.{0,6})", seq in 0..1_u64 << 54, time: i64, data in generate_json_values(), has_append_op: bool, mutations in generate_mutations(),
    ) {
        let mut event = json!({"type": event_type, "seq": seq >> (time & 63), "time": time >> (seq & 63), "data": data});
        if has_append_op {
            event["surfaceOp"] = "append".into();
        }
        let bytes = &apply_mutations(event.to_string().into(), mutations)[..];
        let parse_event = |json| Event::parse(Line { bytes, span: Span::default(), line_number: 1, json: Ok(json) }, 4);
let document = Document::parse(bytes);
let fast_event = parse_event(Json::MISSING);
        prop_assert_eq!(fast_event.is_err(), ParseDepth::Envelopes.needs_parsing(bytes));
        if let (Ok(document), Ok(fast_event)) = (&document, fast_event) {
            let full_event = parse_event(document.get_root()).unwrap();
            prop_assert_eq!((fast_event.event_type, fast_event.seq, fast_event.time), (full_event.event_type, full_event.seq, full_event.time));
            prop_assert!(fast_event.surface_op.is_none() || fast_event.surface_op == full_event.surface_op);
        }
    }

    #[test]
    fn frame_parser_matches_zstd_frame_size(text in vec(0..4_u8, 0..2000), mutations in generate_mutations()) {
        let bytes = apply_mutations(encode_frame(&text), mutations);
        let zstd_frame_size = zstd::zstd_safe::find_frame_compressed_size(&bytes);
        match frames::inspect_frame(&bytes) {
            Frame::Small { length, .. } => prop_assert_eq!(zstd_frame_size, Ok(length)),
            Frame::Incomplete => prop_assert!(zstd_frame_size.is_err()),
            Frame::Large | Frame::Invalid(_) => {}
        }
    }

    #[test]
    fn validator_does_not_panic_on_corrupt_log(text_mutations in generate_mutations(), frame_mutations in generate_mutations()) {
        validate_log(&apply_mutations(SAMPLE_LOG.0.clone().into(), text_mutations));
        validate_log(&apply_mutations(SAMPLE_LOG.1.clone(), frame_mutations));
    }

    #[test]
    fn turn_list_parses_ranges_in_placeholder_format(turns in proptest::collection::btree_set(1..60_u64, 1..20)) {
        let list: TurnList = format_ranges(&turns, "~", "、").parse().unwrap();
        prop_assert!((1..=60).filter(|&turn| list.contains(turn, 60)).eq(turns));
    }

    #[test]
    fn turn_list_stays_within_bounds_after_validation(text in "([0-9]{0,21}|last|[-~,，、 +]|.){0,8}") {
        if let Some(list) = text.parse::<TurnList>().ok().filter(|list| list.require_existing_turns(40).is_ok()) {
            prop_assert!(!list.contains(0, 40) && list.overlaps_range(1..=40, 40));
        }
    }
}

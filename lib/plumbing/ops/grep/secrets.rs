//! Finds the likely secrets of a log, and resolves a `secret` record to its secret.

use std::{collections::BTreeMap, fs::File};

use serde::Serialize;

use crate::{
    codec::chunks::Source,
    error::{PathContext, Result},
    events::{
        Kind, ParseDepth, ParsedLine,
        reader::{self, Fold},
    },
    model::{
        secret_matcher::{
            SecretMatcher,
            detection::{self, Secret},
        },
        turns::Turns,
    },
    ops::{LogView, ReadPlan, Session},
};

pub(crate) const PARSE_DEPTH: ParseDepth = ParseDepth::OutlineAnd(&detection::may_contain_secret);

/// Locates a secret in a log without containing it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SecretRecord {
    pub rule: &'static str,
    pub masked: String,
    pub turn: Option<u64>,
    /// The first message that contains the secret, or else the first event.
    pub seq: u64,
    /// The index of the secret among the occurrences in that event.
    pub index: usize,
    pub match_count: usize,
    #[serde(skip)]
    is_in_message: bool,
}

#[derive(Default)]
pub struct SecretCollector {
    turns: Turns,
    records: BTreeMap<Secret, SecretRecord>,
}

pub fn build_read_plan() -> ReadPlan<'static, SecretCollector> {
    ReadPlan::new(PARSE_DEPTH, |_| SecretCollector::default())
}

impl Fold for SecretCollector {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        let Some(event) = parsed_line.get_event().filter(|event| event.json.exists()) else {
            return Ok(());
        };
        self.turns.apply_event(event);
        let is_in_message = matches!(event.kind, Kind::Message(_));
        for (index, secret) in detection::detect_in_event(event).into_iter().enumerate() {
            let build_record = |match_count| SecretRecord {
                rule: secret.rule,
                masked: secret.format_masked(),
                turn: self.turns.get_open_turn().map(|turn| turn.number),
                seq: event.seq,
                index,
                match_count,
                is_in_message,
            };
            let record = self.records.entry(secret.clone()).or_insert_with(|| build_record(0));
            if is_in_message && !record.is_in_message {
                *record = build_record(record.match_count);
            }
            record.match_count += 1;
        }
        Ok(())
    }
}

impl SecretCollector {
    /// Returns a matcher for every occurrence of the collected secrets, whatever its context.
    pub(crate) fn build_matcher(&self) -> Result<SecretMatcher> {
        let parts = self.records.keys().flat_map(|secret| &secret.parts);
        SecretMatcher::from_numbered_secrets(
            &parts.map(|part| (0, part.clone())).collect::<Vec<_>>(),
        )
    }
}

impl LogView<SecretCollector> {
    /// Returns one record for each distinct secret, in seq order.
    pub fn take_secret_records(&mut self) -> Vec<SecretRecord> {
        let mut entries: Vec<_> =
            std::mem::take(&mut self.result.fold.records).into_iter().rev().collect();
        // In descending order, a truncated secret directly follows the complete one.
        entries.dedup_by(|(secret, record), (longer_secret, kept_record)| {
            let is_duplicate =
                secret.parts == longer_secret.parts || secret.is_truncation_of(longer_secret);
            kept_record.match_count += if is_duplicate { record.match_count } else { 0 };
            is_duplicate
        });
        let mut records: Vec<_> = entries.into_iter().map(|(_, record)| record).collect();
        records.sort_by_key(|record| (record.seq, record.index));
        records
    }
}

/// The fields of a `secret` record that identify its secret in its log.
pub struct SecretReference {
    pub seq: u64,
    pub index: usize,
    pub masked: String,
}

/// Rereads the log of `session` once. Returns, for each of `references`, the literals to erase:
/// one, or each line of a private key, or none if the event no longer contains that secret.
pub fn read_secrets(session: &Session, references: &[SecretReference]) -> Result<Vec<Vec<String>>> {
    struct SecretsBySeq(BTreeMap<u64, Vec<Secret>>);
    impl Fold for SecretsBySeq {
        fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
            if let Some(event) = parsed_line.get_event()
                && let Some(secrets) = self.0.get_mut(&event.seq)
            {
                secrets.extend(detection::detect_in_event(event));
            }
            Ok(())
        }
    }
    let path = &session.log_path;
    let file = File::open(path).with_path_context(path)?;
    let create_fold = |_| {
        Ok(SecretsBySeq(references.iter().map(|reference| (reference.seq, Vec::new())).collect()))
    };
    let log = reader::read_log(Source::from_stored_file(&file)?, PARSE_DEPTH, create_fold)
        .with_path_context(path)?;
    let resolve_reference = |reference: &SecretReference| {
        let secret = log.fold.0[&reference.seq].get(reference.index);
        secret
            .filter(|secret| secret.format_masked() == reference.masked)
            .map_or_default(|secret| secret.parts.clone())
    };
    Ok(references.iter().map(resolve_reference).collect())
}

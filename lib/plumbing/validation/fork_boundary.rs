//! Validates the fork boundary, and the rules that apply only to events that are not inherited.

use std::collections::HashSet;

use super::{Code, Finding, RuleResult, build_event_finding, require};
use crate::{
    codec::json::Json,
    events::{Event, Header, Kind, releases},
    model::catalog,
};

#[derive(Default)]
pub struct ForkBoundaryValidator {
    has_fork_boundary: bool,
    child_ids: HashSet<Vec<u8>>,
    names: HashSet<Vec<u8>>,
    // These findings are discarded if a later fork boundary shows that their events are inherited.
    invalid_row: Option<Finding>,
    pub invalid_row_seqs: Vec<u64>,
    foreign_delivery: Option<Finding>,
}

impl ForkBoundaryValidator {
    pub fn check_event(&mut self, event: &Event, header: &Header, is_unknown: bool) -> RuleResult {
        match event.kind {
            Kind::Delivery => return self.check_delivery(event, header),
            Kind::Catalog => {
                if let Err(message) = self.check_catalog_row(event, is_unknown) {
                    self.invalid_row_seqs.push(event.seq);
                    self.invalid_row.get_or_insert_with(|| {
                        build_event_finding(event, Code::BadCatalog, &message)
                    });
                }
            }
            Kind::EndSeed if event.is_fork_boundary() => {
                let foreign_delivery = self
                    .foreign_delivery
                    .take()
                    .filter(|_| header.parent_id.is_none() && header.version < 4);
                *self = Self { has_fork_boundary: true, foreign_delivery, ..Self::default() };
            }
            _ => {}
        }
        Ok(())
    }

    fn check_delivery(&mut self, event: &Event, header: &Header) -> RuleResult {
        let data = event.data;
        let version = event.data.get("sessionFormatVersion");
        let is_valid = data.is_object() && version.is_missing_or(Json::is_u64);
        require!(
            is_valid,
            "data must be an object with a non-negative integer sessionFormatVersion"
        );
        if version.as_u64().unwrap_or(0) != header.version {
            require!(
                version.as_u64() != Some(4),
                "sessionFormatVersion 4 is newer than the log's format"
            );
            return Ok(());
        }
        let through_seq = data.get("throughSeq");
        let session_id = data.get("sessionId");
        require!(
            through_seq.as_u64().is_some_and(|seq| seq < event.seq),
            "throughSeq {through_seq} is not an earlier seq"
        );
        require!(session_id.is_non_empty_string(), "sessionId is missing");
        let is_inherited = event.seq < header.seed_length && header.parent_id.is_some();
        if !session_id.equals_str(&header.id) && !is_inherited {
            let build_finding = || {
                build_event_finding(
                    event,
                    Code::BadDelivery,
                    &format!("sessionId {session_id} is not this session"),
                )
            };
            self.foreign_delivery.get_or_insert_with(build_finding);
        }
        Ok(())
    }

    /// A row with an unknown schema is checked only for duplicates.
    fn check_catalog_row(&mut self, event: &Event, is_unknown: bool) -> RuleResult {
        let row = event.data;
        let (child_id, name) = (row.get("childId"), row.get("name"));
        require!(is_unknown || is_valid_row(event), "invalid catalog row: {row}");
        require!(
            !child_id.is_string() || self.child_ids.insert(child_id.get_string_bytes().into()),
            "the child {child_id} is listed twice"
        );
        require!(
            !name.is_string() || self.names.insert(name.get_string_bytes().into()),
            "two children have the name {name}"
        );
        Ok(())
    }

    pub fn list_findings(&self, header: &Header) -> impl Iterator<Item = Finding> {
        let message = "isSeeded must be true if and only if a session/end-seed has inherited: true";
        let seed_finding = (header.version > 1 && self.has_fork_boundary != header.is_seeded)
            .then(|| Finding::new(Code::BadSeed, message));
        [seed_finding, self.invalid_row.clone(), self.foreign_delivery.clone()]
            .into_iter()
            .flatten()
    }
}

fn is_valid_row(event: &Event) -> bool {
    let Some(schema) = releases::find_catalog_schema(event) else { return false };
    let row = event.data;
    let (mode, label) = (row.get("mode"), row.get("label"));
    row.iter_members().all(|(key, _)| schema.has_key(&key.get_text().unwrap_or_default()))
        && schema.added_keys.iter().all(|key| row.get(key).exists())
        && mode.equals_any_str(schema.modes)
        && row.get("childId").is_string()
        && row.get("childCreatedAt").is_u64()
        && (label.is_string() || !label.exists() && !mode.equals_str("continuable"))
        && row.get("name").is_missing_or(|name| {
            name.is_string() && catalog::is_valid_name(&name.get_string_bytes())
        })
}

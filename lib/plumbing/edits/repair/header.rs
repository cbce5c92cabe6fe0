//! Repairs missing or invalid header keys. A wrong `cwd` requires dsh-mv-session instead.

use super::{Code, RepairChanges, RepairRule, ValidationReport};
use crate::{
    codec::json::{Document, Patch},
    error::Result,
    events::ParsedLine,
    validation::container::{
        is_allowed_header_field, is_unknown_header_field, list_missing_header_keys,
    },
};

#[derive(Default)]
pub struct HeaderRepair {
    preserves_unknown: bool,
    first_event_time: Option<i64>,
    has_fork_boundary: bool,
}

impl HeaderRepair {
    pub fn new(preserves_unknown: bool) -> Self {
        Self { preserves_unknown, ..Self::default() }
    }
}

impl RepairRule for HeaderRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadHeader, Code::BadSeed]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, _: &mut RepairChanges) -> Result<()> {
        if let ParsedLine::Event(event) = parsed_line {
            self.first_event_time = self.first_event_time.or(event.time);
            self.has_fork_boundary |= event.is_fork_boundary();
        }
        Ok(())
    }

    fn finish_pass(
        &mut self,
        report: &ValidationReport,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let header = &report.history.header;
        let (Ok(document), mut patch) = (Document::parse(&*header.line), Patch::default()) else {
            return Ok(());
        };
        let json = document.get_root();
        let get_expected_value = |key: &str| match key {
            "createdAt" => Some(self.first_event_time.unwrap_or(0).max(0).to_string()),
            "delegationDepth" => Some(u8::from(header.is_subagent).to_string()),
            "isSeeded" if header.version > 1 => Some(self.has_fork_boundary.to_string()),
            _ => None,
        };
        let invalid_members = json.iter_members().filter(|&(key, value)| {
            let is_preserved = key.equals_str("cwd")
                || self.preserves_unknown && is_unknown_header_field(key, value);
            !is_allowed_header_field(json, key, value) && !is_preserved
        });
        let mut keys: Vec<_> = invalid_members
            .filter_map(|(key, _)| key.get_string())
            .chain(list_missing_header_keys(json).map(Into::into))
            .collect();
        let seeded_value = json.get("isSeeded");
        keys.extend(
            (header.version > 1
                && seeded_value.is_bool()
                && seeded_value.is_true() != self.has_fork_boundary)
                .then(|| "isSeeded".into()),
        );
        for key in keys {
            let value = get_expected_value(&key);
            let verb = if value.is_some() { "set" } else { "removed" };
            changes.record_repair(
                Code::BadHeader,
                None,
                &format!("{verb} {key:.60} in the header"),
            );
            match value {
                Some(value) => patch.set_member(json, &key, value),
                None => patch.remove_value(json.get(&key)),
            }
        }
        Ok(changes.splices.replace_span(header.get_span(), &patch.apply_to_line(json))?)
    }
}

//! Renames catalog rows that share a name. The latest keeps it, because the model last used that one.

use std::collections::HashSet;

use super::{Code, OwnedEvent, RepairChanges, RepairRule, ValidatedEvent, ValidationReport};
use crate::{
    codec::json::{Patch, quote_string},
    edits::catalog_rows::NameAllocator,
    error::Result,
    events::Kind,
};

/// The named rows that are not inherited.
#[derive(Default)]
pub struct DuplicateNameRepair(Vec<(String, OwnedEvent)>);

impl RepairRule for DuplicateNameRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadCatalog]
    }

    fn visit_validated_event(
        &mut self,
        ValidatedEvent { event, .. }: ValidatedEvent,
        _: &mut RepairChanges,
    ) -> Result<()> {
        if event.is_fork_boundary() {
            self.0.clear();
        } else if event.kind == Kind::Catalog
            && let Some(name) = event.data.get("name").get_string()
        {
            self.0.push((name, OwnedEvent::from_event(event)));
        }
        Ok(())
    }

    fn finish_pass(
        &mut self,
        report: &ValidationReport,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let mut allocator = NameAllocator::new(&report.history.catalog);
        let mut seen_names = HashSet::new();
        let duplicates: Vec<_> =
            self.0.iter().rev().filter(|(name, _)| !seen_names.insert(name)).collect();
        duplicates.into_iter().rev().try_for_each(|(name, row)| {
            let new_name = allocator.allocate_name(name);
            row.with_event(|event| {
                let mut patch = Patch::default();
                patch.set_member(event.data, "name", quote_string(&new_name));
                let description = format!("renamed the subagent {name:.32} to {new_name}");
                changes.patch_event(Code::BadCatalog, event, &patch, &description)
            })
        })
    }
}

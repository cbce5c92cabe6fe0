//! Repairs events of a type that DSH does not know. From v3 on, a newer DSH may define the type, so
//! the user must list it as ignored.

use std::collections::BTreeSet;

use super::{Code, RepairChanges, RepairRule};
use crate::{
    edits::event_builders, error::Result, events::ParsedLine, validation::has_unknown_type,
};

pub struct UnknownTypeRepair<'a>(pub &'a BTreeSet<String>);

impl RepairRule for UnknownTypeRepair<'_> {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::UnknownType]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, changes: &mut RepairChanges) -> Result<()> {
        let Some(event) = parsed_line.get_event().filter(|event| has_unknown_type(event)) else {
            return Ok(());
        };
        let type_name = event.get_type_name();
        let is_ignored_type = self.0.contains(&*type_name);
        if event.version >= 3 && is_ignored_type {
            changes.replace_event(
                Code::UnknownType,
                event,
                &event_builders::mark_ignorable(event.json),
                &format!("marked {type_name:.80} as ignorable"),
            )
        } else if event.version < 3 && (is_ignored_type || event.surface_op.is_none()) {
            let description = format!("replaced {type_name:.80} with a no-op event");
            changes.replace_event(
                Code::UnknownType,
                event,
                &event_builders::build_noop_replacement(event),
                &description,
            )
        } else {
            Ok(())
        }
    }
}

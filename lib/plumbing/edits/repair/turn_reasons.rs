//! Sets a reason on a `turn/end` that has none.

use super::{Code, RepairChanges, RepairRule};
use crate::{
    codec::json::Patch, error::Result, events::ParsedLine, validation::lifecycle::lacks_reason,
};

pub struct TurnReasonRepair;

impl RepairRule for TurnReasonRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::MissingReason]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, changes: &mut RepairChanges) -> Result<()> {
        let Some(event) = parsed_line.get_event().filter(|event| lacks_reason(event)) else {
            return Ok(());
        };
        let (reason, mut patch) = (event.data.get("reason"), Patch::default());
        let kind = if reason.equals_str("completed") { "completed" } else { "interrupted" };
        if reason.is_object() {
            patch.set_member(reason, "kind", format!(r#""{kind}""#));
        } else {
            patch.set_member(event.data, "reason", format!(r#"{{"kind":"{kind}"}}"#));
        }
        let description = format!("set the reason of a turn's end to {kind}");
        changes.patch_event(Code::MissingReason, event, &patch, &description)
    }
}

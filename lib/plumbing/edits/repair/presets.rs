//! Selects another agent preset. DSH resumes a session with the last one that was selected.

use serde_json::json;

use super::{Code, RepairChanges};
use crate::validation::PRESET_EVENT_TYPE;

/// Returns the line to append at `seq`.
pub fn plan_preset_change(
    preset: &str,
    seq: u64,
    now: i64,
    changes: &mut RepairChanges,
) -> Vec<u8> {
    changes.record_repair(Code::MissingPreset, None, &format!("selected the preset {preset}"));
    let data = json!({"agentPreset": preset});
    format!("{}\n", json!({"type": PRESET_EVENT_TYPE, "seq": seq, "time": now, "data": data}))
        .into()
}

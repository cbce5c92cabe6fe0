//! Changes DSH's schedules: through the plugin, or in the file while DSH is not running.

use std::path::PathBuf;

use serde_json::Value;

use super::{Home, require_dsh_stopped};
use crate::{
    codec::json::{Json, Patch, lossless},
    error::Result,
    home::registry::Registry,
    transaction::{HostErasure, HostMemory, ScheduleChange, Transaction},
};

pub(super) fn get_schedule_path(home: &Home) -> PathBuf {
    let [_, schedule_path] = Registry::get_file_paths(home);
    schedule_path
}

/// Applies `patch` to the schedule file `root`, or adds its changes to `host_erasure`.
pub(super) fn stage_schedule_patch(
    transaction: &mut Transaction,
    home: &Home,
    (root, patch): (Json, &Patch),
    host_memory: &HostMemory,
    host_erasure: &mut HostErasure,
) -> Result<()> {
    let (path, new_content) = (get_schedule_path(home), patch.apply_to_line(root));
    if !host_memory.has_host {
        require_dsh_stopped(transaction, &path)?;
        return transaction.stage_write_file(&path, &new_content);
    }
    let parse_tasks = |content: &[u8]| {
        let mut file: Value = lossless::parse_json(&String::from_utf8_lossy(content))?;
        Result::<_>::Ok(file.pointer_mut("/tables/tasks").map(Value::take).unwrap_or_default())
    };
    let (old_tasks, new_tasks) = (parse_tasks(root.get_raw_bytes())?, parse_tasks(&new_content)?);
    for (id, task) in old_tasks.as_object().into_iter().flatten() {
        if new_tasks.get(id) != Some(task) {
            let (expected, replacement) = (task.clone(), new_tasks.get(id).cloned());
            host_erasure.schedules.push(ScheduleChange { id: id.clone(), expected, replacement });
        }
    }
    Ok(())
}

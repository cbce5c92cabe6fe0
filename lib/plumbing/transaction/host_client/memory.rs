//! Reads and erases the text that a running DSH holds outside its logs: jobs, diffs and schedules.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{HostConnection, REQUEST_TIMEOUT, encode_request, get_hosts_directory};
use crate::{
    error::{Cause, Error, Result, fail},
    home::Home,
    transaction::Transaction,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostMemory {
    /// Whether a DSH with the plugin is running.
    #[serde(skip)]
    pub has_host: bool,
    pub jobs: Vec<HostJob>,
    /// The directory of each open session's file diffs, by session id.
    pub diff_directories: BTreeMap<String, PathBuf>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostJob {
    pub id: String,
    #[serde(skip_serializing)]
    pub is_erased: bool,
    /// Its label and its other texts, by field name.
    pub fields: BTreeMap<String, String>,
    /// The offset and text of each retained chunk of its output.
    pub output: Vec<(u64, String)>,
    #[serde(skip_serializing)]
    pub spill_paths: Vec<PathBuf>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HostErasure {
    /// Jobs with replacement texts.
    pub redacted_jobs: Vec<HostJob>,
    /// The jobs whose texts are replaced with the marker, and whose output is discarded from now on.
    pub erased_job_ids: BTreeSet<String>,
    /// The sessions whose file diffs are discarded.
    pub diff_session_ids: BTreeSet<String>,
    pub schedules: Vec<ScheduleChange>,
}

#[derive(Serialize)]
pub struct ScheduleChange {
    pub id: String,
    /// The task as it was read. The host answers `busy` if it has changed.
    pub expected: Value,
    /// `None` deletes the task.
    pub replacement: Option<Value>,
}

impl HostConnection {
    /// Sends `request` to every host of `home`, and returns the `memory` of each reply.
    fn send_home_request(home: &Home, request: &Value) -> Result<Vec<Value>> {
        let send_to_host = |mut host: Self| {
            let open_request = json!({"op": "open", "home": true, "protocol": 2});
            let reply = match host.prove_write_access(open_request, &get_hosts_directory(home))? {
                Some(_) => host.send_request(encode_request(request.clone()), REQUEST_TIMEOUT)?,
                None => None,
            };
            let Some(reply) = reply else { fail!(Busy, "busy: DSH did not reply") };
            Ok(reply.memory)
        };
        let convert_to_busy = |error: Error| match error.cause {
            Cause::Busy => error,
            _ => Error::new(
                Cause::Busy,
                format!("busy: cannot erase from the memory of DSH ({error}); quit DSH"),
            ),
        };
        Self::connect_all(home).map(|host| send_to_host(host).map_err(convert_to_busy)).collect()
    }
}

impl Transaction<'_> {
    /// Returns what the running hosts hold for the sessions `session_ids`, or for all if `None`.
    pub fn read_host_memory(&self, session_ids: Option<&BTreeSet<String>>) -> Result<HostMemory> {
        let request = json!({"op": "inspect", "sessions": session_ids});
        let replies = match HostConnection::send_home_request(self.require_home()?, &request) {
            // A dry run also works on a busy host, and without write access to the home.
            Err(_) if self.is_dry_run() => vec![json!({})],
            result => result?,
        };
        let mut memory = HostMemory { has_host: !replies.is_empty(), ..HostMemory::default() };
        for reply in replies {
            let HostMemory { jobs, diff_directories, .. } = serde_json::from_value(reply)?;
            memory.jobs.extend(jobs);
            memory.diff_directories.extend(diff_directories);
        }
        Ok(memory)
    }

    /// Applies `erasure` now, before the staged steps: a job that ends after its log is rewritten
    /// must not write its label there again. A journal cannot store it, because it contains text.
    pub fn erase_host_memory(&mut self, erasure: &HostErasure) -> Result<()> {
        let HostErasure { redacted_jobs, erased_job_ids, diff_session_ids, schedules } = erasure;
        let is_empty = redacted_jobs.is_empty()
            && erased_job_ids.is_empty()
            && diff_session_ids.is_empty()
            && schedules.is_empty();
        if is_empty || self.is_dry_run() {
            return Ok(());
        }
        self.runner.require_confirmed(&self.steps)?;
        self.lock_home()?;
        let mut request = serde_json::to_value(erasure)?;
        request["op"] = "erase".into();
        HostConnection::send_home_request(self.require_home()?, &request).map(drop)
    }

    /// Makes the pages of every host load the erased sessions `session_ids` again.
    pub fn reload_host_pages(&self, session_ids: &BTreeSet<String>) -> Result<()> {
        if session_ids.is_empty() || self.is_dry_run() {
            return Ok(());
        }
        let request = json!({"op": "reload", "sessions": session_ids});
        HostConnection::send_home_request(self.require_home()?, &request).map(drop)
    }
}

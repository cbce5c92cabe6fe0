//! The reports in which the plugin publishes the configuration of a DSH process. They stay after
//! DSH exits. dsh-log(5) specifies the files.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs,
    path::{Component, Path, PathBuf},
    sync::{Arc, Mutex},
};

use serde::{Deserialize, Serialize};

use super::{Home, processes, profiles};
use crate::{
    error::{Cause, Error},
    fs::{paths, platform},
    limits::MIB,
};

const MAX_REPORT_BYTES: u64 = MIB as u64;

/// The paths that DSH is configured with. `None` means that DSH did not report one.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConfiguredPaths {
    pub sessions: Option<PathBuf>,
    pub storage: Option<PathBuf>,
    pub spill: Option<PathBuf>,
    pub attachments: Option<PathBuf>,
    pub search_index: Option<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FeatureStatus {
    pub enabled: bool,
    pub reason: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostReport {
    #[serde(skip_serializing)]
    home: PathBuf,
    #[serde(skip_serializing)]
    socket: Option<String>,
    #[serde(skip_serializing)]
    stopped: bool,
    /// The sessions root as DSH spells it. `directories` has the spelling of this process.
    #[serde(skip)]
    pub(super) reported_sessions_root: Option<PathBuf>,
    pub profile: Option<String>,
    pub pid: u32,
    /// When the report was written, in milliseconds since the epoch.
    pub time: Option<i64>,
    pub dsh_version: Option<String>,
    pub plugin_version: Option<String>,
    pub directories: ConfiguredPaths,
    /// The ids of the agent presets, if the profile has that service.
    pub presets: Option<Vec<String>>,
    pub features: BTreeMap<String, FeatureStatus>,
}

impl HostReport {
    /// Returns a report for a DSH process that wrote none, because it has not loaded the plugin.
    pub fn from_pid(pid: u32) -> Self {
        Self { pid, ..Self::default() }
    }

    /// Returns `None` for an unreadable file: the commands then use DSH's defaults.
    fn read_from_file(path: &Path, home: &Home) -> Option<Self> {
        fs::metadata(path).ok().filter(|file| file.is_file() && file.len() <= MAX_REPORT_BYTES)?;
        let mut report: Self = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        // The report in a copied home must not direct a command to the files of the original.
        let is_original = paths::is_same_path(&report.home, &home.directory);
        report.reported_sessions_root = report.directories.sessions.clone();
        let ConfiguredPaths { sessions, storage, spill, attachments, search_index } =
            &mut report.directories;
        for configured_path in [sessions, storage, spill, attachments, search_index] {
            *configured_path = configured_path
                .take()
                .filter(|path| path.components().all(|part| part != Component::ParentDir))
                .and_then(|path| match path.strip_prefix(&report.home) {
                    Ok(relative_path) if report.home.is_absolute() => {
                        Some(home.directory.join(relative_path))
                    }
                    _ => (is_original && path.is_absolute()).then_some(path),
                });
        }
        report.stopped |= !is_original;
        Some(report)
    }

    /// Whether the process that wrote the report is still running in `home`.
    pub fn is_running(&self, home: &Home) -> bool {
        !self.stopped
            && match &self.socket {
                Some(socket) => platform::connect_channel(socket).is_ok(),
                None => processes::list_dsh_process_ids(home).contains(&self.pid),
            }
    }
}

/// Returns the reports of `home`, newest first. Each process reads them only once.
pub fn load_reports(home: &Home) -> Arc<[HostReport]> {
    static REPORTS_BY_HOME: Mutex<BTreeMap<PathBuf, Arc<[HostReport]>>> =
        Mutex::new(BTreeMap::new());
    let read_reports = || {
        let files = paths::list_directory(&home.get_state_directory().join("reports"));
        let mut reports: Vec<_> = (files.unwrap_or_default().iter())
            .filter(|path| path.extension().is_some_and(|extension| extension == "json"))
            .filter_map(|path| HostReport::read_from_file(path, home))
            .collect();
        reports.sort_by_key(|report| Reverse(report.time));
        reports.into()
    };
    let mut reports_by_home = REPORTS_BY_HOME.lock().unwrap();
    reports_by_home.entry(home.directory.clone()).or_insert_with(read_reports).clone()
}

/// Returns the error for a session whose lock is held by a process that accepts no edits.
pub fn build_session_locked_error(home: Option<&Home>) -> Error {
    let advice = home.and_then(build_plugin_advice).unwrap_or_else(|| "Quit DSH".into());
    Error::new(
        Cause::Busy,
        format!(
            "busy: DSH holds this session's lock, and closing its tab or archiving it does not \
             release it. {advice}"
        ),
    )
}

/// Returns what to do so that the plugin accepts edits, or `None` if `home` has no profile.
fn build_plugin_advice(home: &Home) -> Option<String> {
    let reports = load_reports(home);
    let running_reports = Vec::from_iter(reports.iter().filter(|report| report.is_running(home)));
    let channel_error =
        running_reports.iter().find_map(|report| report.features.get("channel")?.reason.as_ref());
    if let Some(reason) = channel_error {
        return Some(format!("Quit DSH: the plugin's channel is disabled ({reason})"));
    }
    let (with_plugin, without_plugin): (Vec<_>, Vec<_>) =
        profiles::list_profiles(home).into_iter().partition(|profile| profile.has_plugin);
    let install_command = home.format_command("dsh-setup plugin");
    if with_plugin.is_empty() {
        return without_plugin.first().map(|_| {
            format!(
                "Quit DSH, or install the plugin with `{install_command}` to edit open sessions"
            )
        });
    }
    let mut advice = String::from(if running_reports.is_empty() {
        "The plugin is installed but not loaded; restart DSH"
    } else {
        "The plugin is running, but did not accept this session; retry, or quit the other process \
         that has it open"
    });
    if !without_plugin.is_empty() {
        let names = Vec::from_iter(without_plugin.iter().map(|profile| &*profile.name));
        advice += &format!(". For profile {}, first run `{install_command}`", names.join(" or "));
    }
    Some(advice)
}

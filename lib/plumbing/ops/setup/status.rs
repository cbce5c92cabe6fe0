//! Reports what is installed in a home, and which DSH processes use it.

use std::path::Path;

use serde::Serialize;

use super::{InstallBundle, RELEASE_VERSION};
use crate::{
    fs::paths,
    home::{
        Home,
        host_report::{self, HostReport},
        processes, profiles,
    },
};

#[derive(Serialize)]
pub struct ComponentStatus {
    #[serde(rename = "what")]
    pub component: &'static str,
    pub profile: Option<String>,
    /// `installed`, `outdated`, `modified` or `absent`.
    pub status: &'static str,
    pub version: Option<String>,
    pub path: String,
    /// The command line that installs or updates the component.
    #[serde(rename = "next")]
    pub advice: Option<String>,
}

#[derive(Serialize)]
pub struct HostStatus {
    pub running: bool,
    #[serde(flatten)]
    pub report: HostReport,
}

/// Returns the status of the manual, of the skill, and of the plugin in each profile.
pub fn list_components(home: &Home, bin_directory: &Path) -> Vec<ComponentStatus> {
    let build_status = |bundle: &InstallBundle, command: String| {
        let status = bundle.read_status();
        ComponentStatus {
            component: bundle.component,
            profile: None,
            status,
            version: (status == "installed").then(|| RELEASE_VERSION.into()),
            path: paths::format_path(&bundle.directory),
            advice: matches!(status, "absent" | "outdated").then_some(command),
        }
    };
    let mut components = vec![
        build_status(&InstallBundle::for_manual(bin_directory), "dsh-setup man".into()),
        build_status(&InstallBundle::for_skill(home), home.format_command("dsh-setup skill")),
    ];
    for profile in profiles::list_profiles(home) {
        let version = profile.read_plugin_version();
        let status = match version.as_deref() {
            None => "absent",
            Some(RELEASE_VERSION) => "installed",
            Some(_) => "outdated",
        };
        // dsh-setup does not update a plugin that `dsh plugin add` installed.
        let is_external = super::read_external_dependency(&profile.directory.join("package.json"))
            .is_ok_and(|source| source.is_some());
        components.push(ComponentStatus {
            component: "plugin",
            status,
            version,
            path: paths::format_path(&profile.directory),
            advice: (status != "installed" && !is_external)
                .then(|| home.format_command("dsh-setup plugin")),
            profile: Some(profile.name),
        });
    }
    components
}

/// Returns each running DSH process, and the last report of each profile that has none running.
pub fn list_hosts(home: &Home) -> Vec<HostStatus> {
    let reports = host_report::load_reports(home);
    let (mut hosts, stopped_hosts): (Vec<_>, Vec<_>) = reports
        .iter()
        .map(|report| HostStatus { running: report.is_running(home), report: report.clone() })
        .partition(|host| host.running);
    for pid in processes::list_dsh_process_ids(home) {
        if hosts.iter().all(|host| host.report.pid != pid) {
            hosts.push(HostStatus { running: true, report: HostReport::from_pid(pid) });
        }
    }
    for stopped_host in stopped_hosts {
        if hosts.iter().all(|host| host.report.profile != stopped_host.report.profile) {
            hosts.push(stopped_host);
        }
    }
    hosts
}

impl ComponentStatus {
    pub fn format_line(&self) -> String {
        let Self { component, status, .. } = self;
        let profile = self.profile.as_ref().map_or_default(|name| format!(" in profile {name}"));
        let version = self.version.as_ref().map_or_default(|version| format!(" ({version})"));
        let advice = self.advice.as_ref().map_or_default(|command| format!("; run `{command}`"));
        format!("{component}{profile}: {status}{version}{advice}")
    }
}

impl HostStatus {
    pub fn format_lines(&self) -> Vec<String> {
        let HostReport { pid, directories, features, .. } = &self.report;
        let Some(plugin_version) = &self.report.plugin_version else {
            return vec![format!("DSH: running as process {pid}, without the plugin")];
        };
        let [dsh_version, profile] = [&self.report.dsh_version, &self.report.profile]
            .map(|value| value.as_deref().unwrap_or("unknown"));
        let state =
            if self.running { format!("running as process {pid}") } else { "stopped".into() };
        let mut lines =
            vec![format!("DSH {dsh_version}, profile {profile}: {state}, plugin {plugin_version}")];
        let enabled_features = features.iter().filter(|(_, feature)| feature.enabled);
        let enabled_names = Vec::from_iter(enabled_features.map(|(name, _)| &**name));
        lines.push(format!("  enabled: {}", enabled_names.join(", ")));
        lines.extend(features.iter().filter_map(|(name, feature)| {
            Some(format!("  disabled: {name} ({})", feature.reason.as_ref()?))
        }));
        lines
            .extend(self.report.presets.iter().map(|ids| format!("  presets: {}", ids.join(", "))));
        let labeled_paths = [
            ("sessions", &directories.sessions),
            ("storage", &directories.storage),
            ("spill", &directories.spill),
            ("attachments", &directories.attachments),
            ("search index", &directories.search_index),
        ];
        lines.extend(
            labeled_paths.into_iter().filter_map(|(label, path)| {
                Some(format!("  {label}: {}", path.as_ref()?.display()))
            }),
        );
        lines
    }
}

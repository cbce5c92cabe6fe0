//! Read-only access to a DSH home: its sessions, its cache and the trash.

pub mod activity;
pub mod attachment_references;
pub mod attachments;
pub mod cache;
pub mod external_files;
pub mod fork_origin;
pub mod host_report;
pub mod image_check;
pub mod index;
pub mod inventory;
pub mod layout_check;
pub mod lock_aliases;
pub mod log_files;
pub mod operations;
pub mod path_encoding;
pub mod processes;
pub mod profiles;
pub mod queue;
pub mod registry;
pub mod registry_schema;
pub mod session;
pub mod session_graph;
pub mod session_roots;
pub mod session_tree;
pub mod snapshot;
pub mod sqlite_store;
pub mod trash;
pub mod workspaces;

use std::{
    collections::BTreeSet,
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use host_report::ConfiguredPaths;
pub use session::Session;

use crate::{
    error::{Result, fail},
    fs::paths,
};

const DEFAULT_HOME_DIRECTORY: &str = "~/.dsh";
const MOVE_STAGING_PATH: [&str; 2] = [".dsh-plumbing", "moving"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Home {
    pub directory: PathBuf,
    /// The root of the sessions tree, which a profile can relocate.
    pub sessions_root: PathBuf,
}

impl Home {
    /// Resolves the home from the arguments, then the environment, then the default `~/.dsh`. The
    /// sessions root comes from the arguments, then the environment, then DSH's last report.
    pub fn resolve_home(
        directory: Option<OsString>,
        sessions_root: Option<OsString>,
    ) -> Result<Self> {
        let read_env_var =
            |name| env::var_os(name).filter(|value| !value.to_string_lossy().trim().is_empty());
        let directory =
            directory.or_else(|| read_env_var("DSH_HOME")).unwrap_or(DEFAULT_HOME_DIRECTORY.into());
        let mut home = Self::from_directory(expand_tilde(Path::new(&directory))?);
        if let Some(sessions_root) = sessions_root.or_else(|| read_env_var("DSH_SESSIONS_DIR")) {
            home.sessions_root = expand_tilde(Path::new(&sessions_root))?;
        } else if let Some(sessions_root) = home.find_configured_path(|paths| &paths.sessions) {
            home.sessions_root = sessions_root;
        }
        Ok(home)
    }

    pub fn from_directory(directory: PathBuf) -> Self {
        Self { sessions_root: directory.join("sessions"), directory }
    }

    pub fn require_exists(&self) -> Result<()> {
        if !self.sessions_root.exists() && !self.directory.exists() {
            let directory = self.directory.display();
            fail!(NotFound, "no DSH home exists at {directory}; set DSH_HOME or pass --home");
        }
        Ok(())
    }

    /// Returns the directory in which DSH expects the session with this `cwd` and `id`.
    pub fn get_session_directory(&self, cwd: Option<&str>, id: &str) -> PathBuf {
        self.sessions_root
            .join(path_encoding::encode_project_directory(cwd))
            .join(path_encoding::encode_session_directory(id))
    }

    /// Returns the directory that holds a session while its header is rewritten. It is one level
    /// deeper than DSH scans.
    pub fn get_move_staging_directory(&self) -> PathBuf {
        self.sessions_root.join(MOVE_STAGING_PATH[0]).join(MOVE_STAGING_PATH[1])
    }

    /// Returns a path from the newest report that has it.
    fn find_configured_path(
        &self,
        select_path: fn(&ConfiguredPaths) -> &Option<PathBuf>,
    ) -> Option<PathBuf> {
        let reports = host_report::load_reports(self);
        reports.iter().find_map(|report| select_path(&report.directories).clone())
    }

    pub fn get_storage_directory(&self) -> PathBuf {
        self.find_configured_path(|paths| &paths.storage)
            .unwrap_or_else(|| self.directory.join("storages"))
    }

    pub fn get_storage_path(&self, name: &str) -> PathBuf {
        self.get_storage_directory().join(name)
    }

    pub fn get_attachments_directory(&self) -> PathBuf {
        self.find_configured_path(|paths| &paths.attachments)
            .unwrap_or_else(|| self.directory.join("attachments").join("v1"))
    }

    pub fn find_spill_directory(&self) -> Option<PathBuf> {
        self.find_configured_path(|paths| &paths.spill)
    }

    pub fn find_search_index_path(&self) -> Option<PathBuf> {
        self.find_configured_path(|paths| &paths.search_index)
    }

    /// Returns the version of the DSH that last ran in this home with the plugin.
    pub fn find_dsh_version(&self) -> Option<String> {
        host_report::load_reports(self).iter().find_map(|report| report.dsh_version.clone())
    }

    /// Returns the preset ids of all profiles, or `None` if no DSH has reported any.
    pub fn find_presets(&self) -> Option<BTreeSet<String>> {
        let reports = host_report::load_reports(self);
        let presets = reports.iter().filter_map(|report| report.presets.clone()).flatten();
        Some(BTreeSet::from_iter(presets)).filter(|presets| !presets.is_empty())
    }

    /// Returns `command` as a shell line that acts on this home, with `--home` if that is needed.
    pub fn format_command(&self, command: &str) -> String {
        if Self::resolve_home(None, None).is_ok_and(|home| home.directory == self.directory) {
            return command.into();
        }
        let directory = paths::format_path(&self.directory);
        if cfg!(windows) {
            format!("{command} --home \"{directory}\"")
        } else {
            format!("{command} --home '{}'", directory.replace('\'', r"'\''"))
        }
    }

    /// Returns the dsh-plumbing state directory. It is outside the sessions tree, because DSH would
    /// misread its contents there.
    pub fn get_state_directory(&self) -> PathBuf {
        self.directory.join("dsh-plumbing")
    }
}

fn expand_tilde(path: &Path) -> Result<PathBuf> {
    let Ok(relative_path) = path.strip_prefix("~") else { return Ok(paths::make_absolute(path)?) };
    let Some(user_home) = env::home_dir() else {
        fail!(NotFound, "the current user has no home directory; set DSH_HOME or pass --home")
    };
    Ok(paths::make_absolute(&user_home.join(relative_path))?)
}

//! The profiles of a home, and the plugin's installation in each.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::Home;
use crate::fs::paths;

/// The name of the plugin's package and of the skill.
pub const PACKAGE_NAME: &str = "dsh-plumbing";

pub struct Profile {
    pub name: String,
    pub directory: PathBuf,
    /// Whether the profile's manifest lists the plugin as a bundle.
    pub has_plugin: bool,
}

impl Profile {
    pub fn read_plugin_version(&self) -> Option<String> {
        let package_directory = self.directory.join("node_modules").join(PACKAGE_NAME);
        let manifest = read_manifest(&package_directory);
        manifest["version"].as_str().filter(|_| self.has_plugin).map(Into::into)
    }
}

/// Returns `Value::Null` if the `package.json` in `directory` is missing or invalid.
fn read_manifest(directory: &Path) -> Value {
    let bytes = fs::read(directory.join("package.json")).unwrap_or_default();
    serde_json::from_slice(&bytes).unwrap_or_default()
}

/// Returns the profiles of `home`, sorted by name.
pub fn list_profiles(home: &Home) -> Vec<Profile> {
    let mut directories =
        paths::list_directory(&home.directory.join("profiles")).unwrap_or_default();
    directories.retain(|directory| directory.join("package.json").is_file());
    directories.sort();
    let read_profile = |directory: PathBuf| {
        let manifest = read_manifest(&directory);
        let bundles = manifest["dsh"]["profile"]["bundles"].as_array();
        let has_plugin = bundles.is_some_and(|bundles| bundles.contains(&PACKAGE_NAME.into()));
        Profile { name: paths::get_file_name(&directory), directory, has_plugin }
    };
    directories.into_iter().map(read_profile).collect()
}

//! Installs what `cargo install` does not: the manual, the agent skill and the companion plugin.

pub mod status;

use std::{
    env, fs, io,
    path::{Path, PathBuf},
};

use serde::Serialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    error::{PathContext, Result, fail},
    fs::{atomic, paths},
    home::{
        Home,
        profiles::{self, PACKAGE_NAME},
    },
};

macro_rules! embed {
    ($directory:literal: $($name:literal)+) => {
        &[$(($name, include_str!(concat!("../../../../", $directory, "/", $name)))),+]
    };
}

const MANUAL_PAGES: &[(&str, &str)] = embed!("man":
    "dsh-cat-log.1" "dsh-erase.1" "dsh-find-catalog.1" "dsh-fsck.1" "dsh-gc.1" "dsh-grep.1"
    "dsh-ls-sessions.1" "dsh-mv-session.1" "dsh-restore.1" "dsh-retire.1" "dsh-rm-session.1"
    "dsh-rm-subagent.1" "dsh-setup.1" "dsh-steps.1" "dsh-tombstone.1" "dsh-trace.1" "dsh-turns.1"
    "dsh-write-log.1" "dsh-log.5" "dsh-changelog.7" "dsh-hacking.7" "dsh-plugin.7" "dsh-plumbing.7"
);
const SKILL_TEXT: &str = include_str!("../../../skill/SKILL.md");
const PLUGIN_FILES: &[(&str, &str)] = embed!("lib/plugin":
    "changes.js" "channel.js" "commands.js" "features.js" "forks.js" "index.js" "intercept.js"
    "internals.js" "memory.js" "package.json" "registry.js" "release.js" "rename.js" "report.js"
    "routes.js" "socket.js" "subagents.js" "tools.js" "turns.js" "workspaces.js" "context.js"
    "restores.js" "slash-commands.js"
);
/// In dependency order: each module follows the modules that it imports.
const PAGE_MODULES: &[(&str, &str)] = embed!("lib/plugin/page":
    "host.js" "messages.js" "style.js" "rewrites.js" "controls.js" "turn-states.js"
    "turn-captions.js" "turn-edits.js" "turn-footer.js" "navigation.js" "session-notice.js"
    "popup.js" "context-menu.js" "subagent-list.js" "subagent-menu.js" "main.js"
);

const RELEASE_VERSION: &str = env!("CARGO_PKG_VERSION");
/// Holds the SHA-256 of `SKILL.md` as it was installed, by which a user's edit is detected.
const SKILL_HASH_FILE: &str = ".dsh-plumbing.sha256";
/// The hashes of `SKILL.md` in the releases that wrote no `SKILL_HASH_FILE`.
const RELEASED_SKILL_HASHES: [&str; 3] = [
    "6a71170e1f5cf8307674d76ed7a78256c606d9f4d612cf52aafcedd321698667",
    "6a1ac2d5838e24e767487241c23062d88f34f92819cd15ae0d97edadb75aec72",
    "2dc0cc28eae9802ff575f55b3f968dfedd23e3df410d108be784035094f09f3e",
];
/// Plugins whose route and tool names conflict with this plugin's.
const REPLACED_PLUGINS: [&str; 2] = ["dsh-turn-eraser", "dsh-plugin-subagent-clean"];

/// Returns the command names, derived from the section 1 manual pages.
pub fn list_commands() -> impl Iterator<Item = &'static str> {
    MANUAL_PAGES.iter().filter_map(|(page, _)| page.strip_suffix(".1"))
}

/// Bundles `PAGE_MODULES` into the single script that DSH loads.
fn build_client_script() -> String {
    let (mut body, mut in_import) = (String::new(), false);
    for line in PAGE_MODULES.iter().flat_map(|(_, module)| module.split_inclusive('\n')) {
        in_import |= line.starts_with("import ");
        if !in_import {
            body += line.trim_prefix("export ");
        }
        in_import &= !line.contains(';');
    }
    let factory = format!("factory(load) {{\n{body}return {{ inject, apply }};\n}}");
    format!("window.__ModuleLoader__.load({{ id: {PACKAGE_NAME:?}, {factory} }});\n")
}

fn compute_hash(content: impl AsRef<[u8]>) -> String {
    Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Returns the directory through which a shell finds the commands in `bin_directory`. npm installs
/// them in `PREFIX/lib/node_modules/dsh-plumbing/bin`, and links them from `PREFIX/bin`.
fn find_link_directory(bin_directory: &Path) -> Option<PathBuf> {
    let resolve_command = |directory: &Path| fs::canonicalize(directory.join("dsh-setup")).ok();
    let executable = resolve_command(bin_directory)?;
    let npm_directory = bin_directory.ancestors().nth(4).map(|prefix| prefix.join("bin"));
    let search_path = env::var_os("PATH").unwrap_or_default();
    (env::split_paths(&search_path).chain(npm_directory))
        .find(|directory| resolve_command(directory).as_ref() == Some(&executable))
        .map(|directory| paths::resolve_symlinks(&directory))
}

/// Files to write or remove together.
pub struct InstallBundle {
    component: &'static str,
    /// The directory reported in the receipt.
    directory: PathBuf,
    files: Vec<(PathBuf, String)>,
    /// The `package.json` of the profile that loads the files.
    manifest: Option<PathBuf>,
    /// Set for the manual, which may be under `/usr/local`. Files in a home are owner-only.
    is_world_readable: bool,
}

#[derive(Serialize)]
pub struct SetupReceipt {
    #[serde(rename = "what")]
    pub component: &'static str,
    pub status: &'static str,
    pub path: String,
}

impl InstallBundle {
    /// Targets `../share/man`, which `man` searches relative to each `bin` directory on the PATH.
    pub fn for_manual(bin_directory: &Path) -> Self {
        let link_directory = find_link_directory(bin_directory);
        let prefix = paths::get_parent(link_directory.as_deref().unwrap_or(bin_directory));
        let directory = prefix.join("share").join("man");
        let get_section_directory =
            |name: &str| directory.join(format!("man{}", &name[name.len() - 1..]));
        let files = MANUAL_PAGES
            .iter()
            .map(|&(name, text)| (get_section_directory(name).join(name), text.into()));
        Self {
            component: "man",
            files: files.collect(),
            directory,
            manifest: None,
            is_world_readable: true,
        }
    }

    pub fn for_skill(home: &Home) -> Self {
        let directory = home.directory.join("skills").join(PACKAGE_NAME);
        let files = [("SKILL.md", SKILL_TEXT.into()), (SKILL_HASH_FILE, compute_hash(SKILL_TEXT))];
        Self {
            component: "skill",
            files: files.map(|(name, text)| (directory.join(name), text)).into(),
            directory,
            manifest: None,
            is_world_readable: false,
        }
    }

    /// Returns the plugin's bundle for `profile`, or by default for each profile of `home`.
    pub fn list_for_plugin(
        home: &Home,
        profile: Option<String>,
        bin_directory: &Path,
    ) -> Result<Vec<Self>> {
        let list_names = || profiles::list_profiles(home).into_iter().map(|it| it.name).collect();
        let names = profile.map_or_else(list_names, |name| vec![name]);
        if names.is_empty() {
            fail!(NotFound, "{} has no profile; start DSH once first", home.directory.display());
        }
        names.iter().map(|name| Self::for_plugin(home, name, bin_directory)).collect()
    }

    /// Uses the layout that pnpm would create, so that a later `dsh plugin add` keeps the package.
    fn for_plugin(home: &Home, profile: &str, bin_directory: &Path) -> Result<Self> {
        let directory = home.directory.join("profiles").join(profile);
        let manifest = directory.join("package.json");
        if paths::get_file_name(Path::new(profile)) != profile {
            fail!(Usage, "--profile takes a name such as web, not a path: {profile}");
        } else if !manifest.is_file() {
            let path = directory.display();
            fail!(NotFound, "there is no profile at {path}; start DSH with it once first");
        }
        let patch = json!([{"insert": [{"id": PACKAGE_NAME, "name": PACKAGE_NAME, "config": {"bin": bin_directory.to_string_lossy()}}]}]);
        let (patch, client) = (format!("{patch:#}\n"), build_client_script());
        let contents = || {
            PLUGIN_FILES
                .iter()
                .copied()
                .chain([("cordis.patch.yml", &*patch), ("client.js", &client)])
        };
        let package_directories = ["plugins", "node_modules"]
            .map(|subdirectory| directory.join(subdirectory).join(PACKAGE_NAME));
        let files = package_directories.iter().flat_map(|directory| {
            contents().map(|(name, text)| (directory.join(name), text.into()))
        });
        Ok(Self {
            component: "plugin",
            files: files.collect(),
            directory,
            manifest: Some(manifest),
            is_world_readable: false,
        })
    }

    /// Returns the path of the installed skill if the user has edited it.
    fn find_modified_skill(&self) -> Option<&Path> {
        let (path, text) = self.files.first().filter(|_| self.component == "skill")?;
        let hash = compute_hash(fs::read(path).ok()?);
        let installed_hash = fs::read_to_string(path.with_file_name(SKILL_HASH_FILE));
        let is_unmodified = hash == compute_hash(text)
            || RELEASED_SKILL_HASHES.contains(&&*hash)
            || installed_hash.is_ok_and(|installed_hash| installed_hash == hash);
        (!is_unmodified).then_some(path)
    }

    fn read_status(&self) -> &'static str {
        let is_current = |(path, text): &(PathBuf, String)| {
            fs::read(path).is_ok_and(|bytes| bytes == text.as_bytes())
        };
        if self.find_modified_skill().is_some() {
            "modified"
        } else if self.files.iter().all(is_current) {
            "installed"
        } else if self.files.iter().any(|(path, _)| path.exists()) {
            "outdated"
        } else {
            "absent"
        }
    }

    pub fn run_setup(&self, should_remove: bool) -> Result<SetupReceipt> {
        if let Some(path) = self.find_modified_skill() {
            let path = path.display();
            fail!(Refused, "{path} was edited, and is unchanged; move or delete it first");
        }
        let status =
            match self.manifest.as_deref().map(read_external_dependency).transpose()?.flatten() {
                Some(_) if should_remove => {
                    let profile = paths::get_file_name(&self.directory);
                    fail!(
                        Refused,
                        "DSH installed this plugin; remove it with \
                     `dsh plugin --profile {profile} remove {PACKAGE_NAME}`"
                    )
                }
                Some(_) => "present",
                None if should_remove => self.remove_files().map(|()| "removed")?,
                None => self.install_files().map(|()| "installed")?,
            };
        Ok(SetupReceipt {
            component: self.component,
            status,
            path: paths::format_path(&self.directory),
        })
    }

    /// Writes the manifest last, so that the profile never references an incomplete plugin.
    fn install_files(&self) -> Result<()> {
        let manifest =
            self.manifest.as_deref().map(|path| build_updated_manifest(path, true)).transpose()?;
        for (path, text) in &self.files {
            self.write_file(path, text).with_path_context(path)?;
        }
        self.store_manifest(manifest)
    }

    fn remove_files(&self) -> Result<()> {
        self.store_manifest(
            self.manifest.as_deref().map(|path| build_updated_manifest(path, false)).transpose()?,
        )?;
        for (path, _) in &self.files {
            atomic::remove_path(path).with_path_context(path)?;
            // Remove up to two parent directories, if they are empty.
            let _ = path.ancestors().skip(1).take(2).try_for_each(fs::remove_dir);
        }
        Ok(())
    }

    fn write_file(&self, path: &Path, text: &str) -> io::Result<()> {
        if self.is_world_readable {
            return fs::create_dir_all(paths::get_parent(path))
                .and_then(|()| fs::write(path, text));
        }
        atomic::write_file(path, text.as_bytes())
    }

    fn store_manifest(&self, text: Option<String>) -> Result<()> {
        let Some((path, text)) = self.manifest.as_ref().zip(text) else { return Ok(()) };
        atomic::write_file(&fs::canonicalize(path).with_path_context(path)?, text.as_bytes())
            .with_path_context(path)
    }
}

/// Returns the plugin's dependency specifier in `manifest` if `dsh plugin add` installed it. Such
/// an installation includes its own commands.
fn read_external_dependency(manifest: &Path) -> Result<Option<String>> {
    let content: Value = serde_json::from_slice(&fs::read(manifest).with_path_context(manifest)?)
        .with_path_context(manifest)?;
    let source = content["dependencies"][PACKAGE_NAME].as_str();
    Ok(source.filter(|source| *source != format!("file:plugins/{PACKAGE_NAME}")).map(Into::into))
}

/// Returns the `package.json` at `path` with the plugin added or removed, and nothing else changed.
fn build_updated_manifest(path: &Path, should_install: bool) -> Result<String> {
    let text = fs::read(path).with_path_context(path)?;
    let mut manifest: Value = serde_json::from_slice(&text).with_path_context(path)?;
    let Some(Value::Array(bundles)) = manifest.pointer_mut("/dsh/profile/bundles") else {
        fail!(Refused, "{}: dsh.profile.bundles is missing or not an array", path.display());
    };
    let is_listed = |name: &&str| bundles.iter().any(|bundle| bundle == name);
    if let Some(replaced_plugin) =
        REPLACED_PLUGINS.into_iter().filter(|_| should_install).find(is_listed)
    {
        let profile = paths::get_file_name(paths::get_parent(path));
        fail!(
            Refused,
            "this plugin replaces {replaced_plugin}; first run \
             `dsh plugin --profile {profile} remove {replaced_plugin}`"
        );
    }
    match (should_install, is_listed(&PACKAGE_NAME)) {
        (true, true) => {}
        (true, false) => bundles.push(PACKAGE_NAME.into()),
        (false, _) => bundles.retain(|bundle| bundle != PACKAGE_NAME),
    }
    let dependencies = &mut manifest["dependencies"];
    if dependencies.is_null() {
        *dependencies = json!({});
    }
    let Some(dependencies) = dependencies.as_object_mut() else {
        fail!(Refused, "{}: dependencies is not a JSON object", path.display());
    };
    match should_install {
        true => {
            dependencies.insert(PACKAGE_NAME.into(), format!("file:plugins/{PACKAGE_NAME}").into())
        }
        false => dependencies.shift_remove(PACKAGE_NAME),
    };
    Ok(format!("{manifest:#}\n"))
}

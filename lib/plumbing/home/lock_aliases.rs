//! The other paths under which DSH may lock a session. On Windows the lock's name is a hash of the
//! path as DSH spells it, so `subst`, a junction or a short name each give a different lock.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use super::{DEFAULT_HOME_DIRECTORY, Home, Session, host_report, path_encoding::LOCK_FILE};
use crate::fs::{lock::HeldLocks, paths};

impl Session {
    /// Whether a process holds the lock of this session. It does not scan the running processes.
    pub fn is_locked(&self, locks: &HeldLocks) -> bool {
        locks.contains(&self.get_lock_path())
            || cfg!(windows) && self.list_lock_aliases(&[]).iter().any(|path| locks.contains(path))
    }

    /// Returns the other known spellings of the lock path, including those in `process_homes`.
    pub fn list_lock_aliases(&self, process_homes: &[&Home]) -> Vec<PathBuf> {
        let (lock_path, directory) = (self.get_lock_path(), self.get_directory());
        let mut directories = BTreeSet::from([directory.into()]);
        if let Some(home) = self.get_home() {
            let project_name = paths::get_file_name(paths::get_parent(directory));
            let relative_path = Path::new(&project_name).join(paths::get_file_name(directory));
            let process_roots = select_root_aliases(home, process_homes.iter().copied());
            let known_roots = list_known_roots(home);
            let roots = known_roots.iter().chain(&process_roots);
            directories.extend(roots.map(|root| root.join(&relative_path)));
        } else if !lock_path.ends_with(LOCK_FILE) {
            return Vec::new();
        }
        let aliases = directories.into_iter().map(|directory: PathBuf| directory.join(LOCK_FILE));
        aliases.filter(|alias| *alias != lock_path).collect()
    }
}

/// Returns the spellings of the sessions root of `home` that a DSH in one of `homes` would use.
fn select_root_aliases<'a>(home: &Home, homes: impl Iterator<Item = &'a Home>) -> Vec<PathBuf> {
    let relative_root = home.sessions_root.strip_prefix(&home.directory).ok();
    let list_roots = |other_home: &Home| {
        let reports = host_report::load_reports(other_home);
        let reported_roots = reports.iter().filter_map(|it| it.reported_sessions_root.clone());
        let relocated_root = relative_root.map(|root| other_home.directory.join(root));
        Vec::from_iter(
            reported_roots.chain(relocated_root).chain([other_home.sessions_root.clone()]),
        )
    };
    let roots = BTreeSet::from_iter(homes.flat_map(list_roots));
    roots.into_iter().filter(|root| paths::is_same_path(root, &home.sessions_root)).collect()
}

/// Returns the spellings of the sessions root in `home`, in its canonical form, in `DSH_HOME` and
/// in the default home. Each process computes them only once.
fn list_known_roots(home: &Home) -> Arc<[PathBuf]> {
    static ROOTS_BY_HOME: Mutex<BTreeMap<Home, Arc<[PathBuf]>>> = Mutex::new(BTreeMap::new());
    let compute_roots = || {
        let canonical_home = Home {
            directory: paths::resolve_symlinks(&home.directory),
            sessions_root: paths::resolve_symlinks(&home.sessions_root),
        };
        let default_homes = [None, Some(DEFAULT_HOME_DIRECTORY.into())]
            .map(|directory| Home::resolve_home(directory, None).ok());
        let homes = [home, &canonical_home].into_iter().chain(default_homes.iter().flatten());
        select_root_aliases(home, homes).into()
    };
    ROOTS_BY_HOME.lock().unwrap().entry(home.clone()).or_insert_with(compute_roots).clone()
}

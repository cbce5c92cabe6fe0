//! A session's home, directory and log path. It is resolved once and then passed by value.

use std::{
    fs::{self, File},
    io, iter,
    path::{Path, PathBuf},
};

use super::{
    Home, MOVE_STAGING_PATH,
    index::SessionIndex,
    path_encoding::{self, Generation, LOCK_FILE},
};
use crate::{
    codec::{chunks::Source, frames},
    error::{Error, PathContext, Result, fail, ignore_not_found},
    events::{
        Header, ParseDepth,
        reader::{self, Fold},
    },
    fs::paths,
    model::{History, catalog::Catalog},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Session {
    /// An absolute path. In a home, it is the path that DSH opens, even if that is a symlink.
    pub log_path: PathBuf,
    pub location: LogLocation,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LogLocation {
    /// The log that DSH opens for a session of this home.
    Home(Home),
    /// A trash item, a superseded generation or a copy. DSH never writes it, so it has no lock.
    Inactive,
    /// A file outside any home. Its edits use neither the cache nor the trash.
    Standalone,
}

/// Returns the generation files in a session's `directory`, oldest first.
pub fn list_generations(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let parse_generation = |path: &PathBuf| Generation::from_file_name(path.file_name()?.to_str()?);
    let mut log_paths = paths::list_directory(directory)?;
    log_paths.retain(|path| parse_generation(path).is_some());
    log_paths.sort_by_key(parse_generation);
    Ok(log_paths)
}

/// Returns the generation file in `directory` that DSH would read.
pub fn find_newest_generation(directory: &Path) -> io::Result<Option<PathBuf>> {
    Ok(list_generations(directory)?.pop())
}

impl Session {
    /// Resolves the session at `path` and its home. `default_home` is used only if it has the log.
    pub fn from_path(path: &Path, default_home: Option<&Home>) -> Result<Self> {
        const MAX_SYMLINK_DEPTH: usize = 40;
        let Some(metadata) = ignore_not_found(fs::metadata(path)).with_path_context(path)? else {
            fail!(NotFound, "{}: no such file or directory", path.display())
        };
        let mut log_path = paths::make_absolute(path)?;
        if metadata.is_dir() {
            let Some(newest_log) =
                find_newest_generation(&log_path).with_path_context(&log_path)?
            else {
                fail!(NotFound, "{}: the directory contains no session log", log_path.display())
            };
            log_path = newest_log;
        } else if !metadata.is_file() {
            return Ok(Self { log_path, location: LogLocation::Standalone });
        }
        // DSH's lock file is next to the path that DSH opens, so stop following symlinks there.
        let canonicalize_parent = |path: &Path| {
            paths::resolve_symlinks(paths::get_parent(path)).join(paths::get_file_name(path))
        };
        let follow_link = |link: &PathBuf| {
            let real_path = canonicalize_parent(link);
            if real_path != *link {
                return Some(real_path);
            }
            paths::make_absolute(&paths::get_parent(link).join(fs::read_link(link).ok()?)).ok()
        };
        let mut link_chain =
            iter::successors(Some(log_path.clone()), follow_link).take(MAX_SYMLINK_DEPTH);
        let standalone_session = Self { log_path, location: LogLocation::Standalone };
        let home_session = link_chain
            .find_map(|log_path| {
                Some(Self {
                    location: LogLocation::Home(find_home(&log_path, default_home)?),
                    log_path,
                })
            })
            .or_else(|| standalone_session.find_linking_session(default_home?));
        Ok(home_session.unwrap_or(standalone_session))
    }

    /// Resolves the session at `log_path`, which an input record assigns to `home_directory`.
    pub fn from_record(log_path: &Path, home_directory: &Path) -> Result<Self> {
        let sessions_root = get_sessions_root(log_path).filter(|_| {
            !log_path.starts_with(Home::from_directory(home_directory.into()).get_state_directory())
        });
        let home = sessions_root.map(|sessions_root| Home {
            directory: home_directory.into(),
            sessions_root: sessions_root.into(),
        });
        Self::from_path(log_path, home.as_ref())
    }

    /// Returns the session in `home` whose log is a link to this standalone file.
    fn find_linking_session(&self, home: &Home) -> Option<Self> {
        let session = SessionIndex::scan_home(home)
            .ok()?
            .find_session(&self.read_header().ok()?.id)
            .ok()??;
        paths::is_same_path(&session.log_path, &self.log_path).then_some(session)
    }

    pub fn get_home(&self) -> Option<&Home> {
        match &self.location {
            LogLocation::Home(home) => Some(home),
            LogLocation::Inactive | LogLocation::Standalone => None,
        }
    }

    pub fn get_directory(&self) -> &Path {
        paths::get_parent(&self.log_path)
    }

    /// Returns the id decoded from the directory name. The header of a copy has a different id.
    pub fn get_id(&self) -> String {
        path_encoding::decode_session_id(&paths::get_file_name(self.get_directory()))
    }

    /// Returns the name for messages: the id in a home, and otherwise the log path.
    pub fn get_display_name(&self) -> String {
        if self.get_home().is_some() { self.get_id() } else { paths::format_path(&self.log_path) }
    }

    pub fn require_home(&self) -> Result<&Home> {
        let fail_without_home =
            || fail!(Refused, "the log is not in a DSH home, so related sessions cannot be found");
        self.get_home().map_or_else(fail_without_home, Ok).with_session_context(self)
    }

    pub fn get_generation(&self) -> Option<Generation> {
        Generation::from_file_name(&paths::get_file_name(&self.log_path))
    }

    /// Returns the path of DSH's lock file, or of the log itself if DSH would never open the log.
    pub fn get_lock_path(&self) -> PathBuf {
        let log_path = if self.get_home().is_some() {
            self.log_path.clone()
        } else {
            paths::resolve_symlinks(&self.log_path)
        };
        match Generation::from_file_name(&paths::get_file_name(&log_path)) {
            Some(_) => log_path.with_file_name(LOCK_FILE),
            None => log_path,
        }
    }

    pub fn read_header(&self) -> Result<Header> {
        read_header(File::open(&self.log_path).with_session_context(self)?)
            .with_session_context(self)
    }

    /// Returns the catalog of the readable part of the log.
    pub fn read_catalog(&self) -> Result<Catalog> {
        self.fold_log(ParseDepth::Catalog, Catalog::new)
    }

    /// Returns the history of the readable part of the log.
    pub fn read_history(&self, depth: ParseDepth) -> Result<History> {
        self.fold_log(depth, History::new)
    }

    pub fn fold_log<F: Fold>(
        &self,
        depth: ParseDepth,
        create_fold: impl Fn(Header) -> F + Sync,
    ) -> Result<F> {
        let read_log = || {
            reader::read_log(
                Source::from_stored_file(&File::open(&self.log_path)?)?,
                depth,
                |header| Ok(create_fold(header)),
            )
        };
        read_log().map(|fold_result| fold_result.fold).with_session_context(self)
    }

    pub fn require_newest_generation(&self) -> Result<()> {
        if self.get_generation().is_some()
            && let Some(newest_log) = find_newest_generation(self.get_directory())?
            && Generation::from_file_name(&paths::get_file_name(&newest_log))
                .map(|generation| generation.version)
                > self.get_generation().map(|generation| generation.version)
        {
            fail!(
                Refused,
                "DSH reads {} instead of this file; edit that file",
                paths::get_file_name(&newest_log)
            );
        }
        Ok(())
    }
}

pub trait SessionContext<T> {
    /// Adds the display name of `session` to the error.
    fn with_session_context(self, session: &Session) -> Result<T>;
}

impl<T, E: Into<Error>> SessionContext<T> for Result<T, E> {
    fn with_session_context(self, session: &Session) -> Result<T> {
        self.map_err(|error| error.into().with_session_context(&session.get_display_name()))
    }
}

pub fn read_header(file: impl io::Read) -> Result<Header> {
    match frames::read_first_line(file)?.as_slice() {
        [] => fail!(Refused, "the log is empty and has no header"),
        line => Header::parse(line.trim_suffix(b"\n")),
    }
}

fn get_sessions_root(log_path: &Path) -> Option<&Path> {
    Generation::from_file_name(log_path.file_name()?.to_str()?)?;
    let sessions_root = log_path.ancestors().nth(3)?;
    if sessions_root.ends_with(MOVE_STAGING_PATH[0]) {
        sessions_root.parent()
    } else {
        Some(sessions_root)
    }
}

fn find_home(log_path: &Path, default_home: Option<&Home>) -> Option<Home> {
    let sessions_root = get_sessions_root(log_path)?;
    let infer_from_layout = || {
        sessions_root
            .ends_with("sessions")
            .then(|| Home::from_directory(paths::get_parent(sessions_root).into()))
    };
    default_home
        .filter(|home| paths::is_same_path(&home.sessions_root, sessions_root))
        .cloned()
        .or_else(infer_from_layout)
}

//! Reads what is imported: another home, DSH's export, or single logs. It never writes there.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use crate::{
    error::{Error, PathContext, Result, fail},
    fs::{archive, paths},
    home::{
        Home, Session,
        external_files::list_attachment_files,
        registry::Registry,
        session::{LogLocation, find_newest_generation},
        session_graph::SessionGraph,
        session_tree::{SessionEntry, SessionTree},
        sqlite_store,
    },
};

enum SourceLayout {
    Home(Box<SessionGraph>),
    /// With the attachments by hash: each file, and the subdirectory of the store that it goes to.
    Export(SessionTree, HashMap<String, Vec<(PathBuf, &'static str)>>),
}

pub struct ImportSource {
    /// The path that messages name.
    pub(super) path: PathBuf,
    layout: SourceLayout,
    /// The sessions to import, each with its subagents, in sidebar order.
    pub(super) roots: Vec<Session>,
    pub(super) registry: Registry,
    pub(super) notes: Vec<String>,
    temp_directory: Option<TempDir>,
}

pub fn is_home_directory(path: &Path) -> bool {
    Home::from_directory(path.into()).sessions_root.is_dir()
}

impl ImportSource {
    /// Selects every session of the home, the ZIP archive or the unpacked export at `path`.
    pub fn open_path(path: &Path) -> Result<Self> {
        if !archive::is_archive(path) {
            return Self::open_directory(&paths::make_absolute(path)?);
        }
        let (temp_directory, directory) = archive::unpack_archive(path).with_path_context(path)?;
        // An archive that was made from a directory has its content one level deeper.
        let subdirectories = paths::list_directory(&directory)?;
        let has_content = |directory: &PathBuf| {
            is_home_directory(directory) || matches!(find_newest_generation(directory), Ok(Some(_)))
        };
        let Some(directory) = [directory].into_iter().chain(subdirectories).find(has_content)
        else {
            fail!(NotFound, "{}: the archive contains no session log", path.display())
        };
        let source = Self::open_directory(&directory).with_path_context(path)?;
        Ok(Self { path: path.into(), temp_directory: Some(temp_directory), ..source })
    }

    fn open_directory(directory: &Path) -> Result<Self> {
        if let Some(log_path) = find_newest_generation(directory).with_path_context(directory)? {
            return Self::open_export(Session { log_path, location: LogLocation::Standalone });
        }
        let home = Home::from_directory(directory.into());
        let mut source = Self::open_home(&home, None)?;
        if sqlite_store::has_store(&home) {
            source.notes.push(format!(
                "{}: the sessions in DSH's SQLite store are not imported; export each from DSH as a ZIP",
                directory.display()
            ));
        }
        Ok(source)
    }

    /// Selects `sessions` of `home`, or all if it is `None`.
    pub fn open_home(home: &Home, sessions: Option<Vec<Session>>) -> Result<Self> {
        let (graph, errors) = SessionGraph::scan_lenient(home)?;
        errors.into_iter().next().map_or(Ok(()), Err)?;
        let (tree, mut notes) = (&graph.home_tree, Vec::new());
        let registry = Registry::read_from_home(home).unwrap_or_else(|error| {
            notes.push(format!(
                "workspace titles, pins and archive states are not imported: {error}"
            ));
            Registry::default()
        });
        let mut roots = match sessions {
            None => list_roots(tree),
            Some(mut sessions) => {
                let named_ids: HashSet<_> = sessions.iter().map(Session::get_id).collect();
                let mut seen_paths = HashSet::new();
                sessions.retain(|session| {
                    let id = session.get_id();
                    let is_named = |ancestor: &str| ancestor != id && named_ids.contains(ancestor);
                    seen_paths.insert(session.log_path.clone())
                        && !tree.list_ancestor_ids(&id).any(is_named)
                });
                sessions
            }
        };
        let ranks = registry.build_session_ranks();
        roots.sort_by_cached_key(|root| *ranks.get(&*root.get_id()).unwrap_or(&usize::MAX));
        let (path, layout) = (home.directory.clone(), SourceLayout::Home(Box::new(graph)));
        Ok(Self { path, layout, roots, registry, notes, temp_directory: None })
    }

    /// Selects `session`, which is outside any home. Its subagents are in the `subagents` directory
    /// of an export, which can also have forks, or else in sibling directories.
    pub fn open_export(session: Session) -> Result<Self> {
        let (directory, id) = (session.get_directory(), session.read_header()?.id);
        let mut tree = SessionTree::default();
        let (mut roots, mut attachments) = (vec![session.clone()], HashMap::new());
        tree.add_entry(id.clone(), SessionEntry::from_session(session.clone()));
        if session.get_generation().is_some() {
            add_sessions(&mut tree, &directory.join("subagents"))?;
            roots = list_roots(&tree);
            roots.sort_by_key(|root| *root != session);
            if session.get_id() == id {
                add_sessions(&mut tree, paths::get_parent(directory))?;
            }
            attachments = list_exported_attachments(directory).with_path_context(directory)?;
        }
        let (registry, notes, temp_directory) = Default::default();
        let layout = SourceLayout::Export(tree, attachments);
        Ok(Self { path: directory.into(), layout, roots, registry, notes, temp_directory })
    }

    pub(super) fn get_graph(&self) -> Option<&SessionGraph> {
        if let SourceLayout::Home(graph) = &self.layout { Some(graph) } else { None }
    }

    pub(super) fn get_tree(&self) -> &SessionTree {
        match &self.layout {
            SourceLayout::Home(graph) => &graph.home_tree,
            SourceLayout::Export(tree, _) => tree,
        }
    }

    /// Returns each file of the attachment `hash`, with its path relative to a home's store.
    pub(super) fn list_attachment_files(&self, hash: &str) -> Result<Vec<(PathBuf, PathBuf)>> {
        let mut files = Vec::new();
        match &self.layout {
            SourceLayout::Home(graph) => {
                let store_directory = graph.get_home().get_attachments_directory();
                for path in list_attachment_files(graph.get_home(), hash)? {
                    let relative_path = path.strip_prefix(&store_directory).map(PathBuf::from);
                    files.extend(relative_path.map(|relative_path| (path, relative_path)));
                }
            }
            SourceLayout::Export(_, attachments) => {
                for (path, subdirectory) in attachments.get(hash).into_iter().flatten() {
                    let mut relative_path = Path::new(subdirectory).join(&hash[..2]).join(hash);
                    relative_path.extend(path.file_name().filter(|_| *subdirectory == "files"));
                    files.push((path.clone(), relative_path));
                }
            }
        }
        Ok(files)
    }

    /// Replaces the path of the temporary directory in `error` with that of the archive.
    pub(super) fn describe_error(&self, error: Error) -> Error {
        let Some(temp_directory) = &self.temp_directory else { return error };
        let unpacked_path = paths::format_path(&temp_directory.path().join("archive"));
        let replace_path =
            |text: String| text.replace(&unpacked_path, &paths::format_path(&self.path));
        Error {
            message: replace_path(error.message),
            session: error.session.map(replace_path),
            ..error
        }
    }
}

/// Returns the sessions that are not subagents of another session in `tree`, sorted by path.
fn list_roots(tree: &SessionTree) -> Vec<Session> {
    let entries = (tree.entries.values().chain(&tree.duplicates))
        .filter(|entry| entry.get_parent_id().is_none_or(|id| !tree.entries.contains_key(id)));
    let mut roots: Vec<_> = entries.map(|entry| entry.session.clone()).collect();
    roots.sort_by(|left, right| left.log_path.cmp(&right.log_path));
    roots
}

/// Adds the session in each subdirectory of `parent_directory`, under the id in its header.
fn add_sessions(tree: &mut SessionTree, parent_directory: &Path) -> Result<()> {
    for directory in paths::list_directory(parent_directory).with_path_context(parent_directory)? {
        if let Ok(Some(log_path)) = find_newest_generation(&directory) {
            let session = Session { log_path, location: LogLocation::Standalone };
            let entry = SessionEntry::from_session(session);
            let id = entry.header.as_ref().map(|header| header.id.clone());
            tree.add_entry(id.unwrap_or_else(|| entry.session.get_id()), entry);
        }
    }
    Ok(())
}

/// An export has `media/sha256:HASH.EXTENSION` and `files/PREFIX/HASH/NAME`. Unpacking on Windows
/// or macOS can replace the colon. Symlinks are not followed.
fn list_exported_attachments(
    directory: &Path,
) -> Result<HashMap<String, Vec<(PathBuf, &'static str)>>> {
    const HASH_LENGTH: usize = 64;
    let mut attachments = HashMap::<_, Vec<_>>::new();
    for (name, subdirectories) in
        [("media", &["objects"][..]), ("files", &["files", "file-objects"])]
    {
        for entry in paths::walk_tree(&directory.join(name)) {
            let entry = entry?;
            let path = entry.path();
            let hash_path = if name == "media" { path } else { paths::get_parent(path) };
            let stem = hash_path.file_stem().unwrap_or_default().to_string_lossy();
            if let Some(hash) = stem.get(stem.len().saturating_sub(HASH_LENGTH)..)
                && entry.file_type().is_file()
            {
                let files = subdirectories.iter().map(|&subdirectory| (path.into(), subdirectory));
                attachments.entry(hash.to_owned()).or_default().extend(files);
            }
        }
    }
    Ok(attachments)
}

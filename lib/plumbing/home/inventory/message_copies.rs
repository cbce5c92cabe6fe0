//! Finds the logs that contain copies of a session's messages. A fork or a derived session keeps
//! the message ids, but may have other seqs and no link in its header.

use std::{collections::BTreeSet, fs::File, path::Path};

use foldhash::HashSet;

use super::SessionFiles;
use crate::{
    codec::{TailState, chunks::Source},
    error::{PathContext, Result},
    events::{
        Event, Header, Kind, ParseDepth, ParsedLine, Role,
        reader::{self, Fold},
    },
    fs::{atomic, paths},
    home::{
        Session, fork_origin::ForkIndex, path_encoding::Generation, session::LogLocation,
        session_graph::SessionGraph,
    },
    model::squash_marker::SquashMarker,
};

pub type MessageIds = HashSet<Vec<u8>>;

/// A log in the home or the trash.
pub struct StoredLog {
    /// The id of the session in whose directory it is.
    pub id: String,
    pub session: Session,
    /// `None` if it is unreadable.
    pub header: Option<Header>,
    /// Whether it is a saved log or a superseded generation in the trash.
    pub is_backup: bool,
}

/// Whether `message_id` contains a UUID. Any other id can also occur in an unrelated session.
pub fn is_globally_unique(message_id: &[u8]) -> bool {
    message_id.windows(36).any(|window| uuid::Uuid::try_parse_ascii(window).is_ok())
}

/// Whether `path` is a log that a sync tool or the user copied to a name that DSH ignores.
pub fn is_renamed_log(path: &Path) -> bool {
    let name = paths::get_file_name(path);
    let log = Session { log_path: path.into(), location: LogLocation::Inactive };
    Generation::from_file_name(&name).is_none()
        && (name.contains(".jsonl") || name.contains(".zstd"))
        && !atomic::is_stale_temp_path(path)
        && path.is_file()
        && log.read_header().is_ok()
}

/// Calls `visit` with each message, fork boundary and squash marker of `log`. Returns whether every
/// line was read.
pub fn visit_messages(log: &Session, visit: &mut (dyn FnMut(&Event) + Send)) -> Result<bool> {
    struct MessageVisitor<'a>(&'a mut (dyn FnMut(&Event) + Send));
    impl Fold for MessageVisitor<'_> {
        fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
            let is_selected = |event: &&Event| {
                matches!(event.kind, Kind::Message(_) | Kind::SquashMarker)
                    || event.is_fork_boundary()
            };
            parsed_line.get_event().filter(is_selected).into_iter().for_each(&mut *self.0);
            Ok(())
        }
    }
    let file = File::open(&log.log_path).with_path_context(&log.log_path)?;
    let mut visitor = Some(MessageVisitor(visit));
    let result = reader::read_log(
        Source::from_stored_file(&file)?,
        ParseDepth::OutlineAnd(&|kind, _: &[u8]| matches!(kind, Kind::Message(_))),
        |_| Ok(visitor.take().expect("a log has one header")),
    )
    .with_path_context(&log.log_path)?;
    Ok(result.layout.tail_state == TailState::Clean && result.invalid_line_error.is_none())
}

impl SessionGraph {
    /// Returns each session's log, the renamed copies beside it, and the logs in the trash. A log
    /// follows those of its parent and its origin, and a backup follows the log that replaced it.
    pub fn list_stored_logs(&self) -> Result<Vec<StoredLog>> {
        let entries = self.home_tree.entries.values().chain(&self.home_tree.duplicates);
        let mut logs: Vec<_> = entries
            .map(|entry| StoredLog {
                id: entry.session.get_id(),
                session: entry.session.clone(),
                header: entry.header.clone(),
                is_backup: false,
            })
            .collect();
        let read_log = |id: &str, session: Session, is_backup| StoredLog {
            id: id.into(),
            header: session.read_header().ok(),
            session,
            is_backup,
        };
        for item in self.read_trash_index()?.all_items_by_id.values().flatten() {
            let is_backup = !item.category.stores_directories();
            logs.push(read_log(&item.id, item.session.clone(), is_backup));
        }
        let mut renamed_logs = Vec::new();
        for log in logs.iter().filter(|log| !log.is_backup) {
            let directory = log.session.get_directory();
            for log_path in paths::list_directory(directory).with_path_context(directory)? {
                if is_renamed_log(&log_path) {
                    let session = Session { log_path, location: LogLocation::Inactive };
                    renamed_logs.push(read_log(&log.id, session, false));
                }
            }
        }
        logs.append(&mut renamed_logs);
        logs.sort_by_cached_key(|log| {
            let created_at = log.header.as_ref().map_or(u64::MAX, |header| header.created_at);
            let depth = self.home_tree.list_ancestor_ids(&log.id).count();
            (log.is_backup, created_at, depth, log.session.log_path.clone())
        });
        Ok(logs)
    }
}

impl SessionFiles<'_> {
    /// Returns the ids of its transitive forks, including seeded subagents.
    pub fn list_fork_ids(&self) -> Result<BTreeSet<String>> {
        let forks = ForkIndex::new(self.graph)?.list_forks(self.id)?;
        Ok(forks.into_iter().map(|(fork, _)| fork.get_id()).collect())
    }

    /// Returns the ids of its forks, and of every later session that has one of its own user
    /// messages. Reads those sessions' logs; an unreadable one contributes its readable part.
    pub fn list_copy_ids(&self) -> Result<BTreeSet<String>> {
        let mut copy_ids = self.list_fork_ids()?;
        let entry = self.graph.find_in_home_or_trash(self.id)?;
        let Some((entry, header)) = entry.and_then(|entry| Some((entry, entry.header.as_ref()?)))
        else {
            return Ok(copy_ids);
        };
        let mut own_ids = MessageIds::default();
        let _ = visit_messages(&entry.session, &mut |event| {
            let id = event.get_message().get("id").get_string_bytes();
            if event.is_fork_boundary() {
                own_ids.clear();
            } else if event.kind == Kind::Message(Role::User) && is_globally_unique(&id) {
                own_ids.insert(id.into());
            }
        });
        for log in self.graph.list_stored_logs()? {
            let is_later = log.header.is_some_and(|other| other.created_at >= header.created_at);
            if is_later && log.id != self.id && !copy_ids.contains(&log.id) {
                let _ = visit_messages(&log.session, &mut |event| {
                    let is_copy = match event.kind {
                        Kind::SquashMarker => SquashMarker::from_event(event).origin == header.id,
                        _ => own_ids.contains(&*event.get_message().get("id").get_string_bytes()),
                    };
                    if is_copy {
                        copy_ids.insert(log.id.clone());
                    }
                });
            }
        }
        Ok(copy_ids)
    }
}

//! Finds what the home already has of a session and its subagents, and selects their ids.

use std::{
    cell::OnceCell,
    collections::{HashMap, HashSet},
};

use super::{
    ImportSource,
    log_summary::{Erasures, LogSummary, Relation},
};
use crate::{
    edits::repair::derived_session::derive_session_id,
    error::{Error, Result, fail},
    events::Header,
    home::{
        Session, fork_origin::ForkIndex, session::SessionContext, session_graph::SessionGraph,
        snapshot::HomeSnapshot, sqlite_store, trash::TrashCategory,
    },
};

/// The number of ids under which a home can have diverged copies of one session.
const MAX_COPY_COUNT: usize = 16;

pub(super) struct SourceLog {
    pub session: Session,
    pub header: Header,
    summary: OnceCell<Result<LogSummary>>,
}

impl SourceLog {
    pub fn from_session(session: &Session) -> Result<Self> {
        let header = session.read_header()?;
        (header.require_readable().and_then(|()| session.require_newest_generation()))
            .and_then(|()| sqlite_store::require_not_frozen(session))
            .with_session_context(session)?;
        Ok(Self { session: session.clone(), header, summary: OnceCell::new() })
    }

    pub fn read_summary(&self) -> Result<&LogSummary> {
        let read_summary = || match LogSummary::read_from_log(&self.session)? {
            LogSummary { read_error: Some(reason), .. } => {
                fail!(Refused, "cannot read the log to its end: {reason}")
            }
            summary => Ok(summary),
        };
        let summary =
            self.summary.get_or_init(|| read_summary().with_session_context(&self.session));
        summary.as_ref().map_err(Error::clone)
    }

    /// Returns the id of a copy. It is deterministic, so that a repeated import finds that copy.
    fn derive_id(&self, copy_index: usize) -> String {
        if copy_index == 0 {
            return self.header.id.clone();
        }
        let id = derive_session_id(&self.header, ("import", copy_index));
        if self.header.is_subagent { id.trim_prefix("session-").into() } else { id }
    }
}

/// What the home and its trash have of one source log, under any id.
#[derive(Default)]
pub(super) struct LocalCopies {
    /// Includes those of the ancestors from which a subagent inherited events.
    pub sessions: Vec<Session>,
    /// Whether one of them has erased text that the source still has.
    pub has_erasures: bool,
}

/// Each vector has one item for each source log.
#[derive(Default)]
pub(super) struct TreeMatch {
    pub ids: Vec<String>,
    /// The relation to the session of that id. It is never `Diverged`.
    pub relations: Vec<Relation>,
    pub copies: Vec<LocalCopies>,
    /// Maps the source id of each child whose row a copy has retired to whether it was deleted.
    pub retired_children: HashMap<String, bool>,
}

/// `logs` has the root first. It selects the copy of the tree that contains the source, else one
/// that the source extends, else the first free ids.
pub(super) fn match_tree(snapshot: &HomeSnapshot, logs: &[SourceLog]) -> Result<TreeMatch> {
    let graph = snapshot.read_graph()?;
    let copies = logs.iter().map(|_| LocalCopies::default()).collect();
    let (mut tree_match, mut best_rank) = (TreeMatch { copies, ..TreeMatch::default() }, None);
    for copy_index in 0..MAX_COPY_COUNT {
        if best_rank.is_some()
            && graph.find_in_home_or_trash(&logs[0].derive_id(copy_index))?.is_none()
        {
            continue;
        }
        let ids: Vec<_> = logs.iter().map(|log| log.derive_id(copy_index)).collect();
        let relations = tree_match.compare_copy(snapshot, logs, &ids)?;
        let is_extension = |relation: &Relation| matches!(relation, Relation::Extension(_));
        let rank = (relations[0] == Relation::Missing, relations.iter().any(is_extension));
        if !relations.contains(&Relation::Diverged) && best_rank.is_none_or(|best| rank < best) {
            (tree_match.ids, tree_match.relations, best_rank) = (ids, relations, Some(rank));
        }
    }
    if best_rank.is_none() {
        fail!(Limit, "the home already has {MAX_COPY_COUNT} diverged copies of it; delete one");
    }
    // A subagent hides the inherited messages that its parent hides.
    let indexes: HashMap<_, usize> = logs.iter().map(|log| &*log.header.id).zip(0..).collect();
    for (index, log) in logs.iter().enumerate().filter(|(_, log)| log.header.is_seeded) {
        if let Some(&parent_index) = log.header.get_parent_id().and_then(|id| indexes.get(id)) {
            let sessions = tree_match.copies[parent_index].sessions.clone();
            tree_match.copies[index].sessions.extend(sessions);
        }
    }
    Ok(tree_match)
}

impl TreeMatch {
    fn compare_copy(
        &mut self,
        snapshot: &HomeSnapshot,
        logs: &[SourceLog],
        ids: &[String],
    ) -> Result<Vec<Relation>> {
        let graph = snapshot.read_graph()?;
        let source_ids: HashMap<_, _> =
            ids.iter().map(String::as_str).zip(logs.iter().map(|log| &*log.header.id)).collect();
        let get_source_id = |id: &str| source_ids.get(id).copied().unwrap_or(id).to_owned();
        let mut relations = Vec::new();
        for (index, (log, id)) in logs.iter().zip(ids).enumerate() {
            let mut relation = match graph.get_unique_session(id)? {
                Some(_) => Relation::Diverged,
                None => Relation::Missing,
            };
            if index > 0 && is_deleted_subagent(graph, id)? {
                self.retired_children.insert(log.header.id.clone(), true);
            }
            if let Some(entry) = graph.find_in_home_or_trash(id)?
                && let Some(header) = &entry.header
            {
                let (summary, local) =
                    (log.read_summary()?, LogSummary::read_from_log(&entry.session)?);
                let parent_id = header.get_parent_id().map(get_source_id);
                if relation != Relation::Missing
                    && parent_id.as_deref() == log.header.get_parent_id()
                {
                    relation = summary.compare_with(&local);
                }
                self.copies[index].sessions.push(entry.session.clone());
                self.copies[index].has_erasures |= summary.has_erased_text(&local.erasures);
                for row in local.catalog.rows.iter().filter(|row| row.retired) {
                    *self.retired_children.entry(get_source_id(&row.child_id)).or_default() |=
                        row.deleted;
                }
                let queued_ids = snapshot.read_queue()?.get(id).into_iter().flatten();
                self.retired_children.extend(queued_ids.map(|id| (get_source_id(id), true)));
            }
            relations.push(relation);
        }
        Ok(relations)
    }
}

fn is_deleted_subagent(graph: &SessionGraph, id: &str) -> Result<bool> {
    let item = graph.read_trash_index()?.items.get(id);
    Ok(item.is_some_and(|item| item.category == TrashCategory::Subagent))
}

/// Whether `log` is a fork or a squashed copy with text which the home has erased from an ancestor.
pub(super) fn has_erased_origin(
    graph: &SessionGraph,
    erasures_by_id: &mut HashMap<String, Erasures>,
    log: &SourceLog,
    source: &ImportSource,
    forks: Option<&ForkIndex>,
) -> Result<bool> {
    if let Some(marker) = &log.read_summary()?.catalog.squash_marker
        && let Some(local) =
            graph.find_in_home_or_trash(&marker.origin)?.filter(|entry| entry.header.is_some())
        && log
            .read_summary()?
            .has_erased_message(&LogSummary::read_from_log(&local.session)?.erasures)
    {
        return Ok(true);
    }
    let (mut header, mut seen_ids) = (Some(&log.header), HashSet::new());
    while let Some(fork) = header.filter(|fork| fork.is_seeded && seen_ids.insert(&fork.id)) {
        let find_origin_id = || Some(forks?.find_origin(&fork.id).ok()??.get_id());
        let Some(id) = fork.parent_id.clone().or_else(find_origin_id) else { break };
        header = source.get_tree().entries.get(&id).and_then(|entry| entry.header.as_ref());
        let local = graph.find_in_home_or_trash(&id)?;
        let Some(local) = local.filter(|entry| entry.header.is_some()) else { continue };
        if !erasures_by_id.contains_key(&id) {
            erasures_by_id.insert(id.clone(), LogSummary::read_from_log(&local.session)?.erasures);
        }
        let erasures = &erasures_by_id[&id];
        if !erasures.is_empty() && log.read_summary()?.has_erased_text(erasures) {
            return Ok(true);
        }
    }
    Ok(false)
}

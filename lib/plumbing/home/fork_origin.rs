//! Links forks to their origins.
//!
//! Since DSH 0.2.2 a user's fork has no `parentSession`. It copies a prefix of its origin's events,
//! so the origin is the session with equal message ids at equal seqs. No log is read unless a seeded
//! session lacks `parentSession`, and a log is read past its first message only if that one matches.

use std::{
    collections::{HashMap, HashSet},
    sync::{Mutex, OnceLock},
};

use super::{Session, session_graph::SessionGraph};
use crate::{
    codec::parallel,
    error::{Cause, Error, Result},
    events::{Event, Header, Kind, ParseDepth, ParsedLine, SurfaceOp, reader::Fold},
};

/// The seq and id digest of an appended message. No edit changes or removes either.
type MessageKey = (u64, u64);

const MESSAGE_DEPTH: ParseDepth =
    ParseDepth::OutlineAnd(&|kind, _: &[u8]| matches!(kind, Kind::Message(_)));

fn get_message_key(event: &Event) -> Option<MessageKey> {
    let id = event.get_message().get("id");
    (event.surface_op == Some(SurfaceOp::Append) && id.is_string())
        .then(|| (event.seq, id.compute_digest(&[])))
}

/// Stores the first message's key, and then aborts the read.
struct FirstKeyReader<'a>(&'a Mutex<Option<MessageKey>>);

impl Fold for FirstKeyReader<'_> {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        let Some(key) = parsed_line.get_event().and_then(get_message_key) else { return Ok(()) };
        self.0.lock().unwrap().get_or_insert(key);
        Err(Error::new(Cause::Closed, "the first message was read"))
    }
}

#[derive(Default)]
struct Lineage {
    message_keys: Vec<MessageKey>,
    /// The seqs of the fork boundaries: those of the ancestors, and then the session's own.
    boundary_seqs: Vec<u64>,
}

impl Fold for Lineage {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        if let Some(event) = parsed_line.get_event() {
            self.message_keys.extend(get_message_key(event));
            self.boundary_seqs.extend(event.is_fork_boundary().then_some(event.seq));
        }
        Ok(())
    }
}

impl Lineage {
    /// Ranks `candidate` as the origin of this fork. Returns `None` if it cannot be an ancestor.
    fn rank_origin(&self, candidate: &Self) -> Option<(usize, i64)> {
        let (own_boundary, inherited_boundaries) = self.boundary_seqs.split_last()?;
        if !inherited_boundaries.starts_with(&candidate.boundary_seqs) {
            return None;
        }
        let inherited_count = self.message_keys.partition_point(|(seq, _)| seq < own_boundary);
        let key_pairs = self.message_keys[..inherited_count].iter().zip(&candidate.message_keys);
        let shared_count = key_pairs.take_while(|(left, right)| left == right).count();
        // If messages are missing, the origin was deleted, and a deeper match may be its sibling.
        let depth = candidate.boundary_seqs.len() as i64;
        (shared_count > 0)
            .then_some((shared_count, if shared_count == inherited_count { depth } else { -depth }))
    }
}

struct Candidate<'a> {
    session: &'a Session,
    header: &'a Header,
    first_key: OnceLock<Result<Option<MessageKey>>>,
    lineage: OnceLock<Result<Lineage>>,
}

impl Candidate<'_> {
    fn read_first_key(&self) -> Result<Option<MessageKey>> {
        let read_key = || {
            let key = Mutex::new(None);
            let result = self.session.fold_log(MESSAGE_DEPTH, |_| FirstKeyReader(&key)).map(drop);
            key.into_inner().unwrap().map_or(result.map(|()| None), |key| Ok(Some(key)))
        };
        self.first_key.get_or_init(read_key).clone()
    }

    fn read_lineage(&self) -> Result<&Lineage> {
        let read_log = || self.session.fold_log(MESSAGE_DEPTH, |_| Lineage::default());
        self.lineage.get_or_init(read_log).as_ref().map_err(Error::clone)
    }
}

/// The sessions of a home and its trash, with the cached results of reading their logs.
pub struct ForkIndex<'a> {
    /// Sorted by creation time.
    candidates: Vec<Candidate<'a>>,
    indexes_by_id: HashMap<&'a str, usize>,
}

impl<'a> ForkIndex<'a> {
    pub fn new(graph: &'a SessionGraph) -> Result<Self> {
        let trash_entries = &graph.read_trash_index()?.tree.entries;
        let mut entries: Vec<_> = (graph.home_tree.entries.iter().chain(trash_entries))
            .filter_map(|(id, entry)| Some((id.as_str(), &entry.session, entry.header.as_ref()?)))
            .collect();
        entries.sort_by_key(|&(id, _, header)| (header.created_at, id));
        let indexes_by_id =
            entries.iter().enumerate().map(|(index, entry)| (entry.0, index)).collect();
        let candidates = entries.into_iter().map(|(_, session, header)| Candidate {
            session,
            header,
            first_key: OnceLock::new(),
            lineage: OnceLock::new(),
        });
        Ok(Self { candidates: candidates.collect(), indexes_by_id })
    }

    /// Returns the session from which `id` was forked, or else its nearest remaining ancestor.
    pub fn find_origin(&self, id: &str) -> Result<Option<&'a Session>> {
        let Some(&index) = self.indexes_by_id.get(id) else { return Ok(None) };
        Ok(self.find_origins(&self.candidates[index])?.first().map(|origin| origin.session))
    }

    /// Returns the transitive forks of session `id`, including seeded subagents, sorted by path.
    pub fn list_forks(&self, id: &str) -> Result<Vec<(&'a Session, &'a Header)>> {
        let Some(&index) = self.indexes_by_id.get(id) else { return Ok(Vec::new()) };
        let root = &self.candidates[index];
        let mut forks_by_origin = HashMap::<_, Vec<_>>::new();
        for fork in self.candidates.iter().filter(|fork| fork.header.is_seeded) {
            let is_related = fork.header.parent_id.is_some()
                || fork.header.require_readable().is_ok()
                    && fork.read_first_key()? == root.read_first_key()?;
            for origin in if is_related { self.find_origins(fork)? } else { Vec::new() } {
                forks_by_origin.entry(origin.session).or_default().push(fork);
            }
        }
        let (mut forks, mut stack) = (Vec::new(), vec![root.session]);
        let mut visited_sessions = HashSet::from([root.session]);
        while let Some(origin) = stack.pop() {
            for fork in forks_by_origin.remove(origin).unwrap_or_default() {
                if visited_sessions.insert(fork.session) {
                    forks.push((fork.session, fork.header));
                    stack.push(fork.session);
                }
            }
        }
        forks.sort_by_key(|&(session, _)| &session.log_path);
        Ok(forks)
    }

    /// Returns the origin of `fork`, or several if their logs do not distinguish them, oldest first.
    fn find_origins(&self, fork: &Candidate) -> Result<Vec<&Candidate<'a>>> {
        if !fork.header.is_seeded {
            return Ok(Vec::new());
        } else if let Some(parent_id) = &fork.header.parent_id {
            let index = self.indexes_by_id.get(parent_id.as_str());
            return Ok(index.map(|&index| &self.candidates[index]).into_iter().collect());
        }
        let Some(first_key) = fork.read_first_key()? else { return Ok(Vec::new()) };
        let list_relatives = |is_selected: &dyn Fn(&Header) -> bool| -> Vec<_> {
            let candidates: Vec<_> = (self.candidates.iter())
                .filter(|other| other.session != fork.session && is_selected(other.header))
                .collect();
            let unread_candidates: Vec<_> =
                candidates.iter().filter(|other| other.first_key.get().is_none()).collect();
            parallel::map_in_order(&unread_candidates, |other| drop(other.read_first_key()));
            let is_relative =
                |other: &&Candidate| other.read_first_key().is_ok_and(|key| key == Some(first_key));
            candidates.into_iter().filter(is_relative).collect()
        };
        // Unless it was moved, the first ancestor is a top-level session with the fork's cwd.
        let mut relatives = list_relatives(&|header| {
            header.is_seeded || !header.is_subagent && header.cwd == fork.header.cwd
        });
        if relatives.iter().all(|relative| relative.header.is_seeded) {
            relatives = list_relatives(&|_| true);
        }
        // A single unseeded relative needs no ranking, which would read both logs to the end.
        if relatives.len() <= 1 && relatives.iter().all(|relative| !relative.header.is_seeded) {
            return Ok(relatives);
        }
        let lineage = fork.read_lineage()?;
        let rank_relative =
            |relative: &Candidate| lineage.rank_origin(relative.read_lineage().ok()?);
        let best_rank = relatives.iter().filter_map(|relative| rank_relative(relative)).max();
        relatives.retain(|relative| best_rank.is_some() && rank_relative(relative) == best_rank);
        Ok(relatives)
    }
}

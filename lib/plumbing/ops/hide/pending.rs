//! The changes that wait for the next step of a running subagent. A stored format: see dsh-log(5).

use std::{collections::BTreeSet, fs, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::Direction;
use crate::{
    error::{PathContext, Result, ignore_not_found},
    home::Session,
    transaction::Transaction,
};

/// The seqs of inherited messages. No seq is in both sets.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct PendingChanges {
    pub hide: BTreeSet<u64>,
    restore: BTreeSet<u64>,
}

fn get_pending_path(session: &Session) -> PathBuf {
    session.get_directory().join("dsh-plumbing.pending.json")
}

impl PendingChanges {
    pub fn read_from_session(session: &Session) -> Result<Self> {
        let path = get_pending_path(session);
        let bytes = ignore_not_found(fs::read(&path)).with_path_context(&path)?;
        bytes.map_or(Ok(Self::default()), |bytes| {
            serde_json::from_slice(&bytes).with_path_context(&path)
        })
    }

    /// Adds `seqs` to the set of `direction` and removes them from the other. Returns that set.
    pub fn add_seqs(&mut self, direction: Direction, seqs: BTreeSet<u64>) -> &mut BTreeSet<u64> {
        let (own_seqs, opposite_seqs) = match direction {
            Direction::Hide => (&mut self.hide, &mut self.restore),
            Direction::Restore => (&mut self.restore, &mut self.hide),
        };
        opposite_seqs.retain(|seq| !seqs.contains(seq));
        own_seqs.extend(seqs);
        own_seqs
    }

    pub fn stage_store(&self, transaction: &mut Transaction, session: &Session) -> Result<()> {
        let path = get_pending_path(session);
        transaction.operation.sessions.insert(session.get_id());
        if *self == Self::default() {
            transaction.stage_remove_path(path);
            return Ok(());
        }
        transaction.stage_write_file(&path, &serde_json::to_vec(self)?)
    }
}

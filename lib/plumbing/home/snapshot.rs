//! The state of a home that one transaction plans against.

use std::{cell::OnceCell, sync::Arc};

use super::{
    Home,
    index::SessionIndex,
    operations::{self, Operation},
    queue::{self, Queue},
    registry::Registry,
    session_graph::SessionGraph,
};
use crate::error::{Error, Result};

/// Each part is read once, on first use. The home lock keeps other editors from changing it.
pub struct HomeSnapshot {
    pub home: Home,
    index: OnceCell<Result<Arc<SessionIndex>>>,
    graph: OnceCell<Result<SessionGraph>>,
    registry: OnceCell<Result<Registry>>,
    queue: OnceCell<Result<Queue>>,
    operations: OnceCell<Result<Vec<Operation>>>,
}

fn read_once<T>(cell: &OnceCell<Result<T>>, read: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get_or_init(read).as_ref().map_err(Error::clone)
}

impl HomeSnapshot {
    pub fn new(home: Home) -> Self {
        let (index, graph, registry, queue, operations) = Default::default();
        Self { home, index, graph, registry, queue, operations }
    }

    /// Reads directory names only.
    pub fn read_index(&self) -> Result<&Arc<SessionIndex>> {
        read_once(&self.index, || SessionIndex::scan_home(&self.home).map(Arc::new))
    }

    /// Reads every header. The graph also provides the trash and each session's files.
    pub fn read_graph(&self) -> Result<&SessionGraph> {
        read_once(&self.graph, || SessionGraph::from_index(self.read_index()?.clone()))
    }

    pub fn read_registry(&self) -> Result<&Registry> {
        read_once(&self.registry, || Registry::read_from_home(&self.home))
    }

    pub fn read_queue(&self) -> Result<&Queue> {
        read_once(&self.queue, || queue::read_queue(&self.home))
    }

    /// Returns the recorded operations, newest first.
    pub fn read_operations(&self) -> Result<&[Operation]> {
        read_once(&self.operations, || operations::read_operations(&self.home)).map(Vec::as_slice)
    }
}

//! Lists the rows of a session's subagent catalog.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

use serde::Serialize;

use super::{
    Home, LogView, ReadPlan, RecordSource, cat::hidden_text::HiddenTextFilter, log_index::LogIndex,
};
use crate::{
    codec::parallel,
    error::{Error, Result},
    events::{ParseDepth, ParsedLine, reader::Fold},
    fs::lock::HeldLocks,
    home::session_graph::SessionGraph,
    model::catalog::{Catalog, CatalogRow},
};

#[derive(Default)]
pub struct Query {
    pub recursive: bool,
    pub present: Option<bool>,
    pub running: bool,
    pub mode: Option<String>,
    pub retired: bool,
    /// Selects children with no conversation activity since this time, descendants included.
    pub active_before: Option<i64>,
    /// Omits the labels that hidden turns set, for output that the model reads.
    pub omit_hidden_text: bool,
    /// Omits a log that cannot be read to its end, instead of reporting it.
    pub skips_damaged: bool,
    locks: HeldLocks,
    log_indexes: Mutex<HashMap<Home, Arc<LogIndex>>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ChildRecord {
    seq: u64,
    pub child_id: String,
    pub name: Option<String>,
    pub label: Option<String>,
    pub mode: Option<String>,
    pub depth: usize,
    pub present: Option<bool>,
    pub running: bool,
    retired: bool,
    pub active: Option<i64>,
    total_bytes: Option<u64>,
}

/// Reads the catalog, and starts querying the held locks in the background at the first row.
pub struct CatalogReader<'a> {
    catalog: Catalog,
    query: &'a Query,
}

impl Fold for CatalogReader<'_> {
    fn visit_line(&mut self, row: ParsedLine) -> Result<()> {
        if !self.catalog.rows.is_empty() {
            self.query.locks.prefetch_table();
        }
        self.catalog.visit_line(row)
    }
}

impl Query {
    pub fn build_read_plan(&self) -> ReadPlan<'_, CatalogReader<'_>> {
        ReadPlan::new(ParseDepth::Catalog, |header| CatalogReader {
            catalog: Catalog::new(header),
            query: self,
        })
    }

    fn compute_total_bytes(&self, graph: &SessionGraph, id: &str) -> Option<u64> {
        let home = graph.get_home();
        let create_index = || Arc::new(LogIndex::new(home));
        let log_index = self
            .log_indexes
            .lock()
            .unwrap()
            .entry(home.clone())
            .or_insert_with(create_index)
            .clone();
        Some(graph.compute_subtree_bytes(id).ok()? + log_index.compute_attachment_bytes(graph, id))
    }

    fn build_record(
        &self,
        row: &CatalogRow,
        depth: usize,
        graph: Option<&SessionGraph>,
    ) -> Option<ChildRecord> {
        let id = &row.child_id;
        let graph = graph.filter(|_| !row.is_external());
        let entry = graph.and_then(|graph| graph.home_tree.entries.get(id));
        let present = if entry.is_some() {
            Some(true)
        } else {
            graph.and_then(|graph| graph.index.has_session(id))
        };
        let running = entry.is_some_and(|entry| entry.session.is_locked(&self.locks));
        let graph = graph.filter(|_| entry.is_some());
        let is_listed = row.retired == self.retired
            && self.present.is_none_or(|expected| present == Some(expected))
            && (!self.running || running)
            && (self.mode.is_none() || self.mode == row.mode)
            && self.active_before.is_none_or(|time| {
                !running && graph.is_some_and(|graph| !graph.is_active_since(id, time))
            });
        is_listed.then(|| ChildRecord {
            seq: row.seq,
            child_id: id.clone(),
            name: row.name.clone(),
            label: row.label.clone(),
            mode: row.mode.clone(),
            depth,
            present,
            running,
            retired: row.retired,
            active: entry.and_then(|entry| entry.read_last_activity_time()),
            total_bytes: graph.and_then(|graph| self.compute_total_bytes(graph, id)),
        })
    }
}

impl LogView<CatalogReader<'_>> {
    pub fn has_rows(&self) -> bool {
        !self.result.fold.catalog.rows.is_empty()
    }

    /// Returns the rows in depth-first order, and the errors from unreadable child logs.
    pub fn list_children(
        &self,
        graph: Option<&SessionGraph>,
    ) -> (Vec<(RecordSource, ChildRecord)>, Vec<Error>) {
        let CatalogReader { catalog, query } = &self.result.fold;
        let list_stack_entries = |source: RecordSource, catalog: &Catalog, depth| -> Vec<_> {
            catalog.rows.iter().rev().map(|row| (source.clone(), row.clone(), depth)).collect()
        };
        let mut stack = list_stack_entries(self.get_source(), catalog, 1);
        let mut visited_ids = HashSet::new();
        let (mut rows, mut errors) = (Vec::new(), Vec::new());
        while let Some((source, row, depth)) = stack.pop() {
            if let Some(entry) = graph.and_then(|graph| graph.home_tree.entries.get(&row.child_id))
                && query.recursive
                && !row.retired
                && entry
                    .header
                    .as_ref()
                    .is_none_or(|header| header.get_parent_id() == source.session.as_deref())
                && visited_ids.insert(row.child_id.clone())
            {
                match entry.session.read_catalog() {
                    Ok(child_catalog) => stack.extend(list_stack_entries(
                        RecordSource::new(&row.child_id, Some(&entry.session)),
                        &child_catalog,
                        depth + 1,
                    )),
                    Err(error) => errors.push(error),
                }
            }
            rows.push((source, row, depth));
        }
        let mut filters = HashMap::new();
        for (source, row, _) in rows.iter_mut().filter(|_| query.omit_hidden_text) {
            // A log that cannot be reread, such as stdin, gets no labels.
            let filter = filters
                .entry(source.log.clone())
                .or_insert_with(|| HiddenTextFilter::from_path(source.log.as_ref()?.as_ref()).ok());
            row.label.take_if(|_| {
                filter.as_ref().is_none_or(|filter| filter.filter_line(row.seq, b"").is_none())
            });
        }
        let records = parallel::map_in_order(&rows, |(source, row, depth)| {
            Some((source.clone(), query.build_record(row, *depth, graph)?))
        });
        (records.into_iter().flatten().collect(), errors)
    }
}

//! Copies sessions from outside the home into it, with their subagents and attachments.

mod log_steps;
mod log_summary;
mod matching;
mod source;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs::File,
    path::PathBuf,
};

pub(super) use log_steps::stage_log_truncation;
use log_steps::{stage_log_extension, stage_new_log};
use log_summary::{Erasures, LogSummary, Relation};
use matching::{SourceLog, TreeMatch};
pub use source::{ImportSource, is_home_directory};

use super::{
    EditOutcome, RecordSource, Session,
    move_sessions::{Destination, MoveReceipt, Status, WorkspacePlan},
};
use crate::{
    edits::import_log::ImportTransform,
    error::{Cause, Result, fail},
    fs::paths,
    home::{
        external_files::list_attachment_files,
        fork_origin::ForkIndex,
        log_files,
        operations::UndoAction,
        session::{self, SessionContext},
        session_graph::SessionGraph,
        snapshot::HomeSnapshot,
        trash::TrashCategory,
    },
    transaction::{RegistryUpdate, Transaction},
};

/// A session that cannot be imported is reported in the outcome, and does not stop the others.
pub(super) fn plan_imports(
    transaction: &mut Transaction,
    sources: &[ImportSource],
    destination: &Destination,
    workspace_plan: &mut WorkspacePlan,
) -> Result<EditOutcome<MoveReceipt>> {
    let snapshot = transaction.read_snapshot()?;
    let graph = snapshot.read_graph()?;
    // DSH refuses every session if compressed and plain logs are in the same tree.
    let local_generation =
        graph.home_tree.entries.values().find_map(|entry| entry.session.get_generation());
    let (staged_logs, staged_attachments, erasures_by_id, outcome) = Default::default();
    let mut importer = Importer {
        snapshot: &snapshot,
        graph,
        destination,
        is_compressed: local_generation.is_none_or(|generation| generation.is_compressed),
        staged_logs,
        staged_attachments,
        erasures_by_id,
        outcome,
    };
    for source in sources {
        importer.import_source(transaction, source, workspace_plan)?;
    }
    Ok(importer.outcome)
}

struct Importer<'a> {
    snapshot: &'a HomeSnapshot,
    graph: &'a SessionGraph,
    destination: &'a Destination,
    is_compressed: bool,
    /// The source of each log that this transaction already writes, by its id in the source.
    staged_logs: HashMap<String, Session>,
    staged_attachments: HashSet<PathBuf>,
    /// Caches what the home has erased from the origins of imported forks.
    erasures_by_id: HashMap<String, Erasures>,
    outcome: EditOutcome<MoveReceipt>,
}

/// What was staged for a session and its subagents.
struct StagedTree {
    root: Session,
    receipt: MoveReceipt,
    undo_actions: Vec<UndoAction>,
    attachment_paths: Vec<PathBuf>,
    missing_attachment_count: usize,
}

impl Importer<'_> {
    fn import_source(
        &mut self,
        transaction: &mut Transaction,
        source: &ImportSource,
        workspace_plan: &mut WorkspacePlan,
    ) -> Result<()> {
        let entries_by_id = source.registry.list_entries();
        let titles: HashMap<_, _> = (source.registry.iter_workspaces())
            .filter_map(|workspace| Some((workspace.path, workspace.get_custom_title()?)))
            .collect();
        let forks = source.get_graph().map(ForkIndex::new).transpose()?;
        let mut selected_count = 0;
        self.outcome.notes.extend(source.notes.clone());
        for root in &source.roots {
            let cwd =
                root.read_header().map(|header| self.destination.map_cwd(header.cwd.as_deref()));
            let Some(cwd) = cwd.transpose() else { continue };
            selected_count += 1;
            let result = transaction.stage_or_discard(|transaction| {
                let (cwd, logs) = (cwd?, open_tree(source, root)?);
                let tree = self.stage_tree(transaction, source, forks.as_ref(), &logs, cwd)?;
                Ok((logs, tree))
            });
            let (logs, tree) = match result.with_session_context(root) {
                Ok((logs, Some(tree))) => (logs, tree),
                Ok((_, None)) => continue,
                Err(error) if error.cause == Cause::Busy => return Err(error),
                Err(error) => {
                    self.outcome.errors.push(source.describe_error(error));
                    continue;
                }
            };
            let (id, header) = (tree.root.get_id(), &logs[0].header);
            if tree.receipt.status == Status::Imported && !header.is_subagent {
                let entries = entries_by_id.get(&*header.id).cloned().unwrap_or_default();
                let title = entries.workspace.and_then(|path| titles.get(&*path).copied());
                workspace_plan.stage_entry(transaction, &id, &tree.receipt.cwd, title);
                if !entries.lists.is_empty() {
                    let update = RegistryUpdate::AddToLists { id, lists: entries.lists };
                    transaction.stage_registry_update(update);
                }
            }
            self.outcome.notes.extend(logs.iter().flat_map(list_copy_notes));
            self.record_tree(transaction, logs, tree);
        }
        if let Some(directory) =
            self.destination.get_old_directory().filter(|_| selected_count == 0)
        {
            let path = source.path.display();
            let example = (source.roots.iter().find_map(|root| root.read_header().ok()?.cwd))
                .map_or_default(|cwd| format!("; one works in {cwd}"));
            let note = format!("{path}: no session works in {directory} or below it{example}");
            self.outcome.notes.push(note);
        }
        Ok(())
    }

    fn record_tree(
        &mut self,
        transaction: &mut Transaction,
        logs: Vec<SourceLog>,
        tree: StagedTree,
    ) {
        let (id, receipt) = (tree.root.get_id(), tree.receipt);
        if receipt.status != Status::Skipped {
            let summary = match receipt.status {
                Status::Updated => format!("updated {id} by an import"),
                _ => format!("imported {id} into {}", receipt.cwd),
            };
            transaction.operation.add_reversible_change(summary, tree.undo_actions);
            self.staged_logs.extend(logs.into_iter().map(|log| (log.header.id, log.session)));
            self.staged_attachments.extend(tree.attachment_paths);
        }
        if let count @ 1.. = tree.missing_attachment_count {
            self.outcome.notes.push(format!("{id}: the source lacks {count} of its attachments"));
        }
        self.outcome.receipts.push((RecordSource::new(&id, Some(&tree.root)), receipt));
    }

    /// Returns `None` if an earlier operand has already staged all of `logs`.
    fn stage_tree(
        &mut self,
        transaction: &mut Transaction,
        source: &ImportSource,
        forks: Option<&ForkIndex>,
        logs: &[SourceLog],
        new_cwd: String,
    ) -> Result<Option<StagedTree>> {
        if self.is_already_staged(logs)? {
            return Ok(None);
        }
        let TreeMatch { ids, relations, copies, retired_children } =
            matching::match_tree(self.snapshot, logs)?;
        let id_pairs = logs.iter().map(|log| log.header.id.clone()).zip(ids.clone());
        let new_ids: HashMap<_, _> = id_pairs.filter(|(old_id, new_id)| old_id != new_id).collect();
        let get_local = |id: &String| self.graph.home_tree.entries.get(id);
        let get_local_cwd = |id| get_local(id).map(|entry| entry.header.as_ref()?.cwd.clone());
        // A session that the home has stays in its project.
        let root_cwd = get_local_cwd(&ids[0]).unwrap_or(Some(new_cwd));
        let mut root = get_local(&ids[0]).map(|entry| entry.session.clone());
        let is_new = root.is_none();
        let (mut created_ids, mut undo_actions, mut subagents) = (vec![], vec![], vec![]);
        let (mut omitted_ids, mut hashes) = (HashSet::new(), BTreeSet::new());
        for (index, (log, id)) in logs.iter().zip(&ids).enumerate() {
            let (SourceLog { session, header, .. }, relation) = (log, relations[index]);
            let is_deleted = retired_children.get(&header.id) == Some(&true)
                || header.get_parent_id().is_some_and(|id| omitted_ids.contains(id));
            if relation == Relation::Missing && is_deleted {
                omitted_ids.insert(&*header.id);
                continue;
            } else if relation == Relation::Contained {
                continue;
            }
            // Later events can quote the erased text, so not even they are imported.
            if copies[index].has_erasures
                || matching::has_erased_origin(
                    self.graph,
                    &mut self.erasures_by_id,
                    log,
                    source,
                    forks,
                )?
            {
                fail!(
                    Refused,
                    "{} has text that was erased from this home; erase it from the source, and import again",
                    if index == 0 { "it".into() } else { format!("its subagent {}", header.id) }
                );
            }
            let cwd = get_local_cwd(id).unwrap_or_else(|| {
                let mapped_cwd = self.destination.map_cwd(header.cwd.as_deref());
                mapped_cwd.filter(|_| is_new).or_else(|| root_cwd.clone())
            });
            let transform = ImportTransform {
                source_header: header,
                cwd: cwd.as_deref(),
                new_ids: &new_ids,
                retired_children: &retired_children,
            };
            if let (Relation::Extension(seq), Some(local)) = (relation, get_local(id)) {
                let (undo_action, log_hashes) =
                    stage_log_extension(transaction, session, &transform, &local.session, seq)
                        .with_session_context(session)?;
                undo_actions.push(undo_action);
                hashes.extend(log_hashes.0);
            } else {
                let copies = &copies[index].sessions;
                let (new_session, log_hashes) =
                    stage_new_log(transaction, session, &transform, copies, self.is_compressed)
                        .with_session_context(session)?;
                root.get_or_insert(new_session);
                created_ids.push(id.clone());
                hashes.extend(log_hashes.0);
            }
            subagents.extend((index > 0).then(|| id.clone()));
        }
        if !created_ids.is_empty() {
            let category = TrashCategory::Session;
            undo_actions.push(UndoAction::TrashSessions { ids: created_ids, category });
        }
        let (attachment_paths, missing_attachment_count) =
            self.stage_attachments(transaction, source, &hashes)?;
        let receipt = MoveReceipt {
            status: match (is_new, undo_actions.is_empty()) {
                (true, _) => Status::Imported,
                (false, false) => Status::Updated,
                (false, true) => Status::Skipped,
            },
            from: logs[0].header.cwd.clone(),
            cwd: root_cwd.unwrap_or_default(),
            source_session: (!new_ids.is_empty()).then(|| logs[0].header.id.clone()),
            subagents,
            attachments: attachment_paths.len(),
        };
        let root = root.expect("the root is in the home, or was staged first");
        Ok(Some(StagedTree {
            root,
            receipt,
            undo_actions,
            attachment_paths,
            missing_attachment_count,
        }))
    }

    fn is_already_staged(&self, logs: &[SourceLog]) -> Result<bool> {
        if !logs.iter().any(|log| self.staged_logs.contains_key(&log.header.id)) {
            return Ok(false);
        }
        for log in logs {
            let staged_log = self.staged_logs.get(&log.header.id);
            let summary = staged_log.map(LogSummary::read_from_log).transpose()?;
            let own_summary = log.read_summary()?;
            if summary
                .is_none_or(|summary| own_summary.compare_with(&summary) != Relation::Contained)
            {
                fail!(Refused, "another copy of it is imported first; import this one separately");
            }
        }
        Ok(true)
    }

    /// Returns the paths that it stages, and how many `hashes` have no file in the source or home.
    fn stage_attachments(
        &self,
        transaction: &mut Transaction,
        source: &ImportSource,
        hashes: &BTreeSet<String>,
    ) -> Result<(Vec<PathBuf>, usize)> {
        let (home, mut staged_paths, mut missing_count) = (self.graph.get_home(), Vec::new(), 0);
        for hash in hashes {
            let files = source.list_attachment_files(hash)?;
            missing_count +=
                usize::from(files.is_empty() && list_attachment_files(home, hash)?.is_empty());
            let sources_by_destination: BTreeMap<_, _> = (files.into_iter())
                .map(|(path, name)| (home.get_attachments_directory().join(name), path))
                .filter(|(path, _)| !path.exists() && !self.staged_attachments.contains(path))
                .collect();
            // All files of one hash have the same content.
            if let Some(path) = sources_by_destination.values().next() {
                transaction.stage_import_file(path, sources_by_destination.keys())?;
            }
            staged_paths.extend(sources_by_destination.into_keys());
        }
        Ok((staged_paths, missing_count))
    }
}

/// Returns a note for each copy of `log` that a sync tool or a file manager has left beside it.
fn list_copy_notes(log: &SourceLog) -> Vec<String> {
    let (session, id) = (&log.session, &log.header.id);
    let is_copy = |path: &PathBuf| {
        let read_id = || Some(session::read_header(File::open(path).ok()?).ok()?.id);
        *path != session.log_path
            && log_files::get_generation(path).is_none()
            && log_files::is_copy_name(&paths::get_file_name(path))
            && path.is_file()
            && read_id().as_ref() == Some(id)
    };
    let format_note = |path: PathBuf| {
        format!(
            "{id}: the copy {} beside its log is not imported, and may have other turns; merge it with dsh-fsck --repair in the source, and import again",
            paths::get_file_name(&path)
        )
    };
    let entries = paths::list_directory(session.get_directory()).unwrap_or_default();
    entries.into_iter().filter(is_copy).map(format_note).collect()
}

/// Returns `root` and its subagents, each after its parent.
fn open_tree(source: &ImportSource, root: &Session) -> Result<Vec<SourceLog>> {
    let (tree, mut logs) = (source.get_tree(), vec![SourceLog::from_session(root)?]);
    let mut seen_ids = HashSet::from([logs[0].header.id.clone()]);
    for id in &tree.list_subtree_ids([logs[0].header.id.clone()])[1..] {
        let log = SourceLog::from_session(&tree.entries[id].session)?;
        if !seen_ids.insert(log.header.id.clone()) {
            fail!(
                Refused,
                "its subagent {} exists twice in the source; see dsh-fsck",
                log.header.id
            );
        }
        logs.push(log);
    }
    Ok(logs)
}

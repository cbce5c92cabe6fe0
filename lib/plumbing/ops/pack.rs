//! Frees disk space: recompresses logs, and moves superseded generations to the trash.

use std::{
    collections::HashSet,
    fs::{self, File},
    path::PathBuf,
};

use serde::Serialize;

use super::{
    EditOutcome, RecordSource, Session, TransactionRunner, session_locking::require_no_open_turn,
};
use crate::{
    codec::{
        chunks::Source,
        parallel::{self, CONTINUE},
        progress,
        recompress::{self, Digest},
    },
    error::{PathContext, Result, fail},
    events::{
        Header, ParseDepth, ParsedLine,
        reader::{self, Fold, FoldResult},
    },
    fs::paths,
    home::{
        operations::OperationClass,
        session::{LogLocation, SessionContext, list_generations},
        trash::TrashCategory,
    },
    transaction::Transaction,
    validation::{Checker, Finding},
};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Packed,
    Superseded,
    /// An unreferenced attachment was moved to the trash.
    Trashed,
    /// An attachment in the trash was referenced again.
    Restored,
    Pruned,
    /// The cache records of missing sessions were deleted.
    Evicted,
    Trimmed,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GcReceipt {
    pub action: Action,
    pub path: String,
    pub bytes_before: u64,
    pub bytes_after: u64,
}

/// Packs `sessions` in parallel, because most logs are too small to saturate two cores.
pub(super) fn pack_sessions(
    editor: &TransactionRunner,
    sessions: &[Session],
    report: &mut (dyn FnMut(Result<EditOutcome<GcReceipt>>) -> Result<()> + Send),
) -> Result<()> {
    progress::start_batch(sessions.iter().map(|session| &*session.log_path));
    parallel::fold_in_order(
        sessions.iter(),
        |session| {
            let outcome = pack_session(editor, session);
            progress::skip_file(&session.log_path);
            outcome
        },
        |outcome| report(outcome).and(CONTINUE),
    )
}

fn pack_session(editor: &TransactionRunner, session: &Session) -> Result<EditOutcome<GcReceipt>> {
    let mut older_generations = match session.get_home() {
        Some(_) => list_generations(session.get_directory()).with_session_context(session)?,
        None => Vec::new(),
    };
    session.require_newest_generation().with_session_context(session)?;
    older_generations.retain(|log| *log != session.log_path);
    let needs_recompression = File::open(&session.log_path)
        .and_then(|file| recompress::needs_recompression(&file))
        .with_session_context(session)?;
    if older_generations.is_empty() && !needs_recompression {
        return Ok(EditOutcome::default());
    }
    editor.run_transaction(session.get_home(), |transaction| {
        plan_pack(transaction, session, needs_recompression, &older_generations)
    })
}

fn plan_pack(
    transaction: &mut Transaction,
    session: &Session,
    needs_recompression: bool,
    older_generations: &[PathBuf],
) -> Result<EditOutcome<GcReceipt>> {
    let header = transaction.open_log_exclusive(session)?.get_header().clone();
    require_no_open_turn(session, &header, "open it once in a current DSH")?;
    let file = File::open(&session.log_path).with_session_context(session)?;
    let mut receipts = Vec::new();
    let bytes_before = file.metadata()?.len();
    let path = paths::format_path(&session.log_path);
    if needs_recompression {
        let repacked = transaction.stage_recompressed_log(session, |output_file| {
            let written_digest = recompress::recompress_log(&file, output_file)?;
            if require_loadable(output_file)? != written_digest {
                fail!(
                    Failed,
                    "verification failed: digest mismatch in the packed copy; the log is unchanged"
                );
            }
            let bytes_after = output_file.metadata()?.len();
            if bytes_after < bytes_before {
                receipts.push(GcReceipt {
                    action: Action::Packed,
                    path,
                    bytes_before,
                    bytes_after,
                });
            }
            Ok(bytes_after < bytes_before)
        });
        repacked.with_session_context(session)?;
    } else {
        require_loadable(&file).with_session_context(session)?;
    }
    let mut notes = Vec::new();
    for log in older_generations {
        if !is_superseded(
            &Session { log_path: log.clone(), location: LogLocation::Inactive },
            session,
        )? {
            notes.push(format!(
                "{}: kept, because it has turns that the newer log lacks",
                log.display()
            ));
            continue;
        }
        transaction.stage_trash_file(TrashCategory::Generation, log)?;
        let size_bytes = fs::symlink_metadata(log).with_path_context(log)?.len();
        receipts.push(GcReceipt {
            action: Action::Superseded,
            path: paths::format_path(log),
            bytes_before: size_bytes,
            bytes_after: size_bytes,
        });
    }
    transaction.operation.sessions.insert(header.id.clone());
    transaction.operation.add_change(OperationClass::Maintenance, format!("packed {}", header.id));
    Ok(EditOutcome {
        notes,
        ..EditOutcome::from_receipts(&RecordSource::new(&header.id, Some(session)), receipts)
    })
}

/// An older DSH can append to `older_log` after the migration. The migration keeps the time of each
/// event, so those turns have start times that `session` lacks.
fn is_superseded(older_log: &Session, session: &Session) -> Result<bool> {
    let read_start_times = |log: &Session| -> Result<HashSet<_>> {
        Ok(log.read_history(ParseDepth::Outline)?.turns.iter().map(|turn| turn.time).collect())
    };
    Ok(read_start_times(older_log)?.is_subset(&read_start_times(session)?))
}

/// Returns the digest of the log's text. Fails if the log is damaged.
fn require_loadable(file: &File) -> Result<Digest> {
    let create_fold = |header: Header| {
        let mut digest = Digest::default();
        digest.add_text(&header.get_line_with_newline());
        Ok(DigestingValidator { checker: Checker::new(header), digest })
    };
    let FoldResult { fold, layout, .. } =
        reader::read_log(Source::from_stored_file(file)?, ParseDepth::Full, create_fold)?;
    let mut findings = fold.checker.list_findings(&layout).into_iter();
    if let Some(Finding { message, .. }) = findings.find(Finding::is_damage) {
        fail!(
            Refused,
            "log skipped because DSH would not load it completely: {message}; see dsh-fsck"
        );
    }
    Ok(fold.digest)
}

struct DigestingValidator {
    checker: Checker,
    digest: Digest,
}

impl Fold for DigestingValidator {
    fn visit_line(&mut self, row: ParsedLine) -> Result<()> {
        self.digest.add_text(row.get_line().bytes);
        self.digest.add_text(b"\n");
        self.checker.visit_line(row)
    }
}

//! Types and functions shared by all edit operations.

use std::{collections::BTreeMap, fs::File, path::PathBuf};

use super::RecordSource;
use crate::{
    edits::meter,
    error::{Error, Result},
    events::ParseDepth,
    home::{Home, Session},
    model::History,
    transaction::{Draft, Transaction, TransactionRunner, ValidatedLog},
};

pub enum EditTarget {
    Stored(Session),
    /// A log read from stdin. The edited log is printed instead of stored.
    Piped(File),
}

impl EditTarget {
    pub fn get_session(&self) -> Option<&Session> {
        if let Self::Stored(session) = self { Some(session) } else { None }
    }
}

/// The outcome of one transaction.
pub struct EditOutcome<R> {
    pub receipts: Vec<(RecordSource, R)>,
    /// Informational messages for the user.
    pub notes: Vec<String>,
    /// Errors for parts of the request that were refused while the rest was applied.
    pub errors: Vec<Error>,
    /// The edited log, if it was piped in.
    pub output: Option<ValidatedLog>,
}

/// Receives the result of each transaction of an operation as soon as it completes.
pub type OutcomeCallback<'a, R> = &'a mut dyn FnMut(Result<EditOutcome<R>>);

impl<R> Default for EditOutcome<R> {
    fn default() -> Self {
        Self { receipts: Vec::new(), notes: Vec::new(), errors: Vec::new(), output: None }
    }
}

impl<R> FromIterator<Self> for EditOutcome<R> {
    fn from_iter<I: IntoIterator<Item = Self>>(outcomes: I) -> Self {
        let mut merged_outcome = Self::default();
        outcomes.into_iter().for_each(|outcome| merged_outcome.merge_outcome(outcome));
        merged_outcome
    }
}

impl<R> EditOutcome<R> {
    pub(super) fn from_receipts(
        source: &RecordSource,
        receipts: impl IntoIterator<Item = R>,
    ) -> Self {
        let receipts = receipts.into_iter().map(|receipt| (source.clone(), receipt)).collect();
        Self { receipts, ..Self::default() }
    }

    pub(super) fn merge_outcome(&mut self, other: Self) {
        self.receipts.extend(other.receipts);
        self.notes.extend(other.notes);
        self.errors.extend(other.errors);
    }

    pub(super) fn with_backup_note(mut self, backup_path: Option<PathBuf>) -> Self {
        self.notes.extend(
            backup_path.map(|path| format!("the previous log is saved in {}", path.display())),
        );
        self
    }
}

/// Edits the sessions of each home in one transaction, so that all of them change or none.
/// `stage_edit` also receives whether it must defer a busy session; see `run_transaction_or_defer`.
pub(super) fn edit_targets<Q, R>(
    runner: &TransactionRunner,
    requests: &[(EditTarget, Q)],
    can_defer: bool,
    stage_edit: impl Fn(&mut Transaction, &Session, &Q, bool) -> Result<EditOutcome<R>>,
    edit_draft: impl Fn(Draft, &RecordSource, &Q) -> Result<(ValidatedLog, EditOutcome<R>)>,
    report: OutcomeCallback<R>,
) {
    let stage_edits = |transaction: &mut Transaction, requests: &[(&Session, &Q)], is_deferred| {
        requests
            .iter()
            .map(|(session, request)| stage_edit(transaction, session, request, is_deferred))
            .collect()
    };
    edit_targets_by_home(runner, requests, can_defer, stage_edits, edit_draft, report);
}

/// Like `edit_targets`, but `stage_edits` receives all the requests of one home.
pub(super) fn edit_targets_by_home<Q, R>(
    runner: &TransactionRunner,
    requests: &[(EditTarget, Q)],
    can_defer: bool,
    stage_edits: impl Fn(&mut Transaction, &[(&Session, &Q)], bool) -> Result<EditOutcome<R>>,
    edit_draft: impl Fn(Draft, &RecordSource, &Q) -> Result<(ValidatedLog, EditOutcome<R>)>,
    report: OutcomeCallback<R>,
) {
    let mut requests_by_home = BTreeMap::<Option<&Home>, Vec<_>>::new();
    for (target, request) in requests {
        match target {
            EditTarget::Stored(session) => {
                requests_by_home.entry(session.get_home()).or_default().push((session, request))
            }
            EditTarget::Piped(file) => {
                report(edit_piped_log(file, |draft, source| edit_draft(draft, source, request)))
            }
        }
    }
    for (home, requests) in requests_by_home {
        report(runner.run_transaction_or_defer(
            home,
            can_defer && home.is_some(),
            |transaction, is_deferred| stage_edits(transaction, &requests, is_deferred),
        ));
    }
}

pub(super) fn edit_piped_log<R>(
    input_file: &File,
    apply_edit: impl FnOnce(Draft, &RecordSource) -> Result<(ValidatedLog, EditOutcome<R>)>,
) -> Result<EditOutcome<R>> {
    let result = Draft::from_text_file(input_file.try_clone()?).and_then(|draft| {
        let source = RecordSource::new(&draft.get_header().id, None);
        apply_edit(draft, &source)
    });
    let (validated_log, outcome) = result.map_err(|error| error.with_context("stdin"))?;
    Ok(EditOutcome { output: Some(validated_log), ..outcome })
}

/// Sets the price rows that cover `changed_seqs` (sorted) to the meter's current token counts.
pub(super) fn update_price_rows(draft: &mut Draft, changed_seqs: &[u64]) -> Result<()> {
    let (history, revision) = draft.read_lenient(ParseDepth::Full, History::new)?;
    revision.apply_replacements(meter::plan_price_row_updates(&history, changed_seqs))
}

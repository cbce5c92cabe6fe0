//! Applies a transaction's plan, and completes the plan of an interrupted one.

use std::{collections::BTreeSet, mem};

use super::{
    HostConnection, Recovery, RecoveryAction, Step, Transaction,
    executor::Executor,
    journal::{self, Plan, StoredJournal},
    registry_sync,
};
use crate::{
    error::{Cause, Error, Result},
    fs::get_current_time_ms,
    home::{
        Home,
        operations::{self, OperationClass},
        session::SessionContext,
    },
};

impl Transaction<'_> {
    pub(super) fn commit_plan(&mut self) -> Result<()> {
        let updates = mem::take(&mut self.registry_updates);
        self.steps.extend((!updates.is_empty()).then_some(Step::UpdateRegistry { updates }));
        self.steps.sort_by_key(Step::get_rank);
        if self.is_dry_run() {
            return self.runner.record_preview(&self.steps);
        } else if self.steps.is_empty() && self.operation.reverted_ids.is_empty() {
            return Ok(());
        }
        self.runner.require_confirmed(&self.steps)?;
        if !self.sessions_to_release.is_empty() {
            for (session, mut host) in mem::take(&mut self.sessions_to_release) {
                host.release_session().with_session_context(&session)?;
            }
            return Err(self.request_restart("DSH has opened the session again"));
        }
        self.lock_home()?;
        self.operation.time = get_current_time_ms();
        let plan = Plan { operation: self.operation.clone(), steps: mem::take(&mut self.steps) };
        let mut executor = Executor {
            home: self.home,
            session_locks: mem::take(&mut self.session_locks),
            host_requests: mem::take(&mut self.host_requests),
            ..Executor::default()
        };
        executor.check_preconditions(&plan.steps)?;
        // Deleting data must work on a full disk, where neither a journal nor a record fits.
        let frees_space = plan.steps.iter().any(Step::frees_space) && self.temp_paths.is_empty();
        let is_atomic =
            plan.steps.iter().filter(|step| !matches!(step, Step::TrimCacheRecord { .. })).count()
                <= 1
                && !frees_space;
        let write_plan = self.open_journal().and_then(|journal| {
            journal.map_or(Ok(()), |journal| journal.write_plan(&plan, !is_atomic))
        });
        if write_plan.is_err() && frees_space {
            self.journal = None;
        } else {
            write_plan?;
        }
        let result = match executor.apply_steps(&plan.steps, self.journal.as_mut()) {
            Ok(()) => self
                .record_operation(&plan, is_atomic)
                .or_else(|error| if self.journal.is_none() { Ok(()) } else { Err(error) }),
            Err(error) => self
                .handle_step_error(&mut executor, &plan, error.cause == Cause::Busy, is_atomic)
                .and(Err(error)),
        };
        self.runner.set_registry_pending(executor.is_registry_pending);
        drop(executor);
        let is_pending = self.journal.as_ref().is_some_and(|journal| journal.is_pending);
        if !is_pending {
            self.remove_temp_files();
        }
        self.temp_paths.clear();
        (self.journal, self.home_lock) = (None, None);
        // A host may run a command in response, so this follows the release of every lock.
        self.home.iter().for_each(|home| HostConnection::refresh_sessions(home, &self.stale_ids));
        result.map_err(|error| match is_pending {
            true => Error {
                message: format!(
                    "{error}; the operation is recorded, and the next edit completes it"
                ),
                ..error
            },
            false => error,
        })
    }

    fn record_operation(&mut self, plan: &Plan, is_atomic: bool) -> Result<()> {
        // Trimming the operation log is the only change that describes nothing, and is not recorded.
        let home = self.home.filter(|_| {
            !plan.operation.summaries.is_empty() || !plan.operation.sessions.is_empty()
        });
        let needs_sync = !is_atomic || plan.operation.class != OperationClass::Maintenance;
        home.map_or(Ok(()), |home| journal::record_operation(home, &plan.operation, needs_sync))?;
        self.journal.iter_mut().for_each(|journal| journal.is_pending = false);
        Ok(())
    }

    /// After a conflict, cancels the plan if no log has changed yet, and otherwise records what was
    /// done. After an I/O error, leaves the plan pending, unless it is one change that did not happen.
    fn handle_step_error(
        &mut self,
        executor: &mut Executor,
        plan: &Plan,
        is_conflict: bool,
        is_atomic: bool,
    ) -> Result<()> {
        if (is_conflict || is_atomic) && executor.try_revert_steps(&plan.steps, true)? {
            self.journal.iter_mut().for_each(|journal| journal.is_pending = false);
        } else if is_conflict {
            update_registry_only(executor, plan)?;
            self.record_operation(plan, false)?;
        }
        Ok(())
    }
}

/// Applies the registry updates of an abandoned `plan`. Each checks whether it still applies.
fn update_registry_only(executor: &mut Executor, plan: &Plan) -> Result<()> {
    let mut registry_steps =
        plan.steps.iter().filter(|step| matches!(step, Step::UpdateRegistry { .. }));
    registry_steps.try_for_each(|step| executor.apply_step(step))
}

/// Completes the interrupted transactions and the pending registry updates of `home`.
pub(super) fn recover_home(home: &Home) -> Result<Vec<Recovery>> {
    let has_stale_journal = journal::list_journals(home)?
        .iter()
        .any(|journal| journal.plan.is_some() || !journal.is_process_alive());
    if !has_stale_journal && !registry_sync::has_pending_updates(home) {
        return Ok(Vec::new());
    }
    let home_lock = journal::lock_home(home)?;
    let (mut recoveries, mut stale_ids) = (Vec::new(), BTreeSet::new());
    for journal in journal::list_journals(home)? {
        if let Some(plan) = &journal.plan {
            recoveries.extend(complete_plan(home, &journal, plan)?);
            stale_ids.extend(plan.operation.sessions.clone());
        } else if journal.is_process_alive() {
            continue;
        }
        journal.remove_files(home)?;
    }
    // An invalid registry file must not block an edit that does not need it.
    if registry_sync::has_pending_updates(home)
        && registry_sync::apply_updates(home, &[]).unwrap_or(false)
    {
        let summary = "updated the workspaces and schedules that were pending".into();
        recoveries.push(Recovery {
            home: home.clone(),
            operation_id: None,
            action: RecoveryAction::Completed,
            summary,
        });
    }
    drop(home_lock);
    HostConnection::refresh_sessions(home, &stale_ids);
    Ok(recoveries)
}

/// Abandons the plan if one of its sessions was used since, or if a step fails again. Steps that
/// cannot be reverted here have lost nothing, and are recorded for an undo.
fn complete_plan(home: &Home, journal: &StoredJournal, plan: &Plan) -> Result<Option<Recovery>> {
    if operations::has_transaction(home, &plan.operation.batch)? {
        return Ok(None);
    }
    let completed_count = journal.completed_count.min(plan.steps.len());
    let checked_logs = plan.steps[..completed_count]
        .iter()
        .filter_map(|step| Some(step.get_expected_stamp()?.path.clone()))
        .collect();
    let mut executor =
        Executor { home: Some(home), completed_count, checked_logs, ..Executor::default() };
    let result = executor
        .check_preconditions(&plan.steps)
        .and_then(|()| executor.apply_steps(&plan.steps, None));
    let mut operation = plan.operation.clone();
    let description =
        format!("the interrupted {} ({})", operation.command, operation.format_summary());
    let (action, summary) = match result {
        Ok(()) => (RecoveryAction::Completed, format!("completed {description}")),
        Err(error) if executor.try_revert_steps(&plan.steps, false).unwrap_or(false) => {
            let summary = format!("cancelled {description}: {error}");
            return Ok(Some(Recovery {
                home: home.clone(),
                operation_id: Some(operation.id),
                action: RecoveryAction::Abandoned,
                summary,
            }));
        }
        Err(error) => {
            let _ = update_registry_only(&mut executor, plan);
            operation.summaries.insert(0, "interrupted".into());
            operation.reverted_ids.clear();
            (RecoveryAction::Abandoned, format!("could not complete {description}: {error}"))
        }
    };
    journal::record_operation(home, &operation, true)?;
    Ok(Some(Recovery { home: home.clone(), operation_id: Some(operation.id), action, summary }))
}

//! Input logs of a read command: sessions, files, a whole home, records on stdin, or stdin itself.

use std::{collections::HashMap, ffi::OsString};

use super::{CommandContext, progress};
use crate::{
    error::{Cause, Result, fail},
    events::reader::Fold,
    home::sqlite_store,
    ops::{
        LogView, ReadPlan, TurnList,
        log_input::{self, Input, add_input_context},
    },
};

/// Callback that receives each log's read result and its `Input`, in input order.
type LogVisitor<'a, F> = &'a mut (dyn FnMut(Result<LogView<F>>, &Input) -> Result<()> + Send);

impl CommandContext {
    /// Resolves the operands to inputs. Reports and skips each operand that does not resolve.
    pub fn resolve_inputs(&self) -> Result<Vec<Input>> {
        self.resolve_inputs_from(&self.flags.operands, self.flags.all_sessions)
    }

    pub fn resolve_inputs_from(
        &self,
        operands: &[OsString],
        all_sessions: bool,
    ) -> Result<Vec<Input>> {
        let inputs = self.list_inputs(operands, all_sessions)?;
        for session in inputs.iter().filter_map(|input| input.session.as_ref()) {
            if sqlite_store::is_frozen(session) {
                let name = session.get_display_name();
                self.diagnostics
                    .print_note(format!("{name}: {}", sqlite_store::FROZEN_LOG_MESSAGE));
            }
        }
        Ok(inputs)
    }

    fn list_inputs(&self, operands: &[OsString], all_sessions: bool) -> Result<Vec<Input>> {
        let input_modes = [all_sessions, self.flags.stdin, !operands.is_empty()];
        let inputs = if input_modes.into_iter().filter(|&is_set| is_set).count() > 1 {
            fail!(Usage, "SESSION operands, --all and --stdin are mutually exclusive");
        } else if self.flags.stdin {
            self.read_inputs_from_records()?.into_iter().map(Ok).collect()
        } else if all_sessions {
            self.resolver
                .load_index(&self.resolver.find_home()?)?
                .map_sessions(|session| Input::new(Some(session), true))
        } else if operands.is_empty() {
            vec![self.require_piped_stdin().map(|_| Input::new(None, false))]
        } else {
            let resolve_operand = |operand: &OsString| match operand == "-" {
                true => Ok(Input::new(None, false)),
                false => self.resolver.resolve_session(operand).and_then(Input::from_session),
            };
            operands.iter().map(resolve_operand).collect()
        };
        let inputs: Vec<_> = inputs
            .into_iter()
            .filter_map(|result| result.map_err(|error| self.diagnostics.report_error(&error)).ok())
            .collect();
        progress::track_inputs(&inputs);
        Ok(inputs)
    }

    fn read_inputs_from_records(&self) -> Result<Vec<Input>> {
        let mut inputs = Vec::<(Input, bool)>::new();
        let mut index_by_log = HashMap::new();
        self.for_each_record(&[], &mut |record| {
            let log_path = record.get_string("log")?;
            if !index_by_log.contains_key(&log_path) {
                let input = record
                    .resolve_session()
                    .and_then(Input::from_session)
                    .map_err(|error| self.diagnostics.report_error(&error));
                index_by_log.insert(log_path.clone(), input.is_ok().then_some(inputs.len()));
                inputs.extend(input.map(|input| (input, false)));
            }
            match (
                index_by_log[&log_path].map(|index| &mut inputs[index]),
                record.get_integer("turn"),
            ) {
                (Some((input, _)), Ok(turn @ 1..)) => input.turns.add_range(turn, turn),
                (Some((_, selects_all_turns)), _) => *selects_all_turns = true,
                (None, _) => {}
            }
            Ok(())
        })?;
        let finalize_input = |(input, selects_all_turns): (Input, bool)| {
            if selects_all_turns { Input::new(input.session, input.is_stored) } else { input }
        };
        Ok(inputs.into_iter().map(finalize_input).collect())
    }

    /// Calls `visit` for each readable log, and reports unreadable or partly readable logs.
    pub fn for_each_log<F: Fold>(
        &self,
        inputs: Vec<Input>,
        read_plan: ReadPlan<F>,
        visit: &mut (dyn FnMut(&mut LogView<F>, &Input) -> Result<()> + Send),
    ) -> Result<()> {
        self.read_logs(inputs, read_plan, &mut |log_view, input| {
            let mut log_view = log_view?;
            visit(&mut log_view, input)?;
            self.diagnostics.report_read_errors(log_view.session.as_ref(), &log_view.result);
            Ok(())
        })
    }

    /// Calls `visit` for each input log that has only valid lines. Reports only I/O errors.
    pub fn for_each_intact_log<F: Fold>(
        &self,
        read_plan: ReadPlan<F>,
        visit: &mut (dyn FnMut(&mut LogView<F>) -> Result<()> + Send),
    ) -> Result<()> {
        let inputs = self.list_inputs(&self.flags.operands, self.flags.all_sessions)?;
        self.read_logs(inputs, read_plan, &mut |log_view, _| match log_view {
            Ok(mut log_view) if log_view.result.invalid_line_error.is_none() => {
                visit(&mut log_view)
            }
            Err(error) if error.cause == Cause::Failed => Err(error),
            _ => Ok(()),
        })
    }

    /// Calls `visit` with each result in input order. Reports its errors, and continues.
    pub fn read_logs<F: Fold>(
        &self,
        inputs: Vec<Input>,
        read_plan: ReadPlan<F>,
        visit: LogVisitor<F>,
    ) -> Result<()> {
        let mut visit_and_report = |log_view: Result<LogView<F>>, input: &Input| {
            self.diagnostics.report_and_continue(
                visit(log_view, input)
                    .map_err(|error| add_input_context(input.session.as_ref(), error)),
            )
        };
        log_input::read_logs(inputs, read_plan, &mut visit_and_report, &|input, layout| {
            self.diagnostics.report_tail_error(input.session.as_ref(), layout)
        })
    }

    /// Fails if `turns` contains a turn above `max_turn`, the highest turn of the logs read.
    pub fn require_turns(&self, turns: &TurnList, max_turn: Option<u64>) -> Result<()> {
        max_turn.map_or(Ok(()), |last_turn| turns.require_existing_turns(last_turn))
    }
}

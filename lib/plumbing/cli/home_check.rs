//! The inputs of dsh-fsck, which also accepts a session with duplicate or misnamed files.

use super::{CommandContext, resolver::is_id_prefix};
use crate::{
    error::Result,
    home::log_files::LogFiles,
    model::id_prefix::resolve_id_prefix,
    ops::{RecordSource, check::CheckReport, check_home::HomeChecker, log_input::Input},
};

impl CommandContext {
    /// Like `resolve_inputs`. An id that does not resolve to one directory is looked up in the
    /// headers of all log files.
    pub fn resolve_inputs_by_header(&self) -> Result<Vec<Input>> {
        let operands = &self.flags.operands;
        if operands.is_empty() || self.flags.all_sessions || self.flags.stdin {
            return self.resolve_inputs();
        }
        let (mut inputs, mut logs) = (Vec::new(), None);
        for operand in operands {
            let mut find_by_header = || {
                let index = self.resolver.load_index(&self.resolver.find_home().ok()?).ok()?;
                let files_by_id =
                    &logs.get_or_insert_with(|| LogFiles::scan_home(&index)).files_by_id;
                let ids = files_by_id.keys().map(String::as_str);
                let id = resolve_id_prefix(operand.to_str()?, ids).ok()??;
                Some(Input::new(Some(files_by_id[id][0].build_session(&index.home)), true))
            };
            let is_unresolved = operand != "-"
                && is_id_prefix(operand)
                && self.resolver.resolve_session(operand).is_err();
            match is_unresolved.then(&mut find_by_header).flatten() {
                Some(input) => inputs.push(input),
                None => {
                    inputs.extend(self.resolve_inputs_from(std::slice::from_ref(operand), false)?)
                }
            }
        }
        Ok(inputs)
    }

    /// Runs `checker` on the homes of `inputs`, and returns the logs that remain to be checked.
    pub fn check_homes(
        &self,
        checker: &mut HomeChecker,
        inputs: Vec<Input>,
        print_report: &mut dyn FnMut(&RecordSource, &CheckReport) -> Result<()>,
    ) -> Result<Vec<Input>> {
        let entire_home = self.flags.all_sessions.then(|| self.resolver.find_home()).transpose()?;
        let inputs = checker.check_homes(inputs, entire_home.as_ref(), &mut |result| {
            let print_result = result.and_then(|(source, report)| print_report(&source, &report));
            self.diagnostics.report_and_continue(print_result)
        });
        self.resolver.clear_indexes();
        inputs
    }
}

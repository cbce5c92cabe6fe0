//! Translates the records on the stdin of `dsh-restore` into requests.

use std::collections::BTreeMap;

use super::{CommandContext, InputRecord, SessionRequests};
use crate::{
    error::{Result, fail},
    ops::{
        Home, Session,
        restore::{LogChanges, RestoreRequest},
    },
};

#[derive(Default)]
pub struct RestoreInput {
    /// The key is `None` for logs that are outside any home.
    pub requests: BTreeMap<Option<Home>, RestoreRequest>,
    /// The home and id of each operation to undo, newest first.
    pub operations: Vec<(Home, String)>,
}

impl RestoreInput {
    pub fn read_from_stdin(context: &CommandContext) -> Result<Self> {
        let operand_session = context.resolve_operand_session()?;
        let (mut input, mut logs) = (Self::default(), SessionRequests::default());
        let kinds = ["turn", "step", "deletion", "child", "session", "receipt", "operation"];
        context.for_each_record(&kinds, &mut |record| {
            input.add_record(record, operand_session.as_ref(), &mut logs)
        })?;
        logs.entries.into_iter().for_each(|(session, changes)| input.add_log(session, changes));
        input.operations.sort_by(|left, right| right.1.cmp(&left.1));
        input.operations.dedup();
        Ok(input)
    }

    pub fn add_log(&mut self, session: Session, changes: LogChanges) {
        self.requests.entry(session.get_home().cloned()).or_default().logs.push((session, changes));
    }

    /// `ids` has the id of the session that `receipt` reports as deleted, and that of its parent.
    fn add_deletion(&mut self, home: Home, receipt: &InputRecord, ids: (String, Option<String>)) {
        let request = self.requests.entry(Some(home)).or_default();
        let operation_id = receipt.get_string("operationId").ok();
        request.deletions.extend(operation_id.map(|operation_id| (ids.0.clone(), operation_id)));
        request.session_ids.push(ids);
    }

    fn add_record(
        &mut self,
        record: &InputRecord,
        operand_session: Option<&Session>,
        logs: &mut SessionRequests<LogChanges>,
    ) -> Result<()> {
        let is_receipt_of =
            |command| record.has_kind("receipt") && record.field_equals("command", command);
        let resolve_home = || record.resolve_matching_home(operand_session);
        if record.has_field("dryRun") {
            fail!(Refused, "cannot undo a dry-run receipt: the dry run changed nothing");
        } else if record.has_kind("operation") {
            self.operations.push((resolve_home()?, record.get_string("id")?));
        } else if record.has_kind("turn") {
            let turn = record.get_integer("turn")?;
            logs.get_or_insert_request(record, operand_session)?
                .turns
                .selection
                .turns
                .add_range(turn, turn);
        } else if record.has_kind("step") || record.has_kind("deletion") {
            let turns = &mut logs.get_or_insert_request(record, operand_session)?.turns;
            turns.selection.seqs.insert(record.get_integer("seq")?);
            turns.expected_seqs.extend(record.get_integers("removed"));
        } else if record.has_kind("receipt") && record.has_field("removed") {
            let hides = &mut logs.get_or_insert_request(record, operand_session)?.turns.hides;
            hides.insert(record.get_integer("seq")?, record.get_integers("removed").collect());
        } else if record.has_kind("child") || is_receipt_of("dsh-retire") {
            logs.get_or_insert_request(record, operand_session)?
                .children
                .insert(record.get_string("childId")?);
        } else if is_receipt_of("dsh-rm-subagent") && record.has_field("row") {
            let ids = (record.get_string("childId")?, Some(record.get_string("session")?));
            self.add_deletion(resolve_home()?, record, ids);
        } else if is_receipt_of("dsh-rm-session") {
            self.add_deletion(resolve_home()?, record, (record.get_string("session")?, None));
        } else if is_receipt_of("dsh-mv-session") {
            if !record.field_equals("status", "skipped") {
                self.operations.push((resolve_home()?, record.get_string("operationId")?));
            }
        } else if let Some(trash_record) = record.get_trash_record()? {
            self.requests
                .entry(Some(resolve_home()?))
                .or_default()
                .trash
                .records
                .push(trash_record);
        } else {
            fail!(
                Refused,
                "a record of session {} references nothing restorable; dsh-restore --last undoes an entire command",
                record.get_string("session")?
            );
        }
        Ok(())
    }
}

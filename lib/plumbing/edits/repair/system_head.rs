//! Inserts an empty system message before the first message. DSH fills it at the next request.

use serde_json::json;

use super::{Code, RepairChanges, RepairRule, ValidatedEvent};
use crate::{
    edits::renumber::Insertion,
    error::Result,
    events::{Kind, Role},
};

#[derive(Default)]
pub struct SystemHeadRepair {
    /// The turn and step numbers of the open step.
    open_step: Option<[Option<u64>; 2]>,
    has_seen_message: bool,
}

impl RepairRule for SystemHeadRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::NoSystemHead, Code::BadSurface]
    }

    fn visit_validated_event(
        &mut self,
        ValidatedEvent { event, .. }: ValidatedEvent,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        match event.kind {
            _ if self.has_seen_message || event.version < 3 => {}
            Kind::StepStart => {
                self.open_step = Some(["turn", "step"].map(|key| event.data.get(key).as_u64()))
            }
            Kind::StepEnd => self.open_step = None,
            Kind::Message(role) => {
                self.has_seen_message = true;
                let Some([turn, step]) = self.open_step.filter(|_| role != Role::System) else {
                    return Ok(());
                };
                let source = match event.version {
                    3 => json!({"kind": "plugin", "plugin": "@deepseek-ai/dsh-system-prompt"}),
                    _ => json!({"kind": "system-prompt"}),
                };
                // The first message identifies a fork's origin, so unrelated logs need distinct ids.
                let id = format!("mended-head-{}", event.time.unwrap_or(0));
                let message = json!({"role": "system", "content": [], "source": source, "id": id});
                let head = json!({
                    "type": "system/message", "seq": 0, "time": event.time,
                    "data": {"turn": turn, "step": step, "message": message},
                    "surfaceOp": "append",
                });
                let line = head.to_string().into();
                changes.insertions.push(Insertion {
                    before_seq: event.seq,
                    line,
                    replaced_seq: None,
                });
                changes.record_repair(
                    Code::NoSystemHead,
                    Some(event.seq),
                    "inserted an empty system prompt before the first message",
                );
            }
            _ => {}
        }
        Ok(())
    }
}

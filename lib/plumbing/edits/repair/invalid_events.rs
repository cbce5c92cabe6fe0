//! Fallback rule: replaces an invalid event that has no conversation content with a no-op event.

use foldhash::HashMap;

use super::{Code, OwnedEvent, RepairChanges, RepairRule, ValidatedEvent, ValidationReport};
use crate::{
    codec::{
        Span,
        json::{Json, Patch},
    },
    edits::event_builders,
    error::Result,
    events::{Event, Kind, Role, SurfaceOp, token_estimate},
};

#[derive(Default)]
pub struct InvalidEventRepair {
    /// The previous event, if it was a valid price row.
    price_row: Option<OwnedEvent>,
    /// Events whose validity is known only at the end of the log.
    deferred_events: HashMap<Span, OwnedEvent>,
    /// Set once a required event is invalid, because later violations may be secondary.
    is_blocked: bool,
}

impl RepairRule for InvalidEventRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        use Code::*;
        &[
            BadMigration,
            BadMessage,
            BadRequest,
            BadSurface,
            BadLifecycle,
            BadDispatch,
            BadRetry,
            BadCommand,
            BadCompaction,
            BadTitle,
            BadDelivery,
            BadCatalog,
            BadInbox,
            BadProjection,
        ]
    }

    fn visit_validated_event(
        &mut self,
        validated_event: ValidatedEvent,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let ValidatedEvent { event, violation, .. } = validated_event;
        use Kind::*;
        let is_valid_price_row = event.kind == Prune && violation.is_none();
        let price_row = std::mem::replace(
            &mut self.price_row,
            is_valid_price_row.then(|| OwnedEvent::from_event(event)),
        );
        let is_pruned_copy = event.kind == Message(Role::Tool)
            && matches!(event.surface_op, Some(SurfaceOp::Replace { .. }));
        let is_required =
            matches!(event.kind, Message(_) | TurnStart | TurnEnd | StepStart | StepEnd)
                && !is_pruned_copy
                || event.is_fork_boundary();
        match violation.filter(|&code| code != Code::BadStream) {
            _ if self.is_blocked => Ok(()),
            Some(Code::BadProjection) if price_row.is_some() => {
                price_row.iter().try_for_each(|owned_row| {
                    owned_row.with_event(|row_event| {
                        replace_with_noop(Code::BadProjection, row_event, changes)
                    })
                })
            }
            Some(_) if is_required => {
                self.is_blocked = true;
                Ok(())
            }
            Some(code) => {
                price_row.filter(|_| is_pruned_copy).iter().try_for_each(|owned_row| {
                    owned_row.with_event(|row_event| replace_with_noop(code, row_event, changes))
                })?;
                replace_with_noop(code, event, changes)
            }
            None if matches!(
                event.kind,
                Title | Todos | RequestContext | WorkingDirectory | PlanMode | Catalog | Delivery
            ) =>
            {
                self.deferred_events.insert(event.line.span, OwnedEvent::from_event(event));
                Ok(())
            }
            None => {
                let mut patch = Patch::default();
                let is_valid_usage = |usage: &Json| {
                    ["inputTokens", "outputTokens"].iter().all(|key| usage.get(key).is_u64())
                        && usage.iter_members().all(|(key, count)| {
                            count.is_u64() || !key.get_string_bytes().ends_with(b"Tokens")
                        })
                };
                let usage = event.data.get("usage");
                if matches!(event.kind, Message(Role::Assistant) | Attempt)
                    && (!usage.is_missing_or(|usage| is_valid_usage(&usage))
                        || !usage.exists()
                            && token_estimate::iter_usages(event)
                                .any(|usage| !is_valid_usage(&usage)))
                {
                    patch.remove_value(usage);
                    patch.replace_value(event.data.get("stream"), "[]");
                }
                changes.patch_event(
                    Code::BadProjection,
                    event,
                    &patch,
                    "removed invalid token usage from a reply",
                )
            }
        }
    }

    fn finish_pass(
        &mut self,
        report: &ValidationReport,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let invalid_events =
            report.findings.iter().filter(|finding| finding.is_damage()).filter_map(|finding| {
                Some((finding.code, self.deferred_events.remove(&finding.span?)?))
            });
        invalid_events.collect::<Vec<_>>().into_iter().try_for_each(|(code, owned_event)| {
            owned_event.with_event(|event| replace_with_noop(code, event, changes))
        })
    }
}

fn replace_with_noop(code: Code, event: &Event, changes: &mut RepairChanges) -> Result<()> {
    let description = format!("replaced {:.80} with a no-op event", event.get_type_name());
    changes.replace_event(code, event, &event_builders::build_noop_replacement(event), &description)
}

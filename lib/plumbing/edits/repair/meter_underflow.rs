//! Repairs price rows that subtract more tokens than their messages cost, underflowing the meter.

use foldhash::HashMap;

use super::{Code, OwnedEvent, RepairChanges, RepairRule, ValidationReport};
use crate::{
    codec::Span,
    edits::meter,
    error::Result,
    events::{Kind, ParsedLine},
    model::surface::Node,
};

/// Buffers every price row by its span.
#[derive(Default)]
pub struct MeterUnderflowRepair(HashMap<Span, OwnedEvent>);

impl RepairRule for MeterUnderflowRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::OverdrawnMeter]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, _: &mut RepairChanges) -> Result<()> {
        let price_row = parsed_line
            .get_event()
            .filter(|event| matches!(event.kind, Kind::Prune | Kind::CompactionSummary));
        self.0.extend(price_row.map(|event| (event.line.span, OwnedEvent::from_event(event))));
        Ok(())
    }

    fn finish_pass(
        &mut self,
        report: &ValidationReport,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let is_overcounted =
            |node: &Node| node.get_metered_tokens() < i64::from(node.token_estimate);
        meter::recompute_price_rows(&report.history, is_overcounted).into_iter().try_for_each(
            |(span, tokens)| {
                let description = "set a price row's token count to the cost of its messages";
                self.0[&span].with_event(|price_row| {
                    changes.replace_event(
                        Code::OverdrawnMeter,
                        price_row,
                        &meter::patch_price_row_tokens(price_row, tokens),
                        description,
                    )
                })
            },
        )
    }
}

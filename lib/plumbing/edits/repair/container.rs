//! Repairs the zstd frames, the tail of the file, and blank lines.

use super::{Code, RepairChanges, RepairRule, ValidationReport};
use crate::{codec::Span, error::Result, events::ParsedLine};

#[derive(Default)]
pub struct ContainerRepair(Vec<Span>);

impl RepairRule for ContainerRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[
            Code::HeaderFrame,
            Code::ZeroTail,
            Code::TornTail,
            Code::NoFinalNewline,
            Code::BadLine,
            Code::DroppedRows,
        ]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, _: &mut RepairChanges) -> Result<()> {
        self.0.extend(
            Some(parsed_line.get_line())
                .filter(|line| line.bytes.trim_ascii().is_empty())
                .map(|line| line.span),
        );
        Ok(())
    }

    fn finish_pass(
        &mut self,
        report: &ValidationReport,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        let header = &report.history.header;
        let end_offset = report.layout.end.text_offset;
        for finding in &report.findings {
            // Every rewrite drops a torn or zero tail, and puts a replaced header in its own frame.
            let description = match finding.code {
                Code::TornTail => "truncated the incomplete write and kept its complete lines",
                Code::ZeroTail => "truncated the trailing zero bytes",
                Code::HeaderFrame => {
                    changes
                        .splices
                        .replace_span(header.get_span(), &header.get_line_with_newline())?;
                    "moved the header to its own frame"
                }
                Code::NoFinalNewline => {
                    changes
                        .splices
                        .replace_span(Span { start: end_offset, end: end_offset }, b"\n")?;
                    "appended the missing final newline"
                }
                _ => continue,
            };
            changes.record_repair(finding.code, None, description);
        }
        self.0.iter().try_for_each(|&blank_span| {
            changes.record_repair(Code::BadLine, None, "dropped a blank line");
            Ok(changes.splices.replace_span(blank_span, b"")?)
        })
    }
}

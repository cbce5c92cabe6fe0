//! Exports a conversation as Markdown. Message text cannot alter the document's structure.

mod sanitize;

use super::{
    CommandContext,
    format::{self, escape_control_chars, escape_single_line},
};
use crate::{
    error::Result,
    events::{
        Role, message,
        text_fields::{self, TextRole, TextSegment},
    },
    model::{
        History,
        replacement::ReplacementKind,
        secret_matcher::{self, SecretMatcher, TruncationMode, detection},
        turns::{TurnState, Visibility, compute_turn_summaries, compute_visibilities},
    },
    ops::{
        LogView,
        cat::{LineFilter, hidden_text::HiddenTextFilter},
        grep::secrets::{self, SecretCollector},
    },
};

const SECRET_MARKER: &str = "[redacted]";

pub struct Export<'a> {
    pub filter: &'a LineFilter,
    pub hidden_text: &'a HiddenTextFilter,
    /// Whether to include reasoning and tool output.
    pub full: bool,
    pub redact_secrets: bool,
}

impl Export<'_> {
    pub fn print_conversation(
        &self,
        context: &CommandContext,
        log_view: &LogView<History>,
    ) -> Result<()> {
        let (history, out) = (&log_view.result.fold, &context.out);
        let mut redactor = SecretRedactor { secrets: None, redacted_count: 0 };
        if self.redact_secrets {
            let collector =
                log_view.reread_log(secrets::PARSE_DEPTH, |_| Ok(SecretCollector::default()))?;
            redactor.secrets = Some(collector.build_matcher()?);
        }
        let visibilities = compute_visibilities(&history.surface);
        let title = history.title.as_deref().filter(|_| {
            self.hidden_text.is_empty() || !history.has_hidden_title_source(&visibilities)
        });
        let project = format::format_project_name(history.header.cwd.as_deref());
        let [title, project] = [title.unwrap_or(log_view.get_id()), &project].map(|text| {
            escape_markdown(
                &redactor
                    .format_redacted(text, TruncationMode::Unmarked, |text| Some(text.into()))
                    .unwrap_or_default(),
            )
        });
        let date = format::format_date(history.header.created_at.try_into().ok());
        out.write_line(format!("# {title}\n\nDate: {date}. Project: {project}\n").as_bytes())?;

        let is_selected = |turn_index| {
            self.filter
                .matches_turn(history.turns.get_turn_number(turn_index), log_view.get_last_turn())
        };
        let nodes = history.surface.iter_nodes().filter(|&(id, node)| {
            (self.hidden_text.is_empty() || visibilities[id as usize] != Visibility::Hidden)
                && matches!(node.get_replacement_kind(), None | Some(ReplacementKind::Edit))
                && (matches!(node.role, Role::User | Role::Assistant)
                    || self.full && node.role == Role::Tool)
                && is_selected(node.turn_index)
        });
        let mut turn_spans: Vec<_> = nodes.map(|(_, node)| (node.turn_index, node.span)).collect();
        turn_spans.sort();
        let summaries = compute_turn_summaries(history);
        let mut next_turn_index = 0;
        // Prints the heading of `turn_index`, after those of the preceding turns that have a label.
        let mut print_headings_through = |turn_index: u32| -> Result<()> {
            for index in next_turn_index..(turn_index + 1).min(summaries.len() as u32) {
                let label = match summaries[index as usize].get_state() {
                    TurnState::Hidden => " (hidden)",
                    TurnState::PartlyHidden => " (partly hidden)",
                    _ => "",
                };
                if index == turn_index || !label.is_empty() && is_selected(index) {
                    out.write_line(
                        format!("## Turn {}{label}\n", history.turns.get_turn_number(index))
                            .as_bytes(),
                    )?;
                }
            }
            next_turn_index = turn_index + 1;
            Ok(())
        };
        let spans = turn_spans.iter().map(|entry| entry.1).collect::<Vec<_>>();
        log_view.read_events_at(&spans, |index, event| {
            for segment in text_fields::list_text_segments(event) {
                let format_text = |text: &str| format_section(&segment, text, self.full);
                if let Some(section) =
                    redactor.format_redacted(&segment.text, TruncationMode::Marked, format_text)
                {
                    print_headings_through(turn_spans[index].0)?;
                    out.write_line(section.as_bytes())?;
                }
            }
            Ok(())
        })?;
        print_headings_through(summaries.len() as u32)?;
        if redactor.redacted_count > 0 {
            let count = format::format_count(redactor.redacted_count, "likely secret");
            context.diagnostics.print_note(format!(
                "{}: redacted {count}; pass --no-redact to keep them",
                log_view.get_id()
            ));
        }
        Ok(())
    }
}

struct SecretRedactor {
    /// The secrets detected anywhere in the log. `None` disables redaction.
    secrets: Option<SecretMatcher>,
    redacted_count: usize,
}

impl SecretRedactor {
    /// Redacts `text` before `format_text` can truncate it, and counts the markers that remain.
    fn format_redacted(
        &mut self,
        text: &str,
        truncation: TruncationMode,
        format_text: impl Fn(&str) -> Option<String>,
    ) -> Option<String> {
        let Some(secrets) = &self.secrets else { return format_text(text) };
        let mut ranges = secrets.find_redaction_ranges(text.as_bytes(), truncation);
        ranges.extend(
            detection::detect_in_text(text.as_bytes()).into_iter().map(|detection| detection.range),
        );
        let ranges = secret_matcher::merge_ranges(ranges);
        let redacted = secret_matcher::replace_ranges(text.as_bytes(), &ranges, SECRET_MARKER);
        let formatted = format_text(&String::from_utf8_lossy(&redacted))?;
        self.redacted_count += formatted.matches(SECRET_MARKER).take(ranges.len()).count();
        Some(formatted)
    }
}

fn format_section(
    TextSegment { role, tool_name: tool, .. }: &TextSegment,
    text: &str,
    full: bool,
) -> Option<String> {
    Some(match role {
        TextRole::Call => format!(
            "- {}: {}\n",
            format_code_span(tool),
            format_code_span(&message::format_text_preview(text))
        ),
        _ if text.trim().is_empty() => return None,
        TextRole::User => format!("**User**\n\n{}", format_block_quote(text)),
        TextRole::Assistant => format!("**Assistant**\n\n{}", format_block_quote(text)),
        TextRole::Reasoning if full => format!("*Reasoning*\n\n{}", format_block_quote(text)),
        TextRole::Tool => format_code_block(text),
        _ => return None,
    })
}

fn format_code_block(text: &str) -> String {
    let fence = "`".repeat(3.max(count_longest_backtick_run(text) + 1));
    format!("{fence}\n{}\n{fence}\n", escape_control_chars(text.replace("\r\n", "\n").trim_end()))
}

/// Formats `text` as a block quote, whose end closes any open code fence, without active content.
fn format_block_quote(text: &str) -> String {
    let quote = text.trim_end().lines().map(|line| format!("> {}\n", escape_control_chars(line)));
    sanitize::sanitize_markdown(quote.collect()).unwrap_or_else(|| format_code_block(text))
}

fn format_code_span(text: &str) -> String {
    let backticks = "`".repeat(count_longest_backtick_run(text) + 1);
    let padding = if text.is_empty() || backticks.len() > 1 { " " } else { "" };
    format!("{backticks}{padding}{}{padding}{backticks}", escape_single_line(text))
}

fn count_longest_backtick_run(text: &str) -> usize {
    text.split(|character| character != '`').map(str::len).max().unwrap_or(0)
}

/// Escapes the Markdown syntax and control characters of `text`, which yields one line.
fn escape_markdown(text: &str) -> String {
    let escape_char =
        |character: char| ["\\`*_[]<>#&!".contains(character).then_some('\\'), Some(character)];
    escape_single_line(text).chars().flat_map(escape_char).flatten().collect()
}

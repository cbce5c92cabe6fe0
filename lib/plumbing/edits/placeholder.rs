//! The text that replaces hidden messages for the model. It names turns, never their content.

use std::str::FromStr;

use crate::model::{deletions::TurnExtent, turn_list};

/// A user-supplied template with `{}` for the turn numbers. `None` selects the default text in the
/// conversation's language.
#[derive(Clone, Default)]
pub struct Placeholder(Option<String>);

impl FromStr for Placeholder {
    type Err = &'static str;

    fn from_str(template: &str) -> Result<Self, Self::Err> {
        match template.trim() {
            "" => Err("the placeholder must not be blank: providers reject an empty message"),
            _ => Ok(Self(Some(template.into()))),
        }
    }
}

impl Placeholder {
    pub fn format_text(&self, extent: &TurnExtent, is_chinese: bool) -> String {
        let use_cjk_punctuation =
            self.0.as_ref().map_or(is_chinese, |template| !template.is_ascii());
        let (range_separator, list_separator) =
            if use_cjk_punctuation { ("~", "、") } else { ("-", ", ") };
        let turns = turn_list::format_ranges(&extent.turns, range_separator, list_separator);
        let noun = if extent.turns.len() == 1 { "turn" } else { "turns" };
        match (&self.0, is_chinese, extent.covers_whole_turns) {
            (Some(template), ..) => template.replace("{}", &turns),
            (None, true, true) => format!("[已删除第 {turns} 轮]"),
            (None, true, false) => {
                format!("[已删除第 {turns} 轮的 {}]", format_counts_in_chinese(extent))
            }
            (None, false, true) => format!("[{noun} {turns} deleted]"),
            (None, false, false) => format!("[{noun} {turns}: {} deleted]", format_counts(extent)),
        }
    }
}

/// Formats the counts of `extent`, as in `11 tool calls`, `1 message`, or both joined by `and`.
pub fn format_counts(extent: &TurnExtent) -> String {
    let format_count =
        |(count, noun)| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    list_nonzero_counts(extent, "tool call", "message")
        .map(format_count)
        .collect::<Vec<_>>()
        .join(" and ")
}

fn format_counts_in_chinese(extent: &TurnExtent) -> String {
    let format_count = |(count, noun)| format!("{count} {noun}");
    list_nonzero_counts(extent, "次工具调用", "条消息")
        .map(format_count)
        .collect::<Vec<_>>()
        .join("和 ")
}

fn list_nonzero_counts<'a>(
    extent: &TurnExtent,
    call_noun: &'a str,
    message_noun: &'a str,
) -> impl Iterator<Item = (usize, &'a str)> {
    // A tool result whose call is already hidden counts as a message.
    let message_count = extent.other_message_count.max(usize::from(extent.call_count == 0));
    [(extent.call_count, call_noun), (message_count, message_noun)]
        .into_iter()
        .filter(|&(count, _)| count > 0)
}

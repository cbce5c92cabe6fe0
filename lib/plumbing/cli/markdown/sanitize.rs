//! Turns the active content of a Markdown message into text: HTML, images, link definitions, and
//! links to anything but the web or an email address. Code is unchanged.

use std::ops::Range;

use pulldown_cmark::{Event, Options, Parser, Tag};

/// Returns `None` if escaping does not converge: it can change what is parsed as code.
pub(super) fn sanitize_markdown(mut text: String) -> Option<String> {
    for _ in 0..4 {
        let (mut escaped, mut offset) = (String::new(), 0);
        for code_range in list_code_ranges(&text) {
            append_escaped(&text[offset..code_range.start], &mut escaped);
            escaped += &text[code_range.clone()];
            offset = code_range.end;
        }
        append_escaped(&text[offset..], &mut escaped);
        if escaped == text {
            return Some(text);
        }
        text = escaped;
    }
    None
}

/// Returns the ranges that are code whether or not a renderer supports tables.
fn list_code_ranges(text: &str) -> Vec<Range<usize>> {
    // Renderers differ in what starts a table, and a cell boundary ends a code span.
    let is_delimiter_row = |line: &str| {
        line.contains(['|', ':'])
            && line.contains('-')
            && line.chars().all(|character| "|-:> \t".contains(character))
    };
    let may_have_table = text.lines().any(is_delimiter_row);
    let parse_ranges = |options| {
        let events = Parser::new_ext(text, options).into_offset_iter();
        let code_events = events.filter(|(event, range)| match event {
            Event::Code(_) => !may_have_table || !text[range.clone()].contains(['|', '\n']),
            _ => matches!(event, Event::Start(Tag::CodeBlock(_))),
        });
        code_events.map(|(_, range)| range).collect::<Vec<_>>()
    };
    let mut ranges = parse_ranges(Options::empty());
    if may_have_table {
        let table_ranges = parse_ranges(Options::ENABLE_TABLES);
        let get_bounds = |range: &Range<usize>| (range.start, range.end);
        ranges.retain(|range| {
            table_ranges.binary_search_by_key(&get_bounds(range), get_bounds).is_ok()
        });
    }
    ranges
}

fn append_escaped(text: &str, output: &mut String) {
    let is_safe_destination = |rest: &str| {
        ["(https://", "(http://", "(mailto:", "(#"].iter().any(|prefix| rest.starts_with(prefix))
    };
    for (offset, character) in text.char_indices() {
        match character {
            '<' => *output += "&lt;",
            '[' if output.ends_with('!') => *output += r"\[",
            ':' if output.ends_with(']') => *output += r"\:",
            '(' if output.ends_with(']') && !is_safe_destination(&text[offset..]) => {
                *output += r"\("
            }
            _ => output.push(character),
        }
    }
}

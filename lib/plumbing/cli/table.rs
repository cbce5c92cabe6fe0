//! Tables with aligned columns that fit the terminal width.

use std::{
    collections::{BTreeSet, HashSet},
    env, iter,
    ops::Bound::{Excluded, Unbounded},
};

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::format;
use crate::{home::Home, ops::RecordSource};

/// Columns of ids, which are shortened to unique prefixes but never truncated to fit.
const ID_COLUMNS: [&str; 3] = ["SESSION", "CHILD", "PARENT"];
const COLUMN_SEPARATOR: &str = "  ";

#[derive(Default)]
pub struct Table {
    headings: Vec<&'static str>,
    /// The first cell of each row is its session id.
    rows: Vec<Vec<String>>,
    homes: HashSet<Home>,
}

impl Table {
    pub fn add_row(&mut self, source: &RecordSource, cells: Vec<(&'static str, String)>) {
        let cells = iter::once(("SESSION", format::format_value(&source.session))).chain(cells);
        let (headings, row) = cells
            .map(|(name, cell)| (name, format::escape_single_line(&cell).into_owned()))
            .unzip();
        self.headings = headings;
        self.rows.push(row);
        if let Some(mut home) =
            source.home.as_ref().map(|directory| Home::from_directory(directory.into()))
        {
            home.sessions_root = source.root.as_ref().map_or(home.sessions_root, Into::into);
            self.homes.insert(home);
        }
    }

    /// Includes the SESSION column if `has_multiple_inputs` is set or the rows' sessions differ.
    pub fn format_lines(
        mut self,
        has_multiple_inputs: bool,
        list_ids: &dyn Fn(&Home) -> Vec<String>,
    ) -> Vec<String> {
        let Some(first_row) = self.rows.first() else { return Vec::new() };
        if self.headings[1] == "SESSION"
            || !has_multiple_inputs && self.rows.iter().all(|row| row[0] == first_row[0])
        {
            self.headings.remove(0);
            self.rows.iter_mut().for_each(|row| drop(row.remove(0)));
        }
        self.shorten_ids(list_ids);
        let is_numeric_column =
            |column: usize| self.rows.iter().all(|row| row[column].parse::<i64>().is_ok());
        let numeric_columns: Vec<_> = (0..self.headings.len()).map(is_numeric_column).collect();
        self.rows.insert(0, self.headings.iter().map(|&heading| heading.into()).collect());
        let widths = self.compute_column_widths(&numeric_columns);
        let format_row = |row: &Vec<String>| {
            let cells = row.iter().zip(&widths).zip(&numeric_columns).map(
                |((cell, &width), is_numeric)| {
                    let cell = truncate_cell(cell, width);
                    let padding = " ".repeat(width.saturating_sub(cell.width()));
                    if *is_numeric { padding + &cell } else { cell + &padding }
                },
            );
            cells.collect::<Vec<_>>().join(COLUMN_SEPARATOR).trim_end().to_owned()
        };
        self.rows.iter().map(format_row).collect()
    }

    /// Shrinks the last column to at least 24 cells, then the widest other text columns to at least
    /// 10, and then the last column to at least 10, until the table fits.
    fn compute_column_widths(&self, numeric_columns: &[bool]) -> Vec<usize> {
        let compute_content_width =
            |column: usize| self.rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
        let mut widths: Vec<_> = (0..self.headings.len()).map(compute_content_width).collect();
        let last_column = widths.len() - 1;
        let available_width =
            read_terminal_width().saturating_sub(COLUMN_SEPARATOR.len() * (widths.len() - 1));
        for last_min_width in [24, 10] {
            let get_min_width = |column: usize| match column {
                _ if numeric_columns[column] || ID_COLUMNS.contains(&self.headings[column]) => {
                    usize::MAX
                }
                _ if column == last_column => last_min_width,
                _ => 10,
            };
            let compute_overflow =
                |widths: &[usize]| widths.iter().sum::<usize>().saturating_sub(available_width);
            widths[last_column] -= compute_overflow(&widths)
                .min(widths[last_column].saturating_sub(get_min_width(last_column)));
            while compute_overflow(&widths) > 0
                && let Some(widest_column) = (0..last_column)
                    .filter(|&column| widths[column] > get_min_width(column))
                    .max_by_key(|&column| widths[column])
            {
                widths[widest_column] -= 1;
            }
        }
        widths
    }

    fn shorten_ids(&mut self, list_ids: &dyn Fn(&Home) -> Vec<String>) {
        let id_columns =
            (0..self.headings.len()).filter(|&column| ID_COLUMNS.contains(&self.headings[column]));
        let id_columns: Vec<_> = id_columns.collect();
        if id_columns.is_empty() {
            return;
        }
        let table_ids = self
            .rows
            .iter()
            .flat_map(|row| id_columns.iter().map(|&column| row[column].trim_start().to_owned()));
        let short_ids = ShortIds::from_ids(self.homes.iter().flat_map(list_ids).chain(table_ids));
        for row in &mut self.rows {
            for &column in &id_columns {
                let id = row[column].trim_start();
                row[column] = format!(
                    "{}{}",
                    &row[column][..row[column].len() - id.len()],
                    short_ids.shorten_id(id)
                );
            }
        }
    }
}

/// Shortens each id to its shortest unique prefix of at least 8 characters.
pub struct ShortIds(BTreeSet<String>);

impl ShortIds {
    /// A prefix resolves with or without `session-`, so it must be unique in both forms.
    pub fn from_ids(ids: impl Iterator<Item = String>) -> Self {
        let ids: BTreeSet<_> = ids.collect();
        let strip_id_prefix = |id: &String| match id.strip_prefix("session-") {
            Some(unprefixed_id) if !ids.contains(unprefixed_id) => unprefixed_id.into(),
            _ => id.clone(),
        };
        Self(ids.iter().map(strip_id_prefix).collect())
    }

    pub fn shorten_id<'a>(&self, id: &'a str) -> &'a str {
        let unprefixed_id =
            id.strip_prefix("session-").filter(|_| !self.0.contains(id)).unwrap_or(id);
        let previous_id = self.0.range::<str, _>((Unbounded, Excluded(unprefixed_id))).next_back();
        let next_id = self.0.range::<str, _>((Excluded(unprefixed_id), Unbounded)).next();
        let count_common_prefix = |other_id: &String| {
            other_id.chars().zip(unprefixed_id.chars()).take_while(|(a, b)| a == b).count()
        };
        let prefix_length = previous_id
            .into_iter()
            .chain(next_id)
            .map(count_common_prefix)
            .max()
            .map_or(8, |common_length| (common_length + 1).max(8));
        let end = unprefixed_id.char_indices().nth(prefix_length);
        end.map_or(unprefixed_id, |(offset, _)| &unprefixed_id[..offset])
    }
}

fn read_terminal_width() -> usize {
    let terminal_width =
        terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| width.0.into());
    terminal_width.or_else(|| env::var("COLUMNS").ok()?.parse().ok()).unwrap_or(80)
}

fn truncate_cell(cell: &str, max_width: usize) -> String {
    if cell.width() <= max_width {
        return cell.into();
    }
    let mut used_width = 0;
    let prefix = cell.chars().take_while(|character| {
        used_width += character.width().unwrap_or(0);
        used_width < max_width
    });
    prefix.chain(['…']).collect()
}

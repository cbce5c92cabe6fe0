//! Pure edit plans: the lines to append or replace. Nothing in this module modifies a log file.

pub mod catalog_rows;
pub mod change_cwd;
pub mod erase;
mod event_builders;
pub mod event_diff;
pub mod event_replacement;
pub mod hide;
pub mod meter;
pub mod placeholder;
pub mod repair;
pub mod restore;
pub mod selection;
pub mod squash;
pub mod tombstones;

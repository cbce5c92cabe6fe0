//! State derived from a log's events: the surface, the turns and the subagent catalog.

pub mod catalog;
pub mod deletions;
mod history;
pub mod id_prefix;
pub mod inbox;
pub mod replacement;
pub mod search;
pub mod secret_matcher;
pub mod squash_marker;
pub mod steps;
pub mod surface;
pub mod turn_list;
pub mod turns;

pub use history::{History, PriceRow};

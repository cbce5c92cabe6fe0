//! One module per user-facing operation. Operations return results and print nothing.

pub mod cat;
pub mod catalog;
pub mod check;
pub mod create_session;
pub mod delete_sessions;
pub mod delete_subagents;
mod edit_log;
pub mod erase;
pub(crate) mod follow;
pub mod grep;
pub mod hide;
mod import;
pub mod list_sessions;
pub(crate) mod log_input;
pub mod move_sessions;
pub mod pack;
pub mod purge;
mod read_log;
mod repair;
pub mod restore;
pub mod retire;
mod session_locking;
pub mod setup;
pub mod squash;
pub mod steps;
pub mod trace;
mod trash_selection;
pub mod turns;
pub mod write_log;

pub use edit_log::{EditOutcome, EditTarget, OutcomeCallback};
pub use read_log::{LogView, ReadPlan, RecordSource};
pub use trash_selection::{SessionSelection, TrashSelection};

pub use crate::{
    edits::{placeholder::Placeholder, selection::Selection},
    events::text_fields::TextRole,
    home::{Home, Session, trash::TrashCategory},
    model::{
        search::Matcher,
        turn_list::{self, TurnList},
        turns::Visibility,
    },
    transaction::TransactionRunner,
};

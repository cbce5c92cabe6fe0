//! Reading, checking and editing DeepSeek Harness session logs.
//!
//! Each module is a layer that imports only from those before it: `codec`, `events`,
//! `model`, `validation`, `edits`, `fs`, `home`, `transaction`, `ops`, `cli`.
//! The executables are the interface; this library is not a stable one.

pub mod cli;
mod codec;
mod edits;
pub mod error;
mod events;
mod fs;
mod home;
mod limits;
mod model;
pub mod ops;
mod transaction;
mod validation;

/// Internals that the tests call directly, because no command exposes them.
pub mod parts {
    pub use crate::{
        codec::{Span, chunks::Source, frames, json, lines::Line},
        events::{Event, ParseDepth, reader},
        fs::lock::{HeldLocks, Lock, try_acquire},
        home::{path_encoding, session::find_newest_generation},
        model::turn_list::{TurnList, format_ranges},
        validation::Checker,
    };
}

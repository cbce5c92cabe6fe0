//! End-to-end tests of the commands, on logs from the test builder.

mod catalog;
mod commit;
mod compatibility;
mod disk;
mod erase;
mod faults;
mod fsck;
mod grep;
mod home_layout;
mod home_registry;
#[cfg(unix)]
mod host;
mod limits;
mod listing;
mod manual;
mod newer_dsh;
mod operation_log;
mod parsers;
mod processes;
mod readers;
mod recovery;
mod repairs;
mod restore;
mod session_management;
mod sessions;
mod setup;
mod squash;
mod steps;
mod subagents;
#[path = "../support/mod.rs"]
mod support;
mod tombstone;
mod transactions;
mod trash_copies;
mod write_log;

//! Helpers shared by the CLI tests, the conformance suite and the benchmark. Each uses a subset.
#![allow(dead_code, unused_imports)]

mod builder;
pub mod corrupt_logs;
pub mod crash_injection;
pub mod fault_injection;
mod home;
pub mod home_repair;
pub mod operation_model;
pub mod random_edits;
pub mod reported_logs;
pub mod sample;

pub use builder::{LONE_SURROGATE, Session, encode_frame, split_frames};
pub use home::{CommandResult, Home, get_executable_path, get_field_values, strip_run_fields};

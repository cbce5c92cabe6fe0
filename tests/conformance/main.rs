//! Conformance tests against the real DSH: `cargo test --test conformance -- --ignored`.
//!
//! It needs Linux and Python 3.10, and installs DSH from PyPI on first use.

mod dsh;
mod edits;
mod erase;
mod faults;
mod mutants;
mod registry_mutants;
mod repairs;
mod skill;
#[path = "../support/mod.rs"]
mod support;

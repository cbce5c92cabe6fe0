//! Frames, lines and JSON syntax. This layer does not depend on events.

pub mod chunks;
mod frame_splitter;
pub mod frames;
pub mod json;
mod layout;
mod line_buffer;
pub mod lines;
pub mod parallel;
pub mod progress;
pub mod recompress;
pub mod recovery;
pub mod rewrite;
pub mod span_reader;
pub mod splices;
pub mod tail;
pub mod writer;

pub use layout::{Layout, LogOffset, Span, TailState};

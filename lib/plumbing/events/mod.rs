//! Parses individual lines as headers and events.

mod event;
mod header;
mod kind;
pub mod message;
pub mod reader;
pub mod releases;
pub mod text_fields;
pub mod token_estimate;

pub use event::{Event, LineFilter, ParseDepth, ParsedLine, SurfaceOp};
pub use header::{Header, NEWEST_VERSION};
pub use kind::{
    INERT_EVENT_TYPE, Kind, RESTORED_EVENT_TYPE, RETIRED_EVENT_TYPE, RETIRED_MEMBER_EVENT_TYPE,
    Role, SQUASH_EVENT_TYPE,
};

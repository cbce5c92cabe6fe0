//! The event types of DSH 0.2.1, of older formats, and of dsh-plumbing.
//! The types that later releases added are in [`super::releases`].

pub const RETIRED_EVENT_TYPE: &str = "subagent-delete/retired";
pub const RETIRED_MEMBER_EVENT_TYPE: &str = "dsh-plumbing/retired-member";
/// Replaces an event that a repair removed.
pub const INERT_EVENT_TYPE: &str = "dsh-plumbing/inert";
/// The first event of a squashed log.
pub const SQUASH_EVENT_TYPE: &str = "dsh-plumbing/squashed";
pub const RESTORED_EVENT_TYPE: &str = "dsh-plumbing/restored";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl Role {
    pub fn get_event_type(self) -> &'static str {
        match self {
            Self::System => "system/message",
            Self::Developer => "developer/message",
            Self::User => "user/message",
            Self::Assistant => "assistant/message",
            Self::Tool => "tool/result",
        }
    }

    pub fn get_name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// One of the five types that make up the surface.
    Message(Role),
    TurnStart,
    TurnEnd,
    StepStart,
    StepEnd,
    Attempt,
    /// Before v2: one chunk of the model's stream, or a packed line of several.
    Chunk,
    ToolCall,
    DispatchStart,
    Dispatch,
    RequestHeader,
    RequestContext,
    Retry,
    RetryStarted,
    CommandRun,
    CommandDone,
    CompactionStart,
    CompactionSummary,
    CompactionEnd,
    Prune,
    ImageOffload,
    Title,
    TitleRequest,
    EndSeed,
    Inbox,
    Delivery,
    Catalog,
    Descriptor,
    TeamMember,
    TeamMessage,
    Todos,
    WorkingDirectory,
    PlanMode,
    /// The permission preset, sandbox mode or approval policy.
    Setting,
    /// Known to DSH, but needs no special handling here.
    Other,
    Retired,
    RetiredMember,
    Restored,
    SquashMarker,
    Unknown,
}

impl Kind {
    /// Returns the kind of `event_type` in a log of format `version`.
    pub fn from_event_type(event_type: &[u8], version: u64) -> Self {
        match event_type {
            b"system/message" => Self::Message(Role::System),
            b"developer/message" => Self::Message(Role::Developer),
            b"user/message" => Self::Message(Role::User),
            b"assistant/message" => Self::Message(Role::Assistant),
            b"tool/result" => Self::Message(Role::Tool),
            b"turn/start" => Self::TurnStart,
            b"turn/end" => Self::TurnEnd,
            b"step/start" => Self::StepStart,
            b"step/end" => Self::StepEnd,
            b"assistant/attempt" => Self::Attempt,
            b"tool/call" => Self::ToolCall,
            b"tool/ptc-dispatch-start" => Self::DispatchStart,
            b"tool/ptc-dispatch" => Self::Dispatch,
            b"request/header" => Self::RequestHeader,
            b"request/context" => Self::RequestContext,
            b"llm/retry" => Self::Retry,
            b"llm/retry-started" => Self::RetryStarted,
            b"command/run" => Self::CommandRun,
            b"command/done" => Self::CommandDone,
            b"compaction/start" => Self::CompactionStart,
            b"compaction/summary" => Self::CompactionSummary,
            b"compaction/end" => Self::CompactionEnd,
            b"compaction/prune" => Self::Prune,
            b"image/offload" => Self::ImageOffload,
            b"session/title" => Self::Title,
            b"session/title-llm-request" => Self::TitleRequest,
            b"session/end-seed" => Self::EndSeed,
            b"agent/inbox/spliced" => Self::Inbox,
            b"session-log-deepseek/delivery-accepted" => Self::Delivery,
            b"subagent/catalog" => Self::Catalog,
            b"subagent/descriptor" => Self::Descriptor,
            b"team/member" => Self::TeamMember,
            b"team/message/queued" => Self::TeamMessage,
            b"todo/write" => Self::Todos,
            b"working-directory/change" => Self::WorkingDirectory,
            b"plan/mode" => Self::PlanMode,
            b"permission/preset" | b"sandbox/mode" | b"approval/policy" => Self::Setting,
            b"agent-preset/selected"
            | b"approval/asked"
            | b"approval/decided"
            | b"deliverables/presented"
            | b"feedback/message-delete"
            | b"feedback/message-put"
            | b"feedback/record"
            | b"goal/change"
            | b"hook/invoked"
            | b"hook/result"
            | b"job/registered"
            | b"job/settled"
            | b"model/selection"
            | b"schedule/change"
            | b"subagent/model-selection-policy"
            | b"team/message/delivered"
            | b"team/task"
            | b"tool-workflow/agent-end"
            | b"tool-workflow/agent-start"
            | b"tool-workflow/run-end"
            | b"tool-workflow/run-start"
            | b"web/deepseek-search-llm-request"
            | b"workspace/changes" => Self::Other,
            _ => Self::from_legacy_type(event_type, version)
                .or_else(|| super::releases::find_added_kind(event_type).filter(|_| version >= 4))
                .unwrap_or_else(|| Self::from_plugin_type(event_type)),
        }
    }

    fn from_legacy_type(event_type: &[u8], version: u64) -> Option<Self> {
        Some(match (event_type, version) {
            (b"steering/message", 0) => Self::Message(Role::User),
            (b"compact/start", 0) => Self::CompactionStart,
            (b"compact/summary", 0) => Self::CompactionSummary,
            (b"compact/end", 0) => Self::CompactionEnd,
            (b"compact/prune", 0) => Self::Prune,
            (b"assistant/chunk" | b"text-chunks", ..2) => Self::Chunk,
            (b"reasoning-chunks" | b"tool-call-chunks", ..2) => Self::Chunk,
            (b"tool/code-dispatch-start", ..3) => Self::DispatchStart,
            (b"tool/code-dispatch", ..3) => Self::Dispatch,
            _ => return None,
        })
    }

    /// Matches dsh-plumbing's types, ignoring the `plugin:` prefixes that DSH's migration adds.
    fn from_plugin_type(mut event_type: &[u8]) -> Self {
        while let Some(unprefixed) = event_type.strip_prefix(b"plugin:") {
            event_type = unprefixed;
        }
        match str::from_utf8(event_type) {
            Ok(RETIRED_EVENT_TYPE) => Self::Retired,
            Ok(RETIRED_MEMBER_EVENT_TYPE) => Self::RetiredMember,
            Ok(RESTORED_EVENT_TYPE) => Self::Restored,
            Ok(SQUASH_EVENT_TYPE) => Self::SquashMarker,
            _ => Self::Unknown,
        }
    }

    pub fn is_known_to_dsh(self) -> bool {
        !matches!(
            self,
            Self::Retired
                | Self::RetiredMember
                | Self::Restored
                | Self::SquashMarker
                | Self::Unknown
        )
    }
}

//! Validation findings. The codes are a stable interface, documented in dsh-fsck(1).

use serde::Serialize;

use crate::codec::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    Unreadable,
    FutureVersion,
    OverLimit,
    BadHeader,
    HeaderFrame,
    BadFrame,
    ZeroTail,
    NoFinalNewline,
    TornTail,
    BadLine,
    BadEnvelope,
    SeqGap,
    DroppedRows,
    UnknownType,
    UnknownSchema,
    RequiresNewerDsh,
    BadMigration,
    BadMessage,
    BadRequest,
    BadSurface,
    BadTombstone,
    BadLifecycle,
    BadToolCall,
    BadDispatch,
    BadRetry,
    BadCommand,
    BadCompaction,
    BadTitle,
    BadDelivery,
    BadSeed,
    BadCatalog,
    BadInbox,
    BadProjection,
    SplitCall,
    EmptyMessage,
    EmptyReply,
    LoneSurrogate,
    SpecialToken,
    BadAttachment,
    NoSystemHead,
    MissingReason,
    QueuedInput,
    MissingPreset,
    OverdrawnMeter,
    BadStream,
    Failing,
    MissingCwd,
    SqliteBacked,
    Misplaced,
    Stray,
    DuplicateLog,
    BadRegistry,
    NotInWorkspace,
    StaleRow,
    Orphan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// The newest known DSH rejects the log, or a file that the session needs.
    Error,
    Warning,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// The earliest DSH release that supports the log.
    #[serde(rename = "minVersion", skip_serializing_if = "Option::is_none")]
    pub min_version: Option<&'static str>,
    pub repairable: bool,
    /// What to know before running the command in `suggestion`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    /// The suggested remedy: a command line, if there is one.
    #[serde(rename = "next", skip_serializing_if = "Option::is_none")]
    pub suggestion: Option<String>,
    /// The event type or preset that the suggested command takes.
    #[serde(skip)]
    pub argument: Option<String>,
    /// The byte range of the offending line.
    #[serde(skip)]
    pub span: Option<Span>,
    /// Whether a later DSH may accept what this finding reports, so that it is not damage.
    #[serde(skip)]
    pub is_unknown: bool,
    /// Whether an unknown event changes the surface, which therefore cannot be computed.
    #[serde(skip)]
    pub obscures_surface: bool,
    /// Whether the next turn would fail or corrupt the log, even if DSH loads it.
    #[serde(skip)]
    pub blocks_next_turn: bool,
}

impl Finding {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        use Code::*;
        let severity = match code {
            BadStream | Failing | MissingCwd | RequiresNewerDsh => Severity::Warning,
            TornTail | DroppedRows | SplitCall | EmptyMessage | LoneSurrogate => Severity::Warning,
            SqliteBacked | OverdrawnMeter | StaleRow | Orphan => Severity::Warning,
            DuplicateLog | NotInWorkspace => Severity::Warning,
            EmptyReply | SpecialToken | NoSystemHead | MissingReason => Severity::Warning,
            QueuedInput | MissingPreset => Severity::Warning,
            _ => Severity::Error,
        };
        let message = message.into();
        let (seq, line, offset, suggestion, span) = Default::default();
        Self {
            code,
            severity,
            message,
            seq,
            line,
            offset,
            min_version: None,
            repairable: false,
            hint: None,
            argument: None,
            suggestion,
            span,
            is_unknown: code == UnknownSchema,
            obscures_surface: false,
            blocks_next_turn: matches!(
                code,
                SplitCall | BadAttachment | NoSystemHead | MissingPreset | MissingCwd
            ),
        }
    }

    /// Whether no DSH release would load the log completely.
    pub fn is_damage(&self) -> bool {
        self.is_error() && !self.is_unknown || self.code == Code::DroppedRows
    }

    /// Whether the log's events or its surface cannot be determined, so that no edit can be planned.
    pub fn blocks_edits(&self) -> bool {
        use Code::*;
        self.obscures_surface
            || matches!(
                self.code,
                BadHeader | BadSeed | HeaderFrame | BadFrame | ZeroTail | NoFinalNewline
            )
            || matches!(self.code, BadLine | BadEnvelope | SeqGap | DroppedRows)
            || matches!(self.code, BadMigration | BadSurface | BadTombstone)
    }

    /// Whether it prevents DSH from resuming the session with its complete conversation.
    pub fn prevents_resume(&self) -> bool {
        self.is_error() || matches!(self.code, Code::DroppedRows | Code::BadStream)
    }

    /// Whether the session cannot be opened and continued.
    pub fn prevents_next_turn(&self) -> bool {
        self.prevents_resume() || self.blocks_next_turn
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

/// The result of one rule. The error describes the violation.
pub type RuleResult = Result<(), String>;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let is_satisfied: bool = $condition;
        if !is_satisfied {
            return Err(format!($($message)+));
        }
    };
}
pub(super) use require;

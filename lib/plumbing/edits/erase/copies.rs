//! Decides which events belong to the target messages: those of their turns and steps, the command
//! that opened a turn, and later events that refer to its jobs or copy its text.

mod fingerprints;
mod index;
mod started_objects;

use fingerprints::hash_text;
use foldhash::HashSet;
pub use index::CopyIndex;
pub use started_objects::StartedObjects;

use super::redact_strings::{collapse_blocks, redact_event, redact_scalar, redact_strings};
use crate::{
    codec::{
        Span,
        json::{Document, Json, Patch},
    },
    events::{
        Event, Kind, Role, message,
        text_fields::structure::{self, Scalar, ScalarClass},
    },
    model::secret_matcher::REDACTION_MARKER,
};

/// Event types that repeat the whole state of an object. DSH requires unchanged fields to be equal.
const SNAPSHOT_TYPES: &[&[u8]] = &[b"goal/change", b"team/task", b"team/member"];
/// A shorter id can be reused for another object, or occur in text by chance.
const MIN_UNIQUE_ID_BYTES: usize = 8;
const UUID_BYTES: usize = 36;
/// Above this count, one search for each id is slower than one lookup for each token.
const MAX_SEARCHED_ID_COUNT: usize = 32;

type IdSet = HashSet<Vec<u8>>;

fn contains_id(ids: &IdSet, id: Json) -> bool {
    ids.contains(&*id.get_string_bytes())
}

fn insert_id(ids: &mut IdSet, id: Json) {
    ids.extend(id.is_non_empty_string().then(|| id.get_string_bytes().into_owned()));
}

fn get_turn_and_step(event: &Event) -> [Option<u64>; 2] {
    ["turn", "step"].map(|key| event.data.get(key).as_u64())
}

fn has_scalar(root: Json, kind: Kind, predicate: impl Fn(&Scalar) -> bool) -> bool {
    let mut is_found = false;
    structure::visit_scalars(root, kind, &mut |scalar| is_found = is_found || predicate(scalar));
    is_found
}

/// An event of a slash command, and its redaction in case the command opens a target turn.
pub(super) struct CommandEvent {
    pub span: Span,
    pub document: Document,
    pub patch: Patch,
}

/// Follows references from the redacted events to later ones, in one pass over the log.
pub(super) struct CopyTracker<'a> {
    index: &'a CopyIndex,
    in_redacted_turn: bool,
    in_redacted_step: bool,
    /// Whether the reply of the redacted step has been seen, so that its tools are running.
    is_after_redacted_reply: bool,
    /// The seqs of the redacted events that are not targets.
    copy_seqs: HashSet<u64>,
    /// The ids of the jobs, workflows, commands, goals and records that redacted events created.
    linked_ids: IdSet,
    pub started_objects: StartedObjects,
    /// The subagents that redacted events started, until their first report.
    child_ids: IdSet,
    /// The pending calls that query a job or schedule of `started_objects`.
    job_query_ids: IdSet,

    /// The run and done events of the latest command.
    command_events: Vec<CommandEvent>,
    command_opens_target: bool,
}

impl<'a> CopyTracker<'a> {
    pub fn new(index: &'a CopyIndex) -> Self {
        let (copy_seqs, command_events) = Default::default();
        let [linked_ids, job_query_ids] = Default::default();
        let started_objects = index.origin_objects.clone().unwrap_or_default();
        let child_ids =
            started_objects.child_ids.iter().map(|id| id.clone().into_bytes()).collect();
        Self {
            index,
            in_redacted_turn: false,
            in_redacted_step: false,
            is_after_redacted_reply: false,
            copy_seqs,
            linked_ids,
            started_objects,
            child_ids,
            job_query_ids,
            command_events,
            command_opens_target: false,
        }
    }

    /// Returns the redaction of `event`, which is empty if it is unrelated to the targets.
    pub fn plan_redaction(&mut self, event: &Event) -> Patch {
        let (index, data, mut patch) = (self.index, event.data, Patch::default());
        if event.kind == Kind::Inbox {
            self.redact_queued_messages(event, &mut patch);
        } else if index.tombstone_seqs.contains(&event.seq) {
            let message = event.get_message();
            let quotes_target = index.quotes_target(message.get("content"), event.kind);
            redact_strings(
                if quotes_target { message } else { message.get("source") },
                event.kind,
                &mut patch,
            );
        } else if SNAPSHOT_TYPES.contains(&&*event.event_type) || event.kind == Kind::RetiredMember
        {
            self.redact_snapshot(event, &mut patch);
        } else if self.is_copy(event) {
            redact_event(event, index.offloaded_seqs.contains(&event.seq), &mut patch);
            if index.seqs.contains(&event.seq) {
                patch.set_member(data, "erased", "true");
            }
            self.record_links(event);
        } else if matches!(event.kind, Kind::CommandRun | Kind::CommandDone) {
            self.buffer_command_event(event);
        }
        self.update_position(event);
        patch
    }

    /// Returns the buffered events of the latest command, once it is known to open a target turn.
    pub fn take_opening_command_events(&mut self) -> Vec<CommandEvent> {
        if !std::mem::take(&mut self.command_opens_target) {
            return Vec::new();
        }
        for command in &self.command_events {
            insert_id(
                &mut self.linked_ids,
                command.document.get_root().get_path(&["data", "commandId"]),
            );
        }
        std::mem::take(&mut self.command_events)
    }

    fn buffer_command_event(&mut self, event: &Event) {
        if event.kind == Kind::CommandRun {
            self.command_events.clear();
        } else if !self.is_command_running() {
            return;
        }
        if let Ok(document) = Document::parse(event.line.bytes) {
            let mut patch = Patch::default();
            redact_strings(document.get_root().get("data"), event.kind, &mut patch);
            self.command_events.push(CommandEvent { span: event.line.span, document, patch });
        }
    }

    fn is_command_running(&self) -> bool {
        self.command_events.len() == 1
    }

    /// Whether the arguments of the latest command occur in `message`.
    fn is_from_command(&self, message: Json) -> bool {
        self.command_events.first().is_some_and(|command| {
            let arguments =
                command.document.get_root().get_path(&["data", "args"]).get_string_bytes();
            let mut texts =
                message::iter_blocks(message).map(|block| block.get("text").get_string_bytes());
            !arguments.trim_ascii().is_empty()
                && texts.any(|text| memchr::memmem::find(&text, arguments.trim_ascii()).is_some())
        })
    }

    fn update_position(&mut self, event: &Event) {
        let (index, data) = (self.index, event.data);
        match event.kind {
            Kind::TurnStart => {
                let turn = data.get("turn").as_u64();
                self.in_redacted_turn =
                    turn.is_some_and(|turn| index.fully_redacted_turns.contains(&turn));
            }
            Kind::StepStart => {
                self.in_redacted_step = index.steps.contains(&get_turn_and_step(event))
            }
            Kind::Message(Role::Assistant) => self.is_after_redacted_reply = self.in_redacted_step,
            Kind::StepEnd | Kind::TurnEnd => {
                (self.in_redacted_step, self.is_after_redacted_reply) = (false, false);
                self.in_redacted_turn &= event.kind == Kind::StepEnd;
                self.job_query_ids.clear();
            }
            Kind::ToolCall if self.mentions_job(data.get("arguments")) => {
                insert_id(&mut self.job_query_ids, data.get("callId"))
            }
            Kind::Message(Role::User) => {
                let source = event.get_message().get("source");
                if source.get("kind").equals_str("subagent-settled") {
                    self.child_ids.remove(&*source.get("senderSessionId").get_string_bytes());
                }
            }
            _ => {}
        }
    }

    fn is_redacted_seq(&self, seq: Json) -> bool {
        seq.as_u64()
            .is_some_and(|seq| self.index.seqs.contains(&seq) || self.copy_seqs.contains(&seq))
    }

    fn is_copy(&self, event: &Event) -> bool {
        use Kind::*;
        let (index, data) = (self.index, event.data);
        let cites_redacted = |seqs: Json| seqs.iter_items().any(|seq| self.is_redacted_seq(seq));
        let is_in_scope = self.in_redacted_turn || self.is_after_redacted_reply;
        match event.kind {
            Message(_) if index.seqs.contains(&event.seq) => true,
            Message(Role::User) => {
                !has_replace_op(event) && self.is_notice_of_target(event.get_message())
            }
            // A pruned copy must equal its original in everything but the content.
            Message(Role::Tool) if has_replace_op(event) => {
                cites_redacted(event.json.get("sourceEventSeqs"))
            }
            Message(Role::Tool) => {
                contains_id(&self.job_query_ids, message::get_call_id(event.get_message()))
                    || self.mentions_job(message::get_body(event.get_message()).get("content"))
            }
            Message(_) => false,
            kind if structure::is_configuration(kind, &event.event_type) => false,
            Descriptor if index.includes_descriptor => true,
            Title | TitleRequest => {
                self.in_redacted_turn && index.origin_objects.is_some()
                    || cites_redacted(data.get("messageSeqs"))
                    || self.is_fork_title(data.get("title"))
            }
            CompactionSummary => contains_id(&index.ids, data.get("compactionId")),
            Restored => cites_redacted(data.get_path(&["event", "sourceEventSeqs"])),
            Attempt | Retry | ToolCall | DispatchStart | Dispatch => {
                is_in_scope || self.in_redacted_step
            }
            Unknown => is_in_scope || self.has_link(event) || index.quotes_target(data, Unknown),
            _ => is_in_scope || self.has_link(event),
        }
    }

    /// Whether `event` has the id of a redacted object or, if its type is unknown, a redacted seq.
    fn has_link(&self, event: &Event) -> bool {
        has_scalar(event.data, event.kind, |&Scalar { value, class, member: (key, _), .. }| {
            let key = key.get_string_bytes();
            let is_seq_key =
                [&b"seq"[..], b"Seq", b"Seqs"].iter().any(|suffix| key.ends_with(suffix));
            let is_id_key = *key == *b"id" || key.ends_with(b"Id") || key.ends_with(b"Ids");
            matches!(class, ScalarClass::Structure)
                && (is_id_key
                    && (contains_id(&self.index.ids, value)
                        || contains_id(&self.linked_ids, value))
                    || is_seq_key && event.kind == Kind::Unknown && self.is_redacted_seq(value))
        })
    }

    fn record_links(&mut self, event: &Event) {
        let data = event.data;
        self.copy_seqs.extend((!self.index.seqs.contains(&event.seq)).then_some(event.seq));
        self.started_objects.record_event(event);
        let id_keys: &[&str] = match (event.kind, &*event.event_type) {
            (Kind::Catalog | Kind::Retired, _) => {
                return insert_id(&mut self.child_ids, data.get("childId"));
            }
            // In a squashed log, only the result of the call names the subagent that it started.
            (Kind::Message(Role::Tool), _) if self.index.origin_objects.is_some() => {
                let tokens =
                    event.line.bytes.split(|byte| !byte.is_ascii_hexdigit() && *byte != b'-');
                return self
                    .child_ids
                    .extend(tokens.filter(|token| token.len() == UUID_BYTES).map(Vec::from));
            }
            (Kind::CommandRun, _) => &["commandId"],
            (Kind::Unknown, _) => &["id", "requestId"],
            (_, b"tool-workflow/run-start") => &["runId"],
            (_, b"job/registered") => &["jobId"],
            _ => &[],
        };
        let ids = id_keys.iter().map(|key| data.get(key));
        ids.filter(|id| {
            event.kind != Kind::Unknown || id.get_string_bytes().len() >= MIN_UNIQUE_ID_BYTES
        })
        .for_each(|id| insert_id(&mut self.linked_ids, id));
    }

    /// Whether `root` has the id of a job or schedule that a redacted event started.
    fn mentions_job(&self, root: Json) -> bool {
        let StartedObjects { job_ids, schedule_ids, .. } = &self.started_objects;
        let is_separator = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"-_".contains(byte);
        let is_started_id = |token: &[u8]| {
            token.len() >= MIN_UNIQUE_ID_BYTES
                && str::from_utf8(token)
                    .is_ok_and(|token| job_ids.contains(token) || schedule_ids.contains(token))
        };
        // Most values contain no id, and a search of the raw bytes is faster than splitting them.
        let mut ids = job_ids.iter().chain(schedule_ids);
        let may_match = job_ids.len() + schedule_ids.len() > MAX_SEARCHED_ID_COUNT
            || ids.any(|id| memchr::memmem::find(root.get_raw_bytes(), id.as_bytes()).is_some());
        may_match
            && has_scalar(root, Kind::Other, |scalar| {
                scalar.value.get_string_bytes().split(is_separator).any(is_started_id)
            })
    }

    /// Whether DSH generated `message` for a job, goal or subagent that a redacted event started.
    fn is_notice_of_target(&self, message: Json) -> bool {
        let source = message.get("source");
        contains_id(&self.linked_ids, source.get("goalId"))
            || contains_id(&self.child_ids, source.get("senderSessionId"))
            || !source.get("kind").equals_str("user") && self.mentions_job(message)
    }

    /// Whether `title` is a redacted title, alone or followed by a fork's number, as in `TITLE (1)`.
    fn is_fork_title(&self, title: Json) -> bool {
        let title = title.get_text().unwrap_or_default();
        let without_number =
            title.trim_suffix(')').trim_end_matches(|character: char| character.is_ascii_digit());
        let stem = without_number.strip_suffix(" (").filter(|stem| !stem.is_empty());
        self.started_objects
            .titles
            .iter()
            .chain(&self.index.erased_titles)
            .filter(|old_title| *old_title != REDACTION_MARKER.as_bytes())
            .any(|old_title| {
                old_title == title.as_bytes()
                    || stem.is_some_and(|stem| old_title.starts_with(stem.as_bytes()))
            })
    }

    /// Input that is queued during a redacted turn belongs to a later turn, so each message is
    /// matched separately.
    fn redact_queued_messages(&mut self, event: &Event, patch: &mut Patch) {
        for message in event.data.get("inserted").iter_items() {
            let is_target = contains_id(&self.index.ids, message.get("id"));
            if is_target || self.is_notice_of_target(message) {
                redact_strings(message, event.kind, patch);
                collapse_blocks(message.get("content"), false, patch);
            }
            self.command_opens_target |=
                is_target && (self.is_command_running() || self.is_from_command(message));
        }
    }

    /// Redacts each text that a redacted event introduced, in every snapshot that repeats it.
    fn redact_snapshot(&mut self, event: &Event, patch: &mut Patch) {
        let goal = event.data.get("goal");
        self.command_opens_target |=
            self.is_command_running() && contains_id(&self.index.started_goal_ids, goal.get("id"));
        let is_in_scope =
            self.in_redacted_turn || self.is_after_redacted_reply || self.command_opens_target;
        let object_id = goal.or(event.data.get("task")).or(event.data.get("member")).get("id");
        structure::visit_scalars(event.data, event.kind, &mut |scalar| {
            if !matches!(scalar.class, ScalarClass::Text | ScalarClass::AgentName(_)) {
                return;
            }
            let hash =
                hash_text(&[object_id.get_raw_bytes(), scalar.value.get_raw_bytes()].concat());
            let is_redacted =
                *self.started_objects.snapshot_texts.entry(hash).or_insert(is_in_scope);
            if is_redacted {
                redact_scalar(scalar, patch);
            }
            // The prompt of each round quotes the goal's current objective.
            match scalar.member.0.equals_str("objective") {
                true if is_redacted => insert_id(&mut self.linked_ids, object_id),
                true => _ = self.linked_ids.remove(&*object_id.get_string_bytes()),
                false => {}
            }
        });
    }
}

fn has_replace_op(event: &Event) -> bool {
    !event.is_conversation_event()
}

//! The state that results from applying a log's events in order.
//!
//! [`History`] accepts any event. [`crate::validation`] determines whether DSH would.

use std::collections::HashSet;

use foldhash::HashMap;
use memchr::memmem::find;

use super::{
    catalog::Catalog,
    replacement::{Replacement, ReplacementKind},
    surface::{
        Link, Node, NodeId, Origin, Surface,
        context::{RequestState, Usage},
    },
    turns::{Turns, Visibility},
};
use crate::{
    codec::{Span, json::Json},
    error::Result,
    events::{
        Event, Header, Kind, ParsedLine, Role, SurfaceOp, message, reader::Fold, token_estimate,
    },
};

pub struct History {
    pub header: Header,
    pub surface: Surface,
    pub turns: Turns,
    /// Tool calls that have no result yet, keyed by call id.
    pub pending_calls: HashMap<Vec<u8>, PendingCall>,
    pub catalog: Catalog,
    pub title: Option<String>,
    /// The seqs of the prompts from which any title was generated.
    title_source_seqs: Vec<u64>,
    /// Whether any prompt contains a Han character.
    pub has_chinese_prompt: bool,
    /// The seq and span of the latest reply with provider-reported usage: the meter's baseline.
    pub last_usage: Option<(u64, Span)>,
    pub(super) request_state: RequestState,
    /// Set if the most recent event was a price row.
    pub pending_price_row: Option<PriceRow>,
    /// Maps the seq of each restored tombstone to the seqs that it covered.
    pub restored_tombstones: HashMap<u64, Vec<u64>>,
    /// The seqs of the messages that have an offloaded image.
    pub offloaded_seqs: HashSet<u64>,
    pub next_seq: u64,
}

pub struct PendingCall {
    pub message: NodeId,
    pub started: bool,
    /// Raw JSON. The `tool/call` event must repeat `name` and `arguments`.
    pub name: Vec<u8>,
    pub arguments: Vec<u8>,
}

/// A prune or summary event's count of the tokens that the next event removes from the surface.
#[derive(Clone, Copy)]
pub struct PriceRow {
    pub op: Option<SurfaceOp>,
    pub tokens: Option<i64>,
    pub span: Span,
    /// Whether the row is a `compaction/prune`, which carries no other data.
    pub is_prune: bool,
}

impl Fold for History {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        if let ParsedLine::Event(event) = parsed_line {
            self.apply_event(event);
        }
        Ok(())
    }
}

impl History {
    pub fn new(header: Header) -> Self {
        Self {
            catalog: Catalog::new(header.clone()),
            header,
            surface: Surface::default(),
            turns: Turns::default(),
            pending_calls: HashMap::default(),
            title: None,
            pending_price_row: None,
            restored_tombstones: HashMap::default(),
            title_source_seqs: Vec::new(),
            has_chinese_prompt: false,
            last_usage: None,
            request_state: RequestState::default(),
            offloaded_seqs: HashSet::new(),
            next_seq: 0,
        }
    }

    /// [`Self::new`] with the signature that readers require of a fold constructor.
    pub fn start_fold(header: Header) -> Result<Self> {
        Ok(Self::new(header))
    }

    pub fn apply_event(&mut self, event: &Event) {
        let (data, price_row) = (event.data, self.pending_price_row.take());
        self.next_seq = event.next_seq;
        match event.kind {
            Kind::Message(role) => {
                if role == Role::Assistant {
                    self.record_usage(event);
                }
                self.add_message(event, role, price_row);
            }
            Kind::Attempt => self.record_usage(event),
            Kind::RequestContext | Kind::RequestHeader => self.request_state.apply_event(event),
            Kind::TurnStart | Kind::TurnEnd => {
                self.pending_calls.clear();
                self.turns.apply_event(event);
            }
            Kind::ToolCall => {
                if let Some(call) =
                    self.pending_calls.get_mut(&*data.get("callId").get_string_bytes())
                {
                    call.started = true;
                }
            }
            Kind::Prune | Kind::CompactionSummary => {
                let get_bound = |key| data.get("shadowedRange").get(key).as_u64();
                let range = get_bound("start").zip(get_bound("end"));
                self.pending_price_row = Some(PriceRow {
                    op: range.map(|(start, end)| SurfaceOp::Replace { start, end }),
                    tokens: data.get("shadowedTokenCount").coerce_to_integer(),
                    span: event.line.span,
                    is_prune: event.kind == Kind::Prune,
                });
            }
            Kind::Restored => {
                let covered = data.get("event").get("sourceEventSeqs").iter_items();
                self.restored_tombstones
                    .insert(event.seq, covered.filter_map(Json::as_u64).collect());
            }
            Kind::ImageOffload => {
                let targets = data.get("targets").iter_items();
                self.offloaded_seqs.extend(targets.filter_map(|target| target.get("seq").as_u64()));
            }
            Kind::Title => {
                self.title = data.get("title").get_string();
                self.title_source_seqs
                    .extend(data.get("messageSeqs").iter_items().filter_map(Json::as_u64));
            }
            _ => self.catalog.apply_event(event),
        }
    }

    fn record_usage(&mut self, event: &Event) {
        if let Some(usage) = Usage::find_metered(event) {
            (self.last_usage, self.request_state.usage) =
                (Some((event.seq, event.line.span)), usage);
        }
    }

    fn add_message(&mut self, event: &Event, role: Role, price_row: Option<PriceRow>) {
        let message = event.get_message();
        let body = if self.header.version < 4 { message::get_body(message) } else { message };
        let content = body.get("content");
        let has_sections =
            role == Role::System && message.get_path(&["source", "sections"]).exists();
        let price = if has_sections {
            token_estimate::estimate_section_tokens(content)
        } else if content.exists() {
            token_estimate::estimate_content_tokens(role, content)
        } else {
            0
        };
        let mut node = Node {
            seq: event.seq,
            span: event.line.span,
            id_digest: message.get("id").compute_digest(&[]) as u32,
            role,
            origin: if role == Role::User { classify_origin(message) } else { Origin::Other },
            turn_index: self.turns.len().saturating_sub(1) as u32,
            is_outside_turn: self.turns.get_open_turn().is_none(),
            is_empty: content.is_empty_array(),
            has_sections,
            is_erased: event.data.get("erased").is_true(),
            has_lone_surrogate: content.has_lone_surrogate(),
            token_estimate: price as u32,
            call_count: 0,
            call_message: None,
            replacement: None,
            covered_by: None,
            link: Link::default(),
        };
        match event.surface_op {
            None => return,
            Some(SurfaceOp::Append) => self.record_appended_message(&mut node, body),
            Some(SurfaceOp::Replace { start, end }) => {
                let Some(covered) = self.surface.get_visible_range(start, end) else { return };
                let replacement = Replacement::new(event, covered.collect(), &self.surface);
                self.attach_replacement(
                    &mut node,
                    replacement,
                    price_row.filter(|price_row| price_row.op == event.surface_op),
                );
            }
        }
        self.surface.add_node(node);
    }

    fn record_appended_message(&mut self, node: &mut Node, body: Json) {
        if node.role == Role::Tool {
            node.call_message = self
                .pending_calls
                .remove(&*message::get_call_id(body).get_string_bytes())
                .map(|call| call.message);
        } else if node.role == Role::Assistant {
            for block in body
                .get("content")
                .iter_items()
                .filter(|block| block.get("type").equals_str("tool-call"))
            {
                let [name, arguments] =
                    ["name", "arguments"].map(|key| block.get(key).get_raw_bytes().into());
                let call = PendingCall {
                    message: self.surface.get_next_id(),
                    started: false,
                    name,
                    arguments,
                };
                self.pending_calls.insert(block.get("id").get_string_bytes().into_owned(), call);
                node.call_count += 1;
            }
        }
        self.has_chinese_prompt =
            self.has_chinese_prompt || node.origin == Origin::Prompt && has_chinese(body);
        if let Some(turn) = self.turns.get_open_turn_mut() {
            turn.tool_call_count += node.call_count;
            if node.origin == Origin::Prompt && turn.prompt_preview.is_none() {
                turn.prompt_preview = Some(message::format_preview(body).unwrap_or_default());
            }
        }
    }

    /// Attaches `replacement` to `node`, which inherits the turn and call of the covered nodes.
    fn attach_replacement(
        &self,
        node: &mut Node,
        mut replacement: Replacement,
        price_row: Option<PriceRow>,
    ) {
        let covered_nodes = || replacement.covered.iter().map(|&id| &self.surface[id]);
        let first_node = &self.surface[replacement.covered[0]];
        node.turn_index = first_node.turn_index;
        node.is_outside_turn = covered_nodes().all(|node| node.is_outside_turn);
        node.call_message = first_node.call_message.filter(|_| node.role == Role::Tool);
        let metered_tokens = self.surface.sum_metered_tokens(&replacement.covered);
        let is_prompt_update =
            node.role == Role::System && replacement.kind == ReplacementKind::Rewrite;
        replacement.metered_tokens = match price_row.and_then(|price_row| price_row.tokens) {
            Some(shadowed_tokens) => {
                metered_tokens.saturating_add(node.get_metered_tokens() - shadowed_tokens)
            }
            None if is_prompt_update && replacement.covered.len() == 1 => node.get_metered_tokens(),
            None => metered_tokens,
        };
        replacement.price_row = price_row;
        node.replacement = Some(Box::new(replacement));
    }

    /// Whether a title was generated from a hidden prompt. `visibilities` is indexed by node id.
    pub fn has_hidden_title_source(&self, visibilities: &[Visibility]) -> bool {
        let prompts =
            self.title_source_seqs.iter().filter_map(|&seq| self.surface.find_by_seq(seq));
        prompts
            .map(|id| visibilities[id as usize])
            .any(|visibility| visibility == Visibility::Hidden)
    }

    /// Whether the event at `seq` was copied from the origin of this fork.
    pub fn is_inherited(&self, seq: u64) -> bool {
        seq < self.catalog.inherited_event_count
    }

    /// Whether node `id` is a tombstone that was copied from the origin, or that repeats one of its.
    pub fn is_inherited_tombstone(&self, id: NodeId) -> bool {
        self.surface[id].replacement.as_ref().is_some_and(|replacement| {
            replacement.kind == ReplacementKind::Deletion
                && (replacement.is_inherited || self.is_inherited(self.surface[id].seq))
        })
    }

    /// Whether a tool call of `message` has no result yet.
    pub fn has_pending_call(&self, message: NodeId) -> bool {
        self.pending_calls.values().any(|call| call.message == message)
    }
}

fn has_chinese(prompt: Json) -> bool {
    let texts = message::iter_blocks(prompt).map(|block| block.get("text"));
    let mut texts = texts.filter(|value| {
        !value.get_raw_bytes().is_ascii() || find(value.get_raw_bytes(), br"\u").is_some()
    });
    let is_han = |character| ('\u{4e00}'..='\u{9fff}').contains(&character);
    texts.any(|value| value.get_text().is_some_and(|text| text.contains(is_han)))
}

fn classify_origin(message: Json) -> Origin {
    const ONE_TIME_SOURCE_KINDS: &[&str] = &[
        "subagent-settled",
        "agent-message",
        "tool-jobs",
        "user-question-reply",
        "schedule",
        "goal",
        "tool-goal",
        "skill-invocation",
        "session-reference",
        "action-cards",
        "timeline-priority",
    ];
    match message.get("source").get("kind") {
        kind if kind.equals_str("user") => Origin::Prompt,
        kind if kind.equals_str("retry") => Origin::Retry,
        kind if kind.equals_any_str(ONE_TIME_SOURCE_KINDS) => Origin::OneTimeInput,
        _ if message::is_checkpoint(message) => Origin::Checkpoint,
        _ => Origin::Other,
    }
}

//! Finds content that DSH loads, but that makes the next turn fail.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};

use super::{Code, Finding, special_tokens};
use crate::{
    codec::json::Json,
    events::{Event, Kind, Role, SurfaceOp},
    model::{
        History,
        replacement::ReplacementKind,
        surface::{Node, NodeId, Origin},
        turn_list,
    },
};

/// DSH's error codes and the HTTP statuses for failures that no single message causes.
const UNRELATED_ERROR_CODES: &[&str] = &[
    "AUTH",
    "CONTEXT_WINDOW_EXCEEDED",
    "INVALID_CREDENTIAL",
    "MISSING_CREDENTIAL",
    "NO_ADAPTER",
    "QUOTA",
    "RATE_LIMIT",
    "TIMEOUT",
    "TRANSPORT",
];
const UNRELATED_STATUSES: &[u64] = &[401, 402, 403, 404, 408, 429, 502, 503, 504];

#[derive(Default)]
pub struct NextRequestValidator {
    /// Whether to search message text for special tokens, which costs a pass over that text.
    pub scans_special_tokens: bool,
    /// Maps the seq of a message to its first special token.
    special_tokens: HashMap<u64, String>,
    /// The seqs of the prompts and replies that have no content other than reasoning.
    blank_seqs: HashSet<u64>,
    /// The seq of the last `turn/end` whose error a message may have caused, if no reply follows.
    pub rejection_seq: Option<u64>,
}

impl NextRequestValidator {
    pub fn record_event(&mut self, event: &Event) {
        match event.kind {
            Kind::Message(role) => {
                let message = event.get_message();
                // DSH does not send a reply that has no blocks.
                if (role == Role::User
                    || role == Role::Assistant && !message.get("content").is_empty_array())
                    && message.get("content").iter_items().all(is_blank_block)
                {
                    self.blank_seqs.insert(event.seq);
                }
                if role == Role::Assistant && event.surface_op == Some(SurfaceOp::Append) {
                    self.rejection_seq = None;
                }
                if self.scans_special_tokens && role != Role::System {
                    let token = special_tokens::find_special_token(message);
                    self.special_tokens.extend(token.map(|token| (event.seq, token)));
                }
            }
            Kind::TurnEnd if may_be_rejection(event.data.get("reason")) => {
                self.rejection_seq = Some(event.seq);
            }
            _ => {}
        }
    }

    /// Returns the defects of `node` that only some providers reject.
    fn iter_defects(&self, node: &Node) -> impl Iterator<Item = Code> {
        let is_blank = self.blank_seqs.contains(&node.seq) && !is_empty_tombstone(node);
        [
            (Code::EmptyMessage, is_blank && node.role == Role::User),
            (Code::EmptyReply, is_blank && node.role == Role::Assistant),
            (Code::LoneSurrogate, node.has_lone_surrogate),
            (Code::SpecialToken, self.special_tokens.contains_key(&node.seq)),
        ]
        .into_iter()
        .filter_map(|(code, has_defect)| has_defect.then_some(code))
    }

    fn was_rejected(&self, node: &Node) -> bool {
        self.rejection_seq.is_some_and(|seq| node.seq < seq)
    }

    /// Returns the defect and the seq of each visible message that was in a rejected request.
    pub fn list_rejected_messages(&self, history: &History) -> Vec<(Code, u64)> {
        let nodes = history.surface.iter_visible().filter(|(_, node)| self.was_rejected(node));
        nodes.flat_map(|(_, node)| self.iter_defects(node).map(|code| (code, node.seq))).collect()
    }

    pub fn list_warnings(&self, history: &History) -> Vec<Finding> {
        let surface = &history.surface;
        let mut unpaired_ids = surface.find_unpaired_nodes(|_| true);
        unpaired_ids.retain(|&id| !history.has_pending_call(id));
        let empty_tombstones = surface.iter_visible().filter(|(_, node)| is_empty_tombstone(node));
        let empty_tombstone_ids: Vec<_> = empty_tombstones.map(|(id, _)| id).collect();
        let mut warnings = Vec::from_iter(
            [
                (Code::SplitCall, unpaired_ids, "a tool call separated from its result"),
                (Code::EmptyMessage, empty_tombstone_ids, "an empty tombstone"),
            ]
            .iter()
            .filter_map(|(code, ids, text)| build_message_finding(history, *code, ids, text)),
        );
        warnings.extend(self.list_defect_warnings(history));
        warnings.extend(check_system_head(history));
        warnings.extend(check_last_turn_error(history));
        warnings
    }

    fn list_defect_warnings(&self, history: &History) -> Vec<Finding> {
        let mut ids_by_code = BTreeMap::<_, Vec<_>>::new();
        for (id, node) in history.surface.iter_visible() {
            for code in self.iter_defects(node) {
                // Most providers accept the other defects, so they are reported only after a failure.
                let is_always_reported = code == Code::LoneSurrogate
                    || code == Code::EmptyMessage && node.is_empty && node.origin != Origin::Retry;
                if is_always_reported || self.was_rejected(node) {
                    ids_by_code.entry(code).or_default().push(id);
                }
            }
        }
        let build_warning = |(code, ids): (Code, Vec<NodeId>)| {
            let node = &history.surface[ids[0]];
            let noun = if node.role == Role::Tool { "result" } else { "message" };
            let location = format!("in a {} {noun}", node.role.get_name()).replace("a a", "an a");
            let description = match code {
                Code::EmptyMessage => "an empty user message".into(),
                Code::EmptyReply => "a reply with no text or tool call".into(),
                Code::LoneSurrogate => format!("a lone UTF-16 surrogate {location}"),
                _ => format!("the special token {} {location}", self.special_tokens[&node.seq]),
            };
            let mut finding = build_message_finding(history, code, &ids, &description)?;
            finding.blocks_next_turn =
                ids.iter().any(|&id| self.was_rejected(&history.surface[id]));
            if finding.blocks_next_turn {
                finding.message += ", which some providers reject, and the last request failed";
            }
            Some(finding)
        };
        ids_by_code.into_iter().filter_map(build_warning).collect()
    }
}

fn is_blank_block(block: Json) -> bool {
    // A long text is assumed not to be blank, so that it need not be unescaped.
    const MAX_BLANK_BYTES: usize = 64;
    let (block_type, text) = (block.get("type"), block.get("text"));
    block_type.equals_str("reasoning")
        || block_type.equals_str("text")
            && text.get_raw_bytes().len() <= MAX_BLANK_BYTES
            && text.get_string_bytes().trim_ascii().is_empty()
}

fn is_empty_tombstone(node: &Node) -> bool {
    node.role == Role::User
        && node.is_empty
        && node.get_replacement_kind() == Some(ReplacementKind::Deletion)
}

/// Whether the `reason` of a `turn/end` is an error that the content of a message may have caused.
fn may_be_rejection(reason: Json) -> bool {
    let error = reason.get("error").or(reason.get("failure")).or(reason);
    reason.get("kind").equals_str("error")
        && !error.get("code").equals_any_str(UNRELATED_ERROR_CODES)
        && error.get("status").as_u64().is_none_or(|status| !UNRELATED_STATUSES.contains(&status))
}

/// Returns a finding that names the turns of `ids` and the seq of the first, unless `ids` is empty.
pub fn build_message_finding(
    history: &History,
    code: Code,
    ids: &[NodeId],
    description: &str,
) -> Option<Finding> {
    let surface = &history.surface;
    let seq = surface[*ids.first()?].seq;
    let turns: BTreeSet<_> =
        ids.iter().map(|&id| history.turns.get_turn_number(surface[id].turn_index)).collect();
    let message =
        format!("in {} there is {description} (seq {seq})", turn_list::format_turn_label(&turns));
    Some(Finding { seq: Some(seq), ..Finding::new(code, message) })
}

/// Warns if DSH would append its system prompt to a surface that has no head. Before v3, the
/// migration adds one.
fn check_system_head(history: &History) -> Option<Finding> {
    let (_, first_node) = history.surface.iter_nodes().next()?;
    let has_system_message =
        history.surface.iter_nodes().any(|(_, node)| node.role == Role::System);
    let message =
        "no system prompt precedes the first message, so the next turn would make the log invalid";
    (history.header.version >= 3 && !has_system_message)
        .then(|| Finding { seq: Some(first_node.seq), ..Finding::new(Code::NoSystemHead, message) })
}

/// Warns if the last turn failed and is not hidden: an error caused by the context would recur.
fn check_last_turn_error(history: &History) -> Option<Finding> {
    let last_turn = history.turns.last()?;
    last_turn.end.as_ref().filter(|(_, reason)| reason == "error")?;
    let is_in_last_turn = |(_, node): (_, &Node)| {
        node.is_conversation() && node.turn_index as usize + 1 == history.turns.len()
    };
    let is_hidden = history.surface.iter_nodes().any(is_in_last_turn)
        && !history.surface.iter_visible().any(is_in_last_turn);
    let message = format!(
        "the last turn ended in an error: {:.300}",
        last_turn.error.as_deref().unwrap_or("(no message)")
    );
    (!is_hidden).then(|| Finding::new(Code::Failing, message))
}

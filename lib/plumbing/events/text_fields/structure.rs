//! The allowlist of structure in events. Every other string is text, whether or not its event and
//! its key are known.

use crate::{
    codec::json::Json,
    events::{Kind, Role},
};

/// Keys of identifiers, in addition to those that end in `Id` or `Ids`.
#[rustfmt::skip]
const ID_KEYS: &[&str] = &[
    "id", "owner", "blockedBy", "digest", "version", "policyKey", "provider", "model",
    "responseModel", "titleProvider", "agentProvider", "agentModel", "plugin", "preset",
    "agentPreset", "toolName", "namespace", "mediaType", "clientTimeZone", "timeZone",
    "scheduledAt", "acceptedAt", "apiVersion",
];
#[rustfmt::skip]
const ENUM_KEYS: &[&str] = &[
    "type", "kind", "role", "form", "blockType", "target", "status", "state", "mode", "phase",
    "code", "operation", "op", "surfaceOp", "action", "outcome", "stopReason", "cause", "policy",
    "rating", "category", "delivery", "context", "dialect", "point", "decision", "source",
    "producer", "editedBy", "api", "reasoningEffort", "agentReasoningEffort",
    "providerThinkingLevel", "systemPromptUpdate", "allow", "deny",
];
/// Event types that hold the session's configuration, which belongs to no turn.
const CONFIGURATION_TYPES: &[&[u8]] = &[
    b"model/selection",
    b"agent-preset/selected",
    b"subagent/model-selection-policy",
    b"workspace-root/change",
];

pub fn is_configuration(kind: Kind, event_type: &[u8]) -> bool {
    use Kind::*;
    matches!(kind, RequestHeader | RequestContext | Setting | WorkingDirectory)
        || CONFIGURATION_TYPES.contains(&event_type)
}

#[derive(Clone, Copy)]
pub enum ScalarClass<'a> {
    /// A string that DSH compares or interprets, or a scalar that is not a string.
    Structure,
    /// An object key.
    Key,
    /// The name of the subagent with this id: text that must remain a valid, unique name.
    AgentName(Json<'a>),
    /// Part of a streamed text; see [`list_fragments`].
    Fragment,
    Text,
}

#[derive(Clone, Copy)]
pub struct Scalar<'a> {
    pub value: Json<'a>,
    pub class: ScalarClass<'a>,
    /// The key and value of the innermost enclosing member.
    pub member: (Json<'a>, Json<'a>),
    /// The enclosing `arguments` or `meta` member. A tool defines its keys, so none is structure.
    pub tool_data: Option<(Json<'a>, Json<'a>)>,
}

/// Calls `visit` with every key and scalar below `root`, which is part of an event of `kind`.
pub fn visit_scalars<'a>(root: Json<'a>, kind: Kind, visit: &mut dyn FnMut(&Scalar<'a>)) {
    let member = (Json::MISSING, root);
    let scalar = Scalar { value: root, class: ScalarClass::Text, member, tool_data: None };
    visit_value(scalar, kind != Kind::Unknown, visit);
}

fn visit_value<'a>(parent: Scalar<'a>, is_known: bool, visit: &mut dyn FnMut(&Scalar<'a>)) {
    let object = parent.value;
    if object.is_array() {
        object
            .iter_items()
            .for_each(|value| visit_value(Scalar { value, ..parent }, is_known, visit));
    } else if object.is_object() {
        let fragment_range = get_fragment_field(object).get_range();
        let is_stream = is_known && parent.member.0.equals_any_str(&["stream", "chunk", "data"]);
        for member @ (key, value) in object.iter_members() {
            let is_tool_data = key.equals_any_str(&["arguments", "meta"]);
            let tool_data = parent.tool_data.or(is_tool_data.then_some(member));
            visit(&Scalar { value: key, class: ScalarClass::Key, member, tool_data });
            let class = match tool_data {
                None if value.get_range() == fragment_range && is_stream => ScalarClass::Fragment,
                None => classify_member(parent.member.0, object, member, is_known),
                Some(_) => ScalarClass::Text,
            };
            visit_value(Scalar { value, class, member, tool_data }, is_known, visit);
        }
    } else if object.is_string() {
        visit(&parent);
    } else if object.exists() {
        visit(&Scalar { class: ScalarClass::Structure, ..parent });
    }
}

fn classify_member<'a>(
    object_key: Json,
    object: Json<'a>,
    (key, value): (Json, Json),
    is_known: bool,
) -> ScalarClass<'a> {
    let has_key = |key| object.get(key).exists();
    let key_name = key.get_string_bytes();
    // The key alone does not prove structure: `code` or `status` can also name free text.
    let has_only_bytes = |is_allowed: fn(u8) -> bool| {
        let mut strings = value.iter_items().chain([value]).map(Json::get_string_bytes);
        strings.all(|string| string.iter().all(|&byte| is_allowed(byte)))
    };
    let is_token = || has_only_bytes(|byte| byte.is_ascii_graphic());
    let is_structure = match &*key_name {
        b"name" if is_known && has_key("childId") => {
            return ScalarClass::AgentName(object.get("childId"));
        }
        b"name" if is_known && object_key.equals_str("member") => {
            return ScalarClass::AgentName(object.get("id"));
        }
        b"ownerName" if is_known => return ScalarClass::AgentName(object.get("ownerId")),
        b"senderName" if is_known => return ScalarClass::AgentName(object.get("senderId")),
        // The name of a tool, command, error class or prompt section.
        b"name" => {
            is_token()
                && (["callId", "subCallId", "commandId"].into_iter().any(has_key)
                    || object.get("type").get_string_bytes().starts_with(b"tool-call")
                    || is_known && has_key("index") && has_key("id")
                    || is_known && object_key.equals_any_str(&["error", "tools"]))
                || is_known && object_key.equals_str("sections")
        }
        // A workflow script chooses its phases.
        b"phase" if has_key("runId") => false,
        b"reason" => is_known && (has_key("header") || object.has_only_keys(&["turn", "reason"])),
        b"cwd" => object.has_only_keys(&["cwd"]),
        b"type" if object_key.get_range().is_empty() && has_key("seq") => true,
        name if name.ends_with(b"Id") || name.ends_with(b"Ids") || key.equals_any_str(ID_KEYS) => {
            is_known || is_token()
        }
        _ if !key.equals_any_str(ENUM_KEYS) => false,
        _ if is_known => is_token(),
        _ => has_only_bytes(|byte| byte.is_ascii_alphabetic() || b"-_/:".contains(&byte)),
    };
    if is_structure { ScalarClass::Structure } else { ScalarClass::Text }
}

/// Whether events of `kind` contain a model's stream, or before v2 part of one.
pub fn has_fragments(kind: Kind) -> bool {
    matches!(kind, Kind::Message(Role::Assistant) | Kind::Attempt | Kind::Chunk)
}

/// Returns the single fragment of a chunk, or the fragment array of a packed record.
fn get_fragment_field(record: Json) -> Json {
    if !record.get("index").exists() {
        Json::MISSING
    } else if record.get("type").equals_any_str(&[
        "text-delta",
        "reasoning-delta",
        "tool-call-delta",
    ]) {
        record.get("text").or(record.get("argumentsDelta"))
    } else if record.get("dt").exists() {
        record.get("texts").or(record.get("args"))
    } else {
        Json::MISSING
    }
}

/// Yields each fragment of the stream in `data`, with the index of its block.
pub fn list_fragments<'a>(data: Json<'a>) -> impl Iterator<Item = (Option<u64>, Json<'a>)> {
    // An event that a repair made inert is wrapped in `event`.
    let data = data.get_path(&["event", "data"]).or(data);
    let records =
        data.get("stream").iter_items().chain([data]).map(|record| record.get("chunk").or(record));
    records.flat_map(|record| {
        let block_index = record.get("index").as_u64();
        let fragment_field = get_fragment_field(record);
        fragment_field
            .iter_items()
            .chain([fragment_field])
            .filter(|fragment| fragment.is_string())
            .map(move |fragment| (block_index, fragment))
    })
}

//! Keeps a reply's provider state acceptable to its API after its reasoning is redacted.

use crate::codec::json::{Json, Patch};

/// Removes the signatures of the block at `block_index` from each `replayState` in `data`, if they
/// sign the old text. The provider would reject them with the redacted text.
pub(super) fn remove_stale_signatures(data: Json, block_index: usize, patch: &mut Patch) {
    let chunks = data.get("stream").iter_items().chain([data]).map(|record| record.get("chunk"));
    for container in chunks.chain([data.get_path(&["message", "source"]), data.get("provenance")]) {
        let replay_state = container.get("replayState");
        if has_text_signatures(&replay_state.get_path(&["response", "api"]).get_string_bytes()) {
            let block = replay_state.get("blocks").iter_items().nth(block_index);
            let members = block.into_iter().flat_map(Json::iter_members);
            members
                .filter(|(key, _)| key.get_string_bytes().ends_with(b"ignature"))
                .for_each(|(_, signature)| patch.remove_value(signature));
        }
    }
}

/// In OpenAI's APIs, `thinkingSignature` is the reasoning item or the name of the reasoning field,
/// which must accompany the reply's tool calls. Its text is redacted like any other string.
fn has_text_signatures(api: &[u8]) -> bool {
    !api.ends_with(b"-responses") && !api.ends_with(b"-completions")
}

//! Validates that a reply's stream assembles to the reply. DSH checks this only when it stores a
//! migrated log, so an old log that fails here can be viewed but not resumed.

use super::{RuleResult, require};
use crate::{
    codec::json::{Document, Json, quote_string},
    events::{Event, Kind, Role},
};

/// The streamed data of one content block so far.
struct PartialBlock {
    index_digest: u64,
    kind: Vec<u8>,
    call_id_and_name: [Option<Vec<u8>>; 2],
    /// Raw JSON strings or string arrays. Parsed only if no complete block follows, which is rare.
    deltas: Vec<u8>,
    /// The digest of the complete block, and whether its text is blank.
    complete_block: Option<(u64, bool)>,
}

#[derive(Default)]
pub struct StreamValidator {
    blocks: Vec<PartialBlock>,
    has_chunks: bool,
    is_finished: bool,
    usage_digest: Option<u64>,
    replay_state: Option<Vec<u8>>,
    reached_max_tokens: bool,
}

impl StreamValidator {
    pub fn check_event(&mut self, event: &Event) -> RuleResult {
        match event.kind {
            Kind::Chunk => {
                if self.is_finished {
                    *self = Self::default();
                }
                self.add_record(event.json.get("type"), event.data);
            }
            Kind::StepEnd | Kind::Retry | Kind::RetryStarted => *self = Self::default(),
            Kind::Message(Role::Assistant) => {
                let mut stream = std::mem::take(self);
                if event.iter_source_ranges().next().is_none() {
                    stream = Self::default();
                }
                event
                    .data
                    .get("stream")
                    .iter_items()
                    .for_each(|record| stream.add_record(record.get("type"), record));
                return if stream.has_chunks { stream.check_against_reply(event) } else { Ok(()) };
            }
            _ => {}
        }
        Ok(())
    }

    fn add_record(&mut self, record_type: Json, record: Json) {
        self.has_chunks = true;
        let chunk = record.get("chunk");
        let (record_type, payload) =
            if chunk.exists() { (chunk.get("type"), chunk) } else { (record_type, record) };
        let (kind, delta) = match &*record_type.get_string_bytes() {
            b"usage" => return self.usage_digest = Some(payload.get("usage").compute_digest(&[])),
            b"finish" => {
                let replay_state = payload.get("replayState");
                self.replay_state =
                    replay_state.exists().then(|| replay_state.get_raw_bytes().into());
                self.reached_max_tokens =
                    payload.get_path(&["reason", "kind"]).equals_str("max-tokens");
                return self.is_finished = true;
            }
            b"block-start" => (payload.get("blockType").get_string_bytes(), Json::MISSING),
            b"block-end" => {
                (payload.get_path(&["block", "type"]).get_string_bytes(), Json::MISSING)
            }
            b"text-delta" | b"text-chunks" => {
                (b"text".into(), payload.get("text").or(payload.get("texts")))
            }
            b"reasoning-delta" | b"reasoning-chunks" => {
                (b"reasoning".into(), payload.get("text").or(payload.get("texts")))
            }
            _ => (b"tool-call".into(), payload.get("argumentsDelta").or(payload.get("args"))),
        };
        let index_digest = payload.get("index").compute_digest(&[]);
        let block_index = self
            .blocks
            .iter()
            .rposition(|partial| partial.index_digest == index_digest)
            .unwrap_or_else(|| {
                self.blocks.push(PartialBlock {
                    index_digest,
                    kind: kind.to_vec(),
                    call_id_and_name: [None, None],
                    deltas: Vec::new(),
                    complete_block: None,
                });
                self.blocks.len() - 1
            });
        let (partial, block) = (&mut self.blocks[block_index], payload.get("block"));
        if block.exists() && partial.complete_block.is_none() {
            partial.kind = kind.into();
            partial.complete_block = Some((
                block.compute_digest(&[]),
                block.get("text").get_string_bytes().trim_ascii().is_empty(),
            ));
        } else if delta.exists() {
            partial.deltas.extend([delta.get_raw_bytes(), b","].concat());
            for (field, key) in partial
                .call_id_and_name
                .iter_mut()
                .zip(["id", "name"])
                .filter(|(_, key)| payload.get(key).is_non_empty_string())
            {
                *field = Some(payload.get(key).get_raw_bytes().into());
            }
        }
    }

    fn check_against_reply(&self, reply: &Event) -> RuleResult {
        let message = reply.get_message();
        let is_interrupted = reply.data.get("interrupted").is_true();
        let is_call = |partial: &PartialBlock| partial.kind == b"tool-call";
        let kept_blocks = self
            .blocks
            .iter()
            .filter(|partial| !is_call(partial) || !self.reached_max_tokens && !is_interrupted);
        let blocks = kept_blocks
            .map(PartialBlock::assemble_block)
            .filter(|&(_, is_blank)| !is_interrupted || !is_blank);
        let content = message.get("content").iter_items().map(|block| block.compute_digest(&[]));
        require!(
            blocks.map(|(digest, _)| digest).eq(content),
            "the assembled stream differs from the message content"
        );
        let usage = Some(reply.data.get("usage")).filter(|usage| usage.exists());
        require!(
            usage.map(|usage| usage.compute_digest(&[])) == self.usage_digest,
            "the stream's usage differs from the message's"
        );

        let replay_state =
            self.replay_state.as_ref().and_then(|json| Document::parse(&**json).ok());
        let replay_state = replay_state.as_ref().map_or(Json::MISSING, Document::get_root);
        let has_same_block_count = replay_state
            .get("blocks")
            .is_missing_or(|blocks| blocks.iter_items().count() == self.blocks.len());
        let reply_state = message.get("source").or(message.get("provenance")).get("replayState");
        let is_same = if has_same_block_count {
            reply_state.is_deep_equal(replay_state)
        } else {
            !reply_state.exists()
        };
        require!(
            is_same || self.reached_max_tokens,
            "the stream's replayState differs from the message's"
        );
        Ok(())
    }
}

impl PartialBlock {
    fn assemble_block(&self) -> (u64, bool) {
        self.complete_block.unwrap_or_else(|| {
            let mut text = Vec::new();
            if let Ok(deltas) = Document::parse([b"[", &self.deltas[..], b"[]]"].concat()) {
                let strings = deltas
                    .get_root()
                    .iter_items()
                    .flat_map(|delta| delta.iter_items().chain([delta]))
                    .filter(|delta| delta.is_string());
                strings.for_each(|delta| {
                    text.extend(&delta.get_raw_bytes()[1..delta.get_raw_bytes().len() - 1])
                });
            }
            let [id, name] =
                self.call_id_and_name.each_ref().map(|field| field.as_deref().unwrap_or(br#""""#));
            let kind = quote_string(&String::from_utf8_lossy(&self.kind));
            let members: [&[u8]; 5] = match &self.kind[..] {
                b"tool-call" => [br#","id":"#, id, br#","name":"#, name, br#","arguments":""#],
                _ => [br#","text":""#, &[], &[], &[], &[]],
            };
            let block = Document::parse(
                [br#"{"type":"#, kind.as_bytes(), &members.concat(), &text, br#""}"#].concat(),
            );
            let summarize_block = |block: Json| {
                (
                    block.compute_digest(&[]),
                    block.get("text").get_string_bytes().trim_ascii().is_empty(),
                )
            };
            block.map_or((0, false), |block| summarize_block(block.get_root()))
        })
    }
}

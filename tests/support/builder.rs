//! Builds logs in DSH's format. Its surface model shares no code with the library under test.

use std::{io::Write, mem};

use serde_json::{Value, json};

/// Placeholder for a lone UTF-16 surrogate, which a Rust string cannot contain.
pub const LONE_SURROGATE: &str = "<lone surrogate>";
const EPOCH_MS: u64 = 1_767_225_600_000;

#[derive(Clone)]
pub struct Session {
    pub header: Value,
    /// The lines of each frame. The last entry is the frame in progress.
    batches: Vec<Vec<String>>,
    pub next_seq: u64,
    pub turn: u64,
    step: u64,
    /// `(seq, estimated token count)` of each surface node.
    pub surface: Vec<(u64, u64)>,
    last_tool_result: Value,
}

/// Compresses `text` into one zstd frame as DSH does: with a checksum and no content size.
pub fn encode_frame(text: &[u8]) -> Vec<u8> {
    thread_local!(static CONTEXT: std::cell::RefCell<zstd::zstd_safe::CCtx<'static>> = Default::default());
    CONTEXT.with_borrow_mut(|context| {
        let mut encoder = zstd::Encoder::with_context(Vec::new(), context);
        encoder.include_checksum(true).unwrap();
        encoder.write_all(text).unwrap();
        encoder.finish().unwrap()
    })
}

pub fn split_frames(mut log_bytes: &[u8]) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    while !log_bytes.is_empty() {
        let frame_length = zstd::zstd_safe::find_frame_compressed_size(log_bytes).unwrap();
        frames.push(log_bytes.split_off(..frame_length).unwrap().to_vec());
    }
    frames
}

fn build_text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn split_into_fragments(text: &str) -> Vec<String> {
    text.chars().collect::<Vec<_>>().chunks(6).map(String::from_iter).collect()
}

fn estimate_tokens(content: &Value) -> u64 {
    let estimate_text_tokens = |text: &Value| {
        text.as_str().map_or(0, |text| {
            text.replace(LONE_SURROGATE, "?").encode_utf16().count().div_ceil(4) as u64
        })
    };
    let blocks = content.as_array().unwrap().iter();
    4 + blocks
        .map(|block| {
            4 + estimate_text_tokens(&block["text"])
                + estimate_text_tokens(&block["name"])
                + estimate_text_tokens(&block["arguments"])
        })
        .sum::<u64>()
}

impl Session {
    pub fn new(id: &str) -> Self {
        let header = json!({
            "type": "session", "version": 4, "id": id, "createdAt": EPOCH_MS,
            "cwd": "/", "isSeeded": false, "delegationDepth": 0,
        });
        let (batches, surface) = (vec![Vec::new()], Vec::new());
        Self {
            header,
            batches,
            next_seq: 0,
            turn: 0,
            step: 0,
            surface,
            last_tool_result: Value::Null,
        }
    }

    /// Builds a five-turn session. Turns 2 and 3 have tool calls, turn 3 has Chinese text, turn 4
    /// has no reply, and turn 5 has a tool call and terminal escape sequences.
    pub fn build_plain(id: &str) -> Self {
        Self::new(id).add_plain_turns()
    }

    pub fn add_plain_turns(self) -> Self {
        self.add_text_turn("prompt-1 hello", "answer-1")
            .add_tool_turn("prompt-2 list files", &["output-2"], "answer-2")
            .add_tool_turn(
                "prompt-3 试试新的工具 😀",
                &["output-3a", "output-3b \"quoted\"\nline"],
                "answer-3",
            )
            .add_failed_turn("prompt-4 fails")
            .add_tool_turn(
                "prompt-5 \u{1b}[31mred \u{9b}2J",
                &["output-5 \u{1b}]0;title\u{7}"],
                "answer-5",
            )
    }

    pub fn set_version(mut self, version: u64) -> Self {
        self.header["version"] = version.into();
        if version < 2 {
            self.header.as_object_mut().unwrap().shift_remove("isSeeded");
        }
        self
    }

    pub fn build_child(id: &str, parent_id: &str) -> Self {
        let mut child = Self::new(id);
        child.header["parentSession"] = parent_id.into();
        child.header["origin"] = "subagent".into();
        child.header["delegationDepth"] = 1.into();
        let label = format!("label of {id}");
        let data =
            json!({"version": 3, "mode": "continuable", "provider": "spawn", "label": label});
        child.add_event("subagent/descriptor", data).add_text_turn("the task", "the report")
    }

    /// Builds a user fork named `id` that inherits every event added so far.
    pub fn build_fork(&self, id: &str) -> Self {
        let mut fork = self.clone();
        fork.header["parentSession"] = mem::replace(&mut fork.header["id"], id.into());
        fork.header["isSeeded"] = true.into();
        fork.add_event("session/end-seed", json!({"inherited": true}))
    }

    pub fn get_id(&self) -> &str {
        self.header["id"].as_str().unwrap()
    }

    fn is_legacy_format(&self) -> bool {
        self.header["version"].as_u64() < Some(4)
    }

    pub fn add_event(self, event_type: &str, data: Value) -> Self {
        self.add_event_with_fields(event_type, data, json!({}))
    }

    pub fn add_event_with_fields(
        mut self,
        event_type: &str,
        data: Value,
        extra_fields: Value,
    ) -> Self {
        let mut event = json!({"type": event_type, "seq": self.next_seq, "time": EPOCH_MS + self.next_seq * 700, "data": data});
        event.as_object_mut().unwrap().extend(extra_fields.as_object().unwrap().clone());
        self.next_seq += 1;
        self.add_line(&event.to_string().replace(LONE_SURROGATE, r"\ud83d"))
    }

    pub fn add_line(mut self, line: &str) -> Self {
        self.batches.last_mut().unwrap().push(format!("{line}\n"));
        self
    }

    pub fn end_frame(mut self) -> Self {
        self.batches.push(Vec::new());
        self
    }

    fn add_surface_event(mut self, event_type: &str, data: Value, content: &Value) -> Self {
        self.surface.push((self.next_seq, estimate_tokens(content)));
        self.add_event_with_fields(event_type, data, json!({"surfaceOp": "append"}))
    }

    fn add_turn_and_step(&self, mut data: Value) -> Value {
        let mut merged = json!({"turn": self.turn, "step": self.step});
        merged.as_object_mut().unwrap().append(data.as_object_mut().unwrap());
        merged
    }

    fn build_user_message(&self, message_text: &str, source: Value) -> Value {
        json!({"content": [build_text_block(message_text)], "source": source, "role": "user", "id": format!("m{}", self.next_seq)})
    }

    pub fn add_injected_message(self, message_text: &str, source_kind: &str) -> Self {
        let message = self.build_user_message(message_text, json!({"kind": source_kind}));
        self.add_surface_event("user/message", message.clone(), &message["content"])
    }

    pub fn begin_turn(mut self, prompt: &str) -> Self {
        (self.turn, self.step) = (self.turn + 1, 1);
        let turn = self.turn;
        let message = self.build_user_message(prompt, json!({"kind": "user"}));
        self = self
            .add_event(
                "agent/inbox/spliced",
                json!({"target": "next-turn", "start": 0, "inserted": [message]}),
            )
            .add_event("turn/start", json!({"turn": turn}))
            .add_event(
                "agent/inbox/spliced",
                json!({"target": "next-turn", "start": 0, "removedCount": 1, "inserted": []}),
            )
            .add_event("step/start", json!({"turn": turn, "step": 1}));
        if turn == 1 && self.header["version"].as_u64() >= Some(3) {
            let legacy_source =
                json!({"kind": "plugin", "plugin": "@deepseek-ai/dsh-system-prompt"});
            let source = if self.is_legacy_format() {
                legacy_source
            } else {
                json!({"kind": "system-prompt"})
            };
            let content = json!([build_text_block("You are a coding agent.")]);
            let data = self.add_turn_and_step(json!({"message": {"role": "system", "content": content, "source": source, "id": "system"}}));
            self = self.add_surface_event("system/message", data, &content);
        }
        let seq = self.next_seq;
        self = self.add_surface_event("user/message", message.clone(), &message["content"]);
        if turn == 1 {
            let config = json!({"provider": "deepseek-official", "model": "deepseek-v4-flash"});
            self = self
                .add_event(
                    "request/header",
                    json!({"header": {"config": config}, "reason": "initial"}),
                )
                .add_event(
                    "session/title",
                    json!({"title": prompt, "messageSeqs": [seq], "source": {"kind": "fallback"}}),
                );
        }
        self.end_frame()
    }

    /// Adds the stream of `content` as formats v0 and v1 store it: as separate chunk events, with
    /// each run of more than two fragments packed into one line.
    fn add_chunk_events(mut self, content: &Value) -> Self {
        let add_chunk = |session: Self, chunk: Value| {
            let data = session.add_turn_and_step(json!({"chunk": chunk}));
            session.add_event("assistant/chunk", data)
        };
        for (index, block) in content.as_array().unwrap().iter().enumerate() {
            self = add_chunk(
                self,
                json!({"type": "block-start", "index": index, "blockType": block["type"]}),
            );
            let texts = split_into_fragments(block["text"].as_str().unwrap_or_default());
            if texts.len() > 2 {
                let data = self.add_turn_and_step(
                    json!({"index": index, "dt": vec![0; texts.len() - 1], "texts": texts}),
                );
                let event_type = format!("{}-chunks", block["type"].as_str().unwrap());
                let row = json!({"type": event_type, "seq0": self.next_seq, "time0": EPOCH_MS, "data": data});
                self.next_seq += texts.len() as u64;
                self = self.add_line(&row.to_string());
            }
            self = add_chunk(self, json!({"type": "block-end", "index": index, "block": block}));
        }
        add_chunk(self, json!({"type": "finish", "reason": {"kind": "stop"}}))
    }

    pub fn add_reply(mut self, content: Value) -> Self {
        let mut stream = Vec::new();
        // Migration requires a non-empty stream to match its message, so legacy streams stay empty.
        for (index, block) in
            content.as_array().unwrap().iter().enumerate().filter(|_| !self.is_legacy_format())
        {
            let texts = split_into_fragments(
                block["text"].as_str().or(block["arguments"].as_str()).unwrap(),
            );
            let time_deltas: Vec<_> =
                texts.iter().skip(1).map(|fragment| u8::from(fragment.ends_with(' '))).collect();
            stream.extend([
                json!({"type": "chunk", "time": EPOCH_MS, "chunk": {"type": "block-start", "index": index, "blockType": block["type"]}}),
                json!({"type": "text-chunks", "time0": EPOCH_MS, "index": index, "dt": time_deltas, "texts": texts}),
                json!({"type": "chunk", "time": EPOCH_MS, "chunk": {"type": "block-end", "index": index, "block": block}}),
            ]);
        }
        let first_chunk_seq = self.next_seq;
        let has_chunks = self.header["version"].as_u64() < Some(2);
        if has_chunks {
            self = self.add_chunk_events(&content);
        }
        let source =
            json!({"kind": "model", "provider": "deepseek-official", "model": "deepseek-v4-flash"});
        let message = json!({"role": "assistant", "content": content, "source": source, "id": format!("m{}", self.next_seq)});
        if has_chunks {
            let extra_fields = json!({"sourceEventSeqs": Vec::from_iter(first_chunk_seq..self.next_seq), "surfaceOp": "append"});
            let data = self.add_turn_and_step(json!({"message": message}));
            self.surface.push((self.next_seq, estimate_tokens(&content)));
            return self.add_event_with_fields("assistant/message", data, extra_fields);
        }
        let data = self.add_turn_and_step(json!({"message": message, "stream": stream}));
        self.add_surface_event("assistant/message", data, &content)
    }

    fn format_call_id(&self, index: usize) -> String {
        format!("call-{}-{}-{index}", self.turn, self.step)
    }

    /// Adds a reply with `call_count` tool calls and their `tool/call` events, but no results.
    pub fn add_tool_calls(mut self, call_count: usize) -> Self {
        let arguments = r#"{"command": "ls", "description": "list"}"#;
        let build_call = |index| json!({"type": "tool-call", "id": self.format_call_id(index), "name": "bash", "arguments": arguments});
        let content = (0..call_count).map(build_call).collect();
        self = self.add_reply(content);
        for index in 0..call_count {
            let data = self.add_turn_and_step(
                json!({"callId": self.format_call_id(index), "name": "bash", "arguments": arguments}),
            );
            self = self.add_event("tool/call", data);
        }
        self.end_frame()
    }

    /// Adds a step with one tool call and result per entry of `outputs`, then starts the next step.
    pub fn add_tool_step(mut self, outputs: &[&str]) -> Self {
        self = self.add_tool_calls(outputs.len());
        for (index, output) in outputs.iter().enumerate() {
            let (id, content) = (self.format_call_id(index), json!([build_text_block(output)]));
            let mut message =
                json!({"role": "tool", "toolCallId": id, "content": content, "isError": false});
            if self.is_legacy_format() {
                let wrapper = json!({"type": "tool-result", "toolCallId": id, "content": content, "isError": false});
                message = json!({"role": "user", "content": [wrapper]});
            }
            message["source"] = json!({"kind": "tool", "callId": id});
            message["id"] = format!("m{}", self.next_seq).into();
            let data = self.add_turn_and_step(json!({"message": message}));
            self.last_tool_result = json!([self.next_seq, data]);
            self = self.add_surface_event("tool/result", data, &content);
        }
        let step_end_data = self.add_turn_and_step(json!({}));
        self.step += 1;
        let step_start_data = self.add_turn_and_step(json!({}));
        self.add_event("step/end", step_end_data)
            .add_event("step/start", step_start_data)
            .end_frame()
    }

    pub fn end_turn(self, reason: Value) -> Self {
        let (step_end_data, turn) = (self.add_turn_and_step(json!({})), self.turn);
        self.add_event("step/end", step_end_data)
            .add_event("turn/end", json!({"turn": turn, "reason": reason}))
            .end_frame()
    }

    pub fn finish_turn_with_answer(self, answer: &str) -> Self {
        self.add_reply(json!([build_text_block(answer)])).end_turn(json!({"kind": "completed"}))
    }

    pub fn add_text_turn(self, prompt: &str, answer: &str) -> Self {
        self.begin_turn(prompt).finish_turn_with_answer(answer)
    }

    pub fn add_tool_turn(self, prompt: &str, outputs: &[&str], answer: &str) -> Self {
        self.begin_turn(prompt).add_tool_step(outputs).finish_turn_with_answer(answer)
    }

    pub fn add_failed_turn(self, prompt: &str) -> Self {
        let error = json!({"message": "scripted", "code": "INVALID_REQUEST"});
        self.begin_turn(prompt).end_turn(json!({"kind": "error", "error": error}))
    }

    /// Adds the catalog row for a session from [`Self::build_child`].
    pub fn add_catalog_row(self, child_id: &str) -> Self {
        let label = format!("label of {child_id}");
        let data = json!({"version": 0, "childId": child_id, "childCreatedAt": EPOCH_MS, "mode": "continuable", "label": label});
        self.add_event("subagent/catalog", data).end_frame()
    }

    pub fn add_external_row(self, child_id: &str) -> Self {
        self.add_event(
            "subagent/catalog",
            json!({"version": 2, "childId": child_id, "childCreatedAt": 1, "mode": "external"}),
        )
    }

    /// Returns the seqs of the surface nodes whose indices are in `surface_range`.
    pub fn get_surface_seqs(&self, surface_range: std::ops::Range<usize>) -> Vec<u64> {
        self.surface[surface_range].iter().map(|node| node.0).collect()
    }

    fn build_price_row(&self, surface_range: std::ops::Range<usize>) -> Value {
        let seqs = self.get_surface_seqs(surface_range.clone());
        let token_count = self.surface[surface_range].iter().map(|node| node.1).sum::<u64>();
        json!({"shadowedRange": {"start": seqs[0], "end": seqs.last()}, "shadowedSeqs": seqs, "shadowedTokenCount": token_count})
    }

    /// Replaces the nodes in `surface_range` with one `event_type` event. Adds no price row.
    pub fn add_replacement(
        mut self,
        surface_range: std::ops::Range<usize>,
        event_type: &str,
        data: Value,
    ) -> Self {
        let seqs = self.get_surface_seqs(surface_range.clone());
        let content = data.get("content").unwrap_or(&data["message"]["content"]);
        self.surface.splice(surface_range, [(self.next_seq, estimate_tokens(content))]);
        let surface_op = match self.header["version"].as_u64() {
            Some(3..) => json!({"op": "replace", "startSeq": seqs[0], "endSeq": seqs.last()}),
            _ => json!({"op": "replace", "start": seqs[0], "end": seqs.last()}),
        };
        self.add_event_with_fields(
            event_type,
            data,
            json!({"sourceEventSeqs": seqs, "surfaceOp": surface_op}),
        )
        .end_frame()
    }

    /// Adds a tombstone in dsh-turn-eraser's format, with deliberately wrong `removed` and `turn`.
    pub fn add_foreign_tombstone(self, surface_range: std::ops::Range<usize>) -> Self {
        let source = json!({"kind": "user", "producer": "session-tools", "action": "delete", "removed": [0], "turn": 99});
        let message = self.build_user_message("[deleted]", source);
        self.add_replacement(surface_range, "user/message", message)
    }

    pub fn add_compaction(self, surface_range: std::ops::Range<usize>) -> Self {
        let id = format!("compaction-{}", self.next_seq);
        let mut summary = self.build_price_row(surface_range.clone());
        summary["compactionId"] = id.clone().into();
        summary["summary"] = json!([build_text_block("the summary")]);
        let message = self.build_user_message(
            "the summary",
            json!({"kind": "compact-checkpoint", "compactionId": id}),
        );
        self.add_event("compaction/start", json!({"compactionId": id, "turn": null}))
            .add_event("compaction/summary", summary)
            .add_replacement(surface_range, "user/message", message)
            .add_event("compaction/end", json!({"compactionId": id, "turn": null}))
    }

    /// Replaces the last tool result with a shorter one, as DSH's pruner does during a later turn.
    pub fn prune_last_tool_result(self) -> Self {
        let surface_index =
            self.surface.iter().position(|node| node.0 == self.last_tool_result[0]).unwrap();
        let price_row = self.build_price_row(surface_index..surface_index + 1);
        let mut data = self.last_tool_result[1].clone();
        data["message"]["content"] = json!([build_text_block("pruned")]);
        self.add_event("compaction/prune", price_row).add_replacement(
            surface_index..surface_index + 1,
            "tool/result",
            data,
        )
    }

    /// Removes and returns the text of each frame added so far, excluding the header frame.
    pub fn take_batches(&mut self) -> Vec<String> {
        let batches = mem::replace(&mut self.batches, vec![Vec::new()]);
        batches.into_iter().filter(|lines| !lines.is_empty()).map(|lines| lines.concat()).collect()
    }

    fn list_batches(&self) -> Vec<String> {
        [vec![format!("{}\n", self.header)], self.clone().take_batches()].concat()
    }

    pub fn format_log(&self) -> String {
        self.list_batches().concat()
    }

    /// Encodes the log, one frame per line, after `mutate_event` edits the first `event_type` line.
    pub fn encode_mutated_log(
        &self,
        event_type: &str,
        mutate_event: impl Fn(&mut Value),
    ) -> Vec<u8> {
        let mut events: Vec<Value> =
            self.format_log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        mutate_event(events.iter_mut().find(|event| event["type"] == event_type).unwrap());
        events.iter().flat_map(|event| encode_frame(format!("{event}\n").as_bytes())).collect()
    }

    pub fn encode_log(&self) -> Vec<u8> {
        self.list_batches().iter().flat_map(|batch| encode_frame(batch.as_bytes())).collect()
    }
}

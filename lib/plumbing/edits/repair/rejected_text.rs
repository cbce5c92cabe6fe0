//! Repairs the strings that made a provider reject a request: lone surrogates and special tokens.
//!
//! If the arguments of a call change, the tool call rule updates its `tool/call` in a later pass.

use foldhash::HashMap;

use super::{Code, OwnedEvent, RepairChanges, RepairRule, ValidationReport};
use crate::{
    codec::json::{Json, Patch, make_well_formed, quote_wtf8},
    error::Result,
    events::{Event, Kind, ParsedLine, message},
    validation::special_tokens::{find_special_token, get_block_string, iter_special_tokens},
};

/// Buffers the messages that have such a string, by seq.
#[derive(Default)]
pub struct RejectedTextRepair(HashMap<u64, OwnedEvent>);

impl RepairRule for RejectedTextRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::LoneSurrogate, Code::SpecialToken]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, _: &mut RepairChanges) -> Result<()> {
        if let ParsedLine::Event(event @ Event { kind: Kind::Message(_), .. }) = parsed_line
            && (event.get_message().has_lone_surrogate()
                || find_special_token(event.get_message()).is_some())
        {
            self.0.insert(event.seq, OwnedEvent::from_event(event));
        }
        Ok(())
    }

    fn finish_pass(
        &mut self,
        report: &ValidationReport,
        changes: &mut RepairChanges,
    ) -> Result<()> {
        for &(code, seq) in &report.rejected_messages {
            // A second defect of the same message is repaired in the next pass.
            if self.get_handled_codes().contains(&code)
                && let Some(event) = self.0.remove(&seq)
            {
                event.with_event(|event| repair_message(code, event, changes))?;
            }
        }
        Ok(())
    }
}

fn repair_message(code: Code, event: &Event, changes: &mut RepairChanges) -> Result<()> {
    let (message, mut patch) = (event.get_message(), Patch::default());
    let description = if code == Code::LoneSurrogate {
        let content = message.get("content");
        patch.replace_value(content, &*make_well_formed(content.get_raw_bytes()));
        "replaced a lone surrogate with U+FFFD"
    } else {
        message::iter_blocks(message).for_each(|block| escape_tokens(block, &mut patch));
        "escaped a special token with a backslash"
    };
    changes.patch_event(code, event, &patch, description)
}

fn escape_tokens(block: Json, patch: &mut Patch) {
    let string = get_block_string(block);
    // Arguments are JSON, in which a backslash is itself escaped.
    let prefix: &[u8] = if block.get("text").exists() { br"<\" } else { br"<\\" };
    let text = string.get_string_bytes();
    let (mut escaped_text, mut copied_bytes) = (Vec::new(), 0);
    for token in iter_special_tokens(&text) {
        escaped_text.extend([&text[copied_bytes..token.start], prefix].concat());
        copied_bytes = token.start + 1;
    }
    if copied_bytes > 0 {
        patch.replace_value(string, quote_wtf8(&[&escaped_text, &text[copied_bytes..]].concat()));
    }
}

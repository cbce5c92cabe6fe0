//! Changes selected values of a JSON document and preserves all other bytes.

use std::collections::BTreeMap;

use super::Json;

/// A set of edits, keyed by the start offset of each value in its line.
#[derive(Default)]
pub struct Patch {
    /// `None` removes the value, and its key if it is an object member.
    replacements: BTreeMap<usize, Option<Vec<u8>>>,
    /// Serialized members or items to append to a container.
    additions: BTreeMap<usize, Vec<Vec<u8>>>,
}

/// Serializes `text` as a JSON string.
pub fn quote_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

impl Patch {
    /// Replaces `value` with `json`. Does nothing if `value` is missing.
    pub fn replace_value(&mut self, value: Json, json: impl AsRef<[u8]>) {
        if value.exists() && value.get_raw_bytes() != json.as_ref() {
            self.replacements.insert(value.get_range().start, Some(json.as_ref().into()));
        }
    }

    pub fn remove_value(&mut self, value: Json) {
        if value.exists() {
            self.replacements.insert(value.get_range().start, None);
        }
    }

    /// Sets the member `key` of `object` to `json`, adding the member if it is missing.
    pub fn set_member(&mut self, object: Json, key: &str, json: impl AsRef<[u8]>) {
        if object.get(key).exists() {
            self.replace_value(object.get(key), json);
        } else if object.is_object() {
            let member = [quote_string(key).as_bytes(), b":", json.as_ref()].concat();
            self.additions.entry(object.get_range().start).or_default().push(member);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.replacements.is_empty() && self.additions.is_empty()
    }

    /// Serializes `value` with the edits in its range applied.
    pub fn apply_to_value(&self, value: Json) -> Vec<u8> {
        let mut output = Vec::with_capacity(value.get_raw_bytes().len() + 1);
        self.write_value(value, &mut output);
        output
    }

    /// Serializes `event` with the edits applied and a trailing LF.
    pub fn apply_to_line(&self, event: Json) -> Vec<u8> {
        let mut line = self.apply_to_value(event);
        line.push(b'\n');
        line
    }

    fn write_value(&self, value: Json, output: &mut Vec<u8>) {
        let (range, raw_bytes) = (value.get_range(), value.get_raw_bytes());
        if let Some(Some(json)) = self.replacements.get(&range.start) {
            return output.extend_from_slice(json);
        }
        let is_unchanged = self.replacements.range(range.clone()).next().is_none()
            && self.additions.range(range.clone()).next().is_none();
        if is_unchanged || !value.is_object() && !value.is_array() {
            return output.extend_from_slice(raw_bytes);
        }
        let mut separator = raw_bytes[0];
        for (key, child) in
            value.iter_members().chain(value.iter_items().map(|item| (Json::MISSING, item)))
        {
            if self.replacements.get(&child.get_range().start) == Some(&None) {
                continue;
            }
            output.push(std::mem::replace(&mut separator, b','));
            if key.exists() {
                self.write_value(key, output);
                output.push(b':');
            }
            self.write_value(child, output);
        }
        for json in self.additions.get(&range.start).into_iter().flatten() {
            output.push(std::mem::replace(&mut separator, b','));
            output.extend_from_slice(json);
        }
        output.extend((separator != b',').then_some(separator));
        output.push(raw_bytes[raw_bytes.len() - 1]);
    }
}

/// Serializes WTF-8 `text`, as returned by [`Json::get_string_bytes`], as a JSON string.
pub fn quote_wtf8(mut text: &[u8]) -> String {
    let mut json = String::from('"');
    loop {
        let valid_prefix = text.utf8_chunks().next().map_or_default(|chunk| chunk.valid());
        let quoted_prefix = quote_string(valid_prefix);
        json.push_str(&quoted_prefix[1..quoted_prefix.len() - 1]);
        text = match &text[valid_prefix.len()..] {
            [] => return json + "\"",
            &[0xed, high, low, ref remaining @ ..] => {
                json +=
                    &format!("\\u{:x}", 0xd000 | u16::from(high & 63) << 6 | u16::from(low & 63));
                remaining
            }
            [_, remaining @ ..] => {
                json.push(char::REPLACEMENT_CHARACTER);
                remaining
            }
        };
    }
}

//! Recovers the values of a JSON file that was truncated, re-encoded or edited manually.

use std::{io::Read, iter::Peekable};

use encoding_rs_io::DecodeReaderBytesBuilder;
use regex::Regex;
use serde_json::Value;

use super::JsonObject;
use crate::codec::json::lossless;

/// Matches a string, a comment, a merge conflict marker, a bracket, a colon or a bare word.
const TOKEN_PATTERN: &str =
    r#"(?m)"(?:[^"\\\n]|\\.)*"?|//.*|^(?:<{7}|={7}|>{7}).*|[\[\]{}:]|[A-Za-z0-9_.+-]+"#;
const MAX_RECOVERED_DEPTH: usize = 64;

/// Ignores commas, comments and invalid tokens, and closes the brackets that remain open.
pub(super) fn parse_readable_part(bytes: &[u8]) -> Value {
    let mut decoded_bytes = Vec::new();
    let mut decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(bytes);
    decoder.read_to_end(&mut decoded_bytes).expect("reading from a slice cannot fail");
    let text = String::from_utf8_lossy(&decoded_bytes);
    let token_regex = Regex::new(TOKEN_PATTERN).expect("TOKEN_PATTERN is valid");
    let tokens = token_regex.find_iter(&text).map(|token| token.as_str());
    let tokens = tokens.filter(|token| !token.starts_with(['/', '<', '=', '>']));
    parse_value(&mut tokens.skip_while(|&token| token != "{").peekable(), 0).unwrap_or_default()
}

fn parse_value<'a>(
    tokens: &mut Peekable<impl Iterator<Item = &'a str>>,
    depth: usize,
) -> Option<Value> {
    let is_content = |token: &&str| !matches!(*token, "}" | "]");
    let value = match tokens.next_if(is_content)? {
        "{" if depth < MAX_RECOVERED_DEPTH => {
            let mut object = JsonObject::new();
            while let Some(token) = tokens.next_if(is_content) {
                if tokens.next_if_eq(&":").is_some()
                    && let Some(value) = parse_value(tokens, depth + 1)
                {
                    object.insert(lossless::parse_json(token).unwrap_or(token.into()), value);
                }
            }
            Value::Object(object)
        }
        "[" if depth < MAX_RECOVERED_DEPTH => {
            let mut items = Vec::new();
            while tokens.peek().is_some_and(is_content) {
                items.extend(parse_value(tokens, depth + 1));
            }
            Value::Array(items)
        }
        // A manually typed Windows path has unescaped backslashes.
        token => {
            let parse_unescaped = |_| lossless::parse_json(&token.replace('\\', r"\\"));
            return lossless::parse_json(token).or_else(parse_unescaped).ok();
        }
    };
    tokens.next();
    Some(value)
}

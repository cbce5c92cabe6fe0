//! Finds text that a provider's tokenizer would read as one of the model's control tokens.

use std::ops::Range;

use crate::{codec::json::Json, events::message};

/// Yields the range of each `<|name|>`, its fullwidth form, and each image token that has no bars.
/// A regex would add a megabyte to every editor.
pub fn iter_special_tokens(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    const MAX_TOKEN_BYTES: usize = 64;
    let is_name = |name: &str| {
        name.len() > 1
            && name.starts_with(|character: char| character.is_ascii_alphabetic())
            && name
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "_▁-".contains(character))
    };
    memchr::memchr_iter(b'<', text).filter_map(move |start| {
        let end =
            start + memchr::memchr(b'>', &text[start..text.len().min(start + MAX_TOKEN_BYTES)])?;
        let content = str::from_utf8(&text[start + 1..end]).ok()?;
        let is_token = matches!(content, "start_of_image" | "image_soft_token")
            || content.strip_circumfix(['|', '｜'], ['|', '｜']).is_some_and(is_name);
        is_token.then_some(start..end + 1)
    })
}

/// Returns the string of `block` that is sent to the model: its text or its call arguments.
pub fn get_block_string(block: Json) -> Json {
    block.get("text").or(block.get("arguments"))
}

pub fn find_special_token(message: Json) -> Option<String> {
    message::iter_blocks(message).find_map(|block| {
        let text = get_block_string(block).get_string_bytes();
        let token = iter_special_tokens(&text).next()?;
        Some(String::from_utf8_lossy(&text[token]).into_owned())
    })
}

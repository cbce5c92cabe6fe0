//! Validates the structure of messages and content blocks in every event that contains them.

use super::{RuleResult, migration, require, system_sections};
use crate::{
    codec::json::Json,
    events::{Event, Kind, Role, message},
};

pub fn check_event(event: &Event, version: u64) -> RuleResult {
    let data = event.data;
    let check_message_list = |key| {
        require!(data.get(key).is_array(), "{key} must be an array of messages");
        data.get(key).iter_items().try_for_each(|message| {
            require!(
                !message.get("role").equals_str("developer"),
                "{key} contains a developer message"
            );
            check_source(message, version)?;
            check_block_types(message.get("content"), false)
        })
    };
    match event.kind {
        Kind::Message(role) => check_message(event, role, version),
        Kind::Attempt => check_stream(data.get("stream")),
        Kind::Inbox => check_message_list("inserted"),
        Kind::TitleRequest => check_message_list("messages"),
        Kind::CompactionSummary => {
            check_block_types(data.get("summary"), false)?;
            check_block_types(data.get("rawOutput"), false)
        }
        Kind::TeamMessage => check_no_wrapper(data.get("message").get("content")),
        Kind::Dispatch => check_no_wrapper(data.get("content")),
        _ => Ok(()),
    }
}

fn check_message(event: &Event, role: Role, version: u64) -> RuleResult {
    let message = event.get_message();
    let is_wrapped = version < 4 && role == Role::Tool;
    let body = if is_wrapped { message::get_body(message) } else { message };
    let source = message.get("source");
    let content = body.get("content");
    check_source(message, version)?;
    require!(message.get("id").is_non_empty_string(), "the message has no id");
    let expected_role = if is_wrapped { Role::User } else { role }.get_name();
    require!(
        message.get("role").equals_str(expected_role),
        "the message role must be {expected_role}"
    );
    require!(content.is_array(), "the message content must be an array");
    check_block_types(content, role == Role::Developer)?;
    content.iter_items().try_for_each(|block| check_block(block, role))?;
    let kind = source.get("kind");
    match role {
        Role::User | Role::Developer => {}
        Role::System => {
            let is_legacy_source = kind.equals_str("plugin")
                && source.get("plugin").equals_str("@deepseek-ai/dsh-system-prompt");
            let is_expected_source =
                if version < 4 { is_legacy_source } else { kind.equals_str("system-prompt") };
            require!(is_expected_source, "source must be the system prompt");
            if version == 3 {
                migration::check_schema(event)?;
            } else {
                system_sections::check_sections(message)?;
            }
        }
        Role::Assistant => {
            let has_provider_and_model = source.get("provider").is_non_empty_string()
                && source.get("model").is_non_empty_string();
            require!(
                kind.equals_str("model") && has_provider_and_model,
                "source must have kind model, a provider and a model"
            );
            check_stream(event.data.get("stream"))?;
        }
        Role::Tool => {
            let call_id = body.get("toolCallId");
            let is_error = body.get("isError");
            let call_ids_match =
                call_id.is_non_empty_string() && call_id.is_deep_equal(source.get("callId"));
            require!(
                kind.equals_str("tool") && call_ids_match,
                "source must be the tool call {call_id}"
            );
            require!(is_error.is_missing_or(Json::is_bool), "isError must be true or false");
            let is_consistent = is_error.is_true() || !event.data.get("error").exists();
            require!(is_consistent, "error is set, but isError is not true");
        }
    }
    Ok(())
}

fn check_source(message: Json, version: u64) -> RuleResult {
    let kind = message.get("source").get("kind");
    let content = message.get("content");
    let has_block_types = || {
        content
            .iter_items()
            .chain(message::iter_blocks(message))
            .all(|block| block.get("type").is_string())
    };
    require!(
        version != 3 || content.is_array() && has_block_types(),
        "content must be an array of blocks that each have a type"
    );
    require!(kind.is_non_empty_string(), "the message has no source.kind");
    require!(
        !kind.equals_str("plugin") || version < 4,
        "source.kind must name its producer, not plugin"
    );
    Ok(())
}

fn check_block_type(kind: Json, is_developer: bool) -> RuleResult {
    require!(!kind.equals_str("tool-result"), "tool-result blocks are not allowed in format v4");
    let is_allowed = is_developer || !kind.equals_any_str(&["tool-addition", "tool-removal"]);
    require!(is_allowed, "only a developer message may have a {kind} block");
    Ok(())
}

pub(super) fn check_block_types(content: Json, is_developer: bool) -> RuleResult {
    content.iter_items().try_for_each(|block| check_block_type(block.get("type"), is_developer))
}

fn check_no_wrapper(content: Json) -> RuleResult {
    check_block_types(content, true)
}

pub fn check_block(block: Json, role: Role) -> RuleResult {
    let is_system = role == Role::System;
    let has_string = |key| block.get(key).is_string();
    let has_name = |key| block.get(key).is_non_empty_string();
    // The meter only reads `length`, which an array also has.
    let has_length = |key| has_string(key) || !is_system && block.get(key).is_array();
    let is_valid = match &*block.get("type").get_string_bytes() {
        b"text" | b"reasoning" => has_length("text"),
        b"tool-call" if is_system => has_name("id") && has_name("name") && has_string("arguments"),
        b"tool-call" => has_length("name") && has_length("arguments"),
        b"image" if is_system => is_image(block.get("attachment")),
        b"tool-addition" => has_name("toolName") && !block.get("tool").exists(),
        b"tool-removal" => has_name("toolName"),
        b"" if is_system => false,
        _ => block.is_object() || !block.is_null() && role != Role::Assistant,
    };
    require!(is_valid, "malformed block: {block}");
    Ok(())
}

fn is_image(attachment: Json) -> bool {
    let has_size = |dimensions: Json| {
        dimensions.get("width").is_positive_integer()
            && dimensions.get("height").is_positive_integer()
    };
    attachment.get("attachmentId").is_non_empty_string()
        && attachment.get("mediaType").equals_any_str(&[
            "image/png",
            "image/jpeg",
            "image/webp",
            "image/gif",
        ])
        && attachment.get("bytes").is_u64()
        && attachment.get("name").is_missing_or(Json::is_string)
        && has_size(attachment)
        && attachment.get("originalDimensions").is_missing_or(has_size)
}

fn check_stream(stream: Json) -> RuleResult {
    require!(stream.is_array(), "stream must be an array");
    for entry in stream.iter_items().filter(|entry| entry.get("type").equals_str("chunk")) {
        let chunk = entry.get("chunk");
        match &*chunk.get("type").get_string_bytes() {
            b"block-start" => check_block_type(chunk.get("blockType"), false)?,
            b"block-end" => check_block_type(chunk.get("block").get("type"), false)?,
            _ => {}
        }
    }
    Ok(())
}

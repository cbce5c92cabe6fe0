//! Validates a system message whose `source.sections` assigns its blocks to named sections.

use std::collections::HashSet;

use super::{RuleResult, require};
use crate::codec::json::Json;

pub fn check_sections(message: Json) -> RuleResult {
    let source = message.get("source");
    let sections = source.get("sections");
    for key in ["reset", "complete"] {
        require!(source.get(key).is_missing_or(Json::is_true), "source.{key} may only be true");
    }
    if !sections.exists() {
        require!(!source.get("reset").exists(), "source.reset requires source.sections");
        return Ok(());
    }
    require!(sections.is_array(), "source.sections must be an array");
    let blocks = || message.get("content").iter_items();
    require!(
        blocks().all(|block| block.get("type").equals_str("text")),
        "a message with source.sections may only have text blocks"
    );
    let block_count = blocks().count() as u64;
    let (mut names, mut used_indexes) = (HashSet::new(), HashSet::new());
    for section in sections.iter_items() {
        let [name, state, order, content_index, notice_indexes] =
            ["name", "state", "order", "contentIndex", "noticeIndex"].map(|key| section.get(key));
        require!(
            name.is_non_empty_string() && names.insert(name.get_string_bytes()),
            "the section name {name} is empty or repeated"
        );
        let is_valid_state = if state.equals_str("active") {
            order.as_f64().is_some_and(f64::is_finite) && content_index.exists()
        } else {
            state.equals_str("retired") && !content_index.exists()
        };
        require!(
            is_valid_state,
            "section {name} must be active with order and contentIndex, or retired without contentIndex"
        );
        require!(
            notice_indexes.is_missing_or(Json::is_array),
            "noticeIndex of section {name} must be an array"
        );
        let content_index = content_index.exists().then_some(content_index);
        for index in notice_indexes.iter_items().chain(content_index) {
            require!(
                index
                    .as_u64()
                    .is_some_and(|index| index < block_count && used_indexes.insert(index)),
                "index {index} of section {name} is repeated, or out of range for {block_count} blocks"
            );
        }
    }
    Ok(())
}

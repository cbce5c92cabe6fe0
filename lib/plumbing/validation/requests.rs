//! Validates request headers, and the developer messages that add their tools.

use std::collections::{HashMap, HashSet};

use super::{
    RuleResult, require,
    unknown_schema::{ADAPTER_DEFAULT_KEYS, REQUEST_REASONS},
};
use crate::{
    codec::json::Json,
    events::{Event, Kind, Role},
};

#[derive(Default)]
pub struct RequestValidator {
    /// The digest of the latest header's provider.
    pub provider_digest: Option<u64>,
    /// Maps a header's seq to the name digests of the tools that it defines once and completely.
    tools: HashMap<u64, HashSet<u64>>,
}

impl RequestValidator {
    pub fn check_event(&mut self, event: &Event) -> RuleResult {
        match event.kind {
            Kind::RequestHeader => {
                let header = event.data.get("header");
                self.provider_digest =
                    Some(header.get("config").get("provider").compute_digest(&[]));
                self.tools.insert(event.seq, collect_defined_tools(header.get("tools")));
                check_header(event.data, header, event.version)
            }
            Kind::Message(Role::Developer) => self.check_tool_additions(event),
            _ => Ok(()),
        }
    }

    fn check_tool_additions(&self, event: &Event) -> RuleResult {
        let blocks = event.get_message().get("content").iter_items();
        let mut additions =
            blocks.filter(|block| block.get("type").equals_str("tool-addition")).peekable();
        let header_seq = event.data.get("headerSeq");
        let adds_tools = additions.peek().is_some();
        require!(
            header_seq.exists() == adds_tools,
            "headerSeq must be set if and only if the message adds tools"
        );
        let tools = header_seq.as_u64().and_then(|seq| self.tools.get(&seq));
        for name in additions.map(|block| block.get("toolName")) {
            let is_defined = tools.is_some_and(|tools| tools.contains(&name.compute_digest(&[])));
            require!(
                is_defined,
                "the request header at seq {header_seq} does not define the tool {name}"
            );
        }
        Ok(())
    }
}

fn collect_defined_tools(tools: Json) -> HashSet<u64> {
    let mut validity_by_name = HashMap::new();
    for tool in tools.iter_items() {
        let is_complete = tool.get("description").is_string() && tool.get("parameters").is_object();
        validity_by_name
            .entry(tool.get("name").compute_digest(&[]))
            .and_modify(|is_valid| *is_valid = false)
            .or_insert(is_complete);
    }
    validity_by_name.into_iter().filter_map(|(name, is_valid)| is_valid.then_some(name)).collect()
}

fn check_header(data: Json, header: Json, version: u64) -> RuleResult {
    let config = header.get("config");
    let tools = header.get("tools");
    let has_provider_and_model =
        config.get("provider").is_non_empty_string() && config.get("model").is_non_empty_string();
    require!(has_provider_and_model, "header.config needs a provider and a model");
    require!(
        config.get("reasoningEffort").is_missing_or(Json::is_non_empty_string),
        "reasoningEffort must be a non-empty string"
    );
    require!(
        version < 3 || !header.get("system").exists(),
        "the system prompt may not be in the header"
    );
    require!(version < 3 || !tools.is_empty_array(), "header.tools may not be empty");
    let is_valid_defer_loading =
        tools.iter_items().all(|tool| tool.get("deferLoading").is_missing_or(Json::is_true));
    require!(is_valid_defer_loading, "deferLoading may only be true");
    let reason = data.get("reason");
    require!(reason.equals_any_str(REQUEST_REASONS), "invalid reason {reason}");
    require!(
        data.get("startsSeries").is_missing_or(Json::is_true),
        "startsSeries may only be true"
    );
    let is_valid_defaults = |defaults: Json| {
        let mut flags = defaults.iter_members().peekable();
        (flags.peek().is_some() || version < 3)
            && defaults.has_only_keys(ADAPTER_DEFAULT_KEYS)
            && flags.all(|(key, flag)| {
                flag.is_true() && key.get_text().is_some_and(|name| config.get(&name).exists())
            })
    };
    require!(
        header.get("adapterDefaults").is_missing_or(is_valid_defaults),
        "adapterDefaults is malformed"
    );
    Ok(())
}

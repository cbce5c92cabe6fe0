//! Builds a new log from a session's surface and current state, without its history.

mod writer;

use std::collections::{HashMap, HashSet};

pub use writer::SquashWriter;

use crate::{
    codec::{Span, json::Json},
    error::Result,
    events::{Event, Header, Kind, ParsedLine, Role, reader::Fold},
    model::surface::{Node, Surface},
    validation::Checker,
};

/// The types, besides those with their own [`Kind`], whose latest event holds all of a setting.
const SETTING_EVENT_TYPES: &[&[u8]] = &[
    b"agent-preset/selected",
    b"model/selection",
    b"subagent/model-selection-policy",
    b"team/mode",
];

/// A line to copy. The new log is sorted by `position`, a seq of the original log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SourceLine {
    position: u64,
    span: Span,
}

/// Validates a log, and collects the lines that hold its current state.
pub struct SquashPlanner {
    pub checker: Checker,
    /// Turn boundaries and image offloads.
    required_lines: Vec<SourceLine>,
    latest_settings: HashMap<Vec<u8>, SourceLine>,
    request_headers: Vec<SourceLine>,
    /// Each goal change with the digest of its goal's id.
    goal_changes: Vec<(u64, SourceLine)>,
    current_goal: Option<u64>,
    /// Maps the seq of each goal round's message to the digest of its goal's id.
    goals_by_round_seq: HashMap<u64, u64>,
}

impl Fold for SquashPlanner {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        parsed_line.get_event().inspect(|event| self.collect_event(event));
        self.checker.visit_line(parsed_line)
    }
}

impl SquashPlanner {
    pub fn new(header: Header) -> Self {
        Self {
            checker: Checker::new(header),
            required_lines: Vec::new(),
            latest_settings: HashMap::new(),
            request_headers: Vec::new(),
            goal_changes: Vec::new(),
            current_goal: None,
            goals_by_round_seq: HashMap::new(),
        }
    }

    fn collect_event(&mut self, event: &Event) {
        use Kind::*;
        let line = SourceLine { position: event.seq, span: event.line.span };
        let compute_digest = |id: Json| id.compute_digest(&[]);
        match event.kind {
            TurnStart => {
                self.latest_settings.remove(&b"todo/write"[..]);
                self.required_lines.push(line);
            }
            TurnEnd | ImageOffload => self.required_lines.push(line),
            RequestHeader => self.request_headers.push(line),

            Message(Role::User) if is_goal_round(event) => {
                let goal_id = event.data.get_path(&["source", "goalId"]);
                self.goals_by_round_seq.insert(event.seq, compute_digest(goal_id));
            }
            Other if is_goal_change(event) => {
                let (goal, cleared_goal) = (event.data.get("goal"), event.data.get("cleared"));
                let digest = compute_digest(goal.or(cleared_goal).get("id"));
                self.current_goal = goal.exists().then_some(digest);
                self.goal_changes.push((digest, line));
            }
            Other if !SETTING_EVENT_TYPES.contains(&&*event.event_type) => {}
            // A generated title follows its prompt, so that erasing that turn finds it.
            Title => {
                let prompt_seq = event.data.get("messageSeqs").iter_items().find_map(Json::as_u64);
                let line = SourceLine { position: prompt_seq.unwrap_or(event.seq), ..line };
                self.latest_settings.insert(event.event_type.to_vec(), line);
            }
            Other | Setting | PlanMode | WorkingDirectory | Todos | RequestContext => {
                self.latest_settings.insert(event.event_type.to_vec(), line);
            }
            _ => {}
        }
    }

    /// Returns the lines from which the new log is built, in its order.
    pub fn list_spans(&self) -> Vec<Span> {
        let surface = &self.checker.history.surface;
        let visible_nodes = || surface.iter_visible().map(|(_, node)| node);
        let mut lines: Vec<_> = visible_nodes()
            .map(|node| SourceLine { position: find_original_seq(surface, node), span: node.span })
            .chain(self.required_lines.iter().chain(self.latest_settings.values()).copied())
            .collect();
        // A developer message takes the tools that it adds from earlier request headers.
        let header_count = match visible_nodes().any(|node| node.role == Role::Developer) {
            true => usize::MAX,
            false => 1,
        };
        lines.extend(self.request_headers.iter().rev().take(header_count));
        // DSH rejects a round whose goal it has not seen.
        let required_goals: HashSet<_> = visible_nodes()
            .filter_map(|node| self.goals_by_round_seq.get(&node.seq))
            .chain(&self.current_goal)
            .collect();
        let goal_changes = self.goal_changes.iter();
        lines.extend(
            goal_changes.filter(|(goal, _)| required_goals.contains(goal)).map(|entry| entry.1),
        );
        lines.sort_unstable();
        lines.into_iter().map(|line| line.span).collect()
    }

    /// Returns the seq of the last visible reply, and the input tokens with which DSH's meter
    /// shows the same figure for the new log as for this one.
    fn compute_meter_baseline(&self) -> Option<(u64, u64)> {
        let history = &self.checker.history;
        history.last_usage?;
        let nodes = Vec::from_iter(history.surface.iter_visible().map(|(_, node)| node));
        let reply_index = nodes.iter().rposition(|node| node.role == Role::Assistant)?;
        let later_tokens =
            nodes[reply_index..].iter().map(|node| u64::from(node.token_estimate)).sum();
        Some((
            nodes[reply_index].seq,
            history.compute_context_size().tokens.saturating_sub(later_tokens),
        ))
    }
}

/// Returns the seq of the appended message whose position `node` has on the surface.
fn find_original_seq<'a>(surface: &'a Surface, mut node: &'a Node) -> u64 {
    while let Some(&first_covered) = node.get_covered_nodes().first() {
        node = &surface[first_covered];
    }
    node.seq
}

fn is_goal_round(event: &Event) -> bool {
    event.data.get_path(&["source", "kind"]).equals_str("goal")
}

fn is_goal_change(event: &Event) -> bool {
    &*event.event_type == b"goal/change"
}

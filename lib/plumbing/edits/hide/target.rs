//! Selects the tool calls whose removal reduces the context to a target size.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashSet},
    fmt,
    str::FromStr,
};

use foldhash::HashMap;

use crate::{
    edits::{placeholder::Placeholder, tombstones::TombstoneBuilder},
    error::{Result, fail},
    events::{Kind, ParsedLine, Role, message, reader::Fold},
    model::{
        History,
        deletions::TurnExtent,
        steps::{self, StepKind},
        surface::NodeId,
        turns::compute_turn_summaries,
    },
};

pub const DEFAULT_KEPT_TURN_COUNT: usize = 2;

/// A number of tokens, written as `1500`, `150k` or `1.5M`.
#[derive(Clone, Copy)]
pub struct TokenCount(pub u64);

/// Parses digits with an optional fraction. `f64` alone would accept `inf`, `1e9` and signs.
fn parse_decimal(text: &str) -> Option<f64> {
    text.parse().ok().filter(|_| text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.'))
}

impl FromStr for TokenCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = match (text.strip_suffix(['k', 'K']), text.strip_suffix(['m', 'M'])) {
            (Some(number), _) => parse_decimal(number).map(|number| (number * 1e3).round() as u64),
            (_, Some(number)) => parse_decimal(number).map(|number| (number * 1e6).round() as u64),
            _ => text.parse().ok(),
        };
        count.map(Self).ok_or_else(|| {
            format!("invalid token count {text:?}: expected a form such as 1500, 150k or 1.5M")
        })
    }
}

#[derive(Clone, Copy)]
pub enum TargetSize {
    /// A share of the window, as DSH's meter shows it.
    Percent(f64),
    /// The sum of the turns' tokens.
    Tokens(u64),
}

impl FromStr for TargetSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = match text.strip_suffix('%') {
            Some(number) => {
                parse_decimal(number).filter(|&percent| percent <= 100.0).map(Self::Percent)
            }
            None => text.parse().ok().map(|TokenCount(tokens)| Self::Tokens(tokens)),
        };
        size.ok_or_else(|| {
            format!("invalid size {text:?}: expected 0% to 100%, or tokens such as 150k")
        })
    }
}

impl fmt::Display for TargetSize {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Percent(percent) => write!(formatter, "{percent}%"),
            Self::Tokens(tokens) => write!(formatter, "{tokens} tokens"),
        }
    }
}

/// The seq of the reply and a digest of the name and arguments of each tool call, in log order.
#[derive(Default)]
pub struct CallDigests(Vec<(u64, (u64, u64))>);

impl Fold for CallDigests {
    fn visit_line(&mut self, parsed_line: ParsedLine) -> Result<()> {
        if let Some(event) = parsed_line.get_event()
            && event.kind == Kind::Message(Role::Assistant)
        {
            self.0.extend(message::iter_tool_calls(event.get_message()).map(|call| {
                let compute_digest = |key| call.get(key).compute_digest(&[]);
                (event.seq, (compute_digest("name"), compute_digest("arguments")))
            }));
        }
        Ok(())
    }
}

impl CallDigests {
    /// Returns the seqs of the replies of which every call is repeated by a later, visible reply.
    fn find_superseded_seqs(&self, history: &History) -> HashSet<u64> {
        let surface = &history.surface;
        let is_visible = |seq| surface.find_by_seq(seq).is_some_and(|id| surface[id].is_visible());
        let visible_calls = self.0.iter().filter(|&&(seq, _)| is_visible(seq));
        let last_seqs: HashMap<_, _> = visible_calls.map(|&(seq, digest)| (digest, seq)).collect();
        let is_superseded = |(seq, digest): &(u64, _)| last_seqs.get(digest) > Some(seq);
        let replies = self.0.chunk_by(|left, right| left.0 == right.0);
        replies.filter(|calls| calls.iter().all(is_superseded)).map(|calls| calls[0].0).collect()
    }
}

/// A step that may be hidden.
struct Candidate {
    seq: u64,
    tokens: i64,
    /// Whether it directly follows the previous candidate, so that the two can share a placeholder.
    follows_previous: bool,
    is_selected: bool,
}

/// The visible `call` steps before the last turns, in surface order.
struct Candidates {
    steps: Vec<Candidate>,
    node_ids: HashSet<NodeId>,
}

impl Candidates {
    fn from_history(history: &History, kept_turn_count: usize) -> Self {
        let surface = &history.surface;
        let first_kept_index = history.turns.len().saturating_sub(kept_turn_count);
        let (mut steps, mut node_ids) = (Vec::<Candidate>::new(), HashSet::new());
        let mut follows_previous = false;
        for (id, node) in surface.iter_visible() {
            let head_id = steps::find_step_head(surface, id);
            let is_candidate = steps::classify_step(surface, head_id) == StepKind::Call
                && (node.turn_index as usize) < first_kept_index
                && !history.has_pending_call(head_id);
            if is_candidate {
                let (seq, tokens) = (surface[head_id].seq, node.get_metered_tokens());
                match steps.last_mut().filter(|step| step.seq == seq) {
                    Some(step) => step.tokens = step.tokens.saturating_add(tokens),
                    None => {
                        steps.push(Candidate { seq, tokens, follows_previous, is_selected: false })
                    }
                }
                node_ids.insert(id);
            }
            follows_previous = is_candidate;
        }
        Self { steps, node_ids }
    }

    fn compute_max_saving(&self, history: &History, placeholder: &Placeholder) -> i64 {
        super::compute_savings_by_turn(history, placeholder, &self.node_ids).into_iter().sum()
    }

    /// Returns the tokens that selecting the step at `index` frees, given the selected neighbors.
    fn compute_saving(&self, index: usize, placeholder_tokens: i64) -> i64 {
        let (step, next_step) = (&self.steps[index], self.steps.get(index + 1));
        let joins_previous = step.follows_previous && self.steps[index - 1].is_selected;
        let joins_next = next_step.is_some_and(|next| next.follows_previous && next.is_selected);
        let added_placeholder_count = 1 - i64::from(joins_previous) - i64::from(joins_next);
        step.tokens.saturating_sub(added_placeholder_count * placeholder_tokens)
    }

    /// Selects superseded steps and then the others, largest first, until they free `excess_tokens`.
    /// The last one is the smallest that suffices.
    fn select_steps(
        &mut self,
        superseded_seqs: &HashSet<u64>,
        mut excess_tokens: i64,
        placeholder_tokens: i64,
    ) {
        let mut indexes: Vec<_> = (0..self.steps.len()).collect();
        indexes.sort_by_key(|&index| Reverse(self.steps[index].tokens));
        let (mut superseded, mut others) = (Vec::new(), Vec::new());
        for index in indexes {
            // A step that is smaller than its placeholder frees tokens only beside another one.
            let Candidate { seq, tokens, .. } = &self.steps[index];
            let is_preferred = *tokens > placeholder_tokens && superseded_seqs.contains(seq);
            if is_preferred { &mut superseded } else { &mut others }.push(index);
        }
        for group in [superseded, others] {
            for (rank, &index) in group.iter().enumerate() {
                let is_sufficient = |&index: &usize| {
                    self.compute_saving(index, placeholder_tokens) >= excess_tokens
                };
                if is_sufficient(&index) {
                    let sufficient_indexes = group[rank..].iter().copied().filter(is_sufficient);
                    let smallest_index =
                        sufficient_indexes.min_by_key(|&index| self.steps[index].tokens);
                    self.steps[smallest_index.unwrap_or(index)].is_selected = true;
                    return;
                }
                excess_tokens -= self.compute_saving(index, placeholder_tokens);
                self.steps[index].is_selected = true;
            }
        }
    }
}

/// Returns the tokens that hiding every call before the last `kept_turn_count` turns would free.
pub fn compute_max_saving(history: &History, kept_turn_count: usize) -> u64 {
    Candidates::from_history(history, kept_turn_count)
        .compute_max_saving(history, &Placeholder::default()) as u64
}

/// Returns the lowest whole percentage of `window` that is at least `tokens`.
pub fn compute_min_percent(tokens: u64, window: u64) -> u64 {
    tokens.saturating_mul(100).div_ceil(window)
}

/// Returns the seqs of the steps to hide. Fails if hiding all of them does not reach `target`.
pub fn select_target_steps(
    history: &History,
    call_digests: &CallDigests,
    target: TargetSize,
    kept_turn_count: usize,
    placeholder: &Placeholder,
) -> Result<BTreeSet<u64>> {
    let context = history.compute_context_size();
    let (tokens, target_tokens, window) = match (target, context.window) {
        (TargetSize::Tokens(target_tokens), _) => {
            let summaries = compute_turn_summaries(history);
            (summaries.iter().map(|summary| summary.tokens).sum(), target_tokens, None)
        }
        (TargetSize::Percent(percent), Some(window)) => {
            (context.tokens, (percent * window as f64 / 100.0) as u64, Some(window))
        }
        (TargetSize::Percent(_), None) => {
            fail!(
                Refused,
                "the log records no context window; pass --target in tokens, such as 150k"
            )
        }
    };
    if tokens <= target_tokens {
        return Ok(BTreeSet::new());
    }
    let mut candidates = Candidates::from_history(history, kept_turn_count);
    // An upper bound for every run, so that the result is never above the target.
    let longest_extent = TurnExtent {
        turns: [history.turns.get_last_turn_number()].into(),
        covers_whole_turns: false,
        call_count: history
            .turns
            .iter()
            .map(|turn| turn.tool_call_count as usize)
            .max()
            .unwrap_or(0)
            .max(2),
        other_message_count: 0,
    };
    let builder = TombstoneBuilder::new(history, placeholder, 0, std::iter::empty());
    let placeholder_tokens = builder.format_placeholder(&longest_extent).1;
    let excess_tokens = (tokens - target_tokens) as i64;
    candidates.select_steps(
        &call_digests.find_superseded_seqs(history),
        excess_tokens,
        placeholder_tokens,
    );
    if candidates.steps.iter().all(|step| step.is_selected) {
        let min_tokens =
            tokens.saturating_sub(candidates.compute_max_saving(history, placeholder) as u64);
        if min_tokens > target_tokens {
            let min_size = window.map_or(format!("{min_tokens} tokens"), |window| {
                format!("{}% ({min_tokens} tokens)", compute_min_percent(min_tokens, window))
            });
            let advice = if kept_turn_count > 0 { "lower --keep-last, or " } else { "" };
            fail!(
                Refused,
                "cannot reach {target} by hiding tool calls: the lowest reachable size is {min_size} \
                 with --keep-last {kept_turn_count}; {advice}hide whole turns with --turn"
            );
        }
    }
    Ok(candidates.steps.iter().filter(|step| step.is_selected).map(|step| step.seq).collect())
}

//! Steps, the smallest units that can be hidden: a reply with its results, or one other message.

pub mod calls;

use serde::Serialize;

use super::{
    replacement::ReplacementKind,
    surface::{NodeId, Origin, Surface},
    turns::{Visibility, compute_visibilities},
};
use crate::events::Role;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StepKind {
    Prompt,
    Context,
    Call,
    Answer,
    Summary,
    Placeholder,
}

pub struct Step {
    /// The first message of the step.
    pub head_id: NodeId,
    pub kind: StepKind,
    pub visibility: Visibility,
    /// The tokens that it currently occupies on the surface.
    pub tokens: u64,
}

/// Returns the latest rewrite of the first message of the step that contains node `id`.
pub fn find_step_head(surface: &Surface, id: NodeId) -> NodeId {
    let mut head_id = surface[id].call_message.unwrap_or(id);
    while let Some(rewrite_id) = surface[head_id].covered_by
        && surface[rewrite_id].get_replacement_kind() == Some(ReplacementKind::Rewrite)
    {
        head_id = rewrite_id;
    }
    head_id
}

pub fn classify_step(surface: &Surface, head_id: NodeId) -> StepKind {
    let node = &surface[head_id];
    match (node.get_replacement_kind(), node.role) {
        (Some(ReplacementKind::Deletion), _) => StepKind::Placeholder,
        (Some(ReplacementKind::Summary), _) => StepKind::Summary,
        (_, Role::Assistant) if node.call_count == 0 => StepKind::Answer,
        (_, Role::Assistant | Role::Tool) => StepKind::Call,
        _ if node.origin == Origin::Prompt => StepKind::Prompt,
        _ => StepKind::Context,
    }
}

/// Returns all steps in surface order. A placeholder or summary precedes the steps that it covers.
pub fn list_steps(surface: &Surface) -> Vec<Step> {
    let visibilities = compute_visibilities(surface);
    let system_prompt = surface.find_system_prompt();
    let mut token_counts = vec![0; surface.len()];
    for (id, node) in surface.iter_visible() {
        token_counts[find_step_head(surface, id) as usize] += u64::from(node.token_estimate);
    }
    let mut stack: Vec<_> = surface.iter_visible().map(|(id, _)| id).collect();
    stack.reverse();
    let mut steps = Vec::new();
    while let Some(id) = stack.pop() {
        let (node, tokens) = (&surface[id], token_counts[id as usize]);
        let is_listed = node.role != Role::System
            || tokens > 0 && Some(id) != system_prompt && !node.has_sections;
        if is_listed && find_step_head(surface, id) == id {
            steps.push(Step {
                head_id: id,
                kind: classify_step(surface, id),
                visibility: visibilities[id as usize],
                tokens,
            });
        }
        if node.get_replacement_kind() != Some(ReplacementKind::Rewrite) {
            stack.extend(node.get_covered_nodes().iter().rev());
        }
    }
    steps
}

//! Validates that compactions open and close in order, and that price rows match a surface range.

use super::{Code, Finding, RuleResult, build_event_finding, require};
use crate::{
    codec::json::Json,
    events::{Event, Kind, Role, SurfaceOp, message},
    model::History,
};

struct OpenCompaction {
    id_digests: [u64; 2],
    turn: Option<u64>,
    has_summary: bool,
}

#[derive(Default)]
pub struct CompactionValidator {
    open_compaction: Option<OpenCompaction>,
    /// Set by a turn boundary inside the open compaction. A later `session/end-seed` clears it.
    turn_boundary_finding: Option<Finding>,
}

fn compute_id_digests(data: Json) -> [u64; 2] {
    ["compactionId", "sourceCommandId"].map(|key| data.get(key).compute_digest(&[]))
}

impl CompactionValidator {
    pub fn check_event(&mut self, event: &Event, history: &History) -> RuleResult {
        let data = event.data;
        let turn = history.turns.get_open_turn().map(|turn| turn.number);
        let matches_turn = || match turn {
            Some(_) => data.get("turn").as_u64() == turn,
            None => data.get("turn").is_null(),
        };
        match event.kind {
            Kind::CompactionStart => {
                let compaction = OpenCompaction {
                    id_digests: compute_id_digests(data),
                    turn,
                    has_summary: false,
                };
                require!(
                    self.open_compaction.replace(compaction).is_none(),
                    "another compaction is open"
                );
                require!(
                    data.get("compactionId").is_non_empty_string() || event.version == 0,
                    "compactionId is missing"
                );
                require!(matches_turn(), "turn does not match the open turn");
            }
            Kind::CompactionSummary => {
                let compaction = self.require_open_compaction(data, event.version)?;
                require!(
                    !compaction.has_summary && compaction.turn == turn,
                    "the compaction already has a summary, or started in another turn"
                );
                compaction.has_summary = true;
                check_shadowed_range(data, history)?;
            }
            Kind::CompactionEnd => {
                let compaction = self.require_open_compaction(data, event.version)?;
                let is_in_same_turn = compaction.turn == turn && matches_turn();
                let has_summary = compaction.has_summary;
                self.open_compaction = None;
                require!(
                    is_in_same_turn && self.turn_boundary_finding.take().is_none(),
                    "the compaction does not end in the turn in which it started"
                );
                require!(
                    has_summary || data.get("error").exists(),
                    "the compaction has neither a summary nor an error"
                );
            }
            Kind::Prune => check_shadowed_range(data, history)?,
            Kind::Message(Role::User) if event.surface_op != Some(SurfaceOp::Append) => {
                let source = event.get_message().get("source");
                if source.get("kind").equals_str("compact-checkpoint")
                    || event.version < 4 && message::is_checkpoint(event.get_message())
                {
                    self.require_open_compaction(source, event.version)?;
                }
            }
            Kind::TurnStart | Kind::TurnEnd if self.open_compaction.is_some() => {
                let build_finding = || {
                    build_event_finding(event, Code::BadCompaction, "a compaction is still open")
                };
                self.turn_boundary_finding.get_or_insert_with(build_finding);
            }
            Kind::EndSeed => *self = Self::default(),
            _ => {}
        }
        Ok(())
    }

    fn require_open_compaction(
        &mut self,
        data: Json,
        version: u64,
    ) -> Result<&mut OpenCompaction, String> {
        // The migration from v0 adds a missing `compactionId`, so skip its digest.
        let first_index = usize::from(version == 0 && !data.get("compactionId").exists());
        let compaction = self.open_compaction.as_mut().filter(|compaction| {
            compaction.id_digests[first_index..] == compute_id_digests(data)[first_index..]
        });
        compaction.ok_or_else(|| {
            "compactionId and sourceCommandId do not match an open compaction".into()
        })
    }

    pub fn get_finding(&self) -> Option<Finding> {
        self.turn_boundary_finding.clone()
    }
}

fn check_shadowed_range(data: Json, history: &History) -> RuleResult {
    let surface = &history.surface;
    let range = data.get("shadowedRange");
    let bounds = range.get("start").as_u64().zip(range.get("end").as_u64());
    let Some(covered_ids) = bounds.and_then(|(start, end)| surface.get_visible_range(start, end))
    else {
        return Err(format!("shadowedRange {range} is not a range of the surface"));
    };
    let mut covered_ids = covered_ids.peekable();
    require!(
        covered_ids.peek() != surface.get_protected_head().as_ref(),
        "shadowedRange covers the system prompt"
    );
    let shadowed_seqs = data.get("shadowedSeqs").iter_items().map(Json::as_u64);
    require!(
        covered_ids.map(|id| Some(surface[id].seq)).eq(shadowed_seqs),
        "shadowedSeqs does not match shadowedRange"
    );
    Ok(())
}

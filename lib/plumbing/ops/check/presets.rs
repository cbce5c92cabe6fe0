//! Compares a session's agent preset with the presets that DSH reports.

use super::RepairOptions;
use crate::{
    error::{Result, fail},
    home::{Home, Session},
    validation::{Code, Finding, RENAMED_PRESET},
};

const DEFAULT_PRESET: &str = "standard";

/// Returns a finding if DSH lacks `preset`. Without a report, only a renamed preset is known to be missing.
pub fn check_preset(home: &Home, preset: &str) -> Option<Finding> {
    let presets = home.find_presets();
    if presets.as_ref().map_or(preset != RENAMED_PRESET, |presets| presets.contains(preset)) {
        return None;
    }
    let replacement = (presets.filter(|presets| !presets.contains(DEFAULT_PRESET)))
        .and_then(|mut presets| presets.pop_first());
    let message =
        format!("DSH does not have the preset {preset:.80}, so it cannot resume the session");
    let argument = Some(replacement.unwrap_or(DEFAULT_PRESET.into()));
    Some(Finding { argument, ..Finding::new(Code::MissingPreset, message) })
}

/// Fails if DSH reports its presets, and the one in `options` is not among them.
pub fn require_preset(session: &Session, options: &RepairOptions) -> Result<()> {
    let (Some(home), Some(preset)) = (session.get_home(), &options.preset) else { return Ok(()) };
    match home.find_presets().filter(|presets| !presets.contains(preset)) {
        Some(presets) => {
            let names = Vec::from_iter(presets).join(", ");
            fail!(Usage, "DSH has no preset {preset}; its presets are {names}")
        }
        None => Ok(()),
    }
}

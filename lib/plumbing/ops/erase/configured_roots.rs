//! Detects that a profile moves one of DSH's stores to a directory that no erase would search.
//!
//! Only the plugin's report gives the effective paths. Without one, the patch files show whether a
//! path is configured, but an expression in them cannot be evaluated.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{EditOutcome, EraseReceipt, Home, build_skipped_outcome};
use crate::{
    error::{Cause, Error},
    fs::paths,
    home::{host_report, profiles},
};

/// Returns the value of `key` in the row `row_id` of a patch file in YAML or JSON.
fn find_row_value<'a>(patch_text: &'a str, row_id: &str, key: &str) -> Option<&'a str> {
    let lines = patch_text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let members = lines.flat_map(|line| line.split([',', '{', '}'])).filter_map(|member| {
        let (key, value) = member.split_once(':')?;
        let value = value.split(" #").next()?.trim().trim_matches(['"', '\'']);
        Some((key.trim_matches([' ', '\t', '-', '[', '"', '\'']), value))
    });
    let row = members.skip_while(|&member| member != ("id", row_id)).skip(1);
    row.take_while(|&(name, _)| name != "id").find(|&(name, _)| name == key).map(|(_, value)| value)
}

/// Reports each patch file of `home` that moves a store to a path which this process does not know.
pub(super) fn report_unknown_roots(home: &Home) -> EditOutcome<EraseReceipt> {
    let default_home = Home::from_directory(home.directory.clone());
    let has_report = !host_report::load_reports(home).is_empty();
    let plugin_advice = "run dsh-setup plugin and start DSH once, so that it reports the path";
    let stores: [(_, _, Option<PathBuf>, _); 4] = [
        (
            "session-persistence-jsonl",
            "root",
            Some(home.sessions_root.clone()),
            "pass it as --root",
        ),
        ("storage-json", "root", Some(home.get_storage_directory()), plugin_advice),
        ("spill-local", "root", home.find_spill_directory(), plugin_advice),
        ("session-query-sqlite", "path", home.find_search_index_path(), plugin_advice),
    ];
    let profile_directories = profiles::list_profiles(home).into_iter().map(|item| item.directory);
    let mut outcome = EditOutcome::default();
    for directory in profile_directories.chain([home.directory.clone()]) {
        let patch_path = directory.join("cordis.patch.yml");
        let patch_text = fs::read_to_string(&patch_path).unwrap_or_default();
        for (row_id, key, known_path, advice) in &stores {
            let Some(value) = find_row_value(&patch_text, row_id, key) else { continue };
            let path = Path::new(value);
            let is_known = if path.is_absolute() {
                known_path.as_ref().is_some_and(|known| paths::is_same_path(known, path))
                    || *key == "path" && paths::get_parent(path) == home.directory
                    || !path.exists()
            } else {
                has_report
                    || value == ":memory:"
                    || known_path.as_ref() == Some(&home.sessions_root) && *home != default_home
            };
            if !is_known {
                let message = format!(
                    "{}: sets the {key} of {row_id} to {value}, which was not searched; {advice}",
                    patch_path.display()
                );
                let error = Error::new(Cause::Refused, message);
                outcome.merge_outcome(build_skipped_outcome(home, &patch_path, error));
            }
        }
    }
    outcome
}

//! The assertions that hold for every repair of a home's files.

use std::{collections::BTreeMap, path::PathBuf};

use serde_json::Value;

use super::{CommandResult, Home};

/// Returns the `key` of each entry of the `list` of each record, such as the codes of `findings`.
pub fn collect_values(result: &CommandResult, list: &str, key: &str) -> Value {
    let records = result.parse_stdout_records();
    let entries = records.iter().filter_map(|record| record[list].as_array()).flatten();
    entries.map(|entry| entry[key].clone()).collect()
}

fn read_dsh_files(home: &Home) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = home.read_files();
    files.retain(|path, _| !path.starts_with(home.path.join("dsh-plumbing")));
    files
}

/// Asserts the findings and the exit code of `dsh-fsck OPERANDS`, and that a dry run changes
/// nothing. Then repairs the home and calls `verify_repair`, and asserts that a second repair
/// changes nothing and that the undo restores every byte.
#[track_caller]
pub fn assert_reversible_repair(
    home: &Home,
    operands: &str,
    (expected_codes, expected_exit_code): (Value, i32),
    verify_repair: impl FnOnce(&CommandResult),
) {
    let (all_files, dsh_files) = (home.read_files(), read_dsh_files(home));
    let check = home.run_command(&format!("dsh-fsck {operands}"));
    assert_eq!(collect_values(&check, "findings", "code"), expected_codes);
    assert_eq!(check.get_exit_code(), Some(expected_exit_code));
    let repair_command = format!("dsh-fsck --repair {operands}");
    let preview = home.run_command(&format!("{repair_command} --dry-run")).assert_success();
    assert!(home.read_files() == all_files, "the dry run changed a file");

    let repair = home.run_command(&repair_command).assert_success();
    assert_eq!(
        collect_values(&preview, "repaired", "code"),
        collect_values(&repair, "repaired", "code")
    );
    verify_repair(&repair);
    let repaired_files = home.read_files();
    let second_repair = home.run_command(&repair_command).assert_success();
    assert_eq!(collect_values(&second_repair, "findings", "code"), Value::Array(Vec::new()));
    assert!(home.read_files() == repaired_files, "the second repair changed a file");
    assert_eq!(home.list_temp_files(), Vec::<PathBuf>::new());

    home.run_command("dsh-restore --last").assert_success();
    let restored_files = read_dsh_files(home);
    assert_eq!(Vec::from_iter(restored_files.keys()), Vec::from_iter(dsh_files.keys()));
    assert!(restored_files == dsh_files, "the undo left a file changed");
}

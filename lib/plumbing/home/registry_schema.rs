//! The rules by which DSH accepts its workspace and schedule files. Each rule also corrects the
//! value that violates it, so one pass yields both the verdict and the repaired file.

mod cron;
mod lenient_json;
mod schedules;
mod workspaces;

use std::{
    collections::BTreeSet,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::Home;
use crate::{
    codec::json::lossless,
    error::{Result, fail, ignore_not_found},
    limits::MIB,
};

const MAX_REGISTRY_BYTES: usize = 128 * MIB;

type JsonObject = Map<String, Value>;

/// Returns the working directory of a session id, with symlinks resolved.
pub type CwdLookup<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RegistryKind {
    Workspace,
    Schedule,
}

impl RegistryKind {
    pub const ALL: [Self; 2] = [Self::Workspace, Self::Schedule];

    pub fn get_unit_name(self) -> &'static str {
        match self {
            Self::Workspace => "workspace",
            Self::Schedule => "schedule",
        }
    }

    pub fn get_path(self, home: &Home) -> PathBuf {
        home.get_storage_path(&format!("{}.json", self.get_unit_name()))
    }
}

pub struct Violation {
    pub message: String,
    /// Describes the correction.
    pub correction: String,
    /// Whether a later DSH may accept the value, so that it is not damage.
    pub is_unknown: bool,
}

#[derive(Default)]
struct Violations(Vec<Violation>);

impl Violations {
    fn add_violation(&mut self, is_unknown: bool, message: String, correction: &str) {
        self.0.push(Violation { message, correction: correction.into(), is_unknown });
    }

    fn add_damage(&mut self, message: String, correction: &str) {
        self.add_violation(false, message, correction);
    }

    /// Sets `key` of `object` to `expected`, or removes it for `None`, and reports any change.
    /// Messages omit the values, which may be prompts.
    fn correct_member(
        &mut self,
        object: &mut JsonObject,
        object_name: &str,
        key: &str,
        expected: Option<Value>,
    ) {
        if object.get(key) == expected.as_ref() {
            return;
        }
        let (state, correction) = match (object.contains_key(key), &expected) {
            (false, _) => ("missing", "added it"),
            (true, Some(_)) => ("invalid", "corrected it"),
            (true, None) => ("invalid", "removed it"),
        };
        self.add_damage(format!("`{key}` of {object_name} is {state}"), correction);
        match expected {
            Some(value) => object.insert(key.into(), value),
            None => object.shift_remove(key),
        };
    }

    /// Returns the object at `key`. An array becomes an object with its indexes as keys.
    fn require_object<'a>(
        &mut self,
        parent: &'a mut JsonObject,
        parent_name: &str,
        key: &str,
    ) -> &'a mut JsonObject {
        if !parent.get(key).is_some_and(Value::is_object) {
            let items = parent.get(key).and_then(Value::as_array).into_iter().flatten();
            let members = items.enumerate().map(|(index, item)| (index.to_string(), item.clone()));
            let object = Value::Object(members.collect());
            self.correct_member(parent, parent_name, key, Some(object));
        }
        parent[key].as_object_mut().expect("the member was just made an object")
    }

    /// Returns the rows of the table `table_name`, or `None` if the file omits the table.
    fn require_table<'a>(
        &mut self,
        root: &'a mut JsonObject,
        table_name: &str,
    ) -> Option<&'a mut JsonObject> {
        let tables = self.require_object(root, "the file", "tables");
        tables.contains_key(table_name).then(|| self.require_object(tables, "`tables`", table_name))
    }
}

pub struct RegistryValidation {
    /// The content with every violation corrected.
    pub corrected: Value,
    pub violations: Vec<Violation>,
    /// The earliest DSH release that reads the file, unless every known release does.
    pub min_version: Option<&'static str>,
}

/// Returns `None` if the file does not exist, which DSH accepts.
pub fn read_registry_bytes(path: &Path) -> Result<Option<Vec<u8>>> {
    let Some(file) = ignore_not_found(File::open(path))? else { return Ok(None) };
    let mut bytes = Vec::new();
    if file.metadata()?.len() > MAX_REGISTRY_BYTES as u64 {
        fail!(Limit, "the file exceeds the limit of {} MiB", MAX_REGISTRY_BYTES / MIB);
    }
    file.take(MAX_REGISTRY_BYTES as u64).read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

pub fn validate_registry(
    kind: RegistryKind,
    bytes: &[u8],
    find_cwd: CwdLookup,
) -> RegistryValidation {
    let mut violations = Violations::default();
    let content = lossless::parse_json(&String::from_utf8_lossy(bytes)).unwrap_or_else(|error| {
        violations.add_damage(format!("the JSON is invalid: {error}"), "kept what is readable");
        lenient_json::parse_readable_part(bytes)
    });
    let has_syntax_error = !violations.0.is_empty();
    let mut root = match content {
        Value::Object(root) => root,
        _ => {
            violations.add_damage("the file has no JSON object".into(), "wrote an empty list");
            JsonObject::new()
        }
    };
    let stored_version = root.get("unit").and_then(|unit| unit["version"].as_f64());
    let version = match kind {
        RegistryKind::Schedule if stored_version == Some(1.0) => 1,
        RegistryKind::Schedule if stored_version != Some(2.0) && !schedules::has_targets(&root) => {
            1
        }
        _ => 2,
    };
    let unit = violations.require_object(&mut root, "the file", "unit");
    violations.correct_member(unit, "`unit`", "name", Some(kind.get_unit_name().into()));
    let is_newer = stored_version.is_some_and(|version| version > 2.0 && version.fract() == 0.0);
    if is_newer {
        let message = format!("version {} of the file is unknown", unit["version"]);
        violations.add_violation(true, message, &format!("set it to {version}"));
        unit["version"] = json!(version);
    } else if stored_version != Some(version.into()) {
        violations.correct_member(unit, "`unit`", "version", Some(json!(version)));
    }
    match kind {
        RegistryKind::Workspace => {
            workspaces::correct_workspaces(&mut root, has_syntax_error, find_cwd, &mut violations)
        }
        RegistryKind::Schedule => schedules::correct_tasks(&mut root, version, &mut violations),
    }
    // The rules of a later version are unknown.
    let schema_violations = violations.0.iter_mut().skip(has_syntax_error.into());
    schema_violations.for_each(|violation| violation.is_unknown |= is_newer);
    RegistryValidation {
        corrected: root.into(),
        violations: violations.0,
        min_version: (kind == RegistryKind::Schedule && stored_version == Some(2.0))
            .then_some("0.2.2-alpha.3"),
    }
}

/// Identifies the content of a registry file, as if no workspace listed `excluded_ids`. DSH sets
/// `updatedAt` whenever it rewrites a workspace, so that is ignored too.
pub fn compute_registry_digest(mut content: Value, excluded_ids: &BTreeSet<String>) -> String {
    let workspaces = content.pointer_mut("/tables/workspaces").and_then(Value::as_object_mut);
    for workspace in workspaces.into_iter().flat_map(JsonObject::values_mut) {
        if let Some(Value::Array(ids)) = workspace.get_mut("sessionIds") {
            ids.retain(|id| id.as_str().is_none_or(|id| !excluded_ids.contains(id)));
        }
        workspace.as_object_mut().map(|workspace| workspace.shift_remove("updatedAt"));
    }
    content.sort_all_objects();
    Sha256::digest(content.to_string()).iter().map(|byte| format!("{byte:02x}")).collect()
}

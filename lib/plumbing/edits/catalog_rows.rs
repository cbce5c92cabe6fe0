//! Retires and restores catalog rows in place.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::json;

use super::event_builders;
pub use super::event_builders::{build_membership_event, build_retired_row};
use crate::{
    codec::{
        Span,
        json::{Json, Patch, quote_string},
    },
    error::{Result, fail},
    model::{
        catalog::{Catalog, CatalogRow, MAX_NAME_LENGTH},
        id_prefix::resolve_id_prefix,
    },
};

/// Resolves each of `id_prefixes` to a child id in `catalog`: an exact match, or a unique prefix.
pub fn resolve_child_ids(
    catalog: &Catalog,
    id_prefixes: &BTreeSet<String>,
) -> Result<BTreeSet<String>> {
    let child_ids: HashSet<_> = catalog.rows.iter().map(|row| &row.child_id).collect();
    let resolve_child_id = |id_prefix: &String| {
        if child_ids.contains(id_prefix) {
            Ok(id_prefix.clone())
        } else {
            find_child_by_prefix(catalog, id_prefix)
        }
    };
    id_prefixes.iter().map(resolve_child_id).collect()
}

fn find_child_by_prefix(catalog: &Catalog, id_prefix: &str) -> Result<String> {
    if catalog.inherited_child_ids.contains(id_prefix) {
        fail!(
            NotYours,
            "the catalog row of {id_prefix} is inherited: the child belongs to another session"
        );
    }
    match resolve_id_prefix(id_prefix, catalog.rows.iter().map(|row| &*row.child_id))? {
        Some(child_id) => Ok(child_id.into()),
        None => fail!(
            NotFound,
            "no catalog row matches the child id {id_prefix}; run dsh-find-catalog to list rows"
        ),
    }
}

/// Returns the listed rows of `child_ids`.
pub fn list_rows_to_retire(catalog: &Catalog, child_ids: &BTreeSet<String>) -> Vec<CatalogRow> {
    catalog.iter_active_rows().filter(|row| child_ids.contains(&row.child_id)).cloned().collect()
}

/// Returns the latest retired row of each of `child_ids` that has no listed row.
pub fn list_rows_to_restore(catalog: &Catalog, child_ids: &BTreeSet<String>) -> Vec<CatalogRow> {
    let mut listed_child_ids: HashSet<_> =
        catalog.iter_active_rows().map(|row| &row.child_id).collect();
    let rows = catalog.rows.iter().rev().filter(|row| child_ids.contains(&row.child_id));
    let mut rows: Vec<_> =
        rows.filter(|row| listed_child_ids.insert(&row.child_id)).cloned().collect();
    rows.reverse();
    rows
}

/// Allocates names that no row of a catalog has, including its retired rows.
pub struct NameAllocator(HashSet<String>);

impl NameAllocator {
    pub fn new(catalog: &Catalog) -> Self {
        Self(catalog.rows.iter().filter_map(|row| row.name.clone()).collect())
    }

    /// Returns `name` with the first unused suffix of `-2`, `-3` and so on.
    pub fn allocate_name(&mut self, name: &str) -> String {
        let mut candidates = (2_u64..).map(|number| {
            let suffix = format!("-{number}");
            format!("{name:.length$}{suffix}", length = MAX_NAME_LENGTH - suffix.len())
        });
        candidates.find(|name| self.0.insert(name.clone())).expect("the used names are finite")
    }
}

/// Renames each of `restored_rows` whose name is in use, because DSH rejects a duplicate name.
/// Returns the new names by seq.
pub fn rename_conflicting_rows(
    catalog: &Catalog,
    restored_rows: &mut [CatalogRow],
) -> HashMap<u64, String> {
    let mut used_names: HashSet<_> =
        catalog.iter_active_rows().filter_map(|row| row.name.clone()).collect();
    let (mut allocator, mut new_names) = (NameAllocator::new(catalog), HashMap::new());
    for row in restored_rows.iter_mut().rev() {
        if let Some(name) = &mut row.name
            && !used_names.insert(name.clone())
        {
            *name = allocator.allocate_name(name);
            new_names.insert(row.seq, name.clone());
        }
    }
    new_names
}

/// Returns the spans of the Team membership events of `child_ids`, to retire with their rows.
pub fn list_memberships_to_retire(catalog: &Catalog, child_ids: &BTreeSet<String>) -> Vec<Span> {
    let memberships = catalog
        .memberships
        .iter()
        .filter(|membership| !membership.retired && child_ids.contains(&membership.child_id));
    memberships.map(|membership| membership.span).collect()
}

/// Returns the spans of the retired membership events of `child_ids` whose member name is not in
/// use. A duplicate member name would break the whole Team.
pub fn list_memberships_to_restore(catalog: &Catalog, child_ids: &BTreeSet<String>) -> Vec<Span> {
    let mut child_ids_by_name = HashMap::new();
    let (active_memberships, retired_memberships): (Vec<_>, Vec<_>) =
        catalog.memberships.iter().partition(|membership| !membership.retired);
    child_ids_by_name.extend(
        active_memberships.into_iter().map(|membership| (&membership.name, &membership.child_id)),
    );
    let requested_memberships = retired_memberships
        .into_iter()
        .filter(|membership| child_ids.contains(&membership.child_id));
    let restorable_memberships = requested_memberships.filter(|membership| {
        *child_ids_by_name.entry(&membership.name).or_insert(&membership.child_id)
            == &membership.child_id
    });
    restorable_memberships.map(|membership| membership.span).collect()
}

pub fn mark_row_deleted(retired_row: Json) -> Vec<u8> {
    let mut patch = Patch::default();
    patch.set_member(retired_row.get("data"), "deleted", "true");
    patch.apply_to_line(retired_row)
}

/// Returns the original catalog row, if `retired_row` preserves its data.
pub fn recover_catalog_row(retired_row: Json, new_name: Option<&str>) -> Option<Vec<u8>> {
    let row = retired_row.get("data").get("row");
    let mut patch = Patch::default();
    if let Some(name) = new_name {
        patch.set_member(row, "name", quote_string(name));
    }
    row.is_object()
        .then(|| event_builders::build_catalog_row(retired_row, &patch.apply_to_value(row)))
}

/// Builds the row that DSH's migration would generate for the session of `child_catalog`.
pub fn rebuild_catalog_row(retired_row: Json, child_catalog: &Catalog) -> Vec<u8> {
    let descriptor = child_catalog.descriptor.as_ref();
    let label = descriptor.and_then(|descriptor| descriptor.label.as_deref());
    let (version, mode) = match descriptor.and_then(|descriptor| descriptor.mode.as_deref()) {
        Some(mode @ "continuable") if label.is_some() => (0, mode),
        Some(mode @ "one-shot") => (0, mode),
        _ => (1, "unknown"),
    };
    let (id, created_at) = (&child_catalog.header.id, child_catalog.header.created_at);
    let mut row =
        json!({"version": version, "childId": id, "childCreatedAt": created_at, "mode": mode});
    if let Some(label) = label {
        row["label"] = label.into();
    }
    event_builders::build_catalog_row(retired_row, row.to_string().as_bytes())
}

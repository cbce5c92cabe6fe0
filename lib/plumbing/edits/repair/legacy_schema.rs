//! Before v3: repairs keys, values and source kinds that violate the schemas of DSH's migration.

use serde_json::json;

use super::{Code, RepairChanges, RepairRule, messages};
use crate::{
    codec::json::{Patch, quote_string},
    error::Result,
    events::{Event, ParsedLine},
    validation::migration::{
        self,
        schema_check::{self, ObjectSchema, SchemaTable, SchemaViolation, ValueSchema},
    },
};

pub struct LegacySchemaRepair;

impl RepairRule for LegacySchemaRepair {
    fn get_handled_codes(&self) -> &'static [Code] {
        &[Code::BadMigration, Code::BadEnvelope, Code::DroppedRows]
    }

    fn visit_line(&mut self, parsed_line: ParsedLine, changes: &mut RepairChanges) -> Result<()> {
        let Some(event) = parsed_line
            .get_event()
            .filter(|event| event.version < 3 && migration::is_known_type(event))
        else {
            return Ok(());
        };
        let (mut patch, mut first_description) = (Patch::default(), None);
        schema_check::for_each_violation(event, &mut |violation| {
            if let Some(description) = repair_violation(event, &violation, &mut patch) {
                first_description
                    .get_or_insert(format!("{description} in {:.80}", event.get_type_name()));
            }
        });
        let fragment_count = (event.next_seq - event.seq) as usize;
        if migration::is_packed(event)
            && patch.is_empty()
            && migration::check_packed(event).is_err()
            && fragment_count > 0
        {
            patch.set_member(event.data, "dt", json!(vec![0; fragment_count - 1]).to_string());
            first_description = Some("set the delays of a packed row".into());
        }
        changes.patch_event(
            Code::BadMigration,
            event,
            &patch,
            &first_description.unwrap_or_default(),
        )
    }
}

/// Adds a fix for `violation` to `patch` and returns its description, or `None` if there is no fix.
fn repair_violation(
    event: &Event,
    violation: &SchemaViolation,
    patch: &mut Patch,
) -> Option<String> {
    let &SchemaViolation { parent, key, value, .. } = violation;
    let Some(expected_schema) = violation.expected.filter(|_| !violation.optional) else {
        patch.remove_value(value);
        return Some(format!("removed {key:.60}"));
    };
    let get_value_text = || {
        value.get_string().unwrap_or_else(|| String::from_utf8_lossy(value.get_raw_bytes()).into())
    };
    let (json, description) = match expected_schema {
        ValueSchema::Reference("source") => {
            let kind = value
                .get("kind")
                .get_string()
                .filter(|kind| !kind.is_empty())
                .unwrap_or("unknown".into());
            (
                json!({"kind": "plugin", "plugin": kind}).to_string().into(),
                format!("converted the source kind {kind:.60} to a plugin source"),
            )
        }
        ValueSchema::Reference("block") => {
            (messages::convert_to_text_block(value), "converted an unknown block to text".into())
        }
        ValueSchema::List(item_schema)
            if matches!(**item_schema, ValueSchema::Reference("block")) =>
        {
            (messages::convert_to_blocks(value), "converted the content to an array".into())
        }
        ValueSchema::Text if value.is_non_null() => {
            (quote_string(&get_value_text()).into(), format!("converted {key} to a string"))
        }
        ValueSchema::Name if key == "id" => {
            (quote_string(&messages::generate_id(event, parent)).into(), "set a missing id".into())
        }
        // An empty default message would mask the loss of the real one.
        ValueSchema::Reference("prompt" | "reply" | "result") => return None,
        _ if key == "data" && event.surface_op.is_some() => return None,
        _ => (
            build_default_value(SchemaTable::for_version(event.version), expected_schema)?
                .into_bytes(),
            format!("set {key}"),
        ),
    };
    if value.exists() {
        patch.replace_value(value, json)
    } else {
        patch.set_member(parent, key, json)
    }
    Some(description)
}

/// Returns the minimal JSON value that satisfies `schema`, or `None` if there is no safe default.
fn build_default_value(table: &SchemaTable, schema: &ValueSchema) -> Option<String> {
    Some(match schema {
        ValueSchema::Any | ValueSchema::Nullable(_) => "null".into(),
        ValueSchema::Text => quote_string(""),
        ValueSchema::Name => quote_string("unknown"),
        ValueSchema::Bool => "false".into(),
        ValueSchema::True => "true".into(),
        ValueSchema::Count
        | ValueSchema::Integer
        | ValueSchema::Number
        | ValueSchema::NonNegativeNumber => "0".into(),
        ValueSchema::Positive => "1".into(),
        ValueSchema::Constant(number) => number.to_string(),
        ValueSchema::Enum(variants) => quote_string(variants[0]),
        ValueSchema::List(_) => "[]".into(),
        ValueSchema::HttpStatus | ValueSchema::EarlierSeq => return None,
        ValueSchema::Reference(name) => {
            let is_object_entry = |named_entry: &(_, &ObjectSchema)| {
                matches!(named_entry.1, ObjectSchema::Object { .. })
            };
            let (_, entry) = table
                .get_entry(name)
                .filter(is_object_entry)
                .or_else(|| table.get_entry(&format!("{name}/")))?;
            let ObjectSchema::Object { members, .. } = entry else { return None };
            let required_members = members.iter().filter(|member| !member.optional);
            let members = required_members.map(|member| {
                Some(format!(
                    "{}:{}",
                    quote_string(member.key),
                    build_default_value(table, &member.schema)?
                ))
            });
            format!("{{{}}}", members.collect::<Option<Vec<_>>>()?.join(","))
        }
    })
}

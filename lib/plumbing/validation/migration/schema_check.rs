//! Validates an event against the migration schemas and reports each violation.

use std::{fmt, sync::LazyLock};

use foldhash::HashMap;

use super::schemas;
use crate::{codec::json::Json, events::Event};

#[derive(Clone)]
pub enum ValueSchema {
    Any,
    Text,
    /// A non-empty string.
    Name,
    Bool,
    True,
    Count,
    Positive,
    Integer,
    Number,
    NonNegativeNumber,
    HttpStatus,
    EarlierSeq,
    Constant(u64),
    Enum(Vec<&'static str>),
    Nullable(Box<ValueSchema>),
    List(Box<ValueSchema>),
    Reference(&'static str),
}

#[derive(Clone)]
pub struct FieldSchema {
    pub key: &'static str,
    pub optional: bool,
    pub schema: ValueSchema,
}

pub enum ObjectSchema {
    Object { members: Vec<FieldSchema>, allows_extra_keys: bool },
    TaggedUnion(&'static str),
}

pub struct SchemaTable {
    entries: HashMap<&'static str, ObjectSchema>,
    event_types: Vec<&'static str>,
}

impl ValueSchema {
    fn from_spec(spec: &'static str) -> Self {
        match (spec, spec.split_at(1)) {
            ("any", _) => Self::Any,
            ("text", _) => Self::Text,
            ("name", _) => Self::Name,
            ("bool", _) => Self::Bool,
            ("true", _) => Self::True,
            ("count", _) => Self::Count,
            ("positive", _) => Self::Positive,
            ("integer", _) => Self::Integer,
            ("number", _) => Self::Number,
            ("amount", _) => Self::NonNegativeNumber,
            ("status", _) => Self::HttpStatus,
            ("earlier", _) => Self::EarlierSeq,
            (_, ("#", number)) => {
                Self::Constant(number.parse().expect("# in a schema precedes an integer"))
            }
            (_, ("~", inner)) => Self::Nullable(Self::from_spec(inner).into()),
            (_, ("[", inner)) => Self::List(Self::from_spec(&inner[..inner.len() - 1]).into()),
            _ if spec.contains('|') => Self::Enum(spec.split_terminator('|').collect()),
            _ => Self::Reference(spec),
        }
    }
}

impl SchemaTable {
    pub fn for_version(version: u64) -> &'static Self {
        static TABLES: [LazyLock<SchemaTable>; 3] = [
            LazyLock::new(|| SchemaTable::new('0')),
            LazyLock::new(|| SchemaTable::new('1')),
            LazyLock::new(|| SchemaTable::new('2')),
        ];
        &TABLES[version.min(2) as usize]
    }

    fn new(version: char) -> Self {
        let select_for_version =
            |&(name, spec): &(&'static str, &'static str)| match name.split_once(' ') {
                Some((versions, name)) => versions.contains(version).then_some((name, spec)),
                None => Some((name, spec)),
            };
        let specs: HashMap<_, _> = schemas::EVENT_SCHEMAS
            .iter()
            .chain(schemas::COMPONENT_SCHEMAS)
            .filter_map(select_for_version)
            .collect();
        let parse_entry = |spec: &'static str| {
            if let Some(key) = spec.strip_prefix('>') {
                return ObjectSchema::TaggedUnion(key);
            }
            let mut tokens = Vec::from_iter(spec.split_whitespace());
            let mut members = Vec::new();
            let mut allows_extra_keys = false;
            while let Some(token) = tokens.pop() {
                if let Some(base_name) = token.strip_prefix('+') {
                    tokens.extend(specs[base_name].split_whitespace());
                } else if let Some((key, schema)) = token.split_once(':') {
                    let (key, optional) = (key.trim_end_matches('?'), key.ends_with('?'));
                    members.insert(
                        0,
                        FieldSchema { key, optional, schema: ValueSchema::from_spec(schema) },
                    );
                } else {
                    allows_extra_keys = true;
                }
            }
            ObjectSchema::Object { members, allows_extra_keys }
        };
        let mut event_types: Vec<_> = schemas::EVENT_SCHEMAS
            .iter()
            .filter_map(select_for_version)
            .map(|(name, _)| name)
            .collect();
        event_types.sort_unstable();
        Self {
            entries: specs.iter().map(|(&name, spec)| (name, parse_entry(spec))).collect(),
            event_types,
        }
    }

    pub fn get_entry(&self, name: &str) -> Option<(&'static str, &ObjectSchema)> {
        self.entries.get_key_value(name).map(|(&name, entry)| (name, entry))
    }

    pub fn has_type(&self, name: &str) -> bool {
        self.event_types.binary_search(&name).is_ok()
    }
}

/// One value in an event that does not match its schema.
pub struct SchemaViolation<'a, 's> {
    /// The object or array that contains or lacks the value.
    pub parent: Json<'a>,
    pub key: &'a str,
    pub value: Json<'a>,
    /// `None` if the schema does not allow `key`.
    pub expected: Option<&'s ValueSchema>,
    pub optional: bool,
}

impl fmt::Display for SchemaViolation<'_, '_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (self.expected, self.value.exists()) {
            (None, _) => write!(formatter, "the key {:.60}", self.key),
            (Some(_), false) => write!(formatter, "an event that lacks {}", self.key),
            (Some(_), true) => write!(formatter, "{}: {}", self.key, self.value),
        }
    }
}

/// Calls `on_violation` for each schema violation in the data of `event`, whose type must be known.
pub fn for_each_violation(event: &Event, on_violation: &mut dyn FnMut(SchemaViolation)) {
    let table = SchemaTable::for_version(event.version);
    let name = event.get_type_name();
    let data = event.data;
    let is_flat = event.version == 0
        && data.get("content").exists()
        && ["message", "id", "role"].iter().all(|key| !data.get(key).exists());
    let flat_entry = is_flat.then(|| table.get_entry(&format!("flat {name}"))).flatten();
    if let Some((name, _)) = flat_entry.or(table.get_entry(&name)) {
        SchemaVisitor { table, seq: event.seq, on_violation }.check_value(
            event.json,
            "data",
            data,
            &ValueSchema::Reference(name),
            false,
        );
    }
}

struct SchemaVisitor<'w> {
    table: &'static SchemaTable,
    seq: u64,
    on_violation: &'w mut dyn FnMut(SchemaViolation),
}

impl SchemaVisitor<'_> {
    fn check_value(
        &mut self,
        parent: Json,
        key: &str,
        value: Json,
        schema: &ValueSchema,
        optional: bool,
    ) {
        let is_valid = match schema {
            ValueSchema::Any => value.exists(),
            ValueSchema::Text => value.is_string(),
            ValueSchema::Name => value.is_non_empty_string(),
            ValueSchema::Bool => value.is_bool(),
            ValueSchema::True => value.is_true(),
            ValueSchema::Count => value.is_u64(),
            ValueSchema::Positive => value.is_positive_integer(),
            ValueSchema::Integer => value.as_i64().is_some(),
            ValueSchema::Number => value.as_f64().is_some(),
            ValueSchema::NonNegativeNumber => value.as_f64().is_some_and(f64::is_sign_positive),
            ValueSchema::HttpStatus => {
                value.as_u64().is_some_and(|status| (100..600).contains(&status))
            }
            ValueSchema::EarlierSeq => value.as_u64().is_some_and(|seq| seq < self.seq),
            ValueSchema::Constant(number) => value.as_u64() == Some(*number),
            ValueSchema::Enum(values) => value.equals_any_str(values),
            ValueSchema::Nullable(_) if value.is_null() => true,
            ValueSchema::Nullable(inner) => {
                return self.check_value(parent, key, value, inner, optional);
            }
            ValueSchema::List(inner) => {
                value
                    .iter_items()
                    .for_each(|item| self.check_value(value, key, item, inner, false));
                value.is_array()
            }
            ValueSchema::Reference(name) => value.is_object() && self.check_object(value, name),
        };
        if !is_valid {
            (self.on_violation)(SchemaViolation {
                parent,
                key,
                value,
                expected: Some(schema),
                optional,
            });
        }
    }

    /// Returns `false` if no schema named `name` applies to `object`.
    fn check_object(&mut self, object: Json, name: &str) -> bool {
        let (members, allows_extra_keys) = match self.table.get_entry(name) {
            None => return false,
            Some((_, ObjectSchema::Object { members, allows_extra_keys: open })) => (members, open),
            Some((_, ObjectSchema::TaggedUnion(key))) => {
                let tag = object.get(key);
                let tag_value =
                    tag.get_text().filter(|text| !text.is_empty() && !text.contains('/'));
                let variant_name = format!(
                    "{name}/{}",
                    tag_value.as_deref().unwrap_or(if tag.exists() { "*" } else { "" })
                );
                let is_known = self.table.get_entry(&variant_name).is_some() || !tag.exists();
                return self.check_object(
                    object,
                    &if is_known { variant_name } else { format!("{name}/*") },
                );
            }
        };
        for FieldSchema { key, optional, schema: shape } in members {
            if !optional || object.get(key).exists() {
                self.check_value(object, key, object.get(key), shape, *optional);
            }
        }
        for (key, value) in object.iter_members().filter(|(key, _)| {
            !allows_extra_keys && !members.iter().any(|member| key.equals_str(member.key))
        }) {
            let key = &key.get_text().unwrap_or_default();
            (self.on_violation)(SchemaViolation {
                parent: object,
                key,
                value,
                expected: None,
                optional: true,
            });
        }
        true
    }
}

//! Reads a JSON object's top-level fields with serde_json, as a reference for usher's own parser.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

/// The JSON text of each field's value, by the field's name. If a name repeats, the last one wins.
pub type Fields = BTreeMap<String, String>;

/// Returns the fields of a JSON object, or `None` if `json` is anything else.
pub fn parse_fields(json: &[u8]) -> Option<Fields> {
    let raw_values: BTreeMap<String, &RawValue> = serde_json::from_slice(json).ok()?;
    let fields = raw_values
        .into_iter()
        .map(|(name, value)| (name, value.get().into()));
    Some(fields.collect())
}

/// Returns the JSON text of a field's value, or `None` if the field is missing or null.
pub fn raw_field<'a>(fields: &'a Fields, name: &str) -> Option<&'a [u8]> {
    fields
        .get(name)
        .filter(|value| *value != "null")
        .map(String::as_bytes)
}

/// Returns a field's value if it is a string.
pub fn string_field(fields: &Fields, name: &str) -> Option<String> {
    serde_json::from_slice(raw_field(fields, name)?).ok()
}

//! Checks the fields of a request that creates or changes an API key, and applies them.
//!
//! The body is read field by field, and not as a struct. That lets an error name the field and a
//! fix, and tells a field that is left out from one that is `null`.

use serde_json::{Map, Value, json};

use crate::{
    config::{Config, values},
    protocol::keys::KeySettings,
    text::{excerpt, suggest},
};

/// A JSON object whose fields are not yet checked.
pub type JsonObject = Map<String, Value>;

/// The most characters of a wrong name that an error quotes.
const MAX_QUOTED: usize = 60;

/// Returns `settings` with `changes` applied, or says what is wrong with a change. A field that is
/// left out stays as it is, and `null` lifts a restriction. A change may name only the endpoints
/// and teams of `config`, but a setting that is left as it is may name one that has gone.
pub fn apply_changes(
    settings: &KeySettings,
    changes: JsonObject,
    config: &Config,
) -> Result<KeySettings, String> {
    // A struct always becomes an object, and its fields are the names that a change may have.
    let Value::Object(mut fields) = json!(settings) else {
        return Ok(settings.clone());
    };
    for (name, value) in changes {
        if !fields.contains_key(&name) {
            let known_names: Vec<_> = fields.keys().map(String::as_str).collect();
            return Err(format!(
                "unknown field `{}`; {}",
                excerpt(&name, MAX_QUOTED),
                suggest(&name, &known_names)
            ));
        }
        let value = parse_field(&name, value, config).map_err(|why| format!("{name}: {why}"))?;
        fields.insert(name, value);
    }
    serde_json::from_value(fields.into()).map_err(|error| error.to_string())
}

/// Checks one field's value, and returns it in the form that [`KeySettings`] deserializes.
fn parse_field(name: &str, value: Value, config: &Config) -> Result<Value, String> {
    // The config file's parsers read text, so `600` and `"600"` mean the same.
    let text = match &value {
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    match name {
        // These two arms are above the one that accepts `null`, because their fields cannot be `null`.
        "priority" => values::priority(&text).map(Value::from),
        "allow_fallback" => values::boolean(&text).map(Value::from),
        _ if value.is_null() => Ok(Value::Null),
        "expires_at" => values::timestamp(&text).map(|time| json!(time)),
        "endpoints" => check_endpoints(&value, config).map(|()| value),
        "team" if !value.is_string() => Err("must be a team's name, or null for none".into()),
        "team" => config.find_team(&text).map(|_| value),
        "dollars_per_day" | "dollars_per_month" => values::dollar_budget(&text).map(Value::from),
        "tokens_per_day" | "tokens_per_month" => values::token_budget(&text).map(Value::from),
        // Every other field is a limit on rate or concurrency.
        _ => values::positive_count(&text).map(Value::from),
    }
}

/// Checks that `value` is a list of the names of existing endpoints.
fn check_endpoints(value: &Value, config: &Config) -> Result<(), String> {
    let endpoint_names: Vec<_> = config
        .endpoints
        .iter()
        .map(|endpoint| &*endpoint.name)
        .collect();
    let Value::Array(items) = value else {
        return Err("must be a list of names, or null for all".into());
    };
    for item in items {
        let name = item.as_str();
        if !name.is_some_and(|name| endpoint_names.contains(&name)) {
            return Err(format!(
                "there is no endpoint {}; {}",
                excerpt(&item.to_string(), MAX_QUOTED),
                suggest(name.unwrap_or_default(), &endpoint_names)
            ));
        }
    }
    Ok(())
}

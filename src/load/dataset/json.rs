//! One row of a JSON file: a conversation, a prompt, or a line of a Mooncake trace.

use std::time::Duration;

use serde_json::Value;

use super::{Format, Row, values};

pub fn row(bytes: &[u8]) -> Result<(Format, Row), String> {
    let json = values::text(bytes)?.trim_end_matches(',');
    let mut row: Value = serde_json::from_str(json).map_err(|error| {
        let why = error.to_string();
        format!(
            "it is not valid JSON ({})",
            why.split(" at line ").next().unwrap_or_default()
        )
    })?;
    if let Value::String(text) = row {
        return Ok((
            Format::Prompts,
            Row::Prompt {
                text,
                max_tokens: None,
            },
        ));
    }
    let max_tokens = [
        "outputtokens",
        "outputlength",
        "maxtokens",
        "maxnewtokens",
        "maxcompletiontokens",
    ];
    let max_tokens = take(&mut row, &max_tokens).map(plain);
    let limit = || {
        max_tokens
            .as_deref()
            .map(|count| values::tokens("output_tokens", count))
            .transpose()
    };
    let is_request = row.get("messages").is_some();
    if let Some(turns) = take(&mut row, &["conversations", "conversation", "messages"]) {
        let Value::Array(turns) = turns else {
            return Err("`conversations` is not a list".into());
        };
        let spoken = turns
            .into_iter()
            .filter(|turn| turn["from"] != "system" && turn["role"] != "system");
        let said = spoken
            .map(|mut turn| string(take(&mut turn, &["value", "content"]), "a turn's `value`"));
        let mut said: Vec<String> = said.collect::<Result<_, _>>()?;
        // A chat request has no reply yet.
        Ok(match said.len() {
            1 if is_request => (
                Format::ShareGpt,
                Row::Prompt {
                    text: said.remove(0),
                    max_tokens: limit()?,
                },
            ),
            _ => (Format::ShareGpt, Row::Conversation(said)),
        })
    } else if let Some(text) = take(&mut row, &["prompt", "text", "inputs"]) {
        Ok((
            Format::Prompts,
            Row::Prompt {
                text: string(Some(text), "the prompt")?,
                max_tokens: limit()?,
            },
        ))
    } else if let Some(input) = take(&mut row, &["inputlength"]) {
        let at = take(&mut row, &["timestamp"])
            .map(plain)
            .ok_or("it has no `timestamp`")?;
        let at = values::offset("timestamp", &at, Duration::from_millis(1))?;
        let output = values::tokens(
            "output_length",
            &max_tokens.ok_or("it has no `output_length`")?,
        )?;
        let blocks = match take(&mut row, &["hashids"]).unwrap_or(Value::Array(Vec::new())) {
            Value::Array(ids) => ids
                .into_iter()
                .map(|id| {
                    id.as_u64()
                        .or_else(|| Some(plain(id).parse::<f64>().ok()? as i64 as u64))
                })
                .collect(),
            _ => None,
        };
        let blocks = blocks.ok_or("`hash_ids` is not a list of numbers")?;
        Ok((
            Format::Mooncake,
            Row::Arrival {
                at,
                input: values::tokens("input_length", &plain(input))?,
                output,
                blocks,
            },
        ))
    } else {
        Err("it has none of `prompt`, `text`, `conversations` and `input_length`".into())
    }
}

/// The first of these keys that is there and is not `null`.
fn take(object: &mut Value, names: &[&str]) -> Option<Value> {
    let object = object.as_object_mut()?;
    names.iter().find_map(|name| {
        object
            .iter_mut()
            .find(|(key, value)| values::is_named(key, name) && !value.is_null())
            .map(|(_, value)| value.take())
    })
}

fn string(value: Option<Value>, what: &str) -> Result<String, String> {
    if let Some(Value::String(text)) = value {
        Ok(text)
    } else {
        Err(format!("{what} is missing, or is not text"))
    }
}

/// A number as text, in quotes or not. JSON's point is always a decimal one, so `4.808` must not read as thousands.
fn plain(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Number(number) if number.is_f64() => {
            format!("{:.6}", number.as_f64().unwrap_or_default())
        }
        other => other.to_string(),
    }
}

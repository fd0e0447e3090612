//! Parses one row of a JSON dataset: a conversation, a prompt, or a request of a Mooncake trace.
//! Such a trace records the time and lengths of each request, and ids for the blocks of its prompt,
//! but no text.
//!
//! `take_field` ignores case and punctuation, so `"maxtokens"` here stands for `max_tokens`,
//! `maxTokens` and so on. Each error is a message for the user, which follows "line N: ", so its
//! "it" is the row.

use std::time::Duration;

use serde_json::Value;

use super::{DatasetFormat, ParsedRow, Row, values};

/// The keys under which datasets give a row's output length, in order of preference.
const OUTPUT_LENGTH_KEYS: [&str; 5] = [
    "outputtokens",
    "outputlength",
    "maxtokens",
    "maxnewtokens",
    "maxcompletiontokens",
];

/// Parses one JSON value, and tells its format from the keys that it has.
pub fn parse_row(bytes: &[u8]) -> ParsedRow {
    let mut row = parse_json(bytes)?;
    if let Value::String(text) = row {
        let max_tokens = None;
        return Ok((DatasetFormat::Prompts, Row::Prompt { text, max_tokens }));
    }

    let output_length = take_field(&mut row, &OUTPUT_LENGTH_KEYS).map(number_text);
    let is_chat_request = row.get("messages").is_some();

    if let Some(turns) = take_field(&mut row, &["conversations", "conversation", "messages"]) {
        let mut messages = parse_messages(turns)?;
        // A chat request with one message has no reply yet, so it is a prompt.
        let row = if is_chat_request && messages.len() == 1 {
            prompt_row(messages.remove(0), output_length)?
        } else {
            Row::Conversation(messages)
        };
        Ok((DatasetFormat::ShareGpt, row))
    } else if let Some(prompt) = take_field(&mut row, &["prompt", "text", "inputs"]) {
        let text = expect_string(Some(prompt), "the prompt")?;
        Ok((DatasetFormat::Prompts, prompt_row(text, output_length)?))
    } else if let Some(input_length) = take_field(&mut row, &["inputlength"]) {
        let row = mooncake_row(row, &number_text(input_length), output_length)?;
        Ok((DatasetFormat::Mooncake, row))
    } else {
        Err("it has none of `prompt`, `text`, `conversations` and `input_length`".into())
    }
}

fn parse_json(bytes: &[u8]) -> Result<Value, String> {
    // Lines that were copied out of an array still end in commas.
    let json = values::parse_utf8(bytes)?.trim_end_matches(',');
    serde_json::from_str(json).map_err(|error| {
        // serde counts lines within the row, which would contradict the line in the file.
        let message = error.to_string();
        let without_position = message.split(" at line ").next().unwrap_or_default();
        format!("it is not valid JSON ({without_position})")
    })
}

/// Returns the text of each message of a conversation, apart from system messages.
fn parse_messages(turns: Value) -> Result<Vec<String>, String> {
    let Value::Array(turns) = turns else {
        return Err("`conversations` is not a list".into());
    };
    let mut messages = Vec::new();
    for mut turn in turns {
        if turn["from"] != "system" && turn["role"] != "system" {
            let text = take_field(&mut turn, &["value", "content"]);
            messages.push(expect_string(text, "a turn's `value`")?);
        }
    }
    Ok(messages)
}

fn prompt_row(text: String, output_length: Option<String>) -> Result<Row, String> {
    let max_tokens = match output_length {
        Some(count) => Some(values::parse_token_count("output_tokens", &count)?),
        None => None,
    };
    Ok(Row::Prompt { text, max_tokens })
}

/// Parses a request of a Mooncake trace, whose two lengths were already taken out of `row`.
fn mooncake_row(
    mut row: Value,
    input_length: &str,
    output_length: Option<String>,
) -> Result<Row, String> {
    let timestamp = take_field(&mut row, &["timestamp"]).ok_or("it has no `timestamp`")?;
    let unit = Duration::from_millis(1);
    let arrival = values::parse_offset("timestamp", &number_text(timestamp), unit)?;
    let output_length = output_length.ok_or("it has no `output_length`")?;
    let output_tokens = values::parse_token_count("output_length", &output_length)?;
    let block_ids = match take_field(&mut row, &["hashids"]) {
        Some(ids) => parse_block_ids(ids).ok_or("`hash_ids` is not a list of numbers")?,
        None => Vec::new(),
    };
    let input_tokens = values::parse_token_count("input_length", input_length)?;
    Ok(Row::Traced {
        arrival,
        input_tokens,
        output_tokens,
        block_ids,
    })
}

/// Parses a list of ids. Only their equality matters, so an id may also be negative, quoted, or
/// written as a float.
fn parse_block_ids(ids: Value) -> Option<Vec<u64>> {
    let Value::Array(ids) = ids else {
        return None;
    };
    let parse_id = |id: Value| match id.as_u64() {
        Some(id) => Some(id),
        None => Some(number_text(id).parse::<f64>().ok()? as i64 as u64),
    };
    ids.into_iter().map(parse_id).collect()
}

/// Takes out of `object` the value of the first of `names` that it has and that is not `null`.
fn take_field(object: &mut Value, names: &[&str]) -> Option<Value> {
    let fields = object.as_object_mut()?;
    for name in names {
        for (key, value) in fields.iter_mut() {
            if values::name_matches(key, name) && !value.is_null() {
                return Some(value.take());
            }
        }
    }
    None
}

/// Returns the string in `value`, or an error that calls the value `description`.
fn expect_string(value: Option<Value>, description: &str) -> Result<String, String> {
    match value {
        Some(Value::String(text)) => Ok(text),
        _ => Err(format!("{description} is missing, or is not text")),
    }
}

/// Returns a number, quoted or not, as text for the parsers in [`values`].
fn number_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        // A point in a JSON number is always a decimal point. With six decimals, `4.808` cannot be
        // read as a number with its thousands set apart.
        Value::Number(number) if number.is_f64() => {
            format!("{:.6}", number.as_f64().unwrap_or_default())
        }
        other => other.to_string(),
    }
}

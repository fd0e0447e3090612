//! Reads and extends a request's list of messages, without building the megabytes of JSON that the
//! messages may hold.

use serde::Deserialize;
use serde_json::Value;

use super::Obstacle;
use crate::json::{Object, to_json};

/// The fields that say who has written a message.
#[derive(Deserialize)]
struct Author<'a> {
    role: Option<&'a str>,
    /// In the Responses API, a model's reasoning has this type and no role.
    #[serde(rename = "type")]
    kind: Option<&'a str>,
}

/// Tells whether the last message in the list `field` is the model's own.
pub fn ends_with_model(body: &Object, field: &str) -> Result<bool, Obstacle> {
    let authors: Vec<Author> = body.peek(field).ok_or(Obstacle::Option)?;
    let last = authors.last().ok_or(Obstacle::Option)?;
    Ok(last.role == Some("assistant") || last.kind == Some("reasoning"))
}

/// Adds a message to the list `field`, which is not empty.
pub fn append_message(body: &mut Object, field: &str, message: &Value) -> Result<(), Obstacle> {
    let unclosed_list = body.raw(field).and_then(|list| list.strip_suffix(b"]"));
    let unclosed_list = unclosed_list.ok_or(Obstacle::Option)?;
    let list = [unclosed_list, b",", &to_json(message), b"]"].concat();
    body.set_raw(field, list.into());
    Ok(())
}

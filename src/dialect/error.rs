//! The ways in which an engine's reply can be bad, and how to find the message in an engine's
//! error. A *frame* is one piece of a streamed reply, or the whole of a *plain* (not streamed) one.

use http::StatusCode;
use serde::Deserialize;
use serde_json::Value;

use crate::text::excerpt;

/// The longest excerpt of an engine's own error message that is passed on, in characters.
pub(super) const MAX_MESSAGE: usize = 300;
/// The longest excerpts of the parser's error, and of the frame itself, in the message about a
/// malformed frame. They keep that message to about one line.
const MAX_PARSE_ERROR: usize = 120;
const MAX_QUOTED_FRAME: usize = 80;
/// The bytes of a malformed frame that are decoded for its excerpt. The frame may be megabytes
/// long.
const QUOTED_FRAME_BYTES: usize = 400;

/// Why a reply with status 200 is not a success.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ReplyError {
    /// The reply holds an error message from the engine.
    #[error("the engine reported an error: {0}")]
    Engine(String),
    /// The stream holds a refusal that a plain request would have got with this 4xx status. TGI
    /// sends its refusals this way.
    #[error("the engine refused the request: {1}")]
    Refused(StatusCode, String),
    #[error("the reply is not in the backend's format: {0}")]
    Malformed(String),
    /// A frame has more than this many bytes, or so has the text that usher collects to translate a
    /// reply into TGI's format.
    #[error("one event of the reply is larger than the limit of {0} bytes")]
    TooLarge(usize),
    #[error("the reply ended before its end marker")]
    Unfinished,
}

impl ReplyError {
    /// Tells whether the engine found the request invalid, so that any other worker would too. TGI
    /// gives such a refusal the status 422.
    pub fn is_invalid_request(&self) -> bool {
        matches!(self, Self::Refused(StatusCode::UNPROCESSABLE_ENTITY, _))
    }

    /// Makes the error for the value of a frame's `error` field.
    pub(super) fn from_engine(error: &Value) -> Self {
        Self::Engine(message_of(error))
    }
}

/// Parses a frame's JSON. The error quotes the start of the frame.
pub(super) fn parse_json<'a, T: Deserialize<'a>>(frame: &'a [u8]) -> Result<T, ReplyError> {
    serde_json::from_slice(frame).map_err(|error| {
        let start = String::from_utf8_lossy(&frame[..frame.len().min(QUOTED_FRAME_BYTES)]);
        ReplyError::Malformed(format!(
            "{} in `{}`",
            excerpt(&error.to_string(), MAX_PARSE_ERROR),
            excerpt(&start, MAX_QUOTED_FRAME)
        ))
    })
}

/// Fails with the engine's message if a frame's `error` field is set.
pub(super) fn check_error_field(error: Option<Value>) -> Result<(), ReplyError> {
    match error {
        Some(error) => Err(ReplyError::from_engine(&error)),
        None => Ok(()),
    }
}

/// Extracts the human-readable message from the body of any engine's error reply.
pub fn error_message(body: &[u8]) -> String {
    // Triton (TensorRT-LLM's server) writes even its refusals as server-sent events.
    match serde_json::from_slice(body.strip_prefix(b"data:").unwrap_or(body)) {
        Ok(json) => message_of(&json),
        Err(_) => excerpt(&String::from_utf8_lossy(body), MAX_MESSAGE),
    }
}

/// Digs the message out of a JSON error. Engines nest it under various names.
pub(super) fn message_of(error: &Value) -> String {
    let nested = ["error", "message", "detail"]
        .iter()
        .find_map(|name| error.get(name));
    if let Some(nested) = nested {
        return message_of(nested);
    }
    match error {
        Value::String(text) => excerpt(text, MAX_MESSAGE),
        other => excerpt(&other.to_string(), MAX_MESSAGE),
    }
}

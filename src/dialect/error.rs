//! The ways in which an engine's reply can be bad. A *frame* is one piece of a streamed reply, or
//! the whole of a *plain* (not streamed) one.

use serde::Deserialize;
use serde_json::Value;

use super::engine_error::EngineError;
use crate::{protocol::error_class::ErrorClass, text::excerpt};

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
    /// The reply holds an error event, which the API's clients recognize.
    #[error("the engine reported an error: {0}")]
    Engine(EngineError),
    /// The engine has given up in a way that the API's clients would take for a normal end.
    #[error("the engine gave up: {0}")]
    Aborted(EngineError),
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
    /// Tells whether this is an engine's report of an error that is not the client's mistake.
    pub(super) fn is_workers_fault(&self) -> bool {
        let is_engine_idle = false;
        match self {
            Self::Engine(error) | Self::Aborted(error) => {
                error.class(is_engine_idle) != ErrorClass::Client
            }
            Self::Malformed(_) | Self::TooLarge(_) | Self::Unfinished => false,
        }
    }

    /// Makes the error for the value of a frame's `error` field.
    pub(super) fn from_engine(error: &Value) -> Self {
        Self::Engine(EngineError::from_event(error))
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

//! How an HTTP call can fail, and short messages that say why.

use std::error::Error;

use http::StatusCode;

use crate::{
    dialect::error_message,
    protocol::error::{Cause, ErrorBody},
    text::excerpt,
};

// Text from another server goes into logs and replies, so it is cut to these numbers of characters.
// The first two apply to errors in usher's own shape. `error_message` has its own limit for others.
const MAX_CODE_LENGTH: usize = 40;
const MAX_MESSAGE_LENGTH: usize = 600;
const MAX_CAUSE_LENGTH: usize = 300;

/// Why a call to another server failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The connection failed or broke, or the call could not be made at all. The text says why.
    #[error("{0}")]
    Unreachable(String),
    /// No connection could be opened, so the server has not seen the call. The text says why.
    #[error("{0}")]
    NotConnected(String),
    #[error("no answer in time")]
    TimedOut,
    /// The server answered with a status other than 2xx.
    #[error("{message} (HTTP {})", status.as_u16())]
    Refused {
        status: StatusCode,
        /// The error code, if the body has the shape of usher's own errors.
        code: Option<String>,
        message: String,
    },
    /// The server answered with 2xx, but its body could not be parsed.
    #[error("its answer is not the expected JSON")]
    Unreadable,
    /// A `Transport` with its own health check (Vast's PyWorker) has found that the server cannot
    /// take requests. The text completes a sentence that starts with "the engine at URL".
    #[error("{0}")]
    Unhealthy(String),
}

impl CallError {
    /// Tells whether the server is known not to have seen the call.
    pub fn is_unsent(&self) -> bool {
        matches!(self, Self::NotConnected(_))
    }

    /// Tells whether another usher process has refused the call for this cause.
    pub fn has_cause(&self, cause: Cause) -> bool {
        matches!(self, Self::Refused { code: Some(code), .. } if code == cause.code())
    }

    /// Makes the error for a reply that has the shape of usher's own errors.
    pub fn refusal_by_usher(status: StatusCode, ErrorBody { error }: &ErrorBody) -> Self {
        Self::Refused {
            status,
            code: Some(excerpt(&error.code, MAX_CODE_LENGTH)),
            message: excerpt(&error.message, MAX_MESSAGE_LENGTH),
        }
    }

    /// Makes the error for a reply that is not 2xx, with the best message that its body offers.
    pub fn refusal(status: StatusCode, body: &[u8]) -> Self {
        if let Ok(body) = serde_json::from_slice(body) {
            return Self::refusal_by_usher(status, &body);
        }
        let mut message = error_message(body);
        let is_html = message.starts_with('<');
        if message.is_empty() || is_html {
            message = status.canonical_reason().unwrap_or("refused").into();
        }
        Self::Refused {
            status,
            code: None,
            message,
        }
    }
}

impl From<reqwest::Error> for CallError {
    fn from(error: reqwest::Error) -> Self {
        if error.is_timeout() {
            Self::TimedOut
        } else {
            Self::Unreachable(root_cause(&error))
        }
    }
}

/// Says briefly why a reqwest call failed, without its URL.
pub fn root_cause(error: &reqwest::Error) -> String {
    if error.is_timeout() {
        CallError::TimedOut.to_string()
    } else {
        innermost_message(error)
    }
}

/// Returns the message of the last error in a chain of sources, without any OS error number. Two
/// common certificate errors are replaced by messages that name the fix.
pub fn innermost_message(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let message = error.to_string();
    if message.contains("UnknownIssuer") {
        return "its certificate is not from a known authority; give that authority with --ca-cert"
            .into();
    }
    if message.contains("CaUsedAsEndEntity") {
        return "its certificate is an authority's; make one with \
                `openssl req … -addext basicConstraints=CA:FALSE`"
            .into();
    }
    let without_number = message.split(" (os error").next().unwrap_or_default();
    excerpt(without_number, MAX_CAUSE_LENGTH)
}

//! Why a load-test request failed, in a form that reports can count and show.

use crate::{
    dialect::ReplyError,
    http::{client::CallError, route_client::RouteError},
};

/// The [`Failure::cause`] that blames the tester's machine. A call for a ticket never gets it.
pub const OUT_OF_SOCKETS: &str = "tester out of sockets";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    /// A short name, such as `HTTP 503`, under which failures of the same kind are counted.
    pub cause: String,
    /// The full error message.
    pub detail: String,
}

impl Failure {
    pub fn new(cause: impl Into<String>, detail: impl ToString) -> Self {
        Self {
            cause: cause.into(),
            detail: detail.to_string(),
        }
    }

    /// Classifies a failed HTTP call to the worker or engine at `url`.
    pub fn from_call(url: &str, error: CallError) -> Self {
        match error {
            CallError::Refused {
                status, message, ..
            } => Self::new(format!("HTTP {}", status.as_u16()), message),
            CallError::Unreachable(why) | CallError::NotConnected(why)
                if is_out_of_sockets(&why) =>
            {
                Self::new(
                    OUT_OF_SOCKETS,
                    format!("{why}; raise `ulimit -n` or ip_local_port_range"),
                )
            }
            other => Self::new("no connection", format!("{url} does not answer ({other})")),
        }
    }
}

/// Recognises the messages of `EMFILE` (no file descriptor left) and `EADDRNOTAVAIL` (no port
/// left).
fn is_out_of_sockets(message: &str) -> bool {
    message.contains("open files") || message.contains("assign requested address")
}

impl From<RouteError> for Failure {
    fn from(error: RouteError) -> Self {
        match &error {
            RouteError::Refused { status, code, .. } => {
                Self::new(format!("route: {status} {code}"), &error)
            }
            _ => Self::new("route: no connection", error),
        }
    }
}

impl From<ReplyError> for Failure {
    fn from(error: ReplyError) -> Self {
        let cause = match error {
            ReplyError::Engine(_) | ReplyError::Aborted(_) => "error inside a 200",
            ReplyError::Malformed(_) | ReplyError::TooLarge(_) => "unreadable reply",
            ReplyError::Unfinished => "no end marker",
        };
        Self::new(cause, error)
    }
}

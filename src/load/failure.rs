//! Why a request did not succeed.

use crate::{
    dialect::ReplyError,
    http::{client::CallError, route_client::RouteError},
};

/// The cause of a failure that is the tester's machine's, not the server's.
pub const OUT_OF_SOCKETS: &str = "tester out of sockets";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    /// A short name under which like failures are counted.
    pub cause: String,
    pub detail: String,
}

impl Failure {
    pub fn new(cause: impl Into<String>, detail: impl ToString) -> Self {
        Self {
            cause: cause.into(),
            detail: detail.to_string(),
        }
    }

    pub fn of_call(url: &str, error: CallError) -> Self {
        match error {
            CallError::Refused {
                status, message, ..
            } => Self::new(format!("HTTP {}", status.as_u16()), message),
            CallError::Unreachable(why)
                if why.contains("open files") || why.contains("assign requested address") =>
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
            ReplyError::Engine(_) | ReplyError::Refused(..) => "error inside a 200",
            ReplyError::Malformed(_) | ReplyError::TooLarge(_) => "unreadable reply",
            ReplyError::Unfinished => "no end marker",
        };
        Self::new(cause, error)
    }
}

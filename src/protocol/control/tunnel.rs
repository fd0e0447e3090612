//! The messages of a tunnel: a connection that a sidecar opens to a gateway, and on which the
//! gateway then sends it requests.
//!
//! A tunnel is a WebSocket, which proxies and load balancers pass. Its binary messages carry
//! HTTP/2, with the gateway as the client and the sidecar as the server.
//!
//! The sidecar's own calls go through the tunnel too, so that behind a load balancer they reach the
//! gateway that has the tunnel. An HTTP/2 server cannot make calls, so the gateway fetches them by
//! long polling. It posts to [`NEXT_CALL_PATH`], and the reply is the next [`TunnelCall`]. The body
//! of its next post is the [`TunnelAnswer`]. The first call is a join, and all others are reports.
//! An empty body in place of an answer tells the sidecar to open another tunnel.

use serde::{Deserialize, Serialize};

use super::{JoinRequest, Report};
use crate::protocol::error::{ApiError, ErrorBody};

/// The gateway's route that turns a connection into a tunnel, for the bearer of a join token.
pub const TUNNEL_PATH: &str = "/workers/tunnel";
/// The sidecar's route, inside a tunnel, that answers with its next [`TunnelCall`].
pub const NEXT_CALL_PATH: &str = "/usher/next-call";
/// The header in which a sidecar that dials a load balancer names the gateway that it wants, by the
/// URL which that gateway advertises. Any other gateway refuses, and the sidecar dials again.
pub const WANTED_GATEWAY_HEADER: &str = "x-usher-gateway";
/// The header in which a sidecar that has joined before gives its id and its report secret, with a
/// space between them. It can then dial again even if the join token has changed since.
pub const REJOIN_HEADER: &str = "x-usher-rejoin";

/// A call from a sidecar to the gateway at the other end of its tunnel. A sender borrows its report.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TunnelCall<R = Report> {
    Join(JoinRequest),
    Report(R),
}

/// A gateway's answer to a [`TunnelCall`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TunnelAnswer<T> {
    Accepted(T),
    /// The status and the body with which the gateway would have refused the call over HTTP.
    Refused {
        status: u16,
        body: ErrorBody,
    },
}

impl<T> From<Result<T, ApiError>> for TunnelAnswer<T> {
    fn from(result: Result<T, ApiError>) -> Self {
        match result {
            Ok(response) => Self::Accepted(response),
            Err(error) => Self::Refused {
                status: error.cause.status().as_u16(),
                body: error.body(),
            },
        }
    }
}

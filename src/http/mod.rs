//! The HTTP server and client that the gateway, the sidecar and the commands share.
//!
//! Their limits and timeouts suit replies that stream for minutes. Inference requests to a worker
//! do not use this client: see [`crate::transport`].

pub mod client;
mod connection;
pub mod cors;
mod error_response;
mod linger;
pub mod request;
pub mod route_client;
pub mod server;
pub mod tls;
pub mod yielding;

/// The header with the id that follows a request through the logs of every hop.
pub const REQUEST_ID: http::HeaderName = http::HeaderName::from_static("x-request-id");
/// The header and value by which a worker says that another worker might serve the request that it
/// has refused. The status alone does not always show that.
pub const TRY_ELSEWHERE: (&str, &str) = ("x-usher-try-elsewhere", "1");
/// The headers of a stream of server-sent events. `x-accel-buffering` keeps an nginx in front of
/// usher from holding tokens back.
pub const EVENT_STREAM_HEADERS: [(&str, &str); 3] = [
    ("content-type", "text/event-stream"),
    ("cache-control", "no-cache"),
    ("x-accel-buffering", "no"),
];

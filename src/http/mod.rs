//! The HTTP server and client that the gateway, the sidecar and the commands share.
//!
//! Their limits and timeouts suit replies that stream for minutes. Inference requests to a worker
//! do not use this client: see [`crate::transport`].

mod activity;
mod answer;
pub mod body_memory;
pub mod client;
mod closing_order;
mod connection;
pub mod cors;
mod error_response;
mod linger;
pub mod multiplexed;
mod open_connections;
mod principal;
pub mod request;
pub mod route_client;
pub mod server;
pub mod tls;
pub mod upgrade;
pub mod yielding;

/// The header with the id that follows a request through the logs of every hop.
pub const REQUEST_ID: http::HeaderName = http::HeaderName::from_static("x-request-id");
/// The header and value by which a worker says that another worker might serve the request that it
/// has refused. The status alone does not always show that.
pub const TRY_ELSEWHERE: (&str, &str) = ("x-usher-try-elsewhere", "1");
/// The header by which a worker says whose fault the error in its reply is. Its value is the name
/// of an `ErrorClass`.
pub const ERROR_CLASS: http::HeaderName = http::HeaderName::from_static("x-usher-error-class");
/// The header by which a sidecar says that a request which it has failed has had no effect.
pub const NOT_STARTED: http::HeaderName = http::HeaderName::from_static("x-usher-not-started");
/// The header that names the fallback from which a reply comes.
pub const FALLBACK: http::HeaderName = http::HeaderName::from_static("x-usher-fallback");
/// The header that names the worker of an HTTP service from which a reply comes. A client sends it
/// back to keep a follow-up call on that worker.
pub const WORKER: http::HeaderName = http::HeaderName::from_static("x-usher-worker");
/// The header and value that keep an nginx in front of usher from holding a stream's tokens back.
pub const NO_BUFFERING: (&str, &str) = ("x-accel-buffering", "no");
/// The headers of a stream of server-sent events.
pub const EVENT_STREAM_HEADERS: [(&str, &str); 3] = [
    ("content-type", "text/event-stream"),
    ("cache-control", "no-cache"),
    NO_BUFFERING,
];
/// OpenAI's headers for a limit, what is left of it and when it is whole again: first for requests,
/// and then for tokens.
pub const RATE_LIMIT_HEADERS: [[http::HeaderName; 3]; 2] = [
    [
        http::HeaderName::from_static("x-ratelimit-limit-requests"),
        http::HeaderName::from_static("x-ratelimit-remaining-requests"),
        http::HeaderName::from_static("x-ratelimit-reset-requests"),
    ],
    [
        http::HeaderName::from_static("x-ratelimit-limit-tokens"),
        http::HeaderName::from_static("x-ratelimit-remaining-tokens"),
        http::HeaderName::from_static("x-ratelimit-reset-tokens"),
    ],
];

/// Sets a header to a name. Names from the config and workers' ids are always valid in a header.
pub fn set_name(headers: &mut http::HeaderMap, header: http::HeaderName, name: &str) {
    if let Ok(value) = http::HeaderValue::from_str(name) {
        headers.insert(header, value);
    }
}

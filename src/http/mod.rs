//! HTTP, with the defaults that long streams need.

pub mod client;
mod connection;
pub mod cors;
mod linger;
pub mod request;
pub mod route_client;
pub mod server;
pub mod tls;
pub mod turns;

use std::time::{SystemTime, UNIX_EPOCH};

pub const REQUEST_ID: http::HeaderName = http::HeaderName::from_static("x-request-id");
/// Marks a reply as a worker's failure that another worker need not share, where its status does not say so.
pub const TRY_ELSEWHERE: (&str, &str) = ("x-usher-try-elsewhere", "1");
/// The last one keeps an nginx in front from holding tokens back.
pub const EVENT_STREAM_HEADERS: [(&str, &str); 3] = [
    ("content-type", "text/event-stream"),
    ("cache-control", "no-cache"),
    ("x-accel-buffering", "no"),
];

pub fn unix_ms() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_millis() as u64)
}

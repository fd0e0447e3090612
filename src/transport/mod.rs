//! How bytes reach a worker.
//!
//! A [`Transport`] leads to one server: a sidecar, or an engine. Whoever holds one can send
//! requests there and probe it, without knowing an address or a protocol. [`HttpTransport`] calls a
//! URL, and a [`tunnel`] is a connection that the worker has opened. The gateway's Vast support has
//! a transport that also wraps and signs each request.

mod connector;
mod http1;
mod http_transport;
mod secret_filter;
pub mod tunnel;
mod upstream;

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Method};

pub use self::{connector::Connector, http_transport::HttpTransport, upstream::Upstream};
use crate::http::client::CallError;

/// The way to one sidecar or engine.
pub trait Transport: Send + Sync {
    /// Sends an inference request, and returns the reply as soon as its head has come.
    ///
    /// The engine's reply is `Ok` at any status.
    fn send<'a>(
        &'a self,
        request: InferenceRequest<'a>,
    ) -> BoxFuture<'a, Result<Upstream, CallError>>;

    /// Makes a short call that asks about the server, and returns the body of a 2xx reply.
    fn probe<'a>(&'a self, probe: Probe<'a>) -> BoxFuture<'a, Result<Bytes, CallError>>;

    /// Tells whether a probe reaches the route that it names.
    ///
    /// It does not if another vendor's sidecar stands in front of the engine. The transport then
    /// answers every probe with what it knows of that sidecar's health, and an empty body.
    fn probes_reach_routes(&self) -> bool {
        true
    }
}

/// An inference request, whose body is JSON unless `headers` say otherwise.
pub struct InferenceRequest<'a> {
    /// The HTTP method.
    pub method: Method,
    /// The route to call, with any query.
    pub path: &'a str,
    /// Headers to send beside those that describe the body.
    pub headers: HeaderMap,
    /// The body in pieces, which are written one after the other so that no prompt is copied.
    pub body: Vec<Bytes>,
    /// Whether the body goes as one WebSocket message, and not as a POST.
    pub over_websocket: bool,
}

/// A call with no body and a small reply.
pub struct Probe<'a> {
    /// The HTTP method.
    pub method: Method,
    /// The route to call.
    pub path: &'a str,
    /// Headers to send, such as the engine's API key.
    pub headers: HeaderMap,
    /// The time limit for the whole call.
    pub timeout: Duration,
    /// Reading stops once the reply is longer than this many bytes.
    pub max_reply: usize,
}

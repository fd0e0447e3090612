//! Who sent a request, and which of its headers travel on to the next hop.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use http::{HeaderMap, HeaderName, HeaderValue};

use super::BodyReader;
use crate::http::{REQUEST_ID, activity::Activity, principal::Principal};

/// A client's headers that reach an engine, beside the request id. Its key and cookies never do.
const FORWARDED_HEADERS: [&str; 5] = [
    "anthropic-version",
    "anthropic-beta",
    "openai-beta",
    "traceparent",
    "tracestate",
];
const MAX_REQUEST_ID_BYTES: usize = 64;

/// The sender of a request. The server puts one in the extensions of every request.
#[derive(Debug, Clone)]
pub struct Caller {
    /// The address at the other end of the connection.
    pub peer: SocketAddr,
    /// The connection that the request came on. A trial has none.
    connection: Option<Arc<Activity>>,
    request_id: HeaderValue,
    /// The request's headers that are named in [`FORWARDED_HEADERS`].
    forwarded: Vec<(HeaderName, HeaderValue)>,
}

impl Caller {
    /// Describes the sender of a request. Its request id is kept if that is safe to log, so that
    /// one id follows the request through every hop. Otherwise it gets a random one.
    pub(in crate::http) fn new(
        peer: SocketAddr,
        connection: Arc<Activity>,
        headers: &HeaderMap,
    ) -> Self {
        let request_id = match headers.get(REQUEST_ID) {
            Some(id) if is_safe_to_log(id.as_bytes()) => id.clone(),
            _ => rand::random::<u64>().into(),
        };
        let forwarded = headers
            .iter()
            .filter(|(name, _)| FORWARDED_HEADERS.contains(&name.as_str()))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        Self {
            peer,
            connection: Some(connection),
            request_id,
            forwarded,
        }
    }

    /// Makes the caller of a trial: a one-token request that a worker sends to its own engine, to
    /// see whether that still generates.
    pub fn trial() -> Self {
        Self {
            peer: (Ipv4Addr::UNSPECIFIED, 0).into(),
            connection: None,
            request_id: HeaderValue::from_static("trial"),
            forwarded: Vec::new(),
        }
    }

    /// Records that the request has shown a valid key, ticket or token. A listener at its limit
    /// then closes the request's connection only after those that have shown none.
    pub fn identify(&self, principal: &Principal) {
        if let Some(connection) = &self.connection {
            connection.identify(principal);
        }
    }

    /// Returns the reader for the request's body, and [identifies](Self::identify) the `principal`
    /// that its headers have shown.
    pub fn body_reader(&self, principal: Principal) -> BodyReader {
        self.identify(&principal);
        BodyReader::new(self.connection.clone(), principal)
    }

    /// Returns the headers to send to the next hop, with the request id among them.
    pub fn headers(&self) -> HeaderMap {
        let request_id = (REQUEST_ID, self.request_id.clone());
        self.forwarded.iter().cloned().chain([request_id]).collect()
    }

    /// Replaces the `traceparent` that goes to the next hop.
    pub fn set_trace_parent(&mut self, parent: String) {
        const NAME: HeaderName = HeaderName::from_static("traceparent");
        if let Ok(value) = HeaderValue::try_from(parent) {
            self.forwarded.retain(|(name, _)| name != NAME);
            self.forwarded.push((NAME, value));
        }
    }

    pub fn request_id(&self) -> &str {
        self.request_id.to_str().unwrap_or_default()
    }

    pub(in crate::http) fn into_request_id(self) -> HeaderValue {
        self.request_id
    }
}

fn is_safe_to_log(request_id: &[u8]) -> bool {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    (1..=MAX_REQUEST_ID_BYTES).contains(&request_id.len()) && request_id.iter().all(is_plain)
}

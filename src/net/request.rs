//! Reads the parts of a request, within bounds.

use std::{net::SocketAddr, time::Duration};

use axum::body::{Body, HttpBody};
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use http::{
    HeaderMap, HeaderValue,
    header::{AUTHORIZATION, EXPECT},
};
use tokio::time::timeout;

use super::REQUEST_ID;
use crate::wire::error::{ApiError, Cause};

/// The longest pause inside a body.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a refused body is read and thrown away. Closing at once would reset the connection, and many clients,
/// still writing, would never see the refusal.
const LINGER: Duration = Duration::from_secs(2);

/// Who sent a request. The server puts one in the extensions of each.
#[derive(Debug, Clone)]
pub struct Caller {
    pub peer: SocketAddr,
    request_id: HeaderValue,
}

impl Caller {
    /// Keeps the client's request id if it is fit for a log, so that one id follows a request through every hop.
    pub(super) fn new(peer: SocketAddr, headers: &HeaderMap) -> Self {
        let is_plain = |id: &&HeaderValue| {
            (1..=64).contains(&id.len())
                && id.as_bytes().iter().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(b))
        };
        let request_id = headers.get(REQUEST_ID).filter(is_plain).cloned();
        Self { peer, request_id: request_id.unwrap_or_else(|| rand::random::<u64>().into()) }
    }

    pub fn request_id(&self) -> &str {
        self.request_id.to_str().unwrap_or_default()
    }

    pub fn into_header(self) -> HeaderValue {
        self.request_id
    }
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

pub async fn read_body(headers: &HeaderMap, body: Body, limit: usize) -> Result<Bytes, ApiError> {
    let announced_too_much = body.size_hint().lower() > limit as u64;
    let mut chunks = body.into_data_stream();
    let mut whole = BytesMut::new();
    while !announced_too_much && whole.len() <= limit {
        match timeout(BODY_TIMEOUT, chunks.next()).await {
            Ok(None) => return Ok(whole.freeze()),
            Ok(Some(Ok(chunk))) => whole.extend_from_slice(&chunk),
            Ok(Some(Err(_))) => return Err(Cause::InvalidRequest.because("the request's body was cut short")),
            Err(_) => return Err(Cause::RequestTimeout.because(format!("the body stopped for {BODY_TIMEOUT:?}"))),
        }
    }
    // A client that asked for leave to send has sent nothing, and reading would give it that leave.
    if !(announced_too_much && headers.contains_key(EXPECT)) {
        tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = chunks.next().await {} }));
    }
    let limit = bytesize::ByteSize(limit as u64);
    Err(Cause::TooLarge.because(format!("the body is larger than the limit of {limit}; send less, or raise [limits]")))
}

//! Reads the parts of a request, within bounds.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use axum::{
    body::{Body, HttpBody},
    extract::{FromRequestParts, Path},
};
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION, request::Parts};
use tokio::time::{Instant, timeout_at};

use super::REQUEST_ID;
use crate::protocol::error::{ApiError, Cause};

/// A body gets this long, and a second more for each `SMALL` that has come.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const SMALL: usize = 64 << 10;
/// A ticket may be anywhere in a body, so strangers' bodies are read too. Large ones share this much memory, and small
/// ones are not counted, so that a flood of the first cannot lock out the second.
const UPLOAD_BUDGET: usize = 256 << 20;
static UPLOADING: AtomicUsize = AtomicUsize::new(0);

/// The only headers of a client that reach an engine. Its key and its cookies never do.
const PASSED_ON: [&str; 5] = [
    "anthropic-version",
    "anthropic-beta",
    "openai-beta",
    "traceparent",
    "tracestate",
];

/// Who sent a request. The server puts one in the extensions of each.
#[derive(Debug, Clone)]
pub struct Caller {
    pub peer: SocketAddr,
    request_id: HeaderValue,
    passed_on: Vec<(HeaderName, HeaderValue)>,
}

impl Caller {
    /// Keeps the client's request id if it is fit for a log, so that one id follows a request through every hop.
    pub(super) fn new(peer: SocketAddr, headers: &HeaderMap) -> Self {
        let is_plain = |id: &&HeaderValue| {
            (1..=64).contains(&id.len())
                && id
                    .as_bytes()
                    .iter()
                    .all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(b))
        };
        let request_id = headers.get(REQUEST_ID).filter(is_plain).cloned();
        let passed_on = headers
            .iter()
            .filter(|(name, _)| PASSED_ON.contains(&name.as_str()));
        let passed_on = passed_on
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        Self {
            peer,
            request_id: request_id.unwrap_or_else(|| rand::random::<u64>().into()),
            passed_on,
        }
    }

    /// A worker itself, trying its engine.
    pub fn trial() -> Self {
        Self {
            peer: ([0; 4], 0).into(),
            request_id: HeaderValue::from_static("trial"),
            passed_on: Vec::new(),
        }
    }

    /// For the next hop.
    pub fn headers(&self) -> HeaderMap {
        self.passed_on
            .iter()
            .cloned()
            .chain([(REQUEST_ID, self.request_id.clone())])
            .collect()
    }

    pub fn request_id(&self) -> &str {
        self.request_id.to_str().unwrap_or_default()
    }

    pub fn into_header(self) -> HeaderValue {
        self.request_id
    }
}

/// The one variable part of a route's path. Unlike axum's `Path`, it refuses in usher's shape.
pub struct Named(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let name = Path::from_request_parts(head, state)
            .await
            .map(|Path(name)| Self(name));
        name.map_err(|_| {
            Cause::InvalidRequest.because("the path is not UTF-8 once its %-escapes are read")
        })
    }
}

/// The header that [`bearer`] reads. A token that no header can hold is left out, so the server asks for one.
pub fn authorization(token: &str) -> Option<(HeaderName, HeaderValue)> {
    let mut value =
        HeaderValue::from_maybe_shared(Bytes::from(["Bearer ", token].concat())).ok()?;
    value.set_sensitive(true);
    Some((AUTHORIZATION, value))
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

pub async fn read_body(body: Body, limit: usize) -> Result<Bytes, ApiError> {
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large(limit));
    }
    let expected = body
        .size_hint()
        .exact()
        .and_then(|size| usize::try_from(size).ok());
    let mut chunks = body.into_data_stream();
    let (mut whole, mut share, began) = (BytesMut::new(), UploadShare(0), Instant::now());
    while whole.len() <= limit {
        if whole.len() > SMALL && !share.grow_to(whole.len()) {
            let message = "too many large bodies are being uploaded at once; try again";
            return Err(Cause::WorkerBusy
                .because(message)
                .retry_after(Duration::from_secs(2)));
        }
        let deadline = began + BODY_TIMEOUT + Duration::from_secs((whole.len() / SMALL) as u64);
        match timeout_at(deadline, chunks.next()).await {
            Ok(None) => return Ok(whole.freeze()),
            // Most bodies come in one read, and stay where that put them.
            Ok(Some(Ok(chunk))) if whole.is_empty() && Some(chunk.len()) == expected => {
                return Ok(chunk);
            }
            Ok(Some(Ok(chunk))) => {
                whole.reserve(expected.unwrap_or(0).min(SMALL).saturating_sub(whole.len()));
                whole.extend_from_slice(&chunk);
            }
            Ok(Some(Err(_))) => {
                return Err(Cause::InvalidRequest.because("the request's body was cut short"));
            }
            Err(_) => {
                return Err(Cause::RequestTimeout
                    .because("the body came too slowly; the least is 64 KiB/s"));
            }
        }
    }

    Err(too_large(limit))
}

fn too_large(limit: usize) -> ApiError {
    let limit = bytesize::ByteSize(limit as u64);
    Cause::TooLarge.because(format!(
        "the body is larger than the limit of {limit}; send less, or raise [limits]"
    ))
}

/// One body's part of [`UPLOADING`].
struct UploadShare(usize);

impl UploadShare {
    /// Whether the other uploads leave room for this one.
    fn grow_to(&mut self, size: usize) -> bool {
        let own = std::mem::replace(&mut self.0, size);
        UPLOADING.fetch_add(size - own, Ordering::Relaxed) - own < UPLOAD_BUDGET
    }
}

impl Drop for UploadShare {
    fn drop(&mut self) {
        UPLOADING.fetch_sub(self.0, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};

    use super::*;

    async fn read(size: usize, finishes: bool) -> Result<usize, Cause> {
        let start = stream::iter([Ok::<_, ApiError>(vec![0; size])]);
        let body = Body::from_stream(start.chain(stream::pending().take(usize::from(!finishes))));
        read_body(body, 1 << 30)
            .await
            .map(|body| body.len())
            .map_err(|error| error.cause)
    }

    #[tokio::test(start_paused = true)]
    async fn unfinished_uploads_hold_bounded_memory_for_a_bounded_time() {
        let mut stalled = Box::pin(read(UPLOAD_BUDGET, false));
        assert_eq!((&mut stalled).now_or_never(), None);
        assert_eq!(
            (read(SMALL + 1, true).await, read(SMALL, true).await),
            (Err(Cause::WorkerBusy), Ok(SMALL))
        );
        assert_eq!(stalled.await, Err(Cause::RequestTimeout));
        assert_eq!(read(SMALL + 1, true).await, Ok(SMALL + 1));
    }
}

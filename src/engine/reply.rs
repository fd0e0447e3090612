//! A worker's reply on its way to a client, before it has been turned into HTTP.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{HeaderMap, HeaderValue, StatusCode};

use crate::{
    dialect::error_message,
    http::{EVENT_STREAM_HEADERS, NOT_STARTED, client::MAX_ERROR_REPLY},
    limits::OpenCall,
    protocol::{
        error::{ApiError, Cause},
        error_class::ErrorClass,
    },
};

/// The pieces of a body that is still arriving. An error means that the reply has broken off.
pub type Chunks = BoxStream<'static, Result<Bytes, ApiError>>;

/// A reply whose status and headers are known.
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: ReplyBody,
    /// Whose fault it is, if the reply is known to hold an error in place of any output. That may
    /// be an error event under status 200.
    pub error_class: Option<ErrorClass>,
}

/// The body of a [`Reply`].
pub enum ReplyBody {
    /// The body has arrived in full, and is sent with its length.
    Complete(Bytes),
    /// The body is sent as it arrives. Dropping the stream cancels the request.
    Streamed(Chunks),
}

/// A piece of a body that keeps its call open for as long as it is in memory.
struct HeldBytes {
    bytes: Bytes,
    _call: Arc<OpenCall>,
}

impl AsRef<[u8]> for HeldBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Reply {
    /// Makes a reply with the status 200.
    pub(super) fn ok(headers: HeaderMap, body: ReplyBody) -> Self {
        Self {
            status: StatusCode::OK,
            headers,
            body,
            error_class: None,
        }
    }

    /// Makes a reply of server-sent events.
    pub(super) fn event_stream(events: Chunks) -> Self {
        let mut headers = HeaderMap::new();
        for (name, value) in EVENT_STREAM_HEADERS {
            headers.insert(name, HeaderValue::from_static(value));
        }
        Self::ok(headers, ReplyBody::Streamed(events))
    }

    /// Keeps a call open until all of this reply's body has been sent. So the limit on open calls
    /// also bounds the memory that a client takes by not reading.
    pub fn holding(self, call: OpenCall) -> Self {
        let call = Arc::new(call);
        let hold = move |bytes| {
            Bytes::from_owner(HeldBytes {
                bytes,
                _call: call.clone(),
            })
        };
        let body = match self.body {
            ReplyBody::Complete(bytes) => ReplyBody::Complete(hold(bytes)),
            ReplyBody::Streamed(chunks) => ReplyBody::Streamed(chunks.map_ok(hold).boxed()),
        };
        Self { body, ..self }
    }

    /// Returns an answer's body, for a client that has already been sent the status 200. A reply
    /// with an error status becomes an error.
    pub async fn into_chunks(answer: Result<Self, ApiError>) -> Result<Chunks, ApiError> {
        let reply = answer?;
        let chunks = match reply.body {
            ReplyBody::Complete(bytes) => stream::iter([Ok(bytes)]).boxed(),
            ReplyBody::Streamed(chunks) => chunks,
        };
        if reply.status.is_success() {
            return Ok(chunks);
        }
        let body = Self::read_start(chunks, MAX_ERROR_REPLY).await?;
        Err(Cause::EngineRefused(reply.status).because(error_message(&body)))
    }

    /// Reads a body until it ends, or at least `limit` bytes have come.
    pub async fn read_start(mut chunks: Chunks, limit: usize) -> Result<Bytes, ApiError> {
        let mut body = Vec::new();
        while body.len() < limit
            && let Some(chunk) = chunks.try_next().await?
        {
            body.extend_from_slice(&chunk);
        }
        Ok(body.into())
    }

    /// Reads the start of an error's body, and returns it as text. The answer stays whole.
    pub async fn peek_error(answer: &mut Result<Self, ApiError>) -> String {
        let reply = match answer {
            Ok(reply) => reply,
            Err(error) => return error.message.clone(),
        };
        let start = match &mut reply.body {
            ReplyBody::Complete(bytes) => bytes.clone(),
            ReplyBody::Streamed(chunks) => {
                let mut rest = std::mem::replace(chunks, stream::empty().boxed()).fuse();
                let mut start = Vec::new();
                let mut failure = None;
                while start.len() < MAX_ERROR_REPLY && failure.is_none() {
                    match rest.next().await {
                        Some(Ok(chunk)) => start.extend_from_slice(&chunk),
                        Some(Err(error)) => failure = Some(Err(error)),
                        None => break,
                    }
                }
                let start = Bytes::from(start);
                let taken = std::iter::once(Ok(start.clone())).chain(failure);
                *chunks = stream::iter(taken).chain(rest).boxed();
                start
            }
        };
        String::from_utf8_lossy(&start).into_owned()
    }

    /// Tells whether an answer is an error that came before the request could have any effect.
    pub fn is_before_start(answer: &Result<Self, ApiError>) -> bool {
        match answer {
            Ok(reply) => reply.headers.contains_key(NOT_STARTED),
            Err(error) => error.is_before_start(),
        }
    }

    /// Returns the status that an answer has, or will have as a response.
    pub fn status_of(answer: &Result<Self, ApiError>) -> StatusCode {
        match answer {
            Ok(reply) => reply.status,
            Err(error) => error.cause.status(),
        }
    }

    /// Tells whose fault it is that a request has got no output, or `None` if it is being answered.
    pub fn error_class_of(answer: &Result<Self, ApiError>) -> Option<ErrorClass> {
        match answer {
            // Only an HTTP service's redirection comes without a class, and that is an answer.
            Ok(reply) if reply.error_class.is_some() || reply.status.as_u16() < 400 => {
                reply.error_class
            }
            Ok(reply) => Some(ErrorClass::of_status(reply.status)),
            Err(error) => Some(error.cause.class()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::AuxiliaryCalls;

    #[tokio::test]
    async fn a_call_is_open_until_the_last_bytes_of_its_reply_are_dropped() {
        let streamed = stream::iter([Ok("{}".into())]).boxed();
        for body in [
            ReplyBody::Complete("{}".into()),
            ReplyBody::Streamed(streamed),
        ] {
            let mut calls = AuxiliaryCalls::default();
            let key = "app".into();
            let mut open: Vec<_> = std::iter::from_fn(|| calls.open(&key).ok()).collect();
            let reply = Reply::ok(HeaderMap::new(), body).holding(open.pop().unwrap());
            let chunks = Reply::into_chunks(Ok(reply)).await.unwrap();
            let unsent: Vec<_> = chunks.collect().await;
            assert!(calls.open(&key).is_err());
            drop(unsent);
            assert!(calls.open(&key).is_ok());
        }
    }
}

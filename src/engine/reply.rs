//! A worker's reply on its way to a client, before it has been turned into HTTP.

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use http::{HeaderMap, StatusCode};

use super::streaming_body::{BodyFormat, streaming_body};
use crate::{http::TRY_ELSEWHERE, protocol::error::ApiError};

/// The pieces of a body that is still arriving. An error means that the reply has broken off.
pub type Chunks = BoxStream<'static, Result<Bytes, ApiError>>;

/// A reply whose status and headers are known.
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: ReplyBody,
    /// Whether another worker may succeed, because a sidecar says so or the engine answered 200 and
    /// then failed before any output. An engine's error status does not set this.
    pub try_elsewhere: bool,
}

/// The body of a [`Reply`].
pub enum ReplyBody {
    /// The body has arrived in full, and is sent with its length.
    Complete(Bytes),
    /// The body is sent as it arrives. Dropping the stream cancels the request.
    Streamed(Chunks),
}

impl Reply {
    /// Makes a reply with the status 200.
    pub(super) fn ok(headers: HeaderMap, body: ReplyBody) -> Self {
        Self {
            status: StatusCode::OK,
            headers,
            body,
            try_elsewhere: false,
        }
    }
}

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        let body = match self.body {
            ReplyBody::Complete(bytes) => Body::from(bytes),
            ReplyBody::Streamed(chunks) => streaming_body(chunks, BodyFormat::of(&self.headers)),
        };
        let mut response = Response::new(body);
        *response.headers_mut() = self.headers;
        let retry_header = self.try_elsewhere.then_some([TRY_ELSEWHERE]);
        (self.status, retry_header, response).into_response()
    }
}

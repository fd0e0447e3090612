//! Checks the status of a reqwest response, and reads its body within a size limit.

use bytes::{Bytes, BytesMut};
use reqwest::{RequestBuilder, Response};
use serde::de::DeserializeOwned;

use super::error::CallError;

/// Bytes of a JSON reply that are read. This is enough for the status of the largest pool.
const MAX_JSON_REPLY: usize = 32 << 20;
/// Bytes of an error reply that are read to find its message.
pub const MAX_ERROR_REPLY: usize = 64 << 10;

/// Sends a request, and parses the JSON body of a 2xx reply.
pub async fn fetch_json<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, CallError> {
    read_json(request.send().await?).await
}

/// Parses the JSON body of a 2xx response.
pub async fn read_json<T: DeserializeOwned>(response: Response) -> Result<T, CallError> {
    let response = require_success(response).await?;
    let body = read_limited(response, MAX_JSON_REPLY).await?;
    serde_json::from_slice(&body).map_err(|_| CallError::Unreadable)
}

/// Returns a 2xx response unread, and turns any other into an error with the server's message.
pub async fn require_success(response: Response) -> Result<Response, CallError> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = read_limited(response, MAX_ERROR_REPLY)
        .await
        .unwrap_or_default();
    Err(CallError::refusal(status, &body))
}

/// Reads a body until it ends or is longer than `limit` bytes. A result longer than `limit` tells
/// the caller that the body may be incomplete.
pub async fn read_limited(mut response: Response, limit: usize) -> reqwest::Result<Bytes> {
    let mut body = BytesMut::new();
    while body.len() <= limit
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body.freeze())
}

//! Reads a request's body into memory, with bounds on its size, its time and its principal's share of
//! the memory for bodies (see [`crate::http::body_memory`]).

use std::{sync::Arc, time::Duration};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::time::{Instant, timeout_at};

use crate::{
    http::{activity::Activity, body_memory::BodyClaim, principal::Principal},
    protocol::error::{ApiError, Cause},
};

/// The time that every body gets to arrive. It gets a second more for each
/// [`MIN_BYTES_PER_SECOND`] bytes that have come.
const BASE_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_BYTES_PER_SECOND: usize = 64 << 10;
/// The memory that a parsed body takes for each top-level field, beside the field's name.
const BYTES_PER_FIELD: usize = 80;
/// A request keeps its parsed fields, and its present attempt has a copy of them.
const COPIES_OF_FIELDS: usize = 2;
/// Memory that is claimed with each body for its parsed fields. It is enough for about twenty, so
/// that an ordinary request has to claim memory only once.
const USUAL_FIELDS_BYTES: usize = 4 << 10;

/// Reads a whole body of at most `limit` bytes, and counts it against no one's share. This is for
/// the admin address, whose bodies are small and few.
pub async fn read_body(body: Body, limit: usize) -> Result<Bytes, ApiError> {
    let mut reader = BodyReader::new(None, Principal::Unknown);
    reader.read(body, limit).await
}

/// Reads the body of one request, and counts it against its principal's share of the memory. Drop it
/// once the body has been checked, since it keeps the body's claim too.
pub struct BodyReader {
    connection: Option<Arc<Activity>>,
    principal: Principal,
    /// The claim of the body that was read last.
    claim: Option<BodyClaim>,
    /// The size of that body's buffer.
    buffer_bytes: usize,
}

impl BodyReader {
    pub(super) fn new(connection: Option<Arc<Activity>>, principal: Principal) -> Self {
        Self {
            connection,
            principal,
            claim: None,
            buffer_bytes: 0,
        }
    }

    /// Reads a whole body of at most `limit` bytes. It counts until all slices of it are dropped.
    pub async fn read(&mut self, body: Body, limit: usize) -> Result<Bytes, ApiError> {
        let connection = self.connection.as_ref();
        self.claim = connection.map(|open| open.body_memory().open_claim(self.principal.clone()));
        let received = self.receive(body, limit).await;
        match (received, &self.claim) {
            (Ok(bytes), Some(claim)) => Ok(claim.clone().attach_to(bytes)),
            (Ok(bytes), None) => Ok(bytes),
            (Err(error), _) => {
                self.claim = None;
                Err(error)
            }
        }
    }

    /// Counts `copies` of the body, and its parsed top-level fields, against the share of `key` for as long as
    /// the body is kept. The connection counts as that key's too.
    pub fn keep_for<'a>(
        self,
        key: &Arc<str>,
        field_names: impl Iterator<Item = &'a str>,
        copies: usize,
    ) -> Result<(), ApiError> {
        let (Some(connection), Some(claim)) = (&self.connection, &self.claim) else {
            return Ok(());
        };
        let principal = Principal::Key(key.clone());
        connection.identify(&principal);
        let fields = field_names.map(|name| name.len() + BYTES_PER_FIELD);
        let memory = connection.body_memory();
        // The copies of the largest body must not be more than an idle listener gives one key.
        let with_copies = (copies * self.buffer_bytes).min(memory.limit() / 5 * 2);
        let needed = with_copies.max(self.buffer_bytes) + COPIES_OF_FIELDS * fields.sum::<usize>();
        memory.reassign(claim, principal, needed)
    }

    async fn receive(&mut self, body: Body, limit: usize) -> Result<Bytes, ApiError> {
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large(limit));
        }
        let declared_length = body.size_hint().exact().map(|size| size as usize);
        // A known principal claims all at once, so that it is refused before it has sent much. Anyone
        // else has to send what it claims, or a few headers would use up the share of them all.
        let claimed_length = declared_length.filter(|_| self.principal != Principal::Unknown);
        if let Some(length) = claimed_length {
            self.claim_buffer(length)?;
        }
        let mut chunks = body.into_data_stream();
        let mut received = Vec::new();
        let started = Instant::now();
        loop {
            let extra_time = Duration::from_secs((received.len() / MIN_BYTES_PER_SECOND) as u64);
            let deadline = started + BASE_TIMEOUT + extra_time;
            let chunk = match timeout_at(deadline, chunks.next()).await {
                Ok(Some(Ok(chunk))) => chunk,
                Ok(None) => return Ok(received.into()),
                Ok(Some(Err(_))) => return Err(cut_short()),
                Err(_) => return Err(too_slow()),
            };
            // Most bodies come in one read, and then need no copy. Such a body is not refused while
            // its principal is unknown, since it is in memory already and will be checked at once.
            if received.is_empty() && Some(chunk.len()) == declared_length {
                self.buffer_bytes = chunk.len();
                return Ok(chunk);
            }
            let length = received.len() + chunk.len();
            if length > limit {
                return Err(too_large(limit));
            }
            if length > received.capacity() {
                let doubled = (2 * received.capacity()).min(declared_length.unwrap_or(limit));
                let capacity = claimed_length.unwrap_or(doubled).max(length);
                self.claim_buffer(capacity)?;
                received.reserve_exact(capacity - received.len());
            }
            received.extend_from_slice(&chunk);
        }
    }

    fn claim_buffer(&mut self, bytes: usize) -> Result<(), ApiError> {
        self.buffer_bytes = bytes;
        match &self.claim {
            Some(claim) => claim.cover(bytes + USUAL_FIELDS_BYTES),
            None => Ok(()),
        }
    }
}

fn too_large(limit: usize) -> ApiError {
    let limit = bytesize::ByteSize(limit as u64);
    Cause::TooLarge.because(format!(
        "the body is larger than the limit of {limit}; send less, or raise [limits]"
    ))
}

fn cut_short() -> ApiError {
    Cause::InvalidRequest
        .because("the request's body was cut short, or does not match its Content-Encoding")
}

fn too_slow() -> ApiError {
    Cause::RequestTimeout.because("the body came too slowly; the least is 64 KiB/s")
}

#[cfg(test)]
mod tests;

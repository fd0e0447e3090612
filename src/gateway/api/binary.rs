//! `GET /workers/binary`: the gateway's own executable, for a machine that is to become a worker.

use std::{io, sync::Arc};

use axum::{
    body::Body,
    extract::State,
    response::{IntoResponse, Response},
};
use http::{
    HeaderMap,
    header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE},
};
use tokio_util::io::ReaderStream;

use crate::{
    gateway::Gateway,
    http::request::bearer,
    protocol::{
        control::SHA256_HEADER,
        error::{ApiError, Cause},
    },
    provider::OwnExecutable,
};

/// The bytes that one download holds in memory at a time.
const CHUNK_BYTES: usize = 64 << 10;

pub async fn download(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let snapshot = gateway.endpoints.snapshot();
    gateway.sidecars.authorize(&snapshot, bearer(&headers))?;
    executable_response().await.map_err(|error| {
        Cause::NotFound.because(format!(
            "this gateway cannot read its own executable ({error}); install usher on the worker"
        ))
    })
}

async fn executable_response() -> io::Result<Response> {
    let executable = OwnExecutable::get().await?;
    let file = tokio::fs::File::from_std(OwnExecutable::open()?);
    let length = executable.length.to_string();
    let headers = [
        (CONTENT_TYPE.as_str(), "application/octet-stream"),
        (CONTENT_LENGTH.as_str(), &length),
        (CACHE_CONTROL.as_str(), "no-store"),
        (SHA256_HEADER, &executable.sha256),
    ];
    let body = Body::from_stream(ReaderStream::with_capacity(file, CHUNK_BYTES));
    Ok((headers, body).into_response())
}

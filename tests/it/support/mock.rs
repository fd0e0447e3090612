//! An in-process server that stands in for an engine when a test needs to control or inspect the
//! exact bytes.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::DefaultBodyLimit,
    response::{IntoResponse, Response},
    routing::get,
    serve::ListenerExt,
};
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderMap, Uri};
use parking_lot::Mutex;
use serde_json::json;

#[derive(Clone)]
pub struct ReceivedRequest {
    /// The path, with the query if there was one.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// Answers probes like a healthy vLLM whose model is `engine-model`. It records all requests but
/// those probes, and replies to them as the test says.
pub struct MockEngine {
    pub url: String,
    /// The recorded requests, oldest first.
    pub received: Arc<Mutex<Vec<ReceivedRequest>>>,
}

impl MockEngine {
    /// Starts the server. `reply` makes each reply from the request's index in `received`.
    pub async fn start(reply: impl Fn(usize) -> Response + Clone + Send + Sync + 'static) -> Self {
        let received = Arc::new(Mutex::new(Vec::new()));
        let requests = received.clone();
        let record_and_reply = move |uri: Uri, headers: HeaderMap, body: Bytes| async move {
            let mut requests = requests.lock();
            requests.push(ReceivedRequest {
                path: uri.to_string(),
                headers,
                body,
            });
            reply(requests.len() - 1)
        };
        let router = Router::new()
            .route("/health", get(async || "ok"))
            .route("/metrics", get(async || ""))
            .route(
                "/v1/models",
                get(async || Json(json!({"data": [{"id": "engine-model", "owned_by": "vllm"}]}))),
            )
            .fallback(record_and_reply)
            .layer(DefaultBodyLimit::disable());
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
        tokio::spawn(async { axum::serve(listener, router).await });
        Self { url, received }
    }

    pub fn last_request(&self) -> ReceivedRequest {
        self.received.lock().last().unwrap().clone()
    }
}

/// Builds a `text/event-stream` reply in which each piece is one HTTP chunk and one socket write.
pub fn event_stream(pieces: impl Stream<Item = Vec<u8>> + Send + 'static) -> Response {
    let pieces = pieces.then(async |piece| {
        // Yielding lets the server flush the previous piece.
        tokio::task::yield_now().await;
        piece
    });
    let body = Body::from_stream(pieces.map(Ok::<_, Infallible>));
    ([("content-type", "text/event-stream")], body).into_response()
}

/// Builds an event stream that sends `bytes` in two chunks, split at `offset`. An offset of 0 sends
/// everything at once, and an offset of `bytes.len()` sends one byte at a time.
pub fn event_stream_split_at(bytes: &[u8], offset: usize) -> Response {
    let pieces: Vec<Vec<u8>> = if offset < bytes.len() {
        vec![bytes[..offset].to_vec(), bytes[offset..].to_vec()]
    } else {
        bytes.chunks(1).map(<[u8]>::to_vec).collect()
    };
    event_stream(stream::iter(pieces))
}

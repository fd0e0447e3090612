//! An OpenAI-like engine that records what it gets, and answers as the test says.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::DefaultBodyLimit,
    response::{IntoResponse, Response},
    routing::get,
};
use futures_util::{Stream, StreamExt};
use http::{HeaderMap, Uri};
use parking_lot::Mutex;

use super::json;

#[derive(Clone)]
pub struct Received {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub struct Mock {
    pub url: String,
    pub received: Arc<Mutex<Vec<Received>>>,
}

impl Mock {
    /// `answer` gets the number of the request, from 0.
    pub async fn start(answer: impl Fn(usize) -> Response + Clone + Send + Sync + 'static) -> Self {
        let received = Arc::new(Mutex::new(Vec::new()));
        let record = received.clone();
        let infer = move |uri: Uri, headers: HeaderMap, body: Bytes| async move {
            let mut record = record.lock();
            record.push(Received {
                path: uri.to_string(),
                headers,
                body,
            });
            answer(record.len() - 1)
        };
        let router = Router::new()
            .route("/health", get(async || "ok"))
            .route("/metrics", get(async || ""))
            .route(
                "/v1/models",
                get(async || Json(json!({"data": [{"id": "engine-model", "owned_by": "vllm"}]}))),
            )
            .fallback(infer)
            .layer(DefaultBodyLimit::disable());
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let listener =
            axum::serve::ListenerExt::tap_io(listener, |stream| stream.set_nodelay(true).unwrap());
        tokio::spawn(async { axum::serve(listener, router).await });
        Self { url, received }
    }

    pub fn last(&self) -> Received {
        self.received.lock().last().unwrap().clone()
    }
}

/// Each piece is an HTTP chunk and a write of its own.
pub fn event_stream(pieces: impl Stream<Item = Vec<u8>> + Send + 'static) -> Response {
    let pieces = pieces.then(async |piece| {
        tokio::task::yield_now().await;
        piece
    });
    (
        [("content-type", "text/event-stream")],
        Body::from_stream(pieces.map(Ok::<_, Infallible>)),
    )
        .into_response()
}

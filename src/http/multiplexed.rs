//! Serves HTTP/2 on a connection that is open already, as a sidecar does inside a tunnel.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use axum::Router;
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::{
    activity::{Activity, ListenerState},
    answer::{ServedPaths, answer},
    body_memory::BodyMemory,
    error_response::wrong_method,
    upgrade::Duplex,
};
use crate::protocol::control::MAX_OPEN_REQUESTS;

/// The largest flow-control window that HTTP/2 allows. With it on the connection, only each
/// stream's own window holds that stream back.
pub const MAX_WINDOW: u32 = (1 << 31) - 1;
/// The bytes of one request's body that may be on their way. With a round trip of 300 ms, that
/// allows over 10 MB a second.
const BODY_WINDOW: u32 = 4 << 20;
/// The bytes of one reply that are held for a slow reader before back-pressure reaches the engine.
const MAX_SEND_BUFFER: usize = 32 << 10;
/// The limit on the headers of a request or a reply.
pub const MAX_HEADER_BYTES: u32 = 128 << 10;
/// Logs show this as the address of the other end, which may be behind any number of proxies.
const UNKNOWN_PEER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// Serves requests until the connection closes. Their bodies count against `body_memory`.
pub async fn serve(
    stream: impl Duplex,
    router: Router,
    body_memory: Arc<BodyMemory>,
) -> hyper::Result<()> {
    let router = router.method_not_allowed_fallback(wrong_method);
    let state = Arc::new(ListenerState {
        body_memory,
        ..ListenerState::default()
    });
    let service = service_fn(move |request| {
        // The requests are many clients', so each is accounted for as a connection of its own.
        let activity = Activity::new(state.clone());
        answer(
            request,
            UNKNOWN_PEER,
            activity,
            router.clone(),
            ServedPaths::All,
        )
    });
    http2::Builder::new(TokioExecutor::new())
        .initial_connection_window_size(MAX_WINDOW)
        .initial_stream_window_size(BODY_WINDOW)
        .max_send_buf_size(MAX_SEND_BUFFER)
        .max_header_list_size(MAX_HEADER_BYTES)
        // The worker's own queue bounds the requests. A limit here could hold back its reports.
        .max_concurrent_streams(None)
        // By default, 20 requests that are cancelled as they arrive would close the connection.
        .max_pending_accept_reset_streams(MAX_OPEN_REQUESTS as usize)
        .max_local_error_reset_streams(None)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), service)
        .await
}

//! Tests of a tunnel's two ends on an in-memory connection, with paused time.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{Router, body::Body, routing::post};
use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::{HeaderMap, Method};
use tokio::{
    io::{AsyncReadExt, DuplexStream, duplex},
    time::{Instant, sleep, timeout},
};
use tokio_tungstenite::{WebSocketStream, tungstenite::protocol::Role};

use super::{Tunnel, TunnelSocket, TunnelTransport, socket::websocket_config};
use crate::{
    http::{client::CallError, multiplexed, upgrade::Duplex},
    transport::{InferenceRequest, Transport},
};

async fn sidecar_end(stream: DuplexStream) -> TunnelSocket {
    let stream: Box<dyn Duplex> = Box::new(stream);
    let config = Some(websocket_config());
    TunnelSocket::new(WebSocketStream::from_raw_socket(stream, Role::Client, config).await)
}

/// Opens a tunnel to a server that answers `/name` with `name`, `/echo` with the request's body, and
/// `/endless` with small chunks for ever.
async fn open(name: &'static str) -> Tunnel {
    let endless = || Body::from_stream(stream::repeat(Ok::<_, Infallible>("a small token")));
    let router = Router::new()
        .route("/name", post(async move || name))
        .route("/echo", post(async |body: Body| body))
        .route("/endless", post(async move || endless()));
    let (gateway, sidecar) = duplex(64 << 10);
    let socket = sidecar_end(sidecar).await;
    tokio::spawn(multiplexed::serve(socket, router, Arc::default()));
    let socket = TunnelSocket::accepted(Box::new(gateway)).await;
    Tunnel::open(socket).await.unwrap()
}

fn request(path: &str, body: Vec<Bytes>) -> InferenceRequest<'_> {
    InferenceRequest {
        method: Method::POST,
        path,
        headers: HeaderMap::new(),
        body,
        over_websocket: false,
    }
}

async fn name_behind(transport: &TunnelTransport) -> Result<Bytes, CallError> {
    let mut reply = transport.send(request("/name", Vec::new())).await?;
    Ok(reply.read_to_end(100).await?.unwrap())
}

#[tokio::test(start_paused = true)]
async fn stalled_readers_hold_up_no_other_stream() {
    let tunnel = open("").await;
    let mut stalled = Vec::new();
    for _ in 0..3 {
        stalled.push(tunnel.send(request("/endless", Vec::new())).await.unwrap());
    }
    // Paused time moves only when every task waits, so the endless replies have been held back.
    sleep(Duration::from_secs(60)).await;

    let piece = Bytes::from_iter((0..3 << 20).map(|index: u32| (index % 251) as u8));
    let body = vec![piece.clone(), Bytes::new(), piece];
    let mut reply = tunnel.send(request("/echo", body.clone())).await.unwrap();
    let echoed = reply.read_to_end(usize::MAX).await.unwrap().unwrap();
    assert!(echoed == body.concat());
    assert!(stalled[0].read(false).await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn thousands_of_cancelled_requests_leave_the_tunnel_open() {
    let tunnel = open("").await;
    for _ in 0..3000 {
        let sending = tunnel.send(request("/endless", Vec::new()));
        assert!(sending.now_or_never().is_none());
    }
    let reply = tunnel.send(request("/name", Vec::new())).await.unwrap();
    assert_eq!(reply.status, 200);
}

#[tokio::test(start_paused = true)]
async fn an_idle_tunnel_stays_open_and_a_silent_one_fails_within_five_seconds() {
    let idle = open("").await;
    let an_hour = Duration::from_secs(3600);
    assert!(timeout(an_hour, idle.closed()).await.is_err());

    let (_silent, sidecar) = duplex(16);
    let started = Instant::now();
    let error = sidecar_end(sidecar).await.read_u8().await.unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::TimedOut);
    assert_eq!(started.elapsed(), Duration::from_millis(4500));
}

#[tokio::test(start_paused = true)]
async fn requests_take_the_newest_tunnel_and_wait_only_for_the_first() {
    let transport = Arc::new(TunnelTransport::default());
    let add_late = async {
        sleep(Duration::from_secs(1)).await;
        transport.add(open("old").await)
    };
    let (name, old) = tokio::join!(name_behind(&transport), add_late);
    assert_eq!(name.unwrap(), "old");

    let new = transport.add(open("new").await);
    assert_eq!(name_behind(&transport).await.unwrap(), "new");
    drop(new);
    assert_eq!(name_behind(&transport).await.unwrap(), "old");

    drop(old);
    let started = Instant::now();
    assert!(name_behind(&transport).await.unwrap_err().is_unsent());
    assert_eq!(started.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_ninth_tunnel_displaces_the_oldest() {
    let transport = Arc::new(TunnelTransport::default());
    let tunnel = open("").await;
    let guards: Vec<_> = (0..9).map(|_| transport.add(tunnel.clone())).collect();
    assert!(guards[0].displaced.is_cancelled());
    assert!(!guards[1].displaced.is_cancelled());
}

//! Accepts connections, gives each request an id, and turns refusals into responses.

use std::{convert::Infallible, io::ErrorKind, net::SocketAddr, time::Duration};

use anyhow::anyhow;
use axum::{
    Json, Router,
    extract::Request,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, Method, Uri, header::RETRY_AFTER};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tower::ServiceExt;

use super::{REQUEST_ID, TRY_ELSEWHERE, request::Caller};
use crate::wire::{
    base_url::BaseUrl,
    error::{ApiError, Cause},
    excerpt,
};

/// Also ends idle connections, and is longer than the 60 s for which load balancers commonly keep theirs.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);
/// A client that has vanished, or has read nothing for this long, loses its connection and with it its slot.
const DEAD_PEER_TIMEOUT: Duration = Duration::from_secs(120);
/// What hyper may hold for a slow reader before back-pressure reaches the engine. It also bounds a request's headers.
const CONNECTION_BUFFER: usize = 64 << 10;

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

impl Listener {
    /// `flag` is how the user can choose another address.
    pub fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<Self> {
        let open = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(4096)?;
            Ok(Self { address: socket.local_addr()?, socket })
        };
        open().map_err(|error: std::io::Error| match error.kind() {
            ErrorKind::AddrInUse => anyhow!("{address} is already in use; stop what listens there, or change {flag}"),
            ErrorKind::AddrNotAvailable => anyhow!("{} is not an address of this machine; change {flag}", address.ip()),
            _ => anyhow!("cannot listen on {address} ({error}); change {flag}"),
        })
    }

    /// The URL at which this machine reaches the listener.
    pub fn local_url(&self) -> BaseUrl {
        let everywhere = self.address.ip().is_unspecified();
        if everywhere { SocketAddr::from(([127, 0, 0, 1], self.address.port())) } else { self.address }.into()
    }

    /// Serves until `stop`, and then until the requests under way have finished.
    pub async fn serve(self, router: Router, stop: CancellationToken) {
        let router = router.method_not_allowed_fallback(wrong_method);
        let connections = TaskTracker::new();
        while let Some(accepted) = stop.run_until_cancelled(self.socket.accept()).await {
            match accepted {
                Ok((stream, peer)) => {
                    drop(connections.spawn(converse(stream, peer, router.clone(), stop.child_token())))
                }
                Err(error) => {
                    // Most likely out of file descriptors, which trying again at once would not mend.
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
        drop(self.socket);
        connections.close();
        connections.wait().await;
    }
}

/// For a program that has to be told where to listen.
pub fn free_port() -> std::io::Result<u16> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

async fn converse(stream: TcpStream, peer: SocketAddr, router: Router, stop: CancellationToken) {
    // These fail only on a connection that is already gone.
    let _ = stream.set_nodelay(true);
    let _ = SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(DEAD_PEER_TIMEOUT / 4));
    #[cfg(target_os = "linux")]
    let _ = SockRef::from(&stream).set_tcp_user_timeout(Some(DEAD_PEER_TIMEOUT));

    let service = service_fn(move |request| answer(request, peer, router.clone()));
    let mut connection = std::pin::pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(CONNECTION_BUFFER)
            .serve_connection(TokioIo::new(stream), service)
    );
    if stop.run_until_cancelled(&mut connection).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

async fn answer(mut request: Request<Incoming>, peer: SocketAddr, router: Router) -> Result<Response, Infallible> {
    let caller = Caller::new(peer, request.headers());
    let uri = request.uri().clone();
    request.extensions_mut().insert(caller.clone());
    let mut response = router.oneshot(request).await?;
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        // The path without its query, where some clients put their key.
        let (path, status) = (excerpt(uri.path(), 100), response.status().as_u16());
        tracing::info!(request_id = caller.request_id(), %peer, path, status, code = error.cause.code(), "{error}");
    }
    response.headers_mut().insert(REQUEST_ID, caller.into_header());
    Ok(response)
}

pub(super) async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let (path, method) = (excerpt(uri.path(), 100), excerpt(method.as_str(), 20));
    Cause::MethodNotAllowed.because(format!("{path} does not take {method}; see the Allow header"))
}

/// The refusal of an unknown route. `hint` names the right ones.
pub fn no_such_route(path: &str, hint: &str) -> ApiError {
    Cause::RouteNotFound.because(format!("there is no route {}; {hint}", excerpt(path, 100)))
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.cause.status(), Json(self.body())).into_response();
        if let Some(pause) = self.retry_after {
            response
                .headers_mut()
                .insert(RETRY_AFTER, HeaderValue::from(pause.as_secs_f64().ceil().clamp(1.0, 3600.0) as u64));
        }
        if matches!(self.cause, Cause::WorkerBusy | Cause::InvalidTicket) {
            response.headers_mut().insert(TRY_ELSEWHERE.0, HeaderValue::from_static(TRY_ELSEWHERE.1));
        }
        response.extensions_mut().insert(self);
        response
    }
}

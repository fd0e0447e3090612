//! Serves one accepted connection: its TLS handshake, its timeouts, and an id for each request.

use std::{
    convert::Infallible,
    future::poll_fn,
    io::Cursor,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
    pin::{Pin, pin},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    task::Poll,
    time::Duration,
};

use axum::{
    Router,
    body::HttpBody,
    extract::Request,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use http::{HeaderValue, StatusCode, header::CONNECTION};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    net::TcpStream,
    sync::mpsc,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{
    REQUEST_ID,
    activity::{Activity, BusyBody, WatchedStream},
    body_memory::BodyClaim,
    error_response::MAX_PATH_LENGTH,
    linger::LingeringBody,
    principal::Principal,
    request::Caller,
    tls::Certificate,
    yielding::yield_to_ready_tasks,
};
use crate::{
    protocol::{
        error::{ApiError, Cause},
        keys::KEYS_PATH,
    },
    text::excerpt,
};

/// How long a connection may wait for the headers of its next request. Load balancers keep idle
/// connections for 60 s, and usher must not be the one to close first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// On Linux, a client that has vanished or has read nothing for this long loses its connection.
/// That frees the slot of its request.
const DEAD_PEER_TIMEOUT: Duration = Duration::from_secs(120);
/// Bytes that hyper may hold for a slow client before back-pressure reaches the engine. This is
/// also the limit on a request's headers.
const MAX_BUFFER_BYTES: usize = 32 << 10;
/// A complete reply above this size counts against its key's share of the memory for bodies. A
/// smaller one soon leaves for the socket's buffer.
const LARGE_REPLY_BYTES: u64 = 256 << 10;
/// How long a stopping server waits for the first request of a client that has just connected.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);
/// How long a replaced server keeps an idle connection that it cannot pass to its successor. A
/// sidecar reports every second, so it is told to reconnect before then.
const LAST_REQUEST_WAIT: Duration = Duration::from_secs(2);
/// The first byte that a TLS client sends: the record type "handshake".
const TLS_HANDSHAKE: u8 = 0x16;
/// Path prefixes that a TLS listener also serves in plain HTTP to its own machine. Local sidecars
/// and health checks call 127.0.0.1, which no certificate names.
const LOCAL_PLAIN_PREFIXES: [&str; 3] = ["/workers/", "/healthz", "/readyz"];

/// Tells a listener's connections to finish their current request and close.
#[derive(Default)]
pub(super) struct Shutdown {
    token: CancellationToken,
    /// A copy of the token's state that can be read without a lock.
    has_begun: AtomicBool,
    /// Where idle connections go in place of being closed, if the listener has a successor.
    pub successor: OnceLock<mpsc::UnboundedSender<OwnedFd>>,
}

impl Shutdown {
    pub fn begin(&self) {
        self.has_begun.store(true, Ordering::SeqCst);
        self.token.cancel();
    }

    /// Waits until the shutdown begins.
    ///
    /// A connection polls this for every chunk that it streams, and polling the cancellation token
    /// takes a lock. So the token is polled once to register the task's waker, and then only after
    /// the flag is set.
    async fn wait(&self) {
        let mut cancelled = pin!(self.token.cancelled());
        let mut is_registered = false;
        poll_fn(|context| {
            if is_registered && !self.has_begun.load(Ordering::SeqCst) {
                return Poll::Pending;
            }
            is_registered = true;
            cancelled.as_mut().poll(context)
        })
        .await;
    }
}

/// What is needed to serve one client's connection.
pub(super) struct ClientConnection {
    pub peer: SocketAddr,
    pub router: Router,
    /// When the TLS handshake and the headers of the first request must be complete.
    pub first_request_deadline: Instant,
    pub shutdown: Arc<Shutdown>,
    pub activity: Arc<Activity>,
}

impl ClientConnection {
    /// Serves requests until the connection closes. With a certificate, TLS is expected.
    pub async fn serve(self, stream: TcpStream, certificate: Option<Certificate>) {
        set_socket_options(&stream);
        if let Some(certificate) = certificate {
            // The future is boxed so that plain connections need no room for TLS.
            Box::pin(self.serve_tls(stream, certificate)).await;
        } else {
            self.serve_plain(stream, ServedPaths::All).await;
        }
    }

    /// Serves a connection to a TLS listener. Its first byte shows whether the client speaks TLS.
    async fn serve_tls(&self, stream: TcpStream, certificate: Certificate) {
        let mut first_byte = [0];
        let Some(Ok(_)) = self
            .before_first_request(stream.peek(&mut first_byte))
            .await
        else {
            return;
        };
        if first_byte == [TLS_HANDSHAKE] {
            let handshake = self.before_first_request(certificate.accept(stream));
            let Some(stream) = handshake.await.flatten().map(Box::new) else {
                return;
            };
            // The keys of a TLS session cannot be passed to another process.
            if let Some((stream, unread)) = self.serve_http(stream, ServedPaths::All).await {
                self.serve_last_request(stream, unread, ServedPaths::All)
                    .await;
            }
        } else if let Ok(local) = stream.local_addr() {
            let routes = ServedPaths::without_tls(self.peer.ip(), local.ip());
            self.serve_plain(stream, routes).await;
        }
    }

    /// Runs a step that leads up to the first request. Returns `None` if the deadline for that
    /// request passes first, or if the server stops and its grace period ends.
    async fn before_first_request<T>(&self, step: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            result = timeout_at(self.first_request_deadline, step) => result.ok(),
            () = self.shutdown_grace_ended() => None,
        }
    }

    async fn shutdown_grace_ended(&self) {
        self.shutdown.wait().await;
        tokio::time::sleep(SHUTDOWN_GRACE).await;
    }

    /// Serves plain HTTP, and passes the connection to the listener's successor if there is one.
    async fn serve_plain(&self, stream: TcpStream, routes: ServedPaths) {
        let Some((stream, unread)) = self.serve_http(stream, routes).await else {
            return;
        };
        if !unread.is_empty() {
            Box::pin(self.serve_last_request(stream, unread, routes)).await;
        } else if let Some(successor) = self.shutdown.successor.get()
            && let Ok(stream) = stream.into_std()
        {
            let _ = successor.send(stream.into());
        }
    }

    /// Serves requests until the connection closes. Once the listener has a successor, this returns
    /// the stream as soon as it is idle, with any bytes of the next request that have been read.
    async fn serve_http<S>(&self, stream: S, routes: ServedPaths) -> Option<(S, Bytes)>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let got_request = AtomicBool::new(false);
        let activity = &self.activity;
        let service = service_fn(|request| {
            got_request.store(true, Ordering::Relaxed);
            self.respond(request, routes)
        });
        let stream = TokioIo::new(WatchedStream {
            stream,
            activity: activity.clone(),
        });
        let mut connection = http_settings(IDLE_TIMEOUT).serve_connection(stream, service);

        // hyper has one timeout for the headers of all requests, and the first has its own
        // deadline.
        let first_request = poll_fn(|context| match Pin::new(&mut connection).poll(context) {
            Poll::Ready(_) => Poll::Ready(Opening::Closed),
            Poll::Pending if got_request.load(Ordering::Relaxed) => {
                Poll::Ready(Opening::GotRequest)
            }
            Poll::Pending => Poll::Pending,
        });
        match self.before_first_request(first_request).await {
            Some(Opening::GotRequest) => {}
            None if self.shutdown.successor.get().is_some() => {}
            Some(Opening::Closed) | None => return None,
        }

        tokio::select! {
            biased;
            _ = &mut connection => return None,
            () = self.shutdown.wait() => {}
        }
        if self.shutdown.successor.get().is_none() {
            Pin::new(&mut connection).graceful_shutdown();
            let _ = connection.await;
            return None;
        }
        // The connection has to be idle both before and after a poll. Only that poll shows that
        // hyper would keep it open.
        let is_open = poll_fn(|context| {
            loop {
                let was_idle = activity.is_idle();
                if Pin::new(&mut connection).poll(context).is_ready() {
                    return Poll::Ready(false);
                } else if !activity.is_idle() {
                    return Poll::Pending;
                } else if was_idle {
                    return Poll::Ready(true);
                }
            }
        });
        if !is_open.await {
            return None;
        }
        let parts = connection.into_parts();
        Some((parts.io.into_inner().stream, parts.read_buf))
    }

    /// Waits briefly for one more request, which starts with `unread`. Its response tells the
    /// client to reconnect.
    async fn serve_last_request(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        unread: Bytes,
        routes: ServedPaths,
    ) {
        let (reader, writer) = tokio::io::split(stream);
        let stream = tokio::io::join(Cursor::new(unread).chain(reader), writer);
        let service = service_fn(|request| self.respond(request, routes));
        let connection = http_settings(LAST_REQUEST_WAIT)
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        let _ = connection.await;
    }

    /// Answers one request, during which the connection counts as busy.
    fn respond(
        &self,
        request: Request<hyper::body::Incoming>,
        routes: ServedPaths,
    ) -> impl Future<Output = Result<Response<BusyBody>, Infallible>> + use<> {
        let activity = self.activity.clone();
        let busy = activity.busy();
        let request = LingeringBody::wrap(request, activity.busy());
        let caller = Caller::new(self.peer, activity.clone(), request.headers());
        let router = self.router.clone();
        // A client that sends requests without a pause must not keep a replaced server alive.
        let is_last = self.shutdown.successor.get().is_some();
        async move {
            let (mut response, claim) =
                handle_request(request, caller, &activity, router, routes).await?;
            if is_last {
                let close = HeaderValue::from_static("close");
                response.headers_mut().insert(CONNECTION, close);
            }
            Ok(response.map(|body| BusyBody {
                body,
                claim,
                _busy: busy,
            }))
        }
    }
}

/// Returns hyper's settings for a connection that waits `idle_timeout` for each request's headers.
fn http_settings(idle_timeout: Duration) -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(idle_timeout)
        .max_buf_size(MAX_BUFFER_BYTES)
        .max_header_size(MAX_BUFFER_BYTES);
    builder
}

/// How the wait for a connection's first request ended.
enum Opening {
    GotRequest,
    Closed,
}

fn set_socket_options(stream: &TcpStream) {
    // These calls fail only on a connection that is already gone.
    let _ = stream.set_nodelay(true);
    let socket = SockRef::from(stream);
    // Keepalive probes start early, so that several go unanswered before the timeout.
    let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(DEAD_PEER_TIMEOUT / 4));
    #[cfg(target_os = "linux")]
    let _ = socket.set_tcp_user_timeout(Some(DEAD_PEER_TIMEOUT));
}

/// Passes a request to the router, logs an error response, and adds the request's id to the reply.
/// Also returns the claim on memory that the reply has to keep.
async fn handle_request(
    mut request: Request<LingeringBody>,
    caller: Caller,
    activity: &Activity,
    router: Router,
    routes: ServedPaths,
) -> Result<(Response, Option<BodyClaim>), Infallible> {
    let uri = request.uri().clone();
    request.extensions_mut().insert(caller.clone());
    let mut response = if routes.include(uri.path()) {
        router.oneshot(request).await?
    } else {
        Cause::InvalidRequest
            .because("this address speaks TLS; use https://")
            .into_response()
    };
    let claim = claim_large_reply(&response, activity).unwrap_or_else(|refusal| {
        response = refusal.into_response();
        None
    });
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        log_error(&error, response.status(), &caller, uri.path());
    }
    response
        .headers_mut()
        .insert(REQUEST_ID, caller.into_request_id());
    yield_to_ready_tasks().await;
    Ok((response, claim))
}

/// Claims the memory of a reply that is large and complete, since its client may never read it. A
/// reply that is streamed needs no claim: it is made only as fast as it is read.
fn claim_large_reply(
    response: &Response,
    activity: &Activity,
) -> Result<Option<BodyClaim>, ApiError> {
    let size = response.body().size_hint().exact();
    let Some(size) = size.filter(|size| *size > LARGE_REPLY_BYTES) else {
        return Ok(None);
    };
    let principal @ Principal::Key(_) = activity.principal() else {
        return Ok(None);
    };
    let claim = activity.body_memory().open_claim(principal);
    claim.cover(size as usize)?;
    Ok(Some(claim))
}

/// Logs an error response. `path` must have no query, since some clients put their API key there.
fn log_error(error: &ApiError, status: StatusCode, caller: &Caller, path: &str) {
    // The routes for keys end in a key's name, and people give its secret there by mistake.
    let path = if path.starts_with(KEYS_PATH) {
        KEYS_PATH
    } else {
        path
    };
    tracing::info!(
        request_id = caller.request_id(),
        peer = %caller.peer,
        path = excerpt(path, MAX_PATH_LENGTH),
        status = status.as_u16(),
        code = error.cause.code(),
        "{error}"
    );
}

/// The paths that are served on a connection. Any other is refused for lack of TLS.
#[derive(Clone, Copy)]
enum ServedPaths {
    All,
    /// Only [`LOCAL_PLAIN_PREFIXES`].
    LocalPlain,
    None,
}

impl ServedPaths {
    /// Returns the paths for plain HTTP from `peer` to a TLS listener at the address `local`.
    fn without_tls(peer: IpAddr, local: IpAddr) -> Self {
        if peer.to_canonical().is_loopback() || peer == local {
            Self::LocalPlain
        } else {
            Self::None
        }
    }

    fn include(self, path: &str) -> bool {
        match self {
            Self::All => true,
            Self::LocalPlain => LOCAL_PLAIN_PREFIXES
                .iter()
                .any(|prefix| path.starts_with(prefix)),
            Self::None => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ServedPaths;

    #[test]
    fn only_local_sidecars_and_health_checks_may_skip_tls() {
        let is_allowed = |peer: &str, path| {
            ServedPaths::without_tls(peer.parse().unwrap(), [10, 0, 0, 1].into()).include(path)
        };
        assert!(is_allowed("10.0.0.1", "/workers/join"));
        assert!(is_allowed("::ffff:127.0.0.1", "/readyz"));
        assert!(!is_allowed("10.0.0.5", "/workers/join"));
        assert!(!is_allowed("127.0.0.1", "/route/"));
    }
}

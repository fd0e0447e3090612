//! Serves one accepted connection: its TLS handshake, its timeouts, and how it ends.

use std::{
    convert::Infallible,
    future::poll_fn,
    net::SocketAddr,
    os::fd::OwnedFd,
    pin::{Pin, pin},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    task::Poll,
    time::Duration,
};

use axum::{Router, extract::Request, response::Response};
use bytes::Bytes;
use futures_util::TryFutureExt;
use http::{HeaderValue, header::CONNECTION};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::TcpStream,
    sync::mpsc,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    activity::{Activity, BusyBody, WatchedStream},
    answer::{ServedPaths, answer},
    tls::Certificate,
    upgrade::{ClientStream, Duplex, prepend},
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
/// How long a stopping server waits for the first request of a client that has just connected.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);
/// How long a replaced server keeps an idle connection that it cannot pass to its successor. A
/// sidecar reports every second, so it is told to reconnect before then.
const LAST_REQUEST_WAIT: Duration = Duration::from_secs(2);
/// The first byte that a TLS client sends: the record type "handshake".
const TLS_HANDSHAKE: u8 = 0x16;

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
    async fn serve_http<S: ClientStream>(
        &self,
        stream: S,
        routes: ServedPaths,
    ) -> Option<(S, Bytes)> {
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
        let opening = match self.before_first_request(first_request).await {
            Some(opening) => opening,
            None if self.shutdown.successor.get().is_some() => Opening::GotRequest,
            None => return None,
        };

        let has_ended = matches!(opening, Opening::Closed)
            || tokio::select! {
                biased;
                _ = &mut connection => true,
                () = self.shutdown.wait() => false,
            };
        if has_ended {
            let on_upgrade = activity.take_upgrade()?;
            let parts = connection.into_parts();
            let stream = parts.io.into_inner().stream;
            let listener_closed = self.shutdown.token.child_token();
            on_upgrade
                .run(stream, parts.read_buf, listener_closed)
                .await;
            return None;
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
    async fn serve_last_request(&self, stream: impl Duplex, unread: Bytes, routes: ServedPaths) {
        let stream = prepend(unread, stream);
        let service = service_fn(|request| self.respond(request, routes));
        let connection = http_settings(LAST_REQUEST_WAIT)
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        let _ = connection.await;
    }

    fn respond(
        &self,
        request: Request<Incoming>,
        routes: ServedPaths,
    ) -> impl Future<Output = Result<Response<BusyBody>, Infallible>> + use<> {
        let activity = self.activity.clone();
        // A client that sends requests without a pause must not keep a replaced server alive.
        let is_last = self.shutdown.successor.get().is_some();
        answer(request, self.peer, activity, self.router.clone(), routes).map_ok(
            move |mut response| {
                if is_last {
                    let close = HeaderValue::from_static("close");
                    response.headers_mut().insert(CONNECTION, close);
                }
                response
            },
        )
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

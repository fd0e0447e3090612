//! One connection, from its first byte: its handshake, its time limits, and an id for each request.

use std::{
    convert::Infallible,
    future::poll_fn,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::Poll,
    time::Duration,
};

use axum::{
    Router,
    extract::Request,
    response::{IntoResponse, Response},
};
use futures_util::future::{Either, select};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{
    REQUEST_ID, linger::Lingering, request::Caller, tls::Certificate, turns::after_the_others,
};
use crate::{
    protocol::{
        error::{ApiError, Cause},
        keys::KEYS_PATH,
    },
    text::excerpt,
};

/// For the headers of every later request. It is longer than the 60 s for which load balancers keep idle connections.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// A client that has vanished, or has read nothing for this long, loses its connection and with it its slot.
const DEAD_PEER_TIMEOUT: Duration = Duration::from_secs(120);
/// What hyper may hold for a slow reader before back-pressure reaches the engine. It also bounds a request's headers.
const BUFFER: usize = 32 << 10;
/// How long a stopping server waits for the request of a client that has only just connected.
const LAST_HEADERS: Duration = Duration::from_secs(1);
const TLS_HANDSHAKE: u8 = 0x16;
/// No certificate names 127.0.0.1, so a TLS address takes these in plain HTTP from its own machine.
const LOCAL_ERRANDS: [&str; 3] = ["/workers/", "/healthz", "/readyz"];

pub(super) struct Connection {
    pub peer: SocketAddr,
    pub router: Router,
    pub first_request_by: Instant,
    pub stop: Arc<Stop>,
}

/// Tells a listener's connections to finish.
#[derive(Default)]
pub(super) struct Stop {
    token: CancellationToken,
    is_given: AtomicBool,
}

impl Stop {
    pub fn give(&self) {
        self.is_given.store(true, Ordering::SeqCst);
        self.token.cancel();
    }

    /// A stream polls this for every token, and the token takes a lock. So it is asked only once to wake the task.
    async fn given(&self) {
        let (mut cancelled, mut will_wake) = (pin!(self.token.cancelled()), false);
        poll_fn(|context| {
            match std::mem::replace(&mut will_wake, true) && !self.is_given.load(Ordering::SeqCst) {
                true => Poll::Pending,
                false => cancelled.as_mut().poll(context),
            }
        })
        .await;
    }
}

impl Connection {
    pub async fn serve(self, stream: TcpStream, certificate: Option<Certificate>) {
        // These fail only on a connection that is already gone.
        let _ = stream.set_nodelay(true);
        let _ = SockRef::from(&stream)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(DEAD_PEER_TIMEOUT / 4));
        #[cfg(target_os = "linux")]
        let _ = SockRef::from(&stream).set_tcp_user_timeout(Some(DEAD_PEER_TIMEOUT));
        match certificate {
            // Boxed, so that a plain connection does not pay for its size.
            Some(certificate) => _ = Box::pin(self.serve_tls(stream, certificate)).await,
            None => self.converse(stream, Routes::All).await,
        }
    }

    async fn serve_tls(&self, stream: TcpStream, certificate: Certificate) -> Option<()> {
        let mut first = [0];
        self.at_the_start(stream.peek(&mut first)).await?.ok()?;
        if first == [TLS_HANDSHAKE] {
            self.converse(
                Box::new(self.at_the_start(certificate.accept(stream)).await??),
                Routes::All,
            )
            .await;
        } else {
            let routes = Routes::without_tls(self.peer.ip(), stream.local_addr().ok()?.ip());
            self.converse(stream, routes).await;
        }
        Some(())
    }

    /// `None` once the first request is overdue.
    async fn at_the_start<T>(&self, step: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = timeout_at(self.first_request_by, step) => done.ok(),
            () = async { self.stop.given().await; tokio::time::sleep(LAST_HEADERS).await } => None,
        }
    }

    async fn converse(&self, stream: impl AsyncRead + AsyncWrite + Unpin, routes: Routes) {
        let has_asked = AtomicBool::new(false);
        let service = service_fn(|request| {
            has_asked.store(true, Ordering::Relaxed);
            answer(
                Lingering::around(request),
                self.peer,
                self.router.clone(),
                routes,
            )
        });
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(BUFFER)
            .max_header_size(BUFFER);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        let first_request = poll_fn(|context| match connection.as_mut().poll(context) {
            Poll::Pending if has_asked.load(Ordering::Relaxed) => Poll::Ready(true),
            polled => polled.map(|_| false),
        });
        let is_open = self.at_the_start(first_request).await == Some(true);
        if is_open
            && matches!(
                select(&mut connection, pin!(self.stop.given())).await,
                Either::Right(_)
            )
        {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

async fn answer(
    mut request: Request<Lingering>,
    peer: SocketAddr,
    router: Router,
    routes: Routes,
) -> Result<Response, Infallible> {
    let caller = Caller::new(peer, request.headers());
    let uri = request.uri().clone();
    request.extensions_mut().insert(caller.clone());
    let mut response = if !routes.include(uri.path()) {
        Cause::InvalidRequest
            .because("this address speaks TLS; use https://")
            .into_response()
    } else {
        router.oneshot(request).await?
    };
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        // Some clients put their key in the query, and people give a key's secret in place of its name.
        let path = if uri.path().starts_with(KEYS_PATH) {
            KEYS_PATH
        } else {
            uri.path()
        };
        let (path, status) = (excerpt(path, 100), response.status().as_u16());
        tracing::info!(request_id = caller.request_id(), %peer, path, status, code = error.cause.code(), "{error}");
    }
    response
        .headers_mut()
        .insert(REQUEST_ID, caller.into_header());
    after_the_others().await;
    Ok(response)
}

/// What a connection may ask for.
#[derive(Clone, Copy)]
enum Routes {
    All,
    LocalErrands,
    None,
}

impl Routes {
    fn without_tls(peer: IpAddr, own: IpAddr) -> Self {
        if peer.to_canonical().is_loopback() || peer == own {
            Self::LocalErrands
        } else {
            Self::None
        }
    }

    fn include(self, path: &str) -> bool {
        match self {
            Self::All => true,
            Self::LocalErrands => LOCAL_ERRANDS.iter().any(|start| path.starts_with(start)),
            Self::None => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Routes;

    #[test]
    fn only_this_machines_workers_and_probes_may_go_without_tls() {
        let may = |peer: &str, path| {
            Routes::without_tls(peer.parse().unwrap(), [10, 0, 0, 1].into()).include(path)
        };
        assert!(may("10.0.0.1", "/workers/join") && may("::ffff:127.0.0.1", "/readyz"));
        assert!(!may("10.0.0.5", "/workers/join") && !may("127.0.0.1", "/route/"));
    }
}

//! Accepts connections up to a limit, and turns refusals into responses.

use std::{
    io::ErrorKind,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::anyhow;
use axum::{
    Json, Router,
    response::{IntoResponse, Response},
};
use http::{
    HeaderValue, Method, Uri,
    header::{CONNECTION, RETRY_AFTER},
};
use nix::sys::resource::{Resource, getrlimit};
use tokio::{
    net::{TcpListener, TcpSocket},
    time::Instant,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    TRY_ELSEWHERE,
    connection::{Connection, Stop},
    tls::Certificate,
};
use crate::{
    config::ConnectionLimits,
    protocol::{
        base_url::BaseUrl,
        error::{ApiError, Cause},
    },
    text::excerpt,
};

/// Past the limit, this many more at a time get a refusal that names it. The rest are closed unread.
const POLITE_REFUSALS: usize = 64;
const REFUSAL_TIME: Duration = Duration::from_secs(1);

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
    pub certificate: Option<Certificate>,
    header_timeout: Duration,
    crowd: ConnectionStats,
}

/// A listener's connections.
#[derive(Clone)]
pub struct ConnectionStats {
    open: TaskTracker,
    refused: Arc<AtomicU64>,
    pub limit: usize,
}

impl ConnectionStats {
    pub fn open(&self) -> usize {
        self.open.len()
    }

    pub fn refused(&self) -> u64 {
        self.refused.load(Ordering::Relaxed)
    }
}

impl Listener {
    /// `flag` is how the user can choose another address.
    pub fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<Self> {
        let open = || {
            let socket = if address.is_ipv4() {
                TcpSocket::new_v4()
            } else {
                TcpSocket::new_v6()
            }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(4096)?;
            let crowd = ConnectionStats {
                open: TaskTracker::new(),
                refused: Arc::default(),
                limit: 0,
            };
            let listener = Self {
                address: socket.local_addr()?,
                socket,
                certificate: None,
                header_timeout: Duration::ZERO,
                crowd,
            };
            Ok(listener.within(ConnectionLimits::default()))
        };
        open().map_err(|error: std::io::Error| match error.kind() {
            ErrorKind::AddrInUse => {
                anyhow!("{address} is already in use; stop what listens there, or change {flag}")
            }
            ErrorKind::AddrNotAvailable => anyhow!(
                "{} is not an address of this machine; change {flag}",
                address.ip()
            ),
            _ => anyhow!("cannot listen on {address} ({error}); change {flag}"),
        })
    }

    /// Each connection may need a second one, to a worker, so the limit on open files can lower `max`.
    pub fn within(
        mut self,
        ConnectionLimits {
            max,
            header_timeout,
        }: ConnectionLimits,
    ) -> Self {
        let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        (self.crowd.limit, self.header_timeout) = (
            max.min((files / 20 * 9).try_into().unwrap_or(max)),
            header_timeout,
        );
        self
    }

    pub fn with_tls(self, certificate: Option<Certificate>) -> Self {
        Self {
            certificate,
            ..self
        }
    }

    pub fn crowd(&self) -> ConnectionStats {
        self.crowd.clone()
    }

    /// The plain URL at which this machine reaches the listener.
    pub fn local_url(&self) -> BaseUrl {
        let everywhere = self.address.ip().is_unspecified();
        if everywhere {
            SocketAddr::from(([127, 0, 0, 1], self.address.port()))
        } else {
            self.address
        }
        .into()
    }

    /// Serves until `stop`, and then until the requests under way have finished.
    pub async fn serve(self, router: Router, stop: CancellationToken) {
        let (
            router,
            ConnectionStats {
                open,
                refused,
                limit,
            },
        ) = (router.method_not_allowed_fallback(wrong_method), self.crowd);
        let full = Cause::NoRoom.because(format!(
            "the server is at its limit of {limit} connections; try again, or raise it"
        ));
        let refusal = ([(CONNECTION, "close")], full.retry_after(REFUSAL_TIME));
        let (refusing, refusals) = (Router::new().fallback(async || refusal), TaskTracker::new());
        let finish = Arc::<Stop>::default();
        while let Some(accepted) = stop.run_until_cancelled(self.socket.accept()).await {
            let Ok((stream, peer)) =
                accepted.inspect_err(|error| tracing::warn!("cannot accept a connection: {error}"))
            else {
                // Most likely out of file descriptors, which trying again at once would not mend.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let serve = |router: &Router, patience| {
                let (router, first_request_by) = (router.clone(), Instant::now() + patience);
                Connection {
                    peer,
                    router,
                    first_request_by,
                    stop: finish.clone(),
                }
                .serve(stream, self.certificate.clone())
            };
            if open.len() < limit {
                open.spawn(serve(&router, self.header_timeout));
                continue;
            }
            refused.fetch_add(1, Ordering::Relaxed);
            if refusals.len() < POLITE_REFUSALS {
                refusals.spawn(tokio::time::timeout(
                    2 * REFUSAL_TIME,
                    serve(&refusing, REFUSAL_TIME),
                ));
            }
        }
        drop(self.socket);
        finish.give();
        open.close();
        open.wait().await;
    }
}

/// For a program that has to be told where to listen.
pub fn free_port() -> std::io::Result<u16> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?
        .local_addr()?
        .port())
}

pub(super) async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let (path, method) = (excerpt(uri.path(), 100), excerpt(method.as_str(), 20));
    Cause::MethodNotAllowed.because(format!(
        "{path} does not take {method}; see the Allow header"
    ))
}

/// The refusal of an unknown route. `hint` names the right ones.
pub fn no_such_route(path: &str, hint: &str) -> ApiError {
    Cause::RouteNotFound.because(format!("there is no route {}; {hint}", excerpt(path, 100)))
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.cause.status(), Json(self.body())).into_response();
        if let Some(pause) = self.retry_after {
            response.headers_mut().insert(
                RETRY_AFTER,
                HeaderValue::from(pause.as_secs_f64().ceil().clamp(1.0, 3600.0) as u64),
            );
        }
        if matches!(self.cause, Cause::WorkerBusy | Cause::InvalidTicket) {
            response
                .headers_mut()
                .insert(TRY_ELSEWHERE.0, HeaderValue::from_static(TRY_ELSEWHERE.1));
        }
        response.extensions_mut().insert(self);
        response
    }
}

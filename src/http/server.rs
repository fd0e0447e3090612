//! Listens on an address, and accepts connections up to a limit. At the limit, a new connection
//! takes the place of one that waits for its client (see [`super::closing_order`]), or is refused.

use std::{
    io::{self, ErrorKind},
    net::{Ipv4Addr, SocketAddr},
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::anyhow;
use axum::Router;
use http::header::CONNECTION;
use nix::sys::resource::{Resource, getrlimit};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use super::error_response::no_such_route;
use super::{
    activity::{Activity, ListenerState},
    body_memory::BodyMemory,
    connection::{ClientConnection, Shutdown},
    error_response::wrong_method,
    open_connections::OpenConnections,
    tls::Certificate,
};
use crate::{
    config::ConnectionLimits,
    protocol::{base_url::BaseUrl, error::Cause},
};

/// Connections that the kernel holds until they are accepted. This is Linux's default maximum.
const BACKLOG: u32 = 4096;
/// Pause after a failed `accept`. The usual cause is a lack of file descriptors, which trying again
/// at once would not mend.
const ACCEPT_ERROR_PAUSE: Duration = Duration::from_millis(100);
/// Past the connection limit, this many connections at a time get an error that names the limit.
/// Any others are closed unread.
const MAX_CONCURRENT_REFUSALS: usize = 64;
/// How long a connection past the limit has for any TLS handshake and its request's headers.
const REFUSAL_HEADER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a connection past the limit may stay open in all.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);
/// When a client that came past the limit is told to try again.
const REFUSAL_RETRY_AFTER: Duration = Duration::from_secs(1);

/// A bound socket, and the settings for its connections.
pub struct Listener {
    socket: Arc<TcpListener>,
    handle: ListenerHandle,
    /// The connections that come through [`ListenerHandle::adopt_connection`].
    adopted: mpsc::Receiver<OwnedFd>,
    /// The bound address, with the real port if port 0 was asked for.
    pub address: SocketAddr,
    /// The certificate for TLS, or `None` for plain HTTP.
    pub certificate: Option<Certificate>,
    /// How long a new connection has to finish any TLS handshake and send the headers of its first
    /// request.
    header_timeout: Duration,
    stats: ConnectionStats,
}

/// Lets a listener and its connections be passed from one process to another while it serves.
#[derive(Clone)]
pub struct ListenerHandle {
    socket: Weak<TcpListener>,
    shutdown: Arc<Shutdown>,
    state: Arc<ListenerState>,
    adopted: mpsc::Sender<OwnedFd>,
}

impl ListenerHandle {
    /// Returns a second descriptor of the listening socket, or `None` if it has been closed.
    pub fn duplicate_socket(&self) -> io::Result<Option<OwnedFd>> {
        let socket = self.socket.upgrade();
        socket
            .map(|socket| socket.as_fd().try_clone_to_owned())
            .transpose()
    }

    /// Makes the listener give up its connections when it stops, each as soon as it is idle, in
    /// place of closing them. The limit on connections also bounds the returned channel.
    pub fn release_idle_connections(&self) -> mpsc::UnboundedReceiver<OwnedFd> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let _ = self.shutdown.successor.set(sender);
        receiver
    }

    /// Serves a connection that another process has accepted. It is closed if the listener has
    /// stopped.
    pub async fn adopt_connection(&self, connection: OwnedFd) {
        let _ = self.adopted.send(connection).await;
    }

    /// Tells whether a request is being read or answered.
    pub fn has_open_requests(&self) -> bool {
        self.state.busy_connections.load(Ordering::Relaxed) > 0
    }
}

/// A live view of a listener's connections. Clones show the same counts.
#[derive(Clone)]
pub struct ConnectionStats {
    /// One task for each open connection.
    open: TaskTracker,
    refused: Arc<AtomicU64>,
    displaced: Arc<AtomicU64>,
    /// The memory that the bodies on these connections take.
    pub body_memory: Arc<BodyMemory>,
    /// The most connections that may be open at once.
    pub limit: usize,
}

impl ConnectionStats {
    /// Returns how many connections are open.
    pub fn open(&self) -> usize {
        self.open.len()
    }

    /// Returns how many connections have been turned away because of the limit.
    pub fn refused(&self) -> u64 {
        self.refused.load(Ordering::Relaxed)
    }

    /// Returns how many idle or stalled connections have been closed to make room for new ones.
    pub fn displaced(&self) -> u64 {
        self.displaced.load(Ordering::Relaxed)
    }
}

impl Listener {
    /// Binds to `address` with the default limits. An error tells the user to change `flag`, the
    /// setting that the address came from.
    pub fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<Self> {
        Self::try_bind(address).map_err(|error| match error.kind() {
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

    fn try_bind(address: SocketAddr) -> io::Result<Self> {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        Self::new(socket.listen(BACKLOG)?)
    }

    /// Takes over a listening socket from another process, with the default limits.
    pub fn adopt(socket: OwnedFd) -> io::Result<Self> {
        Self::new(TcpListener::from_std(socket.into())?)
    }

    fn new(socket: TcpListener) -> io::Result<Self> {
        let socket = Arc::new(socket);
        let (sender, adopted) = mpsc::channel(BACKLOG as usize);
        let limits = ConnectionLimits::default();
        let state = Arc::new(ListenerState::default());
        Ok(Self {
            address: socket.local_addr()?,
            handle: ListenerHandle {
                socket: Arc::downgrade(&socket),
                shutdown: Arc::default(),
                state: state.clone(),
                adopted: sender,
            },
            adopted,
            socket,
            certificate: None,
            header_timeout: limits.header_timeout,
            stats: ConnectionStats {
                open: TaskTracker::new(),
                refused: Arc::default(),
                displaced: Arc::default(),
                body_memory: state.body_memory.clone(),
                limit: fit_to_file_limit(limits.max),
            },
        })
    }

    /// Sets the limits. The process's limit on open files can lower the number of connections.
    pub fn with_limits(mut self, limits: ConnectionLimits) -> Self {
        self.stats.limit = fit_to_file_limit(limits.max);
        self.header_timeout = limits.header_timeout;
        self
    }

    /// Serves TLS with `certificate`, if one is given.
    pub fn with_tls(self, certificate: Option<Certificate>) -> Self {
        Self {
            certificate,
            ..self
        }
    }

    pub fn handle(&self) -> ListenerHandle {
        self.handle.clone()
    }

    /// Returns a view of the connections that stays current while the listener serves.
    pub fn connection_stats(&self) -> ConnectionStats {
        self.stats.clone()
    }

    /// Returns the plain HTTP URL at which this machine reaches the listener. A TLS listener serves
    /// only `LOCAL_PLAIN_PREFIXES` (in `answer.rs`) there.
    pub fn local_url(&self) -> BaseUrl {
        if self.address.ip().is_unspecified() {
            SocketAddr::from((Ipv4Addr::LOCALHOST, self.address.port())).into()
        } else {
            self.address.into()
        }
    }

    /// Serves until `stop` is cancelled, and then until the requests under way have finished.
    pub async fn serve(mut self, router: Router, stop: CancellationToken) {
        let ConnectionStats {
            open,
            refused,
            displaced,
            limit,
            ..
        } = self.stats;
        let router = router.method_not_allowed_fallback(wrong_method);
        let refusing_router = refusing_router(limit);
        let refusals = TaskTracker::new();
        let shutdown = &self.handle.shutdown;
        let mut connections = OpenConnections::default();

        loop {
            let accepted = tokio::select! {
                biased;
                Some(connection) = self.adopted.recv() => match register(connection) {
                    Ok(accepted) => Ok(accepted),
                    // The client has hung up meanwhile.
                    Err(_) => continue,
                },
                () = stop.cancelled() => break,
                accepted = self.socket.accept() => accepted,
            };
            let (stream, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_ERROR_PAUSE).await;
                    continue;
                }
            };
            let mut has_room = open.len() < limit;
            if !has_room && connections.make_room(open.len()).await {
                displaced.fetch_add(1, Ordering::Relaxed);
                has_room = true;
            }
            let activity = Activity::new(self.handle.state.clone());
            let serve = |router: &Router, header_timeout| {
                let connection = ClientConnection {
                    peer,
                    router: router.clone(),
                    first_request_deadline: Instant::now() + header_timeout,
                    shutdown: shutdown.clone(),
                    activity: activity.clone(),
                };
                connection.serve(stream, self.certificate.clone())
            };
            if has_room || open.len() < limit {
                let task = open.spawn(serve(&router, self.header_timeout));
                activity.set_task(task.abort_handle());
                connections.add(&activity, open.len());
                continue;
            }
            refused.fetch_add(1, Ordering::Relaxed);
            if refusals.len() < MAX_CONCURRENT_REFUSALS {
                let refusal = serve(&refusing_router, REFUSAL_HEADER_TIMEOUT);
                refusals.spawn(timeout(REFUSAL_TIMEOUT, refusal));
            }
        }

        drop(self.socket);
        drop(self.adopted);
        shutdown.begin();
        open.close();
        open.wait().await;
    }
}

/// Registers another process's connection with the runtime, and finds the client's address.
fn register(connection: OwnedFd) -> io::Result<(TcpStream, SocketAddr)> {
    let stream = TcpStream::from_std(connection.into())?;
    let peer = stream.peer_addr()?;
    Ok((stream, peer))
}

/// Lowers a connection limit to 45% of the process's limit on open files. Each connection may need
/// a second one to a worker, and the last 10% are left for everything else.
fn fit_to_file_limit(max_connections: usize) -> usize {
    let max_files = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _hard)| soft);
    let affordable = usize::try_from(max_files / 20 * 9).unwrap_or(usize::MAX);
    max_connections.min(affordable)
}

/// Makes the router for connections past the limit. It refuses every request, and then closes.
fn refusing_router(limit: usize) -> Router {
    let message =
        format!("the server is at its limit of {limit} connections; try again, or raise it");
    let error = Cause::NoRoom
        .because(message)
        .retry_after(REFUSAL_RETRY_AFTER);
    let response = ([(CONNECTION, "close")], error);
    Router::new().fallback(async || response)
}

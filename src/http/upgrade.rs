//! Lets a handler take over its client's connection, after a response with the status 101.
//!
//! hyper's own upgrades would keep a listener from passing idle connections to its successor,
//! because they hide the socket.

use std::{io::Cursor, sync::Arc};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;

/// The most bytes that wait in the kernel to be sent on an upgraded connection.
const MAX_UNSENT_BYTES: u32 = 32 << 10;

/// A connection in both directions, with or without TLS.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Duplex for S {}

/// A connection that a listener has accepted.
pub(super) trait ClientStream: Duplex {
    fn tcp(&self) -> &TcpStream;
}

impl ClientStream for TcpStream {
    fn tcp(&self) -> &TcpStream {
        self
    }
}

impl ClientStream for Box<TlsStream<TcpStream>> {
    fn tcp(&self) -> &TcpStream {
        self.get_ref().0
    }
}

/// A connection that no longer speaks HTTP/1.1.
pub struct Upgraded {
    pub stream: Box<dyn Duplex>,
    /// Cancelled when the listener stops accepting connections.
    pub listener_closed: CancellationToken,
}

type Callback = Box<dyn FnOnce(Upgraded) -> BoxFuture<'static, ()> + Send>;

/// The extension of a response that says what becomes of its connection. The connection counts
/// against the listener's limit for as long as the callback runs.
#[derive(Clone)]
pub struct OnUpgrade(Arc<Mutex<Option<Callback>>>);

impl OnUpgrade {
    pub fn new<F>(callback: impl FnOnce(Upgraded) -> F + Send + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let callback: Callback = Box::new(|upgraded| Box::pin(callback(upgraded)));
        Self(Arc::new(Mutex::new(Some(callback))))
    }

    /// Runs the callback on `stream`, of which `unread` has been read already.
    pub(super) fn run(
        self,
        stream: impl ClientStream,
        unread: Bytes,
        listener_closed: CancellationToken,
    ) -> BoxFuture<'static, ()> {
        let Some(callback) = self.0.lock().take() else {
            return Box::pin(async {});
        };
        limit_unsent_bytes(stream.tcp());
        callback(Upgraded {
            stream: Box::new(prepend(unread, stream)),
            listener_closed,
        })
    }
}

/// Returns a connection from which `unread` is read first.
pub(super) fn prepend(unread: Bytes, stream: impl Duplex) -> impl Duplex {
    let (reader, writer) = tokio::io::split(stream);
    tokio::io::join(Cursor::new(unread).chain(reader), writer)
}

/// Keeps the kernel from queueing megabytes on a connection that carries many streams. On a slow
/// link, a small message would wait behind all of them. Bytes that are on their way do not count, so
/// this costs no throughput.
pub fn limit_unsent_bytes(stream: &TcpStream) {
    // This fails only on a connection that is already gone.
    #[cfg(target_os = "linux")]
    let _ = SockRef::from(stream).set_tcp_notsent_lowat(MAX_UNSENT_BYTES);
}

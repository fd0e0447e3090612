//! Tells when a client's connection is between two requests.
//!
//! A server that closes a kept connection may do so just as the client sends its next request, and
//! most clients do not repeat a POST. So a listener that is replaced passes its idle connections to
//! its successor. hyper does not say when a connection is idle, and this file finds that out: no
//! body of a request or a response is left, and all that was written has been flushed.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    task::{Context, Poll, ready},
};

use axum::body::Body;
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// What one connection is doing.
pub(super) struct Activity {
    /// The number of [`Busy`] guards of this connection.
    guards: AtomicUsize,
    has_unflushed_bytes: AtomicBool,
    /// The number of the listener's connections that have a request under way.
    busy_connections: Arc<AtomicUsize>,
}

/// Marks a connection as busy until it is dropped. The body of a request owns one, and so does the
/// body of its response.
pub(super) struct Busy(Arc<Activity>);

impl Activity {
    pub fn new(busy_connections: Arc<AtomicUsize>) -> Arc<Self> {
        Arc::new(Self {
            guards: AtomicUsize::new(0),
            has_unflushed_bytes: AtomicBool::new(false),
            busy_connections,
        })
    }

    pub fn busy(self: &Arc<Self>) -> Busy {
        if self.guards.fetch_add(1, Ordering::AcqRel) == 0 {
            self.busy_connections.fetch_add(1, Ordering::Relaxed);
        }
        Busy(self.clone())
    }

    pub fn is_idle(&self) -> bool {
        self.guards.load(Ordering::Acquire) == 0
            && !self.has_unflushed_bytes.load(Ordering::Relaxed)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        if self.0.guards.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.0.busy_connections.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

/// A response's body that keeps its connection busy.
pub(super) struct BusyBody {
    pub body: Body,
    pub _busy: Busy,
}

impl hyper::body::Body for BusyBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A stream that records whether it has been flushed since its last write. hyper flushes the stream
/// only once its own buffer is empty.
pub(super) struct WatchedStream<S> {
    pub stream: S,
    pub activity: Arc<Activity>,
}

impl<S> WatchedStream<S> {
    fn set_unflushed(&self, is_unflushed: bool) {
        let flag = &self.activity.has_unflushed_bytes;
        flag.store(is_unflushed, Ordering::Relaxed);
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WatchedStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WatchedStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.set_unflushed(true);
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.set_unflushed(true);
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_flush(context))?;
        self.set_unflushed(false);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        // A connection that is being closed never counts as idle again.
        self.set_unflushed(true);
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

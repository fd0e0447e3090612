//! Tells what a client's connection is doing, and whose it is.
//!
//! A listener at its limit closes connections that wait for their clients. And a listener that is
//! replaced passes its idle connections to its successor, because a server that closes a kept
//! connection may do so just as the client sends its next request, and most clients do not repeat a
//! POST. hyper does not say when a connection is idle, and this file finds that out: no body of a
//! request or a response is left, and all that was written has been flushed.

use std::{
    fmt,
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
    },
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use axum::body::Body;
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    task::AbortHandle,
};

use super::{
    body_memory::{BodyClaim, BodyMemory},
    closing_order::{WaitReason, Waiting},
    principal::Principal,
    upgrade::OnUpgrade,
};

/// What all connections of one listener share.
#[derive(Default)]
pub(super) struct ListenerState {
    /// The number of connections that have a request under way.
    pub busy_connections: AtomicUsize,
    pub body_memory: Arc<BodyMemory>,
}

/// What one connection is doing.
pub(super) struct Activity {
    listener: Arc<ListenerState>,
    accepted_at: Instant,
    /// The number of [`Busy`] guards of this connection.
    guards: AtomicUsize,
    has_unflushed_bytes: AtomicBool,
    /// When the latest request ended.
    idle_since: Moment,
    /// Since when the connection has waited for more of a request's body.
    read_stalled_since: Moment,
    /// Since when it has waited for the client to read.
    write_stalled_since: Moment,
    /// The principal of the latest request that had a valid key, ticket or token.
    principal: Mutex<Principal>,
    /// The task that serves the connection, until it has been told to end.
    task: Mutex<Option<AbortHandle>>,
    /// What becomes of the connection, if a response has switched it to another protocol.
    upgrade: Mutex<Option<OnUpgrade>>,
}

/// An optional point in time, stored as microseconds since the connection was accepted. 0 is none.
#[derive(Default)]
struct Moment(AtomicU64);

impl Moment {
    fn get(&self) -> Option<Duration> {
        let micros = self.0.load(Ordering::Relaxed);
        (micros > 0).then(|| Duration::from_micros(micros))
    }

    fn set(&self, age: Option<Duration>) {
        let micros = age.map_or(0, |age| (age.as_micros() as u64).max(1));
        self.0.store(micros, Ordering::Relaxed);
    }
}

/// Marks a connection as busy until it is dropped. The body of a request owns one, and so does the
/// body of its response.
pub(super) struct Busy(Arc<Activity>);

impl Activity {
    /// Describes a connection that has just been accepted.
    pub fn new(listener: Arc<ListenerState>) -> Arc<Self> {
        Arc::new(Self {
            listener,
            accepted_at: Instant::now(),
            guards: AtomicUsize::new(0),
            has_unflushed_bytes: AtomicBool::new(false),
            idle_since: Moment::default(),
            read_stalled_since: Moment::default(),
            write_stalled_since: Moment::default(),
            principal: Mutex::default(),
            task: Mutex::default(),
            upgrade: Mutex::default(),
        })
    }

    pub fn body_memory(&self) -> &BodyMemory {
        &self.listener.body_memory
    }

    pub fn busy(self: &Arc<Self>) -> Busy {
        if self.guards.fetch_add(1, Ordering::AcqRel) == 0 {
            let busy_connections = &self.listener.busy_connections;
            busy_connections.fetch_add(1, Ordering::Relaxed);
        }
        Busy(self.clone())
    }

    pub fn is_idle(&self) -> bool {
        self.guards.load(Ordering::Acquire) == 0
            && !self.has_unflushed_bytes.load(Ordering::Relaxed)
    }

    /// Records whose connection this is. It never becomes unknown again.
    pub fn identify(&self, principal: &Principal) {
        if *principal != Principal::Unknown {
            let mut known = self.principal.lock();
            if *known != *principal {
                *known = principal.clone();
            }
        }
    }

    pub fn principal(&self) -> Principal {
        self.principal.lock().clone()
    }

    /// Describes how the connection waits for its client. Returns `None` if it is the server's turn,
    /// or if the connection is closed.
    pub fn waiting(&self, now: Instant) -> Option<Waiting> {
        let stalled_since = (self.read_stalled_since.get()).or(self.write_stalled_since.get());
        let (reason, since) = match (stalled_since, self.idle_since.get()) {
            (Some(since), _) => (WaitReason::Stalled, since),
            (None, _) if !self.is_idle() => return None,
            (None, Some(since)) => (WaitReason::NextRequest, since),
            (None, None) => (WaitReason::FirstRequest, Duration::ZERO),
        };
        if self.task.lock().as_ref()?.is_finished() {
            return None;
        }
        let age = now.saturating_duration_since(self.accepted_at);
        Some(Waiting {
            principal: self.principal(),
            reason,
            age,
            waited: age.saturating_sub(since),
        })
    }

    pub fn set_upgrade(&self, on_upgrade: OnUpgrade) {
        *self.upgrade.lock() = Some(on_upgrade);
    }

    pub fn take_upgrade(&self) -> Option<OnUpgrade> {
        self.upgrade.lock().take()
    }

    /// Names the task that [`Self::close`] ends.
    pub fn set_task(&self, task: AbortHandle) {
        *self.task.lock() = Some(task);
    }

    /// Closes the connection. Any request on it ends as if its client had hung up.
    pub fn close(&self) {
        if let Some(task) = self.task.lock().take() {
            task.abort();
        }
    }

    /// Starts or ends a stall. The clock is read only when one starts.
    fn record_stall(&self, since: &Moment, is_stalled: bool) {
        if is_stalled != since.get().is_some() {
            since.set(is_stalled.then(|| self.accepted_at.elapsed()));
        }
    }
}

impl fmt::Debug for Activity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Activity").finish_non_exhaustive()
    }
}

impl Busy {
    /// Records whether the connection waits for more of a request's body.
    pub fn set_awaits_body(&self, awaits_body: bool) {
        self.0.record_stall(&self.0.read_stalled_since, awaits_body);
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let activity = &self.0;
        if activity.guards.fetch_sub(1, Ordering::AcqRel) == 1 {
            activity
                .idle_since
                .set(Some(activity.accepted_at.elapsed()));
            let busy_connections = &activity.listener.busy_connections;
            busy_connections.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

/// A response's body that keeps its connection busy.
pub(super) struct BusyBody {
    pub body: Body,
    /// The memory that the body takes, if it is large and complete.
    pub claim: Option<BodyClaim>,
    pub _busy: Busy,
}

impl hyper::body::Body for BusyBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        // hyper drops the body once it has the bytes, so the bytes have to keep the claim.
        Poll::Ready(match (frame, &self.claim) {
            (Some(Ok(frame)), Some(claim)) => {
                Some(Ok(frame.map_data(|bytes| claim.clone().attach_to(bytes))))
            }
            (frame, _) => frame,
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A stream that records whether it has been flushed since its last write, and whether writing
/// has stalled. hyper flushes the stream only once its own buffer is empty.
pub(super) struct WatchedStream<S> {
    pub stream: S,
    pub activity: Arc<Activity>,
}

impl<S> WatchedStream<S> {
    fn set_unflushed(&self, is_unflushed: bool) {
        let flag = &self.activity.has_unflushed_bytes;
        flag.store(is_unflushed, Ordering::Relaxed);
    }

    fn watch_for_stall<T>(&self, polled: Poll<T>) -> Poll<T> {
        let activity = &self.activity;
        activity.record_stall(&activity.write_stalled_since, polled.is_pending());
        polled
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
        let polled = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.watch_for_stall(polled)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.set_unflushed(true);
        let polled = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.watch_for_stall(polled)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let polled = Pin::new(&mut self.stream).poll_flush(context);
        ready!(self.watch_for_stall(polled))?;
        self.set_unflushed(false);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        // A connection that is being closed never counts as idle again.
        self.set_unflushed(true);
        let polled = Pin::new(&mut self.stream).poll_shutdown(context);
        self.watch_for_stall(polled)
    }
}

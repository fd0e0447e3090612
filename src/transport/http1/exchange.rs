//! Sends one request on a socket, and reads its reply.
//!
//! Sending and reading go on together, because a server may answer before it has read the whole
//! request, as with a 413. The connection is kept for reuse only after a complete request and a
//! complete reply. Dropping an exchange before that closes it.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io::{self, IoSlice},
    mem::MaybeUninit,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::{Buf, Bytes};
use http::{HeaderMap, StatusCode};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    codec::{Body, take_head},
    dial::Socket,
    idle::IdleConnections,
};
use crate::{http::client::innermost_message, protocol::base_url::BaseUrl};

/// The most bytes in one read from the socket. The buffer is on the stack.
const READ_SIZE: usize = 16 << 10;
/// The most bytes in one read of a chunked body, which is how tokens are streamed. It bounds what
/// is held for a client that has stopped reading.
const CHUNKED_READ_SIZE: usize = 4 << 10;
/// The most pieces of a request in one vectored write.
const MAX_PIECES_PER_WRITE: usize = 16;
const CLOSED_EARLY: &str = "connection closed before message completed";

/// One request and its reply. Its errors are messages for people.
pub struct Http1Exchange {
    /// The connection, or `None` once the reply's body has ended.
    socket: Option<Socket>,
    /// The rest of the request, or `None` once sending has finished or failed.
    unsent: Option<VecDeque<Bytes>>,
    /// Bytes that have been read from the socket, and not yet decoded.
    unread: Vec<u8>,
    /// What is expected next of the reply's body.
    body: Body,
    /// Where to keep the connection afterwards, or `None` if it must be closed.
    reuse: Option<Reuse>,
}

/// Where a connection is kept after its exchange.
pub struct Reuse {
    pub idle: Arc<IdleConnections>,
    pub server: BaseUrl,
    /// When the connection began to be opened, which is before its address was looked up.
    pub opened_at: Instant,
}

/// The result of one read from the socket.
#[derive(PartialEq)]
enum Received {
    Bytes,
    /// The server has closed the connection.
    Eof,
}

impl Http1Exchange {
    /// Prepares to send the pieces of `request`. Nothing is sent until [`Self::read_head`] runs.
    pub(super) fn new(request: VecDeque<Bytes>, socket: Socket, reuse: Option<Reuse>) -> Self {
        Self {
            socket: Some(socket),
            unsent: Some(request),
            unread: Vec::new(),
            body: Body::UntilClose,
            reuse,
        }
    }

    /// Sends the request, and returns the reply's status and headers as soon as they have come.
    pub(super) async fn read_head(&mut self) -> Result<(StatusCode, HeaderMap), String> {
        let mut already_seen = 0;
        while poll_fn(|context| self.poll_socket(context)).await? == Received::Bytes {
            let head =
                take_head(&mut self.unread, already_seen).map_err(|error| error.to_string())?;
            if let Some(head) = head {
                if !head.keep_alive {
                    self.reuse = None;
                }
                self.body = head.body;
                return Ok((head.status, head.headers));
            }
            already_seen = self.unread.len();
        }
        Err(CLOSED_EARLY.into())
    }

    /// Tells whether any part of a reply's head has come, after [`Self::read_head`] has failed.
    pub(super) fn has_received_bytes(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Tells whether the reply's body has ended.
    pub fn is_over(&self) -> bool {
        self.body == Body::Over
    }

    /// Returns the body's content that has come since the last call, or `None` at its end.
    pub fn poll_body(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, String>> {
        loop {
            // A stream is polled three times for each token, mostly with nothing to decode.
            if !self.unread.is_empty() || self.is_over() {
                let content = self
                    .body
                    .take(&mut self.unread)
                    .map_err(|error| error.to_string())?;
                if self.is_over() {
                    self.release_socket();
                }
                if !content.is_empty() {
                    return Poll::Ready(Ok(Some(content.into())));
                }
                if self.is_over() {
                    return Poll::Ready(Ok(None));
                }
            }
            if ready!(self.poll_socket(context))? == Received::Eof {
                if self.body != Body::UntilClose {
                    return Poll::Ready(Err(CLOSED_EARLY.into()));
                }
                self.body = Body::Over;
                self.reuse = None;
            }
        }
    }

    /// Sends as much of the request as the socket takes, and then reads once into `unread`.
    fn poll_socket(&mut self, context: &mut Context<'_>) -> Poll<Result<Received, String>> {
        let Some(socket) = &mut self.socket else {
            return Poll::Ready(Ok(Received::Eof));
        };
        if let Some(unsent) = &mut self.unsent
            && let Poll::Ready(sent) = poll_send(socket, unsent, context)
        {
            self.unsent = None;
            // A server that has hung up may have sent a reply that says why. So a failed write is
            // not reported, and the read below finds either that reply or the error.
            if sent.is_err() {
                self.reuse = None;
            }
        }

        let read_size = match self.body {
            Body::Remaining(_) | Body::UntilClose => READ_SIZE,
            _ => CHUNKED_READ_SIZE,
        };
        let mut storage = [MaybeUninit::uninit(); READ_SIZE];
        let mut buffer = ReadBuf::uninit(&mut storage[..read_size]);
        ready!(Pin::new(socket).poll_read(context, &mut buffer))
            .map_err(|error| innermost_message(&error))?;
        if buffer.filled().is_empty() {
            return Poll::Ready(Ok(Received::Eof));
        }
        self.unread.extend_from_slice(buffer.filled());
        Poll::Ready(Ok(Received::Bytes))
    }

    /// Keeps the connection for reuse if no bytes are left over in either direction, or closes it.
    fn release_socket(&mut self) {
        let Some(socket) = self.socket.take() else {
            return;
        };
        let is_clean = self.unsent.is_none() && self.unread.is_empty();
        if let Some(Reuse {
            idle,
            server,
            opened_at,
        }) = self.reuse.take()
            && is_clean
        {
            idle.keep(server, socket, opened_at);
        }
    }
}

/// Writes and flushes `unsent`, and removes from it what has been written.
fn poll_send(
    socket: &mut Socket,
    unsent: &mut VecDeque<Bytes>,
    context: &mut Context<'_>,
) -> Poll<io::Result<()>> {
    while !unsent.is_empty() {
        let mut slices = [IoSlice::new(&[]); MAX_PIECES_PER_WRITE];
        for (slice, piece) in slices.iter_mut().zip(&*unsent) {
            *slice = IoSlice::new(piece);
        }
        let slices = &slices[..unsent.len().min(MAX_PIECES_PER_WRITE)];
        let written = ready!(Pin::new(&mut *socket).poll_write_vectored(context, slices))?;
        if written == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        remove_written(unsent, written);
    }
    Pin::new(socket).poll_flush(context)
}

/// Removes the first `written` bytes from `pieces`, and any empty pieces that follow them.
fn remove_written(pieces: &mut VecDeque<Bytes>, mut written: usize) {
    while let Some(piece) = pieces.front_mut() {
        if written < piece.len() {
            piece.advance(written);
            return;
        }
        written -= piece.len();
        pieces.pop_front();
    }
}

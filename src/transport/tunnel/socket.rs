//! A stream of bytes inside a WebSocket, which fails when the other end falls silent.
//!
//! A link that is cut, or a NAT that has forgotten a connection, drops packets without telling
//! either end. So each end sends something at least every 1.5 s, and gives up after 4 to 4.5 s
//! without a message. Any message counts. A ping that had to be answered could wait behind a large
//! upload on a slow link, which would then look dead.
//!
//! The silence is counted in ticks of a timer that skips what it has missed. So a process that was
//! paused reads what has come meanwhile, and does not blame the link.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use futures_util::{SinkExt, StreamExt};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Interval, MissedTickBehavior, interval_at},
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Error, Message,
        error::ProtocolError::ResetWithoutClosingHandshake,
        protocol::{Role, WebSocketConfig},
    },
};

use crate::http::upgrade::Duplex;

const TICK: Duration = Duration::from_millis(500);
/// A heartbeat is sent at this tick after the last write. Reports come every second, and so usually
/// make it needless.
const HEARTBEAT_TICK: u8 = 3;
/// The link counts as dead at this tick after the last message.
const DEAD_TICK: u8 = 9;
/// The largest message. Only a whole one shows that the link is alive, so it has to pass quickly.
const MAX_MESSAGE_BYTES: usize = 32 << 10;
/// The library's default of 128 KiB would be kept for each tunnel, and be zeroed for each read.
const READ_BUFFER_BYTES: usize = 16 << 10;

/// One end of a tunnel. Its heartbeats run only while a task waits to read from it, as an HTTP/2
/// connection always does.
pub struct TunnelSocket {
    websocket: WebSocketStream<Box<dyn Duplex>>,
    /// What is left of the latest message.
    unread: Bytes,
    ticks: Interval,
    ticks_since_read: u8,
    ticks_since_write: u8,
}

pub(super) fn websocket_config() -> WebSocketConfig {
    WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .write_buffer_size(MAX_MESSAGE_BYTES)
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES))
}

impl TunnelSocket {
    /// Makes the gateway's end, from a connection whose handshake it has accepted.
    pub async fn accepted(stream: Box<dyn Duplex>) -> Self {
        let config = Some(websocket_config());
        Self::new(WebSocketStream::from_raw_socket(stream, Role::Server, config).await)
    }

    pub(super) fn new(websocket: WebSocketStream<Box<dyn Duplex>>) -> Self {
        let mut ticks = interval_at(Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            websocket,
            unread: Bytes::new(),
            ticks,
            ticks_since_read: 0,
            ticks_since_write: 0,
        }
    }

    /// Counts the ticks that are due, and sends a heartbeat if it is time for one.
    fn keep_alive(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        while self.ticks.poll_tick(context).is_ready() {
            self.ticks_since_read = self.ticks_since_read.saturating_add(1);
            self.ticks_since_write = self.ticks_since_write.saturating_add(1);
            if self.ticks_since_write >= HEARTBEAT_TICK {
                // A pong that no ping has asked for needs no answer. If the socket is full, the
                // bytes in it will serve as the heartbeat.
                let _ = self.poll_send(context, || Message::Pong(Bytes::new()))?;
                let _ = Pin::new(&mut *self).poll_flush(context)?;
            }
        }
        Ok(())
    }

    fn poll_send(
        &mut self,
        context: &mut Context<'_>,
        message: impl FnOnce() -> Message,
    ) -> Poll<io::Result<()>> {
        ready!(self.websocket.poll_ready_unpin(context)).map_err(io::Error::other)?;
        self.ticks_since_write = 0;
        let queued = self.websocket.start_send_unpin(message());
        Poll::Ready(queued.map_err(io::Error::other))
    }
}

impl AsyncRead for TunnelSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.keep_alive(context)?;
        while self.unread.is_empty() {
            let Poll::Ready(message) = self.websocket.poll_next_unpin(context) else {
                if self.ticks_since_read < DEAD_TICK {
                    return Poll::Pending;
                }
                let silence = "nothing has come through the tunnel for 4 s";
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, silence)));
            };
            self.ticks_since_read = 0;
            match message {
                Some(Ok(Message::Binary(bytes))) => self.unread = bytes,
                // A process that exits just closes its socket. HTTP/2 tells if a reply was cut off.
                Some(
                    Ok(Message::Close(_)) | Err(Error::Protocol(ResetWithoutClosingHandshake)),
                )
                | None => return Poll::Ready(Ok(())),
                Some(Ok(_)) => {}
                Some(Err(error)) => return Poll::Ready(Err(io::Error::other(error))),
            }
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TunnelSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let bytes = &bytes[..bytes.len().min(MAX_MESSAGE_BYTES)];
        let message = || Message::Binary(Bytes::copy_from_slice(bytes));
        self.poll_send(context, message).map_ok(|()| bytes.len())
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = self.websocket.poll_flush_unpin(context);
        flushed.map_err(io::Error::other)
    }

    /// Closes the WebSocket without waiting, since a full socket may belong to a dead link.
    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let _ = self.websocket.poll_close_unpin(context);
        Poll::Ready(Ok(()))
    }
}

//! A reply that is being received: an HTTP body, or the messages of a WebSocket.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::{HeaderMap, StatusCode};
use tokio::time::{Sleep, sleep};
use tokio_tungstenite::{WebSocketStream, tungstenite::Message};

use super::http1::{Reply, Socket};
use crate::http::client::{CallError, MAX_ERROR_REPLY};

/// After its end marker, how long a reply gets to end properly, which keeps the connection fit for reuse.
const EPILOGUE: Duration = Duration::from_secs(1);

/// The next bytes, or `None` at the end.
type Read = Result<Option<Bytes>, String>;

pub struct Upstream {
    pub status: StatusCode,
    pub headers: HeaderMap,
    source: Source,
    epilogue: Option<Pin<Box<Sleep>>>,
}

enum Source {
    Body(Reply),
    Socket(Box<WebSocketStream<Socket>>),
}

impl Upstream {
    pub(super) fn of_body(status: StatusCode, headers: HeaderMap, reply: Reply) -> Self {
        Self {
            status,
            headers,
            source: Source::Body(reply),
            epilogue: None,
        }
    }

    pub(super) fn of_socket(socket: WebSocketStream<Socket>) -> Self {
        Self {
            status: StatusCode::OK,
            headers: HeaderMap::new(),
            source: Source::Socket(socket.into()),
            epilogue: None,
        }
    }

    /// Whether it is known that no more will come.
    pub fn is_over(&self) -> bool {
        matches!(&self.source, Source::Body(reply) if reply.is_over())
    }

    /// Passes a 2xx reply on, and reads the reason out of any other.
    pub async fn succeed(mut self) -> Result<Self, CallError> {
        if self.status.is_success() {
            return Ok(self);
        }
        let mut body = Vec::new();
        while body.len() <= MAX_ERROR_REPLY
            && let Ok(Some(chunk)) = self.read(false).await
        {
            body.extend_from_slice(&chunk);
        }
        Err(CallError::refusal(self.status, &body))
    }

    pub async fn read(&mut self, past_end_marker: bool) -> Read {
        poll_fn(|context| self.poll_read(context, past_end_marker)).await
    }

    /// Each message of a socket is followed by a NUL.
    pub fn poll_read(&mut self, context: &mut Context<'_>, past_end_marker: bool) -> Poll<Read> {
        let last_bytes = match (&mut self.source, past_end_marker) {
            (Source::Body(reply), false) => return reply.poll_read(context),
            (Source::Socket(socket), false) => return poll_message(socket, context),
            (Source::Body(reply), true) => reply.poll_read(context).map(|read| read.ok().flatten()),
            // The server would keep it open for another request.
            (Source::Socket(socket), true) => socket.poll_close_unpin(context).map(|_| None),
        };
        if last_bytes.is_ready() {
            return last_bytes.map(Ok);
        }
        self.epilogue
            .get_or_insert_with(|| Box::pin(sleep(EPILOGUE)))
            .as_mut()
            .poll(context)
            .map(|()| Ok(None))
    }
}

fn poll_message(socket: &mut WebSocketStream<Socket>, context: &mut Context<'_>) -> Poll<Read> {
    loop {
        match ready!(socket.poll_next_unpin(context))
            .transpose()
            .map_err(|error| error.to_string())?
        {
            None | Some(Message::Close(_)) => return Poll::Ready(Ok(None)),
            Some(message) if message.is_text() || message.is_binary() => {
                return Poll::Ready(Ok(Some([&message.into_data()[..], b"\0"].concat().into())));
            }
            Some(_) => {}
        }
    }
}

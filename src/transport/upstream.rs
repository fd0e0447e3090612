//! A worker's reply that is being received: an HTTP body, also through a tunnel, or the messages of
//! a WebSocket.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use h2::RecvStream;
use http::{HeaderMap, Response, StatusCode, header::CONTENT_LENGTH};
use memchr::memmem;
use tokio::time::{Sleep, sleep};
use tokio_tungstenite::{WebSocketStream, tungstenite::Message};

use super::{
    http1::{Http1Exchange, Socket},
    secret_filter::SecretFilter,
};
use crate::{
    http::client::{CallError, MAX_ERROR_REPLY, innermost_message},
    protocol::secret::Secret,
};

/// How long to wait for the end of a body once its content is complete. Only a connection whose
/// body has ended can be used again.
const BODY_END_TIMEOUT: Duration = Duration::from_secs(1);

/// The next bytes of a reply, `None` at its end, or a message that says why reading failed.
type ReadResult = Result<Option<Bytes>, String>;

/// A reply whose head has come, and whose body can be read. Dropping it early closes the
/// connection or its stream in a tunnel, which tells the server to stop.
pub struct Upstream {
    /// The HTTP status. A WebSocket always has 200.
    pub status: StatusCode,
    /// The reply's headers, without those that describe the connection, the body's length or the
    /// server.
    pub headers: HeaderMap,
    source: Source,
    /// One filter for each spelling of a secret that is to be masked in the body.
    filters: Vec<SecretFilter>,
    /// The timer for [`BODY_END_TIMEOUT`], once that wait has begun.
    body_end_timer: Option<Pin<Box<Sleep>>>,
}

enum Source {
    Http(Http1Exchange),
    Tunnel(RecvStream),
    WebSocket(Box<WebSocketStream<Socket>>),
}

impl Upstream {
    fn new(status: StatusCode, headers: HeaderMap, source: Source) -> Self {
        Self {
            status,
            headers,
            source,
            filters: Vec::new(),
            body_end_timer: None,
        }
    }

    pub(super) fn from_http(
        status: StatusCode,
        headers: HeaderMap,
        exchange: Http1Exchange,
    ) -> Self {
        Self::new(status, headers, Source::Http(exchange))
    }

    pub(super) fn from_tunnel(reply: Response<RecvStream>) -> Self {
        let (mut head, body) = reply.into_parts();
        head.headers.remove(CONTENT_LENGTH);
        Self::new(head.status, head.headers, Source::Tunnel(body))
    }

    pub(super) fn from_websocket(socket: WebSocketStream<Socket>) -> Self {
        let source = Source::WebSocket(socket.into());
        Self::new(StatusCode::OK, HeaderMap::new(), source)
    }

    /// Masks `secret` wherever the body has it, and drops each header that has it. This is for a server
    /// that may quote its API key.
    pub fn mask(&mut self, secret: &Secret) {
        let text = secret.expose();
        let quoting: Vec<_> = self
            .headers
            .iter()
            .filter(|(_, value)| memmem::find(value.as_bytes(), text.as_bytes()).is_some())
            .map(|(name, _)| name.clone())
            .collect();
        for name in quoting {
            self.headers.remove(name);
        }
        self.filters.push(SecretFilter::new(secret.clone()));
        // Some JSON writers escape each slash.
        if text.contains('/')
            && let Ok(escaped) = text.replace('/', r"\/").parse()
        {
            self.filters.push(SecretFilter::new(escaped));
        }
    }

    /// Tells whether the body is known to have ended. It is never true of a WebSocket.
    pub fn is_over(&self) -> bool {
        match &self.source {
            Source::Http(exchange) => exchange.is_over(),
            Source::Tunnel(body) => body.is_end_stream(),
            Source::WebSocket(_) => false,
        }
    }

    /// Returns a 2xx reply unread, and turns any other into an error with the server's message.
    pub async fn require_success(mut self) -> Result<Self, CallError> {
        if self.status.is_success() {
            return Ok(self);
        }
        let mut body = Vec::new();
        while body.len() <= MAX_ERROR_REPLY
            && let Ok(Some(chunk)) = poll_fn(|context| self.poll_content(context)).await
        {
            body.extend_from_slice(&chunk);
        }
        Err(CallError::refusal(self.status, &body))
    }

    /// Reads the whole body. Returns `None` if it is longer than `limit` bytes.
    pub async fn read_to_end(&mut self, limit: usize) -> Result<Option<Bytes>, CallError> {
        let mut body = Vec::new();
        while let Some(chunk) = poll_fn(|context| self.poll_content(context))
            .await
            .map_err(CallError::Unreachable)?
        {
            body.extend_from_slice(&chunk);
            if body.len() > limit {
                return Ok(None);
            }
        }
        Ok(Some(body.into()))
    }

    /// Waits for the next bytes, as [`Self::poll_read`] describes.
    pub async fn read(&mut self, past_end_marker: bool) -> ReadResult {
        poll_fn(|context| self.poll_read(context, past_end_marker)).await
    }

    /// Returns the next bytes, or `None` at the end. A NUL follows each message of a WebSocket.
    ///
    /// `past_end_marker` says that the caller has seen the engine's own end of the stream, such as
    /// `data: [DONE]`. From then on no read fails, and the body's end is awaited for a second at
    /// most.
    pub fn poll_read(
        &mut self,
        context: &mut Context<'_>,
        past_end_marker: bool,
    ) -> Poll<ReadResult> {
        if past_end_marker {
            self.poll_remainder(context).map(Ok)
        } else {
            self.poll_content(context)
        }
    }

    fn poll_content(&mut self, context: &mut Context<'_>) -> Poll<ReadResult> {
        let content = ready!(match &mut self.source {
            Source::Http(exchange) => exchange.poll_body(context),
            Source::Tunnel(body) => poll_tunnel(body, context),
            Source::WebSocket(socket) => poll_message(socket, context),
        });
        Poll::Ready(content.map(|content| self.filtered(content)))
    }

    /// Passes the next bytes, or the end of the body, through the filters.
    fn filtered(&mut self, content: Option<Bytes>) -> Option<Bytes> {
        if let Some(bytes) = content {
            let filters = self.filters.iter_mut();
            return Some(filters.fold(bytes, |bytes, filter| filter.push(&bytes)));
        }
        let mut rest = Bytes::new();
        for mut filter in self.filters.drain(..) {
            rest = [filter.push(&rest), filter.finish()].concat().into();
        }
        Some(rest).filter(|rest| !rest.is_empty())
    }

    /// Reads what follows the end marker. An error or a timeout counts as the end.
    fn poll_remainder(&mut self, context: &mut Context<'_>) -> Poll<Option<Bytes>> {
        let remainder = match &mut self.source {
            Source::Http(exchange) => exchange.poll_body(context).map(Result::unwrap_or_default),
            Source::Tunnel(body) => poll_tunnel(body, context).map(Result::unwrap_or_default),
            // The server would keep the WebSocket open for another request.
            Source::WebSocket(socket) => socket.poll_close_unpin(context).map(|_| None),
        };
        if remainder.is_ready() {
            return remainder.map(|content| self.filtered(content));
        }
        let timer = self
            .body_end_timer
            .get_or_insert_with(|| Box::pin(sleep(BODY_END_TIMEOUT)));
        timer.as_mut().poll(context).map(|()| None)
    }
}

/// Returns the next bytes of a stream in a tunnel, and lets the worker send as many more.
fn poll_tunnel(body: &mut RecvStream, context: &mut Context<'_>) -> Poll<ReadResult> {
    loop {
        match ready!(body.poll_data(context)) {
            Some(Ok(bytes)) if bytes.is_empty() => {}
            Some(Ok(bytes)) => {
                // This fails only for more bytes than have been received.
                let _ = body.flow_control().release_capacity(bytes.len());
                return Poll::Ready(Ok(Some(bytes)));
            }
            Some(Err(error)) => return Poll::Ready(Err(innermost_message(&error))),
            None => return Poll::Ready(Ok(None)),
        }
    }
}

/// Returns the next text or binary message with a NUL after it, and skips pings and pongs.
fn poll_message(
    socket: &mut WebSocketStream<Socket>,
    context: &mut Context<'_>,
) -> Poll<ReadResult> {
    loop {
        match ready!(socket.poll_next_unpin(context)) {
            Some(Err(error)) => return Poll::Ready(Err(error.to_string())),
            None | Some(Ok(Message::Close(_))) => return Poll::Ready(Ok(None)),
            Some(Ok(message @ (Message::Text(_) | Message::Binary(_)))) => {
                let terminated = [&message.into_data()[..], b"\0"].concat();
                return Poll::Ready(Ok(Some(terminated.into())));
            }
            Some(Ok(_)) => {}
        }
    }
}

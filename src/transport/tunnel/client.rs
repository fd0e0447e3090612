//! The gateway's end of one tunnel, which sends each request as an HTTP/2 stream.

use bytes::Bytes;
use h2::client::SendRequest;
use http::{
    HeaderValue, Request, Version,
    header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE},
};
use tokio_util::sync::CancellationToken;

use crate::{
    http::{
        client::{CallError, innermost_message},
        multiplexed::{MAX_HEADER_BYTES, MAX_WINDOW},
        upgrade::Duplex,
    },
    protocol::control::MAX_OPEN_REQUESTS,
    transport::{InferenceRequest, Upstream, http1::escape_path},
};

/// The bytes of one reply that may be on their way or unread. With a round trip of 300 ms, that
/// allows over 1 MB a second. It takes 4,096 stalled readers to fill the connection's window.
const REPLY_WINDOW: u32 = 512 << 10;

/// One tunnel. It closes once all its clones have been dropped and its replies have ended.
#[derive(Clone)]
pub struct Tunnel {
    sender: SendRequest<Bytes>,
    closed: CancellationToken,
}

impl Tunnel {
    /// Starts HTTP/2 on `socket`, with a task that drives the connection until it closes.
    pub async fn open(socket: impl Duplex) -> Result<Self, CallError> {
        let (sender, connection) = h2::client::Builder::new()
            .initial_connection_window_size(MAX_WINDOW)
            .initial_window_size(REPLY_WINDOW)
            .max_header_list_size(MAX_HEADER_BYTES)
            .enable_push(false)
            // Tokens keep coming for a round trip after a client has hung up. However many clients
            // do so at once, that must not count as an error of the connection.
            .max_concurrent_reset_streams(MAX_OPEN_REQUESTS as usize)
            .max_local_error_reset_streams(None)
            .handshake(socket)
            .await
            .map_err(not_sent)?;
        let closed = CancellationToken::new();
        let on_close = closed.clone().drop_guard();
        tokio::spawn(async move {
            // Each open request gets the connection's error too.
            let _ = connection.await;
            drop(on_close);
        });
        Ok(Self { sender, closed })
    }

    /// Waits until the tunnel has broken, or the sidecar has closed it.
    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    /// Sends a request, and returns the reply as soon as its head has come. Dropping the future or
    /// the reply cancels only this request.
    pub async fn send(&self, request: InferenceRequest<'_>) -> Result<Upstream, CallError> {
        let (head, pieces) = split_request(request)?;
        let mut sender = self.sender.clone().ready().await.map_err(not_sent)?;
        let (reply, mut body) = sender
            .send_request(head, pieces.is_empty())
            .map_err(not_sent)?;
        let count = pieces.len();
        for (index, piece) in pieces.into_iter().enumerate() {
            // The pieces are queued without being copied. If that fails, the reply says why.
            let _ = body.send_data(piece, index + 1 == count);
        }
        let reply = reply
            .await
            .map_err(|error| CallError::Unreachable(innermost_message(&error)))?;
        Ok(Upstream::from_tunnel(reply))
    }
}

/// Returns a request's head, and those pieces of its body that are not empty.
fn split_request(request: InferenceRequest<'_>) -> Result<(Request<()>, Vec<Bytes>), CallError> {
    let InferenceRequest {
        method,
        path,
        mut headers,
        mut body,
        over_websocket: _,
    } = request;
    body.retain(|piece| !piece.is_empty());
    let length: usize = body.iter().map(Bytes::len).sum();
    headers.insert(CONTENT_LENGTH, length.into());
    headers.remove(CONNECTION);
    let json = HeaderValue::from_static("application/json");
    // An empty `Content-Type` stands for none, and only keeps the default away.
    if headers.entry(CONTENT_TYPE).or_insert(json).is_empty() {
        headers.remove(CONTENT_TYPE);
    }
    let mut head = Request::builder()
        .version(Version::HTTP_2)
        .method(method)
        .uri(format!("http://sidecar{}", escape_path(path)))
        .body(())
        .map_err(not_sent)?;
    *head.headers_mut() = headers;
    Ok((head, body))
}

fn not_sent(error: impl std::error::Error) -> CallError {
    CallError::NotConnected(innermost_message(&error))
}

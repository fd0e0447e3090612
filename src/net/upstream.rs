//! A reply that is being received: an HTTP body, or the messages of a WebSocket.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE},
};
use reqwest::{RequestBuilder, Response, Upgraded};
use tokio::time::timeout;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        handshake::client::generate_key,
        protocol::{Role, WebSocketConfig},
    },
};

use super::client::{CallError, root_cause, succeed};

/// After its end marker, how long a reply gets to end properly, which keeps the connection fit for reuse.
const EPILOGUE: Duration = Duration::from_secs(1);

pub struct Upstream {
    pub status: StatusCode,
    pub headers: HeaderMap,
    source: Source,
}

enum Source {
    Body(Response),
    Socket(Box<WebSocketStream<Upgraded>>),
}

impl From<Response> for Upstream {
    fn from(mut response: Response) -> Self {
        Self {
            status: response.status(),
            headers: std::mem::take(response.headers_mut()),
            source: Source::Body(response),
        }
    }
}

impl Upstream {
    /// Upgrades a GET to a WebSocket, and sends one message. Going through reqwest keeps its address guard and its TLS.
    pub async fn over_socket(request: RequestBuilder, message: Bytes) -> Result<Self, CallError> {
        let upgrade = [(CONNECTION, "Upgrade"), (UPGRADE, "websocket"), (SEC_WEBSOCKET_VERSION, "13")];
        let upgrade = upgrade.into_iter().map(|(name, value)| (name, HeaderValue::from_static(value))).collect();
        let response = request.headers(upgrade).header(SEC_WEBSOCKET_KEY, generate_key()).send().await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            let status = response.status().as_u16();
            return Err(CallError::Unreachable(format!("HTTP {status} in place of a WebSocket; check the stream URL")));
        }
        let config = WebSocketConfig::default().read_buffer_size(4096);
        let mut socket = WebSocketStream::from_raw_socket(response.upgrade().await?, Role::Client, Some(config)).await;
        let message = Message::text(String::from_utf8_lossy(&message).into_owned());
        socket.send(message).await.map_err(|error| CallError::Unreachable(error.to_string()))?;
        Ok(Self { status: StatusCode::OK, headers: HeaderMap::new(), source: Source::Socket(socket.into()) })
    }

    /// Passes a 2xx reply on, and reads the reason out of any other.
    pub async fn succeed(mut self) -> Result<Self, CallError> {
        if let Source::Body(response) = self.source {
            self.source = Source::Body(succeed(response).await?);
        }
        Ok(self)
    }

    /// The next bytes, or `None` at the end. Each message of a socket is followed by a NUL.
    pub async fn read(&mut self, past_end_marker: bool) -> Result<Option<Bytes>, String> {
        match (&mut self.source, past_end_marker) {
            (Source::Body(body), false) => body.chunk().await.map_err(|error| root_cause(&error)),
            (Source::Body(body), true) => Ok(timeout(EPILOGUE, body.chunk()).await.ok().and_then(Result::ok).flatten()),
            (Source::Socket(socket), false) => loop {
                match socket.next().await.transpose().map_err(|error| error.to_string())? {
                    None | Some(Message::Close(_)) => return Ok(None),
                    Some(message) if message.is_text() || message.is_binary() => {
                        return Ok(Some([&message.into_data()[..], b"\0"].concat().into()));
                    }
                    Some(_) => {}
                }
            },
            // The server would keep it open for another request.
            (Source::Socket(socket), true) => Ok(timeout(EPILOGUE, socket.as_mut().close(None)).await.ok().and(None)),
        }
    }
}

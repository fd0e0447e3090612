//! Carries inference requests over HTTP/1.1, in the task that asks for them.
//!
//! A general client gives each connection a task, a channel and 16 KB of buffers, and every token would cross all
//! three. Here a stream is a socket and a few words of state. Calls that are not inference go through reqwest.

mod dial;
mod http1;
mod idle;
mod reply;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, header::CONNECTION};
use tokio_tungstenite::{
    client_async_with_config,
    tungstenite::{self, Message, client::IntoClientRequest, protocol::WebSocketConfig},
};

use self::idle::Idle;
pub(super) use self::{
    dial::{Dialer, Socket},
    reply::Reply,
};
use super::{client::CallError, turns::after_the_others, upstream::Upstream};
use crate::wire::base_url::BaseUrl;

pub struct Carrier {
    dialer: Dialer,
    idle: Arc<Idle>,
}

impl Carrier {
    pub(super) fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            idle: Arc::default(),
        }
    }

    /// Sends JSON, whose pieces are not joined first. Nothing is ever sent twice.
    pub async fn post(
        &self,
        server: &BaseUrl,
        path: &str,
        headers: HeaderMap,
        body: Vec<Bytes>,
    ) -> Result<Upstream, CallError> {
        let request = http1::post(server, path, &headers, body);
        let may_keep = headers
            .get(CONNECTION)
            .is_none_or(|wish| !wish.as_bytes().eq_ignore_ascii_case(b"close"));
        after_the_others().await;
        let socket = match self.idle.take(server) {
            Some(socket) => socket,
            // Boxed, so that a request on a kept connection does not pay for the size of a handshake.
            None => Box::pin(self.dialer.dial(server)).await?,
        };
        let mut reply = Reply::to(
            request,
            socket,
            may_keep.then(|| (self.idle.clone(), server.clone())),
        );
        let (status, headers) = reply.head().await.map_err(CallError::Unreachable)?;
        Ok(Upstream::of_body(status, headers, reply))
    }

    /// Opens a WebSocket, and sends one message.
    pub async fn post_over_socket(
        &self,
        server: &BaseUrl,
        path: &str,
        headers: HeaderMap,
        message: Vec<Bytes>,
    ) -> Result<Upstream, CallError> {
        let mut request = server
            .join(path)
            .replacen("http", "ws", 1)
            .into_client_request()?;
        request.headers_mut().extend(
            headers
                .iter()
                .filter(|(name, _)| **name != CONNECTION)
                .map(|(n, v)| (n.clone(), v.clone())),
        );
        let config = WebSocketConfig::default().read_buffer_size(4096);
        let (mut socket, _) =
            client_async_with_config(request, self.dialer.dial(server).await?, Some(config))
                .await?;
        let message = Message::text(String::from_utf8_lossy(&message.concat()).into_owned());
        futures_util::SinkExt::send(&mut socket, message).await?;
        Ok(Upstream::of_socket(socket))
    }
}

impl From<tungstenite::Error> for CallError {
    fn from(error: tungstenite::Error) -> Self {
        Self::Unreachable(match error {
            tungstenite::Error::Http(reply) => {
                format!(
                    "HTTP {} in place of a WebSocket; check the stream URL",
                    reply.status().as_u16()
                )
            }
            other => other.to_string(),
        })
    }
}

#[cfg(test)]
mod tests;

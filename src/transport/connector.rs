//! Opens and reuses the connections that inference requests travel on.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::SinkExt;
use http::{HeaderMap, Method, header::CONNECTION};
use tokio_tungstenite::{
    client_async_with_config,
    tungstenite::{self, Message, client::IntoClientRequest, protocol::WebSocketConfig},
};

use super::{http1::Http1Client, upstream::Upstream};
use crate::{
    config::AllowList,
    http::client::{CallError, Client, Resolver},
    protocol::base_url::BaseUrl,
};

/// The read buffer of a WebSocket. The library's default of 128 KiB would be kept for each stream.
const WEBSOCKET_READ_BUFFER: usize = 4096;

/// The connections to any number of servers. Clones share them.
#[derive(Clone)]
pub struct Connector {
    client: Client,
    http1: Arc<Http1Client>,
}

impl Connector {
    /// Makes a connector that shares `client`'s trusted authorities and name resolver.
    pub fn new(client: Client) -> Self {
        Self {
            http1: Arc::new(Http1Client::new(&client)),
            client,
        }
    }

    /// Makes a connector with connections of its own, whose inference requests may go to the `allowed`
    /// addresses in place of this one's.
    pub fn with_allowed(&self, allowed: AllowList) -> Self {
        let mut client = self.client.clone();
        client.resolver = Resolver::restricted_to(allowed);
        Self::new(client)
    }

    /// Returns the general client, for calls that are not inference.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Posts a JSON body, and returns the reply as soon as its head has come.
    pub async fn post(
        &self,
        server: &BaseUrl,
        path: &str,
        headers: HeaderMap,
        body: Vec<Bytes>,
    ) -> Result<Upstream, CallError> {
        self.send(Method::POST, server, path, headers, body).await
    }

    /// Sends a request with any method, and returns the reply as soon as its head has come.
    pub(super) async fn send(
        &self,
        method: Method,
        server: &BaseUrl,
        path: &str,
        headers: HeaderMap,
        body: Vec<Bytes>,
    ) -> Result<Upstream, CallError> {
        let (status, headers, exchange) =
            self.http1.send(method, server, path, headers, body).await?;
        Ok(Upstream::from_http(status, headers, exchange))
    }

    /// Opens a WebSocket and sends one message. The messages that come back are the reply.
    pub(super) async fn send_over_websocket(
        &self,
        server: &BaseUrl,
        path: &str,
        headers: HeaderMap,
        message: Vec<Bytes>,
    ) -> Result<Upstream, CallError> {
        let url = server.join(path).replacen("http", "ws", 1);
        let mut request = url.into_client_request()?;
        // The handshake needs its own `Connection: Upgrade`.
        let extra_headers = headers
            .iter()
            .filter(|(name, _)| **name != CONNECTION)
            .map(|(name, value)| (name.clone(), value.clone()));
        request.headers_mut().extend(extra_headers);

        let socket = self.http1.dial(server).await?;
        let config = WebSocketConfig::default().read_buffer_size(WEBSOCKET_READ_BUFFER);
        let (mut socket, _) = client_async_with_config(request, socket, Some(config)).await?;
        let text = String::from_utf8_lossy(&message.concat()).into_owned();
        socket.send(Message::text(text)).await?;
        Ok(Upstream::from_websocket(socket))
    }
}

impl From<tungstenite::Error> for CallError {
    fn from(error: tungstenite::Error) -> Self {
        Self::Unreachable(match error {
            tungstenite::Error::Http(reply) => format!(
                "HTTP {} in place of a WebSocket; check the stream URL",
                reply.status().as_u16()
            ),
            other => other.to_string(),
        })
    }
}

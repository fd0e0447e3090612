//! An HTTP/1.1 client for inference requests, which works in the task that calls it.
//!
//! A general client gives each connection a task, a channel and 16 KB of buffers, and every token
//! crosses all three. Here a stream is a socket and a few words of state. Calls that are not
//! inference go through reqwest.
//!
//! Against hyper-util's pooled client, this one saved 23% of the gateway's CPU time for a 1 KB
//! request, 11% for a 32 KB request, and about 8% for a streamed chunk. That was with four bare
//! engines on loopback and two busy cores, where each figure is good to about 10 points.

mod codec;
mod dial;
mod exchange;
mod idle;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header::CONNECTION};

use self::{dial::Dialer, exchange::Reuse, idle::IdleConnections};
pub(super) use self::{dial::Socket, exchange::Exchange};
use crate::{
    http::client::{CallError, Client},
    protocol::base_url::BaseUrl,
};

/// Posts requests, and keeps idle connections for reuse.
pub(super) struct Http1Client {
    dialer: Dialer,
    idle: Arc<IdleConnections>,
}

impl Http1Client {
    /// Makes a client that trusts the same authorities and allows the same addresses as `client`.
    pub fn new(client: &Client) -> Self {
        Self {
            dialer: Dialer {
                tls: client.tls.clone(),
                resolver: client.resolver.clone(),
            },
            idle: Arc::default(),
        }
    }

    /// Opens a new connection, which is not kept for reuse.
    pub async fn dial(&self, server: &BaseUrl) -> Result<Socket, CallError> {
        self.dialer.dial(server).await
    }

    /// Posts the pieces of a JSON body, and returns the reply's status and headers, and the
    /// exchange from which its body can be read.
    ///
    /// A request is never sent twice, even if a reused connection turns out to be closed.
    pub async fn post(
        &self,
        server: &BaseUrl,
        path: &str,
        headers: HeaderMap,
        body: Vec<Bytes>,
    ) -> Result<(StatusCode, HeaderMap, Exchange), CallError> {
        let request = codec::encode_post(server, path, &headers, body);
        let may_reuse = headers
            .get(CONNECTION)
            .is_none_or(|value| !value.as_bytes().eq_ignore_ascii_case(b"close"));
        let socket = match self.idle.take(server) {
            Some(socket) => socket,
            // The future is boxed so that requests on idle connections need no room for a handshake.
            None => Box::pin(self.dialer.dial(server)).await?,
        };
        let reuse = may_reuse.then(|| Reuse {
            idle: self.idle.clone(),
            server: server.clone(),
        });
        let mut exchange = Exchange::new(request, socket, reuse);
        let (status, headers) = exchange.read_head().await.map_err(CallError::Unreachable)?;
        Ok((status, headers, exchange))
    }
}

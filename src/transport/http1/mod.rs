//! An HTTP/1.1 client for inference requests, which works in the task that calls it.
//!
//! A general client gives each connection a task, a channel and 16 KB of buffers, and every token
//! crosses all three. Here a stream is a socket and a few words of state. Calls that are not
//! inference go through reqwest.
//!
//! Against hyper-util's pooled client, this one saves 40% of the gateway's memory at 5,000 open
//! streams (129 MB against 214 MB), which is the main reason to keep it. It saves 13% of the CPU
//! time for a request of 1 KB (11% to 16% at 95% confidence), 12% at 32 KB, and 4% for a streamed
//! chunk. Both clients were measured in turns on two cores, with four engines that have no sidecar.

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
pub(super) use self::{dial::Socket, exchange::Http1Exchange};
use crate::{
    http::{
        client::{CallError, Client},
        yielding::yield_to_ready_tasks,
    },
    protocol::base_url::BaseUrl,
};

/// Posts requests, and keeps idle connections for reuse.
pub(super) struct Http1Client {
    dialer: Dialer,
    idle: Arc<IdleConnections>,
}

impl Http1Client {
    /// Makes a client that shares `client`'s trusted authorities and name resolver.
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
    ) -> Result<(StatusCode, HeaderMap, Http1Exchange), CallError> {
        let request = codec::encode_post(server, path, &headers, body);
        let may_reuse = headers
            .get(CONNECTION)
            .is_none_or(|value| !value.as_bytes().eq_ignore_ascii_case(b"close"));
        yield_to_ready_tasks().await;
        let socket = match self.idle.take(server) {
            Some(socket) => socket,
            // The future is boxed so that requests on idle connections need no room for a
            // handshake.
            None => Box::pin(self.dialer.dial(server)).await?,
        };
        let reuse = may_reuse.then(|| Reuse {
            idle: self.idle.clone(),
            server: server.clone(),
        });
        let mut exchange = Http1Exchange::new(request, socket, reuse);
        let (status, headers) = exchange.read_head().await.map_err(CallError::Unreachable)?;
        Ok((status, headers, exchange))
    }
}

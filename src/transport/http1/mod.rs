//! An HTTP/1.1 client for inference requests, which works in the task that calls it.
//!
//! A general client gives each connection a task, a channel and 16 KB of buffers, and every token
//! crosses all three. Here a stream is a socket and a few words of state. Calls that are not
//! inference go through reqwest.

mod codec;
mod dial;
mod idle;
mod reply;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header::CONNECTION};

use self::{dial::Dialer, idle::Idle};
pub(super) use self::{dial::Socket, reply::Reply};
use crate::{
    http::{
        client::{CallError, Client},
        turns::after_the_others,
    },
    protocol::base_url::BaseUrl,
};

/// Posts requests, and keeps idle connections for reuse.
pub(super) struct Http1Client {
    dialer: Dialer,
    idle: Arc<Idle>,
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

    /// Posts the pieces of a JSON body, and returns the reply's status, headers and unread body.
    ///
    /// A request is never sent twice, even if a reused connection turns out to be closed.
    pub async fn post(
        &self,
        server: &BaseUrl,
        path: &str,
        headers: HeaderMap,
        body: Vec<Bytes>,
    ) -> Result<(StatusCode, HeaderMap, Reply), CallError> {
        let request = codec::post(server, path, &headers, body);
        let may_reuse = headers
            .get(CONNECTION)
            .is_none_or(|value| !value.as_bytes().eq_ignore_ascii_case(b"close"));
        after_the_others().await;
        let socket = match self.idle.take(server) {
            Some(socket) => socket,
            // The future is boxed so that requests on idle connections need no room for a handshake.
            None => Box::pin(self.dialer.dial(server)).await?,
        };
        let reuse_in = may_reuse.then(|| (self.idle.clone(), server.clone()));
        let mut reply = Reply::to(request, socket, reuse_in);
        let (status, headers) = reply.head().await.map_err(CallError::Unreachable)?;
        Ok((status, headers, reply))
    }
}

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

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode, header::CONNECTION};

pub(super) use self::{
    codec::escape_path,
    dial::{Dialer, Socket},
    exchange::Http1Exchange,
};
use self::{exchange::Reuse, idle::IdleConnections};
use crate::{
    http::{
        client::{CallError, Client},
        yielding::yield_to_ready_tasks,
    },
    protocol::base_url::BaseUrl,
};

/// A server may close an idle connection just as a request is sent on it. That shows within one
/// round trip, so only a connection that closes within this time is taken to have been stale.
const STALE_CONNECTION_WINDOW: Duration = Duration::from_secs(1);

/// Sends requests, and keeps idle connections for reuse.
pub(super) struct Http1Client {
    dialer: Dialer,
    idle: Arc<IdleConnections>,
}

impl Http1Client {
    /// Makes a client that shares `client`'s trusted authorities and name resolver.
    pub fn new(client: &Client) -> Self {
        Self {
            dialer: Dialer::new(client),
            idle: Arc::default(),
        }
    }

    /// Opens a new connection, which is not kept for reuse.
    pub async fn dial(&self, server: &BaseUrl) -> Result<Socket, CallError> {
        self.dialer.dial(server).await
    }

    /// Sends a request with the pieces of a JSON body, and returns the reply's status and headers,
    /// and the exchange from which its body can be read.
    ///
    /// If a kept connection closes at once and without a byte of reply, the request is sent once
    /// more on a new connection. A request with `Connection: close` gets a new connection from the
    /// start, and so is never sent twice.
    pub async fn send(
        &self,
        method: Method,
        server: &BaseUrl,
        path: &str,
        headers: HeaderMap,
        body: Vec<Bytes>,
    ) -> Result<(StatusCode, HeaderMap, Http1Exchange), CallError> {
        let request = codec::encode_request(&method, server, path, &headers, body);
        let may_reuse = headers
            .get(CONNECTION)
            .is_none_or(|value| !value.as_bytes().eq_ignore_ascii_case(b"close"));
        let reuse = |opened_at| {
            may_reuse.then(|| Reuse {
                idle: self.idle.clone(),
                server: server.clone(),
                opened_at,
            })
        };
        yield_to_ready_tasks().await;
        let moved_at = self.dialer.resolver.last_move(server.as_str());
        let mut kept = may_reuse
            .then(|| self.idle.take(server, moved_at))
            .flatten();
        let mut is_resend = false;
        loop {
            let is_kept = kept.is_some();
            let opened_at = kept.as_ref().map_or_else(Instant::now, |(_, at)| *at);
            let socket = match kept.take() {
                Some((socket, _)) => socket,
                // The future is boxed so that requests on idle connections need no room for a
                // handshake.
                None => match Box::pin(self.dialer.dial(server)).await {
                    Ok(socket) => socket,
                    Err(error) if is_resend => return Err(error),
                    Err(error) => return Err(CallError::NotConnected(error.to_string())),
                },
            };
            let sent_at = Instant::now();
            let mut exchange = Http1Exchange::new(request.clone(), socket, reuse(opened_at));
            let error = match exchange.read_head().await {
                Ok((status, headers)) => return Ok((status, headers, exchange)),
                Err(error) => error,
            };
            let was_stale = is_kept
                && !exchange.has_received_bytes()
                && sent_at.elapsed() < STALE_CONNECTION_WINDOW;
            if !was_stale {
                return Err(CallError::Unreachable(error));
            }
            is_resend = true;
        }
    }
}

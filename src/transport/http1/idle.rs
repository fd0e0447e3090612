//! Keeps idle connections open for a short time, so that later requests can use them.

use std::{
    sync::{Arc, Once, Weak},
    time::Instant,
};

use dashmap::DashMap;
use futures_util::FutureExt;
use tokio::{io::AsyncReadExt, task::unconstrained};

use super::dial::Socket;
use crate::{http::client::IDLE_TIMEOUT, protocol::base_url::BaseUrl};

/// The most idle connections that are kept to one server. Only a burst leaves more.
const MAX_IDLE_PER_SERVER: usize = 1024;

/// The idle connections to every server.
pub struct IdleConnections {
    /// Each server's connections, oldest first.
    by_server: DashMap<BaseUrl, Vec<IdleConnection>, foldhash::fast::RandomState>,
    /// Starts the task that closes expired connections, when the first connection is kept.
    start_cleanup: Once,
}

struct IdleConnection {
    socket: Socket,
    opened_at: Instant,
    idle_since: Instant,
}

impl IdleConnection {
    fn has_expired(&self) -> bool {
        self.idle_since.elapsed() >= IDLE_TIMEOUT
    }

    /// Tells whether the socket has nothing to read. If it has, the server has either closed it or
    /// sent stray bytes, which must not be taken for the next request's reply.
    fn is_silent(&mut self) -> bool {
        // Once a task has used up its cooperative budget, as it may on many closed sockets, tokio
        // reports every socket as pending. `unconstrained` turns that budget off.
        unconstrained(self.socket.read(&mut [0]))
            .now_or_never()
            .is_none()
    }
}

impl Default for IdleConnections {
    fn default() -> Self {
        Self {
            by_server: DashMap::default(),
            start_cleanup: Once::new(),
        }
    }
}

impl IdleConnections {
    /// Takes the newest usable connection to `server`, and tells when it was opened. Taking the
    /// newest lets any surplus expire. Those from before `moved_at`, when the server's name moved to
    /// another address, are closed.
    pub fn take(&self, server: &BaseUrl, moved_at: Option<Instant>) -> Option<(Socket, Instant)> {
        loop {
            let mut connection = self.by_server.get_mut(server)?.pop()?;
            let is_current = moved_at.is_none_or(|moved_at| connection.opened_at > moved_at);
            if is_current && !connection.has_expired() && connection.is_silent() {
                return Some((connection.socket, connection.opened_at));
            }
        }
    }

    /// Keeps `socket` for reuse, or closes it if `server` has too many idle connections.
    pub fn keep(self: &Arc<Self>, server: BaseUrl, socket: Socket, opened_at: Instant) {
        self.start_cleanup.call_once(|| {
            tokio::spawn(close_expired(Arc::downgrade(self)));
        });
        let mut connections = self.by_server.entry(server).or_default();
        if connections.len() < MAX_IDLE_PER_SERVER {
            connections.push(IdleConnection {
                socket,
                opened_at,
                idle_since: Instant::now(),
            });
        }
    }
}

/// Closes expired connections four times per [`IDLE_TIMEOUT`], until `idle` has been dropped.
async fn close_expired(idle: Weak<IdleConnections>) {
    loop {
        tokio::time::sleep(IDLE_TIMEOUT / 4).await;
        let Some(idle) = idle.upgrade() else { return };
        idle.by_server.retain(|_, connections| {
            let expired = connections.partition_point(IdleConnection::has_expired);
            connections.drain(..expired);
            !connections.is_empty()
        });
    }
}

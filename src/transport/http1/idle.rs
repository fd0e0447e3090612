//! Connections that wait for their next request.

use std::{
    sync::{Arc, Once, Weak},
    time::Instant,
};

use dashmap::DashMap;
use futures_util::FutureExt;
use tokio::{io::AsyncReadExt, task::unconstrained};

use super::dial::Socket;
use crate::{http::client::IDLE_TIMEOUT, protocol::base_url::BaseUrl};

/// For one server. More than this are idle only after a burst.
const MAX_IDLE: usize = 1024;

pub struct Idle {
    /// Each with the time since when it waits, oldest first.
    sockets: DashMap<BaseUrl, Vec<(Instant, Socket)>, foldhash::fast::RandomState>,
    sweeper: Once,
}

impl Default for Idle {
    fn default() -> Self {
        Self {
            sockets: DashMap::default(),
            sweeper: Once::new(),
        }
    }
}

impl Idle {
    /// The newest, so that any surplus ages and goes.
    pub fn take(&self, server: &BaseUrl) -> Option<Socket> {
        loop {
            let (since, mut socket) = self.sockets.get_mut(server)?.pop()?;
            if since.elapsed() < IDLE_TIMEOUT && is_quiet(&mut socket) {
                return Some(socket);
            }
        }
    }

    pub fn keep(self: &Arc<Self>, server: BaseUrl, socket: Socket) {
        self.sweeper
            .call_once(|| drop(tokio::spawn(sweep(Arc::downgrade(self)))));
        let mut sockets = self.sockets.entry(server).or_default();
        if sockets.len() < MAX_IDLE {
            sockets.push((Instant::now(), socket));
        }
    }
}

/// Anything that it has to read is a farewell, or bytes that must not be taken for the next caller's reply.
fn is_quiet(socket: &mut Socket) -> bool {
    // Once a task has used up its turn, as on many dead sockets, tokio would call every socket pending.
    unconstrained(socket.read(&mut [0]))
        .now_or_never()
        .is_none()
}

async fn sweep(idle: Weak<Idle>) {
    loop {
        tokio::time::sleep(IDLE_TIMEOUT / 4).await;
        let Some(idle) = idle.upgrade() else { return };
        idle.sockets.retain(|_, sockets| {
            sockets.drain(..sockets.partition_point(|(since, _)| since.elapsed() >= IDLE_TIMEOUT));
            !sockets.is_empty()
        });
    }
}

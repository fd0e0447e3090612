//! The transport to a worker that has opened tunnels to this gateway.
//!
//! A worker keeps its transport while tunnels come and go. It may have several at once: one for each
//! URL that leads to this gateway, or a new one beside a dead one that has not been noticed yet.
//! Requests go through the newest.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::client::Tunnel;
use crate::{
    http::client::CallError,
    transport::{InferenceRequest, Probe, Transport, Upstream},
};

/// The most tunnels that one worker keeps. A further one takes the place of the oldest.
const MAX_TUNNELS: usize = 8;
/// How long a worker's first tunnel is waited for. After a handover, the new process knows the
/// worker a few round trips before the worker has dialled again.
const FIRST_TUNNEL_TIMEOUT: Duration = Duration::from_secs(5);

/// Reaches one worker through its tunnels.
pub struct TunnelTransport {
    tunnels: watch::Sender<Tunnels>,
    /// The end of the wait for the first tunnel.
    first_due_at: Instant,
}

#[derive(Default)]
struct Tunnels {
    /// The open tunnels, oldest first.
    open: VecDeque<OpenTunnel>,
    /// The number of tunnels that there have ever been.
    count: u64,
}

struct OpenTunnel {
    number: u64,
    tunnel: Tunnel,
    _on_removal: DropGuard,
}

/// Keeps a tunnel in use for new requests until it is dropped.
pub struct TunnelGuard {
    transport: Arc<TunnelTransport>,
    number: u64,
    /// Cancelled if newer tunnels have taken this one's place.
    pub displaced: CancellationToken,
}

impl Default for TunnelTransport {
    fn default() -> Self {
        Self {
            tunnels: watch::Sender::default(),
            first_due_at: Instant::now() + FIRST_TUNNEL_TIMEOUT,
        }
    }
}

impl TunnelTransport {
    pub fn add(self: &Arc<Self>, tunnel: Tunnel) -> TunnelGuard {
        let mut guard = TunnelGuard {
            transport: self.clone(),
            number: 0,
            displaced: CancellationToken::new(),
        };
        self.tunnels.send_modify(|tunnels| {
            tunnels.count += 1;
            guard.number = tunnels.count;
            if tunnels.open.len() == MAX_TUNNELS {
                tunnels.open.pop_front();
            }
            tunnels.open.push_back(OpenTunnel {
                number: guard.number,
                tunnel,
                _on_removal: guard.displaced.clone().drop_guard(),
            });
        });
        guard
    }

    pub fn is_connected(&self) -> bool {
        !self.tunnels.borrow().open.is_empty()
    }

    pub async fn wait_until_connected(&self) {
        self.wait_for(|tunnels| !tunnels.open.is_empty()).await;
    }

    pub async fn wait_until_disconnected(&self) {
        self.wait_for(|tunnels| tunnels.open.is_empty()).await;
    }

    async fn wait_for(&self, condition: impl FnMut(&Tunnels) -> bool) {
        // The wait cannot fail, because `self` has the sender.
        let _ = self.tunnels.subscribe().wait_for(condition).await;
    }

    /// Gives a worker that has never had a tunnel some time to open one.
    pub async fn wait_for_first(&self) {
        if self.tunnels.borrow().count == 0 {
            let _ = timeout_at(self.first_due_at, self.wait_until_connected()).await;
        }
    }

    async fn send_on_newest(&self, request: InferenceRequest<'_>) -> Result<Upstream, CallError> {
        self.wait_for_first().await;
        let newest = self
            .tunnels
            .borrow()
            .open
            .back()
            .map(|open| open.tunnel.clone());
        match newest {
            Some(tunnel) => tunnel.send(request).await,
            None => Err(CallError::NotConnected("its tunnel is closed".into())),
        }
    }
}

impl Drop for TunnelGuard {
    fn drop(&mut self) {
        let remove = |tunnels: &mut Tunnels| tunnels.open.retain(|open| open.number != self.number);
        self.transport.tunnels.send_modify(remove);
    }
}

impl Transport for TunnelTransport {
    fn send<'a>(
        &'a self,
        request: InferenceRequest<'a>,
    ) -> BoxFuture<'a, Result<Upstream, CallError>> {
        Box::pin(self.send_on_newest(request))
    }

    fn probe<'a>(&'a self, probe: Probe<'a>) -> BoxFuture<'a, Result<Bytes, CallError>> {
        let request = InferenceRequest {
            method: probe.method,
            path: probe.path,
            headers: probe.headers,
            body: Vec::new(),
            over_websocket: false,
        };
        let call = async move {
            let reply = self.send_on_newest(request).await?;
            let mut reply = reply.require_success().await?;
            let body = reply.read_to_end(probe.max_reply).await?;
            body.ok_or(CallError::Unreadable)
        };
        Box::pin(async move {
            let outcome = timeout(probe.timeout, call).await;
            outcome.unwrap_or(Err(CallError::TimedOut))
        })
    }
}

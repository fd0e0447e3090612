//! Checks that each sidecar can be reached at its URL.
//!
//! A sidecar's reports show that it can reach the gateway, but not that requests can reach it. So
//! the gateway calls the sidecar's hello route with a nonce (a random string that is used once),
//! and expects that nonce and the sidecar's id back. A sidecar gets no requests until this has
//! succeeded.
//!
//! A sidecar behind a tunnel needs no such call. It can be reached for as long as it has a tunnel.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use http::{HeaderMap, HeaderValue, Method, header::CONNECTION};
use tokio::time::{Instant, sleep_until};

use super::{handle::WorkerHandle, registry::Registry, session::SidecarSession};
use crate::{
    http::client::CallError,
    protocol::control::{Hello, hello_path},
    transport::{Probe, tunnel::TunnelTransport},
};

const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// The time between checks of a reachable sidecar. It is long because reports already show that
/// the sidecar is alive, and the check only has to catch a path that breaks in one direction.
const SLOW_INTERVAL: Duration = Duration::from_secs(15);
/// The time between checks while a sidecar is new or its last checks have failed.
const FAST_INTERVAL: Duration = Duration::from_millis(700);
/// Checks stay fast until this many in a row have succeeded, since the pool needs as many before it
/// uses a failed sidecar again.
const SUCCESSES_TO_SLOW_DOWN: u8 = 2;
/// A sidecar that has not been reached by this time is asked for a tunnel. One that has joined
/// through a load balancer has corrected its URL by then.
const ASK_FOR_TUNNEL_AFTER: Duration = Duration::from_secs(2);
/// The most bytes that are read of an answer. A sidecar's own is far shorter.
const MAX_ANSWER: usize = 64 << 10;

/// Starts a task that checks a sidecar until it is removed.
pub fn start_checks(registry: Arc<Registry>, worker: Arc<WorkerHandle>) {
    let removed = worker.removed.clone();
    tokio::spawn(removed.run_until_cancelled_owned(async move {
        let Some(session) = worker.session() else {
            return;
        };
        match &session.tunnels {
            Some(tunnels) => follow_tunnels(&worker, tunnels).await,
            None => keep_checking(&registry, &worker, session).await,
        }
    }));
}

async fn follow_tunnels(worker: &WorkerHandle, tunnels: &TunnelTransport) {
    let record = |state| worker.endpoint.record_tunnel(&worker.spec.id, state);
    tunnels.wait_for_first().await;
    loop {
        tunnels.wait_until_disconnected().await;
        record(Err(
            "its tunnel has closed, and it has not dialled again".into()
        ));
        tunnels.wait_until_connected().await;
        record(Ok(()));
    }
}

async fn keep_checking(registry: &Registry, worker: &WorkerHandle, session: &SidecarSession) {
    let added_at = Instant::now();
    let mut successes_in_a_row = 0u8;
    loop {
        let started = Instant::now();
        let result = check_reachable(worker, session.listen).await;
        if result.is_ok() {
            if successes_in_a_row == 0 {
                registry.mark_verified(worker);
            }
            successes_in_a_row = successes_in_a_row.saturating_add(1);
        } else {
            // When a new sidecar answers at a URL, the registry removes the one that answered there
            // before. That misses a sidecar that died before its first successful check, so it is
            // removed here. One that still reports stays listed, so that the status shows what is
            // wrong.
            if worker.is_silent()
                && let Some(successor) = registry.successor_at_url(worker)
            {
                registry.remove(
                    &worker.spec.id,
                    &format!("{successor} has taken over its URL"),
                );
                return;
            }
            successes_in_a_row = 0;
        }
        worker.endpoint.record_reachability(&worker.spec.id, result);
        let is_out_of_reach =
            added_at.elapsed() >= ASK_FOR_TUNNEL_AFTER && !registry.is_verified(worker);
        session
            .is_out_of_reach
            .store(is_out_of_reach, Ordering::Relaxed);

        let interval = if successes_in_a_row >= SUCCESSES_TO_SLOW_DOWN {
            SLOW_INTERVAL
        } else {
            FAST_INTERVAL
        };
        sleep_until(started + interval).await;
    }
}

/// Checks that this very sidecar answers at its URL. `listen` is the address that it says it listens
/// on, which improves the advice in errors.
///
/// The error is sent to the sidecar too, so it never quotes the body of a third party's answer.
async fn check_reachable(worker: &WorkerHandle, listen: SocketAddr) -> Result<(), String> {
    let expected = Hello {
        worker: worker.spec.id.clone(),
        nonce: format!("{:016x}", rand::random::<u64>()),
    };
    let probe = Probe {
        method: Method::GET,
        path: &hello_path(&expected.nonce),
        // Each check opens a new connection, as a client would. This also avoids keeping an idle
        // connection for each of a thousand workers.
        headers: HeaderMap::from_iter([(CONNECTION, HeaderValue::from_static("close"))]),
        timeout: CHECK_TIMEOUT,
        max_reply: MAX_ANSWER,
    };
    let answer =
        worker.transport.probe(probe).await.and_then(|body| {
            serde_json::from_slice::<Hello>(&body).map_err(|_| CallError::Unreadable)
        });

    let url = &worker.spec.url;
    let advice = "start the sidecar with --advertise and a URL that reaches it";
    let listens_only_on_loopback =
        listen.ip().is_loopback() && url.ip().is_some_and(|ip| !ip.is_loopback());
    match answer {
        Ok(hello) if hello == expected => Ok(()),
        Ok(_) => Err(format!("another sidecar answers at {url}; {advice}")),
        Err(CallError::Refused { .. } | CallError::Unreadable) => Err(format!(
            "something other than a sidecar answers at {url}; {advice}"
        )),
        Err(error) if listens_only_on_loopback => Err(format!(
            "the gateway cannot reach {url} ({error}); the sidecar listens on loopback only, so \
             start it with --listen 0.0.0.0:{}",
            listen.port()
        )),
        Err(error) => Err(format!(
            "the gateway cannot reach {url} ({error}); open that port to it, or {advice}. A \
             sidecar without --advertise opens a tunnel by itself"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::testing::{Components, config_with};

    #[tokio::test]
    async fn the_advice_for_an_unreachable_sidecar_depends_on_where_it_listens() {
        let worker = Components::new(config_with(&["chat"])).sidecar_handle("a");
        let advice = async |listen: &str| {
            check_reachable(&worker, listen.parse().unwrap())
                .await
                .unwrap_err()
        };
        assert!(
            advice("127.0.0.1:9001")
                .await
                .ends_with("--listen 0.0.0.0:9001")
        );
        assert!(advice("0.0.0.0:9001").await.contains("open that port"));
    }
}

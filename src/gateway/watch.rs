//! The task that a gateway runs for each worker: calling a sidecar's URL, or standing in for a bare engine's sidecar.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Gateway,
    endpoint::Endpoint,
    members::{Link, Member},
};
use crate::{
    engine::{EngineDriver, Reporter, TicketAuth},
    http::client::call,
    protocol::{
        control::{Hello, hello_path},
        jwks::KeySet,
    },
    routing::WorkerSpec,
    ticket::TicketVerifier,
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(2);
/// Reports already show that a sidecar lives, so this is only for a path that breaks one way.
const HELLO_INTERVAL: Duration = Duration::from_secs(15);
const HELLO_RETRY: Duration = Duration::from_millis(700);

impl Gateway {
    pub(super) fn member(&self, spec: WorkerSpec, endpoint: &Arc<Endpoint>, link: Link) -> Member {
        let audience: Arc<str> = format!("{}@{:016x}", spec.id, rand::random::<u64>()).into();
        let door = spec.relayed.then(|| TicketAuth {
            verifier: TicketVerifier::new(&*audience, &KeySet::default()),
            static_token: None,
            benchmark_token: None,
        });
        let gone = self.members.all_gone.child_token();
        Member {
            spec,
            endpoint: endpoint.clone(),
            door,
            audience,
            door_keys: Default::default(),
            link,
            gone,
        }
    }

    pub(super) fn watch_engine(
        &self,
        member: Arc<Member>,
        relay: Arc<EngineDriver>,
        delay: Duration,
    ) {
        tokio::spawn(member.gone.clone().run_until_cancelled_owned(async move {
            sleep(delay).await;
            tokio::join!(
                relay.monitor(),
                feed_ledger(&member, Reporter::new(relay.clone()))
            );
        }));
    }

    pub(super) fn welcome(&self, Member { spec, endpoint, .. }: &Member) {
        tracing::info!(endpoint = &*endpoint.name, worker = %spec.id, url = %spec.url, price = spec.price, "joined");
        if let Some(earlier) = spec
            .launch
            .clone()
            .and_then(|id| self.roll.lock().joined(id, &spec.id))
        {
            self.members.remove(
                &earlier,
                &format!("{} has joined with its credential", spec.id),
            );
        }
    }

    pub(super) fn watch_sidecar(self: &Arc<Self>, member: Arc<Member>, listen: SocketAddr) {
        let gateway = self.clone();
        tokio::spawn(member.gone.clone().run_until_cancelled_owned(async move {
            let mut passes = 0u8;
            loop {
                let began = Instant::now();
                let result = gateway.greet(&member.spec, listen).await;
                if result.is_ok() && passes == 0 {
                    gateway.members.proved_at_url(&member);
                } else if result.is_err()
                    && member.is_silent()
                    && let Some(rival) = gateway.members.rival_of(&member)
                {
                    // It died before it had proved itself. One that lives stays listed, with what is wrong.
                    return gateway
                        .members
                        .remove(&member.spec.id, &format!("{rival} has taken over its URL"));
                }
                passes = if result.is_ok() {
                    passes.saturating_add(1)
                } else {
                    0
                };
                member.endpoint.reached(&member.spec.id, result);
                sleep_until(
                    began
                        + if passes >= 2 {
                            HELLO_INTERVAL
                        } else {
                            HELLO_RETRY
                        },
                )
                .await;
            }
        }));
    }

    /// Checks that this very sidecar answers at its URL. The reason for a failure goes to the sidecar too, so it
    /// repeats nothing that a third party at that URL said.
    async fn greet(&self, worker: &WorkerSpec, listen: SocketAddr) -> Result<(), String> {
        use crate::http::client::CallError::{Refused, Unreadable};

        let (url, nonce) = (&worker.url, format!("{:016x}", rand::random::<u64>()));
        // A new connection each time, as a client would make, and none that idles for each of a thousand workers.
        let request = self
            .http
            .client()
            .get(url.join(&hello_path(&nonce)))
            .header(http::header::CONNECTION, "close");
        let answer = call::<Hello>(request.timeout(HELLO_TIMEOUT)).await;
        let advertise = "start the sidecar with --advertise and a URL that reaches it";
        match answer {
            Ok(hello)
                if hello
                    == Hello {
                        worker: worker.id.clone(),
                        nonce,
                    } =>
            {
                Ok(())
            }
            Ok(_) => Err(format!("another sidecar answers at {url}; {advertise}")),
            Err(Refused { .. } | Unreadable) => Err(format!(
                "something other than a sidecar answers at {url}; {advertise}"
            )),
            Err(why)
                if listen.ip().is_loopback() && url.ip().is_some_and(|ip| !ip.is_loopback()) =>
            {
                Err(format!(
                    "the gateway cannot reach {url} ({why}); the sidecar listens on loopback only, so start it with \
                 --listen 0.0.0.0:{}",
                    listen.port()
                ))
            }
            Err(why) => Err(format!(
                "the gateway cannot reach {url} ({why}); open that port to it, or {advertise}"
            )),
        }
    }
}

async fn feed_ledger(member: &Member, mut reporter: Reporter) {
    while let Some(standing) = member.endpoint.report(&member.spec, &reporter.report()) {
        reporter.follow(standing.acknowledged, standing.wants_trial);
        reporter.due().await;
    }
}

//! Runs a gateway on its public and its admin address, until it has stopped or handed over to a
//! successor, and its open requests have ended.

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::anyhow;
use futures_util::future::maybe_done;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Gateway, admin, api,
    autoscaler::Autoscaler,
    cluster::Heartbeats,
    handover::{Drain, HandoverSocket, Listeners, Offer},
    last_usage::save_last_usage,
    setup::Parts,
};
use crate::{
    http::{
        cors,
        server::{Listener, ListenerHandle},
    },
    protocol::base_url::BaseUrl,
    routing::TICK,
};

/// How long a stopping gateway that has open requests keeps its launched workers for a successor,
/// before it begins to stop them.
const SUCCESSOR_WAIT: Duration = Duration::from_secs(5);
/// The last report of a request comes a few milliseconds after its last token.
const LAST_REPORTS_WAIT: Duration = Duration::from_millis(50);

/// A gateway that has its ports and has loaded its store (the database), and is ready to run.
/// `startup.rs` makes one.
pub struct Server {
    pub(super) parts: Parts,
    pub(super) background_tasks: JoinSet<()>,
    pub(super) public: Listener,
    pub(super) admin: Listener,
    pub(super) handover_socket: Option<HandoverSocket>,
}

/// The steps of a shutdown, each of which is cancelled when it is reached.
#[derive(Default)]
struct Milestones {
    /// The gateway has been told to stop.
    stop: CancellationToken,
    /// No successor has come in time, so the autoscaler is to end.
    stop_scaling: CancellationToken,
    scaling_ended: CancellationToken,
    /// The public address has closed, and its last request has ended.
    requests_ended: CancellationToken,
    /// `drain_timeout` has passed since `stop`.
    overdue: CancellationToken,
}

impl Server {
    /// Returns the URL of the public address on this machine.
    pub fn url(&self) -> BaseUrl {
        self.public
            .local_url()
            .with_tls_if(self.public.certificate.is_some())
    }

    /// Returns the URL of the admin address on this machine.
    pub fn admin_url(&self) -> BaseUrl {
        self.admin
            .local_url()
            .with_tls_if(self.admin.certificate.is_some())
    }

    pub fn gateway(&self) -> Arc<Gateway> {
        self.parts.gateway.clone()
    }

    /// Serves until `stop` is cancelled, and then shuts down in these steps:
    ///
    /// 1. New calls to `/route/` and the proxy are refused.
    /// 2. The autoscaler hands the workers that it launched to another gateway. If there is none, it
    ///    stops them, unless `stop_on_exit` is off.
    /// 3. The public address stays open while tickets lead to its relay (`/w/WORKER/…`), or open
    ///    requests depend on the sidecars' reports.
    /// 4. The public address closes, and its open requests finish.
    /// 5. The last usage is saved. A store that is down is tried for 30 s.
    ///
    /// A successor may take over before `stop` or during these steps. This process then only
    /// finishes its requests. Either way they are cut when `drain_timeout` has passed since `stop`.
    ///
    /// Fails, after all of that, if step 2 could not stop a worker, or if usage is lost.
    pub async fn run(self, stop: CancellationToken) -> anyhow::Result<()> {
        let Self {
            parts,
            background_tasks,
            public,
            admin,
            handover_socket,
        } = self;
        let Parts {
            gateway,
            heartbeats,
            mut autoscaler,
            store_id,
        } = parts;
        let _worker_tasks = gateway.registry.stop_tasks_on_drop();
        tracing::info!(
            listen = %public.address,
            admin = %admin.address,
            id = &*gateway.id,
            pid = std::process::id(),
            "the gateway is up"
        );

        let milestones = Milestones {
            stop,
            ..Milestones::default()
        };
        let close_both = CancellationToken::new();
        let _close_on_return = close_both.drop_guard_ref();
        let close_public = close_both.child_token();
        let public_handle = public.handle();
        let admin_handle = admin.handle();
        let listeners = Listeners {
            public_address: public.address,
            public: public.handle(),
            admin: admin.handle(),
            close: close_both.clone(),
        };
        let stop = milestones.stop.clone();
        let mut offer = Offer::start(
            handover_socket,
            gateway.clone(),
            listeners,
            store_id,
            stop.clone(),
        );
        let _timer = AbortOnDropHandle::new(tokio::spawn(time_shutdown(
            gateway.clone(),
            stop,
            milestones.overdue.clone(),
        )));

        // The admin address stays up until the end, so that metrics show the requests that drain.
        tokio::spawn(admin.serve(admin::router(gateway.clone()), close_both.clone()));
        let router = api::router(gateway.clone());
        let router = cors::allow(&gateway.endpoints.snapshot().config.cors_origins, router);
        let serving = public.serve(router, close_public.clone());
        let on_requests_ended = milestones.requests_ended.clone().drop_guard();
        tokio::spawn(async move {
            serving.await;
            drop(on_requests_ended);
        });

        let shutdown = shut_down(&gateway, &public_handle, &close_public, &milestones);
        let drain = scale_until_end(
            heartbeats,
            &mut autoscaler,
            &mut offer,
            shutdown,
            &milestones,
        )
        .await;
        // A successor adopts whatever is left.
        let workers_stopped = match drain {
            Some(_) => Ok(()),
            None => autoscaler.ensure_workers_stopped(),
        };
        drop(autoscaler);
        let saved = if let Some(drain) = drain {
            drop(offer);
            close_both.cancel();
            let requests = async {
                wait_for_requests(&milestones).await;
                let admin_calls = wait_while(|| admin_handle.has_open_requests());
                milestones.overdue.run_until_cancelled(admin_calls).await;
            };
            drain.run_during(requests, &milestones.overdue).await
        } else {
            // A successor that calls now waits until `offer` is dropped, and so finds this usage.
            drop(background_tasks);
            let may_stay_longer = || false;
            let saved =
                save_last_usage(|| gateway.usage.save(&gateway.store), may_stay_longer).await;
            if !gateway.registry.unsaved_drains().is_empty()
                && let Err(error) = gateway.registry.sync_drain_marks(&gateway.store).await
            {
                tracing::warn!("the latest drains are forgotten: {error:#}");
            }
            saved
        };
        for endpoint in gateway.endpoints.snapshot().pools() {
            endpoint.close_all_requests();
        }
        if let Err(error) = gateway.dispatcher.caps.save_corrections().await {
            tracing::warn!("a fallback's cap counts more than was spent: {error:#}");
        }
        gateway.store.close().await;
        match (workers_stopped, saved) {
            (Err(workers), Err(usage)) => Err(anyhow!("{workers:#}. Also, {usage:#}")),
            (workers_stopped, saved) => workers_stopped.and(saved),
        }
    }
}

/// Runs the autoscaler and the heartbeats beside `shutdown`, and pauses them for each handover.
/// Returns `None` when the shutdown is over, or the drain that follows a handover.
async fn scale_until_end(
    heartbeats: Heartbeats,
    autoscaler: &mut Autoscaler,
    offer: &mut Offer,
    shutdown: impl Future<Output = ()>,
    milestones: &Milestones,
) -> Option<Drain> {
    let mut shutdown = pin!(shutdown);
    loop {
        let pause = CancellationToken::new();
        let mut scaling = pin!(maybe_done(async {
            if milestones.scaling_ended.is_cancelled() {
                return;
            }
            let work = autoscaler.run(&milestones.stop_scaling, &pause);
            heartbeats.run_during(work, &milestones.stop, &pause).await;
            if !pause.is_cancelled() {
                milestones.scaling_ended.cancel();
            }
        }));
        let candidate = tokio::select! {
            _ = async { tokio::join!(&mut scaling, &mut shutdown) } => return None,
            candidate = offer.next_candidate() => candidate,
        };
        pause.cancel();
        scaling.await;
        if let Some(drain) = candidate.hand_over().await {
            return Some(drain);
        }
    }
}

/// Waits for `stop`, refuses new requests from then on, and cancels `overdue` when the time of the
/// open ones is up.
async fn time_shutdown(gateway: Arc<Gateway>, stop: CancellationToken, overdue: CancellationToken) {
    stop.cancelled().await;
    tracing::info!("stopping once proxied and relayed requests have finished");
    gateway.dispatcher.stop();
    sleep(gateway.endpoints.snapshot().config.drain_timeout).await;
    overdue.cancel();
}

/// Waits for the order to stop, and takes steps 2 to 4 of [`Server::run`].
async fn shut_down(
    gateway: &Gateway,
    public: &ListenerHandle,
    close_public: &CancellationToken,
    milestones: &Milestones,
) {
    milestones.stop.cancelled().await;
    let has_requests = || public.has_open_requests() || gateway.handover.draining_processes() > 0;
    if !gateway.sidecars.launch_tokens.is_empty() && !gateway.cluster.has_standby() {
        let waiting = timeout(SUCCESSOR_WAIT, wait_while(has_requests));
        milestones.overdue.run_until_cancelled(waiting).await;
    }
    // Launched workers report to the public address until they have drained, so it closes only after
    // the autoscaler has ended.
    milestones.stop_scaling.cancel();
    milestones.scaling_ended.cancelled().await;

    // PyWorkers, Vast's own sidecars, report too, but their slots are counted in this process.
    let has_sidecars = || {
        gateway
            .registry
            .all()
            .iter()
            .any(|worker| worker.spec.has_sidecar)
    };
    let port_is_needed = async {
        wait_while(|| has_relay_tickets(gateway) || (has_requests() && has_sidecars())).await;
        if has_sidecars() {
            sleep(LAST_REPORTS_WAIT).await;
        }
    };
    milestones.overdue.run_until_cancelled(port_is_needed).await;
    close_public.cancel();
    wait_for_requests(milestones).await;
}

/// Waits until the requests of the closed public address have ended, or their time is up.
async fn wait_for_requests(milestones: &Milestones) {
    let overdue = async {
        milestones.overdue.cancelled().await;
        // Even then, an idle listener gets a moment to close in good order.
        sleep(TICK).await;
    };
    tokio::select! {
        () = milestones.requests_ended.cancelled() => {}
        () = overdue => tracing::warn!("drain_timeout is up; cutting the requests that are left"),
    }
    sleep(LAST_REPORTS_WAIT).await;
}

/// Tells whether a ticket that leads to this gateway's relay has neither been used nor lapsed.
fn has_relay_tickets(gateway: &Gateway) -> bool {
    let status = gateway.status();
    let mut workers = status
        .endpoints
        .iter()
        .flat_map(|endpoint| &endpoint.workers);
    workers.any(|worker| worker.relayed && worker.reserved > 0)
}

async fn wait_while(condition: impl Fn() -> bool) {
    while condition() {
        sleep(TICK).await;
    }
}

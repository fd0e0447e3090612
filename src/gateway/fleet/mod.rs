//! Runs an endpoint's scaler: feeds it the pool and its providers' answers, and carries out its orders.
//!
//! Routing never waits for any of this. It only takes the scaler's lock, which is never held across a call.

mod calls;
mod discreet;
mod fleets;
mod roll;
mod setup;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

pub use self::{discreet::CREDENTIAL_PREFIX, fleets::Fleets, roll::Roll, setup::Providers};
use self::{
    discreet::Discreet,
    setup::{Gpus, Plan},
};
use super::{Gateway, endpoint::Endpoint, every};
use crate::{
    config::ProviderConfig,
    provider::Provider,
    routing::Pool,
    scaling::{Call, Order, PoolSnapshot, STEP, Scaler},
};

/// How long a stopping gateway waits for its providers, beyond the workers' drain.
const LAST_STOPS: Duration = Duration::from_secs(60);
/// How long the calls that are under way get to end before another fleet takes over.
const LAST_CALLS: Duration = Duration::from_secs(10);

pub struct Fleet {
    name: Arc<str>,
    plan: Plan,
    /// That of the lease under which it was made.
    epoch: Option<i64>,
    pub scaler: Mutex<Scaler>,
    places: Vec<Place>,
    gpus: Arc<Gpus>,
    discreet: Discreet,
    call_slots: Semaphore,
    /// The gateway is stopping, and no other will look after the workers.
    stopping: CancellationToken,
    /// Gives up the starts that are under way.
    closing: CancellationToken,
    /// Another fleet is to adopt the workers.
    handing_over: CancellationToken,
}

struct Place {
    site: ProviderConfig,
    provider: Arc<dyn Provider>,
    call_timeout: Duration,
}

impl Fleet {
    async fn run(self: Arc<Self>, gateway: Arc<Gateway>) {
        let (settings, mut calls) = (&self.plan.settings, JoinSet::new());
        let patience = async {
            self.stopping.cancelled().await;
            let queue_time = self
                .endpoint(&gateway)
                .map(|endpoint| endpoint.settings().terms.max_queue_time);
            if settings.stop_on_exit {
                sleep(queue_time.unwrap_or_default() + settings.drain_timeout + LAST_STOPS).await;
            }
        };
        tokio::select! {
            () = self.keep_stepping(&gateway, &mut calls) => {}
            _ = join_all((0..self.places.len()).map(|site| self.keep_listing(site))) => {}
            () = patience => {}
            () = self.handing_over.cancelled() => {}
        }
        if self.handing_over.is_cancelled() {
            let _ = timeout(
                if self.may_act(&gateway) {
                    LAST_CALLS
                } else {
                    Duration::ZERO
                },
                calls.join_all(),
            )
            .await;
        }
    }

    /// A leader that was frozen finds here that its time is up, before it has heard anything from the database.
    fn may_act(&self, gateway: &Gateway) -> bool {
        gateway
            .cluster
            .mandate()
            .is_some_and(|mandate| mandate.epoch() == self.epoch && mandate.holds(Instant::now()))
    }

    async fn until_it_may_act(&self, gateway: &Gateway) {
        while !self.may_act(gateway) {
            sleep(STEP).await;
        }
    }

    /// `None` if it has left the config.
    fn endpoint(&self, gateway: &Gateway) -> Option<Arc<Endpoint>> {
        gateway.directory().endpoints.get(&self.name).cloned()
    }

    async fn keep_stepping(self: &Arc<Self>, gateway: &Arc<Gateway>, calls: &mut JoinSet<()>) {
        let (settings, mut steps, mut has_looked_for_strays) =
            (&self.plan.settings, every(STEP), false);
        // Requests of long ago must not wake the pool. Those that are still waiting do.
        let asked_before = census_of(self.endpoint(gateway).as_deref()).0.traffic.asked;
        loop {
            steps.tick().await;
            self.until_it_may_act(gateway).await;
            while calls.try_join_next().is_some() {}
            let endpoint = self.endpoint(gateway);
            let (mut census, queued) = census_of(endpoint.as_deref());
            census.traffic.asked = census.traffic.asked.wrapping_sub(asked_before);
            let (orders, is_empty) = {
                let mut scaler = self.scaler.lock();
                // Requests that are waiting still get their workers.
                if self.stopping.is_cancelled() && settings.stop_on_exit && queued == 0 {
                    scaler.close();
                    self.closing.cancel();
                }
                scaler.set_gpu_room(settings.groups.iter().map(|group| self.gpu_room(group)));
                (scaler.step(census, Instant::now()), scaler.is_empty())
            };
            for order in orders {
                match order {
                    Order::Call {
                        call,
                        id,
                        site,
                        group,
                    } => {
                        // At once, so that the next step knows.
                        let start = group
                            .filter(|_| call == Call::Start)
                            .map(|group| (group, self.take_gpus(&id, group)));
                        calls.spawn(self.clone().call(gateway.clone(), call, id, site, start));
                    }
                    Order::Forget(id) => {
                        // At once, since a start among these very orders may be for the same GPUs.
                        self.gpus.lock().retain(|_, (launch, _)| *launch != id);
                        calls.spawn(self.clone().forget(gateway.clone(), id));
                    }
                    Order::Retire(worker, retired) => endpoint
                        .iter()
                        .for_each(|endpoint| endpoint.retire(&worker, retired)),
                    Order::Log {
                        text,
                        is_warning: true,
                    } => tracing::warn!(endpoint = &*self.name, "{text}"),
                    Order::Log { text, .. } => tracing::info!(endpoint = &*self.name, "{text}"),
                }
            }
            if is_empty && self.closing.is_cancelled() {
                while calls.join_next().await.is_some() {}
                if std::mem::replace(&mut has_looked_for_strays, true) {
                    return;
                }
                join_all((0..self.places.len()).map(|site| self.list(site))).await;
            }
        }
    }

    async fn keep_listing(&self, site: usize) {
        loop {
            self.list(site).await;
            sleep(self.places[site].provider.list_interval()).await;
        }
    }

    async fn list(&self, site: usize) {
        let (
            Place {
                provider,
                call_timeout,
                ..
            },
            asked,
        ) = (&self.places[site], Instant::now());
        let list = match timeout(*call_timeout, provider.list()).await {
            Ok(list) => list.map_err(|failure| self.discreet.line(&failure.to_string())),
            Err(_) => Err(format!(
                "there was no list within call_timeout ({call_timeout:?})"
            )),
        };
        self.scaler.lock().listed(site, list, asked, Instant::now());
    }
}

/// With the depth of the queue. An endpoint that has left the config has no pool.
fn census_of(endpoint: Option<&Endpoint>) -> (PoolSnapshot, usize) {
    match endpoint {
        Some(endpoint) => (
            endpoint.census(),
            endpoint.read_pool(|pool, _| pool.queue_depth()),
        ),
        None => (Pool::<()>::new(Default::default()).census(), 0),
    }
}

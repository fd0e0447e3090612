//! Runs an endpoint's scaler: feeds it the pool and its providers' answers, and carries out its orders.
//!
//! Routing never waits for any of this. It only takes the scaler's lock, which is never held across a call.

mod calls;
mod discreet;
mod setup;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

pub use self::setup::Launcher;
use self::{discreet::Discreet, setup::Shared};
use super::{Gateway, endpoint::Endpoint};
use crate::{
    config::{Scaling, Site},
    pool::{Census, Pool},
    provider::Provider,
    scaling::{Call, Order, STEP, Scaler},
    wire::{
        base_url::BaseUrl,
        ids::{LaunchId, WorkerId},
        secret::Digest,
    },
};

/// How long a stopping gateway waits for its providers, beyond the workers' drain.
const LAST_STOPS: Duration = Duration::from_secs(60);

pub struct Fleet {
    name: Arc<str>,
    settings: Scaling,
    pub scaler: Mutex<Scaler>,
    places: Vec<Place>,
    /// For each group, where its workers find the gateway and whether they are relayed, and a digest of its definition.
    ways: Vec<(BaseUrl, bool, String)>,
    roll: Mutex<Roll>,
    shared: Arc<Shared>,
    discreet: Discreet,
    call_slots: Semaphore,
    /// Gives up the starts that are under way.
    closing: CancellationToken,
}

struct Place {
    site: Site,
    provider: Arc<dyn Provider>,
    call_timeout: Duration,
}

/// Who may join, and who has.
#[derive(Default)]
struct Roll {
    by_credential: HashMap<Digest, (LaunchId, f64)>,
    joined: HashMap<LaunchId, WorkerId>,
}

impl Fleet {
    /// The launch whose join token this is, and its price.
    pub fn launch_of(&self, token: Option<&str>) -> Option<(LaunchId, f64)> {
        self.roll.lock().by_credential.get(&Digest::of(token?)).cloned()
    }

    /// A credential is good for one worker at a time. Returns the one that has to make way.
    pub fn joined(&self, launch: LaunchId, worker: &WorkerId) -> Option<WorkerId> {
        self.roll.lock().joined.insert(launch, worker.clone()).filter(|earlier| earlier != worker)
    }

    /// Returns after `stop`, once the workers are gone if they are to go.
    pub async fn run(self: Arc<Self>, gateway: Arc<Gateway>, stop: CancellationToken) {
        let patience = async {
            stop.cancelled().await;
            let queue_time = gateway.endpoints.get(&self.name).map(|endpoint| endpoint.terms.max_queue_time);
            if self.settings.stop_on_exit {
                sleep(queue_time.unwrap_or_default() + self.settings.drain_timeout + LAST_STOPS).await;
            }
        };
        tokio::select! {
            () = self.keep_stepping(&gateway, &stop) => {}
            _ = join_all((0..self.places.len()).map(|site| self.keep_listing(site))) => {}
            () = patience => {}
        }
        let left = self.scaler.lock().status(Instant::now()).launches;
        if let Some(first) = left.first() {
            let (endpoint, count) = (&*self.name, left.len());
            tracing::warn!(
                endpoint,
                "{count} launched worker(s) are left, such as {}; the next start adopts them",
                first.id
            );
        }
    }

    async fn keep_stepping(self: &Arc<Self>, gateway: &Arc<Gateway>, stop: &CancellationToken) {
        let (endpoint, mut calls, mut steps) = (gateway.endpoints.get(&self.name), JoinSet::new(), interval(STEP));
        steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut has_looked_for_strays = false;
        loop {
            steps.tick().await;
            while calls.try_join_next().is_some() {}
            let (census, queued) = census_of(endpoint.map(Arc::as_ref));
            let (orders, is_empty) = {
                let mut scaler = self.scaler.lock();
                // Requests that are waiting still get their workers.
                if stop.is_cancelled() && self.settings.stop_on_exit && queued == 0 {
                    scaler.close();
                    self.closing.cancel();
                }
                scaler.set_gpu_room(self.settings.groups.iter().map(|group| self.gpu_room(group)));
                (scaler.step(census, Instant::now()), scaler.is_empty())
            };
            for order in orders {
                match order {
                    Order::Call { call, id, site, group } => {
                        // At once, so that the next step knows.
                        let start =
                            group.filter(|_| call == Call::Start).map(|group| (group, self.take_gpus(&id, group)));
                        calls.spawn(self.clone().call(gateway.clone(), call, id, site, start));
                    }
                    Order::Forget(id) => {
                        // At once, since a start among these very orders may be for the same GPUs.
                        self.shared.gpus.lock().retain(|_, launch| *launch != id);
                        calls.spawn(self.clone().forget(gateway.clone(), id));
                    }
                    Order::Retire(worker, retired) => {
                        endpoint.iter().for_each(|endpoint| endpoint.retire(&worker, retired))
                    }
                    Order::Log { text, is_warning: true } => tracing::warn!(endpoint = &*self.name, "{text}"),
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
        let (Place { provider, call_timeout, .. }, asked) = (&self.places[site], Instant::now());
        let list = match timeout(*call_timeout, provider.list()).await {
            Ok(list) => list.map_err(|failure| self.discreet.line(&failure.to_string())),
            Err(_) => Err(format!("there was no list within call_timeout ({call_timeout:?})")),
        };
        self.scaler.lock().listed(site, list, asked, Instant::now());
    }
}

/// With the depth of the queue. An endpoint that has left the config has no pool.
fn census_of(endpoint: Option<&Endpoint>) -> (Census, usize) {
    match endpoint {
        Some(endpoint) => endpoint.read_pool(|pool, _| (pool.census(), pool.queue_depth())),
        None => (Pool::<()>::new(Default::default()).census(), 0),
    }
}

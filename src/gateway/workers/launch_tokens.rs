//! Which launched workers may join, and which have joined.
//!
//! A launch is one worker that the scaler has ordered. It gets a join token of its own, a launch
//! token, whose digest is in the launch's record in the store (the database). A worker that joins
//! with that token belongs to the launch and has the launch's price. The token is good for one
//! worker at a time, until the launch is stopped.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;

use super::{handle::WorkerHandle, registry::Registry};
use crate::{
    gateway::endpoints::Endpoint,
    protocol::{
        ids::{LaunchId, WorkerId},
        secret::Digest,
    },
    store::LaunchRecord,
};

/// The start of every launch token, by which one is recognised where its digest is not known.
pub const LAUNCH_TOKEN_PREFIX: &str = "usher-launch-";
/// How long a worker has to be silent before this gateway believes the leading gateway that the
/// worker is suspended. A sidecar that is running would have reported twice in this time.
const SUSPENDED_SILENCE: Duration = Duration::from_secs(2);

/// The join tokens of all launches.
pub struct LaunchTokens {
    registry: Arc<Registry>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The launches by the digest of their token.
    by_token: HashMap<Digest, TokenLaunch>,
    /// The worker that last joined with each launch's token.
    joined: HashMap<LaunchId, WorkerId>,
}

/// The launch that a token belongs to.
#[derive(Clone)]
pub struct TokenLaunch {
    pub id: LaunchId,
    /// The worker's price in dollars per hour, which replaces the price that it states itself.
    pub price: f64,
    endpoint: Arc<str>,
    /// Whether a cloud sets the price, which may then change after the worker has joined.
    is_rented: bool,
}

impl LaunchTokens {
    /// Accepts the tokens of the launches that are on record.
    pub fn new(registry: Arc<Registry>, records: &[LaunchRecord]) -> Self {
        let mut state = State::default();
        for record in records {
            state.add(record);
        }
        Self {
            registry,
            state: Mutex::new(state),
        }
    }

    /// Counts the launches.
    pub fn len(&self) -> usize {
        self.state.lock().by_token.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Accepts the token of a new launch.
    pub fn add(&self, record: &LaunchRecord) {
        self.state.lock().add(record);
    }

    /// Gives a rented launch, and its worker if that has joined, the price that its cloud charges.
    pub fn set_price(&self, id: &LaunchId, price: f64) {
        for launch in self.state.lock().by_token.values_mut() {
            if launch.id == *id {
                launch.price = price;
            }
        }
        self.reprice_rented_workers(|launch| launch == id);
    }

    /// Finds the launch of `endpoint` that has this token.
    pub fn launch_of(&self, token: Option<&str>, endpoint: &str) -> Option<TokenLaunch> {
        let digest = Digest::of(token?);
        let launch = self.state.lock().by_token.get(&digest)?.clone();
        (*launch.endpoint == *endpoint).then_some(launch)
    }

    pub fn get(&self, id: &LaunchId) -> Option<TokenLaunch> {
        let state = self.state.lock();
        state
            .by_token
            .values()
            .find(|launch| launch.id == *id)
            .cloned()
    }

    /// Logs that a worker has joined. If it belongs to a launch, the launch's earlier worker is
    /// removed.
    pub fn record_join(&self, worker: &WorkerHandle) {
        let spec = &worker.spec;
        tracing::info!(
            endpoint = &*worker.endpoint.name,
            worker = %spec.id,
            url = %spec.url.or_tunnel(),
            price = spec.price,
            "joined"
        );
        let Some(launch) = spec.launch.clone() else {
            return;
        };
        let earlier = self
            .state
            .lock()
            .joined
            .insert(launch.clone(), spec.id.clone());
        self.reprice_rented_workers(|id| *id == launch);
        if let Some(earlier) = earlier
            && earlier != spec.id
        {
            let reason = format!("{} has joined with its credential", spec.id);
            self.registry.remove(&earlier, &reason);
        }
    }

    /// Withdraws the token of a launch that has been stopped, and removes its worker.
    pub fn revoke(&self, id: &LaunchId) {
        self.state
            .lock()
            .by_token
            .retain(|_, launch| launch.id != *id);
        self.remove_worker(id, "it has been stopped");
    }

    /// Removes the worker of a launch that has been suspended, and so is a "spare". Its token stays
    /// good for a resume.
    pub fn remove_spare_worker(&self, id: &LaunchId) {
        self.remove_worker(id, "it is a spare");
    }

    /// Removes the worker of a launch that the leading gateway lists as suspended, unless it still
    /// reports. The leader may have resumed the launch since it wrote that list.
    pub fn remove_spare_worker_if_silent(&self, endpoint: &Endpoint, id: &LaunchId) {
        let worker = self.state.lock().joined.get(id).cloned();
        let silence = worker.and_then(|worker| endpoint.silence_of(&worker));
        if silence.is_some_and(|silence| silence >= SUSPENDED_SILENCE) {
            self.remove_spare_worker(id);
        }
    }

    /// Replaces all launches by `records`, and removes the workers of those that are gone.
    pub fn replace_all(&self, records: &[LaunchRecord]) {
        self.replace(records, |_| true);
    }

    /// Replaces one endpoint's launches by `records`, and removes the workers of those that are
    /// gone.
    pub fn replace_for_endpoint(&self, endpoint: &str, records: &[LaunchRecord]) {
        self.replace(records, |launch| *launch.endpoint == *endpoint);
    }

    fn replace(&self, records: &[LaunchRecord], is_replaced: impl Fn(&TokenLaunch) -> bool) {
        let stopped: Vec<_> = {
            let state = &mut *self.state.lock();
            state.by_token.retain(|_, launch| !is_replaced(launch));
            for record in records {
                state.add(record);
            }
            let current: HashSet<_> = state.by_token.values().map(|launch| &launch.id).collect();
            state
                .joined
                .extract_if(|id, _| !current.contains(id))
                .collect()
        };
        for (_, worker) in stopped {
            self.registry.remove(&worker, "it has been stopped");
        }
        self.reprice_rented_workers(|_| true);
    }

    /// Gives the workers of the chosen rented launches their launches' prices in their pools.
    fn reprice_rented_workers(&self, is_chosen: impl Fn(&LaunchId) -> bool) {
        let prices: Vec<_> = {
            let state = self.state.lock();
            let launches = state.by_token.values();
            launches
                .filter(|launch| launch.is_rented && is_chosen(&launch.id))
                .filter_map(|launch| Some((state.joined.get(&launch.id)?.clone(), launch.price)))
                .collect()
        };
        for (id, price) in prices {
            if let Some(worker) = self.registry.get(id.as_str()) {
                worker
                    .endpoint
                    .update_pool(|pool, _| pool.set_price(&id, price));
            }
        }
    }

    fn remove_worker(&self, id: &LaunchId, reason: &str) {
        let worker = self.state.lock().joined.remove(id);
        if let Some(worker) = worker {
            self.registry.remove(&worker, reason);
        }
    }
}

impl State {
    fn add(&mut self, record: &LaunchRecord) {
        let launch = TokenLaunch {
            id: record.id.clone(),
            price: record.price,
            endpoint: record.endpoint.clone(),
            is_rented: record.provider.cloud_account().is_some(),
        };
        self.by_token.insert(record.token_digest, launch);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::testing::{Components, config_with, launch_record};

    #[test]
    fn a_token_opens_only_its_own_endpoint_and_only_until_it_is_revoked() {
        let record = launch_record("token");
        let tokens = LaunchTokens::new(Arc::default(), std::slice::from_ref(&record));
        assert_eq!(
            tokens.launch_of(Some("token"), "chat").unwrap().id,
            record.id
        );
        assert!(tokens.launch_of(Some("token"), "other").is_none());
        tokens.revoke(&record.id);
        assert!(tokens.launch_of(Some("token"), "chat").is_none());
    }

    #[test]
    fn a_launch_has_one_worker_which_leaves_with_its_record() {
        let gateway = Components::new(config_with(&["chat"]));
        let record = launch_record("token");
        let tokens = LaunchTokens::new(gateway.registry.clone(), std::slice::from_ref(&record));
        for id in ["first", "second"] {
            let mut worker = gateway.sidecar_handle(id);
            worker.spec.launch = Some(record.id.clone());
            tokens.record_join(&gateway.add(worker));
        }
        assert_eq!(gateway.worker_ids(), ["second"]);

        tokens.replace_for_endpoint("other", &[]);
        assert_eq!(gateway.worker_ids(), ["second"]);
        tokens.replace_all(&[]);
        assert!(gateway.worker_ids().is_empty());
    }
}

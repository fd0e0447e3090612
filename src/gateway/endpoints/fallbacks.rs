//! Follows an endpoint's fallbacks to the pools that they lead to, and describes them for the status.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{ConfigSnapshot, Endpoint};
use crate::{
    config::{Fallback, KeyConfig},
    protocol::{models::untagged, status::FallbackStatus},
};

/// A pool that may serve a request in place of its endpoint's own.
#[derive(Clone)]
pub struct FallbackPool {
    /// The fallback's name.
    pub name: Arc<str>,
    /// The endpoint in whose config the fallback stands.
    pub owner: Arc<Endpoint>,
    /// The other endpoint, or the pool of a hosted API.
    pub endpoint: Arc<Endpoint>,
    /// How long after its arrival a request may go there.
    pub after: Duration,
}

impl FallbackPool {
    /// Counts a request that has got a slot here. A hosted API counts its own as they are sent, since
    /// its cap may still refuse them.
    pub fn count_request(&self) {
        if self.endpoint.settings().hosted.is_some() {
            return;
        }
        let mut counts = self.owner.fallback_counts.lock();
        *counts.entry(self.name.clone()).or_default() += 1;
    }

    /// Tells whether this pool has a model that a request names. No other model may answer in place
    /// of an adapter.
    pub fn has_model(&self, model: &str) -> bool {
        match self
            .endpoint
            .settings()
            .hosted
            .as_ref()
            .and_then(Fallback::hosted)
        {
            Some(api) => untagged(&api.model) == untagged(model),
            None => self.endpoint.has_model(model),
        }
    }
}

impl ConfigSnapshot {
    /// Lists the pools that may stand in for an endpoint's, in order of preference. Another
    /// endpoint's own fallbacks follow it, and their `after` counts on from its own.
    pub fn fallback_pools(&self, endpoint: &Arc<Endpoint>) -> Vec<FallbackPool> {
        let mut pools = Vec::new();
        self.add_fallback_pools(endpoint, Duration::ZERO, &mut pools);
        // A reload changes the endpoints one by one, so their fallbacks may briefly form a loop.
        pools.retain(|pool| !Arc::ptr_eq(&pool.endpoint, endpoint));
        pools
    }

    /// Lists these endpoints, and then all pools to which a request of `key` may be sent from them.
    pub fn with_linked_pools<'a>(
        &'a self,
        mut pools: Vec<&'a Arc<Endpoint>>,
        key: &KeyConfig,
    ) -> Vec<&'a Arc<Endpoint>> {
        let mut next = 0;
        while let Some(&endpoint) = pools.get(next) {
            let settings = endpoint.settings();
            let by_split = settings
                .split
                .endpoints()
                .map(|name| self.endpoints.get(name));
            let fallbacks = settings
                .fallbacks
                .iter()
                .filter(|_| key.settings.allow_fallback);
            let by_fallback = fallbacks.map(|fallback| self.pool_of(endpoint, fallback));
            for linked in by_split.chain(by_fallback).flatten() {
                if !pools.iter().any(|listed| Arc::ptr_eq(listed, linked)) {
                    pools.push(linked);
                }
            }
            next += 1;
        }
        pools
    }

    /// Describes an endpoint's fallbacks for the admin API.
    pub fn fallback_statuses(&self, endpoint: &Endpoint) -> Vec<FallbackStatus> {
        let describe = |fallback: &Fallback| {
            let cap = fallback.hosted().and_then(|api| api.dollars_per_day);
            let pool = self.hosted.get(&fallback.pool_id(&endpoint.name));
            let requests = match pool {
                Some(pool) => Some(pool.hosted.requests()),
                None => endpoint.fallback_counts.lock().get(&fallback.name).copied(),
            };
            FallbackStatus {
                name: fallback.name.clone(),
                hosted: pool.is_some(),
                requests: requests.unwrap_or(0),
                dollars_per_day: cap,
                dollars_today: cap.and(pool).map(|pool| pool.hosted.dollars_today()),
                problem: pool.and_then(|pool| pool.hosted.problem(Instant::now())),
            }
        };
        endpoint.settings().fallbacks.iter().map(describe).collect()
    }

    fn pool_of(&self, endpoint: &Endpoint, fallback: &Fallback) -> Option<&Arc<Endpoint>> {
        match fallback.endpoint() {
            Some(name) => self.endpoints.get(name),
            None => self.hosted.get(&fallback.pool_id(&endpoint.name)),
        }
    }

    fn add_fallback_pools(
        &self,
        owner: &Arc<Endpoint>,
        delay: Duration,
        pools: &mut Vec<FallbackPool>,
    ) {
        for fallback in &owner.settings().fallbacks {
            let Some(endpoint) = self.pool_of(owner, fallback) else {
                continue;
            };
            if pools
                .iter()
                .any(|pool| Arc::ptr_eq(&pool.endpoint, endpoint))
            {
                continue;
            }
            let after = delay + fallback.after;
            pools.push(FallbackPool {
                name: fallback.name.clone(),
                owner: owner.clone(),
                endpoint: endpoint.clone(),
                after,
            });
            self.add_fallback_pools(endpoint, after, pools);
        }
    }
}

//! Gets a request a slot in its endpoint's own pool or, failing that, at one of its fallbacks.
//!
//! The own pool is always preferred: the request keeps its place in that queue until a fallback can
//! really take it. A fallback is *due* once the request has waited its `after`, and all are due at once
//! if the own pool refuses the request or has failed it. From then on:
//!
//! - At another endpoint, the request waits in that queue too, and takes the slot that comes first.
//! - A hosted API is asked again every little while, since its pause may end or its cap get room.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::poll_immediate, stream::FuturesUnordered};
use http::HeaderMap;
use tokio::time::sleep_until;

use super::{
    Dispatcher, queue,
    tracker::{Tracker, Wait},
};
use crate::{
    gateway::endpoints::{Endpoint, FallbackPool},
    http::{FALLBACK, WORKER, request::Caller, set_name},
    protocol::error::{ApiError, Cause},
    request::body::RequestBody,
    routing::{Assignment, SlotRequest},
};

/// How often a waiting request looks at a hosted API that could not take it.
const HOSTED_RECHECK: Duration = Duration::from_millis(250);

/// The pools in which one request may still run.
pub(super) struct PoolChoices {
    own: Arc<Endpoint>,
    /// Whether the own pool has failed the request for good.
    has_own_failed: bool,
    fallbacks: Vec<FallbackPool>,
    /// Whether the scaler has been told of the request as work that the own pool could not start.
    has_spilled: bool,
}

/// The slot that a request has got.
pub struct PlacedSlot {
    /// The endpoint in whose pool the slot is.
    pub endpoint: Arc<Endpoint>,
    /// The name of the fallback that leads there, unless it is the request's own pool.
    pub fallback: Option<Arc<str>>,
    pub assignment: Assignment,
}

impl PlacedSlot {
    /// Adds the headers that tell a client where its request runs.
    pub fn add_origin_headers(&self, headers: &mut HeaderMap) {
        if let Some(name) = &self.fallback {
            set_name(headers, FALLBACK, name);
        }
        if self.endpoint.settings().limits.service.is_some() {
            set_name(headers, WORKER, self.assignment.worker.id.as_str());
        }
    }
}

impl PoolChoices {
    /// Lists the endpoints of all the pools.
    pub fn endpoints(&self) -> impl Iterator<Item = &Arc<Endpoint>> {
        let fallbacks = self.fallbacks.iter().map(|fallback| &fallback.endpoint);
        [&self.own].into_iter().chain(fallbacks)
    }

    /// Keeps the request out of a pool from now on. Returns whether any pool is left.
    pub fn rule_out(&mut self, endpoint: &Arc<Endpoint>) -> bool {
        self.has_own_failed |= Arc::ptr_eq(endpoint, &self.own);
        self.fallbacks
            .retain(|fallback| !Arc::ptr_eq(&fallback.endpoint, endpoint));
        !self.has_own_failed || !self.fallbacks.is_empty()
    }
}

impl Dispatcher {
    /// Finds the pools in which a request to `endpoint` may run.
    pub(super) fn pool_choices(
        &self,
        endpoint: &Arc<Endpoint>,
        request: &SlotRequest,
    ) -> PoolChoices {
        let is_allowed = || {
            let key = self.api_keys.active_key(&request.info.key);
            key.is_some_and(|key| key.settings.allow_fallback)
        };
        let mut fallbacks = Vec::new();
        if !endpoint.settings().fallbacks.is_empty()
            && request.required_worker.is_none()
            && is_allowed()
        {
            fallbacks = self.endpoints.snapshot().fallback_pools(endpoint);
        }
        if let Some(model) = &request.needs.model
            && !fallbacks.is_empty()
            && !endpoint.read_pool(|pool, _| pool.is_usual_model(model))
        {
            fallbacks.retain(|fallback| fallback.has_model(model));
        }
        fallbacks.retain(|fallback| {
            let service = &fallback.endpoint.settings().limits.service;
            let info = &request.info;
            service.as_ref().is_none_or(|service| {
                !info.is_proxied() || service.check(&info.method, &info.route).is_ok()
            })
        });
        PoolChoices {
            own: endpoint.clone(),
            has_own_failed: false,
            fallbacks,
            has_spilled: false,
        }
    }

    /// Reserves a slot for a request in one of its pools, moves its record there, and records the
    /// decision. `body` and `caller` are those of a proxied request.
    pub(super) async fn place(
        &self,
        tracker: &mut Tracker,
        choices: &mut PoolChoices,
        request: &SlotRequest,
        body: Option<&RequestBody>,
        caller: Option<&mut Caller>,
    ) -> Result<PlacedSlot, ApiError> {
        tracker.move_to(&choices.own);
        let wait = Wait::begin(tracker);
        let mut fallback = None;
        let mut result = if choices.fallbacks.is_empty() {
            queue::reserve_slot(&choices.own, request).await
        } else {
            // The future is boxed so that other requests' futures stay small.
            let found = Box::pin(self.reserve_in_any(choices, request, body)).await;
            found.map(|(assignment, used)| {
                fallback = used.cloned();
                assignment
            })
        };
        let waited = wait.end();

        if let (Some(fallback), Ok(assignment)) = (&fallback, &mut result) {
            assignment.reason = if choices.has_own_failed {
                "it is at a fallback, and the endpoint's own pool had failed the request"
            } else {
                "it is at a fallback, and the endpoint's own pool had no slot in time"
            };
            fallback.count_request();
            tracker.move_to(&fallback.endpoint);
            let own = &choices.own;
            let is_load = !choices.has_own_failed
                && !own.read_pool(|pool, _| pool.needs_larger_worker(&request.needs));
            if is_load && !std::mem::replace(&mut choices.has_spilled, true) {
                let info = &request.info;
                let output_limit = info.cost.saturating_mul(info.sequences);
                let scaling = &choices.own.scaling;
                scaling.record_spill(info.prompt_tokens, output_limit, Instant::now());
            }
        }
        choices.own.counters.record_queue_wait(waited);
        tracker.record_decision(request, waited, &mut result, caller);
        let endpoint = tracker.endpoint().clone();
        // A stored response leads its follow-ups straight to a hosted API's pool.
        let hosted = endpoint
            .settings()
            .hosted
            .as_ref()
            .map(|own| own.name.clone());
        Ok(PlacedSlot {
            fallback: fallback.map(|fallback| fallback.name).or(hosted),
            endpoint,
            assignment: result?,
        })
    }

    /// Reserves a slot in the own pool, or at a fallback, which is then returned too. A refusal is the
    /// own pool's.
    async fn reserve_in_any<'c>(
        &self,
        choices: &'c PoolChoices,
        request: &SlotRequest,
        body: Option<&RequestBody>,
    ) -> Result<(Assignment, Option<&'c FallbackPool>), ApiError> {
        let at_fallback = |is_last_resort| {
            self.reserve_at_fallback(&choices.fallbacks, request, body, is_last_resort)
        };
        let refusal = if choices.has_own_failed {
            Cause::NoRoom.because("no fallback could take the request")
        } else {
            tokio::select! {
                biased;
                own = queue::reserve_slot(&choices.own, request) => match own {
                    Ok(assignment) => return Ok((assignment, None)),
                    Err(refusal) => refusal,
                },
                Some((assignment, used)) = at_fallback(false) => return Ok((assignment, Some(used))),
            }
        };
        let (assignment, used) = at_fallback(true).await.ok_or(refusal)?;
        Ok((assignment, Some(used)))
    }

    /// Waits until one of the fallbacks is due and has a slot. As the `last_resort`, all are due, and
    /// the wait ends once no endpoint among them has the request in its queue.
    async fn reserve_at_fallback<'c>(
        &self,
        fallbacks: &'c [FallbackPool],
        request: &SlotRequest,
        body: Option<&RequestBody>,
        is_last_resort: bool,
    ) -> Option<(Assignment, &'c FallbackPool)> {
        let due_at = |fallback: &FallbackPool| match is_last_resort {
            true => request.arrived,
            false => request.arrived + fallback.after,
        };
        let mut untried: Vec<_> = fallbacks.iter().collect();
        let mut queued = FuturesUnordered::new();
        loop {
            let now = Instant::now();
            let mut next_look = None;
            for fallback in std::mem::take(&mut untried) {
                let look_again_at = if now < due_at(fallback) {
                    due_at(fallback)
                } else if !self.is_available(&fallback.endpoint, request, body).await {
                    now + HOSTED_RECHECK
                } else {
                    let mut wait = Box::pin(async move {
                        let reserved = queue::reserve_slot(&fallback.endpoint, request).await;
                        Some((reserved.ok()?, fallback))
                    });
                    // A free slot is taken before any later fallback is looked at.
                    match poll_immediate(&mut wait).await {
                        Some(Some(found)) => return Some(found),
                        Some(None) => {}
                        None => queued.push(wait),
                    }
                    continue;
                };
                untried.push(fallback);
                next_look = Some(look_again_at.min(next_look.unwrap_or(look_again_at)));
            }
            if queued.is_empty() && (is_last_resort || untried.is_empty()) {
                return None;
            }
            tokio::select! {
                Some(found) = queued.next() => if found.is_some() {
                    return found;
                },
                () = sleep_until(next_look.unwrap_or(now).into()), if next_look.is_some() => {}
            }
        }
    }

    /// Tells whether a fallback may be sent a request now. Only a hosted API may not.
    async fn is_available(
        &self,
        pool: &Endpoint,
        request: &SlotRequest,
        body: Option<&RequestBody>,
    ) -> bool {
        pool.hosted.pause_left(Instant::now()).is_none()
            && self.caps.has_room(pool, &request.info, body).await
    }
}

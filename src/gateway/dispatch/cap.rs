//! Keeps the spend at each hosted fallback within its `dollars_per_day`.
//!
//! Before a request is sent there, the most that it may cost is added to the day's spend in the store,
//! in one transaction that fails if the cap has no room. So the cap holds across gateways and restarts.
//! That takes milliseconds, beside the hundreds that a hosted API takes. While the store is down, a
//! fallback with a cap is not used.
//!
//! A request without an output limit has no largest cost. It reserves a long answer's, and if its
//! answer is longer still, the day's spend can pass the cap by the difference.

use std::{sync::Arc, time::Instant};

use anyhow::Context;
use jiff::Timestamp;
use tokio::sync::Semaphore;

use super::request_size::RequestSize;
use crate::{
    config::{Fallback, KeyConfig},
    gateway::{
        endpoints::{Endpoint, Endpoints},
        keys::ApiKeys,
    },
    limits::{Day, FallbackCap},
    protocol::{
        error::{ApiError, Cause},
        usage::TokenPrices,
    },
    request::{RequestInfo, body::RequestBody},
    store::{FallbackAccount, Store},
};

/// The most reads of the spend at once, so that a burst leaves the store's other users a connection.
const MAX_CONCURRENT_READS: usize = 2;

pub struct FallbackCaps {
    store: Option<Store>,
    endpoints: Arc<Endpoints>,
    api_keys: Arc<ApiKeys>,
    reads: Semaphore,
}

/// What one request asks of a cap.
struct CapRequest {
    cap: FallbackCap,
    account: FallbackAccount,
    dollars: f64,
}

impl FallbackCaps {
    /// Without a `store`, no cap has any room.
    pub fn new(store: Option<Store>, endpoints: Arc<Endpoints>, api_keys: Arc<ApiKeys>) -> Self {
        Self {
            store,
            endpoints,
            api_keys,
            reads: Semaphore::new(MAX_CONCURRENT_READS),
        }
    }

    /// Tells whether the cap of the hosted `pool`, if it has one, has room for a request at the moment.
    /// A ticket's `body` is not known yet, so only its stated cost counts.
    pub(super) async fn has_room(
        &self,
        pool: &Endpoint,
        info: &RequestInfo,
        body: Option<&RequestBody>,
    ) -> bool {
        let Some(request) = self.request_for(pool, info, body) else {
            return true;
        };
        let _turn = self.reads.acquire().await;
        if pool.hosted.has_just_refused(&info.key, request.dollars) {
            return false;
        }
        let read = async {
            let spent = self.store()?.fallback_spend(&request.account).await?;
            Ok(request.cap.has_room(spent, request.dollars))
        };
        request.record_verdict(pool, read.await)
    }

    /// Reserves the most that a request to `pool` may cost, if that is a hosted fallback with a cap.
    /// Send the request right after this, since only its report replaces the reservation.
    pub async fn reserve(
        &self,
        pool: &Endpoint,
        info: &RequestInfo,
        body: &RequestBody,
    ) -> Result<(), ApiError> {
        let Some(request) = self.request_for(pool, info, Some(body)) else {
            return Ok(());
        };
        let CapRequest {
            cap,
            account,
            dollars,
        } = &request;
        let write = async {
            self.store()?
                .reserve_fallback_spend(account, *dollars, *cap)
                .await
        };
        // The future is boxed so that other requests' futures stay small.
        if !request.record_verdict(pool, Box::pin(write).await) {
            let message =
                "the fallback's dollars_per_day has no room for this request; try again later";
            return Err(Cause::NoRoom.because(message).before_sending(true));
        }
        pool.hosted.record_reservation(
            info.ticket,
            request.account,
            request.dollars,
            Instant::now(),
        );
        Ok(())
    }

    /// Writes the real cost of the requests that have ended. A write that fails is not repeated, since
    /// it may have been carried out.
    pub async fn save_corrections(&self) -> anyhow::Result<()> {
        let snapshot = self.endpoints.snapshot();
        let mut result = Ok(());
        for pool in snapshot.hosted.values().chain(&self.endpoints.removed()) {
            for (account, change) in pool.hosted.take_corrections(Instant::now()) {
                result = result.and(self.store()?.adjust_fallback_spend(&account, change).await);
            }
            pool.hosted.forget_refusals();
        }
        result
    }

    /// Reads what all gateways have spent today at each fallback with a cap, for the status.
    pub async fn read_totals(&self) -> anyhow::Result<()> {
        let today = Day::of(Timestamp::now());
        for pool in self.endpoints.snapshot().hosted.values() {
            if cap_and_prices_of(pool).is_some() {
                let total = self.store()?.fallback_total(today, &pool.id).await?;
                pool.hosted.set_dollars_today(total);
            }
        }
        Ok(())
    }

    fn store(&self) -> anyhow::Result<&Store> {
        self.store.as_ref().context("there is no state")
    }

    fn request_for(
        &self,
        pool: &Endpoint,
        info: &RequestInfo,
        body: Option<&RequestBody>,
    ) -> Option<CapRequest> {
        let (dollars_per_day, prices) = cap_and_prices_of(pool)?;
        let snapshot = self.endpoints.snapshot();
        let may_reach = |key: &KeyConfig| {
            let reachable = snapshot.with_linked_pools(snapshot.endpoints_for(key).collect(), key);
            reachable.iter().any(|other| other.id == pool.id)
        };
        Some(CapRequest {
            cap: FallbackCap {
                dollars_per_day,
                is_shared: self.api_keys.is_fallback_shared(may_reach),
            },
            account: FallbackAccount {
                day: Day::of(Timestamp::now()),
                fallback: pool.id.clone(),
                key: info.key.clone(),
            },
            dollars: RequestSize::hosted_price(info, body, prices),
        })
    }
}

impl CapRequest {
    /// Notes why the cap has no room, unless it has. Returns whether it has.
    fn record_verdict(&self, pool: &Endpoint, has_room: anyhow::Result<bool>) -> bool {
        let key = &self.account.key;
        let problem = match has_room {
            Ok(true) => return true,
            Ok(false) if self.cap.is_shared => format!(
                "dollars_per_day has no room for a request of key `{key}`, which may use half of it"
            ),
            Ok(false) => format!("dollars_per_day has no room for a request of key `{key}`"),
            Err(error) => format!("its spend cannot be counted: {error:#}"),
        };
        pool.hosted.record_refusal(key, self.dollars);
        pool.hosted.record_problem(problem, Instant::now());
        false
    }
}

fn cap_and_prices_of(pool: &Endpoint) -> Option<(f64, TokenPrices)> {
    let settings = pool.settings();
    let api = settings.hosted.as_ref().and_then(Fallback::hosted)?;
    Some((api.dollars_per_day?, api.prices))
}

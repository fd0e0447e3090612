//! Who is calling, and whether they are within their limits.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::Gateway;
use crate::{
    config::{Key, KeyLimits},
    pool::{Demand, Excess, Holdings, Quota},
    wire::{
        error::{ApiError, Cause},
        ids::TicketId,
        secret::Digest,
    },
};

/// A client may see a request end just before the gateway does, so a refusal for too many at once waits this long.
const GRACE: Duration = Duration::from_millis(100);

pub struct Accounts {
    keys: HashMap<Digest, Key>,
    names: HashMap<Arc<str>, Digest>,
    /// By name, for the keys that have limits.
    quotas: HashMap<Arc<str>, Arc<Mutex<Quota>>>,
}

/// Counts one request against its key for as long as it lives.
pub struct Pass {
    quota: Option<Arc<Mutex<Quota>>>,
    proxied: bool,
    /// Until the request has a worker, whose report will settle its tokens.
    unspent: Option<TicketId>,
}

impl Accounts {
    pub fn new(keys: &[Key]) -> Self {
        let limited = keys.iter().filter(|key| key.limits != KeyLimits::default());
        let quota = |key: &Key| Arc::new(Mutex::new(Quota::new(key.limits, Instant::now())));
        Self {
            quotas: limited.map(|key| (key.name.clone(), quota(key))).collect(),
            keys: keys.iter().map(|key| (key.digest, key.clone())).collect(),
            names: keys.iter().map(|key| (key.name.clone(), key.digest)).collect(),
        }
    }

    pub fn authenticate(&self, secret: Option<&str>) -> Result<&Key, ApiError> {
        let missing = || Cause::InvalidKey.because("there is no API key; send it as a Bearer token");
        let key = self.keys.get(&Digest::of(secret.ok_or_else(missing)?));
        key.ok_or_else(|| Cause::InvalidKey.because("the API key is not one of this gateway's"))
    }

    pub fn named(&self, name: &str) -> Option<&Key> {
        self.keys.get(self.names.get(name)?)
    }

    pub fn settle(&self, key: &str, ticket: TicketId, tokens: u64) {
        if let Some(quota) = self.quotas.get(key) {
            quota.lock().correct(ticket, tokens, Instant::now());
        }
    }
}

impl Gateway {
    pub(super) async fn admit(&self, demand: &Demand) -> Result<Pass, ApiError> {
        self.check_serving()?;
        let (Demand { key, ticket, .. }, proxied) = (demand, demand.body.is_some());
        let quota = self.accounts.quotas.get(key).cloned();
        while let Some(quota) = &quota {
            let (out, now) = (self.tickets_of(key), Instant::now());
            let entered = quota.lock().enter(*ticket, demand.prompt.saturating_add(demand.cost), proxied, out, now);
            match entered {
                Ok(()) => break,
                Err(Excess { retry_after: None, .. }) if now < demand.arrived + GRACE => {
                    tokio::time::sleep(GRACE / 10).await
                }
                Err(Excess { limit, value, retry_after }) => {
                    let message = format!("key `{key}` is at its {limit} of {value}; try again later, or raise it");
                    return Err(Cause::OverLimit.because(message).retry_after(retry_after.unwrap_or(GRACE)));
                }
            }
        }
        Ok(Pass { quota, proxied, unspent: Some(*ticket) })
    }

    fn tickets_of(&self, key: &str) -> Holdings {
        self.endpoints
            .values()
            .map(|endpoint| endpoint.read_pool(|pool, _| pool.holdings(key)))
            .fold(Holdings::default(), Holdings::plus)
    }
}

impl Pass {
    /// For a request that is going to ask again, and is to count only once.
    pub fn refund(&self) {
        self.quota.iter().for_each(|quota| quota.lock().refund_request(Instant::now()));
    }

    pub fn spend(&mut self) {
        self.unspent = None;
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let Some(mut quota) = self.quota.as_deref().map(Mutex::lock) else { return };
        quota.leave(self.proxied);
        self.unspent.inspect(|&ticket| quota.correct(ticket, 0, Instant::now()));
    }
}

//! Who is calling, and whether they are within their limits.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use jiff::Timestamp;
use parking_lot::Mutex;

use super::{Gateway, usage::Meter};
use crate::{
    config::Key,
    limits::{Excess, OpenRequestCounts, Quota},
    protocol::{
        control::{FinishedRequest, Outcome},
        error::{ApiError, Cause},
        ids::TicketId,
        keys::{KeyLimits, KeyState, KeyStatus},
        secret::Digest,
        usage::Totals,
    },
    routing::SlotRequest,
    store::StoredKey,
};

/// A client may see a request end just before the gateway does, so a refusal for too many at once waits this long.
const GRACE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Accounts {
    book: ArcSwap<Book>,
    /// Those of the config file, and those of the state.
    sources: Mutex<(Vec<Account>, Vec<Account>)>,
    /// The state's, when its keys were read.
    pub revision: tokio::sync::Mutex<Option<i64>>,
    pub meter: Meter,
}

#[derive(Default)]
struct Book {
    by_digest: HashMap<Digest, Account>,
    by_name: HashMap<Arc<str>, Account>,
    /// By name, for the keys that have limits.
    quotas: HashMap<Arc<str>, Arc<Mutex<Quota>>>,
}

#[derive(Clone)]
pub struct Account {
    key: Arc<Key>,
    /// `None` for a key of the config file.
    created_at: Option<Timestamp>,
    revoked_at: Option<Timestamp>,
}

/// Counts one request against its key for as long as it lives.
pub struct Pass {
    quota: Option<Arc<Mutex<Quota>>>,
    proxied: bool,
    /// Until the request has a worker, whose report will settle its tokens.
    unspent: Option<TicketId>,
}

impl From<StoredKey> for Account {
    fn from(
        StoredKey {
            name,
            digest,
            terms,
            created_at,
            revoked_at,
        }: StoredKey,
    ) -> Self {
        Self {
            key: Arc::new(Key {
                name,
                digest,
                terms,
            }),
            created_at: Some(created_at),
            revoked_at,
        }
    }
}

impl Account {
    pub fn status(&self) -> KeyStatus {
        let Self {
            ref key,
            created_at,
            revoked_at,
        } = *self;
        let (name, terms, in_config) = (key.name.clone(), key.terms.clone(), created_at.is_none());
        KeyStatus {
            name,
            state: self.state(),
            in_config,
            terms,
            created_at,
            revoked_at,
            secret: None,
        }
    }

    fn state(&self) -> KeyState {
        match self.key.terms.expires_at {
            _ if self.revoked_at.is_some() => KeyState::Revoked,
            Some(end) if end <= Timestamp::now() => KeyState::Expired,
            _ => KeyState::Active,
        }
    }

    fn usable(&self) -> Result<Arc<Key>, ApiError> {
        let fate = match self.state() {
            KeyState::Active => return Ok(self.key.clone()),
            KeyState::Expired => "has expired",
            KeyState::Revoked => "has been revoked",
        };
        Err(Cause::InvalidKey.because(format!(
            "the API key `{}` {fate}; ask for a new one",
            self.key.name
        )))
    }
}

impl Accounts {
    pub fn set_configured(&self, keys: &[Key]) {
        let account = |key: &Key| Account {
            key: Arc::new(key.clone()),
            created_at: None,
            revoked_at: None,
        };
        self.rewrite(|(configured, _)| *configured = keys.iter().map(account).collect());
    }

    pub fn set_stored(&self, keys: Vec<StoredKey>) {
        self.rewrite(|(_, stored)| *stored = keys.into_iter().map(Account::from).collect());
    }

    pub fn authenticate(&self, secret: Option<&str>) -> Result<Arc<Key>, ApiError> {
        let missing =
            || Cause::InvalidKey.because("there is no API key; send it as a Bearer token");
        let unknown = || Cause::InvalidKey.because("the API key is not one of this gateway's");
        self.book
            .load()
            .by_digest
            .get(&Digest::of(secret.ok_or_else(missing)?))
            .ok_or_else(unknown)?
            .usable()
    }

    pub fn named(&self, name: &str) -> Option<Arc<Key>> {
        self.book.load().by_name.get(name)?.usable().ok()
    }

    pub fn is_in_config(&self, name: &str) -> bool {
        self.book
            .load()
            .by_name
            .get(name)
            .is_some_and(|account| account.created_at.is_none())
    }

    pub fn count(&self) -> usize {
        self.book.load().by_name.len()
    }

    pub fn status(&self, name: &str) -> Option<KeyStatus> {
        self.book.load().by_name.get(name).map(Account::status)
    }

    pub fn statuses(&self) -> Vec<KeyStatus> {
        let mut statuses: Vec<_> = self
            .book
            .load()
            .by_name
            .values()
            .map(Account::status)
            .collect();
        statuses.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        statuses
    }

    /// `price` is the worker's. A key is not billed for what a worker failed at.
    pub fn settle(&self, done: &FinishedRequest, endpoint: &Arc<str>, price: f64) {
        let used = Totals::of(&done.measure, price);
        if let Some(quota) = self.book.load().quotas.get(&done.key) {
            quota.lock().correct(
                done.ticket,
                used.prompt_tokens + used.completion_tokens,
                Instant::now(),
            );
        }
        if matches!(done.outcome, Outcome::Completed | Outcome::Cancelled) {
            self.meter.add(&done.key, endpoint, used);
        }
    }

    /// A key of the config hides a stored one of the same name. What a key has used of its limits carries over.
    fn rewrite(&self, change: impl FnOnce(&mut (Vec<Account>, Vec<Account>))) {
        let (mut sources, now) = (self.sources.lock(), Instant::now());
        change(&mut sources);
        let ((configured, stored), old) = (&*sources, self.book.load());
        let by_name: HashMap<_, _> = stored
            .iter()
            .chain(configured)
            .map(|it| (it.key.name.clone(), it.clone()))
            .collect();
        let quota = |key: &Key| match old.quotas.get(&key.name) {
            Some(quota) => Arc::clone(quota),
            None => Arc::new(Mutex::new(Quota::new(key.terms.limits, now))),
        };
        let limited = by_name
            .values()
            .map(|it| &it.key)
            .filter(|key| key.terms.limits != KeyLimits::default());
        let quotas = limited.map(|key| {
            let quota = quota(key);
            quota.lock().set_limits(key.terms.limits, now);
            (key.name.clone(), quota)
        });
        let by_digest = by_name
            .values()
            .map(|it| (it.key.digest, it.clone()))
            .collect();
        self.book.store(Arc::new(Book {
            quotas: quotas.collect(),
            by_digest,
            by_name,
        }));
    }
}

impl Gateway {
    pub(super) async fn admit(&self, demand: &SlotRequest) -> Result<Pass, ApiError> {
        self.check_serving()?;
        let (crate::request::RequestInfo { key, ticket, .. }, proxied) =
            (&demand.info, demand.info.is_proxied());
        let quota = self.accounts.book.load().quotas.get(key).cloned();
        while let Some(quota) = &quota {
            let counts_tickets = quota.lock().counts_tickets(proxied);
            let (out, now) = (
                if counts_tickets {
                    self.tickets_of(key)
                } else {
                    OpenRequestCounts::default()
                },
                Instant::now(),
            );
            let entered = quota.lock().enter(
                *ticket,
                demand.info.prompt_tokens.saturating_add(demand.info.cost),
                proxied,
                out,
                now,
            );
            match entered {
                Ok(()) => break,
                Err(Excess {
                    retry_after: None, ..
                }) if now < demand.arrived + GRACE + self.pace.get() => {
                    tokio::time::sleep(GRACE / 10).await
                }
                Err(Excess {
                    limit,
                    value,
                    retry_after,
                }) => {
                    let message = format!(
                        "key `{key}` is at its {limit} of {value}; try again later, or raise it"
                    );
                    return Err(Cause::OverLimit
                        .because(message)
                        .retry_after(retry_after.unwrap_or(GRACE)));
                }
            }
        }
        Ok(Pass {
            quota,
            proxied,
            unspent: Some(*ticket),
        })
    }

    /// It takes one pool's lock at a time, and only those of the key's own endpoints.
    fn tickets_of(&self, key: &str) -> OpenRequestCounts {
        let scope = self.accounts.named(key);
        self.directory()
            .endpoints
            .values()
            .filter(|endpoint| scope.as_ref().is_none_or(|key| key.may_use(&endpoint.name)))
            .map(|endpoint| endpoint.read_pool(|pool, _| pool.holdings(key)))
            .fold(OpenRequestCounts::default(), OpenRequestCounts::plus)
    }
}

impl Pass {
    /// For a request that is going to ask again, and is to count only once.
    pub fn refund(&self) {
        self.quota
            .iter()
            .for_each(|quota| quota.lock().refund_request(Instant::now()));
    }

    pub fn spend(&mut self) {
        self.unspent = None;
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let Some(mut quota) = self.quota.as_deref().map(Mutex::lock) else {
            return;
        };
        quota.leave(self.proxied);
        self.unspent
            .inspect(|&ticket| quota.correct(ticket, 0, Instant::now()));
    }
}

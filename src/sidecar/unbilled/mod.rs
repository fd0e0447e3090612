//! Keeps each finished request until a gateway has billed it, and decides which gateway does.
//!
//! Every gateway is told of every request, and bills those that name it as their *issuer*. The
//! journal repeats a request for as long as any gateway has not acknowledged it, but keeps only the
//! latest 8,192. That is too long for a request that is billed already, and too short for one whose
//! gateway is away. So each request to be billed is also kept here, in the account of one gateway:
//!
//! - A report names a gateway as the issuer of exactly the requests in its account.
//! - A request leaves the account when that gateway acknowledges it.
//! - If the gateway has gone, its requests are *orphans*. They move to the account of another gateway
//!   with the same store, and never move again, since that one may have billed them.
//!
//! For example, A issues the tickets of requests 1 to 3, acknowledges 1 and is killed. Ten seconds
//! later, B no longer lists A, and is sent 2 and 3 as orphans until it acknowledges them. If A then
//! comes back, its reports may still list all three, but name nobody as their issuer.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use crate::{
    protocol::control::{
        FinishedRequest, MAX_REPORT_AGE, MAX_REPORTED_REQUESTS, Outcome, Report, ReportResponse,
    },
    request::RequestKind,
};

/// How long a gateway has to be silent before its requests go to another. It bills no report after
/// [`MAX_REPORT_AGE`], and has as long again to save how far it has billed.
pub const ORPHAN_DELAY: Duration = MAX_REPORT_AGE.saturating_mul(2);
/// The most requests that are kept, in about 25 MB. Beyond that, the oldest request of the gateway
/// that has the most is dropped.
const MAX_REQUESTS: usize = 100_000;
/// The most orphans in one report. They share its size limit with the other requests.
const MAX_ORPHANS_PER_REPORT: usize = 2048;
/// The most gateways that have an account. Beyond that, the one silent for longest loses its own.
const MAX_ACCOUNTS: usize = 256;
/// The least time between two log lines about lost usage.
const LOSS_LOG_INTERVAL: Duration = Duration::from_secs(10);

/// The issuer that a report gives a request which its reader must not bill.
static NOBODY: LazyLock<Arc<str>> = LazyLock::new(|| "(nobody)".into());

#[derive(Default)]
pub struct Unbilled {
    /// The accounts by gateway id. The empty id has the requests with the static token that finished
    /// before any gateway had answered.
    accounts: BTreeMap<Arc<str>, Account>,
    /// The number of the last finished request that [`Self::collect`] has seen.
    last_number: u64,
    /// The number of requests that were dropped, and have not been logged yet.
    losses: u64,
    losses_logged_at: Option<Instant>,
}

/// The requests that one gateway is to bill.
#[derive(Default)]
struct Account {
    /// Its own requests, oldest first.
    requests: VecDeque<FinishedRequest>,
    /// The orphans that it has been sent, and has not acknowledged.
    orphans: Vec<FinishedRequest>,
    /// Identifies the gateway's store (its database).
    store_fingerprint: u64,
    /// Whether it bills an orphan only once if it is sent that twice.
    drops_repeats: bool,
    last_answer_at: Option<Instant>,
    /// When some of its requests were last sent to another gateway as orphans.
    orphaned_at: Option<Instant>,
}

impl Account {
    fn len(&self) -> usize {
        self.requests.len() + self.orphans.len()
    }

    fn has(&self, number: u64) -> bool {
        self.requests
            .binary_search_by_key(&number, |request| request.number)
            .is_ok()
    }
}

impl Unbilled {
    /// Returns the number of requests that wait to be billed.
    pub fn count(&self) -> usize {
        self.accounts.values().map(Account::len).sum()
    }

    /// Returns [`Self::count`], plus the dropped requests that have not been logged.
    pub fn count_with_losses(&self) -> u64 {
        self.count() as u64 + self.losses
    }

    /// Returns the number of requests that were dropped since the last time, if it is time to log
    /// any.
    pub fn take_losses(&mut self, now: Instant) -> Option<u64> {
        let is_due = self
            .losses_logged_at
            .is_none_or(|logged_at| now >= logged_at + LOSS_LOG_INTERVAL);
        if self.losses == 0 || !is_due {
            return None;
        }
        self.losses_logged_at = Some(now);
        Some(std::mem::take(&mut self.losses))
    }

    /// Adds those of the journal's `finished` requests that are new. `static_issuer` gets the ones
    /// that have no issuer.
    pub fn collect(&mut self, finished: &[FinishedRequest], static_issuer: Option<&Arc<str>>) {
        if let Some(issuer) = static_issuer
            && let Some(early) = self.accounts.remove("")
        {
            for request in early.requests {
                self.add(request, issuer);
            }
        }
        let first_new = finished.partition_point(|request| request.number <= self.last_number);
        for request in &finished[first_new..] {
            // A gap means that the journal has overflowed since the last call.
            self.losses += request.number.saturating_sub(self.last_number + 1);
            self.last_number = request.number;
            if is_billable(request) {
                let issuer = static_issuer.filter(|_| request.issuer.is_empty());
                self.add(request.clone(), issuer.unwrap_or(&request.issuer));
            }
        }
        for _ in MAX_REQUESTS..self.count() {
            let queues = self.accounts.values_mut();
            if let Some(fullest) = queues.max_by_key(|account| account.requests.len())
                && fullest.requests.pop_front().is_some()
            {
                self.losses += 1;
            }
        }
    }

    /// Turns the journal's `finished` requests into those of a report to `gateway`. Call
    /// [`Self::collect`] with them first.
    pub fn complete_finished(
        &self,
        gateway: &Arc<str>,
        finished: &mut Vec<FinishedRequest>,
        static_issuer: Option<&Arc<str>>,
    ) {
        let Some(account) = self.accounts.get(gateway) else {
            return;
        };
        for request in finished.iter_mut() {
            if !is_billable(request) {
                // The issuer still counts such a request in its metrics.
                if request.issuer.is_empty() && static_issuer == Some(gateway) {
                    request.issuer = gateway.clone();
                }
            } else if account.has(request.number) {
                request.issuer = gateway.clone();
            } else if request.issuer == *gateway {
                request.issuer = NOBODY.clone();
            }
        }
        // A gateway bills in the order of the numbers, so what the journal has dropped goes first.
        let first_listed = finished.first().map_or(u64::MAX, |request| request.number);
        let requests = account.requests.iter();
        let older = requests.take_while(|request| request.number < first_listed);
        finished.splice(..0, older.take(MAX_REPORTED_REQUESTS).cloned());
        finished.truncate(MAX_REPORTED_REQUESTS);
    }

    /// Tells whether a gateway that has come back has to wait before it bills again. The gateway
    /// that has its orphans is about to read its billing mark, and would take any orphan below that
    /// mark to be billed.
    pub fn must_wait(&self, gateway: &str, now: Instant) -> bool {
        let account = self.accounts.get(gateway);
        let orphaned_at = account.and_then(|account| account.orphaned_at);
        orphaned_at.is_some_and(|orphaned_at| now < orphaned_at + MAX_REPORT_AGE)
    }

    /// Returns the orphans for a report to `gateway`. `has_gone` tells whether the gateway with an
    /// id has gone.
    pub fn orphans_for(
        &mut self,
        gateway: &str,
        has_gone: impl Fn(&str) -> bool,
        now: Instant,
    ) -> Vec<FinishedRequest> {
        let orphans = self.choose_orphans(gateway, has_gone, now);
        if let Some(orphan) = orphans.first()
            && let Some(account) = self.accounts.get_mut(&orphan.issuer)
        {
            account.orphaned_at = Some(now);
        }
        orphans
    }

    /// Returns the orphans that `gateway` has yet to take, or else moves some from one other account.
    fn choose_orphans(
        &mut self,
        gateway: &str,
        has_gone: impl Fn(&str) -> bool,
        now: Instant,
    ) -> Vec<FinishedRequest> {
        let Some(account) = self.accounts.get(gateway) else {
            return Vec::new();
        };
        if account.drops_repeats && !account.orphans.is_empty() {
            return account.orphans.clone();
        }
        let store_fingerprint = account.store_fingerprint;
        let gone = self.accounts.iter_mut().find(|(id, other)| {
            !other.requests.is_empty()
                && ***id != *gateway
                && other.store_fingerprint == store_fingerprint
                && (other.last_answer_at).is_none_or(|answered| now >= answered + ORPHAN_DELAY)
                && has_gone(id)
        });
        let orphans: Vec<_> = gone.map_or_else(Vec::new, |(_, gone)| {
            let count = gone.requests.len().min(MAX_ORPHANS_PER_REPORT);
            gone.requests.drain(..count).collect()
        });
        if let Some(account) = self.accounts.get_mut(gateway) {
            // Any earlier orphans may have been billed, and this gateway would bill them again.
            self.losses += account.orphans.len() as u64;
            account.orphans.clone_from(&orphans);
        }
        orphans
    }

    /// Records that `gateway` has accepted this sidecar.
    pub fn record_join(
        &mut self,
        gateway: &Arc<str>,
        store_fingerprint: u64,
        drops_repeats: bool,
        now: Instant,
    ) {
        let account = self.account_of(gateway);
        account.store_fingerprint = store_fingerprint;
        account.drops_repeats = drops_repeats;
        account.last_answer_at = Some(now);
    }

    /// Takes out the requests that `gateway` has acknowledged in its response to `report`.
    pub fn record_response(
        &mut self,
        gateway: &Arc<str>,
        report: &Report,
        response: &ReportResponse,
        now: Instant,
    ) {
        let account = self.account_of(gateway);
        account.last_answer_at = Some(now);
        let billed = account
            .requests
            .partition_point(|request| request.number <= response.acknowledged);
        account.requests.drain(..billed);
        if account.requests.is_empty() {
            // This gives back the memory that a long outage has taken.
            account.requests.shrink_to(MAX_ORPHANS_PER_REPORT);
        }

        let first_number = |orphans: &[FinishedRequest]| orphans.first().map(|first| first.number);
        if (response.has_taken_orphans || !account.drops_repeats)
            && first_number(&report.orphaned) == first_number(&account.orphans)
        {
            account.orphans = Vec::new();
        }
    }

    fn add(&mut self, mut request: FinishedRequest, issuer: &Arc<str>) {
        request.issuer = issuer.clone();
        self.account_of(issuer).requests.push_back(request);
    }

    fn account_of(&mut self, gateway: &Arc<str>) -> &mut Account {
        if self.accounts.len() >= MAX_ACCOUNTS && !self.accounts.contains_key(gateway) {
            let accounts = self.accounts.iter();
            let oldest = accounts.min_by_key(|(_, account)| account.last_answer_at);
            if let Some(id) = oldest.map(|(id, _)| id.clone()) {
                self.losses += self.accounts.remove(&id).map_or(0, |old| old.len() as u64);
            }
        }
        self.accounts.entry(gateway.clone()).or_default()
    }
}

/// Tells whether a request counts in a key's usage.
fn is_billable(request: &FinishedRequest) -> bool {
    matches!(request.outcome, Outcome::Completed | Outcome::Cancelled)
        && RequestKind::of_issuer(&request.issuer) == RequestKind::Client
}

#[cfg(test)]
mod tests;

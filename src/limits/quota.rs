//! Enforces one API key's limits at one gateway: requests and tokens per minute, concurrent
//! requests, and unused tickets. The limits count over all endpoints, the proxy and the ticket
//! flow.
//!
//! A request's token count is known only when it ends. So it is charged an estimate when it is
//! admitted, and the charge is corrected afterwards. The estimate is capped at one minute's
//! allowance. Clients often set a high `max_tokens` out of habit, so a proxied request's output is
//! taken to be no more than twice the key's mean, or 256 tokens if that is more.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::token_bucket::TokenBucket;
use crate::{
    protocol::{ids::TicketId, keys::KeyLimits, route::DEFAULT_COST},
    request::RequestInfo,
};

/// Most token estimates that are kept for correction. An estimate that is dropped stays charged.
const MAX_ESTIMATES: usize = 16_384;
/// Weight of each request in a key's mean output.
const MEAN_OUTPUT_STEP: f64 = 0.2;

/// How much is left of a limit per minute.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RateStatus {
    pub limit: u32,
    pub remaining: u32,
    /// Time until the whole limit is available again.
    pub reset: Duration,
}

/// The limit that a refused request would have exceeded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LimitExceeded {
    /// The limit's name in the config, such as `requests_per_minute`.
    pub limit: &'static str,
    /// The limit's configured value.
    pub value: u32,
    /// Time until this limit would admit the request, or `None` if that depends on when the key's
    /// other requests end.
    pub retry_after: Option<Duration>,
}

/// Counts of one key's requests that are assigned to workers, whether on their way there, waiting
/// or running. The pools keep these counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct OpenRequestCounts {
    /// All of the key's open requests, proxied or not.
    pub requests: u32,
    /// The sequences that engines generate for them, which is one for most requests.
    pub sequences: u32,
    /// The open requests for which a client was given a ticket.
    pub tickets: u32,
    /// The tickets that no worker has reported yet. Each counts for `ticket_hold` at most.
    pub unused_tickets: u32,
}

impl OpenRequestCounts {
    pub fn plus(self, other: Self) -> Self {
        Self {
            requests: self.requests + other.requests,
            sequences: self.sequences.saturating_add(other.sequences),
            tickets: self.tickets + other.tickets,
            unused_tickets: self.unused_tickets + other.unused_tickets,
        }
    }
}

/// One key's limits, and how much of each the key has used.
#[derive(Debug)]
pub struct Quota {
    limits: KeyLimits,
    /// The bucket for `requests_per_minute`, if the key has that limit.
    request_bucket: Option<TokenBucket>,
    /// The bucket for `tokens_per_minute`, if the key has that limit.
    token_bucket: Option<TokenBucket>,
    estimates: Estimates,
    /// Moving average of the output tokens of the key's requests.
    mean_output: f64,
    /// Number of proxied requests that the gateway is answering.
    proxied_in_progress: u32,
    /// Number of calls to `/route/` that the gateway is answering. Each may become a ticket.
    route_calls_in_progress: u32,
    /// Number of requests that the processes which this one has replaced are still answering.
    in_progress_elsewhere: u32,
    /// What the successor has yet to be told, once this process has handed over.
    unreported: Option<QuotaUse>,
}

/// What one process has used of a key's limits, for the process that replaces it.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct QuotaUse {
    /// The amounts to take out of the two buckets.
    requests: f64,
    tokens: f64,
    /// The estimated tokens of the open requests, which are part of `tokens`.
    estimates: Vec<(TicketId, u32)>,
    /// The true tokens of requests that have ended, which replace any estimates.
    corrections: Vec<(TicketId, u64)>,
    /// Number of requests that the process is answering.
    pub in_progress: u32,
}

impl QuotaUse {
    pub fn is_empty(&self) -> bool {
        let has_lists = !self.estimates.is_empty() || !self.corrections.is_empty();
        self.requests == 0.0 && self.tokens == 0.0 && self.in_progress == 0 && !has_lists
    }
}

/// The tokens that were charged for each request that has not ended. They are kept in two
/// generations, so that dropping the older generation bounds the memory.
#[derive(Debug, Default)]
struct Estimates {
    newer: HashMap<TicketId, u32>,
    older: HashMap<TicketId, u32>,
}

impl Estimates {
    fn insert(&mut self, ticket: TicketId, tokens: u32) {
        if self.newer.len() >= MAX_ESTIMATES / 2 {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(ticket, tokens);
    }

    fn remove(&mut self, ticket: TicketId) -> Option<u32> {
        if let Some(tokens) = self.newer.remove(&ticket) {
            return Some(tokens);
        }
        self.older.remove(&ticket)
    }
}

impl Quota {
    pub fn new(limits: KeyLimits, now: Instant) -> Self {
        let full_bucket = |per_minute| TokenBucket::full(per_minute, now);
        Self {
            limits,
            request_bucket: limits.requests_per_minute.map(full_bucket),
            token_bucket: limits.tokens_per_minute.map(full_bucket),
            estimates: Estimates::default(),
            mean_output: 0.0,
            proxied_in_progress: 0,
            route_calls_in_progress: 0,
            in_progress_elsewhere: 0,
            unreported: None,
        }
    }

    /// Changes the limits. What the key has used of the old limits counts against the new ones.
    pub fn set_limits(&mut self, limits: KeyLimits, now: Instant) {
        for (bucket, limit) in [
            (&mut self.request_bucket, limits.requests_per_minute),
            (&mut self.token_bucket, limits.tokens_per_minute),
        ] {
            let old = bucket.take();
            *bucket = limit.map(|per_minute| TokenBucket::replacing(old, per_minute, now));
        }
        self.limits = limits;
    }

    /// Tells whether [`Self::admit`] needs the key's open tickets, which take work to count. If
    /// not, it may be given zeros.
    pub fn needs_ticket_counts(&self, proxied: bool) -> bool {
        let limits_unused_tickets = !proxied && self.limits.max_unused_tickets.is_some();
        self.limits.max_concurrent.is_some() || limits_unused_tickets
    }

    /// Returns the tokens that a request is charged until its true count is known.
    pub fn estimate(&self, request: &RequestInfo) -> u32 {
        // A ticket's `cost` is all that is known of its size, and the client has chosen it as such.
        let max_output = if request.is_proxied() {
            DEFAULT_COST.max((2.0 * self.mean_output) as u32)
        } else {
            u32::MAX
        };
        let output = request
            .cost
            .saturating_mul(request.sequences)
            .min(max_output);
        request.prompt_tokens.saturating_add(output)
    }

    /// Learns from the output of a request that has run.
    pub fn record_output(&mut self, tokens: u64) {
        self.mean_output += (tokens as f64 - self.mean_output) * MEAN_OUTPUT_STEP;
    }

    /// Returns what is left of `requests_per_minute` and of `tokens_per_minute`, where they are set.
    pub fn rates(&mut self, now: Instant) -> [Option<RateStatus>; 2] {
        [&mut self.request_bucket, &mut self.token_bucket].map(|bucket| {
            let bucket = bucket.as_mut()?;
            let limit = bucket.per_minute();
            Some(RateStatus {
                limit,
                remaining: (f64::from(limit) - bucket.used(now)) as u32,
                reset: bucket.wait_for(limit, now).unwrap_or_default(),
            })
        })
    }

    /// Admits and charges a request, or returns the first limit that it would exceed. `proxied` is
    /// `false` for a call to `/route/`, which asks for a ticket. `open` counts the key's requests
    /// on workers. After a success, call [`Self::release`] once the gateway has finished answering.
    pub fn admit(
        &mut self,
        ticket: TicketId,
        estimated_tokens: u32,
        proxied: bool,
        open: OpenRequestCounts,
        now: Instant,
    ) -> Result<(), LimitExceeded> {
        if let Some(bucket) = &mut self.request_bucket {
            check_rate("requests_per_minute", bucket, 1, now)?;
        }
        if let Some(bucket) = &mut self.token_bucket {
            check_rate("tokens_per_minute", bucket, estimated_tokens, now)?;
        }
        let concurrent = self.concurrent(open);
        check_count("max_concurrent", self.limits.max_concurrent, concurrent)?;
        if !proxied {
            let unused = self.route_calls_in_progress + open.unused_tickets;
            check_count("max_unused_tickets", self.limits.max_unused_tickets, unused)?;
        }

        *self.in_progress(proxied) += 1;
        self.charge_requests(1.0, now);
        self.charge_estimate(ticket, estimated_tokens, now);
        Ok(())
    }

    /// Returns how many more requests `max_concurrent` allows beside the `open` ones, if it is set.
    pub fn free_places(&self, open: OpenRequestCounts) -> Option<u32> {
        let max = self.limits.max_concurrent?;
        Some(max.saturating_sub(self.concurrent(open)))
    }

    fn concurrent(&self, open: OpenRequestCounts) -> u32 {
        // Proxied requests on workers are already in `proxied_in_progress`, so only tickets are
        // taken from `open`.
        let in_progress = self.proxied_in_progress + self.route_calls_in_progress;
        in_progress + self.in_progress_elsewhere + open.tickets
    }

    /// Charges a request's estimated tokens, without checking the limit.
    pub fn charge_estimate(&mut self, ticket: TicketId, estimated_tokens: u32, now: Instant) {
        if let Some(bucket) = &mut self.token_bucket {
            let charge = estimated_tokens.min(bucket.per_minute());
            bucket.add(-f64::from(charge), now);
            self.estimates.insert(ticket, charge);
        }
    }

    /// Records that the gateway has finished answering a request that [`Self::admit`] accepted.
    pub fn release(&mut self, proxied: bool) {
        *self.in_progress(proxied) -= 1;
    }

    /// Gives one request back to the `requests_per_minute` allowance, for a client that has been
    /// told to ask again.
    pub fn refund_request(&mut self, now: Instant) {
        self.charge_requests(-1.0, now);
    }

    /// Counts a call toward `requests_per_minute`, and toward no other limit.
    pub fn admit_request_only(&mut self, now: Instant) -> Result<(), LimitExceeded> {
        if let Some(bucket) = &mut self.request_bucket {
            check_rate("requests_per_minute", bucket, 1, now)?;
        }
        self.charge_requests(1.0, now);
        Ok(())
    }

    /// Replaces a request's estimated charge with the tokens that it used. A further call for the
    /// same ticket, after a retry, charges that attempt's tokens in addition.
    pub fn correct_token_charge(&mut self, ticket: TicketId, used_tokens: u64, now: Instant) {
        let charged = self.estimates.remove(ticket).unwrap_or(0);
        if let Some(bucket) = &mut self.token_bucket {
            bucket.add(f64::from(charged) - used_tokens as f64, now);
            if let Some(unreported) = &mut self.unreported
                && unreported.corrections.len() < MAX_ESTIMATES
            {
                unreported.corrections.push((ticket, used_tokens));
            }
        }
    }

    /// Returns all that the key has used, for a successor. From now on, [`Self::take_changes`]
    /// returns what it uses in addition.
    pub fn export(&mut self, now: Instant) -> QuotaUse {
        self.unreported = Some(QuotaUse::default());
        let used = |bucket: &mut Option<TokenBucket>| {
            bucket.as_mut().map_or(0.0, |bucket| bucket.used(now))
        };
        let estimates = self.estimates.older.iter().chain(&self.estimates.newer);
        QuotaUse {
            estimates: estimates
                .map(|(ticket, tokens)| (*ticket, *tokens))
                .collect(),
            requests: used(&mut self.request_bucket),
            tokens: used(&mut self.token_bucket),
            ..self.take_changes()
        }
    }

    /// Returns what the key has used since the last call, or since [`Self::export`].
    pub fn take_changes(&mut self) -> QuotaUse {
        QuotaUse {
            in_progress: self.proxied_in_progress + self.route_calls_in_progress,
            ..self
                .unreported
                .as_mut()
                .map(std::mem::take)
                .unwrap_or_default()
        }
    }

    /// Charges what the key has used in a process that this one has replaced.
    pub fn import(&mut self, used: QuotaUse, now: Instant) {
        self.charge_requests(used.requests, now);
        if let Some(bucket) = &mut self.token_bucket {
            bucket.add(-used.tokens, now);
        }
        for (ticket, tokens) in used.estimates {
            self.estimates.insert(ticket, tokens);
        }
        for (ticket, tokens) in used.corrections {
            self.correct_token_charge(ticket, tokens, now);
        }
    }

    /// Sets how many of the key's requests the replaced processes are still answering.
    pub fn set_in_progress_elsewhere(&mut self, requests: u32) {
        self.in_progress_elsewhere = requests;
    }

    fn charge_requests(&mut self, requests: f64, now: Instant) {
        if let Some(bucket) = &mut self.request_bucket {
            bucket.add(-requests, now);
        }
        if let Some(unreported) = &mut self.unreported {
            unreported.requests += requests;
        }
    }

    fn in_progress(&mut self, proxied: bool) -> &mut u32 {
        if proxied {
            &mut self.proxied_in_progress
        } else {
            &mut self.route_calls_in_progress
        }
    }
}

/// Fails if `bucket` does not have `amount` available. `limit` is the name for the error.
fn check_rate(
    limit: &'static str,
    bucket: &mut TokenBucket,
    amount: u32,
    now: Instant,
) -> Result<(), LimitExceeded> {
    match bucket.wait_for(amount, now) {
        Some(wait) => Err(LimitExceeded {
            limit,
            value: bucket.per_minute(),
            retry_after: Some(wait),
        }),
        None => Ok(()),
    }
}

/// Fails if `count` has already reached `max`. `limit` is the name for the error.
fn check_count(limit: &'static str, max: Option<u32>, count: u32) -> Result<(), LimitExceeded> {
    match max {
        Some(value) if count >= value => Err(LimitExceeded {
            limit,
            value,
            retry_after: None,
        }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    // The values of the `proxied` argument.
    const PROXIED: bool = true;
    const FOR_TICKET: bool = false;

    /// Admits a proxied request. An error holds the limit's name and the seconds until a retry.
    fn admit_proxied(
        quota: &mut Quota,
        ticket: u128,
        tokens: u32,
        now: Instant,
    ) -> Result<(), (&'static str, u64)> {
        let open = OpenRequestCounts::default();
        let result = quota.admit(TicketId(ticket), tokens, PROXIED, open, now);
        result.map_err(|exceeded| {
            let seconds = exceeded.retry_after.unwrap().as_secs_f64().round() as u64;
            (exceeded.limit, seconds)
        })
    }

    #[test]
    fn a_request_is_admitted_after_retry_after_and_not_before() {
        let now = Instant::now();
        let limits = KeyLimits {
            requests_per_minute: Some(3),
            ..KeyLimits::default()
        };
        let mut quota = Quota::new(limits, now);
        for ticket in 1..=3 {
            assert_eq!(admit_proxied(&mut quota, ticket, 1, now), Ok(()));
        }
        assert_eq!(
            admit_proxied(&mut quota, 4, 1, now),
            Err(("requests_per_minute", 20))
        );
        assert!(admit_proxied(&mut quota, 5, 1, now + Duration::from_secs(19)).is_err());
        assert!(admit_proxied(&mut quota, 6, 1, now + Duration::from_millis(20_001)).is_ok());
    }

    #[test]
    fn an_estimate_is_replaced_by_what_was_used() {
        let now = Instant::now();
        let limits = KeyLimits {
            tokens_per_minute: Some(600),
            ..KeyLimits::default()
        };
        let mut quota = Quota::new(limits, now);
        assert_eq!(
            admit_proxied(&mut quota, 1, 5000, now),
            Ok(()),
            "a request above the limit runs on a full bucket"
        );
        assert_eq!(
            admit_proxied(&mut quota, 2, 100, now),
            Err(("tokens_per_minute", 10))
        );
        quota.correct_token_charge(TicketId(1), 50, now);
        assert_eq!(admit_proxied(&mut quota, 3, 100, now), Ok(()));
        quota.correct_token_charge(TicketId(3), 950, now);
        assert_eq!(
            admit_proxied(&mut quota, 4, 100, now),
            Err(("tokens_per_minute", 50))
        );
    }

    #[test]
    fn both_flows_count_toward_concurrency_but_only_tickets_can_be_unused() {
        let now = Instant::now();
        let limits = KeyLimits {
            max_concurrent: Some(3),
            max_unused_tickets: Some(1),
            ..KeyLimits::default()
        };
        let mut quota = Quota::new(limits, now);
        let open = OpenRequestCounts {
            requests: 2,
            sequences: 2,
            tickets: 2,
            unused_tickets: 1,
        };
        let mut admit = |proxied| {
            quota
                .admit(TicketId(0), 1, proxied, open, now)
                .map_err(|exceeded| exceeded.limit)
        };
        assert_eq!(admit(FOR_TICKET), Err("max_unused_tickets"));
        assert_eq!(admit(PROXIED), Ok(()));
        assert_eq!(admit(PROXIED), Err("max_concurrent"));
        quota.release(PROXIED);
        assert!(quota.admit(TicketId(0), 1, PROXIED, open, now).is_ok());
    }
}

//! One key's limits, and what it has used of them.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::protocol::{ids::TicketId, keys::KeyLimits};

const MINUTE: f64 = 60.0;
/// Estimates that still wait for their request's end. If tickets go unused, the old ones stand as charged.
const MAX_ESTIMATES: usize = 16_384;

/// A limit that a request would pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Excess {
    /// The config key.
    pub limit: &'static str,
    pub value: u32,
    /// `None` if it depends on when the key's other requests end.
    pub retry_after: Option<Duration>,
}

#[derive(Debug)]
pub struct Quota {
    limits: KeyLimits,
    requests: Option<Bucket>,
    tokens: Option<Bucket>,
    /// Two generations, so that dropping the older one bounds them.
    estimates: [HashMap<TicketId, u32>; 2],
    /// Requests that the gateway is answering now: all proxied ones, and calls to `/route/`.
    proxied: u32,
    asking: u32,
}

/// Holds a minute's worth, and refills evenly. It may go below zero, since a request's size is known only afterwards.
#[derive(Debug)]
struct Bucket {
    per_minute: u32,
    level: f64,
    at: Instant,
}

impl Bucket {
    fn full(per_minute: u32, now: Instant) -> Self {
        Self {
            per_minute,
            level: per_minute.into(),
            at: now,
        }
    }

    fn add(&mut self, amount: f64, now: Instant) {
        let size = f64::from(self.per_minute);
        let refill = now.saturating_duration_since(self.at).as_secs_f64() * size / MINUTE;
        (self.level, self.at) = (
            ((self.level + refill).min(size) + amount).min(size),
            self.at.max(now),
        );
    }

    /// A request larger than the bucket needs it full, or it could never run.
    fn check(&mut self, limit: &'static str, amount: u32, now: Instant) -> Result<(), Excess> {
        self.add(0.0, now);
        let missing = f64::from(amount.min(self.per_minute)) - self.level;
        if missing <= 0.0 {
            return Ok(());
        }
        let retry_after =
            Duration::try_from_secs_f64(missing * MINUTE / f64::from(self.per_minute));
        Err(Excess {
            limit,
            value: self.per_minute,
            retry_after: Some(retry_after.unwrap_or(Duration::MAX)),
        })
    }
}

/// One key's open requests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct OpenRequestCounts {
    pub requests: u32,
    /// Those of them that are on a client's ticket, and those tickets that no worker has seen.
    pub tickets: u32,
    pub unused_tickets: u32,
}

impl OpenRequestCounts {
    pub fn plus(self, other: Self) -> Self {
        Self {
            requests: self.requests + other.requests,
            tickets: self.tickets + other.tickets,
            unused_tickets: self.unused_tickets + other.unused_tickets,
        }
    }
}

impl Quota {
    pub fn new(limits: KeyLimits, now: Instant) -> Self {
        let bucket = |limit: Option<u32>| limit.map(|per_minute| Bucket::full(per_minute, now));
        let (requests, tokens) = (
            bucket(limits.requests_per_minute),
            bucket(limits.tokens_per_minute),
        );
        Self {
            limits,
            requests,
            tokens,
            estimates: Default::default(),
            proxied: 0,
            asking: 0,
        }
    }

    /// What has been used of the old limits counts against the new.
    pub fn set_limits(&mut self, limits: KeyLimits, now: Instant) {
        for (bucket, limit) in [
            (&mut self.requests, limits.requests_per_minute),
            (&mut self.tokens, limits.tokens_per_minute),
        ] {
            bucket.iter_mut().for_each(|old| old.add(0.0, now));
            let used = bucket
                .as_ref()
                .map_or(0.0, |old| f64::from(old.per_minute) - old.level);
            *bucket = limit.map(|per_minute| Bucket {
                per_minute,
                level: f64::from(per_minute) - used,
                at: now,
            });
        }
        self.limits = limits;
    }

    /// Whether [`Self::enter`] looks at the tickets that are out.
    pub fn counts_tickets(&self, proxied: bool) -> bool {
        self.limits.max_concurrent.is_some() || !proxied && self.limits.max_unused_tickets.is_some()
    }

    /// Charges a request of about `tokens`, beside the tickets that the key has `out`. Pair it with [`Self::leave`].
    pub fn enter(
        &mut self,
        ticket: TicketId,
        tokens: u32,
        proxied: bool,
        out: OpenRequestCounts,
        now: Instant,
    ) -> Result<(), Excess> {
        let below = |limit, value: Option<u32>, count| match value {
            Some(value) if count >= value => Err(Excess {
                limit,
                value,
                retry_after: None,
            }),
            _ => Ok(()),
        };
        self.requests
            .iter_mut()
            .try_for_each(|bucket| bucket.check("requests_per_minute", 1, now))?;
        self.tokens
            .iter_mut()
            .try_for_each(|bucket| bucket.check("tokens_per_minute", tokens, now))?;
        below(
            "max_concurrent",
            self.limits.max_concurrent,
            self.proxied + self.asking + out.tickets,
        )?;
        below(
            "max_unused_tickets",
            self.limits.max_unused_tickets.filter(|_| !proxied),
            self.asking + out.unused_tickets,
        )?;

        *self.count(proxied) += 1;
        self.requests
            .iter_mut()
            .for_each(|bucket| bucket.add(-1.0, now));
        if let Some(bucket) = &mut self.tokens {
            let estimate = tokens.min(bucket.per_minute);
            bucket.add(-f64::from(estimate), now);
            if self.estimates[0].len() >= MAX_ESTIMATES / 2 {
                self.estimates = [HashMap::new(), std::mem::take(&mut self.estimates[0])];
            }
            self.estimates[0].insert(ticket, estimate);
        }
        Ok(())
    }

    pub fn leave(&mut self, proxied: bool) {
        *self.count(proxied) -= 1;
    }

    pub fn refund_request(&mut self, now: Instant) {
        self.requests
            .iter_mut()
            .for_each(|bucket| bucket.add(1.0, now));
    }

    /// Replaces a request's estimate with the tokens that it used. A retry's tokens come on top.
    pub fn correct(&mut self, ticket: TicketId, used: u64, now: Instant) {
        let estimate = self
            .estimates
            .iter_mut()
            .find_map(|generation| generation.remove(&ticket))
            .unwrap_or(0);
        self.tokens
            .iter_mut()
            .for_each(|bucket| bucket.add(f64::from(estimate) - used as f64, now));
    }

    fn count(&mut self, proxied: bool) -> &mut u32 {
        if proxied {
            &mut self.proxied
        } else {
            &mut self.asking
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn enter(
        quota: &mut Quota,
        ticket: u128,
        tokens: u32,
        now: Instant,
    ) -> Result<(), (&'static str, u64)> {
        let entered = quota.enter(
            TicketId(ticket),
            tokens,
            true,
            OpenRequestCounts::default(),
            now,
        );
        entered.map_err(|excess| {
            (
                excess.limit,
                excess.retry_after.unwrap().as_secs_f64().round() as u64,
            )
        })
    }

    #[test]
    fn a_request_may_come_back_exactly_when_it_was_told() {
        let now = Instant::now();
        let mut quota = Quota::new(
            KeyLimits {
                requests_per_minute: Some(3),
                ..KeyLimits::default()
            },
            now,
        );
        assert_eq!(
            [1, 2, 3, 4].map(|n| enter(&mut quota, n, 1, now)),
            [Ok(()), Ok(()), Ok(()), Err(("requests_per_minute", 20))]
        );
        assert!(enter(&mut quota, 5, 1, now + Duration::from_secs(19)).is_err());
        assert!(enter(&mut quota, 6, 1, now + Duration::from_millis(20_001)).is_ok());
    }

    #[test]
    fn an_estimate_is_replaced_by_what_was_used() {
        let now = Instant::now();
        let mut quota = Quota::new(
            KeyLimits {
                tokens_per_minute: Some(600),
                ..KeyLimits::default()
            },
            now,
        );
        assert_eq!(
            enter(&mut quota, 1, 5000, now),
            Ok(()),
            "a request above the limit runs on a full bucket"
        );
        assert_eq!(
            enter(&mut quota, 2, 100, now),
            Err(("tokens_per_minute", 10))
        );
        quota.correct(TicketId(1), 50, now);
        assert_eq!(enter(&mut quota, 3, 100, now), Ok(()));
        quota.correct(TicketId(3), 950, now);
        assert_eq!(
            enter(&mut quota, 4, 100, now),
            Err(("tokens_per_minute", 50))
        );
    }

    #[test]
    fn both_doors_count_toward_concurrency_but_only_tickets_can_be_unused() {
        let now = Instant::now();
        let limits = KeyLimits {
            max_concurrent: Some(3),
            max_unused_tickets: Some(1),
            ..KeyLimits::default()
        };
        let (mut quota, out) = (
            Quota::new(limits, now),
            OpenRequestCounts {
                requests: 2,
                tickets: 2,
                unused_tickets: 1,
            },
        );
        let mut enter = |proxied| {
            quota
                .enter(TicketId(0), 1, proxied, out, now)
                .map_err(|excess| excess.limit)
        };
        assert_eq!(
            [false, true, true].map(&mut enter),
            [Err("max_unused_tickets"), Ok(()), Err("max_concurrent")]
        );
        quota.leave(true);
        assert!(quota.enter(TicketId(0), 1, true, out, now).is_ok());
    }
}

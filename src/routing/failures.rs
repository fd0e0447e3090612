//! Counts one worker's recent failures and errors, in total and for each API key.
//!
//! A *failure* is a request that the engine broke on. An *error* is anything for which the worker
//! may be to blame, which also includes its engine's refusal and a 404.
//!
//! Any client can cause both, with a request that no engine can serve. So the errors of one key
//! steer only that key's requests. The *shared* error rate, which steers everybody's, leaves out the
//! key with the most errors, unless no other key uses the pool.
//!
//! For example, a worker's error rate is 70%. Key A's own rate there is 90% and key B's is 20%. A's
//! requests then see 90%, and those of every other key see 20%.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use crate::slots::RecentKeys;

/// The name under which trials (usher's own one-token requests) and failed connections are counted.
/// No client has a say in those, and no real key can have this name.
pub const NO_KEY: &str = "(worker)";
/// Number of failures in a row that is a *fault*: grounds for ejecting the worker from routing.
const MAX_CONSECUTIVE_FAILURES: u32 = 5;
/// Failure rate that is a fault. It catches a worker that fails often, but not often in a row.
const MAX_FAILURE_RATE: f64 = 0.5;
/// Failure rate from which a worker shows a sign of failing. It takes two recent failures.
const SIGN_OF_FAILURE_RATE: f64 = 0.1;
/// Weight of each request in the failure rate. The last twenty then make up four fifths of it.
const FAILURE_RATE_STEP: f64 = 0.08;
/// Weight of each request in the error rate. It is high, so that routing reacts before ejection.
const ERROR_RATE_STEP: f64 = 0.2;
/// Time in which the error rate halves by itself. A worker that routing avoids gets no requests
/// with which to lower it.
const ERROR_RATE_HALF_LIFE: Duration = Duration::from_secs(10);
/// A key's counts are dropped this long after its last error.
const FORGET_KEY_AFTER: Duration = Duration::from_secs(60);
/// The most keys that have counts of their own.
const MAX_KEYS: usize = 64;
/// How long a key is kept from a worker that has failed only its requests.
const AVOID_FOR: Duration = Duration::from_secs(10);
/// Time without any success after which one key's failures need no other key to confirm them.
const MAX_WAIT_FOR_OTHER_KEY: Duration = Duration::from_secs(10);
/// Number of successes by which a worker proves that it works.
const SUCCESSES_AS_PROOF: usize = 8;

/// What a finished request says about its worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    Success,
    /// An error that is no failure.
    Error,
    Failure,
}

#[derive(Debug, Clone, Copy, Default)]
struct Counts {
    consecutive_failures: u32,
    /// Moving average of the share of requests that failed. It decides on ejection.
    failure_rate: f64,
    /// Moving average of the share of requests with an error, and when it last changed. It steers
    /// routing.
    error_rate: Option<(f64, Instant)>,
}

impl Counts {
    fn record(&mut self, finding: Finding, now: Instant) {
        let current = self.error_rate(now);
        let sample = if finding == Finding::Success {
            0.0
        } else {
            1.0
        };
        self.error_rate = Some((current + (sample - current) * ERROR_RATE_STEP, now));
        match finding {
            Finding::Success => self.consecutive_failures = 0,
            Finding::Failure => {
                self.consecutive_failures = self.consecutive_failures.saturating_add(1)
            }
            Finding::Error => return,
        }
        self.failure_rate += (sample - self.failure_rate) * FAILURE_RATE_STEP;
    }

    fn error_rate(&self, now: Instant) -> f64 {
        self.error_rate.map_or(0.0, |(rate, changed_at)| {
            let age = now.saturating_duration_since(changed_at);
            rate * 0.5f64.powf(age.div_duration_f64(ERROR_RATE_HALF_LIFE))
        })
    }

    fn is_fault(&self) -> bool {
        self.consecutive_failures >= MAX_CONSECUTIVE_FAILURES
            || self.failure_rate >= MAX_FAILURE_RATE
    }

    fn shows_sign(&self) -> bool {
        self.consecutive_failures > 0 || self.failure_rate >= SIGN_OF_FAILURE_RATE
    }
}

/// The counts of a key that has had a recent error on the worker.
#[derive(Debug, Clone)]
struct KeyRecord {
    counts: Counts,
    /// When the key's latest run of failures began.
    failing_since: Instant,
    last_error_at: Instant,
    avoids_until: Option<Instant>,
}

#[derive(Debug, Clone, Default)]
pub struct Failures {
    total: Counts,
    by_key: HashMap<Arc<str>, KeyRecord>,
    /// When the latest requests succeeded, oldest first.
    successes: [Option<Instant>; SUCCESSES_AS_PROOF],
}

impl Failures {
    pub fn record(&mut self, key: &Arc<str>, finding: Finding, now: Instant) {
        self.total.record(finding, now);
        if finding == Finding::Success {
            self.successes.rotate_left(1);
            self.successes[SUCCESSES_AS_PROOF - 1] = Some(now);
            for (name, record) in &mut self.by_key {
                if name == key || **name == *NO_KEY {
                    record.counts.record(finding, now);
                }
            }
            return;
        }
        self.make_room_for(key);
        let record = self.by_key.entry(key.clone()).or_insert(KeyRecord {
            counts: Counts::default(),
            failing_since: now,
            last_error_at: now,
            avoids_until: None,
        });
        if record.counts.consecutive_failures == 0 {
            record.failing_since = now;
        }
        record.counts.record(finding, now);
        record.last_error_at = now;
    }

    /// Drops old records, and ends the times for which keys avoid the worker.
    pub fn expire(&mut self, now: Instant) {
        self.by_key.retain(|_, record| {
            record.avoids_until.take_if(|until| *until <= now);
            now.saturating_duration_since(record.last_error_at) < FORGET_KEY_AFTER
        });
    }

    /// Tells whether too many requests fail, of all keys together.
    pub fn is_fault(&self) -> bool {
        self.total.is_fault()
    }

    /// Tells whether too many of one key's requests fail.
    pub fn is_fault_for(&self, key: &str) -> bool {
        self.by_key
            .get(key)
            .is_some_and(|record| record.counts.is_fault())
    }

    /// Lists the keys whose requests have been failing, each with when its latest run began.
    pub fn failing_keys(&self) -> impl Iterator<Item = (&Arc<str>, Instant)> {
        let failing = self
            .by_key
            .iter()
            .filter(|(_, record)| record.counts.shows_sign());
        failing.map(|(key, record)| (key, record.failing_since))
    }

    /// Tells whether nothing suggests that a key's requests would fail here: neither its own, nor
    /// those of several other keys.
    pub fn seems_to_work_for(&self, key: &str) -> bool {
        let fails_own = self
            .by_key
            .get(key)
            .is_some_and(|record| record.counts.shows_sign());
        let fails_several = self.total.shows_sign() && self.failing_keys().nth(1).is_some();
        !fails_own && !fails_several
    }

    /// Tells whether [`SUCCESSES_AS_PROOF`] requests have succeeded since `time`.
    pub fn has_worked_since(&self, time: Instant) -> bool {
        self.successes[0].is_some_and(|oldest| oldest > time)
    }

    /// Tells whether a key's requests have been failing for [`MAX_WAIT_FOR_OTHER_KEY`], and no
    /// request of any key has succeeded in that time.
    pub fn has_served_nobody_while_failing(&self, key: &str, now: Instant) -> bool {
        let is_old = |at| now.saturating_duration_since(at) >= MAX_WAIT_FOR_OTHER_KEY;
        let record = self.by_key.get(key);
        record.is_some_and(|record| is_old(record.failing_since))
            && self.successes[SUCCESSES_AS_PROOF - 1].is_none_or(is_old)
    }

    /// Keeps a key that has failed here from the worker for a while.
    pub fn avoid(&mut self, key: &str, now: Instant) {
        if let Some(record) = self.by_key.get_mut(key) {
            record.avoids_until = Some(now + AVOID_FOR);
        }
    }

    pub fn is_avoided_by(&self, key: &str) -> bool {
        self.by_key
            .get(key)
            .is_some_and(|record| record.avoids_until.is_some())
    }

    /// Returns the share of one key's recent requests that ended in an error, from 0 to 1. The
    /// share also fades with time.
    pub fn error_rate_of(&self, key: &str, now: Instant) -> f64 {
        self.by_key
            .get(key)
            .map_or(0.0, |record| record.counts.error_rate(now))
    }

    /// Returns the error rate that steers every key's requests: the sum of the keys' rates without the
    /// worst key's, but no more than the total rate. It is the total rate if the worst key is the only
    /// one of `pool_keys`, which are those that use the pool.
    pub fn shared_error_rate(&self, pool_keys: &RecentKeys, now: Instant) -> f64 {
        let rates = || {
            self.by_key
                .iter()
                .map(|(key, record)| (key, record.counts.error_rate(now)))
        };
        let total = self.total.error_rate(now);
        let of_clients = rates().filter(|(key, _)| ***key != *NO_KEY);
        match of_clients.max_by(|left, right| left.1.total_cmp(&right.1)) {
            Some((worst, _)) if pool_keys.has_other_than(worst, now) => {
                let others = rates().filter(|(key, _)| *key != worst);
                total.min(others.fold(0.0, |sum, (_, rate)| sum + rate))
            }
            Some(_) => total,
            None => self.error_rate_of(NO_KEY, now),
        }
    }

    /// Drops the record with the oldest error, if a new key would be one too many.
    fn make_room_for(&mut self, key: &str) {
        if self.by_key.len() < MAX_KEYS || self.by_key.contains_key(key) {
            return;
        }
        let oldest = self
            .by_key
            .iter()
            .min_by_key(|(_, record)| record.last_error_at);
        if let Some(oldest) = oldest.map(|(key, _)| key.clone()) {
            self.by_key.remove(&oldest);
        }
    }
}

//! Remembers the requests of the Python SDK of Vast serverless from one call to `/route/` to the
//! next.
//!
//! The first answer gives a request an index, and the SDK sends that index each time that it polls
//! for a worker or retries after a failure. That lets the gateway free the request's last ticket
//! and avoid the workers that failed it. The SDK retries a refused connection with no pause, so the
//! gateway also spaces out its answers: 200 ms apart, doubling with each ticket up to 1.6 s.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    limits::FairIndex,
    protocol::ids::{TicketId, WorkerId},
};

/// Bounds on the memory that clients can take: how many requests are remembered, and for how long.
/// The key that has the most loses its oldest ones.
const MAX_REQUESTS: usize = 100_000;
const MAX_RETENTION: Duration = Duration::from_secs(600);
/// The first and the longest gap between two answers to one request.
const FIRST_GAP: Duration = Duration::from_millis(200);
const MAX_GAP: Duration = Duration::from_millis(1600);
/// How many of the workers that failed a request are remembered.
const MAX_FAILED_WORKERS: usize = 4;

/// The SDK's requests by their index.
#[derive(Debug)]
pub struct RequestIndexes {
    last_index: u64,
    /// Of each key, the request whose last call is oldest comes first.
    requests: FairIndex<u64, SdkRequest>,
}

#[derive(Debug)]
struct SdkRequest {
    endpoint: Arc<str>,
    expires_at: Instant,
    /// The earliest time for the next answer.
    next_answer_at: Instant,
    /// The least time between two answers, which doubles after each ticket that has failed.
    gap: Duration,
    last_answer: Option<Answer>,
    /// The workers whose tickets the SDK has given up on, the latest first.
    failed_workers: Vec<WorkerId>,
}

/// What a call to `/route/` got.
#[derive(Debug, PartialEq)]
pub enum Answer {
    /// The SDK was told to wait. Under this id, the scaler counts the caller as still waiting.
    Wait(TicketId),
    /// The SDK was given this ticket for this worker.
    Ticket(WorkerId, TicketId),
}

/// What is known of a request when a call for it begins.
#[derive(Debug, Default, PartialEq)]
pub struct CallHistory {
    /// The index to answer with: the one that the call named, or a new one.
    pub index: u64,
    /// How long to wait before answering this call.
    pub delay: Duration,
    /// What the request's previous call got.
    pub last_answer: Option<Answer>,
    /// The workers that have failed the request, the latest first.
    pub failed_workers: Vec<WorkerId>,
}

impl RequestIndexes {
    /// Makes an empty table whose indexes start above `last_index`.
    pub fn new(last_index: u64) -> Self {
        Self {
            last_index,
            requests: FairIndex::new(MAX_REQUESTS),
        }
    }

    /// Looks up the request that a call names, and remembers it for `retention` more, up to
    /// [`MAX_RETENTION`].
    ///
    /// An index that is unknown, has expired or belongs to another key or endpoint starts a new
    /// request.
    pub fn begin_call(
        &mut self,
        index: u64,
        key: &Arc<str>,
        endpoint: &Arc<str>,
        retention: Duration,
        now: Instant,
    ) -> CallHistory {
        self.requests
            .drop_oldest_while(key, |oldest| oldest.expires_at <= now);
        let expires_at = now + retention.min(MAX_RETENTION);
        let is_known = self
            .requests
            .get(key, &index)
            .is_some_and(|request| request.endpoint == *endpoint && now < request.expires_at);
        if is_known && let Some(request) = self.requests.refresh(key, &index) {
            request.expires_at = expires_at;
            return request.begin_repeated_call(index, now);
        }

        self.last_index += 1;
        let request = SdkRequest {
            endpoint: endpoint.clone(),
            expires_at,
            next_answer_at: now + FIRST_GAP,
            gap: FIRST_GAP,
            last_answer: None,
            failed_workers: Vec::new(),
        };
        self.requests.insert(key.clone(), self.last_index, request);
        CallHistory {
            index: self.last_index,
            ..CallHistory::default()
        }
    }

    /// Returns the endpoint at which one of a key's requests has been handled so far.
    pub fn endpoint_of(&self, index: u64, key: &str) -> Option<Arc<str>> {
        Some(self.requests.get(key, &index)?.endpoint.clone())
    }

    /// Records what the current call of a request has got.
    pub fn record_answer(&mut self, index: u64, key: &str, answer: Answer) {
        if let Some(request) = self.requests.refresh(key, &index) {
            request.last_answer = Some(answer);
        }
    }
}

impl SdkRequest {
    fn begin_repeated_call(&mut self, index: u64, now: Instant) -> CallHistory {
        let last_answer = self.last_answer.take();
        if let Some(Answer::Ticket(worker, _)) = &last_answer {
            // The SDK asks again after a ticket only if that ticket's worker has failed it.
            self.failed_workers.retain(|failed| failed != worker);
            self.failed_workers.insert(0, worker.clone());
            self.failed_workers.truncate(MAX_FAILED_WORKERS);
            self.gap = (2 * self.gap).min(MAX_GAP);
        }
        let delay = self
            .next_answer_at
            .saturating_duration_since(now)
            .min(MAX_GAP);
        self.next_answer_at = now + delay + self.gap;
        CallHistory {
            index,
            delay,
            last_answer,
            failed_workers: self.failed_workers.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn a_ticket() -> Answer {
        Answer::Ticket(WorkerId::sanitized("worker"), TicketId(0))
    }

    #[test]
    fn an_index_belongs_to_its_key_and_endpoint_until_it_expires() {
        let mut indexes = RequestIndexes::new(40);
        let now = Instant::now();
        // Returns the call's index, and whether its request was known.
        let mut call = |index, key: &str, endpoint: &str, at| {
            let history = indexes.begin_call(index, &key.into(), &endpoint.into(), MINUTE, at);
            indexes.record_answer(history.index, key, a_ticket());
            (history.index, history.last_answer.is_some())
        };
        assert_eq!(call(0, "a", "chat", now), (41, false));
        assert_eq!(call(41, "b", "chat", now), (42, false));
        assert_eq!(call(41, "a", "other", now), (43, false));
        assert_eq!(call(41, "a", "chat", now + MINUTE / 2), (41, true));
        assert_eq!(call(41, "a", "chat", now + 2 * MINUTE), (44, false));
    }

    #[test]
    fn one_keys_flood_does_not_push_out_anothers_request() {
        let mut indexes = RequestIndexes::new(0);
        let now = Instant::now();
        let [quiet, busy, endpoint] = ["quiet", "busy", "chat"].map(Arc::from);
        indexes.begin_call(0, &quiet, &endpoint, MINUTE, now);
        for _ in 0..2 * MAX_REQUESTS {
            indexes.begin_call(0, &busy, &endpoint, MINUTE, now);
        }
        assert!(indexes.requests.entry_count() <= MAX_REQUESTS);
        assert_eq!(indexes.endpoint_of(1, &quiet), Some(endpoint));
    }

    #[test]
    fn a_caller_that_retries_at_once_is_slowed_and_one_that_backs_off_is_not() {
        let mut indexes = RequestIndexes::new(0);
        let mut now = Instant::now();
        let name = Arc::from("a");
        let mut delays_ms = Vec::new();
        for callers_pause_ms in [0, 0, 0, 0, 0, 0, 2000] {
            now += Duration::from_millis(callers_pause_ms);
            let delay = indexes.begin_call(1, &name, &name, MINUTE, now).delay;
            indexes.record_answer(1, &name, a_ticket());
            now += delay;
            delays_ms.push(delay.as_millis());
        }
        assert_eq!(delays_ms, [0, 200, 400, 800, 1600, 1600, 0]);
    }
}

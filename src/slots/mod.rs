//! A worker's own record of its requests (the journal): which of them run, which wait for a slot,
//! and which have finished.
//!
//! The journal holds the worker to its slots, unless they are unknown or only estimated. It also
//! times each request, and detects a hung engine. Its snapshots go into the worker's reports, from
//! which each gateway builds its own account of the worker's load.
//!
//! Nothing here reads a clock or touches a socket. The time is always an argument, so the same code
//! runs in a sidecar, in a gateway for an engine that has no sidecar, and in the simulator.

mod abandoned;
mod entry;
mod estimator;
mod finished;
mod full_engine;
mod hang;
mod loaded_models;
mod recent_keys;
mod refusal_limit;
mod share;
mod timing;
mod unit_pace;

use std::{cell::OnceCell, time::Instant};

use foldhash::HashMap;

pub use self::{
    entry::{JournalEntry, RequestEnd},
    estimator::SlotEstimator,
    finished::Subscriber,
    hang::{DEFAULT_STALL_TIMEOUT, Hang},
    loaded_models::{LoadedModels, MAX_LOAD_TIME},
    recent_keys::RecentKeys,
    share::{Loan, SlotShare},
};
use self::{
    finished::FinishedLog,
    hang::TokenProgress,
    refusal_limit::RefusalLimit,
    timing::{Occupancy, Prefills, TrackedRequest},
    unit_pace::UnitPace,
};
use crate::{
    limits::queue::{FairQueue, QueueParams},
    protocol::{
        control::{FinishedRequest, MAX_OPEN_REQUESTS, Measurement, OpenRequest, Outcome},
        ids::TicketId,
    },
    request::RequestKind,
    speed::{Source, SpeedLearner},
};

/// What became of a request that was given to [`Journal::admit`].
#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    /// The request has a slot, and may be sent to the engine.
    Running,
    /// The request is queued until [`Journal::start_next`] returns its waker.
    Waiting,
    /// The slots and the queue are full, so the request has been recorded as refused.
    Full,
}

/// The open and finished requests of one worker. `W` is a waker: whatever the caller needs in order
/// to resume a request that waited for a slot.
#[derive(Debug)]
pub struct Journal<W> {
    /// Most requests that may run at once, as the engine or its settings state it.
    stated_slots: u32,
    refusal_limit: RefusalLimit,
    /// The part of the slots that this process may use. It is all of them, except in a handover.
    pub share: SlotShare,
    /// Most requests that may wait for a slot.
    max_waiting: u32,
    /// The requests that are running or waiting.
    open: HashMap<TicketId, TrackedRequest>,
    waiting: FairQueue<(TicketId, W)>,
    occupancy: Occupancy,
    prefills: Prefills,
    speed: SpeedLearner,
    unit_pace: UnitPace,
    progress: TokenProgress,
    finished: FinishedLog,
    /// The keys of clients' latest requests.
    recent_keys: RecentKeys,
}

impl<W> Journal<W> {
    /// Creates an empty journal, with no limit on slots until [`Self::set_slots`] sets one.
    pub fn new(max_waiting: u32, now: Instant) -> Self {
        Self {
            stated_slots: MAX_OPEN_REQUESTS,
            refusal_limit: RefusalLimit::default(),
            share: SlotShare::ALL,
            max_waiting,
            open: HashMap::default(),
            waiting: FairQueue::default(),
            occupancy: Occupancy::new(now),
            prefills: Prefills::default(),
            speed: SpeedLearner::default(),
            unit_pace: UnitPace::default(),
            progress: TokenProgress::new(now),
            finished: FinishedLog::default(),
            recent_keys: RecentKeys::default(),
        }
    }

    /// Sets how many requests may run at once. With `None` (unknown), requests do not wait here,
    /// and are refused only beyond [`MAX_OPEN_REQUESTS`].
    pub fn set_slots(&mut self, slots: Option<u32>) {
        self.stated_slots = slots.unwrap_or(MAX_OPEN_REQUESTS).max(1);
        self.progress.set_slots(slots);
    }

    /// Forgets the engine's speed and the limit that its refusals have set, because it may have been
    /// restarted with another model or other settings.
    pub fn forget_engine(&mut self) {
        self.refusal_limit = RefusalLimit::default();
        self.speed = SpeedLearner::default();
        self.unit_pace = UnitPace::default();
        self.progress.forget_prefill_rate();
    }

    pub fn max_waiting(&self) -> u32 {
        self.max_waiting
    }

    /// Returns the number of requests that are running or waiting.
    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    /// Returns the number of requests that have a slot.
    pub fn running(&self) -> u32 {
        self.occupancy.running()
    }

    /// Gives a request a slot, queues it, or records it as refused.
    pub fn admit(&mut self, entry: JournalEntry, waker: W, now: Instant) -> Admission {
        let max_open = self
            .slots()
            .saturating_add(self.max_waiting)
            .min(MAX_OPEN_REQUESTS);
        if self.open.len() >= max_open as usize {
            self.record_unadmitted(entry, Outcome::Refused);
            return Admission::Full;
        }
        let ticket = entry.ticket;
        if self.running() < self.usable_slots() && self.waiting.is_empty() {
            self.open
                .insert(ticket, TrackedRequest::new(entry, None, now));
            self.start(ticket, now);
            return Admission::Running;
        }
        // With the arrival time as the deadline, each key's requests are served in order of
        // arrival, unless so many of its clients hang up that the queue turns to newest first.
        let params = QueueParams {
            key: entry.key.clone(),
            priority: 0,
            lane: 0,
            deadline: now,
            tokens: entry
                .prompt_tokens
                .saturating_add(entry.total_output_tokens()),
            bytes: 0,
        };
        let handle = self.waiting.push(params, (ticket, waker));
        self.open
            .insert(ticket, TrackedRequest::new(entry, Some(handle), now));
        Admission::Waiting
    }

    /// Records a request that has ended without a slot, so that the gateway stops counting it in
    /// the worker's load.
    pub fn record_unadmitted(&mut self, entry: JournalEntry, end: impl Into<RequestEnd>) {
        self.finished
            .push(entry, end.into(), Measurement::default());
    }

    /// Gives a free slot to the next waiting request, and returns that request's waker. After
    /// anything that may free a slot, call this until it returns `None`.
    pub fn start_next(&mut self, now: Instant) -> Option<W> {
        if self.running() >= self.usable_slots() {
            return None;
        }
        let running_sequences = OnceCell::new();
        let sequences_of = |key: &str| {
            let by_key = running_sequences.get_or_init(|| running_sequences_by_key(&self.open));
            by_key.get(key).copied().unwrap_or(0)
        };
        let (ticket, waker) = self.waiting.pop(sequences_of)?;
        drop(running_sequences);
        self.start(ticket, now);
        Some(waker)
    }

    /// Records that a stream has made `tokens_so_far` output tokens in total. Returns whether they
    /// were its first. For any request, the call also shows that the engine has not hung.
    pub fn record_progress(&mut self, ticket: TicketId, tokens_so_far: u32, now: Instant) -> bool {
        self.record_engine_output(now);
        let Some(open) = self.open.get_mut(&ticket) else {
            return false;
        };
        if !open.entry.streamed || tokens_so_far <= open.tokens_so_far {
            return false;
        }
        let is_first = open.tokens_so_far == 0;
        // Until its first output, a request's last step is its start.
        let last_step_at = open.last_step_at;
        open.record_output(tokens_so_far, &mut self.prefills, now);
        if is_first {
            self.observe_concurrency(last_step_at);
        }
        is_first
    }

    /// Closes a request, frees its slot and, if it completed, learns the engine's speed from it.
    /// `counts` gives its token counts, to which the unseen output of a cancelled request is added.
    /// Returns those counts with the timings, or `None` if the request was not open.
    pub fn finish(
        &mut self,
        ticket: TicketId,
        end: RequestEnd,
        counts: Measurement,
        now: Instant,
    ) -> Option<Measurement> {
        let request = self.open.remove(&ticket)?;
        if let Some(handle) = &request.queue_handle {
            if end.outcome == Outcome::Cancelled {
                self.waiting.abandon(handle);
            } else {
                self.waiting.remove(handle);
            }
        }
        if end.outcome == Outcome::Completed {
            self.refusal_limit.raise_if_reached(self.running(), now);
        }
        if request.entry.kind() == RequestKind::Client {
            self.recent_keys.record(&request.entry.key, now);
        }
        let mut measurement = request.finish(counts, &mut self.occupancy, &mut self.prefills, now);
        if let Some(started_at) = request.started_at() {
            self.update_liveness(end.outcome, &measurement, started_at, now);
            if end.outcome == Outcome::Cancelled {
                self.waiting.record_cancelled(&request.entry.key);
            }
            if request.entry.units > 0 {
                self.unit_pace
                    .finish(&request.entry, end.outcome, &mut measurement);
            } else if end.outcome == Outcome::Cancelled {
                self.estimate_unseen_output(&request.entry, &mut measurement, started_at, now);
            } else if end.outcome == Outcome::Completed {
                let cached_tokens = measurement.cached_tokens.unwrap_or(0);
                let source = Source {
                    key: &request.entry.key,
                    pool_speed: None,
                };
                self.speed
                    .learn_from(source, &measurement, cached_tokens, now);
            }
        }
        self.finished.push(request.entry, end, measurement);
        Some(measurement)
    }

    /// Adds a gateway for which finished requests are kept until it acknowledges them.
    pub fn subscribe(&mut self) -> Subscriber {
        self.finished.subscribe()
    }

    pub fn unsubscribe(&mut self, subscriber: Subscriber) {
        self.finished.unsubscribe(subscriber);
    }

    /// Records that a gateway has received the finished requests up to and including `number`.
    pub fn acknowledge(&mut self, subscriber: Subscriber, number: u64) {
        self.finished.acknowledge(subscriber, number);
    }

    /// Returns the content of a report: the open requests, and the finished requests that this
    /// gateway has not acknowledged. Open benchmark requests, by which a worker measures its own
    /// speed, are left out, because they give way to real requests and so are not load.
    pub fn snapshot(
        &self,
        subscriber: Subscriber,
        now: Instant,
    ) -> (Vec<OpenRequest>, Vec<FinishedRequest>) {
        let open = self
            .open
            .values()
            .filter(|open| open.entry.kind() != RequestKind::Benchmark)
            .map(|open| open.remaining_work(self.speed.measured(), now))
            .collect();
        (open, self.finished.unacknowledged(subscriber))
    }

    /// Returns the most requests that this process may run at once.
    pub fn usable_slots(&self) -> u32 {
        self.share.of(self.slots())
    }

    /// Returns the most requests that the engine may run at once.
    pub fn slots(&self) -> u32 {
        self.stated_slots
            .min(self.refusal_limit().unwrap_or(u32::MAX))
    }

    /// Gives an open request a slot.
    fn start(&mut self, ticket: TicketId, now: Instant) {
        if let Some(open) = self.open.get_mut(&ticket) {
            let speed = self.speed.measured();
            open.start(&mut self.occupancy, &mut self.prefills, speed, now);
        }
    }
}

fn running_sequences_by_key(open: &HashMap<TicketId, TrackedRequest>) -> HashMap<&str, u32> {
    let mut by_key = HashMap::<&str, u32>::default();
    for request in open.values().filter(|open| open.started_at().is_some()) {
        let sequences = by_key.entry(&request.entry.key).or_default();
        *sequences = sequences.saturating_add(request.entry.sequences);
    }
    by_key
}

#[cfg(test)]
mod tests;

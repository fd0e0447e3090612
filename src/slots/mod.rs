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
mod estimator;
mod finished;
mod hang;
mod loaded_models;
mod recent_keys;
mod refusal_limit;
mod share;
mod timing;

use std::{cell::OnceCell, sync::Arc, time::Instant};

use foldhash::HashMap;

pub use self::{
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
};
use crate::{
    limits::queue::{FairQueue, QueueParams},
    protocol::{
        control::{FinishedRequest, MAX_OPEN_REQUESTS, Measurement, OpenRequest, Outcome},
        ids::TicketId,
    },
    request::{RequestInfo, RequestKind},
    speed::{Source, SpeedLearner},
};

/// No engine refuses a prompt of up to this many tokens for its size.
const SHORT_PROMPT_TOKENS: u32 = 1024;

/// What the journal needs to know about a request in order to admit it.
#[derive(Debug, Clone)]
pub struct JournalEntry {
    pub ticket: TicketId,
    /// Name of the API key that the request counts against.
    pub key: Arc<str>,
    /// Id of the gateway that records the request's usage. See [`RequestInfo::issuer`].
    pub issuer: Arc<str>,
    /// Estimated length of the prompt, in tokens.
    pub prompt_tokens: u32,
    /// Most output tokens that the request is expected to make.
    pub output_tokens: u32,
    /// Whether the engine enforces `output_tokens` as a limit. Otherwise it is only a guess.
    pub has_output_limit: bool,
    /// Whether the engine sends the output as it is made. An unstreamed request shows no progress.
    pub streamed: bool,
    /// Whether a stream may be silent while the engine generates, as during a tool call.
    pub may_hold_output: bool,
    /// Number of sequences that the engine generates, each with up to `output_tokens`.
    pub sequences: u32,
    /// Whether the request's own content may make it slow, as a grammar or an image can.
    pub is_unusual: bool,
    /// Whether the request came through a gateway's proxy, and not on a client's ticket.
    pub proxied: bool,
}

impl JournalEntry {
    /// Describes a request whose body has not been parsed yet. Its output is taken to be its cost:
    /// the most output tokens that the gateway expects of it.
    pub fn of(info: &RequestInfo) -> Self {
        Self {
            ticket: info.ticket,
            key: info.key.clone(),
            issuer: info.issuer.clone(),
            prompt_tokens: 0,
            output_tokens: info.cost,
            has_output_limit: false,
            streamed: false,
            may_hold_output: false,
            sequences: 1,
            is_unusual: false,
            proxied: info.is_proxied(),
        }
    }

    /// Tells whether silence on this request means that the engine is not generating for it.
    fn shows_progress(&self) -> bool {
        self.streamed && !self.may_hold_output
    }

    /// Returns the most output tokens that all of the request's sequences are expected to make.
    fn total_output_tokens(&self) -> u32 {
        self.output_tokens.saturating_mul(self.sequences)
    }

    fn kind(&self) -> RequestKind {
        RequestKind::of_issuer(&self.issuer)
    }
}

/// How a request ended.
#[derive(Debug)]
pub struct RequestEnd {
    pub outcome: Outcome,
    /// What went wrong, if the worker may be at fault.
    pub error: Option<Arc<str>>,
    /// The id under which the engine may have stored the response.
    pub response_id: Option<Box<str>>,
}

impl From<Outcome> for RequestEnd {
    fn from(outcome: Outcome) -> Self {
        Self {
            outcome,
            error: None,
            response_id: None,
        }
    }
}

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

    /// Lowers the slots to what the engine is running, because it has refused this request as full.
    /// Call this before the request is finished.
    ///
    /// The refusal of an unusually large request changes nothing, since smaller ones may still fit.
    /// Nor does one while a request has several sequences, since the engine then counts more
    /// requests than the journal does. While other keys use the worker, it also takes the refusal of
    /// a second key. Otherwise one client could lower the slots for all.
    pub fn record_refusal(&mut self, ticket: TicketId, now: Instant) {
        let Some(refused) = self.open.get(&ticket).map(|request| &request.entry) else {
            return;
        };
        let running = || self.running_requests().map(|(request, _)| &request.entry);
        let others = running().filter(|other| other.ticket != ticket);
        let Some(longest_prompt) = others.map(|other| other.prompt_tokens).max() else {
            return;
        };
        let usual_prompt = longest_prompt.saturating_mul(2).max(SHORT_PROMPT_TOKENS);
        let engine_counts_more = running().any(|entry| entry.sequences > 1);
        if engine_counts_more || refused.prompt_tokens > usual_prompt {
            return;
        }
        let accepted = self.running().saturating_sub(1);
        if self.is_shared_with(&refused.key, now) {
            self.refusal_limit
                .lower_if_confirmed(&refused.key, accepted, now);
        } else {
            self.refusal_limit.lower_to(accepted, now);
        }
    }

    /// Returns how many of the sequences in the engine's own queue may be there because of one key's
    /// unusual requests, and not for lack of room. An engine counts a request as waiting while it
    /// compiles its grammar, for example. It is 0 if no other key uses the worker.
    pub fn waiting_due_to_unusual_requests(&self, now: Instant) -> u32 {
        let mut by_key: HashMap<&str, u32> = HashMap::default();
        for (request, _) in self.running_requests() {
            if request.may_start_late() {
                let count = by_key.entry(&request.entry.key).or_default();
                *count = count.saturating_add(request.entry.sequences);
            }
        }
        let most = by_key.into_iter().max_by_key(|&(_, count)| count);
        most.filter(|(key, _)| self.is_shared_with(key, now))
            .map_or(0, |(_, count)| count)
    }

    /// Tells whether any key but this one has an open request, or has just had one.
    fn is_shared_with(&self, key: &str, now: Instant) -> bool {
        let is_of_other_key =
            |entry: &JournalEntry| entry.kind() == RequestKind::Client && *entry.key != *key;
        self.recent_keys.has_other_than(key, now)
            || self.open.values().any(|open| is_of_other_key(&open.entry))
    }

    /// Raises the limit that refusals have set, if that is due. Call this every few seconds.
    /// Returns whether the limit has changed.
    pub fn raise_refusal_limit(&mut self, now: Instant) -> bool {
        let before = self.refusal_limit();
        self.refusal_limit.raise_if_reached(self.running(), now);
        self.refusal_limit() != before
    }

    /// Returns the limit that the engine's refusals have set, if there have been any.
    pub fn refusal_limit(&self) -> Option<u32> {
        self.refusal_limit.get()
    }

    /// Forgets that limit and the engine's speed, because it may have been restarted with another
    /// model or other settings.
    pub fn forget_engine(&mut self) {
        self.refusal_limit = RefusalLimit::default();
        self.speed = SpeedLearner::default();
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
    pub fn record_unadmitted(&mut self, entry: JournalEntry, outcome: Outcome) {
        self.finished
            .push(entry, outcome.into(), Measurement::default());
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

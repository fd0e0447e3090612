//! One endpoint's pool of workers, and the decisions about which request runs on which of them.
//!
//! [`Pool`] is the entry point. Its methods are spread over the files by subject:
//!
//! - This file: adding and removing workers, their reports, and the passing of time.
//! - [`queueing`]: a request's way in, from asking for a slot until it gets one. [`waiting`] and
//!   [`overbook`] hold the rules for passing up a free slot and for queueing at a full worker.
//! - [`pick`]: the choice of a worker. It uses the [`ledger`] of each worker's open work and the
//!   [`prefix_cache`] to make a [`forecast`] for each candidate, which the [`policy`] turns into a
//!   rank. [`ranking`] keeps the workers in that order.
//! - [`distance`]: sending requests ahead to a far worker, so that its slots stay full.
//! - [`catalog`]: which workers have the model and the context length that a request [`needs`], and
//!   which of them have shown that they [lack](lacks) its route. [`models`] tells the gateway.
//! - [`ejection`]: keeping requests from a worker in which its circuit [`breaker`] has found a
//!   fault.
//! - [`ticket_use`]: keeping unused tickets from holding slots and buying workers.
//! - [`departure`]: how a worker leaves after a reload has removed it.
//! - [`comparisons`] and [`sampling`]: the evidence by which a new definition of workers is judged.
//!
//! To *reserve* a request on a worker is to count it in that worker's load until a report shows it.
//! A *pick* is one choice of a worker for a request.
//!
//! Nothing here reads a clock or touches a socket. The time is always an argument, so the same code
//! runs in the simulator's virtual time.

mod averages;
mod breaker;
mod catalog;
mod comparisons;
mod departure;
mod distance;
mod ejection;
mod failures;
mod forecast;
mod health;
mod key_counts;
mod lacks;
mod ledger;
mod models;
mod needs;
mod overbook;
mod pick;
mod policy;
mod prefix_cache;
mod queueing;
mod ranking;
mod reported;
mod sampling;
mod slot_request;
mod slowdown;
mod snapshot;
mod ticket_use;
mod track_record;
mod waiting;
mod worker;

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use foldhash::HashMap;

use self::{
    averages::PoolAverages,
    catalog::{Absence, Catalog},
    comparisons::Comparisons,
    key_counts::{Change, CountsByKey},
    lacks::ServedByPool,
    needs::Abilities,
    policy::Rank,
    prefix_cache::PrefixCache,
    slot_request::Waiter,
    ticket_use::TicketUse,
    worker::Worker,
};
pub use self::{
    health::Health,
    needs::Needs,
    slot_request::{Assignment, Refusal, SlotRequest},
    track_record::TrackRecord,
    worker::WorkerSpec,
};
use crate::{
    config::SchedulingConfig,
    limits::{OpenRequestCounts, queue::FairQueue},
    protocol::{
        control::{FinishedRequest, Outcome, Report},
        ids::{TicketId, WorkerId},
        status::{Condition, EngineInfo, WorkerState, WorkerStatus},
    },
    request::RequestKind,
    slots::RecentKeys,
    speed::Speed,
};

/// Interval at which [`Pool::tick`] has to be called.
pub const TICK: Duration = Duration::from_millis(100);

/// Time past the report timeout after which a silent sidecar is removed. If it was only cut off, it
/// joins again.
const REMOVE_SILENT_AFTER: Duration = Duration::from_secs(60);

/// Time by which each worker puts off the next update of the pool's averages. An update visits
/// every worker while the pool is locked, so a larger pool is updated less often.
const UPDATE_DELAY_PER_WORKER: Duration = Duration::from_micros(100);

/// The pool's view of one worker, which the worker gets in reply to its report.
#[derive(Debug)]
pub struct WorkerFeedback {
    /// The worker's state as this gateway sees it.
    pub condition: Condition,
    /// Number of the last finished request that the pool has received from the worker.
    pub acknowledged: u64,
    /// Number of requests that are reserved on the worker and have not been in its reports yet.
    pub reserved: u32,
    /// Whether the worker should now send its engine a trial: a one-token request that readmits an
    /// ejected worker, or tests a new definition.
    pub wants_trial: bool,
    /// Whether this gateway's scaler is draining the worker.
    pub retired: bool,
    /// Whether an operator has drained the worker at this gateway.
    pub drained: bool,
    /// The digest of the list of models that the pool has for the worker.
    pub models_digest: u64,
}

/// An event about a sidecar that has stopped reporting.
#[derive(Debug, PartialEq, Eq)]
pub enum SidecarSilence {
    /// The sidecar has just passed the report timeout, and gets no more requests.
    Began(WorkerId),
    /// The sidecar has been silent for so long that the caller should remove it. This event repeats
    /// at every tick until then.
    LastedTooLong(WorkerId),
}

/// One endpoint's workers and waiting requests. `W` is a waker: whatever the caller needs in order
/// to resume a request that waited.
#[derive(Debug)]
pub struct Pool<W> {
    settings: SchedulingConfig,
    averages: PoolAverages,
    workers: HashMap<WorkerId, Worker>,
    /// The workers that can take another request, into a slot or into their own queue. They are
    /// ranked for the pool's mean request, best first.
    ranking: BTreeMap<Rank, WorkerId>,
    /// The same workers, by what they can serve.
    catalog: Catalog,
    served: ServedByPool,
    /// The time at which each recent reservation expires, in the order in which they were made.
    expiries: VecDeque<ReservationExpiry>,
    queue: FairQueue<Waiter<W>>,
    prefix_cache: PrefixCache,
    /// What is recorded for the scaler's rollouts.
    comparisons: Comparisons,
    /// Each key's open requests, summed over all workers.
    counts_by_key: CountsByKey,
    /// The keys of the latest requests, at this gateway or another.
    recent_keys: RecentKeys,
    ticket_use: TicketUse,
    /// The slots of all ready workers, at the last update of the averages.
    ready_slots: u32,
    /// Number of ejections since the pool was created.
    ejections: u64,
    /// An idle worker whose speed is unknown or out of date, to be given a request soon so that it
    /// is measured (exploration).
    worker_to_explore: Option<WorkerId>,
    /// When the averages and `worker_to_explore` are next updated.
    next_update_at: Option<Instant>,
    /// A counter that rises with each pick and each added worker.
    pick_number: u64,
    /// The value of `pick_number` when a request last went to `worker_to_explore`.
    last_exploration: u64,
    /// Whether a reload has removed the pool's endpoint, so that no worker can join any more.
    is_endpoint_removed: bool,
}

/// The time at which a reservation is dropped, unless a report has shown its request by then.
#[derive(Debug)]
struct ReservationExpiry {
    at: Instant,
    worker: WorkerId,
    ticket: TicketId,
}

impl<W> Pool<W> {
    pub fn new(settings: SchedulingConfig) -> Self {
        Self {
            settings,
            averages: PoolAverages::new(settings.latency_target),
            workers: HashMap::default(),
            ranking: BTreeMap::new(),
            catalog: Catalog::default(),
            served: ServedByPool::default(),
            expiries: VecDeque::new(),
            queue: FairQueue::default(),
            prefix_cache: PrefixCache::default(),
            comparisons: Comparisons::default(),
            counts_by_key: CountsByKey::default(),
            recent_keys: RecentKeys::default(),
            ticket_use: TicketUse::default(),
            ready_slots: 0,
            ejections: 0,
            worker_to_explore: None,
            next_update_at: None,
            pick_number: 0,
            last_exploration: 0,
            is_endpoint_removed: false,
        }
    }

    /// Applies new settings. The pool keeps what it has learned, and waiting requests keep their
    /// deadlines.
    pub fn configure(&mut self, settings: SchedulingConfig) {
        self.settings = settings;
        self.averages.latency_target = settings.latency_target;
        let ids: Vec<WorkerId> = self.workers.keys().cloned().collect();
        for id in &ids {
            self.rerank(id);
        }
    }

    /// Adds a worker, in place of any with the same id. It gets requests once it reports as ready
    /// and, if it has a sidecar, the gateway has reached the sidecar.
    pub fn add(&mut self, spec: WorkerSpec, now: Instant) {
        self.remove(&spec.id);
        self.pick_number += 1;
        let class = self.catalog.join(Abilities::default());
        let worker = Worker::new(spec, class, self.pick_number, now);
        self.workers.insert(worker.spec.id.clone(), worker);
    }

    /// Removes a worker, along with the record of its open requests and cached prompts.
    pub fn remove(&mut self, id: &WorkerId) {
        self.set_rank(id, None);
        let Some(worker) = self.workers.remove(id) else {
            return;
        };
        self.catalog.leave(worker.class, Absence::WorkerLeft);
        self.counts_by_key
            .merge(Change::Subtract, worker.ledger.counts_by_key());
        self.prefix_cache.forget(id);
    }

    pub fn prefix_cache(&self) -> &PrefixCache {
        &self.prefix_cache
    }

    /// Forgets a key's oldest prompts until it has at most `keep` blocks in the prefix cache.
    pub fn cut_prefix_cache(&mut self, key: &str, keep: usize) {
        self.prefix_cache.cut(key, keep);
    }

    /// Applies a worker's report, and returns the finished requests that no earlier report had.
    /// Those requests may show a fault that ejects the worker.
    pub fn apply_report<'r>(
        &mut self,
        id: &WorkerId,
        report: &'r Report,
        now: Instant,
    ) -> &'r [FinishedRequest] {
        self.record_used_tickets(id, report);
        let Some(worker) = self.workers.get_mut(id) else {
            return &[];
        };
        let applied = worker.apply_report(
            report,
            &mut self.prefix_cache,
            &mut self.averages,
            &mut self.counts_by_key,
            now,
        );
        let is_measured = worker.record.speed.measured().is_some();
        for finished in applied.newly_finished {
            if let Some(launch) = &worker.spec.launch {
                self.comparisons.record(launch, finished, now);
            }
            if finished.outcome == Outcome::Cancelled {
                self.queue.record_cancelled(&finished.key);
            }
            if RequestKind::of_issuer(&finished.issuer) == RequestKind::Client {
                self.recent_keys.record(&finished.key, now);
                worker.route_history.record(id, finished, &mut self.served);
            }
        }
        worker.route_history.update_flags(id, &self.served, now);
        worker.update_penalties(&self.recent_keys, now);
        self.reclassify(id);
        if let Some(fault) = &applied.fault {
            self.consider_ejecting(id, fault, now);
        }
        self.rerank(id);
        // The first measurement replaces a guess that may be off tenfold, so the averages cannot
        // wait for the next tick.
        if is_measured && self.averages.speed == Speed::ASSUMED {
            self.update_averages();
        }
        applied.newly_finished
    }

    /// Records the result of the gateway's call to a sidecar's advertised URL.
    pub fn record_reachability(&mut self, id: &WorkerId, result: Result<(), String>) {
        let Some(worker) = self.workers.get_mut(id) else {
            return;
        };
        let reachability = &mut worker.reachability;
        match result {
            // An engine may take minutes to start, but a sidecar listens before it joins. So a
            // sidecar that has never been reached is unhealthy, and not merely starting.
            Err(reason) if !reachability.condition().is_ready() => {
                reachability.mark_unhealthy(reason)
            }
            result => reachability.observe(result),
        }
        self.rerank(id);
    }

    /// Records that a worker has a tunnel, or why it has none. That is certain, unlike the result of
    /// a single call, so it takes effect at once.
    pub fn record_tunnel(&mut self, id: &WorkerId, state: Result<(), String>) {
        if let Some(worker) = self.workers.get_mut(id) {
            match state {
                Ok(()) => worker.reachability.mark_ready(),
                Err(reason) => worker.reachability.mark_unhealthy(reason),
            }
        }
        self.rerank(id);
    }

    /// Drains a worker for an operator, so that it only finishes its open requests, or undoes that.
    pub fn set_drained(&mut self, id: &WorkerId, drained: bool) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.drained = drained;
        }
        self.rerank(id);
    }

    /// Returns a worker's price, in dollars per hour.
    pub fn price_of(&self, id: &WorkerId) -> Option<f64> {
        Some(self.workers.get(id)?.spec.price)
    }

    /// Changes a worker's price, in dollars per hour.
    pub fn set_price(&mut self, id: &WorkerId, price: f64) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.spec.price = price;
        }
        self.rerank(id);
    }

    /// Drains a worker for the scaler, so that it only finishes its open requests, or undoes that.
    pub fn set_retired(&mut self, id: &WorkerId, retired: bool) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.retired = retired;
        }
        self.rerank(id);
    }

    /// Drops the reservation of a request that will never reach its worker.
    pub fn release_reservation(&mut self, id: &WorkerId, ticket: TicketId) {
        let Some(worker) = self.workers.get_mut(id) else {
            return;
        };
        if let Some(key) = worker.ledger.holder_of(ticket) {
            self.ticket_use.record_lapse(key);
        }
        worker.ledger.release(ticket, &mut self.counts_by_key);
        self.rerank(id);
    }

    /// Drops expired reservations, readmits ejected workers if no worker is ready, updates the
    /// averages, and returns the events about silent sidecars. Call it once every [`TICK`].
    pub fn tick(&mut self, now: Instant) -> Vec<SidecarSilence> {
        while let Some(expired) = self.expiries.pop_front_if(|expiry| expiry.at <= now) {
            self.release_reservation(&expired.worker, expired.ticket);
        }
        let silences = self.check_for_silence(now);
        self.readmit_if_none_is_ready(now);
        self.catalog.tick(now);
        self.comparisons.tick(now);
        self.ticket_use.tick(&self.counts_by_key, now);
        if self.next_update_at.is_none_or(|due| now >= due) {
            self.next_update_at = Some(now + UPDATE_DELAY_PER_WORKER * self.workers.len() as u32);
            self.update_averages();
            self.choose_worker_to_explore(now);
        }
        silences
    }

    /// Returns what a worker is to be told in reply to its report.
    pub fn feedback_for(&self, id: &WorkerId, now: Instant) -> Option<WorkerFeedback> {
        let worker = self.workers.get(id)?;
        let is_compared = |launch| worker.is_ready() && self.comparisons.wants_trial(launch, now);
        let wants_trial = (worker.is_ready_unless_ejected()
            && worker.record.breaker.wants_trial(now))
            || worker.spec.launch.as_ref().is_some_and(is_compared);
        Some(WorkerFeedback {
            condition: worker.condition(),
            acknowledged: worker.ledger.acknowledged(),
            reserved: worker.ledger.reservation_count(),
            wants_trial,
            retired: worker.retired,
            drained: worker.drained,
            models_digest: worker.models().digest(),
        })
    }

    /// Returns the time since a worker's last report, or since it was added if it has sent none.
    pub fn time_since_report(&self, id: &WorkerId, now: Instant) -> Option<Duration> {
        let worker = self.workers.get(id)?;
        Some(now.saturating_duration_since(worker.last_report_at))
    }

    /// Counts a key's open requests on all workers, including those that other gateways sent.
    /// Requests in the gateway's queue do not count.
    pub fn open_requests_of(&self, key: &str) -> OpenRequestCounts {
        self.counts_by_key.get(key)
    }

    /// Returns the number of ejections since the pool was created.
    pub fn ejections(&self) -> u64 {
        self.ejections
    }

    /// Tells whether a worker other than the `excluded` ones has a free slot.
    pub fn has_free_worker_except(&self, excluded: &[WorkerId]) -> bool {
        self.ranking
            .range(..Rank::FIRST_FULL)
            .any(|(_, id)| !excluded.contains(id))
    }

    pub fn has_ready_worker(&self) -> bool {
        // Every ranked worker is ready, so the search is rarely needed.
        !self.ranking.is_empty() || self.workers.values().any(Worker::is_ready)
    }

    /// Tells whether a worker is in the pool, and is not being drained.
    pub fn is_staying(&self, id: &WorkerId) -> bool {
        let worker = self.workers.get(id);
        worker.is_some_and(|worker| worker.condition().state != WorkerState::Draining)
    }

    /// Lists what the workers have reported of their engines, in no particular order.
    pub fn engines(&self) -> impl Iterator<Item = &EngineInfo> {
        self.workers
            .values()
            .filter_map(Worker::engine)
            .map(|engine| &**engine)
    }

    /// Returns the number of requests that wait at the gateway.
    pub fn queue_depth(&self) -> usize {
        self.queue.len()
    }

    pub fn status(&self, id: &WorkerId) -> Option<WorkerStatus> {
        self.workers.get(id).map(Worker::status)
    }

    /// Returns the status of every worker, in no particular order.
    pub fn statuses(&self) -> Vec<WorkerStatus> {
        self.workers.values().map(Worker::status).collect()
    }

    /// Takes the sidecars whose reports are overdue out of the ranking, and returns the events.
    fn check_for_silence(&mut self, now: Instant) -> Vec<SidecarSilence> {
        let mut silences = Vec::new();
        for worker in self.workers.values_mut() {
            if !worker.spec.has_sidecar {
                continue;
            }
            let since_report = now.saturating_duration_since(worker.last_report_at);
            let Some(overdue) = since_report.checked_sub(self.settings.report_timeout) else {
                continue;
            };
            if !worker.silent {
                worker.silent = true;
                silences.push(SidecarSilence::Began(worker.spec.id.clone()));
            } else if overdue >= REMOVE_SILENT_AFTER {
                silences.push(SidecarSilence::LastedTooLong(worker.spec.id.clone()));
            }
        }
        for silence in &silences {
            if let SidecarSilence::Began(id) = silence {
                self.set_rank(id, None);
            }
        }
        silences
    }
}

#[cfg(test)]
mod tests;

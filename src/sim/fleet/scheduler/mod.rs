//! usher's own routing code as a [`Router`] of the simulated fleet.
//!
//! It joins the gateway's [`Pool`], which queues requests and picks workers, to one [`Journal`] for
//! each engine, which is a worker's own record of its requests. The pool learns only what it would
//! in production: each engine's slots, and then what the workers' reports say, as late as they
//! come. Every request is streamed through the proxy, under one API key.

mod spill;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

pub(super) use self::spill::Spillover;
use super::{
    fallbacks::{Fallbacks, RequestTokens},
    request::Request,
    simulation::{Dispatch, Router},
};
use crate::{
    config::{EngineSettings, SchedulingConfig},
    limits::QueueHandle,
    protocol::{
        control::{Measurement, Outcome, REPORT_INTERVAL, Report, report_gap},
        ids::{LaunchId, TicketId, WorkerId},
        route::DEFAULT_COST,
        status::EngineInfo,
    },
    request::{Flow, RequestInfo},
    routing::{Pool, SlotRequest, TICK, WorkerSpec},
    sim::model::TokenEvent,
    slots::{Admission, Journal, JournalEntry, Subscriber},
};

/// The least time that a change at a worker takes to reach the gateway in a report.
const REPORT_LATENCY: Duration = Duration::from_millis(1);

/// Whether engines tell how many of a request's prompt tokens they had cached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheReporting {
    /// The count of cached tokens reaches the gateway with each finished request.
    Reported,
    /// The gateway gets no count of cached tokens.
    Hidden,
}

/// A gateway's pool and its workers' journals, in virtual time.
pub struct Scheduler {
    /// The `Instant` that stands for virtual time zero. Its value decides nothing.
    epoch: Instant,
    settings: SchedulingConfig,
    cache_reporting: CacheReporting,
    /// The gateway's side. Its queue holds request ids.
    pub(super) pool: Pool<usize>,
    /// The workers' side, by the engine's index. A removed worker leaves `None`.
    workers: Vec<Option<Worker>>,
    engine_by_worker: HashMap<WorkerId, usize>,
    /// The journal entry of each request that has not finished or failed, by the request's id.
    open_requests: HashMap<usize, JournalEntry>,
    /// The deadlines of queued requests, earliest first. A deadline stays here after its request
    /// has left the queue.
    queue_deadlines: VecDeque<QueueDeadline>,
    /// Requests that have a slot, and that the simulation has yet to poll for.
    dispatches: VecDeque<Dispatch>,
    /// Ids of the requests that were refused, or whose worker was removed under them.
    failed_requests: Vec<usize>,
    pub(super) spillover: Spillover,
    /// The time of each worker's next report, with its engine's index.
    report_schedule: BTreeSet<(Duration, usize)>,
    /// When the pool is next told that time has passed.
    next_tick: Duration,
}

/// What a sidecar keeps for one engine.
struct Worker {
    id: WorkerId,
    slots: u32,
    /// The worker's record of its requests. It holds a waiting request by the request's id.
    journal: Journal<usize>,
    /// The gateway's subscription to the journal.
    subscriber: Subscriber,
    reports_sent: u64,
    /// The earliest time at which the worker may report again.
    report_allowed_at: Duration,
    /// When the worker will report next, as in `report_schedule`.
    report_due_at: Duration,
}

/// When a queued request will have waited for `max_queue_time`.
struct QueueDeadline {
    at: Duration,
    queue_position: QueueHandle,
    request_id: usize,
}

impl Scheduler {
    /// Makes a scheduler with the default settings, and one worker for each item of `slots`.
    pub fn new(slots: impl IntoIterator<Item = u32>, cache_reporting: CacheReporting) -> Self {
        let mut scheduler = Self::empty(SchedulingConfig::default(), cache_reporting);
        for (index, slots) in slots.into_iter().enumerate() {
            let id = WorkerId::sanitized(&format!("w{index}"));
            let price = 0.0;
            let launch = None;
            scheduler.add_worker(id, slots, price, launch, Duration::ZERO);
        }
        scheduler
    }

    /// Makes a scheduler that has no workers yet.
    pub(super) fn empty(settings: SchedulingConfig, cache_reporting: CacheReporting) -> Self {
        Self {
            epoch: Instant::now(),
            settings,
            cache_reporting,
            pool: Pool::new(settings),
            workers: Vec::new(),
            engine_by_worker: HashMap::new(),
            open_requests: HashMap::new(),
            queue_deadlines: VecDeque::new(),
            dispatches: VecDeque::new(),
            failed_requests: Vec::new(),
            spillover: Spillover::new(Fallbacks::none()),
            report_schedule: BTreeSet::new(),
            next_tick: Duration::ZERO,
        }
    }

    /// Converts a virtual time to the `Instant` that production code expects.
    pub(super) fn instant(&self, now: Duration) -> Instant {
        self.epoch + now
    }

    /// Adds a worker, whose engine has the next free index. The worker reports at once. `price` is
    /// in dollars per hour, and `launch` is the worker's id at the scaler, if the scaler ordered
    /// it.
    pub(super) fn add_worker(
        &mut self,
        id: WorkerId,
        slots: u32,
        price: f64,
        launch: Option<LaunchId>,
        now: Duration,
    ) {
        let spec = WorkerSpec {
            id: id.clone(),
            // Nothing connects to a simulated worker, so any address will do.
            url: SocketAddr::from(([0; 4], 0)).into(),
            price,
            // A worker with a sidecar would need health calls, which are not simulated, to be
            // ready.
            has_sidecar: false,
            relayed: true,
            launch,
            gpus: Default::default(),
        };
        self.pool.add(spec, self.epoch + now);

        let mut journal = Journal::new(EngineSettings::DEFAULT_MAX_WAITING, self.epoch + now);
        journal.set_slots(Some(slots));
        let subscriber = journal.subscribe();
        let engine = self.workers.len();
        self.engine_by_worker.insert(id.clone(), engine);
        self.report_schedule.insert((now, engine));
        self.workers.push(Some(Worker {
            id,
            slots,
            journal,
            subscriber,
            reports_sent: 0,
            report_allowed_at: now,
            report_due_at: now,
        }));
    }

    /// Removes a worker, if it is in the pool, and fails its open requests.
    pub(super) fn remove_worker(&mut self, id: &WorkerId) {
        let Some(engine) = self.engine_by_worker.remove(id) else {
            return;
        };
        let Some(worker) = self.workers[engine].take() else {
            return;
        };
        self.pool.remove(id);
        self.report_schedule.remove(&(worker.report_due_at, engine));
        let due = self.epoch + worker.report_due_at;
        let (open, _finished) = worker.journal.snapshot(worker.subscriber, due);
        for request in &open {
            self.fail(request.ticket.0 as usize);
        }
    }

    /// Returns the ids of the requests that were refused or cut off since the last call.
    pub(super) fn take_failed_requests(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.failed_requests)
    }

    fn fail(&mut self, request_id: usize) {
        self.open_requests.remove(&request_id);
        self.failed_requests.push(request_id);
    }

    /// Gives a request to the worker that the pool has picked. The worker runs, holds or refuses
    /// it.
    fn send_to_worker(&mut self, request_id: usize, worker_id: &WorkerId, now: Duration) {
        self.spillover.forget(request_id);
        if let Some(&engine) = self.engine_by_worker.get(worker_id)
            && let Some(entry) = self.open_requests.get(&request_id)
            && let Some(worker) = &mut self.workers[engine]
        {
            match worker
                .journal
                .admit(entry.clone(), request_id, self.epoch + now)
            {
                Admission::Running => self.dispatches.push_back(Dispatch { request_id, engine }),
                Admission::Waiting => {}
                Admission::Full => self.fail(request_id),
            }
            self.report_soon(engine, now);
        }
    }

    /// Sends queued requests to workers, for as long as the pool finds room for them.
    fn serve_queue(&mut self, now: Duration) {
        while let Some((request_id, assignment)) = self.pool.dispatch(self.epoch + now) {
            self.send_to_worker(request_id, &assignment.worker.id, now);
        }
    }

    fn next_report_time(&self) -> Duration {
        self.report_schedule
            .first()
            .map_or(Duration::MAX, |&(due, _)| due)
    }

    /// Moves a worker's next report as early as its rate limit allows, because its journal has
    /// changed.
    fn report_soon(&mut self, engine: usize, now: Duration) {
        let Some(worker) = &mut self.workers[engine] else {
            return;
        };
        let earliest = worker.report_allowed_at.max(now + REPORT_LATENCY);
        self.report_schedule.remove(&(worker.report_due_at, engine));
        worker.report_due_at = worker.report_due_at.min(earliest);
        self.report_schedule.insert((worker.report_due_at, engine));
    }

    /// Gives the pool every report that is due, and schedules each worker's next report.
    fn deliver_reports(&mut self, now: Duration) {
        while self.next_report_time() <= now
            && let Some((_, engine)) = self.report_schedule.pop_first()
            && let Some(worker) = &mut self.workers[engine]
        {
            let (open, finished) = worker.journal.snapshot(worker.subscriber, self.epoch + now);
            worker.reports_sent += 1;
            worker.report_allowed_at = now + report_gap(open.len());
            worker.report_due_at = now + REPORT_INTERVAL;
            self.report_schedule.insert((worker.report_due_at, engine));

            let engine_info = EngineInfo {
                slots: Some(worker.slots),
                ..EngineInfo::default()
            };
            let max_waiting = worker.journal.max_waiting();
            let report = Report::new(
                worker.reports_sent,
                Some(engine_info),
                max_waiting,
                (open, finished),
            );
            let newly_finished = self
                .pool
                .apply_report(&worker.id, &report, self.epoch + now);
            if let Some(last) = newly_finished.last() {
                worker.journal.acknowledge(worker.subscriber, last.number);
            }
        }
    }

    /// Tells the pool that time has passed. Each request that has waited too long then gets a free
    /// slot or is refused.
    fn tick(&mut self, now: Duration) {
        self.next_tick = now + TICK;
        self.pool.tick(self.epoch + now);
        while let Some(deadline) = self
            .queue_deadlines
            .pop_front_if(|deadline| deadline.at <= now)
        {
            // Overbooking would put the request into a full worker's own queue. The gateway does
            // that only for tickets, and every request here is proxied.
            let overbook = false;
            match self
                .pool
                .end_wait(&deadline.queue_position, overbook, self.epoch + now)
            {
                Some(Ok(assignment)) => {
                    self.send_to_worker(deadline.request_id, &assignment.worker.id, now);
                }
                Some(Err(_refusal)) => self.spill_or_fail(deadline.request_id, now),
                // The request has left the queue already.
                None => {}
            }
        }
    }
}

impl Router for Scheduler {
    fn on_arrival(&mut self, request_id: usize, request: &Request, now: Duration) {
        self.deliver_reports(now);

        let ticket = TicketId(request_id as u128);
        let key = Arc::<str>::from("app");
        // A request's cost is the output tokens that are expected of it.
        let cost = request.max_tokens.unwrap_or(DEFAULT_COST);
        let entry = JournalEntry {
            ticket,
            issuer: key.clone(),
            key: key.clone(),
            prompt_tokens: request.prompt_tokens(),
            output_tokens: cost,
            has_output_limit: request.max_tokens.is_some(),
            streamed: true,
            may_hold_output: false,
            sequences: 1,
            is_unusual: false,
            proxied: true,
            units: 0,
            is_for_service: false,
            asked: None,
        };
        self.open_requests.insert(request_id, entry);

        let info = RequestInfo {
            prompt_tokens: request.prompt_tokens(),
            prefix: request.prefix.clone(),
            ..RequestInfo::new(ticket, Arc::clone(&key), key, Flow::Proxy, cost)
        };
        let max_wait = self.settings.max_queue_time;
        let slot_request = SlotRequest::new(info, self.epoch + now, max_wait);
        if let Some(assignment) = self.pool.try_assign(&slot_request, self.epoch + now) {
            self.send_to_worker(request_id, &assignment.worker.id, now);
            return;
        }

        let size = RequestTokens::of(request);
        if self.spill_if_rejected(request_id, &slot_request, size, now) {
            return;
        }
        let (queue_position, shed) = self.pool.enqueue(slot_request, request_id);
        self.spillover.watch(request_id, &queue_position, size, now);
        for shed_request_id in shed {
            self.spill_or_fail(shed_request_id, now);
        }
        self.queue_deadlines.push_back(QueueDeadline {
            at: now + max_wait,
            queue_position,
            request_id,
        });
        self.serve_queue(now);
    }

    fn on_token(&mut self, engine: usize, token: TokenEvent, now: Duration) {
        let Some(Worker { journal, .. }) = &mut self.workers[engine] else {
            return;
        };
        let ticket = TicketId(token.job_id.into());
        let instant = self.epoch + now;
        let was_first = journal.record_progress(ticket, token.output_tokens, instant);
        if token.is_last
            && let Some(entry) = self.open_requests.remove(&(token.job_id as usize))
        {
            let cached_tokens = match self.cache_reporting {
                CacheReporting::Reported => Some(token.cached_tokens),
                CacheReporting::Hidden => None,
            };
            let counts = Measurement {
                prompt_tokens: entry.prompt_tokens,
                cached_tokens,
                output_tokens: token.output_tokens,
                ..Measurement::default()
            };
            journal.finish(ticket, Outcome::Completed.into(), counts, instant);
            while let Some(request_id) = journal.start_next(instant) {
                self.dispatches.push_back(Dispatch { request_id, engine });
            }
        }
        if was_first || token.is_last {
            self.report_soon(engine, now);
        }
    }

    fn poll_dispatch(&mut self, now: Duration) -> Option<Dispatch> {
        if self.next_report_time().min(self.next_tick) <= now {
            self.deliver_reports(now);
            if self.next_tick <= now {
                self.tick(now);
            }
            self.serve_queue(now);
        }
        self.spill_due_requests(now);
        self.dispatches.pop_front()
    }

    fn next_wakeup(&self) -> Option<Duration> {
        // Without open requests there is nothing to wake for, which lets the simulation end.
        if self.open_requests.is_empty() {
            return None;
        }
        let next_spill = self.spillover.next_due();
        Some(self.next_report_time().min(self.next_tick).min(next_spill))
    }
}

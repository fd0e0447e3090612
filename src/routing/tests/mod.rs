//! Tests of a pool together with its workers' journals (their own records of their requests), on a
//! stepped clock. This file holds the fixture that they share. A request's *cost* is the most
//! output tokens that it is expected to make.

mod comparisons;
mod distance;
mod health;
mod isolation;
mod ledger;
mod models;
mod picking;
mod waiting;

use super::*;
use crate::{
    protocol::{control::Measurement, models::ModelList, policy::Policy, status::EngineInfo},
    request::{Flow, RequestInfo, prefix::Prefix},
    slots::{Journal, JournalEntry, Subscriber},
};

/// Number of requests that each test worker reports that it will queue beyond its slots.
const MAX_WAITING: u32 = 1000;

/// A stand-in for a sidecar: a real journal with no engine behind it.
struct TestSidecar {
    id: WorkerId,
    /// The slots that the sidecar reports. The journal is not given them, so it never queues, and
    /// every admitted request runs at once.
    slots: Option<u32>,
    journal: Journal<()>,
    gateway: Subscriber,
    report_count: u64,
    /// The reported number of requests that reached the engine without going through usher.
    foreign_requests: u32,
    /// The engine's models. The first by name answers under the endpoint's name.
    models: ModelList,
    round_trip_ms: u32,
}

impl TestSidecar {
    fn next_report(&mut self, now: Instant) -> Report {
        self.report_count += 1;
        let requests = self.journal.snapshot(self.gateway, now);
        let usual_model = self.models.iter().next();
        let engine = EngineInfo {
            model: usual_model.map(|model| model.name.to_string()),
            max_model_len: usual_model.and_then(|model| model.max_model_len),
            slots: self.slots,
            ..EngineInfo::default()
        };
        Report {
            foreign: self.foreign_requests,
            round_trip_ms: self.round_trip_ms,
            models: Some(self.models.clone()),
            ..Report::new(self.report_count, Some(engine), MAX_WAITING, requests)
        }
    }
}

/// A request that has been assigned to a worker.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Routed {
    /// The worker's index in [`TestPool::sidecars`].
    worker: usize,
    ticket: TicketId,
}

/// A pool, its sidecars and a clock. A queued request's waker is a name that the test gives it.
struct TestPool {
    pool: Pool<&'static str>,
    sidecars: Vec<TestSidecar>,
    now: Instant,
    ticket_count: u128,
}

/// Returns the index of an assignment's worker in [`TestPool::sidecars`], from its id (`w0003`).
fn worker_index(assignment: &Assignment) -> usize {
    assignment.worker.id.as_str()[1..].parse().unwrap()
}

impl TestPool {
    /// Creates a pool with one ready worker for each of the `prices`. Each reports `slots` slots.
    /// `None` means unknown, for which the pool applies only its cap on any worker's open requests.
    fn new(policy: Policy, slots: Option<u32>, prices: &[f64]) -> Self {
        let settings = SchedulingConfig {
            policy,
            ..SchedulingConfig::default()
        };
        let mut test = Self {
            pool: Pool::new(settings),
            sidecars: Vec::new(),
            now: Instant::now(),
            ticket_count: 0,
        };
        for &price in prices {
            test.add_worker(slots, price);
        }
        // The first reports let the pool compute its averages, and the second rank the workers by
        // them.
        test.advance(0.0);
        test.advance(0.0);
        test
    }

    fn add_worker(&mut self, slots: Option<u32>, price: f64) {
        let id: WorkerId = format!("w{:04}", self.sidecars.len()).parse().unwrap();
        let spec = WorkerSpec {
            id: id.clone(),
            url: "http://worker".parse().unwrap(),
            price,
            has_sidecar: true,
            relayed: false,
            launch: None,
            gpus: Default::default(),
        };
        self.pool.add(spec, self.now);
        self.pool.record_reachability(&id, Ok(()));
        let mut journal = Journal::new(MAX_WAITING, self.now);
        let gateway = journal.subscribe();
        self.sidecars.push(TestSidecar {
            id,
            slots,
            journal,
            gateway,
            report_count: 0,
            foreign_requests: 0,
            models: ModelList::default(),
            round_trip_ms: 0,
        });
    }

    /// Moves the clock on, has every sidecar report, and ticks the pool.
    fn advance(&mut self, seconds: f64) {
        self.now += Duration::from_secs_f64(seconds);
        for worker in 0..self.sidecars.len() {
            let sidecar = &mut self.sidecars[worker];
            let report = sidecar.next_report(self.now);
            self.pool.apply_report(&sidecar.id, &report, self.now);
            self.acknowledge(worker);
        }
        self.pool.tick(self.now);
    }

    /// Tells a worker which of its finished requests the pool has received.
    fn acknowledge(&mut self, worker: usize) {
        let sidecar = &mut self.sidecars[worker];
        let feedback = self.pool.feedback_for(&sidecar.id, self.now).unwrap();
        sidecar
            .journal
            .acknowledge(sidecar.gateway, feedback.acknowledged);
    }

    fn set_drained(&mut self, worker: usize, drained: bool) {
        self.pool.set_drained(&self.sidecars[worker].id, drained);
    }

    fn release(&mut self, request: Routed) {
        self.pool
            .release_reservation(&self.sidecars[request.worker].id, request.ticket);
    }

    fn new_ticket(&mut self) -> TicketId {
        self.ticket_count += 1;
        TicketId(self.ticket_count)
    }

    /// Returns a new request for a ticket, with which its client would call the worker itself.
    fn request(&mut self, key: &str, cost: u32) -> SlotRequest {
        let ticket = self.new_ticket();
        let info = RequestInfo::new(ticket, key.into(), "gateway".into(), Flow::Ticket, cost);
        SlotRequest::new(info, self.now, self.pool.settings.max_queue_time)
    }

    /// Returns a new proxied request, whose prompt of 3,000 tokens is the same for the same `name`.
    fn request_with_prefix(&mut self, name: &str) -> SlotRequest {
        let mut request = self.request("app", 100);
        request.info.flow = Flow::Proxy;
        request.info.prompt_tokens = 3000;
        request.info.prefix = Prefix::named(&request.info.key, name, 3000);
        request
    }

    fn try_assign(&mut self, request: &SlotRequest) -> Option<Routed> {
        let assignment = self.pool.try_assign(request, self.now)?;
        Some(Routed {
            worker: worker_index(&assignment),
            ticket: request.info.ticket,
        })
    }

    /// Asks for a ticket with this cost, without queueing.
    fn route(&mut self, cost: u32) -> Option<Routed> {
        let request = self.request("app", cost);
        self.try_assign(&request)
    }

    /// Starts a request on its worker, unstreamed and with this output limit.
    fn start(&mut self, request: Routed, output_limit: u32) {
        self.admit(request.worker, journal_entry(request.ticket, output_limit));
    }

    fn admit(&mut self, worker: usize, entry: JournalEntry) {
        self.sidecars[worker].journal.admit(entry, (), self.now);
    }

    fn finish(&mut self, request: Routed, outcome: Outcome, output_tokens: u32) {
        let counts = Measurement {
            output_tokens,
            ..Measurement::default()
        };
        let journal = &mut self.sidecars[request.worker].journal;
        journal.finish(request.ticket, outcome.into(), counts, self.now);
    }

    /// Routes a request for 100 tokens and runs it to its end, which takes `seconds_by_worker` on
    /// each worker. Returns the worker that it ran on.
    fn route_and_run(&mut self, seconds_by_worker: &[f64]) -> usize {
        let request = self.route(100).unwrap();
        self.start(request, 100);
        self.advance(seconds_by_worker[request.worker]);
        self.finish(request, Outcome::Completed, 100);
        self.advance(0.0);
        request.worker
    }

    /// Routes many requests with no report in between, and returns each worker's open requests.
    fn burst(&mut self, requests: usize, cost: u32) -> Vec<u32> {
        for _ in 0..requests {
            assert!(self.route(cost).is_some());
        }
        self.loads()
    }

    /// Returns the workers' statuses, in the order of [`Self::sidecars`].
    fn statuses(&self) -> Vec<WorkerStatus> {
        let mut statuses = self.pool.statuses();
        statuses.sort_by(|left, right| left.id.cmp(&right.id));
        statuses
    }

    /// Returns each worker's open requests as the pool counts them, unused tickets included.
    fn loads(&self) -> Vec<u32> {
        self.statuses()
            .iter()
            .map(|status| status.in_flight)
            .collect()
    }
}

/// Describes an unstreamed request on a client's ticket.
fn journal_entry(ticket: TicketId, output_limit: u32) -> JournalEntry {
    JournalEntry {
        ticket,
        may_hold_output: false,
        sequences: 1,
        is_unusual: false,
        units: 0,
        is_for_service: false,
        asked: None,
        key: "app".into(),
        issuer: "gateway".into(),
        prompt_tokens: 0,
        output_tokens: output_limit,
        has_output_limit: true,
        streamed: false,
        proxied: false,
    }
}

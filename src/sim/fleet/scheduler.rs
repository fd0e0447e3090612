//! The production pool and its workers' journals, as a router in virtual time.
//!
//! It learns only what a gateway would: each engine's slots, and then what the reports say, as late as they come.

use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{Output, Request, Router};
use crate::{
    config::Scheduling,
    pool::{Admission, Demand, Entry, Journal, Place, Pool, Subscriber, WorkerKind, WorkerSpec},
    wire::{
        control::{Measure, Outcome, REPORT_INTERVAL, Report, report_gap},
        ids::{TicketId, WorkerId},
        route::DEFAULT_COST,
        status::{Condition, EngineFacts},
    },
};

const TICK: Duration = Duration::from_millis(100);

/// usher's own scheduler, with its default settings.
pub struct Scheduler {
    /// Virtual time counts from here.
    epoch: Instant,
    settings: Scheduling,
    pool: Pool<usize>,
    sidecars: Vec<Sidecar>,
    index_of: HashMap<WorkerId, usize>,
    /// Until they finish or are refused.
    open: HashMap<usize, Entry>,
    deadlines: VecDeque<(Duration, Place, usize)>,
    to_send: VecDeque<(usize, usize)>,
    next_tick: Duration,
    next_report: Duration,
    reports_usage: bool,
}

struct Sidecar {
    id: WorkerId,
    slots: u32,
    journal: Journal<usize>,
    gateway: Subscriber,
    reports: u64,
    /// The earliest that it may report again, and when it will.
    rested: Duration,
    due: Duration,
}

impl Scheduler {
    /// For engines with these slots. Without `reports_usage`, they do not say what they had cached.
    pub fn new(slots: impl IntoIterator<Item = u32>, reports_usage: bool) -> Self {
        let (epoch, settings, zero) = (Instant::now(), Scheduling::default(), Duration::ZERO);
        let (mut pool, mut sidecars) = (Pool::new(settings), Vec::new());
        for (index, slots) in slots.into_iter().enumerate() {
            let (id, url) = (WorkerId::lossy(&format!("w{index}")), SocketAddr::from(([0; 4], 0)).into());
            pool.add(WorkerSpec { id: id.clone(), url, price: 0.0, kind: WorkerKind::Bare }, epoch);
            let mut journal = Journal::new(256, epoch);
            journal.set_slots(Some(slots));
            sidecars.push(Sidecar {
                id,
                slots,
                gateway: journal.subscribe(),
                journal,
                reports: 0,
                rested: zero,
                due: zero,
            });
        }
        Self {
            index_of: sidecars.iter().enumerate().map(|(index, sidecar)| (sidecar.id.clone(), index)).collect(),
            open: HashMap::new(),
            deadlines: VecDeque::new(),
            to_send: VecDeque::new(),
            next_tick: zero,
            next_report: zero,
            epoch,
            settings,
            pool,
            sidecars,
            reports_usage,
        }
    }

    fn hand_over(&mut self, request: usize, worker: &WorkerId, now: Duration) -> Option<()> {
        let (engine, entry) = (*self.index_of.get(worker)?, self.open.get(&request)?.clone());
        if self.sidecars[engine].journal.admit(entry, request, self.epoch + now) == Admission::Running {
            self.to_send.push_back((request, engine));
        }
        self.call_for_report(engine, now);
        Some(())
    }

    fn call_for_report(&mut self, engine: usize, now: Duration) {
        let sidecar = &mut self.sidecars[engine];
        sidecar.due = sidecar.due.min(sidecar.rested.max(now + Duration::from_millis(1)));
        self.next_report = self.next_report.min(sidecar.due);
    }

    fn deliver_reports(&mut self, now: Duration) {
        for sidecar in self.sidecars.iter_mut().filter(|sidecar| sidecar.due <= now) {
            let (open, finished) = sidecar.journal.snapshot(sidecar.gateway, self.epoch + now);
            sidecar.reports += 1;
            (sidecar.rested, sidecar.due) = (now + report_gap(open.len()), now + REPORT_INTERVAL);
            let engine = Some(EngineFacts { backend: String::new(), model: None, slots: Some(sidecar.slots) });
            let (number, max_waiting) = (sidecar.reports, sidecar.journal.max_waiting());
            let report =
                Report { number, condition: Condition::READY, engine, max_waiting, foreign: 0, open, finished };
            if let Some(last) = self.pool.report(&sidecar.id, &report, self.epoch + now).last() {
                sidecar.journal.acknowledge(sidecar.gateway, last.number);
            }
        }
        self.next_report = self.sidecars.iter().map(|sidecar| sidecar.due).min().unwrap_or(Duration::MAX);
    }

    fn tick(&mut self, now: Duration) {
        self.next_tick = now + TICK;
        self.pool.tick(self.epoch + now);
        while let Some((_, place, request)) = self.deadlines.pop_front_if(|(deadline, ..)| *deadline <= now) {
            match self.pool.last_call(&place, false, self.epoch + now) {
                Some(Ok(assignment)) => drop(self.hand_over(request, &assignment.worker.id, now)),
                Some(Err(_)) => drop(self.open.remove(&request)),
                None => {}
            }
        }
    }

    fn dispatch(&mut self, now: Duration) {
        while let Some((request, assignment)) = self.pool.dispatch(self.epoch + now) {
            self.hand_over(request, &assignment.worker.id, now);
        }
    }
}

impl Router for Scheduler {
    fn arrive(&mut self, request: usize, body: &Request, now: Duration) {
        if self.next_report <= now {
            self.deliver_reports(now);
        }
        let (ticket, key, cost) = (TicketId(request as u128), "app".into(), body.max_tokens.unwrap_or(DEFAULT_COST));
        let patience = self.settings.max_queue_time;
        let demand = Demand {
            prompt: body.prompt_tokens(),
            prefix: body.prefix.clone(),
            body: Some(0),
            ..Demand::new(ticket, key, cost, self.epoch + now, patience)
        };
        let (key, prompt, bounded) = (demand.key.clone(), demand.prompt, body.max_tokens.is_some());
        let entry =
            Entry { ticket, issuer: key.clone(), key, prompt, output: cost, bounded, streamed: true, proxied: true };
        self.open.insert(request, entry);
        if let Some(assignment) = self.pool.assign(&demand, self.epoch + now) {
            self.hand_over(request, &assignment.worker.id, now);
            return;
        }
        let (place, shed) = self.pool.enqueue(demand, request);
        shed.iter().for_each(|request| drop(self.open.remove(request)));
        self.deadlines.push_back((now + patience, place, request));
        self.dispatch(now);
    }

    fn output(&mut self, engine: usize, Output { job, written, cached_tokens, is_last }: Output, now: Duration) {
        let (journal, ticket, at) = (&mut self.sidecars[engine].journal, TicketId(job.into()), self.epoch + now);
        let was_first = journal.progress(ticket, written, at);
        if let Some(entry) = is_last.then(|| self.open.remove(&(job as usize))).flatten() {
            let cached_tokens = self.reports_usage.then_some(cached_tokens);
            let counts =
                Measure { prompt_tokens: entry.prompt, cached_tokens, output_tokens: written, ..Measure::default() };
            journal.finish(ticket, Outcome::Completed.into(), counts, at);
            self.to_send.extend(std::iter::from_fn(|| Some((journal.promote(at)?, engine))));
        }
        if was_first || is_last {
            self.call_for_report(engine, now);
        }
    }

    fn send(&mut self, now: Duration) -> Option<(usize, usize)> {
        if self.next_report.min(self.next_tick) <= now {
            self.deliver_reports(now);
            if self.next_tick <= now {
                self.tick(now);
            }
            self.dispatch(now);
        }
        self.to_send.pop_front()
    }

    fn alarm(&self) -> Option<Duration> {
        (!self.open.is_empty()).then(|| self.next_report.min(self.next_tick))
    }
}

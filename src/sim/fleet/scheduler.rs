//! The production pool and its workers' journals, as a router in virtual time.
//!
//! It learns only what a gateway would: each engine's slots, and then what the reports say, as late as they come.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Output, Request, Router};
use crate::{
    config::{EngineSettings, Scheduling},
    limits::Place,
    protocol::{
        control::{Measure, Outcome, REPORT_INTERVAL, Report, report_gap},
        ids::{LaunchId, TicketId, WorkerId},
        route::DEFAULT_COST,
        status::EngineFacts,
    },
    request::{Flow, RequestInfo},
    routing::{Pool, SlotRequest, TICK, WorkerSpec},
    slots::{Admission, Entry, Journal, Subscriber},
};

/// usher's own scheduler.
pub struct Scheduler {
    /// Virtual time counts from here.
    epoch: Instant,
    settings: Scheduling,
    pub(super) pool: Pool<usize>,
    /// By engine. `None` once it has been removed.
    sidecars: Vec<Option<Sidecar>>,
    index_of: HashMap<WorkerId, usize>,
    /// Until they finish or are refused.
    open: HashMap<usize, Entry>,
    deadlines: VecDeque<(Duration, Place, usize)>,
    to_send: VecDeque<(usize, usize)>,
    next_tick: Duration,
    /// When each engine reports next.
    reports: BTreeSet<(Duration, usize)>,
    /// Requests that were refused or cut.
    pub(super) lost: Vec<usize>,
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
    /// With the default settings, for engines with these slots. Without `reports_usage`, they do not say what they had cached.
    pub fn new(slots: impl IntoIterator<Item = u32>, reports_usage: bool) -> Self {
        let mut scheduler = Self::with(Scheduling::default(), reports_usage);
        for (index, slots) in slots.into_iter().enumerate() {
            scheduler.add(
                WorkerId::lossy(&format!("w{index}")),
                slots,
                0.0,
                None,
                Duration::ZERO,
            );
        }
        scheduler
    }

    pub(super) fn with(settings: Scheduling, reports_usage: bool) -> Self {
        Self {
            epoch: Instant::now(),
            pool: Pool::new(settings),
            sidecars: Vec::new(),
            index_of: HashMap::new(),
            open: HashMap::new(),
            deadlines: VecDeque::new(),
            to_send: VecDeque::new(),
            next_tick: Duration::ZERO,
            reports: BTreeSet::new(),
            lost: Vec::new(),
            settings,
            reports_usage,
        }
    }

    pub(super) fn instant(&self, now: Duration) -> Instant {
        self.epoch + now
    }

    /// Its engine has the next index.
    pub(super) fn add(
        &mut self,
        id: WorkerId,
        slots: u32,
        price: f64,
        launch: Option<LaunchId>,
        now: Duration,
    ) {
        let (url, engine) = (SocketAddr::from(([0; 4], 0)).into(), self.sidecars.len());
        self.pool.add(
            WorkerSpec {
                id: id.clone(),
                url,
                price,
                has_sidecar: false,
                relayed: true,
                launch,
            },
            self.epoch + now,
        );
        let mut journal = Journal::new(EngineSettings::DEFAULT_MAX_WAITING, self.epoch + now);
        journal.set_slots(Some(slots));
        self.index_of.insert(id.clone(), engine);
        self.reports.insert((now, engine));
        self.sidecars.push(Some(Sidecar {
            id,
            slots,
            gateway: journal.subscribe(),
            journal,
            reports: 0,
            rested: now,
            due: now,
        }));
    }

    pub(super) fn remove(&mut self, id: &WorkerId) -> Option<()> {
        let engine = self.index_of.remove(id)?;
        let Sidecar {
            journal,
            gateway,
            due,
            ..
        } = self.sidecars[engine].take()?;
        self.pool.remove(id);
        self.reports.remove(&(due, engine));
        journal
            .snapshot(gateway, self.epoch + due)
            .0
            .iter()
            .for_each(|open| self.lose(open.ticket.0 as usize));
        Some(())
    }

    fn lose(&mut self, request: usize) {
        self.open.remove(&request);
        self.lost.push(request);
    }

    fn next_report(&self) -> Duration {
        self.reports.first().map_or(Duration::MAX, |&(due, _)| due)
    }

    fn hand_over(&mut self, request: usize, worker: &WorkerId, now: Duration) -> Option<()> {
        let (engine, entry) = (
            *self.index_of.get(worker)?,
            self.open.get(&request)?.clone(),
        );
        match self.sidecars[engine]
            .as_mut()?
            .journal
            .admit(entry, request, self.epoch + now)
        {
            Admission::Running => self.to_send.push_back((request, engine)),
            Admission::Waiting => {}
            Admission::Full => self.lose(request),
        }
        self.call_for_report(engine, now);
        Some(())
    }

    fn call_for_report(&mut self, engine: usize, now: Duration) {
        let Some(sidecar) = &mut self.sidecars[engine] else {
            return;
        };
        self.reports.remove(&(sidecar.due, engine));
        sidecar.due = sidecar
            .due
            .min(sidecar.rested.max(now + Duration::from_millis(1)));
        self.reports.insert((sidecar.due, engine));
    }

    fn deliver_reports(&mut self, now: Duration) {
        while self.next_report() <= now
            && let Some((_, index)) = self.reports.pop_first()
            && let Some(sidecar) = &mut self.sidecars[index]
        {
            let (open, finished) = sidecar.journal.snapshot(sidecar.gateway, self.epoch + now);
            sidecar.reports += 1;
            (sidecar.rested, sidecar.due) = (now + report_gap(open.len()), now + REPORT_INTERVAL);
            self.reports.insert((sidecar.due, index));
            let engine = Some(EngineFacts {
                backend: String::new(),
                model: None,
                slots: Some(sidecar.slots),
            });
            let (number, max_waiting) = (sidecar.reports, sidecar.journal.max_waiting());
            let report = Report::new(number, engine, max_waiting, (open, finished));
            if let Some(last) = self
                .pool
                .report(&sidecar.id, &report, self.epoch + now)
                .last()
            {
                sidecar.journal.acknowledge(sidecar.gateway, last.number);
            }
        }
    }

    fn tick(&mut self, now: Duration) {
        self.next_tick = now + TICK;
        self.pool.tick(self.epoch + now);
        while let Some((_, place, request)) = self
            .deadlines
            .pop_front_if(|(deadline, ..)| *deadline <= now)
        {
            match self.pool.last_call(&place, false, self.epoch + now) {
                Some(Ok(assignment)) => drop(self.hand_over(request, &assignment.worker.id, now)),
                Some(Err(_)) => self.lose(request),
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
        self.deliver_reports(now);
        let (ticket, key, cost) = (
            TicketId(request as u128),
            Arc::<str>::from("app"),
            body.max_tokens.unwrap_or(DEFAULT_COST),
        );
        let patience = self.settings.max_queue_time;
        let info = RequestInfo {
            prompt_tokens: body.prompt_tokens(),
            prefix: body.prefix.clone(),
            ..RequestInfo::new(ticket, Arc::clone(&key), key, Flow::Proxy, cost)
        };
        let demand = SlotRequest::new(info, self.epoch + now, patience);
        let (key, prompt, bounded) = (
            demand.info.key.clone(),
            demand.info.prompt_tokens,
            body.max_tokens.is_some(),
        );
        let entry = Entry {
            ticket,
            issuer: key.clone(),
            key,
            prompt,
            output: cost,
            bounded,
            streamed: true,
            proxied: true,
        };
        self.open.insert(request, entry);
        if let Some(assignment) = self.pool.assign(&demand, self.epoch + now) {
            self.hand_over(request, &assignment.worker.id, now);
            return;
        }
        let (place, shed) = self.pool.enqueue(demand, request);
        shed.into_iter().for_each(|request| self.lose(request));
        self.deadlines.push_back((now + patience, place, request));
        self.dispatch(now);
    }

    fn output(
        &mut self,
        engine: usize,
        Output {
            job,
            written,
            cached_tokens,
            is_last,
        }: Output,
        now: Duration,
    ) {
        let Some(Sidecar { journal, .. }) = &mut self.sidecars[engine] else {
            return;
        };
        let (ticket, at) = (TicketId(job.into()), self.epoch + now);
        let was_first = journal.progress(ticket, written, at);
        if let Some(entry) = is_last.then(|| self.open.remove(&(job as usize))).flatten() {
            let cached_tokens = self.reports_usage.then_some(cached_tokens);
            let counts = Measure {
                prompt_tokens: entry.prompt,
                cached_tokens,
                output_tokens: written,
                ..Measure::default()
            };
            journal.finish(ticket, Outcome::Completed.into(), counts, at);
            self.to_send
                .extend(std::iter::from_fn(|| Some((journal.promote(at)?, engine))));
        }
        if was_first || is_last {
            self.call_for_report(engine, now);
        }
    }

    fn send(&mut self, now: Duration) -> Option<(usize, usize)> {
        if self.next_report().min(self.next_tick) <= now {
            self.deliver_reports(now);
            if self.next_tick <= now {
                self.tick(now);
            }
            self.dispatch(now);
        }
        self.to_send.pop_front()
    }

    fn alarm(&self) -> Option<Duration> {
        (!self.open.is_empty()).then(|| self.next_report().min(self.next_tick))
    }
}

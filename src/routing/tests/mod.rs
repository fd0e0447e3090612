//! The pool and its workers' journals together, on a stepped clock.

mod health;
mod ledger;
mod picking;
mod waiting;

use super::*;
use crate::{
    config::Policy,
    protocol::{
        control::{Measure, Outcome, TRIAL},
        status::EngineFacts,
    },
    request::{Flow, RequestInfo},
    slots::{Entry, Journal, Subscriber},
};

struct Sidecar {
    id: WorkerId,
    slots: Option<u32>,
    journal: Journal<()>,
    gateway: Subscriber,
    reports: u64,
    foreign: u32,
}

impl Sidecar {
    fn report(&mut self, now: Instant) -> Report {
        self.reports += 1;
        let (open, finished) = self.journal.snapshot(self.gateway, now);
        let engine = Some(EngineFacts {
            backend: "tgi".into(),
            model: None,
            slots: self.slots,
        });
        Report {
            foreign: self.foreign,
            ..Report::new(self.reports, engine, 1000, (open, finished))
        }
    }
}

struct Rig {
    pool: Pool<&'static str>,
    sidecars: Vec<Sidecar>,
    now: Instant,
    tickets: u128,
}

fn index(assignment: &Assignment) -> usize {
    assignment.worker.id.as_str()[1..].parse().unwrap()
}

impl Rig {
    fn new(policy: Policy, slots: Option<u32>, prices: &[f64]) -> Self {
        let pool = Pool::new(Scheduling {
            policy,
            ..Scheduling::default()
        });
        let mut rig = Self {
            pool,
            sidecars: Vec::new(),
            now: Instant::now(),
            tickets: 0,
        };
        for (index, &price) in prices.iter().enumerate() {
            let id: WorkerId = format!("w{index:04}").parse().unwrap();
            let url = "http://worker".parse().unwrap();
            rig.pool.add(
                WorkerSpec {
                    id: id.clone(),
                    url,
                    price,
                    has_sidecar: true,
                    relayed: false,
                    launch: None,
                },
                rig.now,
            );
            rig.pool.reached(&id, Ok(()));
            let mut journal = Journal::new(1000, rig.now);
            rig.sidecars.push(Sidecar {
                id,
                slots,
                gateway: journal.subscribe(),
                journal,
                reports: 0,
                foreign: 0,
            });
        }
        rig.pass(0.0);
        rig.pass(0.0);
        rig
    }

    /// Time passes, and every sidecar reports.
    fn pass(&mut self, seconds: f64) {
        self.now += Duration::from_secs_f64(seconds);
        for sidecar in &mut self.sidecars {
            self.pool
                .report(&sidecar.id.clone(), &sidecar.report(self.now), self.now);
            sidecar.journal.acknowledge(
                sidecar.gateway,
                self.pool
                    .standing(&sidecar.id, self.now)
                    .unwrap()
                    .acknowledged,
            );
        }
        self.pool.tick(self.now);
    }

    fn demand(&mut self, key: &str, cost: u32) -> SlotRequest {
        self.tickets += 1;
        SlotRequest::new(
            RequestInfo::new(
                TicketId(self.tickets),
                key.into(),
                "gateway".into(),
                Flow::Ticket,
                cost,
            ),
            self.now,
            self.pool.settings.max_queue_time,
        )
    }

    fn route(&mut self, cost: u32) -> Option<(usize, TicketId)> {
        let demand = self.demand("app", cost);
        self.place(&demand)
    }

    fn place(&mut self, demand: &SlotRequest) -> Option<(usize, TicketId)> {
        Some((
            index(&self.pool.assign(demand, self.now)?),
            demand.info.ticket,
        ))
    }

    fn start(&mut self, (worker, ticket): (usize, TicketId), output: u32) {
        let entry = Entry {
            ticket,
            key: "app".into(),
            issuer: "gateway".into(),
            prompt: 0,
            output,
            bounded: true,
            streamed: false,
            proxied: false,
        };
        self.sidecars[worker].journal.admit(entry, (), self.now);
    }

    fn finish(&mut self, (worker, ticket): (usize, TicketId), output_tokens: u32) {
        let counts = Measure {
            output_tokens,
            ..Measure::default()
        };
        self.sidecars[worker]
            .journal
            .finish(ticket, Outcome::Completed.into(), counts, self.now);
    }

    /// Runs 100 tokens to their end, on a worker that needs `seconds[worker]` for them.
    fn serve(&mut self, seconds: &[f64]) -> usize {
        let request = self.route(100).unwrap();
        self.start(request, 100);
        self.pass(seconds[request.0]);
        self.finish(request, 100);
        self.pass(0.0);
        request.0
    }

    fn burst(&mut self, requests: usize, cost: u32) -> Vec<u32> {
        (0..requests).for_each(|_| assert!(self.route(cost).is_some()));
        self.loads()
    }

    fn statuses(&self) -> Vec<WorkerStatus> {
        let mut statuses = self.pool.statuses();
        statuses.sort_by(|a, b| a.id.cmp(&b.id));
        statuses
    }

    fn loads(&self) -> Vec<u32> {
        self.statuses()
            .iter()
            .map(|status| status.in_flight)
            .collect()
    }
}

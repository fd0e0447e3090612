//! Everything that the pool knows of one worker.

use std::time::Instant;

use super::{
    forecast::Forecast,
    health::Health,
    ledger::Ledger,
    policy::Rank,
    speed::{Speed, SpeedLearner},
};
use crate::wire::{
    base_url::BaseUrl,
    control::{FinishedRequest, MAX_OPEN, Outcome, Report},
    excerpt,
    ids::WorkerId,
    status::{Condition, EngineFacts, WorkerState, WorkerStatus},
};

#[derive(Debug, Clone)]
pub struct WorkerSpec {
    pub id: WorkerId,
    pub url: BaseUrl,
    /// Dollars per hour.
    pub price: f64,
    pub kind: WorkerKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WorkerKind {
    Sidecar,
    /// A sidecar that only the gateway can reach.
    RelayedSidecar,
    /// An engine for which the gateway itself does a sidecar's work.
    Bare,
}

#[derive(Debug)]
pub(super) struct Worker {
    pub spec: WorkerSpec,
    pub ledger: Ledger,
    pub speed: SpeedLearner,
    /// Whether the gateway gets through to the advertised URL.
    pub reach: Health,
    pub last_heard: Instant,
    pub silent: bool,
    pub last_picked: Option<Instant>,
    pub turn: u64,
    pub tickets: u64,
    /// Its key in the pool's ranking, while it can take work.
    pub rank: Option<Rank>,
    /// What it last said of itself.
    own_word: Condition,
    engine: Option<EngineFacts>,
    max_waiting: u32,
    completed: u64,
}

impl Worker {
    pub fn new(spec: WorkerSpec, turn: u64, now: Instant) -> Self {
        let mut reach = Health::starting(format!("the gateway has not reached {} yet", spec.url));
        if spec.kind == WorkerKind::Bare {
            reach.observe(Ok(()));
        }
        Self {
            spec,
            ledger: Ledger::default(),
            speed: SpeedLearner::default(),
            reach,
            last_heard: now,
            silent: false,
            last_picked: None,
            turn,
            tickets: 0,
            rank: None,
            own_word: Condition::new(WorkerState::Starting, "it has not reported yet"),
            engine: None,
            max_waiting: 0,
            completed: 0,
        }
    }

    /// Takes in a report, and returns the finished requests that are news.
    pub fn hear<'r>(&mut self, report: &'r Report, now: Instant) -> &'r [FinishedRequest] {
        let Some(finished) = self.ledger.apply(report) else { return &[] };
        (self.last_heard, self.silent) = (now, false);
        self.own_word = Condition::new(report.condition.state, excerpt(&report.condition.reason, 500));
        self.max_waiting = report.max_waiting;
        if self.engine != report.engine {
            self.engine = report.engine.as_ref().map(|engine| EngineFacts {
                backend: excerpt(&engine.backend, 50),
                model: engine.model.as_deref().map(|model| excerpt(model, 300)),
                slots: engine.slots,
            });
        }
        for done in finished.iter().filter(|done| done.outcome == Outcome::Completed) {
            self.completed += 1;
            self.speed.learn(&done.measure, now);
        }
        finished
    }

    pub fn condition(&self) -> Condition {
        if self.silent {
            Condition::new(WorkerState::Unhealthy, "its sidecar has stopped reporting")
        } else if self.reach.condition().is_ready() || self.own_word.state == WorkerState::Draining {
            self.own_word.clone()
        } else {
            self.reach.condition().clone()
        }
    }

    pub fn is_ready(&self) -> bool {
        !self.silent && self.own_word.is_ready() && self.reach.condition().is_ready()
    }

    /// Whether it would run or hold one more request.
    pub fn has_room(&self) -> bool {
        self.is_ready() && self.ledger.load().requests < self.slots().saturating_add(self.max_waiting).min(MAX_OPEN)
    }

    pub fn forecast(&self, typical: Speed) -> Forecast {
        let speed = self.speed.expected(typical);
        Forecast { load: self.ledger.load(), slots: self.slots(), speed, price: self.spec.price }
    }

    pub fn status(&self) -> WorkerStatus {
        let load = self.ledger.load();
        WorkerStatus {
            id: self.spec.id.clone(),
            url: self.spec.url.clone(),
            relayed: self.spec.kind != WorkerKind::Sidecar,
            condition: self.condition(),
            engine: self.engine.clone(),
            price: self.spec.price,
            in_flight: load.requests,
            reserved: self.ledger.reserved(),
            open_cost: load.prompt + load.output,
            completed: self.completed,
            tokens_per_second: self.speed.measured().map(|speed| speed.alone.recip()),
        }
    }

    fn slots(&self) -> u32 {
        self.engine.as_ref().and_then(|engine| engine.slots).unwrap_or(MAX_OPEN).max(1)
    }
}

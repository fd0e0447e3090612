//! Everything that the pool knows of one worker.

use std::time::{Duration, Instant};

use super::{
    breaker::{Breaker, Fault},
    forecast::{Forecast, PoolAverages},
    health::Health,
    ledger::{Ledger, Tally},
    policy::Rank,
    prefix_cache::PrefixCache,
};
use crate::{
    protocol::{
        base_url::BaseUrl,
        control::{BENCHMARK, FinishedRequest, MAX_OPEN, Outcome, Report, Stance, TRIAL},
        ids::{LaunchId, WorkerId},
        status::{Condition, EngineFacts, WorkerState, WorkerStatus},
    },
    scaling::WorkerSnapshot,
    speed::SpeedLearner,
    text::excerpt,
};

/// A worker that has just become ready counts as being as busy as the others, less and less over this time.
const EASE_IN: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub struct WorkerSpec {
    pub id: WorkerId,
    pub url: BaseUrl,
    /// Dollars per hour.
    pub price: f64,
    /// Whether a sidecar sends the worker's reports. If not, the gateway drives the engine itself.
    pub has_sidecar: bool,
    /// Whether clients with a ticket reach the worker through the gateway, and not directly.
    pub relayed: bool,
    /// Set if the scaler started it.
    pub launch: Option<LaunchId>,
}

#[derive(Debug)]
pub(super) struct Worker {
    pub spec: WorkerSpec,
    pub ledger: Ledger,
    pub speed: SpeedLearner,
    pub breaker: Breaker,
    /// An operator has taken it out.
    pub drained: bool,
    /// The scaler has.
    pub retired: bool,
    /// What the other gateways do with it.
    elsewhere: Stance,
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
    foreign: u32,
    /// While it is ready: since when, and the share of [`EASE_IN`] that is left.
    ready_since: Option<Instant>,
    freshness: f64,
    reluctance: f64,
    completed: u64,
    /// Once a request has ended either way: whether none has succeeded.
    only_fails: Option<bool>,
}

impl Worker {
    pub fn new(spec: WorkerSpec, turn: u64, now: Instant) -> Self {
        let mut reach = Health::starting(format!("the gateway has not reached {} yet", spec.url));
        if !spec.has_sidecar {
            reach.observe(Ok(()));
        }
        Self {
            spec,
            ledger: Ledger::default(),
            speed: SpeedLearner::default(),
            breaker: Breaker::default(),
            drained: false,
            retired: false,
            elsewhere: Stance::default(),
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
            foreign: 0,
            ready_since: None,
            freshness: 1.0,
            reluctance: 0.0,
            completed: 0,
            only_fails: None,
        }
    }

    /// Takes in a report. Returns the finished requests that are news, and any fault that they prove.
    pub fn hear<'r>(
        &mut self,
        report: &'r Report,
        prefix_cache: &mut PrefixCache,
        norms: &mut PoolAverages,
        total: &mut Tally,
        now: Instant,
    ) -> (&'r [FinishedRequest], Option<Fault>) {
        let Self {
            spec,
            ledger,
            speed,
            breaker,
            completed,
            only_fails,
            ..
        } = self;
        let mut fault = None;
        let finished = ledger.apply(report, total, |done, bet| {
            if matches!(
                done.outcome,
                Outcome::Completed | Outcome::Failed | Outcome::Stalled
            ) && *done.issuer != *TRIAL
            {
                *only_fails.get_or_insert(true) &= done.outcome != Outcome::Completed;
            }
            if *done.issuer == *BENCHMARK {
                if done.outcome == Outcome::Completed {
                    speed.learn(&done.measure, done.measure.cached_tokens.unwrap_or(0), now);
                }
                return;
            }
            fault = breaker.hear(done, now).or(fault.take());
            let expected = speed.expected(norms.speed);
            if done.outcome == Outcome::Cancelled && done.measure.ran_us > 0 {
                norms
                    .traffic
                    .count(&done.measure, bet.map_or(0, |bet| bet.warm), expected);
            }
            if done.outcome != Outcome::Completed || *done.issuer == *TRIAL {
                return;
            }
            *completed += 1;
            let cached = prefix_cache.settle(&spec.id, bet, &done.measure, speed.measured());
            norms.learn(&done.measure, cached);
            norms.traffic.count(&done.measure, cached, expected);
            if let (Some(step), Some(learned)) =
                (speed.learn(&done.measure, cached, now), speed.measured())
            {
                fault = fault
                    .take()
                    .or(breaker.time(step, &done.measure, learned, now));
            }
        });
        let Some(finished) = finished else {
            return (&[], None);
        };
        (self.last_heard, self.silent, self.elsewhere) = (now, false, report.elsewhere);
        if self.own_word.is_ready() && !report.condition.is_ready() {
            // Most likely its engine is restarting, and will have an empty cache.
            prefix_cache.forget(&self.spec.id);
        }
        self.own_word = Condition::new(
            report.condition.state,
            excerpt(&report.condition.reason, 500),
        );
        (self.max_waiting, self.foreign) = (report.max_waiting, report.foreign.min(MAX_OPEN));
        if self.engine != report.engine {
            self.engine = report.engine.as_ref().map(|engine| EngineFacts {
                backend: excerpt(&engine.backend, 50),
                model: engine.model.as_deref().map(|model| excerpt(model, 300)),
                slots: engine.slots,
            });
        }
        self.age(now);
        (finished, fault)
    }

    /// Updates what fades with time.
    pub fn age(&mut self, now: Instant) {
        self.reluctance = self.breaker.reluctance(now);
        self.ready_since = self.is_ready().then(|| self.ready_since.unwrap_or(now));
        let ready_for = self
            .ready_since
            .map_or(Duration::ZERO, |since| now.saturating_duration_since(since));
        self.freshness = EASE_IN.saturating_sub(ready_for).div_duration_f64(EASE_IN);
    }

    pub fn condition(&self) -> Condition {
        if (self.retired || self.elsewhere.retired) && !self.silent {
            Condition::new(WorkerState::Draining, "the scaler is releasing it")
        } else if self.drained && !self.silent {
            Condition::new(
                WorkerState::Draining,
                "an operator has drained it; `usher drain --undo` brings it back",
            )
        } else if self.elsewhere.drained && !self.silent {
            Condition::new(
                WorkerState::Draining,
                "an operator has drained it at another gateway, which can undo that",
            )
        } else {
            self.health()
        }
    }

    fn health(&self) -> Condition {
        if self.silent {
            Condition::new(WorkerState::Unhealthy, "its sidecar has stopped reporting")
        } else if !self.reach.condition().is_ready() && self.own_word.state != WorkerState::Draining
        {
            self.reach.condition().clone()
        } else if let Some(reason) = self.breaker.ejected().filter(|_| self.own_word.is_ready()) {
            Condition::new(WorkerState::Unhealthy, reason)
        } else {
            self.own_word.clone()
        }
    }

    /// Whether all is well as far as probes can tell.
    pub fn is_up(&self) -> bool {
        let is_out =
            self.drained || self.retired || self.elsewhere.drained || self.elsewhere.retired;
        !self.silent && !is_out && self.own_word.is_ready() && self.reach.condition().is_ready()
    }

    pub fn is_ready(&self) -> bool {
        self.is_up() && self.breaker.ejected().is_none()
    }

    pub fn is_established(&self) -> bool {
        self.freshness == 0.0
    }

    /// Whether it would run or hold one more request.
    pub fn has_room(&self) -> bool {
        self.is_ready()
            && self.ledger.load().requests
                < self.slots().saturating_add(self.max_waiting).min(MAX_OPEN)
    }

    pub fn forecast(&self, norms: &PoolAverages) -> Forecast {
        Forecast {
            load: self.ledger.load(),
            foreign: self.foreign,
            // Squared, so that workers that started a second apart stay even.
            handicap: self.freshness.powi(2) * norms.established_load,
            slots: self.slots(),
            speed: self.speed.expected(norms.speed),
            price: self.spec.price,
            reluctance: self.reluctance,
        }
    }

    pub fn status(&self) -> WorkerStatus {
        let load = self.ledger.load();
        WorkerStatus {
            id: self.spec.id.clone(),
            url: self.spec.url.clone(),
            launch: self.spec.launch.clone(),
            relayed: self.spec.relayed,
            condition: self.condition(),
            engine: self.engine.clone(),
            price: self.spec.price,
            in_flight: load.requests,
            reserved: self.ledger.reserved(),
            easing_in: self.is_ready() && !self.is_established(),
            drained: self.drained && !self.retired && !self.elsewhere.retired,
            foreign: self.foreign,
            open_cost: load.prompt + load.output,
            completed: self.completed,
            tokens_per_second: self.speed.measured().map(|speed| speed.alone.recip()),
        }
    }

    pub fn sighting(&self) -> WorkerSnapshot {
        WorkerSnapshot {
            id: self.spec.id.clone(),
            launch: self.spec.launch.clone(),
            condition: self.health(),
            drained: self.drained || self.elsewhere.drained,
            retired: self.retired,
            silent: self.silent,
            only_fails: self.only_fails == Some(true),
            // Until every gateway has heard that it is retired, it cannot be called idle.
            open: self
                .ledger
                .load()
                .requests
                .max((self.retired && self.elsewhere.may_send && !self.silent).into()),
            slots: self.engine.as_ref().and_then(|engine| engine.slots),
            speed: self.speed.measured(),
        }
    }

    pub fn slots(&self) -> u32 {
        self.engine
            .as_ref()
            .and_then(|engine| engine.slots)
            .unwrap_or(MAX_OPEN)
            .max(1)
    }
}

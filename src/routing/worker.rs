//! Everything that a pool knows about one worker, and whether that worker can take requests.
//!
//! Four things take a working worker out of routing. An operator *drains* it, the scaler *retires*
//! it in order to stop or suspend it, and it *departs* when a reload removes it. And the pool may
//! *eject* it when its circuit breaker finds that it hangs, fails or has become far slower.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    averages::PoolAverages,
    breaker::Fault,
    catalog::ClassId,
    departure::Departure,
    distance::should_send_ahead,
    forecast::Forecast,
    health::Health,
    key_counts::CountsByKey,
    lacks::RouteHistory,
    ledger::Ledger,
    needs::Abilities,
    policy::Rank,
    prefix_cache::PrefixCache,
    reported::{MAX_MODEL_LEN, Reported},
    track_record::TrackRecord,
};
use crate::{
    protocol::{
        base_url::BaseUrl,
        control::{FinishedRequest, MAX_OPEN_REQUESTS, Report},
        gpu::GpuInfo,
        ids::{LaunchId, WorkerId},
        models::{ModelList, RouteAndModel},
        status::{Condition, EngineInfo, WorkerState, WorkerStatus},
    },
    scaling::WorkerSnapshot,
    slots::RecentKeys,
    text::excerpt,
};

/// Length of a worker's slow start. A worker that has just become ready is empty, and would get
/// every new request. So its forecast also counts it as having the others' mean load, less and less
/// over this time. That has no effect under `least-load` or `round-robin`.
const SLOW_START: Duration = Duration::from_secs(10);

/// The facts about a worker that are known when it is added to a pool. Only the price can change.
#[derive(Debug, Clone)]
pub struct WorkerSpec {
    pub id: WorkerId,
    /// The URL at which the worker takes requests.
    pub url: BaseUrl,
    /// The worker's price, in dollars per hour.
    pub price: f64,
    /// Whether a sidecar sends the worker's reports. If not, the gateway drives the engine itself.
    pub has_sidecar: bool,
    /// Whether clients with a ticket reach the worker through the gateway, and not directly.
    pub relayed: bool,
    /// The id of the scaler's order for this worker (its launch), if the scaler started it.
    pub launch: Option<LaunchId>,
    pub gpus: Arc<[GpuInfo]>,
}

/// One worker's state within a pool.
#[derive(Debug)]
pub(super) struct Worker {
    pub spec: WorkerSpec,
    /// The gateway's account of the worker's open requests.
    pub ledger: Ledger,
    pub record: TrackRecord,
    /// The class of the workers that can serve the same requests.
    pub class: ClassId,
    pub route_history: RouteHistory,
    /// Whether an operator has drained the worker at this gateway.
    pub drained: bool,
    /// Whether this gateway's scaler is draining the worker.
    pub retired: bool,
    /// How far the worker has got in leaving, if a reload has removed it.
    pub departure: Option<Departure>,
    /// Whether the gateway can reach the sidecar at its advertised URL. It is always ready for a
    /// worker with no sidecar.
    pub reachability: Health,
    /// When the worker's last report came, or when it was added if none has come.
    pub last_report_at: Instant,
    /// Whether the worker's sidecar has gone longer than the report timeout without a report.
    pub silent: bool,
    /// When a request was last assigned to the worker.
    pub last_picked_at: Option<Instant>,
    /// The pool's running count of picks when the worker was last picked, or else when it was
    /// added.
    pub last_pick_number: u64,
    /// Number of requests that have been assigned to the worker.
    pub assignment_count: u64,
    /// The worker's key in the pool's ranking, or `None` while it can take no request.
    pub rank: Option<Rank>,
    reported: Reported,
    /// When the worker became ready, or `None` if it was not ready at the last update.
    ready_since: Option<Instant>,
    /// Share of [`SLOW_START`] that was left at the last update, from 1 down to 0.
    slow_start_left: f64,
    /// The error rate for all keys at the last update. It is copied so that a forecast needs no
    /// clock.
    error_rate: f64,
    /// Whether no request had succeeded at the last update, and some had failed.
    has_only_failed: bool,
}

/// What the pool has to act on after a worker's report.
#[derive(Default)]
pub(super) struct AppliedReport<'r> {
    /// The finished requests that no earlier report had.
    pub newly_finished: &'r [FinishedRequest],
    /// The fault that those requests show, if any.
    pub fault: Option<Fault>,
}

impl Worker {
    pub fn new(spec: WorkerSpec, class: ClassId, pick_number: u64, now: Instant) -> Self {
        let mut reachability =
            Health::starting(format!("the gateway has not reached {} yet", spec.url));
        // With no sidecar to reach, the reports tell whether the engine answers.
        if !spec.has_sidecar {
            reachability.observe(Ok(()));
        }
        Self {
            spec,
            ledger: Ledger::default(),
            record: TrackRecord::default(),
            class,
            route_history: RouteHistory::default(),
            drained: false,
            retired: false,
            departure: None,
            reachability,
            last_report_at: now,
            silent: false,
            last_picked_at: None,
            last_pick_number: pick_number,
            assignment_count: 0,
            rank: None,
            reported: Reported::default(),
            ready_since: None,
            slow_start_left: 1.0,
            error_rate: 0.0,
            has_only_failed: false,
        }
    }

    /// Applies a report to the worker, and to the parts of the pool that learn from finished
    /// requests. A report that is a repeat, or older than the latest, changes nothing.
    pub fn apply_report<'r>(
        &mut self,
        report: &'r Report,
        prefix_cache: &mut PrefixCache,
        averages: &mut PoolAverages,
        pool_counts: &mut CountsByKey,
        now: Instant,
    ) -> AppliedReport<'r> {
        let id = &self.spec.id;
        let record = &mut self.record;
        let mut fault = None;
        let on_finished = |finished: &FinishedRequest, expected_hit| {
            match record.record_finished(id, finished, expected_hit, prefix_cache, averages, now) {
                // A lesser fault does not replace one that an earlier request of this report showed.
                Some(Fault::Slow(_)) if fault.is_some() => {}
                Some(_) if matches!(fault, Some(Fault::Hung(_))) => {}
                Some(found) => fault = Some(found),
                None => {}
            }
        };
        let Some(newly_finished) = self.ledger.apply_report(report, pool_counts, on_finished)
        else {
            return AppliedReport::default();
        };

        self.last_report_at = now;
        self.silent = false;
        if self.reported.condition.is_ready() && !report.condition.is_ready() {
            // Most likely the engine is restarting, and will come back with an empty cache.
            prefix_cache.forget(&self.spec.id);
            self.route_history = RouteHistory::default();
        }
        if let Some(models) = &report.models {
            self.route_history
                .forget_added_models(&self.reported.models, models);
        }
        self.reported.update(report);
        AppliedReport {
            newly_finished,
            fault,
        }
    }

    /// Updates the two routing penalties that fade with time: the error rate and the slow start.
    /// `pool_keys` are the API keys that use the pool.
    pub fn update_penalties(&mut self, pool_keys: &RecentKeys, now: Instant) {
        let failures = &mut self.record.breaker.failures;
        failures.expire(now);
        self.error_rate = failures.shared_error_rate(pool_keys, now);
        self.has_only_failed = self.record.has_only_failed(pool_keys, now);
        if !self.is_ready() {
            self.ready_since = None;
        } else if self.ready_since.is_none() {
            self.ready_since = Some(now);
        }
        let ready_for = now.saturating_duration_since(self.ready_since.unwrap_or(now));
        let time_left = SLOW_START.saturating_sub(ready_for);
        self.slow_start_left = time_left.div_duration_f64(SLOW_START);
    }

    /// Returns the worker's state as operators see it. Draining hides any problem with its health,
    /// except for a silent sidecar.
    pub fn condition(&self) -> Condition {
        match self.drain_reason() {
            Some(reason) if !self.silent => Condition::new(WorkerState::Draining, reason),
            _ => self.health(),
        }
    }

    /// Returns why this gateway or another is draining the worker, or `None` if none is.
    fn drain_reason(&self) -> Option<&'static str> {
        if self.is_retired_anywhere() {
            Some("the scaler is releasing it")
        } else if self.departure == Some(Departure::Draining) {
            Some("it is no longer in the config")
        } else if self.drained && self.spec.launch.is_some() {
            Some("an operator has drained it, so the scaler will stop it")
        } else if self.drained {
            Some("an operator has drained it; `usher drain --undo` brings it back")
        } else if self.reported.other_gateways.drained {
            Some("an operator has drained it at another gateway, which can undo that")
        } else {
            None
        }
    }

    fn is_retired_anywhere(&self) -> bool {
        self.retired || self.reported.other_gateways.retired
    }

    /// Returns the worker's state, leaving aside that a gateway may be draining it.
    fn health(&self) -> Condition {
        let reported = &self.reported.condition;
        let reachability = self.reachability.condition();
        if self.silent {
            Condition::new(WorkerState::Unhealthy, "its sidecar has stopped reporting")
        } else if !reachability.is_ready() && reported.state != WorkerState::Draining {
            reachability.clone()
        } else if let Some(reason) = self.record.breaker.ejection_reason()
            && reported.is_ready()
        {
            Condition::new(WorkerState::Unhealthy, reason)
        } else {
            reported.clone()
        }
    }

    /// Tells whether the worker reports as ready, can be reached, and is not being drained. Only an
    /// ejection can then keep it out of service.
    pub fn is_ready_unless_ejected(&self) -> bool {
        !self.silent
            && self.drain_reason().is_none()
            && self.reported.condition.is_ready()
            && self.reachability.condition().is_ready()
    }

    /// Tells whether the worker is in service, however busy it may be.
    pub fn is_ready(&self) -> bool {
        self.is_ready_unless_ejected() && !self.record.breaker.is_ejected()
    }

    /// Returns what the worker has reported of its engine.
    pub fn engine(&self) -> Option<&Arc<EngineInfo>> {
        self.reported.engine.as_ref()
    }

    pub fn models(&self) -> &ModelList {
        &self.reported.models
    }

    /// Describes what the worker can serve.
    pub fn abilities(&self) -> Abilities {
        Abilities {
            models: self.reported.models.clone(),
            usual_model: self.engine().and_then(|engine| engine.model.clone()),
            context_length: self.engine().and_then(|engine| engine.max_model_len),
            lacks: self.route_history.flagged().cloned().collect(),
            serves_nothing: self.serves_nothing(),
        }
    }

    /// Tells whether [`Self::abilities`] would return these. It runs at each report, so it copies
    /// nothing.
    pub fn has_abilities(&self, abilities: &Abilities) -> bool {
        let engine = self.engine();
        abilities.models == self.reported.models
            && abilities.usual_model.as_ref() == engine.and_then(|engine| engine.model.as_ref())
            && abilities.context_length == engine.and_then(|engine| engine.max_model_len)
            && abilities.lacks.iter().eq(self.route_history.flagged())
            && abilities.serves_nothing == self.serves_nothing()
    }

    fn serves_nothing(&self) -> bool {
        self.record.completed == 0 && self.route_history.flagged().next().is_some()
    }

    pub fn is_ready_and_idle(&self) -> bool {
        self.is_ready() && self.ledger.load().requests == 0
    }

    pub fn is_past_slow_start(&self) -> bool {
        self.slow_start_left == 0.0
    }

    /// Tells whether the worker would take one more request, into a slot or into its own queue.
    pub fn has_room(&self) -> bool {
        let max_open = self.slots().saturating_add(self.reported.max_waiting);
        self.is_ready() && self.ledger.load().requests < max_open.min(MAX_OPEN_REQUESTS)
    }

    /// Returns how many requests the worker runs at once. Unknown slots count as
    /// [`MAX_OPEN_REQUESTS`].
    pub fn slots(&self) -> u32 {
        self.reported.slots().unwrap_or(MAX_OPEN_REQUESTS).max(1)
    }

    /// Gathers the facts from which the worker's times are predicted.
    pub fn forecast(&self, averages: &PoolAverages) -> Forecast {
        let mut load = self.ledger.load();
        let mut foreign_requests = self.reported.foreign_requests;
        if self.reported.is_fully_lent {
            // A foreign request takes no slot. The one on the last slot has to, or a request would
            // be sent to wait here while another worker becomes free.
            load.requests += 1;
            foreign_requests = foreign_requests.saturating_sub(1);
        }
        let mut forecast = Forecast {
            load,
            foreign_requests,
            // The share is squared, so that workers that started a second apart stay about even.
            slow_start_load: self.slow_start_left.powi(2) * averages.open_per_worker,
            slots: self.slots(),
            speed: self.record.speed.expected(averages.speed),
            price: self.spec.price,
            error_rate: self.error_rate,
            round_trip: self.reported.round_trip.as_secs_f64(),
            is_sent_ahead: false,
        };
        forecast.is_sent_ahead = should_send_ahead(&forecast, averages);
        forecast
    }

    /// Returns the forecast for one key's request, for which that key's own errors count as well.
    pub fn forecast_for(&self, key: &str, averages: &PoolAverages) -> Forecast {
        let own_rate = self
            .record
            .breaker
            .failures
            .error_rate_of(key, self.last_report_at);
        Forecast {
            error_rate: self.error_rate.max(own_rate),
            ..self.forecast(averages)
        }
    }

    /// Describes the worker for the admin API and `usher status`.
    pub fn status(&self) -> WorkerStatus {
        let load = self.ledger.load();
        let step_time = self.record.speed.measured().map(|speed| speed.step_alone);
        let is_in_units = self.record.speed.is_in_units();
        WorkerStatus {
            id: self.spec.id.clone(),
            name: match &self.spec.launch {
                Some(launch) => launch.display_name(),
                None => self.spec.id.to_string(),
            },
            url: self.spec.url.clone(),
            launch: self.spec.launch.clone(),
            relayed: self.spec.relayed,
            tunnel: self.spec.url.is_tunnel(),
            round_trip_ms: self.reported.round_trip.as_millis() as u32,
            condition: self.condition(),
            engine: self.reported.engine.as_deref().cloned(),
            gpus: self.spec.gpus.clone(),
            models: self.reported.models.clone(),
            lacks: self.route_history.flagged().map(describe_lack).collect(),
            price: self.spec.price,
            in_flight: load.requests,
            reserved: self.ledger.reservation_count(),
            // The status calls the slow start `easing_in`.
            easing_in: self.is_ready() && !self.is_past_slow_start(),
            drained: self.drained && !self.is_retired_anywhere(),
            foreign: self.reported.foreign_requests,
            // This is the prompt and output tokens that the open requests have left.
            open_cost: load.total_tokens(),
            completed: self.record.completed,
            // The endpoint counts these, since it also sees the attempts that no report shows.
            errors: Default::default(),
            tokens_per_second: step_time.filter(|_| !is_in_units).map(f64::recip),
            seconds_per_unit: step_time.filter(|_| is_in_units),
        }
    }

    /// Describes the worker for the scaler.
    pub fn snapshot(&self) -> WorkerSnapshot {
        let other_gateways = self.reported.other_gateways;
        let mut open_requests = self.ledger.load().requests;
        // The scaler stops a retired worker once it is idle. So the worker must not look idle while
        // another gateway has yet to learn that it is retired.
        if self.retired && other_gateways.may_send && !self.silent {
            open_requests = open_requests.max(1);
        }
        WorkerSnapshot {
            id: self.spec.id.clone(),
            launch: self.spec.launch.clone(),
            condition: self.health(),
            drained: self.drained || other_gateways.drained || self.departure.is_some(),
            retired: self.retired,
            silent: self.silent,
            only_fails: self.has_only_failed,
            open: open_requests,
            slots: self.reported.slots(),
            speed: self.record.speed.measured(),
            max_model_len: self
                .reported
                .engine
                .as_ref()
                .and_then(|engine| engine.max_model_len),
        }
    }
}

fn describe_lack(lack: &RouteAndModel) -> String {
    let text = match &lack.model {
        Some(model) => format!("{} for {model}", lack.route),
        None => lack.route.to_string(),
    };
    excerpt(&text, MAX_MODEL_LEN)
}

//! The life cycle of a launch: one worker, from the order to start it until its provider (what runs
//! it, such as Docker) confirms that it is gone. Its *group* is the kind of worker that it is. The
//! diagram shows the usual paths. A launch that fails or is not wanted can skip ahead to `Draining`
//! or `Stopping`.
//!
//! ```text
//! Starting ──> Serving <──> Draining ──> Stopping ──> gone
//!    ^                         │            ^
//!    │                         v            │
//!    │                     Suspending ──> Spare
//!    └───────────── resumed ────────────────┘
//! ```
//!
//! A launch is known from three sources, which lag and may disagree: the pool's view of its worker
//! (`pool_view`), the results of calls to its provider, and that provider's lists (both in
//! `provider_view`). A worker that reports is trusted over a list that lacks it. Whatever goes
//! wrong, the launch ends in `Stopping`, and is forgotten only when its provider shows that nothing
//! is left to pay for. No phase is stored. After a restart it is read from those sources again, so
//! no crash can leave the database at odds with them.
//!
//! For example, a worker is ordered at 0 s, ready at 90 s and *seen to work* at 100 s. At
//! 500 s it turns unhealthy. It counts as capacity until 510 s, when a replacement is ordered. It
//! is drained and stopped once the pool can do without it, or at 620 s (the default
//! `unhealthy_timeout`).

mod pool_view;
mod provider_view;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    group::{FailureKind, GroupState},
    order::ProviderCall,
    snapshot::WorkerSnapshot,
};
use crate::protocol::ids::LaunchId;

/// An unhealthy worker still counts as capacity for this long, since most recover sooner than a new
/// one could start.
const UNHEALTHY_GRACE: Duration = Duration::from_secs(10);
/// How long a worker must serve to be seen to work. An engine that crashes on its first requests
/// has done so by then.
pub const SEEN_TO_WORK_AFTER: Duration = Duration::from_secs(10);
/// How long the scaler waits for adopted workers (those that an earlier scaler ordered) to join.
/// After that it resizes the pool, and believes a provider's list that lacks them.
pub const REJOIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a launch is in its life cycle.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LaunchPhase {
    /// The worker is not ready yet.
    Starting(StartKind),
    /// The worker has become ready, though it may since have turned unhealthy.
    Serving,
    /// The worker gets no new requests, and is finishing its open ones.
    Draining(DrainReason),
    /// The provider is being asked to suspend the worker.
    Suspending,
    /// The worker is suspended, and is kept at its group's `cold_price` for a quick resume.
    Spare,
    /// The provider is being asked to remove the worker.
    Stopping,
}

/// How a launch came to be starting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StartKind {
    /// This scaler ordered a new worker.
    New,
    /// This scaler is resuming a spare.
    Resumed,
    /// An earlier scaler ordered the worker, and its state is not known yet.
    Adopted,
}

/// Why a launch is draining, which decides what becomes of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DrainReason {
    /// The worker will be suspended, unless demand returns first. It is stopped instead if it is
    /// unhealthy by then, or still has requests at `drain_timeout`.
    BecomingSpare,
    /// The worker will be stopped, unless demand returns first.
    Surplus,
    /// The worker will be stopped, whatever the demand.
    Unwanted,
}

/// Something that has happened to a launch, which the scaler must act on.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// The worker has become ready, after starting for the time `took`.
    Ready { kind: StartKind, took: Duration },
    /// The worker has failed or vanished.
    Lost {
        why: String,
        /// How long the worker had served, or `None` if it was not serving.
        ready_for: Option<Duration>,
    },
    /// Something to log. The text continues a sentence that starts with the launch's id.
    Warning(String),
    /// Nothing is left of the launch at its provider.
    Gone,
}

/// Whether the provider is being called about a launch. There is one call at a time.
#[derive(Debug, Clone, Copy)]
enum CallState {
    InProgress(ProviderCall),
    Idle { since: Instant },
}

/// One worker that the scaler has ordered or adopted.
#[derive(Debug)]
pub struct Launch {
    /// The index of the launch's group, or `None` if that has left the config.
    pub group: Option<usize>,
    /// The index by which the scaler's caller knows this launch's provider.
    pub provider_index: usize,
    /// Dollars per hour in every phase but `Spare`.
    pub price: f64,
    /// Dollars per hour as a spare.
    pub cold_price: f64,
    /// Output tokens a second that the worker makes, or is expected to.
    pub capacity: f64,
    /// Whether, since this launch was ordered, its group has left the config, or the group's
    /// definition or its provider's template has changed.
    pub is_outdated: bool,
    /// The hash of the definition from which the launch was started.
    pub revision: Arc<str>,
    /// The GPUs that the launch was given, or `None` if they are sure to suit its group.
    pub gpus: Option<Vec<String>>,
    /// Whether the provider's own template has changed since the launch was started.
    pub has_old_template: bool,
    /// Whether the launch has a definition that is being rolled out, and has yet to pass (see
    /// `rollout`). No other worker is given up for it until then.
    pub has_yet_to_pass: bool,
    /// Until when an earlier scaler's call to start the launch may still be under way.
    pub may_be_starting_until: Option<Instant>,
    /// The outdated launch that will be released once this one can take over.
    pub replaces: Option<LaunchId>,
    /// Since when the worker has been started and without requests, as far as the steps have seen.
    pub idle_since: Option<Instant>,
    /// Whether the launch was released to give its GPUs to another endpoint.
    pub is_yielding: bool,
    pub phase: LaunchPhase,
    /// When the launch entered its phase.
    pub phase_since: Instant,
    /// Why the launch is in its phase, for status output. It is empty while the launch is active.
    pub phase_reason: String,
    /// When the launch was last started, resumed or adopted.
    pub ordered_at: Instant,
    /// Whether the launch has counted as a failure of its group, which makes its last output worth
    /// showing.
    pub has_failed: bool,
    /// Whether the provider has reported success for the latest start or resume.
    pub is_start_confirmed: bool,
    /// The worker in the latest snapshot of the pool, or `None` if it is not in the pool.
    pub worker: Option<WorkerSnapshot>,
    /// Whether the worker has been in the pool since `ordered_at`.
    has_joined: bool,
    /// Since when a serving worker has not been ready.
    unhealthy_since: Option<Instant>,
    /// Whether the provider has listed the launch as running since `ordered_at`.
    was_listed_running: bool,
    call_state: CallState,
    /// When the provider call that this phase needs is due, if it has yet to be made.
    call_due_at: Option<Instant>,
    /// The present pause between attempts to stop the launch, if one has failed.
    stop_retry_pause: Option<Duration>,
    /// Whether the provider says that it has stopped the launch, and no list has confirmed that.
    pub is_stop_unconfirmed: bool,
    /// Whether a list has shown the launch after its provider had reported it as stopped.
    has_outlived_a_stop: bool,
}

impl Launch {
    pub fn new(
        group: Option<usize>,
        provider_index: usize,
        price: f64,
        phase: LaunchPhase,
        now: Instant,
    ) -> Self {
        let mut launch = Self {
            group,
            provider_index,
            price,
            cold_price: 0.0,
            capacity: 0.0,
            is_outdated: false,
            revision: Arc::default(),
            gpus: None,
            has_old_template: false,
            has_yet_to_pass: false,
            may_be_starting_until: None,
            replaces: None,
            idle_since: None,
            is_yielding: false,
            phase,
            phase_since: now,
            phase_reason: String::new(),
            ordered_at: now,
            has_failed: false,
            is_start_confirmed: false,
            worker: None,
            has_joined: false,
            unhealthy_since: None,
            was_listed_running: false,
            call_state: CallState::Idle { since: now },
            call_due_at: None,
            stop_retry_pause: None,
            is_stop_unconfirmed: false,
            has_outlived_a_stop: false,
        };
        launch.enter(phase, "", now);
        launch
    }

    /// Moves the launch to a phase, and schedules the provider call that the phase needs. `why` is
    /// shown in status output, and is empty for a phase that is active (starting or serving).
    pub fn enter(&mut self, phase: LaunchPhase, why: impl Into<String>, now: Instant) {
        self.phase = phase;
        self.phase_since = now;
        self.phase_reason = why.into();
        self.stop_retry_pause = None;
        let needs_call = matches!(
            phase,
            LaunchPhase::Starting(StartKind::New | StartKind::Resumed)
                | LaunchPhase::Suspending
                | LaunchPhase::Stopping
        );
        self.call_due_at = needs_call.then_some(now);
        if let LaunchPhase::Starting(_) = phase {
            self.ordered_at = now;
            self.has_joined = false;
            self.was_listed_running = false;
            self.is_start_confirmed = false;
        }
    }

    /// Works out whether the launch is what its group would start now. If so, it takes the group's
    /// prices, unless it is rented and so has a price of its own.
    pub fn compare_with(&mut self, group: &GroupState) {
        let listed = &group.config.gpus;
        let has_listed_gpus = self.gpus.as_ref().is_none_or(|gpus| {
            gpus.is_empty() == listed.is_empty() && gpus.iter().all(|gpu| listed.contains(gpu))
        });
        let has_listed_place = has_listed_gpus && group.lists_host_of(self.provider_index);
        self.is_outdated =
            self.revision != group.revision || self.has_old_template || !has_listed_place;
        self.has_yet_to_pass &= !self.is_outdated && group.versions.proof.is_some();
        if self.is_outdated {
            self.replaces = None;
        } else if group.config.provider.cloud_account().is_none() {
            self.price = group.config.price;
            self.cold_price = group.config.cold_price;
        }
    }

    /// Returns the launch's group, unless the launch is outdated. An outdated launch says nothing
    /// about the group as it is now defined.
    pub fn current_group(&self) -> Option<usize> {
        self.group.filter(|_| !self.is_outdated)
    }

    /// Returns whether the launch is starting or serving.
    pub fn is_active(&self) -> bool {
        matches!(self.phase, LaunchPhase::Starting(_) | LaunchPhase::Serving)
    }

    /// Returns whether the launch is draining, or its provider is about to suspend or remove it.
    pub fn is_leaving(&self) -> bool {
        !self.is_active() && !self.is_stop_failing() && self.phase != LaunchPhase::Spare
    }

    /// Returns whether the launch's capacity can be planned with. It must be starting or serving,
    /// and not unhealthy for [`UNHEALTHY_GRACE`] or longer. A successor in a rolling update does
    /// not count while `replaces` is set.
    pub fn is_usable(&self, now: Instant) -> bool {
        self.is_active()
            && self.replaces.is_none()
            && self
                .unhealthy_since
                .is_none_or(|since| now - since < UNHEALTHY_GRACE)
    }

    /// Returns whether the worker has served for long enough to show that it works.
    pub fn is_seen_to_work(&self, now: Instant) -> bool {
        self.phase == LaunchPhase::Serving
            && now - self.phase_since >= SEEN_TO_WORK_AFTER
            && self.is_healthy()
            && !self.only_fails()
    }

    /// Returns whether the worker is in the pool and ready, and no operator has drained it.
    pub fn is_healthy(&self) -> bool {
        self.worker
            .as_ref()
            .is_some_and(|worker| worker.condition.is_ready() && !worker.drained)
    }

    /// Returns whether requests have failed on the worker and none has ever succeeded.
    pub fn only_fails(&self) -> bool {
        self.worker.as_ref().is_some_and(|worker| worker.only_fails)
    }

    /// Returns whether the provider's last attempt to stop the launch failed.
    pub fn is_stop_failing(&self) -> bool {
        self.stop_retry_pause.is_some()
    }

    /// Returns what kind of failure the loss of this launch would be.
    pub fn failure_kind(&self) -> FailureKind {
        if self.is_start_confirmed || self.has_joined {
            FailureKind::Crash
        } else {
            FailureKind::NotStarted
        }
    }

    /// Returns the dollars per hour that the launch costs in its present phase.
    pub fn current_price(&self) -> f64 {
        if self.phase == LaunchPhase::Spare {
            self.cold_price
        } else {
            self.price
        }
    }

    /// Returns the dollars per hour for each token a second of capacity, by which launches are
    /// ranked.
    pub fn price_per_capacity(&self) -> f64 {
        self.price / self.capacity
    }

    /// Gives up on the launch, moves it to `next_phase`, and returns the event to report.
    fn give_up(&mut self, next_phase: LaunchPhase, why: String, now: Instant) -> Event {
        // A launch that nobody expected to serve is no loss, and is not held against its group.
        let is_only_cleanup = next_phase == LaunchPhase::Stopping
            && matches!(
                self.phase,
                LaunchPhase::Starting(StartKind::Adopted)
                    | LaunchPhase::Draining(_)
                    | LaunchPhase::Spare
            );
        let event = if is_only_cleanup {
            Event::Warning(format!("is cleaned up: {why}"))
        } else {
            let ready_until = self.unhealthy_since.unwrap_or(now);
            Event::Lost {
                why: why.clone(),
                ready_for: (self.phase == LaunchPhase::Serving)
                    .then(|| ready_until - self.phase_since),
            }
        };
        self.enter(next_phase, why, now);
        event
    }
}

//! What the scaler has learned about a group (a kind of worker that it can start): how fast its
//! workers are, how long they take to start, and how they have failed.
//!
//! A launch (one ordered worker) *fails* if it is lost before it has been ready for a minute, or if
//! suspending it fails. That pauses the group with exponential backoff, from 1 s to 5 minutes. The
//! backoff ends once a worker ordered since the failure has been ready for a minute, or after half
//! an hour with no further failure.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::versions::{GroupSetup, Versions};
use crate::{
    config::{Group, SshHost},
    speed::Speed,
};

/// A worker that has been ready for this long was not in a crash loop.
pub const STABLE_AFTER: Duration = Duration::from_secs(60);
/// The first pause is short, so that a passing fault costs little.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// The longest pause bounds how late a recovery is noticed.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A backoff ends by itself after this long without another failure.
pub const BACKOFF_EXPIRY: Duration = Duration::from_secs(1800);

/// One group's config, and what the scaler has learned about it.
#[derive(Debug)]
pub struct GroupState {
    /// The group's config with the definition that is in use, which during a halted rollout is the
    /// previous one.
    pub config: Group,
    /// The hash of that definition.
    pub revision: Arc<str>,
    pub versions: Versions,
    /// The index by which the scaler's caller knows this group's provider, which starts its
    /// workers.
    pub provider_index: usize,
    /// The smoothed mean speed of the group's workers, once one has been measured.
    pub speed: Option<Speed>,
    /// Requests that one worker runs at once, as last reported or else as configured.
    pub slots: Option<u32>,
    pub context: LearnedContext,
    /// The room on the group's GPUs. It is set at each step.
    pub gpu_room: GpuRoom,
    /// Output tokens a second that one worker makes, measured or else estimated. It is a
    /// placeholder of 1 until the scaler's first step.
    pub capacity: f64,
    /// The usual time from the order for a new worker until it is ready. It begins as the
    /// configured value, if any, and moves halfway to each time that is measured.
    pub start_time: Option<Duration>,
    /// The usual time from the order to resume a suspended worker until it is ready. It is learned
    /// as `start_time` is.
    pub resume_time: Option<Duration>,
    /// The dollars per hour of the group's latest rented worker, if it has had one.
    pub true_price: Option<f64>,
    /// Set from a failure until the group has recovered.
    pub backoff: Option<Backoff>,
    /// The group's hosts on which the latest launch has failed.
    pub host_failures: HashMap<SshHost, HostFailure>,
    /// Other groups are preferred until this time, because a stable worker of this one was lost.
    pub avoid_until: Option<Instant>,
    /// How many launches this scaler has ordered of the group.
    pub launched: u64,
    /// How many of the group's launches have failed.
    pub failed: u64,
    pub dollars_spent: f64,
}

/// What the workers of a group's present definition have shown of their context length.
#[derive(Debug, Clone, Copy, Default)]
pub struct LearnedContext {
    /// The length in tokens that one of them last reported.
    pub reported: Option<u32>,
    /// The shortest length that no running worker could hold while one of them was serving.
    pub too_small_for: Option<u32>,
}

/// The room for more workers on a group's GPUs.
#[derive(Debug, Clone, Copy)]
pub struct GpuRoom {
    /// How many more workers fit on the free GPUs.
    pub workers: u32,
    /// Whether more GPUs may soon be free, because another endpoint is replacing or stopping a
    /// worker on them.
    pub may_grow: bool,
}

impl GpuRoom {
    /// The room of a group that lists neither GPUs nor hosts.
    pub const UNLIMITED: Self = Self {
        workers: u32::MAX,
        may_grow: false,
    };
}

/// A group's current run of failures.
#[derive(Debug)]
pub struct Backoff {
    /// When the failure that began the latest pause happened.
    pub failed_at: Instant,
    /// How long after `failed_at` the group may start no worker.
    pub pause: Duration,
    /// Why the latest launch failed.
    pub last_error: String,
    /// What the engine and sidecar of a failed launch last printed.
    pub last_output: Option<String>,
    /// How many of the pauses were for a [`FailureKind::Crash`].
    pub crashes: u32,
}

/// The latest of a run of failed launches on one host.
#[derive(Debug)]
pub struct HostFailure {
    pub failed_at: Instant,
    /// How long after `failed_at` the host gets no worker.
    pub pause: Duration,
    pub error: String,
}

/// How far a failed launch got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailureKind {
    /// The provider did not confirm the start, as when it has no machine free.
    NotStarted,
    /// The provider started the worker, which then did not work.
    Crash,
}

impl GroupState {
    pub fn new(config: Group, setup: GroupSetup) -> Self {
        let versions = Versions::new(config, setup);
        let definition = versions.in_use().clone();
        let config = definition.config;
        Self {
            revision: definition.revision,
            provider_index: definition.provider_index,
            versions,
            speed: None,
            slots: config.template.slots,
            context: LearnedContext::default(),
            gpu_room: GpuRoom::UNLIMITED,
            capacity: 1.0,
            start_time: config.start_time,
            resume_time: config.resume_time,
            true_price: None,
            backoff: None,
            host_failures: HashMap::new(),
            avoid_until: None,
            launched: 0,
            failed: 0,
            dollars_spent: 0.0,
            config,
        }
    }

    /// Takes over what was learned about the group before a reload, as far as it still holds.
    pub fn inherit(&mut self, earlier: Self) {
        self.launched = earlier.launched;
        self.failed = earlier.failed;
        self.dollars_spent = earlier.dollars_spent;
        self.capacity = earlier.capacity;
        self.avoid_until = earlier.avoid_until;
        // A time that the operator has just set replaces the learned one.
        if self.config.start_time == earlier.config.start_time {
            self.start_time = earlier.start_time;
        }
        if self.config.resume_time == earlier.config.resume_time {
            self.resume_time = earlier.resume_time;
        }
        if self.revision == earlier.revision {
            self.speed = earlier.speed;
            self.true_price = earlier.true_price;
            self.slots = earlier.slots;
            self.context = earlier.context;
        }
        // Any change to the group may be the fix for its failures.
        if self.config == earlier.config && self.revision == earlier.revision {
            self.backoff = earlier.backoff;
            self.host_failures = earlier.host_failures;
        }
        if self.versions.configured.revision == earlier.versions.configured.revision {
            self.versions.template = earlier.versions.template;
            self.versions.proven_template = earlier.versions.proven_template;
            self.versions.proof = earlier.versions.proof;
        }
    }

    /// Changes to the definition that `versions` now calls for, and forgets the failures so far.
    pub fn switch_definition(&mut self) {
        self.backoff = None;
        self.host_failures.clear();
        let definition = self.versions.in_use().clone();
        if definition.revision == self.revision {
            return;
        }
        self.config = definition.config;
        self.revision = definition.revision;
        self.provider_index = definition.provider_index;
        self.speed = None;
        self.true_price = None;
        self.slots = self.config.template.slots;
        self.context = LearnedContext::default();
        if !self.config.gpus.is_empty() || self.hosts().next().is_some() {
            // The room for this definition's workers is known only at the next step.
            self.gpu_room = GpuRoom {
                workers: 0,
                may_grow: true,
            };
        }
    }

    /// Returns the dollars per hour for each token a second of capacity, by which groups are
    /// ranked.
    pub fn price_per_capacity(&self) -> f64 {
        self.expected_price() / self.capacity
    }

    /// Returns the dollars per hour that the group's next worker is likely to cost.
    pub fn expected_price(&self) -> f64 {
        let limit = self.config.price;
        self.true_price.map_or(limit, |price| price.min(limit))
    }

    pub fn record_start_time(&mut self, took: Duration) {
        self.start_time = Some(moving_average(self.start_time, took));
    }

    pub fn record_resume_time(&mut self, took: Duration) {
        self.resume_time = Some(moving_average(self.resume_time, took));
    }

    /// Counts the failure of a launch that was ordered at `ordered_at`, and pauses the group.
    pub fn record_failure(
        &mut self,
        error: String,
        kind: FailureKind,
        ordered_at: Instant,
        now: Instant,
    ) {
        self.failed += 1;
        let crashes = u32::from(kind == FailureKind::Crash);
        let Some(backoff) = &mut self.backoff else {
            self.backoff = Some(Backoff {
                failed_at: now,
                pause: next_pause(None),
                last_error: error,
                last_output: None,
                crashes,
            });
            return;
        };
        backoff.last_error = error;
        // Launches that were ordered together lengthen the pause only once.
        if ordered_at >= backoff.failed_at {
            backoff.failed_at = now;
            backoff.pause = next_pause(Some(backoff.pause));
            backoff.crashes += crashes;
        }
    }

    /// Ends the backoff if this stable worker was ordered after the failure.
    pub fn record_stable_worker(&mut self, ordered_at: Instant) {
        self.backoff
            .take_if(|backoff| ordered_at >= backoff.failed_at);
    }

    /// Clears `backoff`, `avoid_until` and `host_failures` once they have run out.
    pub fn expire_penalties(&mut self, now: Instant) {
        self.backoff
            .take_if(|backoff| now - backoff.failed_at >= BACKOFF_EXPIRY);
        self.avoid_until.take_if(|until| *until <= now);
        self.expire_host_failures(now);
    }

    /// Returns the rest of the group's pause, or `None` if it is not paused.
    pub fn retry_in(&self, now: Instant) -> Option<Duration> {
        let backoff = self.backoff.as_ref()?;
        (backoff.failed_at + backoff.pause).checked_duration_since(now)
    }
}

/// Returns the next pause for a failing group or a failing stop: 1 s, 2 s, 4 s, up to 5 minutes.
pub fn next_pause(previous: Option<Duration>) -> Duration {
    previous.map_or(FIRST_PAUSE, |pause| (2 * pause).min(LONGEST_PAUSE))
}

/// Returns an average in which the latest time counts as much as all earlier ones together.
fn moving_average(average: Option<Duration>, latest: Duration) -> Duration {
    average.map_or(latest, |average| (average + latest) / 2)
}

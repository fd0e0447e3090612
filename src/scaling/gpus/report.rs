//! What a scaler tells the other endpoints: how firmly each of its launches (ordered workers) holds
//! its GPUs, and which GPUs it wants. A *group* is a kind of worker, a *spare* is a suspended worker,
//! and a worker *yields* by stopping so that another endpoint can have its GPUs.
//!
//! Four rules keep two endpoints from taking GPUs from each other in turn with no work done:
//!
//! - A worker yields only after it has been ready and without a request for `yield_after`.
//! - No worker yields while its own endpoint has requests waiting.
//! - Only waiting requests make another endpoint's worker yield. A forecast of the load does not.
//! - A group whose workers keep crashing makes others yield at most every 5 minutes.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::scope::{GpuScope, MachineOption};
use crate::{
    protocol::ids::LaunchId,
    scaling::{
        Scaler,
        capacity::ASSUMED_SLOTS,
        group::LONGEST_PAUSE,
        launch::{DrainReason, Launch, LaunchPhase},
        reason::Reason,
    },
};

/// After this many crashes in a row, a group's next worker is not worth another's start.
const CRASHES_TO_STOP_CLAIMING: u32 = 2;

/// One endpoint's part in the sharing of GPUs, as of its scaler's last step.
#[derive(Debug, Default)]
pub struct GpuReport {
    pub tenures: HashMap<LaunchId, GpuTenure>,
    /// How many running workers may yield, going by the endpoint's `min_workers`.
    pub surplus: u32,
    /// How many running workers of each group may yield, going by the group's `min_workers`.
    pub group_surplus: HashMap<Arc<str>, u32>,
    /// Whether a worker is being replaced or is leaving, so that GPUs will soon be free.
    pub will_free: bool,
    pub want: GpuWant,
}

/// How long a launch keeps its GPUs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum GpuTenure {
    /// The worker is starting, or its endpoint is using it.
    Busy,
    /// `min_workers` keeps the worker.
    Minimum,
    /// The worker has no requests, and yields from the given time on.
    Idle { yields_at: Instant, is_spare: bool },
    /// The endpoint has no `yield_after`. If no more requests come, `idle_after` releases the worker
    /// at the given time. That is `None` if something else keeps it.
    NeverYields { released_at: Option<Instant> },
    /// The worker is on its way out, and another endpoint may claim its GPUs.
    Offered,
    /// The worker is on its way out, but its endpoint may need the GPUs for another.
    Leaving,
    /// The provider has failed to stop the worker, which may still be running.
    StopFailed,
}

impl GpuTenure {
    /// Returns a key by which spares come first, and then the workers that have been idle longest.
    pub fn yield_order(self) -> Option<(bool, Instant)> {
        match self {
            Self::Idle {
                yields_at,
                is_spare,
            } => Some((!is_spare, yields_at)),
            _ => None,
        }
    }

    pub fn is_running_idle(self) -> bool {
        self.yield_order().is_some_and(|(is_running, _)| is_running)
    }
}

/// The workers that an endpoint would start if it had GPUs for them.
#[derive(Debug, Default)]
pub struct GpuWant {
    /// How many workers the endpoint lacks.
    pub missing_workers: u32,
    /// How many of those its waiting requests need.
    pub urgent_workers: u32,
    /// Since when requests have been waiting, if they are.
    pub waiting_since: Option<Instant>,
    /// The groups that could start them, best first, each with the number of workers that its
    /// other limits still allow.
    pub groups: Vec<(GpuScope, u32)>,
}

impl Scaler {
    /// Returns where a group's workers may go, or `None` if it has neither GPUs nor hosts.
    pub(super) fn gpu_scope(
        &self,
        group: usize,
        endpoint: &Arc<str>,
        now: Instant,
    ) -> Option<GpuScope> {
        let state = &self.groups[group];
        let config = &state.config;
        let per_host = config.workers_per_host();
        let machines = match per_host {
            Some(_) => self.usable_hosts(group, now),
            None if config.gpus.is_empty() => return None,
            None => vec![MachineOption {
                name: None,
                provider_index: state.provider_index,
                has_failed: false,
            }],
        };
        Some(GpuScope {
            endpoint: endpoint.clone(),
            group: config.name.clone(),
            machines,
            gpus: config.gpus.clone(),
            per_worker: config.gpus.len().min(config.gpus_per_worker as usize),
            per_machine: per_host.unwrap_or(u32::MAX) as usize,
        })
    }

    /// Makes the report. `scopes` has the result of [`Self::gpu_scope`] for each group.
    pub(super) fn gpu_report(&self, scopes: &[Option<GpuScope>], now: Instant) -> GpuReport {
        let is_working =
            |launch: &Launch| launch.phase == LaunchPhase::Serving && launch.is_usable(now);
        let working = self.count(is_working);
        let mut group_surplus = HashMap::new();
        for (group, state) in self.groups.iter().enumerate() {
            let working = self.count_in_group(group, is_working);
            let surplus = working.saturating_sub(state.config.min_workers);
            group_surplus.insert(state.config.name.clone(), surplus);
        }

        // A request can come and go between two steps, unseen by any worker's `idle_since`. So one
        // of several workers stays until the whole endpoint has been idle. `tenure` does the same
        // for an only worker.
        let yield_after = self.settings.yield_after;
        let keeps_one =
            working > 1 && !self.has_been_idle_for(yield_after.unwrap_or_default(), now);
        let minimum = self.settings.min_workers.max(keeps_one.into());
        let tenure = |id: &LaunchId, launch: &Launch| {
            let is_minimum =
                working <= self.settings.min_workers || group_surplus.get(id.group()) == Some(&0);
            self.tenure(launch, is_minimum, working == 1)
        };
        let launches = self.launches.iter();
        let with_gpus =
            launches.filter(|(_, launch)| launch.gpus.iter().any(|ids| !ids.is_empty()));
        GpuReport {
            tenures: with_gpus
                .map(|(id, launch)| (id.clone(), tenure(id, launch)))
                .collect(),
            surplus: working.saturating_sub(minimum),
            group_surplus,
            will_free: self
                .launches
                .values()
                .any(|launch| launch.replaces.is_some() || launch.is_leaving()),
            want: self.gpu_want(scopes, now),
        }
    }

    /// Tells whether the endpoint has had no request for this long.
    pub(super) fn has_been_idle_for(&self, time: Duration, now: Instant) -> bool {
        self.last_active_at.is_none_or(|at| now - at >= time)
    }

    fn tenure(&self, launch: &Launch, is_minimum: bool, is_last: bool) -> GpuTenure {
        let is_spare = launch.phase == LaunchPhase::Spare;
        match launch.phase {
            _ if launch.is_stop_failing() => return GpuTenure::StopFailed,
            LaunchPhase::Stopping
            | LaunchPhase::Draining(DrainReason::Surplus | DrainReason::Unwanted) => {
                let may_share = self.settings.yield_after.is_some() && self.lacking_workers() == 0;
                return if launch.is_yielding || may_share {
                    GpuTenure::Offered
                } else {
                    GpuTenure::Leaving
                };
            }
            LaunchPhase::Serving if is_minimum => return GpuTenure::Minimum,
            _ => {}
        }
        let Some(yield_after) = self.settings.yield_after else {
            let is_kept = self.settings.cold_workers > 0 || self.settings.min_load > 0.0;
            let is_unused =
                launch.phase == LaunchPhase::Serving && self.running + self.waiting == 0;
            let last_active_at = self.last_active_at.filter(|_| is_unused && !is_kept);
            return GpuTenure::NeverYields {
                released_at: last_active_at.and_then(|at| at.checked_add(self.settings.idle_after)),
            };
        };
        let can_yield = (is_spare || launch.phase == LaunchPhase::Serving)
            && launch.replaces.is_none()
            && self.sharing.waiting_since.is_none();
        let idle_since = launch.idle_since.filter(|_| can_yield);
        let endpoint_idle_since = self.last_active_at.filter(|_| is_last && !is_spare);
        let yields_at = idle_since.and_then(|since| {
            let since = since.max(endpoint_idle_since.unwrap_or(since));
            since.checked_add(yield_after)
        });
        yields_at.map_or(GpuTenure::Busy, |yields_at| GpuTenure::Idle {
            yields_at,
            is_spare,
        })
    }

    /// Returns how many workers the last step wanted, and could not start.
    fn lacking_workers(&self) -> u32 {
        match self.reason {
            Reason::Limited {
                missing_workers, ..
            } => missing_workers,
            Reason::LacksContext { .. } => 1,
            _ => 0,
        }
    }

    fn gpu_want(&self, scopes: &[Option<GpuScope>], now: Instant) -> GpuWant {
        let missing_workers = self.lacking_workers();
        if missing_workers == 0 {
            return GpuWant::default();
        }
        let (candidates, for_waiting) = match self.reason {
            Reason::LacksContext { tokens, .. } => (self.groups_that_may_hold(tokens), 1),
            _ => {
                let mut groups = Vec::from_iter(0..self.groups.len());
                // The bits of floats that are not negative sort as the floats do.
                groups.sort_by_key(|&group| self.groups[group].price_per_capacity().to_bits());
                (groups, self.workers_for_waiting_requests())
            }
        };
        let groups = candidates.into_iter().filter_map(|group| {
            let scope = scopes[group]
                .as_ref()
                .filter(|scope| scope.per_worker > 0)?;
            let room = self.room_apart_from_gpus(group, now);
            (room > 0 && !self.keeps_crashing(group, now)).then(|| (scope.clone(), room))
        });
        GpuWant {
            missing_workers,
            urgent_workers: for_waiting.min(missing_workers),
            waiting_since: self.sharing.waiting_since,
            groups: groups.collect(),
        }
    }

    fn keeps_crashing(&self, group: usize, now: Instant) -> bool {
        self.groups[group].backoff.as_ref().is_some_and(|backoff| {
            backoff.crashes >= CRASHES_TO_STOP_CLAIMING && now - backoff.failed_at < LONGEST_PAUSE
        })
    }

    /// Returns how many more workers it takes to give each waiting request a slot, beyond those that
    /// are starting. Requests that were refused or went to a fallback count as one.
    fn workers_for_waiting_requests(&self) -> u32 {
        let slots = self.groups.iter().filter_map(|group| group.slots).max();
        let slots = slots.unwrap_or(ASSUMED_SLOTS).max(1);
        let starting = self.count(|launch| matches!(launch.phase, LaunchPhase::Starting(_)));
        self.waiting.max(1).div_ceil(slots).saturating_sub(starting)
    }
}

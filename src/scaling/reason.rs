//! Puts into words why the pool has its size, and why it grows or shrinks, for the log and for
//! `usher status`.
//!
//! A *group* is a kind of worker that the scaler can start, and a *launch* is one worker that it
//! has ordered. *Adopted* workers were ordered by an earlier scaler, as before a restart. A *step*
//! is one round of the scaler's decisions, made four times a second.

use std::{fmt, sync::Arc, time::Instant};

use super::{Scaler, group::GroupState, launch::LaunchPhase, mix::Goal, target::ScalingTarget};

/// Why the pool has its present size.
#[derive(Debug, Clone, PartialEq)]
pub enum Reason {
    /// The scaler has not taken a step yet.
    New,
    /// Adopted workers have yet to join this gateway.
    Rejoining,
    /// Workers were adopted too recently for the demand on them to be known.
    LearningDemand,
    /// The gateway is stopping.
    Closing,
    /// There has been no request for `idle_after`, and this many workers are kept.
    Idle { workers: u32 },
    /// The capacity suits the load. Both are in output tokens a second.
    Balanced {
        load: f64,
        capacity: f64,
        is_for_bursts: bool,
    },
    /// This many workers are starting, and no more are needed.
    Starting { workers: u32 },
    /// More workers are needed than can be started.
    Limited {
        missing_workers: u32,
        limit: GrowthLimit,
    },
    /// A request needs a context of this many tokens, and no worker that has it can be started.
    LacksContext { tokens: u32, limit: GrowthLimit },
}

/// What keeps the scaler from starting the workers that it needs.
#[derive(Debug, Clone, PartialEq)]
pub enum GrowthLimit {
    /// The endpoint is at its `max_workers`, or every group is at its own.
    MaxWorkers,
    /// Another worker would exceed `max_price_per_hour`.
    Budget,
    Gpus,
    /// The group of this name would have room on hosts that cannot be used.
    Hosts(Arc<str>),
    /// The group of this name is backing off after failures.
    FailingGroup(Arc<str>),
    /// The rollout of the group of this name is halted, and its previous definition is not known.
    HaltedGroup(Arc<str>),
}

impl Reason {
    /// Returns whether two reasons differ only in their figures, which is not worth a log line.
    pub fn is_same_kind(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Limited { limit, .. }, Self::Limited { limit: other, .. })
            | (Self::LacksContext { limit, .. }, Self::LacksContext { limit: other, .. }) => {
                limit == other
            }
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::New => write!(f, "holding: nothing is known yet"),
            Self::Rejoining => write!(
                f,
                "holding: the workers from before this gateway's start are joining again"
            ),
            Self::LearningDemand => write!(
                f,
                "holding: nothing is released until demand has been watched for scale_down_after"
            ),
            Self::Closing => write!(f, "stopping every worker, since the gateway is stopping"),
            Self::Idle { workers: 0 } => write!(
                f,
                "holding at zero: it is idle, and the next request starts a worker"
            ),
            Self::Idle { workers } => write!(
                f,
                "holding at {workers}: it is idle, and min_workers or min_load keeps them"
            ),
            Self::Balanced {
                load,
                capacity,
                is_for_bursts,
            } => {
                let what = if *is_for_bursts {
                    "recurring bursts"
                } else {
                    "a load"
                };
                write!(
                    f,
                    "holding: the workers can make {capacity:.0} tokens/s, for {what} of {load:.0}"
                )
            }
            Self::Starting { workers } => write!(f, "holding: {workers} starting, which is enough"),
            Self::Limited {
                missing_workers,
                limit,
            } => write!(f, "{missing_workers} more wanted, but {limit}"),
            Self::LacksContext { tokens, limit } => write!(
                f,
                "a worker with a context of {tokens} tokens is wanted, but {limit}"
            ),
        }
    }
}

impl fmt::Display for GrowthLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MaxWorkers => write!(f, "max_workers allows no more"),
            Self::Budget => write!(f, "max_price_per_hour allows no more"),
            Self::Gpus => write!(f, "other workers have the GPUs"),
            Self::Hosts(name) => write!(f, "group {name} cannot use some of its hosts"),
            Self::FailingGroup(name) => write!(f, "group {name} is failing, and is tried slowly"),
            Self::HaltedGroup(name) => write!(f, "the rollout of group {name} is halted"),
        }
    }
}

impl Scaler {
    /// Returns how many more workers it would take to cover `shortfall` from the cheapest group, or
    /// to meet every group's `min_workers` if that takes more.
    pub(super) fn missing_workers(&self, shortfall: Goal, now: Instant) -> u32 {
        let for_target = if shortfall.is_met() {
            0
        } else {
            let worker_capacity = self
                .cheapest_group(|_| true)
                .map_or(f64::INFINITY, |group| self.groups[group].capacity);
            let for_capacity = (shortfall.capacity / worker_capacity).ceil() as u32;
            for_capacity.max(shortfall.min_workers)
        };
        let mut for_group_minimums = 0;
        for (group, state) in self.groups.iter().enumerate() {
            let usable = self.usable_in_group(group, now);
            for_group_minimums += state.config.min_workers.saturating_sub(usable);
        }
        for_target.max(for_group_minimums)
    }

    /// Returns why the pool has the size that this step has left it at.
    pub(super) fn explain_size(
        &self,
        target: &ScalingTarget,
        missing_workers: u32,
        now: Instant,
    ) -> Reason {
        let starting = self.count(|launch| matches!(launch.phase, LaunchPhase::Starting(_)));
        if missing_workers > 0 {
            Reason::Limited {
                missing_workers,
                limit: self.binding_limit(|_| true),
            }
        } else if starting > 0 {
            Reason::Starting { workers: starting }
        } else if target.is_idle {
            Reason::Idle {
                workers: self.usable(now).workers,
            }
        } else if self.is_learning_demand(target, now) {
            Reason::LearningDemand
        } else {
            Reason::Balanced {
                load: target.load,
                capacity: self.total_capacity(now),
                is_for_bursts: self.demand.estimate.is_for_bursts,
            }
        }
    }

    /// Returns why workers are about to be added.
    pub(super) fn explain_growth(&self, target: &ScalingTarget, now: Instant) -> String {
        let capacity = self.total_capacity(now);
        if self.usable(now).workers < self.settings.min_workers {
            format!("min_workers is {}", self.settings.min_workers)
        } else if capacity == 0.0 && !target.is_idle {
            "there are requests, and no worker".into()
        } else {
            let load = target.load;
            let percent = self.settings.target_util * 100.0;
            format!(
                "the load is {load:.0} tokens/s, above {percent:.0}% of the {capacity:.0} that the \
                 workers can make"
            )
        }
    }

    /// Returns why a surplus worker is about to be released.
    pub(super) fn explain_shrinking(&self, target: &ScalingTarget, now: Instant) -> String {
        if target.is_idle {
            let idle_after = self.settings.idle_after;
            format!("there has been no request for idle_after ({idle_after:?})")
        } else {
            let peak = target.recent_peak_load;
            let capacity = self.total_capacity(now);
            format!("the load has stayed at {peak:.0} tokens/s or less, of {capacity:.0}")
        }
    }

    /// Returns the limit that best explains why no more workers were started, of the groups that
    /// `include` accepts.
    pub(super) fn binding_limit(&self, include: impl Fn(usize) -> bool) -> GrowthLimit {
        // Failed launches are left out, so that a group that is full of them shows as failing.
        let mut groups_below_max = Vec::new();
        for (group, state) in self.groups.iter().enumerate() {
            let workers = self.count_in_group(group, |launch| !launch.has_failed);
            if include(group) && workers < state.config.max_workers {
                groups_below_max.push(state);
            }
        }
        if let Some(failing) = groups_below_max
            .iter()
            .find(|group| group.backoff.is_some())
        {
            GrowthLimit::FailingGroup(failing.config.name.clone())
        } else if let Some(halted) = groups_below_max
            .iter()
            .find(|group| group.versions.is_blocked())
        {
            GrowthLimit::HaltedGroup(halted.config.name.clone())
        } else if self.remaining_limits().max_workers == 0 || groups_below_max.is_empty() {
            GrowthLimit::MaxWorkers
        } else if groups_below_max
            .iter()
            .all(|group| group.gpu_room.workers == 0)
        {
            let lacks_hosts = |group: &&GroupState| {
                let mut hosts = group.hosts();
                hosts.any(|(_, provider_index)| self.list_errors.contains_key(&provider_index))
            };
            if groups_below_max.iter().all(lacks_hosts) {
                GrowthLimit::Hosts(groups_below_max[0].config.name.clone())
            } else {
                GrowthLimit::Gpus
            }
        } else if groups_below_max
            .iter()
            .any(|group| self.remaining_limits().affordable(group.config.price) == 0)
        {
            GrowthLimit::Budget
        } else {
            // A failed launch that has yet to be stopped fills its group.
            GrowthLimit::MaxWorkers
        }
    }
}

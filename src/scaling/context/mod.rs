//! Tracks which context lengths requests need, and which workers can hold them. A *group* is a kind
//! of worker that the scaler can start, and a *launch* is one worker that it has ordered.
//!
//! The load says nothing about a request that is too long for every running worker, since those may
//! be idle. So the gateway *asks* for that request's length, and `provide` starts one worker that
//! can hold it. Once that worker runs, nobody asks any more. The lengths of finished requests then
//! show that it is still needed. Both kinds of length are forgotten after `scale_down_after`.
//!
//! A group's context length is what its workers have reported, or else what its config says. A
//! group with neither may hold anything, so it is started to find out. If its workers report no
//! length, an ask that comes while they serve shows that they are too small for it.
//!
//! For example, a worker of 2,048 tokens is idle, and the gateway asks for 9,000. A worker of the
//! group with 32,768 is started. The last request of over 2,048 tokens finishes at 12:00, so by
//! default that worker can be released from 12:05.

mod provide;

use std::time::Instant;

use super::{
    Scaler,
    group::GroupState,
    launch::{Launch, LaunchPhase},
    request_lengths::{LongestRequests, RecentContexts},
    snapshot::PoolSnapshot,
};
use crate::protocol::ids::LaunchId;

/// Whether a worker can hold a request. A better fit compares as greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    TooSmall,
    Unknown,
    Holds,
}

impl Fit {
    fn of(context_length: u32, tokens: u32) -> Self {
        if tokens <= context_length {
            Self::Holds
        } else {
            Self::TooSmall
        }
    }
}

/// The context lengths that an endpoint's requests need.
#[derive(Debug, Default)]
pub struct ContextDemand {
    /// Lengths that no running worker could hold. They start workers, and keep them.
    asked: RecentContexts,
    /// Lengths of finished requests that some group is too small for. They only keep workers, since
    /// the tokens of a batch of prompts add up to more than any of them needs.
    finished: RecentContexts,
    /// The pool's record of finished requests at the scaler's last step.
    last_longest: LongestRequests,
    /// The longest context of the ready workers that the scaler did not launch, or 0.
    unmanaged_length: u32,
    /// The latest launch that was released to make room for a larger worker.
    released_for_room: Option<LaunchId>,
}

impl GroupState {
    fn context_length(&self) -> Option<u32> {
        self.context.reported.or(self.config.max_model_len)
    }

    /// Returns the longest request that a worker of this group may be able to hold.
    fn context_limit(&self) -> u32 {
        let too_small_for = self.context.too_small_for;
        self.context_length()
            .or(too_small_for.map(|tokens| tokens.saturating_sub(1)))
            .unwrap_or(u32::MAX)
    }

    fn fit(&self, tokens: u32) -> Fit {
        let fit = Fit::of(self.context_limit(), tokens);
        match self.context_length() {
            Some(_) => fit,
            None => fit.min(Fit::Unknown),
        }
    }
}

impl Scaler {
    /// Lists the longest request that each group may be able to hold. It leaves out the groups that
    /// the config allows no worker.
    pub fn context_limits(&self) -> Vec<u32> {
        let groups = self.groups.iter().filter(|group| self.is_allowed(group));
        groups.map(GroupState::context_limit).collect()
    }

    /// Takes in the context lengths in a snapshot of the pool.
    pub(super) fn observe_contexts(&mut self, snapshot: &PoolSnapshot, now: Instant) {
        self.learn_context_lengths(snapshot, now);
        let awaited = self.awaited_contexts(now);
        let limits = self.context_limits();
        let is_idle = self.is_idle(now);

        let demand = &mut self.context_demand;
        if is_idle {
            demand.asked = RecentContexts::default();
            demand.finished = RecentContexts::default();
        }
        // A start may take longer than `scale_down_after` or `idle_after`, and is not given up.
        for &tokens in snapshot.asked_contexts.iter().chain(&awaited) {
            if demand.asked.record(tokens, &limits, now) {
                self.last_active_at = Some(now);
            }
        }
        let longest = snapshot.traffic.longest;
        if let Some(tokens) = longest.since(&demand.last_longest)
            && limits.iter().any(|&limit| limit < tokens)
        {
            demand.finished.record(tokens, &limits, now);
        }
        demand.last_longest = longest;

        let max_age = self.settings.scale_down_after;
        demand.asked.forget_older_than(max_age, now);
        demand.finished.forget_older_than(max_age, now);
    }

    /// Returns whether some recent request needs this launch, because none of the launches that
    /// `can_stand_in` accepts is sure to hold it.
    pub(super) fn is_needed_for_context(
        &self,
        launch: &Launch,
        can_stand_in: impl Fn(&Launch) -> bool,
    ) -> bool {
        self.needed_contexts().any(|tokens| {
            let fit = self.launch_fit(launch, tokens);
            let is_as_good = |other: &Launch| match self.launch_fit(other, tokens) {
                Fit::Holds => true,
                other_fit => other_fit == fit && other.group == launch.group,
            };
            let mut others = self.launches.values().filter(|other| can_stand_in(other));
            fit != Fit::TooSmall && !others.any(is_as_good)
        })
    }

    /// Lists the groups that must keep a worker in any mix. For each needed length, that is the
    /// group of the cheapest launch among those that fit best.
    pub(super) fn groups_needed_for_context(&self, now: Instant) -> Vec<usize> {
        let mut kept: Vec<&Launch> = Vec::new();
        for tokens in self.needed_contexts() {
            let fit = |launch: &Launch| self.launch_fit(launch, tokens);
            if kept.iter().any(|launch| fit(launch) == Fit::Holds) {
                continue;
            }
            let best = self
                .launches
                .values()
                .filter(|launch| launch.is_usable(now) && fit(launch) != Fit::TooSmall)
                .max_by(|a, b| fit(a).cmp(&fit(b)).then(b.price.total_cmp(&a.price)));
            kept.extend(best);
        }
        kept.iter().filter_map(|launch| launch.group).collect()
    }

    /// Lists the recent lengths that only a launch can hold, the longest first.
    fn needed_contexts(&self) -> impl Iterator<Item = u32> {
        let demand = &self.context_demand;
        let mut lengths = [demand.asked.lengths(), demand.finished.lengths()].concat();
        lengths.retain(|&tokens| tokens > demand.unmanaged_length);
        lengths.sort_unstable();
        lengths.into_iter().rev()
    }

    /// Lists the asked lengths that only a starting worker may hold, in a group that is not failing.
    fn awaited_contexts(&self, now: Instant) -> Vec<u32> {
        let is_on_its_way = |launch: &Launch| {
            let group = launch.group.map(|group| &self.groups[group]);
            launch.phase != LaunchPhase::Serving && group.is_some_and(|g| g.backoff.is_none())
        };
        let mut lengths = self.context_demand.asked.lengths();
        lengths.retain(|&tokens| {
            let mut candidates = self.launches_that_may_hold(tokens, now).peekable();
            candidates.peek().is_some() && candidates.all(is_on_its_way)
        });
        lengths
    }

    fn launches_that_may_hold(&self, tokens: u32, now: Instant) -> impl Iterator<Item = &Launch> {
        self.launches.values().filter(move |launch| {
            launch.is_usable(now) && self.launch_fit(launch, tokens) != Fit::TooSmall
        })
    }

    fn launch_fit(&self, launch: &Launch, tokens: u32) -> Fit {
        let worker = launch.worker.as_ref();
        let reported = worker.and_then(|worker| worker.max_model_len);
        match (reported, launch.current_group()) {
            (Some(length), _) => Fit::of(length, tokens),
            (None, Some(group)) => self.groups[group].fit(tokens),
            (None, None) => Fit::Unknown,
        }
    }

    /// Returns whether the bounds and the budget would let an empty pool have a worker of a group.
    fn is_allowed(&self, group: &GroupState) -> bool {
        group.config.max_workers.min(self.settings.max_workers) > 0
            && group.config.price <= self.settings.max_price_per_hour
    }

    fn learn_context_lengths(&mut self, snapshot: &PoolSnapshot, now: Instant) {
        let shortest_ask = snapshot.asked_contexts.iter().copied().min();
        let mut unmanaged_length = 0;
        for worker in &snapshot.workers {
            if !worker.condition.is_ready() || worker.drained || worker.retired {
                continue;
            }
            let Some(launch) = worker.launch.as_ref().and_then(|id| self.launches.get(id)) else {
                unmanaged_length = unmanaged_length.max(worker.max_model_len.unwrap_or(0));
                continue;
            };
            let Some(group) = launch.current_group() else {
                continue;
            };
            let learned = &mut self.groups[group].context;
            learned.reported = worker.max_model_len.or(learned.reported);
            // An ask that is seen just after the worker became ready may have been made before.
            if launch.is_seen_to_work(now) {
                let asks = [learned.too_small_for, shortest_ask];
                learned.too_small_for = asks.into_iter().flatten().min();
            }
        }
        self.context_demand.unmanaged_length = unmanaged_length;
    }
}

//! Every reason to release a worker, and the move to a cheaper mix.

use std::{cmp::Reverse, time::Instant};

use super::{
    Scaler,
    launch::{DrainReason, Launch, Phase},
    mix::{self, EPSILON, Goal},
    target::Need,
};
use crate::protocol::ids::LaunchId;

/// Starts cost money and lose caches, so another mix has to save this share of what its new workers cost.
const WORTH_A_SWAP: f64 = 0.15;

impl Scaler {
    /// Releases what the need can do without, the dearest per token first.
    pub(super) fn shrink(&mut self, need: &Need, now: Instant) {
        if self.is_watching(need, now) {
            return;
        }
        let bargain = self.bargain(need, now);
        self.bargain_since = bargain.as_ref().map(|_| self.bargain_since.unwrap_or(now));
        // The workers that are to take over have to stay, although for now they are surplus.
        let planned = |launch: &Launch| {
            bargain
                .as_ref()
                .zip(launch.group)
                .map_or(0, |(counts, group)| counts[group])
        };
        while let Some(id) = self.first_to_go(
            |launch| self.is_surplus(launch, need, planned(launch), now),
            now,
        ) {
            let can_suspend = |group: usize| self.records[group].group.site.can_suspend();
            let may_stay = self
                .launches
                .get(&id)
                .is_some_and(|l| !l.is_outdated && l.group.is_some_and(can_suspend));
            let is_spare = may_stay && self.holding_the_model() <= self.settings.cold_workers;
            let why = self.why_shrink(need, now);
            self.release(
                &id,
                if is_spare {
                    DrainReason::Spare
                } else {
                    DrainReason::Surplus
                },
                &why,
                now,
            );
        }
        if self
            .bargain_since
            .take_if(|since| now - *since >= self.settings.scale_down_after)
            .is_some()
        {
            for (group, count) in bargain.into_iter().flatten().enumerate() {
                let missing = count.saturating_sub(self.counted_in(group, now));
                self.start(group, missing, "it is cheaper than what is running", now);
            }
        }
    }

    /// For a pool that was inherited under wider bounds.
    pub(super) fn enforce_bounds(&mut self, now: Instant) {
        loop {
            let active = self.sum(Launch::is_active);
            let is_over = active.workers > self.settings.max_workers
                || active.price > self.settings.max_price_per_hour + EPSILON;
            let is_crowded = |group: usize| {
                self.sum(|launch| launch.is_active() && launch.group == Some(group))
                    .workers
                    > self.records[group].group.max_workers
            };
            let crowded = (0..self.records.len()).find(|&group| is_crowded(group));
            let is_stale = |launch: &Launch| launch.is_outdated && launch.phase != Phase::Serving;
            let has_to_go = |launch: &Launch| match crowded {
                Some(group) => launch.group == Some(group),
                None => is_over || is_stale(launch),
            };
            let Some(id) = self.first_to_go(has_to_go, now) else {
                return;
            };
            match (
                crowded,
                is_over && active.workers > self.settings.max_workers,
            ) {
                (None, true) => self.release(
                    &id,
                    DrainReason::Surplus,
                    "the pool is above max_workers",
                    now,
                ),
                (None, false) if !is_over => self.release(
                    &id,
                    DrainReason::Unwanted,
                    "its definition is outdated",
                    now,
                ),
                _ => self.release(
                    &id,
                    DrainReason::Unwanted,
                    "the pool is above a max_workers or max_price_per_hour",
                    now,
                ),
            }
        }
    }

    pub(super) fn release(&mut self, id: &LaunchId, fate: DrainReason, why: &str, now: Instant) {
        let Some(launch) = self.launches.get_mut(id) else {
            return;
        };
        if let Some(event) = launch.give_up_if_sick(now) {
            return self.handle(id, event, now);
        }
        let phase = match launch.phase {
            Phase::Stopped => Phase::Stopping,
            Phase::Starting(_) => Phase::Draining(DrainReason::Unwanted),
            _ => Phase::Draining(fate),
        };
        launch.enter(phase, why, now);
        let verb = if phase == Phase::Draining(DrainReason::Spare) {
            "making a spare of"
        } else {
            "releasing"
        };
        self.note(format!("{verb} {id}: {why}"), false, now);
    }

    /// A restarted gateway knows nothing of the demand that its workers were started for.
    pub(super) fn is_watching(&self, need: &Need, now: Instant) -> bool {
        !need.is_idle
            && self
                .adopted_at
                .is_some_and(|at| now - at < self.settings.scale_down_after)
    }

    fn first_to_go(&self, which: impl Fn(&Launch) -> bool, now: Instant) -> Option<LaunchId> {
        let standing = |launch: &Launch| {
            let open = launch.sighting.as_ref().map_or(0, |seen| seen.open);
            let dearness =
                Reverse([launch.price / launch.capacity, launch.price].map(f64::to_bits));
            (
                launch.counts(now) && !launch.only_fails(),
                !launch.is_outdated,
                dearness,
                launch.phase == Phase::Serving,
                open,
                Reverse(launch.ordered),
            )
        };
        let mut active: Vec<_> = self
            .launches
            .iter()
            .filter(|(_, launch)| launch.is_active())
            .collect();
        active.sort_by_key(|(_, launch)| standing(launch));
        // Workers of one group and phase are alike, so asking about one is enough, in a pool of any size.
        active.dedup_by_key(|(_, launch)| {
            (
                launch.group,
                launch.is_outdated,
                launch.phase == Phase::Serving,
                launch.counts(now),
            )
        });
        active
            .into_iter()
            .find(|(_, launch)| which(launch))
            .map(|(id, _)| id.clone())
    }

    /// A ready worker is not given up for one that is only starting.
    fn is_surplus(&self, launch: &Launch, need: &Need, planned: u32, now: Instant) -> bool {
        let is_starting = launch.phase != Phase::Serving;
        let stands_in = |other: &Launch| {
            !std::ptr::eq(other, launch)
                && other.counts(now)
                && (is_starting || other.phase == Phase::Serving)
        };
        let (rest, in_group) = (
            self.sum(stands_in),
            self.sum(|other| stands_in(other) && other.group == launch.group),
        );
        let least = launch
            .group
            .map_or(0, |group| self.records[group].group.min_workers)
            .max(planned);
        let is_a_coming_spare =
            is_starting && self.holding_the_model() <= self.settings.cold_workers;
        let is_covered = rest.capacity + EPSILON >= need.to_keep
            && rest.workers >= need.workers
            && in_group.workers >= least;
        is_covered && !is_a_coming_spare && launch.replaces.is_none()
    }

    /// The best mix for the need, if it is enough of a saving.
    fn bargain(&self, need: &Need, now: Instant) -> Option<Vec<u32>> {
        if self.records.len() < 2 {
            return None;
        }
        let (max_workers, budget) = (self.settings.max_workers, self.settings.max_price_per_hour);
        let mut goal = Goal {
            capacity: need.to_keep,
            workers: need.workers,
            max_workers,
            budget,
        };
        let mut offers = Vec::new();
        for (index, record) in self.records.iter().enumerate() {
            let is_open = record.retry_in(now).is_none() && record.shunned_until.is_none();
            let most = if is_open {
                record.group.max_workers
            } else {
                self.counted_in(index, now)
            };
            let offer = self.offer(index, most.saturating_sub(record.group.min_workers));
            goal = goal.less(&offer, record.group.min_workers);
            offers.push(offer);
        }
        let (mut counts, mut saving, mut outlay) = (mix::cheapest(&offers, goal), 0.0, 0.0);
        for (index, (count, offer)) in counts.iter_mut().zip(&offers).enumerate() {
            goal = goal.less(offer, *count);
            *count += self.records[index].group.min_workers;
            let change = offer.price * (f64::from(*count) - f64::from(self.counted_in(index, now)));
            (saving, outlay) = (saving - change, outlay + change.max(0.0));
        }
        (goal.is_met() && saving > WORTH_A_SWAP * outlay + EPSILON).then_some(counts)
    }
}

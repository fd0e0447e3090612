//! Every reason to start a worker. Each start passes through [`Scaler::room`], so none can break a bound or the budget.

use std::time::Instant;

use super::{
    Scaler,
    launch::{DrainReason, Launch, Origin, Phase},
    mix::{self, EPSILON, Goal, Offer},
    target::Need,
};
use crate::protocol::ids::LaunchId;

/// One in so many workers is replaced at a time.
const UPDATE_SHARE: u32 = 4;

impl Scaler {
    /// Covers the need with what is draining, then with spares, and then with new workers. Returns what is lacking.
    pub(super) fn grow(&mut self, need: &Need, now: Instant) -> Goal {
        for group in 0..self.records.len() {
            let (least, why) = (
                self.records[group].group.min_workers,
                "its group's min_workers",
            );
            while self.counted_in(group, now) < least
                && (self.reuse(Some(group), why, now) || self.start(group, 1, why, now).is_some())
            {
            }
        }
        if self.lack(need, now).is_met() {
            return self.lack(need, now);
        }
        let why = self.why_grow(need, now);
        while !self.lack(need, now).is_met() && self.reuse(None, &why, now) {}
        for takes_shunned in [false, true] {
            let offer = |group: usize| {
                let is_open = takes_shunned || self.records[group].shunned_until.is_none();
                self.offer(group, if is_open { self.room(group, now) } else { 0 })
            };
            let offers: Vec<_> = (0..self.records.len()).map(offer).collect();
            for (group, count) in mix::cheapest(&offers, self.lack(need, now))
                .into_iter()
                .enumerate()
            {
                self.start(group, count, &why, now);
            }
        }
        self.lack(need, now)
    }

    /// Replaces outdated workers, a few at a time. A definition that fails takes at most one old worker with it.
    pub(super) fn update(&mut self, now: Instant) {
        self.finish_replacements(now);
        let is_replaced = |id| {
            self.launches
                .values()
                .any(|launch| launch.replaces.as_ref() == Some(id))
        };
        let mut outdated = self
            .launches
            .iter()
            .filter(|(_, launch)| launch.is_outdated && launch.phase == Phase::Serving);
        let Some((old, group)) = outdated
            .find(|(id, _)| !is_replaced(*id))
            .map(|(id, old)| (id.clone(), old.group))
        else {
            return;
        };
        let why = "its definition is outdated";
        let Some(group) = group.or_else(|| self.cheapest_group(|_| true)) else {
            return self.release(&old, DrainReason::Unwanted, why, now);
        };
        let batch =
            (self.sum(|launch| launch.phase == Phase::Serving).workers / UPDATE_SHARE).max(1);
        if self.sum(|launch| launch.replaces.is_some()).workers >= batch {
            return;
        }
        let is_unsettled = |launch: &Launch| match launch.phase {
            Phase::Serving => !launch.is_outdated && !launch.is_proven(now),
            phase => phase != Phase::Stopped,
        };
        if let Some(new) = self.start(group, 1, &format!("to replace {old}, since {why}"), now) {
            self.launches
                .entry(new)
                .and_modify(|new| new.replaces = Some(old));
        } else if self.records[group].trouble.is_none() && self.sum(is_unsettled).workers == 0 {
            self.release(
                &old,
                DrainReason::Unwanted,
                &format!("{why}, and there is no room for its successor beside it"),
                now,
            );
        }
    }

    pub(super) fn keep_spares(&mut self, now: Instant) {
        let (held, wanted) = (self.holding_the_model(), self.settings.cold_workers);
        let spares = self
            .launches
            .iter()
            .filter(|(_, launch)| launch.phase == Phase::Stopped);
        let useless =
            spares.max_by_key(|(_, spare)| (spare.is_outdated, spare.cold_price.to_bits()));
        if let Some(id) = useless
            .filter(|(_, spare)| spare.is_outdated || held > wanted)
            .map(|(id, _)| id.clone())
        {
            self.release(
                &id,
                DrainReason::Unwanted,
                "cold_workers does not need it",
                now,
            );
        } else if held < wanted
            && let Some(group) = self.cheapest_group(|g| {
                self.records[g].group.site.can_suspend() && self.room(g, now) > 0
            })
        {
            self.start(group, wanted - held, "as a spare, for cold_workers", now);
        }
    }

    pub(super) fn holding_the_model(&self) -> u32 {
        let stays = |phase| {
            !matches!(
                phase,
                Phase::Draining(DrainReason::Surplus | DrainReason::Unwanted) | Phase::Stopping
            )
        };
        self.sum(|launch| stays(launch.phase) && launch.replaces.is_none())
            .workers
    }

    /// Starts as many of `count` as there is room for, and returns the last.
    pub(super) fn start(
        &mut self,
        group: usize,
        count: u32,
        why: &str,
        now: Instant,
    ) -> Option<LaunchId> {
        let (count, mut last) = (count.min(self.room(group, now)), None);
        let record = &mut self.records[group];
        for _ in 0..count {
            let ids = std::iter::repeat_with(|| {
                self.serial = self.serial.wrapping_add(1);
                LaunchId::new(&record.group.name, self.mark, self.serial)
            });
            let id = { ids }.find(|id| !self.launches.contains_key(id))?;
            let mut launch = Launch::new(
                Some(group),
                record.site,
                record.group.price,
                Phase::Starting(Origin::Fresh),
                now,
            );
            (launch.cold_price, launch.capacity) = (record.group.cold_price, record.capacity);
            self.launches.insert(id.clone(), launch);
            last = Some(id);
        }
        record.launched += u64::from(count);
        record.gpu_room -= count;
        let name = &record.group.name;
        let text = format!("starting {count} of group {name}: {why}");
        last.inspect(|_| self.note(text, false, now))
    }

    /// How many more of a group may start now. Every launch counts until it is gone, whatever its state.
    pub(super) fn room(&self, group: usize, now: Instant) -> u32 {
        let record = &self.records[group];
        let own = |which: &dyn Fn(&Launch) -> bool| {
            self.sum(|launch| launch.group == Some(group) && which(launch))
                .workers
        };
        let trusted = match &record.trouble {
            None => u32::MAX,
            Some(_) if record.retry_in(now).is_some() => 0,
            // After a failure, one at a time, and one more for each that has proved itself since.
            Some(trouble) => {
                (1 + own(&|launch| launch.is_proven(now) && launch.ordered >= trouble.since))
                    .saturating_sub(own(&|launch| {
                        launch.is_blamed
                            || (launch.is_active() && !launch.is_proven(now) && !launch.is_outdated)
                    }))
            }
        };
        self.limits()
            .affords(record.group.price)
            .min(record.group.max_workers.saturating_sub(own(&|_| true)))
            .min(trusted)
            .min(record.gpu_room)
    }

    pub(super) fn offer(&self, group: usize, most: u32) -> Offer {
        Offer {
            price: self.records[group].group.price,
            capacity: self.records[group].capacity,
            most,
        }
    }

    /// What is left of the endpoint's bound and budget.
    pub(super) fn limits(&self) -> Goal {
        let (all, settings) = (self.sum(|_| true), &self.settings);
        let (max_workers, budget) = (
            settings.max_workers.saturating_sub(all.workers),
            settings.max_price_per_hour - all.price,
        );
        Goal {
            capacity: 0.0,
            workers: 0,
            max_workers,
            budget,
        }
    }

    pub(super) fn cheapest_group(&self, which: impl Fn(usize) -> bool) -> Option<usize> {
        let price = |&group: &usize| self.records[group].price_per_token().to_bits();
        (0..self.records.len())
            .filter(|&group| which(group))
            .min_by_key(price)
    }

    fn lack(&self, need: &Need, now: Instant) -> Goal {
        let have = self.counted(now);
        Goal {
            capacity: need.to_have - have.capacity,
            workers: need.workers.saturating_sub(have.workers),
            ..self.limits()
        }
    }

    /// Puts one draining worker or spare back to work.
    fn reuse(&mut self, group: Option<usize>, why: &str, now: Instant) -> bool {
        let (budget, active) = (self.limits().budget, self.sum(Launch::is_active).workers);
        let is_fit = |launch: &Launch| match (
            launch.phase,
            launch.group.map(|group| &self.records[group]),
        ) {
            (Phase::Draining(DrainReason::Spare | DrainReason::Surplus), _) => launch.is_healthy(),
            (Phase::Stopped, Some(record)) => {
                record.retry_in(now).is_none()
                    && launch.price - launch.cold_price <= budget + EPSILON
            }
            _ => false,
        };
        let fit = self.launches.iter().filter(|(_, launch)| {
            active < self.settings.max_workers
                && !launch.is_outdated
                && (group.is_none() || launch.group == group)
                && is_fit(launch)
        });
        let best = fit.min_by_key(|(_, launch)| {
            (
                launch.phase == Phase::Stopped,
                (launch.price / launch.capacity).to_bits(),
            )
        });
        let Some(id) = best.map(|(id, _)| id.clone()) else {
            return false;
        };
        let Some(launch) = self.launches.get_mut(&id) else {
            return false;
        };
        let (phase, verb) = match launch.phase {
            Phase::Stopped => (Phase::Starting(Origin::Resumed), "resuming"),
            _ => (Phase::Serving, "keeping"),
        };
        launch.enter(phase, "", now);
        self.note(format!("{verb} {id}: {why}"), false, now);
        true
    }

    fn finish_replacements(&mut self, now: Instant) {
        let pairs = self
            .launches
            .iter()
            .filter_map(|(new, launch)| Some((new.clone(), launch.replaces.clone()?)));
        for (new, old) in pairs.collect::<Vec<_>>() {
            let old_serves = self.launches.get(&old).is_some_and(Launch::is_active);
            let Some(launch) = self.launches.get_mut(&new) else {
                continue;
            };
            let is_trusted = launch
                .group
                .is_some_and(|group| self.records[group].trouble.is_none());
            let is_proven = is_trusted && launch.is_proven(now);
            launch.replaces.take_if(|_| {
                is_proven
                    || !old_serves
                    || !matches!(launch.phase, Phase::Starting(_) | Phase::Serving)
            });
            if is_proven && old_serves {
                self.release(
                    &old,
                    DrainReason::Unwanted,
                    &format!("{new} has replaced it"),
                    now,
                );
            }
        }
    }
}

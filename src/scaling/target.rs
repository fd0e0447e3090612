//! From a census to capacities, and from the demand to what the launched workers have to cover.

use std::time::{Duration, Instant};

use super::{
    Scaler,
    capacity::ASSUMED_SLOTS,
    demand::{Load, Moment},
    launch::{Launch, Origin, Phase},
};
use crate::{scaling::PoolSnapshot, speed::Speed};

/// A group's speed moves this far toward its workers' at each step, which evens out about ten seconds.
const SMOOTHING: f64 = 0.025;
/// Learned speeds wobble, and each wobble would otherwise start or release a worker for `min_load`.
const FLOOR_MARGIN: f64 = 1.15;
/// If no request has ended this long after the first worker got ready, requests are long, and slots are what counts.
const FIRST_ANSWER: Duration = Duration::from_secs(3);

/// Output tokens a second that the launched workers should be able to make.
#[derive(Debug, Clone, Copy)]
pub struct Need {
    /// Below this they grow, and above `to_keep` they shrink.
    pub to_have: f64,
    pub to_keep: f64,
    pub workers: u32,
    /// The endpoint's whole load, now and at its recent highest.
    pub load: f64,
    pub lately: f64,
    pub is_idle: bool,
}

/// Some launches, summed.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sum {
    pub workers: u32,
    pub capacity: f64,
    pub price: f64,
}

impl Scaler {
    pub(super) fn sum(&self, which: impl Fn(&Launch) -> bool) -> Sum {
        self.launches
            .values()
            .filter(|launch| which(launch))
            .fold(Sum::default(), |sum, launch| Sum {
                workers: sum.workers + 1,
                capacity: sum.capacity + launch.capacity,
                price: sum.price + launch.price_now(),
            })
    }

    /// The launches whose capacity can be planned with.
    pub(super) fn counted(&self, now: Instant) -> Sum {
        self.sum(|launch| launch.counts(now))
    }

    /// How many of those are of this group.
    pub(super) fn counted_in(&self, group: usize, now: Instant) -> u32 {
        self.sum(|launch| launch.group == Some(group) && launch.counts(now))
            .workers
    }

    pub(super) fn survey(&mut self, census: PoolSnapshot, now: Instant) -> Moment {
        let PoolSnapshot {
            traffic,
            running,
            waiting,
            speed,
            workers,
        } = census;
        self.yardstick.learn(traffic);
        self.launches
            .values_mut()
            .for_each(|launch| launch.sighting = None);
        let mut others = Vec::new();
        for seen in workers {
            match seen
                .launch
                .as_ref()
                .and_then(|id| self.launches.get_mut(id))
            {
                Some(launch) => launch.sighting = Some(seen),
                None if seen.condition.is_ready() && !seen.drained && !seen.retired => {
                    let slots = seen.slots.unwrap_or(ASSUMED_SLOTS);
                    others.push((
                        self.yardstick.capacity(seen.speed.unwrap_or(speed), slots),
                        slots,
                    ));
                }
                None => {}
            }
        }
        self.outside = others.iter().fold(0.0, |sum, (capacity, _)| sum + capacity);
        self.rate_groups(speed);

        for launch in self.launches.values_mut() {
            let seen = launch.sighting.as_ref();
            let (record, slots) = (
                launch.group.map(|group| &self.records[group]),
                seen.and_then(|seen| seen.slots),
            );
            let slots = slots
                .or(record.and_then(|record| record.slots))
                .unwrap_or(ASSUMED_SLOTS);
            launch.capacity = match record.filter(|_| !launch.is_outdated) {
                Some(record) => record.capacity,
                None => self
                    .yardstick
                    .capacity(seen.and_then(|seen| seen.speed).unwrap_or(speed), slots),
            };
            others.extend(launch.is_active().then_some((launch.capacity, slots)));
        }
        self.yardstick.set_typical(speed, others.into_iter());

        self.waiting = waiting;
        if std::mem::replace(&mut self.asked, traffic.asked) != traffic.asked
            || running + waiting > 0
        {
            self.last_request = Some(now);
        }
        let capacity = self.outside
            + self
                .sum(|launch| launch.phase == Phase::Serving && launch.is_healthy())
                .capacity;
        self.serving_since = (capacity > 0.0).then(|| self.serving_since.unwrap_or(now));
        // A start may take longer than `idle_after`, and the next request should not have to wait for another.
        let is_coming = |launch: &Launch| {
            let is_trusted = launch
                .group
                .is_some_and(|group| self.records[group].trouble.is_none());
            is_trusted
                && matches!(
                    launch.phase,
                    Phase::Starting(Origin::Fresh | Origin::Resumed)
                )
        };
        let is_idle = self.is_idle(now);
        if !is_idle && capacity == 0.0 && self.launches.values().any(is_coming) {
            self.last_request = Some(now);
        }
        let start_time = self
            .records
            .iter()
            .filter_map(|record| record.start_time)
            .min()
            .unwrap_or_default();
        Moment {
            traffic,
            running,
            waiting,
            capacity: capacity / self.yardstick.standard,
            start_time,
            is_idle,
        }
    }

    fn is_idle(&self, now: Instant) -> bool {
        self.last_request
            .is_none_or(|at| now - at >= self.settings.idle_after)
    }

    pub(super) fn need(&self, now: Instant) -> Need {
        let is_idle = self.is_idle(now);

        let Load {
            now: load,
            lately,
            ceiling,
            ..
        } = self.demand.load;
        let [load, lately, ceiling] = [load, lately, ceiling].map(|load| {
            if is_idle {
                0.0
            } else {
                load * self.yardstick.standard
            }
        });
        let floor =
            self.settings.min_load / self.yardstick.standard_writing * self.yardstick.standard;
        let util = self.settings.target_util;
        let have = self.outside + self.counted(now).capacity;
        let has_served = self
            .serving_since
            .is_some_and(|since| now - since >= FIRST_ANSWER);
        let knows_speed = self.records.iter().any(|record| record.speed.is_some());
        // Without data, a request wakes one worker and no more.
        let (to_have, to_keep) = if has_served || self.yardstick.has_seen_a_request() {
            (
                (load / util)
                    .min(have.max(ceiling / util))
                    .max(floor / util),
                lately.max(floor * FLOOR_MARGIN) / util,
            )
        } else {
            (
                if knows_speed { floor / util } else { 0.0 },
                floor * FLOOR_MARGIN / util,
            )
        };
        let needs_one = (!is_idle || floor > 0.0) && self.outside == 0.0;
        Need {
            to_have: to_have - self.outside,
            to_keep: to_keep - self.outside,
            workers: self.settings.min_workers.max(needs_one.into()),
            load: load.max(floor),
            lately: lately.max(floor),
            is_idle,
        }
    }

    /// A group that has not been measured is taken to be like one that has, apart from their configured `speed`.
    fn rate_groups(&mut self, typical: Speed) {
        for (index, record) in self.records.iter_mut().enumerate() {
            let own = self
                .launches
                .values()
                .filter(|launch| launch.group == Some(index) && !launch.is_outdated);
            let (mut mean, mut count) = (None::<Speed>, 0.0);
            for seen in own
                .filter_map(|launch| launch.sighting.as_ref())
                .filter(|seen| seen.condition.is_ready())
            {
                record.slots = seen.slots.or(record.slots);
                if let Some(speed) = seen.speed {
                    count += 1.0;
                    mean = Some(mean.map_or(speed, |mean| mean.toward(speed, 1.0 / count)));
                }
            }
            record.speed = mean
                .map(|mean| record.speed.map_or(mean, |old| old.toward(mean, SMOOTHING)))
                .or(record.speed);
        }
        let measured = self
            .records
            .iter()
            .find_map(|record| Some((record.speed?, record.group.speed)));
        let (known, its_hint) = measured.unwrap_or((typical, 1.0));
        let usual_slots = self
            .records
            .iter()
            .find_map(|record| record.slots)
            .unwrap_or(ASSUMED_SLOTS);
        for (index, record) in self.records.iter_mut().enumerate() {
            let hinted = if record.speed.is_some() {
                1.0
            } else {
                record.group.speed / its_hint
            };
            let (speed, slots) = (
                record.speed.unwrap_or(known),
                record.slots.unwrap_or(usual_slots).max(1),
            );
            record.capacity = hinted * self.yardstick.capacity(speed, slots);
            if index == 0 {
                self.yardstick.standard = record.capacity;
                self.yardstick.standard_writing =
                    hinted * f64::from(slots) / speed.step(slots.into());
            }
        }
    }
}

//! The first stage of a scaler's step: reads a snapshot of the pool, and works out the capacity of
//! each group and each worker, in output tokens a second.
//!
//! A *step* is one round of the scaler's decisions, made four times a second. A *group* is a kind
//! of worker that the scaler can start, and a *launch* is one worker that it has ordered. A launch
//! is *outdated* if its group's definition has changed since.

use std::time::Instant;

use super::{
    Scaler,
    arrivals::PoolSample,
    capacity::{ASSUMED_SLOTS, CapacityModel, WorkerSize},
    demand::Demand,
    launch::{Launch, LaunchPhase, StartKind},
    snapshot::{PoolSnapshot, WorkerSnapshot},
};
use crate::speed::Speed;

/// At each step a group's speed moves this share of the way to its workers' mean. At four steps a
/// second, that averages over about ten seconds.
const SPEED_SMOOTHING: f64 = 0.025;

impl Scaler {
    /// Takes in a snapshot of the pool, updates the capacities and the time of last use, and
    /// returns what the demand estimate needs of the snapshot.
    pub(super) fn observe_pool(&mut self, snapshot: PoolSnapshot, now: Instant) -> PoolSample {
        let PoolSnapshot {
            traffic,
            running,
            waiting,
            speed: pool_speed,
            workers,
            evidence,
            asked_contexts: _,
        } = snapshot;
        self.observe_evidence(evidence);
        let finished_before = self.capacity_model.finished_requests();
        if traffic.finished > finished_before {
            self.last_finished_at = Some(now);
        } else if traffic.finished < finished_before {
            // The endpoint has left the config, and its pool's totals have gone with it.
            self.capacity_model = CapacityModel::new();
            self.demand = Demand::default();
        }
        self.capacity_model.learn_requests(traffic);

        let mut sizes = self.match_workers_to_launches(workers, pool_speed);
        self.unmanaged_capacity = sizes.iter().fold(0.0, |sum, size| sum + size.capacity);
        self.learn_group_speeds();
        self.update_group_capacities(pool_speed);
        self.update_launch_capacities(pool_speed, &mut sizes);
        self.capacity_model.set_typical_worker(pool_speed, &sizes);

        let has_new_requests = traffic.requests != self.request_count;
        if has_new_requests || running + waiting > 0 {
            self.last_active_at = Some(now);
        }
        self.request_count = traffic.requests;
        self.waiting = waiting;
        self.running = running;

        let ready =
            self.totals(|launch| launch.phase == LaunchPhase::Serving && launch.is_healthy());
        let ready_capacity = self.unmanaged_capacity + ready.capacity;
        self.serving_since = (ready_capacity > 0.0).then_some(self.serving_since.unwrap_or(now));

        // The wait for a first worker does not count as idle. A start may take longer than
        // `idle_after`, and the next request should not have to wait for another.
        let is_idle = self.is_idle(now);
        if !is_idle && ready_capacity == 0.0 && self.is_a_worker_on_its_way() {
            self.last_active_at = Some(now);
        }

        let start_times = self.groups.iter().filter_map(|group| group.start_time);
        PoolSample {
            traffic,
            running,
            waiting,
            ready_capacity: ready_capacity / self.capacity_model.standard_capacity,
            start_time: start_times.min().unwrap_or_default(),
            is_idle,
            break_even_share: self.break_even_share(),
        }
    }

    /// Gives each launch the snapshot of its worker, and returns the sizes of the workers that take
    /// requests but that this scaler did not launch.
    fn match_workers_to_launches(
        &mut self,
        workers: Vec<WorkerSnapshot>,
        pool_speed: Speed,
    ) -> Vec<WorkerSize> {
        for launch in self.launches.values_mut() {
            launch.worker = None;
        }
        let mut unmanaged = Vec::new();
        for worker in workers {
            if let Some(id) = &worker.launch
                && let Some(launch) = self.launches.get_mut(id)
            {
                launch.worker = Some(worker);
            } else if worker.condition.is_ready() && !worker.drained && !worker.retired {
                let slots = worker.slots.unwrap_or(ASSUMED_SLOTS);
                let speed = worker.speed.unwrap_or(pool_speed);
                let capacity = self.capacity_model.capacity(speed, slots);
                unmanaged.push(WorkerSize { capacity, slots });
            }
        }
        unmanaged
    }

    /// Updates each group's speed and slots from its ready, up-to-date workers.
    fn learn_group_speeds(&mut self) {
        for (index, group) in self.groups.iter_mut().enumerate() {
            let ready_workers = self
                .launches
                .values()
                .filter(|launch| launch.current_group() == Some(index))
                .filter_map(|launch| launch.worker.as_ref())
                .filter(|worker| worker.condition.is_ready());
            let mut mean: Option<Speed> = None;
            let mut measured = 0.0;
            for worker in ready_workers {
                group.slots = worker.slots.or(group.slots);
                if let Some(speed) = worker.speed {
                    measured += 1.0;
                    mean = Some(mean.map_or(speed, |mean| mean.blend(speed, 1.0 / measured)));
                }
            }
            if let Some(mean) = mean {
                let smoothed = group.speed.map(|old| old.blend(mean, SPEED_SMOOTHING));
                group.speed = Some(smoothed.unwrap_or(mean));
            }
        }
    }

    /// Sets the capacity of one worker of each group. A group that has not been measured is taken
    /// to be like the first that has, scaled by the ratio of their configured `speed`. That key is
    /// a factor by which groups compare, and not a [`Speed`].
    fn update_group_capacities(&mut self, pool_speed: Speed) {
        let (reference_speed, reference_configured_speed) = self
            .groups
            .iter()
            .find_map(|group| Some((group.speed?, group.config.speed)))
            .unwrap_or((pool_speed, 1.0));
        let reference_slots = self
            .groups
            .iter()
            .find_map(|group| group.slots)
            .unwrap_or(ASSUMED_SLOTS);

        let model = &mut self.capacity_model;
        for (index, group) in self.groups.iter_mut().enumerate() {
            let scale = if group.speed.is_some() {
                1.0
            } else {
                group.config.speed / reference_configured_speed
            };
            let speed = group.speed.unwrap_or(reference_speed);
            let slots = group.slots.unwrap_or(reference_slots).max(1);
            group.capacity = scale * model.capacity(speed, slots);
            // The first group defines the standard worker, the unit in which loads are kept.
            if index == 0 {
                model.standard_capacity = group.capacity;
                model.standard_decode_capacity =
                    scale * f64::from(slots) / speed.step_time(slots.into());
            }
        }
    }

    /// Sets each launch's capacity, and appends the sizes of the active launches to `sizes`. An
    /// outdated launch may differ from its group, so it is rated by its own speed.
    fn update_launch_capacities(&mut self, pool_speed: Speed, sizes: &mut Vec<WorkerSize>) {
        for launch in self.launches.values_mut() {
            let worker = launch.worker.as_ref();
            let group_slots = launch.group.and_then(|group| self.groups[group].slots);
            let slots = worker
                .and_then(|worker| worker.slots)
                .or(group_slots)
                .unwrap_or(ASSUMED_SLOTS);
            let capacity = match launch.current_group() {
                Some(group) => self.groups[group].capacity,
                None => {
                    let speed = worker.and_then(|worker| worker.speed).unwrap_or(pool_speed);
                    self.capacity_model.capacity(speed, slots)
                }
            };
            launch.capacity = capacity;
            if launch.is_active() {
                sizes.push(WorkerSize { capacity, slots });
            }
        }
    }

    /// Returns whether a worker is being started or resumed in a group that is not failing.
    fn is_a_worker_on_its_way(&self) -> bool {
        self.launches.values().any(|launch: &Launch| {
            let is_starting = matches!(
                launch.phase,
                LaunchPhase::Starting(StartKind::New | StartKind::Resumed)
            );
            is_starting
                && launch
                    .group
                    .is_some_and(|group| self.groups[group].backoff.is_none())
        })
    }
}

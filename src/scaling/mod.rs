//! One endpoint's launched workers: how many there should be, of which groups, and what to do about each.
//!
//! Like `pool/`, it reads no clock and calls nobody. It is given a census and its providers' answers, and gives orders.

mod arrivals;
mod bursts;
mod capacity;
mod demand;
mod election;
mod grow;
mod launch;
mod mix;
mod reason;
mod record;
mod shrink;
mod snapshot;
mod status;
mod target;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::{Duration, Instant},
};

use self::{
    capacity::CapacityModel,
    demand::Demand,
    launch::{DrainReason, Event, Launch, Origin, Phase, REJOIN},
    reason::Reason,
    record::{Record, STABLE_AFTER},
};
pub use self::{
    election::{Election, Lease, Pulse, TENURE},
    launch::{Call, CallFailure, Presence},
    snapshot::{PoolSnapshot, Traffic, WorkerSnapshot},
};
use crate::{
    config::Scaling,
    protocol::ids::{LaunchId, WorkerId},
};

/// How often [`Scaler::step`] is to be called.
pub const STEP: Duration = Duration::from_millis(250);
const RECENT_DECISIONS: usize = 50;
/// Those that were found without a record included.
const MAX_LAUNCHES: usize = 30_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Order {
    /// To be answered with [`Scaler::answered`]. `group` is an index into the settings.
    Call {
        call: Call,
        id: LaunchId,
        site: usize,
        group: Option<usize>,
    },
    /// Takes a worker out of routing, or puts it back.
    Retire(WorkerId, bool),
    /// Nothing is left of it.
    Forget(LaunchId),
    Log {
        text: String,
        is_warning: bool,
    },
}

/// A launch from before the gateway's start.
#[derive(Debug)]
pub struct Inherited {
    pub id: LaunchId,
    pub site: usize,
    pub price: f64,
    pub is_outdated: bool,
}

#[derive(Debug)]
pub struct Scaler {
    /// Without its groups, which are in `records`.
    settings: Scaling,
    records: Vec<Record>,
    launches: BTreeMap<LaunchId, Launch>,
    mark: u32,
    serial: u32,
    yardstick: CapacityModel,
    demand: Demand,
    /// The capacity of the ready workers that others have started.
    outside: f64,

    asked: u64,
    waiting: u32,
    last_request: Option<Instant>,
    serving_since: Option<Instant>,
    adopted_at: Option<Instant>,
    /// Since when a cheaper mix has been on offer.
    bargain_since: Option<Instant>,
    /// When each site last confirmed a stop, and why its list fails.
    last_stops: HashMap<usize, Instant>,
    list_errors: HashMap<usize, String>,
    is_closing: bool,
    last_step: Instant,
    wanted: u32,
    reason: Reason,
    next_ready: Option<Duration>,
    decisions: VecDeque<(Instant, String)>,
    orders: Vec<Order>,
}

impl Scaler {
    /// `sites` has a number for each group's provider. `mark` goes into every id, and `serial` should be random.
    pub fn new(
        mut settings: Scaling,
        sites: &[usize],
        mark: u32,
        serial: u32,
        now: Instant,
    ) -> Self {
        let groups = std::mem::take(&mut settings.groups).into_iter().zip(sites);
        Self {
            records: groups
                .map(|(group, &site)| Record::new(group, site))
                .collect(),
            launches: BTreeMap::new(),
            yardstick: CapacityModel::new(),
            demand: Demand::default(),
            outside: 0.0,

            asked: 0,
            waiting: 0,
            last_request: None,
            serving_since: None,
            adopted_at: None,
            bargain_since: None,
            last_stops: HashMap::new(),
            list_errors: HashMap::new(),
            is_closing: false,
            last_step: now,
            wanted: 0,
            reason: Reason::New,
            next_ready: None,
            decisions: VecDeque::new(),
            orders: Vec::new(),
            settings,
            mark,
            serial,
        }
    }

    pub fn adopt(
        &mut self,
        Inherited {
            id,
            site,
            price,
            is_outdated,
        }: Inherited,
        now: Instant,
    ) {
        let group = self.group_of(&id);
        let mut launch = Launch::new(group, site, price, Phase::Starting(Origin::Adopted), now);
        launch.is_outdated = is_outdated || group.is_none();
        if let Some(Record { group, .. }) = group
            .map(|index| &self.records[index])
            .filter(|_| !is_outdated)
        {
            (launch.price, launch.cold_price) = (group.price, group.cold_price);
        }
        self.launches.insert(id, launch);
        (self.adopted_at, self.last_request) = (Some(now), Some(now));
    }

    pub fn step(&mut self, census: PoolSnapshot, now: Instant) -> Vec<Order> {
        self.bill(now);
        let moment = self.survey(census, now);
        self.follow_launches(now);
        let is_missing = |launch: &Launch| {
            launch.phase == Phase::Starting(Origin::Adopted) && launch.sighting.is_none()
        };
        let reason = if self.adopted_at.is_some_and(|at| now - at < REJOIN)
            && self.launches.values().any(is_missing)
        {
            Reason::Rejoining
        } else if self.is_closing {
            self.release_all(now);
            Reason::Closing
        } else {
            self.demand
                .observe(moment, &self.yardstick, &self.settings, now);
            self.resize(now)
        };
        if !reason.is_like(&self.reason) {
            self.note(reason.to_string(), false, now);
        }
        (self.reason, self.next_ready) = (reason, self.next_ready(now));

        for (id, launch) in &mut self.launches {
            let (site, group, is_retired) = (launch.site, launch.group, !launch.is_active());
            let misplaced = launch
                .sighting
                .as_ref()
                .filter(|seen| seen.retired != is_retired);
            self.orders
                .extend(misplaced.map(|seen| Order::Retire(seen.id.clone(), is_retired)));
            self.orders
                .extend(launch.next_call(now).map(|call| Order::Call {
                    call,
                    id: id.clone(),
                    site,
                    group,
                }));
        }
        std::mem::take(&mut self.orders)
    }

    /// Takes in the end of a call. A stop brings the engine's last output.
    pub fn answered(&mut self, id: &LaunchId, result: Result<String, CallFailure>, now: Instant) {
        let Some(launch) = self.launches.get_mut(id) else {
            return;
        };
        let trouble = launch
            .group
            .and_then(|group| self.records[group].trouble.as_mut())
            .filter(|_| launch.is_blamed);
        if let (Some(trouble), Some(output)) = (
            trouble,
            result.as_ref().ok().filter(|output| !output.is_empty()),
        ) {
            trouble.output = Some(output.clone());
            self.orders.push(Order::Log {
                text: format!("{id} last printed: {output:?}"),
                is_warning: true,
            });
        }
        let never_was = launch.call_under_way() == Some(Call::Start)
            && matches!(result, Err(CallFailure::Refused(_)));
        for event in launch
            .answered(result.map(drop), now)
            .into_iter()
            .chain(never_was.then_some(Event::Gone))
        {
            self.handle(id, event, now);
        }
    }

    /// Takes in a site's list, which was asked for at `asked`. What has this scaler's mark but no record is stopped.
    pub fn listed(
        &mut self,
        site: usize,
        list: Result<HashMap<LaunchId, Presence>, String>,
        asked: Instant,
        now: Instant,
    ) {
        let list = match list {
            Ok(list) => list,
            Err(error) => {
                if self.list_errors.insert(site, error.clone()).is_none() {
                    self.note(
                        format!("a provider cannot list its workers: {error}"),
                        true,
                        now,
                    );
                }
                return;
            }
        };
        self.list_errors.remove(&site);
        // A worker that was stopped while the list was being made would look like a stray.
        let is_current = self.last_stops.get(&site).is_none_or(|stop| *stop <= asked);
        for id in list.keys().filter(|_| is_current) {
            if id.group_under(self.mark).is_some()
                && !self.launches.contains_key(id)
                && self.launches.len() < MAX_LAUNCHES
            {
                let group = self.group_of(id);
                let price = group.map_or(0.0, |group| self.records[group].group.price);
                self.launches.insert(
                    id.clone(),
                    Launch::new(group, site, price, Phase::Stopping, now),
                );
                self.note(
                    format!("stopping {id}, which was started here and has no record"),
                    true,
                    now,
                );
            }
        }
        let here = self
            .launches
            .iter_mut()
            .filter(|(_, launch)| launch.site == site);
        let events = here.filter_map(|(id, launch)| {
            Some((id.clone(), launch.listed(list.get(id), asked, now)?))
        });
        for (id, event) in events.collect::<Vec<_>>() {
            self.handle(&id, event, now);
        }
    }

    /// For a caller who has found no ready worker: when to come back, if one is on its way.
    pub fn ready_in(&self) -> Option<Duration> {
        self.next_ready
    }

    /// GPUs may be shared with other groups and endpoints, so only the caller knows how many workers still fit.
    pub fn set_gpu_room(&mut self, rooms: impl Iterator<Item = u32>) {
        self.records
            .iter_mut()
            .zip(rooms)
            .for_each(|(record, room)| record.gpu_room = room);
    }

    /// From now on, every worker is drained and stopped.
    pub fn close(&mut self) {
        self.is_closing = true;
    }

    /// Holds the pool at a size, whatever the demand.
    pub fn pin(&mut self, workers: u32) {
        (self.settings.min_workers, self.settings.max_workers) = (workers, workers);
    }

    pub fn is_empty(&self) -> bool {
        self.launches.is_empty()
    }

    fn resize(&mut self, now: Instant) -> Reason {
        let need = self.need(now);
        self.enforce_bounds(now);
        let lack = self.grow(&need, now);
        self.update(now);
        self.shrink(&need, now);
        self.keep_spares(now);
        self.explain(&need, lack, now)
    }

    fn bill(&mut self, now: Instant) {
        let hours = (now - std::mem::replace(&mut self.last_step, now)).as_secs_f64() / 3600.0;
        for launch in self.launches.values() {
            launch
                .group
                .inspect(|&group| self.records[group].dollars += launch.price_now() * hours);
        }
    }

    fn follow_launches(&mut self, now: Instant) {
        let mut events = Vec::new();
        self.records
            .iter_mut()
            .for_each(|record| record.forgive(now));
        for (id, launch) in &mut self.launches {
            let record = launch.group.map(|group| &mut self.records[group]);
            let start_timeout = record
                .as_ref()
                .map_or(REJOIN, |record| record.group.start_timeout);
            events.extend(
                launch
                    .follow(start_timeout, &self.settings, now)
                    .map(|event| (id.clone(), event)),
            );
            if let Some(record) = record.filter(|_| launch.is_proven(now)) {
                record.trouble.take_if(|trouble| {
                    launch.ordered >= trouble.since && now - launch.since >= STABLE_AFTER
                });
            }
        }
        events
            .into_iter()
            .for_each(|(id, event)| self.handle(&id, event, now));
    }

    fn handle(&mut self, id: &LaunchId, event: Event, now: Instant) {
        let Some(launch) = self.launches.get_mut(id) else {
            return;
        };
        let record = launch
            .group
            .filter(|_| !launch.is_outdated)
            .map(|group| &mut self.records[group]);
        let (text, is_warning) = match (event, record) {
            (Event::Started(Origin::Adopted, _), _) => (format!("adopted {id}"), false),
            (Event::Started(origin, took), record) => {
                record
                    .into_iter()
                    .for_each(|record| record.time_start(took, origin == Origin::Resumed));
                (
                    format!("{id} is ready after {:.1} s", took.as_secs_f64()),
                    false,
                )
            }
            (Event::Lost { why, ready_for }, Some(record)) if ready_for < Some(STABLE_AFTER) => {
                record.fail(why.clone(), launch.is_confirmed, launch.ordered, now);
                launch.is_blamed = true;
                let pause = record.retry_in(now).unwrap_or_default().as_secs_f64();
                (
                    format!("{id} failed, and its group pauses for {pause:.0} s: {why}"),
                    true,
                )
            }
            (Event::Lost { why, .. }, record) => {
                record.into_iter().for_each(|record| {
                    record.shunned_until = Some(now + self.settings.scale_down_after)
                });
                (format!("{id} is lost: {why}"), true)
            }
            (Event::Note(text), _) => (format!("{id} {text}"), true),
            (Event::Gone, _) => {
                self.last_stops.insert(launch.site, now);
                self.launches.remove(id);
                return self.orders.extend([
                    Order::Log {
                        text: format!("{id} is gone"),
                        is_warning: false,
                    },
                    Order::Forget(id.clone()),
                ]);
            }
        };
        self.note(text, is_warning, now);
    }

    fn release_all(&mut self, now: Instant) {
        self.wanted = 0;
        for launch in self.launches.values_mut() {
            match launch.phase {
                Phase::Starting(_) | Phase::Serving | Phase::Draining(DrainReason::Spare) => launch
                    .enter(
                        Phase::Draining(DrainReason::Unwanted),
                        "the gateway is stopping",
                        now,
                    ),
                Phase::Suspending | Phase::Stopped => {
                    launch.enter(Phase::Stopping, "the gateway is stopping", now)
                }
                Phase::Draining(_) | Phase::Stopping => {}
            }
        }
    }

    fn group_of(&self, id: &LaunchId) -> Option<usize> {
        let name = id.group_under(self.mark)?;
        self.records
            .iter()
            .position(|record| *record.group.name == *name)
    }

    fn note(&mut self, text: String, is_warning: bool, now: Instant) {
        self.decisions
            .drain(..(self.decisions.len() + 1).saturating_sub(RECENT_DECISIONS));
        self.decisions.push_back((now, text.clone()));
        self.orders.push(Order::Log { text, is_warning });
    }
}

#[cfg(test)]
mod tests;

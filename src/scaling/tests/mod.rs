//! The scaler against a made-up cloud and a fluid of requests, on a stepped clock.

mod life;
mod property;
mod sizing;

use std::collections::BTreeSet;

use super::*;
use crate::{
    config::{Group, ProviderConfig},
    protocol::status::{Condition, WorkerState},
    scaling::{Traffic, WorkerSnapshot},
    speed::Speed,
};

const MARK: u32 = 7;
const SLOTS: u32 = 4;
/// A request is 100 tokens, so a slot of speed 1 serves one a second.
const TOKENS: f64 = 100.0;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Mood {
    Fine,
    NoCapacity,
    /// Makes the machine, and then fails to say so.
    Hangs,
    /// No call works.
    Down,
    /// Each new worker passes one probe and exits a second later.
    Crashes,
    NeverReady,
    /// Each new worker turns unhealthy a second after it is ready.
    Sickens,
    FailsEveryRequest,
}

#[derive(Debug)]
struct Machine {
    group: usize,
    mood: Mood,
    ready_at: Instant,
    exits_at: Option<Instant>,
    is_stopped: bool,
    retired: bool,
    /// Requests that do not end by themselves.
    held: u32,
}

struct World {
    settings: Scaling,
    scaler: Scaler,
    now: Instant,
    start_time: Duration,
    moods: Vec<Mood>,
    machines: BTreeMap<LaunchId, Machine>,
    /// What the gateway has written down.
    intents: BTreeSet<LaunchId>,
    calls: VecDeque<(Call, LaunchId, usize)>,
    /// Requests a second, and callers who wait for each answer.
    rate: f64,
    callers: u32,
    backlog: f64,
    traffic: Traffic,
    steps: u32,
    starts: u32,
    stops: u32,
}

fn group(name: &str, price: f64, speed: f64, max_workers: u32) -> Group {
    let mut group = Group {
        price,
        speed,
        ..Group::new(name.into(), ProviderConfig::Process, max_workers)
    };
    group.recipe.slots = Some(SLOTS);
    group
}

impl World {
    /// `settings` are like `min_workers=1 idle_after=10s`.
    fn new(groups: &[Group], settings: &str) -> Self {
        let mut scaling = Scaling {
            groups: groups.into(),
            ..Scaling::default()
        };
        settings.split_whitespace().for_each(|pair| {
            let (key, value) = pair.split_once('=').unwrap();
            scaling.set(key, value).unwrap()
        });
        Self::with(scaling)
    }

    fn with(settings: Scaling) -> Self {
        let (now, sites) = (Instant::now(), Vec::from_iter(0..settings.groups.len()));
        Self {
            scaler: Scaler::new(settings.clone(), &sites, MARK, 0, now),
            moods: vec![Mood::Fine; sites.len()],
            start_time: Duration::from_secs(30),
            machines: BTreeMap::new(),
            intents: BTreeSet::new(),
            calls: VecDeque::new(),
            rate: 0.0,
            callers: 0,
            backlog: 0.0,
            traffic: Traffic::default(),
            steps: 0,
            starts: 0,
            stops: 0,
            settings,
            now,
        }
    }

    /// As after `kill -9`: the calls that were under way may or may not have happened.
    fn restart(&mut self, is_outdated: bool) {
        let sites = Vec::from_iter(0..self.settings.groups.len());
        self.calls.truncate(self.calls.len() / 2);
        self.answer_calls();
        self.scaler = Scaler::new(
            self.settings.clone(),
            &sites,
            MARK,
            self.steps * 1000,
            self.now,
        );
        for id in self.intents.clone() {
            let site = self.scaler.group_of(&id).unwrap();
            self.scaler.adopt(
                Inherited {
                    id,
                    site,
                    price: self.settings.groups[site].price,
                    is_outdated,
                },
                self.now,
            );
        }
        self.machines
            .values_mut()
            .for_each(|machine| machine.retired = false);
        self.traffic = Traffic::default();
    }

    fn run(&mut self, seconds: u32) {
        self.watch(seconds, |_| {});
    }

    fn watch(&mut self, seconds: u32, mut look: impl FnMut(&Self)) {
        for _ in 0..4 * seconds {
            self.step();
            look(self);
        }
    }

    fn step(&mut self) {
        (self.now, self.steps) = (self.now + STEP, self.steps + 1);
        self.answer_calls();
        for site in (0..self.moods.len()).filter(|_| self.steps % 8 == 1) {
            let own = self
                .machines
                .iter()
                .filter(|(_, machine)| machine.group == site);
            let list = own
                .map(|(id, machine)| (id.clone(), self.presence(machine)))
                .collect();
            let list = if self.moods[site] == Mood::Down {
                Err("down".into())
            } else {
                Ok(list)
            };
            self.scaler.listed(site, list, self.now, self.now);
        }
        let census = self.serve();
        for order in self.scaler.step(census, self.now) {
            match order {
                Order::Call { call, id, site, .. } => {
                    self.intents
                        .extend((call == Call::Start).then(|| id.clone()));
                    self.calls.push_back((call, id, site));
                }
                Order::Retire(id, retired) => drop(
                    self.machines
                        .entry(LaunchId(id))
                        .and_modify(|it| it.retired = retired),
                ),
                Order::Forget(id) => drop(self.intents.remove(&id)),
                Order::Log { .. } => {}
            }
        }
    }

    fn presence(&self, machine: &Machine) -> Presence {
        match machine.exits_at {
            Some(at) if at <= self.now => Presence::Exited,
            _ if machine.is_stopped => Presence::Stopped,
            _ => Presence::Running,
        }
    }

    fn answer_calls(&mut self) {
        while let Some((call, id, group)) = self.calls.pop_front() {
            let (mood, doubt) = (self.moods[group], || {
                Err(CallFailure::InDoubt("no answer".into()))
            });
            self.starts += u32::from(call == Call::Start);
            let result = match (call, mood) {
                (_, Mood::Down) => doubt(),
                (Call::Start | Call::Resume, Mood::NoCapacity) => {
                    Err(CallFailure::Refused("sold out".into()))
                }
                (Call::Start | Call::Resume, _) => {
                    let delay = if call == Call::Start {
                        self.start_time
                    } else {
                        self.start_time / 10
                    };
                    let ready_at = self.now
                        + if mood == Mood::NeverReady {
                            Duration::from_secs(1 << 20)
                        } else {
                            delay
                        };
                    let exits_at =
                        (mood == Mood::Crashes).then(|| ready_at + Duration::from_secs(1));
                    let machine = Machine {
                        group,
                        mood,
                        ready_at,
                        exits_at,
                        is_stopped: false,
                        retired: false,
                        held: 0,
                    };
                    let earlier = self.machines.insert(id.clone(), machine);
                    assert!(
                        call == Call::Resume || earlier.is_none(),
                        "{id} was started twice"
                    );
                    if mood == Mood::Hangs {
                        doubt()
                    } else {
                        Ok(String::new())
                    }
                }
                (Call::Suspend, _) => Ok(self
                    .machines
                    .entry(id.clone())
                    .and_modify(|it| it.is_stopped = true))
                .map(|_| String::new()),
                (Call::Stop, _) => {
                    self.stops += u32::from(self.machines.remove(&id).is_some());
                    Ok("out of memory".into())
                }
            };
            self.scaler.answered(&id, result, self.now);
        }
    }

    fn serve(&mut self) -> PoolSnapshot {
        let speed_of = |machine: &Machine| self.settings.groups[machine.group].speed;
        let (slots, seconds) = (self.serving() * SLOTS, STEP.as_secs_f64());
        let most: f64 = self
            .machines
            .values()
            .filter(|it| self.serves(it))
            .map(|it| speed_of(it) * f64::from(SLOTS) * seconds)
            .sum();
        let by_callers = most * f64::from(self.callers.min(slots)) / f64::from(slots.max(1));
        let by_rate = (self.backlog + self.rate * seconds).min(most - by_callers);
        // Requests give up after 30 s.
        self.backlog = (self.backlog + self.rate * seconds - by_rate).min(30.0 * self.rate);
        self.traffic.asked += u64::from(self.rate > 0.0 || self.callers > 0);
        self.traffic.served += by_callers + by_rate;
        self.traffic.written += (by_callers + by_rate) * TOKENS;

        let sighting = |(id, machine): (&LaunchId, &Machine)| {
            let (alone, is_ready) = (
                1.0 / TOKENS / speed_of(machine),
                machine.ready_at <= self.now,
            );
            (self.presence(machine) == Presence::Running).then(|| WorkerSnapshot {
                id: id.0.clone(),
                launch: Some(id.clone()),
                condition: match is_ready {
                    true if machine.mood == Mood::Sickens
                        && self.now > machine.ready_at + Duration::from_secs(1) =>
                    {
                        Condition::new(WorkerState::Unhealthy, "hung")
                    }
                    true => Condition::READY,
                    false => Condition::new(WorkerState::Starting, "loading"),
                },
                only_fails: is_ready && machine.mood == Mood::FailsEveryRequest,
                drained: false,
                retired: machine.retired,
                silent: false,
                open: machine.held,
                slots: Some(SLOTS),
                speed: is_ready.then_some(Speed {
                    alone,
                    per_neighbour: 0.0,
                    prefill: 0.0,
                }),
            })
        };
        // Arrivals at a rate are never quite level.
        let (busy, ripple) = (
            (by_callers + by_rate) / most.max(1e-9),
            if self.rate > 0.0 {
                self.steps % 2 * 9
            } else {
                0
            },
        );
        PoolSnapshot {
            traffic: self.traffic,
            running: (busy * f64::from(slots)).round() as u32 + ripple,
            waiting: self.backlog as u32 + self.callers.saturating_sub(slots),
            speed: Speed {
                alone: 1.0 / TOKENS,
                per_neighbour: 0.0,
                prefill: 0.0,
            },
            workers: self.machines.iter().filter_map(sighting).collect(),
        }
    }

    fn serves(&self, machine: &Machine) -> bool {
        self.presence(machine) == Presence::Running
            && machine.ready_at <= self.now
            && !machine.retired
    }

    fn serving(&self) -> u32 {
        self.machines
            .values()
            .filter(|machine| self.serves(machine))
            .count() as u32
    }

    /// The machines that are on, for each group.
    fn sizes(&self) -> Vec<usize> {
        let size = |group| {
            self.machines
                .values()
                .filter(|machine| machine.group == group && !machine.is_stopped)
                .count()
        };
        (0..self.moods.len()).map(size).collect()
    }

    fn status(&self) -> crate::protocol::scaling::ScalingStatus {
        self.scaler.status(self.now)
    }
}

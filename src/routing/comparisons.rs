//! Gathers the evidence on which the scaler judges a group's new definition during a rollout.
//!
//! A *group* is a kind of worker that the scaler can start, and a *launch* is one worker that it
//! has ordered. The scaler names the launches of the *new side* and of the *old side*. The pool then
//! tallies each API key's finished requests on both, from the workers' reports, which cover tickets
//! and other gateways' requests too. It also has each new worker and one old worker make a *trial*,
//! a one-token request to its own engine.
//!
//! The old workers may be gone before the first new one is ready. So the pool always keeps a tally
//! of each key's latest requests on each group.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use hashlink::LruCache;

use crate::{
    protocol::{
        control::{FinishedRequest, Outcome},
        ids::{LaunchId, TicketId},
    },
    request::RequestKind,
    scaling::{Comparison, Evidence, KeyEvidence, Sides, Tally, TrialResult},
    text::excerpt,
};

/// The most keys that a comparison, or a group's history, tells apart.
const MAX_KEYS: usize = 128;
/// The name under which a comparison counts all further keys together. No real key can have it.
const OTHER_KEYS: &str = "(others)";
/// The most groups with a history, which bounds what renamed groups leave behind.
const MAX_GROUPS: usize = 64;
/// A key's history is halved when it has this many requests, so that it follows the key's habits.
const MAX_HISTORY_REQUESTS: f64 = 128.0;
/// A key is active for this long after a request.
const ACTIVE_FOR: Duration = Duration::from_secs(60);
/// A comparison drops a key after this long without a request, so that a doubt which no further
/// request can settle does not hold a rollout up for ever.
const FORGET_KEY_AFTER: Duration = Duration::from_secs(300);
/// The most open requests that are remembered as having had a random side.
const MAX_RANDOM_TICKETS: usize = 65_536;
/// How many trials in a row must go wrong, since a good engine may fail one.
const TRIAL_ATTEMPTS: u32 = 3;
const TRIAL_PAUSE: Duration = Duration::from_secs(1);
const MAX_ERROR_CHARS: usize = 300;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    New,
    Old,
}

/// A pool's comparisons, and the history that they start from.
#[derive(Debug)]
pub struct Comparisons {
    running: Vec<RunningComparison>,
    /// Each key's latest requests, by the group's name and then the key's.
    history: LruCache<Box<str>, LruCache<Arc<str>, Timed<Tally>>>,
    /// The time of the pool's latest tick.
    last_tick_at: Option<Instant>,
}

/// One comparison, with what has been recorded for it.
#[derive(Debug)]
pub struct RunningComparison {
    pub spec: Comparison,
    keys: BTreeMap<Arc<str>, Timed<KeyEvidence>>,
    /// The results of all requests on the new side.
    total: Tally,
    last_error: Option<Arc<str>>,
    launches: HashMap<LaunchId, LaunchRecord>,
    /// The result of the latest trials on the old side, which outlasts the worker that made them.
    old_trial: Option<TrialResult>,
    /// The open requests whose side was chosen at random.
    random_tickets: HashSet<TicketId>,
}

/// A key's results, with the time of its latest request.
#[derive(Debug)]
struct Timed<T> {
    results: T,
    last_request_at: Instant,
}

#[derive(Debug, Default)]
struct LaunchRecord {
    has_completed: bool,
    trial: Option<TrialResult>,
    /// How many trials in a row have gone wrong.
    bad_trials: u32,
    last_trial_at: Option<Instant>,
}

impl Default for Comparisons {
    fn default() -> Self {
        Self {
            running: Vec::new(),
            history: LruCache::new(MAX_GROUPS),
            last_tick_at: None,
        }
    }
}

impl Comparisons {
    /// Replaces the comparisons. One whose id is already running keeps its record.
    pub fn set(&mut self, specs: Vec<Comparison>) {
        let mut earlier = std::mem::take(&mut self.running);
        for spec in specs {
            let kept = earlier
                .extract_if(.., |running| running.spec.id == spec.id)
                .next();
            let mut running = kept.unwrap_or_else(|| RunningComparison::new(spec.clone()));
            running
                .launches
                .retain(|id, _| spec.new.contains(id) || spec.old.contains(id));
            running.spec = spec;
            self.running.push(running);
        }
    }

    pub fn running(&self) -> &[RunningComparison] {
        &self.running
    }

    /// Remembers that a proxied request's side in the comparison at `index` was chosen at random.
    pub fn mark_as_random(&mut self, index: usize, ticket: TicketId) {
        let tickets = &mut self.running[index].random_tickets;
        // A request that never reaches its worker is never reported, and so is never removed.
        if tickets.len() >= MAX_RANDOM_TICKETS {
            tickets.clear();
        }
        tickets.insert(ticket);
    }

    /// Records a request that a launched worker has finished.
    pub fn record(&mut self, launch: &LaunchId, request: &FinishedRequest, now: Instant) {
        let kind = RequestKind::of_issuer(&request.issuer);
        let mut is_new = false;
        for running in &mut self.running {
            let Some(side) = running.side_of(launch) else {
                continue;
            };
            is_new |= side == Side::New;
            match kind {
                RequestKind::Client => running.record_request(launch, side, request, now),
                RequestKind::Trial => running.record_trial(launch, side, request, now),
                RequestKind::Benchmark => {}
            }
        }
        if kind == RequestKind::Client && !is_new {
            self.add_to_history(launch.group(), request, now);
        }
    }

    /// Tells whether a ready worker should now make a trial.
    pub fn wants_trial(&self, launch: &LaunchId, now: Instant) -> bool {
        let mut running = self.running.iter();
        running.any(|running| running.wants_trial(launch, now))
    }

    /// Drops the keys that have long had no request.
    pub fn tick(&mut self, now: Instant) {
        self.last_tick_at = Some(now);
        for running in &mut self.running {
            running.keys.retain(|_, key| {
                now.saturating_duration_since(key.last_request_at) < FORGET_KEY_AFTER
            });
        }
    }

    /// Returns the evidence of each comparison. No launch in it is marked as ejected.
    pub fn evidence(&self) -> Vec<Evidence> {
        let running = self.running.iter();
        running.map(|running| self.evidence_of(running)).collect()
    }

    fn evidence_of(&self, running: &RunningComparison) -> Evidence {
        let is_active = |last_request_at: Instant| {
            self.last_tick_at
                .is_some_and(|now| now.saturating_duration_since(last_request_at) < ACTIVE_FOR)
        };
        let mut evidence = Evidence {
            id: running.spec.id,
            total: running.total,
            last_error: running.last_error.clone(),
            old_trial: running.old_trial.clone(),
            ..Evidence::default()
        };
        for (name, key) in &running.keys {
            let results = KeyEvidence {
                is_active: is_active(key.last_request_at),
                ..key.results
            };
            evidence.keys.insert(name.clone(), results);
        }
        let has_room = running.keys.len() < MAX_KEYS;
        let history = self.history.peek(&*running.spec.group);
        for (name, earlier) in history.into_iter().flat_map(LruCache::iter) {
            if let Some(key) = evidence.keys.get_mut(name) {
                key.earlier = earlier.results;
            } else if has_room && is_active(earlier.last_request_at) {
                let key = KeyEvidence {
                    earlier: earlier.results,
                    is_active: true,
                    ..KeyEvidence::default()
                };
                evidence.keys.insert(name.clone(), key);
            }
        }
        for id in &running.spec.new {
            let launch = evidence.launches.entry(id.clone()).or_default();
            if let Some(record) = running.launches.get(id) {
                launch.trial = record.trial.clone();
                launch.has_completed = record.has_completed;
            }
        }
        evidence
    }

    fn add_to_history(&mut self, group: &str, request: &FinishedRequest, now: Instant) {
        if !self.history.contains_key(group) {
            self.history.insert(group.into(), LruCache::new(MAX_KEYS));
        }
        let Some(keys) = self.history.get_mut(group) else {
            return;
        };
        let mut tally = Tally::default();
        if let Some(earlier) = keys.peek(&request.key) {
            let is_full = earlier.results.requests >= MAX_HISTORY_REQUESTS;
            tally.add(&earlier.results, if is_full { 0.5 } else { 1.0 });
        }
        tally.record(request);
        let timed = Timed {
            results: tally,
            last_request_at: now,
        };
        keys.insert(request.key.clone(), timed);
    }
}

impl RunningComparison {
    fn new(spec: Comparison) -> Self {
        Self {
            spec,
            keys: BTreeMap::new(),
            total: Tally::default(),
            last_error: None,
            launches: HashMap::default(),
            old_trial: None,
            random_tickets: HashSet::default(),
        }
    }

    pub fn side_of(&self, launch: &LaunchId) -> Option<Side> {
        if self.spec.new.contains(launch) {
            Some(Side::New)
        } else {
            self.spec.old.contains(launch).then_some(Side::Old)
        }
    }

    /// Returns the results of a key's requests so far, without its history.
    pub fn results_of(&self, key: &Arc<str>) -> KeyEvidence {
        let recorded = self.keys.get(&self.name_for(key));
        recorded.map(|key| key.results).unwrap_or_default()
    }

    /// Returns the name under which a key's requests are counted.
    fn name_for(&self, key: &Arc<str>) -> Arc<str> {
        if self.keys.len() < MAX_KEYS || self.keys.contains_key(key) {
            key.clone()
        } else {
            OTHER_KEYS.into()
        }
    }

    fn record_request(
        &mut self,
        launch: &LaunchId,
        side: Side,
        request: &FinishedRequest,
        now: Instant,
    ) {
        let is_random = self.random_tickets.remove(&request.ticket);
        if side == Side::Old && !self.spec.is_side_by_side {
            return;
        }
        let mut result = Tally::default();
        result.record(request);
        let key = self.keys.entry(self.name_for(&request.key));
        let key = key.or_insert(Timed {
            results: KeyEvidence::default(),
            last_request_at: now,
        });
        key.last_request_at = now;
        let add_to = |sides: &mut Sides| match side {
            Side::New => sides.new.add(&result, 1.0),
            Side::Old => sides.old.add(&result, 1.0),
        };
        add_to(&mut key.results.all);
        if is_random {
            add_to(&mut key.results.random);
        }
        if side == Side::Old {
            return;
        }

        self.total.add(&result, 1.0);
        if let Some(error) = &request.error {
            self.last_error = Some(excerpt(error, MAX_ERROR_CHARS).into());
        }
        let record = self.launches.entry(launch.clone()).or_default();
        record.has_completed |= result.completed > 0.0;
        if request.outcome == Outcome::Stalled {
            // A trial from before the engine hung no longer shows that it works.
            record.trial = None;
        }
    }

    fn record_trial(
        &mut self,
        launch: &LaunchId,
        side: Side,
        trial: &FinishedRequest,
        now: Instant,
    ) {
        let result = match (trial.outcome, &trial.error) {
            (Outcome::Cancelled, _) | (Outcome::Refused, None) => return,
            (Outcome::Completed, _) if trial.measurement.output_tokens > 0 => TrialResult::Passed,
            (Outcome::Completed, _) => TrialResult::Empty,
            (Outcome::Invalid, _) => TrialResult::Rejected,
            (_, error) => {
                let message = error.as_deref().unwrap_or("no reason given");
                TrialResult::Failed(excerpt(message, MAX_ERROR_CHARS).into())
            }
        };
        let record = self.launches.entry(launch.clone()).or_default();
        record.last_trial_at = Some(now);
        if result == TrialResult::Passed {
            record.bad_trials = 0;
        } else {
            record.bad_trials = record.bad_trials.saturating_add(1);
            // A hang takes long to show, and is sure evidence.
            if record.bad_trials < TRIAL_ATTEMPTS && trial.outcome != Outcome::Stalled {
                return;
            }
        }
        if side == Side::Old {
            self.old_trial = Some(result.clone());
        }
        record.trial = Some(result);
    }

    fn wants_trial(&self, launch: &LaunchId, now: Instant) -> bool {
        let is_asked = match self.side_of(launch) {
            Some(Side::New) => true,
            Some(Side::Old) => self.old_trial.is_none() && self.spec.old.first() == Some(launch),
            None => false,
        };
        let is_due = self.launches.get(launch).is_none_or(|record| {
            let has_paused = |at| now.saturating_duration_since(at) >= TRIAL_PAUSE;
            record.trial.is_none() && record.last_trial_at.is_none_or(has_paused)
        });
        is_asked && is_due
    }
}

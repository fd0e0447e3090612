//! Picks the best worker for a request, and reserves the request on it, so that it counts in the
//! worker's load before any report shows it.
//!
//! Scoring every worker for every request would be slow in a large pool. So the pool keeps its
//! workers ranked for a *typical* request, which is the mean of the recent ones. A pick scores only
//! a shortlist for the *actual* request: the first four free workers, the first four full ones, and
//! those that have its prompt cached. The time for a pick therefore hardly depends on the pool's
//! size. Where some of those workers lack the request's model or context length, the shortlist is
//! filled from the classes of workers that have them (see [`super::catalog`]).
//!
//! The pick and its reservation are one step under the pool's lock. Each request of a burst thus
//! sees the load of those before it, and they do not all go to the same worker.
//!
//! A worker that once looked slow would never be measured again. So the `balanced` policy explores:
//! it gives up to one request in 20 to an idle worker that has had no request for a minute, or none
//! at all.

use std::{
    collections::BTreeMap,
    ops::Bound,
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use super::{
    Pool, ReservationExpiry,
    averages::PoolAverages,
    catalog::WorkerFilter,
    forecast::{Forecast, NO_REQUESTS_AHEAD, Work},
    ledger::{MAX_COUNTED_OUTPUT, MAX_COUNTED_PROMPT, Reservation},
    policy::Rank,
    prefix_cache::Matches,
    slot_request::{Assignment, SlotRequest},
    worker::Worker,
};
use crate::{
    protocol::{
        decision::{Candidate, Tier},
        ids::WorkerId,
        policy::Policy,
    },
    request::prefix::Prefix,
};

/// Number of free workers, and also of full workers, that a shortlist takes from the top of the
/// ranking. It is also the number of candidates that an [`Assignment`] lists.
const SHORTLIST_LEN: usize = 4;
/// Most classes with a free worker that one pick looks at. If a model has more, the picks take turns
/// at them, so the choice is the best of a sample.
const MAX_SAMPLED_CLASSES: usize = 8;
/// Seconds that an engine is assumed to take to load a model. A worker that would have to is passed
/// over while one that has the model loaded would delay the request by less.
const ASSUMED_LOAD_SECONDS: f64 = 10.0;
/// Fewest picks between two explorations, which bounds what exploring costs.
const PICKS_PER_EXPLORATION: u64 = 20;
/// Time without a request after which a worker's speed counts as out of date.
const EXPLORE_AFTER: Duration = Duration::from_secs(60);
/// A request is not used for exploring if another worker has at least this many more of its tokens
/// cached.
const MAX_CACHED_TOKENS_LOST: u32 = 512;
/// Least length in tokens that is assumed for the prompt behind a named prefix.
const MIN_NAMED_PROMPT_TOKENS: u32 = 2048;
/// Factor on the penalty for caching a named prefix on a second worker. By naming a prefix, a
/// client says that more requests with it will come.
const NAMED_DUPLICATE_WEIGHT: u32 = 4;

/// The workers to score for one request.
type Candidates<'a> = SmallVec<[&'a WorkerId; 16]>;

/// The workers that were scored for one request.
pub(super) struct Shortlist {
    /// The workers' scores, best first. Free workers come before full ones.
    pub evaluations: Vec<Evaluation>,
    /// How much of the request's prompt each worker has cached.
    matches: Matches,
}

/// How well one worker would serve one request.
pub(super) struct Evaluation {
    pub worker: WorkerId,
    pub rank: Rank,
    pub forecast: Forecast,
    /// The work that the request would be on this worker.
    pub work: Work,
    /// Whether the worker has the request's model in memory.
    is_loaded: bool,
}

impl Shortlist {
    pub fn best(&self) -> Option<&Evaluation> {
        self.evaluations.first()
    }

    pub fn has_free_slot(&self) -> bool {
        self.best().is_some_and(|best| best.rank.tier != Tier::Full)
    }
}

impl Evaluation {
    /// Returns the expected time until the worker has a slot for the request.
    pub fn wait(&self, averages: &PoolAverages) -> Duration {
        Duration::try_from_secs_f64(self.forecast.wait(NO_REQUESTS_AHEAD, averages))
            .unwrap_or(Duration::MAX)
    }
}

impl<W> Pool<W> {
    /// Gives a request the prefix that its client named in a call to `/route/`. Such a call shows
    /// no prompt, so this also sets the request's prompt length to the pool's mean, but at least
    /// [`MIN_NAMED_PROMPT_TOKENS`]. Three quarters of that are taken to be the shared prefix.
    pub fn set_named_prefix(&self, request: &mut SlotRequest, name: &str) {
        let prompt_tokens = (self.averages.prompt_tokens as u32).max(MIN_NAMED_PROMPT_TOKENS);
        request.info.prompt_tokens = prompt_tokens;
        request.info.prefix = Prefix::named(&request.info.key, name, prompt_tokens / 4 * 3)
            .for_model(request.needs.model.as_deref());
    }

    /// Scores the workers that may be best for a request, leaving out those that it cannot go
    /// to. A request that requires a worker gets only that one.
    pub(super) fn shortlist(&self, request: &SlotRequest) -> Shortlist {
        let is_avoided = |id: &WorkerId| {
            let worker = self.workers.get(id);
            worker.is_some_and(|worker| {
                worker
                    .record
                    .breaker
                    .failures
                    .is_avoided_by(&request.info.key)
            })
        };
        let shortlist = self.shortlist_among(request, |id| !is_avoided(id));
        // A worker that has been failing the key's requests is better than none.
        if shortlist.best().is_none() && !self.ranking.is_empty() {
            return self.shortlist_among(request, |_| true);
        }
        shortlist
    }

    fn shortlist_among(
        &self,
        request: &SlotRequest,
        is_wanted: impl Fn(&WorkerId) -> bool,
    ) -> Shortlist {
        let matches = self.prefix_cache.find(&request.info.prefix);
        let filter = self.catalog.select(&request.needs);
        let is_eligible = |id: &WorkerId| self.is_eligible(id, request) && is_wanted(id);
        let candidates = match &request.required_worker {
            Some(required) => SmallVec::from_slice(&[required]),
            None => {
                let mut best = self.best_ranked(&filter, &is_eligible);
                let with_cached_prompt = matches.workers_with_extra_cached();
                best.extend(with_cached_prompt.filter(|id| is_eligible(id)));
                best
            }
        };

        let mut evaluations: Vec<Evaluation> = Vec::with_capacity(2 * SHORTLIST_LEN);
        for id in candidates {
            let Some(worker) = self.workers.get(id).filter(|worker| worker.rank.is_some()) else {
                continue;
            };
            let holding = filter.admit(worker.class);
            if (holding.is_some() || request.required_worker.is_some())
                && evaluations.iter().all(|listed| listed.worker != *id)
            {
                evaluations.push(Evaluation {
                    is_loaded: holding.is_none_or(|holding| holding.is_loaded),
                    ..self.evaluate(worker, request, &matches, self.settings.policy)
                });
            }
        }
        self.prefer_loaded(&mut evaluations);
        evaluations.sort_unstable_by_key(|evaluation| evaluation.rank);
        Shortlist {
            evaluations,
            matches,
        }
    }

    /// Lists the best free workers for a request, and the best full ones. Some may occur twice, or be
    /// outside `filter`.
    fn best_ranked<'a>(
        &'a self,
        filter: &WorkerFilter<'a>,
        is_eligible: &impl Fn(&WorkerId) -> bool,
    ) -> Candidates<'a> {
        let top_of = |ranking: &'a BTreeMap<Rank, WorkerId>, ranks: (Bound<Rank>, Bound<Rank>)| {
            let eligible = ranking.range(ranks).filter(|(_, id)| is_eligible(id));
            eligible.take(SHORTLIST_LEN)
        };
        let free = (Bound::Unbounded, Bound::Excluded(Rank::FIRST_FULL));
        let full = (Bound::Included(Rank::FIRST_FULL), Bound::Unbounded);
        let overall = top_of(&self.ranking, free).chain(top_of(&self.ranking, full));
        let mut best: Candidates = overall.map(|(_, id)| id).collect();
        let is_ideal = |id: &&WorkerId| {
            let holding = self
                .workers
                .get(*id)
                .and_then(|worker| filter.admit(worker.class));
            holding.is_some_and(|holding| holding.is_loaded)
        };
        if self.catalog.is_uniform() || best.iter().all(is_ideal) {
            return best;
        }

        // Loaded models, and then the others, each for free workers and then for full ones.
        let mut lists: [SmallVec<[_; 16]>; 4] = Default::default();
        let mut sampled = 0;
        for (class, holding) in filter.classes_from(self.pick_number) {
            let first_list = if holding.is_loaded { 0 } else { 2 };
            let free_before = lists[first_list].len();
            lists[first_list].extend(top_of(&class.ranking, free));
            sampled += usize::from(lists[first_list].len() > free_before);
            lists[first_list + 1].extend(top_of(&class.ranking, full));
            if sampled == MAX_SAMPLED_CLASSES {
                break;
            }
        }
        for mut list in lists {
            list.sort_unstable_by_key(|(rank, _)| **rank);
            best.extend(list.into_iter().take(SHORTLIST_LEN).map(|(_, id)| id));
        }
        best
    }

    /// Drops the workers that would have to load the request's model, if one that has it loaded is
    /// free and not too busy.
    fn prefer_loaded(&self, evaluations: &mut Vec<Evaluation>) {
        let is_quicker_than_load = |evaluation: &Evaluation| {
            let forecast = &evaluation.forecast;
            evaluation.is_loaded
                && forecast.has_free_slot()
                && forecast.delay_from_others(evaluation.work, &self.averages)
                    < ASSUMED_LOAD_SECONDS
        };
        let has_unloaded = evaluations.iter().any(|evaluation| !evaluation.is_loaded);
        if has_unloaded && evaluations.iter().any(is_quicker_than_load) {
            evaluations.retain(|evaluation| evaluation.is_loaded);
        }
    }

    /// Tells whether a request has not failed on a worker, and that worker has the engine it needs.
    fn is_eligible(&self, id: &WorkerId, request: &SlotRequest) -> bool {
        let has_engine = request.required_engine.as_ref().is_none_or(|required| {
            let engine = self.workers.get(id).and_then(Worker::engine);
            engine.is_some_and(|engine| engine.is_like(required))
        });
        has_engine && !request.tried.contains(id)
    }

    /// Reserves a request on the best worker of its shortlist, or on a worker that is due to be
    /// explored. It also records the prompt as cached there. Returns `None` if the shortlist is
    /// empty.
    pub(super) fn reserve_best(
        &mut self,
        request: &SlotRequest,
        shortlist: Shortlist,
        now: Instant,
    ) -> Option<Assignment> {
        let Shortlist {
            mut evaluations,
            matches,
        } = shortlist;
        let exploration = self.take_exploration(request, &matches);
        let best_tier = evaluations.first()?.rank.tier;
        let reason = if let Some(explored) = exploration {
            evaluations.retain(|other| other.worker != explored.worker);
            evaluations.insert(0, explored);
            "its speed was not known, or old news"
        } else if best_tier == Tier::Full {
            "no slot was free, and its own queue was the shortest"
        } else {
            "it had the best score among the workers with a free slot"
        };
        let candidates = evaluations
            .iter()
            .take(SHORTLIST_LEN)
            .map(|evaluation| self.to_candidate(evaluation, &matches))
            .collect();

        let id = &evaluations.first()?.worker;
        let worker = self.workers.get_mut(id)?;
        let info = &request.info;
        let expected_hit = self.prefix_cache.record_sent(
            id,
            info,
            worker.ledger.load().prompt_tokens,
            &matches,
            now,
        );
        let reservation = Reservation::new(info, expected_hit);
        worker
            .ledger
            .reserve(info.ticket, reservation, &mut self.counts_by_key);
        self.expiries.push_back(ReservationExpiry {
            at: now + self.settings.ticket_hold,
            worker: id.clone(),
            ticket: info.ticket,
        });

        self.pick_number += 1;
        worker.last_pick_number = self.pick_number;
        worker.last_picked_at = Some(now);
        worker.assignment_count += 1;
        let assignment = Assignment {
            worker: worker.spec.clone(),
            engine: worker.engine().filter(|_| info.is_proxied()).cloned(),
            reqnum: worker.assignment_count,
            reason,
            candidates,
        };
        self.rerank(id);
        Some(assignment)
    }

    /// Under `balanced`, marks for exploration the idle worker that has gone longest without a
    /// request, among those whose speed is unknown or out of date.
    pub(super) fn choose_worker_to_explore(&mut self, now: Instant) {
        if self.settings.policy != Policy::Balanced {
            return;
        }
        let is_out_of_date = |worker: &Worker| {
            worker
                .last_picked_at
                .is_none_or(|at| now.saturating_duration_since(at) >= EXPLORE_AFTER)
        };
        self.worker_to_explore = self
            .workers
            .values()
            .filter(|worker| is_out_of_date(worker) && worker.is_ready_and_idle())
            .min_by_key(|worker| worker.last_pick_number)
            .map(|worker| worker.spec.id.clone());
    }

    /// Returns the evaluation of the worker to explore, if an exploration is due and the worker is
    /// still idle, and clears `worker_to_explore`. A retry does not explore, and nor does a request
    /// whose model is not loaded there, or with much more of its prompt cached elsewhere. Those leave the worker marked for a later
    /// request.
    fn take_exploration(&mut self, request: &SlotRequest, matches: &Matches) -> Option<Evaluation> {
        let is_due = self.pick_number >= self.last_exploration + PICKS_PER_EXPLORATION;
        if !is_due || !request.tried.is_empty() || request.required_worker.is_some() {
            return None;
        }
        let worker = self.workers.get(self.worker_to_explore.as_ref()?)?;
        let holding = self.catalog.select(&request.needs).admit(worker.class)?;
        let cached_there = matches.cached_on(&worker.spec.id);
        if !holding.is_loaded || matches.most_cached() >= cached_there + MAX_CACHED_TOKENS_LOST {
            return None;
        }
        let id = self.worker_to_explore.take()?;
        let worker = self.workers.get(&id)?;
        if !worker.is_ready_and_idle() {
            return None;
        }
        self.last_exploration = self.pick_number;
        Some(self.evaluate(worker, request, matches, Policy::Balanced))
    }

    /// Scores one worker for a request.
    fn evaluate(
        &self,
        worker: &Worker,
        request: &SlotRequest,
        matches: &Matches,
        policy: Policy,
    ) -> Evaluation {
        let info = &request.info;
        let cached = matches.cached_on(&worker.spec.id);
        let uncached = info.prompt_tokens.saturating_sub(cached);
        let cached_elsewhere = matches.most_cached() - cached;
        // In the ticket flow, a prefix is always one that the client named.
        let duplicate_weight = if info.is_proxied() {
            1
        } else {
            NAMED_DUPLICATE_WEIGHT
        };
        // A request's cost is the most output tokens that it is expected to make.
        let output_limit = info
            .cost
            .saturating_mul(info.sequences)
            .clamp(1, MAX_COUNTED_OUTPUT);
        let work = Work {
            uncached_tokens: uncached.min(MAX_COUNTED_PROMPT).into(),
            duplicated_tokens: (duplicate_weight * cached_elsewhere.min(MAX_COUNTED_PROMPT)).into(),
            output_tokens: f64::from(output_limit) * self.averages.share_of_limit_used(),
        };
        let forecast = worker.forecast_for(&info.key, &self.averages);
        Evaluation {
            worker: worker.spec.id.clone(),
            rank: policy.rank(&forecast, work, worker.last_pick_number, &self.averages),
            forecast,
            work,
            is_loaded: true,
        }
    }

    /// Describes an evaluation for the record of why a request went where it did.
    fn to_candidate(&self, evaluation: &Evaluation, matches: &Matches) -> Candidate {
        let forecast = &evaluation.forecast;
        let wait = forecast.round_trip + forecast.wait(NO_REQUESTS_AHEAD, &self.averages);
        Candidate {
            worker: evaluation.worker.clone(),
            tier: evaluation.rank.tier,
            score: evaluation.rank.score(),
            wait,
            finish: wait + forecast.run_time(evaluation.work, &self.averages),
            in_flight: forecast.load.requests + forecast.foreign_requests,
            cached_tokens: matches.cached_on(&evaluation.worker),
        }
    }
}

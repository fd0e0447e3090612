//! Weighs the few workers that may be best for a request, and books it on one.

use std::time::{Duration, Instant};

use super::{
    Pool, WorkerSpec,
    forecast::{Forecast, Work},
    ledger::{Booking, MAX_BOOKED_OUTPUT, MAX_BOOKED_PROMPT},
    policy::Rank,
    prefix_cache::Matches,
    worker::Worker,
};
use crate::{
    config::Policy,
    protocol::{
        decision::{Candidate, Tier},
        ids::WorkerId,
    },
    request::{RequestInfo, prefix::Prefix},
};

/// How many of the best-ranked workers are weighed for the request at hand, of the free ones and of the full ones.
const SHORTLIST: usize = 4;
/// `balanced` spends at most one pick in this many on a neglected worker, to learn whether it deserves more.
const REFRESH_EVERY: u64 = 20;
const NEGLECTED_AFTER: Duration = Duration::from_secs(60);
/// A client that names a prefix shows no prompt. It counts as at least this long, and three quarters as shared.
const MIN_NAMED_PROMPT: u32 = 2048;
/// It has also said that more will come, so a second copy counts this many times.
const NAMED_COPY_WEIGHT: u32 = 4;

#[derive(Debug, Clone)]
pub struct SlotRequest {
    pub info: RequestInfo,
    pub priority: i8,
    pub arrived: Instant,
    /// When it has to have started.
    pub deadline: Instant,
    /// Workers that have failed it.
    pub tried: Vec<WorkerId>,
}

#[derive(Debug, Clone)]
pub struct Assignment {
    pub worker: WorkerSpec,
    /// Counts the worker's tickets.
    pub reqnum: u64,
    pub reason: &'static str,
    /// The winner, and then the runners-up.
    pub candidates: Vec<Candidate>,
}

/// The workers that were weighed for a request, the best first.
pub(super) struct Weighing {
    pub offers: Vec<Offer>,
    matches: Matches,
}

pub(super) struct Offer {
    pub worker: WorkerId,
    pub rank: Rank,
    pub forecast: Forecast,
    pub work: Work,
}

impl Weighing {
    pub fn has_free_slot(&self) -> bool {
        self.offers
            .first()
            .is_some_and(|offer| offer.rank.tier != Tier::Full)
    }
}

impl SlotRequest {
    pub fn new(info: RequestInfo, arrived: Instant, max_wait: Duration) -> Self {
        Self {
            info,
            priority: 0,
            arrived,
            deadline: arrived + max_wait,
            tried: Vec::new(),
        }
    }
}

impl<W> Pool<W> {
    /// Gives a demand the prefix that its client has named.
    pub fn name_prefix(&self, demand: &mut SlotRequest, name: &str) {
        demand.info.prompt_tokens = (self.norms.prompt as u32).max(MIN_NAMED_PROMPT);
        demand.info.prefix = Prefix::named(name, demand.info.prompt_tokens / 4 * 3);
    }

    pub(super) fn weigh(&self, demand: &SlotRequest) -> Weighing {
        let policy = self.settings.policy;
        let matches = self.prefix_cache.find(&demand.info.prefix);
        let untried = |id: &&WorkerId| !demand.tried.contains(id);
        let free = self
            .ranking
            .range(..Rank::FIRST_FULL)
            .map(|(_, id)| id)
            .filter(untried)
            .take(SHORTLIST);
        let full = self
            .ranking
            .range(Rank::FIRST_FULL..)
            .map(|(_, id)| id)
            .filter(untried)
            .take(SHORTLIST);
        let mut offers: Vec<Offer> = Vec::with_capacity(2 * SHORTLIST);
        for id in free
            .chain(full)
            .chain(matches.warm_workers().filter(untried))
        {
            let is_new = |worker: &&Worker| {
                worker.rank.is_some() && offers.iter().all(|offer| offer.worker != *id)
            };
            if let Some(worker) = self.workers.get(id).filter(is_new) {
                offers.push(self.offer(worker, demand, &matches, policy));
            }
        }
        offers.sort_unstable_by_key(|offer| offer.rank);
        Weighing { offers, matches }
    }

    /// Books a request on the first of the workers that were weighed for it.
    pub(super) fn book(
        &mut self,
        demand: &SlotRequest,
        mut weighing: Weighing,
        now: Instant,
    ) -> Option<Assignment> {
        let refresh = self.take_neglected(demand, &weighing);
        let reason = match (&refresh, weighing.offers.first()?) {
            (Some(_), _) => "its speed was not known, or old news",
            (None, best) if best.rank.tier == Tier::Full => {
                "no slot was free, and its own queue was the shortest"
            }
            (None, _) => "it had the best score among the workers with a free slot",
        };
        if let Some(offer) = refresh {
            weighing.offers.retain(|other| other.worker != offer.worker);
            weighing.offers.insert(0, offer);
        }
        let Weighing { offers, matches } = weighing;
        let candidates: Vec<_> = offers
            .iter()
            .take(SHORTLIST)
            .map(|offer| self.describe(offer, &matches))
            .collect();
        let id = &offers.first()?.worker;

        let worker = self.workers.get_mut(id)?;
        let bet = self.prefix_cache.visit(
            id,
            &demand.info.prefix,
            demand.info.prompt_tokens,
            worker.ledger.load().prompt,
            &matches,
        );
        let (key, proxied) = (demand.info.key.clone(), demand.info.is_proxied());
        // A ticket's prompt is only a guess, and may never come.
        let unread = if proxied {
            demand.info.prompt_tokens - bet.warm
        } else {
            0
        };
        let booking = Booking {
            key,
            proxied,
            unread,
            output: demand.info.cost,
            bet,
        };
        worker
            .ledger
            .reserve(demand.info.ticket, booking, &mut self.tally);
        self.turns += 1;
        (worker.turn, worker.last_picked) = (self.turns, Some(now));
        worker.tickets += 1;
        let assignment = Assignment {
            worker: worker.spec.clone(),
            reqnum: worker.tickets,
            reason,
            candidates,
        };
        self.holds.push_back((
            now + self.settings.ticket_hold,
            id.clone(),
            demand.info.ticket,
        ));
        self.rerank(id);
        Some(assignment)
    }

    pub(super) fn find_neglected(&mut self, now: Instant) {
        let is_neglected = |worker: &&Worker| {
            let unpicked = worker
                .last_picked
                .is_none_or(|at| now.saturating_duration_since(at) >= NEGLECTED_AFTER);
            unpicked && worker.is_ready() && worker.ledger.load().requests == 0
        };
        if self.settings.policy == Policy::Balanced {
            let longest = self
                .workers
                .values()
                .filter(is_neglected)
                .min_by_key(|worker| worker.turn);
            self.neglected = longest.map(|worker| worker.spec.id.clone());
        }
    }

    /// Not for a request that has a warm worker to lose.
    fn take_neglected(
        &mut self,
        demand: &SlotRequest,
        Weighing { matches, .. }: &Weighing,
    ) -> Option<Offer> {
        let is_due =
            self.turns >= self.last_refresh_turn + REFRESH_EVERY && demand.tried.is_empty();
        let id = self
            .neglected
            .take_if(|id| is_due && matches.warm(id) + MIN_NAMED_PROMPT / 4 > matches.warmest())?;
        let worker = self
            .workers
            .get(&id)
            .filter(|worker| worker.is_ready() && worker.ledger.load().requests == 0)?;
        self.last_refresh_turn = self.turns;
        Some(self.offer(worker, demand, matches, Policy::Balanced))
    }

    fn offer(
        &self,
        worker: &Worker,
        demand: &SlotRequest,
        matches: &Matches,
        policy: Policy,
    ) -> Offer {
        let warm = matches.warm(&worker.spec.id);
        let copy_weight = if !demand.info.is_proxied() {
            NAMED_COPY_WEIGHT
        } else {
            1
        };
        let work = Work {
            unread: demand
                .info
                .prompt_tokens
                .saturating_sub(warm)
                .min(MAX_BOOKED_PROMPT)
                .into(),
            copied: (copy_weight * (matches.warmest() - warm).min(MAX_BOOKED_PROMPT)).into(),
            output: f64::from(demand.info.cost.clamp(1, MAX_BOOKED_OUTPUT)) * self.norms.fill(),
        };
        let forecast = worker.forecast(&self.norms);
        let rank = policy.rank(&forecast, work, worker.turn, &self.norms);
        Offer {
            worker: worker.spec.id.clone(),
            rank,
            forecast,
            work,
        }
    }

    fn describe(
        &self,
        Offer {
            worker,
            rank,
            forecast,
            work,
        }: &Offer,
        matches: &Matches,
    ) -> Candidate {
        let wait = forecast.wait(0, &self.norms);
        Candidate {
            worker: worker.clone(),
            tier: rank.tier,
            score: rank.score(),
            wait,
            finish: wait + forecast.run(*work, &self.norms),
            in_flight: forecast.load.requests + forecast.foreign,
            warm_tokens: matches.warm(worker),
        }
    }
}

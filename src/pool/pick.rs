//! Weighs the few workers that may be best for a request, and books it on one.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Pool, WorkerSpec,
    forecast::{Forecast, Work},
    ledger::{Booking, MAX_BOOKED_OUTPUT, MAX_BOOKED_PROMPT},
    policy::Rank,
    warmth::Matches,
    worker::Worker,
};
use crate::{
    config::Policy,
    wire::{
        decision::{Candidate, Tier},
        ids::{TicketId, WorkerId},
        prefix::Prefix,
    },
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
pub struct Demand {
    pub ticket: TicketId,
    pub key: Arc<str>,
    pub priority: i8,
    /// Expected tokens, and the most output.
    pub prompt: u32,
    pub cost: u32,
    pub prefix: Prefix,
    pub arrived: Instant,
    /// When it has to have started.
    pub deadline: Instant,
    /// The size of the body that the proxy holds for it. `None` for a call to `/route/`.
    pub body: Option<usize>,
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

impl Demand {
    pub fn new(
        ticket: TicketId,
        key: Arc<str>,
        cost: u32,
        arrived: Instant,
        patience: Duration,
    ) -> Self {
        let (prefix, tried, deadline) = (Prefix::default(), Vec::new(), arrived + patience);
        Self {
            ticket,
            key,
            priority: 0,
            prompt: 0,
            cost,
            prefix,
            arrived,
            deadline,
            body: None,
            tried,
        }
    }
}

impl<W> Pool<W> {
    /// Gives a demand the prefix that its client has named.
    pub fn name_prefix(&self, demand: &mut Demand, name: &str) {
        demand.prompt = (self.norms.prompt as u32).max(MIN_NAMED_PROMPT);
        demand.prefix = Prefix::named(name, demand.prompt / 4 * 3);
    }

    pub(super) fn weigh(&self, demand: &Demand) -> Weighing {
        let policy = self.settings.policy;
        let matches = self.warmth.find(&demand.prefix);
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
        demand: &Demand,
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
        let bet = self.warmth.visit(
            id,
            &demand.prefix,
            demand.prompt,
            worker.ledger.load().prompt,
            &matches,
        );
        let (key, proxied) = (demand.key.clone(), demand.body.is_some());
        // A ticket's prompt is only a guess, and may never come.
        let unread = if proxied { demand.prompt - bet.warm } else { 0 };
        let booking = Booking {
            key,
            proxied,
            unread,
            output: demand.cost,
            bet,
        };
        worker
            .ledger
            .reserve(demand.ticket, booking, &mut self.tally);
        self.turns += 1;
        (worker.turn, worker.last_picked) = (self.turns, Some(now));
        worker.tickets += 1;
        let assignment = Assignment {
            worker: worker.spec.clone(),
            reqnum: worker.tickets,
            reason,
            candidates,
        };
        self.holds
            .push_back((now + self.settings.ticket_hold, id.clone(), demand.ticket));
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
        demand: &Demand,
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

    fn offer(&self, worker: &Worker, demand: &Demand, matches: &Matches, policy: Policy) -> Offer {
        let warm = matches.warm(&worker.spec.id);
        let copy_weight = if demand.body.is_none() {
            NAMED_COPY_WEIGHT
        } else {
            1
        };
        let work = Work {
            unread: demand
                .prompt
                .saturating_sub(warm)
                .min(MAX_BOOKED_PROMPT)
                .into(),
            copied: (copy_weight * (matches.warmest() - warm).min(MAX_BOOKED_PROMPT)).into(),
            output: f64::from(demand.cost.clamp(1, MAX_BOOKED_OUTPUT)) * self.norms.fill(),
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

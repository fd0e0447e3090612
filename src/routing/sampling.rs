//! During a rollout, sends some requests to a new or an old worker at random, whatever the policy.
//!
//! The scaler compares the workers of a group's new definition (the *new side*) with old ones (the
//! *old side*). Ordinary routing would spoil that comparison. It keeps conversations on the workers
//! that have them cached, and avoids a worker that has errors, so the new side might get no
//! requests, or only one client's malformed ones.
//!
//! So while both sides have a free slot, a coin decides the side of each API key's first 32
//! requests, and of all that follow while the key seems to fare worse on the new side. After that
//! it decides for one request in 16, which bounds the cache hits that a long rollout loses.

use std::time::Instant;

use super::{
    Pool,
    comparisons::{RunningComparison, Side},
    pick::Shortlist,
    policy::Rank,
    slot_request::{Assignment, SlotRequest},
};
use crate::{
    protocol::{decision::Tier, ids::WorkerId},
    scaling::is_in_doubt,
};

/// How many of a key's first requests are all given a random side.
const FIRST_REQUESTS: f64 = 32.0;
/// One in this many later requests is given a random side.
const LATER_ONE_IN: u128 = 16;

impl<W> Pool<W> {
    /// Reserves a request on a worker of a random side, if a comparison wants it. `shortlist` is the
    /// request's ordinary one.
    pub(super) fn try_sample(
        &mut self,
        request: &SlotRequest,
        shortlist: &Shortlist,
        now: Instant,
    ) -> Option<Assignment> {
        let running = self.comparisons.running();
        let is_restricted = !request.tried.is_empty()
            || request.required_worker.is_some()
            || request.required_engine.is_some();
        if running.is_empty() || is_restricted {
            return None;
        }
        // A ticket's id is random, and no client knows it yet. So its digits serve as the dice.
        let dice = request.info.ticket.0;
        let side = if dice & 1 == 0 { Side::New } else { Side::Old };
        let is_drawn = (dice / 2).is_multiple_of(LATER_ONE_IN);
        let first_index = (dice / 2 / LATER_ONE_IN % running.len() as u128) as usize;

        let mut indexes = (first_index..running.len()).chain(0..first_index);
        let (index, worker) = indexes.find_map(|index| {
            let comparison = &running[index];
            if !comparison.spec.is_side_by_side || !(is_drawn || wants_all(comparison, request)) {
                return None;
            }
            let new = self.best_free_worker(comparison, Side::New, request, shortlist)?;
            let old = self.best_free_worker(comparison, Side::Old, request, shortlist)?;
            Some((index, if side == Side::New { new } else { old }))
        })?;

        let request = SlotRequest {
            required_worker: Some(worker.clone()),
            ..request.clone()
        };
        let mut assignment = self.reserve_best(&request, self.shortlist(&request), now)?;
        assignment.reason = "it was drawn at random, to compare a new definition with the old";
        // The holder of a ticket sees its worker before choosing what to send.
        if request.info.is_proxied() {
            self.comparisons.mark_as_random(index, request.info.ticket);
        }
        Some(assignment)
    }

    /// Returns the best worker of one side that has a free slot for a request.
    fn best_free_worker<'a>(
        &'a self,
        comparison: &RunningComparison,
        side: Side,
        request: &SlotRequest,
        shortlist: &'a Shortlist,
    ) -> Option<&'a WorkerId> {
        let evaluations = shortlist.evaluations.iter();
        let listed = evaluations
            .filter(|evaluation| evaluation.rank.tier != Tier::Full)
            .map(|evaluation| &evaluation.worker);
        let ranked = self.ranking.range(..Rank::FIRST_FULL).map(|(_, id)| id);
        let selection = self.catalog.select(&request.needs);
        listed.chain(ranked).find(|id| {
            let launch = self
                .workers
                .get(*id)
                .filter(|worker| selection.admit(worker.class).is_some())
                .and_then(|worker| worker.spec.launch.as_ref());
            launch.is_some_and(|launch| comparison.side_of(launch) == Some(side))
        })
    }
}

/// Tells whether a comparison wants every request of this request's key to get a random side.
fn wants_all(comparison: &RunningComparison, request: &SlotRequest) -> bool {
    let results = comparison.results_of(&request.info.key);
    let sides = if request.info.is_proxied() {
        results.random
    } else {
        results.all
    };
    2.0 * sides.fewest_requests() < FIRST_REQUESTS || is_in_doubt(&results)
}

//! Decides whether a request takes a free slot, or waits for a better worker that is full.
//!
//! Always taking the first free slot would send prompts away from the workers that have them
//! cached, and under overload the caches would thrash. Always waiting would leave slots idle.
//!
//! So a full worker is scored as if it were free, plus a weighted wait, and the request waits only
//! if that still beats the best free worker (as in delay scheduling). Under `balanced`, the weight
//! grows as the total wait nears a limit: see [`OptionalWait`]. `cheapest` waits for a cheaper
//! worker within `latency_target`, and the other two policies never wait. Nothing is promised to
//! the request, and the choice is made again at every change. A free slot is offered to the first
//! 64 requests in the queue, taken key by key, and goes to the first that would not rather wait, so
//! that the caches stay useful under overload.
//!
//! For example, take the `balanced` policy, `latency_target` at 2 s and a typical request that
//! decodes for 5 s, so that the limit is 2.5 s. A new request's prompt is cached on a full worker
//! that should have a slot in 0.5 s. If the free slot would stay idle meanwhile, that wait weighs
//! 2 + 6 × (0.5 / 2.5)² = 2.24 times, so the request waits if the full worker's score is otherwise
//! better by over 1.12 s. Once it has waited 2 s, another 0.5 s weighs 2 + 6 × 1² = 8 times, and
//! the full worker has to be better by 4 s. If another request can take the free slot, the weight
//! is only 1 + 0.7 × 0.5 / 2.5 = 1.14, however long the request has waited.

use std::time::Instant;

use super::{
    Pool,
    pick::{Evaluation, Shortlist},
    policy::{OptionalWait, PassedSlot, Rank},
    slot_request::SlotRequest,
};
use crate::{
    limits::QueueHandle,
    protocol::{decision::Tier, ids::WorkerId},
};

/// Number of requests at the front of the queue that a dispatch or an overbooking check considers.
/// More would find better matches, at more work for each free slot.
pub(super) const LOOKAHEAD: usize = 64;
/// Number of each key's requests among which a dispatch looks for those to consider. It passes over
/// any whose required worker has no free slot, which takes far less work than scoring a request.
const MAX_SCANNED_PER_KEY: usize = 1024;
/// A full worker counts as saving prefill if it has over this many more of the prompt's tokens
/// cached.
const MIN_TOKENS_SAVED: f64 = 200.0;
/// A full worker also counts as saving prefill if its prefill is shorter by this share of a typical
/// request's decode time.
const MIN_TIME_SHARE_SAVED: f64 = 0.05;
/// A request waits for a full worker only if this many times the expected wait is within its
/// deadline, since the wait is a rough estimate.
const DEADLINE_MARGIN: f64 = 2.0;

impl<W> Pool<W> {
    /// Chooses the waiting request that gets a free slot, and returns it with its shortlist (the
    /// workers that were scored for it). Returns `None` if the slot is better left idle, or if the
    /// requests considered have all failed on the free workers already.
    pub(super) fn request_for_free_slot(&self, now: Instant) -> Option<(QueueHandle, Shortlist)> {
        // The full worker that each request so far would rather wait for.
        let mut awaited = Vec::new();
        // The first request that would let another request have the slot, but not leave it idle.
        let mut first_fallback = None;
        // The first of the other requests that would rather wait.
        let mut first_unwilling = None;
        let considered = self
            .waiting_requests_with_free_slot(MAX_SCANNED_PER_KEY)
            .filter(|(_, waiter)| !self.is_blocked_by_required_worker(&waiter.request))
            .filter(|(_, waiter)| !self.is_at_ticket_limit(&waiter.request, now))
            .take(LOOKAHEAD);
        for (handle, waiter) in considered {
            let shortlist = self.shortlist(&waiter.request);
            if !shortlist.has_free_slot() {
                continue;
            }
            let waits_for = |passed_slot| {
                self.worth_waiting_for(&waiter.request, &shortlist, &awaited, passed_slot, now)
            };
            let Some(worker) = waits_for(PassedSlot::GoesToAnother).cloned() else {
                return Some((handle, shortlist));
            };
            if first_fallback.is_none() && waits_for(PassedSlot::StaysIdle).is_none() {
                first_fallback = Some((handle, shortlist));
            } else if first_unwilling.is_none() {
                first_unwilling = Some((handle, shortlist));
            }
            awaited.push(worker);
        }
        // With more requests queued than were considered, a slot must not stay idle.
        if first_fallback.is_none() && self.queue.len() > LOOKAHEAD {
            return first_unwilling;
        }
        first_fallback
    }

    /// Tells whether a request can go to only one worker, and that worker has no free slot.
    fn is_blocked_by_required_worker(&self, request: &SlotRequest) -> bool {
        request.required_worker.as_ref().is_some_and(|id| {
            let rank = self.workers.get(id).and_then(|worker| worker.rank);
            rank.is_none_or(|rank| rank.tier == Tier::Full)
        })
    }

    /// Returns the full worker that would serve a request better than the best free worker, if
    /// there is one. `awaited` names a worker once for each earlier request that waits for it.
    pub(super) fn worth_waiting_for<'s>(
        &self,
        request: &SlotRequest,
        shortlist: &'s Shortlist,
        awaited: &[WorkerId],
        passed_slot: PassedSlot,
        now: Instant,
    ) -> Option<&'s WorkerId> {
        let free = shortlist.best()?;
        // Under overload every request is late. If lateness made each of them take any slot, the
        // caches would thrash. So the time already waited counts only if the slot would stay idle.
        let judged_at = match passed_slot {
            PassedSlot::GoesToAnother => request.arrived,
            PassedSlot::StaysIdle => now,
        };
        let waited = judged_at.saturating_duration_since(request.arrived);
        let time_left = request.deadline.saturating_duration_since(judged_at);

        let rank_with_wait = |full: &Evaluation| -> Option<Rank> {
            let ahead = awaited.iter().filter(|id| **id == full.worker).count();
            let remaining = full.forecast.wait(ahead as u32, &self.averages);
            let fits_deadline = DEADLINE_MARGIN * remaining < time_left.as_secs_f64();
            if !fits_deadline {
                return None;
            }
            let wait = OptionalWait {
                so_far: waited.as_secs_f64(),
                remaining,
                saves_prefill: self.saves_prefill(full, free),
                passed_slot,
            };
            let policy = self.settings.policy;
            policy.rank_with_wait(&full.forecast, full.work, wait, &self.averages)
        };
        let (rank, worker) = shortlist
            .evaluations
            .iter()
            .filter(|evaluation| evaluation.rank.tier == Tier::Full)
            .filter_map(|full| Some((rank_with_wait(full)?, &full.worker)))
            .min_by_key(|(rank, _)| *rank)?;
        (rank < free.rank).then_some(worker)
    }

    /// Tells whether the `full` worker would spend much less on the prompt than the `free` one.
    fn saves_prefill(&self, full: &Evaluation, free: &Evaluation) -> bool {
        let time_saved =
            free.forecast.prefill_time(free.work) - full.forecast.prefill_time(full.work);
        full.work.uncached_tokens + MIN_TOKENS_SAVED < free.work.uncached_tokens
            || time_saved > self.averages.typical_decode_time() * MIN_TIME_SHARE_SAVED
    }
}

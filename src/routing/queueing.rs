//! A request's way through the pool: it gets a slot at once, or waits in the queue until one frees.
//!
//! The gateway first calls [`Pool::try_assign`]. If that gives no worker, it calls
//! [`Pool::reject_early`] and then [`Pool::enqueue`]. The request leaves the queue in one of four
//! ways: [`Pool::dispatch`] assigns it, [`Pool::withdraw`] removes it because its client has left,
//! [`Pool::end_wait`] settles it because its time is up, or it is shed (dropped to make room) from
//! a full queue.
//!
//! A request in the queue belongs to no worker (late binding), so it can take whichever slot frees.

use std::{
    hash::BuildHasher,
    time::{Duration, Instant},
};

use foldhash::fast::FixedState;

use super::{
    Pool,
    ledger::{MAX_COUNTED_OUTPUT, MAX_COUNTED_PROMPT},
    needs::Needs,
    policy::PassedSlot,
    slot_request::{Assignment, Refusal, SlotRequest, Waiter},
};
use crate::{
    limits::{
        QueueHandle,
        queue::{QueueParams, ShedBy},
    },
    protocol::{decision::Tier, route::DEFAULT_COST},
};

impl<W> Pool<W> {
    /// Counts a request or a retry in the pool's traffic, and reserves a free slot for it. Returns
    /// `None` if there is none, if other requests are waiting, or if this request does better to
    /// wait for a full worker.
    pub fn try_assign(&mut self, request: &SlotRequest, now: Instant) -> Option<Assignment> {
        self.averages.traffic.requests += 1;
        self.recent_keys.record(&request.info.key, now);
        if !self.queue.is_empty() || self.is_at_ticket_limit(request, now) {
            return None;
        }
        let shortlist = self.shortlist(request);
        if !shortlist.has_free_slot() {
            return None;
        }
        if let Some(assignment) = self.try_sample(request, &shortlist, now) {
            return Some(assignment);
        }
        let better = self.worth_waiting_for(request, &shortlist, &[], PassedSlot::StaysIdle, now);
        if better.is_some() {
            return None;
        }
        self.reserve_best(request, shortlist, now)
    }

    /// Refuses a first attempt that would be the last in its lane, if that lane has proved
    /// too slow for `max_wait`.
    pub fn reject_early(&self, request: &SlotRequest, max_wait: Duration) -> Result<(), Refusal> {
        // A retry has already waited once, so it is always let in.
        if !request.tried.is_empty() {
            return Ok(());
        }
        let key = &request.info.key;
        let lane = lane_number(&self.catalog.lane_of(&request.needs));
        let wait =
            self.queue
                .excessive_wait(key, request.priority, lane, request.deadline, max_wait);
        match wait {
            Some(wait) => Err(Refusal::WaitTooLong(wait)),
            None => Ok(()),
        }
    }

    /// Queues a request. Returns its handle, and the wakers of the requests that were shed to keep
    /// the queue within its limits. The new request may be among those.
    pub fn enqueue(&mut self, request: SlotRequest, waker: W) -> (QueueHandle, Vec<W>) {
        // Clients often set a high output limit out of habit. So for its key's share, a request
        // counts with at most twice the mean output, or the output assumed by default if that is
        // more. Its cost is the most output tokens that it is expected to make.
        let plausible_output = DEFAULT_COST.max(2 * self.averages.output_tokens as u32);
        let info = &request.info;
        let output_tokens = if self.is_wasteful(&request) {
            MAX_COUNTED_OUTPUT
        } else {
            info.cost
                .min(plausible_output)
                .saturating_mul(info.sequences)
        };
        let lane = self.catalog.lane_of(&request.needs);
        let params = QueueParams {
            lane: lane_number(&lane),
            key: info.key.clone(),
            priority: request.priority,
            deadline: request.deadline,
            tokens: info
                .prompt_tokens
                .min(MAX_COUNTED_PROMPT)
                .saturating_add(output_tokens),
            bytes: info.body_bytes,
        };
        let handle = self.queue.push(
            params,
            Waiter {
                request,
                lane,
                waker,
            },
        );

        let mut shed = Vec::new();
        while let Some(by) = self.exceeded_queue_limit()
            && let Some(waiter) = self.queue.shed(by)
        {
            shed.push(waiter.waker);
        }
        (handle, shed)
    }

    /// Takes out a request whose client has left, which may count as a sign of overload. Returns
    /// `None` if it is no longer in the queue.
    pub fn withdraw(&mut self, handle: &QueueHandle) -> Option<W> {
        self.queue.abandon(handle).map(|waiter| waiter.waker)
    }

    /// Assigns a worker to the next waiting request that can have one. After anything that may free
    /// a slot, call this until it returns `None`.
    pub fn dispatch(&mut self, now: Instant) -> Option<(W, Assignment)> {
        if self.queue.is_empty() {
            return None;
        }
        let (best_rank, _) = self.ranking.first_key_value()?;
        let (handle, shortlist) = if best_rank.tier == Tier::Full {
            self.request_to_pass_backlog(now)?
        } else {
            self.request_for_free_slot(now)?
        };
        let Waiter { request, waker, .. } = self.queue.serve(&handle)?;
        let assignment = self.reserve_best(&request, shortlist, now)?;
        Some((waker, assignment))
    }

    /// Settles a request that cannot wait at the gateway any longer. It gets any free slot, or with
    /// `may_overbook` perhaps a place in a full worker's own queue, and is otherwise refused. The
    /// gateway sets `may_overbook` for calls to `/route/`. Returns `None` if the request has
    /// already been dispatched or shed.
    pub fn end_wait(
        &mut self,
        handle: &QueueHandle,
        may_overbook: bool,
        now: Instant,
    ) -> Option<Result<Assignment, Refusal>> {
        let request = self.queue.get(handle)?.request.clone();
        let shortlist = self.shortlist(&request);
        let verdict = match shortlist.best() {
            None if self.has_ready_worker_for(&request) => Err(Refusal::WorkersFull),
            None => Err(Refusal::NoWorkerReady),
            Some(_) if self.is_at_ticket_limit(&request, now) => {
                Err(Refusal::TooManyUnusedTickets(self.settings.ticket_hold))
            }
            Some(_) if shortlist.has_free_slot() => Ok(()),
            Some(best) if may_overbook => self.check_overbooking(&request, best, now),
            Some(best) => Err(Refusal::WaitTooLong(best.wait(&self.averages))),
        };
        if let Err(refusal) = verdict {
            // A ticket that is refused for its own short max wait does not show that the workers'
            // queues are full, so it is not counted as a sign of overload.
            let has_short_max_wait =
                request.deadline < request.arrived + self.settings.max_queue_time;
            if may_overbook && has_short_max_wait {
                self.queue.remove(handle);
            } else {
                let waited = now.saturating_duration_since(request.arrived);
                self.queue.expire(handle, waited);
            }
            return Some(Err(refusal));
        }
        self.queue.serve(handle);
        let assignment = self.reserve_best(&request, shortlist, now);
        Some(assignment.ok_or(Refusal::NoWorkerReady))
    }

    /// Lists the first `max_per_key` waiting requests of each key, in serving order.
    pub(super) fn waiting_requests(
        &self,
        max_per_key: usize,
    ) -> impl Iterator<Item = (QueueHandle, &Waiter<W>)> {
        self.queue
            .iter(max_per_key, |key| self.counts_by_key.get(key).sequences)
    }

    /// Does the same as [`Self::waiting_requests`] for the lanes in which a worker has a free slot. So
    /// requests that wait for one model never hold up those for another.
    pub(super) fn waiting_requests_with_free_slot(
        &self,
        max_per_key: usize,
    ) -> impl Iterator<Item = (QueueHandle, &Waiter<W>)> {
        self.queue.iter_open(
            max_per_key,
            |key| self.counts_by_key.get(key).sequences,
            |waiter| self.catalog.select(&waiter.lane).has_free_slot(),
        )
    }

    /// Returns which of its limits the queue is over, if any: that on requests or that on bytes.
    fn exceeded_queue_limit(&self) -> Option<ShedBy> {
        if self.queue.len() > self.settings.max_waiting {
            Some(ShedBy::Requests)
        } else if self.queue.bytes() > self.settings.max_waiting_bytes {
            Some(ShedBy::Bytes)
        } else {
            None
        }
    }
}

fn lane_number(lane: &Needs) -> u64 {
    FixedState::default().hash_one(lane)
}

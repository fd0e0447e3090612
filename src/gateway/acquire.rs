//! Gets a request a worker, for both doors: waits in the endpoint's queue, and keeps the reason for the outcome.

use std::{
    collections::VecDeque,
    ops::ControlFlow::{Break, Continue},
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use tokio::{sync::oneshot, time::timeout_at};

use super::endpoint::Endpoint;
use crate::{
    config::Key,
    http::unix_ms,
    limits::Place,
    protocol::{
        decision::Decision,
        error::{ApiError, Cause},
        ids::TicketId,
        route::Urgency,
    },
    routing::{Assignment, Refusal, SlotRequest},
};

/// Clients give up on `/route/` after 4 s and never retry, so it answers within 3.
const ROUTE_WAIT: Duration = Duration::from_millis(2500);
/// How many decisions an endpoint remembers.
const RECENT: usize = 10_000;

impl Endpoint {
    pub fn demand(&self, key: &Key, cost: u32, urgency: Urgency) -> SlotRequest {
        let patience = urgency
            .max_wait
            .unwrap_or(Duration::MAX)
            .min(self.settings().terms.max_queue_time);
        let demand = SlotRequest::new(
            crate::request::RequestInfo::new(
                TicketId(rand::random()),
                key.name.clone(),
                self.gateway_id.clone(),
                crate::request::Flow::Ticket,
                cost,
            ),
            Instant::now(),
            patience,
        );
        SlotRequest {
            priority: urgency.priority.unwrap_or(i8::MAX).min(key.terms.priority),
            ..demand
        }
    }

    pub async fn acquire(
        &self,
        demand: &SlotRequest,
        request_id: &str,
    ) -> Result<Assignment, ApiError> {
        let began = Instant::now();
        let result = self
            .find_slot(demand)
            .await
            .map_err(|refusal| self.explain(refusal, demand));
        let waited = began.elapsed();
        let (worker, reason, candidates) = match &result {
            Ok(won) => (
                Some(won.worker.id.clone()),
                won.reason.into(),
                &won.candidates[..],
            ),
            Err(refusal) => (None, refusal.message.clone().into(), &[][..]),
        };
        self.counters.queued(waited);
        let mut decision = Decision {
            request_id: String::new(),
            ticket: demand.info.ticket,
            endpoint: self.name.clone(),
            key: demand.info.key.clone(),
            policy: self.settings().scheduling.policy.name().into(),
            unix_ms: unix_ms(),
            queued_ms: waited.as_millis() as u64,
            prompt_tokens: demand.info.prompt_tokens,
            output_tokens: demand.info.cost,
            worker,
            reason,
            candidates: Vec::new(),
            failure: None,
        };
        let decisions: &mut VecDeque<_> = &mut self.decisions.lock();
        // Its memory is used again. Freed, it would be handed to the next requests, long after it has left the caches.
        if let Some(oldest) = (decisions.len() == RECENT)
            .then(|| decisions.pop_front())
            .flatten()
        {
            (decision.request_id, decision.candidates) = (oldest.request_id, oldest.candidates);
        }
        request_id.clone_into(&mut decision.request_id);
        candidates.clone_into(&mut decision.candidates);
        decisions.push_back(decision);
        result
    }

    /// Adds to the last decision about a request that its worker failed it.
    pub fn note_failure(&self, ticket: TicketId, failure: String) {
        if let Some(decision) = self
            .decisions
            .lock()
            .iter_mut()
            .rfind(|decision| decision.ticket == ticket)
        {
            decision.failure = Some(failure);
        }
    }

    /// By its request id or its ticket's, oldest first.
    pub fn decisions_about(&self, id: &str) -> Vec<Decision> {
        let ticket = u128::from_str_radix(id, 16).ok().map(TicketId);
        let is_it =
            |decision: &&Decision| decision.request_id == id || Some(decision.ticket) == ticket;
        self.decisions
            .lock()
            .iter()
            .filter(is_it)
            .cloned()
            .collect()
    }

    async fn find_slot(&self, demand: &SlotRequest) -> Result<Assignment, Refusal> {
        let is_ticket = !demand.info.is_proxied();
        let until = if is_ticket {
            demand.deadline.min(demand.arrived + ROUTE_WAIT)
        } else {
            demand.deadline
        };
        let at_once = self.with_pool(|pool, now| {
            if let Some(assignment) = pool.assign(demand, now) {
                return Ok(Break(assignment));
            }
            pool.check_hope(demand, until.saturating_duration_since(now))?;
            let (waker, answer) = oneshot::channel();
            // A request that is shed to make room learns of it when its waker is dropped.
            Ok(Continue((pool.enqueue(demand.clone(), waker).0, answer)))
        });
        let mut waiting = match at_once? {
            Break(assignment) => return Ok(assignment),
            Continue((place, answer)) => Waiting {
                endpoint: self,
                place,
                ticket: demand.info.ticket,
                answer,
            },
        };
        let answer = match timeout_at(until.into(), &mut waiting.answer).await {
            Ok(answer) => answer.ok(),
            Err(_) => {
                match self.with_pool(|pool, now| pool.last_call(&waiting.place, is_ticket, now)) {
                    Some(verdict) => return verdict,
                    None => waiting.answer.try_recv().ok(),
                }
            }
        };
        answer.ok_or(Refusal::QueueFull)
    }

    fn explain(&self, refusal: Refusal, demand: &SlotRequest) -> ApiError {
        let (name, patience) = (&self.name, demand.deadline - demand.arrived);
        if refusal == Refusal::NoWorkerReady
            && demand.tried.is_empty()
            && let Some(pause) = self.ready_in()
        {
            // A caller that does not wait may ask a thousand times a second.
            if patience >= Duration::from_secs(1) {
                self.expect_back(demand.info.ticket, pause);
            }
            return Cause::Starting
                .because(format!(
                    "a worker for `{name}` is starting; try again in {pause:?}"
                ))
                .retry_after(pause);
        }
        let (cause, message) = match refusal {
            Refusal::NoWorkerReady => (
                Cause::NoWorkers,
                format!("`{name}` has no ready worker; `usher status` says why"),
            ),
            Refusal::QueueFull => {
                let scheduling = self.settings().scheduling;
                let (requests, bytes) = (
                    scheduling.max_waiting,
                    ByteSize(scheduling.max_waiting_bytes as u64),
                );
                (
                    Cause::NoRoom,
                    format!(
                        "the queue of `{name}` is at its limit of {requests} requests or {bytes}; try again later"
                    ),
                )
            }
            Refusal::WorkersFull => (
                Cause::NoRoom,
                format!("every worker of `{name}` has a full queue; try again later"),
            ),
            Refusal::TooLong(_) => (
                Cause::NoRoom,
                format!(
                    "`{name}` is busy: the work cannot start within its max_queue_time or max_wait ({patience:?}); try again later"
                ),
            ),
            Refusal::OverFairShare(_) => (
                Cause::NoRoom,
                format!(
                    "`{name}` is busy, and this key has its fair share of the queue; try again later"
                ),
            ),
        };
        let pause = match refusal {
            Refusal::TooLong(wait) => wait.saturating_sub(patience),
            Refusal::OverFairShare(wait) => wait / 4,
            _ => Duration::ZERO,
        };
        cause
            .because(message)
            .retry_after(pause.min(Duration::from_secs(60)))
    }
}

/// A place in the queue. A client that hangs up drops it, and so gives up the place and any slot that it just got.
struct Waiting<'a> {
    endpoint: &'a Endpoint,
    place: Place,
    ticket: TicketId,
    answer: oneshot::Receiver<Assignment>,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.endpoint.with_pool(|pool, _| {
            pool.withdraw(&self.place);
            if let Ok(unwanted) = self.answer.try_recv() {
                pool.release(&unwanted.worker.id, self.ticket);
            }
        });
    }
}

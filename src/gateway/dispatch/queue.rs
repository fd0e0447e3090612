//! Gets a request a slot on a worker, waiting in its endpoint's queue if none is free.
//!
//! The pool decides who waits and who is served. This file does the waiting, records each decision,
//! and words the refusals.

use std::time::{Duration, Instant};

use bytesize::ByteSize;
use tokio::{sync::oneshot, time::timeout_at};

use super::tracker::{Tracker, Wait};
use crate::{
    gateway::endpoints::Endpoint,
    http::request::Caller,
    limits::QueueHandle,
    protocol::{
        error::{ApiError, Cause},
        ids::TicketId,
    },
    routing::{Assignment, Needs, Refusal, SlotRequest},
};

/// The longest that a call to `/route/` waits at the gateway, whatever its `max_wait`. Some clients
/// give up on it after 4 s and never retry, so it has to answer within 3 s.
const MAX_ROUTE_WAIT: Duration = Duration::from_millis(2500);
/// The longest `Retry-After` of a refusal by a busy pool.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// A caller who is told that a worker is starting counts as still waiting, for the scaler that
/// starts workers, but only if it was willing to wait this long. One that does not wait may ask a
/// thousand times a second, and would count as a thousand callers.
const MIN_WAIT_TO_COUNT_AS_DEMAND: Duration = Duration::from_secs(1);

/// Reserves a slot for a request, and records which worker it got or why it got none. If spans are
/// on, `caller` is made to name the new attempt as the parent of the worker's.
pub async fn wait_for_slot(
    tracker: &Tracker,
    request: &SlotRequest,
    caller: Option<&mut Caller>,
) -> Result<Assignment, ApiError> {
    let wait = Wait::begin(tracker);
    let mut result = reserve_slot(tracker.endpoint(), request).await;
    let waited = wait.end();
    tracker.endpoint().counters.record_queue_wait(waited);
    tracker.record_decision(request, waited, &mut result, caller);
    result
}

/// Reserves a slot for a request, and records nothing.
pub async fn reserve_slot(
    endpoint: &Endpoint,
    request: &SlotRequest,
) -> Result<Assignment, ApiError> {
    let result = find_slot(endpoint, request).await;
    result.map_err(|refusal| refuse(endpoint, request, refusal))
}

/// Returns the time until which a request may wait at the gateway.
pub fn wait_end(request: &SlotRequest) -> Instant {
    if request.info.is_proxied() {
        request.deadline
    } else {
        request.deadline.min(request.arrived + MAX_ROUTE_WAIT)
    }
}

/// What the pool does with a request that it does not refuse outright.
enum Admission {
    Assigned(Assignment),
    /// The request waits, and its assignment will come through the channel.
    Queued(QueueHandle, oneshot::Receiver<Assignment>),
}

async fn find_slot(endpoint: &Endpoint, request: &SlotRequest) -> Result<Assignment, Refusal> {
    let wants_ticket = !request.info.is_proxied();
    let wait_until = wait_end(request);
    let mut queued = match assign_or_enqueue(endpoint, request, wait_until)? {
        Admission::Assigned(assignment) => return Ok(assignment),
        Admission::Queued(place, assignment) => QueueGuard {
            endpoint,
            place,
            ticket: request.info.ticket,
            assignment,
        },
    };

    // The channel closes with no assignment if the queue drops this request, as when it is full.
    if let Ok(answer) = timeout_at(wait_until.into(), &mut queued.assignment).await {
        return answer.map_err(|_| Refusal::QueueFull);
    }
    // The wait is over. A call to `/route/` may still get a ticket for a full worker, and its
    // request then waits in that worker's own queue.
    match endpoint.update_pool(|pool, now| pool.end_wait(&queued.place, wants_ticket, now)) {
        Some(result) => result,
        // The request was assigned a slot, or dropped from the queue, just as its time ran out.
        None => queued.assignment.try_recv().map_err(|_| Refusal::QueueFull),
    }
}

fn assign_or_enqueue(
    endpoint: &Endpoint,
    request: &SlotRequest,
    wait_until: Instant,
) -> Result<Admission, Refusal> {
    endpoint.update_pool(|pool, now| {
        if let Some(assignment) = pool.try_assign(request, now) {
            return Ok(Admission::Assigned(assignment));
        }
        pool.reject_early(request, wait_until.saturating_duration_since(now))?;
        let (sender, receiver) = oneshot::channel();
        // Dropping the senders of the requests that had to make room tells those requests so.
        let (place, _dropped) = pool.enqueue(request.clone(), sender);
        Ok(Admission::Queued(place, receiver))
    })
}

/// Turns the pool's refusal into the client's error, with a time after which to retry.
fn refuse(endpoint: &Endpoint, request: &SlotRequest, refusal: Refusal) -> ApiError {
    let name = &endpoint.name;
    let max_wait = request.deadline - request.arrived;
    // A `retry_after` of zero goes out as `Retry-After: 1`, the least that usher sends.
    let busy = |message: String, retry_after: Duration| {
        Cause::NoRoom
            .because(message)
            .retry_after(retry_after.min(MAX_RETRY_AFTER))
    };
    if endpoint.read_pool(|pool, _| pool.is_endpoint_removed()) {
        let message = format!("a reload has removed the endpoint `{name}`; ask for another");
        return Cause::EndpointNotFound.because(message);
    }
    match refusal {
        Refusal::NoWorkerReady => refuse_for_lack_of_workers(endpoint, request),
        Refusal::QueueFull => {
            let scheduling = endpoint.settings().scheduling;
            let requests = scheduling.max_waiting;
            let bytes = ByteSize(scheduling.max_waiting_bytes as u64);
            let message = format!(
                "the queue of `{name}` is at its limit of {requests} requests or {bytes}; try \
                 again later"
            );
            busy(message, Duration::ZERO)
        }
        Refusal::WorkersFull => {
            let message = format!("every worker of `{name}` has a full queue; try again later");
            busy(message, Duration::ZERO)
        }
        Refusal::WaitTooLong(expected_wait) => {
            let message = format!(
                "`{name}` is busy: the work cannot start within its max_queue_time or max_wait \
                 ({max_wait:?}); try again later"
            );
            busy(message, expected_wait.saturating_sub(max_wait))
        }
        Refusal::OverFairShare(expected_wait) => {
            let message = format!(
                "`{name}` is busy, and this key has its fair share of the queue; try again later"
            );
            // The key has room again once part of the queue has been served, not all of it.
            busy(message, expected_wait / 4)
        }
        Refusal::TooManyUnusedTickets(ticket_hold) => {
            let message = format!(
                "this key has left too many tickets for `{name}` unused; use those that it holds, \
                 or try again later"
            );
            busy(message, ticket_hold / 4)
        }
    }
}

/// Makes the refusal for a pool with no ready worker. If one is starting and the request has not
/// failed on another, the refusal says when to retry, and the caller may count as waiting until
/// then.
fn refuse_for_lack_of_workers(endpoint: &Endpoint, request: &SlotRequest) -> ApiError {
    let name = &endpoint.name;
    if request.tried.is_empty()
        && let Some(ready_in) = endpoint.scaling.ready_in()
    {
        if request.deadline - request.arrived >= MIN_WAIT_TO_COUNT_AS_DEMAND
            && !endpoint.read_pool(|pool, _| pool.needs_larger_worker(&request.needs))
        {
            let demand_id = endpoint.read_pool(|pool, _| pool.demand_id(request));
            endpoint.expect_retry(demand_id, ready_in);
        }
        let message = format!("a worker for `{name}` is starting; try again in {ready_in:?}");
        return Cause::Starting.because(message).retry_after(ready_in);
    }
    let Needs {
        model, min_context, ..
    } = &request.needs;
    let lacking = match model {
        _ if *min_context > 0 => format!(" with a context of {min_context} tokens or more"),
        Some(model) => format!(" that has `{model}`"),
        None => String::new(),
    };
    let message = format!("`{name}` has no ready worker{lacking}; `usher status` says why");
    Cause::NoWorkers
        .because(message)
        .retry_after(Duration::ZERO)
}

/// A request's place in the queue. If the client hangs up, dropping this gives up the place, and
/// any slot that the request has just been assigned.
struct QueueGuard<'a> {
    endpoint: &'a Endpoint,
    place: QueueHandle,
    ticket: TicketId,
    assignment: oneshot::Receiver<Assignment>,
}

impl Drop for QueueGuard<'_> {
    fn drop(&mut self) {
        self.endpoint.update_pool(|pool, _| {
            pool.withdraw(&self.place);
            if let Ok(unwanted) = self.assignment.try_recv() {
                pool.release_reservation(&unwanted.worker.id, self.ticket);
            }
        });
    }
}

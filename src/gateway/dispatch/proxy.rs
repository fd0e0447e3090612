//! Runs a proxied request on one worker after another, until one answers or the client is at fault.
//!
//! What follows an attempt that ends before its first output depends on whose fault that was:
//!
//! - The client's mistake is passed on.
//! - If a worker is merely full, the request goes back into the queue until its deadline, and may
//!   get the same worker again.
//! - After any other refusal or a failure, a worker that the request has not tried gets it, within
//!   the endpoint's `retries`.
//!
//! Only a failure spends the retry budget, which keeps retries from feeding an overload. A refusal
//! has cost the engine nothing. A worker that hangs or dies ends all of its requests at once, which
//! no budget would cover, and its requests add no load by moving. A worker that could not even be
//! connected to has not seen the request, so that attempt does not count among the `retries` either.
//!
//! A stream that breaks off after its first output is left to `resume`.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use http::StatusCode;
use tokio::time::sleep;

use super::{
    Dispatcher,
    attempt::{Admitted, Attempt, AttemptResult, ProxyRequest},
    queue,
    resume::mentions_error,
    tracker::Tracker,
};
use crate::{
    dialect::auxiliary::is_auxiliary,
    engine::{BodyFormat, MAX_RESENDS, Reply, ReplyBody, is_worth_waiting_out, resend_pause},
    gateway::endpoints::Endpoint,
    protocol::{
        error::ApiError,
        error_class::ErrorClass,
        ids::{TicketId, WorkerId},
        status::EngineInfo,
    },
    routing::{SlotRequest, TICK},
};

/// A refused request may wait this long for another worker, even if it has used up its own time. If
/// the request's own maximum wait is shorter, it gets that instead.
const WAIT_AFTER_REFUSAL: Duration = Duration::from_secs(5);
/// The most unreachable workers that one request passes over, beside its `retries`.
const MAX_UNREACHED_WORKERS: usize = 32;
/// How long a request waits to hear whether the worker that has failed it is lost. It takes two
/// probes, 400 ms apart, to find a dead engine.
const LOSS_VERDICT_WAIT: Duration = Duration::from_millis(1500);

impl Dispatcher {
    /// Gets a proxied request its answer. If the attempts run out, or no other worker has a slot in
    /// time, that is the last worker's error as it came.
    pub async fn proxy(
        self: &Arc<Self>,
        endpoint: &Arc<Endpoint>,
        request: ProxyRequest,
    ) -> Result<Reply, ApiError> {
        let tracker = Tracker::new(endpoint, &request.slot, &request.caller);
        let mut is_counted_at_end = false;
        let answer = if is_auxiliary(&request.slot.info.route) {
            // The future is boxed so that other requests' futures stay small.
            Box::pin(self.call_auxiliary(tracker, request)).await
        } else {
            self.make_attempts(endpoint, tracker, request, &mut is_counted_at_end)
                .await
        };
        if !is_counted_at_end {
            let refusal = answer.as_ref().err().map(|error| error.cause);
            endpoint.counters.outcomes.proxied.record(refusal);
        }
        answer
    }

    /// Runs a request that needs a slot. Sets `is_counted_at_end` if the answer is a stream, whose
    /// outcome is not known yet.
    async fn make_attempts(
        self: &Arc<Self>,
        endpoint: &Arc<Endpoint>,
        tracker: Tracker,
        mut request: ProxyRequest,
        is_counted_at_end: &mut bool,
    ) -> Result<Reply, ApiError> {
        let charge = self
            .admit(&tracker, &request.slot, Some(&request.body))
            .await?;
        let mut admitted = Admitted { charge, tracker };
        let caller = Some(&mut request.caller);
        let mut assignment = queue::wait_for_slot(&admitted.tracker, &request.slot, caller).await?;
        admitted.charge.commit();
        let key = &request.slot.info.key;
        endpoint
            .retry_budget
            .lock()
            .record_request(key, Instant::now());
        if let Some(sender) = request.on_assigned.take() {
            let _ = sender.send(());
        }

        let max_wait = request.slot.deadline - request.slot.arrived;
        let mut requeues = 0;
        let mut unreached_workers = 0;
        loop {
            let worker = assignment.worker.id;
            let mut attempt = Attempt::new(&worker, request.slot.info.ticket, admitted);
            let (answer, class) = match attempt.run(&request, &self.registry, &self.tickets).await {
                AttemptResult::Final(answer) => {
                    let reply = answer?;
                    *is_counted_at_end = BodyFormat::of(&reply.headers) != BodyFormat::Other;
                    if *is_counted_at_end {
                        attempt.count_at_end();
                    }
                    return Ok(self.follow(reply, attempt, request, assignment.engine));
                }
                AttemptResult::WorkerFailed { answer, class } => (answer, class),
            };

            admitted = attempt.into_admitted();
            let slot = &mut request.slot;
            let status = Reply::status_of(&answer);
            if class == ErrorClass::Refusal
                && pause_if_worth_waiting(endpoint, &worker, slot, status, requeues).await
            {
                requeues += 1;
                // A sidecar accepts each ticket only once.
                slot.info.ticket = TicketId(rand::random());
                admitted.charge.renew(&slot.info);
            } else {
                slot.tried.push(worker.clone());
                let is_unsent = answer.as_ref().is_err_and(|error| error.is_unsent);
                if is_unsent && unreached_workers < MAX_UNREACHED_WORKERS {
                    unreached_workers += 1;
                }
                // A hang ends a request with this status.
                let has_hung = status == StatusCode::GATEWAY_TIMEOUT;
                let is_free = class == ErrorClass::Refusal || has_hung || is_unsent;
                if !has_retry_left(endpoint, slot, unreached_workers)
                    || !(is_free || pay_for_retry(endpoint, &slot.info.key, &worker).await)
                {
                    return answer;
                }
                // A failure may come long after the request's deadline, so its wait starts over.
                let retry_wait = match class {
                    ErrorClass::Refusal => WAIT_AFTER_REFUSAL.min(max_wait),
                    ErrorClass::Client | ErrorClass::Failure => max_wait,
                };
                slot.deadline = slot.deadline.max(Instant::now() + retry_wait);
            }
            match queue::wait_for_slot(&admitted.tracker, slot, Some(&mut request.caller)).await {
                Ok(next) => assignment = next,
                Err(_) => return answer,
            }
            endpoint.counters.record_retry();
            admitted.charge.commit();
        }
    }

    /// Makes a streamed reply own its attempt, and has it resumed if it breaks off. For a complete
    /// reply the attempt ends here. `engine` describes the engine that has written the reply.
    fn follow(
        self: &Arc<Self>,
        reply: Reply,
        attempt: Attempt,
        request: ProxyRequest,
        engine: Option<Arc<EngineInfo>>,
    ) -> Reply {
        let has_events = BodyFormat::of(&reply.headers) != BodyFormat::Other;
        let is_resumable =
            reply.status.is_success() && has_events && attempt.endpoint().settings().resume;
        let chunks = match reply.body {
            ReplyBody::Streamed(chunks) => chunks,
            // A stream that failed soon may have arrived in one piece.
            ReplyBody::Complete(bytes) if is_resumable && mentions_error(&bytes) => {
                stream::iter([Ok(bytes)]).boxed()
            }
            ReplyBody::Complete(_) => return reply,
        };
        let chunks = match engine.filter(|_| is_resumable) {
            Some(engine) => self.make_resumable(chunks, attempt, request, engine),
            None => attempt.last_until_end_of(chunks),
        };
        Reply {
            body: ReplyBody::Streamed(chunks),
            ..reply
        }
    }
}

/// Tells whether a request that a worker has refused with `status` should go back into the queue,
/// where it may get the same worker again. The decision takes a short pause, and a yes then waits
/// out the rest of the backoff.
async fn pause_if_worth_waiting(
    endpoint: &Endpoint,
    worker: &WorkerId,
    request: &SlotRequest,
    status: StatusCode,
    earlier_requeues: u32,
) -> bool {
    if endpoint.settings().retries == 0 || earlier_requeues >= MAX_RESENDS {
        return false;
    }
    let ready_worker = || {
        let found = endpoint.read_pool(|pool, _| pool.status(worker));
        found.filter(|found| found.condition.is_ready())
    };
    // The first part of the pause lets the worker report, and its load is judged by that report.
    let before = ready_worker();
    sleep(resend_pause(0)).await;
    let Some((before, after)) = before.zip(ready_worker()) else {
        return false;
    };
    let has_had_others = after.in_flight > 0 || after.completed > before.completed;
    // An engine that has had no other request from usher was filled by someone else. The pool
    // cannot tell when that ends, so any other worker is a better choice.
    let has_better_worker = !has_had_others && request.required_worker.is_none() && {
        let excluded = [request.tried.as_slice(), std::slice::from_ref(worker)].concat();
        endpoint.read_pool(|pool, _| pool.has_ready_worker_except(&excluded))
    };
    let rest_of_pause = resend_pause(earlier_requeues) - resend_pause(0);
    if has_better_worker
        || !is_worth_waiting_out(status, has_had_others)
        || Instant::now() + rest_of_pause >= request.deadline
    {
        return false;
    }
    sleep(rest_of_pause).await;
    true
}

/// Tells whether the endpoint's `retries` allow another attempt, and a worker is there for it.
fn has_retry_left(endpoint: &Endpoint, request: &SlotRequest, unreached_workers: usize) -> bool {
    let retries = endpoint.settings().retries as usize;
    request.required_worker.is_none()
        && retries > 0
        && request.tried.len() - unreached_workers <= retries
        && endpoint.read_pool(|pool, _| pool.has_ready_worker_except(&request.tried))
}

/// Takes a retry from the key's budget. If none is left, the retry is still allowed if the
/// worker that has failed soon turns out to be lost.
async fn pay_for_retry(endpoint: &Endpoint, key: &Arc<str>, failed_worker: &WorkerId) -> bool {
    let budget = &endpoint.retry_budget;
    if budget.lock().try_spend(key, Instant::now()) {
        return true;
    }
    let verdict_due = Instant::now() + LOSS_VERDICT_WAIT;
    loop {
        let feedback = endpoint.read_pool(|pool, now| pool.feedback_for(failed_worker, now));
        if feedback.is_none_or(|feedback| !feedback.condition.is_ready()) {
            return true;
        }
        let now = Instant::now();
        if budget.lock().is_survivor(key, failed_worker, now) {
            break;
        }
        if now >= verdict_due {
            budget.lock().record_survivor(key, failed_worker, now);
            break;
        }
        sleep(TICK).await;
    }
    endpoint.counters.record_retry_over_budget();
    false
}

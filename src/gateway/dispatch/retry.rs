//! Decides whether a proxied request is sent again, after an attempt that has brought no output.
//!
//! That depends on whose fault that was:
//!
//! - The client's mistake is passed on. But a request that is too long for one worker goes to a larger
//!   one, and one for a route or model that the worker lacks goes to another. Neither counts as a retry.
//! - If a worker is merely full, the request goes back into the queue until its deadline, and may
//!   get the same worker again.
//! - After any other refusal or a failure, a worker that the request has not tried gets it, within
//!   the endpoint's `retries`. When those run out, the request goes to the next fallback.
//! - A request that may have had an effect at an HTTP service is sent again only if its route allows.
//!
//! Only a failure spends the retry budget, which keeps retries from feeding an overload. A refusal
//! has cost the engine nothing. A worker that hangs or dies ends all of its requests at once, which
//! no budget would cover, and its requests add no load by moving. A worker that could not even be
//! connected to has not seen the request, so that attempt does not count among the `retries` either.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::StatusCode;
use tokio::time::sleep;

use super::placement::PoolChoices;
use crate::{
    dialect::{says_too_long, says_unsupported},
    engine::{MAX_RESENDS, Reply, is_worth_waiting_out, resend_pause},
    gateway::endpoints::Endpoint,
    protocol::{error::ApiError, error_class::ErrorClass, ids::WorkerId},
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

/// The most times that one request moves on because a worker is too small for it, or lacks its route.
const MAX_REJECTIONS: u32 = 6;
/// The most times that one request comes back from hosted APIs that could not take it just then.
const MAX_HOSTED_REFUSALS: u32 = 3;

/// What one request has used of its chances.
pub(super) struct Retries {
    /// How long the request was willing to wait when it arrived.
    max_wait: Duration,
    requeues: u32,
    rejections: u32,
    hosted_refusals: u32,
    unreached_workers: usize,
    /// How many of the workers that the request has tried do not count against the present pool's
    /// `retries`.
    uncounted_tries: usize,
}

/// The pool and the worker of an attempt that has ended.
#[derive(Clone, Copy)]
pub(super) struct Tried<'a> {
    pub endpoint: &'a Arc<Endpoint>,
    pub worker: &'a WorkerId,
}

/// How a worker has refused or failed a request.
#[derive(Clone, Copy)]
pub(super) struct AttemptFailure {
    class: ErrorClass,
    status: StatusCode,
    /// Whether the gateway could not even connect to the worker.
    is_unsent: bool,
    /// Whether the request is sure to have had no effect.
    is_before_start: bool,
}

impl AttemptFailure {
    pub fn of(answer: &Result<Reply, ApiError>, class: ErrorClass) -> Self {
        Self {
            class,
            status: Reply::status_of(answer),
            is_unsent: answer.as_ref().is_err_and(|error| error.is_unsent),
            is_before_start: Reply::is_before_start(answer),
        }
    }
}

/// What follows an attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    /// The client gets the attempt's answer.
    Answer,
    /// The request waits for another worker. If it gets none, the client gets the attempt's answer.
    OtherWorker,
    /// The same, but the request may get this worker again, and so needs a new ticket.
    AnyWorker,
    /// The request waits for another slot under a new ticket, as if this attempt had not been made.
    StartOver,
}

impl Retries {
    pub fn new(request: &SlotRequest) -> Self {
        Self {
            max_wait: request.deadline - request.arrived,
            requeues: 0,
            rejections: 0,
            hosted_refusals: 0,
            unreached_workers: 0,
            uncounted_tries: 0,
        }
    }

    /// Decides what follows an answer that blames the request, and updates what the request needs.
    pub async fn after_rejection(
        &mut self,
        Tried { endpoint, worker }: Tried<'_>,
        request: &mut SlotRequest,
        answer: &mut Result<Reply, ApiError>,
    ) -> Next {
        let is_service = endpoint.settings().limits.service.is_some();
        if is_service || request.required_worker.is_some() || self.rejections == MAX_REJECTIONS {
            return Next::Answer;
        }
        self.rejections += 1;
        let error = Reply::peek_error(answer).await;
        let next = if says_too_long(&error) {
            self.ask_for_larger_worker(endpoint, worker, request)
        } else if says_unsupported(Reply::status_of(answer), &error) {
            self.pass_over(worker, request);
            let has_other =
                endpoint.read_pool(|pool, _| pool.may_be_served_elsewhere(worker, request));
            if has_other {
                Next::OtherWorker
            } else {
                Next::Answer
            }
        } else {
            Next::Answer
        };
        self.extend_deadline(request, ErrorClass::Refusal);
        next
    }

    /// Decides what follows a worker's refusal or failure, and rules out a pool that has had its tries.
    pub async fn after_failure(
        &mut self,
        Tried { endpoint, worker }: Tried<'_>,
        request: &mut SlotRequest,
        choices: &mut PoolChoices,
        failure: AttemptFailure,
    ) -> Next {
        let AttemptFailure {
            class,
            status,
            is_unsent,
            is_before_start,
        } = failure;
        if endpoint.settings().hosted.is_some() {
            self.hosted_refusals += 1;
            let may_come_back =
                class == ErrorClass::Refusal && self.hosted_refusals < MAX_HOSTED_REFUSALS;
            let has_pool = may_come_back || choices.rule_out(endpoint);
            // A follow-up to a stored response has no other pool to go to.
            return if has_pool && request.required_worker.is_none() {
                Next::StartOver
            } else {
                Next::Answer
            };
        }
        if !may_repeat(endpoint, request) && !is_before_start {
            return Next::Answer;
        }
        if class == ErrorClass::Refusal
            && pause_if_worth_waiting(endpoint, worker, request, status, self.requeues).await
        {
            self.requeues += 1;
            return Next::AnyWorker;
        }

        request.tried.push(worker.clone());
        if is_unsent && self.unreached_workers < MAX_UNREACHED_WORKERS {
            self.unreached_workers += 1;
            self.uncounted_tries += 1;
        }
        // A hang ends a request with this status.
        let has_hung = status == StatusCode::GATEWAY_TIMEOUT;
        let is_free = class == ErrorClass::Refusal || has_hung || is_unsent;
        let stays_in_pool = has_retry_left(endpoint, request, self.uncounted_tries)
            && (is_free || pay_for_retry(endpoint, &request.info.key, worker).await);
        if !stays_in_pool {
            if !choices.rule_out(endpoint) {
                return Next::Answer;
            }
            self.uncounted_tries = request.tried.len();
        }
        self.extend_deadline(request, class);
        Next::OtherWorker
    }

    /// Makes a request that is too long for `worker` need a larger one, if there is any, or a group
    /// that could start one.
    fn ask_for_larger_worker(
        &mut self,
        endpoint: &Endpoint,
        worker: &WorkerId,
        request: &mut SlotRequest,
    ) -> Next {
        let model = request.needs.model.as_deref();
        let (too_small, largest) = endpoint.read_pool(|pool, _| {
            (
                pool.context_of(worker, &request.needs),
                pool.largest_context(model),
            )
        });
        let Some(largest) = largest else {
            return Next::Answer;
        };
        // If this engine states no length, the largest one that does is the best guess.
        let min_context = too_small.map_or(largest, |length| length.saturating_add(1));
        request.needs.min_context = min_context;
        if too_small.is_none() {
            self.pass_over(worker, request);
        }
        if endpoint.read_pool(|pool, _| pool.has_ready_worker_for(request)) {
            return Next::OtherWorker;
        }
        let tokens = min_context.max(surely_needed_context(request));
        let is_coming = (too_small.is_some() && largest >= min_context)
            || endpoint.scaling.ask_for_context(tokens, Instant::now());
        if is_coming {
            Next::StartOver
        } else {
            Next::Answer
        }
    }

    /// Keeps the request from a worker that is not at fault.
    fn pass_over(&mut self, worker: &WorkerId, request: &mut SlotRequest) {
        request.tried.push(worker.clone());
        self.uncounted_tries += 1;
    }

    /// Gives the request time for another wait. A failure may come long after its deadline, so its
    /// wait then starts over.
    fn extend_deadline(&self, request: &mut SlotRequest, class: ErrorClass) {
        let wait = match class {
            ErrorClass::Refusal => WAIT_AFTER_REFUSAL.min(self.max_wait),
            ErrorClass::Client | ErrorClass::Failure => self.max_wait,
        };
        request.deadline = request.deadline.max(Instant::now() + wait);
    }
}

/// Returns the context length that a request needs even if its prompt has been overestimated. A
/// client that asks for a ticket states the length itself.
pub(super) fn surely_needed_context(request: &SlotRequest) -> u32 {
    if request.info.is_proxied() {
        request.needs.likely_context.min(request.info.prompt_tokens) / 2
    } else {
        request.needs.likely_context
    }
}

/// Tells whether a request may be sent again after it has reached its engine or service.
fn may_repeat(endpoint: &Endpoint, request: &SlotRequest) -> bool {
    let service = &endpoint.settings().limits.service;
    let info = &request.info;
    service
        .as_ref()
        .is_none_or(|service| service.may_repeat(&info.method, &info.route))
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
        let mut elsewhere = request.clone();
        elsewhere.tried.push(worker.clone());
        endpoint.read_pool(|pool, _| pool.has_ready_worker_for(&elsewhere))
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
fn has_retry_left(endpoint: &Endpoint, request: &SlotRequest, uncounted_tries: usize) -> bool {
    let retries = endpoint.settings().retries as usize;
    request.required_worker.is_none()
        && retries > 0
        && request.tried.len() - uncounted_tries <= retries
        && endpoint.read_pool(|pool, _| pool.has_ready_worker_for(request))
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

//! Finds the worker that takes a broken stream over, and starts the continuation there: the request
//! that goes on from the output so far.
//!
//! The stream waits at the front of the queue for a slot on a worker with the same backend
//! and model. In that slot the worker first gets a few one-token test requests, which show whether
//! it can continue, and then the continuation.
//!
//! The key is billed once, for what the last worker has counted. The tokens that this worker was
//! given as prompt, but that earlier workers had generated, are moved back to the output.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use tokio::time::sleep;

use super::super::{
    Dispatcher, ProxyRequest,
    attempt::{Attempt, AttemptResult},
    queue,
};
use crate::{
    dialect::{
        prompt,
        resume::{Continuation, NextEngine, Obstacle, Recorder},
    },
    engine::{Chunks, Reply, resend_pause},
    gateway::{
        endpoints::{Correction, Endpoint},
        requests::AttemptEnd,
    },
    http::request::Caller,
    json::Object,
    protocol::{
        error::ApiError,
        error_class::ErrorClass,
        ids::{TicketId, WorkerId},
        status::EngineInfo,
    },
    request::{RequestInfo, body::RequestBody, prefix::Prefix},
    routing::SlotRequest,
};

/// The most continuations that one stream gets. This also bounds how many engines a request can
/// crash, if the request itself is the cause.
const MAX_CONTINUATIONS: u32 = 5;
/// The most slots that one resume asks for. Many workers may be lost at once, and each is found out
/// only when it is tried.
const MAX_TRIES: u32 = 64;
/// The most workers that one resume finds unable to continue. The workers of a model are usually
/// alike in that.
const MAX_UNABLE_WORKERS: u32 = 3;
/// The least time that a resume may wait for a slot, if the endpoint's `max_queue_time` is shorter.
const MIN_WAIT: Duration = Duration::from_secs(5);
/// The most bytes that are read of the answer to a test request. Some events repeat the tools.
const MAX_TEST_REPLY: usize = 16 << 20;

/// Moves one stream from worker to worker.
pub struct Takeover {
    dispatcher: Arc<Dispatcher>,
    endpoint: Arc<Endpoint>,
    /// The latest attempt.
    attempt: Attempt,
    /// The client's request for a slot, as it was before the stream began.
    slot: SlotRequest,
    caller: Caller,
    /// The first worker's engine, which every later one has to be like.
    engine: Arc<EngineInfo>,
    continuations: u32,
    /// Whether the latest attempt's worker is sound, and usher itself has ended the attempt.
    is_abandoned: bool,
}

/// Why one worker has not taken a stream over.
enum Setback {
    /// The worker is full, and may be asked again.
    Refused,
    Failed,
    Unable(Obstacle),
}

impl From<Obstacle> for Setback {
    fn from(obstacle: Obstacle) -> Self {
        Self::Unable(obstacle)
    }
}

impl From<ErrorClass> for Setback {
    fn from(class: ErrorClass) -> Self {
        match class {
            // The client's own request was accepted, so the engine objects to what usher has added.
            ErrorClass::Client => Self::Unable(Obstacle::Engine),
            ErrorClass::Refusal => Self::Refused,
            ErrorClass::Failure => Self::Failed,
        }
    }
}

impl Takeover {
    pub fn new(
        dispatcher: Arc<Dispatcher>,
        attempt: Attempt,
        slot: SlotRequest,
        caller: Caller,
        engine: Arc<EngineInfo>,
    ) -> Self {
        Self {
            dispatcher,
            endpoint: attempt.endpoint().clone(),
            attempt,
            slot,
            caller,
            engine,
            continuations: 0,
            is_abandoned: false,
        }
    }

    /// Keeps the latest attempt off the key's bill. Call this before dropping its stream, which its
    /// worker then reports as cancelled by the client.
    pub fn abandon_attempt(&mut self) {
        self.is_abandoned = true;
        let corrections = &self.endpoint.corrections;
        corrections.insert(self.attempt.ticket(), Correction::Superseded);
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// Starts a continuation of what `recorder` has recorded, and returns its stream.
    pub async fn start_continuation(
        &mut self,
        recorder: &Recorder,
    ) -> Result<(Chunks, Continuation), Obstacle> {
        self.record_setback("the stream broke off");
        let broken = &self.attempt;
        // A worker that was only cut off may later report the request as cancelled.
        let corrections = &self.endpoint.corrections;
        corrections.insert(broken.ticket(), Correction::Superseded);
        if !std::mem::take(&mut self.is_abandoned) {
            self.slot.tried = vec![broken.worker().clone()];
        }
        let max_wait = self.endpoint.settings().limits.max_queue_time.max(MIN_WAIT);
        self.slot.arrived = Instant::now();
        self.slot.deadline = self.slot.arrived + max_wait;
        self.slot.priority = i8::MAX;
        self.slot.required_engine = Some(self.engine.clone());

        let mut obstacle = Obstacle::NoWorker;
        let mut unable_workers = 0;
        let mut refusals = 0;
        for _ in 0..MAX_TRIES {
            if self.continuations >= MAX_CONTINUATIONS {
                return Err(Obstacle::TooOften);
            }
            let Some(worker) = self.reserve_slot().await else {
                break;
            };
            match self.continue_on(&worker, recorder).await {
                Ok(started) => return Ok(started),
                Err(Setback::Refused) => {
                    self.give_up_attempt("the worker had no room to continue the stream");
                    sleep(resend_pause(refusals)).await;
                    refusals += 1;
                    continue;
                }
                Err(Setback::Failed) => {}
                Err(Setback::Unable(found)) => {
                    obstacle = found;
                    unable_workers += 1;
                }
            }
            self.give_up_attempt("the worker could not continue the stream");
            self.slot.tried.push(worker);
            if unable_workers >= MAX_UNABLE_WORKERS {
                break;
            }
        }
        Err(obstacle)
    }

    /// Frees the latest attempt's slot, and records why.
    fn give_up_attempt(&self, reason: &str) {
        self.attempt.release_slot();
        self.record_setback(reason);
    }

    /// Records that the latest attempt has come to nothing, unless it has an error already.
    fn record_setback(&self, reason: &str) {
        self.attempt
            .tracker()
            .end_attempt(AttemptEnd::GivenUp(reason));
    }

    /// Waits for a slot under a new ticket, and makes that the latest attempt. Returns `None` at
    /// once if no suitable worker is ready.
    async fn reserve_slot(&mut self) -> Option<WorkerId> {
        let is_alike = |engine: &EngineInfo| engine.is_like(&self.engine);
        self.endpoint
            .read_pool(|pool, _| pool.best_ready_worker(&self.slot, is_alike))?;
        if Instant::now() >= self.slot.deadline {
            return None;
        }
        // A sidecar accepts each ticket only once.
        self.slot.info.ticket = TicketId(rand::random());
        let assigned =
            queue::wait_for_slot(self.attempt.tracker(), &self.slot, Some(&mut self.caller));
        let worker = assigned.await.ok()?.worker.id;

        let info = &self.slot.info;
        // A lost worker never reports, so the estimate for its ticket would stay charged.
        let api_keys = &self.dispatcher.api_keys;
        api_keys.refund(&info.key, self.attempt.ticket());
        self.attempt.move_to(&worker, info);
        Some(worker)
    }

    /// Tests the worker on which the latest attempt has its slot, and sends it the continuation.
    async fn continue_on(
        &mut self,
        worker: &WorkerId,
        recorder: &Recorder,
    ) -> Result<(Chunks, Continuation), Setback> {
        let tested = WorkerUnderTest {
            takeover: self,
            worker,
            has_answered: AtomicBool::new(false),
        };
        let planned = recorder.plan(&tested).await;
        // The first test request holds none of the stream's text. A later one may have crashed the
        // engine, and so counts like a continuation.
        if matches!(planned, Err(Setback::Failed)) && tested.has_answered.into_inner() {
            self.continuations += 1;
        }
        let continuation = planned?;

        let shift = continuation.count_shift();
        let mut request = self.request_with(continuation.body.clone());
        let info = &mut request.slot.info;
        info.prompt_tokens = info.prompt_tokens.saturating_add(shift.replayed);
        info.cost = continuation.output_limit.unwrap_or(info.cost);
        let corrections = &self.endpoint.corrections;
        corrections.insert(info.ticket, Correction::Continuation(shift));

        self.attempt.commit_charge();
        let Dispatcher {
            registry,
            tickets,
            caps,
            ..
        } = &*self.dispatcher;
        let result = self.attempt.run(&request, registry, tickets, caps).await;
        let started = match result {
            AttemptResult::Answered(reply) => {
                let chunks = Reply::into_chunks(Ok(reply)).await;
                chunks.map_err(|_| ErrorClass::Client.into())
            }
            AttemptResult::Rejected(_) => Err(ErrorClass::Client.into()),
            AttemptResult::WorkerFailed { class, .. } => Err(class.into()),
        };
        if !matches!(started, Err(Setback::Refused)) {
            self.continuations += 1;
        }
        Ok((started?, continuation))
    }

    /// Makes a request like the client's, with another body.
    fn request_with(&self, body: Object) -> ProxyRequest {
        ProxyRequest {
            slot: self.slot.clone(),
            body: RequestBody::Json(body),
            caller: self.caller.clone(),
            on_assigned: None,
        }
    }
}

/// A worker that has a slot for a stream, and is being tested.
struct WorkerUnderTest<'a> {
    takeover: &'a Takeover,
    worker: &'a WorkerId,
    /// Whether the worker has answered a test request.
    has_answered: AtomicBool,
}

impl NextEngine for WorkerUnderTest<'_> {
    type Error = Setback;

    async fn send_test(&self, body: Object) -> Result<Bytes, Setback> {
        let Takeover {
            dispatcher,
            endpoint,
            slot,
            ..
        } = self.takeover;
        let info = RequestInfo {
            ticket: TicketId(rand::random()),
            cost: 1,
            prompt_tokens: prompt::estimate_tokens(&body),
            prefix: Prefix::default(),
            ..slot.info.clone()
        };
        endpoint.corrections.insert(info.ticket, Correction::Test);
        let mut request = self.takeover.request_with(body);
        request.slot.info = info;

        let sent = request.send_to(self.worker, &dispatcher.registry, &dispatcher.tickets);
        let answer = sent.await;
        if let Some(class) = Reply::error_class_of(&answer) {
            return Err(class.into());
        }
        let to_setback = |error: ApiError| Setback::from(error.cause.class());
        let chunks = Reply::into_chunks(answer).await.map_err(to_setback)?;
        self.has_answered.store(true, Ordering::Relaxed);
        Reply::read_start(chunks, MAX_TEST_REPLY)
            .await
            .map_err(to_setback)
    }

    fn worker_failed(&self) -> Setback {
        Setback::Failed
    }
}

//! A request for a slot on one of a pool's workers, and the two answers that it can get.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{needs::Needs, worker::WorkerSpec};
use crate::{
    protocol::{decision::Candidate, ids::WorkerId, status::EngineInfo},
    request::RequestInfo,
};

/// An inference request that needs a worker.
#[derive(Debug, Clone)]
pub struct SlotRequest {
    pub info: RequestInfo,
    /// The model, the route and the context length that the worker has to have.
    pub needs: Needs,
    /// The request's priority in the queue. Higher goes first.
    pub priority: i8,
    /// When the request reached the gateway.
    pub arrived: Instant,
    /// The time by which the request has to start running.
    pub deadline: Instant,
    /// The workers on which earlier attempts failed. The request does not go to them again.
    pub tried: Vec<WorkerId>,
    /// The only worker that can serve the request, because it has a stored response or a job that the
    /// request is about.
    pub required_worker: Option<WorkerId>,
    /// An engine that the worker's has to be like, because the request continues its stream.
    pub required_engine: Option<Arc<EngineInfo>>,
}

impl SlotRequest {
    /// Creates a first attempt with priority 0, which has to start within `max_wait`.
    pub fn new(info: RequestInfo, arrived: Instant, max_wait: Duration) -> Self {
        Self {
            info,
            needs: Needs::default(),
            priority: 0,
            arrived,
            deadline: arrived + max_wait,
            tried: Vec::new(),
            required_worker: None,
            required_engine: None,
        }
    }
}

/// The worker to which a request has been assigned, and why it was chosen.
#[derive(Debug, Clone)]
pub struct Assignment {
    pub worker: WorkerSpec,
    /// What the worker has reported of its engine. It is given only for a proxied request.
    pub engine: Option<Arc<EngineInfo>>,
    /// Serial number of this assignment among this gateway's to the worker, from 1. A ticket
    /// carries it as `reqnum`.
    pub reqnum: u64,
    /// Why the worker was chosen, as `usher status --request` shows it.
    pub reason: &'static str,
    /// The chosen worker, followed by the next best ones.
    pub candidates: Vec<Candidate>,
}

/// The reason why a request gets no worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// No worker that could serve the request is ready, apart from any on which the request has already failed.
    NoWorkerReady,
    /// The request was dropped from the gateway's queue, which was over its limit of requests or
    /// bytes.
    QueueFull,
    /// Every ready worker has filled both its slots and its own queue.
    WorkersFull,
    /// The request could not start by its deadline. The value is the expected wait.
    WaitTooLong(Duration),
    /// A ticket for a full worker would crowd out other keys, or overtake an older proxied request.
    /// The value is the expected wait.
    OverFairShare(Duration),
    /// The key holds too many unused tickets. The value is the time after which one lapses.
    TooManyUnusedTickets(Duration),
}

/// A request in the gateway's queue, with the waker that resumes it.
#[derive(Debug)]
pub(super) struct Waiter<W> {
    pub request: SlotRequest,
    /// The needs of the request's lane, which are no stricter than those of any request in it.
    pub lane: Needs,
    pub waker: W,
}

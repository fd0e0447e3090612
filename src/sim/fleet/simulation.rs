//! The discrete-event simulation that runs engines and a router in virtual time.
//!
//! The clock jumps to the next of three kinds of event: a request arrives, an engine ends a step
//! (which gives its running requests a token), or the router wakes up. After each event, the router
//! may dispatch requests. Every time is a `Duration` since the start. A request's id is its
//! position among the arrivals, and an engine's index is its position in the fleet.

use std::{
    borrow::Borrow,
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    time::Duration,
};

use super::request::Request;
use crate::sim::model::{Hardware, Job, TimingModel, TokenEvent};

/// Decides which engine gets each request, and when.
pub trait Router {
    /// Takes in a request that has just arrived.
    fn on_arrival(&mut self, request_id: usize, request: &Request, now: Duration);

    /// Takes in a token that the engine with this index has generated. The token's `job_id` is the
    /// request's id.
    fn on_token(&mut self, engine: usize, token: TokenEvent, now: Duration);

    /// Returns the next request to send. After every event, this is called until it returns `None`.
    fn poll_dispatch(&mut self, now: Duration) -> Option<Dispatch>;

    /// Returns when [`Self::poll_dispatch`] has to be called next, even if nothing else happens.
    fn next_wakeup(&self) -> Option<Duration> {
        None
    }

    /// Returns the next engine that the router has started. The engine gets the next free index.
    fn poll_new_engine(&mut self) -> Option<Hardware> {
        None
    }

    /// Returns the id of a request that the router will never dispatch, so that it can be freed.
    fn poll_failed_request(&mut self) -> Option<usize> {
        None
    }
}

/// A router's decision to send a request to an engine.
#[derive(Debug, Clone, Copy)]
pub struct Dispatch {
    /// The request's position among the arrivals.
    pub request_id: usize,
    /// The engine's index in the fleet.
    pub engine: usize,
}

/// The timing of a request that was served to its end.
#[derive(Debug, Clone, Copy)]
pub struct Served {
    /// Time from the request's arrival to its first token.
    pub first_token: Duration,
    /// Time from the request's arrival to its last token.
    pub last_token: Duration,
    /// The length of the answer.
    pub output_tokens: u32,
}

/// Plays `arrivals`, which are sorted by time, and returns the timing of each request in the same
/// order. A request that was not served to its end has `None`.
pub fn play(
    fleet: &[Hardware],
    arrivals: &[(Duration, &Request)],
    router: &mut dyn Router,
) -> Vec<Option<Served>> {
    let mut first_tokens = vec![Duration::ZERO; arrivals.len()];
    let mut served = vec![None; arrivals.len()];
    simulate(fleet, arrivals.iter().copied(), router, |token, now| {
        let request_id = token.job_id as usize;
        let (arrived, _) = arrivals[request_id];
        if token.is_first() {
            first_tokens[request_id] = now - arrived;
        }
        if token.is_last {
            served[request_id] = Some(Served {
                first_token: first_tokens[request_id],
                last_token: now - arrived,
                output_tokens: token.output_tokens,
            });
        }
    });
    served
}

/// Runs until no event is left, and calls `on_token` with every token and its time.
///
/// Arrivals are read lazily and kept only until they are dispatched, so a month of traffic takes no
/// more memory than a minute.
pub(super) fn simulate(
    fleet: &[Hardware],
    arrivals: impl Iterator<Item = (Duration, impl Borrow<Request>)>,
    router: &mut (impl Router + ?Sized),
    mut on_token: impl FnMut(TokenEvent, Duration),
) {
    let mut engines = Engines::default();
    for &hardware in fleet {
        engines.add(hardware);
    }
    let mut arrivals = arrivals.enumerate().peekable();
    let mut undispatched = HashMap::new();
    let mut engines_with_new_jobs = Vec::new();
    loop {
        let next_arrival = arrivals.peek().map(|(_, (at, _))| *at);
        let next_step_end = engines.next_step_end();
        let next_events = [next_arrival, next_step_end, router.next_wakeup()];
        let Some(now) = next_events.into_iter().flatten().min() else {
            return;
        };

        if next_arrival == Some(now)
            && let Some((request_id, (_, request))) = arrivals.next()
        {
            router.on_arrival(request_id, request.borrow(), now);
            undispatched.insert(request_id, request);
            while let Some(failed) = router.poll_failed_request() {
                undispatched.remove(&failed);
            }
        } else if next_step_end == Some(now) {
            engines.end_earliest_step(|engine, token| {
                on_token(token, now);
                router.on_token(engine, token, now);
            });
        }

        while let Some(Dispatch { request_id, engine }) = router.poll_dispatch(now) {
            while let Some(hardware) = router.poll_new_engine() {
                engines.add(hardware);
            }
            if let Some(request) = undispatched.remove(&request_id) {
                let job = Job {
                    id: request_id as u64,
                    ..request.borrow().job.clone()
                };
                engines.submit(engine, job);
                engines_with_new_jobs.push(engine);
            }
        }
        // An idle engine starts only here, so that the jobs of one instant share its first step.
        for engine in engines_with_new_jobs.drain(..) {
            engines.begin_step_if_idle(engine, now);
        }
    }
}

/// All engines of a simulation, and the steps that they are in.
#[derive(Default)]
struct Engines {
    engines: Vec<Engine>,
    /// A min-heap with the end time and the engine's index for each step in progress.
    step_ends: BinaryHeap<Reverse<(Duration, usize)>>,
}

struct Engine {
    model: TimingModel,
    is_in_step: bool,
}

impl Engines {
    fn add(&mut self, hardware: Hardware) {
        self.engines.push(Engine {
            model: TimingModel::new(hardware),
            is_in_step: false,
        });
    }

    fn submit(&mut self, index: usize, job: Job) {
        self.engines[index].model.submit(job);
    }

    fn next_step_end(&self) -> Option<Duration> {
        self.step_ends.peek().map(|&Reverse((at, _))| at)
    }

    /// Begins a step, unless the engine is in one already or has no jobs.
    fn begin_step_if_idle(&mut self, index: usize, now: Duration) {
        let engine = &mut self.engines[index];
        if !engine.is_in_step
            && let Some(step_time) = engine.model.begin_step()
        {
            engine.is_in_step = true;
            self.step_ends.push(Reverse((now + step_time, index)));
        }
    }

    /// Ends the step that is due first, and calls `on_token` with the engine's index and each
    /// token.
    fn end_earliest_step(&mut self, mut on_token: impl FnMut(usize, TokenEvent)) {
        let Some(Reverse((now, index))) = self.step_ends.pop() else {
            return;
        };
        let engine = &mut self.engines[index];
        engine.model.end_step(|token| on_token(index, token));
        engine.is_in_step = false;
        // A real engine does not wait for its router either. A request that is dispatched in
        // reaction to these tokens misses the next step.
        self.begin_step_if_idle(index, now);
    }
}

//! Simulated engines behind a router, in virtual time.

mod day;
mod outcome;
mod replay;
mod scheduler;

use std::{
    borrow::Borrow,
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    time::Duration,
};

pub(crate) use self::outcome::Slice;
pub use self::{
    day::Day,
    outcome::{Outcome, Timing},
    replay::{Rule, Setup},
    scheduler::Scheduler,
};
use super::model::{BLOCK_TOKENS, Job, Model};
pub use super::model::{Hardware, Output};
use crate::request::prefix::Prefix;

/// The simulated text has four bytes to a token.
pub const TOKEN_BYTES: usize = 4;

/// What a client sends, and what the engine would answer.
#[derive(Debug, Clone)]
pub struct Request {
    job: Job,
    prefix: Prefix,
    max_tokens: Option<u32>,
}

impl Request {
    /// A request whose answer has `output_tokens`, of which a router knows only `max_tokens`.
    pub fn new(prompt: &[u8], output_tokens: u32, max_tokens: Option<u32>) -> Self {
        Self {
            job: Job::new(0, prompt.chunks(TOKEN_BYTES), output_tokens),
            prefix: Prefix::of([prompt]),
            max_tokens,
        }
    }

    /// One that shares no prompt with another, and says how long its answer is.
    pub fn unrelated(prompt_tokens: u32, output_tokens: u32) -> Self {
        let job = Job {
            prompt_tokens: prompt_tokens.max(1),
            ..Job::new(0, [(); 0], output_tokens)
        };
        Self {
            job,
            prefix: Prefix::default(),
            max_tokens: Some(output_tokens),
        }
    }

    /// The prompt's length.
    pub fn prompt_tokens(&self) -> u32 {
        self.job.prompt_tokens
    }

    /// A hash for each block of the prompt that covers all before it too, and the tokens in a block.
    pub fn blocks(&self) -> (&[u64], u32) {
        (&self.job.blocks, BLOCK_TOKENS)
    }
}

/// Decides which engine gets each request, and when. Requests and engines go by their index.
pub trait Router {
    /// A request has come.
    fn arrive(&mut self, request: usize, body: &Request, now: Duration);

    /// An engine has made a token.
    fn output(&mut self, engine: usize, output: Output, now: Duration);

    /// The next request to send, and its engine. It is called until `None` after every event.
    fn send(&mut self, now: Duration) -> Option<(usize, usize)>;

    /// When it next has something to do by itself.
    fn alarm(&self) -> Option<Duration> {
        None
    }

    /// An engine that it has started. It gets the next index.
    fn new_engine(&mut self) -> Option<Hardware> {
        None
    }

    /// A request that it will never send.
    fn given_up(&mut self) -> Option<usize> {
        None
    }
}

/// How one request went, counted from its arrival.
#[derive(Debug, Clone, Copy, Default)]
pub struct Served {
    /// Until its first token.
    pub first: Duration,
    /// Until its last.
    pub last: Duration,
    /// The tokens that it got, and the prompt tokens that were cached.
    pub tokens: (u32, u32),
}

/// Plays the requests, each at its time, in order. One that was never served whole is `None`.
pub fn play(
    fleet: &[Hardware],
    arrivals: &[(Duration, &Request)],
    router: &mut dyn Router,
) -> Vec<Option<Served>> {
    let (mut firsts, mut served) = (
        vec![Duration::ZERO; arrivals.len()],
        vec![None; arrivals.len()],
    );
    run(fleet, arrivals.iter().copied(), router, |output, now| {
        let (request, took) = (output.job as usize, now - arrivals[output.job as usize].0);
        if output.written == 1 {
            firsts[request] = took;
        }
        let tokens = (output.written, output.cached_tokens);
        served[request] = output.is_last.then_some(Served {
            first: firsts[request],
            last: took,
            tokens,
        });
    });
    served
}

/// Keeps a request only until it is sent, so a month takes no more memory than a minute.
fn run(
    fleet: &[Hardware],
    arrivals: impl Iterator<Item = (Duration, impl Borrow<Request>)>,
    router: &mut (impl Router + ?Sized),
    mut observe: impl FnMut(Output, Duration),
) {
    let mut engines: Vec<_> = fleet
        .iter()
        .map(|&hardware| (Model::new(hardware), false))
        .collect();
    let (mut arrivals, mut unsent, mut step_ends) = (
        arrivals.enumerate().peekable(),
        HashMap::new(),
        BinaryHeap::new(),
    );
    let mut touched = Vec::new();
    loop {
        let (arrival, step) = (
            arrivals.peek().map(|(_, (at, _))| *at),
            step_ends.peek().map(|&Reverse((at, _))| at),
        );
        let Some(now) = [arrival, step, router.alarm()].into_iter().flatten().min() else {
            return;
        };
        if let Some((request, (_, body))) = arrivals.next_if(|_| arrival == Some(now)) {
            router.arrive(request, body.borrow(), now);
            unsent.insert(request, body);
            while router
                .given_up()
                .inspect(|request| drop(unsent.remove(request)))
                .is_some()
            {}
        } else if step == Some(now)
            && let Some(Reverse((_, engine))) = step_ends.pop()
        {
            let (model, is_stepping): &mut (Model, bool) = &mut engines[engine];
            model.end_step(|output| {
                observe(output, now);
                router.output(engine, output, now);
            });
            *is_stepping = false;
            // Its next step begins before any router has heard of this one.
            begin_step(&mut engines, &mut step_ends, engine, now);
        }
        while let Some((request, engine)) = router.send(now) {
            engines.extend(std::iter::from_fn(|| {
                Some((Model::new(router.new_engine()?), false))
            }));
            if let Some(body) = unsent.remove(&request) {
                engines[engine].0.submit(Job {
                    id: request as u64,
                    ..body.borrow().job.clone()
                });
                touched.push(engine);
            }
        }
        touched
            .drain(..)
            .for_each(|engine| begin_step(&mut engines, &mut step_ends, engine, now));
    }
}

fn begin_step(
    engines: &mut [(Model, bool)],
    ends: &mut BinaryHeap<Reverse<(Duration, usize)>>,
    engine: usize,
    now: Duration,
) {
    let (model, is_stepping) = &mut engines[engine];
    if !*is_stepping && let Some(step) = model.begin_step() {
        *is_stepping = true;
        ends.push(Reverse((now + step, engine)));
    }
}

//! The worker's side of the ledger: which requests run, which wait for a slot, and which have finished.

mod slot_guess;
mod stall;
mod timing;

use std::{collections::VecDeque, sync::Arc, time::Instant};

use foldhash::HashMap;

pub use self::{
    slot_guess::SlotGuess,
    stall::{DEFAULT_PATIENCE, Stall},
};
use self::{
    stall::Signs,
    timing::{Occupancy, Open, Reading, micros},
};
use crate::{
    limits::queue::{Claim, FairQueue},
    protocol::{
        control::{BENCHMARK, FinishedRequest, MAX_OPEN, Measure, OpenRequest, Outcome},
        ids::TicketId,
    },
    request::RequestInfo,
    speed::SpeedLearner,
};

/// While a gateway is away, this many finished requests are kept for it, and older ones are dropped.
const MAX_UNACKNOWLEDGED: usize = 8192;

/// A request, as the journal knows it.
#[derive(Debug, Clone)]
pub struct Entry {
    pub ticket: TicketId,
    pub key: Arc<str>,
    pub issuer: Arc<str>,
    /// Expected tokens.
    pub prompt: u32,
    pub output: u32,
    /// Whether `output` is a limit that the engine keeps, and not only a guess.
    pub bounded: bool,
    pub streamed: bool,
    pub proxied: bool,
}

impl Entry {
    /// Describes a request whose body has not been read for the engine yet.
    pub fn of(info: &RequestInfo) -> Self {
        Self {
            ticket: info.ticket,
            key: info.key.clone(),
            issuer: info.issuer.clone(),
            prompt: 0,
            output: info.cost,
            bounded: false,
            streamed: false,
            proxied: info.is_proxied(),
        }
    }
}

#[derive(Debug)]
pub struct Ending {
    pub outcome: Outcome,
    /// What went wrong, if the worker may be to blame.
    pub error: Option<Arc<str>>,
}

impl From<Outcome> for Ending {
    fn from(outcome: Outcome) -> Self {
        Self {
            outcome,
            error: None,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    Running,
    Waiting,
    Full,
}

/// One reader of the finished requests: a gateway.
#[derive(Debug, Clone, Copy)]
pub struct Subscriber(usize);

/// `W` is whatever the caller needs to wake a request that waited.
#[derive(Debug)]
pub struct Journal<W> {
    slots: u32,
    max_waiting: u32,
    open: HashMap<TicketId, Open>,
    waiting: FairQueue<(TicketId, W)>,
    occupancy: Occupancy,
    reading: Reading,
    speed: SpeedLearner,
    signs: Signs,
    finished: VecDeque<FinishedRequest>,
    finished_count: u64,
    /// By subscriber. The place of one that has left is `None`, until the next one takes it.
    acknowledged: Vec<Option<u64>>,
}

impl<W> Journal<W> {
    pub fn new(max_waiting: u32, now: Instant) -> Self {
        Self {
            slots: MAX_OPEN,
            max_waiting,
            open: HashMap::default(),
            waiting: FairQueue::default(),
            occupancy: Occupancy {
                running: 0,
                request_seconds: 0.0,
                at: now,
            },
            reading: Reading::default(),
            speed: SpeedLearner::default(),
            signs: Signs::new(now),
            finished: VecDeque::new(),
            finished_count: 0,
            acknowledged: Vec::new(),
        }
    }

    pub fn set_slots(&mut self, slots: Option<u32>) {
        self.slots = slots.unwrap_or(MAX_OPEN).max(1);
        self.signs.width = slots.is_none().then(|| self.signs.width.unwrap_or(1));
    }

    pub fn max_waiting(&self) -> u32 {
        self.max_waiting
    }

    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    pub fn has_open_from(&self, issuer: &str) -> bool {
        self.open.values().any(|open| *open.entry.issuer == *issuer)
    }

    pub fn running(&self) -> u32 {
        self.occupancy.running
    }

    /// Opens a request, or records it as refused.
    pub fn admit(&mut self, entry: Entry, waiter: W, now: Instant) -> Admission {
        if self.open.len() >= self.slots.saturating_add(self.max_waiting).min(MAX_OPEN) as usize {
            self.turn_away(entry, Outcome::Refused);
            return Admission::Full;
        }
        let Entry {
            ticket,
            prompt,
            output,
            ..
        } = entry;
        let runs = self.occupancy.running < self.slots && self.waiting.is_empty();
        let claim = Claim {
            key: entry.key.clone(),
            priority: 0,
            deadline: now,
            tokens: prompt.saturating_add(output),
            bytes: 0,
        };
        let place = (!runs).then(|| self.waiting.push(claim, (ticket, waiter)));
        let timings = Measure {
            output_limit: output,
            ..Measure::default()
        };
        self.open.insert(
            ticket,
            Open {
                entry,
                place,
                arrived: now,
                started: None,
                written: 0,
                last_step: (now, None),
                timings,
            },
        );
        if !runs {
            return Admission::Waiting;
        }
        self.start(ticket, now);
        Admission::Running
    }

    /// Records a request that never opened, so that the gateway drops its reservation.
    pub fn turn_away(&mut self, entry: Entry, outcome: Outcome) {
        self.record(entry, outcome.into(), Measure::default());
    }

    /// Gives a free slot to the next waiting request. Call it until `None` after anything that may free one.
    pub fn promote(&mut self, now: Instant) -> Option<W> {
        if self.occupancy.running >= self.slots {
            return None;
        }
        let (ticket, waiter) = self.waiting.pop()?;
        self.start(ticket, now);
        Some(waiter)
    }

    /// Closes a request. `counts` has its tokens; the times are filled in and returned.
    pub fn finish(
        &mut self,
        ticket: TicketId,
        ending: Ending,
        counts: Measure,
        now: Instant,
    ) -> Option<Measure> {
        let Open {
            entry,
            place,
            arrived,
            started,
            written,
            timings,
            ..
        } = self.open.remove(&ticket)?;
        place.and_then(|place| match ending.outcome {
            Outcome::Cancelled => self.waiting.abandon(&place),
            _ => self.waiting.remove(&place),
        });
        let Measure {
            prompt_tokens,
            cached_tokens,
            output_tokens,
            prompt_estimated,
            output_estimated,
            ..
        } = counts;
        let waited_us = micros(arrived, started.map_or(now, |(at, _)| at));
        let mut measure = Measure {
            prompt_tokens,
            cached_tokens,
            output_tokens,
            prompt_estimated,
            output_estimated,
            waited_us,
            ..timings
        };
        // Without running counts, progress was in frames, and a frame may hold several tokens.
        measure.quiet_tokens = (u64::from(timings.quiet_tokens) * u64::from(output_tokens)
            / u64::from(written.max(1))) as u32;
        if let Some((started, occupancy_then)) = started {
            measure.ran_us = micros(started, now);
            let request_seconds = self.occupancy.change(-1, now) - occupancy_then;
            measure.batch = (request_seconds * 1e6 / measure.ran_us.max(1) as f64) as f32;
            if entry.streamed && written == 0 {
                self.reading.change(-1);
            }
            self.note_ending(ending.outcome, &measure, started, now);
            if ending.outcome == Outcome::Cancelled {
                self.waiting.note_cancel(&entry.key);
            } else if ending.outcome == Outcome::Completed {
                self.speed
                    .learn(&measure, measure.cached_tokens.unwrap_or(0), now);
            }
        }
        self.record(entry, ending, measure);
        Some(measure)
    }

    pub fn subscribe(&mut self) -> Subscriber {
        let place = self
            .acknowledged
            .iter()
            .position(Option::is_none)
            .unwrap_or(self.acknowledged.len());
        self.acknowledged
            .resize(self.acknowledged.len().max(place + 1), None);
        self.acknowledged[place] = Some(0);
        Subscriber(place)
    }

    pub fn unsubscribe(&mut self, subscriber: Subscriber) {
        self.acknowledged[subscriber.0] = None;
    }

    pub fn acknowledge(&mut self, subscriber: Subscriber, number: u64) {
        let acknowledged = &mut self.acknowledged[subscriber.0];
        *acknowledged = Some(number.min(self.finished_count)).max(*acknowledged);
        let by_all = self
            .acknowledged
            .iter()
            .flatten()
            .copied()
            .min()
            .unwrap_or(0);
        while self
            .finished
            .pop_front_if(|done| done.number <= by_all)
            .is_some()
        {}
    }

    /// The open requests, and the finished ones that this subscriber has not acknowledged.
    pub fn snapshot(
        &self,
        subscriber: Subscriber,
        now: Instant,
    ) -> (Vec<OpenRequest>, Vec<FinishedRequest>) {
        let open = self
            .open
            .values()
            .filter(|open| *open.entry.issuer != *BENCHMARK)
            .map(|open| open.left(self.speed.measured(), now));
        let first_new = self
            .finished
            .partition_point(|done| Some(done.number) <= self.acknowledged[subscriber.0]);
        (
            open.collect(),
            self.finished.range(first_new..).cloned().collect(),
        )
    }

    fn record(&mut self, entry: Entry, Ending { outcome, error }: Ending, measure: Measure) {
        let Entry {
            ticket,
            key,
            issuer,
            ..
        } = entry;
        if self.finished.len() == MAX_UNACKNOWLEDGED {
            self.finished.pop_front();
        }
        self.finished_count += 1;
        self.finished.push_back(FinishedRequest {
            number: self.finished_count,
            ticket,
            key,
            issuer,
            outcome,
            measure,
            error,
        });
    }
}

#[cfg(test)]
mod tests;

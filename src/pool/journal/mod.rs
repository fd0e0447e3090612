//! The worker's side of the ledger: which requests run, which wait for a slot, and which have finished.

mod stall;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use self::stall::Signs;
pub use self::stall::{DEFAULT_PATIENCE, Stall};
use super::{
    queue::{Claim, FairQueue, Place},
    speed::{Speed, SpeedLearner},
};
use crate::wire::{
    control::{FinishedRequest, MAX_OPEN, Measure, OpenRequest, Outcome},
    ids::TicketId,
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

#[derive(Debug)]
pub struct Ending {
    pub outcome: Outcome,
    /// What went wrong, if the worker may be to blame.
    pub error: Option<Arc<str>>,
}

impl From<Outcome> for Ending {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, error: None }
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
    acknowledged: Vec<u64>,
}

#[derive(Debug)]
struct Open {
    entry: Entry,
    /// While it waits.
    place: Option<Place>,
    arrived: Instant,
    /// When it got its slot, and the occupancy's total then.
    started: Option<(Instant, f64)>,
    written: u32,
    /// When it started or last wrote, and [`Reading::changes`] then if no other prompt was being read.
    last_step: (Instant, Option<u64>),
    timings: Measure,
}

/// The streams that have a slot and no output yet. Reading their prompts holds up all other requests.
#[derive(Debug, Default)]
struct Reading {
    count: u32,
    changes: u64,
    /// A plain request does not show when its prompt has been read. This is when that should be.
    plain_until: Option<Instant>,
}

impl Reading {
    fn change(&mut self, by: i32) {
        (self.count, self.changes) = (self.count.saturating_add_signed(by), self.changes + 1);
    }
}

/// Sums the number of running requests over time. The difference between two totals gives the mean batch between them.
#[derive(Debug)]
struct Occupancy {
    running: u32,
    request_seconds: f64,
    at: Instant,
}

impl Occupancy {
    fn change(&mut self, by: i32, now: Instant) -> f64 {
        self.request_seconds += f64::from(self.running) * now.saturating_duration_since(self.at).as_secs_f64();
        self.at = self.at.max(now);
        self.running = self.running.saturating_add_signed(by);
        self.request_seconds
    }
}

impl<W> Journal<W> {
    pub fn new(max_waiting: u32, now: Instant) -> Self {
        Self {
            slots: MAX_OPEN,
            max_waiting,
            open: HashMap::new(),
            waiting: FairQueue::default(),
            occupancy: Occupancy { running: 0, request_seconds: 0.0, at: now },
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

    pub fn running(&self) -> u32 {
        self.occupancy.running
    }

    /// Opens a request, or records it as refused.
    pub fn admit(&mut self, entry: Entry, waiter: W, now: Instant) -> Admission {
        if self.open.len() >= self.slots.saturating_add(self.max_waiting).min(MAX_OPEN) as usize {
            self.turn_away(entry, Outcome::Refused);
            return Admission::Full;
        }
        let Entry { ticket, prompt, output, .. } = entry;
        let runs = self.occupancy.running < self.slots && self.waiting.is_empty();
        let claim = Claim {
            key: entry.key.clone(),
            priority: 0,
            deadline: now,
            tokens: prompt.saturating_add(output),
            bytes: 0,
        };
        let place = (!runs).then(|| self.waiting.push(claim, (ticket, waiter)));
        let timings = Measure { output_limit: output, ..Measure::default() };
        self.open.insert(
            ticket,
            Open { entry, place, arrived: now, started: None, written: 0, last_step: (now, None), timings },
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

    /// Notes that a stream has got to `written` tokens. Returns whether those were its first.
    pub fn progress(&mut self, ticket: TicketId, written: u32, now: Instant) -> bool {
        self.saw_output(now);
        let Some(open) = self.open.get_mut(&ticket).filter(|open| open.entry.streamed && written > open.written) else {
            return false;
        };
        let (since, changes) = open.last_step;
        let undisturbed = changes == Some(self.reading.changes) && self.reading.plain_until <= Some(since);
        let is_first = open.written == 0;
        if is_first {
            (open.timings.first_output_us, open.timings.read_alone) = (Some(micros(since, now)), undisturbed);
            self.reading.change(-1);
        } else if undisturbed {
            open.timings.quiet_tokens += written - open.written;
            open.timings.quiet_us += micros(since, now);
        }
        (open.written, open.last_step) = (written, (now, (self.reading.count == 0).then_some(self.reading.changes)));
        if is_first {
            self.note_width(since);
        }
        is_first
    }

    /// Closes a request. `counts` has its tokens; the times are filled in and returned.
    pub fn finish(&mut self, ticket: TicketId, ending: Ending, counts: Measure, now: Instant) -> Option<Measure> {
        let Open { entry, place, arrived, started, written, timings, .. } = self.open.remove(&ticket)?;
        place.and_then(|place| self.waiting.remove(&place));
        let Measure { prompt_tokens, cached_tokens, output_tokens, prompt_estimated, output_estimated, .. } = counts;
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
        measure.quiet_tokens =
            (u64::from(timings.quiet_tokens) * u64::from(output_tokens) / u64::from(written.max(1))) as u32;
        if let Some((started, occupancy_then)) = started {
            measure.ran_us = micros(started, now);
            let request_seconds = self.occupancy.change(-1, now) - occupancy_then;
            measure.batch = (request_seconds * 1e6 / measure.ran_us.max(1) as f64) as f32;
            if entry.streamed && written == 0 {
                self.reading.change(-1);
            }
            self.note_ending(ending.outcome, &measure, started, now);
            if ending.outcome == Outcome::Completed {
                self.speed.learn(&measure, measure.cached_tokens.unwrap_or(0), now);
            }
        }
        self.record(entry, ending, measure);
        Some(measure)
    }

    pub fn subscribe(&mut self) -> Subscriber {
        self.acknowledged.push(0);
        Subscriber(self.acknowledged.len() - 1)
    }

    pub fn acknowledge(&mut self, subscriber: Subscriber, number: u64) {
        let acknowledged = &mut self.acknowledged[subscriber.0];
        *acknowledged = number.min(self.finished_count).max(*acknowledged);
        let by_all = self.acknowledged.iter().copied().min().unwrap_or(0);
        while self.finished.pop_front_if(|done| done.number <= by_all).is_some() {}
    }

    /// The open requests, and the finished ones that this subscriber has not acknowledged.
    pub fn snapshot(&self, subscriber: Subscriber, now: Instant) -> (Vec<OpenRequest>, Vec<FinishedRequest>) {
        let open = self.open.values().map(|open| open.left(self.speed.measured(), now));
        let first_new = self.finished.partition_point(|done| done.number <= self.acknowledged[subscriber.0]);
        (open.collect(), self.finished.range(first_new..).cloned().collect())
    }

    fn start(&mut self, ticket: TicketId, now: Instant) {
        let Some(open) = self.open.get_mut(&ticket) else { return };
        (open.place, open.started) = (None, Some((now, self.occupancy.change(1, now))));
        if open.entry.streamed {
            self.reading.change(1);
        } else {
            let seconds = f64::from(open.entry.prompt) * 2.0 * self.speed.measured().unwrap_or(Speed::ASSUMED).prefill;
            self.reading.plain_until =
                self.reading.plain_until.max(Some(now + Duration::from_secs_f64(seconds.min(600.0))));
        }
        open.timings.read_first = self.reading.count == 1 && self.reading.plain_until <= Some(now);
        open.last_step = (now, open.timings.read_first.then_some(self.reading.changes));
    }

    fn record(&mut self, entry: Entry, Ending { outcome, error }: Ending, measure: Measure) {
        let Entry { ticket, key, issuer, .. } = entry;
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

impl Open {
    /// Reading a prompt shows no progress, and nor does a plain request at all, so theirs is reckoned from the time.
    fn left(&self, speed: Option<Speed>, now: Instant) -> OpenRequest {
        let Entry { ticket, prompt, output, streamed, proxied, .. } = self.entry;
        let ran = self.started.map_or(Duration::ZERO, |(at, _)| now.saturating_duration_since(at)).as_secs_f64();
        let read = speed.map_or(0, |speed| (ran / speed.prefill) as u32);
        let (prompt_left, written) = match (self.written, streamed) {
            (0, true) => (prompt.saturating_sub(read).max(prompt / 10), 0),
            (0, false) => {
                (prompt.saturating_sub(read), speed.map_or(0, |speed| (ran / speed.alone / 2.0) as u32).min(output / 2))
            }
            (written, _) => (0, written),
        };
        OpenRequest {
            ticket,
            key: self.entry.key.clone(),
            prompt_left,
            output_left: output.saturating_sub(written),
            proxied,
        }
    }
}

fn micros(from: Instant, to: Instant) -> u64 {
    to.saturating_duration_since(from).as_micros() as u64
}

#[cfg(test)]
mod tests;

//! Measures how much work has arrived at a pool in the last seconds.
//!
//! What arrived is what finished, by its true tokens, plus the growth in open requests. So the
//! tokens of a refused request count only once it has run, however often its client sends it. An
//! inflated `cost` (the output tokens that a client claims to need) adds nothing.
//!
//! A request that has gone to a fallback was *spilled*. Its true size is not known, so it counts as
//! a typical request, or for less if its client's claims say so.
//!
//! The meter gets a sample at each *step* of the scaler, four times a second. Loads are in
//! *standard workers*: workers of the endpoint's first group, where a group is a kind of worker
//! that the scaler can start.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{capacity::CapacityModel, snapshot::TrafficTotals};

/// Arrivals are averaged over at least this many seconds, since a shorter window is mostly noise.
const MIN_WINDOW_SECONDS: usize = 3;
/// Arrivals are averaged over at most this many seconds, which bounds the lag and the memory.
const MAX_WINDOW_SECONDS: usize = 120;
/// The longest that the number of open requests must stay level to show closed-loop clients.
const MAX_LEVEL_SECONDS: usize = 10;
/// A one-second bucket closes at the first step that is this long after the previous bucket. With
/// a full second, a step that came a moment early would stretch the bucket by a whole step.
const MIN_BUCKET_LENGTH: Duration = Duration::from_millis(900);
/// A request counts as steadily open if it was open throughout this many seconds.
const STEADY_SECONDS: usize = 2;
/// A closed-loop client is briefly counted twice, or not at all, between two requests. So a level
/// count may vary by this many requests, plus [`LEVEL_TOLERANCE_PER_FINISHED`].
const LEVEL_TOLERANCE: f64 = 2.0;
/// How much more a level count may vary for each request that finished in the window.
const LEVEL_TOLERANCE_PER_FINISHED: f64 = 0.03;

/// What the demand estimate needs to know about the pool at one step.
#[derive(Debug, Clone, Copy)]
pub struct PoolSample {
    pub traffic: TrafficTotals,
    /// Requests that hold a slot.
    pub running: u32,
    /// Requests that are waiting for a slot.
    pub waiting: u32,
    /// The capacity of the ready workers, in standard workers.
    pub ready_capacity: f64,
    /// How long the quickest group takes to start a worker, or zero if that is unknown.
    pub start_time: Duration,
    /// Whether there has been no request for `idle_after`.
    pub is_idle: bool,
    /// The share of the time for which a worker must be busy to cost less than the endpoint's
    /// fallback, if that has a price.
    pub break_even_share: Option<f64>,
}

/// The rate at which work arrived over some window.
///
/// Tokens and requests are kept apart, since the size of a typical request may be learned only
/// after the rate was measured.
#[derive(Debug, Clone, Copy, Default)]
pub struct ArrivalRate {
    /// Uncached prompt tokens a second, of the requests that finished.
    prefill_rate: f64,
    /// Output tokens a second, of the requests that finished.
    output_rate: f64,
    /// The change in the number of open requests a second. It is negative while a backlog clears.
    open_growth_rate: f64,
    /// The fewest requests that were open during the last [`STEADY_SECONDS`].
    pub steadily_open: u32,
    spills: SpillRate,
}

/// The requests a second that were spilled, and the most tokens a second that they claimed.
#[derive(Debug, Clone, Copy, Default)]
struct SpillRate {
    requests: f64,
    prompt_tokens: f64,
    output_tokens: f64,
}

impl ArrivalRate {
    /// Returns how many standard workers it takes to keep up with these arrivals.
    pub fn load(&self, model: &CapacityModel) -> f64 {
        let in_pool = model.load(self.prefill_rate, self.output_rate, self.open_growth_rate);
        (in_pool + self.spilled_load(model)).max(0.0)
    }

    /// Returns how many standard workers it takes to give a slot to each steadily open request, and
    /// to run the spilled ones too.
    pub fn open_load(&self, model: &CapacityModel) -> f64 {
        model.load_of_concurrent(self.steadily_open.into()) + self.spilled_load(model)
    }

    pub fn has_spills(&self) -> bool {
        self.spills.requests > 0.0
    }

    fn spilled_load(&self, model: &CapacityModel) -> f64 {
        // Until a request has finished, the typical request is a guess that may be far too large.
        if !self.has_spills() || !model.has_seen_a_request_finish() {
            return 0.0;
        }
        let as_typical = model.load(0.0, 0.0, self.spills.requests);
        let as_claimed = model.load(self.spills.prompt_tokens, self.spills.output_tokens, 0.0);
        as_typical.min(as_claimed)
    }
}

/// The fewest and the most requests that were open during some time.
#[derive(Debug, Clone, Copy)]
struct OpenRange {
    min: u32,
    max: u32,
}

impl OpenRange {
    const EMPTY: Self = Self {
        min: u32::MAX,
        max: 0,
    };

    fn union(self, other: Self) -> Self {
        Self {
            min: self.min.min(other.min),
            max: self.max.max(other.max),
        }
    }
}

/// About one second of the pool's history.
#[derive(Debug, Clone, Copy)]
struct Bucket {
    ended_at: Instant,
    /// The pool's running totals at the end of the second.
    traffic: TrafficTotals,
    /// Open requests at the end of the second.
    open: u32,
    open_range: OpenRange,
    had_ready_worker: bool,
}

/// Keeps the pool's recent history in one-second buckets.
#[derive(Debug, Default)]
pub struct ArrivalMeter {
    /// The closed buckets, oldest first.
    buckets: VecDeque<Bucket>,
    /// The range of open requests so far in the second that is under way.
    current_range: Option<OpenRange>,
}

impl ArrivalMeter {
    /// Takes in one step's sample, and returns whether that has closed a bucket.
    pub fn observe(&mut self, sample: &PoolSample, now: Instant) -> bool {
        let open = sample.running + sample.waiting;
        let range_so_far = self.current_range.take().unwrap_or(OpenRange::EMPTY);
        let open_range = range_so_far.union(OpenRange {
            min: open,
            max: open,
        });
        if let Some(previous) = self.buckets.back()
            && now - previous.ended_at < MIN_BUCKET_LENGTH
        {
            self.current_range = Some(open_range);
            return false;
        }
        self.buckets.push_back(Bucket {
            ended_at: now,
            traffic: sample.traffic,
            open,
            open_range,
            had_ready_worker: sample.ready_capacity > 0.0,
        });
        // A window of n seconds is the difference between two buckets that are n apart.
        if self.buckets.len() > MAX_WINDOW_SECONDS + 1 {
            self.buckets.pop_front();
        }
        true
    }

    /// Returns the mean rate of arrivals over about the last `window_seconds`.
    pub fn arrivals(&self, window_seconds: f64) -> ArrivalRate {
        let window = (window_seconds as usize).clamp(MIN_WINDOW_SECONDS, MAX_WINDOW_SECONDS);
        let (Some(start), Some(end)) = (self.newest(window + 1).last(), self.buckets.back()) else {
            return ArrivalRate::default();
        };
        // A history that is shorter than the window counts as having been quiet before it began.
        let seconds = (end.ended_at - start.ended_at)
            .as_secs_f64()
            .max(window as f64);
        let spills = end.traffic.spills.since(start.traffic.spills);
        ArrivalRate {
            spills: SpillRate {
                requests: spills.requests as f64 / seconds,
                prompt_tokens: spills.prompt_tokens as f64 / seconds,
                output_tokens: spills.output_tokens as f64 / seconds,
            },
            prefill_rate: (end.traffic.prefill_tokens - start.traffic.prefill_tokens) / seconds,
            output_rate: (end.traffic.output_tokens - start.traffic.output_tokens) / seconds,
            open_growth_rate: (f64::from(end.open) - f64::from(start.open)) / seconds,
            steadily_open: self.open_range(STEADY_SECONDS).min,
        }
    }

    /// Returns the number of closed-loop clients, or 0 if the traffic is not of that kind.
    ///
    /// A closed-loop client waits for each answer before it sends again. Such clients never arrive
    /// faster than they are served, so only their number shows their demand. They are recognized by
    /// a count of open requests that stays level for the window (3 to 10 s) while workers serve.
    pub fn closed_loop_clients(&self, window_seconds: f64) -> u32 {
        let window = (window_seconds as usize).clamp(MIN_WINDOW_SECONDS, MAX_LEVEL_SECONDS);
        let (Some(start), Some(end)) = (self.newest(window + 1).nth(window), self.buckets.back())
        else {
            return 0;
        };
        let open = self.open_range(window);
        let finished = end.traffic.finished - start.traffic.finished;
        let tolerance = LEVEL_TOLERANCE + LEVEL_TOLERANCE_PER_FINISHED * finished;
        let is_level = self.newest(window).all(|bucket| bucket.had_ready_worker)
            && f64::from(open.max - open.min) <= tolerance;
        if is_level { open.min } else { 0 }
    }

    /// Returns whether some request must have waited for a slot for well over `max_wait`. That is so
    /// if more were open that long ago than have since finished, been spilled or got a slot.
    pub fn has_overdue_requests(&self, sample: &PoolSample, max_wait: Duration) -> bool {
        let seconds = (max_wait.as_secs_f64().ceil() as usize).min(MAX_WINDOW_SECONDS - 1) + 1;
        let Some(start) = self.buckets.iter().rev().nth(seconds) else {
            return false;
        };
        let finished = sample.traffic.finished - start.traffic.finished;
        let spilled = sample.traffic.spills.since(start.traffic.spills).requests;
        let served = finished + spilled as f64 + f64::from(sample.running);
        sample.waiting > 0 && f64::from(start.open) > served
    }

    fn open_range(&self, seconds: usize) -> OpenRange {
        self.newest(seconds)
            .map(|bucket| bucket.open_range)
            .fold(OpenRange::EMPTY, OpenRange::union)
    }

    /// Returns up to `count` buckets, newest first.
    fn newest(&self, count: usize) -> impl Iterator<Item = &Bucket> {
        self.buckets.iter().rev().take(count)
    }
}

//! Tells an engine that has hung from one that is silent for a good reason.
//!
//! One request's silence says little: it may wait inside the engine, or behind another's long prompt. So an engine has
//! hung only if it is silent for *all* requests, and for longer than the work before it can explain.

use std::time::{Duration, Instant};

use super::{Journal, Open};
use crate::protocol::{
    control::{Measure, Outcome, TRIAL},
    ids::TicketId,
};

/// The least silence that is a hang, where the endpoint sets none. It leaves 10 s of the 30 to move the request.
pub const DEFAULT_PATIENCE: Duration = Duration::from_secs(20);
/// One request's own silence ends it after this, however well the others do.
const LONGEST_STREAM_PAUSE: Duration = Duration::from_secs(600);
const LONGEST_PLAIN_WAIT: Duration = Duration::from_secs(3600);
/// Work may take this many times as long as the learned speed says.
const SLACK: f64 = 4.0;
/// Seconds for a prompt token and an output token, on an engine that has not been measured. It may be a CPU.
const UNMEASURED: (f64, f64) = (0.008, 1.0);
/// A rate from short prompts flatters long ones. So it counts from this many tokens, and a token always gets this long.
const TELLING_PROMPT: u32 = 1000;
const MIN_PER_PROMPT_TOKEN: f64 = 0.001;
/// A prompt that came this soon into a silence may be its cause. Later ones would excuse a hang for ever.
const CAUSE_WINDOW: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stall {
    /// The engine has made no token for any request, for this long.
    Engine(Duration),
    /// This request alone has got nothing, for this long.
    Request(Duration),
}

/// What the engine has shown of being alive.
#[derive(Debug)]
pub(super) struct Signs {
    last_output: Instant,
    /// Since then: when its own counter last stood still, when it was found hung, and how long the clients that gave up
    /// on it had waited in all.
    counter_still_at: Option<Instant>,
    hung_at: Option<Instant>,
    abandoned: Duration,
    /// The most requests that it has been seen to run at once, if its slots are not known.
    pub width: Option<u32>,
    /// The most seconds per token that a long prompt has taken.
    slowest_reading: Option<f64>,
}

impl Signs {
    pub fn new(now: Instant) -> Self {
        Self {
            last_output: now,
            counter_still_at: None,
            hung_at: None,
            abandoned: Duration::ZERO,
            width: Some(1),
            slowest_reading: None,
        }
    }
}

/// The seconds of silence that honest work could explain: reading prompts, and writing replies that do not stream.
struct ExpectedSilence {
    reading: f64,
    writing: f64,
}

impl<W> Journal<W> {
    /// Any sign that the engine makes tokens.
    pub fn saw_output(&mut self, now: Instant) {
        let Signs {
            width,
            slowest_reading,
            ..
        } = self.signs;
        self.signs = Signs {
            width,
            slowest_reading,
            ..Signs::new(now)
        };
    }

    /// The engine's own token counter has not moved, so no plain request is being written either.
    pub fn saw_no_output(&mut self, now: Instant) {
        self.signs.counter_still_at = Some(now);
    }

    pub fn last_output(&self) -> Instant {
        self.signs.last_output
    }

    /// Judges a request that has waited for the engine `since` then. `timeout` is the endpoint's `stall_timeout`.
    pub fn stall(
        &mut self,
        ticket: TicketId,
        since: Instant,
        timeout: Option<Duration>,
        now: Instant,
    ) -> Option<Stall> {
        let (open, patience) = (self.open.get(&ticket)?, timeout.unwrap_or(DEFAULT_PATIENCE));
        let began = since.max(self.signs.last_output);
        let (own_silence, silence) = (
            now.saturating_duration_since(since),
            now.saturating_duration_since(began),
        );
        // An endpoint's own timeout for streams has the prefill in it.
        let own_timeout = timeout.filter(|_| open.entry.streamed && *open.entry.issuer != *TRIAL);
        let is_excused = || {
            let ExpectedSilence { reading, writing } = self.excuse(open, began);
            let is_counted = self
                .signs
                .counter_still_at
                .is_some_and(|at| at >= began + patience / 2);
            silence.as_secs_f64()
                < if own_timeout.is_some() { 0.0 } else { reading }
                    + if is_counted { 0.0 } else { writing }
        };
        if self.signs.hung_at.is_some_and(|at| since <= at) {
            return Some(Stall::Engine(silence));
        } else if silence >= patience && !is_excused() {
            (self.signs.hung_at, self.signs.abandoned) = (Some(now), Duration::ZERO);
            return Some(Stall::Engine(silence));
        }
        let longest = if open.entry.streamed {
            LONGEST_STREAM_PAUSE
        } else {
            LONGEST_PLAIN_WAIT
        };
        (own_silence >= own_timeout.unwrap_or(longest.max(patience)))
            .then_some(Stall::Request(own_silence))
    }

    /// Whether a one-token request should find out if the engine lives. No other may ever show it: plain requests are
    /// silent until their end, and clients may give up before usher does.
    pub fn needs_canary(&self, timeout: Option<Duration>, now: Instant) -> bool {
        // An engine that has never answered may just be slow, so it gets longer unless the endpoint says otherwise.
        let quiet = timeout.unwrap_or(
            DEFAULT_PATIENCE
                * if self.speed.measured().is_some() {
                    1
                } else {
                    6
                },
        ) / 2;
        let is_long_ago = |at| now.saturating_duration_since(at) >= quiet;
        let has_only_plain = || {
            self.occupancy.running < self.slots
                && self
                    .running_requests()
                    .all(|(open, _)| !open.entry.streamed)
                && self
                    .running_requests()
                    .any(|(_, started)| is_long_ago(started))
        };
        is_long_ago(self.signs.last_output) && (self.signs.abandoned >= quiet || has_only_plain())
    }

    pub(super) fn note_ending(
        &mut self,
        outcome: Outcome,
        measure: &Measure,
        started: Instant,
        now: Instant,
    ) {
        if outcome == Outcome::Cancelled {
            self.signs.abandoned +=
                now.saturating_duration_since(started.max(self.signs.last_output));
        } else if outcome == Outcome::Completed {
            self.saw_output(now);
            self.note_width(started);
        }
        if let Some(first) = measure
            .first_output_us
            .filter(|_| measure.read_alone && measure.prompt_tokens >= TELLING_PROMPT)
        {
            let per_token = first as f64 / 1e6 / f64::from(measure.prompt_tokens);
            self.signs.slowest_reading = Some(
                self.signs
                    .slowest_reading
                    .map_or(per_token, |slowest| slowest.max(per_token)),
            );
        }
    }

    /// A request that started then has made output, so those that started before it and are still open ran beside it.
    pub(super) fn note_width(&mut self, started: Instant) {
        if self
            .signs
            .width
            .is_some_and(|width| width <= self.occupancy.running)
        {
            let earlier = self
                .running_requests()
                .filter(|(_, at)| *at < started)
                .count();
            self.signs.width = self.signs.width.max(Some(earlier as u32 + 1));
        }
    }

    /// For a silence from `began`, as this request sees it.
    fn excuse(&self, request: &Open, began: Instant) -> ExpectedSilence {
        let (per_prompt_token, per_output_token) =
            self.speed.measured().map_or(UNMEASURED, |speed| {
                // Even a CPU reads several tokens in the time in which it writes one.
                (
                    (speed.prefill * SLACK).max(speed.alone / SLACK),
                    speed.step(self.occupancy.running.into()) * SLACK,
                )
            });
        let per_prompt_token = self
            .signs
            .slowest_reading
            .map_or(per_prompt_token, |slowest| slowest * SLACK)
            .max(MIN_PER_PROMPT_TOKEN);
        let writing = |open: &Open| match open.entry.bounded {
            true => f64::from(open.entry.output) * per_output_token,
            false => f64::INFINITY,
        };
        let unread = self
            .running_requests()
            .filter(|(open, started)| open.written == 0 && *started <= began + CAUSE_WINDOW);
        let reading = unread
            .map(|(open, _)| f64::from(open.entry.prompt) * per_prompt_token)
            .sum::<f64>();

        // An engine of unknown size may hold this request back until a plain one before it is done.
        let own_start = request.started.map(|(at, _)| at);
        let plain_before = self
            .running_requests()
            .filter(|(open, at)| !open.entry.streamed && Some(*at) < own_start);
        let (count, longest) = plain_before.fold((0, 0.0), |(count, most), (open, _)| {
            (count + 1, writing(open).max(most))
        });
        let held_back = if self.signs.width.is_some_and(|width| count >= width) {
            longest
        } else {
            0.0
        };
        ExpectedSilence {
            reading,
            writing: held_back
                + if request.entry.streamed {
                    0.0
                } else {
                    writing(request)
                },
        }
    }

    fn running_requests(&self) -> impl Iterator<Item = (&Open, Instant)> {
        self.open
            .values()
            .filter_map(|open| Some((open, open.started?.0)))
    }
}

//! Times a worker's open requests, so that the engine's speed can be learned from them.
//!
//! A request's duration depends on the other requests too: a larger batch makes every decode step
//! slower, and another request's prefill pauses decoding altogether. So the worker records each
//! request's mean batch size, and times separately the tokens that came while no prefill ran.

use std::time::{Duration, Instant};

use super::JournalEntry;
use crate::{
    limits::queue::QueueHandle,
    protocol::control::{Measurement, OpenRequest},
    speed::Speed,
};

/// Multiple of its expected time for which an unstreamed request is assumed to be in prefill.
/// Erring on the long side keeps that prefill out of the other requests' timings.
const UNSTREAMED_PREFILL_MARGIN: f64 = 2.0;
/// Upper bound on that assumed time, in seconds, however long the prompt claims to be.
const MAX_UNSTREAMED_PREFILL_SECONDS: f64 = 600.0;

/// A request that is running or waiting, with what has been measured of it so far.
#[derive(Debug)]
pub(super) struct TrackedRequest {
    pub entry: JournalEntry,
    /// The request's handle in the worker's queue, while it waits for a slot.
    pub queue_handle: Option<QueueHandle>,
    /// Output tokens that have been streamed. If the engine gives no running count, this counts
    /// frames.
    pub tokens_so_far: u32,
    /// When the request got its slot or last streamed output, whichever is later.
    pub last_step_at: Instant,
    /// The value of [`Prefills::changes`] at `last_step_at`, or `None` if another request was in
    /// prefill then. If the value is the same at the next output, no prefill came in between.
    prefill_changes_at_last_step: Option<u64>,
    arrived_at: Instant,
    /// `None` while the request waits for a slot.
    start: Option<Start>,
    /// The fields of the final measurement that are filled in while the request runs.
    timings: Measurement,
}

/// The moment at which a request got its slot.
#[derive(Debug, Clone, Copy)]
struct Start {
    at: Instant,
    /// The value of [`Occupancy::request_seconds`] at that moment.
    request_seconds: f64,
    /// The number of unusual requests that had ended by that moment.
    unusual_ended: u64,
}

/// Tracks the running requests that are in prefill, which pauses all other requests.
#[derive(Debug, Default)]
pub(super) struct Prefills {
    /// Number of streamed requests that have a slot and no output yet.
    streamed: u32,
    /// Number of times that `streamed` has changed, or the engine was interrupted.
    changes: u64,
    /// When the last prefill of an unstreamed request should be over. It is an estimate, because
    /// such a request does not show the end of its prefill.
    unstreamed_until: Option<Instant>,
}

impl Prefills {
    /// Records that something else has held up every running request, so that the steps under way
    /// say nothing about the engine's speed.
    pub fn record_interruption(&mut self) {
        self.changes += 1;
    }

    fn begin_streamed(&mut self) {
        self.streamed = self.streamed.saturating_add(1);
        self.changes += 1;
    }

    fn end_streamed(&mut self) {
        self.streamed = self.streamed.saturating_sub(1);
        self.changes += 1;
    }

    fn begin_unstreamed(&mut self, prompt_tokens: u32, speed: Speed, now: Instant) {
        let seconds =
            f64::from(prompt_tokens) * UNSTREAMED_PREFILL_MARGIN * speed.prefill_per_token;
        let until = now + Duration::from_secs_f64(seconds.min(MAX_UNSTREAMED_PREFILL_SECONDS));
        self.unstreamed_until = self.unstreamed_until.max(Some(until));
    }

    fn unstreamed_are_over_by(&self, time: Instant) -> bool {
        self.unstreamed_until.is_none_or(|until| until <= time)
    }
}

/// The number of running requests, and its integral over time. The growth of the integral while a
/// request runs, divided by its run time, is that request's mean batch size.
#[derive(Debug)]
pub(super) struct Occupancy {
    running: u32,
    /// The integral of `running` up to `updated_at`.
    request_seconds: f64,
    updated_at: Instant,
    /// The numbers of unusual requests that have got a slot, and that have given it back. Such a
    /// request may slow every step of the batch.
    unusual_started: u64,
    unusual_ended: u64,
}

impl Occupancy {
    pub fn new(now: Instant) -> Self {
        Self {
            running: 0,
            request_seconds: 0.0,
            updated_at: now,
            unusual_started: 0,
            unusual_ended: 0,
        }
    }

    pub fn running(&self) -> u32 {
        self.running
    }

    /// Brings the integral up to `now`, and then changes the number of running requests.
    fn change_running(&mut self, change: i32, now: Instant) {
        let seconds = now.saturating_duration_since(self.updated_at).as_secs_f64();
        self.request_seconds += f64::from(self.running) * seconds;
        self.updated_at = self.updated_at.max(now);
        self.running = self.running.saturating_add_signed(change);
    }
}

impl TrackedRequest {
    pub fn new(entry: JournalEntry, queue_handle: Option<QueueHandle>, now: Instant) -> Self {
        let timings = Measurement {
            output_limit: entry.output_tokens,
            sequences: entry.sequences,
            ..Measurement::default()
        };
        Self {
            entry,
            queue_handle,
            tokens_so_far: 0,
            last_step_at: now,
            prefill_changes_at_last_step: None,
            arrived_at: now,
            start: None,
            timings,
        }
    }

    /// Returns the time at which the request got its slot, or `None` if it is still waiting.
    pub fn started_at(&self) -> Option<Instant> {
        self.start.map(|start| start.at)
    }

    /// Tells whether the request has had no output yet, and its own content may be the reason.
    pub fn may_start_late(&self) -> bool {
        self.entry.is_unusual && self.tokens_so_far == 0
    }

    /// Records that the request has got a slot, and so begins its prefill. `speed` is the engine's
    /// measured speed, if it has one.
    pub fn start(
        &mut self,
        occupancy: &mut Occupancy,
        prefills: &mut Prefills,
        speed: Option<Speed>,
        now: Instant,
    ) {
        occupancy.change_running(1, now);
        occupancy.unusual_started += u64::from(self.entry.is_unusual);
        self.queue_handle = None;
        self.start = Some(Start {
            at: now,
            request_seconds: occupancy.request_seconds,
            unusual_ended: occupancy.unusual_ended,
        });
        if self.entry.streamed {
            prefills.begin_streamed();
        } else {
            prefills.begin_unstreamed(
                self.entry.prompt_tokens,
                speed.unwrap_or(Speed::ASSUMED),
                now,
            );
        }
        let is_only_prefill = prefills.streamed == 1 && prefills.unstreamed_are_over_by(now);
        self.timings.prefill_started_alone = is_only_prefill;
        self.last_step_at = now;
        self.prefill_changes_at_last_step = is_only_prefill.then_some(prefills.changes);
    }

    /// Records new streamed output. `tokens_so_far` must be higher than at the previous call.
    pub fn record_output(&mut self, tokens_so_far: u32, prefills: &mut Prefills, now: Instant) {
        let step_us = micros_between(self.last_step_at, now);
        let no_other_prefill = self.prefill_changes_at_last_step == Some(prefills.changes)
            && prefills.unstreamed_are_over_by(self.last_step_at);
        if self.tokens_so_far == 0 {
            self.timings.first_output_us = Some(step_us);
            self.timings.prefill_ran_alone = no_other_prefill;
            prefills.end_streamed();
        } else if no_other_prefill {
            self.timings.decode_only_tokens += tokens_so_far - self.tokens_so_far;
            self.timings.decode_only_us += step_us;
        }
        self.tokens_so_far = tokens_so_far;
        self.last_step_at = now;
        self.prefill_changes_at_last_step = (prefills.streamed == 0).then_some(prefills.changes);
    }

    /// Frees the request's slot if it has one, and returns its timings together with the token
    /// counts in `counts`.
    pub fn finish(
        &self,
        counts: Measurement,
        occupancy: &mut Occupancy,
        prefills: &mut Prefills,
        now: Instant,
    ) -> Measurement {
        // Progress may have been counted in frames, and a frame can hold several tokens. So scale
        // it to the final token count.
        let decode_only_tokens = u64::from(self.timings.decode_only_tokens)
            * u64::from(counts.output_tokens)
            / u64::from(self.tokens_so_far.max(1));
        let mut measurement = Measurement {
            prompt_tokens: counts.prompt_tokens,
            cached_tokens: counts.cached_tokens,
            output_tokens: counts.output_tokens,
            prompt_estimated: counts.prompt_estimated,
            output_estimated: counts.output_estimated,
            units: counts.units,
            client_wait_us: counts.client_wait_us,
            waited_us: micros_between(self.arrived_at, self.started_at().unwrap_or(now)),
            decode_only_tokens: decode_only_tokens as u32,
            ..self.timings
        };
        if let Some(start) = self.start {
            occupancy.change_running(-1, now);
            measurement.is_unusual = self.entry.is_unusual;
            measurement.overlapped_unusual = occupancy.unusual_started > start.unusual_ended;
            occupancy.unusual_ended += u64::from(self.entry.is_unusual);
            let request_seconds = occupancy.request_seconds - start.request_seconds;
            measurement.ran_us = micros_between(start.at, now);
            measurement.mean_batch_size =
                (request_seconds * 1e6 / measurement.ran_us.max(1) as f64) as f32;
            if self.entry.streamed && self.tokens_so_far == 0 {
                prefills.end_streamed();
            }
        }
        measurement
    }

    /// Describes the work that the request has left, for a report. A prefill shows no progress, and
    /// nor does an unstreamed request, so their progress is estimated from the engine's `speed`.
    pub fn remaining_work(&self, speed: Option<Speed>, now: Instant) -> OpenRequest {
        let entry = &self.entry;
        let started_at = self.started_at().unwrap_or(now);
        let run_time = now.saturating_duration_since(started_at).as_secs_f64();
        let prefilled = speed.map_or(0, |speed| (run_time / speed.prefill_per_token) as u32);
        let not_prefilled = entry.prompt_tokens.saturating_sub(prefilled);

        let (prompt_left, decoded) = if self.tokens_so_far > 0 {
            (0, self.tokens_so_far)
        } else if entry.streamed {
            // A stream without output is still in prefill, so at least a tenth counts as left.
            (not_prefilled.max(entry.prompt_tokens / 10), 0)
        } else {
            // Be cautious: assume half the speed of a lone request, and at most half of the output.
            let decoded = speed.map_or(0, |speed| (run_time / speed.step_alone / 2.0) as u32);
            let decoded = decoded.min(entry.output_tokens / 2);
            (not_prefilled, decoded.saturating_mul(entry.sequences))
        };
        OpenRequest {
            ticket: entry.ticket,
            key: entry.key.clone(),
            prompt_left,
            output_left: entry.total_output_tokens().saturating_sub(decoded),
            proxied: entry.proxied,
            sequences: Some(entry.sequences).filter(|&count| count > 1),
        }
    }
}

fn micros_between(from: Instant, to: Instant) -> u64 {
    to.saturating_duration_since(from).as_micros() as u64
}

//! Tells an engine that has hung from one that is silent for a good reason.
//!
//! A hung engine often still passes its probes, so the only sign is that no tokens come. But one
//! request's silence says little. It may be queued inside the engine, or paused by another
//! request's long prefill, or unstreamed and so silent until its end. Hangs are judged at the
//! worker, in its journal (its own record of its requests), because only the worker sees every
//! token.
//!
//! An engine has hung when it has made no token for *any* request for the stall timeout (20 s by
//! default), and for longer than its open work can explain. All of its running requests then end.
//! Work is allowed four times its expected duration. Prompts in prefill explain any request's
//! silence. An unstreamed request's output explains its own silence and, if the engine's slots (the
//! requests that it runs at once) are unknown, that of requests which may be queued behind it.
//! Output with no limit explains any length of silence. So the worker also reads the engine's token
//! counter if it has one, and may send a *trial*, a one-token request ([`Journal::needs_trial`]).
//!
//! A stream that offers tools is judged like an unstreamed request, because the engine may hold a
//! tool call back until it is whole. A model that is loading explains silence too: see
//! `loaded_models`. So does work that generates no text: see `unit_pace`.
//!
//! An *unusual* request, such as one with a grammar or an image's URL, can keep an idle engine silent
//! for any time before its first token. So its silence ends only itself, unless a trial has been
//! silent too. Otherwise one client could end everybody's unstreamed requests.
//!
//! One request also ends on a working engine, after 10 minutes of silence if it is streamed and an
//! hour if not. A configured `stall_timeout` replaces both the 20 s and the 10 minutes, and a
//! stream then gets no extra time for prefill, though its prefill still shows no hang of the engine.
//!
//! For example, an engine's slowest prefill so far took 0.5 ms a token, and its decode step takes
//! 10 ms. With only short streams open, it is found hung after 20 s. With a prompt of 100,000
//! tokens in prefill, it gets 100,000 × 0.5 ms × 4 = 200 s. A lone unstreamed request for up to
//! 1,000 tokens gets 1,000 × 10 ms × 4 = 40 s.
//!
//! The constants err on the long side, because a false alarm ends good requests and takes a worker
//! out of routing.

use std::time::{Duration, Instant};

use super::{Journal, loaded_models::MAX_LOAD_TIME, timing::TrackedRequest};
use crate::{
    protocol::{
        control::{Measurement, Outcome},
        ids::TicketId,
    },
    request::RequestKind,
};

/// Shortest silence that counts as a hang, or a sidecar as lost, if no `stall_timeout` is set. It
/// leaves 10 s of the default `max_queue_time` (30 s) in which to retry on another worker.
pub const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(20);
/// Silence after which a streamed request ends, even if the engine is serving other requests. A
/// configured `stall_timeout` replaces it.
const MAX_STREAMED_SILENCE: Duration = Duration::from_secs(600);
/// Silence after which an unstreamed request ends, even if the engine is serving other requests. A
/// configured `stall_timeout` can only lengthen it.
const MAX_UNSTREAMED_SILENCE: Duration = Duration::from_secs(3600);
/// Work may take this many times as long as the learned speed predicts.
const SLACK: f64 = 4.0;
/// The allowance for an engine whose speed has not been measured. It may be running on a CPU.
const UNMEASURED_ALLOWANCE: Allowance = Allowance {
    per_prompt_token: 0.008,
    per_output_token: 1.0,
};
/// Fewest tokens that a prompt needs for its prefill rate to count. The rate of a short prompt is
/// too optimistic for a long one.
const MIN_TOKENS_FOR_PREFILL_RATE: u32 = 1000;
/// Least seconds that a prompt token is allowed, however fast the prefills so far have been.
const MIN_SECONDS_PER_PROMPT_TOKEN: f64 = 0.001;
/// A prefill that starts within this time after a silence began may be its cause. Later prefills do
/// not count, or a steady flow of new requests would explain a hang for ever.
const PREFILL_CAUSE_WINDOW: Duration = Duration::from_secs(1);
/// Factor by which a trial is put off while the engine's speed is unknown, if the endpoint sets no
/// `stall_timeout`. An engine that has never completed a request may just be slow.
const UNMEASURED_TRIAL_DELAY_FACTOR: u32 = 6;
/// The share of the stall timeout that a trial may take. It starts after half of the timeout, so by
/// default it finds a hang 10 + 15 = 25 s into the silence.
const TRIAL_TIMEOUT_SHARE: f64 = 0.75;

/// A silence that has lasted too long, so that the request has to end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hang {
    /// The engine has made no token for any request for at least this long.
    Engine(Duration),
    /// This request has had no output for this long, but the engine is not known to have hung.
    Request(Duration),
}

/// The evidence of whether the engine is making tokens.
#[derive(Debug)]
pub(super) struct TokenProgress {
    silence: EngineSilence,
    /// Most requests that the engine has been seen to run at once, or `None` if its slots are
    /// known.
    seen_concurrency: Option<u32>,
    /// Most seconds per token that a long prompt has taken in a prefill that overlapped no other.
    slowest_prefill: Option<f64>,
    /// When the engine was last thought to be loading a model.
    loading_at: Option<Instant>,
    /// Whether the engine is of a kind that by default runs one request at a time.
    may_be_serial: bool,
}

/// What has happened since the engine last made a token.
#[derive(Debug)]
struct EngineSilence {
    /// When the engine last made a token for any request.
    began: Instant,
    /// When the engine's own token counter was last read and had not moved.
    counter_idle_at: Option<Instant>,
    /// When the engine was last found hung.
    hung_at: Option<Instant>,
    /// Total time that clients waited in this silence before they gave up.
    abandoned_wait: Duration,
}

impl EngineSilence {
    fn beginning(now: Instant) -> Self {
        Self {
            began: now,
            counter_idle_at: None,
            hung_at: None,
            abandoned_wait: Duration::ZERO,
        }
    }
}

impl TokenProgress {
    pub fn new(now: Instant) -> Self {
        Self {
            silence: EngineSilence::beginning(now),
            seen_concurrency: Some(1),
            slowest_prefill: None,
            loading_at: None,
            may_be_serial: false,
        }
    }

    pub fn forget_prefill_rate(&mut self) {
        self.slowest_prefill = None;
    }

    /// Tracks the engine's concurrency only while its slots are unknown.
    pub fn set_slots(&mut self, slots: Option<u32>) {
        self.seen_concurrency = match slots {
            Some(_) => None,
            None => Some(self.seen_concurrency.unwrap_or(1)),
        };
    }
}

/// Seconds of silence that one token of open work explains.
struct Allowance {
    per_prompt_token: f64,
    per_output_token: f64,
}

/// Seconds of silence that the engine's open work explains.
struct ExpectedSilence {
    /// The part for the prompts that are in prefill.
    prefill: f64,
    /// The part for the output of unstreamed requests.
    decode: f64,
}

impl<W> Journal<W> {
    /// Records any sign that the engine is making tokens.
    pub fn record_engine_output(&mut self, now: Instant) {
        self.progress.silence = EngineSilence::beginning(now);
    }

    /// Records that the engine may be loading a model, which holds other requests up too.
    pub fn record_model_load(&mut self, now: Instant) {
        self.progress.loading_at = Some(now);
        self.prefills.record_interruption();
    }

    /// Says whether the engine is of a kind that by default runs one request at a time. A request
    /// may then have to wait inside it behind a stream whose output is held back.
    pub fn set_may_be_serial(&mut self, may_be_serial: bool) {
        self.progress.may_be_serial = may_be_serial;
    }

    /// Records that the engine's own token counter has not moved, or cannot be read while the
    /// engine fails its probes. That shows that no unstreamed request is making progress either.
    pub fn record_idle_counter(&mut self, now: Instant) {
        self.progress.silence.counter_idle_at = Some(now);
    }

    /// Returns the time at which the engine last made a token for any request.
    pub fn last_output(&self) -> Instant {
        self.progress.silence.began
    }

    /// Returns for how long after `start` the engine's own counter has shown it to make no token,
    /// in its present silence. If the engine has been found hung, all of that silence counts.
    pub(super) fn idle_time_since(&self, start: Instant, now: Instant) -> Duration {
        let silence = &self.progress.silence;
        let idle_until = match silence.hung_at {
            Some(_) => now,
            None => silence.counter_idle_at.unwrap_or(start),
        };
        idle_until.saturating_duration_since(start.max(silence.began))
    }

    /// Decides whether a request that has had nothing from the engine since `silent_since` has to
    /// end. `stall_timeout` is the endpoint's setting, if it has one. A verdict of [`Hang::Engine`]
    /// is remembered, and repeated for the other requests that were silent then.
    pub fn check_hang(
        &mut self,
        ticket: TicketId,
        silent_since: Instant,
        stall_timeout: Option<Duration>,
        now: Instant,
    ) -> Option<Hang> {
        let request = self.open.get(&ticket)?;
        let is_trial = request.entry.kind() == RequestKind::Trial;
        let mut timeout = stall_timeout.unwrap_or(DEFAULT_STALL_TIMEOUT);
        if is_trial {
            timeout = timeout.mul_f64(TRIAL_TIMEOUT_SHARE);
        }
        // A load holds up the requests that have yet to start, but not one that is under way. Nor
        // may a series of loads keep a request waiting for longer than one load could.
        let may_wait_for_load = request.tokens_so_far == 0
            && now.saturating_duration_since(silent_since) < MAX_LOAD_TIME;
        let last_work = if may_wait_for_load {
            self.last_sign_of_work()
        } else {
            self.last_output()
        };
        let silence_began = silent_since.max(last_work);
        let engine_silence = now.saturating_duration_since(silence_began);

        // Once the engine is found hung, every request that was waiting for it then ends at once.
        let hung_at = self.progress.silence.hung_at;
        if hung_at.is_some_and(|hung_at| silent_since <= hung_at) {
            return Some(Hang::Engine(engine_silence));
        }

        // A configured timeout also bounds each stream's own silence, its prefill included.
        let stream_timeout = stall_timeout.filter(|_| request.entry.shows_progress() && !is_trial);
        if engine_silence >= timeout {
            let mut expected = self.expected_silence(request, silence_began);
            // A token counter that stood still for at least half of the timeout rules out decoding.
            let counter_idle_at = self.progress.silence.counter_idle_at;
            if counter_idle_at.is_some_and(|at| at >= silence_began + timeout / 2) {
                expected.decode = 0.0;
            }
            let unit_work = self.unit_work_allowance(stall_timeout, counter_idle_at.is_some());
            let is_explained =
                engine_silence.as_secs_f64() < expected.prefill + expected.decode + unit_work;
            let has_timed_out = stream_timeout.is_some() && is_explained;
            let is_trial_silent = self.running_requests().any(|(other, started_at)| {
                other.entry.kind() == RequestKind::Trial && now >= started_at + timeout / 4
            });
            let may_be_own_fault = request.may_start_late() && !is_trial_silent;
            if has_timed_out || (!is_explained && may_be_own_fault) {
                // The request ends without a verdict on the engine, so a trial is made due.
                self.progress.silence.abandoned_wait += engine_silence;
                return Some(Hang::Request(engine_silence));
            }
            if !is_explained {
                self.progress.silence.hung_at = Some(now);
                self.progress.silence.abandoned_wait = Duration::ZERO;
                return Some(Hang::Engine(engine_silence));
            }
        }

        let max_silence = if request.entry.streamed {
            MAX_STREAMED_SILENCE
        } else {
            MAX_UNSTREAMED_SILENCE
        };
        let request_timeout = stream_timeout.unwrap_or(max_silence.max(timeout));
        let request_silence = now.saturating_duration_since(silent_since);
        (request_silence >= request_timeout).then_some(Hang::Request(request_silence))
    }

    /// Tells whether the worker should send its engine a one-token request to see if it has hung.
    /// Real requests may never show that: some are silent while the engine generates, and clients
    /// may keep giving up before the stall timeout. A trial is due at the earliest after half of
    /// the stall timeout with no token. Unless clients have been giving up, it also needs a free
    /// slot, no running stream that would show a hang by itself, and a request that has run for
    /// that long.
    pub fn needs_trial(&self, stall_timeout: Option<Duration>, now: Instant) -> bool {
        let usual_delay = stall_timeout.unwrap_or(DEFAULT_STALL_TIMEOUT) / 2;
        let may_be_slow = stall_timeout.is_none() && self.speed.measured().is_none();
        let cautious_delay = if may_be_slow {
            usual_delay * UNMEASURED_TRIAL_DELAY_FACTOR
        } else {
            usual_delay
        };
        let silence = now.saturating_duration_since(self.last_sign_of_work());
        if silence.min(self.progress.silence.abandoned_wait) >= cautious_delay {
            return true;
        }

        // Even a slow engine is soon asked if its token counter stands still, or a stream waits for
        // it.
        let is_urgent = self.progress.silence.counter_idle_at.is_some()
            || self.running_requests().any(|(request, _)| {
                request.entry.may_hold_output
                    || (request.entry.streamed && request.may_start_late())
            });
        let delay = if is_urgent {
            usual_delay
        } else {
            cautious_delay
        };
        if silence < delay {
            return false;
        }
        let has_slot_for_trial = self.running() < self.slots();
        has_slot_for_trial
            && self
                .running_requests()
                .all(|(request, _)| !request.entry.shows_progress() || request.may_start_late())
            && self
                .running_requests()
                .any(|(_, started_at)| now.saturating_duration_since(started_at) >= delay)
    }

    /// Records what the end of a running request shows about the engine.
    pub(super) fn update_liveness(
        &mut self,
        outcome: Outcome,
        measurement: &Measurement,
        started_at: Instant,
        now: Instant,
    ) {
        if outcome == Outcome::Cancelled {
            let waited = now.saturating_duration_since(started_at.max(self.last_output()));
            self.progress.silence.abandoned_wait += waited;
        } else if outcome == Outcome::Completed {
            self.record_engine_output(now);
            self.observe_concurrency(started_at);
        }
        if let Some(first_output_us) = measurement.first_output_us
            && measurement.prefill_ran_alone
            && !measurement.overlapped_unusual
            && measurement.prompt_tokens >= MIN_TOKENS_FOR_PREFILL_RATE
        {
            let per_token = first_output_us as f64 / 1e6 / f64::from(measurement.prompt_tokens);
            let slowest = self.progress.slowest_prefill.unwrap_or(per_token);
            self.progress.slowest_prefill = Some(slowest.max(per_token));
        }
    }

    /// Learns from the output of a request that got its slot at `started_at`. An engine is taken to
    /// start requests in the order given, so those that got a slot earlier and are still open were
    /// running beside it.
    pub(super) fn observe_concurrency(&mut self, started_at: Instant) {
        if let Some(seen) = self.progress.seen_concurrency
            && seen <= self.running()
        {
            let started_earlier = self
                .running_requests()
                .filter(|(_, other_started_at)| *other_started_at < started_at)
                .count();
            self.progress.seen_concurrency = Some(seen.max(started_earlier as u32 + 1));
        }
    }

    /// Returns the time of the engine's last token, or of its last model load if that is later.
    fn last_sign_of_work(&self) -> Instant {
        let last_output = self.last_output();
        self.progress
            .loading_at
            .map_or(last_output, |at| at.max(last_output))
    }

    /// Returns how long `request` may have to go without output, in a silence that began at
    /// `began`.
    fn expected_silence(&self, request: &TrackedRequest, began: Instant) -> ExpectedSilence {
        let allowance = self.allowance();
        let prefill = self
            .running_requests()
            .filter(|(other, started_at)| {
                other.tokens_so_far == 0 && *started_at <= began + PREFILL_CAUSE_WINDOW
            })
            .map(|(other, _)| f64::from(other.entry.prompt_tokens) * allowance.per_prompt_token)
            .sum();
        let own_decode = if request.entry.shows_progress() {
            0.0
        } else {
            allowance.decode_time(request)
        };
        ExpectedSilence {
            prefill,
            decode: self.wait_inside_engine(request, &allowance) + own_decode,
        }
    }

    /// Returns the seconds for which an engine with unknown slots may hold `request` back, until an
    /// earlier silent request is done. That is 0 if the engine has been seen to run enough
    /// requests at once.
    fn wait_inside_engine(&self, request: &TrackedRequest, allowance: &Allowance) -> f64 {
        let mut silent_ahead = 0;
        let mut longest_decode = 0.0;
        for (other, started_at) in self.running_requests() {
            let is_silent = !other.entry.streamed
                || (other.entry.may_hold_output && self.progress.may_be_serial);
            if is_silent && Some(started_at) < request.started_at() {
                silent_ahead += 1;
                longest_decode = allowance.decode_time(other).max(longest_decode);
            }
        }
        match self.progress.seen_concurrency {
            Some(seen) if silent_ahead >= seen => longest_decode,
            _ => 0.0,
        }
    }

    /// Returns the silence that a token explains on this engine, at its present batch size.
    fn allowance(&self) -> Allowance {
        let mut allowance = match self.speed.measured() {
            None => UNMEASURED_ALLOWANCE,
            Some(speed) => Allowance {
                // The floor is a quarter of a step, because even a CPU prefills several tokens in
                // the time in which it decodes one.
                per_prompt_token: (speed.prefill_per_token * SLACK).max(speed.step_alone / SLACK),
                per_output_token: speed.step_time(self.running().into()) * SLACK,
            },
        };
        if let Some(slowest) = self.progress.slowest_prefill {
            allowance.per_prompt_token = slowest * SLACK;
        }
        allowance.per_prompt_token = allowance.per_prompt_token.max(MIN_SECONDS_PER_PROMPT_TOKEN);
        allowance
    }

    /// Lists the requests that have a slot, each with the time at which it got the slot.
    pub(super) fn running_requests(&self) -> impl Iterator<Item = (&TrackedRequest, Instant)> {
        self.open
            .values()
            .filter_map(|request| Some((request, request.started_at()?)))
    }
}

impl Allowance {
    /// Returns the seconds that a request's whole output may take. With no limit, that is infinite.
    fn decode_time(&self, request: &TrackedRequest) -> f64 {
        if request.entry.units > 0 {
            0.0
        } else if request.entry.has_output_limit {
            f64::from(request.entry.total_output_tokens()) * self.per_output_token
        } else {
            f64::INFINITY
        }
    }
}

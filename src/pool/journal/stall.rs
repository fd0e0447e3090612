//! Tells an engine that has hung from one that is silent for a good reason.
//!
//! One request's silence says little: it may wait inside the engine, or behind another's long prompt. So an engine has
//! hung only if it is silent for *all* requests, and for longer than the work before it can explain.

use std::time::{Duration, Instant};

use super::{Journal, Open};
use crate::wire::ids::TicketId;

/// The least silence that is a hang, where the endpoint sets none. It leaves 10 s of the 30 to move the request.
pub const DEFAULT_PATIENCE: Duration = Duration::from_secs(20);
/// One request's own silence ends it after this, however well the others do.
const LONGEST_STREAM_PAUSE: Duration = Duration::from_secs(600);
const LONGEST_PLAIN_WAIT: Duration = Duration::from_secs(3600);
/// Work may take this many times as long as the learned speed says.
const SLACK: f64 = 4.0;
/// Seconds for a prompt token and an output token, on an engine that has not been measured. It may be a CPU.
const UNMEASURED: (f64, f64) = (0.01, 1.0);
/// A rate learned from short prompts flatters long ones, so a prompt token always gets this long.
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

impl<W> Journal<W> {
    /// Any sign that the engine makes tokens.
    pub fn saw_output(&mut self, now: Instant) {
        (self.last_output, self.hung_at) = (now, None);
    }

    pub fn last_output(&self) -> Instant {
        self.last_output
    }

    /// Judges a request that has waited for the engine `since` then. `timeout` is the endpoint's `stall_timeout`.
    pub fn stall(
        &mut self,
        ticket: TicketId,
        since: Instant,
        timeout: Option<Duration>,
        now: Instant,
    ) -> Option<Stall> {
        let open = self.open.get(&ticket)?;
        let began = since.max(self.last_output);
        let (own_silence, silence) = (now.saturating_duration_since(since), now.saturating_duration_since(began));
        let longest = match open.entry.streamed {
            true => timeout.unwrap_or(LONGEST_STREAM_PAUSE),
            false => timeout.unwrap_or_default().max(LONGEST_PLAIN_WAIT),
        };
        if self.hung_at.is_some_and(|at| since <= at) {
            Some(Stall::Engine(silence))
        } else if silence >= timeout.unwrap_or(DEFAULT_PATIENCE)
            && ((timeout.is_some() && open.entry.streamed) || silence.as_secs_f64() >= self.excuse(open, began))
        {
            self.hung_at = Some(now);
            Some(Stall::Engine(silence))
        } else {
            (own_silence >= longest).then_some(Stall::Request(own_silence))
        }
    }

    /// Whether a one-token request should find out if the engine lives: plain requests are silent until their end.
    pub fn needs_canary(&self, timeout: Option<Duration>, now: Instant) -> bool {
        // An engine that has never answered may just be slow, so it gets longer unless the endpoint says otherwise.
        let quiet = timeout.unwrap_or(DEFAULT_PATIENCE * if self.speed.measured().is_some() { 1 } else { 6 }) / 2;
        let is_long_ago = |at| now.saturating_duration_since(at) >= quiet;
        self.occupancy.running < self.slots
            && is_long_ago(self.last_output)
            && self.running_requests().all(|(open, _)| !open.entry.streamed)
            && self.running_requests().any(|(_, started)| is_long_ago(started))
    }

    /// A request that started then has made output, so those that started before it and are still open ran beside it.
    pub(super) fn note_width(&mut self, started: Instant) {
        if self.width.is_some_and(|width| width <= self.occupancy.running) {
            let earlier = self.running_requests().filter(|(_, at)| *at < started).count();
            self.width = self.width.max(Some(earlier as u32 + 1));
        }
    }

    /// The seconds of silence from `began` that honest work could explain, as this request sees it.
    fn excuse(&self, request: &Open, began: Instant) -> f64 {
        let (per_prompt_token, per_output_token) = self.speed.measured().map_or(UNMEASURED, |speed| {
            let per_prompt_token = (speed.prefill * SLACK).max(speed.alone / SLACK).max(MIN_PER_PROMPT_TOKEN);
            (per_prompt_token, speed.step(self.occupancy.running.into()) * SLACK)
        });
        let writing = |open: &Open| match open.entry.bounded {
            true => f64::from(open.entry.output) * per_output_token,
            false => f64::INFINITY,
        };
        let unread =
            self.running_requests().filter(|(open, started)| open.written == 0 && *started <= began + CAUSE_WINDOW);
        let reading = unread.map(|(open, _)| f64::from(open.entry.prompt) * per_prompt_token).sum::<f64>();

        // An engine of unknown size may hold this request back until a plain one before it is done.
        let own_start = request.started.map(|(at, _)| at);
        let plain_before = self.running_requests().filter(|(open, at)| !open.entry.streamed && Some(*at) < own_start);
        let (count, longest) =
            plain_before.fold((0, 0.0), |(count, most), (open, _)| (count + 1, writing(open).max(most)));
        let held_back = if self.width.is_some_and(|width| count >= width) { longest } else { 0.0 };
        reading + held_back + if request.entry.streamed { 0.0 } else { writing(request) }
    }

    fn running_requests(&self) -> impl Iterator<Item = (&Open, Instant)> {
        self.open.values().filter_map(|open| Some((open, open.started?.0)))
    }
}

//! Ends a request whose engine has hung.
//!
//! A hung engine may keep its connections open and pass its probes, so the only sign is silence. A
//! plain read timeout will not do: a long prefill (the engine's reading of a prompt) is silent too,
//! a slow client must not count against the engine, and resetting a timer for every token costs
//! CPU.
//!
//! So each request adds up its *silence*: the time that it has spent waiting for the engine since
//! its last output. Time spent waiting for the client is left out. A timer wakes the request while
//! it waits, and the request then asks the journal (the worker's record of all its requests), which
//! decides whether their work explains the silence. This file decides only when to ask. Tokens
//! never touch the timer: it is set again only after it has fired.
//!
//! For example, take the default `stall_timeout` of 20 s. Until its first output, a request asks
//! every 250 ms. Once output flows, no hang can be declared until the last token is 20 s old, so
//! the timer is set to half of that, and fires once in 10 s. Say that it fires at 10 s and the last
//! token comes at 13 s. At 20 s the silence is 7 s, which is under half, so the timer is set for 30
//! s. From then on the request asks every 250 ms, and the journal can declare the hang at 33 s.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use tokio::time::{Sleep, sleep};

use super::SlotGuard;
use crate::{
    protocol::{
        control::Outcome,
        error::{ApiError, Cause},
    },
    slots::{DEFAULT_STALL_TIMEOUT, Hang, MAX_LOAD_TIME},
};

/// How often a silent request asks the journal. A shorter interval finds a hang sooner, and takes
/// the driver's lock more often.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A pause between two reads of the engine is the client's doing if it lasts this long. Shorter
/// ones come from the runtime's scheduling.
const MIN_CLIENT_WAIT: Duration = Duration::from_millis(20);

/// How long the engine has kept one request waiting since its last output.
pub(super) struct Silence {
    /// The total length of the waits that have ended.
    past_waits: Duration,
    /// When the present wait began, or `None` if the request is not waiting for the engine.
    waiting_since: Option<Instant>,
    /// When the engine last gave the request something, until the request asks for more.
    answered_at: Option<Instant>,
    /// Wakes the request for the next check.
    timer: Pin<Box<Sleep>>,
}

impl Silence {
    pub(super) fn new() -> Self {
        Self {
            past_waits: Duration::ZERO,
            waiting_since: None,
            answered_at: None,
            timer: Box::pin(sleep(CHECK_INTERVAL)),
        }
    }

    /// Starts the count again from zero.
    pub(super) fn reset(&mut self) {
        self.past_waits = Duration::ZERO;
    }
}

impl SlotGuard {
    /// Waits for a call to the engine, and fails the request if the engine hangs meanwhile.
    pub async fn wait_for_engine<T>(
        &mut self,
        call: impl Future<Output = T>,
    ) -> Result<T, ApiError> {
        let mut call = pin!(call);
        poll_fn(|context| self.watch_for_hang(call.as_mut().poll(context), context)).await
    }

    /// Passes on the result of one poll of the engine. While that is pending, counts the silence,
    /// and fails the request if the engine has hung.
    pub fn watch_for_hang<T>(
        &mut self,
        polled: Poll<T>,
        context: &mut Context<'_>,
    ) -> Poll<Result<T, ApiError>> {
        let now = Instant::now();
        if let Some(answered_at) = self.silence.answered_at.take()
            && now - answered_at >= MIN_CLIENT_WAIT
        {
            self.counts.client_wait_us += (now - answered_at).as_micros() as u64;
        }
        if polled.is_ready() {
            if let Some(since) = self.silence.waiting_since.take() {
                self.silence.past_waits += now - since;
            }
            self.silence.answered_at = Some(now);
            return polled.map(Ok);
        }
        let waiting_since = *self.silence.waiting_since.get_or_insert(now);
        while self.silence.timer.as_mut().poll(context).is_ready() {
            let silence = self.silence.past_waits + waiting_since.elapsed();
            let timeout = self
                .driver
                .limits()
                .stall_timeout
                .unwrap_or(DEFAULT_STALL_TIMEOUT);
            // A stream with a token in the last half of the timeout cannot time out in the next
            // half.
            let is_flowing = self.has_output() && silence < timeout / 2;
            if !is_flowing && silence >= CHECK_INTERVAL {
                self.fail_if_hung(silence)?;
            }
            let next_check = if is_flowing {
                CHECK_INTERVAL.max(timeout / 2)
            } else {
                CHECK_INTERVAL
            };
            self.silence.timer.set(sleep(next_check));
        }
        Poll::Pending
    }

    /// Fails the request, and has the engine probed, if the request's silence is too long.
    fn fail_if_hung(&mut self, silence: Duration) -> Result<(), ApiError> {
        let (outcome, message) = match self.find_hang(silence) {
            None => return Ok(()),
            Some(Hang::Engine(silence)) => (
                Outcome::Stalled,
                format!("the engine made no token for {silence:.1?}"),
            ),
            Some(Hang::Request(silence)) => (
                Outcome::Failed,
                format!("the engine gave this request nothing for {silence:.1?}"),
            ),
        };
        self.driver.probe_soon();
        let message = format!("{message}; if it needs that long, raise stall_timeout");
        Err(self.fail_as(outcome, Cause::WorkerStalled.because(message)))
    }

    /// Returns whether the whole engine or only this request has been silent for too long, if
    /// either.
    pub fn find_hang(&self, silence: Duration) -> Option<Hang> {
        let Some(ticket) = self.ticket else {
            // The request has already left the journal. Only the rest of its body is to come.
            return (silence > DEFAULT_STALL_TIMEOUT).then_some(Hang::Request(silence));
        };
        let state = &mut *self.driver.state.lock();
        let now = Instant::now();
        let needed_model = self.model_to_load.as_deref();
        let may_be_loading = needed_model.is_some_and(|model| !state.loaded_models.contains(model))
            && state.health.condition().is_ready()
            && silence < MAX_LOAD_TIME;
        if may_be_loading {
            state.journal.record_model_load(now);
            return None;
        }
        let silent_since = now.checked_sub(silence).unwrap_or(now);
        state
            .journal
            .check_hang(ticket, silent_since, state.limits.stall_timeout, now)
    }
}

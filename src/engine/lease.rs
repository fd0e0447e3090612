//! A request's hold on a slot.
//!
//! The response body owns the lease, so finishing, failing and a client that hangs up all give the slot back.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use tokio::{
    sync::oneshot,
    time::{Sleep, sleep, timeout},
};

use super::{EngineDriver, outcome_of};
use crate::{
    dialect::Tokens,
    http::request::Caller,
    protocol::{
        control::{Measure, Outcome},
        error::{ApiError, Cause},
        ids::TicketId,
    },
    slots::{Admission, DEFAULT_PATIENCE, Ending, Entry, Stall},
    text::excerpt,
};

/// A ticket for a free slot can arrive just before that slot is given back, even where no queueing is allowed.
const MIN_WAIT: Duration = Duration::from_secs(1);
/// How often a silent engine is judged.
const STALL_CHECK: Duration = Duration::from_millis(250);
/// A prompt of this many tokens weighs enough that its end is worth a report.
const LONG_PROMPT: u32 = 256;

pub struct SlotGuard {
    pub relay: Arc<EngineDriver>,
    pub caller: Caller,
    /// `None` once it is settled.
    ticket: Option<TicketId>,
    counts: Measure,
    written: u32,
    /// How long the engine has kept it waiting since its last output. Time spent waiting for the client is not in it.
    silence: Duration,
    /// The start of the present wait, which is not in `silence` yet.
    waits_since: Option<Instant>,
    /// It is set anew only when it has rung, so a token costs no timer.
    alarm: Pin<Box<Sleep>>,
}

impl SlotGuard {
    /// Waits for a slot. Keys take turns.
    pub async fn acquire(
        relay: &Arc<EngineDriver>,
        entry: Entry,
        caller: Caller,
    ) -> Result<Self, ApiError> {
        let (waker, woken) = oneshot::channel();
        let (ticket, now) = (Some(entry.ticket), Instant::now());
        let admission = relay.change(|state| state.journal.admit(entry, waker, now));
        if admission == Admission::Full {
            let message = "this worker's slots and queue are full; ask /route/ for another";
            return Err(Cause::WorkerBusy.because(message).retry_after(MIN_WAIT));
        }
        let mut lease = Self {
            relay: relay.clone(),
            caller,
            ticket,
            counts: Measure::default(),
            written: 0,
            silence: Duration::ZERO,
            waits_since: None,
            alarm: Box::pin(sleep(STALL_CHECK)),
        };
        if admission == Admission::Waiting {
            let patience = relay.terms().max_queue_time.max(MIN_WAIT);
            if timeout(patience, woken).await.is_err() {
                let message = format!(
                    "no slot came free within max_queue_time ({patience:?}); ask /route/ again"
                );
                return Err(lease.fail(Cause::NoRoom.because(message).retry_after(MIN_WAIT)));
            }
        }
        Ok(lease)
    }

    /// Waits for the engine, unless it stalls.
    pub async fn wait_for<T>(&mut self, engine: impl Future<Output = T>) -> Result<T, ApiError> {
        let mut engine = pin!(engine);
        poll_fn(|context| self.watch(engine.as_mut().poll(context), context)).await
    }

    /// The same, for one poll of the engine.
    pub fn watch<T>(
        &mut self,
        engine: Poll<T>,
        context: &mut Context<'_>,
    ) -> Poll<Result<T, ApiError>> {
        if engine.is_ready() {
            self.silence += self
                .waits_since
                .take()
                .map_or(Duration::ZERO, |since| since.elapsed());
            return engine.map(Ok);
        }
        let waits_since = *self.waits_since.get_or_insert_with(Instant::now);
        while self.alarm.as_mut().poll(context).is_ready() {
            let silence = self.silence + waits_since.elapsed();
            let patience = self.relay.terms().stall_timeout.unwrap_or(DEFAULT_PATIENCE);
            // No verdict can fall on a stream until its last token is `patience` old.
            let is_flowing = self.has_output() && silence < patience / 2;
            if !is_flowing && silence >= STALL_CHECK {
                self.judge(silence)?;
            }
            self.alarm.set(sleep(if is_flowing {
                STALL_CHECK.max(patience / 2)
            } else {
                STALL_CHECK
            }));
        }
        Poll::Pending
    }

    fn judge(&mut self, silence: Duration) -> Result<(), ApiError> {
        let stall = match self.ticket {
            Some(ticket) => {
                let (state, now) = (&mut *self.relay.state.lock(), Instant::now());
                state.journal.stall(
                    ticket,
                    now.checked_sub(silence).unwrap_or(now),
                    state.terms.stall_timeout,
                    now,
                )
            }
            // Only the rest of an error's body is to come.
            None => (silence > DEFAULT_PATIENCE).then_some(Stall::Request(silence)),
        };
        let (outcome, message) = match stall {
            None => return Ok(()),
            Some(Stall::Engine(silence)) => (
                Outcome::Stalled,
                format!("the engine made no token for {silence:.1?}"),
            ),
            Some(Stall::Request(silence)) => (
                Outcome::Failed,
                format!("the engine gave this request nothing for {silence:.1?}"),
            ),
        };
        self.relay.probe_now.notify_one();
        Err(self.end_with(
            outcome,
            Cause::WorkerStalled.because(format!(
                "{message}; if it needs that long, raise stall_timeout"
            )),
        ))
    }

    /// Notes a frame of output, with which the reply has got to at least `tokens`.
    pub fn note_output(&mut self, tokens: u32) {
        (self.written, self.silence) = (tokens.max(self.written.saturating_add(1)), Duration::ZERO);
        let Some(ticket) = self.ticket else { return };
        let is_first =
            self.relay
                .state
                .lock()
                .journal
                .progress(ticket, self.written, Instant::now());
        if is_first && self.counts.prompt_tokens >= LONG_PROMPT {
            self.relay.change(|_| ());
        }
    }

    pub fn has_output(&self) -> bool {
        self.written > 0
    }

    pub fn note_counts(&mut self, prompt: Tokens, cached: Option<u32>, output: Tokens) {
        let counts = &mut self.counts;
        (counts.prompt_tokens, counts.prompt_estimated) = (prompt.count, prompt.estimated);
        (counts.output_tokens, counts.output_estimated) = (output.count, output.estimated);
        counts.cached_tokens = cached;
    }

    pub fn fail(&mut self, error: ApiError) -> ApiError {
        self.end_with(outcome_of(error.cause), error)
    }

    fn end_with(&mut self, outcome: Outcome, error: ApiError) -> ApiError {
        if matches!(outcome, Outcome::Failed | Outcome::Stalled) {
            self.log_failure(&error);
        }
        if !self.has_output() {
            self.counts = Measure::default();
        }
        // A wrong engine key or model looks like the client's mistake.
        let may_be_to_blame =
            outcome != Outcome::Invalid || matches!(error.cause.status().as_u16(), 401 | 403 | 404);
        self.settle(Ending {
            outcome,
            error: may_be_to_blame.then(|| excerpt(&error.message, 300).into()),
        });
        error
    }

    fn log_failure(&self, error: &ApiError) {
        let (request_id, now) = (self.caller.request_id(), Instant::now());
        if self.relay.state.lock().may_warn(now) {
            tracing::warn!(request_id, "{error}");
        } else {
            tracing::info!(request_id, "{error}");
        }
    }

    /// Gives the slot back. Only the first call counts.
    pub fn settle(&mut self, ending: impl Into<Ending>) {
        self.silence = Duration::ZERO;
        let Some(ticket) = self.ticket.take() else {
            return;
        };
        let ending = ending.into();
        let outcome = ending.outcome;
        let measure = self.relay.change(|state| {
            state
                .journal
                .finish(ticket, ending, self.counts, Instant::now())
        });
        let Measure {
            prompt_tokens,
            output_tokens,
            waited_us,
            ran_us,
            ..
        } = measure.unwrap_or_default();
        let (request_id, waited_ms, ran_ms) =
            (self.caller.request_id(), waited_us / 1000, ran_us / 1000);
        tracing::info!(request_id, %ticket, prompt_tokens, output_tokens, waited_ms, ran_ms, "{}", outcome.name());
    }
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        self.settle(Outcome::Cancelled);
    }
}

//! A request's hold on a slot.
//!
//! The response body owns the lease, so finishing, failing and a client that hangs up all give the slot back.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use tokio::{sync::oneshot, time::timeout};

use super::{Relay, outcome_of};
use crate::{
    dialect::Tokens,
    net::request::Caller,
    pool::{Admission, Entry},
    wire::{
        control::{Measure, Outcome},
        error::{ApiError, Cause},
        ids::TicketId,
    },
};

/// A ticket for a free slot can arrive just before that slot is given back, even where no queueing is allowed.
const MIN_WAIT: Duration = Duration::from_secs(1);

pub struct Lease {
    pub relay: Arc<Relay>,
    pub caller: Caller,
    /// `None` once it is settled.
    ticket: Option<TicketId>,
    started: Instant,
    counts: Measure,
}

impl Lease {
    /// Waits for a slot, in order of arrival.
    pub async fn acquire(relay: &Arc<Relay>, entry: Entry, caller: Caller) -> Result<Self, ApiError> {
        let (waker, woken) = oneshot::channel();
        let (ticket, now) = (Some(entry.ticket), Instant::now());
        let admission = relay.change(|state| state.journal.admit(entry, waker, now));
        if admission == Admission::Full {
            let message = "this worker's slots and queue are full; ask /route/ for another";
            return Err(Cause::WorkerBusy.because(message).retry_after(MIN_WAIT));
        }
        let mut lease = Self { relay: relay.clone(), caller, ticket, started: now, counts: Measure::default() };
        if admission == Admission::Waiting {
            let patience = relay.terms().max_queue_time.max(MIN_WAIT);
            if timeout(patience, woken).await.is_err() {
                let message = format!("no slot came free within max_queue_time ({patience:?}); ask /route/ again");
                return Err(lease.fail(Cause::NoRoom.because(message).retry_after(MIN_WAIT)));
            }
            lease.started = Instant::now();
        }
        Ok(lease)
    }

    pub fn note_first_output(&mut self) {
        self.counts.first_output_us.get_or_insert_with(|| self.started.elapsed().as_micros() as u64);
    }

    pub fn note_counts(&mut self, prompt: Tokens, cached: Option<u32>, output: Tokens) {
        let counts = &mut self.counts;
        if let Some(ticket) = self.ticket.filter(|_| output.count != counts.output_tokens) {
            self.relay.output_seen.store(true, Ordering::Relaxed);
            self.relay.state.lock().journal.progress(ticket, output.count);
        }
        (counts.prompt_tokens, counts.prompt_estimated) = (prompt.count, prompt.estimated);
        (counts.output_tokens, counts.output_estimated) = (output.count, output.estimated);
        counts.cached_tokens = cached.unwrap_or(0);
    }

    pub fn fail(&mut self, error: ApiError) -> ApiError {
        let outcome = outcome_of(&error);
        if outcome == Outcome::Failed {
            tracing::warn!(request_id = self.caller.request_id(), "{error}");
        }
        self.settle(outcome);
        error
    }

    /// Gives the slot back. Only the first call counts.
    pub fn settle(&mut self, outcome: Outcome) {
        let Some(ticket) = self.ticket.take() else { return };
        let measure = self.relay.change(|state| state.journal.finish(ticket, outcome, self.counts, Instant::now()));
        let Measure { prompt_tokens, output_tokens, waited_us, ran_us, .. } = measure.unwrap_or_default();
        let (request_id, waited_ms, ran_ms) = (self.caller.request_id(), waited_us / 1000, ran_us / 1000);
        tracing::info!(request_id, %ticket, prompt_tokens, output_tokens, waited_ms, ran_ms, "{}", outcome.name());
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.settle(Outcome::Cancelled);
    }
}

//! Estimates the output of an unstreamed request whose client has left.
//!
//! The engine has generated until then, but sends its count only with the whole answer. So the
//! output follows from the time that the request ran, less its prefill, at the engine's learned
//! speed.
//!
//! For example, a request for 2 choices of up to 500 tokens is cancelled after 3.25 s. Its prefill
//! should have taken 0.25 s, and a step takes 20 ms. So it has made 2 × 3 / 0.02 = 300 tokens.

use std::time::Instant;

use super::{Journal, JournalEntry};
use crate::{protocol::control::Measurement, speed::Speed};

/// The most sequences that count. An engine may ignore the number that a request asks for, and
/// OpenAI's API allows no more choices than this.
const MAX_COUNTED_SEQUENCES: u32 = 128;

impl<W> Journal<W> {
    /// Gives a cancelled request's `measurement` an estimate of its output, if none has been seen.
    pub(super) fn estimate_unseen_output(
        &self,
        entry: &JournalEntry,
        measurement: &mut Measurement,
        started_at: Instant,
        now: Instant,
    ) {
        // An embedding has a limit of 1, and generates nothing.
        let limit = entry.has_output_limit.then_some(entry.output_tokens);
        if entry.streamed || measurement.output_tokens > 0 || limit.is_some_and(|limit| limit <= 1)
        {
            return;
        }
        let speed = self.speed.measured().unwrap_or(Speed::ASSUMED);
        let run_time = now.saturating_duration_since(started_at);
        let prefill_time = f64::from(measurement.prompt_tokens) * speed.prefill_per_token;
        // A client that gives up on a hung engine has not been served in that time.
        let silent_time = prefill_time.max(self.idle_time_since(started_at, now).as_secs_f64());
        let step_time = speed.step_time(measurement.mean_batch_size.into());
        // The cast makes 0 of a request that was still in prefill.
        let steps = ((run_time.as_secs_f64() - silent_time) / step_time) as u32;
        let sequences = entry.sequences.min(MAX_COUNTED_SEQUENCES);
        measurement.output_tokens = steps
            .min(limit.unwrap_or(u32::MAX))
            .saturating_mul(sequences);
        measurement.output_estimated = true;
    }
}

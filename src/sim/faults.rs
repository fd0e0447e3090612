//! Fault injection for the simulated engine. `--faults JSON` sets the faults at the start, and
//! `POST /sim/faults` replaces them later.

use std::num::{NonZeroU16, NonZeroU64};

use serde::{Deserialize, Serialize};

/// The ways in which the engine misbehaves. By default there are none.
///
/// The three `_after` faults take the place of the first event that would follow their number of
/// tokens, so a stream that has no such event is left alone. A reply that is not streamed gets a
/// 500 if it has at least that number of tokens. A request keeps the `_after` faults that were set
/// when it arrived.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    /// Generates no tokens, but accepts requests and passes probes.
    pub hang: bool,
    /// Makes the engine this many times slower.
    pub slowdown: Option<NonZeroU16>,
    /// Fails this many of the next probes (calls to `/health`).
    pub failing_probes: u32,
    /// Answers each probe this many milliseconds late.
    pub probe_delay_ms: u32,
    /// Refuses every nth request.
    pub fail_every: Option<NonZeroU64>,
    /// The HTTP status with which `fail_every` refuses a request. The default is 500.
    pub fail_status: Option<u16>,
    /// Ends each stream with an error event after this many tokens.
    pub error_after: Option<u32>,
    /// Breaks each stream's connection after this many tokens.
    pub cut_after: Option<u32>,
    /// Ends each stream without its end marker after this many tokens.
    pub truncate_after: Option<u32>,
}

/// A way for a stream to fail after its 200 has been sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StreamFault {
    /// The last event is an error.
    ErrorEvent,
    /// The connection breaks in the middle of the body.
    ConnectionCut,
    /// The HTTP body ends cleanly, but the API's end marker is missing.
    Truncation,
}

impl Faults {
    /// Returns what to multiply the time of each of the engine's steps (rounds of output) by.
    pub fn slowdown_factor(&self) -> u32 {
        self.slowdown.map_or(1, |factor| factor.get().into())
    }

    /// Returns the fault, if any, that ends a reply which has sent `sent_tokens`.
    pub fn stream_fault(&self, sent_tokens: u32) -> Option<StreamFault> {
        let is_due = |after: Option<u32>| after.is_some_and(|after| sent_tokens >= after);
        if is_due(self.error_after) {
            Some(StreamFault::ErrorEvent)
        } else if is_due(self.cut_after) {
            Some(StreamFault::ConnectionCut)
        } else if is_due(self.truncate_after) {
            Some(StreamFault::Truncation)
        } else {
            None
        }
    }
}

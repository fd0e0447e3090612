//! Remembers how to bill the requests that the gateway makes in order to resume a stream.
//!
//! A worker reports each of them as a request of its own. The client has made only one, and is
//! billed for that: its own prompt, and the whole answer.

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::{
    dialect::resume::CountShift,
    protocol::{control::Measurement, ids::TicketId},
};

/// The most corrections that one endpoint keeps, in about 5 MB. Those for a lost worker's requests
/// are never taken out, so the oldest make room.
const CAPACITY: usize = 65_536;

/// What a request is to a resumed stream.
#[derive(Debug, Clone, Copy)]
pub enum Correction {
    /// It has only tested whether a worker can continue the stream.
    Test,
    /// It has written a part of the stream, and broken off.
    Superseded,
    /// It has gone on from earlier output, which it was given as a part of its prompt.
    Continuation(CountShift),
}

impl Correction {
    /// Returns what the key is billed for a request with this measurement, if anything.
    pub fn billed(self, mut measurement: Measurement) -> Option<Measurement> {
        let Self::Continuation(shift) = self else {
            return None;
        };
        measurement.prompt_tokens = shift.prompt(measurement.prompt_tokens);
        measurement.output_tokens = shift.output(measurement.output_tokens);
        Some(measurement)
    }
}

/// The corrections for one endpoint's requests that have not been reported as finished.
#[derive(Default)]
pub struct Corrections(Mutex<LinkedHashMap<TicketId, Correction>>);

impl Corrections {
    pub fn insert(&self, ticket: TicketId, correction: Correction) {
        let mut corrections = self.0.lock();
        corrections.insert(ticket, correction);
        if corrections.len() > CAPACITY {
            corrections.pop_front();
        }
    }

    pub fn take(&self, ticket: TicketId) -> Option<Correction> {
        self.0.lock().remove(&ticket)
    }
}

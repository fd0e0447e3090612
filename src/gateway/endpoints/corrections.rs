//! Remembers how to bill the requests that the gateway makes in order to resume a stream.
//!
//! A worker reports each of them as a request of its own. The client has made only one, and is
//! billed for that: its own prompt, and the whole answer.

use std::borrow::Cow;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    dialect::resume::CountShift,
    protocol::{
        control::{FinishedRequest, Measurement},
        ids::TicketId,
    },
};

/// The most corrections that one endpoint keeps, in about 5 MB. Those for a lost worker's requests
/// are never taken out, so the oldest make room. All endpoints together have a bound too, in
/// `gateway/index_bounds.rs`.
const CAPACITY: usize = 65_536;

/// What a request is to a resumed stream.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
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
        measurement.cached_tokens = measurement
            .cached_tokens
            .map(|cached| cached.min(measurement.prompt_tokens));
        Some(measurement)
    }
}

/// The corrections for one endpoint's requests that have not been reported as finished.
#[derive(Default)]
pub struct Corrections(Mutex<State>);

#[derive(Default)]
struct State {
    by_ticket: LinkedHashMap<TicketId, Correction>,
    /// The corrections that the successor has yet to be told of, once this process has handed over.
    unreported: Option<Vec<(TicketId, Correction)>>,
}

impl Corrections {
    pub fn insert(&self, ticket: TicketId, correction: Correction) {
        let mut state = self.0.lock();
        state.by_ticket.insert(ticket, correction);
        if state.by_ticket.len() > CAPACITY {
            state.by_ticket.pop_front();
        }
        if let Some(unreported) = &mut state.unreported
            && unreported.len() < CAPACITY
        {
            unreported.push((ticket, correction));
        }
    }

    /// Returns a reported request with the counts that it is billed by. Those of a continuation are
    /// the whole stream's.
    pub fn as_billed<'a>(&self, request: &'a FinishedRequest) -> Cow<'a, FinishedRequest> {
        let correction = self.0.lock().by_ticket.get(&request.ticket).copied();
        match correction.and_then(|correction| correction.billed(request.measurement)) {
            Some(measurement) => Cow::Owned(FinishedRequest {
                measurement,
                ..request.clone()
            }),
            None => Cow::Borrowed(request),
        }
    }

    pub fn take(&self, ticket: TicketId) -> Option<Correction> {
        let by_ticket = &mut self.0.lock().by_ticket;
        let correction = by_ticket.remove(&ticket)?;
        // A map keeps the memory of its removed entries, which no bound would count.
        if by_ticket.is_empty() {
            by_ticket.shrink_to_fit();
        }
        Some(correction)
    }

    pub fn count(&self) -> usize {
        self.0.lock().by_ticket.len()
    }

    /// Drops all but the `keep` newest corrections, and frees their memory.
    pub fn cut(&self, keep: usize) {
        let by_ticket = &mut self.0.lock().by_ticket;
        while by_ticket.len() > keep {
            by_ticket.pop_front();
        }
        by_ticket.shrink_to_fit();
    }

    /// Returns all corrections, for a successor, which bills the sidecars' requests. From now on,
    /// [`Self::take_changes`] returns the new ones.
    pub fn export(&self) -> Vec<(TicketId, Correction)> {
        let mut state = self.0.lock();
        state.unreported = Some(Vec::new());
        let all = state.by_ticket.iter();
        all.map(|(ticket, correction)| (*ticket, *correction))
            .collect()
    }

    pub fn take_changes(&self) -> Vec<(TicketId, Correction)> {
        let mut state = self.0.lock();
        state
            .unreported
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default()
    }
}

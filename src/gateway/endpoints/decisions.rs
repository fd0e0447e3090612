//! Why an endpoint's latest requests for a slot went where they did, or got no worker, for
//! `usher status --request`. Each attempt is one decision, so a retried request has several.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::protocol::{
    decision::{Candidate, Decision},
    ids::TicketId,
};

/// How many decisions an endpoint remembers.
pub const MAX_DECISIONS: usize = 10_000;

/// The latest routing decisions of one endpoint, oldest first.
#[derive(Default)]
pub struct DecisionLog(Mutex<VecDeque<Decision>>);

impl DecisionLog {
    /// Adds a decision, with its `request_id` and `candidates` copied from the other arguments. A
    /// full log drops its oldest decision.
    pub fn record(&self, mut decision: Decision, request_id: &str, candidates: &[Candidate]) {
        let mut decisions = self.0.lock();
        if decisions.len() == MAX_DECISIONS
            && let Some(oldest) = decisions.pop_front()
        {
            // The oldest entry's buffers are reused here. If they were freed, the allocator would
            // hand this memory to the next requests, long after it has left the CPU's caches.
            decision.request_id = oldest.request_id;
            decision.candidates = oldest.candidates;
        }
        request_id.clone_into(&mut decision.request_id);
        candidates.clone_into(&mut decision.candidates);
        decisions.push_back(decision);
    }

    /// Notes on a request's latest decision that the chosen worker failed the request.
    pub fn record_failure(&self, ticket: TicketId, failure: String) {
        let mut decisions = self.0.lock();
        if let Some(decision) = decisions
            .iter_mut()
            .rfind(|decision| decision.ticket == ticket)
        {
            decision.failure = Some(failure);
        }
    }

    /// Finds the decisions about a request by its request id or its ticket's id, oldest first.
    pub fn find(&self, id: &str) -> Vec<Decision> {
        let ticket = u128::from_str_radix(id, 16).ok().map(TicketId);
        self.0
            .lock()
            .iter()
            .filter(|decision| decision.request_id == id || Some(decision.ticket) == ticket)
            .cloned()
            .collect()
    }
}

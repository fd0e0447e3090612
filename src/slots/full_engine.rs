//! Decides whether an engine that refuses or queues requests is really full.
//!
//! A request may also be refused or held up for what it asks. If that lowered the worker's slots, one
//! API key could take them from all the others.

use std::time::Instant;

use foldhash::HashMap;

use super::{Journal, JournalEntry};
use crate::{protocol::ids::TicketId, request::RequestKind};

/// No engine refuses a prompt of up to this many tokens for its size.
const SHORT_PROMPT_TOKENS: u32 = 1024;

impl<W> Journal<W> {
    /// Lowers the slots to what the engine is running, because it has refused this request as full.
    /// Call this before the request is finished.
    ///
    /// The refusal of an unusually large request changes nothing, since smaller ones may still fit.
    /// Nor does one while a request has several sequences, since the engine then counts more
    /// requests than the journal does. While other keys use the worker, it also takes the refusal of
    /// a second key. Otherwise one client could lower the slots for all.
    pub fn record_refusal(&mut self, ticket: TicketId, now: Instant) {
        let Some(refused) = self.open.get(&ticket).map(|request| &request.entry) else {
            return;
        };
        let running = || self.running_requests().map(|(request, _)| &request.entry);
        let others = running().filter(|other| other.ticket != ticket);
        let Some(longest_prompt) = others.map(|other| other.prompt_tokens).max() else {
            return;
        };
        let usual_prompt = longest_prompt.saturating_mul(2).max(SHORT_PROMPT_TOKENS);
        let engine_counts_more = running().any(|entry| entry.sequences > 1);
        if engine_counts_more || refused.prompt_tokens > usual_prompt {
            return;
        }
        let accepted = self.running().saturating_sub(1);
        if self.is_shared_with(&refused.key, now) {
            self.refusal_limit
                .lower_if_confirmed(&refused.key, accepted, now);
        } else {
            self.refusal_limit.lower_to(accepted, now);
        }
    }

    /// Returns how many of the sequences in the engine's own queue may be there because of one key's
    /// unusual requests, and not for lack of room. An engine counts a request as waiting while it
    /// compiles its grammar, for example. It is 0 if no other key uses the worker.
    pub fn waiting_due_to_unusual_requests(&self, now: Instant) -> u32 {
        let mut by_key: HashMap<&str, u32> = HashMap::default();
        for (request, _) in self.running_requests() {
            if request.may_start_late() {
                let count = by_key.entry(&request.entry.key).or_default();
                *count = count.saturating_add(request.entry.sequences);
            }
        }
        let most = by_key.into_iter().max_by_key(|&(_, count)| count);
        most.filter(|(key, _)| self.is_shared_with(key, now))
            .map_or(0, |(_, count)| count)
    }

    /// Tells whether any key but this one has an open request, or has just had one.
    fn is_shared_with(&self, key: &str, now: Instant) -> bool {
        let is_of_other_key =
            |entry: &JournalEntry| entry.kind() == RequestKind::Client && *entry.key != *key;
        self.recent_keys.has_other_than(key, now)
            || self.open.values().any(|open| is_of_other_key(&open.entry))
    }

    /// Raises the limit that refusals have set, if that is due. Call this every few seconds.
    /// Returns whether the limit has changed.
    pub fn raise_refusal_limit(&mut self, now: Instant) -> bool {
        let before = self.refusal_limit();
        self.refusal_limit.raise_if_reached(self.running(), now);
        self.refusal_limit() != before
    }

    /// Returns the limit that the engine's refusals have set, if there have been any.
    pub fn refusal_limit(&self) -> Option<u32> {
        self.refusal_limit.get()
    }
}

//! Counts the demand that leaves no trace in an endpoint's pool, for its scaler: requests that were
//! *spilled* to a fallback, and requests that need a longer context than any running worker has.
//!
//! Of several gateways only one runs the scaler. The others tell it of their part in the heartbeats
//! that they publish once a second.

use std::time::{Duration, Instant};

use crate::{
    protocol::cluster::{EndpointHeartbeat, Spills},
    scaling::{PoolSnapshot, RecentContexts},
};

/// A context length is passed on for this long, so that a gateway that reads late does not miss it.
const CONTEXT_WINDOW: Duration = Duration::from_secs(3);
/// The most context lengths that are taken from one heartbeat.
const MAX_CONTEXTS_PER_PEER: usize = 64;

#[derive(Default)]
pub(super) struct UnservedDemand {
    /// All spills so far, here and at the other gateways.
    spills: Spills,
    /// This gateway's spills since its last heartbeat.
    unpublished_spills: Spills,
    last_heartbeat_at: Option<Instant>,
    contexts: RecentContexts,
    contexts_at_peers: Vec<u32>,
}

impl UnservedDemand {
    pub fn record_spill(&mut self, spill: Spills) {
        self.spills.add(spill);
        self.unpublished_spills.add(spill);
    }

    /// Records the need for a context length, and returns whether one of `limits` allows it.
    pub fn ask_for_context(&mut self, tokens: u32, limits: &[u32], now: Instant) -> bool {
        self.contexts.forget_older_than(CONTEXT_WINDOW, now);
        self.contexts.record(tokens, limits, now)
    }

    /// Takes in the other gateways' heartbeats. This is called once a second, so each rate is added
    /// once. A rate, unlike a total, needs no care when a gateway restarts or is read twice.
    pub fn apply_peer_heartbeats(&mut self, heartbeats: &[&EndpointHeartbeat]) {
        self.contexts_at_peers.clear();
        for heartbeat in heartbeats {
            self.spills.add(heartbeat.spills_per_second);
            let contexts = heartbeat.asked_contexts.iter().take(MAX_CONTEXTS_PER_PEER);
            self.contexts_at_peers.extend(contexts);
        }
    }

    pub fn add_to_snapshot(&mut self, snapshot: &mut PoolSnapshot, now: Instant) {
        snapshot.traffic.spills = self.spills;
        snapshot.asked_contexts = self.asked_contexts(now);
        snapshot.asked_contexts.extend(&self.contexts_at_peers);
    }

    /// Lists the context lengths that were asked for at this gateway in the last seconds.
    pub fn asked_contexts(&mut self, now: Instant) -> Vec<u32> {
        self.contexts.forget_older_than(CONTEXT_WINDOW, now);
        self.contexts.lengths()
    }

    /// Returns this gateway's spills a second since the last call, rounded up.
    pub fn take_spill_rate(&mut self, now: Instant) -> Spills {
        // Heartbeats pause while the database is down, and what has piled up is not one burst.
        let previous = self.last_heartbeat_at.replace(now).unwrap_or(now);
        let seconds = now.saturating_duration_since(previous).as_secs().max(1);
        let spills = std::mem::take(&mut self.unpublished_spills);
        Spills {
            requests: spills.requests.div_ceil(seconds),
            prompt_tokens: spills.prompt_tokens.div_ceil(seconds),
            output_tokens: spills.output_tokens.div_ceil(seconds),
        }
    }
}

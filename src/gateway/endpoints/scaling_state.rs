//! What an endpoint exchanges with its scaler, which decides which workers to start and stop.
//!
//! Of several gateways only one, the leader, runs the scalers, and the others are followers. Each
//! publishes a heartbeat once a second. A launch is one worker that a scaler has ordered.
//!
//! The scaler needs the demand that the pool cannot see: callers who were told to retry, requests
//! that wait at other gateways, and those that went to a fallback or are too long for every worker.
//! In return it says when a worker will be ready, and what to show in the status. A follower gets
//! those answers from the leader's heartbeats.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::unserved_demand::UnservedDemand;
use crate::{
    protocol::{
        cluster::{EndpointHeartbeat, LeaderStatus, Spills},
        ids::TicketId,
        scaling::{LaunchStatus, ScalingStatus},
        status::WorkerStatus,
    },
    scaling::{PoolSnapshot, Scaler},
};

/// The most refused requests that are remembered, which bounds the memory that a flood can take.
const MAX_EXPECTED_RETRIES: usize = 10_000;
/// Heartbeats mention a request for this long, so that a leader that reads late does not miss it.
const RECENT_REQUEST_WINDOW: Duration = Duration::from_secs(3);
/// About how long a request at a follower takes to make the leader start a worker: one heartbeat
/// to publish it, and one for the leader to read it.
const LEADER_DELAY: Duration = Duration::from_secs(2);

/// One endpoint's connection to its scaler.
#[derive(Default)]
pub struct ScalingState(Mutex<State>);

#[derive(Default)]
struct State {
    /// The endpoint's scaler, while it runs in this gateway.
    local_scaler: Option<Arc<Mutex<Scaler>>>,
    /// What the leader last published about its scaler, if another gateway leads.
    leader_status: Option<LeaderStatus>,
    /// The refused requests whose callers count as waiting, each with the time at which that ends.
    /// Each call has a new ticket id, so a caller who is refused twice can count twice.
    expected_retries: HashMap<TicketId, Instant>,
    /// The pool's count of requests at the last heartbeat.
    request_count: u64,
    /// When a heartbeat last found that `request_count` had risen.
    last_request_at: Option<Instant>,
    /// How many requests wait at the other gateways.
    waiting_at_peers: u32,
    /// How many requests wait in the processes that have handed over to this one.
    waiting_at_predecessors: u32,
    /// How many readings of the other gateways' heartbeats have shown a recent request. It is added
    /// to the count of requests that the scaler gets, whose rise shows that the endpoint is not
    /// idle.
    peer_activity: u64,
    unserved: UnservedDemand,
}

impl ScalingState {
    /// Sets or clears the scaler that runs in this gateway.
    pub fn set_local_scaler(&self, scaler: Option<Arc<Mutex<Scaler>>>) {
        self.0.lock().local_scaler = scaler;
    }

    /// Tells a caller who has found no ready worker when to retry, if a worker is on its way.
    pub fn ready_in(&self) -> Option<Duration> {
        let state = self.0.lock();
        if let Some(scaler) = &state.local_scaler {
            return scaler.lock().ready_in();
        }
        let leader = state.leader_status.as_ref()?;
        if leader.ready_in.is_none() && leader.scaling.wanted == 0 {
            // The pool is scaled to zero, and the leader has yet to hear of this request.
            return Some(LEADER_DELAY);
        }
        leader.ready_in
    }

    /// Counts a request that has gone to a fallback because the pool could not start it. The sizes
    /// are the client's claims, and 0 means unknown.
    pub fn record_spill(&self, prompt_tokens: u32, output_limit: u32, now: Instant) {
        let mut state = self.0.lock();
        state.last_request_at = Some(now);
        let spill = Spills::one(prompt_tokens, output_limit);
        state.unserved.record_spill(spill);
    }

    /// Asks for a worker with a context of at least `tokens`, which no running worker has. Returns
    /// whether the scaler has a kind of worker that may be large enough, and `false` if no gateway
    /// is known to run a scaler.
    pub fn ask_for_context(&self, tokens: u32, now: Instant) -> bool {
        let mut state = self.0.lock();
        let limits = match (&state.local_scaler, &state.leader_status) {
            (Some(scaler), _) => scaler.lock().context_limits(),
            (None, Some(leader)) => leader.context_limits.clone(),
            (None, None) => return false,
        };
        state.unserved.ask_for_context(tokens, &limits, now)
    }

    /// Takes in what each of the other gateways has published about this endpoint.
    pub fn apply_peer_heartbeats(&self, heartbeats: &[&EndpointHeartbeat]) {
        let mut state = self.0.lock();
        state.waiting_at_peers = heartbeats
            .iter()
            .fold(0, |sum, heartbeat| sum.saturating_add(heartbeat.waiting));
        if heartbeats
            .iter()
            .any(|heartbeat| heartbeat.had_recent_request)
        {
            state.peer_activity += 1;
        }
        state.unserved.apply_peer_heartbeats(heartbeats);
        state.leader_status = heartbeats
            .iter()
            .find_map(|heartbeat| heartbeat.leader_status.clone());
    }

    /// Returns how many requests wait in the processes that have handed over to this one.
    pub fn waiting_at_predecessors(&self) -> u32 {
        self.0.lock().waiting_at_predecessors
    }

    pub fn set_waiting_at_predecessors(&self, requests: u32) {
        self.0.lock().waiting_at_predecessors = requests;
    }

    /// Counts the caller of a refused request as waiting until the given time, unless
    /// [`MAX_EXPECTED_RETRIES`] others are counted already. A time that has passed cancels the
    /// count for this ticket.
    pub(super) fn expect_retry(&self, ticket: TicketId, until: Instant) {
        let expected = &mut self.0.lock().expected_retries;
        if expected.len() < MAX_EXPECTED_RETRIES || expected.contains_key(&ticket) {
            expected.insert(ticket, until);
        }
    }

    /// Adds the demand that the pool cannot see to its own figures.
    pub(super) fn add_outside_demand(&self, snapshot: &mut PoolSnapshot, now: Instant) {
        let mut state = self.0.lock();
        snapshot.waiting = snapshot
            .waiting
            .saturating_add(state.count_expected_retries(now))
            .saturating_add(state.waiting_at_predecessors)
            .saturating_add(state.waiting_at_peers);
        snapshot.traffic.requests += state.peer_activity;
        state.unserved.add_to_snapshot(snapshot, now);
    }

    /// Describes the scaler for the admin API, or returns `None` if no gateway is known to run one.
    /// `workers` are those in this gateway's pool.
    pub(super) fn status(&self, workers: &[WorkerStatus], now: Instant) -> Option<ScalingStatus> {
        let state = self.0.lock();
        if let Some(scaler) = &state.local_scaler {
            return Some(scaler.lock().status(now));
        }
        // The leader's heartbeat leaves out the ready launches, since each gateway has their
        // workers in its own pool.
        let mut status = state.leader_status.as_ref()?.scaling.clone();
        // The search below relies on `Scaler::status`, which lists the launches in the order of
        // their ids.
        let mut ready = Vec::new();
        for worker in workers {
            if let Some(id) = &worker.launch
                && status
                    .launches
                    .binary_search_by(|listed| listed.id.cmp(id))
                    .is_err()
            {
                ready.push(LaunchStatus::ready(id, worker.price));
            }
        }
        status.launches.extend(ready);
        Some(status)
    }

    /// Makes the endpoint's part of a heartbeat, from the pool's queue depth and request count.
    pub(super) fn heartbeat(
        &self,
        queued: usize,
        request_count: u64,
        now: Instant,
    ) -> EndpointHeartbeat {
        let mut state = self.0.lock();
        if request_count != state.request_count {
            state.request_count = request_count;
            state.last_request_at = Some(now);
        }
        EndpointHeartbeat {
            waiting: queued as u32
                + state.count_expected_retries(now)
                + state.waiting_at_predecessors,
            had_recent_request: state
                .last_request_at
                .is_some_and(|at| now - at < RECENT_REQUEST_WINDOW),
            spills_per_second: state.unserved.take_spill_rate(now),
            asked_contexts: state.unserved.asked_contexts(now),
            leader_status: state
                .local_scaler
                .as_ref()
                .map(|scaler| scaler.lock().leader_status(now)),
        }
    }
}

impl State {
    /// Forgets the callers whose time is up, and counts the rest.
    fn count_expected_retries(&mut self, now: Instant) -> u32 {
        self.expected_retries.retain(|_, until| now < *until);
        self.expected_retries.len() as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::{Group, ProviderConfig, ScalingConfig},
        routing::Pool,
    };

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_refused_caller_counts_as_waiting_until_its_time_is_up() {
        let state = ScalingState::default();
        let now = Instant::now();
        state.expect_retry(TicketId(1), now + SECOND);
        assert_eq!(state.heartbeat(2, 0, now).waiting, 3);
        assert_eq!(state.heartbeat(2, 0, now + SECOND).waiting, 2);
    }

    fn snapshot_at(state: &ScalingState, now: Instant) -> PoolSnapshot {
        let mut snapshot = Pool::<()>::new(Default::default()).snapshot();
        state.add_outside_demand(&mut snapshot, now);
        snapshot
    }

    #[test]
    fn spills_at_every_gateway_add_up_at_the_leader() {
        let follower = ScalingState::default();
        let leader = ScalingState::default();
        let now = Instant::now();
        leader.record_spill(100, 10, now);
        follower.record_spill(200, u32::MAX, now);
        for second in 0..3 {
            leader.apply_peer_heartbeats(&[&follower.heartbeat(0, 0, now + second * SECOND)]);
        }
        let expected = Spills {
            requests: 2,
            prompt_tokens: 300,
            output_tokens: 10 + (1 << 20),
        };
        assert_eq!(snapshot_at(&leader, now).traffic.spills, expected);

        // The spills of ten seconds without a heartbeat are not published as those of one.
        for _ in 0..50 {
            follower.record_spill(1, 1, now);
        }
        let late = follower.heartbeat(0, 0, now + 12 * SECOND);
        assert_eq!(late.spills_per_second.requests, 5);
    }

    #[test]
    fn a_follower_asks_the_leader_for_a_context_that_a_group_has() {
        let now = Instant::now();
        let group = Group {
            max_model_len: Some(32768),
            ..Group::new("large".into(), ProviderConfig::Process, 1)
        };
        let settings = ScalingConfig {
            groups: vec![group],
            ..ScalingConfig::default()
        };
        let leader = ScalingState::default();
        let scaler = Scaler::new(settings, &[0], 0, 0, now);
        leader.set_local_scaler(Some(Arc::new(Mutex::new(scaler))));
        let follower = ScalingState::default();
        assert!(!follower.ask_for_context(9000, now));

        follower.apply_peer_heartbeats(&[&leader.heartbeat(0, 0, now)]);
        assert!(follower.ask_for_context(9000, now));
        assert!(!follower.ask_for_context(32769, now));
        assert!(leader.ask_for_context(32768, now));
        leader.apply_peer_heartbeats(&[&follower.heartbeat(0, 0, now)]);
        assert_eq!(snapshot_at(&leader, now).asked_contexts, [32768, 9000]);

        let later = now + 3 * SECOND;
        leader.apply_peer_heartbeats(&[&follower.heartbeat(0, 0, later)]);
        assert!(snapshot_at(&leader, later).asked_contexts.is_empty());
    }

    #[test]
    fn a_heartbeat_without_the_newer_fields_is_read() {
        let json = r#"{"waiting": 3, "was_asked": true, "word": {"ready_in": null, "scaling": {
            "wanted": 0, "reason": "", "load": 0, "capacity": 0, "waiting": 0, "price_per_hour": 0,
            "max_price_per_hour": null, "groups": [], "launches": [], "decisions": []}}}"#;
        let state = ScalingState::default();
        state.apply_peer_heartbeats(&[&serde_json::from_str(json).unwrap()]);
        let now = Instant::now();
        assert_eq!(snapshot_at(&state, now).waiting, 3);
        assert!(!state.ask_for_context(1, now));
    }

    #[test]
    fn a_request_at_a_follower_is_demand_at_the_leader() {
        let follower = ScalingState::default();
        let leader = ScalingState::default();
        let now = Instant::now();
        leader.apply_peer_heartbeats(&[&follower.heartbeat(4, 1, now)]);

        let mut snapshot = Pool::<()>::new(Default::default()).snapshot();
        leader.add_outside_demand(&mut snapshot, now);
        assert_eq!((snapshot.waiting, snapshot.traffic.requests), (4, 1));

        assert!(follower.heartbeat(0, 1, now + SECOND).had_recent_request);
        assert!(
            !follower
                .heartbeat(0, 1, now + RECENT_REQUEST_WINDOW)
                .had_recent_request
        );
    }
}

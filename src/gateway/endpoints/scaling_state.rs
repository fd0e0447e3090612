//! What an endpoint exchanges with its scaler, which decides which workers to start and stop.
//!
//! Of several gateways only one, the leader, runs the scalers, and the others are followers. Each
//! publishes a heartbeat once a second. A launch is one worker that a scaler has ordered.
//!
//! The scaler needs the demand that the pool cannot see: callers who were told to retry, and
//! requests that wait at other gateways. In return it says when a worker will be ready, and what to
//! show in the status. A follower gets those answers from the leader's heartbeats.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    protocol::{
        cluster::{EndpointHeartbeat, LeaderStatus},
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

    /// Adds the expected retries and the other gateways' demand to the pool's own figures.
    pub(super) fn add_outside_demand(&self, snapshot: &mut PoolSnapshot, now: Instant) {
        let mut state = self.0.lock();
        snapshot.waiting = snapshot
            .waiting
            .saturating_add(state.count_expected_retries(now))
            .saturating_add(state.waiting_at_predecessors)
            .saturating_add(state.waiting_at_peers);
        snapshot.traffic.requests += state.peer_activity;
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
    use crate::routing::Pool;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_refused_caller_counts_as_waiting_until_its_time_is_up() {
        let state = ScalingState::default();
        let now = Instant::now();
        state.expect_retry(TicketId(1), now + SECOND);
        assert_eq!(state.heartbeat(2, 0, now).waiting, 3);
        assert_eq!(state.heartbeat(2, 0, now + SECOND).waiting, 2);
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

//! Leader election: decides which gateways are alive, and when the leader may be replaced.
//!
//! Of the gateways that share a store (their database), only one (the leader) may start and stop
//! workers, or workers would be started twice. The leader holds a lease in the store. The gateways'
//! clocks need not agree, so the lease has no expiry time. It has a counter, which the leader
//! raises every second, and each gateway measures on its own monotonic clock how long that counter
//! has stood still.
//!
//! The leader acts for 6 s from when it *sent* its last successful renewal. A follower may take the
//! lease 8 s after it first *read* the present counter. A read always comes after the send, so
//! their terms never overlap, however long either process is paused. A lease that has no holder, or
//! that a restarted gateway finds in its own name, may be taken at once.
//!
//! For example, the leader sends a renewal at 10.0 s and then freezes. Its term ends at 16.0 s. A
//! follower reads that renewal at 10.7 s, so it may take over from 18.7 s. If the leader wakes
//! later, its own clock tells it that its term is over.
//!
//! Each gateway's heartbeat is a counter too, and is judged in the same way. The times trade a
//! quick takeover against riding out a slow store.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

/// How long a leader may act after it has sent a successful renewal.
pub const LEASE_TERM: Duration = Duration::from_secs(6);
/// How long a lease must stand still before a follower may take it. This is 2 s longer than the
/// leader's term, which leaves a margin for clocks that run at different rates.
const TAKEOVER_AFTER: Duration = Duration::from_secs(8);
/// A gateway whose heartbeat has stood still for this long has missed about five in a row.
const SILENT_AFTER: Duration = Duration::from_secs(5);
/// A gateway whose heartbeat has stood still for this long is not expected back.
const GONE_AFTER: Duration = Duration::from_secs(60);

/// The leadership lease, as it is in the store.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lease {
    /// The id of the gateway that holds the lease, or empty if none does.
    pub holder: String,
    /// Goes up when the lease is taken or released. It fences off the writes of an earlier leader.
    pub epoch: i64,
    /// Goes up each time that the holder renews the lease.
    pub renewals: i64,
}

/// Whether a gateway is alive, judged by its heartbeat counter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GatewayLiveness {
    /// The counter was first read under 5 s ago and has not moved yet, so the gateway may be long
    /// dead.
    Unknown,
    /// The counter has moved within the last 5 s.
    Alive,
    /// The counter has stood still for 5 s or more.
    Silent,
    /// The counter has stood still for a minute, and the gateway can be removed from the store.
    Gone,
}

/// What this gateway has seen of one gateway's heartbeat counter.
#[derive(Debug, Clone, Copy)]
struct SeenHeartbeat {
    counter: i64,
    unchanged_since: Instant,
    has_ever_changed: bool,
}

impl SeenHeartbeat {
    fn liveness(&self, now: Instant) -> GatewayLiveness {
        let unchanged_for = now - self.unchanged_since;
        if unchanged_for >= GONE_AFTER {
            GatewayLiveness::Gone
        } else if unchanged_for >= SILENT_AFTER {
            GatewayLiveness::Silent
        } else if self.has_ever_changed {
            GatewayLiveness::Alive
        } else {
            GatewayLiveness::Unknown
        }
    }
}

/// What one gateway remembers of the lease and the heartbeats that it has read.
#[derive(Debug, Default)]
pub struct Election {
    /// The lease as it was last read, and when it was first read with that content.
    seen_lease: Option<(Lease, Instant)>,
    /// The heartbeats as they were last read, by gateway id.
    seen_heartbeats: HashMap<Arc<str>, SeenHeartbeat>,
}

impl Election {
    /// Takes in the lease as just read, and returns whether this gateway may try to take it. `now`
    /// must be from after the read.
    pub fn may_take_lease(&mut self, lease: &Lease, own_id: &str, now: Instant) -> bool {
        // At the first read, a lease in this gateway's own name was left by its dead process.
        let is_from_previous_run = self.seen_lease.is_none() && lease.holder == own_id;
        let unchanged_since = match &self.seen_lease {
            Some((seen, since)) if seen == lease => *since,
            _ => now,
        };
        self.seen_lease = Some((lease.clone(), unchanged_since));
        lease.holder.is_empty() || is_from_previous_run || now - unchanged_since >= TAKEOVER_AFTER
    }

    /// Takes in every gateway's id and heartbeat counter, and returns each one's liveness in the
    /// same order.
    pub fn observe_heartbeats<'a>(
        &mut self,
        heartbeats: impl Iterator<Item = (&'a Arc<str>, i64)>,
        now: Instant,
    ) -> Vec<GatewayLiveness> {
        let previous = std::mem::take(&mut self.seen_heartbeats);
        let mut liveness = Vec::new();
        for (gateway, counter) in heartbeats {
            let seen = match previous.get(gateway) {
                Some(seen) if seen.counter == counter => *seen,
                earlier => SeenHeartbeat {
                    counter,
                    unchanged_since: now,
                    has_ever_changed: earlier.is_some(),
                },
            };
            self.seen_heartbeats.insert(gateway.clone(), seen);
            liveness.push(seen.liveness(now));
        }
        liveness
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_gateway_is_alive_only_while_its_heartbeat_moves() {
        let mut election = Election::default();
        let start = Instant::now();
        let id = Arc::from("a");
        for (second, counter, expected) in [
            (0, 7, GatewayLiveness::Unknown),
            (1, 8, GatewayLiveness::Alive),
            (5, 8, GatewayLiveness::Alive),
            (6, 8, GatewayLiveness::Silent),
            (61, 8, GatewayLiveness::Gone),
            (62, 9, GatewayLiveness::Alive),
        ] {
            let now = start + Duration::from_secs(second);
            let liveness = election.observe_heartbeats([(&id, counter)].into_iter(), now);
            assert_eq!(liveness, [expected], "at {second} s");
        }
    }

    /// A gateway that competes for the lease.
    #[derive(Default)]
    struct Candidate {
        election: Election,
        /// The epoch under which the gateway believes that it leads, and when its term ends.
        term: Option<(i64, Instant)>,
    }

    impl Candidate {
        /// Renews the lease or tries to take it, in a call to the store from `sent_at` to `now`.
        fn take_turn(&mut self, id: String, lease: &mut Lease, sent_at: Instant, now: Instant) {
            let held_epoch = self.term.take().map(|(epoch, _)| epoch);
            if held_epoch == Some(lease.epoch) {
                lease.renewals += 1;
                self.term = Some((lease.epoch, sent_at + LEASE_TERM));
            } else if self.election.may_take_lease(lease, &id, now) {
                lease.holder = id;
                lease.epoch += 1;
                self.term = Some((lease.epoch, now + LEASE_TERM));
            }
        }

        fn may_act(&self, now: Instant) -> bool {
            self.term.is_some_and(|(_, ends_at)| now < ends_at)
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn two_gateways_never_act_at_once_however_they_pause(
            turns in prop::collection::vec((0..3usize, 0..5000u64, 0..4000u64), 0..80),
        ) {
            let mut lease = Lease { holder: String::new(), epoch: 0, renewals: 0 };
            let mut now = Instant::now();
            let mut gateways: [Candidate; 3] = Default::default();
            for (index, pause_ms, latency_ms) in turns {
                let sent_at = now + Duration::from_millis(pause_ms);
                now = sent_at + Duration::from_millis(latency_ms);
                gateways[index].take_turn(index.to_string(), &mut lease, sent_at, now);
                let acting = gateways.iter().filter(|gateway| gateway.may_act(now)).count();
                prop_assert!(acting <= 1);
            }
        }
    }
}

//! This gateway among the others that share its store (the database), and its right to launch
//! workers, that is, to start and stop them.
//!
//! Every gateway routes, but at most one starts and stops workers. With PostgreSQL (a shared store)
//! that is the leader, which holds a lease in the store: a claim that runs out unless it is
//! renewed, as each heartbeat does. With SQLite it is the gateway that has locked the store's
//! `.lock` file, and any other gateway with groups (kinds of worker to start) refuses to start.

mod heartbeat;

use std::{
    io,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};

pub use self::heartbeat::Heartbeats;
use crate::{
    protocol::{
        base_url::BaseUrl,
        status::{PeerStatus, Role},
    },
    store::Store,
};

/// A gateway that has just been killed may hold the lock on the store's file for a moment more, so
/// taking the lock is tried this many times, this far apart.
const LOCK_ATTEMPTS: u32 = 20;
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Returns whether a gateway may launch workers, now or once it is elected. With SQLite this takes
/// the lock on the store's file, and waits up to a second for it.
pub async fn wait_for_right_to_launch(store: &Store) -> io::Result<bool> {
    for _ in 0..LOCK_ATTEMPTS {
        if store.is_shared() || store.try_lock_scaling()? {
            return Ok(true);
        }
        sleep(LOCK_RETRY_INTERVAL).await;
    }
    Ok(false)
}

/// What this gateway knows of the other gateways and of its own role.
pub struct Cluster {
    is_store_shared: bool,
    /// The right to launch workers, or `None` if this gateway does not have it.
    leadership: watch::Sender<Option<Leadership>>,
    /// The other live gateways as they were last read, so that an outage of the store removes none.
    peers: Mutex<Vec<Peer>>,
}

/// The right to start and stop workers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Leadership {
    /// This gateway has locked a store that is not shared, and keeps the lock until it exits or hands
    /// over.
    FileLock,
    /// This gateway has taken the lease in a shared store.
    Lease {
        /// A number that rises with each new leader. An earlier leader cannot change the store's
        /// records of launched workers.
        epoch: i64,
        /// When the lease runs out unless it is renewed.
        until: Instant,
    },
}

/// Another live gateway.
struct Peer {
    status: PeerStatus,
    /// Whether the peer would take over the launched workers: its config has groups, and it is not
    /// stopping.
    is_standby: bool,
}

impl Leadership {
    /// Returns the lease's epoch, or `None` for a file lock.
    pub fn epoch(self) -> Option<i64> {
        match self {
            Self::FileLock => None,
            Self::Lease { epoch, .. } => Some(epoch),
        }
    }

    /// Tells whether the right holds at `now`. A lease that has run out may still be renewed, if no
    /// other gateway has taken it.
    pub fn is_valid_at(self, now: Instant) -> bool {
        match self {
            Self::FileLock => true,
            Self::Lease { until, .. } => now < until,
        }
    }
}

impl Cluster {
    pub fn new(is_store_shared: bool) -> Self {
        Self {
            is_store_shared,
            leadership: watch::Sender::new(None),
            peers: Mutex::default(),
        }
    }

    /// Returns this gateway's right to launch workers, which may have run out.
    pub fn leadership(&self) -> Option<Leadership> {
        *self.leadership.borrow()
    }

    /// Returns a receiver that is woken when the leadership is gained, renewed or lost.
    pub fn subscribe(&self) -> watch::Receiver<Option<Leadership>> {
        self.leadership.subscribe()
    }

    /// Tells whether this gateway may launch workers, now or once it is elected.
    ///
    /// If the store is not shared, this tries to lock its file, and the answer is whether that
    /// worked. The lock gives leadership only after [`Self::lead_by_file_lock`].
    pub fn claim_right_to_launch(&self, store: &Store) -> io::Result<bool> {
        Ok(self.is_store_shared || store.try_lock_scaling()?)
    }

    /// Makes this gateway the one that launches workers, after it has locked the store's file. With
    /// a shared store this does nothing, since the lease decides there.
    ///
    /// Call this only once the config that the lock was taken for is in place. Under an older
    /// config without groups, the autoscaler would stop every worker on record.
    pub fn lead_by_file_lock(&self) {
        if !self.is_store_shared {
            self.leadership.send_replace(Some(Leadership::FileLock));
        }
    }

    /// Takes back the lock on the store's file, which was released for a successor that has failed.
    pub async fn lock_again(&self, store: &Store) {
        if !wait_for_right_to_launch(store).await.unwrap_or(false) {
            self.leadership.send_replace(None);
            tracing::error!(
                "another usher has locked the state, so this one starts and stops no workers; end \
                 that one, and reload this one"
            );
        }
    }

    /// Returns this gateway's role at `now`, for the status.
    pub fn role(&self, now: Instant) -> Role {
        if !self.is_store_shared {
            Role::Alone
        } else if self
            .leadership()
            .is_some_and(|leadership| leadership.is_valid_at(now))
        {
            Role::Leader
        } else {
            Role::Follower
        }
    }

    /// Lists the other live gateways.
    pub fn peers(&self) -> Vec<PeerStatus> {
        self.peers
            .lock()
            .iter()
            .map(|peer| peer.status.clone())
            .collect()
    }

    pub fn peer_count(&self) -> usize {
        self.peers.lock().len()
    }

    /// Lists the URLs at which workers reach the other gateways.
    pub fn peer_urls(&self) -> Vec<BaseUrl> {
        self.peers
            .lock()
            .iter()
            .filter_map(|peer| peer.status.url.clone())
            .collect()
    }

    /// Tells whether another gateway would take over the launched workers if this one stopped.
    pub fn has_standby(&self) -> bool {
        self.peers.lock().iter().any(|peer| peer.is_standby)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_leader_whose_lease_has_run_out_is_a_follower() {
        let now = Instant::now();
        let until = now + Duration::from_secs(1);
        assert_eq!(Cluster::new(false).role(now), Role::Alone);

        let cluster = Cluster::new(true);
        assert_eq!(cluster.role(now), Role::Follower);
        cluster
            .leadership
            .send_replace(Some(Leadership::Lease { epoch: 1, until }));
        assert_eq!(cluster.role(now), Role::Leader);
        assert_eq!(cluster.role(until), Role::Follower);
    }
}

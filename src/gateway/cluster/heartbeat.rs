//! The task that keeps a gateway in touch with the others, through the store (the database) that
//! they share.
//!
//! Once a second it reads the other gateways' heartbeats, takes or renews the lease if it can, and
//! publishes its own heartbeat. The holder of the lease is the leader, which alone starts and stops
//! workers, and the others are followers. Each new leader gets a higher number, its epoch. The
//! rules for who is alive and when the lease may be taken are in `scaling::election`.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;

use super::{Cluster, Leadership, Peer};
use crate::{
    gateway::{
        endpoints::Endpoints,
        store_errors::StoreErrors,
        ticks::every,
        workers::{LaunchTokens, SidecarConfigs},
    },
    protocol::{
        base_url::BaseUrl,
        cluster::Heartbeat,
        status::{PeerStatus, Role, WorkerState},
    },
    scaling::{Election, GatewayLiveness, LEASE_TERM},
    store::{HeartbeatRow, Store, TrackedTable},
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A store that fails this gateway probably fails the others too. Their heartbeats then stand
/// still, and they look dead though they are not. So for this long after a failure, the list of
/// live gateways is left as it was, which gives them a few heartbeats to show that they are alive.
const OUTAGE_GRACE: Duration = Duration::from_secs(4);

/// The components that the heartbeat task reads and updates.
pub struct Heartbeats {
    pub gateway_id: Arc<str>,
    /// Where workers reach this gateway, if that is known.
    pub own_url: Option<BaseUrl>,
    pub cluster: Arc<Cluster>,
    pub endpoints: Arc<Endpoints>,
    /// The join tokens of the launches, which are the workers that the leader has ordered.
    pub launch_tokens: Arc<LaunchTokens>,
    pub sidecar_configs: Arc<SidecarConfigs>,
    pub store: Store,
    pub store_errors: Arc<StoreErrors>,
}

/// What the task remembers from one heartbeat to the next.
#[derive(Default)]
struct TaskState {
    election: Election,
    /// Revision of the store's launch records, one for each worker that the leader has ordered,
    /// when a follower last loaded them.
    launches_revision: Option<i64>,
    /// When a heartbeat last failed.
    failed_at: Option<Instant>,
}

impl Heartbeats {
    /// Sends heartbeats for as long as `work` runs, and then gives up the lease and signs off.
    ///
    /// Once `stop` is cancelled, the heartbeats say that this gateway is stopping. If `pause` is
    /// cancelled, the lease and the heartbeat stay, for a successor with the same id. If the store
    /// is not shared, this only runs `work`.
    pub async fn run_during(
        &self,
        work: impl Future<Output = ()>,
        stop: &CancellationToken,
        pause: &CancellationToken,
    ) {
        if !self.store.is_shared() {
            return work.await;
        }
        tokio::select! {
            () = work => {}
            () = self.keep_beating(stop) => {}
        }
        if pause.is_cancelled() {
            return;
        }
        // If these writes fail, the other gateways notice this one's silence a few seconds later.
        let epoch = self
            .cluster
            .leadership
            .send_replace(None)
            .and_then(Leadership::epoch);
        let release_lease = async {
            if let Some(epoch) = epoch {
                let _ = self.store.release_lease(epoch).await;
            }
        };
        let _ = tokio::join!(release_lease, self.store.remove_heartbeat(&self.gateway_id));
    }

    async fn keep_beating(&self, stop: &CancellationToken) {
        let mut ticks = every(HEARTBEAT_INTERVAL);
        let mut state = TaskState::default();
        loop {
            ticks.tick().await;
            let result = self.beat(&mut state, stop).await;
            if result.is_err() {
                state.failed_at = Some(Instant::now());
            }
            self.store_errors
                .record("update its heartbeat in the state", result);
        }
    }

    async fn beat(&self, state: &mut TaskState, stop: &CancellationToken) -> anyhow::Result<()> {
        // Reading comes first, because a database that is full still allows it.
        let rows = self.store.heartbeats().await?;
        let counters = rows.iter().map(|row| (&row.gateway, row.beat));
        let liveness = state.election.observe_heartbeats(counters, Instant::now());
        let others = || {
            let all = rows.iter().zip(&liveness);
            all.filter(|(row, _)| row.gateway != self.gateway_id)
        };

        if state
            .failed_at
            .is_none_or(|at| at.elapsed() >= OUTAGE_GRACE)
        {
            let alive = others().filter(|(_, liveness)| **liveness == GatewayLiveness::Alive);
            self.apply_peers(&alive.map(|(row, _)| row).collect::<Vec<_>>());
        }
        if self.cluster.leadership().is_none() {
            self.load_launch_tokens(&mut state.launches_revision)
                .await?;
        }

        // A gateway without groups (kinds of worker to start) takes the lease only to stop workers
        // that are left over. They are not left over if another gateway has groups.
        let has_groups = self.endpoints.snapshot().config.has_groups();
        let has_leftovers =
            !self.launch_tokens.is_empty() && !others().any(|(row, _)| row.heartbeat.has_groups);
        let wants_to_lead = (has_groups || has_leftovers) && !stop.is_cancelled();
        self.update_lease(&mut state.election, wants_to_lead)
            .await?;
        self.publish(has_groups, stop.is_cancelled()).await?;

        for (row, liveness) in others() {
            if *liveness == GatewayLiveness::Gone {
                self.store.remove_heartbeat(&row.gateway).await?;
            }
        }
        Ok(())
    }

    /// Passes the heartbeats of the other live gateways to the components that need them.
    fn apply_peers(&self, peers: &[&HeartbeatRow]) {
        for (name, endpoint) in &self.endpoints.snapshot().endpoints {
            let heartbeats: Vec<_> = peers
                .iter()
                .filter_map(|peer| peer.heartbeat.endpoints.get(name))
                .collect();
            endpoint.scaling.apply_peer_heartbeats(&heartbeats);

            let leaders = heartbeats
                .iter()
                .filter_map(|heartbeat| heartbeat.leader_status.as_ref());
            for launch in leaders.flat_map(|leader| &leader.scaling.launches) {
                // The status shows a suspended launch as `Stopped`. Its worker is removed from this
                // gateway's pool, and its token stays good for a resume.
                if launch.state == WorkerState::Stopped {
                    self.launch_tokens
                        .remove_spare_worker_if_silent(endpoint, &launch.id);
                }
            }
        }
        let peers = peers.iter().map(|row| Peer {
            status: PeerStatus {
                id: row.gateway.clone(),
                url: row.heartbeat.url.clone(),
                is_leader: row.heartbeat.is_leader,
            },
            is_standby: row.heartbeat.has_groups && !row.heartbeat.is_stopping,
        });
        *self.cluster.peers.lock() = peers.collect();
        self.sidecar_configs.set_peer_urls(self.cluster.peer_urls());
    }

    /// Loads the leader's launch records if they have changed, so that its workers can join here.
    async fn load_launch_tokens(&self, loaded_revision: &mut Option<i64>) -> anyhow::Result<()> {
        let revision = Some(self.store.revision(TrackedTable::Launches).await?);
        if revision != *loaded_revision {
            self.launch_tokens
                .replace_all(&self.store.launches().await?);
            *loaded_revision = revision;
        }
        Ok(())
    }

    /// Renews the lease if this gateway has it, and otherwise tries to take it if it wants to lead.
    async fn update_lease(
        &self,
        election: &mut Election,
        wants_to_lead: bool,
    ) -> anyhow::Result<()> {
        let old_epoch = self.cluster.leadership().and_then(Leadership::epoch);
        // The lease counts from before the write, so a slow write cannot make it seem longer.
        let until = Instant::now() + LEASE_TERM;
        let new_epoch = match old_epoch {
            Some(epoch) => self.store.renew_lease(epoch).await?.then_some(epoch),
            None if wants_to_lead => self.try_take_lease(election).await?,
            None => None,
        };
        let leadership = new_epoch.map(|epoch| Leadership::Lease { epoch, until });
        self.cluster.leadership.send_replace(leadership);
        match (old_epoch, new_epoch) {
            (None, Some(epoch)) => {
                tracing::info!(
                    epoch,
                    "this gateway now leads: it starts and stops the workers"
                );
            }
            (Some(_), None) => {
                tracing::warn!("another gateway has taken over the scaling; this one only routes");
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns the new epoch if this gateway has won the lease.
    async fn try_take_lease(&self, election: &mut Election) -> anyhow::Result<Option<i64>> {
        let lease = self.store.lease().await?;
        if !election.may_take_lease(&lease, &self.gateway_id, Instant::now()) {
            return Ok(None);
        }
        self.store.take_lease(&lease, &self.gateway_id).await
    }

    async fn publish(&self, has_groups: bool, is_stopping: bool) -> anyhow::Result<()> {
        let snapshot = self.endpoints.snapshot();
        let endpoints = snapshot.endpoints.iter();
        let heartbeat = Heartbeat {
            url: self.own_url.clone(),
            has_groups,
            is_leader: self.cluster.role(Instant::now()) == Role::Leader,
            is_stopping,
            endpoints: endpoints
                .map(|(name, endpoint)| (name.clone(), endpoint.heartbeat()))
                .collect(),
        };
        self.store
            .publish_heartbeat(&self.gateway_id, &heartbeat)
            .await
    }
}

//! This gateway among those that share its state: publishes its demand, reads theirs, and holds the lease if it can.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Gateway, every};
use crate::{
    protocol::{
        base_url::BaseUrl,
        cluster::Heartbeat,
        status::{PeerStatus, Role, WorkerState},
    },
    scaling::{Election, Pulse, TENURE},
    store::{HeartbeatRow, Subject},
};

const BEAT: Duration = Duration::from_secs(1);
/// When the database fails this gateway it fails the others too, so for this long their silence says nothing.
const RECOVERY: Duration = Duration::from_secs(4);

pub struct Cluster {
    /// Where workers reach this gateway.
    pub url: Option<BaseUrl>,
    /// The state's mark.
    pub owner: String,
    mandate: Mutex<Option<Mandate>>,
    /// As last read, so that an outage of the database makes no worker forget a gateway.
    peers: Mutex<Vec<Peer>>,
}

/// The right to start and stop workers.
#[derive(Debug, Clone, Copy)]
pub enum Mandate {
    /// By the lock on a state that is not shared.
    Sole,
    Lease {
        epoch: i64,
        until: Instant,
    },
}

struct Peer {
    status: PeerStatus,
    could_lead: bool,
}

/// What one beat leaves to the next.
#[derive(Default)]
struct Memory {
    election: Election,
    launches: Option<i64>,
    failed_at: Option<Instant>,
}

impl Mandate {
    pub fn epoch(self) -> Option<i64> {
        match self {
            Self::Sole => None,
            Self::Lease { epoch, .. } => Some(epoch),
        }
    }

    /// A lease that has run out may yet be renewed, if nobody else has taken it.
    pub fn holds(self, now: Instant) -> bool {
        !matches!(self, Self::Lease { until, .. } if until <= now)
    }
}

impl Cluster {
    pub fn new(url: Option<BaseUrl>, owner: String) -> Self {
        Self {
            url,
            owner,
            mandate: Mutex::default(),
            peers: Mutex::default(),
        }
    }

    pub fn mandate(&self) -> Option<Mandate> {
        *self.mandate.lock()
    }

    pub fn peers(&self) -> Vec<PeerStatus> {
        self.peers
            .lock()
            .iter()
            .map(|peer| peer.status.clone())
            .collect()
    }

    pub fn peer_urls(&self) -> Vec<BaseUrl> {
        self.peers
            .lock()
            .iter()
            .filter_map(|peer| peer.status.url.clone())
            .collect()
    }

    /// Whether another gateway would look after the workers.
    pub fn has_heir(&self) -> bool {
        self.peers.lock().iter().any(|peer| peer.could_lead)
    }
}

impl Gateway {
    pub(super) fn role(&self) -> Role {
        match self.cluster.mandate() {
            _ if !self.store.is_shared() => Role::Alone,
            Some(mandate) if mandate.holds(Instant::now()) => Role::Leader,
            _ => Role::Follower,
        }
    }

    /// For a state that is not shared.
    pub(super) fn try_to_control(&self) -> std::io::Result<bool> {
        let has_it = self.store.try_to_control()?;
        *self.cluster.mandate.lock() = has_it.then_some(Mandate::Sole);
        Ok(has_it)
    }

    /// Takes part for as long as `work` lasts, and then makes way at once.
    pub(super) async fn in_cluster(&self, work: impl Future<Output = ()>) {
        if !self.store.is_shared() {
            return work.await;
        }
        let beating = async {
            let (mut beats, mut memory) = (every(BEAT), Memory::default());
            loop {
                beats.tick().await;
                let beaten = self
                    .beat(&mut memory)
                    .await
                    .inspect_err(|_| memory.failed_at = Some(Instant::now()));
                self.troubles.note("reach the other gateways", beaten);
            }
        };
        tokio::select! {
            () = work => {}
            () = beating => {}
        }
        // If these fail, the others notice a few seconds later.
        let epoch = self.cluster.mandate.lock().take().and_then(Mandate::epoch);
        let release = async { self.store.release_lease(epoch?).await.ok() };
        let _ = tokio::join!(release, self.store.forget_gateway(&self.id));
    }

    async fn beat(&self, memory: &mut Memory) -> anyhow::Result<()> {
        // Reading comes first, since a database that is full still allows it.
        let heartbeats = self.store.heartbeats().await?;
        let pulses = memory.election.pulses(
            heartbeats.iter().map(|it| (&it.gateway, it.beat)),
            Instant::now(),
        );
        let others = || {
            heartbeats
                .iter()
                .zip(&pulses)
                .filter(|(it, _)| it.gateway != self.id)
        };
        if memory.failed_at.is_none_or(|at| at.elapsed() >= RECOVERY) {
            self.hear_peers(
                &others()
                    .filter(|(_, pulse)| **pulse == Pulse::Alive)
                    .map(|(it, _)| it)
                    .collect::<Vec<_>>(),
            );
        }
        if self.cluster.mandate().is_none() {
            self.follow_launches(&mut memory.launches).await?;
        }

        let has_groups = self.directory().config.has_groups();
        // One that only routes must not take the others' workers for leftovers.
        let has_leftovers =
            !self.roll.lock().is_empty() && !others().any(|(it, _)| it.news.has_groups);
        self.keep_lease(
            &mut memory.election,
            (has_groups || has_leftovers) && !self.is_stopping(),
        )
        .await?;
        let endpoints = self
            .directory()
            .endpoints
            .iter()
            .map(|(name, it)| (name.clone(), it.news()))
            .collect();
        let (url, is_leader) = (self.cluster.url.clone(), self.role() == Role::Leader);
        self.store
            .publish(
                &self.id,
                &Heartbeat {
                    url,
                    has_groups,
                    is_leader,
                    is_stopping: self.is_stopping(),
                    endpoints,
                },
            )
            .await?;

        for (gone, _) in others().filter(|(_, pulse)| **pulse == Pulse::Gone) {
            self.store.forget_gateway(&gone.gateway).await?;
        }
        Ok(())
    }

    async fn keep_lease(&self, election: &mut Election, wants_it: bool) -> anyhow::Result<()> {
        let (held, until) = (
            self.cluster.mandate().and_then(Mandate::epoch),
            Instant::now() + TENURE,
        );
        let epoch = match held {
            Some(epoch) => self.store.renew_lease(epoch).await?.then_some(epoch),
            None if wants_it => match self.store.lease().await? {
                lease if election.may_take(&lease, &self.id, Instant::now()) => {
                    self.store.take_lease(&lease, &self.id).await?
                }
                _ => None,
            },
            None => None,
        };
        *self.cluster.mandate.lock() = epoch.map(|epoch| Mandate::Lease { epoch, until });
        match (held, epoch) {
            (None, Some(epoch)) => tracing::info!(
                epoch,
                "this gateway now leads: it starts and stops the workers"
            ),
            (Some(_), None) => {
                tracing::warn!("another gateway has taken over the scaling; this one only routes")
            }
            _ => {}
        }
        Ok(())
    }

    fn hear_peers(&self, alive: &[&HeartbeatRow]) {
        for (name, endpoint) in &self.directory().endpoints {
            let news: Vec<_> = alive
                .iter()
                .filter_map(|peer| peer.news.endpoints.get(name))
                .collect();
            endpoint.hear_news(&news);
            let launches = news
                .iter()
                .filter_map(|news| news.word.as_ref())
                .flat_map(|word| &word.scaling.launches);
            for spare in launches.filter(|launch| launch.state == WorkerState::Stopped) {
                self.dismiss_if_silent(endpoint, &spare.id);
            }
        }
        let peer = |HeartbeatRow { gateway, news, .. }: &&HeartbeatRow| Peer {
            status: PeerStatus {
                id: Arc::clone(gateway),
                url: news.url.clone(),
                is_leader: news.is_leader,
            },
            could_lead: news.has_groups && !news.is_stopping,
        };
        let urls_before = self.cluster.peer_urls();
        *self.cluster.peers.lock() = alive.iter().map(peer).collect();
        if self.cluster.peer_urls() != urls_before {
            self.brief_again();
        }
    }

    /// A follower learns from the state which launched workers may join.
    async fn follow_launches(&self, known: &mut Option<i64>) -> anyhow::Result<()> {
        let revision = Some(self.store.revision(Subject::Launches).await?);
        if revision != *known {
            self.set_roll(&self.store.intents().await?, None);
            *known = revision;
        }
        Ok(())
    }
}

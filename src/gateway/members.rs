//! The workers that a gateway knows, across its endpoints.

use std::{collections::HashMap, sync::Arc};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::endpoint::Endpoint;
use crate::{
    engine::{EngineDriver, TicketAuth},
    protocol::{
        base_url::BaseUrl,
        error::{ApiError, Cause},
        ids::WorkerId,
        jwks::KeySet,
        secret::{Digest, Secret},
    },
    routing::WorkerSpec,
};

pub struct Member {
    pub spec: WorkerSpec,
    pub endpoint: Arc<Endpoint>,
    /// Checks tickets, if clients come through this gateway.
    pub door: Option<TicketAuth>,
    /// That of the door's tickets. It is new with each door, whose memory of spent tickets is too.
    pub audience: Arc<str>,
    /// The keys that the door was last given.
    pub door_keys: Mutex<Arc<KeySet>>,
    pub link: Link,
    /// Cancelled when it leaves, which ends the task that watches it.
    pub gone: CancellationToken,
}

pub enum Link {
    Sidecar { claim: Digest, secret: Secret },
    Bare(Arc<EngineDriver>),
}

impl Member {
    pub fn relay(&self) -> Option<&Arc<EngineDriver>> {
        match &self.link {
            Link::Bare(relay) => Some(relay),
            Link::Sidecar { .. } => None,
        }
    }

    pub fn is_silent(&self) -> bool {
        let silence = self
            .endpoint
            .read_pool(|pool, now| pool.silence(&self.spec.id, now));
        silence >= Some(self.endpoint.settings().scheduling.report_timeout)
    }

    pub fn door_trusting(&self, keys: Arc<KeySet>) -> Option<&TicketAuth> {
        let (door, mut given) = (self.door.as_ref()?, self.door_keys.lock());
        if !Arc::ptr_eq(&given, &keys) {
            door.verifier.trust(&keys);
            *given = keys;
        }
        Some(door)
    }
}

#[derive(Default)]
pub struct Members {
    by_id: DashMap<WorkerId, Arc<Member>>,
    /// The sidecar that last proved itself at each URL. Joining and leaving hold this lock, which keeps `by_id` and
    /// the pools in step.
    by_url: Mutex<HashMap<BaseUrl, WorkerId>>,
    pub all_gone: CancellationToken,
}

impl Members {
    pub fn get(&self, id: &str) -> Option<Arc<Member>> {
        self.by_id.get(id).map(|member| member.clone())
    }

    pub fn all(&self) -> Vec<Arc<Member>> {
        self.by_id.iter().map(|member| member.clone()).collect()
    }

    /// Adds a member unless its id is taken. Returns the one that has the id now, and whether that is the new one.
    pub fn add(&self, member: Member, limit: usize) -> Result<(Arc<Member>, bool), ApiError> {
        let _in_step = self.by_url.lock();
        if let Some(earlier) = self.get(member.spec.id.as_str()) {
            return Ok((earlier, false));
        }
        if self.by_id.len() >= limit {
            return Err(Cause::NoRoom.because(format!(
                "the gateway has its limit of {limit} workers; raise [limits]"
            )));
        }
        let member = Arc::new(member);
        member
            .endpoint
            .with_pool(|pool, now| pool.add(member.spec.clone(), now));
        self.by_id.insert(member.spec.id.clone(), member.clone());
        Ok((member, true))
    }

    pub fn remove(&self, id: &WorkerId, why: &str) {
        let mut by_url = self.by_url.lock();
        let Some((_, member)) = self.by_id.remove(id) else {
            return;
        };
        if by_url.get(&member.spec.url) == Some(id) {
            by_url.remove(&member.spec.url);
        }
        member.gone.cancel();
        member.endpoint.with_pool(|pool, _| pool.remove(id));
        tracing::info!(endpoint = &*member.endpoint.name, worker = %id, "removed: {why}");
    }

    pub fn has_proved(&self, member: &Member) -> bool {
        self.by_url.lock().get(&member.spec.url) == Some(&member.spec.id)
    }

    /// The other sidecar that has proved itself at this one's URL, and still reports.
    pub fn rival_of(&self, member: &Member) -> Option<WorkerId> {
        let id = self
            .by_url
            .lock()
            .get(&member.spec.url)
            .filter(|id| **id != member.spec.id)
            .cloned()?;
        self.get(id.as_str())
            .is_some_and(|rival| !rival.is_silent())
            .then_some(id)
    }

    /// A sidecar has answered at its URL, so any earlier one there is no more.
    pub fn proved_at_url(&self, member: &Member) {
        let mut by_url = self.by_url.lock();
        if member.gone.is_cancelled() {
            return;
        }
        let earlier = by_url.insert(member.spec.url.clone(), member.spec.id.clone());
        drop(by_url);
        if let Some(earlier) = earlier.filter(|earlier| *earlier != member.spec.id) {
            self.remove(
                &earlier,
                &format!("{} has taken over its URL", member.spec.id),
            );
        }
    }
}

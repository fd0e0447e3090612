//! The launched workers that may join, and those that have.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use crate::{
    gateway::{Gateway, endpoint::Endpoint},
    protocol::{
        ids::{LaunchId, WorkerId},
        secret::Digest,
    },
    store::LaunchRecord,
};

/// A worker that is running would have reported twice in this time.
const SILENT_SPARE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Roll {
    by_credential: HashMap<Digest, Entry>,
    joined: HashMap<LaunchId, WorkerId>,
}

struct Entry {
    id: LaunchId,
    endpoint: Arc<str>,
    price: f64,
}

impl Roll {
    pub fn of(intents: &[LaunchRecord]) -> Self {
        let mut roll = Self::default();
        intents.iter().for_each(|intent| roll.add(intent));
        roll
    }

    pub fn len(&self) -> usize {
        self.by_credential.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_credential.is_empty()
    }

    pub fn add(
        &mut self,
        LaunchRecord {
            id,
            endpoint,
            credential,
            price,
            ..
        }: &LaunchRecord,
    ) {
        self.by_credential.insert(
            *credential,
            Entry {
                id: id.clone(),
                endpoint: endpoint.clone(),
                price: *price,
            },
        );
    }

    pub fn remove(&mut self, id: &LaunchId) {
        self.by_credential.retain(|_, entry| entry.id != *id);
    }

    /// The launch whose join token this is, and its price.
    pub fn launch_of(&self, token: Option<&str>, endpoint: &str) -> Option<(LaunchId, f64)> {
        let entry = self
            .by_credential
            .get(&Digest::of(token?))
            .filter(|entry| *entry.endpoint == *endpoint)?;
        Some((entry.id.clone(), entry.price))
    }

    /// A credential is good for one worker at a time. Returns the one that has to make way.
    pub fn joined(&mut self, launch: LaunchId, worker: &WorkerId) -> Option<WorkerId> {
        self.joined
            .insert(launch, worker.clone())
            .filter(|earlier| earlier != worker)
    }
}

impl Gateway {
    /// Replaces the launches of one endpoint, or of all.
    pub(in crate::gateway) fn set_roll(&self, intents: &[LaunchRecord], endpoint: Option<&str>) {
        let gone: Vec<_> = {
            let roll = &mut *self.roll.lock();
            roll.by_credential
                .retain(|_, entry| endpoint.is_some_and(|name| *entry.endpoint != *name));
            intents.iter().for_each(|intent| roll.add(intent));
            let listed: HashSet<_> = roll.by_credential.values().map(|entry| &entry.id).collect();
            roll.joined
                .extract_if(|id, _| !listed.contains(id))
                .collect()
        };
        gone.iter()
            .for_each(|(_, worker)| self.members.remove(worker, "it has been stopped"));
    }

    pub(super) fn dismiss(&self, id: &LaunchId, why: &str) {
        let worker = self.roll.lock().joined.remove(id);
        worker.inspect(|worker| self.members.remove(worker, why));
    }

    /// The leader's word that it is a spare may be older than its return to work.
    pub(in crate::gateway) fn dismiss_if_silent(&self, endpoint: &Endpoint, id: &LaunchId) {
        let worker = self.roll.lock().joined.get(id).cloned();
        if worker.and_then(|worker| endpoint.read_pool(|pool, now| pool.silence(&worker, now)))
            >= Some(SILENT_SPARE)
        {
            self.dismiss(id, "it is a spare");
        }
    }
}

//! What a gateway's draining predecessors hold: slots on bare engines, and places under their keys'
//! `max_concurrent`. Their queued requests also count as demand for the scaler. The rule by which
//! slots are lent is in `slots::share`.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::messages::{Holdings, WorkerName};
use crate::{gateway::Gateway, protocol::ids::WorkerId};

/// How long a process keeps what it holds while it has no link, as just after a handover. It needs
/// only milliseconds to call again, so after this long it has exited.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// The draining processes by their numbers. After any change, call [`Self::apply`].
#[derive(Default)]
pub struct Borrowers(HashMap<u64, Entry>);

#[derive(Default)]
struct Entry {
    holds: Holdings,
    /// When the process is forgotten, or `None` while it has a link.
    expires_at: Option<Instant>,
}

impl Borrowers {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn export(&self) -> Vec<(u64, Holdings)> {
        let all = self.0.iter();
        all.map(|(process, entry)| (*process, entry.holds.clone()))
            .collect()
    }

    /// Adds processes that have yet to call.
    pub fn import(&mut self, borrowers: Vec<(u64, Holdings)>, now: Instant) {
        for (process, holds) in borrowers {
            let expires_at = Some(now + RECONNECT_TIMEOUT);
            self.0.insert(process, Entry { holds, expires_at });
        }
    }

    pub fn remove(&mut self, process: u64) {
        self.0.remove(&process);
    }

    /// Records that a process's link has been closed although the process may live on.
    pub fn disconnect(&mut self, process: u64, now: Instant) {
        if let Some(entry) = self.0.get_mut(&process) {
            entry.expires_at = Some(now + RECONNECT_TIMEOUT);
        }
    }

    /// Forgets the processes that have not called in time, and tells whether there were any.
    pub fn expire(&mut self, now: Instant) -> bool {
        let before = self.len();
        self.0
            .retain(|_, entry| entry.expires_at.is_none_or(|at| now < at));
        self.len() < before
    }

    /// Replaces what a process holds, and returns the slots that it is granted on each engine.
    pub fn renew(
        &mut self,
        process: u64,
        holds: Holdings,
        gateway: &Gateway,
    ) -> HashMap<WorkerId, u32> {
        self.0.insert(
            process,
            Entry {
                holds,
                expires_at: None,
            },
        );
        let mut free_slots = self.apply(gateway);
        for (engine, loan) in self.0.values().flat_map(|entry| entry.holds.loans.values()) {
            if let Some(free) = free_slots.get_mut(engine) {
                *free = free.saturating_sub(loan.granted);
            }
        }

        let mut granted = HashMap::new();
        for (id, (engine, loan)) in &mut self.0.entry(process).or_default().holds.loans {
            // An engine that has left the config is used only by the draining processes.
            let free = free_slots.entry(engine.clone()).or_insert(loan.wanted);
            let renewed = loan.renewed(loan.wanted, free.saturating_add(loan.granted));
            *free = free.saturating_sub(renewed.granted.saturating_sub(loan.granted));
            *loan = renewed;
            granted.insert(id.clone(), renewed.granted);
        }
        granted
    }

    /// Sets aside all that the draining processes want. Returns, for each engine on which they want
    /// slots, those that this process runs no request on.
    pub fn apply(&self, gateway: &Gateway) -> HashMap<WorkerName, u32> {
        let mut wanted: HashMap<&WorkerName, u32> = HashMap::new();
        let mut in_progress: HashMap<&Arc<str>, u32> = HashMap::new();
        for Entry { holds, .. } in self.0.values() {
            for (engine, loan) in holds.loans.values() {
                *wanted.entry(engine).or_default() += loan.wanted;
            }
            for (key, requests) in &holds.in_progress {
                *in_progress.entry(key).or_default() += requests;
            }
        }
        for (name, endpoint) in &gateway.endpoints.snapshot().endpoints {
            let queued = self
                .0
                .values()
                .filter_map(|entry| entry.holds.queued.get(name));
            endpoint.scaling.set_waiting_at_predecessors(queued.sum());
        }
        gateway.api_keys.for_each_quota(|key, quota| {
            quota.set_in_progress_elsewhere(in_progress.get(key).copied().unwrap_or(0));
        });

        let mut free_slots = HashMap::new();
        for worker in gateway.registry.all() {
            let Some(driver) = worker.engine_driver() else {
                continue;
            };
            let engine = WorkerName::of(&worker);
            let slots = wanted.get(&engine).copied().unwrap_or(0);
            let free = driver.set_slots_aside(slots);
            if slots > 0 {
                let least = free_slots.entry(engine).or_insert(free);
                *least = free.min(*least);
            }
        }
        free_slots
    }
}

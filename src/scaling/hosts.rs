//! Which of a group's hosts can take a worker. A *group* is a kind of worker, and its *hosts* are the
//! machines of the `ssh` provider, each of which has a provider index of its own.
//!
//! A host is skipped while its provider cannot list its workers. A host on which a launch (an ordered
//! worker) has failed is paused with exponential backoff, and after the pause comes last. The fault
//! may be the host's alone, so the group's own pause stays short while it has a host with no fault.

use std::time::{Duration, Instant};

use super::{
    Scaler,
    gpus::MachineOption,
    group::{BACKOFF_EXPIRY, GroupState, HostFailure, next_pause},
    launch::{Launch, LaunchPhase},
};
use crate::config::SshHost;

/// A sidecar joins within seconds, long before its engine is ready. This also covers the pauses
/// between its attempts to find a restarted gateway.
const JOIN_TIMEOUT: Duration = Duration::from_secs(20);

impl GroupState {
    /// Lists the group's hosts, each with the index of its provider.
    pub fn hosts(&self) -> impl Iterator<Item = (&SshHost, usize)> {
        let indexes = self.versions.in_use().host_providers.iter().copied();
        self.config.provider.hosts().iter().zip(indexes)
    }

    /// Tells whether a launch of this provider is on a listed host, or the group has no hosts.
    pub fn lists_host_of(&self, provider_index: usize) -> bool {
        self.hosts().next().is_none() || self.host_of(provider_index).is_some()
    }

    /// Forgets a host's failures, if a worker that was ordered after them has become stable there.
    pub fn record_stable_host(&mut self, provider_index: usize, ordered_at: Instant) {
        if let Some(host) = self.host_of(provider_index) {
            let is_over = |failure: &HostFailure| ordered_at >= failure.failed_at;
            self.host_failures
                .retain(|failed, failure| *failed != host || !is_over(failure));
        }
    }

    pub fn expire_host_failures(&mut self, now: Instant) {
        self.host_failures
            .retain(|_, failure| now - failure.failed_at < BACKOFF_EXPIRY);
    }

    fn host_of(&self, provider_index: usize) -> Option<SshHost> {
        let (host, _) = self.hosts().find(|(_, index)| *index == provider_index)?;
        Some(host.clone())
    }
}

impl Scaler {
    /// Lists the hosts of a group that may get a worker now.
    pub(super) fn usable_hosts(&self, group: usize, now: Instant) -> Vec<MachineOption> {
        let state = &self.groups[group];
        let hosts = state.hosts().filter_map(|(host, provider_index)| {
            let failure = state.host_failures.get(host);
            let is_paused = failure.is_some_and(|failure| now < failure.failed_at + failure.pause);
            let is_usable = !is_paused && !self.list_errors.contains_key(&provider_index);
            is_usable.then(|| MachineOption {
                name: Some(host.machine()),
                provider_index,
                has_failed: failure.is_some(),
            })
        });
        hosts.collect()
    }

    /// Returns a sentence for each of a group's hosts that cannot be reached or has failed.
    pub(super) fn host_errors(&self, group: usize) -> Vec<String> {
        let state = &self.groups[group];
        let errors = state.hosts().filter_map(|(host, provider_index)| {
            let error = match self.list_errors.get(&provider_index) {
                Some(error) => error,
                None => &state.host_failures.get(host)?.error,
            };
            Some(if error.contains(&host.to_string()) {
                error.clone()
            } else {
                format!("on {host}, {error}")
            })
        });
        errors.collect()
    }

    /// Tells whether a launch is to be stopped, but its host cannot be reached. It keeps its place on
    /// that host, and must not hold up its group's other hosts.
    pub(super) fn is_stranded(&self, launch: &Launch) -> bool {
        let has_hosts = |group: usize| self.groups[group].hosts().next().is_some();
        launch.phase == LaunchPhase::Stopping
            && self.list_errors.contains_key(&launch.provider_index)
            && launch.group.is_some_and(has_hosts)
    }

    /// Gives up on the launches of an unreachable host whose sidecars have not joined either. They
    /// would otherwise count as capacity until `start_timeout`, and no other host would be tried.
    pub(super) fn give_up_on_unjoined(&mut self, provider_index: usize, error: &str, now: Instant) {
        let mut events = Vec::new();
        for (id, launch) in &mut self.launches {
            let is_on_host = launch.provider_index == provider_index
                && launch
                    .group
                    .is_some_and(|group| self.groups[group].host_of(provider_index).is_some());
            let is_overdue = matches!(launch.phase, LaunchPhase::Starting(_))
                && launch.worker.is_none()
                && launch.call_in_progress().is_none()
                && now - launch.phase_since >= JOIN_TIMEOUT;
            if is_on_host && is_overdue {
                events.push((id.clone(), launch.drain_as_lost(error.into(), now)));
            }
        }
        for (id, event) in events {
            self.handle_event(&id, event, now);
        }
    }

    /// Pauses the host of a launch that has failed. The group must have recorded that failure.
    pub(super) fn record_host_failure(
        &mut self,
        group: usize,
        provider_index: usize,
        error: &str,
        ordered_at: Instant,
        now: Instant,
    ) {
        let state = &mut self.groups[group];
        let Some(host) = state.host_of(provider_index) else {
            return;
        };
        let pause = match state.host_failures.get(&host) {
            // Launches that were ordered together lengthen the pause only once.
            Some(earlier) if ordered_at < earlier.failed_at => earlier.pause,
            earlier => next_pause(earlier.map(|earlier| earlier.pause)),
        };
        let failure = HostFailure {
            failed_at: now,
            pause,
            error: error.into(),
        };
        state.host_failures.insert(host, failure);

        let hosts = self.usable_hosts(group, now);
        if hosts.iter().any(|host| !host.has_failed)
            && let Some(backoff) = &mut self.groups[group].backoff
        {
            backoff.pause = next_pause(None);
        }
    }
}

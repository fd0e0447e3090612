//! Passes what the pool and the providers report on to each launch (one ordered worker), and acts
//! on the resulting events: logs them, learns start times, and makes failing groups back off.
//!
//! A *group* is a kind of worker, and its *provider* is what starts it, such as Docker. An *orphan*
//! is a launch that a provider lists as this scaler's, but that the scaler has no record of.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::{
    Scaler,
    group::{FailureKind, STABLE_AFTER},
    launch::{Event, Launch, LaunchPhase, REJOIN_TIMEOUT, StartKind},
    order::{ListedState, Order, ProviderCall, ProviderError},
};
use crate::protocol::ids::LaunchId;

/// No more orphans are taken on once this many launches are tracked, which bounds the memory that
/// a faulty provider list can use.
const MAX_LAUNCHES: usize = 30_000;

impl Scaler {
    /// Takes in the result of an [`Order::Call`]. A successful stop carries the worker's last
    /// output, and other successes carry an empty string.
    pub fn handle_call_result(
        &mut self,
        id: &LaunchId,
        result: Result<String, ProviderError>,
        now: Instant,
    ) {
        let Some(launch) = self.launches.get_mut(id) else {
            return;
        };
        if launch.has_failed
            && let Some(group) = launch.group
            && let Ok(output) = &result
            && !output.is_empty()
        {
            let group = &mut self.groups[group];
            if let Some(halt) = &mut group.versions.record.halt
                && halt.revision == launch.revision
            {
                halt.last_output = Some(output.clone());
            } else if let Some(backoff) = &mut group.backoff {
                backoff.last_output = Some(output.clone());
            }
            self.orders
                .push(Order::warning(format!("{id} last printed: {output:?}")));
        }

        let was_never_created = launch.call_in_progress() == Some(ProviderCall::Start)
            && matches!(result, Err(ProviderError::Refused(_)));
        let mut event = launch.finish_call(result.map(drop), now);
        if event.is_none() && !self.has_lists {
            event = launch.trust_stop();
        }
        if let Some(event) = event {
            self.handle_event(id, event, now);
        }
        if was_never_created {
            self.handle_event(id, Event::Gone, now);
        }
    }

    /// Takes in a provider's list of launches, which the caller asked for at `requested_at`. The
    /// orphans in it are stopped.
    pub fn handle_provider_list(
        &mut self,
        provider_index: usize,
        list: Result<HashMap<LaunchId, ListedState>, String>,
        requested_at: Instant,
        now: Instant,
    ) {
        self.has_lists = true;
        let list = match list {
            Ok(list) => list,
            Err(error) => {
                let previous_error = self.list_errors.insert(provider_index, error.clone());
                if previous_error.is_none() {
                    self.log_warning(format!("a provider cannot list its workers: {error}"), now);
                }
                self.trust_stops(provider_index, now);
                self.give_up_on_unjoined(provider_index, &error, now);
                return;
            }
        };
        let is_back = self.list_errors.remove(&provider_index).is_some();

        // A launch that was stopped while the list was being made would look like an orphan.
        let is_newer_than_last_stop = self
            .last_stop_at
            .get(&provider_index)
            .is_none_or(|stopped_at| *stopped_at <= requested_at);
        if is_newer_than_last_stop {
            for id in list.keys() {
                self.stop_if_orphan(id, provider_index, now);
            }
        }

        let mut events = Vec::new();
        let mut changed_templates = HashMap::new();
        for (id, launch) in &mut self.launches {
            if launch.provider_index != provider_index {
                continue;
            }
            if is_back {
                launch.hasten_stop(now);
            }
            let listed = list.get(id);
            let had_old_template = launch.has_old_template;
            if let Some(event) = launch.apply_listed_state(listed, requested_at, now) {
                events.push((id.clone(), event));
            }
            let Some(group) = launch.group else { continue };
            let state = &self.groups[group];
            if launch.has_old_template != had_old_template {
                launch.compare_with(state);
            }
            if let Some(ListedState::Outdated(digest)) = listed
                && launch.revision == state.versions.configured.revision
            {
                changed_templates.insert(group, digest);
            }
        }
        for (group, digest) in changed_templates {
            self.observe_template(group, digest, now);
        }
        for (id, event) in events {
            self.handle_event(&id, event, now);
        }
    }

    /// Tells whether a provider's next list would settle whether a launch has been stopped.
    pub fn has_stop_to_confirm(&self, provider_index: usize) -> bool {
        let can_list = !self.list_errors.contains_key(&provider_index);
        self.launches.values().any(|launch| {
            // A list that fails again settles a stop too, if the provider's word can be taken.
            launch.provider_index == provider_index
                && launch.is_stop_unconfirmed
                && (can_list || launch.trust_stop().is_some())
        })
    }

    /// Forgets the launches that a provider says it has stopped, since it cannot list them.
    fn trust_stops(&mut self, provider_index: usize, now: Instant) {
        let events: Vec<_> = self
            .launches
            .iter()
            .filter(|(_, launch)| launch.provider_index == provider_index)
            .filter_map(|(id, launch)| Some((id.clone(), launch.trust_stop()?)))
            .collect();
        for (id, event) in events {
            self.handle_event(&id, event, now);
        }
    }

    /// Stops a listed launch whose id names this scaler as its owner, but which the scaler does not
    /// know.
    fn stop_if_orphan(&mut self, id: &LaunchId, provider_index: usize, now: Instant) {
        let is_orphan =
            id.group_if_owned_by(self.owner_tag).is_some() && !self.launches.contains_key(id);
        if !is_orphan || self.launches.len() >= MAX_LAUNCHES {
            return;
        }
        let group = self.group_of(id);
        let price = group.map_or(0.0, |group| self.groups[group].config.price);
        let mut launch = Launch::new(group, provider_index, price, LaunchPhase::Stopping, now);
        // Nothing is known of an orphan's definition.
        launch.is_outdated = true;
        self.launches.insert(id.clone(), launch);
        self.log_warning(
            format!("stopping {id}, which was started here and has no record"),
            now,
        );
    }

    /// Moves each launch on from what the latest pool snapshot shows, and ends the backoff of
    /// groups that have recovered.
    pub(super) fn advance_launches(&mut self, now: Instant) {
        for group in &mut self.groups {
            group.expire_penalties(now);
        }
        let mut events = Vec::new();
        for (id, launch) in &mut self.launches {
            // A launch whose group has left the config was adopted, and gets only the time to
            // rejoin.
            let start_timeout = launch.group.map_or(REJOIN_TIMEOUT, |group| {
                self.groups[group].config.start_timeout
            });
            if let Some(event) = launch.advance(start_timeout, &self.settings, now) {
                events.push((id.clone(), event));
            }
            let is_stable = launch.is_seen_to_work(now) && now - launch.phase_since >= STABLE_AFTER;
            if is_stable && let Some(group) = launch.group {
                self.groups[group].record_stable_worker(launch.ordered_at);
                self.groups[group].record_stable_host(launch.provider_index, launch.ordered_at);
            }
        }
        for (id, event) in events {
            self.handle_event(&id, event, now);
        }
    }

    /// Logs what has happened to a launch, and updates what is known about its group.
    pub(super) fn handle_event(&mut self, id: &LaunchId, event: Event, now: Instant) {
        let Some(launch) = self.launches.get(id) else {
            return;
        };
        match event {
            Event::Ready {
                kind: StartKind::Adopted,
                ..
            } => self.log_info(format!("adopted {id}"), now),
            Event::Ready { kind, took } => {
                if let Some(group) = launch.current_group() {
                    if kind == StartKind::Resumed {
                        self.groups[group].record_resume_time(took);
                    } else {
                        self.groups[group].record_start_time(took);
                    }
                }
                let seconds = took.as_secs_f64();
                self.log_info(format!("{id} is ready after {seconds:.1} s"), now);
            }
            Event::Lost { why, ready_for } => self.handle_loss(id, why, ready_for, now),
            Event::Warning(text) => self.log_warning(format!("{id} {text}"), now),
            Event::Gone => {
                self.last_stop_at.insert(launch.provider_index, now);
                self.launches.remove(id);
                self.orders.push(Order::info(format!("{id} is gone")));
                self.orders.push(Order::Forget(id.clone()));
            }
        }
    }

    /// Penalizes the group of a lost worker, unless the group's definition has changed since it was
    /// ordered. An early loss is a failure, and the group backs off. A worker that had been stable
    /// was probably taken away, as a spot machine is, so other groups are merely preferred for
    /// `scale_down_after`. A rollout that is under way counts both kinds of loss.
    fn handle_loss(
        &mut self,
        id: &LaunchId,
        why: String,
        ready_for: Option<Duration>,
        now: Instant,
    ) {
        let Some(launch) = self.launches.get_mut(id) else {
            return;
        };
        let was_stable = ready_for.is_some_and(|time| time >= STABLE_AFTER);
        if let Some(index) = launch.current_group() {
            let group = &mut self.groups[index];
            if !was_stable {
                let kind = launch.failure_kind();
                group.record_failure(why.clone(), kind, launch.ordered_at, now);
                launch.has_failed = true;
                let provider_index = launch.provider_index;
                let ordered_at = launch.ordered_at;
                self.record_host_failure(index, provider_index, &why, ordered_at, now);
                let pause = self.groups[index].retry_in(now);
                let pause = pause.unwrap_or_default().as_secs_f64();
                let text = format!("{id} failed, and its group pauses for {pause:.0} s: {why}");
                self.log_warning(text, now);
                self.count_failure_in_rollout(index, id, kind, &why, now);
                return;
            }
            group.avoid_until = Some(now + self.settings.scale_down_after);
            if group.versions.proof.is_some() {
                launch.has_failed = true;
                self.log_warning(format!("{id} is lost: {why}"), now);
                self.count_failure_in_rollout(index, id, FailureKind::Crash, &why, now);
                return;
            }
        }
        self.log_warning(format!("{id} is lost: {why}"), now);
    }
}

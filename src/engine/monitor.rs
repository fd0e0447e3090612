//! Identifies the engine and probes its health, for as long as its [`EngineDriver`] runs.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use super::{EngineDriver, client::ProbeError, task::Task};
use crate::{
    dialect::EngineIdentity,
    protocol::{backend::Backend, control::EndpointLimits},
};

/// The time between probes while the engine is unhealthy or has just failed one, so that a change
/// is confirmed quickly. A shorter `probe_interval` replaces it. It also limits how often failing
/// requests can trigger a probe.
const FAST_PROBE_INTERVAL: Duration = Duration::from_millis(400);

impl EngineDriver {
    /// Probes the engine, and reads its metrics and its models unless the transport hides those.
    /// Never returns: drop the future to stop it.
    pub async fn monitor(self: &Arc<Self>) {
        if self.transport().probes_reach_routes() {
            tokio::join!(self.keep_probing(), self.poll_gauges(), self.poll_models());
        } else {
            self.keep_probing().await;
        }
    }

    async fn keep_probing(self: &Arc<Self>) {
        // This is `None` after any failure. The engine is then identified anew, because it may have
        // come back with another model.
        let mut confirmed: Option<Arc<EngineIdentity>> = None;
        loop {
            let started = Instant::now();
            let was_healthy = self.is_healthy();
            let limits = self.limits();
            let is_stale = self.is_identity_stale.swap(false, Ordering::Relaxed);
            let result = match confirmed {
                Some(identity) if was_healthy && !is_stale => {
                    self.probe(identity, &limits, started).await
                }
                _ => self.identify(&limits, started).await,
            };
            confirmed = result.as_ref().ok().cloned();
            // The result is stale if the endpoint's backend changed during the calls.
            if self.limits().has_backend_of(&limits) {
                self.record_probe(result);
            }

            let now = Instant::now().into_std();
            let has_more_slots = self.state.lock().journal.raise_refusal_limit(now);
            if has_more_slots {
                self.publish_change();
            }

            let limits = self.limits();
            self.start_trial_if_too_quiet(limits.stall_timeout);
            sleep_until(started + limits.probe_interval.min(FAST_PROBE_INTERVAL)).await;
            if confirmed.is_some() && self.is_healthy() {
                tokio::select! {
                    () = sleep_until(started + limits.probe_interval) => {}
                    () = self.probe_requested.notified() => {}
                }
            }
        }
    }

    /// Probes an engine whose identity is known, and returns that identity if the engine is alive.
    async fn probe(
        &self,
        identity: Arc<EngineIdentity>,
        limits: &EndpointLimits,
        started: Instant,
    ) -> Result<Arc<EngineIdentity>, ProbeError> {
        match self
            .client
            .probe(&identity, limits.service.as_deref())
            .await
        {
            Ok(()) => Ok(identity),
            Err(ProbeError::TimedOut) if self.is_busy_since(started) => Ok(identity),
            Err(error) => Err(error),
        }
    }

    /// Asks the engine what it is. An engine that does not answer in time, but is generating
    /// tokens, keeps its last identity.
    async fn identify(
        &self,
        limits: &EndpointLimits,
        started: Instant,
    ) -> Result<Arc<EngineIdentity>, ProbeError> {
        let previous = self.state.lock().identity.clone();
        let previous_model = previous
            .as_ref()
            .and_then(|identity| identity.model.as_deref());
        let result = match &limits.service {
            Some(service) => self.client.identify_service(service).await,
            None => {
                let endpoint = Some(&*self.endpoint);
                self.client
                    .identify(endpoint, limits.backend, previous_model)
                    .await
            }
        };
        // A sleeping vLLM passes its probes, and must not be ready until its gauges are next read.
        if let Ok(identity) = &result {
            let may_sleep =
                identity.backend == Backend::Vllm && self.transport().probes_reach_routes();
            let gauges = if may_sleep {
                self.client.gauges(identity).await
            } else {
                None
            };
            self.set_asleep(gauges.is_some_and(|gauges| gauges.is_asleep));
        }
        if matches!(result, Err(ProbeError::TimedOut))
            && let Ok(last_identity) = self.identity_if_accepting()
            && self.is_busy_since(started)
        {
            return Ok(last_identity);
        }
        result.map(Arc::new)
    }

    /// Tells whether the engine has generated a token since `start`, or has work that shows none. If
    /// so, a probe that timed out shows that the engine is busy, and not that it is dead.
    fn is_busy_since(&self, start: Instant) -> bool {
        let state = self.state.lock();
        let now = Instant::now().into_std();
        state.journal.last_output() > start.into_std()
            || state
                .journal
                .is_busy_with_units(state.limits.stall_timeout, now)
    }

    /// Starts a trial (a one-token request of the worker's own) if the engine has long been silent
    /// while it had work that would not reveal a hang: unstreamed requests, streams that may hold a
    /// tool call back, or requests whose clients gave up.
    fn start_trial_if_too_quiet(self: &Arc<Self>, stall_timeout: Option<Duration>) {
        // Behind another vendor's sidecar, the engine may have no route for a trial. A trial that
        // is only a probe would pass for a sign of life.
        if !self.transport().probes_reach_routes() || self.trial_task() == Task::UnitWork {
            return;
        }
        let is_too_quiet = self
            .state
            .lock()
            .journal
            .needs_trial(stall_timeout, Instant::now().into_std());
        if is_too_quiet {
            self.start_trial();
        }
    }

    /// Updates the engine's health and identity from a probe, and reports and logs any change.
    fn record_probe(&self, result: Result<Arc<EngineIdentity>, ProbeError>) {
        let url = self.client.url();
        let mut state = self.state.lock();
        let before = (state.health.condition().clone(), state.identity.clone());
        match result {
            Ok(identity) => {
                state.health.observe(Ok(()));
                state.journal.set_slots(identity.slots);
                state.journal.set_may_be_serial(identity.quirks.is_ollama);
                if state
                    .identity
                    .as_ref()
                    .is_none_or(|known| known.models != identity.models)
                {
                    state.take_models_of(&identity);
                }
                state.identity = Some(identity);
            }
            Err(error) => state
                .health
                .observe(Err(format!("the engine at {url} {error}"))),
        }
        // An engine that has been down may come back with other settings, and nothing in memory.
        if !before.0.is_ready() && state.health.condition().is_ready() {
            state.journal.forget_engine();
            state.loaded_models.retain_listed(&[]);
        }
        let after = (state.health.condition().clone(), state.identity.clone());
        drop(state);
        if after == before {
            return;
        }
        self.publish_change();
        match after {
            (condition, Some(identity)) if condition.is_ready() => {
                let EngineIdentity {
                    backend,
                    model,
                    slots,
                    ..
                } = &*identity;
                tracing::info!(%backend, model, slots, "the engine at {url} is ready");
                if let Some(warning) = identity.warning(&self.endpoint) {
                    tracing::warn!(%url, "{warning}");
                }
            }
            (condition, _) => tracing::warn!("{}", condition.reason),
        }
    }
}

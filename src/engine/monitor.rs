//! Probes the engine for as long as the relay lives.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{EngineDriver, Identity, engine::ProbeError};
use crate::protocol::control::EndpointLimits;

/// The pause between probes while the verdict is in doubt or bad, so that a change is confirmed quickly.
const EAGER_INTERVAL: Duration = Duration::from_millis(400);

impl EngineDriver {
    /// Never returns: drop it to stop.
    pub async fn monitor(self: &Arc<Self>) {
        if self.engine.transport.probes_reach_routes() {
            tokio::join!(self.keep_probing(), self.follow_gauges());
        } else {
            self.keep_probing().await;
        }
    }

    async fn keep_probing(self: &Arc<Self>) {
        let mut trusted: Option<Arc<Identity>> = None;
        loop {
            let began = Instant::now();
            // An engine that is too busy for a probe is not dead.
            let is_working = || self.state.lock().journal.last_output() > began.into_std();
            // After any failure the engine is identified anew, since it may come back with another model.
            let (was_ready, backend) = (self.is_healthy(), self.terms().backend);
            let result = match trusted.filter(|_| was_ready) {
                Some(identity) => match self.engine.probe(&identity).await {
                    Err(ProbeError::TimedOut) if is_working() => Ok(identity),
                    result => result.map(|()| identity),
                },
                None => match (
                    self.engine.identify(Some(&self.endpoint), backend).await,
                    self.identity(),
                ) {
                    (Err(ProbeError::TimedOut), Ok(known)) if is_working() => Ok(known),
                    (result, _) => result.map(Arc::new),
                },
            };
            trusted = result.as_ref().ok().cloned();
            if self.terms().backend == backend {
                self.observe(result);
            }

            let EndpointLimits {
                probe_interval: interval,
                stall_timeout,
                ..
            } = self.terms();
            // Behind another vendor's sidecar, the engine may have no route for a canary.
            if self.engine.transport.probes_reach_routes()
                && self
                    .state
                    .lock()
                    .journal
                    .needs_canary(stall_timeout, Instant::now().into_std())
            {
                self.start_trial();
            }
            sleep_until(began + interval.min(EAGER_INTERVAL)).await;
            if trusted.is_some() && self.is_healthy() {
                tokio::select! {
                    () = sleep_until(began + interval) => {}
                    () = self.probe_now.notified() => {}
                }
            }
        }
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.state.lock().health.condition().is_ready()
    }

    fn observe(&self, result: Result<Arc<Identity>, ProbeError>) {
        let mut state = self.state.lock();
        let before = (state.health.condition().clone(), state.identity.clone());
        let url = self.engine.url();
        state.health.observe(
            result
                .as_ref()
                .map(drop)
                .map_err(|error| format!("the engine at {url} {error}")),
        );
        if let Ok(identity) = result {
            state.journal.set_slots(identity.slots);
            state.identity = Some(identity);
        }
        let after = (state.health.condition().clone(), state.identity.clone());
        drop(state);
        if after == before {
            return;
        }
        self.change(|_| ());
        match after {
            (condition, Some(engine)) if condition.is_ready() => {
                let Identity {
                    backend,
                    model,
                    slots,
                    ..
                } = &*engine;
                tracing::info!(%backend, model, slots, "the engine at {url} is ready");
            }
            (condition, _) => tracing::warn!("{}", condition.reason),
        }
    }
}

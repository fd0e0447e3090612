//! The calls with which a controller carries out its scaler's orders. They go to providers, which
//! start and stop workers as processes, as containers or through the user's commands.
//!
//! A launch is one worker that the scaler has ordered. It is recorded in the store (the database)
//! before it is started, and the record is deleted only after the provider has confirmed that the
//! worker is gone. So whenever the gateway dies, the next one knows which workers to look for. Both
//! writes carry the plan's epoch (this gateway's term as leader), so they fail for a former leader.
//!
//! A cloud goes on making a machine even if its caller has gone, and a stop that comes too early
//! finds nothing. So a start that has reached its provider runs to its end or its timeout, whatever
//! becomes of the controller. The exception is a start on this machine when the gateway stops all
//! workers, since Docker may pull an image for many minutes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};

use super::{Controller, ProviderEntry, Shared};
use crate::{
    clock::unix_ms,
    config::Group,
    gateway::{autoscaler::plan::GroupPlan, workers::LAUNCH_TOKEN_PREFIX},
    protocol::{ids::LaunchId, secret::Secret},
    provider::{LaunchSpec, Provider},
    scaling::ProviderError,
    store::LaunchRecord,
};

/// How often the deletion of a launch's record is tried, and the pause between tries. Together they
/// outlast a database's failover.
const MAX_DELETE_TRIES: u32 = 30;
const DELETE_PAUSE: Duration = Duration::from_secs(2);

/// A call that the scaler has ordered, with what the controller has set aside for it.
pub(super) enum PreparedCall {
    Start(Box<Start>),
    Resume,
    Suspend,
    Stop,
}

/// What a start needs beyond the launch's id.
pub(super) struct Start {
    /// The launch's group, or kind of worker, with the definition to start.
    pub group: Group,
    pub plan: GroupPlan,
    /// The GPUs that the launch has been given.
    pub gpus: Vec<String>,
}

impl Controller {
    /// Makes one call to a provider, once this gateway leads and few enough other calls are under
    /// way. Then gives the scaler the result with its secrets hidden.
    pub(super) async fn call_provider(
        self: Arc<Self>,
        provider_index: usize,
        id: LaunchId,
        call: PreparedCall,
    ) {
        let ended = &self.shared.ended;
        let turn = async {
            let permit = self.shared.call_permits.acquire().await;
            self.wait_until_leading().await;
            permit
        };
        let Some(_permit) = ended.run_until_cancelled(turn).await else {
            return;
        };
        let ProviderEntry {
            provider,
            call_timeout,
            ..
        } = &self.providers[provider_index];
        let redact = |text: &str| self.redactor.line(text);
        let is_start = matches!(call, PreparedCall::Start(_));
        let performing = timeout(*call_timeout, self.perform(&**provider, &id, call));
        let outcome = if is_start {
            performing.await
        } else if let Some(outcome) = ended.run_until_cancelled(performing).await {
            outcome
        } else {
            return;
        };
        if is_start && outcome.is_err() {
            self.shared.timed_out_starts.lock().insert(id.clone());
        }
        let result = match outcome {
            Ok(Ok(output)) => Ok(self.redactor.last_lines(&output)),
            Ok(Err(ProviderError::Refused(reason))) => Err(ProviderError::Refused(redact(&reason))),
            Ok(Err(ProviderError::OutcomeUnknown(reason))) => {
                Err(ProviderError::OutcomeUnknown(redact(&reason)))
            }
            Err(_) => Err(ProviderError::OutcomeUnknown(format!(
                "its provider did not answer within call_timeout ({call_timeout:?})"
            ))),
        };
        self.scaler
            .lock()
            .handle_call_result(&id, result, Instant::now());
    }

    /// Removes what is left of a launch that is gone: its join token, its worker in the pool and
    /// its record.
    pub(super) async fn delete_record(self: Arc<Self>, id: LaunchId) {
        self.context.launch_tokens.revoke(&id);
        // A running gateway would find a late machine in its provider's list, and stop it.
        let has_timed_out = self.shared.timed_out_starts.lock().remove(&id);
        if has_timed_out && self.shared.stopping_all.is_cancelled() {
            tracing::warn!(
                "the start of {id} timed out, so its machine may yet appear; \
                 it stays on record for the next gateway to stop"
            );
            return;
        }
        for _ in 0..MAX_DELETE_TRIES {
            let Err(error) = self.context.store.remove_launch(&id, self.plan.epoch).await else {
                return;
            };
            tracing::warn!("cannot remove {id} from the state: {error:#}");
            // The next controller finds that the launch is gone, and deletes the record itself.
            tokio::select! {
                () = sleep(DELETE_PAUSE) => {}
                () = self.shared.ended.cancelled() => return,
                () = self.shared.stopping_all.cancelled() => return,
            }
        }
    }

    /// Makes the call. A stop returns the worker's last output, and the other calls an empty
    /// string.
    async fn perform(
        &self,
        provider: &dyn Provider,
        id: &LaunchId,
        call: PreparedCall,
    ) -> Result<String, ProviderError> {
        match call {
            PreparedCall::Start(start) => self.start(provider, id, *start).await?,
            PreparedCall::Resume => provider.resume(id).await?,
            PreparedCall::Suspend => {
                provider.suspend(id).await?;
                // This takes the worker out of the pool. Its token stays valid for a resume.
                self.context.launch_tokens.remove_spare_worker(id);
            }
            PreparedCall::Stop => {
                let has_failed = self.scaler.lock().has_failed(id);
                let stopping = if has_failed {
                    provider.stop_failed(id)
                } else {
                    provider.stop(id)
                };
                return stopping.await;
            }
        }
        Ok(String::new())
    }

    async fn start(
        &self,
        provider: &dyn Provider,
        id: &LaunchId,
        start: Start,
    ) -> Result<(), ProviderError> {
        let Shared {
            stopping_all,
            ended,
            ..
        } = &*self.shared;
        let stopping = || "the gateway is stopping".to_owned();
        if stopping_all.is_cancelled() {
            return Err(ProviderError::Refused(stopping()));
        }
        let spec = self
            .record_launch(id, start.group, start.plan, start.gpus)
            .await?;
        // This gateway's lease on the leadership may have run out during the write.
        if ended
            .run_until_cancelled(self.wait_until_leading())
            .await
            .is_none()
        {
            return Err(ProviderError::Refused(
                "another gateway has taken over".into(),
            ));
        }
        let starting = provider.start(&spec);
        if !spec.group.provider.is_local() {
            starting.await?;
            self.record_true_price(provider, id).await;
            return Ok(());
        }
        let result = stopping_all.run_until_cancelled(starting).await;
        result.unwrap_or_else(|| Err(ProviderError::OutcomeUnknown(stopping())))
    }

    /// Makes a launch's join token, stores its record, and lets its worker join. Returns what the
    /// provider needs to start it.
    async fn record_launch(
        &self,
        id: &LaunchId,
        group: Group,
        group_plan: GroupPlan,
        gpus: Vec<String>,
    ) -> Result<LaunchSpec, ProviderError> {
        let token = Secret::from_random(LAUNCH_TOKEN_PREFIX, rand::random());
        let record = LaunchRecord {
            id: id.clone(),
            endpoint: self.plan.endpoint.clone(),
            provider: group.provider.clone(),
            token_digest: token.digest(),
            price: group.price,
            gpus: gpus.clone(),
            revision: group_plan.revision,
        };
        let unix_seconds = (unix_ms() / 1000).cast_signed();
        if let Err(error) = self
            .context
            .store
            .add_launch(&record, unix_seconds, self.plan.epoch)
            .await
        {
            let reason = format!("the launch cannot be recorded in the state: {error:#}");
            return Err(ProviderError::Refused(reason));
        }
        self.context.launch_tokens.add(&record);

        Ok(LaunchSpec {
            id: id.clone(),
            endpoint: self.plan.endpoint.clone(),
            group,
            gateway: group_plan.gateway_url,
            other_gateways: self.context.cluster.peer_urls(),
            launch_token: token,
            gpus,
            relay: group_plan.relay,
            benchmark: self.plan.settings.benchmark,
            withdrawn: self.shared.starts_withdrawn.clone(),
        })
    }
}

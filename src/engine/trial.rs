//! Trials: a worker's own one-token requests. A trial shows what a probe (a health call) cannot,
//! that the engine generates tokens. An engine that has served only embeddings is asked for
//! one of those. Other work, such as audio or an HTTP service's, has no request that is sure to be
//! small and harmless, so there a trial is only a probe.
//!
//! The gateway asks for a trial from a worker that it has ejected (stopped sending requests to).
//! `monitor` may also start one if the engine has long been silent on work that would not reveal a
//! hang, such as unstreamed requests.

use std::sync::{Arc, atomic::Ordering};

use futures_util::{StreamExt, TryStreamExt};

use super::{EngineDriver, Reply, auth::AuthorizedRequest, slot_guard::SlotGuard, task::Task};
use crate::{
    dialect::plan::TrialRequest,
    http::request::Caller,
    protocol::{
        control::{Outcome, TRIAL},
        error::{ApiError, Cause},
        ids::TicketId,
    },
    request::{Flow, RequestInfo, body::BodyType},
    slots::JournalEntry,
};

/// The output tokens that a trial is expected to make.
const TRIAL_COST: u32 = 1;
/// The most pieces that are read of a trial's reply.
const MAX_REPLY_CHUNKS: usize = 1024;

impl EngineDriver {
    /// Starts a trial, unless one is running. Its outcome shows in the reports, like any request's.
    pub fn start_trial(self: &Arc<Self>) {
        let was_running = self.is_trial_running.swap(true, Ordering::Relaxed);
        if was_running {
            return;
        }
        let driver = self.clone();
        tokio::spawn(async move {
            let ticket = TicketId(rand::random());
            let info =
                RequestInfo::new(ticket, TRIAL.into(), TRIAL.into(), Flow::Proxy, TRIAL_COST);
            // A failure is in the journal already.
            let _ = match driver.trial_task() {
                Task::Generation => driver.send_trial(info, TrialRequest::GENERATION).await,
                Task::Embedding => driver.send_trial(info, TrialRequest::EMBEDDING).await,
                Task::UnitWork => driver.probe_as_trial(info).await,
            };
            driver.is_trial_running.store(false, Ordering::Relaxed);
        });
    }

    /// Returns the kind of work that a trial would ask this engine for.
    pub(super) fn trial_task(&self) -> Task {
        let state = self.state.lock();
        match state.identity.as_deref() {
            Some(identity) if identity.is_service() || identity.quirks.is_hosted => Task::UnitWork,
            Some(identity) if identity.quirks.only_embeds => {
                let task = state.known_tasks.best().unwrap_or(Task::Embedding);
                task.min(Task::Embedding)
            }
            _ => state.known_tasks.best().unwrap_or(Task::Generation),
        }
    }

    async fn send_trial(
        self: &Arc<Self>,
        info: RequestInfo,
        trial: TrialRequest,
    ) -> Result<(), ApiError> {
        let body = BodyType::Json.parse(trial.body.into());
        let request = AuthorizedRequest::new(info, trial.path, body);
        let answer = self.forward(request, Caller::trial()).await;
        // The body is read only so that the request runs to its end.
        let chunks = Reply::into_chunks(answer).await?.take(MAX_REPLY_CHUNKS);
        chunks.try_for_each(async |_| Ok(())).await
    }

    /// Probes the engine, and reports the result as that of a trial.
    async fn probe_as_trial(self: &Arc<Self>, info: RequestInfo) -> Result<(), ApiError> {
        let identity = self.identity_if_accepting()?;
        let service = self.limits().service;
        let mut slot = SlotGuard::acquire(self, JournalEntry::of(&info), Caller::trial()).await?;
        if let Err(error) = self.client.probe(&identity, service.as_deref()).await {
            return Err(slot.fail(Cause::WorkerFailed.because(format!("the engine {error}"))));
        }
        slot.release(Outcome::Completed);
        Ok(())
    }
}

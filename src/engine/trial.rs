//! Trials: a worker's own one-token requests. A trial shows what a probe (a health call) cannot,
//! that the engine generates tokens. An engine that has served only embeddings is asked for
//! one of those.
//!
//! The gateway asks for a trial from a worker that it has ejected (stopped sending requests to).
//! `monitor` may also start one if the engine has long been silent on work that would not reveal a
//! hang, such as unstreamed requests.

use std::sync::{Arc, atomic::Ordering};

use futures_util::{StreamExt, TryStreamExt};

use super::{EngineDriver, Reply, auth::AuthorizedRequest};
use crate::{
    dialect::{plan::TrialRequest, public_api::is_embedding},
    http::request::Caller,
    json::Object,
    protocol::{control::TRIAL, ids::TicketId},
    request::{Flow, RequestInfo},
};

/// The output tokens that a trial is expected to make.
const TRIAL_COST: u32 = 1;
/// The most pieces that are read of a trial's reply.
const MAX_REPLY_CHUNKS: usize = 1024;

/// A kind of work. Of two that an engine is equally known to do, a trial asks for the later one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Task {
    Embedding,
    Generation,
}

impl Task {
    pub fn of_route(route: &str) -> Self {
        if is_embedding(route) {
            Self::Embedding
        } else {
            Self::Generation
        }
    }
}

/// The kinds of work that clients have asked an engine for. Any client can ask for what the engine
/// cannot do, so that counts only until some request has completed.
#[derive(Debug, Default)]
pub(super) struct KnownTasks {
    asked: Option<Task>,
    completed: Option<Task>,
}

impl KnownTasks {
    pub fn record(&mut self, task: Task, has_completed: bool) {
        self.asked = self.asked.max(Some(task));
        self.completed = self.completed.max(has_completed.then_some(task));
    }

    fn best(&self) -> Option<Task> {
        self.completed.or(self.asked)
    }
}

impl EngineDriver {
    /// Starts a trial, unless one is running. Its outcome shows in the reports, like any request's.
    pub fn start_trial(self: &Arc<Self>) {
        let was_running = self.is_trial_running.swap(true, Ordering::Relaxed);
        if was_running {
            return;
        }
        let only_embeddings = {
            let state = self.state.lock();
            let identity = state.identity.as_ref();
            state.known_tasks.best() == Some(Task::Embedding)
                || identity.is_some_and(|identity| identity.quirks.only_embeds)
        };
        let trial = if only_embeddings {
            TrialRequest::EMBEDDING
        } else {
            TrialRequest::GENERATION
        };
        let ticket = TicketId(rand::random());
        let info = RequestInfo::new(ticket, TRIAL.into(), TRIAL.into(), Flow::Proxy, TRIAL_COST);
        let body = Object::parse(trial.body.into()).map_err(Into::into);
        let request = AuthorizedRequest::new(info, trial.path, body);
        let driver = self.clone();
        tokio::spawn(async move {
            let answer = driver.forward(request, Caller::trial()).await;
            if let Ok(chunks) = Reply::into_chunks(answer).await {
                // The body is read only so that the request runs to its end.
                let chunks = chunks.take(MAX_REPLY_CHUNKS);
                let _ = chunks.try_for_each(async |_| Ok(())).await;
            }
            driver.is_trial_running.store(false, Ordering::Relaxed);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_the_engine_cannot_serve_does_not_change_its_trial() {
        let mut tasks = KnownTasks::default();
        tasks.record(Task::Embedding, true);
        tasks.record(Task::Generation, false);
        assert_eq!(tasks.best(), Some(Task::Embedding));
        tasks.record(Task::Generation, true);
        assert_eq!(tasks.best(), Some(Task::Generation));
    }
}

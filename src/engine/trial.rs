//! Trials: a worker's own one-token requests. A trial shows what a probe (a health call) cannot,
//! that the engine generates tokens. An engine that has been asked only for embeddings is asked for
//! one of those.
//!
//! The gateway asks for a trial from a worker that it has ejected (stopped sending requests to).
//! `monitor` may also start one if the engine has long been silent on work that would not reveal a
//! hang, such as unstreamed requests.

use std::sync::{Arc, atomic::Ordering};

use axum::response::IntoResponse;

use super::{EngineDriver, auth::AuthorizedRequest};
use crate::{
    dialect::plan::TrialRequest,
    http::request::Caller,
    json::Object,
    protocol::{control::TRIAL, ids::TicketId},
    request::{Flow, RequestInfo},
};

/// The output tokens that a trial is expected to make.
const TRIAL_COST: u32 = 1;
/// The most bytes that are read of a trial's reply.
const MAX_REPLY_BYTES: usize = 1 << 20;

impl EngineDriver {
    /// Starts a trial, unless one is running. Its outcome shows in the reports, like any request's.
    pub fn start_trial(self: &Arc<Self>) {
        let was_running = self.is_trial_running.swap(true, Ordering::Relaxed);
        if was_running {
            return;
        }
        let only_embeddings = self.state.lock().only_embeddings == Some(true);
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
            if let Ok(reply) = driver.forward(request, Caller::trial()).await {
                // The body is read only so that the request runs to its end.
                let _ =
                    axum::body::to_bytes(reply.into_response().into_body(), MAX_REPLY_BYTES).await;
            }
            driver.is_trial_running.store(false, Ordering::Relaxed);
        });
    }
}

//! A worker's own one-token request, which shows what a probe cannot: that the engine makes tokens.

use std::sync::{Arc, atomic::Ordering};

use super::{AuthorizedRequest, EngineDriver};
use crate::{
    dialect::{EMBEDDINGS_PATH, tgi},
    http::request::Caller,
    json::Object,
    protocol::{control::TRIAL, ids::TicketId},
    request::{Flow, RequestInfo},
};

const GENERATION: &str = r#"{"inputs": "Hi", "parameters": {"max_new_tokens": 1}}"#;
const EMBEDDING: &str = r#"{"input": "Hi"}"#;
const MAX_REPLY: usize = 1 << 20;

impl EngineDriver {
    /// Starts a trial, unless one is running. Its outcome shows in the reports, like any request's.
    pub fn start_trial(self: &Arc<Self>) {
        if self.trying.swap(true, Ordering::Relaxed) {
            return;
        }
        let (path, body) = match self.state.lock().only_embeds {
            Some(true) => (EMBEDDINGS_PATH, EMBEDDING),
            _ => (tgi::STREAM_PATH, GENERATION),
        };
        let info = RequestInfo::new(
            TicketId(rand::random()),
            TRIAL.into(),
            TRIAL.into(),
            Flow::Proxy,
            1,
        );
        let entrant =
            AuthorizedRequest::new(info, path, Object::parse(body.into()).map_err(Into::into));
        let relay = self.clone();
        tokio::spawn(async move {
            if let Ok(reply) = relay.forward(entrant, Caller::trial()).await {
                let _ = axum::body::to_bytes(reply.into_body(), MAX_REPLY).await;
            }
            relay.trying.store(false, Ordering::Relaxed);
        });
    }
}

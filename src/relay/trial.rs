//! A worker's own one-token request, which shows what a probe cannot: that the engine makes tokens.

use std::sync::{Arc, atomic::Ordering};

use super::{Entrant, Grant, Relay};
use crate::{
    dialect::{EMBEDDINGS_PATH, tgi},
    net::request::Caller,
    wire::{control::TRIAL, ids::TicketId, object::Object},
};

const GENERATION: &str = r#"{"inputs": "Hi", "parameters": {"max_new_tokens": 1}}"#;
const EMBEDDING: &str = r#"{"input": "Hi"}"#;
const MAX_REPLY: usize = 1 << 20;

impl Relay {
    /// Starts a trial, unless one is running. Its outcome shows in the reports, like any request's.
    pub fn start_trial(self: &Arc<Self>) {
        if self.trying.swap(true, Ordering::Relaxed) {
            return;
        }
        let (path, body) = match self.state.lock().only_embeds {
            Some(true) => (EMBEDDINGS_PATH, EMBEDDING),
            _ => (tgi::STREAM_PATH, GENERATION),
        };
        let grant = Grant {
            ticket: TicketId(rand::random()),
            key: TRIAL.into(),
            issuer: TRIAL.into(),
            cost: 1,
            proxied: true,
        };
        let (relay, entrant) = (
            self.clone(),
            Entrant {
                grant,
                body: Object::parse(body.into()),
            },
        );
        tokio::spawn(async move {
            if let Ok(reply) = relay.forward(entrant, path, Caller::trial()).await {
                let _ = axum::body::to_bytes(reply.into_body(), MAX_REPLY).await;
            }
            relay.trying.store(false, Ordering::Relaxed);
        });
    }
}

//! Sends a sidecar's calls through a tunnel, as the replies to the gateway's long polls.
//! [`crate::protocol::control::tunnel`] describes the exchange.

use std::time::Duration;

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::State,
    routing::post,
};
use bytes::Bytes;
use http::StatusCode;
use serde::de::DeserializeOwned;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

use crate::{
    http::client::CallError,
    protocol::control::{
        MAX_REPORT_BYTES, Report,
        tunnel::{NEXT_CALL_PATH, TunnelAnswer, TunnelCall},
    },
};

/// The time limit of a call. It is long because a call that is given up costs its tunnel, and a dead
/// link is noticed sooner in any case.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// One of the gateway's polls.
struct GatewayPoll {
    /// The answer to the last call. It is empty in the first poll, and if the gateway takes no more
    /// calls.
    answer: Bytes,
    next_call: oneshot::Sender<Vec<u8>>,
}

/// The calling side of one tunnel. Dropping it makes the gateway give up the tunnel, once the
/// replies on it have ended.
pub struct TunnelCalls {
    polls: mpsc::Receiver<GatewayPoll>,
    /// Where the next call goes, while the gateway waits for one.
    next_call: Option<oneshot::Sender<Vec<u8>>>,
}

impl TunnelCalls {
    /// Returns the calling side, and the route that has to be served in the tunnel.
    pub fn new() -> (Self, Router) {
        let (sender, polls) = mpsc::channel(1);
        let router = Router::new()
            .route(NEXT_CALL_PATH, post(answer_poll))
            .with_state(sender);
        let next_call = None;
        (Self { polls, next_call }, router)
    }

    /// Makes a call, and returns the gateway's answer. After an error, open another tunnel.
    pub async fn call<T: DeserializeOwned>(
        &mut self,
        call: &TunnelCall<&Report>,
    ) -> Result<T, CallError> {
        let call = serde_json::to_vec(call).map_err(|_| CallError::Unreadable)?;
        let answer = timeout(CALL_TIMEOUT, self.exchange(call))
            .await
            .map_err(|_| CallError::TimedOut)?
            .filter(|answer| !answer.is_empty())
            .ok_or_else(|| CallError::Unreachable("the tunnel has closed".into()))?;
        match serde_json::from_slice(&answer).map_err(|_| CallError::Unreadable)? {
            TunnelAnswer::Accepted(response) => Ok(response),
            TunnelAnswer::Refused { status, body } => {
                let status = StatusCode::from_u16(status).map_err(|_| CallError::Unreadable)?;
                Err(CallError::refusal_by_usher(status, &body))
            }
        }
    }

    /// Waits until the gateway has stopped waiting for the next call, because the tunnel has broken
    /// or the gateway has handed over. Returns at once if the gateway is not waiting.
    pub async fn closed(&mut self) {
        if let Some(next_call) = &mut self.next_call {
            next_call.closed().await;
        }
    }

    async fn exchange(&mut self, call: Vec<u8>) -> Option<Bytes> {
        // No poll is waiting before the first call, or after one that was cancelled halfway.
        let next_call = match self.next_call.take() {
            Some(next_call) => next_call,
            None => self.polls.recv().await?.next_call,
        };
        next_call.send(call).ok()?;
        let poll = self.polls.recv().await?;
        self.next_call = Some(poll.next_call);
        Some(poll.answer)
    }
}

async fn answer_poll(
    State(polls): State<mpsc::Sender<GatewayPoll>>,
    body: Body,
) -> Result<Vec<u8>, StatusCode> {
    let exchange = async {
        let answer = to_bytes(body, MAX_REPORT_BYTES).await.ok()?;
        let (next_call, call) = oneshot::channel();
        polls.send(GatewayPoll { answer, next_call }).await.ok()?;
        call.await.ok()
    };
    exchange.await.ok_or(StatusCode::GONE)
}

//! Follows a `background` request of OpenAI's Responses API to its end.
//!
//! The engine answers such a request at once, and generates afterwards. So that the work still
//! takes a slot and is counted, a task keeps the request's [`SlotGuard`] and asks the engine for
//! the response until it has ended.
//!
//! A response may never end. vLLM checks some options, such as a JSON schema, only after it has
//! answered. If one is bad, it drops the work and leaves the response `queued`. That is the
//! client's mistake, so it must not count against the worker. The task cancels such a response,
//! which frees the slot and shows the client an end. If the engine has really hung, the next
//! ordinary request or trial finds that.

use std::time::{Duration, Instant};

use http::{HeaderMap, Method, StatusCode};
use tokio::time::sleep;

use super::{
    Reply, ReplyBody,
    client::{FetchError, WholeReply},
    exchange::EngineExchange,
    passthrough::drop_cors_headers,
    slot_guard::SlotGuard,
};
use crate::{
    dialect::{
        TokenCount, Usage,
        responses::{BackgroundState, CANCEL_SUFFIX, RESPONSES_PATH, ResponseIdFinder},
    },
    protocol::{
        control::Outcome,
        error::{ApiError, Cause},
    },
};

/// The pause before each poll. It is added once more for each [`BYTES_PER_EXTRA_PAUSE`] of the
/// response, which repeats the request's instructions and so may be large.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const BYTES_PER_EXTRA_PAUSE: usize = 1 << 20;
/// The response counts as failed once this many polls in a row have failed.
const MAX_FAILED_POLLS: u32 = 10;
/// The time by which a response that an engine is working on shows in that engine's gauges, once it
/// has made any token. It is over twice the pause between readings.
const GAUGE_DELAY: Duration = Duration::from_secs(5);

/// Returns the engine's first answer to the client, and starts the task that follows the response.
pub async fn respond(mut exchange: EngineExchange) -> Result<Reply, ApiError> {
    let start = exchange.read_start(exchange.limits.max_body).await?;
    let Some(id) = ResponseIdFinder::default().push(&start.bytes) else {
        let message = "the engine's answer to a background request has no id";
        return Err(exchange.slot.fail(Cause::WorkerFailed.because(message)));
    };
    let mut headers = std::mem::take(&mut exchange.upstream.headers);
    drop_cors_headers(&mut headers);
    let mut response = BackgroundResponse {
        path: format!("{RESPONSES_PATH}/{id}"),
        prompt_estimate: exchange.prompt_tokens().count,
        size: start.bytes.len(),
        started_at: Instant::now(),
        slot: exchange.slot,
    };
    if !start.is_whole_body {
        return Err(response.give_up(FetchError::TooLarge.into()).await);
    }
    response.slot.record_response_id(&id);
    tokio::spawn(response.follow(BackgroundState::of(&start.bytes)));
    Ok(Reply::ok(headers, ReplyBody::Complete(start.bytes)))
}

/// A response that the engine has accepted, with the slot that it holds.
struct BackgroundResponse {
    slot: SlotGuard,
    /// The engine's route for this response.
    path: String,
    /// The estimated prompt tokens, which stand in if the engine gives no count.
    prompt_estimate: u32,
    /// The bytes of the response's JSON, when it was last read.
    size: usize,
    started_at: Instant,
}

impl BackgroundResponse {
    /// Holds the slot until the response has ended, and then reports its outcome and its tokens.
    async fn follow(mut self, first_state: BackgroundState) {
        let mut state = Ok(first_state);
        if matches!(state, Ok(BackgroundState::Running)) {
            state = self.poll_until_ended().await;
        }
        match state {
            Ok(BackgroundState::Completed(usage)) => self.release(Outcome::Completed, usage),
            Ok(BackgroundState::Cancelled(usage)) => self.release(Outcome::Cancelled, usage),
            Ok(BackgroundState::Failed(Some(error))) => {
                self.slot.fail_by_engine(&error);
            }
            Ok(BackgroundState::Running | BackgroundState::Failed(None)) => {
                let message = "the engine has dropped a background response";
                tracing::info!(request_id = self.slot.caller.request_id(), "{message}");
                self.give_up(Cause::InvalidRequest.because(message)).await;
            }
            Err(error) => {
                self.give_up(error).await;
            }
        }
    }

    /// Polls until the response has ended. Returns `Running` if it seems that it never will.
    async fn poll_until_ended(&mut self) -> Result<BackgroundState, ApiError> {
        let mut failed_polls = 0;
        loop {
            // This comes before the poll, since an engine also falls idle by finishing the work.
            let seems_dropped = self.seems_dropped();
            let extra_pauses = (self.size / BYTES_PER_EXTRA_PAUSE) as u32;
            sleep(POLL_INTERVAL * (1 + extra_pauses)).await;
            match self.poll().await {
                Ok(BackgroundState::Running) if !seems_dropped => failed_polls = 0,
                Err(error) if error.cause == Cause::WorkerFailed => {
                    failed_polls += 1;
                    if failed_polls == MAX_FAILED_POLLS {
                        return Err(error);
                    }
                }
                ended => return ended,
            }
        }
    }

    /// Tells whether an engine that may drop a response has no request left, by its gauges. On any
    /// engine, a silence that would be a hang of another request counts too.
    fn seems_dropped(&self) -> bool {
        let state = self.slot.driver.state.lock();
        let identity = state.identity.as_ref();
        let may_drop = identity.is_some_and(|identity| identity.quirks.checks_options_late);
        let has_emptied = state.emptied_at > Some(self.started_at + GAUGE_DELAY);
        drop(state);
        (may_drop && has_emptied) || self.slot.find_hang(self.started_at.elapsed()).is_some()
    }

    /// Asks the engine for the response's state.
    async fn poll(&mut self) -> Result<BackgroundState, ApiError> {
        let reply = self.call(Method::GET, &self.path).await?;
        self.size = reply.body.len();
        match reply.status {
            status if status.is_success() => Ok(BackgroundState::of(&reply.body)),
            // The client has deleted the response, or the engine has been restarted.
            StatusCode::NOT_FOUND => Ok(BackgroundState::Cancelled(Usage::default())),
            status => Err(Cause::WorkerFailed.because(format!(
                "the engine answers {status} for a background response"
            ))),
        }
    }

    /// Ends the request with `error`, and returns that. The engine is first asked to cancel the
    /// response, which could otherwise run on without a slot.
    async fn give_up(mut self, error: ApiError) -> ApiError {
        // If this call fails too, nothing more can be done.
        let _ = self
            .call(Method::POST, &format!("{}{CANCEL_SUFFIX}", self.path))
            .await;
        self.slot.fail(error)
    }

    /// Ends the request with the engine's counts. The journal estimates the output of a cancelled
    /// response that has no count.
    fn release(mut self, outcome: Outcome, usage: Usage) {
        let prompt = TokenCount::counted_or(usage.prompt, self.prompt_estimate);
        let output = TokenCount::counted_or(usage.output, 0);
        self.slot.set_counts(prompt, usage.cached, output);
        self.slot.release(outcome);
    }

    async fn call(&self, method: Method, path: &str) -> Result<WholeReply, FetchError> {
        let driver = &self.slot.driver;
        let max_reply = driver.limits().max_body;
        let client = &driver.client;
        client
            .fetch(method, path, HeaderMap::new(), Vec::new(), max_reply)
            .await
    }
}

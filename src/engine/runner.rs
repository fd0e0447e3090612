//! Runs one planned request on the engine: takes a slot, sends the request and makes the reply.
//!
//! A reply's body is held back until the first output, so that a refusal or a failure before then
//! can still be mended. For a proxied request that is the gateway's job. A client with a ticket has
//! no such help, so if a full engine refuses its request, that waits here and is sent again. Such a
//! client gets a stream's status and headers at once, as from the engine itself.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::{
    EngineDriver, MAX_RESENDS, Reply, ReplyBody, background,
    exchange::EngineExchange,
    is_worth_waiting_out,
    passthrough::{self, drop_cors_headers},
    resend_pause, service,
    slot_guard::SlotGuard,
    task::Task,
    translate,
};
use crate::{
    dialect::{EngineIdentity, plan::EngineRequest, public_api::is_embedding},
    http::request::Caller,
    protocol::{error::ApiError, error_class::ErrorClass},
    request::{RequestInfo, RequestKind},
    slots::JournalEntry,
};

/// A request with all that is needed to send it to the engine, more than once if need be.
pub(super) struct RequestRunner {
    driver: Arc<EngineDriver>,
    identity: Arc<EngineIdentity>,
    planned: EngineRequest,
    info: RequestInfo,
    caller: Caller,
    arrived: Instant,
    /// When the request was last sent to the engine.
    last_sent_at: Instant,
    resends: u32,
}

impl RequestRunner {
    pub fn new(
        driver: Arc<EngineDriver>,
        identity: Arc<EngineIdentity>,
        planned: EngineRequest,
        info: RequestInfo,
        caller: Caller,
    ) -> Self {
        Self {
            driver,
            identity,
            planned,
            info,
            caller,
            arrived: Instant::now(),
            last_sent_at: Instant::now(),
            resends: 0,
        }
    }

    /// Returns the reply for the client.
    pub async fn answer(mut self) -> Result<Reply, ApiError> {
        loop {
            let exchange = self.send().await?;
            if !self.info.is_proxied() && self.is_streamed_to_client(&exchange) {
                return Ok(self.begin_stream(exchange));
            }
            let answer = self.read_reply(exchange).await;
            let Some(pause) = self.plan_resend(&answer) else {
                return answer;
            };
            drop(answer);
            sleep(pause).await;
        }
    }

    /// Makes a reply that begins at once, and whose body follows from the first output on.
    fn begin_stream(self, exchange: EngineExchange) -> Reply {
        let mut engine_headers = exchange.upstream.headers.clone();
        drop_cors_headers(&mut engine_headers);
        let is_translated = self.planned.translation.is_some();
        // The future is boxed so that its memory is freed once the first output has come.
        let start =
            Box::pin(async move { Reply::into_chunks(self.await_output(exchange).await).await });
        let chunks = stream::once(start).try_flatten().boxed();
        if is_translated {
            Reply::event_stream(chunks)
        } else {
            Reply::ok(engine_headers, ReplyBody::Streamed(chunks))
        }
    }

    async fn await_output(mut self, mut exchange: EngineExchange) -> Result<Reply, ApiError> {
        loop {
            let answer = self.read_reply(exchange).await;
            let Some(pause) = self.plan_resend(&answer) else {
                return answer;
            };
            drop(answer);
            sleep(pause).await;
            exchange = self.send().await?;
        }
    }

    /// Waits for a slot, sends the request, and waits for the head of the engine's reply.
    async fn send(&mut self) -> Result<EngineExchange, ApiError> {
        let entry = self.journal_entry();
        let mut slot = SlotGuard::acquire(&self.driver, entry, self.caller.clone()).await?;
        if self.info.kind() == RequestKind::Client {
            slot.set_task(Task::of(&self.info.route, &self.planned));
        }
        self.last_sent_at = Instant::now();
        EngineExchange::open(slot, &self.identity, &self.planned, self.info.flow).await
    }

    fn is_streamed_to_client(&self, exchange: &EngineExchange) -> bool {
        let is_streamed = match &self.planned.translation {
            Some(translation) => translation.stream,
            None => exchange.reader.is_streamed(),
        };
        is_streamed && exchange.upstream.status.is_success() && !self.identity.is_service()
    }

    /// Reads the engine's reply up to its first output, and makes the client's.
    async fn read_reply(&self, exchange: EngineExchange) -> Result<Reply, ApiError> {
        let planned = &self.planned;
        // The rarer futures are boxed so that other requests' futures stay small.
        if let Some(translation) = &planned.translation {
            translate::respond(exchange, translation).await
        } else if self.identity.is_service() {
            Box::pin(service::respond(exchange)).await
        } else if !exchange.upstream.status.is_success() {
            Box::pin(passthrough::respond_with_error(
                exchange,
                &self.identity,
                planned,
            ))
            .await
        } else if planned.is_background {
            Box::pin(background::respond(exchange)).await
        } else {
            passthrough::respond(exchange, planned).await
        }
    }

    /// Decides whether to send the request again after `answer`. If so, returns the pause to make
    /// first.
    fn plan_resend(&mut self, answer: &Result<Reply, ApiError>) -> Option<Duration> {
        if self.info.is_proxied() || Reply::error_class_of(answer) != Some(ErrorClass::Refusal) {
            return None;
        }
        let state = self.driver.state.lock();
        let service = state.limits.service.as_ref();
        // A hosted API's cap has been reserved for one try only.
        if self.identity.quirks.is_hosted
            || service
                .is_some_and(|service| !service.may_repeat(&self.info.method, &self.info.route))
        {
            return None;
        }
        // The requests that filled the engine may have ended since.
        let has_had_others =
            state.journal.open_count() > 0 || state.journal.last_output() > self.last_sent_at;
        let pause = resend_pause(self.resends);
        self.resends += 1;
        let may_resend = is_worth_waiting_out(Reply::status_of(answer), has_had_others)
            && self.resends <= MAX_RESENDS
            && self.arrived.elapsed() + pause < state.limits.max_queue_time;
        may_resend.then_some(pause)
    }

    /// Describes the request for the journal, the driver's record of its requests.
    fn journal_entry(&self) -> JournalEntry {
        let Self { info, planned, .. } = self;
        // An embedding generates nothing, and counts as one token. So does each unit of other work.
        let output_limit = if is_embedding(&info.route) {
            Some(1)
        } else if planned.units > 0 {
            Some(planned.units)
        } else {
            planned.output_limit
        };
        JournalEntry {
            prompt_tokens: planned.prompt_estimate,
            output_tokens: output_limit.unwrap_or(info.cost),
            has_output_limit: output_limit.is_some(),
            streamed: planned.stream,
            may_hold_output: planned.may_hold_output,
            sequences: planned.sequences,
            is_unusual: planned.is_unusual,
            // A gateway counts a proxied request toward its key's `max_concurrent` only until the
            // reply ends, and any other for as long as it is open here.
            proxied: info.is_proxied() && !planned.is_background,
            units: planned.units,
            is_for_service: self.identity.is_service(),
            ..self.driver.journal_entry(info)
        }
    }
}

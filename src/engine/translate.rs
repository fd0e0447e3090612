//! Answers a client in the dialect (API) of Hugging Face's TGI, whichever dialect the engine
//! replies in. The engine's reply is read in *frames*: one for each event of a stream, or a single
//! one for a *plain* (not streamed) reply.
//!
//! The client's mode need not be the engine's: a stream can be collected into a plain reply, and a
//! plain reply can be sent as a stream of one event.

use bytes::Bytes;
use futures_util::stream::{self, StreamExt, try_unfold};
use http::{HeaderMap, HeaderValue, StatusCode, header::CONTENT_TYPE};

use super::{
    exchange::EngineExchange,
    reply::{Reply, ReplyBody},
};
use crate::{
    dialect::{
        FinishReason, Frame, ReplyError,
        plan::Translation,
        tgi::serve::{ReplySummary, ReplyWriter},
    },
    http::{EVENT_STREAM_HEADERS, client::CallError},
    json::to_json,
    protocol::{
        control::Outcome,
        error::{ApiError, Cause},
    },
    request::Flow,
};

/// Makes the client's reply by translating an engine's reply.
///
/// For a proxied request, a stream starts only once it has its first event. Until then a failure is
/// still an error, and the gateway can retry it on another worker.
pub async fn respond(
    mut exchange: EngineExchange,
    translation: Translation,
    flow: Flow,
) -> Result<Reply, ApiError> {
    let checked = exchange.upstream.require_success();
    exchange.upstream = match exchange.slot.wait_for_engine(checked).await? {
        Ok(upstream) => upstream,
        Err(error) => return Err(exchange.slot.fail(error_for_client(error))),
    };
    let mut translator = Translator {
        // TGI's last event repeats the whole text, so the limit on one event caps that text.
        writer: ReplyWriter::new(translation.text_prefix, exchange.limits.max_event),
        exchange,
        max_tokens: translation.max_tokens,
        engine_body_has_ended: false,
        is_finished: false,
    };

    if translation.stream {
        let first_event = match flow {
            Flow::Proxy => translator.next_event().await?,
            Flow::Ticket => None,
        };
        let later_events = try_unfold(translator, |mut translator| async {
            let event = translator.next_event().await?;
            Ok(event.map(|event| (event, translator)))
        });
        let events = stream::iter(first_event.map(Ok)).chain(later_events);
        let mut headers = HeaderMap::new();
        for (name, value) in EVENT_STREAM_HEADERS {
            headers.insert(name, HeaderValue::from_static(value));
        }
        return Ok(Reply::ok(headers, ReplyBody::Streamed(events.boxed())));
    }

    let summary = loop {
        if let Step::Last(_, summary) = translator.next_step().await? {
            break summary;
        }
    };
    translator.read_past_end_marker().await?;
    let mut headers = summary.headers();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let body = to_json(&translator.writer.into_plain_reply(summary));
    Ok(Reply::ok(headers, ReplyBody::Complete(body.into())))
}

/// Turns an engine's error status into the error for the client. Most 4xx are the client's mistake.
/// 401, 403 and 404 count as the worker's failure, because it chose the engine's key and the route.
fn error_for_client(error: CallError) -> ApiError {
    match error {
        CallError::Refused {
            status: StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN,
            ..
        } => Cause::WorkerFailed.because("the engine refused this worker's engine key"),
        CallError::Refused {
            status, message, ..
        } if status.is_client_error() && status != StatusCode::NOT_FOUND => {
            Cause::EngineRefused(status)
                .because(format!("the engine refused the request: {message}"))
        }
        other => Cause::WorkerFailed.because(format!("the engine failed: {other}")),
    }
}

/// Reads an engine's frames, and writes them as TGI's events.
struct Translator {
    exchange: EngineExchange,
    writer: ReplyWriter,
    /// The request's limit on output tokens.
    max_tokens: u32,
    engine_body_has_ended: bool,
    /// Whether [`Step::Last`] has been returned.
    is_finished: bool,
}

/// The next part of a reply that matters to the client.
enum Step {
    /// A frame with output, after which the reply goes on.
    Output(Frame),
    /// The reply's last frame, which may be empty, and how the reply ended.
    Last(Frame, ReplySummary),
}

impl Translator {
    /// Returns the next event for the client, or `None` after the last one.
    async fn next_event(&mut self) -> Result<Option<Bytes>, ApiError> {
        if self.is_finished {
            self.read_past_end_marker().await?;
            return Ok(None);
        }
        let event = match self.next_step().await? {
            Step::Output(frame) => self.writer.token_event(&frame),
            Step::Last(frame, summary) => self.writer.last_event(&frame, summary),
        };
        Ok(Some(event))
    }

    /// Reads once more, so that the engine's body can end and its connection be reused.
    async fn read_past_end_marker(&mut self) -> Result<(), ApiError> {
        self.exchange.read().await?;
        Ok(())
    }

    /// Reads from the engine until there is a step to return.
    async fn next_step(&mut self) -> Result<Step, ApiError> {
        loop {
            match self.next_buffered_step() {
                Ok(Some(step)) => return Ok(step),
                Ok(None) => {}
                Err(error) => return Err(self.exchange.fail(error)),
            }
            let chunk = self.exchange.read().await?;
            self.engine_body_has_ended = chunk.is_none();
            self.exchange.reader.feed(chunk.as_deref());
        }
    }

    /// Returns the next step in the bytes that have been read, or `None` if more are needed.
    fn next_buffered_step(&mut self) -> Result<Option<Step>, ReplyError> {
        while let Some(frame) = self.exchange.next_frame()? {
            self.writer.append(&frame)?;
            if self.exchange.reader.has_ended() {
                let summary = self.finish();
                return Ok(Some(Step::Last(frame, summary)));
            }
            if frame.has_output() {
                return Ok(Some(Step::Output(frame)));
            }
        }
        if !self.engine_body_has_ended {
            return Ok(None);
        }
        self.exchange.reader.check_complete()?;
        let summary = self.finish();
        Ok(Some(Step::Last(Frame::default(), summary)))
    }

    /// Completes the request, releases its slot and sums the reply up.
    fn finish(&mut self) -> ReplySummary {
        self.is_finished = true;
        if let Some(text) = self.exchange.reader.cumulative_text() {
            self.writer.replace_output(text);
        }
        self.exchange.slot.release(Outcome::Completed);
        let reader = &self.exchange.reader;
        let output = reader.output_tokens();
        // Not every engine says why it stopped, but TGI's clients expect a reason.
        let likely_reason = if output.count >= self.max_tokens {
            FinishReason::Length
        } else {
            FinishReason::EndOfText
        };
        ReplySummary {
            finish: reader.finish_reason().unwrap_or(likely_reason),
            prompt: self.exchange.prompt_tokens(),
            cached: reader.cached_tokens(),
            output,
        }
    }
}

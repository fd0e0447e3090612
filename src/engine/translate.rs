//! Answers in TGI's shape, whatever the engine speaks.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt, try_unfold};
use http::{HeaderMap, StatusCode};

use super::{body::honest_body, call::Translation, exchange::Exchange};
use crate::{
    dialect::{
        Finish, Frame, ReplyError,
        tgi::{
            OUTPUT_TOKENS_HEADER, PROMPT_TOKENS_HEADER,
            serve::{Ending, Writer},
        },
    },
    http::{EVENT_STREAM_HEADERS, client::CallError},
    protocol::{
        control::Outcome,
        error::{ApiError, Cause},
    },
};

/// With `hold`, a stream starts only once it has its first event.
pub async fn respond(
    mut exchange: Exchange,
    translation: Translation,
    hold: bool,
) -> Result<Response, ApiError> {
    let accepted = exchange.lease.wait_for(exchange.upstream.succeed()).await?;
    exchange.upstream = accepted.map_err(|error| exchange.lease.fail(refusal(error)))?;
    let writer = Writer::new(translation.lead, exchange.terms.max_event);
    let mut translator = Translator {
        exchange,
        writer,
        max_tokens: translation.max_tokens,
        at_end: false,
        done: false,
    };
    if translation.stream {
        let first = if hold { translator.next().await? } else { None };
        let rest = try_unfold(translator, |mut translator| async {
            Ok(translator.next().await?.map(|event| (event, translator)))
        });
        return Ok((
            EVENT_STREAM_HEADERS,
            honest_body(stream::iter(first.map(Ok)).chain(Box::pin(rest)), true),
        )
            .into_response());
    }
    let ending = loop {
        if let (_, Some(ending)) = translator.next_piece().await? {
            break ending;
        }
    };
    translator.exchange.read().await?;
    let mut headers = HeaderMap::new();
    for (name, tokens) in [
        (PROMPT_TOKENS_HEADER, ending.prompt),
        (OUTPUT_TOKENS_HEADER, ending.output),
    ] {
        if !tokens.estimated {
            headers.insert(name, tokens.count.into());
        }
    }
    Ok((headers, Json(translator.writer.whole(ending))).into_response())
}

/// The client is to blame for most of an engine's 4xx, but not for its key or for its routes.
fn refusal(error: CallError) -> ApiError {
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

struct Translator {
    exchange: Exchange,
    writer: Writer,
    max_tokens: u32,
    /// The engine's body is over.
    at_end: bool,
    /// The last event has been written.
    done: bool,
}

impl Translator {
    async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        if self.done {
            return self.exchange.read().await.map(|_| None);
        }
        let event = match self.next_piece().await? {
            (frame, None) => self.writer.token_event(&frame),
            (frame, Some(ending)) => self.writer.last_event(&frame, ending),
        };
        Ok(Some(event))
    }

    /// The next frame with output, or the last one with how the reply ended.
    async fn next_piece(&mut self) -> Result<(Frame, Option<Ending>), ApiError> {
        loop {
            if let Some(piece) = self
                .buffered_piece()
                .map_err(|error| self.exchange.fail(error))?
            {
                return Ok(piece);
            }
            let chunk = self.exchange.read().await?;
            self.at_end = chunk.is_none();
            self.exchange.reader.feed(chunk.as_deref());
        }
    }

    fn buffered_piece(&mut self) -> Result<Option<(Frame, Option<Ending>)>, ReplyError> {
        while let Some(frame) = self.exchange.next_frame()? {
            self.writer.note(&frame)?;
            if self.exchange.reader.has_ended() {
                return Ok(Some((frame, Some(self.end()))));
            } else if frame.has_output() {
                return Ok(Some((frame, None)));
            }
        }
        if !self.at_end {
            return Ok(None);
        }
        self.exchange.reader.verdict()?;
        Ok(Some((Frame::default(), Some(self.end()))))
    }

    fn end(&mut self) -> Ending {
        self.done = true;
        if let Some(answer) = self.exchange.reader.revised_text() {
            self.writer.revise(answer);
        }
        self.exchange.lease.settle(Outcome::Completed);
        let (prompt, output) = self.exchange.tokens();
        let likely = if output.count >= self.max_tokens {
            Finish::Length
        } else {
            Finish::EndOfText
        };
        Ending {
            finish: self.exchange.reader.finish().unwrap_or(likely),
            prompt,
            cached: self.exchange.reader.cached_tokens(),
            output,
        }
    }
}

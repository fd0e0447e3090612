//! One request at the engine: its reply as it arrives, and the meter that reads along.
//!
//! Nothing is read until the client wants more, which is the back-pressure. Dropping the exchange closes the
//! connection, which is how engines are told to stop.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
};

use bytes::Bytes;

use super::{Identity, call::EngineRequest, lease::SlotGuard};
use crate::{
    dialect::{Frame, Reader, Reading, ReplyError, Tokens},
    http::client::CallError,
    protocol::{
        control::EndpointLimits,
        error::{ApiError, Cause},
    },
    transport::Upstream,
};

/// APIs open a stream with a few frames that hold no output. Any more must hold a kind that usher cannot read.
const OPENING_FRAMES: u32 = 8;

pub struct Exchange {
    pub upstream: Upstream,
    pub lease: SlotGuard,
    pub reader: Reader,
    pub terms: EndpointLimits,
    prompt_estimate: u32,
    idle_frames: u32,
}

impl Exchange {
    pub async fn open(
        mut lease: SlotGuard,
        identity: &Identity,
        call: &mut EngineRequest,
    ) -> Result<Self, ApiError> {
        let (relay, headers) = (lease.relay.clone(), lease.caller.headers());
        let (engine, terms) = (&relay.engine, relay.terms());
        // A client that leaves before any answer has still had its prompt read.
        lease.note_counts(
            Tokens {
                count: call.prompt_estimate,
                estimated: true,
            },
            None,
            Tokens::default(),
        );
        let sent = engine.send(
            identity,
            call.dialect,
            &call.path,
            std::mem::take(&mut call.body),
            call.stream,
            headers,
        );
        let sent = lease.wait_for(sent).await?;
        let (text, limit) = (
            engine.stream_text(),
            if call.stream {
                terms.max_event
            } else {
                terms.max_event.max(terms.max_body)
            },
        );
        let upstream = match sent {
            Err(CallError::Refused {
                status, message, ..
            }) => {
                return Err(lease.fail(Cause::EngineRefused(status).because(message)));
            }
            sent => judge(&mut lease, sent, "did not answer")?,
        };
        let reading = Reading {
            stream: call.stream,
            prompt_bytes: call.prompt_bytes,
            text,
            limit,
        };
        let reader = Reader::new(call.dialect, reading, &upstream.headers);
        if upstream.status.is_success() {
            // In case the reply is left early, or cannot be read.
            lease.note_counts(
                reader.prompt_tokens(call.prompt_estimate),
                None,
                reader.output_tokens(),
            );
        }
        Ok(Self {
            upstream,
            lease,
            reader,
            terms,
            prompt_estimate: call.prompt_estimate,
            idle_frames: 0,
        })
    }

    /// The next bytes of the reply, or `None` at its end.
    pub async fn read(&mut self) -> Result<Option<Bytes>, ApiError> {
        poll_fn(|context| self.poll_read(context)).await
    }

    pub fn poll_read(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, ApiError>> {
        let read = ready!(self.lease.watch(
            self.upstream.poll_read(context, self.reader.has_ended()),
            context
        ))?;
        Poll::Ready(judge(&mut self.lease, read, "broke off its reply"))
    }

    /// The next frame of what the reader has been fed, metered.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, ReplyError> {
        let Some(frame) = self.reader.next_frame()? else {
            return Ok(None);
        };
        let (prompt, output) = self.tokens();
        self.lease
            .note_counts(prompt, self.reader.cached_tokens(), output);
        self.idle_frames = self
            .idle_frames
            .saturating_add((!frame.has_output()).into());
        if frame.has_output() || self.idle_frames > OPENING_FRAMES {
            self.lease.note_output(output.count);
        }
        Ok(Some(frame))
    }

    pub fn tokens(&self) -> (Tokens, Tokens) {
        (
            self.reader.prompt_tokens(self.prompt_estimate),
            self.reader.output_tokens(),
        )
    }

    pub fn fail(&mut self, error: ReplyError) -> ApiError {
        self.lease.fail(match error {
            ReplyError::Refused(status, _) => {
                Cause::EngineRefused(status).because(error.to_string())
            }
            // A client can ask for such a reply, so it must not count against the worker.
            ReplyError::TooLarge(_) => {
                Cause::TooLarge.because(format!("{error}; ask for less, or raise limits.event"))
            }
            _ => Cause::WorkerFailed.because(error.to_string()),
        })
    }
}

fn judge<T>(
    lease: &mut SlotGuard,
    result: Result<T, impl std::fmt::Display>,
    failed: &str,
) -> Result<T, ApiError> {
    result.map_err(|error| {
        lease.relay.probe_now.notify_one();
        lease.fail(Cause::WorkerFailed.because(format!("the engine {failed} ({error})")))
    })
}

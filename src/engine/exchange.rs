//! One request at the engine. An [`EngineExchange`] sends it, reads the reply, and tells the
//! request's [`SlotGuard`] (its hold on a slot) about the tokens in each frame. A *frame* is one
//! event of a streamed reply, or the whole of any other reply.
//!
//! The engine is read only when the exchange's owner asks, so a slow client gives back-pressure.
//! Dropping the exchange early closes the connection, which tells the engine to stop generating.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header::CONNECTION};

use super::slot_guard::SlotGuard;
use crate::{
    dialect::{
        EngineIdentity, Frame, Reader, ReaderOptions, ReplyError, TokenCount,
        ollama::RepeatCounter, plan::EngineRequest,
    },
    http::client::CallError,
    protocol::{
        control::EndpointLimits,
        error::{ApiError, Cause},
    },
    request::Flow,
    transport::Upstream,
};

/// APIs open a stream with a few frames that hold no output, such as the role. If a stream has more
/// such frames than this, the later ones must hold a kind of output that usher cannot read, so they
/// count as output.
const MAX_FRAMES_WITHOUT_OUTPUT: u32 = 8;

/// A request that the engine has begun to answer.
pub struct EngineExchange {
    /// The engine's reply: its status, its headers and the rest of its body.
    pub upstream: Upstream,
    pub slot: SlotGuard,
    /// Decodes the reply. The owner of the exchange feeds it the bytes that it reads.
    pub reader: Reader,
    /// The endpoint's limits when the request was sent.
    pub limits: EndpointLimits,
    /// Whether a broken connection or a failure event leaves the request open, so that the code
    /// that reads this exchange can first ask the engine whose fault it is.
    pub defers_blame: bool,
    /// The estimated prompt tokens, which stand in until the engine gives its count.
    prompt_estimate: u32,
    frames_without_output: u32,
    /// Whether the engine's count of output tokens leaves out all but one of the reply's sequences.
    has_partial_count: bool,
    /// Whether the engine's count of prompt tokens may leave out all but one of the prompts.
    has_partial_prompt_count: bool,
    /// Set if the engine ends a stream in which the model repeats itself.
    repeats: Option<RepeatCounter>,
}

/// The first bytes of a reply's body.
pub struct BodyStart {
    pub bytes: Bytes,
    /// Whether the body has no more.
    pub is_whole_body: bool,
}

impl EngineExchange {
    /// Sends the request, and waits for the head of the reply.
    pub async fn open(
        mut slot: SlotGuard,
        identity: &EngineIdentity,
        request: &EngineRequest,
        flow: Flow,
    ) -> Result<Self, ApiError> {
        let driver = slot.driver.clone();
        let mut headers = slot.caller.headers();
        // A request on a kept connection is sent again if that closes, though the engine may have
        // begun it. A ticket is good for one run only, and a call to a service may have an effect,
        // so those get a connection of their own.
        if flow != Flow::Proxy || (identity.is_service() && request.method != Method::GET) {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let limits = driver.limits();
        // The engine reads the prompt even for a client that leaves before any answer, so the
        // prompt's estimate is recorded before sending.
        let prompt = TokenCount {
            count: request.prompt_estimate,
            estimated: true,
        };
        slot.set_counts(prompt, None, TokenCount::default());
        slot.set_model_to_load(request.model_to_load.clone());

        let sending = driver.client.send(identity, request, headers);
        let upstream = match slot.wait_for_engine(sending).await? {
            Ok(upstream) => upstream,
            Err(CallError::Refused {
                status, message, ..
            }) => {
                return Err(slot.fail(Cause::EngineRefused(status).because(message)));
            }
            Err(error) => {
                let error = Cause::WorkerFailed
                    .because(format!("the engine did not answer ({error})"))
                    .before_sending(error.is_unsent());
                return Err(fail_connection(&mut slot, error));
            }
        };

        // A reply that is not streamed is one frame, so it may also be as large as a request's
        // body.
        let max_frame_bytes = if request.stream {
            limits.max_event
        } else {
            limits.max_event.max(limits.max_body)
        };
        let options = ReaderOptions {
            stream: request.stream,
            prompt_bytes: request.prompt_bytes,
            stream_text: identity.stream_text,
            max_frame_bytes,
        };
        let reader = Reader::new(request.dialect, options, &upstream.headers);
        if upstream.status.is_success() {
            // Any counts in the headers are kept, in case the body is left early or cannot be
            // decoded.
            let prompt = reader.prompt_tokens(request.prompt_estimate);
            slot.set_counts(prompt, None, reader.output_tokens());
        }
        Ok(Self {
            upstream,
            slot,
            reader,
            limits,
            defers_blame: false,
            prompt_estimate: request.prompt_estimate,
            frames_without_output: 0,
            has_partial_count: identity.quirks.counts_one_sequence && request.sequences > 1,
            has_partial_prompt_count: identity.quirks.counts_one_sequence
                && request.has_several_prompts,
            repeats: identity.quirks.is_ollama.then(RepeatCounter::default),
        })
    }

    /// Returns the next bytes of the reply, or `None` at its end. Fails the request if the
    /// engine hangs or, unless blame is deferred, the connection breaks.
    pub async fn read(&mut self) -> Result<Option<Bytes>, ApiError> {
        poll_fn(|context| self.poll_read(context)).await
    }

    /// Reads the body without decoding it, until it ends or at least `limit` bytes have come.
    pub async fn read_start(&mut self, limit: usize) -> Result<BodyStart, ApiError> {
        let mut bytes = Vec::new();
        let mut is_whole_body = false;
        while !is_whole_body && bytes.len() < limit {
            match self.read().await? {
                Some(chunk) => bytes.extend_from_slice(&chunk),
                None => is_whole_body = true,
            }
        }
        Ok(BodyStart {
            bytes: bytes.into(),
            is_whole_body,
        })
    }

    /// Polls for what [`Self::read`] returns.
    pub fn poll_read(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, ApiError>> {
        let polled = self.upstream.poll_read(context, self.reader.has_ended());
        let read = ready!(self.slot.watch_for_hang(polled, context))?;
        Poll::Ready(read.map_err(|why| {
            let error =
                Cause::WorkerFailed.because(format!("the engine broke off its reply ({why})"));
            if self.defers_blame {
                return error;
            }
            fail_connection(&mut self.slot, error)
        }))
    }

    /// Returns the next frame of the bytes that the reader has been fed, and records its tokens.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, ReplyError> {
        let Some(frame) = self.reader.next_frame()? else {
            return Ok(None);
        };
        let output = if self.has_partial_count {
            self.reader.output_tokens_of_all_choices()
        } else {
            self.reader.output_tokens()
        };
        self.slot
            .set_counts(self.prompt_tokens(), self.reader.cached_tokens(), output);
        if let Some(units) = self.reader.units() {
            self.slot.set_units(units);
        }
        if let Some(repeats) = &mut self.repeats {
            repeats.observe(&frame);
        }
        if !frame.has_output() {
            self.frames_without_output = self.frames_without_output.saturating_add(1);
        }
        if frame.has_output() || self.frames_without_output > MAX_FRAMES_WITHOUT_OUTPUT {
            self.slot.record_output(output.count);
        }
        Ok(Some(frame))
    }

    /// Returns the engine's count of prompt tokens if it has given one, and the estimate otherwise.
    pub fn prompt_tokens(&self) -> TokenCount {
        let counted = self.reader.prompt_tokens(self.prompt_estimate);
        // A count that is near the estimate is of the whole batch, or of most of it.
        if self.has_partial_prompt_count && counted.count < self.prompt_estimate / 3 * 2 {
            return TokenCount::counted_or(None, self.prompt_estimate);
        }
        counted
    }

    /// Ends the request because of a bad reply, and returns the error for the client.
    pub fn fail(&mut self, error: ReplyError) -> ApiError {
        let has_looped = self
            .repeats
            .as_ref()
            .is_some_and(RepeatCounter::has_reached_limit);
        let error = match error {
            ReplyError::Engine(error) | ReplyError::Aborted(error) => {
                return self.slot.fail_by_engine(&error);
            }
            ReplyError::Unfinished if has_looped => {
                Cause::EngineRefused(StatusCode::UNPROCESSABLE_ENTITY).because(
                    "the engine stopped because the model kept repeating one token; \
                     change the prompt or the sampling options",
                )
            }
            // A client can ask for such a reply, so it must not count against the worker.
            ReplyError::TooLarge(_) => {
                Cause::TooLarge.because(format!("{error}; ask for less, or raise limits.event"))
            }
            _ => Cause::WorkerFailed.because(error.to_string()),
        };
        self.slot.fail(error)
    }
}

/// Ends a request whose connection to the engine failed, and has the engine probed at once.
pub fn fail_connection(slot: &mut SlotGuard, error: ApiError) -> ApiError {
    slot.driver.probe_soon();
    slot.fail(error)
}
